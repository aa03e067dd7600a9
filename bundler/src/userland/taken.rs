//! The folders, files and links that are packed from outside the tree, each to appear at its own path.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::{BString, ByteSlice};

use rockrun_registry::{
    DiskFile, Progress, Reader, Scanned, Store, redate_bytecode, scan_readable,
};

use super::system::leave_driver_to_host;
use crate::{
    Alias, Artifact, Result,
    layers::size_in_words,
    tree_path::{file_name, parent},
};

/// The folder of the tree that holds them, under their absolute paths.
pub const PREFIXES: &str = ".rockrun-prefixes";

/// These hold credentials or history, wherever they lie.
const PRIVATE_NAMES: &str = ".aws .azure .condarc .docker .env .git .git-credentials .gnupg .kube \
    .mambarc .netrc .npmrc .pypirc .ssh pip.conf uv.toml";

/// So do these, at the top of a folder.
const PRIVATE_AT_TOP: [&str; 5] = [
    "condarc",
    "condarc.d",
    "credentials",
    "credentials.json",
    "credentials.toml",
];

/// Of a conda prefix: other environments, downloads, and what sets variables on activation.
const NOT_OF_CONDA: [&str; 3] = ["envs", "pkgs", "etc/conda"];

/// A folder that is taken whole.
pub(super) struct Folder {
    path: PathBuf,
    /// In the order of a tree.
    pub items: Vec<(BString, Scanned)>,
}

#[derive(Default)]
pub(super) struct Taken {
    pub folders: Vec<Folder>,
    /// Files that belong to no folder that can be taken.
    pub files: BTreeSet<PathBuf>,
    /// Links on the way to any of these, each with where it leads in the end.
    pub links: BTreeMap<PathBuf, PathBuf>,
}

fn in_tree(path: &Path) -> BString {
    [PREFIXES.as_bytes(), path.as_os_str().as_bytes()]
        .concat()
        .into()
}

fn alias_of(path: &Path) -> Option<Alias> {
    let outside = path.to_str().filter(|path| Alias::is_possible(path))?;
    Some(Alias {
        outside: outside.to_owned(),
        inside: in_tree(path).to_string(),
    })
}

fn is_left_out(path: &[u8], is_conda: bool) -> bool {
    let is_listed = |paths: &[&str]| paths.iter().any(|listed| listed.as_bytes() == path);
    let is_conda_state = parent(path) == b"conda-meta" && !path.ends_with(b".json");
    PRIVATE_NAMES
        .split(' ')
        .any(|name| name.as_bytes() == file_name(path))
        || is_listed(&PRIVATE_AT_TOP)
        || (is_conda && (is_listed(&NOT_OF_CONDA) || is_conda_state))
}

impl Folder {
    /// Leaves out the `private` folders, and files that are known to hold credentials.
    pub fn scan(path: &Path, private: &[PathBuf]) -> Result<Self> {
        let is_conda = path.join("conda-meta").is_dir();
        let private: Vec<&[u8]> = private
            .iter()
            .filter_map(|folder| Some(folder.strip_prefix(path).ok()?.as_os_str().as_bytes()))
            .collect();
        let is_wanted = |path: &[u8]| !is_left_out(path, is_conda) && !private.contains(&path);
        let mut items = scan_readable(path, Reader::ThisUser, &is_wanted)?;
        redate_bytecode(&mut items);
        Ok(Self {
            path: path.to_owned(),
            items,
        })
    }

    fn holds(&self, path: &Path) -> bool {
        let Ok(within) = path.strip_prefix(&self.path) else {
            return false;
        };
        let names = within.as_os_str().as_bytes().split_str("/");
        within.as_os_str().is_empty()
            || self
                .items
                .binary_search_by(|(item, _)| item.split_str("/").cmp(names.clone()))
                .is_ok()
    }
}

impl Taken {
    pub fn has_in_a_folder(&self, path: &Path) -> bool {
        self.folders.iter().any(|folder| folder.holds(path))
    }

    /// Stores an artifact for each folder, and one for the rest. Loose programs and libraries of the
    /// `searched` folders are shown together, so that a search path can name them at every level.
    pub fn store(
        mut self,
        store: &Store,
        progress: &dyn Progress,
        searched: &[PathBuf],
        aliases: &mut BTreeSet<Alias>,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Artifact>> {
        let mut files = std::mem::take(&mut self.files);
        let mut links = std::mem::take(&mut self.links);
        files.retain(|path| !self.has_in_a_folder(path));
        links.retain(|path, _| !self.has_in_a_folder(path) && alias_of(path).is_some());

        let mut artifacts = Vec::new();
        self.folders.sort_by(|a, b| a.path.cmp(&b.path));
        for folder in self.folders {
            aliases.extend(alias_of(&folder.path));
            artifacts.push(store_folder(store, progress, folder, notes)?);
        }
        for path in files.iter().chain(links.keys()) {
            let folder = path
                .parent()
                .filter(|folder| searched.iter().any(|known| known == folder));
            aliases.extend(folder.and_then(alias_of).or_else(|| alias_of(path)));
        }
        if !files.is_empty() {
            let names: Vec<_> = files.iter().map(|path| path.to_string_lossy()).collect();
            notes.push(format!("took {}", names.join(", ")));
        }
        if !files.is_empty() || !links.is_empty() {
            artifacts.push(store_loose(store, progress, &files, &links)?);
        }
        Ok(artifacts)
    }
}

fn store_folder(
    store: &Store,
    progress: &dyn Progress,
    mut folder: Folder,
    notes: &mut Vec<String>,
) -> Result<Artifact> {
    let at = in_tree(&folder.path);
    leave_driver_to_host(&mut folder.items);
    let written = store.write_scanned(&at, progress, &at, folder.items)?;
    let name = folder.path.display().to_string();
    notes.push(format!("took {name}: {}", size_in_words(&written)));
    Ok(Artifact {
        name,
        tree: written.tree,
    })
}

fn store_loose(
    store: &Store,
    progress: &dyn Progress,
    files: &BTreeSet<PathBuf>,
    links: &BTreeMap<PathBuf, PathBuf>,
) -> Result<Artifact> {
    let on_disk = DiskFile::all_at(files.iter().map(PathBuf::as_path))?;
    let (tree, _) = store.write_tree(
        Some(PREFIXES.as_bytes()),
        progress,
        |writer| -> Result<()> {
            for (path, file) in files.iter().zip(on_disk) {
                writer.file(in_tree(path), file)?;
            }
            for (path, target) in links {
                writer.symlink(in_tree(path), target.as_os_str().as_bytes().into())?;
            }
            Ok(())
        },
    )?;
    Ok(Artifact {
        name: PREFIXES.into(),
        tree,
    })
}
