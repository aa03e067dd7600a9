//! `rockrun show`.

use std::collections::BTreeMap;

use clap::Args;
use rockrun_bundler::{Base, Bundle, ROOT, Suite};
use rockrun_record::{Expression, Record, Run, Source, rules_of, shell_word, whole_tree};
use rockrun_registry::{Area, Digest, Node, Stored, Tag, Tree, remote::Remote};
use rockrun_report::{Subject, printable};
use rockrun_runner::{Error, Result};

use crate::{
    app::App,
    exit::Exit,
    summary,
    terminal::{self, bytes, count, date, out},
};

/// Lists show this many of the newest.
const NEWEST: usize = 20;

#[derive(Args)]
#[command(after_help = "Examples:
  rockrun show                     tags, bundles and runs
  rockrun show nightly             a bundle, and its tag's history
  rockrun show RUN -k Scan.Large   all of a case's output")]
pub struct Show {
    /// A bundle or a run [default: list tags, and what the local store holds]
    #[arg(value_name = "REF")]
    reference: Option<String>,
    /// List a bundle's files, each with its hash and size
    #[arg(long, requires = "reference")]
    files: bool,
    /// Print all the kept output of a run's cases that match
    #[arg(
        short = 'k',
        long,
        value_name = "EXPR",
        requires = "reference",
        conflicts_with = "files"
    )]
    keyword: Option<Expression>,
}

impl Show {
    pub fn run(self, app: &App) -> Result<Exit> {
        let Some(reference) = &self.reference else {
            return overview(app);
        };
        let object = app.fetcher().object(app.resolve(reference)?)?;
        if object.is::<Run>() && !self.files {
            let (digest, record) = app.record(reference)?;
            if let Some(keyword) = &self.keyword {
                return Ok(print_cases(&record, keyword));
            }
            print_run(digest, &record);
            return Ok(Exit::Success);
        }
        if self.keyword.is_some() {
            return Err(Error::input(format!("{reference} is not a run")));
        }
        if !object.is::<Bundle>() {
            return Err(Error::input(format!("{reference} is not a bundle")));
        }
        if self.files {
            print_files(&whole_tree(&app.fetcher(), &object.decode()?)?);
            return Ok(Exit::Success);
        }
        print_bundle(app, object.digest(), &object.decode()?)?;
        if let Ok(tag) = reference.parse::<Tag>() {
            out(format_args!("history of {tag}:"));
            for entry in app.fetcher().history(&tag)?.iter().rev().take(NEWEST) {
                out(format_args!("  {} {}", date(entry.time), entry.digest));
            }
        }
        Ok(Exit::Success)
    }
}

fn overview(app: &App) -> Result<Exit> {
    for source in app.fetcher().sources() {
        let mut tags = source.list(Area::Tags, "")?;
        tags.sort_by(|a, b| a.key.name().cmp(b.key.name()));
        out(format_args!("{} in {source}", count(tags.len(), "tag")));
        for item in tags {
            if let Some(latest) = source.history(&item.key)?.pop() {
                out(format_args!(
                    "  {} {} {}",
                    latest.digest.short(),
                    date(latest.time),
                    item.key.name()
                ));
            }
        }
    }
    let stored = app.store.objects()?;
    for (noun, kind) in [("bundle", Bundle::FORMAT), ("run", Run::FORMAT)] {
        let of_kind: Vec<_> = stored
            .iter()
            .filter(|object| object.format == kind)
            .collect();
        out(format_args!(
            "{} in the local store",
            count(of_kind.len(), noun)
        ));
        for stored in of_kind.into_iter().rev().take(NEWEST) {
            let Some(object) = (app.store.registry() as &dyn Remote).object(stored.digest)? else {
                continue;
            };
            let described = if object.is::<Run>() {
                let Run { summary, .. } = object.decode()?;
                let prefix = if summary.is_replay { "replay of " } else { "" };
                format!("{prefix}{}: {}", summary.bundle_name, summary.counts())
            } else {
                object.decode::<Bundle>()?.name
            };
            out(format_args!(
                "  {} {} {described}",
                stored.digest.short(),
                date(stored.time)
            ));
        }
    }
    Ok(Exit::Success)
}

fn print_files(tree: &Tree) {
    terminal::lines(tree.entries().iter().map(|entry| {
        let path = entry.path.to_string();
        let line = match &entry.node {
            Node::File {
                digest,
                size,
                executable,
            } => {
                format!(
                    "{digest} {size:>12} {path}{}",
                    if *executable { "*" } else { "" }
                )
            }
            Node::Symlink(target) => format!("{:77} {path} -> {target}", ""),
            Node::Folder => format!("{:77} {path}/", ""),
        };
        printable(&line).into_owned()
    }));
}

