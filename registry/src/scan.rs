//! Lists a folder on disk, on every core, without following symlinks.

use std::{
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    sync::Arc,
};

use bstr::BString;
use cap_std::fs::Dir;
use rayon::prelude::*;
use rustix::fs::{Access, AtFlags, FileType};

use crate::{DiskFile, Error, IoResultExt, Result, disk_file::Root, stamp::Stamp, tree::MAX_DEPTH};

pub enum Scanned {
    File(DiskFile),
    Symlink(BString),
    Folder,
    /// A socket, FIFO or device, which holds no data.
    Special,
}

/// Who must be able to read a file or a folder, for it to be listed.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Anyone,
    ThisUser,
}

pub fn scan(root: &Path, keep: &(dyn Fn(&[u8]) -> bool + Sync)) -> Result<Vec<(BString, Scanned)>> {
    Walk {
        root: Root::open(root)?,
        keep,
        reader: None,
    }
    .all()
}

/// As [`scan`], but it leaves out what `reader` may not read.
pub fn scan_readable(
    root: &Path,
    reader: Reader,
    keep: &(dyn Fn(&[u8]) -> bool + Sync),
) -> Result<Vec<(BString, Scanned)>> {
    Walk {
        root: Root::open(root)?,
        keep,
        reader: Some(reader),
    }
    .all()
}

/// A folder's entries by name, and a listing for each of them that is a folder.
struct Listing {
    entries: Vec<(BString, Scanned)>,
    subfolders: Vec<Listing>,
}

impl Listing {
    fn flatten_into(self, found: &mut Vec<(BString, Scanned)>) {
        let mut subfolders = self.subfolders.into_iter();
        for (path, item) in self.entries {
            let is_folder = matches!(item, Scanned::Folder);
            found.push((path, item));
            if is_folder && let Some(inner) = subfolders.next() {
                inner.flatten_into(found);
            }
        }
    }
}

struct Walk<'a> {
    root: Arc<Root>,
    keep: &'a (dyn Fn(&[u8]) -> bool + Sync),
    reader: Option<Reader>,
}

impl Walk<'_> {
    fn all(&self) -> Result<Vec<(BString, Scanned)>> {
        let mut found = Vec::new();
        self.folder(&self.root.dir, b"", 0)?
            .flatten_into(&mut found);
        Ok(found)
    }

    fn is_hidden_from_reader(&self, dir: &Dir, name: &std::ffi::OsStr, stamp: Stamp) -> bool {
        let (bits, access) = if stamp.kind().is_dir() {
            (0o005, Access::READ_OK | Access::EXEC_OK)
        } else {
            (0o004, Access::READ_OK)
        };
        let is_public = stamp.mode & bits == bits;
        match self.reader {
            None => false,
            Some(Reader::Anyone) => !is_public,
            Some(Reader::ThisUser) => {
                !is_public && rustix::fs::accessat(dir, name, access, AtFlags::empty()).is_err()
            }
        }
    }
    fn folder(&self, dir: &Dir, prefix: &[u8], depth: usize) -> Result<Listing> {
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
        let mut names = Vec::new();
        for entry in dir.entries().doing(|| reading(prefix))? {
            names.push(entry.doing(|| reading(prefix))?.file_name());
        }
        names.sort_unstable();
        for name in names {
            let path = BString::from([prefix, name.as_bytes()].concat());
            if !(self.keep)(&path) {
                continue;
            }
            let stamp = Stamp::from(
                rustix::fs::statat(dir, &name, AtFlags::SYMLINK_NOFOLLOW)
                    .doing(|| reading(&path))?,
            );
            if self.is_hidden_from_reader(dir, &name, stamp) {
                continue;
            }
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
        let subfolders = folders.into_par_iter().map(inner).collect::<Result<_>>()?;
        Ok(Listing {
            entries: found,
            subfolders,
        })
    }
}
