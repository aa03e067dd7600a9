//! One module for each command, or for a few that belong together.

pub mod bisect;
pub mod diff;
pub mod host;
pub mod pack;
pub mod preview;
pub mod replay;
pub mod report;
pub mod run;
pub mod serve;
pub mod show;
pub mod transfer;

use rockrun_runner::Result;

use crate::{
    args::{Cli, Command},
    context::Context,
    exit::Exit,
};

pub fn run(cli: Cli) -> Result<Exit> {
    // A server needs no local store.
    if let Command::Serve(serve) = cli.command {
        return serve.run();
    }
    let context = &Context::new(cli.registry.as_deref())?;
    let result = match cli.command {
        Command::Pack(command) => command.run(context),
        Command::Push(command) => command.run(context),
        Command::Pull(command) => command.run(context),
        Command::Run(command) => command.run(context),
        Command::List(command) => command.run(context),
        Command::Explain(command) => command.run(context),
        Command::Replay(command) => command.run(context),
        Command::Bisect(command) => command.run(context),
        Command::Diff(command) => command.run(context),
        Command::Merge(command) => command.run(context),
        Command::Report(command) => command.run(context),
        Command::Export(command) => command.run(context),
        Command::Show(command) => command.run(context),
        Command::Verify(command) => command.run(context),
        Command::Host(command) => command.run(context),
        Command::Policy(command) => command.run(context),
        Command::Serve(_) => unreachable!("handled above"),
    };
    context.display.clear();
    result
}
