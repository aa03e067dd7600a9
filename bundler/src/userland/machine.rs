//! The packing machine: where it finds programs, and which of its folders are an environment or an SDK.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::{elf::Elf, system};

/// A folder that has one of these is a Python or conda environment.
const ENVIRONMENT_MARKS: [&str; 2] = ["pyvenv.cfg", "conda-meta"];

/// An SDK's programs and libraries lie within these of its folders.
const CODE_FOLDERS: [&str; 6] = ["bin", "sbin", "lib", "lib64", "libexec", "targets"];

/// A folder that has one of these is somebody's work, and no SDK.
const SOURCE_MARKS: [&str; 2] = [".git", "CMakeLists.txt"];

/// Unrelated things lie side by side in these.
const SHARED_FOLDERS: &str = "/ /data /dev /etc /home /media /mnt /opt /proc /root /run /srv /sys \
    /tmp /usr /usr/local /usr/local/bin /usr/local/etc /usr/local/lib /usr/local/lib64 \
    /usr/local/share /usr/src /var /var/lib /var/tmp";

pub(crate) struct Machine {
    /// The absolute folders of `PATH`, and then the usual ones.
    pub search_path: Vec<PathBuf>,
    pub library_path: Vec<PathBuf>,
    /// The user's home folder and the local store.
    pub private: Vec<PathBuf>,
    /// The folders that are packed as artifacts.
    pub artifacts: Vec<PathBuf>,
}

pub(super) fn is_program(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
}

fn is_native(path: &Path) -> bool {
    path.is_file() && Elf::read(path).is_some()
}

fn has_any(folder: &Path, names: &[&str]) -> bool {
    names.iter().any(|name| folder.join(name).exists())
}

impl Machine {
    pub fn find_program(&self, word: &str) -> Option<PathBuf> {
        let mut paths = self.search_path.iter().map(|folder| folder.join(word));
        paths.find(|path| is_program(path))
    }

    /// The names on `PATH` that may mean something other than the distribution's program.
    pub fn added_programs(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for folder in &self.search_path {
            if !Self::is_usual(folder) {
                let entries = fs::read_dir(folder).into_iter().flatten().flatten();
                names.extend(entries.filter_map(|entry| entry.file_name().into_string().ok()));
            }
        }
        names
    }

    /// Whether a folder is on every test's `PATH`, with the distribution's programs.
    pub fn is_usual(folder: &Path) -> bool {
        ["/usr/bin", "/bin", "/usr/sbin", "/sbin"]
            .map(Path::new)
            .contains(&folder)
    }

    /// Whether taking a folder whole would take what the tests have nothing to do with.
    pub fn is_shared(&self, folder: &Path) -> bool {
        SHARED_FOLDERS
            .split(' ')
            .any(|shared| folder == Path::new(shared))
            || folder.parent() == Some(Path::new("/home"))
            || self.private.iter().any(|private| private == folder)
    }

    /// The environment or SDK to which a path belongs. The path has no link in it.
    pub fn prefix_of<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        let mut folders: Vec<&Path> = path
            .ancestors()
            .filter(|folder| !self.is_shared(folder))
            .collect();
        if let Some(environment) = folders
            .iter()
            .find(|folder| has_any(folder, &ENVIRONMENT_MARKS))
        {
            return Some(environment);
        }
        // An SDK may have another within it, as ROCm has LLVM.
        folders.reverse();
        let is_code = is_native(path) || is_program(path);
        folders
            .into_iter()
            .find(|folder| self.may_be_sdk(folder) && is_sdk_of(folder, path, is_code))
    }

    fn may_be_sdk(&self, folder: &Path) -> bool {
        // Tools keep their credentials beside their programs, as in `~/.cargo`.
        let is_hidden = folder
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let lies_in_home = self
            .private
            .iter()
            .any(|private| folder.parent() == Some(private));
        if is_hidden && lies_in_home {
            return false;
        }
        let mut others = self.private.iter().chain(&self.artifacts);
        folder.is_dir()
            && !others.any(|other| other.starts_with(folder))
            && !has_any(folder, &SOURCE_MARKS)
    }

    /// Whether a bundle with the captured base gets this path just because a test names it.
    pub fn provides(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|real| {
            system::has_absolute(&real) || self.prefix_of(&real).is_some() || is_native(&real)
        })
    }
}

fn is_sdk_of(folder: &Path, path: &Path, is_code: bool) -> bool {
    if has_any(folder, &["lib", "lib64"]) && has_any(folder, &["bin", "include"]) {
        return true;
    }
    let next = path
        .strip_prefix(folder)
        .ok()
        .and_then(|rest| rest.iter().next());
    let is_in_code_folder = CODE_FOLDERS
        .iter()
        .any(|name| next == Some(OsStr::new(name)));
    is_code && (is_in_code_folder || folder.parent() == Some(Path::new("/opt")))
}
