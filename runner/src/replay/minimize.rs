//! Shrinks the cases that ran before a failure to those that it needs.

use rockrun_record::{CaseId, failure_of};
use rockrun_registry::Digest;

use super::{Replay, Target};
use crate::{Error, Quiet, Result, replay::Trial};

pub struct Minimized {
    pub target: Target,
    /// How many cases came before it in its process.
    pub preceding: usize,
    /// Those that it needs, in order. `None` if it no longer fails even with all of them.
    pub needed: Option<Vec<CaseId>>,
    /// How many times its process was run.
    pub trials: u32,
    /// A stored run of the shrunk process.
    pub run: Option<Digest>,
}

/// Finds a set with which `fails` holds, one member at a time: the shortest prefix that still fails
/// ends in a case that is needed. That takes about log₂ n trials for each member.
fn shrink<T: Copy>(
    mut candidates: &[T],
    mut fails: impl FnMut(&[T]) -> Result<bool>,
) -> Result<Option<Vec<T>>> {
    let mut needed = Vec::new();
    if fails(&needed)? {
        return Ok(Some(needed));
    } else if candidates.is_empty() || !fails(candidates)? {
        return Ok(None);
    }
    loop {
        // With `needed`, the first `passing` candidates pass and the first `failing` fail.
        let (mut passing, mut failing) = (0, candidates.len());
        while failing - passing > 1 {
            let middle = passing.midpoint(failing);
            if fails(&[&candidates[..middle], &needed].concat())? {
                failing = middle;
            } else {
                passing = middle;
            }
        }
        needed.insert(0, candidates[passing]);
        candidates = &candidates[..passing];
        if candidates.is_empty() || fails(&needed)? {
            return Ok(Some(needed));
        }
    }
}

impl Replay<'_> {
    /// `tried` hears of each trial: how many cases came first, and whether the failure was there.
    pub fn minimize(&mut self, mut tried: impl FnMut(usize, bool)) -> Result<Minimized> {
        let target = self.single("--minimize")?;
        let original = self.recorded.record;
        let Some(failure) = failure_of(original, target) else {
            return Err(Error::input(
                "that case passed, so there is no failure to shrink",
            ));
        };
        if self.recorded.runs_whole(target.process)
            && !original
                .process(target.process)
                .start
                .cases
                .iter()
                .any(|&case| Some(case) == target.case)
        {
            return Err(Error::input(
                "that case ran inside a command, which chooses its cases itself",
            ));
        }
        let ran = original
            .attempts_of(target.process)
            .into_iter()
            .map(|attempt| attempt.case);
        let preceding: Vec<CaseId> = ran.take_while(|&case| Some(case) != target.case).collect();

        let mut trials = 0;
        let mut smallest_failing = None;
        let needed = shrink(&preceding, |before| {
            let cases = [before, target.case.as_slice()].concat();
            if cases.is_empty() {
                return Ok(false);
            }
            let journal = self.execute(
                &Trial {
                    targets: &[target],
                    only: Some(&cases),
                    rounds: 1,
                },
                &Quiet,
            )?;
            let (Some(process), None) = (
                journal.record.process_ids().next_back(),
                journal.record.stop(),
            ) else {
                return Err(Error::cannot_run("the search was cut short"));
            };
            let fails = failure_of(&journal.record, Target { process, ..target }).as_ref()
                == Some(&failure);
            trials += 1;
            tried(before.len(), fails);
            // The last trial that fails is the smallest.
            let superseded = if fails {
                smallest_failing.replace(journal)
            } else {
                Some(journal)
            };
            if let Some(journal) = superseded {
                journal.discard()?;
            }
            Ok(fails)
        });
        let store = self.recorded.testbed.setup.fetcher.store;
        let run = smallest_failing
            .map(|journal| journal.finish(store).digest)
            .transpose()?;
        Ok(Minimized {
            target,
            preceding: preceding.len(),
            needed: needed?,
            trials,
            run,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::shrink;

    #[test]
    fn finds_exactly_the_poisoners_in_few_trials() {
        let all: Vec<u32> = (0..999).collect();
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut poisoners = rng.choose_multiple(0..999, seed as usize % 4);
            poisoners.sort_unstable();
            let mut trials = 0;
            let found = shrink(&all, |cases| {
                trials += 1;
                Ok(poisoners.iter().all(|case| cases.contains(case)))
            });
            assert!(
                trials <= 2 + 11 * poisoners.len(),
                "{trials} trials for {poisoners:?}"
            );
            assert_eq!(found.unwrap(), Some(poisoners));
        }
        assert_eq!(shrink(&all, |_| Ok(false)).unwrap(), None);
    }
}
