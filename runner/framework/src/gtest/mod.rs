//! GoogleTest.
//!
//! Verdicts come from gtest's event stream, which reaches rockrun over loopback: tests cannot
//! imitate it by printing, it survives a crash, and it is there whatever listeners `main` installs.
//! The printed markers only say which case wrote what.
//!
//! A `main` may read its arguments itself, and an old GoogleTest stops at a flag that it does not
//! know. So only the filter is an argument, and all else is said in variables.

use rockrun_pins::{Marker, MarkerPlace, MarkerRole};
mod coverage;
mod filter;
mod follow;
mod inside;
mod json;
mod list;
mod marker;
mod names;
mod stream;

use rockrun_bundler::{Entry, Filter, Suite};
use rockrun_policy::sdk::glob_matches;
use rockrun_record::{CaseFlags, Channel, Launch};
use rockrun_sandbox::{IO, PORT};

pub(crate) use self::{
    inside::{Watched, Watcher},
    stream::NO_CONNECTION,
};
use super::{
    Coverage, Follower, Framework, ListError, Lister, Listing, MAX_REPORTED, Member, command,
    opening,
};

/// Each of these can drop cases or change how they are reported.
const UNSAFE_VARIABLES: [&str; 18] = [
    "GTEST_TOTAL_SHARDS",
    "GTEST_SHARD_INDEX",
    "GTEST_SHARD_STATUS_FILE",
    "GTEST_FILTER",
    "GTEST_FAIL_FAST",
    "GTEST_FLAGFILE",
    "GTEST_OUTPUT",
    "GTEST_STREAM_RESULT_TO",
    "GTEST_COLOR",
    "GTEST_BRIEF",
    "GTEST_PRINT_TIME",
    "GTEST_LIST_TESTS",
    "GTEST_REPEAT",
    "GTEST_RANDOM_SEED",
    "TESTBRIDGE_TEST_ONLY",
    "TESTBRIDGE_TEST_RUNNER_FAIL_FAST",
    "XML_OUTPUT_FILE",
    "TEST_PREMATURE_EXIT_FILE",
];

const REPORT: &str = "report.json";

/// Linux takes 128 KiB in one argument. A longer filter goes in a file.
const MAX_FILTER: usize = 127 << 10;
const FLAG_FILE: &str = "flags";

pub(super) struct Gtest;

/// The variable that has gtest stream its events to rockrun.
pub(crate) fn stream_variable() -> (String, String) {
    ("GTEST_STREAM_RESULT_TO".into(), format!("127.0.0.1:{PORT}"))
}

fn filter_argument(filter: &str) -> String {
    format!("--gtest_filter={filter}")
}

fn is_whole(cases: &[Member]) -> bool {
    cases[0].flags.contains(CaseFlags::WHOLE)
}

impl Framework for Gtest {
    fn prepare(&self, launch: &mut Launch, seed: u64) {
        launch.drop_variables(&UNSAFE_VARIABLES);
        // gtest takes seeds from 1 to 99,999, and reads 0 as "use the clock".
        let seed = seed.wrapping_sub(1) % 99_999 + 1;
        launch
            .env
            .insert("GTEST_RANDOM_SEED".into(), seed.to_string());
    }

    fn list(
        &self,
        suite: &Suite,
        launch: Launch,
        lister: &mut dyn Lister,
    ) -> Result<Listing, ListError> {
        list::list(&suite.entries, launch, lister)
    }

    fn select(&self, launch: &mut Launch, cases: &[Member], listed: &Listing) {
        let filter = filter::selecting(cases, listed);
        let argument = filter_argument(&filter);
        if filter.len() <= MAX_FILTER {
            launch.argv.push(argument);
        } else {
            launch
                .files
                .push((FLAG_FILE.into(), format!("{argument}\n").into()));
            launch
                .argv
                .push(format!("--gtest_flagfile={IO}/{FLAG_FILE}"));
        }
        if cases
            .iter()
            .any(|case| case.flags.contains(CaseFlags::DISABLED))
        {
            launch
                .env
                .insert("GTEST_ALSO_RUN_DISABLED_TESTS".into(), "1".into());
        }
    }

