//! The variables in which the processes of two runs differ.

use std::collections::{BTreeMap, BTreeSet};

use crate::{ProcessId, Record};

/// Variables that start so carry the seed, or a process's share of the cases and of the host.
const SET_FOR_EACH_PROCESS: [&str; 4] = [
    "CTEST_RESOURCE_GROUP_",
    "GTEST_",
    "PYTHONHASHSEED",
    "ROCKRUN_",
];

const UNSTORED: &str = "(passed, and not stored)";

#[derive(Default)]
pub(crate) struct VariableDiff {
    pub changed: BTreeSet<ChangedVariable>,
    /// Some may differ without that being known.
    pub has_unstored: bool,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangedVariable {
    pub name: String,
    pub before: String,
    pub after: String,
}

fn variables(record: &Record, process: ProcessId) -> Option<BTreeMap<String, String>> {
    let launch = record.launch(process).ok()?;
    let mut variables = launch.env;
    for name in launch.passed {
        variables.insert(name, UNSTORED.into());
    }
    variables.retain(|name, _| {
        !SET_FOR_EACH_PROCESS
            .iter()
            .any(|start| name.starts_with(start))
    });
    Some(variables)
}

impl VariableDiff {
    /// Each pair is a process of `before` and one of `after` that ran the same case.
    pub fn new(before: &Record, after: &Record, pairs: BTreeSet<(ProcessId, ProcessId)>) -> Self {
        let mut diff = Self::default();
        for (earlier, later) in pairs {
            let (Some(old), Some(new)) = (variables(before, earlier), variables(after, later))
            else {
                continue;
            };
            for name in old.keys().chain(new.keys()) {
                let [before, after] =
                    [&old, &new].map(|side| side.get(name).map_or("(unset)", String::as_str));
                diff.has_unstored |= after == UNSTORED;
                if before != after {
                    diff.changed.insert(ChangedVariable {
                        name: name.clone(),
                        before: before.into(),
                        after: after.into(),
                    });
                }
            }
        }
        diff
    }
}
