//! The read-only pages of `rockrun serve`. They read objects and logs, and never a pack.

use maud::{Markup, html};
use rayon::prelude::*;
use rockrun_bundler::Bundle;
use rockrun_record::{Run, Summary, runs_of};
use rockrun_registry::{Area, Digest, Object, Result, Tag, Tree, remote::Remote};

use super::{
    command,
    grid::{
        Night, {self},
    },
    minute, more, page, tone, verdict,
};
use crate::{printable, seconds};

/// The columns of a grid, the newest runs read for each, and the lines of any list.
const NIGHTS: usize = 14;
const RUNS: usize = 1_000;
const LISTED: usize = 500;

/// The page at `path`, if there is one. Links are relative, so a proxy may put the server under any prefix.
pub fn registry_page(registry: &dyn Remote, path: &str) -> Result<Option<String>> {
    let titled = |title: &str, body| page(title, html! { nav { a href="../" { "All tags" } } (body) });
    Ok(match path.split_once('/') {
        None if path.is_empty() => Some(page("rockrun", tags(registry)?)),
        Some(("tag", name)) => match name.parse() {
            Ok(name) => tag(registry, &name)?.map(|body| titled(&name.to_string(), body)),
            Err(_) => None,
        },
        Some(("bundle" | "run", hash)) => {
            let object = hash.parse().ok().map(|digest| registry.object(digest)).transpose()?.flatten();
            match object {
                Some(object) if object.is::<Run>() => Some(titled("Run", run(object.digest(), &object.decode()?))),
                Some(object) if object.is::<Bundle>() => Some(titled("Bundle", bundle(registry, &object)?)),
                _ => None,
            }
        }
        _ => None,
    })
}

fn tags(registry: &dyn Remote) -> Result<Markup> {
    let latest =
        |item: &rockrun_registry::remote::Item| Ok((item.key.name().to_owned(), registry.history(&item.key)?.pop()));
    let mut tags = registry.list(Area::Tags, "")?.par_iter().map(latest).collect::<Result<Vec<_>>>()?;
    tags.sort_by_key(|(name, entry)| (std::cmp::Reverse(entry.map(|entry| entry.time)), name.clone()));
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

/// The runs of a bundle that cover every shard, oldest first. One that clean-up has removed is left out.
fn whole_runs(registry: &dyn Remote, bundle: Digest) -> Result<Vec<(Digest, Summary)>> {
    let log = registry.history(&runs_of(bundle))?;
    let read = |entry: &rockrun_registry::TagEntry| {
        let run = registry.object(entry.digest)?.filter(Object::is::<Run>).map(|object| object.decode::<Run>());
        Ok(run
            .transpose()?
            .map(|run| (entry.digest, run.summary))
            .filter(|(_, run)| run.shard.is_none() && !run.is_replay))
    };
    log[log.len().saturating_sub(RUNS)..].par_iter().map(read).filter_map(Result::transpose).collect()
}

fn tag(registry: &dyn Remote, name: &Tag) -> Result<Option<Markup>> {
    let history = registry.history(&Area::Tags.named(name))?;
    let recent = history[history.len().saturating_sub(NIGHTS)..].par_iter();
    let nights: Vec<Night> = recent
        .map(|entry| Ok(Night { time: entry.time, runs: whole_runs(registry, entry.digest)? }))
        .collect::<Result<_>>()?;
    Ok((!history.is_empty()).then(|| html! {
        h1 { (name) }
        (grid::sections(&nights))
        h2 { "History" }
        div .card { table {
            @for entry in history.iter().rev().take(LISTED) {
                tr { td { (minute(entry.time)) " UTC" } td { a href={ "../bundle/" (entry.digest) } { code { (entry.digest) } } } }
            }
        } }
        (more(history.len(), LISTED))
    }))
}

fn bundle(registry: &dyn Remote, object: &Object) -> Result<Markup> {
    let (bundle, runs): (Bundle, _) = (object.decode()?, whole_runs(registry, object.digest())?);
    let tree = |digest| registry.object(digest)?.map(|object| object.decode::<Tree>()).transpose();
    let mut suites = std::collections::BTreeSet::new();
    suites.extend(
        bundle.suites.iter().filter(|suite| !suite.is_standby).map(|suite| (&suite.name, suite.kind.to_string())),
    );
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
        div .card { table { @for (name, kind) in suites.iter().take(LISTED) { tr { td { (printable(name)) } td .dim { (kind) } } } } }
        (more(suites.len(), LISTED))
        h2 { "Artifacts" }
        @for artifact in bundle.artifacts.iter().take(LISTED) { @if let Some(tree) = tree(artifact.tree)? {
            @let (files, bytes) = tree.totals();
            details .card {
                summary { b { (printable(&artifact.name)) } span .dim { " " (files) " files, " (bytes) " bytes" } }
                table { @for entry in tree.entries().iter().take(LISTED) {
                    tr { td { code { (printable(&entry.path.to_string())) } } td .dim { @if let Some((_, size)) = entry.file() { (size) } } }
                } }
                (more(tree.entries().len(), LISTED))
            }
        } }
    })
}

fn run(digest: Digest, Run { bundle, summary, .. }: &Run) -> Markup {
    html! {
        (verdict(summary.outcome, &printable(&summary.bundle_name), &summary.counts()))
        dl .card {
            dt { "Started" } dd { (minute(summary.started)) " UTC, and took " (seconds(summary.duration)) }
            @if !summary.family.is_empty() { dt { "GPU" } dd { (summary.family) } }
            @if !summary.selection.is_empty() { dt { "Selection" } dd { code { (printable(&summary.selection)) } } }
            dt { "Bundle" } dd { a href={ "../bundle/" (bundle) } { code { (bundle) } } }
        }
        div .card {
            (command(&format!("rockrun report {digest} --html report.html")))
            (command(&format!("rockrun replay {digest}")))
        }
        h2 { "Suites" }
        div .card { table { @for (name, suite) in &summary.suites {
            tr { td { b { (printable(name)) } } td {
                (suite.counts) @if suite.problems > 0 { "; errors outside any case: " (suite.problems) }
                @for (case, status) in &suite.notable { div { span .chip.(tone(*status)) { (status) } " " code { (printable(case)) } } }
            } }
        } } }
    }
}
