//! Searches a tag's history for the bundle in which cases began to fail.

use std::fmt;

use foldhash::HashSet;
use rockrun_record::{Case, Outcome, Record, Source, Status};
use rockrun_registry::Digest;

use crate::{Error, ErrorKind, Result, RunOptions, Setup, run};

/// Each side of a boundary is run this many more times. A case that fails every other time gets
/// through that once in a thousand searches.
const CONFIRMATIONS: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    Good,
    /// It holds the run that shows the failure.
    Bad(Digest),
    /// It says nothing either way, for this reason.
    Skipped(String),
}

/// Positions are in the history, oldest first.
#[derive(Debug, PartialEq, Eq)]
pub enum Bisection {
    /// Any bundles between the two could not run, and each may be the first bad one.
    Found {
        good: usize,
        bad: usize,
        run: Digest,
    },
    /// This bundle has both passed and failed, so no boundary means anything.
    Flaky(usize),
    /// The newest bundle that can run is good.
    NotFailing(usize),
    /// The oldest bundle that can run is bad.
    NeverPassed(usize),
    NoneRan,
}

/// Cases, by the names of suite and case.
type Cases = HashSet<(String, String)>;

fn fails_outright(case: &Case) -> bool {
    matches!(
        case.status,
        Status::Crashed | Status::TimedOut | Status::Failed | Status::Flaky
    )
}

/// The cases that a search is about, given its newest run: known failures only if nothing else fails.
fn sought_in(record: &Record) -> Cases {
    let mut cases = Vec::from_iter(record.cases().filter(fails_outright));
    if cases.is_empty() && record.problems.is_empty() {
        cases.extend(
            record
                .cases()
                .filter(|case| case.status == Status::KnownFailure),
        );
    }
    cases
        .iter()
        .map(|case| (case.suite.into(), case.name.into()))
        .collect()
}

fn judge(digest: Digest, record: &Record, sought: &Cases) -> Probe {
    let counts = record.counts();
    let in_process = record
        .problems
        .iter()
        .any(|problem| problem.process.is_some());
    let is_sought = |case: &Case| sought.contains(&(case.suite.into(), case.name.into()));
    let failed = record.cases().any(|case| {
        fails_outright(&case) || (case.status == Status::KnownFailure && is_sought(&case))
    });
    let passed = counts.of(Status::Passed) + counts.of(Status::UnexpectedPass) > 0;
    if record.outcome() == Outcome::CouldNotRun {
        Probe::Skipped("it could not finish".into())
    } else if failed || in_process {
        Probe::Bad(digest)
    } else if passed {
        Probe::Good
    } else if let Some(problem) = record.problems.first() {
        Probe::Skipped(problem.message.clone())
    } else {
        Probe::Skipped("no such case ran".into())
    }
}

/// Finds where in `history` the failure began, and calls `seen` for each bundle that is tried.
pub fn bisect(
    setup: &Setup,
    history: &[Digest],
    options: &RunOptions,
    mut seen: impl FnMut(usize, &Probe),
) -> Result<Bisection> {
    let mut sought = Cases::default();
    let mut has_failed = false;
    let mut probe = |at: usize| {
        Source::refresh(&setup.fetcher, history[at]);
        let result = run(setup, history[at], options);
        if setup.is_interrupted() {
            return Err(Error::cannot_run("interrupted"));
        }
        let probe = match result {
            Ok(concluded) => {
                if !has_failed {
                    sought = sought_in(&concluded.record);
                }
                judge(concluded.digest?, &concluded.record, &sought)
            }
            Err(error) if error.kind == ErrorKind::CannotRun => Probe::Skipped(error.message),
            Err(error) => return Err(error),
        };
        has_failed |= matches!(probe, Probe::Bad(_));
        seen(at, &probe);
        Ok(probe)
    };
    let found = search(history.len(), &mut probe)?;
    if let Bisection::Found { good, bad, .. } = found {
        for _ in 0..CONFIRMATIONS {
            if matches!(probe(good)?, Probe::Bad(_)) {
                return Ok(Bisection::Flaky(good));
            }
            if probe(bad)? == Probe::Good {
                return Ok(Bisection::Flaky(bad));
            }
        }
    }
    Ok(found)
}

/// Gallops back from the newest, since a failure is usually young and old bundles cost a download,
/// and then halves.
fn search(len: usize, mut probe: impl FnMut(usize) -> Result<Probe>) -> Result<Bisection> {
    // The positions between the good and the bad one that have not been tried.
    let mut open: Vec<usize> = (0..len).collect();
    let mut good = None;
    let mut bad = None;
    let mut stride = 1;
    while !open.is_empty() {
        let pick = if good.is_some() {
            open.len() / 2
        } else {
            open.len().saturating_sub(stride)
        };
        let at = open[pick];
        match probe(at)? {
            Probe::Skipped(_) => {
                open.remove(pick);
            }
            Probe::Good if bad.is_none() => return Ok(Bisection::NotFailing(at)),
            Probe::Good => {
                good = Some(at);
                open.drain(..=pick);
            }
            Probe::Bad(run) => {
                if bad.is_some() {
                    stride *= 2;
                }
                bad = Some((at, run));
                open.truncate(pick);
            }
        }
    }
    Ok(match (good, bad) {
        (Some(good), Some((bad, run))) => Bisection::Found { good, bad, run },
        (None, Some((bad, _))) => Bisection::NeverPassed(bad),
        (_, None) => Bisection::NoneRan,
    })
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Good => f.write_str("good"),
            Self::Bad(_) => f.write_str("bad"),
            Self::Skipped(why) => write!(f, "stepped over: {why}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_neighbours_of_the_change_among_those_that_run() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let len = rng.usize(1..200);
            let first_bad = rng.usize(..=len);
            let broken: Vec<bool> = (0..len)
                .map(|_| seed % 2 == 0 && rng.u8(..4) == 0)
                .collect();
            let mut probes = 0;
            let found = search(len, |at| {
                probes += usize::from(!broken[at]);
                Ok(if broken[at] {
                    Probe::Skipped(String::new())
                } else if at < first_bad {
                    Probe::Good
                } else {
                    Probe::Bad(Digest::default())
                })
            });
            let expected = match (
                (0..first_bad).rfind(|&at| !broken[at]),
                (first_bad..len).find(|&at| !broken[at]),
            ) {
                (Some(good), Some(bad)) => Bisection::Found {
                    good,
                    bad,
                    run: Digest::default(),
                },
                (Some(good), None) => Bisection::NotFailing(good),
                (None, Some(bad)) => Bisection::NeverPassed(bad),
                (None, None) => Bisection::NoneRan,
            };
            assert_eq!(found.unwrap(), expected, "seed {seed}");
            assert!(probes <= 17, "{probes} probes of {len}");
        }
    }
}
