//! Folders with short paths, for processes that have no namespaces to give them a `/tmp`.
//!
//! A Unix socket's path holds 107 bytes, and a folder in the local store can take nearly all of
//! them. A symlink would not do, since programs such as pytest resolve it.

use std::{
    fs::{DirBuilder, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use rockrun_registry::remove_folder;
use rustix::fs::StatVfsMountFlags;

use crate::host_files;

const PLACES: [&str; 2] = ["/tmp", "/var/tmp"];
const PREFIX: &str = "rr-";

/// A file of this name tells a root from another program's folder with the same prefix.
const MARK: &str = "rockrun-temporary";

/// Names are of one length, since the length of the environment decides where the stack is.
const ROOT_LETTERS: usize = 6;
const FOLDER_LETTERS: usize = 3;

/// Holds all of one sandbox's short folders. It is locked while it is in use, so that a later run
/// can tell that it was abandoned.
pub(crate) struct ShortRoot {
    path: PathBuf,
    lock: File,
}

impl ShortRoot {
    /// `None` if the host has no place for one.
    pub fn create() -> Option<Self> {
        for place in PLACES.map(Path::new) {
            if allows_programs(place)
                && let Ok(root) = Self::create_in(place)
            {
                root.remove_abandoned_beside();
                return Some(root);
            }
        }
        None
    }

    fn create_in(place: &Path) -> io::Result<Self> {
        let path = create_with_new_name(place, PREFIX, ROOT_LETTERS)?;
        let lock = File::open(&path)?;
        lock.lock()?;
        File::create(path.join(MARK))?;
        Ok(Self { path, lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn lock(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }

    /// A root is left behind only if its forker was killed too.
    fn remove_abandoned_beside(&self) {
        let user = rustix::process::geteuid().as_raw();
        for path in host_files::children(self.path.with_file_name("")) {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            if name.starts_with(PREFIX.as_bytes())
                && let Ok(metadata) = path.symlink_metadata()
                && metadata.is_dir()
                && metadata.uid() == user
                && path.join(MARK).exists()
                && let Ok(lock) = File::open(&path)
                && lock.try_lock().is_ok()
            {
                // The next run tries again.
                let _ = remove_folder(&path);
            }
        }
    }
}

/// Tests compile kernels and scripts into their temporary folders, and load them from there.
fn allows_programs(place: &Path) -> bool {
    rustix::fs::statvfs(place).is_ok_and(|stat| !stat.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

fn create_with_new_name(parent: &Path, prefix: &str, letters: usize) -> io::Result<PathBuf> {
    let created = tempfile::Builder::new()
        .prefix(prefix)
        .rand_bytes(letters)
        .disable_cleanup(true)
        .make_in(parent, |path| DirBuilder::new().mode(0o700).create(path))?;
    Ok(created.path().to_owned())
}

/// The temporary and home folders of a process or a workspace. They are removed when this is
/// dropped.
pub(crate) struct PrivateFolders {
    pub tmp: PathBuf,
    pub home: PathBuf,
}

impl PrivateFolders {
    pub fn create_in(parent: &Path) -> io::Result<Self> {
        Ok(Self {
            tmp: create_with_new_name(parent, "", FOLDER_LETTERS)?,
            home: create_with_new_name(parent, "", FOLDER_LETTERS)?,
        })
    }
}

impl Drop for PrivateFolders {
    fn drop(&mut self) {
        // What this fails to remove goes with its parent.
        let _ = remove_folder(&self.tmp);
        let _ = remove_folder(&self.home);
    }
}
