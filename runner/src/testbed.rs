//! A bundle on this host, with all that starting its processes takes. Once it is made, only what it has
//! fetched and remembers changes.

use rockrun_bundler::Base;
use rockrun_registry::Supplier;
use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
};

use rockrun_bundler::{
    Bundle, Suite, SuiteId,
    userland::{HostLibraries, Linker, TreeView, system::driver_manifests},
};
use rockrun_host as host;
use rockrun_host::{GpuChoice, Host};
use rockrun_record::{Header, HostFacts, Secrets, Source};
use rockrun_sandbox::{Limit, Sandbox, Settings, Supply, Usage};

use crate::{
    Error, Result, Setup,
    checkouts::Checkouts,
    footprints::KnownStates,
    open::OpenBundle,
    supply::{Hints, Libraries, SuiteSupply},
};

pub(crate) struct Testbed<'a> {
    pub setup: &'a Setup<'a>,
    pub open: Arc<OpenBundle>,
    /// Its GPUs are all of one kind.
    pub host: Host,
    /// The GPU target that tests are told of.
    pub target: String,
    pub sandbox: Arc<Sandbox>,
    pub checkouts: Checkouts<'a>,
    pub hints: Hints,
    pub libraries: Libraries,
    pub states: KnownStates,
    /// The paths that a note has already said to be lacking.
    pub named_paths: Mutex<BTreeSet<String>>,
    pub secrets: Secrets,
    /// The bytes of the host's memory that tests may take.
    pub memory: u64,
    /// The checker that each test process is started under, with its arguments.
    pub under: Vec<String>,
}

impl<'a> Testbed<'a> {
    /// A replay has the limits and the checker of its `recorded` run.
    pub fn new(
        setup: &'a Setup<'a>,
        open: OpenBundle,
        gpus: GpuChoice,
        recorded: Option<&Header>,
    ) -> Result<Self> {
        let (limits, under) = match recorded {
            Some(header) => (&header.host.limits[..], &header.under),
            None => (&[][..], &setup.under),
        };
        // A checker is the host's, and an image may well bring its own.
        let host_userland = !under.is_empty() && matches!(open.bundle.base, Base::Captured(_));
        let (host, supplier, sandbox) = thread::scope(|scope| {
            let reading_stamps = scope.spawn(|| Supplier::with_room(setup.fetcher));
            let detecting = scope.spawn(|| setup.detect());
            let sandbox = make_sandbox(setup, &open.bundle, limits, host_userland);
            (
                detecting.join().unwrap(),
                reading_stamps.join().unwrap(),
                sandbox,
            )
        });
        let host = host?.narrowed(&open.bundle, &gpus);
        let sandbox = Arc::new(sandbox?);
        let open = Arc::new(open);
        Ok(Self {
            setup,
            target: host.target_for(&gpus),
            host,
            checkouts: Checkouts::new(setup.fetcher, supplier?, open.clone(), sandbox.clone()),
            // A replay fetches what was recorded, and no more.
            hints: if recorded.is_some() {
                Hints::none()
            } else {
                Hints::default()
            },
            libraries: Libraries::default(),
            states: KnownStates::default(),
            named_paths: Mutex::default(),
            open,
            sandbox,
            secrets: Secrets::new(&setup.variables.passed),
            memory: host::available_memory(),
            under: under.clone(),
        })
    }

    pub fn bundle(&self) -> &Bundle {
        &self.open.bundle
    }

    pub fn suite(&self, id: SuiteId) -> &Suite {
        &self.open.bundle.suites[id]
    }

    /// How many processes run at once.
    pub fn jobs(&self) -> u32 {
        let on_gpus = self.host.devices.len() as u32 * self.setup.per_gpu.unwrap_or(1);
        self.setup
            .jobs
            .unwrap_or_else(|| host::cores().max(on_gpus))
    }

    /// Whether the suite's programs load this host's libraries, and not those of a base.
    pub fn uses_host_userland(&self, suite: SuiteId) -> Result<bool> {
        Ok(self.sandbox.prefers_host_userland() || self.checkouts.files_of(suite)?.base.is_none())
    }

    /// The header of a whole run of these suites, with no options.
    pub fn header(&self, suites: &[SuiteId]) -> Result<Header> {
        let permissions = &self.setup.permissions;
        Ok(Header {
            mounts: permissions
                .mounts
                .iter()
                .map(|mount| mount.target.display().to_string())
                .collect(),
            network: permissions.network,
            patch: self.open.patch,
            under: self.under.clone(),
            source: Source::of(self.setup.fetcher.store.registry(), self.open.digest, None)?,
            ..Header::new(
                self.open.digest,
                self.bundle().name.clone(),
                self.facts(suites)?,
            )
        })
    }

    fn facts(&self, suites: &[SuiteId]) -> Result<HostFacts> {
        let used = self.host_libraries(suites)?;
        let digests = self.setup.fetcher.store.digests_of(used.values())?;
        let libraries = used.into_keys().zip(digests).collect();
        Ok(host::facts(
            self.host.gpus(),
            self.sandbox.level(),
            self.sandbox.limits().to_vec(),
            libraries,
        ))
    }

    /// The files that these suites take from this host, by name.
    fn host_libraries(&self, suites: &[SuiteId]) -> Result<BTreeMap<String, PathBuf>> {
        let mut used = BTreeMap::new();
        for (name, path) in self.sandbox.host_files() {
            if self
                .host
                .devices
                .iter()
                .any(|device| device.driver_library() == Some(name))
            {
                used.insert(name.clone(), path.clone());
            }
        }
        let mut programs = BTreeMap::<PathBuf, (SuiteSupply, BTreeSet<&String>)>::new();
        for &suite in suites {
            if self.uses_host_userland(suite)? {
                let supply = SuiteSupply::new(self, suite)?;
                let (_, names) = programs
                    .entry(supply.files.tree.path.clone())
                    .or_insert((supply, BTreeSet::new()));
                names.insert(&self.suite(suite).command[0]);
            }
        }
        let libraries = HostLibraries::new(Vec::new());
        for (supply, names) in programs.values() {
            let checkout = &supply.files.tree;
            // A file that cannot be fetched ends the run when its process starts.
            let on_disk = Box::new(|path: &[u8]| {
                supply.supply(checkout, path, Usage::Read).ok()?;
                Some(checkout.locate(path))
            });
            let view = TreeView {
                tree: &checkout.tree,
                on_disk,
                aliases: self.bundle().aliases.clone(),
            };
            let linker = Linker::new(view, &libraries);
            for name in names {
                used.extend(linker.host_files(name));
            }
        }
        Ok(used)
    }
}

fn make_sandbox(
    setup: &Setup,
    bundle: &Bundle,
    limits: &[Limit],
    host_userland: bool,
) -> Result<Sandbox> {
    let store = setup.fetcher.store;
    if store.forbids_programs() {
        let message = format!(
            "the local store {} is on a file system that is mounted `noexec`",
            store.path().display()
        );
        return Err(Error::cannot_run(message)
            .hint("set ROCKRUN_HOME to a folder from which programs can run"));
    }
    let host_files = host::driver_files(&HostLibraries::new(setup.library_path()));
    let settings = Settings {
        host_manifests: if host_files.is_empty() {
            Vec::new()
        } else {
            driver_manifests()
        },
        permissions: setup.permissions.clone(),
        store: store.path().to_owned(),
        limits: limits.to_vec(),
        host_userland,
        aliases: bundle.aliases.clone(),
        host_files,
    };
    Ok(Sandbox::new(store.scratch("tmp")?, settings)?)
}
