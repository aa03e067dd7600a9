//! `rockrun pack`.

use std::{path::PathBuf, time::Instant};

use clap::Args;
use rockrun_bundler::{Packer, PolicySource, Project};
use rockrun_registry::{Area, Tag, remote::Remote};
use rockrun_runner::{Error, Result};

use crate::{
    args,
    context::{self, Context},
    exit::Exit,
    terminal::{self, bytes, count, seconds},
};

#[derive(Args)]
#[command(after_help = "Examples:
  rockrun pack                          pack what ./rockrun.toml describes
  rockrun pack --from nightly --rules rules.toml   the same artifacts under new rules")]
pub struct Pack {
    /// A rockrun.toml [default: ./rockrun.toml]
    #[arg(value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Name the bundle in the local store
    #[arg(long, value_parser = args::tag)]
    tag: Option<Tag>,
    /// Use these rules as the policy
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// Use this WebAssembly module as the policy
    #[arg(long, value_name = "FILE", conflicts_with = "rules")]
    module: Option<PathBuf>,
    /// The bytes that the module is given as its settings
    #[arg(long, value_name = "FILE", requires = "module")]
    settings: Option<PathBuf>,
    /// Give an existing bundle another policy, without reading its artifacts
    #[arg(long, value_name = "REF")]
    from: Option<String>,
}

impl Pack {
    fn project(&self) -> Result<Project> {
        match &self.inputs[..] {
            [] => Ok(Project::read("rockrun.toml".as_ref())?),
            [folder] if folder.is_dir() => Ok(Project::read(&folder.join("rockrun.toml"))?),
            [file] => Ok(Project::read(file)?),
            _ => Err(Error::input("give one rockrun.toml")),
        }
    }

    pub fn run(self, context: &Context) -> Result<Exit> {
        let (began, local): (_, &dyn Remote) = (Instant::now(), context.store.registry());
        let _not_collected = local.hold()?;
        let packer = Packer {
            store: &context.store,
            progress: &context.display,
            search_path: context::paths("PATH"),
            library_path: context::paths("LD_LIBRARY_PATH"),
        };
        let module = self.module.clone().map(|module| PolicySource::Module { module, settings: self.settings.clone() });
        let policy = module.or(self.rules.clone().map(|rules| PolicySource::Rules(Some(rules))));
        let digest = if let Some(reference) = &self.from {
            let policy = policy.map_or_else(|| self.project().map(|project| project.policy), Ok)?;
            packer.with_policy(context.fetcher().get(context.resolve(reference)?)?, &policy)?
        } else {
            let mut project = self.project()?;
            project.policy = policy.unwrap_or(project.policy);
            let packed = packer.pack(project)?;
            context.display.clear();
            packed.notes.iter().for_each(terminal::status);
            let (bundle, size) = (&packed.bundle, bytes(packed.bytes));
            let (suites, files) = (count(bundle.suites.len(), "suite"), count(packed.files, "file"));
            terminal::status(format_args!(
                "packed {}: {suites}, {files}, {size}, in {}",
                bundle.name,
                seconds(began.elapsed())
            ));
            packed.digest
        };
        if let Some(tag) = &self.tag {
            local.record(&Area::Tags.named(tag), digest)?;
        }
        terminal::out(digest);
        Ok(Exit::Success)
    }
}
