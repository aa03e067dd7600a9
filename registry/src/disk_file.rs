//! A file that is read when a worker gets to it.

use std::{
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use bstr::BString;
use cap_std::{ambient_authority, fs::Dir};

use crate::{Error, IoResultExt, Result, bytecode::redate, stamp::Stamp};

/// The open folder that files are read from, and its path for messages.
pub(crate) struct Root {
    pub dir: Dir,
    pub path: PathBuf,
}

impl Root {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let dir = Dir::open_ambient_dir(path, ambient_authority())
            .doing(|| format!("read {}", path.display()))?;
        Ok(Arc::new(Self {
            dir,
            path: path.to_owned(),
        }))
    }
}

/// A regular file as it was when it was listed.
#[derive(Clone)]
pub struct DiskFile {
    root: Arc<Root>,
    path: BString,
    pub(crate) stamp: Stamp,
    /// If it is Python's bytecode, when its source was last changed.
    pub(crate) source_time: Option<u32>,
}

impl DiskFile {
    pub(crate) fn new(root: Arc<Root>, path: BString, stamp: Stamp) -> Self {
        Self {
            root,
            path,
            stamp,
            source_time: None,
        }
    }

    /// The regular files that `paths` lead to, following symlinks.
    pub fn all_at<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<Vec<Self>> {
        let root = Root::open(Path::new("/"))?;
        let locate = |path: &Path| {
            let reading = || format!("read {}", path.display());
            let real = path.canonicalize().doing(reading)?;
            let stamp = Stamp::from(rustix::fs::stat(&real).doing(reading)?);
            if !stamp.kind().is_file() {
                return Err(Error::Invalid(format!(
                    "{} is not a regular file",
                    path.display()
                )));
            }
            Ok(Self::new(
                root.clone(),
                real.as_os_str().as_bytes()[1..].into(),
                stamp,
            ))
        };
        paths.into_iter().map(locate).collect()
    }

    pub fn size(&self) -> u64 {
        self.stamp.size
    }

    pub fn is_executable(&self) -> bool {
        self.stamp.mode & 0o111 != 0
    }

    pub fn location(&self) -> PathBuf {
        self.root.path.join(OsStr::from_bytes(&self.path))
    }

    /// Fills `buffer` from `offset`, and fails if the file's content has changed since it was
    /// listed.
    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let reading = || format!("read {}", self.location().display());
        let file = self
            .root
            .dir
            .open(OsStr::from_bytes(&self.path))
            .doing(reading)?
            .into_std();
        let read = file.read_exact_at(buffer, offset);
        let now = Stamp::from(rustix::fs::fstat(&file).doing(reading)?);
        if !now.equals_except_for_ctime(&self.stamp) {
            return Err(Error::Invalid(format!(
                "{} changed while it was being packed",
                self.location().display()
            )));
        }
        if offset == 0
            && let Some(time) = self.source_time
        {
            redate(buffer, time);
        }
        read.doing(reading)
    }
}
