//! Suites by night for one GPU target, and under each suite the cases that have failed. The newest
//! night stands next to the names, so that a narrow screen shows both.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use maud::{Html, html};
use rockrun_record::{Counts, Outcome, Status};
use rockrun_registry::Digest;

use super::{
    nights::Night,
    trend::Mark,
    window::{Cell, Row, Window},
};
use crate::{
    html::{
        layout::{minute, outcome_tone, tone},
        links, search,
    },
    printable,
};

/// A grid has this many suites, and this many cases: under one suite, and in all.
const SUITES: usize = 200;
const CASES_PER_SUITE: usize = 25;
const CASES: usize = 400;

fn symbol(status: Status) -> &'static str {
    match status {
        _ if status.is_failure() => "✕",
        Status::NotRun => "!",
        Status::Flaky => "~",
        Status::KnownFailure => "k",
        Status::Passed | Status::Unchanged => "✓",
        _ => "–",
    }
}

pub(super) fn legend() -> Html {
    let entries = [
        (Status::Failed, "failed, or how many did"),
        (Status::NotRun, "not run, or a shard is missing"),
        (Status::Flaky, "passed on a retry"),
        (Status::KnownFailure, "known failure"),
        (Status::Passed, "passed"),
        (Status::Excluded, "skipped or excluded"),
    ];
    html! { p .legend.dim {
        @for (status, meaning) in entries {
            span { span .cell.(tone(status)) { (symbol(status)) } " " (meaning) } " "
        }
        span { span .cell.idle { "∅" } " not in that night" } " "
        span { span .cell.warn { "?" } " cannot be read" }
    } }
}

fn cell(page: &str, tone: &str, meaning: &str, symbol: &str) -> Html {
    html! { td { a .cell.(tone) href=(page) title=(meaning) aria-label=(meaning) { (symbol) } } }
}

fn night_page(night: &Night) -> String {
    match night.main_run() {
        Some(run) => links::run_page(run.digest),
        None => links::bundle_page(night.bundle),
    }
}

fn absent_cell(night: &Night) -> Html {
    if night.missing_shards().is_empty() {
        cell(&night_page(night), "idle", "not in that night", "∅")
    } else {
        cell(&night_page(night), "warn", "a shard is missing", "!")
    }
}

fn verdict_cell(night: &Night) -> Html {
    let Some(outcome) = night.outcome() else {
        return cell(&night_page(night), "warn", "no run was published", "∅");
    };
    let symbol = match outcome {
        Outcome::Passed => "✓",
        Outcome::Failed => "✕",
        Outcome::CouldNotRun => "!",
        Outcome::NothingRan => "–",
    };
    cell(
        &night_page(night),
        outcome_tone(outcome),
        outcome.title(),
        symbol,
    )
}

/// What all of a night's runs say of one suite.
struct SuiteResult {
    /// The run that says the worst.
    run: Digest,
    counts: Counts,
    failures: u64,
}

fn suite_result(night: &Night, name: &str) -> Option<SuiteResult> {
    let mut counts = Counts::default();
    // Shards add up. Runs with another selection may well have the same cases.
    let mut by_selection = BTreeMap::<&str, u64>::new();
    let mut named = BTreeSet::new();
    let mut worst = None;
    for run in &night.runs {
        let Some(suite) = run.summary.suites.get(name) else {
            continue;
        };
        counts.merge(&suite.counts);
        let failures = suite
            .counts
            .failures()
            .saturating_add(suite.problems.into());
        let sum = by_selection.entry(&run.summary.selection).or_default();
        *sum = sum.saturating_add(failures);
        if night.runs.len() > 1 {
            let failed = suite
                .notable
                .iter()
                .filter(|(_, status)| status.is_failure());
            named.extend(failed.map(|(case, _)| case));
        }
        worst = worst.max(Some((failures, suite.counts.total(), run.digest)));
    }
    Some(SuiteResult {
        run: worst?.2,
        counts,
        failures: by_selection.into_values().max()?.max(named.len() as u64),
    })
}

fn suite_cell(night: &Night, name: &str) -> Html {
    let Some(result) = suite_result(night, name) else {
        return absent_cell(night);
    };
    let page = links::run_page(result.run);
    let meaning = result.counts.to_string();
    if result.failures > 0 {
        return cell(&page, "bad", &meaning, &result.failures.to_string());
    }
    if !night.missing_shards().is_empty() {
        return absent_cell(night);
    }
    // Known failures do not spoil a suite in which other cases pass.
    let has_passes = result.counts.of(Status::Passed) > 0;
    let mut statuses = result.counts.present().map(|(status, _)| status);
    let worst = statuses.find(|status| *status != Status::KnownFailure || !has_passes);
    let worst = worst.unwrap_or(Status::Skipped);
    cell(&page, tone(worst), &meaning, symbol(worst))
}

