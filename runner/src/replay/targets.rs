//! Chooses what to bring back, and the processes that it takes.

use std::collections::BTreeSet;

use foldhash::HashMap;
use rockrun_record::{Case, Expression, ProcessId, Record, Status, Target};

use crate::order::Order;

fn went_wrong(case: &Case) -> bool {
    case.status.is_failure() || case.status == Status::Flaky
}

/// The cases that `keyword` names; or else all that went wrong, in cases or outside them.
pub(super) fn targets(record: &Record, keyword: Option<&Expression>) -> Vec<Target> {
    match keyword {
        Some(keyword) => named_cases(record, keyword),
        None => failures(record),
    }
}

fn target(case: &Case) -> Option<Target> {
    Some(Target {
        process: case.deciding_attempt()?.process,
        case: Some(case.id),
    })
}

fn failures(record: &Record) -> Vec<Target> {
    let mut targets: Vec<Target> = record
        .cases()
        .filter(went_wrong)
        .filter_map(|case| target(&case))
        .collect();
    let processes: BTreeSet<ProcessId> = record
        .problems
        .iter()
        .filter_map(|problem| problem.process)
        .collect();
    targets.extend(processes.into_iter().map(|process| Target {
        process,
        case: None,
    }));
    targets
}

fn named_cases(record: &Record, keyword: &Expression) -> Vec<Target> {
    let mut named = record.named(keyword);
    // Two suites may each have a case of the name that a failure's command gives.
    if named.iter().any(went_wrong) && named.iter().all(|case| case.name == named[0].name) {
        named.retain(went_wrong);
    }
    named.iter().filter_map(target).collect()
}

/// The targets' processes, and those that ran before them on the same host and in the same
/// workspace.
pub(super) fn with_fixtures(
    record: &Record,
    order: &Order,
    targets: &[Target],
) -> BTreeSet<ProcessId> {
    let workspace_of = |id: ProcessId| {
        let process = record.process(id);
        Some((process.part, order.workspace[process.start.suite]?))
    };
    let mut processes: BTreeSet<ProcessId> = targets.iter().map(|target| target.process).collect();
    // The processes are in ascending order, so the last of each workspace stays.
    let last: HashMap<_, ProcessId> = processes
        .iter()
        .filter_map(|&id| Some((workspace_of(id)?, id)))
        .collect();
    for id in record.process_ids() {
        if let Some(workspace) = workspace_of(id)
            && let Some(&last_target) = last.get(&workspace)
            && id < last_target
        {
            processes.insert(id);
        }
    }
    processes
}
