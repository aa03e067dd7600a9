//! Opens a command into the cases that ran inside it, by GoogleTest's events or by JUnit XML.

use indexmap::IndexMap;
use rockrun_bundler::Suite;
use rockrun_record::{CaseFlags, Channel, Launch, Verdict, some_of};
use rockrun_sandbox::{Ending, IO, ProcessFolder};

use crate::{
    Found, Report, Tracker,
    gtest::{self, Watched, Watcher},
    junit,
};

const RESULTS: &str = "results.xml";

/// Others rely on a fixture as a whole, and a command that is to fail says nothing of its cases.
pub(crate) fn may_open(suite: &Suite) -> bool {
    !suite.judge.will_fail && !suite.is_fixture()
}

/// What a suite sets itself stays.
pub(crate) fn ask_for_reports(launch: &mut Launch) {
    launch
        .env
        .entry("XML_OUTPUT_FILE".into())
        .or_insert(format!("{IO}/{RESULTS}"));
    let (name, value) = gtest::stream_variable();
    launch.env.entry(name).or_insert(value);
    launch.channel = Channel::Socket;
}

fn read_results(folder: &ProcessFolder, tracker: &mut Tracker) -> IndexMap<String, Report> {
    let Ok(file) = folder.written(RESULTS) else {
        return IndexMap::new();
    };
    junit::read(file, tracker).unwrap_or_else(|why| {
        let name = tracker.members[0].name;
        tracker.note(format!("the JUnit XML of {name} cannot be read: {why}"));
        IndexMap::new()
    })
}

/// Hands the tracker the cases that ran inside a command, unless it is to stay one case. `verdict`
/// is the command's own.
pub(crate) fn open<'a>(
    suite: &Suite,
    watcher: Watcher<'a>,
    verdict: Verdict,
    ending: &Ending,
    folder: &ProcessFolder,
    tracker: &mut Tracker<'a>,
) {
    if verdict == Verdict::Skipped || *ending == Ending::Stopped {
        return;
    }
    let reported = read_results(folder, tracker);
    let verdict_in_report = |name: &str| reported.get(name).map(|report| report.verdict);
    let mut watched = watcher.finish(ending, verdict_in_report, tracker);
    let is_gtest = watched.has_program || !watched.cases.is_empty();
    if !watched.has_program {
        if suite.is_command() && !suite.wraps_cases {
            // Any command may print what looks like markers, such as an old log.
            watched.cases.clear();
            watched.with_findings.clear();
            watched.is_complete = true;
        }
        add_reported(&mut watched, reported);
    }
    if watched.cases.is_empty() {
        let own = tracker.members[0];
        let replaces_cases = own.flags.contains(CaseFlags::WHOLE | CaseFlags::ADDED);
        if replaces_cases && watched.has_program {
            tracker.found(Vec::new(), watched.is_complete);
        } else if replaces_cases && verdict == Verdict::Passed {
            let message = format!(
                "{} ended with {ending}, and reported none of its cases",
                own.name
            );
            tracker.problem(message, None);
        }
        return;
    }
    let failed: Vec<&str> = watched
        .cases
        .iter()
        .filter(|case| case.report.verdict.is_bad())
        .map(|case| case.name.as_str())
        .collect();
    if verdict == Verdict::Failed && failed.is_empty() {
        blame_findings(&mut watched);
    } else if verdict == Verdict::Passed && !failed.is_empty() {
        // A driver may expect its program to fail, or try it again.
        if suite.is_command() && is_gtest && !watched.has_failed_rank {
            let name = tracker.members[0].name;
            return tracker.note(format!(
                "{name} passes, as under ctest, although these went wrong inside it: {}",
                some_of(&failed)
            ));
        }
    }
    tracker.found(watched.cases, watched.is_complete);
}

/// Adds the cases that only the report knows of.
fn add_reported(watched: &mut Watched, mut reported: IndexMap<String, Report>) {
    let marked: foldhash::HashSet<&String> = watched.cases.iter().map(|case| &case.name).collect();
    reported.retain(|name, _| !marked.contains(name));
    for (name, report) in reported {
        watched.cases.push(Found { name, report });
    }
}

/// A checker fails its command, and leaves the cases as they are.
fn blame_findings(watched: &mut Watched) {
    for &at in &watched.with_findings {
        let report = &mut watched.cases[at].report;
        report.verdict = Verdict::Failed;
        report.detail.cause = "its checker found an error".into();
    }
}
