//! The options that several commands share.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, value_parser};
use rockrun_record::Expression;
use rockrun_registry::Tag;
use rockrun_runner::plan::Selection;
use rockrun_sandbox::{Level, Mount};

use crate::command_names::is_command;

pub const STEP_SUMMARY: &str = "GITHUB_STEP_SUMMARY";

pub fn tag(name: &str) -> Result<Tag, String> {
    if is_command(name) {
        return Err(format!(
            "`rockrun {name}` is a command, so that cannot be a tag"
        ));
    }
    name.parse()
        .map_err(|why: rockrun_registry::Error| why.to_string())
}

pub fn group(name: &str) -> Result<String, String> {
    Tag::any(name)
        .map(|name| name.to_string())
        .map_err(|why| why.to_string())
}

/// Seconds, or a text such as `90s` or `10m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    rockrun_bundler::parse_duration(text)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "write a length of time, like 90s or 10m".into())
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Selection")]
pub struct SelectionArgs {
    /// Only cases that match, as in pytest, over suite, case and labels: 'hipcub or rocprim'
    #[arg(short = 'k', long, value_name = "EXPR")]
    pub keyword: Option<Expression>,
    /// Only suites whose name matches this glob; the others are not even fetched
    #[arg(long = "suite", value_name = "GLOB")]
    suites: Vec<String>,
    /// Only entries with a label that matches, as in ctest; each one given must match
    #[arg(short = 'L', long = "label", value_name = "REGEX")]
    labels: Vec<String>,
    /// Leave out entries with a label that matches, as ctest's -LE does
    #[arg(long = "label-exclude", value_name = "REGEX")]
    exclude_labels: Vec<String>,
    /// Only entries whose name matches, as in ctest
    #[arg(short = 'R', long = "regex", value_name = "REGEX")]
    names: Option<String>,
    /// Leave out entries whose name matches, as in ctest
    #[arg(short = 'E', long = "exclude-regex", value_name = "REGEX")]
    exclude_names: Option<String>,
    /// quick, standard, comprehensive or full
    #[arg(long)]
    tier: Option<String>,
    /// A GPU target or family, such as gfx942, gfx94X or sm_90 [default: the host's]
    #[arg(long)]
    pub arch: Option<String>,
    /// Also run what the policy skips, and disabled cases
    #[arg(long)]
    run_excluded: bool,
}

impl SelectionArgs {
    pub fn selection(&self) -> Selection {
        let Self {
            keyword,
            suites,
            labels,
            exclude_labels,
            names,
            exclude_names,
            tier,
            run_excluded,
            arch: _,
        } = self.clone();
        Selection {
            keyword,
            suites,
            labels,
            exclude_labels,
            names,
            exclude_names,
            tier,
            run_excluded,
            failed: None,
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Host and sandbox")]
pub struct HostArgs {
    /// Processes at once [default: the number of cores, or as many as may share the GPUs if that is more]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
    pub jobs: Option<u32>,
    /// Processes that may share a GPU [default: as many as earlier runs show to fit]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=64))]
    pub per_gpu: Option<u32>,
    /// Use no GPU, even for suites that want one
    #[arg(long)]
    pub no_gpu: bool,
    /// Leave a GPU out, by its number or id in `rockrun host`
    #[arg(long, value_name = "GPU", value_delimiter = ',')]
    pub exclude_gpu: Vec<String>,
    /// NAME passes this shell's variable through, unstored and masked; NAME=VALUE sets one, and
    /// stores it unless the shell has that value
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<String>,
    /// Pass the NAME=VALUE lines of a file, unstored and masked
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
    /// Store the values of passed variables with the run, for a replay to use
    #[arg(long)]
    pub record_env: bool,
    /// Show tests a folder or file of this host, read-only unless it ends in :rw
    #[arg(long, value_name = "PATH[:TARGET][:rw]")]
    pub mount: Vec<Mount>,
    /// Let tests reach the network
    #[arg(long)]
    pub network: bool,
    /// Insist on `namespaces`, or use `landlock` [default: the strongest that works]
    #[arg(long, value_name = "LEVEL")]
    pub sandbox: Option<Level>,
    /// Do not confine tests at all
    #[arg(long, conflicts_with = "sandbox")]
    pub no_sandbox: bool,
    /// The limit on listing a suite, and on a process's time before its first case
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    pub startup_timeout: Duration,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Reports")]
pub struct ReportArgs {
    /// Write the results as JSON; - is stdout
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Write a page that needs no other file
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Add a summary for GitHub Actions to this file; an empty name turns it off
    #[arg(long, value_name = "FILE", env = STEP_SUMMARY, hide_env_values = true)]
    pub step_summary: Option<OsString>,
    /// An earlier run, against which to say what is new
    #[arg(long, value_name = "RUN")]
    pub baseline: Option<String>,
}
