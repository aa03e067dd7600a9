//! `rockrun diff`.

use clap::Args;
use rockrun_bundler::Bundle;
use rockrun_record::{BundleDiff, Case, Record, Run, RunDiff};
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

pub fn print_bundles(diff: &BundleDiff) {
    let parts = [
        ("files", &diff.files),
        ("suites", &diff.suites),
        ("policy", &diff.policy),
    ];
    for (title, changes) in parts {
        section(
            title,
            changes
                .iter()
                .map(|(sign, name)| format!("{sign:7} {name}")),
        );
    }
    if parts.iter().all(|(_, changes)| changes.is_empty()) {
        out("files, suites and policy are the same");
    }
}

fn print_runs(before: &Record, after: &Record) {
    let diff = RunDiff::new(before, after);
    let line = |case: &Case| format!("{} {} {}", case.status, case.suite, case.name);
    section("new failures", diff.new_failures.iter().map(line));
    section("fixes", diff.fixes.iter().map(line));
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
    section("host", diff.host.iter().map(ToString::to_string));
    let [old, new] = [before, after].map(|record| record.header().bundle);
    if old != new {
        out(format_args!(
            "the bundles differ: rockrun diff {} {}",
            old.short(),
            new.short()
        ));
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
}

impl Diff {
    pub fn run(self, app: &App) -> Result<Exit> {
        let fetcher = app.fetcher();
        let a = fetcher.object(app.resolve(&self.a)?)?;
        let b = fetcher.object(app.resolve(&self.b)?)?;
        if a.is::<Bundle>() && b.is::<Bundle>() {
            print_bundles(&BundleDiff::new(&fetcher, &a.decode()?, &b.decode()?)?);
        } else if a.is::<Run>() && b.is::<Run>() {
            let (_, before) = app.record(&self.a)?;
            let (_, after) = app.record(&self.b)?;
            print_runs(&before, &after);
        } else {
            return Err(Error::input("give two bundles, or two runs"));
        }
        Ok(Exit::Success)
    }
}
