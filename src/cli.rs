//! The commands, and how a command line is read.

use std::ffi::OsString;

use clap::{
    CommandFactory, Parser, Subcommand,
    error::{ContextKind, ContextValue, ErrorKind},
};

use crate::commands::*;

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
    #[command(after_help = "Example:\n  rockrun completions bash > ~/.local/share/bash-completion/completions/rockrun")]
    Completions { shell: clap_complete::Shell },
    /// Work with a bundle's policy
    #[command(subcommand)]
    Policy(policy::Policy),
}

pub fn is_command(name: &str) -> bool {
    name == "help" || Command::has_subcommand(name)
}

/// Whether `word` may be a misspelling of `known`.
pub fn is_close(known: &str, word: &str) -> bool {
    strsim::damerau_levenshtein(known, word) <= 1 + known.len() / 6
}

/// What to say of a word that `command` has no place for.
fn advice(command: &str, stray: &str) -> Option<String> {
    match command {
        _ if stray.starts_with("--gtest_filter") => Some("select cases with -k".into()),
        _ if stray.starts_with('-') => None,
        "run" if is_command(stray) => Some(format!("the command comes first: `rockrun {stray} REF`")),
        "run" | "list" | "replay" | "bisect" | "show" => Some("select cases with -k".into()),
        "push" | "pull" => Some("give the registry with --registry".into()),
        _ => None,
    }
}

impl Cli {
    /// Parses a command line, in which `run` may be left out.
    pub fn from_words(mut words: Vec<OsString>) -> Result<Self, clap::Error> {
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
        Self::try_parse_from(&words).map_err(|mut error| {
            let stray = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
            let advice = stray.and_then(|stray| advice(words.get(at)?.to_str()?, &stray.to_string()));
            if let Some(tip) = meant.map(|command| format!("did you mean `rockrun {command}`?")).or(advice) {
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
            }
            error
        })
    }

    /// The command of which `word` may be a misspelling.
    pub fn command_like(word: &str) -> Option<String> {
        Self::command()
            .get_subcommands()
            .map(clap::Command::get_name)
            .find(|command| is_close(command, word))
            .map(str::to_owned)
    }
}
