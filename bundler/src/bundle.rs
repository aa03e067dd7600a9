//! What one hash stands for.

use std::path::Path;

use bstr::BString;
use rockrun_registry::{Digest, Stored, codec::Format};

use crate::{Alias, Base, Bundle, Module, Suite, SuiteId, stored};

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
    const FORMAT: Format = stored::BUNDLE;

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
            if suite.command.is_empty() || suite.needs.iter().any(|artifact| artifact.index() >= self.artifacts.len()) {
                return Err(format!(
                    "the suite {:?} has no command, or needs an artifact that is not there",
                    suite.name
                ));
            }
        }
        let is_command =
            |id: SuiteId| self.suites.get(id.index()).is_some_and(|suite| suite.kind == crate::Kind::Command);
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
    const FORMAT: Format = stored::MODULE;

    fn links(&self) -> Vec<Digest> {
        Vec::new()
    }

    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}
