//! `rockrun pack` and `init`.

use std::{
    io::Write,
    path::{Path, PathBuf},
    time::Instant,
};

use clap::Args;
use rockrun_bundler::{BaseSource, Packed, Packer, PolicySource, Project};
use rockrun_record::Source;
use rockrun_registry::{
    Digest, Tag,
    remote::{Credentials, Remote},
};
use rockrun_runner::{Error, Result};

use crate::{
    app::App,
    args, environment,
    exit::Exit,
    source::{self, SourceArgs},
    terminal::{self, bytes, count, seconds},
};

const CONFIG: &str = "rockrun.toml";

#[derive(Args)]
#[command(after_help = "Examples:
  rockrun pack                                     what ./rockrun.toml describes
  rockrun pack build --tag nightly                 a CMake build tree, with its CTest files
  rockrun pack therock-dist-tests.tar.gz           an install tree, from an archive or a URL
  rockrun pack --from nightly --rules rules.toml   the same artifacts under new rules")]
pub struct Pack {
    /// A rockrun.toml; or folders and archives, whose tests are then found [default:
    /// ./rockrun.toml]
    #[arg(value_name = "INPUT")]
    inputs: Vec<String>,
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
    #[arg(long, value_name = "REF", conflicts_with_all = ["base", "config", "run_discovery"])]
    from: Option<String>,
    /// The userland that tests see: captured, minimal, host, an image or a root file system
    /// [default: the project's, or $ROCKRUN_BASE, or captured]
    #[arg(long)]
    base: Option<String>,
    #[command(flatten)]
    ctest: CtestArgs,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(Args)]
#[command(after_help = "Example:
  rockrun init build src   write it, to edit before the next `rockrun pack`")]
pub struct Init {
    /// Folders and archives
    #[arg(value_name = "INPUT", default_value = ".")]
    inputs: Vec<String>,
    #[command(flatten)]
    ctest: CtestArgs,
}

#[derive(Args, Default)]
struct CtestArgs {
    /// The configuration of a multi-configuration CMake build
    #[arg(short = 'C', long, value_name = "NAME")]
    config: Option<String>,
    /// Let CTest's scripts run programs to find their tests
    #[arg(long)]
    run_discovery: bool,
}

impl CtestArgs {
    fn packer<'a>(&self, app: &'a App, access: &'a Credentials) -> Packer<'a> {
        Packer {
            store: &app.store,
            progress: &app.display,
            access,
            search_path: environment::paths("PATH"),
            library_path: environment::paths("LD_LIBRARY_PATH"),
            private: environment::private_folders(&app.store),
            configuration: self.config.clone(),
            run_discovery: self.run_discovery,
        }
    }

    fn pack(&self, app: &App, mut project: Project) -> Result<Packed> {
        let began = Instant::now();
        if project.base.is_none()
            && let Some(name) = environment::variable("ROCKRUN_BASE")
        {
            project.base = Some(BaseSource::parse(&name, Path::new(""))?);
        }
        let packed = self
            .packer(app, &environment::credentials())
            .pack(project)?;
        app.display.clear();
        for note in &packed.notes {
            terminal::status(note);
        }
        let names: std::collections::BTreeSet<_> = packed
            .bundle
            .suites
            .iter()
            .filter(|suite| !suite.is_standby)
            .map(|suite| &suite.name)
            .collect();
        let suites = count(names.len(), "suite");
        let files = count(packed.files, "file");
        terminal::status(format_args!(
            "packed {}: {suites}, {files}, {}, in {}",
            packed.bundle.name,
            bytes(packed.bytes),
            seconds(began.elapsed())
        ));
        Ok(packed)
    }
}

/// Packs a folder to be run here and now, with the host's userland unless its project names a base.
pub fn pack_folder(app: &App, folder: &str) -> Result<Digest> {
    let _not_collected = app.store.registry().hold()?;
    let mut project = project_of(&[folder.to_owned()])?;
    if project.base.is_none() {
        project.base = Some(BaseSource::parse("host", Path::new(""))?);
    }
    let source = source::detect(&project.source_folders());
    let digest = CtestArgs::default().pack(app, project)?.digest;
    source.note(&app.store, digest)?;
    Ok(digest)
}

