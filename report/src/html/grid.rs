//! Suites by night for one GPU family, and under each suite the cases that have failed.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use rockrun_record::{Status, SuiteSummary, Summary};
use rockrun_registry::Digest;

use super::{minute, more, tone};
use crate::printable;

/// Cases shown under one suite.
const CASES: usize = 25;

/// One bundle of a tag, with its whole runs.
pub(super) struct Night {
    pub time: u64,
    pub runs: Vec<(Digest, Summary)>,
}

impl Night {
    /// From the run that has most of the suite, and of those the latest, so that a rerun of one case hides nothing.
    fn suite(&self, family: &str, name: &str) -> Option<(Digest, &SuiteSummary)> {
        let runs = self.runs.iter().filter(|(_, run)| run.family == family);
        let suites = runs.filter_map(|(digest, run)| Some((*digest, run.suites.get(name)?)));
        suites.max_by_key(|(_, suite)| suite.counts.total() - suite.counts.of(Status::NotRun))
    }
}

/// The status of a case that a summary does not name: `Passed` stands for any that is no failure.
/// `None` if the summary cannot tell.
fn of_unnamed(suite: &SuiteSummary) -> Option<Status> {
    let all_named = suite.counts.failures() + suite.counts.of(Status::Flaky) == suite.notable.len() as u64;
    (all_named && suite.counts.of(Status::NotRun) == 0 && suite.counts.total() > 0).then_some(Status::Passed)
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trend {
    /// It has failed on every night from this one on.
    FailingSince(usize),
    /// It has passed on a retry, or has failed, recovered and failed again.
    Flaky,
    Fixed,
}

fn trend(nights: &[Option<Status>]) -> Trend {
    let known: Vec<(usize, Status)> =
        nights.iter().enumerate().filter_map(|(at, status)| Some((at, (*status)?))).collect();
    let spells: Vec<_> = known.chunk_by(|a, b| a.1.is_failure() == b.1.is_failure()).collect();
    let failing = spells.iter().filter(|spell| spell[0].1.is_failure()).count();
    let is_unsteady = failing > 1 || known.iter().any(|(_, status)| *status == Status::Flaky);
    match spells.last() {
        Some(last) if last[0].1.is_failure() && (!is_unsteady || last.len() > 2) => Trend::FailingSince(last[0].0),
        _ if is_unsteady => Trend::Flaky,
        _ => Trend::Fixed,
    }
}

fn suite_cell((run, suite): (Digest, &SuiteSummary)) -> Markup {
    let bad = suite.counts.failures() + u64::from(suite.problems);
    let worst = suite.counts.present().map(|(status, _)| status).find(|status| *status != Status::KnownFailure);
    let tone = if bad > 0 { "bad" } else { worst.map_or("idle", tone) };
    html! {
        a .cell.(tone) href={ "../run/" (run) } title=(suite.counts) {
            @match tone { "bad" => (bad), "warn" => "~", "good" => "✓", _ => "–" }
        }
    }
}

fn suite_rows(nights: &[Night], family: &str, name: &str) -> Markup {
    let cells: Vec<_> = nights.iter().map(|night| night.suite(family, name)).collect();
    let unnamed: Vec<_> = cells.iter().map(|cell| of_unnamed(cell.as_ref()?.1)).collect();
    let mut cases = BTreeMap::<&str, Vec<Option<Status>>>::new();
    for (at, cell) in cells.iter().enumerate() {
        for (case, status) in cell.iter().flat_map(|(_, suite)| &suite.notable) {
            cases.entry(case).or_insert_with(|| unnamed.clone())[at] = Some(*status);
        }
    }
    let mut cases: Vec<_> = cases.into_iter().map(|(case, statuses)| (trend(&statuses), case, statuses)).collect();
    cases.sort();
    html! {
        tr { td { b { (printable(name)) } } @for cell in &cells { td { @if let Some(cell) = cell { (suite_cell(*cell)) } } } td {} }
        @for (trend, case, statuses) in cases.iter().take(CASES) {
            tr .case {
                td { code { (printable(case)) } }
                @for status in statuses {
                    td { @match status {
                        None => {},
                        Some(Status::Passed) => span .cell.idle title="not failing" { "·" },
                        Some(status) => span .cell.(tone(*status)) title=(status) { @if status.is_failure() { "✕" } @else { "~" } },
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
pub(super) fn sections(nights: &[Night]) -> Markup {
    let mut families = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (_, run) in nights.iter().flat_map(|night| &night.runs) {
        families.entry(&run.family).or_default().extend(run.suites.keys().map(String::as_str));
    }
    html! {
        @if families.is_empty() { p .dim { "No whole run has been published. Run with --publish, and merge shards with --publish." } }
        @for (family, suites) in &families {
            h2 { @if family.is_empty() { "No GPU" } @else { (family) } }
            div .card { table .grid {
                tr { th {} @for night in nights { th title=(minute(night.time)) { (minute(night.time)[5..10]) } } th {} }
                @for suite in suites { (suite_rows(nights, family, suite)) }
            } }
        }
    }
}

#[test]
fn a_trend_tells_a_regression_from_a_flake() {
    let status = |mark| {
        [('.', Status::Passed), ('x', Status::Failed), ('~', Status::Flaky)].into_iter().find(|pair| pair.0 == mark)
    };
    let of = |marks: &str| trend(&marks.chars().map(|mark| Some(status(mark)?.1)).collect::<Vec<_>>());
    assert_eq!(["..xx", ".x x", "x.xxx"].map(of), [2, 1, 2].map(Trend::FailingSince));
    assert_eq!(["x.x", ".~.", "x.x."].map(of), [Trend::Flaky, Trend::Flaky, Trend::Flaky]);
    assert_eq!(of(".xx. "), Trend::Fixed);
}
