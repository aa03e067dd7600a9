//! Turns tests into suites.
//!
//! A test is *opened* if its cases can be run and reported one by one. Opened tests that run one
//! binary in the same way become the entries of one suite. Any other test is a plain command.

use foldhash::{HashMap, HashSet};

use crate::{
    Entry, EnvChange, Error, Filter, Judge, Kind, Result, Suite, SuiteId,
    framework::{self, SkipSignal},
    test::{Cases, Origin, Test},
};

/// Appends the tests' suites to `suites`. `kind_of` gives a test's framework, if it has one.
pub(crate) fn fold(
    tests: Vec<Test>,
    mut kind_of: impl FnMut(&Test) -> Option<Kind>,
    suites: &mut Vec<Suite>,
) {
    let awaited: HashSet<String> = tests
        .iter()
        .flat_map(|test| test.suite.schedule.after.clone())
        .collect();
    let mut opened = HashMap::<SuiteKey, SuiteId>::default();
    let mut names = SuiteNames::default();
    for test in tests {
        let kind = match kind_of(&test) {
            Some(kind) if can_open(&test, kind) => kind,
            _ => {
                suites.push(plain_command(test));
                continue;
            }
        };
        let (suite, mut entry) = open(&test, kind);
        let awaited_entry = awaited.get(&entry.name).cloned();
        let id = *opened
            .entry(SuiteKey {
                suite,
                awaited_entry,
            })
            .or_insert_with_key(|key| {
                let id = SuiteId::at(suites.len());
                suites.push(Suite {
                    name: names.choose(&key.suite, &entry, test.origin),
                    ..key.suite.clone()
                });
                id
            });
        // Linking a framework does not prove that `main` hands over to it. Only listing will tell.
        if entry.filter == Filter::All && test.declared_kind().is_none() {
            entry.standby = Some(SuiteId::at(suites.len()));
            suites.push(Suite {
                is_standby: true,
                ..plain_command(test)
            });
        }
        suites[id].entries.push(entry);
    }
}

/// Refuses a test that must run whole, although its conditions are for one case at a time.
pub(crate) fn check_conditions(test: &Test) -> Result<()> {
    if must_run_whole(test)
        && test
            .declared_kind()
            .is_some_and(|kind| is_judged_by_case(test, kind))
    {
        let message = format!(
            "the cases of {} are fixtures, and have conditions for passing or skipping",
            test.entry.name
        );
        return Err(Error::input(message).hint("discover them with DISCOVERY_MODE POST_BUILD"));
    }
    Ok(())
}

/// Opened tests with equal keys share a suite.
#[derive(PartialEq, Eq, Hash)]
struct SuiteKey {
    suite: Suite,
    /// A test that others wait for has a suite to itself, so that it can finish before the rest.
    awaited_entry: Option<String>,
}

/// The names given so far, grouped by the name that each suite would have had by default.
#[derive(Default)]
struct SuiteNames(HashMap<String, Vec<NamedInvocation>>);

struct NamedInvocation {
    command: Vec<String>,
    env: Vec<EnvChange>,
    cwd: String,
    name: String,
}

impl SuiteNames {
    /// The same cases may run again with other arguments, and the name must then tell them apart.
    fn choose(&mut self, suite: &Suite, entry: &Entry, origin: Origin) -> String {
        let program = suite.command[0].rsplit('/').next().unwrap_or_default();
        let default_name = match origin {
            Origin::Category(_) => suite.name.clone(),
            Origin::AddTest | Origin::Stub(_) => format!("{}/{program}", suite.name),
        };
        let invocations = self.0.entry(default_name.clone()).or_default();
        for earlier in invocations.iter() {
            if earlier.command == suite.command
                && earlier.env == suite.env
                && earlier.cwd == suite.cwd
            {
                return earlier.name.clone();
            }
        }
        let name = if invocations.is_empty() {
            default_name
        } else {
            format!("{default_name}:{}", entry.name)
        };
        invocations.push(NamedInvocation {
            command: suite.command.clone(),
            env: suite.env.clone(),
            cwd: suite.cwd.clone(),
            name: name.clone(),
        });
        name
    }
}

/// Other tests depend on what these leave behind.
fn must_run_whole(test: &Test) -> bool {
    test.suite.is_fixture() || test.suite.schedule.resource_file.is_some()
}

/// A test's conditions, less the one by which CMake learns of the framework's skips. rockrun asks
/// the framework instead, which also tells a failed set-up from a skip.
fn own_judge(test: &Test, kind: Kind) -> Judge {
    let mut judge = test.suite.judge.clone();
    match framework::of(kind).profile().skip_signal {
        Some(SkipSignal::Output(signal)) => judge.skip.retain(|expression| expression != signal),
        Some(SkipSignal::ExitCode(signal)) if judge.skip_code == Some(signal) => {
            judge.skip_code = None
        }
        _ => {}
    }
    judge
}

/// Whether it stands for a test of each case, and has conditions that apply to each one alone.
fn is_judged_by_case(test: &Test, kind: Kind) -> bool {
    test.declared_kind().is_some() && own_judge(test, kind) != Judge::default()
}

fn can_open(test: &Test, kind: Kind) -> bool {
    if must_run_whole(test) {
        return false;
    }
    if is_judged_by_case(test, kind) {
        return true;
    }
    own_judge(test, kind) == Judge::default()
        && framework::of(kind).runs_each_case_once(&test.suite)
}

/// Splits a test into the suite that it may share with others, and its entry there.
fn open(test: &Test, kind: Kind) -> (Suite, Entry) {
    let framework = framework::of(kind);
    let mut suite = Suite {
        kind,
        judge: Judge::default(),
        ..test.suite.clone()
    };
    if is_judged_by_case(test, kind) {
        // Each case is then judged as CTest would judge it, which takes the skip signal too.
        suite.judge = own_judge(test, kind);
        match framework.profile().skip_signal {
            Some(SkipSignal::Output(signal)) => suite.judge.skip.push(signal.into()),
            Some(SkipSignal::ExitCode(signal)) => {
                suite.judge.skip_code = suite.judge.skip_code.or(Some(signal))
            }
            None => {}
        }
    }

    let mut entry = test.entry.clone();
    entry.filter = framework.take_selection(&mut suite, &test.cases);

    entry.is_per_case = matches!(test.origin, Origin::Stub(_));
    // A stub's tests would have had their cases' names, so that is what `-R` should see.
    if matches!(
        (test.origin, &test.cases),
        (Origin::Stub(_), Cases::AllExcept(_))
    ) {
        entry.name = String::new();
    }
    (suite, entry)
}

fn plain_command(test: Test) -> Suite {
    Suite {
        kind: Kind::Command,
        entries: vec![test.entry],
        ..test.suite
    }
}
