//! `rockrun slurm`: job arrays of `rockrun run`, and then `rockrun merge`.

use std::{collections::BTreeSet, path::PathBuf, process::Command, thread};

use clap::{Args, Parser, value_parser};
use rockrun_registry::{Area, Digest, Tag};
use rockrun_runner::{
    Error, Result,
    record::{Outcome, Run},
    report::shell_word,
};

use super::report::Merge;
use crate::{
    args::{self, ReportArgs},
    cli::Cli,
    context::Context,
    exit::Exit,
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
    /// A GPU family, with the sbatch options that reach it [default options: --constraint NAME --gres gpu:1]
    #[arg(long = "family", value_name = "NAME[=OPTIONS]", value_parser = family)]
    families: Vec<Family>,
    /// sbatch options for every family
    #[arg(long, value_name = "OPTIONS", allow_hyphen_values = true, value_parser = words)]
    sbatch: Option<Words>,
    /// How often a shard is submitted before it counts as missing
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=20))]
    attempts: u32,
    /// Names the jobs and the shards; given again, it submits only what is missing [default: a fresh one]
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

#[derive(Clone, Default)]
struct Words(Vec<String>);

fn words(line: &str) -> Result<Words, String> {
    shlex::split(line).map(Words).ok_or_else(|| "a quote is not closed".into())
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
    Ok(Family { name: args::group(name)?, sbatch: words(options)? })
}

impl Family {
    fn qualify(&self, stem: impl ToString) -> String {
        if self.name.is_empty() { stem.to_string() } else { format!("{}-{}", stem.to_string(), self.name) }
    }

    /// `report.html` becomes `report-NAME.html`.
    fn file(&self, path: &Option<PathBuf>) -> Option<PathBuf> {
        let path = path.as_ref()?;
        let Some(stem) = path.file_stem().filter(|_| path != "-") else { return Some(path.clone()) };
        let named = path.with_file_name(self.qualify(stem.display()));
        Some(named.with_added_extension(path.extension().unwrap_or_default()))
    }
}

/// One family's share of the work.
struct Array<'a> {
    family: &'a Family,
    group: String,
    /// What a task runs, but for `--shard`.
    command: Vec<String>,
    merge: Merge,
}

