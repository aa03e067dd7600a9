//! One case of a record, with all its attempts.

use std::time::Duration;

use super::{Attempt, Status, Verdict};
use crate::{CaseId, Decision};

/// One case of a record.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub id: CaseId,
    pub suite: &'a str,
    pub name: &'a str,
    pub status: Status,
    pub decision: &'a Decision,
    pub attempts: &'a [Attempt],
    /// It makes the run fail.
    pub fails: bool,
}

impl<'a> Case<'a> {
    /// Reports show it among the failures.
    pub fn is_notable(&self) -> bool {
        self.fails || self.status == Status::Flaky
    }

    /// The attempt that explains the status: the first that went wrong, or else the last.
    pub fn deciding_attempt(&self) -> Option<&'a Attempt> {
        let mut counted = self.attempts.iter().filter(|attempt| !attempt.void);
        let bad = counted
            .clone()
            .filter(|attempt| attempt.verdict.is_bad())
            .min_by_key(|attempt| attempt.verdict == Verdict::Unclear);
        let passed = counted.clone().find(|attempt| attempt.verdict == Verdict::Passed);
        match self.status {
            Status::UnexpectedPass => passed,
            Status::Skipped => counted.next_back(),
            _ => bad.or(counted.next_back()),
        }
    }

    /// How long the attempt that explains the status took.
    pub fn deciding_time(&self) -> Duration {
        Duration::from_micros(self.deciding_attempt().map_or(0, |attempt| attempt.microseconds))
    }

    pub fn duration(&self) -> Duration {
        Duration::from_micros(self.attempts.iter().fold(0, |sum, attempt| sum.saturating_add(attempt.microseconds)))
    }

    /// One line on why the case has its status; empty if there is nothing to add.
    pub fn explanation(&self) -> String {
        let seen = self.deciding_attempt().map(|attempt| [attempt.cause(), attempt.site()]).unwrap_or_default();
        let ruled = matches!(self.status, Status::Excluded | Status::KnownFailure | Status::UnexpectedPass);
        let reason = if ruled { self.decision.reason() } else { String::new() };
        seen.into_iter().chain([reason.as_str()]).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("; ")
    }
}
