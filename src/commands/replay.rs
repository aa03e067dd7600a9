//! `rockrun replay`.

use std::sync::atomic::Ordering;

use clap::{Args, value_parser};
use console::style;
use rockrun_record::{Comparison, Expression, Likeness, Outcome, Record, Target};
use rockrun_report::{Subject, printable};
use rockrun_runner::{
    Error, Result,
    replay::{
        Replayed, Swap, {self},
    },
};
use rockrun_sandbox::Ending;

use crate::{
    args::{HostArgs, ReportArgs},
    context::Context,
    exit::Exit,
    reports::Reports,
    summary,
    terminal::{
        count, out, styled, {self},
    },
};

#[derive(Args)]
#[command(after_help = "Examples:
  rockrun replay RUN                                 every failure, in its recorded process
  rockrun replay RUN -k Scan.Large --repeat 20       how often does it happen?
  rockrun replay RUN -k Scan.Large --exec 'gdb --args'
  rockrun replay RUN --with lib/libscan.so=build/libscan.so")]
#[command(group(clap::ArgGroup::new("mode").conflicts_with_all(["expect", "repeat", "json", "junit", "html", "baseline"])))]
pub struct Replay {
    /// A run's hash, a unique prefix, or a tag
    #[arg(value_name = "RUN")]
    reference: String,
    /// The cases to replay [default: all that failed]
    #[arg(short = 'k', long, value_name = "EXPR")]
    keyword: Option<Expression>,
    /// Replay this many times, and give a rate
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=10_000))]
    repeat: u32,
    /// Exit 0 only if every case comes out so: identical, same-failure, different-failure or passed
    #[arg(long, value_name = "VERDICT", value_parser = likeness)]
    expect: Option<Likeness>,
    /// Use a file of this machine in place of the bundle's; the run is marked as altered
    #[arg(long, value_name = "PATH=LOCAL_FILE", value_parser = swap)]
    with: Vec<Swap>,
    /// Shrink the cases that ran before the failure to those that it needs
    #[arg(long, group = "mode")]
    minimize: bool,
    /// Open a shell in the failing process's sandbox
    #[arg(long, group = "mode")]
    shell: bool,
    /// Put these words before the failing process's command
    #[arg(long, value_name = "COMMAND", group = "mode")]
    exec: Option<String>,
    /// Push the replay, which is a run of its own, to the registry
    #[arg(long, conflicts_with = "mode")]
    publish: bool,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    host: HostArgs,
}

fn likeness(name: &str) -> Result<Likeness, &'static str> {
    Likeness::ALL
        .into_iter()
        .find(|likeness| likeness.to_string() == name)
        .ok_or("use identical, same-failure, different-failure or passed")
}

fn swap(text: &str) -> Result<Swap, &'static str> {
    text.split_once('=')
        .map(|(path, local)| Swap { path: path.into(), local: local.into() })
        .ok_or("write PATH=LOCAL_FILE")
}

fn name(record: &Record, target: Target) -> String {
    let suite = &record.plan.suites[record.process(target.process).start.suite].name;
    printable(&format!("{suite} {}", target.case.map_or("(outside any case)", |case| record.plan.name(case))))
        .into_owned()
}

