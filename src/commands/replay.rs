//! `rockrun replay`.

use std::{convert::Infallible, path::Path, sync::atomic::Ordering};

use clap::{Args, value_parser};
use console::style;
use rockrun_record::{Comparison, Expression, Likeness, Outcome, Record, Target};
use rockrun_report::{Subject, printable};
use rockrun_runner::{
    Error, Result,
    replay::{self, Replayed, Swap},
};
use rockrun_sandbox::Ending;

use crate::{
    app::App,
    args::{HostArgs, ReportArgs},
    exit::Exit,
    reports::Reports,
    summary,
    terminal::{self, count, out, styled},
};

/// This many comparisons are shown with their output.
const DETAILED: usize = 10;

#[derive(Args)]
#[command(after_help = "Examples:
  rockrun replay RUN                                 every failure, in its recorded process
  rockrun replay RUN -k Scan.Large --repeat 20       how often does it happen?
  rockrun replay RUN -k Scan.Large --exec 'gdb --args'
  rockrun replay RUN --with build                    does the rebuilt folder fix it?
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
    /// Use a local file or folder in place of the bundle's; the run is marked as altered
    #[arg(long, value_name = "[PATH=]LOCAL", value_parser = swap)]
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

fn swap(text: &str) -> Result<Swap, Infallible> {
    let (path, local) = match text.split_once('=') {
        Some((path, local)) if !Path::new(text).is_dir() => (Some(path.into()), local),
        _ => (None, text),
    };
    Ok(Swap {
        path,
        local: local.into(),
    })
}

fn name(record: &Record, target: Target) -> String {
    let suite = &record.plan.suites[record.process(target.process).start.suite].name;
    printable(&format!(
        "{suite} {}",
        target
            .case
            .map_or("(outside any case)", |case| record.plan.name(case))
    ))
    .into_owned()
}

impl Replay {
    pub fn run(self, app: &App) -> Result<Exit> {
        let reports = Reports::prepare(app, &self.reports)?;
        let setup = app.setup(&self.host)?;
        let (digest, original) = app.record(&self.reference)?;
        let Some(mut replay) =
            replay::Replay::prepare(&setup, digest, &original, self.keyword.as_ref(), &self.with)?
        else {
            terminal::status(if self.keyword.is_some() {
                "no case that ran matches"
            } else {
                "no case failed in that run; name some with -k"
            });
            return Ok(Exit::NothingRan);
        };
        app.display.clear();
        for lack in &replay.lacking {
            terminal::note(lack);
        }
        if self.minimize {
            return minimize(app, &mut replay, &original);
        }
        if self.shell || self.exec.is_some() {
            return interact(app, &mut replay, self.exec.as_deref());
        }
        let Replayed {
            digest,
            record,
            comparisons,
        } = replay.run(self.repeat).inspect_err(|_| {
            for alteration in replay.alterations() {
                terminal::note(format_args!("in this replay, {alteration}"));
            }
        })?;
        let subject = Subject {
            replay: Some((&comparisons, &replay.differences)),
            ..reports.subject(Some(digest), &record)
        };
        if reports.leaves_stdout() {
            for (at, comparison) in comparisons.iter().enumerate() {
                print_verdict(&original, comparison);
                if at < DETAILED {
                    print_failure(&record, comparison.target);
                }
                for line in &comparison.details {
                    out(format_args!("  {line}"));
                }
                for escape in &comparison.escapes {
                    out(format_args!("  not pinned: {escape}"));
                }
            }
            out(if replay.differences.is_empty() {
                "\nthe hosts do not differ"
            } else {
                "\nthe hosts differ:"
            });
            for difference in &replay.differences {
                out(format_args!("  {difference}"));
            }
            summary::conclude(&subject);
        }
        reports.write(&subject)?;
        if self.publish {
            super::transfer::publish(app, digest, None)?;
        }
        match self.expect {
            Some(expected) if record.outcome() != Outcome::CouldNotRun => {
                Ok(check_expectation(&comparisons, expected))
            }
            _ => Ok(record.outcome().into()),
        }
    }
}

fn check_expectation(comparisons: &[Comparison], expected: Likeness) -> Exit {
    let met = comparisons
        .iter()
        .filter(|comparison| comparison.meets(expected))
        .count();
    let all = comparisons.len();
    let verdict = if met == all {
        "as expected"
    } else {
        "NOT as expected"
    };
    terminal::status(format_args!(
        "{verdict}: {met} of {all} came out {expected}"
    ));
    if met == all {
        Exit::Success
    } else {
        Exit::Failed
    }
}

/// Hands the terminal to the failing process under `exec`, or else to a shell in its sandbox.
fn interact(app: &App, replay: &mut replay::Replay, exec: Option<&str>) -> Result<Exit> {
    let words = match exec.map(shlex::split) {
        None => Vec::new(),
        Some(Some(words)) if !words.is_empty() => words,
        Some(_) => return Err(Error::input("--exec is not a command line")),
    };
    // Ctrl-C now belongs to the debugger.
    app.display.idle.store(false, Ordering::Relaxed);
    match replay.interact(&words)? {
        Ending::Exit(0) => Ok(Exit::Success),
        _ => Ok(Exit::Failed),
    }
}

fn print_verdict(original: &Record, comparison: &Comparison) {
    let total: u32 = comparison.rounds.values().sum();
    let mut rates = String::new();
    if total > 1 {
        for (likeness, rounds) in &comparison.rounds {
            rates += &format!(" [{likeness} {rounds} of {total}]");
        }
    }
    let verdict = style(comparison.likeness).bold();
    let verdict = if matches!(comparison.likeness, Likeness::Identical | Likeness::Passed) {
        verdict.green()
    } else {
        verdict.yellow()
    };
    styled(format_args!(
        "\n{verdict} {}{rates}",
        name(original, comparison.target)
    ));
}

/// Prints the output and the cause of the replayed case, if it failed.
fn print_failure(record: &Record, target: Target) {
    if let Some(case) = target.case
        && let Some(attempt) = record.case(case).deciding_attempt()
        && attempt.verdict.is_bad()
    {
        summary::excerpt(&record.account(attempt));
        let cause = attempt.cause();
        if !cause.is_empty() {
            out(format_args!("  {cause}"));
        }
    }
}

fn minimize(app: &App, replay: &mut replay::Replay, original: &Record) -> Result<Exit> {
    let tried = |cases, fails| {
        terminal::status(format_args!(
            "after {}: {}",
            count(cases, "case"),
            if fails { "fails" } else { "does not fail" }
        ))
    };
    app.display.idle.store(false, Ordering::Relaxed);
    let found = replay.minimize(tried)?;
    let name = name(original, found.target);
    let trials = count(found.trials, "process");
    match &found.needed {
        None => out(format_args!(
            "{name} does not fail that way here, even after all that came before it ({trials})"
        )),
        Some(needed) if needed.is_empty() => out(format_args!("{name} fails alone ({trials})")),
        Some(needed) => {
            out(format_args!(
                "{name} needs {} of the {} before it ({trials}):",
                needed.len(),
                count(found.preceding, "case")
            ));
            for &case in needed {
                out(format_args!("  {}", printable(original.plan.name(case))));
            }
        }
    }
    if let Some(run) = &found.run {
        out(format_args!("run {run}"));
    }
    Ok(if found.needed.is_some() {
        Exit::Failed
    } else {
        Exit::Success
    })
}
