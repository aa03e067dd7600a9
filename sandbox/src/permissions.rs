//! How tightly the user wants tests confined.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use crate::Level;

/// A folder or file of the host that the user lets tests see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

/// What the person running the tests decides. A bundle has no say in any of it.
#[derive(Clone, Debug, Default)]
pub struct Permissions {
    /// `None` asks for the strongest level that works.
    pub level: Option<Level>,
    pub mounts: Vec<Mount>,
    pub network: bool,
    /// These are never shown to a process, even where they lie in a folder that is: the home and
    /// the store.
    pub private: Vec<PathBuf>,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Landlock => "landlock",
            Self::Namespaces => "namespaces",
        })
    }
}

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        [Self::Landlock, Self::Namespaces]
            .into_iter()
            .find(|level| level.to_string() == name)
            .ok_or("use `namespaces` or `landlock`")
    }
}

impl FromStr for Mount {
    type Err = String;

    /// `SOURCE[:TARGET][:ro|:rw]`
    fn from_str(text: &str) -> Result<Self, String> {
        let writable = text.ends_with(":rw");
        let paths = text
            .strip_suffix(":rw")
            .or(text.strip_suffix(":ro"))
            .unwrap_or(text);
        let (source, target) = match paths.split_once(":/") {
            Some((source, target)) => (source, Some(Path::new("/").join(target))),
            None => (paths, None),
        };
        let source = std::path::absolute(source)
            .and_then(|path| path.metadata().map(|_| path))
            .map_err(|why| format!("{source}: {why}"))?;
        Ok(Self {
            target: target.unwrap_or_else(|| source.clone()),
            source,
            writable,
        })
    }
}
