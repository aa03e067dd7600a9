//! Chooses what to bring back, and the processes that it takes.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::{
    plan::Expression,
    record::{Case, Record, Status},
};

/// What to bring back: a case, or a failure of the process itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub process: u32,
    pub case: Option<u32>,
}

fn went_wrong(case: &Case) -> bool {
    case.status.is_failure() || case.status == Status::Flaky
}

/// The cases that `keyword` names; or else all that went wrong, in cases or outside them.
pub(super) fn targets(record: &Record, keyword: Option<&Expression>) -> Vec<Target> {
    let target = |case: &Case| Some(Target { process: case.telling()?.process, case: Some(case.id) });
    let Some(keyword) = keyword else {
        let mut targets: Vec<Target> = record.cases().filter(went_wrong).filter_map(|case| target(&case)).collect();
        let processes: BTreeSet<u32> = record.problems.iter().filter_map(|problem| problem.process).collect();
        targets.extend(processes.into_iter().map(|process| Target { process, case: None }));
        return targets;
    };
    let mut named = record.named(keyword);
    // Two suites may each have a case of the name that a failure's command gives.
    if named.iter().any(went_wrong) && named.iter().all(|case| case.name == named[0].name) {
        named.retain(went_wrong);
    }
    named.iter().filter_map(target).collect()
}

/// The targets' processes, and those that ran before them in the same workspace.
pub(super) fn with_fixtures(record: &Record, workspaces: &[Option<u32>], targets: &[Target]) -> BTreeSet<u32> {
    let place =
        |process: u32| Some((record.process(process).part, workspaces[record.process(process).start.suite as usize]?));
    let mut last = HashMap::<_, u32>::default();
    for (place, process) in targets.iter().filter_map(|target| Some((place(target.process)?, target.process))) {
        last.entry(place).and_modify(|last| *last = process.max(*last)).or_insert(process);
    }
    let precedes =
        |&process: &u32| place(process).and_then(|place| last.get(&place)).is_some_and(|&last| process < last);
    (0..record.processes.len() as u32).filter(precedes).chain(targets.iter().map(|target| target.process)).collect()
}