fn print_source(source: &Source) {
    for (name, value) in source.fields() {
        out(format_args!("{name}: {}", printable(value)));
    }
}

fn print_bundle(app: &App, digest: Digest, bundle: &Bundle) -> Result<()> {
    let size = |tree: Digest| {
        let (files, total) = app.fetcher().get::<Tree>(tree)?.totals();
        Result::<String>::Ok(format!(
            "{}, {}, tree {tree}",
            count(files, "file"),
            bytes(total)
        ))
    };
    out(format_args!("bundle {digest}\nname: {}", bundle.name));
    if let Some(source) = Source::fetch(&app.fetcher(), digest, None)? {
        print_source(&source);
    }
    out(match &bundle.base {
        Base::Host => "base: host".into(),
        Base::Captured(tree) => format!("base: captured, {}", size(*tree)?),
        Base::Image { tree, origin, .. } => format!("base: {origin}, {}", size(*tree)?),
    });
    if bundle.policy.built_in {
        out(format_args!(
            "policy: {}",
            count(rules_of(bundle).len(), "rule")
        ));
    } else {
        out(format_args!("policy: module {}", bundle.policy.module));
    }
    for (name, value) in &bundle.variables {
        out(format_args!("variable: {name} = {value}"));
    }
    for alias in &bundle.aliases {
        out(format_args!("also at: {}", alias.outside));
    }
    out("artifacts:");
    for artifact in &bundle.artifacts {
        out(format_args!(
            "  {}: {}",
            artifact.name,
            size(artifact.tree)?
        ));
    }
    out("suites:");
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for suite in &bundle.suites {
        if !suite.is_standby {
            by_name
                .entry((&suite.name, suite.kind.to_string()))
                .or_default()
                .push(suite);
        }
    }
    for suites in by_name.values() {
        print_suites(suites);
    }
    Ok(())
}

/// Prints one line for suites that have the same name and kind.
fn print_suites(suites: &[&Suite]) {
    let suite = suites[0];
    let mut facts = vec![suite.kind.to_string()];
    match suites
        .iter()
        .flat_map(|suite| &suite.entries)
        .filter(|entry| !entry.name.is_empty())
        .count()
    {
        0 => {}
        1 => facts.push("1 entry".into()),
        entries => facts.push(format!("{entries} entries")),
    }
    facts.push(match suite.gpus {
        Some(gpus) => count(gpus, "GPU"),
        None => "a GPU if there is one".into(),
    });
    if !suite.targets.is_empty() {
        facts.push(format!("for {}", suite.targets.join(" ")));
    }
    if suite.host_userland {
        facts.push("on the host's userland".into());
    }
    let mut line = format!("  {} ({})", suite.name, facts.join(", "));
    if suites.len() == 1 {
        let root = format!("{ROOT}/");
        let words: Vec<_> = suite
            .command
            .iter()
            .map(|word| shell_word(&word.replace(&root, "")))
            .collect();
        line += &format!(": {}", words.join(" "));
    }
    out(line);
}

fn print_cases(record: &Record, keyword: &Expression) -> Exit {
    let cases = record.named(keyword);
    for case in &cases {
        summary::heading(case);
        for (attempt, number) in case.attempts.iter().zip(1..) {
            if case.attempts.len() > 1 {
                out(format_args!(
                    "  attempt {number}: {}",
                    attempt.verdict.name()
                ));
            }
            terminal::quoted(&record.output(attempt));
            if let Some(backtrace) = record.backtrace(attempt) {
                terminal::quoted(&backtrace.to_string());
            }
        }
    }
    if cases.is_empty() {
        Exit::NothingRan
    } else {
        Exit::Success
    }
}

fn print_run(digest: Digest, record: &Record) {
    let header = record.header();
    out(format_args!(
        "bundle: {} {}\nstarted: {}\nseed: {}",
        header.bundle_name,
        header.bundle,
        date(header.started),
        header.seed
    ));
    if let Some(source) = &header.source {
        print_source(source);
    }
    if !header.selection.is_empty() {
        out(format_args!("selection: {}", header.selection));
    }
    if let Some(original) = header.replay_of {
        out(format_args!("replay of: {original}"));
    }
    for part in &record.parts {
        let host = &part.header.host;
        let gpus = host.gpus_in_words();
        out(format_args!(
            "host: {}, shard {}, {gpus}, kernel {}, sandbox {}",
            host.name, part.header.shard, host.kernel, host.level
        ));
        for gpu in &host.gpus {
            if let Some(identity) = gpu.identity_in_words() {
                out(format_args!("  {}: {identity}", gpu.id));
            }
        }
    }
    if let Some(taken) = rockrun_report::consumption(&record.processes) {
        out(format_args!("processes: {taken}"));
    }
    summary::print(&Subject::new(Some(digest), record));
}
