//! `/case/RUN?suite=…&name=…`: why a case came out as it did, and how it has fared before.

use std::time::Duration;

use maud::{Html, html};
use rockrun_record::{CommitRange, Status};

use super::{
    Content, PageError, Query, Result,
    catalog::{Catalog, Published},
    index::{CaseName, Detail},
    nights::target_name,
    run::Surroundings,
    trend::{Mark, Trend},
    window::{Row, Window},
};
use crate::{
    html::{
        layout::{chip, command, minute, more, output, tone},
        links,
    },
    printable, seconds,
    subject::keyword_option,
};

fn attempts(detail: &Detail) -> Html {
    html! {
        @for (position, attempt) in detail.attempts.iter().enumerate() { details .card open[position == 0] {
            summary { b {
                @if detail.all_attempts > 1 { "Attempt " (attempt.number) } @else { "Output" } }
                span .dim {
                    ": " (attempt.verdict) " in " (seconds(attempt.duration)) " on " (printable(&attempt.place))
                    @if !attempt.counts { ", which does not count" }
                }
            }
            @if attempt.output.is_empty() { p .dim { "It printed nothing that was kept." } }
            (output(&attempt.output))
            @if !attempt.backtrace.is_empty() { h3 { "Backtrace" } (output(&attempt.backtrace)) }
        } }
        (more(detail.all_attempts, detail.attempts.len()))
    }
}

/// What changed between the last pass and the first failure after it.
fn suspects(window: &Window, row: &Row) -> Option<Html> {
    let Trend::FailingSince(first) = row.course.trend else {
        return None;
    };
    let last_pass = row.cells[..first]
        .iter()
        .rposition(|cell| cell.mark.has_passed())?;
    let comparison = links::comparison_page(row.cells[last_pass].run?, row.cells[first].run?);
    let [before, after] =
        [last_pass, first].map(|position| window.columns[position].night.source());
    Some(html! { p {
        @if let Some(range) = CommitRange::new(before, after) {
            "It began to fail within the commits " (links::commits(&range)) ". "
        }
        a href=(comparison) { "Compare its last pass with its first failure" }
    } })
}

fn history(window: &Window, row: &Row, run: &Published) -> Html {
    let longest = row.cells.iter().filter_map(|cell| cell.duration).max();
    let longest = longest.unwrap_or_default().max(Duration::from_micros(1));
    html! {
        h2 { "History on " (target_name(run.target())) }
        p { (window.trend_in_words(row)) " " (window.slowdown(row).unwrap_or_default()) }
        @if let Some(suspects) = suspects(window, row) { (suspects) }
        div .card { table {
            tr { th { "Night (UTC)" } th { "Result" } th { "Commit" } th colspan="2" { "Duration" } }
            @for (column, cell) in window.columns.iter().zip(&row.cells).rev() {
                @let page = cell.run.map(|run| links::case_page(run, &row.case.suite, &row.case.name));
                tr {
                    td .time {
                        @if column.night.has(run.digest) { b { (minute(column.night.time)) } }
                        @else { a href=[page] { (minute(column.night.time)) } }
                    }
                    td { @match cell.mark {
                        Mark::Result(status) => (chip(status)),
                        Mark::Absent if !column.night.missing_shards().is_empty() => "a shard is missing",
                        Mark::Absent => "not in that night",
                        Mark::Unknown => "cannot be read",
                        Mark::NoRun => "no run",
                    } }
                    td .time { @if let Some(source) = column.night.source() { (links::commit(source)) } }
                    @if let (Mark::Result(status), Some(duration)) = (cell.mark, cell.duration) {
                        td .time { (seconds(duration)) }
                        @let width = 100.0 * duration.div_duration_f64(longest);
                        td .bar { div .(tone(status)) style=(format!("width: {width:.0}%")) {} }
                    }
                }
            }
        } }
    }
}

pub(super) fn page(catalog: &Catalog, hash: &str, query: &Query) -> Result<Content> {
    let run = catalog.find_run(hash)?;
    let case = CaseName::new(query.get("suite"), query.get("name"));
    let index = catalog.site.cache.index(run.digest)?;
    let Some(result) = index.result(case.key) else {
        let (suite, name) = (&case.suite, &case.name);
        return Err(PageError::NotFound(format!(
            "That run has no case `{name}` in a suite `{suite}`."
        )));
    };
    let detail = index.detail(result).unwrap_or_default();
    let keyword = if detail.keyword.is_empty() {
        keyword_option(&case.name)
    } else {
        detail.keyword.clone()
    };

    let surroundings = Surroundings::of(catalog, &run);
    let window = surroundings.window(catalog.site);
    let row = window.row(case);
    let case = &row.case;
    let has_run = !matches!(
        result.status,
        Status::Excluded | Status::NotRun | Status::Unchanged
    );

    let body = html! {
        header .verdict.(tone(result.status)) {
            h1 { b { (result.status) } " " (printable(&case.name)) }
            @if !detail.reason.is_empty() { p { (printable(&detail.reason)) } }
            (links::rule(&detail.link))
        }
        dl .card {
            dt { "Suite" } dd { (printable(&case.suite)) }
            dt { "Run" } dd {
                a href=(links::run_page(run.digest)) { (minute(run.summary.started)) " UTC" }
                ", " (target_name(run.target())) ", seed " (index.overview.seed)
            }
            (links::source_facts(run.summary.source.as_ref()))
            @if has_run { dt { "Duration" } dd { (seconds(result.duration)) } }
        }
        @if has_run { div .card { (command(&format!("rockrun replay {}{keyword}", run.digest))) } }
        (attempts(&detail))
        @if !window.columns.is_empty() { (history(&window, &row, &run)) }
    };
    Ok(Content {
        title: format!("{}: {}", result.status, printable(&case.name)),
        tag: surroundings.tag.clone(),
        body,
    })
}
