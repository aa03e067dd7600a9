//! What a run writes as it goes. Field and variant order is the stored format.

use std::{collections::BTreeMap, time::Duration};

use bstr::BString;
use rockrun_registry::Digest;
use serde::{Deserialize, Serialize};

use crate::{host::HostFacts, sandbox::Ending};

/// Starts a cause that only gives the case's parameters.
pub(crate) const WHERE: &str = "where ";

/// What is known before the first test starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub bundle: Digest,
    pub bundle_name: String,
    pub seed: u64,
    /// Seconds since 1970.
    pub started: u64,
    pub host: HostFacts,
    /// The options that chose the cases, as they would be typed.
    pub selection: String,
    pub shard: Shard,
    pub group: Option<String>,
    pub allow_flaky: bool,
    /// Where the user showed tests the host's folders.
    pub mounts: Vec<String>,
    pub network: bool,
    pub replay_of: Option<Digest>,
    /// A tree of files that replaced the bundle's, under `tree/` and `base/`.
    pub patch: Option<Digest>,
    /// How a replay was made to differ from what it repeats.
    pub altered: Vec<String>,
}

/// `index` counts from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: u32,
    pub total: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// Processes are numbered in the order of these events.
    Started(Start),
    /// Its [`Launch`] is encoded in the log.
    Launched {
        process: u32,
        launch: Span,
    },
    Attempt(Attempt),
    Problem(Problem),
    Ended {
        process: u32,
        end: End,
    },
    /// A GPU went bad. What `voided` came to in this process does not count.
    DeviceLost {
        process: u32,
        device: String,
        why: String,
        voided: Vec<u32>,
    },
    /// Something worth knowing that changes no result.
    Note(String),
    /// Absent if rockrun was killed.
    Finished {
        duration: Duration,
        stop: Option<Stop>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub suite: u32,
    /// The cases that it was asked to run.
    pub cases: Vec<u32>,
    /// Which of the `--repeat` rounds, from 0.
    pub round: u32,
    /// Which of the `-j` slots.
    pub slot: u32,
    pub devices: Vec<String>,
    /// Since the run began.
    pub at: Duration,
    /// In a replay, the recorded process that this one repeats.
    pub origin: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct End {
    pub ending: Ending,
    pub duration: Duration,
    /// Until its first case began.
    pub startup: Duration,
    /// What it printed that belongs to no case.
    pub output: Option<Output>,
    /// Its framework does not say which case printed what, so `output` may hold cases' too.
    pub shared: bool,
}

/// One execution of one case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub case: u32,
    pub process: u32,
    /// How many cases its process had begun before it.
    pub order: u32,
    pub verdict: Verdict,
    pub microseconds: u64,
    pub detail: Option<Box<Detail>>,
    /// It ran on a GPU that went bad.
    #[serde(skip)]
    pub void: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Skipped,
    Failed,
    Crashed,
    TimedOut,
    /// It failed or skipped itself, and nothing says which. It is run again to find out.
    Unclear,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Detail {
    /// How the process ended, if that is what failed the case: `SIGSEGV`, `exit code 3`. Or else its parameters.
    pub cause: String,
    /// The first assertion that failed, as `file:line`.
    pub site: String,
    pub output: Option<Output>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    /// What was kept, in the log.
    pub span: Span,
    /// The length and hash of all of it.
    pub total: u64,
    pub digest: Digest,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Span {
    pub offset: u64,
    pub len: u64,
}

/// A failure outside any case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub suite: u32,
    pub process: Option<u32>,
    pub message: String,
    pub output: Option<Output>,
}

/// Why a run ended with cases left.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    FailFast,
    Interrupted,
    CannotRun(String),
}

/// All that a process is started with, less what depends on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Variables whose values come from the host, and are not stored.
    pub passed: Vec<String>,
    pub cwd: String,
    /// Put in the process's own folder for its framework to read.
    pub files: Vec<(String, BString)>,
    pub channel: Channel,
}

/// How a framework reports progress apart from the tests' output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    #[default]
    None,
    Fifo,
    Socket,
}

impl Header {
    /// Of a whole run that starts now, with no options.
    pub fn new(bundle: Digest, bundle_name: String, host: HostFacts) -> Self {
        Self {
            bundle,
            bundle_name,
            seed: 0,
            started: rockrun_registry::now(),
            host,
            selection: String::new(),
            shard: Shard::WHOLE,
            group: None,
            allow_flaky: false,
            mounts: Vec::new(),
            network: false,
            replay_of: None,
            patch: None,
            altered: Vec::new(),
        }
    }
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Skipped => "skipped",
            Self::Failed => "failed",
            Self::Crashed => "crashed",
            Self::TimedOut => "timed-out",
            Self::Unclear => "unclear",
        }
    }

    pub fn is_bad(self) -> bool {
        !matches!(self, Self::Passed | Self::Skipped)
    }
}

impl Attempt {
    pub fn output(&self) -> Option<&Output> {
        self.detail.as_ref()?.output.as_ref()
    }

    pub fn cause(&self) -> &str {
        self.detail.as_ref().map_or("", |detail| &detail.cause)
    }

    pub fn site(&self) -> &str {
        self.detail.as_ref().map_or("", |detail| &detail.site)
    }

    /// Equal for failures that look like the same one. Parameters are no part of that, and may hold addresses.
    pub fn signature(&self) -> (Verdict, &str, &str) {
        (self.verdict, if self.cause().starts_with(WHERE) { "" } else { self.cause() }, self.site())
    }
}

impl Shard {
    pub const WHOLE: Self = Self { index: 0, total: 1 };
}

impl std::str::FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(index, total)| index.parse::<u32>().ok().zip(total.parse().ok()));
        let valid = numbers.filter(|&(index, total)| (1..=total).contains(&index) && total <= 10_000);
        valid
            .map(|(index, total)| Self { index: index - 1, total })
            .ok_or("write I/N, with I from 1 to N, and N up to 10000")
    }
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.index + 1, self.total)
    }
}

impl Launch {
    /// Removes variables, whether the suite set them or the user passed them through.
    pub(crate) fn drop_variables(&mut self, names: &[&str]) {
        self.env.retain(|name, _| !names.contains(&name.as_str()));
        self.passed.retain(|name| !names.contains(&name.as_str()));
    }
}

impl Stop {
    pub fn reason(&self) -> &str {
        match self {
            Self::FailFast => "--fail-fast",
            Self::Interrupted => "interrupted",
            Self::CannotRun(why) => why,
        }
    }
}
