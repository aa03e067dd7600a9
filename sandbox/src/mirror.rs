//! A process's own folder that mirrors the tree, where there is no overlay.
//!
//! What lies nearest its working folder is a copy, up to a budget; the rest are symlinks into the
//! cache, which Landlock keeps read-only. A copy is a placeholder until it is first used.
//!
//! No alias can be mounted here, so links, `#!` lines and `pyvenv.cfg` are pointed at the mirror.

use std::{
    collections::{BTreeSet, VecDeque},
    ffi::OsStr,
    fs::{self, File},
    io::{self, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, OpenOptionsExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rockrun_bundler::{Alias, userland::PREFIXES};
use rockrun_registry::{Checkout, Node, fixed_times};

use crate::placeholders::Placeholders;

const COPY_BYTES: u64 = 64 << 20;
const COPY_ENTRIES: usize = 2_000;

pub(crate) struct Mirror {
    source: Arc<Checkout>,
    path: PathBuf,
    relocation: Placeholders,
    placeholders: Mutex<BTreeSet<PathBuf>>,
}

fn as_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

/// Whether a folder is, or leads to, the top or the `bin` of a prefix. The rest of it is only linked.
fn needs_relocation(folder: &Path, aliases: &[Alias]) -> bool {
    aliases
        .iter()
        .any(|alias| Path::new(&alias.inside).join("bin").starts_with(folder))
}

impl Mirror {
    /// Starts with the folders that lead to `near`.
    pub fn create(
        source: Arc<Checkout>,
        target: &Path,
        near: &Path,
        aliases: &[Alias],
        relocation: Placeholders,
    ) -> io::Result<Self> {
        let mut entries = 0;
        let mut folders = VecDeque::from([&b""[..]]);
        let mut files = Vec::new();
        while let Some(folder) = folders.pop_front() {
            let is_of_prefixes = as_path(folder).starts_with(PREFIXES);
            let is_linked = if is_of_prefixes {
                !needs_relocation(as_path(folder), aliases)
            } else {
                entries > COPY_ENTRIES && !near.starts_with(as_path(folder))
            };
            if is_linked {
                symlink(source.locate(folder), target.join(as_path(folder)))?;
                continue;
            }
            fs::create_dir_all(target.join(as_path(folder)))?;
            for (path, node) in source.tree.children(folder) {
                if !is_of_prefixes {
                    entries += 1;
                }
                match node {
                    Node::Symlink(to)
                        if to.starts_with(b"/")
                            && let Ok(to) = str::from_utf8(to) =>
                    {
                        symlink(relocation.expand(to), target.join(as_path(path)))?
                    }
                    Node::Symlink(to) => symlink(as_path(to), target.join(as_path(path)))?,
                    Node::Folder if near.starts_with(as_path(path)) => folders.push_front(path),
                    Node::Folder => folders.push_back(path),
                    Node::File {
                        size, executable, ..
                    } => files.push((*size, as_path(path), *executable)),
                }
            }
        }
        // The smallest files go first, so that the budget covers as many as it can.
        files.sort();
        let mut bytes = 0;
        let mut placeholders = BTreeSet::new();
        for (size, path, executable) in files {
            bytes += size;
            if bytes > COPY_BYTES {
                symlink(source.path.join(path), target.join(path))?;
                continue;
            }
            let file = File::create_new(target.join(path))?;
            file.set_len(size)?;
            file.set_permissions(PermissionsExt::from_mode(if executable {
                0o755
            } else {
                0o644
            }))?;
            rustix::fs::futimens(file, &fixed_times())?;
            if size > 0 {
                placeholders.insert(path.to_owned());
            }
        }
        Ok(Self {
            source,
            path: target.to_owned(),
            relocation,
            placeholders: Mutex::new(placeholders),
        })
    }

    /// The text of a script or of a virtual environment's settings, for where the tree now is.
    fn relocated(&self, path: &Path, original: &File) -> io::Result<Option<String>> {
        let is_settings = path.ends_with("pyvenv.cfg");
        let mut start = [0; 2];
        original.read_at(&mut start, 0)?;
        if !is_settings && start != *b"#!" {
            return Ok(None);
        }
        let Ok(text) = String::from_utf8(fs::read(self.source.path.join(path))?) else {
            return Ok(None);
        };
        let end = if is_settings { None } else { text.find('\n') };
        let (head, rest) = text.split_at(end.unwrap_or(text.len()));
        Ok(Some(self.relocation.expand(head) + rest))
    }

    /// Gives the copies at and below `path` their content, which the source has by now.
    pub fn fill(&self, path: &[u8]) -> io::Result<()> {
        let path = as_path(path);
        let mut placeholders = self.placeholders.lock().unwrap();
        while let Some(next) = placeholders.range(path.to_owned()..).next().cloned()
            && next.starts_with(path)
        {
            let mut copy = File::options()
                .write(true)
                .custom_flags(libc::O_NOFOLLOW)
                .open(self.path.join(&next))?;
            let mut original = File::open(self.source.path.join(&next))?;
            if let Some(text) = self.relocated(&next, &original)? {
                copy.set_len(0)?;
                copy.write_all(text.as_bytes())?;
            } else {
                io::copy(&mut original, &mut copy)?;
            }
            rustix::fs::futimens(copy, &fixed_times())?;
            placeholders.remove(&next);
        }
        Ok(())
    }
}
