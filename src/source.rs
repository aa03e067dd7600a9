//! Finds the commit that is being packed: from the options, from git, and from the CI system.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use clap::Args;
use rockrun_record::Source;

use crate::environment::variable;

/// Git is asked about this many of a project's folders.
const MAX_FOLDERS: usize = 8;

#[derive(Args, Default)]
#[command(next_help_heading = "Source")]
pub struct SourceArgs {
    /// The commit that was built [default: from git, GitHub, GitLab or Jenkins]
    #[arg(long)]
    commit: Option<String>,
    /// Its branch
    #[arg(long)]
    branch: Option<String>,
    /// Its repository
    #[arg(long, value_name = "URL")]
    repository: Option<String>,
    /// The CI job that built it
    #[arg(long, value_name = "URL")]
    job: Option<String>,
}

impl SourceArgs {
    /// What was found, with each option in its place.
    pub fn applied_to(&self, found: Source) -> Source {
        Source {
            commit: self.commit.clone().unwrap_or(found.commit),
            branch: self.branch.clone().unwrap_or(found.branch),
            repository: self.repository.clone().unwrap_or(found.repository),
            job: self.job.clone().unwrap_or(found.job),
        }
    }
}

/// The source of the first of `folders` that is in a repository, or else that of the CI job.
pub fn detect(folders: &[PathBuf]) -> Source {
    let of_job = github().or_else(gitlab).or_else(jenkins);
    let of_job = of_job.unwrap_or_default();
    let mut folders = folders.iter().take(MAX_FOLDERS);
    let Some(checked_out) = folders.find_map(|folder| checkout(folder)) else {
        return of_job;
    };
    // A job may build another repository than its own.
    if checked_out.commit != of_job.commit {
        return Source {
            job: of_job.job,
            ..checked_out
        };
    }
    let either = |first: String, second: String| if first.is_empty() { second } else { first };
    Source {
        branch: either(of_job.branch, checked_out.branch),
        repository: either(of_job.repository, checked_out.repository),
        ..of_job
    }
}

fn git(folder: &Path, words: &[&str]) -> Option<String> {
    let mut command = Command::new("git");
    command.arg("-C").arg(folder).args(words);
    let output = command.stdin(Stdio::null()).output().ok()?;
    if !output.status.success() {
        return None;
    }
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn checkout(folder: &Path) -> Option<Source> {
    let commit = git(folder, &["rev-parse", "--verify", "HEAD"])?;
    let branch = git(folder, &["branch", "--show-current"]);
    let repository = git(folder, &["config", "--get", "remote.origin.url"]);
    Some(Source {
        commit,
        branch: branch.unwrap_or_default(),
        repository: repository.unwrap_or_default(),
        job: String::new(),
    })
}

/// The value of the first of these variables that is set.
fn first_of(names: &[&str]) -> String {
    let value = names.iter().find_map(|name| variable(name));
    value.unwrap_or_default()
}

fn github() -> Option<Source> {
    let server = variable("GITHUB_SERVER_URL")?;
    let repository = format!("{server}/{}", variable("GITHUB_REPOSITORY")?);
    let job = variable("GITHUB_RUN_ID").map(|id| format!("{repository}/actions/runs/{id}"));
    Some(Source {
        commit: first_of(&["GITHUB_SHA"]),
        branch: first_of(&["GITHUB_HEAD_REF", "GITHUB_REF_NAME"]),
        job: job.unwrap_or_default(),
        repository,
    })
}

fn gitlab() -> Option<Source> {
    Some(Source {
        commit: variable("CI_COMMIT_SHA")?,
        branch: first_of(&["CI_COMMIT_REF_NAME"]),
        repository: first_of(&["CI_PROJECT_URL"]),
        job: first_of(&["CI_JOB_URL"]),
    })
}

fn jenkins() -> Option<Source> {
    let job = variable("BUILD_URL")?;
    let branch = first_of(&["CHANGE_BRANCH", "BRANCH_NAME", "GIT_BRANCH"]);
    Some(Source {
        commit: first_of(&["GIT_COMMIT"]),
        branch: branch.trim_prefix("origin/").into(),
        repository: first_of(&["GIT_URL"]),
        job,
    })
}
