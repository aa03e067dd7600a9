//! Follows a path as the kernel is about to, and notes all that the result depends on.
//!
//! An overlay remembers a name that it did not find, so no name is looked up here until its folder
//! has been supplied.

use std::{ffi::OsStr, fs::File, io::Read, os::unix::ffi::OsStrExt, path::Path};

use bstr::ByteSlice;
use foldhash::HashSet;
use rockrun_bundler::userland::Elf;
use rockrun_registry::split_path;
use rustix::{
    fs::{CWD, FileType, Mode, OFlags, ResolveFlags},
    io::Errno,
};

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
    kind: Option<FileType>,
}

#[derive(Default)]
pub(super) struct Walker {
    pub roots: Roots,
    pub supplied: HashSet<Touch>,
    pub touches: HashSet<Touch>,
}

fn push_names(todo: &mut Vec<Vec<u8>>, path: &[u8]) {
    let names = path
        .rsplit_str("/")
        .filter(|name| !matches!(*name, b"" | b"."));
    todo.extend(names.map(<[u8]>::to_vec));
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
        let follows_last = matches!(action, Action::Look | Action::Read | Action::Execute)
            || path.ends_with(b"/")
            || path.ends_with(b"/.");
        let mut todo = Vec::new();
        push_names(&mut todo, path);
        let mut done = Vec::new();
        if !self.skip_plain_folders(&mut done, &mut todo)? {
            return Ok(self.missing(done));
        }
        let mut kind = FileType::Directory;
        let mut symlinks = 0;
        while let Some(name) = todo.pop() {
            if kind != FileType::Directory {
                return Ok(self.missing(done));
            }
            if name == b".." {
                self.note(&done, Usage::Lookup);
                done.truncate(split_path(&done).0.len());
                continue;
            }
            self.require(&done, Usage::Lookup)?;
            let folder_len = done.len();
            done.push(b'/');
            done.extend(name);
            if matches!(&done[..], b"/proc/self" | b"/proc/thread-self") {
                done = format!("/proc/{thread}").into_bytes();
            }
            let Ok(stat) = rustix::fs::lstat(&done[..]) else {
                return Ok(self.missing(done));
            };
            kind = FileType::from_raw_mode(stat.st_mode);
            if kind != FileType::Symlink || (todo.is_empty() && !follows_last) {
                continue;
            }
            symlinks += 1;
            let target = match rustix::fs::readlink(&done[..], Vec::new()) {
                Ok(target) if symlinks <= MAX_SYMLINKS => target.into_bytes(),
                _ => return Ok(self.missing(done)),
            };
            if done.starts_with(b"/proc/") && target.ends_with(b" (deleted)") {
                // Only this link leads to the file.
                kind = FileType::RegularFile;
                continue;
            }
            self.note(&done, Usage::Lookup);
            done.truncate(if target.starts_with(b"/") {
                0
            } else {
                folder_len
            });
            push_names(&mut todo, &target);
            kind = FileType::Directory;
        }
        self.arrive(&done, kind, action)?;
        Ok(Reached {
            path: done,
            kind: Some(kind),
        })
    }

    /// Takes all names but the last in one step, where no symlink is among them. False if one of
    /// them is missing, and then `done` is the whole path.
    fn skip_plain_folders(
        &mut self,
        done: &mut Vec<u8>,
        todo: &mut Vec<Vec<u8>>,
    ) -> Result<bool, Obstacle> {
        if todo.len() < 3 || todo.iter().any(|name| name == b"..") {
            return Ok(true);
        }
        let mut path = Vec::new();
        for name in todo.iter().rev() {
            path.push(b'/');
            path.extend(name);
        }
        let folder = split_path(&path).0;
        self.require(folder, Usage::Lookup)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        match rustix::fs::openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            Ok(_) => {
                *done = folder.to_vec();
                todo.truncate(1);
            }
            Err(Errno::NOENT) => {
                *done = path;
                return Ok(false);
            }
            Err(_) => {}
        }
        Ok(true)
    }

    fn missing(&mut self, path: Vec<u8>) -> Reached {
        self.note(&path, Usage::Lookup);
        Reached { path, kind: None }
    }

    fn arrive(&mut self, path: &[u8], kind: FileType, action: Action) -> Result<(), Obstacle> {
        let usage = match action {
            Action::Look | Action::ReadLink => Usage::Lookup,
            Action::Read | Action::Execute | Action::Remove => Usage::Read,
            Action::Move => Usage::Whole,
        };
        self.note(path, usage);
        match kind {
            FileType::Directory if usage == Usage::Whole => self.require(path, usage),
            FileType::Directory => self.require(path, Usage::Lookup),
            FileType::RegularFile if usage != Usage::Lookup => self.require(path, Usage::Read),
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

/// The file that a program's `#!` line or ELF header names.
fn interpreter_of(program: &Reached) -> Result<Option<Vec<u8>>, Obstacle> {
    if program.kind != Some(FileType::RegularFile) {
        return Ok(None);
    }
    let path = Path::new(OsStr::from_bytes(&program.path));
    let mut head = Vec::new();
    if let Err(why) = File::open(path).and_then(|file| file.take(256).read_to_end(&mut head)) {
        return Err(Obstacle::Blind(format!(
            "started a program that cannot be read: {why}"
        )));
    }
    if let Some(line) = head.strip_prefix(b"#!") {
        let line = line.split_str("\n").next().unwrap_or_default();
        let mut words = line.split(|byte| b" \t\0".contains(byte));
        return Ok(words.find(|word| !word.is_empty()).map(<[u8]>::to_vec));
    }
    if !head.starts_with(b"\x7fELF") {
        return Ok(None);
    }
    match Elf::read(path) {
        Some(elf) if elf.machine == std::env::consts::ARCH => {
            Ok(elf.interpreter.map(String::into_bytes))
        }
        _ => Err(Obstacle::Blind(
            "started a program for another processor".into(),
        )),
    }
}
