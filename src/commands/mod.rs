//! One module for each command, or for a few that belong together.

pub mod bisect;
pub mod diff;
pub mod gc;
pub mod host;
pub mod pack;
pub mod policy;
pub mod preview;
pub mod replay;
pub mod report;
pub mod run;
pub mod serve;
pub mod show;
pub mod slurm;
pub mod transfer;

use rockrun_runner::Result;

use crate::{
    cli::{Cli, Command},
    context::Context,
    exit::Exit,
};

pub fn run(cli: Cli) -> Result<Exit> {
    // These need no local store.
    match cli.command {
        Command::Serve(serve) => return serve.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut <Cli as clap::CommandFactory>::command(), "rockrun", &mut script);
            crate::terminal::styled(String::from_utf8_lossy(&script));
            return Ok(Exit::Success);
        }
        _ => {}
    }
    let context = &Context::new(cli.registry.as_deref())?;
    let result = match cli.command {
        Command::Pack(command) => command.run(context),
        Command::Init(command) => command.run(context),
        Command::Gc(command) => command.run(context),
        Command::Push(command) => command.run(context),
        Command::Pull(command) => command.run(context),
        Command::Run(command) => command.run(context),
        Command::List(command) => command.run(context),
        Command::Explain(command) => command.run(context),
        Command::Replay(command) => command.run(context),
        Command::Bisect(command) => command.run(context),
        Command::Diff(command) => command.run(context),
        Command::Merge(command) => command.run(context),
        Command::Slurm(command) => command.run(context, cli.registry.as_deref().unwrap_or_default()),
        Command::Report(command) => command.run(context),
        Command::Export(command) => command.run(context),
        Command::Show(command) => command.run(context),
        Command::Verify(command) => command.run(context),
        Command::Host(command) => command.run(context),
        Command::Policy(command) => command.run(context),
        Command::Serve(_) | Command::Completions { .. } => unreachable!("handled above"),
    };
    context.display.clear();
    context.store.registry().take_damage().iter().for_each(crate::terminal::note);
    result
}
