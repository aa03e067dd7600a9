//! `rockrun host`.

use clap::Args;
use rockrun_record::Gpu;
use rockrun_runner::Result;
use rockrun_sandbox::{Level, NAMESPACE_FIX, Sandbox};

use crate::{
    app::App,
    args::HostArgs,
    exit::Exit,
    terminal::{bytes, out},
};

/// The name under which the sandbox reports `RLIMIT_MEMLOCK`. Runs store it, so it cannot change.
const LOCKED_MEMORY: &str = "locked memory";

/// Some GPU runtimes pin more than a lower limit allows.
const ENOUGH_LOCKED_MEMORY: u64 = 1 << 30;

#[derive(Args)]
#[command(after_help = "Examples:
  rockrun host                       what a run would get here
  rockrun host --json > mi300.json   a profile, to preview this host from another")]
pub struct Host {
    /// Print a profile, which `list` and `explain` take with --profile
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: HostArgs,
}

impl Host {
    pub fn run(self, app: &App) -> Result<Exit> {
        let setup = app.setup(&self.host)?;
        let host = setup.detect()?;
        let sandbox = setup.probe_sandbox();
        let exit = if sandbox.is_ok() {
            Exit::Success
        } else {
            Exit::CouldNotRun
        };
        if self.json {
            let level = sandbox
                .as_ref()
                .map_or(Level::None, |sandbox| sandbox.level());
            out(format_args!(
                "{:#}",
                serde_json::json!({"gpus": host.gpus(), "sandbox": level, "obstacles": host.obstacles})
            ));
            return Ok(exit);
        }
        out(format_args!("GPUs: {}", host.devices.len()));
        for (number, gpu) in host.gpus().iter().enumerate() {
            print_gpu(number, gpu);
        }
        for obstacle in &host.obstacles {
            out(format_args!(
                "  problem: {}\n  fix: {}",
                obstacle.problem, obstacle.fix
            ));
        }
        match sandbox {
            Ok(sandbox) => {
                out(format_args!("sandbox: {}", sandbox.level()));
                if let Some(why) = sandbox.refusal() {
                    out(format_args!(
                        "  problem: namespaces are refused: {why}\n  fix: {NAMESPACE_FIX}"
                    ));
                }
                if let Some(why) = sandbox.obstacle_to_observing() {
                    out(format_args!(
                        "  problem: runs fetch every file first, and keep no footprints, since {why}"
                    ));
                }
                if !host.devices.is_empty() {
                    check_locked_memory(&sandbox);
                }
            }
            Err(error) => out(format_args!(
                "sandbox: none\n  problem: {error}\n  fix: {}",
                error.hint.as_deref().unwrap_or_default()
            )),
        }
        out(format_args!("local store: {}", app.store.path().display()));
        Ok(exit)
    }
}

fn print_gpu(number: usize, gpu: &Gpu) {
    let memory = if gpu.memory > 0 {
        format!(", {}", bytes(gpu.memory))
    } else {
        String::new()
    };
    let firmware = if gpu.firmware.is_empty() {
        String::new()
    } else {
        format!(", firmware {}", gpu.firmware)
    };
    out(format_args!(
        "  {number} {}: {}, {} (family {}){memory}, driver {}{firmware}",
        gpu.id,
        gpu.name,
        gpu.arch,
        gpu.family(),
        gpu.driver
    ));
    if let Some(identity) = gpu.identity_in_words() {
        out(format_args!("    {identity}"));
    }
}

fn check_locked_memory(sandbox: &Sandbox) {
    let locked = sandbox
        .limits()
        .iter()
        .find(|limit| limit.name == LOCKED_MEMORY);
    if let Some(limit) = locked.and_then(|limit| limit.soft)
        && limit < ENOUGH_LOCKED_MEMORY
    {
        out(format_args!(
            "  problem: tests can lock only {} of memory, which some GPU runtimes outgrow",
            bytes(limit)
        ));
        out(
            "  fix: raise `memlock` in /etc/security/limits.conf, or pass `--ulimit memlock=-1` to Docker",
        );
    }
}
