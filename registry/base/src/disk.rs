//! Work on folders that tests, other users and power cuts also have a hand in.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    num::NonZero,
    ops::Range,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::{Advice, Timespec, Timestamps};

use crate::{IoResultExt, Result};

const OWN_PREFIX: &str = "rockrun-";

/// More files than this are synced with their whole file system, which is one wait instead of many.
const SYNCED_ONE_BY_ONE: usize = 32;

/// A folder that lies deeper than this is moved up before it is emptied, so that paths stay short.
const MAX_REMOVAL_DEPTH: usize = 8;

/// A fresh name for a working file or folder. Clean-up removes only names of this form.
pub fn own_name() -> String {
    format!("{OWN_PREFIX}{:032x}", fastrand::u128(..))
}

pub fn is_own_name(name: &OsStr) -> bool {
    match name.to_str().and_then(|name| name.strip_prefix(OWN_PREFIX)) {
        Some(digits) => digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => false,
    }
}

/// Starts writing these bytes to the disk, so that a later sync has less to wait for.
pub fn start_writeback(file: &File, bytes: Range<u64>) {
    // The kernel drops only pages that are already on the disk, and these are not.
    let _ = rustix::fs::fadvise(
        file,
        bytes.start,
        NonZero::new(bytes.end - bytes.start),
        Advice::DontNeed,
    );
}

/// Returns once these files of `folder`, and their names, are on the disk. One that is gone is
/// passed over.
pub fn sync_files(folder: &Path, names: &[String]) -> io::Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    if names.len() > SYNCED_ONE_BY_ONE {
        return Ok(rustix::fs::syncfs(File::open(folder)?)?);
    }
    for name in names {
        match File::open(folder.join(name)) {
            Ok(file) => file.sync_all()?,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(cause),
        }
    }
    File::open(folder)?.sync_all()
}

/// Gives the owner full access to a file or folder, whatever mode a test left on it.
pub fn reclaim(path: &Path, metadata: &fs::Metadata) -> io::Result<()> {
    let needed = if metadata.is_dir() { 0o700 } else { 0o600 };
    let mode = metadata.permissions().mode();
    if metadata.is_symlink() || mode & needed == needed {
        return Ok(());
    }
    fs::set_permissions(path, fs::Permissions::from_mode(mode | needed))
}

/// Removes a folder and all that it holds, if it exists, whatever its modes and however deep it is.
pub fn remove_folder(root: &Path) -> Result<()> {
    let remove = || {
        let metadata = root.symlink_metadata()?;
        if !metadata.is_dir() {
            return fs::remove_file(root);
        }
        reclaim(root, &metadata)?;
        let mut moved_up = Vec::new();
        empty_folder(root, 0, root, &mut moved_up)?;
        while let Some(folder) = moved_up.pop() {
            empty_folder(&folder, 1, root, &mut moved_up)?;
            fs::remove_dir(folder)?;
        }
        fs::remove_dir(root)
    };
    match remove() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.doing(|| format!("remove {}", root.display())),
    }
}

fn empty_folder(
    folder: &Path,
    depth: usize,
    root: &Path,
    moved_up: &mut Vec<PathBuf>,
) -> io::Result<()> {
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    for entry in entries {
        let path = entry.path();
        if !entry.file_type()?.is_dir() {
            fs::remove_file(path)?;
            continue;
        }
        reclaim(&path, &entry.metadata()?)?;
        if depth < MAX_REMOVAL_DEPTH {
            empty_folder(&path, depth + 1, root, moved_up)?;
            fs::remove_dir(path)?;
        } else {
            let higher = root.join(own_name());
            fs::rename(path, &higher)?;
            moved_up.push(higher);
        }
    }
    Ok(())
}

/// The time of every file, symlink and folder that a test sees: 2000-01-01, in seconds since 1970.
pub const FIXED_MTIME: i64 = 946_684_800;

pub fn fixed_times() -> Timestamps {
    let time = Timespec {
        tv_sec: FIXED_MTIME,
        tv_nsec: 0,
    };
    Timestamps {
        last_access: time,
        last_modification: time,
    }
}
