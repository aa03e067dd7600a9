//! A process's own folder that mirrors the tree, where there is no overlay.
//!
//! What lies nearest its working folder is a copy, up to a budget; the rest are symlinks into the
//! cache, which Landlock keeps read-only. A copy is a placeholder until it is first used.

use std::{
    collections::{BTreeSet, VecDeque},
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{OpenOptionsExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rockrun_registry::{Checkout, Node, fixed_times};

const COPY_BYTES: u64 = 64 << 20;
const COPY_ENTRIES: usize = 2_000;

pub(crate) struct Mirror {
    source: Arc<Checkout>,
    path: PathBuf,
    placeholders: Mutex<BTreeSet<PathBuf>>,
}

fn as_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

impl Mirror {
    /// Starts with the folders that lead to `near`.
    pub fn create(source: Arc<Checkout>, target: &Path, near: &Path) -> io::Result<Self> {
        let mut entries = 0;
        let mut folders = VecDeque::from([&b""[..]]);
        let mut files = Vec::new();
        while let Some(folder) = folders.pop_front() {
            if entries > COPY_ENTRIES && !near.starts_with(as_path(folder)) {
                symlink(source.locate(folder), target.join(as_path(folder)))?;
                continue;
            }
            fs::create_dir_all(target.join(as_path(folder)))?;
            for (path, node) in source.tree.children(folder) {
                entries += 1;
                match node {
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
            placeholders: Mutex::new(placeholders),
        })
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
            io::copy(&mut File::open(self.source.path.join(&next))?, &mut copy)?;
            rustix::fs::futimens(copy, &fixed_times())?;
            placeholders.remove(&next);
        }
        Ok(())
    }
}
