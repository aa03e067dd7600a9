//! Follows a path as the kernel is about to, and notes all that the result depends on.
//!
//! An overlay remembers a name that it did not find, so no name is looked up here until its folder
//! has been supplied.

use std::{ffi::OsStr, fs::File, io::Read, os::unix::ffi::OsStrExt};

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};
use rockrun_bundler::userland::Elf;
use rockrun_registry::split_path;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};

use super::{
    accesses::{Action, absolute},
    roots::Roots,
};
use crate::{Place, Touch, Usage};

/// The kernel's limits on the symlinks in one path, and on interpreters of interpreters.
const MAX_SYMLINKS: usize = 40;
const MAX_INTERPRETERS: usize = 5;

/// The most paths that are noted for one process.
pub(super) const MAX_TOUCHES: usize = 2_000_000;

/// A private path that is longer than this is first tried in one step.
const LONG_PATH: usize = 256;

/// Why a path cannot be followed to its end.
pub(super) enum Obstacle {
    /// This has to be supplied first.
    Needs(Touch),
    /// It completes a sentence that starts with "it".
    Blind(String),
}

/// Where a path has led.
pub(super) struct Reached {
    /// The root's is empty.
    pub path: Vec<u8>,
    /// `None` if nothing is there.
    kind: Option<FileType>,
    /// It passed through no private folder.
    is_lasting: bool,
}

#[derive(Default)]
pub(super) struct Walker {
    pub roots: Roots,
    pub supplied: HashSet<Touch>,
    pub touches: HashSet<Touch>,
    /// Where paths of folders have led. It is `None` once a folder or a symlink may have been
    /// replaced, which few programs do outside their temporary folders.
    pub known_folders: Option<HashMap<Vec<u8>, Vec<u8>>>,
}

impl Walker {
    pub fn follow(
        &mut self,
        thread: u32,
        path: &[u8],
        action: Action,
    ) -> Result<Reached, Obstacle> {
        let reached = self.resolve(thread, path, action)?;
        if action == Action::Execute {
            self.follow_interpreters(thread, &reached)?;
        }
        let leads_on = matches!(reached.kind, Some(FileType::Directory | FileType::Symlink));
        if leads_on
            && matches!(action, Action::Remove | Action::Move)
            && self.is_lasting(&reached.path)
        {
            self.known_folders = None;
        }
        Ok(reached)
    }

    /// The kernel opens a program's interpreter with no call of its own.
    fn follow_interpreters(&mut self, thread: u32, program: &Reached) -> Result<(), Obstacle> {
        let mut next = interpreter_of(program)?;
        for _ in 0..MAX_INTERPRETERS {
            let Some(Ok(path)) = next.map(|path| absolute(thread, libc::AT_FDCWD, path)) else {
                break;
            };
            next = interpreter_of(&self.resolve(thread, &path, Action::Read)?)?;
        }
        Ok(())
    }

    fn resolve(&mut self, thread: u32, path: &[u8], action: Action) -> Result<Reached, Obstacle> {
        let follows_last = !matches!(action, Action::ReadLink | Action::Remove | Action::Move);
        let (folder, name) = split_path(path);
        let start = self.folder(thread, folder)?;
        let reached = self.step(thread, start, name, follows_last)?;
        self.arrive(&reached, action)?;
        Ok(reached)
    }

    /// Follows a path that is to have more names after it.
    fn folder(&mut self, thread: u32, path: &[u8]) -> Result<Reached, Obstacle> {
        let known = if path.is_empty() {
            Some(Vec::new())
        } else {
            self.known_folders
                .as_ref()
                .and_then(|known| known.get(path).cloned())
        };
        if let Some(path) = known {
            return Ok(Reached {
                path,
                kind: Some(FileType::Directory),
                is_lasting: true,
            });
        }
        if path.len() > LONG_PATH && !self.is_lasting(path) && is_real_folder(path) {
            return Ok(Reached {
                path: path.to_vec(),
                kind: Some(FileType::Directory),
                is_lasting: false,
            });
        }
        let (parent, name) = split_path(path);
        let start = self.folder(thread, parent)?;
        let reached = self.step(thread, start, name, true)?;
        if reached.is_lasting
            && reached.kind == Some(FileType::Directory)
            && let Some(known) = &mut self.known_folders
        {
            known.insert(path.to_vec(), reached.path.clone());
        }
        Ok(reached)
    }

