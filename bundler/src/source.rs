//! The folders and archives from which artifacts are made.

use std::path::{Path, PathBuf};

use crate::{
    Error, Result,
    archive::{Archive, is_url},
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    Folder(PathBuf),
    Archive(Archive),
}

#[derive(Debug)]
pub(crate) struct ArtifactSource {
    pub name: String,
    pub source: Source,
    /// The folder of the tree that it goes in.
    pub at: String,
    /// Globs on paths to leave out.
    pub exclude: Vec<String>,
}

/// The last name in a path, or in the folder that it means.
pub(crate) fn base_name(path: &Path) -> String {
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    path.file_name()
        .or(real.file_name())
        .unwrap_or("root".as_ref())
        .to_string_lossy()
        .into_owned()
}

impl Source {
    /// What is at a path or a URL. A relative path is taken from `base`.
    pub fn at(location: &str, base: &Path) -> Result<Self> {
        let archive = if is_url(location) {
            Archive::at(location)
        } else {
            let path = base.join(location);
            let metadata = path
                .metadata()
                .map_err(|why| Error::input(format!("cannot read {}: {why}", path.display())))?;
            if metadata.is_dir() {
                return Ok(Self::Folder(path));
            }
            Archive::at(&path.to_string_lossy())
        };
        archive.map(Self::Archive).ok_or_else(|| {
            Error::input(format!("{location} is neither a folder nor an archive"))
                .hint("archives end in .tar, .tar.gz, .tar.xz, .tar.zst or .zip")
        })
    }

    pub fn name(&self) -> String {
        match self {
            Self::Folder(path) => base_name(path),
            Self::Archive(archive) => archive.stem.clone(),
        }
    }

    /// The canonical path, if this is a folder.
    pub fn real_folder(&self) -> Option<PathBuf> {
        match self {
            Self::Folder(path) => path.canonicalize().ok(),
            Self::Archive(_) => None,
        }
    }
}

impl ArtifactSource {
    /// All of a source, at the root of the tree.
    pub fn whole(source: Source) -> Self {
        Self {
            name: source.name(),
            source,
            at: String::new(),
            exclude: Vec::new(),
        }
    }
}
