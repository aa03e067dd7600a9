//! `rockrun slurm`: a job array of `rockrun run` for each GPU family, and then `rockrun merge`.

use std::{collections::BTreeSet, path::PathBuf};

use clap::{Args, value_parser};
use rockrun_registry::{Area, Digest, Tag};
use rockrun_runner::{Error, Result, slurm, slurm::JobArray};

use super::{report::Merge, run::Run};
use crate::{
    app::App,
    args::{self, ReportArgs},
    exit::Exit,
    reports::Reports,
    terminal::{self, count},
};

#[derive(Args)]
#[command(after_help = "Example:
  rockrun slurm nightly --shards 8 --family gfx94X='-p mi300 --gres gpu:1' --family gfx110X \\
      --tag results --html report.html -- --tier standard")]
pub struct Slurm {
    /// A bundle in the registry: its hash, a unique prefix, or a tag
    #[arg(value_name = "REF")]
    reference: String,
    /// Tasks for each family
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=10_000))]
    shards: u32,
    /// A GPU family, with the sbatch options that reach it [default options: --constraint NAME
    /// --gres gpu:1]
    #[arg(long = "family", value_name = "NAME[=OPTIONS]", value_parser = family)]
    families: Vec<Family>,
    /// sbatch options for every family
    #[arg(long, value_name = "OPTIONS", allow_hyphen_values = true, value_parser = words)]
    sbatch: Option<Words>,
    /// How often a shard is submitted before it counts as missing
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=20))]
    attempts: u32,
    /// Names the jobs and the shards; given again, it submits only what is missing [default: a
    /// fresh one]
    #[arg(long, value_name = "ID", value_parser = args::group)]
    group: Option<String>,
    /// Move TAG-FAMILY to the merged run; the run that it named gives the timings and the baseline
    #[arg(long, value_parser = args::tag)]
    tag: Option<Tag>,
    /// Where the tasks' output goes; the nodes must see this folder
    #[arg(long, value_name = "DIR", default_value = "rockrun-logs")]
    logs: PathBuf,
    #[command(flatten)]
    reports: ReportArgs,
    /// Options of `rockrun run`, for every task
    #[arg(last = true, value_name = "RUN OPTIONS")]
    options: Vec<String>,
}

/// Reads `run` and its options. Only the whole command line can, so it hands this in.
type ParseRun = fn(&[&str]) -> Result<Run>;

#[derive(Clone, Default)]
struct Words(Vec<String>);

fn words(line: &str) -> Result<Words, String> {
    shlex::split(line)
        .map(Words)
        .ok_or_else(|| "a quote is not closed".into())
}

/// The name is empty where the user gives no family.
#[derive(Clone, Default)]
struct Family {
    name: String,
    sbatch: Words,
}

fn family(text: &str) -> Result<Family, String> {
    let usual = format!("--constraint {text} --gres gpu:1");
    let (name, options) = text.split_once('=').unwrap_or((text, &usual));
    Ok(Family {
        name: args::group(name)?,
        sbatch: words(options)?,
    })
}

impl Family {
    fn qualify(&self, stem: impl ToString) -> String {
        if self.name.is_empty() {
            stem.to_string()
        } else {
            format!("{}-{}", stem.to_string(), self.name)
        }
    }

    /// `report.html` becomes `report-NAME.html`.
    fn file(&self, path: &Option<PathBuf>) -> Option<PathBuf> {
        let path = path.as_ref()?;
        if path == "-" {
            return Some(path.clone());
        }
        let Some(stem) = path.file_stem() else {
            return Some(path.clone());
        };
        let named = path.with_file_name(self.qualify(stem.display()));
        Some(named.with_added_extension(path.extension().unwrap_or_default()))
    }
}