    /// Follows one name, and the symlinks that it leads to.
    fn step(
        &mut self,
        thread: u32,
        mut at: Reached,
        name: &[u8],
        follows_last: bool,
    ) -> Result<Reached, Obstacle> {
        let mut todo = vec![name.to_vec()];
        let mut symlinks = 0;
        while let Some(name) = todo.pop() {
            let is_blocked = at.kind != Some(FileType::Directory);
            if is_blocked {
                at.kind = None;
            }
            if matches!(&name[..], b"" | b".") {
                continue;
            }
            // The whole of a path that is missing says more than its first missing name.
            if is_blocked {
                at.path.push(b'/');
                at.path.extend(name);
                continue;
            }
            let folder_len = at.path.len();
            self.enter(thread, &mut at, &name)?;
            if at.kind != Some(FileType::Symlink) || (todo.is_empty() && !follows_last) {
                continue;
            }
            symlinks += 1;
            let target = rustix::fs::readlink(&at.path[..], Vec::new())
                .unwrap_or_default()
                .into_bytes();
            if target.is_empty() || symlinks > MAX_SYMLINKS {
                at.kind = None;
                self.note(&at.path, Usage::Lookup);
            } else if at.path.starts_with(b"/proc/") && target.ends_with(b" (deleted)") {
                // Only this link leads to the file.
                at.kind = Some(FileType::RegularFile);
            } else {
                self.note(&at.path, Usage::Lookup);
                at.path.truncate(if target.starts_with(b"/") {
                    0
                } else {
                    folder_len
                });
                at.kind = Some(FileType::Directory);
                todo.extend(target.rsplit_str("/").map(<[u8]>::to_vec));
            }
        }
        Ok(at)
    }

    /// Moves from a folder to one of its names.
    fn enter(&mut self, thread: u32, at: &mut Reached, name: &[u8]) -> Result<(), Obstacle> {
        if name == b".." {
            self.note(&at.path, Usage::Lookup);
            at.path.truncate(split_path(&at.path).0.len());
            return Ok(());
        }
        self.require(&at.path, Usage::Lookup)?;
        at.path.push(b'/');
        at.path.extend(name);
        if matches!(&at.path[..], b"/proc/self" | b"/proc/thread-self") {
            at.path = format!("/proc/{thread}").into_bytes();
        }
        let stat = rustix::fs::lstat(&at.path[..]).ok();
        at.kind = stat.map(|stat| FileType::from_raw_mode(stat.st_mode));
        at.is_lasting = at.is_lasting && self.is_lasting(&at.path);
        Ok(())
    }

    fn is_lasting(&self, path: &[u8]) -> bool {
        !self.roots.is_private(path) || self.roots.leads_to_one(path)
    }

    fn arrive(
        &mut self,
        Reached { path, kind, .. }: &Reached,
        action: Action,
    ) -> Result<(), Obstacle> {
        let usage = match action {
            _ if kind.is_none() => Usage::Lookup,
            Action::Look | Action::ReadLink => Usage::Lookup,
            Action::Read | Action::Execute | Action::Remove => Usage::Read,
            Action::Move => Usage::Whole,
        };
        self.note(path, usage);
        match kind {
            Some(FileType::Directory) if usage == Usage::Whole => self.require(path, usage),
            Some(FileType::Directory) => self.require(path, Usage::Lookup),
            Some(FileType::RegularFile) if usage != Usage::Lookup => {
                self.require(path, Usage::Read)
            }
            _ => Ok(()),
        }
    }

    fn require(&self, path: &[u8], usage: Usage) -> Result<(), Obstacle> {
        match self.roots.touch(path, usage) {
            Some(need) if need.place != Place::Host && !self.supplied.contains(&need) => {
                Err(Obstacle::Needs(need))
            }
            _ => Ok(()),
        }
    }

    fn note(&mut self, path: &[u8], usage: Usage) {
        let Some(touch) = self.roots.touch(path, usage) else {
            return;
        };
        let is_sandboxs_own = touch.place == Place::Host
            && touch.usage == Usage::Lookup
            && self.roots.leads_to_one(path);
        if !is_sandboxs_own && self.touches.len() < MAX_TOUCHES {
            self.touches.insert(touch);
        }
    }
}

/// Whether a path leads to a folder with no symlink or detour on the way.
fn is_real_folder(path: &[u8]) -> bool {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).is_ok()
        && path[1..]
            .split_str("/")
            .all(|name| !matches!(name, b"" | b"." | b".."))
}

/// The file that a program's `#!` line or ELF header names.
fn interpreter_of(program: &Reached) -> Result<Option<Vec<u8>>, Obstacle> {
    if program.kind != Some(FileType::RegularFile) {
        return Ok(None);
    }
    let unreadable = |why| Obstacle::Blind(format!("started a program that cannot be read: {why}"));
    let mut file = File::open(OsStr::from_bytes(&program.path)).map_err(unreadable)?;
    let mut head = [0; 256];
    let len = file.read(&mut head).map_err(unreadable)?;
    let head = &head[..len];
    if let Some(line) = head.strip_prefix(b"#!") {
        let line = line.split_str("\n").next().unwrap_or_default();
        let mut words = line.split(|byte| b" \t\0".contains(byte));
        return Ok(words.find(|word| !word.is_empty()).map(<[u8]>::to_vec));
    }
    if !head.starts_with(b"\x7fELF") {
        return Ok(None);
    }
    match Elf::read_headers(file) {
        Some(elf) if elf.machine == std::env::consts::ARCH => {
            Ok(elf.interpreter.map(String::into_bytes))
        }
        _ => Err(Obstacle::Blind(
            "started a program for another processor".into(),
        )),
    }
}
