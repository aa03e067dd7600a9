//! The object that names a run.

use std::{collections::BTreeMap, time::Duration};

use rockrun_registry::{Digest, fields, variants};
use serde::{Deserialize, Serialize};

use super::Shard;

#[derive(Clone, Debug)]
pub struct Run {
    pub bundle: Digest,
    /// A tree for each host that took part, with its `plan`, `journal`, `log` and `output/`.
    pub parts: Vec<Digest>,
    /// Files that stood in for the bundle's.
    pub patch: Option<Digest>,
    pub summary: Summary,
}

fields!(Run {
    0: bundle,
    1: parts,
    2: patch,
    3: summary
});

/// Enough to list a run, and to show it among others, without fetching it.
#[derive(Clone, Debug)]
pub struct Summary {
    pub bundle_name: String,
    /// Seconds since 1970.
    pub started: u64,
    pub duration: Duration,
    /// The GPU's family; empty for none.
    pub family: String,
    /// `None` if the run covers every shard.
    pub shard: Option<Shard>,
    pub group: Option<String>,
    pub selection: String,
    pub is_replay: bool,
    pub outcome: Outcome,
    pub suites: BTreeMap<String, SuiteSummary>,
    /// The GPU's target; empty for none, and in a run of format 1.
    pub target: String,
    pub source: Option<Source>,
}

fields!(Summary {
    0: bundle_name,
    1: started,
    2: duration,
    3: family,
    4: shard,
    5: group,
    6: selection,
    7: is_replay,
    8: outcome,
    9: suites,
    10: target,
    11: source,
});

/// Where a bundle came from. What is not known is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    pub commit: String,
    pub branch: String,
    pub repository: String,
    /// The CI job that packed it; mostly a URL.
    pub job: String,
}

fields!(Source {
    0: commit,
    1: branch,
    2: repository,
    3: job
});

#[derive(Clone, Debug, Default)]
pub struct SuiteSummary {
    pub counts: Counts,
    pub problems: u32,
    /// The first of its failed and flaky cases.
    pub notable: Vec<(String, Status)>,
}

fields!(SuiteSummary {
    0: counts,
    1: problems,
    2: notable
});

/// How many cases have each status.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub(crate) by_status: BTreeMap<Status, u64>,
}

fields!(Counts { 0: by_status });

/// The worst comes first. A new one goes where it ranks, with the next number, and is `required`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Crashed,
    TimedOut,
    Failed,
    UnexpectedPass,
    NotRun,
    Flaky,
    KnownFailure,
    Passed,
    Unchanged,
    Skipped,
    Excluded,
}

variants!(Status {
    0: Crashed,
    1: TimedOut,
    2: Failed,
    3: UnexpectedPass,
    4: NotRun,
    5: Flaky,
    6: KnownFailure,
    7: Passed,
    8: Skipped,
    9: Excluded,
    10: Unchanged required "unchanged cases",
});

/// What a run comes to. The command line turns it into an exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Passed,
    Failed,
    CouldNotRun,
    NothingRan,
}

variants!(Outcome {
    0: Passed,
    1: Failed,
    2: CouldNotRun,
    3: NothingRan
});
