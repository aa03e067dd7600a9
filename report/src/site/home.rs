//! `/`: each tag's latest verdict and what is new, for each GPU target.

use maud::{Html, html};
use rockrun_record::{CommitRange, Counts, Outcome};

use super::{
    Content, PREPARED_TAGS,
    catalog::{Catalog, TagLog},
    nights::{Night, target_name},
    tag::{damage_notice, shortfall},
    window::{NIGHTS, Window},
};
use crate::html::{
    layout::{chips, minute, more, outcome_tone},
    links,
};

/// This many tags are shown, and this many new failures of a target.
const TAGS: usize = 500;
const NEW_FAILURES: usize = 5;

/// Links start from one level further down than this page.
fn from_root(link: &str) -> &str {
    link.trim_prefix("../")
}

fn new_failures(catalog: &Catalog, nights: &[Night], run_page: &str) -> Html {
    let window = Window::new(catalog.site, nights, false);
    let notable = window.notable_rows();
    let rows = Vec::from_iter(notable.iter().filter(|row| window.is_new(row)));
    html! {
        @if rows.is_empty() && nights.len() > 1 { div .dim { "No case is newly failing." } }
        @for row in rows.iter().take(NEW_FAILURES) {
            @let case = &row.case;
            @let page = row.page();
            div {
                span .chip.bad { "new" } " "
                a href=[page.as_deref().map(from_root)] { (links::case_name(&case.suite, &case.name)) }
            }
        }
        @if rows.len() > NEW_FAILURES {
            div { a href=(run_page) { "… and " (rows.len() - NEW_FAILURES) " more, by cause" } }
        }
    }
}

/// What a verdict alone would hide.
fn caveats(nights: &[Night], latest: usize) -> Html {
    let night = &nights[latest];
    let same_bundle = nights[..latest]
        .iter()
        .rev()
        .take_while(|earlier| earlier.bundle == night.bundle);
    let mut earlier_runs = same_bundle.filter_map(Night::main_run);
    let failed = earlier_runs.find(|run| run.summary.outcome == Outcome::Failed);
    html! {
        (shortfall(night))
        @if let Some(run) = failed && night.outcome() != Some(Outcome::Failed) {
            a .chip.warn href=(from_root(&links::run_page(run.digest))) { "the same bundle failed earlier" }
        }
        @if latest + 1 < nights.len() { span .chip.warn { "the newest bundle has not run here" } }
    }
}

fn target(catalog: &Catalog, name: &str, nights: &[Night], names_cases: bool) -> Option<Html> {
    let latest = nights.iter().rposition(|night| !night.runs.is_empty())?;
    let night = &nights[latest];
    let outcome = night.outcome()?;
    let run_page = links::run_page(night.main_run()?.digest);
    let run_page = from_root(&run_page);
    let mut counts = Counts::default();
    for run in &night.runs {
        counts.merge(&run.summary.counts());
    }
    let before = nights[..latest].iter().rev().find_map(Night::source);
    Some(html! {
        div .night {
            a .chip.(outcome_tone(outcome)) href=(run_page) { (outcome.title()) }
            b { (target_name(name)) }
            a href=(run_page) { (minute(night.time)) " UTC" }
            @if let Some(range) = CommitRange::new(before, night.source()) { (links::commits(&range)) }
            @else if let Some(source) = night.source() { (links::commit(source)) }
            span { (chips(&counts)) }
            (caveats(nights, latest))
        }
        @if names_cases && counts.failures() > 0 {
            div .news { (new_failures(catalog, nights, run_page)) }
        }
    })
}

fn tag(catalog: &Catalog, tag: &TagLog, names_cases: bool) -> Html {
    let timeline = catalog.timeline(tag, NIGHTS);
    html! {
        section .card {
            h2 { a href={ "tag/" (tag.name) } { (tag.name) } }
            @for (name, nights) in &timeline.targets {
                @if let Some(line) = target(catalog, name, nights, names_cases) { (line) }
            }
            @if let Some(entry) = tag.entries.last() && timeline.targets.is_empty() {
                p .dim { "It moved on " (minute(entry.time)) " UTC, and has no recent run." }
            }
            (damage_notice(&timeline.damage))
        }
    }
}

pub(super) fn page(catalog: &Catalog) -> Content {
    let body = html! {
        h1 { "Tags" }
        @if catalog.tags.is_empty() { p .dim { "There are none yet. `rockrun push TAG` publishes one." } }
        @for (position, each) in catalog.tags.iter().take(TAGS).enumerate() {
            (tag(catalog, each, position < PREPARED_TAGS))
        }
        (more(catalog.tags.len(), TAGS))
    };
    Content {
        title: "rockrun".into(),
        tag: None,
        body,
    }
}