impl Replay {
    pub fn run(self, context: &Context) -> Result<Exit> {
        let (reports, setup) = (Reports::prepare(context, &self.reports)?, context.setup(&self.host)?);
        let (digest, original) = context.record(&self.reference)?;
        let Some(mut replay) = replay::Replay::prepare(&setup, digest, &original, self.keyword.as_ref(), &self.with)?
        else {
            terminal::status(if self.keyword.is_some() {
                "no case that ran matches"
            } else {
                "no case failed in that run; name some with -k"
            });
            return Ok(Exit::NothingRan);
        };
        context.display.clear();
        replay.lacking.iter().for_each(terminal::note);
        if self.minimize {
            return minimize(context, &mut replay, &original);
        } else if self.shell || self.exec.is_some() {
            let words = self.exec.as_deref().map(|text| shlex::split(text).filter(|words| !words.is_empty()));
            let words =
                words.map(|words| words.ok_or_else(|| Error::input("--exec is not a command line"))).transpose()?;
            // Ctrl-C now belongs to the debugger.
            context.display.idle.store(false, Ordering::Relaxed);
            return Ok(if replay.interact(&words.unwrap_or_default())? == Ending::Exit(0) {
                Exit::Success
            } else {
                Exit::Failed
            });
        }
        let Replayed { digest, record, comparisons } = replay.run(self.repeat)?;
        let subject =
            Subject { replay: Some((&comparisons, &replay.differences)), ..reports.subject(Some(digest), &record) };
        if reports.leaves_stdout() {
            comparisons.iter().enumerate().for_each(|(at, comparison)| print(&original, &record, comparison, at < 10));
            out(if replay.differences.is_empty() { "\nthe hosts do not differ" } else { "\nthe hosts differ:" });
            replay.differences.iter().for_each(|difference| out(format_args!("  {difference}")));
            summary::conclude(&subject);
        }
        reports.write(&subject)?;
        if self.publish {
            super::transfer::publish(context, digest, None)?;
        }
        let Some(expected) = self.expect.filter(|_| record.outcome() != Outcome::CouldNotRun) else {
            return Ok(record.outcome().into());
        };
        let (met, all) =
            (comparisons.iter().filter(|comparison| comparison.meets(expected)).count(), comparisons.len());
        terminal::status(format_args!(
            "{}: {met} of {all} came out {expected}",
            if met == all { "as expected" } else { "NOT as expected" }
        ));
        Ok(if met == all { Exit::Success } else { Exit::Failed })
    }
}

fn print(original: &Record, record: &Record, comparison: &Comparison, with_output: bool) {
    let total: u32 = comparison.rounds.values().sum();
    let rates = comparison
        .rounds
        .iter()
        .filter(|_| total > 1)
        .map(|(likeness, rounds)| format!(" [{likeness} {rounds} of {total}]"));
    let verdict = style(comparison.likeness).bold();
    let verdict = if matches!(comparison.likeness, Likeness::Identical | Likeness::Passed) {
        verdict.green()
    } else {
        verdict.yellow()
    };
    styled(format_args!("\n{verdict} {}{}", name(original, comparison.target), rates.collect::<String>()));
    if let Some(attempt) = comparison
        .target
        .case
        .and_then(|case| record.case(case).deciding_attempt())
        .filter(|attempt| with_output && attempt.verdict.is_bad())
    {
        summary::excerpt(&record.output(attempt));
        [attempt.cause()].iter().filter(|cause| !cause.is_empty()).for_each(|cause| out(format_args!("  {cause}")));
    }
    comparison.details.iter().for_each(|line| out(format_args!("  {line}")));
}

fn minimize(context: &Context, replay: &mut replay::Replay, original: &Record) -> Result<Exit> {
    let tried = |cases, fails| {
        terminal::status(format_args!(
            "after {}: {}",
            count(cases, "case"),
            if fails { "fails" } else { "does not fail" }
        ))
    };
    context.display.idle.store(false, Ordering::Relaxed);
    let found = replay.minimize(tried)?;
    let (name, trials) = (name(original, found.target), count(found.trials, "process"));
    match &found.needed {
        None => out(format_args!("{name} does not fail that way here, even after all that came before it ({trials})")),
        Some(needed) if needed.is_empty() => out(format_args!("{name} fails alone ({trials})")),
        Some(needed) => {
            out(format_args!(
                "{name} needs {} of the {} before it ({trials}):",
                needed.len(),
                count(found.preceding, "case")
            ));
            needed.iter().for_each(|&case| out(format_args!("  {}", printable(original.plan.name(case)))));
        }
    }
    found.run.iter().for_each(|run| out(format_args!("run {run}")));
    Ok(if found.needed.is_some() { Exit::Failed } else { Exit::Success })
}
