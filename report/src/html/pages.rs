//! The read-only pages of `rockrun serve`. They read objects and logs, and never a pack.

use std::{cmp::Reverse, collections::BTreeSet};

use maud::{Html, html};
use rayon::prelude::*;
use rockrun_bundler::Bundle;
use rockrun_record::{Run, Summary, runs_of};
use rockrun_registry::{
    Area, Digest, Object, Result, Tag, TagEntry, Tree,
    remote::{Item, Remote},
};

use super::{
    grid::{self, Night},
    layout::{command, minute, more, page, tone, verdict},
};
use crate::{printable, seconds};

/// The columns of a grid, the newest runs read for each, and the lines of any list.
const NIGHTS: usize = 14;
const RUNS: usize = 1_000;
const LISTED: usize = 500;

/// The page at `path`, if there is one. Links are relative, so a proxy may put the server under any
/// prefix.
pub fn registry_page(registry: &dyn Remote, path: &str) -> Result<Option<String>> {
    match path.split_once('/') {
        None if path.is_empty() => Ok(Some(page("rockrun", tags(registry)?))),
        Some(("tag", name)) => tag_page(registry, name),
        Some(("bundle" | "run", hash)) => object_page(registry, hash),
        _ => Ok(None),
    }
}

/// A page with a link back to the list of tags.
fn subpage(title: &str, body: Html) -> String {
    page(title, html! { nav { a href="../" { "All tags" } } (body) })
}

fn object_page(registry: &dyn Remote, hash: &str) -> Result<Option<String>> {
    let Ok(digest) = hash.parse() else {
        return Ok(None);
    };
    let Some(object) = registry.object(digest)? else {
        return Ok(None);
    };
    if object.is::<Run>() {
        Ok(Some(subpage(
            "Run",
            run(object.digest(), &object.decode()?),
        )))
    } else if object.is::<Bundle>() {
        Ok(Some(subpage("Bundle", bundle(registry, &object)?)))
    } else {
        Ok(None)
    }
}

fn tags(registry: &dyn Remote) -> Result<Html> {
    let latest = |item: &Item| {
        Ok((
            item.key.name().to_owned(),
            registry.history(&item.key)?.pop(),
        ))
    };
    let mut tags = registry
        .list(Area::Tags, "")?
        .par_iter()
        .map(latest)
        .collect::<Result<Vec<_>>>()?;
    tags.sort_by_key(|(name, entry)| (Reverse(entry.map(|entry| entry.time)), name.clone()));
    Ok(html! {
        h1 { "Tags" }
        div .card { table {
            tr { th { "Tag" } th { "Points at" } th { "Since (UTC)" } }
            @for (name, entry) in &tags { @if let Some(entry) = entry {
                tr {
                    td { a href={ "tag/" (name) } { b { (name) } } }
                    td { a href={ "bundle/" (entry.digest) } { code { (entry.digest.short()) } } }
                    td { (minute(entry.time)) }
                }
            } }
        } }
    })
}

/// The runs of a bundle that cover every shard, oldest first. One that clean-up has removed is left
/// out.
fn whole_runs(registry: &dyn Remote, bundle: Digest) -> Result<Vec<(Digest, Summary)>> {
    let log = registry.history(&runs_of(bundle))?;
    let read = |entry: &TagEntry| {
        let Some(object) = registry.object(entry.digest)? else {
            return Ok(None);
        };
        if !object.is::<Run>() {
            return Ok(None);
        }
        let summary = object.decode::<Run>()?.summary;
        if summary.shard.is_some() || summary.is_replay {
            return Ok(None);
        }
        Ok(Some((entry.digest, summary)))
    };
    log[log.len().saturating_sub(RUNS)..]
        .par_iter()
        .map(read)
        .filter_map(Result::transpose)
        .collect()
}

