//! `rockrun run`, which is also `rockrun REF`.

use std::{sync::atomic::Ordering, time::Duration};

use clap::{Args, value_parser};
use rockrun_record::{Concluded, Shard, Source};
use rockrun_registry::{Digest, Tag};
use rockrun_runner::{
    ChangedSince, Checker, Error, Result, RunOptions,
    plan::{Failures, PlanOptions, Selection},
};

use crate::{
    app::App,
    args::{self, HostArgs, ReportArgs, SelectionArgs},
    command_names::command_like,
    exit::Exit,
    reports::Reports,
};

#[derive(Args)]
#[command(after_help = format!("Examples:
  rockrun ./build --failed last -v
  rockrun nightly --tier quick --junit results.xml
  rockrun nightly -k 'hipcub or rocprim' --shard 2/8 --group \"$CI_RUN\" --publish

{}", crate::exit::HELP))]
pub struct Run {
    /// A bundle's hash, a unique prefix, or a tag; or ./DIR, which is packed first
    #[arg(value_name = "REF")]
    reference: String,
    /// Show what tests print, as they print it
    #[arg(short, long)]
    verbose: bool,
    /// Only the cases that failed in this run, such as `last`
    #[arg(long, value_name = "RUN")]
    failed: Option<String>,
    /// Stop at the first failure
    #[arg(long)]
    fail_fast: bool,
    /// Do not fail the run for a case that passes on a retry
    #[arg(long)]
    allow_flaky: bool,
    /// Push the run, with its bundle, to the registry
    #[arg(long)]
    publish: bool,
    /// Start each test process under a checker, such as compute-sanitizer or valgrind
    #[arg(long, value_name = "COMMAND")]
    under: Option<Checker>,
    /// Only cases that the changes since this run can have reached; the others are `unchanged`
    #[arg(long, value_name = "RUN")]
    changed_since: Option<String>,
    #[command(flatten)]
    attempts: AttemptArgs,
    #[command(flatten)]
    shards: ShardArgs,
    #[command(flatten)]
    pub selection: SelectionArgs,
    #[command(flatten)]
    reports: ReportArgs,
    #[command(flatten)]
    host: HostArgs,
}

#[derive(Args)]
pub struct AttemptArgs {
    /// The seed that every test gets [default: a fresh one]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// The limit on one case, where its suite and the policy set none [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = args::duration)]
    timeout: Option<Duration>,
    /// Run a failed case up to this many more times; one that then passes is flaky
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(..=100))]
    retries: u32,
    /// Run every case this many times
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100_000))]
    repeat: u32,
}

#[derive(Args)]
#[command(next_help_heading = "Shards")]
pub struct ShardArgs {
    /// Run the I-th of N even parts, counting from 1
    #[arg(
        long,
        value_name = "I/N",
        default_value = "1/1",
        hide_default_value = true
    )]
    pub shard: Shard,
    /// Shards of one group share a seed, and `rockrun merge --group` finds them
    #[arg(long, value_name = "ID", value_parser = args::group)]
    pub group: Option<String>,
    /// Split shards by how long cases took in this run
    #[arg(long, value_name = "RUN")]
    pub timings: Option<String>,
}

/// The shards of a group derive their seed from its name, so that they agree without talking.
fn seed_of_group(group: &str) -> u32 {
    let digest = Digest::of(group.as_bytes());
    u32::from_le_bytes(*digest.0.first_chunk().expect("a hash is longer"))
}

impl AttemptArgs {
    pub fn options<'a>(
        &self,
        selection: &'a Selection,
        arch: Option<&'a str>,
        group: Option<&str>,
    ) -> PlanOptions<'a> {
        let seed = match (self.seed, group) {
            (Some(seed), _) => seed,
            (None, Some(group)) => seed_of_group(group).into(),
            (None, None) => fastrand::u32(1..).into(),
        };
        PlanOptions {
            arch,
            seed,
            timeout: self.timeout,
            retries: self.retries,
            repeat: self.repeat,
            ..PlanOptions::new(selection)
        }
    }
}

impl Run {
    fn resolve(&self, app: &App) -> Result<Digest> {
        // No hash or tag starts with either.
        if self.reference.starts_with(['.', '/']) {
            return super::pack::pack_folder(app, &self.reference);
        }
        let bundle =
            app.resolve(&self.reference)
                .map_err(|error| match command_like(&self.reference) {
                    Some(command) => error.hint(format!("did you mean `rockrun {command}`?")),
                    None => error,
                })?;
        // A later commit may have given a tag the same bundle.
        let is_tag = self.reference.parse::<Tag>().is_ok();
        if is_tag || Source::of(app.store.registry(), bundle, None)?.is_none() {
            Source::refresh(&app.fetcher(), bundle);
        }
        Ok(bundle)
    }

    pub fn run(self, app: &App) -> Result<Exit> {
        if self.publish {
            app.registry()?;
        }
        let reports = Reports::prepare(app, &self.reports)?;
        let mut setup = app.setup(&self.host)?;
        if let Some(checker) = &self.under {
            checker.apply(&mut setup);
        }
        app.display.verbose.store(self.verbose, Ordering::Relaxed);
        let mut selection = self.selection.selection();
        let failed = app.optional_record(self.failed.as_ref())?;
        selection.failed = failed.map(|(digest, record)| Failures::of(digest, &record));
        let timings = app.earlier_record(self.shards.timings.as_ref())?;
        let earlier = app.earlier_record(self.changed_since.as_ref())?;
        setup.earlier_runs = earlier
            .iter()
            .chain(&timings)
            .map(|(digest, _)| *digest)
            .collect();
        setup.tag = self.reference.parse().ok();
        let plan = self.attempts.options(
            &selection,
            self.selection.arch.as_deref(),
            self.shards.group.as_deref(),
        );
        let plan = PlanOptions {
            shard: self.shards.shard,
            timings: timings.as_ref().map(|(_, record)| record),
            changed_since: earlier.as_ref().map(|(digest, record)| ChangedSince {
                digest: *digest,
                record,
                seed_matters: self.attempts.seed.is_some(),
            }),
            ..plan
        };
        let options = RunOptions {
            plan,
            group: self.shards.group.clone(),
            fail_fast: self.fail_fast,
            allow_flaky: self.allow_flaky,
        };
        let Concluded { digest, record } =
            rockrun_runner::run(&setup, self.resolve(app)?, &options)?;
        let delivered = reports.deliver(digest.as_ref().ok().copied(), &record);
        app.display.idle.store(true, Ordering::Relaxed);
        let digest = digest.map_err(|error| {
            Error::from(error).hint("the run is not stored yet; the next command tries again")
        })?;
        if self.publish {
            super::transfer::publish(app, digest, None)?;
        }
        delivered?;
        Ok(record.outcome().into())
    }
}
