//! `rockrun bisect`.

use std::sync::atomic::Ordering;

use clap::Args;
use rockrun_record::{BundleDiff, Record, Source, Status};
use rockrun_registry::{Digest, Tag};
use rockrun_runner::{
    Error, Result, RunOptions,
    replay::{Bisection, bisect},
};

use super::{
    diff::{print_bundles, print_commits},
    run::AttemptArgs,
};
use crate::{
    app::App,
    args::{HostArgs, SelectionArgs},
    exit::Exit,
    terminal::{self, count, date, out},
};

#[derive(Args)]
#[command(
    after_help = "Example:\n  rockrun bisect nightly -k Scan.Large --seed 81723   with the seed of the run that failed"
)]
pub struct Bisect {
    /// The tag whose history to search
    tag: Tag,
    #[command(flatten)]
    attempts: AttemptArgs,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    host: HostArgs,
}

impl Bisect {
    pub fn run(self, app: &App) -> Result<Exit> {
        let setup = app.setup(&self.host)?;
        let selection = self.selection.selection();
        let history = app.fetcher().history(&self.tag)?;
        let plan = self
            .attempts
            .options(&selection, self.selection.arch.as_deref(), None);
        let bundles: Vec<Digest> = history.iter().map(|entry| entry.digest).collect();
        let shown = |at: usize| format!("{} ({})", history[at].digest, date(history[at].time));
        terminal::status(format_args!(
            "searching {} of {}, with seed {}",
            count(bundles.len(), "bundle"),
            self.tag,
            plan.seed
        ));
        app.display.brief.store(true, Ordering::Relaxed);
        let mut tried = std::collections::BTreeSet::new();
        let seen = |at: usize, probe: &_| {
            let again = if tried.insert(at) {
                ""
            } else {
                ", run again to rule out a flake"
            };
            terminal::status(format_args!(
                "{} {} {probe}{again}",
                bundles[at].short(),
                date(history[at].time)
            ))
        };
        match bisect(
            &setup,
            &bundles,
            &RunOptions {
                plan,
                group: None,
                fail_fast: false,
                allow_flaky: false,
            },
            seen,
        )? {
            Bisection::Found { good, bad, run } => {
                out(format_args!(
                    "first bad bundle: {}\nlast good bundle: {}",
                    shown(bad),
                    shown(good)
                ));
                for at in good + 1..bad {
                    out(format_args!(
                        "could not run, so may be the first: {}",
                        shown(at)
                    ));
                }
                let fetcher = app.fetcher();
                let record = Record::open(&fetcher, run)?;
                let failures = record.cases().filter(|case| case.status < Status::Passed);
                print_bundles(&BundleDiff::for_failures(
                    &fetcher,
                    bundles[good],
                    &record,
                    failures,
                )?);
                out(format_args!("rockrun replay {run}"));
                // Later commits may have given the good bundle again, until the tag moved on.
                let before = Source::fetch(&fetcher, bundles[good], Some(history[good + 1].time))?;
                let after = Source::fetch(&fetcher, bundles[bad], Some(history[bad].time))?;
                print_commits(before.as_ref(), after.as_ref());
                terminal::note(format_args!(
                    "that run is in the local store; `rockrun push {}` shares it",
                    run.short()
                ));
                Ok(Exit::Success)
            }
            Bisection::Flaky(at) => {
                out(format_args!(
                    "flaky: the cases both pass and fail in {}, so no bundle is to blame",
                    shown(at)
                ));
                Ok(Exit::Failed)
            }
            Bisection::NotFailing(at) => {
                out(format_args!(
                    "nothing fails in the newest bundle that runs, {}; give the --seed of the run that failed",
                    shown(at)
                ));
                Ok(Exit::NothingRan)
            }
            Bisection::NeverPassed(at) => {
                out(format_args!(
                    "it fails even in the oldest bundle that runs, {}; -k narrows the search to some cases",
                    shown(at)
                ));
                Ok(Exit::Failed)
            }
            Bisection::NoneRan => Err(Error::cannot_run(
                "no bundle of the tag could run those cases",
            )
            .hint(format!(
                "`rockrun list {}` shows the names of its cases",
                self.tag
            ))),
        }
    }
}
