//! Lists a folder on disk, on every core, without following symlinks.

use std::{
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    sync::Arc,
};

use bstr::BString;
use cap_std::fs::Dir;
use rayon::prelude::*;
use rustix::fs::{AtFlags, FileType};

use crate::{
    DiskFile, Error, IoResultExt, Result,
    disk_file::Root,
    stamp::Stamp,
    tree::{MAX_DEPTH, path_order},
};

pub enum Scanned {
    File(DiskFile),
    Symlink(BString),
    Folder,
    /// A socket, FIFO or device, which holds no data.
    Special,
}

/// Everything under `root` by relative path, in tree order. `keep` sees each path first, and can
/// leave it out along with all that it holds.
pub fn scan(root: &Path, keep: &(dyn Fn(&[u8]) -> bool + Sync)) -> Result<Vec<(BString, Scanned)>> {
    let walk = Walk {
        root: Root::open(root)?,
        keep,
    };
    let mut found = walk.folder(&walk.root.dir, b"", 0)?;
    found.par_sort_unstable_by(|a, b| path_order(&a.0, &b.0));
    Ok(found)
}

struct Walk<'a> {
    root: Arc<Root>,
    keep: &'a (dyn Fn(&[u8]) -> bool + Sync),
}

impl Walk<'_> {
    fn folder(&self, dir: &Dir, prefix: &[u8], depth: usize) -> Result<Vec<(BString, Scanned)>> {
        let reading = |path: &[u8]| {
            format!(
                "read {}",
                self.root
                    .path
                    .join(std::ffi::OsStr::from_bytes(path))
                    .display()
            )
        };
        if depth > MAX_DEPTH {
            return Err(Error::Invalid(format!(
                "cannot {}: it is more than {MAX_DEPTH} folders deep",
                reading(prefix)
            )));
        }
        let mut found = Vec::new();
        let mut folders = Vec::new();
        for entry in dir.entries().doing(|| reading(prefix))? {
            let name = entry.doing(|| reading(prefix))?.file_name();
            let path = BString::from([prefix, name.as_bytes()].concat());
            if !(self.keep)(&path) {
                continue;
            }
            let stamp = Stamp::from(
                rustix::fs::statat(dir, &name, AtFlags::SYMLINK_NOFOLLOW)
                    .doing(|| reading(&path))?,
            );
            let item = match stamp.kind() {
                FileType::RegularFile => {
                    Scanned::File(DiskFile::new(self.root.clone(), path.clone(), stamp))
                }
                FileType::Symlink => {
                    let target = dir.read_link_contents(&name).doing(|| reading(&path))?;
                    Scanned::Symlink(target.into_os_string().into_vec().into())
                }
                FileType::Directory => {
                    folders.push((name, [&path, b"/".as_slice()].concat()));
                    Scanned::Folder
                }
                _ => Scanned::Special,
            };
            found.push((path, item));
        }
        let inner = |(name, prefix): (_, Vec<u8>)| {
            self.folder(
                &dir.open_dir(name).doing(|| reading(&prefix))?,
                &prefix,
                depth + 1,
            )
        };
        let subfolders: Vec<_> = folders.into_par_iter().map(inner).collect::<Result<_>>()?;
        found.extend(subfolders.into_iter().flatten());
        Ok(found)
    }
}
