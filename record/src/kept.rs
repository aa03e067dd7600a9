//! Makes the files that a process left in `ROCKRUN_OUTPUT` part of the run.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    sync::Mutex,
};

use rockrun_registry::{reclaim, remove_folder};

use crate::{ProcessId, secrets::Secrets, some_of};

/// The most that one run keeps. A sparse file counts with its whole length.
const MAX_BYTES: u64 = 8 << 30;
const MAX_FILES: u64 = 1_000_000;

/// What lies deeper than this, or has a longer path, is left out.
const MAX_DEPTH: usize = 64;
const MAX_PATH: usize = 2048;

/// Shared by the threads of all processes of a run.
pub struct KeptFiles {
    /// The run's folder. A process writes in `unmasked/PROCESS`, and what is kept goes to
    /// `output/PROCESS`.
    folder: PathBuf,
    totals: Mutex<Totals>,
}

/// What has been kept so far.
#[derive(Default)]
struct Totals {
    files: u64,
    bytes: u64,
}

/// The names of the files that are not kept as they were written.
#[derive(Default)]
struct Changes {
    left_out: Vec<String>,
    masked: Vec<String>,
}

impl KeptFiles {
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            totals: Mutex::default(),
        }
    }

    /// The folder that a process sees as `ROCKRUN_OUTPUT`.
    pub fn written_by(&self, process: ProcessId) -> PathBuf {
        self.folder.join(format!("unmasked/{process}"))
    }

    /// Keeps a finished process's files, with secrets masked. Returns a note for each way in which
    /// they differ from what it wrote.
    pub fn keep(&self, process: ProcessId, secrets: &Secrets) -> Vec<String> {
        let written = self.written_by(process);
        if fs::remove_dir(&written).is_ok() {
            return Vec::new();
        }
        let mut changes = Changes::default();
        let moved = self.move_files(
            &written,
            &self.folder.join(format!("output/{process}")),
            secrets,
            &mut changes,
        );
        // What this fails to remove goes with the run's folder.
        let _ = remove_folder(&written);
        let mut notes = Vec::new();
        if let Err(why) = moved {
            notes.push(format!(
                "not all files of process {process} could be kept: {why}"
            ));
        }
        if !changes.left_out.is_empty() {
            notes.push(format!(
                "process {process} left files past the limits, which are not kept: {}",
                some_of(&changes.left_out)
            ));
        }
        if !changes.masked.is_empty() {
            notes.push(format!(
                "a secret was masked in kept files of process {process}: {}",
                some_of(&changes.masked)
            ));
        }
        notes.into_iter().map(|note| secrets.masked(note)).collect()
    }

    fn move_files(
        &self,
        from: &Path,
        to: &Path,
        secrets: &Secrets,
        changes: &mut Changes,
    ) -> io::Result<()> {
        let mut files = regular_files(from, changes)?;
        // The smallest go first, so that one huge file does not crowd out the others.
        files.sort();
        for (size, path) in files {
            if !self.take_room(size) {
                changes.left_out.push(path.display().to_string());
                continue;
            }
            let mut name = path.clone().into_os_string().into_vec();
            let is_renamed = secrets.mask(&mut name);
            let mut target = to.join(OsString::from_vec(name));
            // Names that differed only in a secret are now the same.
            while target.exists() {
                target.as_mut_os_string().push("_");
            }
            if secrets.mask_file(&from.join(&path))? || is_renamed {
                changes.masked.push(path.display().to_string());
            }
            fs::create_dir_all(target.parent().unwrap_or(to))?;
            fs::rename(from.join(&path), target)?;
        }
        Ok(())
    }

    fn take_room(&self, size: u64) -> bool {
        let Totals { files, bytes } = &mut *self.totals.lock().unwrap();
        if *files == MAX_FILES || size > MAX_BYTES - *bytes {
            return false;
        }
        *files += 1;
        *bytes += size;
        true
    }
}

/// Each file's size and relative path. A symlink is no file: it would lead whoever exports it to a
/// file of their own.
fn regular_files(root: &Path, changes: &mut Changes) -> io::Result<Vec<(u64, PathBuf)>> {
    reclaim(root, &root.symlink_metadata()?)?;
    let mut files = Vec::new();
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder))? {
            let entry = entry?;
            let path = folder.join(entry.file_name());
            if path.as_os_str().len() > MAX_PATH || path.components().count() > MAX_DEPTH {
                changes.left_out.push(path.display().to_string());
                continue;
            }
            let metadata = entry.metadata()?;
            reclaim(&entry.path(), &metadata)?;
            if metadata.is_dir() {
                folders.push(path);
            } else if metadata.is_file() {
                files.push((metadata.len(), path));
            }
        }
    }
    Ok(files)
}
