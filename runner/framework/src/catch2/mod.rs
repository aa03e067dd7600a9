//! Catch2, versions 2 and 3, followed through its XML reporter.

use rockrun_pins::{Marker, MarkerPlace, MarkerRole};
mod follow;
mod list;
mod spec;

use rockrun_bundler::{Entry, Filter, Suite, catch2_quote};
use rockrun_policy::sdk::glob_matches;
use rockrun_record::{CaseFlags, Channel, Launch};
use rockrun_sandbox::IO;

use super::{Coverage, FIFO, Follower, Framework, ListError, Lister, Listing, Member};

pub(super) struct Catch2;

impl Framework for Catch2 {
    fn prepare(&self, launch: &mut Launch, seed: u64) {
        launch.drop_variables(&[
            "BAZEL_TEST",
            "TEST_SHARD_INDEX",
            "TEST_TOTAL_SHARDS",
            "TESTBRIDGE_TEST_ONLY",
            "XML_OUTPUT_FILE",
        ]);
        launch.argv.extend(["--order".into(), "decl".into()]);
        if !launch
            .argv
            .iter()
            .any(|argument| argument.starts_with("--rng-seed"))
        {
            launch
                .argv
                .extend(["--rng-seed".into(), (seed as u32).to_string()]);
        }
    }

    fn list(
        &self,
        _: &Suite,
        launch: Launch,
        lister: &mut dyn Lister,
    ) -> Result<Listing, ListError> {
        list::list(&launch, lister)
    }

    fn select(&self, launch: &mut Launch, cases: &[Member], _: &Listing) {
        let mut specs = String::new();
        for case in cases {
            specs += &catch2_quote(case.flags.own_name(case.name));
            specs.push('\n');
        }
        launch.files.push(("cases".into(), specs.into()));
        launch
            .argv
            .extend(["--input-file".into(), format!("{IO}/cases")]);
    }

    fn select_entry(&self, launch: &mut Launch, filter: &Filter, _: &[&str]) {
        if let Filter::Catch2(specification) = filter {
            launch.argv.extend(specification.lines().map(String::from));
        }
    }

    fn names_one_case(&self, filter: &Filter) -> bool {
        matches!(filter, Filter::Catch2(specification) if spec::names_one_case(specification))
    }

    fn ask_for_reports(&self, _: &Suite, launch: &mut Launch, _: &[Member]) {
        launch.argv.extend(
            [
                "-o",
                &format!("{IO}/{FIFO}"),
                "-r",
                "xml",
                "--durations",
                "yes",
            ]
            .map(String::from),
        );
        launch.channel = Channel::Fifo;
    }

    fn follower<'a>(&self, _: &'a Suite, _: &[Member]) -> Box<dyn Follower<'a> + 'a> {
        Box::new(follow::Follow::default())
    }

    /// Catch2 tries every name against every case.
    fn max_batch(&self) -> usize {
        5_000
    }

    fn coverage(&self, entries: &[Entry]) -> Box<dyn Coverage> {
        Box::new(spec::Specifications::new(entries))
    }

    fn has_tags(&self) -> bool {
        true
    }

    fn passes_with_no_case(&self, suite: &Suite, listed: &Listing) -> bool {
        let has = |argument: &str| suite.command.iter().any(|word| word == argument);
        // Only the cases of version 2 have this flag.
        let is_version_2 = listed
            .iter()
            .any(|case| case.flags.contains(CaseFlags::PICKED_BY_ANY_FILTER));
        if is_version_2 {
            !has("NoTests")
        } else {
            has("--allow-running-no-tests")
        }
    }

    /// Catch2 ignores case, and a star at either end is a wildcard even in quotes.
    fn also_selects(&self, asked: &str, other: &str) -> bool {
        glob_matches(&asked.to_lowercase(), &other.to_lowercase())
    }

    fn markers(&self) -> &'static [Marker] {
        &[Marker {
            text: b"<TestCase name=\"",
            end: b'"',
            place: MarkerPlace::EndOfWrite,
            role: MarkerRole::Case,
        }]
    }
}
