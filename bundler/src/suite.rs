//! How a suite is launched, scheduled and judged. Field and variant order is the stored format.

use std::{collections::BTreeMap, fmt, ops::RangeInclusive, time::Duration};

use serde::{Deserialize, Serialize};

/// In commands, folders and variables, this stands for the tree's location when a test runs.
pub const ROOT: &str = "${ROCKRUN_ROOT}";

/// In a command, this stands for the GPU's target.
pub const ARCH: &str = "${ROCKRUN_ARCH}";

/// Intel's targets, each with its PCI ids.
pub const INTEL_PLATFORMS: [(&str, &[RangeInclusive<u32>]); 5] = [
    ("pvc", &[0x0b69..=0x0b69, 0x0b6e..=0x0b6e, 0x0bd0..=0x0bdb]),
    ("dg2", &[0x4f80..=0x4f88, 0x5690..=0x56c2]),
    ("bmg", &[0xe202..=0xe223]),
    ("mtl", &[0x7d40..=0x7d40, 0x7d45..=0x7d45, 0x7d55..=0x7d55, 0x7d60..=0x7d60, 0x7dd5..=0x7dd5]),
    ("lnl", &[0x6420..=0x6420, 0x64a0..=0x64a0, 0x64b0..=0x64b0]),
];

/// The labels by which ROCm sizes a run. A test of one tier is also in those after it.
pub const TIERS: [&str; 4] = ["quick", "standard", "comprehensive", "full"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Gtest,
    Catch2,
    Pytest,
    /// One case, judged by how its process ends.
    #[default]
    Command,
}

/// One program and its cases. The suites imported from one CTest folder may share a name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Suite {
    pub name: String,
    /// Suites that one `ctest` command would run have the same, and choose their GPU label together.
    pub component: String,
    /// It runs only in another's place; see [`Entry::standby`].
    pub is_standby: bool,
    pub kind: Kind,
    pub command: Vec<String>,
    pub cwd: String,
    pub env: Vec<EnvChange>,
    /// Positions among the bundle's artifacts.
    pub needs: Vec<u32>,
    pub labels: Vec<String>,
    /// For each case; [`Duration::MAX`] is none.
    pub timeout: Option<Duration>,
    /// `None`: one if the host has any.
    pub gpus: Option<u32>,
    /// The GPU runtimes that it uses: `hip`, `cuda`, `level-zero`, `opencl`.
    pub backends: Vec<String>,
    /// The GPU targets that it has code for; empty if not known.
    pub targets: Vec<String>,
    /// It runs on the host's userland, whatever the bundle's base.
    pub host_userland: bool,
    /// Folders of the tree with libraries that it would not find by itself.
    pub library_path: Vec<String>,
    /// A process for each case.
    pub isolate: bool,
    /// If there are any, only the cases that a selected entry covers are run.
    pub entries: Vec<Entry>,
    pub schedule: Schedule,
    pub judge: Judge,
}

/// A named part of a suite: a CTest test, or a category. A command's only entry names its case.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    /// Empty for a filter that was part of a suite's command.
    pub name: String,
    pub filter: Filter,
    pub labels: Vec<String>,
    pub timeout: Option<Duration>,
    pub disabled: bool,
    /// It may well match no case.
    pub optional: bool,
    /// The suite that runs its command whole, should the program not list its cases after all.
    pub standby: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Filter {
    /// What the program runs when it is given no filter.
    #[default]
    All,
    /// The value of `--gtest_filter`.
    Gtest(String),
    /// A Catch2 test specification, one argument to a line.
    Catch2(String),
}

/// What must, or must not, run at the same time or before.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Schedule {
    pub serial: bool,
    /// How many of the `-j` slots one process takes, beyond the first.
    pub extra_slots: u32,
    pub locks: Vec<String>,
    /// Names of entries.
    pub after: Vec<String>,
    pub sets_up: Vec<String>,
    pub requires: Vec<String>,
    pub cleans_up: Vec<String>,
    /// CTest's resource groups.
    pub resources: Vec<Vec<Resource>>,
    /// The file in which it describes the resources that the others' groups draw on.
    pub resource_file: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Resource {
    pub kind: String,
    pub slots: u32,
}

/// How a command's end is read, as CTest does. Expressions are in CMake's dialect.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Judge {
    pub will_fail: bool,
    pub pass: Vec<String>,
    pub fail: Vec<String>,
    pub skip: Vec<String>,
    pub skip_code: Option<i32>,
    pub required_files: Vec<String>,
    /// Once any of these appears, the clock starts again with this limit.
    pub timeout_after_match: Option<(Duration, Vec<String>)>,
    /// A signal to send at the time limit, and how long to wait before killing.
    pub timeout_signal: Option<(String, Duration)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EnvChange {
    pub name: String,
    pub op: EnvOp,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum EnvOp {
    Set(String),
    Unset,
    /// The separator goes in only if the variable is not empty.
    Append {
        value: String,
        separator: String,
    },
    Prepend {
        value: String,
        separator: String,
    },
}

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
