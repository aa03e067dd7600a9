//! What to pack, before anything of it has been read.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use crate::{
    PolicySource, Result, Suite,
    ctest::source_folder,
    source::{ArtifactSource, Source},
};

/// What to pack, as a `rockrun.toml` says or as inferred from folders.
#[derive(Debug)]
pub struct Project {
    pub(crate) name: String,
    /// With `None`, it is the packer's default.
    pub base: Option<BaseSource>,
    pub(crate) paths: Vec<String>,
    pub(crate) tools: Vec<String>,
    pub(crate) libraries: Vec<String>,
    pub(crate) variables: BTreeMap<String, String>,
    pub(crate) artifacts: Vec<ArtifactSource>,
    pub(crate) suites: Vec<SuiteSource>,
    pub policy: PolicySource,
    /// The command that packs the same, if it was inferred.
    pub(crate) command: Option<String>,
}

impl Project {
    /// The folders whose repository the artifacts may have been built from, the likeliest first.
    pub fn source_folders(&self) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        for artifact in &self.artifacts {
            if let Source::Folder(folder) = &artifact.source {
                folders.push(folder.clone());
            }
        }
        let configured_from = folders.iter().filter_map(|folder| source_folder(folder));
        configured_from.chain(folders.iter().cloned()).collect()
    }
}

#[derive(Debug, PartialEq)]
pub enum BaseSource {
    Captured,
    Minimal,
    Host,
    Image(String),
    Root(RootSource),
}

/// A root file system's folder or archive.
#[derive(Debug, PartialEq)]
pub struct RootSource(pub(crate) Source);

impl BaseSource {
    pub const HINT: &str = "the base is \"captured\", \"minimal\", \"host\", an image such as \
        \"python:3.12\", or a root file system's folder or archive";

    /// A path is relative to `folder`.
    pub fn parse(name: &str, folder: &Path) -> Result<Self> {
        match name {
            "captured" => return Ok(Self::Captured),
            "minimal" => return Ok(Self::Minimal),
            "host" => return Ok(Self::Host),
            _ => {}
        }
        if let Some(reference) = name
            .strip_prefix("oci://")
            .or(name.strip_prefix("docker://"))
        {
            return Ok(Self::Image(reference.into()));
        }
        let has_tag_or_digest = name.contains([':', '@']) && !name.contains("://");
        if has_tag_or_digest && !folder.join(name).exists() {
            return Ok(Self::Image(name.into()));
        }
        let source = Source::at(name, folder).map_err(|error| error.hint(Self::HINT))?;
        Ok(Self::Root(RootSource(source)))
    }
}

#[derive(Debug)]
pub(crate) struct SuiteSource {
    /// The suite, with its command as the user wrote it.
    pub suite: Suite,
    /// The folder of the tree whose CTest files it stands for. With one, `suite` is a template for
    /// their tests.
    pub ctest: Option<String>,
    pub categories: Option<PathBuf>,
    /// The file and line that declare it, for messages. An inferred suite has none.
    pub location: Option<String>,
}
