//! Runs the shards of a group as a Slurm job array, and submits again those that do not finish.

use std::{collections::BTreeSet, path::Path, process::Command, sync::Mutex};

use rockrun_record::{Outcome, Run, shell_word};
use rockrun_registry::{Area, Digest, Fetcher, Key, Tag, in_parallel, remote::Remote};

use crate::{Error, Result};

/// The tasks for one GPU family.
pub struct JobArray {
    /// Names the jobs, and the runs that they publish.
    pub group: Tag,
    pub shards: u32,
    /// What a task runs, but for `--shard`.
    pub command: Vec<String>,
    pub sbatch_options: Vec<String>,
}

/// What all job arrays have in common.
pub struct Slurm<'a> {
    pub fetcher: Fetcher<'a>,
    pub registry: &'a dyn Remote,
    /// How often a shard is submitted before it counts as missing.
    pub attempts: u32,
    /// The folder for the tasks' output.
    pub logs: &'a Path,
    /// Changes to the environment that tasks inherit. `None` removes a variable.
    pub variables: &'a [(&'a str, Option<&'a str>)],
    /// Hears of each submission, and of how many tasks it has.
    pub submitting: &'a (dyn Fn(&JobArray, usize) + Sync),
}

impl JobArray {
    fn log(&self) -> Key {
        Area::Groups.named(&self.group)
    }

    /// Refuses a group that holds shards of other work, which would be taken for this one's.
    pub fn check_group(&self, fetcher: &Fetcher, bundle: Digest, selection: &str) -> Result<()> {
        for source in fetcher.sources() {
            for entry in source.history(&self.log())? {
                let run: Run = fetcher.get(entry.digest)?;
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
                let message = format!("the group {} already has shards {difference}", self.group);
                return Err(Error::input(message).hint("give a new --group"));
            }
        }
        Ok(())
    }

    /// The total is in the command, since an array that is submitted again has fewer tasks.
    fn script(&self) -> String {
        let words: Vec<String> = self.command.iter().map(|word| shell_word(word)).collect();
        format!(
            "exec {} --shard \"$SLURM_ARRAY_TASK_ID\"/{}",
            words.join(" "),
            self.shards
        )
    }
}

impl Slurm<'_> {
    /// Waits for all arrays at once, and says for each whether it could be submitted.
    pub fn complete_all(&self, arrays: &[JobArray]) -> Result<Vec<Result<()>>> {
        std::fs::create_dir_all(self.logs)
            .map_err(|why| Error::input(format!("cannot create {}: {why}", self.logs.display())))?;
        let outcomes = Mutex::new(Vec::from_iter(arrays.iter().map(|_| Ok(()))));
        in_parallel(
            arrays.iter().enumerate().collect(),
            arrays.len(),
            |(at, array)| -> Result<()> {
                let outcome = self.complete(array);
                outcomes.lock().unwrap()[at] = outcome;
                Ok(())
            },
        )?;
        Ok(outcomes.into_inner().unwrap())
    }

    /// Submits what is unfinished, and waits for it, until nothing is or the attempts are spent.
    fn complete(&self, array: &JobArray) -> Result<()> {
        for _ in 0..self.attempts {
            let shards = self.unfinished(array)?;
            if shards.is_empty() {
                break;
            }
            (self.submitting)(array, shards.len());
            self.submit_and_wait(array, &shards)?;
        }
        Ok(())
    }

    /// The shards, counted from 1, that have not run to their end.
    fn unfinished(&self, array: &JobArray) -> Result<BTreeSet<u32>> {
        let mut shards: BTreeSet<u32> = (1..=array.shards).collect();
        for entry in self.registry.history(&array.log())? {
            let summary = self.fetcher.get::<Run>(entry.digest)?.summary;
            if summary.outcome != Outcome::CouldNotRun {
                shards.remove(&summary.shard.map_or(1, |shard| shard.index + 1));
            }
        }
        Ok(shards)
    }

    fn submit_and_wait(&self, array: &JobArray, shards: &BTreeSet<u32>) -> Result<()> {
        let tasks: Vec<String> = shards.iter().map(u32::to_string).collect();
        let mut sbatch = Command::new("sbatch");
        sbatch.args(["--wait", "--parsable", "--export=ALL"]);
        sbatch.args([
            "--job-name",
            &array.group.to_string(),
            "--array",
            &tasks.join(","),
        ]);
        sbatch.arg("--output").arg(self.logs.join("%x-%A-%a.log"));
        sbatch
            .args(&array.sbatch_options)
            .args(["--wrap", &array.script()]);
        for (name, value) in self.variables {
            match value {
                Some(value) => sbatch.env(name, value),
                None => sbatch.env_remove(name),
            };
        }
        let output = sbatch
            .output()
            .map_err(|why| Error::cannot_run(format!("cannot run sbatch: {why}")))?;
        // Its exit status is that of the tasks, so only a job's id shows that it was accepted.
        if output.stdout.is_empty() {
            let why = String::from_utf8_lossy(&output.stderr);
            return Err(Error::cannot_run(format!(
                "sbatch refused the jobs of {}: {}",
                array.group,
                why.trim_end()
            )));
        }
        Ok(())
    }
}
