//! `/tag/NAME`: a grid for each GPU target, and the tag's history.

use maud::{Html, html};
use rockrun_record::some_of;

use super::{
    Content, PageError, Query, Result,
    catalog::{Catalog, TagLog},
    grid,
    nights::{HISTORY, Night, target_name},
    statistics,
    window::{NIGHTS, Window},
};
use crate::{
    html::{
        layout::{minute, more},
        links,
    },
    printable,
};

/// The lines of the history, and the nights that the comparison offers.
const LISTED: usize = 400;

/// This many damaged items are named.
const DAMAGED: usize = 10;

pub(super) fn damage_notice(damage: &[String]) -> Html {
    html! { @if !damage.is_empty() {
        details .card open {
            summary { span .chip.bad { (damage.len()) " cannot be read" } " Results may be missing here." }
            @for why in damage.iter().take(DAMAGED) { div { (printable(why)) } }
            (more(damage.len(), DAMAGED))
        }
    } }
}

/// Why a night does not cover all, if it does not.
pub(super) fn shortfall(night: &Night) -> Html {
    let missing = Vec::from_iter(night.missing_shards().iter().map(ToString::to_string));
    let selections = night.runs.iter().map(|run| &run.summary.selection);
    html! {
        @if !missing.is_empty() { span .chip.bad { "missing shard " (some_of(&missing)) } }
        @if let Some(selection) = selections.min().filter(|selection| !selection.is_empty()) {
            code .dim { (printable(selection)) }
        }
    }
}

fn comparison_form(nights: &[Night]) -> Html {
    let mut choices = Vec::new();
    for night in nights.iter().rev() {
        for run in &night.runs {
            let mut label = minute(run.summary.started);
            if let Some(source) = &run.summary.source {
                label += &format!(" {}", source.short_commit());
            }
            if let Some(shard) = run.summary.shard {
                label += &format!(" shard {shard}");
            }
            choices.push((
                run.digest,
                format!("{label} {}", run.summary.outcome.title()),
            ));
        }
    }
    choices.truncate(LISTED);
    let choice = |name: &str, chosen: usize| {
        html! {
            select name=(name) { @for (at, (run, label)) in choices.iter().enumerate() {
                option value=(run.short()) selected[at == chosen] { (printable(label)) }
            } }
        }
    };
    html! { @if choices.len() > 1 {
        form action="../compare/" {
            label { "From " (choice("from", 1)) } " " label { "to " (choice("to", 0)) } " "
            button { "Compare" }
        }
    } }
}

fn target_section(catalog: &Catalog, target: &str, nights: &[Night], is_cut: bool) -> Html {
    let window = Window::new(catalog.site, nights, is_cut);
    let rows = window.notable_rows();
    html! {
        h2 { (target_name(target)) }
        @for column in window.columns.iter().rev() {
            @let night = column.night;
            @if !night.missing_shards().is_empty() {
                div .night { (minute(night.time)) (shortfall(night)) }
            }
            @for (run, _) in night.runs.iter().zip(&column.indexes).filter(|(_, index)| index.is_none()) {
                div .night {
                    (minute(night.time)) a .chip.bad href=(links::run_page(run.digest)) { "a run cannot be read" }
                }
            }
        }
        (grid::table(&window, &rows))
        (grid::legend())
        (comparison_form(nights))
        (statistics::sections(&window, &rows))
    }
}

fn history(catalog: &Catalog, tag: &TagLog, sources: &SourceTable) -> Html {
    html! {
        h2 { "History" }
        div .card { table { @for entry in tag.entries.iter().rev().take(LISTED) {
            @let is_run = matches!(catalog.tagged_run(entry), Ok(Some(_)));
            tr {
                td { (minute(entry.time)) " UTC" }
                td {
                    @if is_run { a href=(links::run_page(entry.digest)) { "run " code { (entry.digest.short()) } } }
                    @else { a href=(links::bundle_page(entry.digest)) { "bundle " code { (entry.digest.short()) } } }
                }
                td { @if let Some(source) = sources.get(&entry.digest) { (links::commit(source)) } }
            }
        } } }
        (more(tag.entries.len(), LISTED))
    }
}

/// By the hash of a run, or of its bundle.
type SourceTable<'a> = foldhash::HashMap<rockrun_registry::Digest, &'a rockrun_record::Source>;

pub(super) fn page(catalog: &Catalog, name: &str, query: &Query) -> Result<Content> {
    let Some(tag) = catalog.tags.iter().find(|tag| tag.name == name) else {
        return Err(PageError::NotFound(format!("There is no tag `{name}`.")));
    };
    let skip: usize = query.get("skip").parse().unwrap_or(0);
    let timeline = catalog.timeline(tag, HISTORY.saturating_add(skip));
    let mut sources = SourceTable::default();
    for run in timeline
        .targets
        .values()
        .flatten()
        .flat_map(|night| &night.runs)
    {
        if let Some(source) = &run.summary.source {
            sources.extend([(run.digest, source), (run.bundle, source)]);
        }
    }
    let longest = timeline.targets.values().map(Vec::len).max().unwrap_or(0);
    let body = html! {
        h1 { (name) }
        (damage_notice(&timeline.damage))
        @if timeline.targets.is_empty() { p .dim { "No run has been published. Run with --publish." } }
        @if skip > 0 { p { "The newest " (skip) " nights are left out, so trends are as they stood then." } }
        @for (target, nights) in timeline.targets.iter().filter(|(_, nights)| nights.len() > skip) {
            (target_section(catalog, target, &nights[..nights.len() - skip], timeline.is_cut))
        }
        p .night {
            @if skip > 0 { a href={ "?skip=" (skip.saturating_sub(NIGHTS)) } { "Newer nights" } }
            @if longest.saturating_sub(skip) > NIGHTS { a href={ "?skip=" (skip + NIGHTS) } { "Older nights" } }
        }
        (history(catalog, tag, &sources))
    };
    Ok(Content {
        title: name.into(),
        tag: None,
        body,
    })
}
