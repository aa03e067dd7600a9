//! What differs between two runs.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use foldhash::{HashMap, HashMapExt, HashSet};

use crate::{
    Case, Difference, ProcessId, Record, Status, Verdict,
    variable_diff::{ChangedVariable, VariableDiff},
};

/// The variables of this many pairs of processes are compared.
const MAX_PAIRS: usize = 200;

/// A case has slowed down if its time has grown both by this factor and by this margin.
const SLOWDOWN_FACTOR: f64 = 1.5;
const SLOWDOWN_MARGIN: Duration = Duration::from_millis(100);

pub struct RunDiff<'a> {
    pub new_failures: Vec<Case<'a>>,
    pub fixes: Vec<Case<'a>>,
    /// They pass now, but are known to fail only at times, or nothing has changed.
    pub lucky: Vec<Case<'a>>,
    /// Each with the time that it took before, the largest loss first.
    pub slowdowns: Vec<(Case<'a>, Duration)>,
    /// Cases that ran before, and are now skipped, excluded or not run.
    pub dropped: Vec<Case<'a>>,
    pub added: usize,
    pub removed: usize,
    pub host: Vec<Difference>,
    pub variables: Vec<ChangedVariable>,
}

/// A case's result in the earlier run.
struct Baseline {
    status: Status,
    time: Duration,
    came_first: bool,
    process: Option<ProcessId>,
    is_flaky: bool,
    /// The later run has a case of this name too.
    is_matched: bool,
}

impl<'a> RunDiff<'a> {
    pub fn new(before: &Record, after: &'a Record) -> Self {
        let mut baselines = baselines(before);
        let mut diff = Self {
            new_failures: Vec::new(),
            fixes: Vec::new(),
            lucky: Vec::new(),
            variables: Vec::new(),
            slowdowns: Vec::new(),
            dropped: Vec::new(),
            added: 0,
            removed: 0,
            host: before.header().host.differences(&after.header().host),
        };
        let start_costs = start_costs(before);
        let left_before = left_to_other_shards(before);
        let left_after = left_to_other_shards(after);
        let mut pairs = BTreeSet::new();
        let mut compared_suites = HashSet::default();
        for case in after.cases() {
            if let Some(baseline) = baselines.get_mut(&(case.suite, case.name)) {
                baseline.is_matched = true;
                if pairs.len() < MAX_PAIRS
                    && let Some(pair) = baseline.process.zip(deciding_process(&case))
                    && (baseline.status != case.status || compared_suites.insert(case.suite))
                {
                    pairs.insert(pair);
                }
                // The first case of a process pays for starting the GPU runtime, which is not its fault.
                let mut excuse = case
                    .deciding_attempt()
                    .map_or(Duration::ZERO, |attempt| after.wait_for_company(attempt));
                if came_first(&case) && !baseline.came_first {
                    excuse += start_costs.get(case.suite).copied().unwrap_or_default();
                }
                diff.note_change(baseline, case, excuse);
            } else {
                if !left_before.contains(&(case.suite, case.name)) {
                    diff.added += 1;
                }
                if case.status.is_failure() {
                    diff.new_failures.push(case);
                }
            }
        }
        let variables = VariableDiff::new(before, after, pairs);
        let has_same_variables = variables.changed.is_empty() && !variables.has_unstored;
        diff.variables = Vec::from_iter(variables.changed);
        if has_same_variables && diff.host.is_empty() && have_same_inputs(before, after) {
            diff.lucky.append(&mut diff.fixes);
        }
        diff.removed = baselines
            .iter()
            .filter(|(case, baseline)| !baseline.is_matched && !left_after.contains(case))
            .count();
        diff.slowdowns
            .sort_by_key(|(case, before)| Reverse(case.deciding_time() - *before));
        diff
    }