fn project_of(inputs: &[String]) -> Result<Project> {
    Ok(match inputs {
        [] if !Path::new(CONFIG).exists() => {
            return Err(Error::input("there is no rockrun.toml here")
                .hint("name what to pack, as in `rockrun pack build`"));
        }
        [] => Project::read(CONFIG.as_ref()),
        [file] if file.to_ascii_lowercase().ends_with(".toml") => Project::read(file.as_ref()),
        [folder] if Path::new(folder).join(CONFIG).is_file() => {
            Project::read(&Path::new(folder).join(CONFIG))
        }
        inputs => Project::infer(inputs),
    }?)
}

impl Pack {
    /// The policy that `--from` applies. An input can only say what that is, since no artifact is
    /// read.
    fn policy_for_repacking(&self, from_options: Option<PolicySource>) -> Result<PolicySource> {
        let is_project = |input: &str| {
            input.to_ascii_lowercase().ends_with(".toml") || Path::new(input).join(CONFIG).is_file()
        };
        let policy = match (from_options, &self.inputs[..]) {
            (Some(policy), []) => policy,
            (None, [rules]) if rules.ends_with("rules.toml") => {
                PolicySource::Rules(Some(rules.into()))
            }
            (None, []) if !Path::new(CONFIG).exists() => PolicySource::Rules(None),
            (None, []) => project_of(&self.inputs)?.policy,
            (None, [project]) if is_project(project) => project_of(&self.inputs)?.policy,
            _ => {
                let message = format!(
                    "--from changes only the policy, so it cannot pack {}",
                    self.inputs.join(" ")
                );
                return Err(Error::input(message).hint("leave --from out to pack new files"));
            }
        };
        if matches!(policy, PolicySource::Rules(None)) {
            return Err(Error::input("--from needs a policy, and none is named")
                .hint("give --rules or --module; an empty rules file removes every rule"));
        }
        Ok(policy)
    }

    pub fn run(self, app: &App) -> Result<Exit> {
        let local: &dyn Remote = app.store.registry();
        let _not_collected = local.hold()?;
        let policy = match (&self.module, &self.rules) {
            (Some(module), _) => Some(PolicySource::Module {
                module: module.clone(),
                settings: self.settings.clone(),
            }),
            (None, Some(rules)) => Some(PolicySource::Rules(Some(rules.clone()))),
            (None, None) => None,
        };
        let source;
        let digest = if let Some(reference) = &self.from {
            let policy = self.policy_for_repacking(policy)?;
            let object = app.fetcher().object(app.resolve(reference)?)?;
            if !object.is::<rockrun_bundler::Bundle>() {
                return Err(Error::input(format!("{reference} is not a bundle")));
            }
            source = Source::fetch(&app.fetcher(), object.digest(), None)?.unwrap_or_default();
            let bundle = object.decode()?;
            self.ctest
                .packer(app, &environment::credentials())
                .with_policy(bundle, &policy)?
        } else {
            let mut project = project_of(&self.inputs)?;
            project.policy = policy.unwrap_or(project.policy);
            if let Some(name) = &self.base {
                project.base = Some(BaseSource::parse(name, Path::new(""))?);
            }
            source = source::detect(&project.source_folders());
            self.ctest.pack(app, project)?.digest
        };
        self.source.applied_to(source).note(&app.store, digest)?;
        if let Some(tag) = &self.tag {
            app.store.tag_packed(tag, digest)?;
        }
        terminal::out(digest);
        Ok(Exit::Success)
    }
}

impl Init {
    pub fn run(self, app: &App) -> Result<Exit> {
        if Path::new(CONFIG).exists() {
            return Err(Error::input("there is already a rockrun.toml here"));
        }
        let _not_collected = app.store.registry().hold()?;
        let text = self
            .ctest
            .pack(app, Project::infer(&self.inputs)?)?
            .inferred
            .unwrap_or_default();
        let written =
            std::fs::File::create_new(CONFIG).and_then(|mut file| file.write_all(text.as_bytes()));
        written.map_err(|why| Error::input(format!("cannot write {CONFIG}: {why}")))?;
        terminal::status(format_args!("wrote {CONFIG}"));
        Ok(Exit::Success)
    }
}
