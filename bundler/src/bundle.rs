//! What one hash stands for. Field and variant order is the stored format.

use std::{collections::BTreeMap, path::Path};

use bstr::BString;
use rockrun_registry::{Digest, Stored, codec::Format};
use serde::{Deserialize, Serialize};

use crate::Suite;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bundle {
    pub name: String,
    /// The processor that its programs are built for, as `uname -m` names it; empty if any will do.
    pub machine: String,
    /// For the policy.
    pub variables: BTreeMap<String, String>,
    pub artifacts: Vec<Artifact>,
    pub base: Base,
    pub aliases: Vec<Alias>,
    pub suites: Vec<Suite>,
    pub policy: PolicyRef,
}

/// Artifacts are laid over one another into one tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub name: String,
    pub tree: Digest,
}

/// The userland that tests see at `/`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Base {
    Host,
    Captured(Digest),
    /// An OCI image or a root file system, with the variables that it sets.
    Image {
        tree: Digest,
        origin: String,
        env: Vec<(String, String)>,
    },
}

/// A folder of the tree that also appears where it was built, for the sake of absolute paths.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Alias {
    pub outside: String,
    pub inside: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolicyRef {
    pub module: Digest,
    pub settings: BString,
    /// The module is the built-in one, so the settings are rules.
    pub built_in: bool,
}

/// A policy's WebAssembly, stored apart so that bundles share it.
#[derive(Serialize, Deserialize)]
pub struct Module(pub BString);

impl Base {
    pub fn tree(&self) -> Option<Digest> {
        match self {
            Self::Host => None,
            Self::Captured(tree) | Self::Image { tree, .. } => Some(*tree),
        }
    }
}

impl Alias {
    /// The closest of `aliases` under which an absolute path lies, and the path in the tree that it then stands for.
    pub fn locate<'a>(aliases: &'a [Self], path: &Path) -> Option<(&'a Self, BString)> {
        let within = aliases.iter().filter_map(|alias| Some((alias, path.strip_prefix(&alias.outside).ok()?)));
        let (alias, rest) = within.max_by_key(|(alias, _)| alias.outside.len())?;
        Some((alias, crate::artifact::join(alias.inside.as_bytes(), rest.as_os_str().as_encoded_bytes())))
    }

    /// Whether a tree may appear at this path without hiding what a sandbox needs.
    pub fn is_possible(outside: &str) -> bool {
        let mut names = outside.split('/').skip(1);
        let top = names.clone().next().unwrap_or_default();
        let system =
            ["bin", "dev", "etc", "lib", "lib64", "sbin", "tmp", "usr"].contains(&top) && names.clone().count() == 1;
        outside.starts_with('/')
            && names.all(|name| !matches!(name, "" | "." | ".."))
            && !system
            && !["proc", "rockrun", "sys"].contains(&top)
    }
}

impl Stored for Bundle {
    const FORMAT: Format = Format { kind: *b"bndl", version: 1 };

    fn links(&self) -> Vec<Digest> {
        self.artifacts
            .iter()
            .map(|artifact| artifact.tree)
            .chain(self.base.tree())
            .chain([self.policy.module])
            .collect()
    }

    fn validate(&self) -> Result<(), String> {
        for suite in &self.suites {
            if suite.command.is_empty() || suite.needs.iter().any(|&at| at as usize >= self.artifacts.len()) {
                return Err(format!(
                    "the suite {:?} has no command, or needs an artifact that is not there",
                    suite.name
                ));
            }
        }
        let is_command = |at: u32| self.suites.get(at as usize).is_some_and(|suite| suite.kind == crate::Kind::Command);
        let is_fixture = |suite: &&Suite| !suite.schedule.sets_up.is_empty() || !suite.schedule.cleans_up.is_empty();
        let mut standbys = self.suites.iter().flat_map(|suite| &suite.entries).filter_map(|entry| entry.standby);
        if !standbys.all(is_command)
            || self.suites.iter().filter(is_fixture).any(|suite| suite.kind != crate::Kind::Command)
        {
            return Err("a fixture or a standby is not a plain command".into());
        }
        let escapes = |inside: &str| inside.starts_with('/') || inside.split('/').any(|name| name == "..");
        match self.aliases.iter().find(|alias| !Alias::is_possible(&alias.outside) || escapes(&alias.inside)) {
            Some(alias) => Err(format!("its tree may not appear at {:?}", alias.outside)),
            None => Ok(()),
        }
    }
}

impl Stored for Module {
    const FORMAT: Format = Format { kind: *b"wasm", version: 1 };

    fn links(&self) -> Vec<Digest> {
        Vec::new()
    }

    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}