    fn select_all(&self, _: &mut Launch, _: &[Member], _: &Listing) {}

    fn select_entry(&self, launch: &mut Launch, filter: &Filter, excluded: &[&str]) {
        let own = match filter {
            Filter::Gtest(own) => Some(own.as_str()),
            _ => None,
        };
        if excluded.is_empty() {
            launch.argv.extend(own.map(filter_argument));
        } else {
            let narrowed = filter::without(own.unwrap_or("*"), excluded, MAX_FILTER);
            launch.argv.push(filter_argument(&narrowed));
        }
    }

    fn plainer_batch(&self, launch: &Launch, cases: &[Member]) -> Option<usize> {
        launch.files.iter().find(|(name, _)| name == FLAG_FILE)?;
        let longest = cases.iter().map(|case| case.name.len()).max()?;
        Some((MAX_FILTER / (longest + 1)).max(1))
    }

    fn ask_for_reports(&self, _: &Suite, launch: &mut Launch, cases: &[Member]) {
        if is_whole(cases) {
            return opening::ask_for_reports(launch);
        }
        launch.env.extend([stream_variable()]);
        if cases.len() <= MAX_REPORTED {
            launch
                .env
                .insert("GTEST_OUTPUT".into(), format!("json:{IO}/{REPORT}"));
        }
        launch.channel = Channel::Socket;
    }

    fn follower<'a>(&self, suite: &'a Suite, cases: &[Member]) -> Box<dyn Follower<'a> + 'a> {
        if is_whole(cases) {
            Box::new(command::Follow::new(suite, Some(Watcher::default())))
        } else {
            Box::new(follow::Follow::default())
        }
    }

    fn names_one_case(&self, filter: &Filter) -> bool {
        matches!(filter, Filter::Gtest(filter) if !filter.contains(['*', '?', ':', '-']))
    }

    fn cost_per_pair(&self, cases: &[Member], listed: &Listing) -> f64 {
        filter::cost_per_pair(cases, listed)
    }

    fn fixture<'n>(&self, name: &'n str) -> &'n str {
        name.split_once('.').map_or(name, |(suite, _)| suite)
    }

    fn coverage(&self, entries: &[Entry]) -> Box<dyn Coverage> {
        Box::new(coverage::Filters::new(entries))
    }

    fn passes_with_no_case(&self, suite: &Suite, _: &Listing) -> bool {
        let forbids = |word: &String| word == "--gtest_fail_if_no_test_selected";
        !suite.command.iter().any(forbids)
    }

    fn why_disabled(&self, suite: &Suite) -> Option<&'static str> {
        let runs_them_too = suite
            .command
            .iter()
            .any(|word| word.starts_with("--gtest_also_run_disabled_tests"))
            || suite
                .variable("GTEST_ALSO_RUN_DISABLED_TESTS")
                .is_some_and(|value| value != "0");
        if runs_them_too {
            None
        } else {
            Some("its name says DISABLED_")
        }
    }

    fn selects_with_listing(&self, listed: &Listing) -> bool {
        filter::needs_listing(listed)
    }

    fn also_selects(&self, asked: &str, other: &str) -> bool {
        glob_matches(&names::pattern(asked), &names::example(other))
    }

    /// The stream has them whatever `main` prints, and the printed one needs no connection.
    fn markers(&self) -> &'static [Marker] {
        &[
            Marker {
                text: b"event=TestCaseStart&name=",
                end: b'\n',
                place: MarkerPlace::StartOfWrite,
                role: MarkerRole::Group,
            },
            Marker {
                text: b"event=TestStart&name=",
                end: b'\n',
                place: MarkerPlace::StartOfWrite,
                role: MarkerRole::CaseInGroup,
            },
            Marker {
                text: b"[ RUN      ] ",
                end: b'\n',
                place: MarkerPlace::EndOfFlush,
                role: MarkerRole::Case,
            },
        ]
    }
}
