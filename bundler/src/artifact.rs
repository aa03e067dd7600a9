//! Stores artifacts, and lays them over one another.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::{BString, ByteSlice};
use rockrun_policy::sdk::glob_matches;
use rockrun_registry::{Context, Digest, Scanned, Tree, scan};

use crate::{Alias, Error, Packer, Result, config::ArtifactSource};

/// A stored artifact whose files can also be read on disk.
pub(crate) struct Layer {
    pub name: String,
    pub digest: Digest,
    pub tree: Tree,
    /// The folder on disk that holds what lies under `at` in the tree.
    pub folder: PathBuf,
    pub at: String,
}

/// Every artifact, and the one tree that they make.
pub(crate) struct Layers {
    pub layers: Vec<Layer>,
    pub tree: Tree,
}

/// Joins two paths in a tree, either of which may be empty.
pub(crate) fn join(folder: &[u8], path: &[u8]) -> BString {
    if folder.is_empty() || path.is_empty() {
        [folder, path].concat().into()
    } else {
        [folder, b"/", path].concat().into()
    }
}

pub(crate) fn parent(path: &[u8]) -> &[u8] {
    path.rsplit_once_str("/").map_or(b"", |(folder, _)| folder)
}

pub(crate) fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit_once_str("/").map_or(path, |(_, name)| name)
}

impl ArtifactSource {
    /// A glob with a slash is matched against the whole path, and any other against each name.
    pub fn keeps(&self, path: &[u8]) -> bool {
        let excludes = |glob: &String| {
            let subject = if glob.trim_end_matches('/').contains('/') { path } else { file_name(path) };
            glob_matches(glob.trim_matches('/'), &subject.to_str_lossy())
        };
        file_name(path) != b".git" && !self.exclude.iter().any(excludes)
    }
}

impl Packer<'_> {
    pub(crate) fn folder(&self, source: &ArtifactSource, notes: &mut Vec<String>) -> Result<Layer> {
        let folder = source.path.canonicalize().doing(|| format!("read {}", source.path.display()))?;
        let own_store = self.store.path().strip_prefix(&folder).ok().map(|path| path.as_os_str().as_bytes());
        let found = scan(&folder, &|path| source.keeps(path) && Some(path) != own_store)?;
        for (path, _) in found.iter().filter(|(_, item)| matches!(item, Scanned::Special)) {
            notes.push(format!("left out {path:?} of `{}`: it is a socket, FIFO or device", source.name));
        }
        let key = [folder.as_os_str().as_bytes(), b"\0", source.at.as_bytes()].concat();
        let (digest, tree) = self.store.write_tree(Some(&key), self.progress, |writer| {
            found.into_iter().try_for_each(|(path, item)| writer.scanned(join(source.at.as_bytes(), &path), item))
        })?;
        Ok(Layer { name: source.name.clone(), digest, tree, folder, at: source.at.clone() })
    }
}

impl Layer {
    pub fn alias(&self) -> Option<Alias> {
        let outside = self.folder.to_str().filter(|outside| Alias::is_possible(outside))?;
        Some(Alias { outside: outside.to_owned(), inside: self.at.clone() })
    }
}

impl Layers {
    pub fn new(layers: Vec<Layer>) -> Result<Self> {
        let tree = Tree::merge(layers.iter().map(|layer| &layer.tree)).map_err(|conflict| {
            let (first, second) = (&layers[conflict.layers.0].name, &layers[conflict.layers.1].name);
            let message = format!("the artifacts `{first}` and `{second}` disagree on {:?}", conflict.path);
            Error::input(message).hint("`exclude` it from one, or give one a folder of its own with `at`")
        })?;
        Ok(Self { layers, tree })
    }

    /// The positions of the artifacts that hold this entry.
    pub fn holders<'a>(&'a self, path: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
        (0..self.layers.len()).filter(|&at| self.layers[at].tree.get(path).is_some())
    }

    /// Where an entry of the tree can be read.
    pub fn on_disk(&self, path: &[u8]) -> Option<PathBuf> {
        let layer = &self.layers[self.holders(path).next()?];
        Some(layer.folder.join(OsStr::from_bytes(path[layer.at.len()..].trim_start_with(|c| c == '/'))))
    }

    /// The artifact that a path on this machine lies in, and the path that it has in the tree.
    pub fn inside(&self, outside: &Path) -> Option<(&Layer, BString)> {
        let within = |layer: &Layer| {
            Some(join(layer.at.as_bytes(), outside.strip_prefix(&layer.folder).ok()?.as_os_str().as_bytes()))
        };
        self.layers
            .iter()
            .filter_map(|layer| Some((layer, within(layer)?)))
            .max_by_key(|(layer, _)| layer.folder.as_os_str().len())
    }
}