impl Slurm {
    /// One family's jobs, and the merge that follows them.
    fn prepare(
        &self,
        app: &App,
        bundle: Digest,
        group: &str,
        family: &Family,
        parse_run: ParseRun,
    ) -> Result<(JobArray, Merge)> {
        let group = Tag::any(&family.qualify(group))?;
        let tag: Option<Tag> = self
            .tag
            .as_ref()
            .map(|tag| family.qualify(tag).parse())
            .transpose()?;
        let earlier = match &tag {
            Some(tag) => app
                .registry()?
                .history(&Area::Tags.named(tag))?
                .pop()
                .map(|entry| entry.digest.to_string()),
            None => None,
        };
        let array = JobArray {
            command: self.task_command(bundle, &group, earlier.as_deref())?,
            shards: self.shards,
            sbatch_options: self
                .sbatch
                .iter()
                .chain([&family.sbatch])
                .flat_map(|words| words.0.clone())
                .collect(),
            group,
        };
        // A mistake is found here, and not after a wait in the queue.
        let mut words: Vec<&str> = array.command[1..].iter().map(String::as_str).collect();
        words.extend(["--shard", "1/1"]);
        let run = parse_run(&words)?;
        array.check_group(
            &app.fetcher(),
            bundle,
            &run.selection.selection().to_string(),
        )?;
        let reports = ReportArgs {
            json: family.file(&self.reports.json),
            junit: family.file(&self.reports.junit),
            html: family.file(&self.reports.html),
            step_summary: self.reports.step_summary.clone(),
            baseline: None,
        };
        Reports::prepare(app, &reports)?;

        let reports = ReportArgs {
            baseline: self.reports.baseline.clone().or(earlier),
            ..reports
        };
        let merge = Merge {
            runs: Vec::new(),
            group: Some(array.group.to_string()),
            publish: true,
            tag,
            reports,
        };
        Ok((array, merge))
    }

    fn task_command(
        &self,
        bundle: Digest,
        group: &Tag,
        earlier_run: Option<&str>,
    ) -> Result<Vec<String>> {
        let program = std::env::current_exe()
            .map_err(|why| Error::cannot_run(format!("cannot find rockrun: {why}")))?;
        let mut command = vec![
            program.to_string_lossy().into(),
            "run".into(),
            bundle.to_string(),
            "--publish".into(),
        ];
        command.extend(["--group".into(), group.to_string()]);
        if let Some(run) = earlier_run
            && !self
                .options
                .iter()
                .any(|option| option.starts_with("--timings"))
        {
            command.extend(["--timings".into(), run.into()]);
        }
        command.extend_from_slice(&self.options);
        Ok(command)
    }

    pub fn run(self, app: &App, address: &str, parse_run: ParseRun) -> Result<Exit> {
        let registry = app.registry()?;
        let bundle = app.resolve(&self.reference)?;
        if !registry.has(&Area::Objects.key(bundle))? {
            return Err(
                Error::cannot_run(format!("{} is not in {registry}", bundle.short()))
                    .hint("push it first"),
            );
        }
        let group = self
            .group
            .clone()
            .unwrap_or_else(|| format!("{}-{:08x}", bundle.short(), fastrand::u32(..)));
        let unnamed = [Family::default()];
        let families = if self.families.is_empty() {
            &unnamed[..]
        } else {
            &self.families
        };
        if families
            .iter()
            .map(|family| &family.name)
            .collect::<BTreeSet<_>>()
            .len()
            < families.len()
        {
            return Err(Error::input("two families have the same name"));
        }
        let prepared = families
            .iter()
            .map(|family| self.prepare(app, bundle, &group, family, parse_run));
        let (arrays, merges): (Vec<JobArray>, Vec<Merge>) = prepared.collect::<Result<_>>()?;

        let slurm = slurm::Slurm {
            fetcher: app.fetcher(),
            registry,
            attempts: self.attempts,
            logs: &self.logs,
            variables: &[
                ("ROCKRUN_REGISTRY", Some(address)),
                (args::STEP_SUMMARY, None),
            ],
            submitting: &|array, tasks| {
                let tasks = count(tasks, "task");
                terminal::status(format_args!(
                    "submitting {tasks}; `scancel --name {}` cancels them",
                    array.group
                ));
            },
        };
        let outcomes = slurm.complete_all(&arrays)?;
        let mut worst = Exit::Success;
        for ((array, merge), outcome) in arrays.iter().zip(merges).zip(outcomes) {
            terminal::status(format_args!(
                "\n{}, with the tasks' output in {}:",
                array.group,
                self.logs.display()
            ));
            let exit = outcome
                .and_then(|()| merge.run(app))
                .unwrap_or_else(|error| {
                    terminal::error(&error);
                    Exit::CouldNotRun
                });
            worst = worst.or_worse(exit);
        }
        Ok(worst)
    }
}
