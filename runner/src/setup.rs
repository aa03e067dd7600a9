//! What the user has settled for every command that starts tests.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use rockrun_host::{Host, Surroundings};
use rockrun_record::{Event, Record};
use rockrun_registry::{Digest, Fetcher, Tag};
use rockrun_sandbox::{Permissions, Sandbox, Settings};

use crate::{Error, Result};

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
    pub permissions: Permissions,
    pub variables: Variables,
    /// Processes at once; by default, as many as there are cores or places on GPUs.
    pub jobs: Option<u32>,
    /// Processes that share a GPU; by default, as many as are known to fit.
    pub per_gpu: Option<u32>,
    pub no_gpu: bool,
    /// GPUs not to use, by id or by position.
    pub exclude_gpus: Vec<String>,
    pub startup_timeout: Duration,
    /// The checker that each test process is started under, with its arguments.
    pub under: Vec<String>,
    /// Runs whose footprints show what to fetch ahead. With none, the registry's runs of the bundle
    /// do, or else those of the earlier bundles of `tag`.
    pub earlier_runs: Vec<Digest>,
    pub tag: Option<Tag>,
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
            return Ok(Host::without_gpus(&self.surroundings.root));
        }
        let mut around = self.surroundings.clone();
        around.env.extend(self.variables.recorded.clone());
        around.env.extend(self.variables.passed.clone());
        let mut host = Host::detect(&around);

        let mut left_out = Vec::new();
        for word in &self.exclude_gpus {
            let by_number = word
                .parse()
                .ok()
                .and_then(|number: usize| host.devices.get(number));
            let Some(device) =
                by_number.or_else(|| host.devices.iter().find(|device| device.gpu.id == *word))
            else {
                return Err(
                    Error::input(format!("there is no GPU `{word}` to leave out"))
                        .hint("`rockrun host` lists them"),
                );
            };
            left_out.push(device.gpu.id.clone());
        }
        host.devices
            .retain(|device| !left_out.contains(&device.gpu.id));
        Ok(host)
    }

    /// A sandbox at the level that a run would get.
    pub fn probe_sandbox(&self) -> Result<Sandbox> {
        let settings = Settings {
            permissions: self.permissions.clone(),
            ..Settings::default()
        };
        Ok(Sandbox::new(self.fetcher.store.scratch("tmp")?, settings)?)
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.interrupt.load(Ordering::Relaxed)
    }

    pub(crate) fn library_path(&self) -> Vec<PathBuf> {
        self.surroundings
            .env
            .get("LD_LIBRARY_PATH")
            .map(|list| std::env::split_paths(list).collect())
            .unwrap_or_default()
    }
}

/// Watches a run. The library itself prints nothing.
pub trait Observer: Sync {
    /// This many suites are about to be listed.
    fn listing(&self, _suites: usize) {}

    /// The plan is fixed, and this many cases are to run.
    fn begin(&self, _record: &Record, _cases: u64) {}

    /// These are about to be added to the record.
    fn events(&self, _record: &Record, _events: &[Event]) {}

    fn wants_output(&self) -> bool {
        false
    }

    /// Lines that a process of this suite has just printed.
    fn output(&self, _suite: &str, _lines: &str) {}

    fn end(&self) {}
}

/// Watches nothing.
pub struct Quiet;

impl Observer for Quiet {}
