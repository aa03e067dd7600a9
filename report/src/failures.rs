//! Failures as people read them: those with one cause together, and their output cut to size.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap, sync::LazyLock};

use foldhash::HashSet;
use regex::Regex;
use rockrun_record::{Attempt, Case, CaseId, Record, Status};

use crate::printable_lines;

pub struct Group {
    pub status: Status,
    /// What its first case says of the cause.
    pub signature: String,
    /// The new ones first.
    pub cases: Vec<CaseId>,
}

/// Groups by status, place and cause, whatever numbers the cause holds. The place is the top frame,
/// the failed assertion, or else the suite.
/// Groups with a case in `new` come first, and then the worst and the largest.
pub(super) fn groups(record: &Record, new: &HashSet<CaseId>) -> Vec<Group> {
    static NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("0x[0-9a-fA-F]+|[0-9]+").expect("it is valid"));
    let mut groups = BTreeMap::new();
    for case in record.cases().filter(|case| case.is_notable()) {
        let attempt = case.deciding_attempt();
        let (cause, site) = match attempt.map(Attempt::signature) {
            Some((_verdict, cause, site)) => (cause, site),
            None => ("", ""),
        };
        let place = match attempt.and_then(|attempt| record.backtrace(attempt)?.place()) {
            Some(frame) => Cow::from(frame),
            None if site.is_empty() => case.suite.into(),
            None => site.into(),
        };
        let group = groups
            .entry((case.status, place.clone(), NUMBER.replace_all(cause, "0")))
            .or_insert_with(|| Group {
                status: case.status,
                signature: if cause.is_empty() {
                    place.into()
                } else {
                    format!("{place}: {cause}")
                },
                cases: Vec::new(),
            });
        group.cases.push(case.id);
    }
    let mut groups: Vec<Group> = groups.into_values().collect();
    for group in &mut groups {
        group.cases.sort_by_key(|id| !new.contains(id));
    }
    groups.sort_by_key(|group| {
        (
            !new.contains(&group.cases[0]),
            group.status,
            Reverse(group.cases.len()),
        )
    });
    groups
}

/// About `limit` bytes of some output, from both its ends.
pub(super) fn excerpt(output: &str, limit: usize) -> String {
    let output = output.trim_end();
    if output.len() <= limit {
        return printable_lines(output).into();
    }
    let head = output.floor_char_boundary(limit / 2);
    let tail = output.ceil_char_boundary(output.len() - limit / 2);
    let gap = format!(
        "\n[{} bytes left out; `rockrun show RUN -k NAME` prints them]\n",
        tail - head
    );
    printable_lines(&[&output[..head], &gap, &output[tail..]].concat()).into()
}

/// For each process, whether it went wrong: by an attempt that failed, even if a retry then passed,
/// by an error outside any case, or by losing its GPU.
pub(super) fn failed_processes(record: &Record) -> Vec<bool> {
    let mut failed = Vec::from_iter(record.processes.iter().map(|process| process.lost_gpu));
    for case in record.cases().filter(|case| case.is_notable()) {
        for attempt in case.attempts.iter().filter(|attempt| !attempt.void) {
            if Status::of_verdict(attempt.verdict, case.decision).is_failure() {
                failed[attempt.process] = true;
            }
        }
    }
    for problem in &record.problems {
        if let Some(process) = problem.process {
            failed[process] = true;
        }
    }
    failed
}

/// Shares some bytes among the outputs of a run's cases. Half is for those that went wrong, so that
/// a million skips do not crowd them out.
pub(super) struct OutputBudget {
    for_notable: usize,
    for_other: usize,
}

impl OutputBudget {
    pub fn new(record: &Record, total: usize, per_case: usize) -> Self {
        let mut notable = 1;
        let mut other = 1;
        for case in record.cases() {
            if case.is_notable() {
                notable += 1;
            } else if case.status != Status::Passed && !case.attempts.is_empty() {
                other += 1;
            }
        }
        Self {
            for_notable: per_case.min(total / 2 / notable),
            for_other: per_case.min(total / 2 / other),
        }
    }

    pub fn of(&self, case: &Case) -> usize {
        if case.is_notable() {
            self.for_notable
        } else {
            self.for_other
        }
    }
}
