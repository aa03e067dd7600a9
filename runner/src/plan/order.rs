//! What fixtures and dependencies mean for the order of suites.

use foldhash::HashMap;
use rockrun_bundler::{Kind, Suite};

use crate::{Error, Result};

/// For each suite of a bundle.
#[derive(Debug, Default)]
pub(crate) struct Order {
    /// The suites that must finish first.
    pub after: Vec<Vec<u32>>,
    /// Those of them that must also succeed.
    pub set_up_by: Vec<Vec<u32>>,
    /// The suites that run whenever it does, whatever the selection.
    pub brings: Vec<Vec<u32>>,
    /// Suites that are joined in any of these ways have the same number, and share their files and their shard.
    pub workspace: Vec<Option<u32>>,
}

fn index<'a, I: Iterator<Item = &'a String>>(
    suites: &'a [Suite],
    keys: impl Fn(&'a Suite) -> I,
) -> HashMap<&'a str, Vec<u32>> {
    let mut found = HashMap::<&str, Vec<u32>>::default();
    for (suite, at) in suites.iter().zip(0..) {
        keys(suite).for_each(|key| found.entry(key).or_default().push(at));
    }
    found
}

impl Order {
    pub fn new(suites: &[Suite]) -> Self {
        let setters = index(suites, |suite| suite.schedule.sets_up.iter());
        let users = index(suites, |suite| suite.schedule.requires.iter());
        let cleaners = index(suites, |suite| suite.schedule.cleans_up.iter());
        let any_after = suites.iter().any(|suite| !suite.schedule.after.is_empty());
        let named = index(suites, |suite| suite.entries.iter().map(|entry| &entry.name).filter(|_| any_after));
        let all = |index: &HashMap<&str, Vec<u32>>, keys: &[String]| -> Vec<u32> {
            keys.iter().filter_map(|key| index.get(key.as_str())).flatten().copied().collect()
        };

        let mut order = Self::default();
        for (Suite { schedule, .. }, at) in suites.iter().zip(0..) {
            let set_up_by = all(&setters, &schedule.requires);
            let cleans_after = [all(&users, &schedule.cleans_up), all(&setters, &schedule.cleans_up)].concat();
            let mut after = [all(&named, &schedule.after), cleans_after, set_up_by.clone()].concat();
            after.retain(|&other| other != at);
            after.sort_unstable();
            after.dedup();
            order.after.push(after);
            order.brings.push([set_up_by.clone(), all(&cleaners, &schedule.requires)].concat());
            order.set_up_by.push(set_up_by);
        }
        order.workspace = order.components();
        order
    }

    /// Whether tests that run before this suite may change which cases it has.
    pub fn may_change_cases(&self, at: u32, suites: &[Suite]) -> bool {
        // The test that describes resources comes before all others, and makes nothing else.
        let makes_files = |other: &u32| suites[*other as usize].schedule.resource_file.is_none();
        suites[at as usize].kind != Kind::Command && self.after[at as usize].iter().any(makes_files)
    }

    fn components(&self) -> Vec<Option<u32>> {
        fn root(parents: &mut [u32], mut at: u32) -> u32 {
            while parents[at as usize] != at {
                parents[at as usize] = parents[parents[at as usize] as usize];
                at = parents[at as usize];
            }
            at
        }
        let (mut parents, mut joined): (Vec<u32>, _) =
            ((0..self.after.len() as u32).collect(), vec![false; self.after.len()]);
        for (at, other) in
            self.after.iter().zip(0..).flat_map(|(others, at)| others.iter().map(move |&other| (at, other)))
        {
            (joined[at as usize], joined[other as usize]) = (true, true);
            let (a, b) = (root(&mut parents, at), root(&mut parents, other));
            parents[a.max(b) as usize] = a.min(b);
        }
        (0..parents.len() as u32).map(|at| joined[at as usize].then(|| root(&mut parents, at))).collect()
    }

    /// Drops the suites that have nothing to run, and refuses a cycle among the others.
    pub fn restrict(&mut self, runs: &[bool], suites: &[Suite]) -> Result<()> {
        let (mut waiting, mut followers) = (vec![0; runs.len()], vec![Vec::new(); runs.len()]);
        for (at, after) in self.after.iter_mut().enumerate() {
            after.retain(|&other| runs[at] && runs[other as usize]);
            waiting[at] = after.len();
            after.iter().for_each(|&other| followers[other as usize].push(at));
        }
        let mut ready: Vec<usize> = (0..runs.len()).filter(|&at| waiting[at] == 0).collect();
        while let Some(done) = ready.pop() {
            for &at in &followers[done] {
                waiting[at] -= 1;
                if waiting[at] == 0 {
                    ready.push(at);
                }
            }
        }
        let stuck: Vec<&str> = (0..runs.len()).filter(|&at| waiting[at] > 0).map(|at| suites[at].case_name()).collect();
        if stuck.is_empty() {
            Ok(())
        } else {
            Err(Error::input(format!("tests depend on one another in a cycle: {}", crate::error::some_of(&stuck))))
        }
    }
}
