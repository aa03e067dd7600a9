//! What to pack, before anything of it has been read.

use std::{collections::BTreeMap, path::PathBuf};

use crate::{
    PolicySource, Suite,
    source::{ArtifactSource, Source},
};

/// What to pack, as a `rockrun.toml` says or as inferred from folders.
#[derive(Debug)]
pub struct Project {
    pub(crate) name: String,
    pub(crate) base: BaseSource,
    pub(crate) tools: Vec<String>,
    pub(crate) libraries: Vec<String>,
    pub(crate) variables: BTreeMap<String, String>,
    pub(crate) artifacts: Vec<ArtifactSource>,
    pub(crate) suites: Vec<SuiteSource>,
    pub policy: PolicySource,
    /// The command that packs the same, if it was inferred.
    pub(crate) command: Option<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum BaseSource {
    Captured,
    Host,
    Image(String),
    Root(Source),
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
