//! Exit codes. Scripts depend on them.

use rockrun_record::Outcome;
use rockrun_runner::ErrorKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    /// Tests failed, or a check found something.
    Failed = 1,
    /// Bad usage or input. clap uses the same code.
    Input = 2,
    /// Fetching, integrity, the host, the policy or a missing shard stood in the way. It outranks
    /// `Failed`.
    CouldNotRun = 3,
    /// Nothing matched, or every case skipped itself.
    NothingRan = 4,
}

pub const HELP: &str = "Exit codes: 0 passed; 1 tests failed; 2 bad usage or input; 3 could not run; 4 nothing matched.";

impl Exit {
    /// What several results come to together.
    pub fn or_worse(self, other: Self) -> Self {
        if other.severity() > self.severity() {
            other
        } else {
            self
        }
    }

    fn severity(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::NothingRan => 1,
            Self::Failed => 2,
            Self::Input => 3,
            Self::CouldNotRun => 4,
        }
    }
}

impl From<ErrorKind> for Exit {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Input => Self::Input,
            ErrorKind::CannotRun => Self::CouldNotRun,
        }
    }
}

impl From<Outcome> for Exit {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Passed => Self::Success,
            Outcome::Failed => Self::Failed,
            Outcome::CouldNotRun => Self::CouldNotRun,
            Outcome::NothingRan => Self::NothingRan,
        }
    }
}
