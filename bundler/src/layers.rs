//! Stored artifacts, laid over one another into one tree.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

use bstr::ByteSlice;
use rockrun_registry::{Digest, Fetcher, Tree, Written};

use crate::{
    Alias, Artifact, ArtifactId, Error, Result,
    tree_path::{file_name, join, parent},
};

/// A stored artifact.
pub(crate) struct Layer {
    pub name: String,
    pub digest: Digest,
    pub tree: Tree,
    /// The folder on disk that holds just what lies under `at` in the tree, if there is one.
    pub folder: Option<PathBuf>,
    pub at: String,
}

/// Every artifact, and the one tree that they make.
pub(crate) struct Layers {
    pub layers: Vec<Layer>,
    pub tree: Tree,
    /// The whole tree on disk, if some artifact has no folder of its own.
    pub checkout: Option<PathBuf>,
}

/// Such as `20 files, 1.5 MB`.
pub(crate) fn size_in_words(&Written { files, bytes, .. }: &Written) -> String {
    let noun = if files == 1 { "file" } else { "files" };
    format!(
        "{files} {noun}, {}",
        bytesize::ByteSize(bytes).display().si()
    )
}

impl Layer {
    fn alias(&self) -> Option<Alias> {
        let outside = self.folder.as_ref()?.to_str()?;
        if !Alias::is_possible(outside) {
            return None;
        }
        Some(Alias {
            outside: outside.to_owned(),
            inside: self.at.clone(),
        })
    }
}

impl Layers {
    /// Programs and CTest files must be on disk to be looked into, so the tree is checked out if
    /// any artifact has no folder of its own.
    pub fn merge(layers: Vec<Layer>, fetcher: &Fetcher) -> Result<Self> {
        let tree = Tree::merge(layers.iter().map(|layer| &layer.tree)).map_err(|conflict| {
            let first = &layers[conflict.layers.0].name;
            let second = &layers[conflict.layers.1].name;
            let message = format!(
                "the artifacts `{first}` and `{second}` disagree on {:?}",
                conflict.path
            );
            Error::input(message)
                .hint("`exclude` it from one, or give one a folder of its own with `at`")
        })?;
        let mut checkout = None;
        if layers.iter().any(|layer| layer.folder.is_none()) {
            let digests: Vec<Digest> = layers.iter().map(|layer| layer.digest).collect();
            checkout = Some(fetcher.checkout(&tree, &digests)?);
        }
        Ok(Self {
            layers,
            tree,
            checkout,
        })
    }

    pub fn artifacts(&self) -> Vec<Artifact> {
        self.layers
            .iter()
            .map(|layer| Artifact {
                name: layer.name.clone(),
                tree: layer.digest,
            })
            .collect()
    }

    /// Aliases from the artifacts' folders on this machine to their places in the tree.
    pub fn aliases(&self) -> impl Iterator<Item = Alias> {
        self.layers.iter().filter_map(Layer::alias)
    }

    /// The artifacts that have this path.
    pub fn holders(&self, path: &[u8]) -> impl Iterator<Item = ArtifactId> {
        ArtifactId::all(self.layers.len())
            .filter(|&artifact| self.layers[artifact].tree.get(path).is_some())
    }

    /// The name of the first artifact that has this path, or an empty text if none does.
    pub fn holder_name(&self, path: &[u8]) -> &str {
        self.holders(path)
            .next()
            .map_or("", |artifact| &self.layers[artifact].name)
    }

    /// Where a path of the tree can be read.
    pub fn on_disk(&self, path: &[u8]) -> Option<PathBuf> {
        let layer = &self.layers[self.holders(path).next()?];
        match &layer.folder {
            Some(folder) => {
                let within = path[layer.at.len()..].trim_start_with(|c| c == '/');
                Some(folder.join(OsStr::from_bytes(within)))
            }
            None => Some(self.checkout.as_ref()?.join(OsStr::from_bytes(path))),
        }
    }

    /// Where a path lies on disk, if it is a link that leads to a file outside the tree.
    pub fn link_to_outside(&self, path: &[u8]) -> Option<PathBuf> {
        if self.tree.resolve(path).is_some() {
            return None;
        }
        let folder = self.tree.resolve(parent(path))?;
        self.on_disk(&join(&folder, file_name(path)))
            .filter(|link| link.is_file())
    }

    /// Whether a path leads, through any links, to something other than a folder.
    pub fn is_file(&self, path: &[u8]) -> bool {
        self.tree
            .resolve(path)
            .is_some_and(|real| !self.tree.has_folder(&real))
    }
}
