//! Turns tests into suites: those that run one gtest or Catch2 binary the same way become its entries.

use foldhash::{HashMap, HashSet};

use super::Test;
use crate::{Entry, Error, Filter, Judge, Kind, Result, Suite, SuiteId, arguments::take_filter};

/// What CMake's own integrations set, to learn of skips. rockrun asks the framework, which also
/// tells a failed set-up from a skip.
pub(super) const GTEST_SKIPPED: &str = r"\[  SKIPPED \]";
const CATCH2_SKIPPED: i32 = 4;

/// With any of these, a process does something other than run each case once.
const GTEST_WHOLE: [&str; 5] = ["--gtest_list_tests", "--gtest_repeat", "--gtest_flagfile", "--gtest_help", "--help"];
const CATCH2_WHOLE: [&str; 10] =
    ["--list", "-l", "-t", "-f", "--input-file", "-c", "--section", "--help", "-h", "--libidentify"];

impl Test {
    /// Whether it stands for many tests, each of which is one case, and has conditions that apply to each alone.
    fn is_judged_by_case(&self, kind: Kind) -> bool {
        self.known_kind.is_some() && self.own_judge(kind) != Judge::default()
    }

    /// Its conditions, less those by which CMake learns of the framework's skips.
    fn own_judge(&self, kind: Kind) -> Judge {
        let mut judge = self.suite.judge.clone();
        match kind {
            Kind::Gtest => judge.skip.retain(|expression| expression != GTEST_SKIPPED),
            Kind::Catch2 => judge.skip_code = judge.skip_code.filter(|&code| code != CATCH2_SKIPPED),
            _ => {}
        }
        judge
    }

    fn is_fixture(&self) -> bool {
        let schedule = &self.suite.schedule;
        !schedule.sets_up.is_empty() || !schedule.cleans_up.is_empty() || schedule.resource_file.is_some()
    }

    /// Refuses a test that must run whole, although its conditions are for one case at a time.
    pub(super) fn check_conditions(&self) -> Result<()> {
        if self.is_fixture() && self.known_kind.is_some_and(|kind| self.is_judged_by_case(kind)) {
            let message =
                format!("the cases of {} are fixtures, and have conditions for passing or skipping", self.entry.name);
            return Err(Error::input(message).hint("discover them with DISCOVERY_MODE POST_BUILD"));
        }
        Ok(())
    }
    /// Whether its cases can be run and reported one by one.
    fn can_open(&self, kind: Kind) -> bool {
        if self.is_fixture() {
            return false;
        }
        let flags: &[&str] = if kind == Kind::Gtest { &GTEST_WHOLE } else { &CATCH2_WHOLE };
        let is_flag =
            |word: &String| flags.iter().any(|flag| word == flag || (flag.starts_with("--") && word.starts_with(flag)));
        let runs_each_once = !self.suite.command.iter().any(is_flag) && self.suite.variable("GTEST_REPEAT").is_none();
        self.is_judged_by_case(kind) || (self.own_judge(kind) == Judge::default() && runs_each_once)
    }

    /// The suite that it shares with its like, and its entry there.
    fn open(&self, kind: Kind) -> (Suite, Entry) {
        let mut suite = Suite { kind, judge: Judge::default(), ..self.suite.clone() };
        if self.is_judged_by_case(kind) {
            suite.judge = self.own_judge(kind);
            match kind {
                Kind::Gtest => suite.judge.skip.push(GTEST_SKIPPED.into()),
                _ => suite.judge.skip_code = suite.judge.skip_code.or(Some(CATCH2_SKIPPED)),
            }
        }
        let mut filter = take_filter(kind, &mut suite.command);
        if kind == Kind::Gtest {
            if let (Filter::All, Some(given)) = (&filter, suite.variable("GTEST_FILTER")) {
                filter = Filter::Gtest(given);
            }
            // Hand-made shards all come to the same cases, which then run once.
            suite.env.retain(|change| {
                !["GTEST_FILTER", "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX"].contains(&change.name.as_str())
            });
        }
        let quoted = |name: &str| format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""));
        let filter = match (kind, &self.only, filter) {
            (Kind::Gtest, Some(case), _) => Filter::Gtest(case.clone()),
            (_, Some(case), _) => Filter::Catch2(quoted(case)),
            (_, None, filter) if self.without.is_empty() => filter,
            (_, None, Filter::Gtest(given)) => Filter::Gtest(format!(
                "{given}{}{}",
                if given.contains('-') { ':' } else { '-' },
                self.without.join(":")
            )),
            (Kind::Gtest, None, _) => Filter::Gtest(format!("-{}", self.without.join(":"))),
            (_, None, filter) => {
                let others: String = self.without.iter().map(|case| format!("\n~{}", quoted(case))).collect();
                Filter::Catch2(if let Filter::Catch2(given) = filter {
                    given + &others
                } else {
                    format!("~[.]{others}")
                })
            }
        };
        // A stub's tests would have had their cases' names, so that is what `-R` should see.
        let name = if self.known_kind.is_some() && self.only.is_none() && self.entry.name == self.stub_name {
            String::new()
        } else {
            self.entry.name.clone()
        };
        (suite, Entry { name, filter, optional: self.only.is_some(), ..self.entry.clone() })
    }

    fn whole(self) -> Suite {
        Suite { kind: Kind::Command, entries: vec![self.entry], ..self.suite }
    }
}

/// Appends the tests' suites to `suites`. Each comes with its framework, if it is known to have one.
pub(super) fn fold(tests: Vec<(Option<Kind>, Test)>, suites: &mut Vec<Suite>) {
    let awaited: HashSet<String> = tests.iter().flat_map(|(_, test)| test.suite.schedule.after.clone()).collect();
    let (mut known, mut variants) = (HashMap::<(Suite, Option<String>), usize>::default(), HashMap::default());
    for (kind, test) in tests {
        let Some(kind) = kind.filter(|&kind| test.can_open(kind)) else {
            suites.push(test.whole());
            continue;
        };
        let (suite, mut entry) = test.open(kind);
        // One that others wait for must be able to finish apart from its neighbours.
        let apart = awaited.contains(&entry.name).then(|| entry.name.clone());
        let at = *known.entry((suite, apart)).or_insert_with_key(|(suite, _)| {
            let program = suite.command[0].rsplit('/').next().unwrap_or_default();
            let name = if test.keeps_name { suite.name.clone() } else { format!("{}/{program}", suite.name) };
            // The same cases may run again with other arguments, and must then be told apart.
            let ways: &mut Vec<(_, String)> = variants.entry(name.clone()).or_default();
            let way = (suite.command.clone(), suite.env.clone(), suite.cwd.clone());
            let name =
                ways.iter().find(|(known, _)| *known == way).map(|(_, name)| name.clone()).unwrap_or_else(|| {
                    ways.push((way, if ways.is_empty() { name } else { format!("{name}:{}", entry.name) }));
                    ways[ways.len() - 1].1.clone()
                });
            suites.push(Suite { name, ..suite.clone() });
            suites.len() - 1
        });
        // Linking a framework does not prove that `main` hands over to it. Only listing will tell.
        if entry.filter == Filter::All && test.known_kind.is_none() {
            entry.standby = Some(SuiteId::at(suites.len()));
            suites.push(Suite { is_standby: true, ..test.whole() });
        }
        suites[at].entries.push(entry);
    }
}
