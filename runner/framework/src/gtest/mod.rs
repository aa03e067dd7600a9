//! GoogleTest.
//!
//! Verdicts come from gtest's event stream, which reaches rockrun over loopback: tests cannot
//! imitate it by printing, it survives a crash, and it is there whatever listeners `main` installs.
//! The printed markers only say which case wrote what.

use rockrun_pins::{Marker, MarkerPlace, MarkerRole};
mod coverage;
mod filter;
mod follow;
mod json;
mod list;
mod marker;
mod names;

use rockrun_bundler::{Entry, Suite};
use rockrun_policy::sdk::glob_matches;
use rockrun_record::{CaseFlags, Channel, Launch};
use rockrun_sandbox::{IO, PORT};

use super::{Coverage, Follower, Framework, ListError, Lister, Listing, MAX_REPORTED, Member};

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

pub(super) struct Gtest;

impl Framework for Gtest {
    fn prepare(&self, launch: &mut Launch, seed: u64) {
        launch.drop_variables(&UNSAFE_VARIABLES);
        // gtest takes seeds from 1 to 99,999, and reads 0 as "use the clock".
        launch.argv.push(format!(
            "--gtest_random_seed={}",
            seed.wrapping_sub(1) % 99_999 + 1
        ));
    }

    fn list(
        &self,
        _: &Suite,
        launch: Launch,
        lister: &mut dyn Lister,
    ) -> Result<Listing, ListError> {
        list::list(launch, lister)
    }

    fn select(&self, launch: &mut Launch, cases: &[Member], listed: &Listing) {
        launch.files.push((
            "flags".into(),
            format!("--gtest_filter={}\n", filter::selecting(cases, listed)).into(),
        ));
        launch.argv.push(format!("--gtest_flagfile={IO}/flags"));
        if cases
            .iter()
            .any(|case| case.flags.contains(CaseFlags::DISABLED))
        {
            launch.argv.push("--gtest_also_run_disabled_tests".into());
        }
    }

    fn select_all(&self, _: &mut Launch, _: &[Member], _: &Listing) {}

    fn ask_for_reports(&self, launch: &mut Launch, cases: &[Member]) {
        launch
            .argv
            .push(format!("--gtest_stream_result_to=127.0.0.1:{PORT}"));
        if cases.len() <= MAX_REPORTED {
            launch
                .argv
                .push(format!("--gtest_output=json:{IO}/{REPORT}"));
        }
        launch.channel = Channel::Socket;
    }

    fn follower<'a>(&self, _: &'a Suite) -> Box<dyn Follower<'a> + 'a> {
        Box::new(follow::Follow::default())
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
