//! All that a sandbox is told of one process.

use rockrun_pins::Pins;
use std::{
    collections::BTreeMap,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use bstr::BString;
use rockrun_registry::{Checkout, Digest};

use crate::{Supply, folder::ProcessFolder};

/// Its texts may hold placeholders, such as [`OUTPUT`](crate::OUTPUT).
pub struct Invocation<'a> {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: &'a str,
    /// These are put in [`IO`](crate::IO), by name.
    pub files: &'a [(String, BString)],
    /// Files without which it is not to start.
    pub required: &'a [String],
    /// It will connect to [`PORT`](crate::PORT).
    pub connects: bool,
    pub view: View<'a>,
    pub supply: Box<dyn Supply + 'a>,
    /// With none, its randomness and its clocks are left alone.
    pub pins: Option<Pins>,
}

pub enum Stdio {
    /// It reads nothing, and all that it prints goes here.
    Captured(OwnedFd),
    /// It takes over the terminal. The host's userland is then visible too, for a debugger's sake.
    Terminal,
}

/// What one process sees.
pub struct View<'a> {
    pub files: Files,
    pub workspace: Option<Workspace>,
    /// Folders within its home that every process of the sandbox shares.
    pub caches: &'a [String],
    pub devices: Devices,
    pub folder: &'a ProcessFolder,
    /// The folder that it sees as [`OUTPUT`](crate::OUTPUT).
    pub output: &'a Path,
}

impl View<'_> {
    /// Each of its caches, with the folder under `scratch` that holds it.
    pub(crate) fn cache_folders(&self, scratch: &Path) -> std::io::Result<Vec<(&str, PathBuf)>> {
        let mut folders = Vec::new();
        for name in self.caches {
            // A process could make a link of any folder that lay within another cache.
            let folder = scratch.join(format!("cache-{}", Digest::of(name.as_bytes()).short()));
            std::fs::create_dir_all(&folder)?;
            folders.push((name.as_str(), folder));
        }
        Ok(folders)
    }
}

#[derive(Clone)]
pub struct Files {
    pub tree: Arc<Checkout>,
    /// `None` stands for the host's userland.
    pub base: Option<Arc<Checkout>>,
}

/// Processes with the same workspace share their changes to the tree, and `/tmp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Workspace(pub u32);

impl Workspace {
    pub(crate) fn folder_name(self) -> String {
        format!("shared-{}", self.0)
    }
}

/// Paths are absolute, as the process sees them. On the host they lie under `root`.
#[derive(Default)]
pub struct Devices {
    pub root: PathBuf,
    pub nodes: Vec<PathBuf>,
    /// Symlinks, each with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Other nodes that it must be able to open, at a level that cannot hide them.
    pub probed_nodes: Vec<PathBuf>,
    /// Folders of `/sys` that get other content, at a level that can give it.
    pub sysfs: Vec<ReplacedFolder>,
}

pub struct ReplacedFolder {
    pub path: PathBuf,
    /// All that it holds, by relative path. The folders above each entry are implied.
    pub entries: Vec<(PathBuf, Replacement)>,
}

pub enum Replacement {
    Folder,
    File(String),
    /// A file that opens, and that gives `EPERM` when it is read.
    ForbiddenFile,
    /// This file or folder of the host, read-only.
    Host(PathBuf),
}

/// An absolute path, under another root.
pub fn under(root: &Path, path: impl AsRef<Path>) -> PathBuf {
    root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}
