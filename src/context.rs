//! Reads the environment once, and hands the libraries what they need of it.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
};

use rockrun_record::Record;
use rockrun_registry::{
    Area, Digest, Fetcher, IoResultExt, Signers, Store, Tag,
    remote::{
        Credentials, Remote, {self},
    },
};
use rockrun_runner::{Error, Result, Setup, host::Surroundings};
use rockrun_sandbox::{Level, Permissions};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::{
    args::HostArgs,
    progress::Display,
    terminal,
    variables::{TOKENS, variables},
};

pub struct Context {
    pub store: Store,
    pub remote: Option<Box<dyn Remote>>,
    pub display: Display,
    signers: Option<Signers>,
    interrupt: Arc<AtomicBool>,
}

/// A variable's value, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The variables that are text.
fn environment() -> impl Iterator<Item = (String, String)> {
    env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}

pub fn paths(name: &str) -> Vec<PathBuf> {
    env::var_os(name)
        .map(|list| env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect())
        .unwrap_or_default()
}

pub fn access() -> Credentials {
    let [token, read_token] = TOKENS.map(|name| variable(name).map(|token| token.trim().to_owned()));

    let login = |host: &str| match docker_credential::get_credential(host)
        .or_else(|_| docker_credential::get_podman_credential(host))
    {
        Ok(docker_credential::DockerCredential::UsernamePassword(user, password)) => Some((user, password)),
        _ => None,
    };
    Credentials {
        token,
        read_token,
        aws: environment().filter(|(name, _)| name.starts_with("AWS_")).collect(),
        login: Some(login),
    }
}

/// The data folder and not the cache folder, since it may hold the only copy of a run.
fn home() -> Result<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let data = || set("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(".local/share")));
    let found = set("ROCKRUN_HOME").or_else(|| Some(data()?.join("rockrun")));
    found.ok_or_else(|| Error::input("there is no home folder for the local store").hint("set ROCKRUN_HOME"))
}

/// Whether rockrun was started with SIGHUP ignored.
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|signals| signals & 1 << (SIGHUP - 1) != 0)
}

impl Context {
    pub fn new(registry: Option<&str>) -> Result<Self> {
        let store = Store::open(&home()?)?;
        let remote = registry
            .filter(|address| !address.is_empty())
            .map(|address| remote::open(address, &access()))
            .transpose()?;
        for recovered in rockrun_record::recover(&store).unwrap_or_else(|why| vec![Err(why)]) {
            match recovered {
                Ok(run) => {
                    terminal::note(format_args!("stored the run {run}, which an earlier rockrun had left unstored"))
                }
                Err(why) => terminal::note(format_args!("cannot yet clear up after an earlier rockrun: {why}")),
            }
        }
        let usual = [store.path().join("allowed_signers"), "/etc/rockrun/allowed_signers".into()]
            .into_iter()
            .find(|path| path.symlink_metadata().is_ok());
        let signers = variable("ROCKRUN_ALLOWED_SIGNERS")
            .map(PathBuf::from)
            .or(usual)
            .map(|path| Signers::read(&path))
            .transpose()?;
        Ok(Self { store, remote, signers, display: Display::default(), interrupt: Arc::default() })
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
        self.remote
            .as_deref()
            .ok_or_else(|| Error::input("no registry was given").hint("pass --registry, or set ROCKRUN_REGISTRY"))
    }

    pub fn resolve(&self, reference: &str) -> Result<Digest> {
        let digest = self.fetcher().resolve(reference).map_err(|error| {
            let advice =
                matches!(error, rockrun_registry::Error::Missing { .. }).then(|| self.meant_by(reference)).flatten();
            let error = Error::from(error);
            Error { hint: advice.or(error.hint), ..error }
        })?;
        if let (Ok(tag), Some(remote)) = (reference.parse::<Tag>(), self.remote.as_deref()) {
            let key = Area::Tags.named(&tag);
            let local = (self.store.registry() as &dyn Remote).history(&key)?.pop().map(|entry| entry.digest);
            if local == Some(digest) {
                match remote.history(&key)?.pop() {
                    Some(published) if published.digest == digest => {}
                    Some(_) => terminal::note(format_args!(
                        "using the `{tag}` that was packed here, which is newer than the registry's"
                    )),
                    None => terminal::note(format_args!("using the `{tag}` that was packed here; {remote} has none")),
                }
            } else if let Some(local) = local
                && !remote.has(&Area::Objects.key(local))?
            {
                let short = local.short();
                terminal::note(format_args!(
                    "using the registry's `{tag}`, which is newer; the local one, {short}, is not pushed"
                ));
            }
        }
        Ok(digest)
    }

