//! How a suite is launched, scheduled and judged.

use std::{collections::BTreeMap, fmt};

use crate::{EnvChange, EnvOp, Kind, Resource, Suite};

/// In commands, folders and variables, this stands for the tree's location when a test runs.
pub const ROOT: &str = "${ROCKRUN_ROOT}";

/// In a command, this stands for the GPU's target.
pub const ARCH: &str = "${ROCKRUN_ARCH}";

/// The labels by which ROCm sizes a run. A test of one tier is also in those after it.
pub const TIERS: [&str; 4] = ["quick", "standard", "comprehensive", "full"];

impl EnvChange {
    pub fn set(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { name: name.into(), op: EnvOp::Set(value.into()) }
    }

    pub fn apply(&self, env: &mut BTreeMap<String, String>) {
        let old = env.remove(&self.name).unwrap_or_default();
        let new = match &self.op {
            EnvOp::Unset => return,
            EnvOp::Set(value) => value.clone(),
            EnvOp::Append { value, .. } | EnvOp::Prepend { value, .. } if old.is_empty() => value.clone(),
            EnvOp::Append { value, separator } => format!("{old}{separator}{value}"),
            EnvOp::Prepend { value, separator } => format!("{value}{separator}{old}"),
        };
        env.insert(self.name.clone(), new);
    }
}

impl Suite {
    /// The value that its own changes give a variable.
    pub fn variable(&self, name: &str) -> Option<String> {
        let mut env = BTreeMap::new();
        self.env.iter().filter(|change| change.name == name).for_each(|change| change.apply(&mut env));
        env.remove(name)
    }

    /// The name of a command's one case.
    pub fn case_name(&self) -> &str {
        self.entries.first().map_or(&self.name, |entry| &entry.name)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gtest => "gtest",
            Self::Catch2 => "catch2",
            Self::Pytest => "pytest",
            Self::Command => "command",
        })
    }
}

/// Replaces the path or placeholder `from` wherever it is not merely part of a longer path.
pub fn replace_path(text: &str, from: &str, to: &str) -> String {
    let in_name = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    let (mut replaced, mut done) = (String::new(), 0);
    for (at, _) in text.match_indices(from) {
        // What comes before may be a flag, as in `-I/path`, but not more of a path.
        let word = text[..at].rsplit(|c: char| !in_name(c) && c != '/' && c != '}').next().unwrap_or_default();
        let starts = word.is_empty() || (word.starts_with('-') && !word.contains('/'));
        if from.starts_with('$') || (starts && !text[at + from.len()..].starts_with(in_name)) {
            replaced.extend([&text[done..at], to]);
            done = at + from.len();
        }
    }
    replaced + &text[done..]
}

impl Resource {
    /// Projects name this kind `gpus`, or after a target.
    pub fn is_gpu(&self) -> bool {
        self.kind.contains("gpu") || self.kind.starts_with("gfx")
    }
}
