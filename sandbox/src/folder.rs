//! A process's own folder on disk, through which files go in and come out.

use std::{
    fs::{self, File},
    io::{self, BufReader},
    path::{Path, PathBuf},
    sync::Mutex,
};

use bstr::BString;
use cap_std::{
    ambient_authority,
    fs::{Dir, OpenOptions, OpenOptionsExt, PermissionsExt},
};
use rustix::fs::{CWD, FileType, Mode, OFlags};

use crate::short_paths::PrivateFolders;

/// The process sees only its `io` folder. All of it is removed when this is dropped.
pub struct ProcessFolder {
    path: PathBuf,
    /// The process's folders that lie elsewhere, and are removed with this one.
    adopted: Mutex<Vec<PrivateFolders>>,
}

impl ProcessFolder {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(path.join("io"))?;
        Ok(Self {
            path,
            adopted: Mutex::default(),
        })
    }

    pub(crate) fn adopt(&self, folders: PrivateFolders) {
        self.adopted.lock().unwrap().push(folders);
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn io(&self) -> io::Result<Dir> {
        Dir::open_ambient_dir(self.path.join("io"), ambient_authority())
    }

    /// Puts files in `io`. A script becomes executable.
    pub(crate) fn write(&self, files: &[(String, BString)]) -> io::Result<()> {
        let io = self.io()?;
        for (name, content) in files {
            io.write(name, content)?;
            rustix::fs::futimens(io.open(name)?, &rockrun_registry::fixed_times())?;
            if content.starts_with(b"#!") {
                io.set_permissions(name, PermissionsExt::from_mode(0o755))?;
            }
        }
        Ok(())
    }

    /// Makes a FIFO in `io`. Being open for writing too, it never reads as closed.
    pub fn make_fifo(&self, name: &str) -> io::Result<File> {
        let path = self.path.join("io").join(name);
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        Ok(rustix::fs::open(
            &path,
            OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }

    /// A file that the process wrote in `io`.
    pub fn written(&self, name: &str) -> io::Result<BufReader<File>> {
        let file = open_untrusted(&self.io()?, Path::new(name))?;
        Ok(BufReader::with_capacity(1 << 16, file))
    }

    /// A file for the process's output, where that need not be followed as it comes.
    pub fn printed_path(&self) -> PathBuf {
        self.path.join("printed")
    }

    pub fn printed(&self) -> io::Result<BufReader<File>> {
        Ok(BufReader::with_capacity(
            1 << 16,
            File::open(self.printed_path())?,
        ))
    }
}

impl Drop for ProcessFolder {
    fn drop(&mut self) {
        // What this fails to remove goes with the sandbox's scratch folder.
        let _ = rockrun_registry::remove_folder(&self.path);
    }
}

/// Opens a file in a folder that a process could write: no link leads out of it, and a FIFO does
/// not block.
pub(crate) fn open_untrusted(folder: &Dir, path: &Path) -> io::Result<File> {
    Ok(folder
        .open_with(
            path,
            OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK),
        )?
        .into_std())
}
