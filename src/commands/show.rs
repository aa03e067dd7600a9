//! `rockrun show`.

use std::collections::BTreeMap;

use clap::Args;
use rockrun_bundler::{Base, Bundle, ROOT};
use rockrun_record::{Expression, Record, Run, rules_of, shell_word, whole_tree};
use rockrun_registry::{Area, Digest, Node, Stored, Tag, Tree, remote::Remote};
use rockrun_report::{Subject, printable};
use rockrun_runner::{Error, Result};

use crate::{
    context::Context,
    exit::Exit,
    summary,
    terminal::{
        bytes, count, date, out, {self},
    },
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
    #[arg(short = 'k', long, value_name = "EXPR", requires = "reference", conflicts_with = "files")]
    keyword: Option<Expression>,
}

impl Show {
    pub fn run(self, context: &Context) -> Result<Exit> {
        let Some(reference) = &self.reference else { return overview(context) };
        let object = context.fetcher().object(context.resolve(reference)?)?;
        if object.is::<Run>() && !self.files {
            return Ok(run(&context.record(reference)?, self.keyword.as_ref()));
        } else if !object.is::<Bundle>() || self.keyword.is_some() {
            return Err(Error::input(format!(
                "{reference} is not a {}",
                if self.keyword.is_some() { "run" } else { "bundle" }
            )));
        } else if self.files {
            files(&whole_tree(&context.fetcher(), &object.decode()?)?);
            return Ok(Exit::Success);
        }
        bundle(context, object.digest(), &object.decode()?)?;
        if let Ok(tag) = reference.parse::<Tag>() {
            out(format_args!("history of {tag}:"));
            context
                .fetcher()
                .history(&tag)?
                .iter()
                .rev()
                .take(NEWEST)
                .for_each(|entry| out(format_args!("  {} {}", date(entry.time), entry.digest)));
        }
        Ok(Exit::Success)
    }
}

fn overview(context: &Context) -> Result<Exit> {
    for source in context.fetcher().sources() {
        let mut tags = source.list(Area::Tags, "")?;
        tags.sort_by(|a, b| a.key.name().cmp(b.key.name()));
        out(format_args!("{} in {source}", count(tags.len(), "tag")));
        for item in tags {
            let latest = source.history(&item.key)?.pop();
            latest.iter().for_each(|entry| {
                out(format_args!("  {} {} {}", entry.digest.short(), date(entry.time), item.key.name()))
            });
        }
    }
    let stored = context.store.objects()?;
    for (noun, kind) in [("bundle", Bundle::FORMAT), ("run", Run::FORMAT)] {
        let of_kind: Vec<_> = stored.iter().filter(|object| object.format == kind).collect();
        out(format_args!("{} in the local store", count(of_kind.len(), noun)));
        for stored in of_kind.into_iter().rev().take(NEWEST) {
            let Some(object) = (context.store.registry() as &dyn Remote).object(stored.digest)? else { continue };
            let described = match object.is::<Run>().then(|| object.decode::<Run>()).transpose()? {
                Some(Run { summary, .. }) => format!(
                    "{}{}: {}",
                    if summary.is_replay { "replay of " } else { "" },
                    summary.bundle_name,
                    summary.counts()
                ),
                None => object.decode::<Bundle>()?.name,
            };
            out(format_args!("  {} {} {described}", stored.digest.short(), date(stored.time)));
        }
    }
    Ok(Exit::Success)
}

fn files(tree: &Tree) {
    terminal::lines(tree.entries().iter().map(|entry| {
        let path = entry.path.to_string();
        let line = match &entry.node {
            Node::File { digest, size, executable } => {
                format!("{digest} {size:>12} {path}{}", if *executable { "*" } else { "" })
            }
            Node::Symlink(target) => format!("{:77} {path} -> {target}", ""),
            Node::Folder => format!("{:77} {path}/", ""),
        };
        printable(&line).into_owned()
    }));
}

fn bundle(context: &Context, digest: Digest, bundle: &Bundle) -> Result<()> {
    let size = |tree: Digest| {
        let (files, total) = context.fetcher().get::<Tree>(tree)?.totals();
        Result::<String>::Ok(format!("{}, {}, tree {tree}", count(files, "file"), bytes(total)))
    };
    out(format_args!("bundle {digest}\nname: {}", bundle.name));
    out(match &bundle.base {
        Base::Host => "base: host".into(),
        Base::Captured(tree) => format!("base: captured, {}", size(*tree)?),
        Base::Image { tree, origin, .. } => format!("base: {origin}, {}", size(*tree)?),
    });
    match bundle.policy.built_in {
        true => out(format_args!("policy: {}", count(rules_of(bundle).len(), "rule"))),
        false => out(format_args!("policy: module {}", bundle.policy.module)),
    }
    bundle.variables.iter().for_each(|(name, value)| out(format_args!("variable: {name} = {value}")));
    bundle.aliases.iter().for_each(|alias| out(format_args!("also at: {}", alias.outside)));
    out("artifacts:");
    for artifact in &bundle.artifacts {
        out(format_args!("  {}: {}", artifact.name, size(artifact.tree)?));
    }
    out("suites:");
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    bundle
        .suites
        .iter()
        .filter(|suite| !suite.is_standby)
        .for_each(|suite| by_name.entry((&suite.name, suite.kind.to_string())).or_default().push(suite));
    for ((name, kind), suites) in by_name {
        let (suite, entries) =
            (suites[0], suites.iter().flat_map(|suite| &suite.entries).filter(|entry| !entry.name.is_empty()).count());
        let command = suite
            .command
            .iter()
            .map(|word| shell_word(&word.replace(&format!("{ROOT}/"), "")))
            .collect::<Vec<_>>()
            .join(" ");
        let facts = [
            Some(kind),
            (entries > 0).then(|| format!("{entries} {}", if entries == 1 { "entry" } else { "entries" })),
            Some(suite.gpus.map_or("a GPU if there is one".into(), |gpus| count(gpus, "GPU"))),
            (!suite.targets.is_empty()).then(|| format!("for {}", suite.targets.join(" "))),
            suite.host_userland.then(|| "on the host's userland".into()),
        ];
        let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        out(format_args!(
            "  {name} ({facts}){}",
            if suites.len() == 1 { format!(": {command}") } else { String::new() }
        ));
    }
    Ok(())
}

fn run((digest, record): &(Digest, Record), keyword: Option<&Expression>) -> Exit {
    if let Some(keyword) = keyword {
        let cases = record.named(keyword);
        for case in &cases {
            summary::heading(case);
            for (attempt, number) in case.attempts.iter().zip(1..) {
                if case.attempts.len() > 1 {
                    out(format_args!("  attempt {number}: {}", attempt.verdict.name()));
                }
                terminal::quoted(&record.output(attempt));
            }
        }
        return if cases.is_empty() { Exit::NothingRan } else { Exit::Success };
    }
    let header = record.header();
    out(format_args!(
        "bundle: {} {}\nstarted: {}\nseed: {}",
        header.bundle_name,
        header.bundle,
        date(header.started),
        header.seed
    ));
    [&header.selection].iter().filter(|text| !text.is_empty()).for_each(|text| out(format_args!("selection: {text}")));
    header.replay_of.iter().for_each(|original| out(format_args!("replay of: {original}")));
    for part in &record.parts {
        let host = &part.header.host;
        let gpus = host.gpus_in_words();
        out(format_args!(
            "host: {}, shard {}, {gpus}, kernel {}, sandbox {}",
            host.name, part.header.shard, host.kernel, host.level
        ));
    }
    summary::print(&Subject::new(Some(*digest), record));
    Exit::Success
}
