//! The cases that failed in an earlier run, as a selection.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use rockrun_record::Record;
use rockrun_registry::Digest;

#[derive(Clone, Debug)]
pub struct Failures {
    pub run: Digest,
    /// The names of cases, by the name of their suite.
    cases: HashMap<String, HashSet<String>>,
    /// What failed in these is no case that can be asked for.
    whole_suites: HashSet<String>,
}

impl Failures {
    pub fn of(run: Digest, record: &Record) -> Self {
        let mut failures = Self {
            run,
            cases: HashMap::default(),
            whole_suites: HashSet::default(),
        };
        for case in record.cases().filter(|case| case.is_notable()) {
            if record.plan.cases[case.id].flags.is_left_to_a_command() {
                failures.whole_suites.insert(case.suite.into());
            } else {
                let names = failures.cases.entry(case.suite.into()).or_default();
                names.insert(case.name.into());
            }
        }
        for problem in &record.problems {
            let suite = &record.plan.suites[problem.suite];
            failures.whole_suites.insert(suite.name.clone());
        }
        failures
    }

    pub(super) fn is_empty(&self) -> bool {
        self.cases.is_empty() && self.whole_suites.is_empty()
    }

    pub(super) fn suites(&self) -> Vec<&String> {
        let names = BTreeSet::from_iter(self.cases.keys().chain(&self.whole_suites));
        Vec::from_iter(names)
    }

    pub(super) fn has_suite(&self, suite: &str) -> bool {
        self.whole_suites.contains(suite) || self.cases.contains_key(suite)
    }

    pub(super) fn has_case(&self, suite: &str, name: &str) -> bool {
        self.whole_suites.contains(suite)
            || self
                .cases
                .get(suite)
                .is_some_and(|names| names.contains(name))
    }
}