fn case_cell(night: &Night, row: &Row, Cell { mark, run, .. }: Cell) -> Html {
    let Some(run) = run else {
        return absent_cell(night);
    };
    let page = links::case_page(run, &row.case.suite, &row.case.name);
    match mark {
        Mark::Result(status) => cell(&page, tone(status), status.name(), symbol(status)),
        _ => cell(&page, "warn", "cannot be read", "?"),
    }
}

fn case_row(window: &Window, row: &Row) -> Html {
    let page = row.page();
    html! {
        tr .case {
            th scope="row" {
                a href=[page] { code { (printable(&row.case.name)) } }
                div .trend.dim { (window.trend_in_words(row)) }
            }
            @for (column, cell) in window.columns.iter().zip(&row.cells).rev() {
                (case_cell(column.night, row, *cell))
            }
        }
    }
}

/// `rows` are those of this suite, of which `shown` have room.
fn suite_rows(window: &Window, name: &str, rows: &[&Row], shown: usize) -> Html {
    let nights = || window.columns.iter().rev().map(|column| column.night);
    let newest = nights().find_map(|night| suite_result(night, name));
    let page = newest
        .as_ref()
        .map(|result| links::run_page(result.run) + &search::fragment(name));
    let failing = newest.map_or(0, |result| result.counts.failures() as usize);
    let left_out = rows.len().max(failing).saturating_sub(shown);
    html! {
        tr .suite {
            th scope="row" { a href=[&page] { b { (printable(name)) } } }
            @for night in nights() { (suite_cell(night, name)) }
        }
        @for row in rows.iter().take(shown) { (case_row(window, row)) }
        @if rows.len() > shown || (left_out > 0 && rows.is_empty()) {
            tr .case { td { a href=[&page] { "… and " (left_out) " more" } } }
        }
    }
}

/// Each suite of the window with its rows. Those that have rows come first, in the order of the
/// rows; then those that went wrong in another way; and then the rest.
fn ranked_suites<'a>(window: &'a Window, rows: &'a [Row]) -> Vec<(&'a str, Vec<&'a Row>)> {
    let mut suites = IndexMap::<&str, Vec<&Row>>::new();
    for row in rows {
        suites.entry(&row.case.suite).or_default().push(row);
    }
    let mut went_wrong = BTreeMap::<&str, bool>::new();
    for run in window.columns.iter().flat_map(|column| &column.night.runs) {
        for (name, suite) in &run.summary.suites {
            let mut statuses = suite.counts.present().map(|(status, _)| status);
            *went_wrong.entry(name).or_default() |=
                suite.problems > 0 || statuses.any(|status| status <= Status::NotRun);
        }
    }
    let mut others = Vec::from_iter(went_wrong);
    others.sort_by_key(|&(_, went_wrong)| !went_wrong);
    for (name, _) in others {
        suites.entry(name).or_default();
    }
    Vec::from_iter(suites)
}

/// `rows` are in the order of their importance.
pub(super) fn table(window: &Window, rows: &[Row]) -> Html {
    let nights = || window.columns.iter().rev().map(|column| column.night);
    let suites = ranked_suites(window, rows);
    let mut room = CASES;
    let mut body = Vec::new();
    for (name, rows) in suites.iter().take(SUITES) {
        // Every suite shows at least its most important case.
        let shown = rows.len().min(CASES_PER_SUITE).min(room.max(1));
        room = room.saturating_sub(shown);
        body.push(suite_rows(window, name, rows, shown));
    }
    html! {
        div .card { table .grid {
            tr {
                th scope="col" { "Newest first (UTC)" }
                @for night in nights() {
                    @let time = minute(night.time);
                    th scope="col" { a href=(night_page(night)) { (time[5..10]) br; (time[11..]) } }
                }
            }
            tr .suite {
                th scope="row" { b { "All suites" } }
                @for night in nights() { (verdict_cell(night)) }
            }
            @for rows in body { (rows) }
        } }
        @if suites.len() > SUITES { p .dim { "… and " (suites.len() - SUITES) " more suites" } }
    }
}