fn tag_page(registry: &dyn Remote, name: &str) -> Result<Option<String>> {
    let Ok(name) = name.parse::<Tag>() else {
        return Ok(None);
    };
    let history = registry.history(&Area::Tags.named(&name))?;
    if history.is_empty() {
        return Ok(None);
    }
    let recent = history[history.len().saturating_sub(NIGHTS)..].par_iter();
    let nights: Vec<Night> = recent
        .map(|entry| {
            Ok(Night {
                time: entry.time,
                runs: whole_runs(registry, entry.digest)?,
            })
        })
        .collect::<Result<_>>()?;
    let body = html! {
        h1 { (name) }
        (grid::sections(&nights))
        h2 { "History" }
        div .card { table {
            @for entry in history.iter().rev().take(LISTED) {
                tr {
                    td { (minute(entry.time)) " UTC" }
                    td { a href={ "../bundle/" (entry.digest) } { code { (entry.digest) } } }
                }
            }
        } }
        (more(history.len(), LISTED))
    };
    Ok(Some(subpage(&name.to_string(), body)))
}

fn bundle(registry: &dyn Remote, object: &Object) -> Result<Html> {
    let bundle: Bundle = object.decode()?;
    let runs = whole_runs(registry, object.digest())?;
    let tree = |digest| {
        registry
            .object(digest)?
            .map(|object| object.decode::<Tree>())
            .transpose()
    };
    let mut suites = BTreeSet::new();
    for suite in &bundle.suites {
        if !suite.is_standby {
            suites.insert((&suite.name, suite.kind.to_string()));
        }
    }
    Ok(html! {
        h1 { (printable(&bundle.name)) }
        div .card { (command(&format!("rockrun {}", object.digest()))) }
        @if !runs.is_empty() {
            h2 { "Runs" }
            div .card { table { @for (digest, run) in runs.iter().rev().take(LISTED) {
                tr {
                    td { a href={ "../run/" (digest) } { (minute(run.started)) } }
                    td { (run.family) } td { (run.outcome.title()) } td { (run.counts()) }
                }
            } } }
        }
        h2 { "Suites" }
        div .card { table { @for (name, kind) in suites.iter().take(LISTED) {
            tr { td { (printable(name)) } td .dim { (kind) } }
        } } }
        (more(suites.len(), LISTED))
        h2 { "Artifacts" }
        @for artifact in bundle.artifacts.iter().take(LISTED) {
            @if let Some(tree) = tree(artifact.tree)? { (artifact_files(&artifact.name, &tree)) }
        }
    })
}

fn artifact_files(name: &str, tree: &Tree) -> Html {
    let (files, bytes) = tree.totals();
    html! {
        details .card {
            summary { b { (printable(name)) } span .dim { " " (files) " files, " (bytes) " bytes" } }
            table { @for entry in tree.entries().iter().take(LISTED) {
                tr {
                    td { code { (printable(&entry.path.to_string())) } }
                    td .dim { @if let Some((_, size)) = entry.file() { (size) } }
                }
            } }
            (more(tree.entries().len(), LISTED))
        }
    }
}

fn run(
    digest: Digest,
    Run {
        bundle, summary, ..
    }: &Run,
) -> Html {
    html! {
        (verdict(summary.outcome, &printable(&summary.bundle_name), &summary.counts()))
        dl .card {
            dt { "Started" }
            dd { (minute(summary.started)) " UTC, and took " (seconds(summary.duration)) }
            @if !summary.family.is_empty() { dt { "GPU" } dd { (summary.family) } }
            @if !summary.selection.is_empty() {
                dt { "Selection" } dd { code { (printable(&summary.selection)) } }
            }
            dt { "Bundle" } dd { a href={ "../bundle/" (bundle) } { code { (bundle) } } }
        }
        div .card {
            (command(&format!("rockrun report {digest} --html report.html")))
            (command(&format!("rockrun replay {digest}")))
        }
        h2 { "Suites" }
        div .card { table { @for (name, suite) in &summary.suites {
            tr { td { b { (printable(name)) } } td {
                (suite.counts)
                @if suite.problems > 0 { "; errors outside any case: " (suite.problems) }
                @for (case, status) in &suite.notable {
                    div { span .chip.(tone(*status)) { (status) } " " code { (printable(case)) } }
                }
            } }
        } } }
    }
}
