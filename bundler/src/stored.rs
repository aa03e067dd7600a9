//! This crate's part of the stored format. See [`fields!`] before changing it.

use std::{collections::BTreeMap, time::Duration};

use bstr::BString;
use rockrun_registry::{Digest, codec::Format, fields, position, variants};

pub(crate) const BUNDLE: Format = Format(*b"bndl");
pub(crate) const MODULE: Format = Format(*b"wasm");
pub(crate) const OMISSIONS: Format = Format(*b"omit");

position! {
    /// A position among a bundle's suites.
    pub struct SuiteId
}

position! {
    /// A position among a bundle's artifacts.
    pub struct ArtifactId
}

#[derive(Clone, Debug, PartialEq)]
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
    pub environment: Option<Environment>,
    /// Its [`Omissions`].
    pub omissions: Option<Digest>,
}

fields!(Bundle {
    0: name,
    1: machine,
    2: variables,
    3: artifacts,
    4: base,
    5: aliases,
    6: suites,
    7: policy,
    8: environment,
    9: omissions
});

/// How tests find the programs and libraries that were packed from outside the tree.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Environment {
    /// Folders for `PATH`, ahead of the usual ones.
    pub search_path: Vec<String>,
    /// Folders for `LD_LIBRARY_PATH`, after a suite's own.
    pub library_path: Vec<String>,
    /// More of those, which the loader finds by itself wherever aliases can be mounted.
    pub linked_folders: Vec<String>,
    pub variables: BTreeMap<String, String>,
    /// Folders for `PYTHONPATH`, which Python finds by itself wherever aliases can be mounted.
    pub module_folders: Vec<String>,
}

fields!(Environment {
    0: search_path,
    1: library_path,
    2: linked_folders,
    3: variables,
    4: module_folders
});

/// Paths that the packing machine had, and that the bundle may lack. Only their hashes are kept.
pub struct Omissions {
    /// In order.
    pub(crate) hashes: Vec<u64>,
}

fields!(Omissions { 0: hashes });

/// Artifacts are laid over one another into one tree.
#[derive(Clone, Debug, PartialEq)]
pub struct Artifact {
    pub name: String,
    pub tree: Digest,
}

fields!(Artifact { 0: name, 1: tree });

/// The userland that tests see at `/`.
#[derive(Clone, Debug, PartialEq)]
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

variants!(Base {
    0: Host,
    1: Captured(tree),
    2: Image {
        0: tree,
        1: origin,
        2: env
    }
});

/// A path of the tree that also appears where it was when packed, for the sake of absolute paths.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Alias {
    pub outside: String,
    pub inside: String,
}

fields!(Alias {
    0: outside,
    1: inside
});

#[derive(Clone, Debug, PartialEq)]
pub struct PolicyRef {
    pub module: Digest,
    pub settings: BString,
    /// The module is the built-in one, so the settings are rules.
    pub built_in: bool,
}

fields!(PolicyRef {
    0: module,
    1: settings,
    2: built_in
});

/// A policy's WebAssembly, stored apart so that bundles share it.
pub struct Module {
    pub wasm: BString,
}

fields!(Module { 0: wasm });

/// One program and its cases. The suites imported from one CTest folder may share a name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Suite {
    pub name: String,
    /// Suites that one `ctest` command would run have the same, and choose their GPU label
    /// together.
    pub component: String,
    /// It runs only in another's place; see [`Entry::standby`].
    pub is_standby: bool,
    pub kind: Kind,
    pub command: Vec<String>,
    pub cwd: String,
    pub env: Vec<EnvChange>,
    pub needs: Vec<ArtifactId>,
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
    /// Its randomness comes from the kernel, and does not follow the run's seed.
    pub real_randomness: bool,
    /// It is a command that seems to start a GoogleTest program, so each shard runs a part of it.
    pub wraps_cases: bool,
    /// Folders within `HOME` that all processes of a run share.
    pub caches: Vec<String>,
}

fields!(Suite {
    0: name,
    1: component,
    2: is_standby,
    3: kind,
    4: command,
    5: cwd,
    6: env,
    7: needs,
    8: labels,
    9: timeout,
    10: gpus,
    11: backends,
    12: targets,
    13: host_userland,
    14: library_path,
    15: isolate,
    16: entries,
    17: schedule,
    18: judge,
    19: real_randomness,
    20: wraps_cases,
    21: caches,
});

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Kind {
    Gtest,
    Catch2,
    Pytest,
    /// One case, judged by how its process ends.
    #[default]
    Command,
}

variants!(Kind {
    0: Gtest,
    1: Catch2,
    2: Pytest,
    3: Command
});

/// A named part of a suite: a CTest test, or a category. A command's only entry names its case.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Entry {
    /// Empty for a filter that was part of a suite's command.
    pub name: String,
    pub filter: Filter,
    pub labels: Vec<String>,
    pub timeout: Option<Duration>,
    pub disabled: bool,
    /// CTest would make a test of each case that it covers, so it may well cover none.
    pub is_per_case: bool,
    /// The suite that runs its command whole, should the program not list its cases after all.
    pub standby: Option<SuiteId>,
    /// Whether its cases' tags count as its labels. `None`: they do if it has no name.
    pub tags_as_labels: Option<bool>,
}

fields!(Entry {
    0: name,
    1: filter,
    2: labels,
    3: timeout,
    4: disabled,
    5: is_per_case,
    6: standby,
    7: tags_as_labels,
});

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Filter {
    /// What the program runs when it is given no filter.
    #[default]
    All,
    /// The value of `--gtest_filter`.
    Gtest(String),
    /// A Catch2 test specification, one argument to a line.
    Catch2(String),
}

variants!(Filter {
    0: All,
    1: Gtest(filter),
    2: Catch2(specification)
});

/// What must, or must not, run at the same time or before.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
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

fields!(Schedule {
    0: serial,
    1: extra_slots,
    2: locks,
    3: after,
    4: sets_up,
    5: requires,
    6: cleans_up,
    7: resources,
    8: resource_file,
});

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resource {
    pub kind: String,
    pub slots: u32,
}

fields!(Resource { 0: kind, 1: slots });

/// How a command's end is read, as CTest does. Expressions are in CMake's dialect.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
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

fields!(Judge {
    0: will_fail,
    1: pass,
    2: fail,
    3: skip,
    4: skip_code,
    5: required_files,
    6: timeout_after_match,
    7: timeout_signal,
});

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct EnvChange {
    pub name: String,
    pub op: EnvOp,
}

fields!(EnvChange { 0: name, 1: op });

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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

variants!(EnvOp {
    0: Set(value),
    1: Unset,
    2: Append {
        0: value,
        1: separator
    },
    3: Prepend {
        0: value,
        1: separator
    },
});
