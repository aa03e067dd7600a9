//! Collects a bundle's suites, and examines the program of each.

use foldhash::HashMap;

use crate::{
    Entry, Error, Filter, Result, Suite,
    categories::Categories,
    fold::fold,
    framework::{self, Categorized},
    test::Test,
    userland::Programs,
};

/// No more than this many notes on programs that cannot run are shown for one set of tests.
const MAX_WARNINGS: usize = 10;

pub(crate) struct SuiteList<'a, 'p> {
    pub programs: &'a mut Programs<'p>,
    pub notes: &'a mut Vec<String>,
    pub suites: Vec<Suite>,
}

impl SuiteList<'_, '_> {
    /// Adds a suite whose command the user gave, or the suites that its categories make of it.
    pub fn add_program(&mut self, declared: &Suite, categories: Option<&Categories>) -> Result<()> {
        let mut suite = Suite {
            component: declared.name.clone(),
            ..declared.clone()
        };
        self.programs
            .examine(&mut suite)
            .map_err(|error| error.within(format_args!("the suite `{}`", suite.name)))?;
        let framework = framework::of(suite.kind);
        if let Some(categories) = categories {
            match framework.categorize(&suite, categories)? {
                Categorized::Tests(tests) => self.add_tests(tests)?,
                Categorized::Suites(suites) => self.suites.extend(suites),
            }
        } else {
            let filter = framework.take_filter(&mut suite.command);
            if filter != Filter::All {
                suite.entries.push(Entry {
                    filter,
                    ..Entry::default()
                });
            }
            self.suites.push(suite);
        }
        Ok(())
    }

    /// Folds tests into suites, and adds those.
    pub fn add_tests(&mut self, tests: Vec<Test>) -> Result<()> {
        let mut recognised = HashMap::default();
        let kind_of = |test: &Test| {
            test.declared_kind().or_else(|| {
                let program = test.suite.command[0].clone();
                *recognised
                    .entry(program)
                    .or_insert_with_key(|program| self.programs.framework(program))
            })
        };
        let earlier_suites = self.suites.len();
        fold(tests, kind_of, &mut self.suites);

        // A program that cannot run is not an error here. As under ctest, its tests will fail and
        // the others still run.
        let mut warnings = Vec::new();
        for suite in &mut self.suites[earlier_suites..] {
            match self.programs.examine(suite) {
                Ok(()) => {}
                Err(Error::Input { message, .. }) => {
                    if !suite.is_standby && suite.entries.iter().any(|entry| !entry.disabled) {
                        let name = suite.case_name();
                        warnings.push(format!(
                            "{name} will fail unless another test makes its program: {message}"
                        ));
                    }
                }
                Err(other) => return Err(other),
            }
        }
        if warnings.len() > MAX_WARNINGS {
            let more = warnings.len() - MAX_WARNINGS;
            warnings.truncate(MAX_WARNINGS);
            warnings.push(format!("and {more} more like that"));
        }
        self.notes.extend(warnings);
        Ok(())
    }
}
