//! Collects a bundle's suites, and examines the program of each.

use std::path::Path;

use foldhash::{HashMap, HashSet};
use rockrun_registry::Digest;

use crate::{
    Entry, Error, Filter, Result, Suite,
    categories::Categories,
    fold::fold,
    framework::{self, Categorized},
    test::Test,
    test_binaries::{TestBinaries, TestBinary},
    userland::{Place, Programs},
    wrapper::{Wrapped, Wrappers},
};

/// No more than this many notes on programs that cannot run are shown for one set of tests.
const MAX_WARNINGS: usize = 10;

pub(crate) struct SuiteList<'a, 'p> {
    pub programs: &'a mut Programs<'p>,
    pub notes: &'a mut Vec<String>,
    pub suites: Vec<Suite>,
    binaries: &'a TestBinaries,
    wrappers: Wrappers<'a>,
    /// The test binaries that some suite runs or wraps. They are known by their content, since a
    /// build tree often has copies of one.
    used_binaries: HashSet<Digest>,
}

impl<'a, 'p> SuiteList<'a, 'p> {
    pub fn new(
        programs: &'a mut Programs<'p>,
        binaries: &'a TestBinaries,
        notes: &'a mut Vec<String>,
    ) -> Self {
        Self {
            wrappers: Wrappers::new(
                programs.linker,
                binaries,
                programs
                    .prefixes
                    .has_system
                    .then(|| programs.machine.added_programs()),
            ),
            programs,
            notes,
            suites: Vec::new(),
            binaries,
            used_binaries: HashSet::default(),
        }
    }

    /// Adds a suite whose command the user gave, or the suites that its categories make of it.
    pub fn add_program(&mut self, declared: &Suite, categories: Option<&Categories>) -> Result<()> {
        let mut suite = Suite {
            component: declared.name.clone(),
            ..declared.clone()
        };
        let warnings = self
            .examine(&mut suite)
            .map_err(|error| error.within(format_args!("the suite `{}`", suite.name)))?;
        self.add_warnings(warnings);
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
        let mut suites = std::mem::take(&mut self.suites);
        let earlier_suites = suites.len();
        let mut recognised = HashMap::default();
        let kind_of = |test: &Test| {
            test.declared_kind().or_else(|| {
                let program = test.suite.command[0].clone();
                *recognised.entry(program).or_insert_with_key(|program| {
                    let (place, _) = self.programs.linker.place(program.as_bytes());
                    Some(self.test_binary_at(&place)?.kind)
                })
            })
        };
        fold(tests, kind_of, &mut suites);

        // A program that cannot run is not an error here. As under ctest, its tests will fail and
        // the others still run.
        let mut warnings = Vec::new();
        for suite in &mut suites[earlier_suites..] {
            match self.examine(suite) {
                Ok(more) => warnings.extend(more),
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
        self.suites = suites;
        self.add_warnings(warnings);
        Ok(())
    }

    /// Names the test binaries within `folders` that no suite runs. With CTest files, pack makes no
    /// suite of a binary by itself, and its cases would otherwise be missed in silence.
    pub fn note_unused_binaries(&mut self, folders: &[&str]) {
        let mut unused = Vec::new();
        for (path, binary) in self.binaries.of_project() {
            let is_within = |folder: &&str| Path::new(path).starts_with(folder);
            if folders.iter().any(is_within) && !self.used_binaries.contains(&binary.content) {
                unused.push(format!("{path} ({})", binary.kind));
            }
        }
        if !unused.is_empty() {
            self.notes.push(format!(
                "no CTest entry runs these test binaries: {}; to run one, give it a [[suite]] \
                 in rockrun.toml, which `rockrun init` writes",
                unused.join(", ")
            ));
        }
    }

    /// Fills in what follows from the suite's command, and returns any warnings.
    fn examine(&mut self, suite: &mut Suite) -> Result<Vec<String>> {
        let program = self.programs.locate(suite)?;
        let mut wrapped = Wrapped::default();
        if let Some(binary) = self.test_binary_at(&program) {
            self.used_binaries.insert(binary.content);
        } else if framework::of(suite.kind).profile().interpreter.is_none() {
            wrapped = self.wrappers.wrapped_by(suite, &program);
            suite.wraps_cases = self.wrappers.wraps_cases(suite, &wrapped);
        }
        for path in &wrapped.binaries {
            self.used_binaries
                .extend(self.binaries.get(path).map(|binary| binary.content));
        }
        self.programs.examine(suite, program, &wrapped)
    }

    fn test_binary_at(&self, place: &Place) -> Option<TestBinary> {
        let Place::Tree(path) = place else {
            return None;
        };
        self.binaries
            .get(&self.programs.linker.view.tree.resolve(path)?)
    }

    fn add_warnings(&mut self, mut warnings: Vec<String>) {
        if warnings.len() > MAX_WARNINGS {
            let more = warnings.len() - MAX_WARNINGS;
            warnings.truncate(MAX_WARNINGS);
            warnings.push(format!("and {more} more like that"));
        }
        self.notes.extend(warnings);
    }
}
