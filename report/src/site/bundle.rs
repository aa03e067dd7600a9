//! `/bundle/HASH`: where a bundle came from, its runs, and what it holds.

use std::collections::BTreeSet;

use maud::{Html, html};
use rockrun_bundler::Bundle;
use rockrun_record::Source;
use rockrun_registry::{Digest, Tree, remote::Remote};

use super::{
    Content, PageError, Result, catalog::Catalog, nights::target_name, tag::damage_notice,
};
use crate::{
    html::{
        layout::{chips, command, minute, more, outcome_tone},
        links,
    },
    printable,
};

/// The lines of any list.
const LISTED: usize = 500;

fn runs(catalog: &Catalog, bundle: Digest) -> Html {
    let (runs, damage) = catalog.runs_of(bundle);
    html! {
        h2 { "Runs" }
        (damage_notice(&damage))
        @if runs.is_empty() { p .dim { "None has been published." } }
        @for run in runs.iter().rev().take(LISTED) {
            @let summary = &run.summary;
            div .night {
                span .chip.(outcome_tone(summary.outcome)) { (summary.outcome.title()) }
                a href=(links::run_page(run.digest)) { (minute(summary.started)) " UTC" }
                b { (target_name(run.target())) }
                @if summary.is_replay { span { "replay" } }
                @if let Some(shard) = summary.shard { span { "shard " (shard) } }
                span { (chips(&summary.counts())) }
            }
        }
        (more(runs.len(), LISTED))
    }
}

fn files(name: &str, tree: &Tree) -> Html {
    let (files, bytes) = tree.totals();
    html! {
        details .card {
            summary { b { (printable(name)) } span .dim { " " (files) " files, " (bytes) " bytes" } }
            table { @for entry in tree.entries().iter().take(LISTED) {
                tr {
                    td { code { (printable(&entry.path.to_string())) } }
                    td .dim.time { @if let Some((_, size)) = entry.file() { (size) } }
                }
            } }
            (more(tree.entries().len(), LISTED))
        }
    }
}

fn contents(registry: &dyn Remote, bundle: &Bundle) -> Result<Html> {
    let mut suites = BTreeSet::new();
    for suite in bundle.suites.iter().filter(|suite| !suite.is_standby) {
        suites.insert((&suite.name, suite.kind.to_string()));
    }
    Ok(html! {
        h2 { "Suites" }
        div .card { table { @for (name, kind) in suites.iter().take(LISTED) {
            tr { td { (printable(name)) } td .dim { (kind) } }
        } } }
        (more(suites.len(), LISTED))
        h2 { "Artifacts" }
        @for artifact in bundle.artifacts.iter().take(LISTED) {
            @if let Some(tree) = registry.object(artifact.tree)? { (files(&artifact.name, &tree.decode()?)) }
        }
        (more(bundle.artifacts.len(), LISTED))
    })
}

pub(super) fn page(catalog: &Catalog, hash: &str) -> Result<Content> {
    let registry = &*catalog.site.registry;
    let digest = catalog.resolve(hash)?;
    let bundle: Bundle = match registry.object(digest)? {
        Some(object) if object.is::<Bundle>() => object.decode()?,
        _ => return Err(PageError::NotFound(format!("`{hash}` is not a bundle."))),
    };
    let source = Source::of(registry, digest, None)?;
    let body = html! {
        h1 { (printable(&bundle.name)) }
        dl .card { (links::source_facts(source.as_ref())) dt { "Bundle" } dd { code { (digest) } } }
        div .card { (command(&format!("rockrun {digest}"))) }
        (runs(catalog, digest))
        (contents(registry, &bundle)?)
    };
    Ok(Content {
        title: printable(&bundle.name).into(),
        tag: catalog.tag_of(&[digest]).map(|tag| tag.name.clone()),
        body,
    })
}
