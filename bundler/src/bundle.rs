//! What one hash stands for.

use std::path::Path;

use bstr::BString;
use rockrun_registry::{Digest, Stored, codec::Format};

use crate::{
    Alias, Base, Bundle, Module, Suite, SuiteId, stored,
    tree_path::{is_plain, join},
};

/// An alias may lie within one of these folders, but may not replace it.
const SYSTEM_FOLDERS: [&str; 8] = ["bin", "dev", "etc", "lib", "lib64", "sbin", "tmp", "usr"];

/// An alias may not lie anywhere within these folders.
const RESERVED_FOLDERS: [&str; 3] = ["proc", "rockrun", "sys"];

impl Base {
    pub fn tree(&self) -> Option<Digest> {
        match self {
            Self::Host => None,
            Self::Captured(tree) | Self::Image { tree, .. } => Some(*tree),
        }
    }
}

impl Alias {
    /// The closest of `aliases` under which an absolute path lies, and the path in the tree that it
    /// then stands for.
    pub fn locate<'a>(aliases: &'a [Self], path: &Path) -> Option<(&'a Self, BString)> {
        let within = aliases
            .iter()
            .filter_map(|alias| Some((alias, path.strip_prefix(&alias.outside).ok()?)));
        let (alias, rest) = within.max_by_key(|(alias, _)| alias.outside.len())?;
        Some((
            alias,
            join(alias.inside.as_bytes(), rest.as_os_str().as_encoded_bytes()),
        ))
    }

    /// Whether a tree may appear at this path without hiding what a sandbox needs.
    pub fn is_possible(outside: &str) -> bool {
        let Some(relative) = outside.strip_prefix('/') else {
            return false;
        };

        let top = relative.split('/').next().unwrap_or_default();
        is_plain(relative)
            && !SYSTEM_FOLDERS.contains(&relative)
            && !RESERVED_FOLDERS.contains(&top)
    }
}

impl Stored for Bundle {
    const FORMAT: Format = stored::BUNDLE;

    fn links(&self) -> Vec<Digest> {
        self.artifacts
            .iter()
            .map(|artifact| artifact.tree)
            .chain(self.base.tree())
            .chain([self.policy.module])
            .chain(self.omissions)
            .collect()
    }

    fn validate(&self) -> Result<(), String> {
        self.validate_suites()?;
        self.validate_fixtures_and_standbys()?;
        self.validate_aliases()
    }
}

impl Bundle {
    fn validate_suites(&self) -> Result<(), String> {
        for suite in &self.suites {
            let lacks_artifact = suite
                .needs
                .iter()
                .any(|artifact| artifact.index() >= self.artifacts.len());
            if let Some(cache) = suite.caches.iter().find(|cache| !is_plain(cache)) {
                return Err(format!("the cache folder {cache:?} is not within HOME"));
            }
            if suite.command.is_empty() || lacks_artifact {
                let name = &suite.name;
                return Err(format!(
                    "the suite {name:?} has no command, or needs an artifact that is not there"
                ));
            }
        }
        Ok(())
    }

    fn validate_fixtures_and_standbys(&self) -> Result<(), String> {
        let is_command = |id: SuiteId| self.suites.get(id.index()).is_some_and(Suite::is_command);
        for suite in &self.suites {
            let mut standbys = suite.entries.iter().filter_map(|entry| entry.standby);
            if (suite.is_fixture() && !suite.is_command()) || !standbys.all(is_command) {
                return Err("a fixture or a standby is not a plain command".into());
            }
        }
        Ok(())
    }

    fn validate_aliases(&self) -> Result<(), String> {
        for alias in &self.aliases {
            let leaves_tree =
                alias.inside.starts_with('/') || alias.inside.split('/').any(|name| name == "..");
            if leaves_tree || !Alias::is_possible(&alias.outside) {
                return Err(format!("its tree may not appear at {:?}", alias.outside));
            }
        }
        Ok(())
    }
}

impl Stored for Module {
    const FORMAT: Format = stored::MODULE;

    fn links(&self) -> Vec<Digest> {
        Vec::new()
    }

    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}
