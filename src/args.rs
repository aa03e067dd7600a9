//! The commands, and the options that several of them share.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{
    Args, CommandFactory, Parser, Subcommand,
    error::{ContextKind, ContextValue},
    value_parser,
};
use rockrun_registry::Tag;
use rockrun_runner::{
    plan::{Expression, Selection},
    sandbox::{Level, Mount},
};

use crate::commands::*;

pub const STEP_SUMMARY: &str = "GITHUB_STEP_SUMMARY";

const EXAMPLES: &str = "Examples:
  rockrun pack build --tag nightly     pack a CMake build tree, and print its hash
  rockrun push nightly --registry DIR  publish it
  rockrun nightly -k 'scan and not big'  run some of its tests
  rockrun replay RUN                   bring that run's failures back
";

/// Pack a build and its tests into one hash, run it on any GPU host, and replay failures bit for bit.
#[derive(Parser)]
#[command(name = "rockrun", version, arg_required_else_help = true, max_term_width = 110)]
#[command(override_usage = "rockrun REF [OPTIONS]\n       rockrun COMMAND [OPTIONS]", after_help = format!("{EXAMPLES}\n{}", crate::exit::HELP))]
pub struct Cli {
    /// A folder, or an http(s)://, s3:// or oci:// address; with none, the local store serves
    #[arg(
        long,
        global = true,
        env = "ROCKRUN_REGISTRY",
        hide_env_values = true,
        value_name = "ADDRESS",
        display_order = 100
    )]
    pub registry: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Pack artifacts, suites and a policy into a bundle, and print its hash
    Pack(pack::Pack),
    /// Write the rockrun.toml that `pack` infers for these inputs
    Init(pack::Init),
    /// Publish a bundle, or a run with its bundle
    Push(transfer::Push),
    /// Fetch and verify a bundle or a run, so that it needs no registry
    Pull(transfer::Pull),
    /// Serve a registry over HTTP
    Serve(serve::Serve),
    /// Run a bundle's tests; `rockrun REF` means the same
    Run(run::Run),
    /// Print the cases that would run
    List(preview::List),
    /// Say why a case runs as it does, or does not
    Explain(preview::Explain),
    /// Run a recorded failure again, and say whether it came out the same
    Replay(replay::Replay),
    /// Find the bundle of a tag in which cases began to fail
    Bisect(bisect::Bisect),
    /// Compare two bundles, or two runs
    Diff(diff::Diff),
    /// Join shards into one run, and check that none is missing
    Merge(report::Merge),
    /// Run a bundle as Slurm job arrays, wait, and merge the shards
    Slurm(slurm::Slurm),
    /// Write reports from a stored run
    Report(report::Report),
    /// Copy out the files that a run's tests kept
    Export(report::Export),
    /// Describe a bundle or a run, or list what is stored
    Show(show::Show),
    /// Hash every byte of a bundle or a run, here and in the registry
    Verify(transfer::Verify),
    /// Show this host's GPUs and sandbox, and how to fix what is missing
    Host(host::Host),
    /// Free space in the local store, or in a registry
    Gc(gc::Gc),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Work with a bundle's policy
    #[command(subcommand)]
    Policy(preview::Policy),
}

fn is_command(name: &str) -> bool {
    name == "help" || Command::has_subcommand(name)
}

impl Cli {
    /// Parses a command line, in which `run` may be left out.
    pub fn from_words(mut words: Vec<OsString>) -> Self {
        let mut at = 1;
        while let Some(word) =
            words.get(at).and_then(|word| word.to_str()).filter(|word| word.starts_with("--registry"))
        {
            at += if word.contains('=') { 1 } else { 2 };
        }
        let is_explicit = |word: &str| is_command(word) || ["-h", "--help", "-V", "--version"].contains(&word);
        let meant = words.get(at).and_then(|word| Self::command_like(word.to_str().filter(|word| !is_explicit(word))?));
        if words.get(at).is_some_and(|word| !word.to_str().is_some_and(is_explicit)) {
            words.insert(at, "run".into());
        }
        Self::try_parse_from(&words).unwrap_or_else(|mut error| {
            let is_filter = words.iter().any(|word| word.as_encoded_bytes().starts_with(b"--gtest_filter"));
            let tip = meant
                .map(|command| format!("did you mean `rockrun {command}`?"))
                .or(is_filter.then(|| "select cases with -k".into()));
            tip.into_iter()
                .for_each(|tip| drop(error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]))));
            error.exit()
        })
    }

    /// The command of which `word` may be a misspelling.
    pub fn command_like(word: &str) -> Option<String> {
        let is_close = |command: &&str| strsim::damerau_levenshtein(command, word) <= 1 + command.len() / 6;
        Self::command().get_subcommands().map(clap::Command::get_name).find(is_close).map(str::to_owned)
    }
}

pub fn tag(name: &str) -> Result<Tag, String> {
    if is_command(name) {
        return Err(format!("`rockrun {name}` is a command, so that cannot be a tag"));
    }
    name.parse().map_err(|why: rockrun_registry::Error| why.to_string())
}

pub fn group(name: &str) -> Result<String, String> {
    Tag::any(name).map(|name| name.to_string()).map_err(|why| why.to_string())
}

/// Seconds, or a text such as `90s` or `10m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let parsed = seconds.or_else(|| humantime::parse_duration(text).ok());
    parsed.filter(|duration| !duration.is_zero()).ok_or_else(|| "write a length of time, like 90s or 10m".into())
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
        let Self { keyword, suites, labels, exclude_labels, names, exclude_names, tier, run_excluded, arch: _ } =
            self.clone();
        Selection { keyword, suites, labels, exclude_labels, names, exclude_names, tier, run_excluded }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Host and sandbox")]
pub struct HostArgs {
    /// Processes at once [default: the number of cores, or of places on GPUs if that is more]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
    pub jobs: Option<u32>,
    /// Processes that may share a GPU
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=64))]
    pub per_gpu: u32,
    /// Use no GPU, even for suites that want one
    #[arg(long)]
    pub no_gpu: bool,
    /// Leave a GPU out, by its number or id in `rockrun host`
    #[arg(long, value_name = "GPU", value_delimiter = ',')]
    pub exclude_gpu: Vec<String>,
    /// NAME passes this shell's variable through, unstored and masked; NAME=VALUE sets one, and stores it unless the shell has that value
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
