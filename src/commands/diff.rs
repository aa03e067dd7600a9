//! `rockrun diff`.

use clap::Args;
use rockrun_bundler::Bundle;
use rockrun_record::{BundleDiff, Case, CommitRange, Record, Run, RunDiff, Sign, Source};
use rockrun_registry::Fetcher;
use rockrun_report::printable;
use rockrun_runner::{Error, Result};

use crate::{
    app::App,
    exit::Exit,
    terminal::{self, count, out, seconds},
};

#[derive(Args)]
#[command(after_help = "Examples:
  rockrun diff OLD_BUNDLE nightly   the files, suites and rules that changed
  rockrun diff OLD_RUN NEW_RUN      new failures, fixes and slowdowns")]
pub struct Diff {
    /// The earlier bundle or run
    a: String,
    /// The later one
    b: String,
}

fn section(title: &str, lines: impl ExactSizeIterator<Item = String>) {
    if lines.len() > 0 {
        out(format_args!("{title} ({}):", lines.len()));
        terminal::lines(lines.map(|line| format!("  {}", printable(&line))));
    }
}

fn print_changes(title: &str, changes: &[(Sign, String)]) {
    section(
        title,
        changes
            .iter()
            .map(|(sign, name)| format!("{sign:7} {name}")),
    );
}

pub fn print_commits(before: Option<&Source>, after: Option<&Source>) {
    if let Some(range) = CommitRange::new(before, after) {
        let page = range.page().map(|page| format!(" {page}"));
        let line = format!("commits: {range}{}", page.unwrap_or_default());
        out(printable(&line));
    }
}

pub fn print_bundles(diff: &BundleDiff) {
    let parts = diff.sections();
    for (title, changes) in parts {
        print_changes(title, changes);
    }
    if parts.iter().all(|(_, changes)| changes.is_empty()) {
        out("files, suites and policy are the same");
    }
}

fn print_runs(fetcher: &Fetcher, before: &Record, after: &Record) {
    let diff = RunDiff::new(before, after);
    let line = |case: &Case| format!("{} {} {}", case.status, case.suite, case.name);
    section("new failures", diff.new_failures.iter().map(line));
    let [old, new] = [before, after].map(|record| record.header().bundle);
    if old != new && !diff.new_failures.is_empty() {
        match BundleDiff::for_failures(fetcher, old, after, diff.new_failures.iter().copied()) {
            Ok(bundles) => {
                let [(title, seen_files), ..] = bundles.sections();
                print_changes(title, seen_files);
            }
            Err(why) => terminal::note(format_args!("cannot compare the runs' files: {why}")),
        }
    }
    section("fixes", diff.fixes.iter().map(line));
    section("flaky, and passed this time", diff.lucky.iter().map(line));
    section("no longer run", diff.dropped.iter().map(line));
    section(
        "slowdowns",
        diff.slowdowns.iter().map(|(case, took)| {
            format!(
                "{} {}: {} -> {}",
                case.suite,
                case.name,
                seconds(*took),
                seconds(case.deciding_time())
            )
        }),
    );
    section(
        "variables",
        diff.variables
            .iter()
            .map(|changed| format!("{}: {} -> {}", changed.name, changed.before, changed.after)),
    );
    section("host", diff.host.iter().map(ToString::to_string));
    if old != new {
        out(format_args!(
            "the bundles differ: rockrun diff {} {}",
            old.short(),
            new.short()
        ));
    }
    for (record, which) in [(before, "earlier"), (after, "later")] {
        if !record.is_whole() {
            out(format_args!(
                "the {which} run is only shard {}",
                record.header().shard
            ));
        }
    }
    let errors = [before, after].map(|record| record.problems.len());
    if errors[0] != errors[1] {
        out(format_args!(
            "errors outside cases: {} -> {}",
            errors[0], errors[1]
        ));
    }
    let failures = count(diff.new_failures.len(), "new failure");
    let added = count(diff.added, "case");
    out(format_args!(
        "{failures}, {} fixed, {} slower; {added} added, {} removed",
        diff.fixes.len(),
        diff.slowdowns.len(),
        diff.removed
    ));
    print_commits(
        before.header().source.as_ref(),
        after.header().source.as_ref(),
    );
}

impl Diff {
    pub fn run(self, app: &App) -> Result<Exit> {
        let fetcher = app.fetcher();
        let a = fetcher.object(app.resolve(&self.a)?)?;
        let b = fetcher.object(app.resolve(&self.b)?)?;
        if a.is::<Bundle>() && b.is::<Bundle>() {
            print_bundles(&BundleDiff::new(&fetcher, &a.decode()?, &b.decode()?)?);
            let before = Source::fetch(&fetcher, a.digest(), None)?;
            let after = Source::fetch(&fetcher, b.digest(), None)?;
            print_commits(before.as_ref(), after.as_ref());
        } else if a.is::<Run>() && b.is::<Run>() {
            let (_, before) = app.record(&self.a)?;
            let (_, after) = app.record(&self.b)?;
            print_runs(&fetcher, &before, &after);
        } else {
            return Err(Error::input("give two bundles, or two runs"));
        }
        Ok(Exit::Success)
    }
}
