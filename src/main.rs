//! The command line: arguments, terminal output and exit codes. The logic is in the libraries.

mod app;
mod args;
mod cli;
mod command_names;
mod commands;
mod environment;
mod exit;
mod progress;
mod references;
mod reports;
mod source;
mod summary;
mod terminal;
mod variables;

use std::process::ExitCode;

use rockrun_sandbox::{HELPER_ARGUMENT, helper_main};

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    if words.get(1).is_some_and(|word| word == HELPER_ARGUMENT) {
        return helper_main();
    }
    let result = rockrun_runner::catch_panic(|| match cli::Cli::from_words(words) {
        Ok(cli) => cli.run(),
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => {
            terminal::note_write(help.print());
            Ok(exit::Exit::Success)
        }
    });
    let exit = result
        .and_then(|exit| terminal::check_stdout().map(|()| exit))
        .unwrap_or_else(|error| {
            terminal::error(&error);
            error.kind.into()
        });
    ExitCode::from(exit as u8)
}