    fn note_change(&mut self, baseline: &Baseline, case: Case<'a>, excuse: Duration) {
        if is_fix(baseline.status, case.status) && baseline.is_flaky {
            self.lucky.push(case);
        } else if is_fix(baseline.status, case.status) {
            self.fixes.push(case);
        } else if case.status.is_failure() && !baseline.status.is_failure() {
            self.new_failures.push(case);
        } else if is_slowdown(baseline, &case, excuse) {
            self.slowdowns.push((case, baseline.time));
        } else if has_run(baseline.status) && !has_run(case.status) {
            self.dropped.push(case);
        }
    }
}

/// The results of a run, by the names of suite and case.
fn baselines(record: &Record) -> HashMap<(&str, &str), Baseline> {
    let mut baselines = HashMap::with_capacity(record.plan.cases.len());
    for case in record.cases() {
        let baseline = baselines
            .entry((case.suite, case.name))
            .or_insert(Baseline {
                status: case.status,
                time: case.deciding_time(),
                came_first: came_first(&case),
                process: deciding_process(&case),
                is_flaky: is_flaky(record, &case),
                is_matched: false,
            });
        // Imported suites may share a name, and their cases too. The worst stands for all.
        baseline.status = baseline.status.min(case.status);
    }
    baselines
}

/// If a run lacks some shards, the cases of its plan. Those that it has no result for still exist.
fn left_to_other_shards(record: &Record) -> HashSet<(&str, &str)> {
    if record.is_whole() {
        return HashSet::default();
    }
    let plan = &record.plan;
    plan.ids()
        .map(|id| (&*plan.suite(id).name, plan.name(id)))
        .collect()
}

fn deciding_process(case: &Case) -> Option<ProcessId> {
    Some(case.deciding_attempt()?.process)
}

fn is_flaky(record: &Record, case: &Case) -> bool {
    if case.status >= Status::Passed || case.status == Status::UnexpectedPass {
        return false;
    }
    let mut counted = case.attempts.iter().filter(|attempt| !attempt.void);
    record.plan.decision(case.id).allows_flaky()
        || counted.any(|attempt| attempt.verdict == Verdict::Passed)
}

/// Whether two runs had the same files, and nothing that their records do not show.
fn have_same_inputs(before: &Record, after: &Record) -> bool {
    let [old, new] = [before, after].map(Record::header);
    let is_closed = [old, new]
        .iter()
        .all(|header| header.mounts.is_empty() && !header.network);
    is_closed && (old.bundle, old.patch, &old.under) == (new.bundle, new.patch, &new.under)
}

/// For each suite, the most that coming first in a process can have cost a case.
fn start_costs(record: &Record) -> HashMap<&str, Duration> {
    let mut costs = HashMap::new();
    for case in record.cases() {
        if case.status == Status::Passed && came_first(&case) {
            let cost = costs.entry(case.suite).or_insert(Duration::MAX);
            *cost = case.deciding_time().min(*cost);
        }
    }
    costs
}

fn is_fix(before: Status, now: Status) -> bool {
    match now {
        Status::Passed | Status::Unchanged => before.is_failure() || before == Status::KnownFailure,
        // The case works now, although a rule that expects it to fail still fails the run.
        Status::UnexpectedPass => before < Status::UnexpectedPass,
        _ => false,
    }
}

fn is_slowdown(baseline: &Baseline, case: &Case, excuse: Duration) -> bool {
    if baseline.status != Status::Passed || case.status != Status::Passed {
        return false;
    }
    is_much_slower(baseline.time, case.deciding_time().saturating_sub(excuse))
}

pub fn is_much_slower(before: Duration, now: Duration) -> bool {
    now > before.mul_f64(SLOWDOWN_FACTOR) && now > before + SLOWDOWN_MARGIN
}

fn came_first(case: &Case) -> bool {
    case.deciding_attempt()
        .is_some_and(|attempt| attempt.order == 0)
}

fn has_run(status: Status) -> bool {
    !matches!(status, Status::Skipped | Status::Excluded | Status::NotRun)
}
