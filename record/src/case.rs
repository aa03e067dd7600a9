//! One case of a record, with all its attempts.

use std::time::Duration;

use crate::{Attempt, CaseId, Decision, Status, Verdict};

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
        match self.status {
            Status::UnexpectedPass => counted.find(|attempt| attempt.verdict == Verdict::Passed),
            Status::Skipped => counted.next_back(),
            _ => {
                // An unclear attempt explains least, so any other that went wrong goes before it.
                let bad = counted.clone().filter(|attempt| attempt.verdict.is_bad());
                let clearest = bad.min_by_key(|attempt| attempt.verdict == Verdict::Unclear);
                clearest.or_else(|| counted.next_back())
            }
        }
    }

    /// How long the attempt that explains the status took.
    pub fn deciding_time(&self) -> Duration {
        Duration::from_micros(
            self.deciding_attempt()
                .map_or(0, |attempt| attempt.microseconds),
        )
    }

    pub fn duration(&self) -> Duration {
        Duration::from_micros(
            self.attempts
                .iter()
                .fold(0, |sum, attempt| sum.saturating_add(attempt.microseconds)),
        )
    }

    /// One line on why the case has its status; empty if there is nothing to add.
    pub fn explanation(&self) -> String {
        let mut parts = Vec::new();
        if let Some(attempt) = self.deciding_attempt() {
            parts.extend(
                [attempt.cause(), attempt.site()]
                    .into_iter()
                    .filter(|part| !part.is_empty()),
            );
        }
        let reason = match self.status {
            Status::Excluded | Status::KnownFailure | Status::UnexpectedPass => {
                self.decision.reason()
            }
            Status::Unchanged => {
                "it passed earlier, and nothing that it depends on has changed".into()
            }
            _ => String::new(),
        };
        if !reason.is_empty() {
            parts.push(&reason);
        }
        parts.join("; ")
    }
}
