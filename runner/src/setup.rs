//! What the user has settled for every command that starts tests.

use std::{collections::BTreeMap, path::PathBuf, sync::atomic::AtomicBool, time::Duration};

use rockrun_registry::{Fetcher, Store};

use crate::{
    Error, Observer, Result,
    host::{Host, Surroundings},
    sandbox::{Access, Level, Limit, Sandbox},
};

/// The variables that the user gives to tests.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    /// Stored with the run.
    pub recorded: BTreeMap<String, String>,
    /// Only their names are stored, and their values are masked in output.
    pub passed: BTreeMap<String, String>,
}

/// What the command line settles once, for every command that starts tests.
#[derive(Clone)]
pub struct Setup<'a> {
    pub fetcher: Fetcher<'a>,
    pub surroundings: Surroundings,
    pub access: Access,
    pub variables: Variables,
    /// Processes at once; by default, as many as there are cores or places on GPUs.
    pub jobs: Option<u32>,
    pub per_gpu: u32,
    pub no_gpu: bool,
    /// GPUs not to use, by id or by position.
    pub exclude_gpus: Vec<String>,
    pub startup_timeout: Duration,
    /// Set by a signal handler.
    pub interrupt: &'a AtomicBool,
    pub observer: &'a dyn Observer,
}

impl Variables {
    pub(crate) fn get(&self, name: &str) -> Option<&String> {
        self.recorded.get(name).or(self.passed.get(name))
    }
}

impl<'a> Setup<'a> {
    /// Finds the GPUs that the user allows.
    pub fn detect(&self) -> Result<Host> {
        if self.no_gpu {
            return Ok(Host { root: self.surroundings.root.clone(), ..Host::default() });
        }
        let mut around = self.surroundings.clone();
        around.env.extend(
            self.variables
                .recorded
                .iter()
                .chain(&self.variables.passed)
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        let mut host = Host::detect(&around);
        let position = |word: &String| {
            word.parse()
                .ok()
                .filter(|at| *at < host.devices.len())
                .or_else(|| host.devices.iter().position(|device| device.gpu.id == *word))
        };
        let unknown =
            |word| Error::input(format!("there is no GPU `{word}` to leave out")).hint("`rockrun host` lists them");
        let left_out = self
            .exclude_gpus
            .iter()
            .map(|word| position(word).ok_or_else(|| unknown(word)))
            .collect::<Result<Vec<usize>>>()?;
        host.devices = host
            .devices
            .into_iter()
            .enumerate()
            .filter(|(at, _)| !left_out.contains(at))
            .map(|(_, device)| device)
            .collect();
        Ok(host)
    }

    pub(crate) fn library_path(&self) -> Vec<PathBuf> {
        self.surroundings
            .env
            .get("LD_LIBRARY_PATH")
            .map(|list| std::env::split_paths(list).collect())
            .unwrap_or_default()
    }
}

/// The level that a run would get, and why namespaces are refused if they are.
pub fn probe_sandbox(store: &Store, access: Access) -> Result<(Level, Option<String>, Vec<Limit>)> {
    let scratch = store.scratch("tmp")?;
    let found =
        Sandbox::new(access, scratch.path(), &[]).map(|sandbox| (sandbox.level, sandbox.refusal, sandbox.limits));
    scratch.remove()?;
    found
}