    /// What a name that is no tag may have been meant for.
    fn meant_by(&self, name: &str) -> Option<String> {
        let names = |area| self.fetcher().sources().flat_map(move |source| source.list(area, "").unwrap_or_default());
        if names(Area::Groups).any(|group| group.key.name() == name) {
            return Some(format!("that is a group: `rockrun merge --group {name}` makes a run of it"));
        }
        let tag = names(Area::Tags).find(|tag| crate::cli::is_close(tag.key.name(), name))?;
        Some(format!("did you mean `{}`?", tag.key.name()))
    }

    pub fn record(&self, reference: &str) -> Result<(Digest, Record)> {
        let digest = self.resolve(reference)?;
        let record = Record::open(&self.fetcher(), digest);
        self.display.clear();
        Ok((digest, record?))
    }

    pub fn optional_record(&self, reference: Option<&String>) -> Result<Option<(Digest, Record)>> {
        reference.map(|reference| self.record(reference)).transpose()
    }

    /// A run to learn from or compare with. On the first night, its tag does not exist yet.
    pub fn earlier_record(&self, reference: Option<&String>) -> Result<Option<(Digest, Record)>> {
        let history = reference.and_then(|name| name.parse().ok()).map(|tag| self.fetcher().history(&tag));
        if let Some(Err(why @ rockrun_registry::Error::Missing { .. })) = history {
            terminal::note(format_args!("going on with no earlier run: {why}"));
            return Ok(None);
        }
        self.optional_record(reference)
    }

    /// Once tests are running, the first signal ends them in good order. Any other ends rockrun at once.
    pub fn setup(&self, args: &HostArgs) -> Result<Setup<'_>> {
        let signals: &[i32] = if is_under_nohup() { &[SIGINT, SIGTERM] } else { &[SIGINT, SIGTERM, SIGHUP] };
        for &signal in signals {
            let exit = crate::exit::Exit::CouldNotRun as i32;
            let handled = signal_hook::flag::register_conditional_shutdown(signal, exit, self.display.idle.clone());
            handled
                .and_then(|_| signal_hook::flag::register(signal, self.interrupt.clone()))
                .doing(|| "handle signals")?;
        }
        let env: BTreeMap<String, String> = environment().collect();
        let private = [env::home_dir(), Some(self.store.path().to_owned())]
            .into_iter()
            .flatten()
            .filter_map(|path| path.canonicalize().ok());
        let permissions = Permissions {
            level: if args.no_sandbox { Some(Level::None) } else { args.sandbox },
            mounts: args.mount.clone(),
            network: args.network,
            // A service's home may be `/` or a system folder, which cannot be hidden.
            private: private
                .filter(|path| !["/", "/usr", "/usr/bin", "/usr/sbin"].iter().any(|system| path == Path::new(system)))
                .collect(),
        };
        Ok(Setup {
            fetcher: self.fetcher(),
            variables: variables(args, &env)?,
            surroundings: Surroundings { root: env.get("ROCKRUN_DEVICE_ROOT").map_or("/", String::as_str).into(), env },
            permissions,
            jobs: args.jobs,
            per_gpu: args.per_gpu,
            no_gpu: args.no_gpu,
            exclude_gpus: args.exclude_gpu.clone(),
            startup_timeout: args.startup_timeout,
            interrupt: &self.interrupt,
            observer: &self.display,
        })
    }
}
