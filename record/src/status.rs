//! From attempts to the one status of a case, and from statuses to the outcome of a run.

use std::fmt;

use crate::{Attempt, Counts, Decision, Outcome, Status, Verdict};

impl Outcome {
    pub fn title(self) -> &'static str {
        match self {
            Self::Passed => "Passed",
            Self::Failed => "Failed",
            Self::CouldNotRun => "Incomplete",
            Self::NothingRan => "Nothing ran",
        }
    }
}

impl Status {
    pub const ALL: [Self; 11] = [
        Self::Crashed,
        Self::TimedOut,
        Self::Failed,
        Self::UnexpectedPass,
        Self::NotRun,
        Self::Flaky,
        Self::KnownFailure,
        Self::Passed,
        Self::Unchanged,
        Self::Skipped,
        Self::Excluded,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Crashed => "crashed",
            Self::TimedOut => "timed-out",
            Self::Failed => "failed",
            Self::UnexpectedPass => "unexpected-pass",
            Self::NotRun => "not-run",
            Self::Flaky => "flaky",
            Self::KnownFailure => "known-failure",
            Self::Passed => "passed",
            Self::Unchanged => "unchanged",
            Self::Skipped => "skipped",
            Self::Excluded => "excluded",
        }
    }

    /// It fails the run whatever the options.
    pub fn is_failure(self) -> bool {
        self < Self::NotRun
    }

    /// The status that one attempt would give on its own.
    pub fn of_verdict(verdict: Verdict, decision: &Decision) -> Self {
        let known = decision.known_failure();
        match verdict {
            Verdict::Skipped => Self::Skipped,
            Verdict::Passed if known.is_some_and(|known| !known.flaky) => Self::UnexpectedPass,
            Verdict::Passed => Self::Passed,
            Verdict::Crashed if known.is_none_or(|known| !known.crash) => Self::Crashed,
            Verdict::TimedOut if known.is_none_or(|known| !known.timeout) => Self::TimedOut,
            _ if known.is_some() => Self::KnownFailure,
            _ => Self::Failed,
        }
    }

    /// The status of one round: a first attempt and its retries, in order.
    pub(crate) fn of_round(attempts: &[Attempt], decision: &Decision) -> Self {
        let mut counted = attempts.iter().filter(|attempt| !attempt.void).peekable();
        let mut status = Self::NotRun;
        while let Some(attempt) = counted.next() {
            // An unclear attempt failed or skipped itself, and was run again to find out which.
            let was_a_skip = attempt.verdict == Verdict::Unclear
                && counted
                    .peek()
                    .is_some_and(|next| next.verdict == Verdict::Skipped);
            if !was_a_skip {
                status = status.followed_by(Self::of_verdict(attempt.verdict, decision));
            }
        }
        status
    }

    /// The status after a further attempt. No retry wipes out a failure.
    fn followed_by(self, retry: Self) -> Self {
        let has_failed = self.is_failure() || self == Self::Flaky;
        match retry {
            Self::Passed | Self::KnownFailure if has_failed => Self::Flaky,
            Self::Skipped if self != Self::NotRun => self,
            _ => retry,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Counts {
    pub fn add(&mut self, status: Status) {
        *self.by_status.entry(status).or_default() += 1;
    }

    pub fn of(&self, status: Status) -> u64 {
        self.by_status.get(&status).copied().unwrap_or(0)
    }

    pub fn total(&self) -> u64 {
        self.by_status
            .values()
            .fold(0, |sum, count| sum.saturating_add(*count))
    }

    pub fn failures(&self) -> u64 {
        self.present()
            .filter(|(status, _)| status.is_failure())
            .map(|(_, count)| count)
            .sum()
    }

    /// The statuses that occur, the worst first.
    pub fn present(&self) -> impl Iterator<Item = (Status, u64)> + '_ {
        self.by_status
            .iter()
            .map(|(status, count)| (*status, *count))
            .filter(|(_, count)| *count > 0)
    }

    pub fn merge(&mut self, other: &Self) {
        for (status, more) in other.present() {
            let count = self.by_status.entry(status).or_default();
            *count = count.saturating_add(more);
        }
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<String> = self
            .present()
            .map(|(status, count)| format!("{count} {status}"))
            .collect();
        if parts.is_empty() {
            return f.write_str("no cases");
        }
        f.write_str(&parts.join(", "))
    }
}
