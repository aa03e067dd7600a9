//! Suites by night for one GPU family, and under each suite the cases that have failed.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Html, html};
use rockrun_record::{Status, SuiteSummary, Summary};
use rockrun_registry::Digest;

use super::layout::{minute, more, tone};
use crate::printable;

/// Cases shown under one suite.
const CASES: usize = 25;

/// A flaky case counts as failing once it has failed on this many nights in a row.
const STEADY_NIGHTS: usize = 3;

/// One bundle of a tag, with its whole runs.
pub(super) struct Night {
    pub time: u64,
    pub runs: Vec<(Digest, Summary)>,
}

impl Night {
    /// Takes a suite from the run that has most of its cases, and of those from the latest, so that
    /// a rerun of one case hides nothing.
    fn suite(&self, family: &str, name: &str) -> Option<(Digest, &SuiteSummary)> {
        let runs = self.runs.iter().filter(|(_, run)| run.family == family);
        let suites = runs.filter_map(|(digest, run)| Some((*digest, run.suites.get(name)?)));
        suites.max_by_key(|(_, suite)| suite.counts.total() - suite.counts.of(Status::NotRun))
    }
}

/// The status of a case that a summary does not name: `Passed` stands for any that is no failure.
/// `None` if the summary cannot tell.
fn of_unnamed(suite: &SuiteSummary) -> Option<Status> {
    let all_named =
        suite.counts.failures() + suite.counts.of(Status::Flaky) == suite.notable.len() as u64;
    let all_ran = suite.counts.of(Status::NotRun) == 0 && suite.counts.total() > 0;
    if all_named && all_ran {
        Some(Status::Passed)
    } else {
        None
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trend {
    /// It has failed on every night from this one on.
    FailingSince(usize),
    /// It has passed on a retry, or has failed, recovered and failed again.
    Flaky,
    Fixed,
}

/// Consecutive nights on which a case failed, or did not. Nights with no result do not count.
struct Streak {
    is_failing: bool,
    first_night: usize,
    nights: usize,
}

fn trend(nights: &[Option<Status>]) -> Trend {
    let mut streaks: Vec<Streak> = Vec::new();
    for (at, status) in nights.iter().enumerate() {
        let Some(status) = status else { continue };
        let is_failing = status.is_failure();
        match streaks.last_mut() {
            Some(last) if last.is_failing == is_failing => last.nights += 1,
            _ => streaks.push(Streak {
                is_failing,
                first_night: at,
                nights: 1,
            }),
        }
    }
    let failing_streaks = streaks.iter().filter(|streak| streak.is_failing).count();
    let is_flaky = failing_streaks > 1 || nights.contains(&Some(Status::Flaky));
    if let Some(last) = streaks.last()
        && last.is_failing
        && (!is_flaky || last.nights >= STEADY_NIGHTS)
    {
        Trend::FailingSince(last.first_night)
    } else if is_flaky {
        Trend::Flaky
    } else {
        Trend::Fixed
    }
}

fn suite_cell((run, suite): (Digest, &SuiteSummary)) -> Html {
    let bad = suite.counts.failures() + u64::from(suite.problems);
    let worst = suite
        .counts
        .present()
        .map(|(status, _)| status)
        .find(|status| *status != Status::KnownFailure);
    let tone = if bad > 0 {
        "bad"
    } else {
        worst.map_or("idle", tone)
    };
    html! {
        a .cell.(tone) href={ "../run/" (run) } title=(suite.counts) {
            @match tone { "bad" => (bad), "warn" => "~", "good" => "✓", _ => "–" }
        }
    }
}

fn suite_rows(nights: &[Night], family: &str, name: &str) -> Html {
    let cells: Vec<_> = nights
        .iter()
        .map(|night| night.suite(family, name))
        .collect();
    let unnamed: Vec<_> = cells
        .iter()
        .map(|cell| of_unnamed(cell.as_ref()?.1))
        .collect();
    let mut cases = BTreeMap::<&str, Vec<Option<Status>>>::new();
    for (at, cell) in cells.iter().enumerate() {
        for (case, status) in cell.iter().flat_map(|(_, suite)| &suite.notable) {
            cases.entry(case).or_insert_with(|| unnamed.clone())[at] = Some(*status);
        }
    }
    let mut cases: Vec<_> = cases
        .into_iter()
        .map(|(case, statuses)| (trend(&statuses), case, statuses))
        .collect();
    cases.sort();
    html! {
        tr {
            td { b { (printable(name)) } }
            @for cell in &cells { td { @if let Some(cell) = cell { (suite_cell(*cell)) } } }
            td {}
        }
        @for (trend, case, statuses) in cases.iter().take(CASES) {
            tr .case {
                td { code { (printable(case)) } }
                @for status in statuses {
                    td { @match status {
                        None => {},
                        Some(Status::Passed) => span .cell.idle title="not failing" { "·" },
                        Some(status) => span .cell.(tone(*status)) title=(status) {
                            @if status.is_failure() { "✕" } @else { "~" }
                        },
                    } }
                }
                td .dim { @match trend {
                    Trend::FailingSince(at) => { "failing since " (minute(nights[*at].time)) },
                    Trend::Flaky => span .chip.warn { "flaky" },
                    Trend::Fixed => "no longer failing",
                } }
            }
        }
        @if cases.len() > CASES { tr .case { td { (more(cases.len(), CASES)) } } }
    }
}

/// A grid for each family. `nights` has the oldest first.
pub(super) fn sections(nights: &[Night]) -> Html {
    let mut families = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (_, run) in nights.iter().flat_map(|night| &night.runs) {
        families
            .entry(&run.family)
            .or_default()
            .extend(run.suites.keys().map(String::as_str));
    }
    html! {
        @if families.is_empty() {
            p .dim {
                "No whole run has been published. "
                "Run with --publish, and merge shards with --publish."
            }
        }
        @for (family, suites) in &families {
            h2 { @if family.is_empty() { "No GPU" } @else { (family) } }
            div .card { table .grid {
                tr {
                    th {}
                    @for night in nights {
                        th title=(minute(night.time)) { (minute(night.time)[5..10]) }
                    }
                    th {}
                }
                @for suite in suites { (suite_rows(nights, family, suite)) }
            } }
        }
    }
}

#[test]
fn a_trend_tells_a_regression_from_a_flake() {
    let status = |mark| {
        [
            ('.', Status::Passed),
            ('x', Status::Failed),
            ('~', Status::Flaky),
        ]
        .into_iter()
        .find(|pair| pair.0 == mark)
    };
    let of = |marks: &str| {
        trend(
            &marks
                .chars()
                .map(|mark| Some(status(mark)?.1))
                .collect::<Vec<_>>(),
        )
    };
    assert_eq!(
        ["..xx", ".x x", "x.xxx"].map(of),
        [2, 1, 2].map(Trend::FailingSince)
    );
    assert_eq!(
        ["x.x", ".~.", "x.x."].map(of),
        [Trend::Flaky, Trend::Flaky, Trend::Flaky]
    );
    assert_eq!(of(".xx. "), Trend::Fixed);
}
