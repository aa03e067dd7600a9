//! What every command works with: the local store, the registry and the display.

use std::collections::BTreeMap;

use rockrun_record::Record;
use rockrun_registry::{
    Digest, Fetcher, IoResultExt, Signers, Store, Tag,
    remote::{self, Remote},
};
use rockrun_runner::{Error, Result, Setup, host::Surroundings};
use rockrun_sandbox::{Level, Permissions};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::{
    args::HostArgs, environment, exit::Exit, progress::Display, references, terminal,
    variables::variables,
};

pub struct App {
    pub store: Store,
    pub remote: Option<Box<dyn Remote>>,
    pub display: Display,
    signers: Option<Signers>,
}

impl App {
    pub fn new(registry: Option<&str>) -> Result<Self> {
        let store = environment::store()?;
        let remote = match registry {
            Some(address) if !address.is_empty() => {
                Some(remote::open(address, &environment::credentials())?)
            }
            _ => None,
        };
        for recovered in rockrun_record::recover(&store).unwrap_or_else(|why| vec![Err(why)]) {
            match recovered {
                Ok(run) => terminal::note(format_args!(
                    "stored the run {run}, which an earlier rockrun had left unstored"
                )),
                Err(why) => terminal::note(format_args!(
                    "cannot yet clear up after an earlier rockrun: {why}"
                )),
            }
        }
        let signers = environment::allowed_signers(&store)?;
        Ok(Self {
            store,
            remote,
            signers,
            display: Display::default(),
        })
    }

    pub fn fetcher(&self) -> Fetcher<'_> {
        Fetcher {
            store: &self.store,
            remote: self.remote.as_deref(),
            progress: &self.display,
            signers: self.signers.as_ref(),
        }
    }

    pub fn registry(&self) -> Result<&dyn Remote> {
        self.remote.as_deref().ok_or_else(|| {
            Error::input("no registry was given").hint("pass --registry, or set ROCKRUN_REGISTRY")
        })
    }

    pub fn resolve(&self, reference: &str) -> Result<Digest> {
        references::resolve(&self.fetcher(), reference)
    }

    pub fn as_tag(&self, reference: &str) -> Option<Tag> {
        references::as_tag(&self.fetcher(), reference)
    }

    pub fn record(&self, reference: &str) -> Result<(Digest, Record)> {
        let digest = self.resolve(reference)?;
        let record = Record::open(&self.fetcher(), digest);
        self.display.clear();
        match record {
            Err(why @ rockrun_record::Error::NotARun(_)) => {
                let mut error = Error::from(why);
                if let Some(hint) = references::runs_hint(&self.fetcher(), digest) {
                    error = error.hint(hint);
                }
                Err(error)
            }
            other => Ok((digest, other?)),
        }
    }

    pub fn optional_record(&self, reference: Option<&String>) -> Result<Option<(Digest, Record)>> {
        reference
            .map(|reference| self.record(reference))
            .transpose()
    }

    /// A run to learn from or compare with. On the first night, its tag does not exist yet.
    pub fn earlier_record(&self, reference: Option<&String>) -> Result<Option<(Digest, Record)>> {
        if let Some(name) = reference
            && let Some(tag) = self.as_tag(name)
            && let Err(why @ rockrun_registry::Error::Missing { .. }) = self.fetcher().history(&tag)
        {
            terminal::note(format_args!("going on with no earlier run: {why}"));
            return Ok(None);
        }
        self.optional_record(reference)
    }

    /// Once tests are running, the first signal ends them in good order. Any other ends rockrun at
    /// once.
    fn handle_signals(&self) -> Result<()> {
        let signals: &[i32] = if environment::is_under_nohup() {
            &[SIGINT, SIGTERM]
        } else {
            &[SIGINT, SIGTERM, SIGHUP]
        };
        for &signal in signals {
            let exit = Exit::CouldNotRun as i32;
            signal_hook::flag::register_conditional_shutdown(
                signal,
                exit,
                self.display.idle.clone(),
            )
            .doing(|| "handle signals")?;
            signal_hook::flag::register(signal, self.display.interrupt.clone())
                .doing(|| "handle signals")?;
        }
        Ok(())
    }

    /// Gathers what the runner needs to start processes, and installs the signal handlers.
    pub fn setup(&self, args: &HostArgs) -> Result<Setup<'_>> {
        self.handle_signals()?;
        let env: BTreeMap<String, String> = environment::variables().collect();
        let permissions = Permissions {
            level: if args.no_sandbox {
                Some(Level::None)
            } else {
                args.sandbox
            },
            mounts: args.mount.clone(),
            network: args.network,
            private: environment::private_folders(&self.store),
        };
        Ok(Setup {
            fetcher: self.fetcher(),
            variables: variables(args, &env)?,
            surroundings: Surroundings {
                root: env
                    .get("ROCKRUN_DEVICE_ROOT")
                    .map_or("/", String::as_str)
                    .into(),
                env,
            },
            permissions,
            jobs: args.jobs,
            per_gpu: args.per_gpu,
            no_gpu: args.no_gpu,
            exclude_gpus: args.exclude_gpu.clone(),
            startup_timeout: args.startup_timeout,
            under: Vec::new(),
            earlier_runs: Vec::new(),
            tag: None,
            interrupt: &self.display.interrupt,
            observer: &self.display,
        })
    }
}