impl Slurm {
    fn array<'a>(&self, context: &Context, bundle: Digest, group: &str, family: &'a Family) -> Result<Array<'a>> {
        let group = Tag::any(&family.qualify(group))?.to_string();
        let tag: Option<Tag> = self.tag.as_ref().map(|tag| family.qualify(tag).parse()).transpose()?;
        let registry = context.registry()?;
        let history = tag.iter().map(|tag| registry.history(&Area::Tags.named(tag))).next().transpose()?;
        let earlier = history.and_then(|mut history| history.pop()).map(|entry| entry.digest.to_string());
        let program =
            std::env::current_exe().map_err(|why| Error::cannot_run(format!("cannot find rockrun: {why}")))?;
        let mut command = vec![program.to_string_lossy().into(), "run".into(), bundle.to_string(), "--publish".into()];
        command.extend(["--group".into(), group.clone()]);
        if !self.options.iter().any(|option| option.starts_with("--timings")) {
            command.extend(earlier.iter().flat_map(|run| ["--timings".into(), run.clone()]));
        }
        command.extend(self.options.iter().cloned());
        // A mistake is found here, and not after a wait in the queue.
        let parsed = Cli::try_parse_from(command.iter().map(String::as_str).chain(["--shard", "1/1"]))
            .map_err(|why| Error::input(why.to_string().trim_start_matches("error: ").trim_end()))?;
        let crate::cli::Command::Run(run) = parsed.command else { unreachable!("the command is `run`") };
        self.check_group(context, &group, bundle, &run.selection.selection().to_string())?;
        let ReportArgs { json, junit, html, baseline, step_summary } = &self.reports;
        let [json, junit, html] = [json, junit, html].map(|path| family.file(path));
        let reports = ReportArgs {
            json,
            junit,
            html,
            baseline: baseline.clone().or(earlier),
            step_summary: step_summary.clone(),
        };
        crate::reports::Reports::prepare(context, &ReportArgs { baseline: None, ..reports.clone() })?;
        let merge = Merge { runs: Vec::new(), group: Some(group.clone()), publish: true, tag, reports };
        Ok(Array { family, group, command, merge })
    }

    /// Refuses a group that holds shards of other work, which would be taken for this one's.
    fn check_group(&self, context: &Context, group: &str, bundle: Digest, selection: &str) -> Result<()> {
        let key = Area::Groups.named(&Tag::any(group)?);
        for source in context.fetcher().sources() {
            for entry in source.history(&key)? {
                let run: Run = context.fetcher().get(entry.digest)?;
                let total = run.summary.shard.map_or(1, |shard| shard.total);
                let difference = if run.bundle != bundle {
                    format!("of the bundle {}", run.bundle.short())
                } else if total != self.shards {
                    format!("from a split into {total}")
                } else if run.summary.selection != selection {
                    format!("with the selection `{}`", run.summary.selection)
                } else {
                    continue;
                };
                return Err(Error::input(format!("the group {group} already has shards {difference}"))
                    .hint("give a new --group"));
            }
        }
        Ok(())
    }

    /// The shards, counted from 1, that have not run to their end.
    fn unfinished(&self, context: &Context, group: &str) -> Result<BTreeSet<u32>> {
        let mut shards: BTreeSet<u32> = (1..=self.shards).collect();
        for entry in context.registry()?.history(&Area::Groups.named(&Tag::any(group)?))? {
            let summary = context.fetcher().get::<Run>(entry.digest)?.summary;
            if summary.outcome != Outcome::CouldNotRun {
                shards.remove(&summary.shard.map_or(1, |shard| shard.index + 1));
            }
        }
        Ok(shards)
    }

    /// Submits what is unfinished, and waits for it, until nothing is or the attempts are spent.
    fn complete(&self, context: &Context, registry: &str, array: &Array) -> Result<()> {
        // The total is in the command, since a resubmitted array has fewer tasks.
        let words: Vec<String> = array.command.iter().map(|word| shell_word(word)).collect();
        let script = format!("exec {} --shard \"$SLURM_ARRAY_TASK_ID\"/{}", words.join(" "), self.shards);
        for _ in 0..self.attempts {
            let shards: Vec<String> = self.unfinished(context, &array.group)?.iter().map(u32::to_string).collect();
            if shards.is_empty() {
                break;
            }
            let (group, tasks) = (&array.group, count(shards.len(), "task"));
            terminal::status(format_args!("submitting {tasks}; `scancel --name {group}` cancels them"));
            let output = Command::new("sbatch")
                .args([
                    "--wait",
                    "--parsable",
                    "--export=ALL",
                    "--job-name",
                    group,
                    "--array",
                    &shards.join(","),
                    "--output",
                ])
                .arg(self.logs.join("%x-%A-%a.log"))
                .args(self.sbatch.iter().chain([&array.family.sbatch]).flat_map(|words| &words.0))
                .args(["--wrap", &script])
                .env("ROCKRUN_REGISTRY", registry)
                .env_remove(args::STEP_SUMMARY)
                .output()
                .map_err(|why| Error::cannot_run(format!("cannot run sbatch: {why}")))?;
            // Its exit status is that of the tasks, so only a job's id shows that it was accepted.
            if output.stdout.is_empty() {
                let why = String::from_utf8_lossy(&output.stderr);
                return Err(Error::cannot_run(format!("sbatch refused the jobs of {group}: {}", why.trim_end())));
            }
        }
        Ok(())
    }

    pub fn run(self, context: &Context, registry: &str) -> Result<Exit> {
        let (remote, bundle) = (context.registry()?, context.resolve(&self.reference)?);
        if !remote.has(&Area::Objects.key(bundle))? {
            return Err(Error::cannot_run(format!("{} is not in {remote}", bundle.short())).hint("push it first"));
        }
        let group = self.group.clone().unwrap_or_else(|| format!("{}-{:08x}", bundle.short(), fastrand::u32(..)));
        let unnamed = [Family::default()];
        let families = if self.families.is_empty() { &unnamed[..] } else { &self.families };
        if families.iter().map(|family| &family.name).collect::<BTreeSet<_>>().len() < families.len() {
            return Err(Error::input("two families have the same name"));
        }
        let arrays: Vec<Array> =
            families.iter().map(|family| self.array(context, bundle, &group, family)).collect::<Result<_>>()?;
        std::fs::create_dir_all(&self.logs)
            .map_err(|why| Error::input(format!("cannot create {}: {why}", self.logs.display())))?;
        let completed: Vec<Result<()>> = thread::scope(|scope| {
            let waits: Vec<_> =
                arrays.iter().map(|array| scope.spawn(|| self.complete(context, registry, array))).collect();
            waits.into_iter().map(|wait| wait.join().expect("no thread panics")).collect()
        });
        let mut worst = Exit::Success;
        for (Array { group, merge, .. }, completed) in arrays.into_iter().zip(completed) {
            terminal::status(format_args!("\n{group}, with the tasks' output in {}:", self.logs.display()));
            let exit = completed.and_then(|()| merge.run(context)).unwrap_or_else(|error| {
                terminal::error(&error);
                Exit::CouldNotRun
            });
            worst = worst.or_worse(exit);
        }
        Ok(worst)
    }
}
