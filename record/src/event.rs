//! What a run writes as it goes.

use crate::Plan;
use rockrun_registry::Digest;

use crate::{Attempt, Escape, Header, HostFacts, Launch, Output, Shard, Stop, Verdict};

/// Starts a cause that only gives the case's parameters.
pub const WHERE: &str = "where ";

impl Header {
    /// The header of a whole run that starts now, with no options.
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
            under: Vec::new(),
            changed_since: None,
            source: None,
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
    /// Whether a failure may yet be laid on the cases that ran before it in its process.
    pub fn may_be_tried_alone(&self, plan: &Plan) -> bool {
        self.order > 0 && plan.cases[self.case].flags.is_judged_alone()
    }

    pub fn output(&self) -> Option<&Output> {
        self.detail.as_ref()?.output.as_ref()
    }

    pub fn cause(&self) -> &str {
        self.detail.as_ref().map_or("", |detail| &detail.cause)
    }

    pub fn site(&self) -> &str {
        self.detail.as_ref().map_or("", |detail| &detail.site)
    }

    /// Equal for failures that look like the same one. Parameters are no part of that, and may hold
    /// addresses.
    pub fn signature(&self) -> (Verdict, &str, &str) {
        let cause = if self.cause().starts_with(WHERE) {
            ""
        } else {
            self.cause()
        };
        (self.verdict, cause, self.site())
    }
}

impl Shard {
    pub const WHOLE: Self = Self { index: 0, total: 1 };
}

impl std::str::FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some((index, total)) = text.split_once('/')
            && let Ok(index) = index.parse::<u32>()
            && let Ok(total) = total.parse::<u32>()
            && (1..=total).contains(&index)
            && total <= 10_000
        {
            return Ok(Self {
                index: index - 1,
                total,
            });
        }
        Err("write I/N, with I from 1 to N, and N up to 10000")
    }
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.index + 1, self.total)
    }
}

impl Launch {
    /// Removes variables, whether the suite set them or the user passed them through.
    pub fn drop_variables(&mut self, names: &[&str]) {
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

impl std::fmt::Display for Escape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Program(name) => {
                return write!(
                    f,
                    "the clocks and random devices of {name}, which is static or lost LD_PRELOAD"
                );
            }
            Self::Unpinned => "randomness and clocks, since the run was recorded without pins",
            Self::ProcessFull => "the later clock readings, since the process's record was full",
            Self::CaseFull => "some clock readings, since a case made more than are recorded",
            Self::RealRandomness => "some randomness, which came from the kernel",
            Self::NoReadings => {
                "the clocks, since they are recorded only when a process goes wrong"
            }
            Self::Caches => "what other processes had left in the suite's cache folders",
            Self::OtherPath => {
                "some clock readings, since the replay took another path than the run"
            }
        })
    }
}
