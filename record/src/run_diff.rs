//! What differs between two runs.

use std::{cmp::Reverse, time::Duration};

use foldhash::{HashMap, HashMapExt};

use crate::{Case, Difference, Record, Status};

/// A case has slowed down if its time has grown both by this factor and by this margin.
const SLOWDOWN_FACTOR: f64 = 1.5;
const SLOWDOWN_MARGIN: Duration = Duration::from_millis(100);

pub struct RunDiff<'a> {
    pub new_failures: Vec<Case<'a>>,
    pub fixes: Vec<Case<'a>>,
    /// Each with the time that it took before, the largest loss first.
    pub slowdowns: Vec<(Case<'a>, Duration)>,
    /// Cases that ran before, and are now skipped, excluded or not run.
    pub dropped: Vec<Case<'a>>,
    pub added: usize,
    pub removed: usize,
    pub host: Vec<Difference>,
}

/// A case's result in the earlier run.
struct Baseline {
    status: Status,
    time: Duration,
    came_first: bool,
    /// The later run has a case of this name too.
    is_matched: bool,
}

impl<'a> RunDiff<'a> {
    pub fn new(before: &Record, after: &'a Record) -> Self {
        let mut baselines = baselines(before);
        let mut diff = Self {
            new_failures: Vec::new(),
            fixes: Vec::new(),
            slowdowns: Vec::new(),
            dropped: Vec::new(),
            added: 0,
            removed: 0,
            host: before.header().host.differences(&after.header().host),
        };
        for case in after.cases() {
            if let Some(baseline) = baselines.get_mut(&(case.suite, case.name)) {
                baseline.is_matched = true;
                diff.note_change(baseline, case);
            } else {
                diff.added += 1;
                if case.status.is_failure() {
                    diff.new_failures.push(case);
                }
            }
        }
        diff.removed = baselines
            .values()
            .filter(|baseline| !baseline.is_matched)
            .count();
        diff.slowdowns
            .sort_by_key(|(case, before)| Reverse(case.deciding_time() - *before));
        diff
    }

    fn note_change(&mut self, baseline: &Baseline, case: Case<'a>) {
        if is_fix(baseline.status, case.status) {
            self.fixes.push(case);
        } else if case.status.is_failure() && !baseline.status.is_failure() {
            self.new_failures.push(case);
        } else if is_slowdown(baseline, &case) {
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
                is_matched: false,
            });
        // Imported suites may share a name, and their cases too. The worst stands for all.
        baseline.status = baseline.status.min(case.status);
    }
    baselines
}

fn is_fix(before: Status, now: Status) -> bool {
    match now {
        Status::Passed | Status::Unchanged => before.is_failure() || before == Status::KnownFailure,
        // The case works now, although a rule that expects it to fail still fails the run.
        Status::UnexpectedPass => before < Status::UnexpectedPass,
        _ => false,
    }
}

fn is_slowdown(baseline: &Baseline, case: &Case) -> bool {
    if baseline.status != Status::Passed || case.status != Status::Passed {
        return false;
    }
    // The first case of a process pays for starting the GPU runtime, which is not its fault.
    if came_first(case) && !baseline.came_first {
        return false;
    }
    let time = case.deciding_time();
    time > baseline.time.mul_f64(SLOWDOWN_FACTOR) && time > baseline.time + SLOWDOWN_MARGIN
}

fn came_first(case: &Case) -> bool {
    case.deciding_attempt()
        .is_some_and(|attempt| attempt.order == 0)
}

fn has_run(status: Status) -> bool {
    !matches!(status, Status::Skipped | Status::Excluded | Status::NotRun)
}
