//! The commands, and how a command line is read and dispatched.

use std::ffi::OsString;

use clap::{
    CommandFactory, Parser, Subcommand,
    error::{ContextKind, ContextValue, ErrorKind},
};
use rockrun_runner::{Error, Result};

use crate::{
    app::App,
    command_names::{command_like, is_command},
    commands::*,
    exit::Exit,
    terminal,
};

const EXAMPLES: &str = "Examples:
  rockrun pack build --tag nightly     pack a CMake build tree, and print its hash
  rockrun push nightly --registry DIR  publish it
  rockrun nightly -k 'scan and not big'  run some of its tests
  rockrun replay RUN                   bring that run's failures back
";

/// Pack a build and its tests into one hash, run it on any GPU host, and replay failures bit for
/// bit.
#[derive(Parser)]
#[command(
    name = "rockrun",
    version,
    arg_required_else_help = true,
    max_term_width = 110
)]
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
    #[command(
        after_help = "Example:\n  rockrun completions bash > ~/.local/share/bash-completion/completions/rockrun"
    )]
    Completions { shell: clap_complete::Shell },
    /// Work with a bundle's policy
    #[command(subcommand)]
    Policy(policy::Policy),
}

/// What to say of a word that `command` has no place for.
fn advice(command: &str, stray: &str) -> Option<String> {
    match command {
        _ if stray.starts_with("--gtest_filter") => Some("select cases with -k".into()),
        _ if stray.starts_with('-') => None,
        "run" if is_command(stray) => {
            Some(format!("the command comes first: `rockrun {stray} REF`"))
        }
        "run" | "list" | "replay" | "bisect" | "show" => Some("select cases with -k".into()),
        "push" | "pull" => Some("give the registry with --registry".into()),
        _ => None,
    }
}

/// Where the command belongs in `words`: after the program's name and any `--registry`.
fn command_position(words: &[OsString]) -> usize {
    let mut at = 1;
    while let Some(word) = words.get(at).and_then(|word| word.to_str())
        && word.starts_with("--registry")
    {
        at += if word.contains('=') { 1 } else { 2 };
    }
    at
}

/// Reads `run` and its options, as a Slurm task will.
fn parse_run(words: &[&str]) -> Result<run::Run> {
    let cli = Cli::try_parse_from(["rockrun"].iter().chain(words))
        .map_err(|why| Error::input(why.to_string().trim_start_matches("error: ").trim_end()))?;
    match cli.command {
        Command::Run(run) => Ok(run),
        _ => Err(Error::input("the command is not `run`")),
    }
}

impl Cli {
    /// Parses a command line, in which `run` may be left out.
    pub fn from_words(mut words: Vec<OsString>) -> Result<Self, clap::Error> {
        let at = command_position(&words);
        let is_explicit =
            |word: &str| is_command(word) || ["-h", "--help", "-V", "--version"].contains(&word);
        let mut meant = None;
        if let Some(word) = words.get(at)
            && !word.to_str().is_some_and(is_explicit)
        {
            meant = word.to_str().and_then(command_like);
            words.insert(at, "run".into());
        }
        Self::try_parse_from(&words).map_err(|mut error| {
            let tip = if let Some(command) = meant {
                Some(format!("did you mean `rockrun {command}`?"))
            } else if error.kind() == ErrorKind::UnknownArgument
                && let Some(stray) = error.get(ContextKind::InvalidArg)
                && let Some(command) = words.get(at).and_then(|word| word.to_str())
            {
                advice(command, &stray.to_string())
            } else {
                None
            };
            if let Some(tip) = tip {
                error.insert(
                    ContextKind::Suggested,
                    ContextValue::StyledStrs(vec![tip.into()]),
                );
            }
            error
        })
    }

    pub fn run(self) -> Result<Exit> {
        // These need no local store.
        match self.command {
            Command::Serve(serve) => return serve.run(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "rockrun", &mut script);
                terminal::styled(String::from_utf8_lossy(&script));
                return Ok(Exit::Success);
            }
            _ => {}
        }
        let app = &App::new(self.registry.as_deref())?;
        let result = match self.command {
            Command::Pack(command) => command.run(app),
            Command::Init(command) => command.run(app),
            Command::Gc(command) => command.run(app),
            Command::Push(command) => command.run(app),
            Command::Pull(command) => command.run(app),
            Command::Run(command) => command.run(app),
            Command::List(command) => command.run(app),
            Command::Explain(command) => command.run(app),
            Command::Replay(command) => command.run(app),
            Command::Bisect(command) => command.run(app),
            Command::Diff(command) => command.run(app),
            Command::Merge(command) => command.run(app),
            Command::Slurm(command) => {
                command.run(app, self.registry.as_deref().unwrap_or_default(), parse_run)
            }
            Command::Report(command) => command.run(app),
            Command::Export(command) => command.run(app),
            Command::Show(command) => command.run(app),
            Command::Verify(command) => command.run(app),
            Command::Host(command) => command.run(app),
            Command::Policy(command) => command.run(app),
            Command::Serve(_) | Command::Completions { .. } => unreachable!("handled above"),
        };
        app.display.clear();
        for damage in app.store.registry().take_damage() {
            terminal::note(damage);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command_names::COMMANDS;

    #[test]
    fn the_list_of_names_has_every_command() {
        let cli = Cli::command();
        let names: Vec<&str> = cli.get_subcommands().map(clap::Command::get_name).collect();
        assert_eq!(names, COMMANDS);
    }
}
