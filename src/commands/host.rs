//! `rockrun host`.

use clap::Args;
use rockrun_runner::Result;
use rockrun_sandbox::{Level, NAMESPACE_FIX};

use crate::{
    args::HostArgs,
    context::Context,
    exit::Exit,
    terminal::{bytes, out},
};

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
    pub fn run(self, context: &Context) -> Result<Exit> {
        let setup = context.setup(&self.host)?;
        let (host, sandbox) = (setup.detect()?, setup.probe_sandbox());
        let exit = if sandbox.is_ok() { Exit::Success } else { Exit::CouldNotRun };
        if self.json {
            let level = sandbox.as_ref().map_or(Level::None, |sandbox| sandbox.level());
            out(format_args!(
                "{:#}",
                serde_json::json!({"gpus": host.gpus(), "sandbox": level, "obstacles": host.obstacles})
            ));
            return Ok(exit);
        }
        out(format_args!("GPUs: {}", host.devices.len()));
        for (gpu, number) in host.gpus().iter().zip(0..) {
            let memory = if gpu.memory > 0 { format!(", {}", bytes(gpu.memory)) } else { String::new() };
            let firmware = if gpu.firmware.is_empty() { String::new() } else { format!(", firmware {}", gpu.firmware) };
            out(format_args!(
                "  {number} {}: {}, {} (family {}){memory}, driver {}{firmware}",
                gpu.id,
                gpu.name,
                gpu.arch,
                gpu.family(),
                gpu.driver
            ));
        }
        host.obstacles
            .iter()
            .for_each(|obstacle| out(format_args!("  problem: {}\n  fix: {}", obstacle.problem, obstacle.fix)));
        match sandbox {
            Ok(sandbox) => {
                let level = sandbox.level();
                out(format_args!("sandbox: {level}"));
                sandbox.refusal().iter().for_each(|why| {
                    out(format_args!("  problem: namespaces are refused: {why}\n  fix: {NAMESPACE_FIX}"))
                });
                let locked =
                    sandbox.limits().iter().find(|limit| limit.name == "locked memory").and_then(|limit| limit.soft);
                if let Some(limit) = locked.filter(|limit| *limit < 1 << 30 && !host.devices.is_empty()) {
                    out(format_args!(
                        "  problem: tests can lock only {} of memory, which some GPU runtimes outgrow",
                        bytes(limit)
                    ));
                    out("  fix: raise `memlock` in /etc/security/limits.conf, or pass `--ulimit memlock=-1` to Docker");
                }
            }
            Err(error) => out(format_args!(
                "sandbox: none\n  problem: {error}\n  fix: {}",
                error.hint.as_deref().unwrap_or_default()
            )),
        }
        out(format_args!("local store: {}", context.store.path().display()));
        Ok(exit)
    }
}
