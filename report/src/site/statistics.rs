//! What stands out over the nights of a grid: GPUs that fail, flaky cases, and costly ones.

use std::{cmp::Reverse, collections::BTreeMap};

use maud::{Html, html};

use super::{
    index::{CaseName, GpuTally},
    trend::Trend,
    window::{Row, Window},
};
use crate::{
    html::{layout::more, links},
    printable, seconds,
};

/// The lines of each list.
const LISTED: usize = 10;

/// A GPU stands out if it fails this many times as often as the others, and that is unlikely to be
/// chance: it is this many standard deviations above its share of all failures.
const SUSPECT_RATIO: f64 = 2.0;
const SUSPECT_DEVIATIONS: f64 = 3.0;

/// With fewer failures than this, no GPU stands out.
const SUSPECT_FAILURES: u64 = 3;

impl GpuTally {
    fn rate(&self) -> f64 {
        self.failed as f64 / self.processes.max(1) as f64
    }

    fn stands_out_among(&self, all: &GpuTally) -> bool {
        let peers = GpuTally {
            processes: all.processes - self.processes,
            failed: all.failed - self.failed,
            ..GpuTally::default()
        };
        let share = self.processes as f64 / all.processes.max(1) as f64;
        let expected = all.failed as f64 * share;
        let deviation = (expected * (1.0 - share)).sqrt();
        self.failed >= SUSPECT_FAILURES
            && self.rate() > SUSPECT_RATIO * peers.rate()
            && self.failed as f64 > expected + SUSPECT_DEVIATIONS * deviation
    }
}

fn gpus(window: &Window) -> Html {
    let mut tallies = BTreeMap::<&str, GpuTally>::new();
    let mut all = GpuTally::default();
    let indexes = window
        .columns
        .iter()
        .flat_map(|column| column.indexes.iter().flatten());
    for gpu in indexes.flat_map(|index| &index.overview.gpus) {
        let tally = tallies.entry(&gpu.identity).or_default();
        tally.identity.clone_from(&gpu.identity);
        tally.place.clone_from(&gpu.place);
        for sum in [tally, &mut all] {
            sum.processes += gpu.processes;
            sum.failed += gpu.failed;
        }
    }
    let mut tallies = Vec::from_iter(tallies.into_values());
    tallies.sort_by(|a, b| b.rate().total_cmp(&a.rate()));
    tallies.sort_by_key(|gpu| !gpu.stands_out_among(&all));
    html! { @if tallies.len() > 1 {
        @let has_suspect = tallies[0].stands_out_among(&all);
        details .card open[has_suspect] {
            summary { "GPUs, by how often a process fails on them" }
            @if !has_suspect { p .dim { "None fails more than its peers by more than chance." } }
            table { @for gpu in tallies.iter().take(LISTED) {
                tr {
                    td {
                        (printable(&gpu.place))
                        @if gpu.identity != gpu.place { " " code .dim { (printable(&gpu.identity)) } }
                        @if gpu.stands_out_among(&all) { " " span .chip.bad { "fails more than its peers" } }
                    }
                    td .time { (gpu.failed) " of " (gpu.processes) }
                    td .time { (format!("{:.1}%", 100.0 * gpu.rate())) }
                }
            } }
            (more(tallies.len(), LISTED))
        }
    } }
}

fn flakiest(rows: &[Row]) -> Html {
    let mut flaky = Vec::from_iter(rows.iter().filter(|row| row.course.trend == Trend::Flaky));
    flaky.sort_by_key(|row| Reverse(row.course.flakes));
    html! { @if !flaky.is_empty() {
        details .card {
            summary { "The most flaky cases" }
            table { @for row in flaky.iter().take(LISTED) {
                @let case = &row.case;
                @let page = row.page();
                @let nights = row.cells.iter().filter(|cell| cell.run.is_some()).count();
                tr {
                    td { a href=[page] { (links::case_name(&case.suite, &case.name)) } }
                    td .time { "flakes: " (row.course.flakes) " in " (nights) " nights" }
                }
            } }
            (more(flaky.len(), LISTED))
        }
    } }
}

/// Of the newest night.
fn costliest(window: &Window) -> Html {
    let Some(column) = window.latest().map(|latest| &window.columns[latest]) else {
        return html! {};
    };
    let mut total = 0.0;
    let mut cases = Vec::new();
    for (run, index) in column.night.runs.iter().zip(&column.indexes) {
        if let Some(index) = index {
            total += index.overview.cost.as_secs_f64();
            cases.extend(
                index
                    .overview
                    .costliest
                    .iter()
                    .map(|(case, cost)| (run.digest, case, *cost)),
            );
        }
    }
    cases.retain(|(.., cost)| !cost.is_zero());
    cases.sort_by_key(|(.., cost)| Reverse(*cost));
    let has_gpu = !column.night.runs[0].target().is_empty();
    cases.truncate(LISTED);
    let slowdown_of = |case: &CaseName| window.slowdown(&window.row(case.clone()));
    let slowdowns = Vec::from_iter(cases.iter().map(|(_, case, _)| slowdown_of(case)));
    html! { @if !cases.is_empty() {
        details .card open[slowdowns.iter().any(Option::is_some)] {
            summary { "The cases that cost most " @if has_gpu { "GPU " } "time on the newest night" }
            table { @for ((run, case, cost), slowdown) in cases.into_iter().zip(slowdowns) {
                tr {
                    td { a href=(links::case_page(run, &case.suite, &case.name)) {
                        (links::case_name(&case.suite, &case.name))
                    } " " (slowdown.unwrap_or_default()) }
                    td .time { (seconds(cost)) }
                    td .time { (format!("{:.1}%", 100.0 * cost.as_secs_f64() / total)) }
                }
            } }
        }
    } }
}

pub(super) fn sections(window: &Window, rows: &[Row]) -> Html {
    html! { (gpus(window)) (flakiest(rows)) (costliest(window)) }
}

#[test]
fn a_gpu_stands_out_only_past_chance() {
    let tally = |failed, processes| GpuTally {
        failed,
        processes,
        ..GpuTally::default()
    };
    assert!(tally(12, 100).stands_out_among(&tally(18, 400)));
    assert!(!tally(4, 100).stands_out_among(&tally(7, 400)));
    assert!(!tally(300, 1_000).stands_out_among(&tally(1_000, 4_000)));
    assert!(!tally(12, 100).stands_out_among(&tally(12, 100)));
}
