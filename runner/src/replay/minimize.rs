//! Shrinks the cases that ran before a failure to those that it needs.

use rockrun_registry::Digest;

use super::{Replay, Target, compare::Sighting};
use crate::{Error, Quiet, Result};

pub struct Minimized {
    pub target: Target,
    /// How many cases came before it in its process.
    pub preceding: usize,
    /// Those that it needs, in order. `None` if it no longer fails even with all of them.
    pub needed: Option<Vec<u32>>,
    /// How many times its process was run.
    pub trials: u32,
    /// A stored run of the shrunk process.
    pub run: Option<Digest>,
}

/// Finds a set with which `fails` holds, one member at a time: the shortest prefix that still fails
/// ends in a case that is needed. That takes about log₂ n trials for each member.
fn shrink(mut candidates: &[u32], mut fails: impl FnMut(&[u32]) -> Result<bool>) -> Result<Option<Vec<u32>>> {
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
            *if fails(&[&candidates[..middle], &needed].concat())? { &mut failing } else { &mut passing } = middle;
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
        let (target, original) = (self.single("--minimize")?, self.original);
        let recorded = Sighting::of(original, target.process, target.case).and_then(|sighting| sighting.failure);
        let recorded = recorded.ok_or_else(|| Error::input("that case passed, so there is no failure to shrink"))?;
        let ran = original.attempts_of(target.process).into_iter().map(|attempt| attempt.case);
        let preceding: Vec<u32> = ran.take_while(|&case| Some(case) != target.case).collect();
        let (mut trials, mut run) = (0, None);
        let needed = shrink(&preceding, |before| {
            let cases = [before, target.case.as_slice()].concat();
            if cases.is_empty() {
                return Ok(false);
            }
            let journal = self.execute(&[target], Some(&cases), 1, &Quiet)?;
            let record = &journal.record;
            let last = record.processes.len().checked_sub(1).filter(|_| record.stop().is_none());
            let last = last.ok_or_else(|| Error::cannot_run("the search was cut short"))?;
            let fails = Sighting::of(record, last as u32, target.case)
                .is_some_and(|sighting| sighting.failure.as_ref() == Some(&recorded));
            trials += 1;
            tried(before.len(), fails);
            // The last trial that fails is the smallest.
            let superseded = if fails { run.replace(journal) } else { Some(journal) };
            superseded.map_or(Ok(()), |journal| journal.discard()).map(|()| fails)
        });
        let run = run.map(|journal| journal.finish(self.session.fetcher.store).digest).transpose()?;
        Ok(Minimized { target, preceding: preceding.len(), needed: needed?, trials, run })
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
            assert!(trials <= 2 + 11 * poisoners.len(), "{trials} trials for {poisoners:?}");
            assert_eq!(found.unwrap(), Some(poisoners));
        }
        assert_eq!(shrink(&all, |_| Ok(false)).unwrap(), None);
    }
}
