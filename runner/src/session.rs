//! A bundle made ready on this host: its verified trees, the GPUs, and a sandbox.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread,
};

use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_bundler::{
    ArtifactId, Base, Bundle, Module, Suite,
    userland::{HostLibraries, Linker, TreeView},
};
use rockrun_policy::{Policy, sdk::arch_matches};
use rockrun_registry::{Digest, Fetcher, IoResultExt, Pin, Scratch, Tree, TreeEntry};

use crate::{
    Error, Result, Setup, Variables,
    discover::Discovered,
    framework::Folder,
    host::{Host, HostFacts, driver_files},
    record::Run,
    sandbox::{Checkout, Level, Limit, Sandbox},
    secrets::Secrets,
};

pub struct Session<'a> {
    pub digest: Digest,
    pub bundle: Arc<Bundle>,
    pub host: Host,
    pub(crate) setup: &'a Setup<'a>,
    pub(crate) fetcher: Fetcher<'a>,
    pub(crate) variables: &'a Variables,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) sandbox: Sandbox,
    /// The GPU target that tests are told of.
    pub(crate) arch: String,
    /// Files that stand in for the bundle's.
    pub(crate) patch: Option<Digest>,
    /// Listings to use again, once someone asks for that.
    pub(crate) listings: Option<HashMap<u32, Discovered>>,
    /// By the artifacts that they are made of.
    trees: HashMap<Vec<ArtifactId>, Checkout>,
    base: Option<Checkout>,
    /// For each suite, if fixtures make it share a tree that needs more than it does.
    needs: HashMap<u32, Vec<ArtifactId>>,
    folders: AtomicU32,
    scratch: Option<Scratch>,
    _pin: Pin,
}

pub(crate) fn load_policy(fetcher: &Fetcher, module: Digest) -> Result<Policy> {
    Ok(Policy::load(&fetcher.get::<Module>(module)?.wasm, &fetcher.store.private("compiled")?)?)
}

impl<'a> Session<'a> {
    pub fn open(setup: &'a Setup<'a>, digest: Digest) -> Result<Self> {
        Self::reopen(setup, digest, &[], None)
    }

    /// As a recorded run had it.
    pub(crate) fn reopen(
        setup: &'a Setup<'a>,
        digest: Digest,
        limits: &[Limit],
        patch: Option<Digest>,
    ) -> Result<Self> {
        let fetcher = setup.fetcher;
        let pin = fetcher.store.pin([digest].into_iter().chain(patch))?;
        let object = fetcher.object(digest)?;
        if !object.is::<Bundle>() {
            let hint = if object.is::<Run>() {
                "it is a run: try `rockrun replay`"
            } else {
                "`rockrun show` lists the bundles in the local store"
            };
            return Err(Error::input(format!("{} is not a bundle", digest.short())).hint(hint));
        }
        fetcher.require_signature(digest)?;
        let bundle: Arc<Bundle> = Arc::new(object.decode()?);
        let scratch = fetcher.store.scratch("tmp")?;
        let (host, sandbox) = thread::scope(|scope| {
            let host = scope.spawn(|| setup.detect());
            let sandbox = Sandbox::new(setup.access.clone(), scratch.path(), limits);
            (host.join().unwrap(), sandbox)
        });
        let (host, mut sandbox) = (host?, sandbox?);
        if fetcher.store.forbids_programs() {
            let message = format!(
                "the local store {} is on a file system that is mounted `noexec`",
                fetcher.store.path().display()
            );
            return Err(Error::cannot_run(message).hint("set ROCKRUN_HOME to a folder from which programs can run"));
        }
        (sandbox.aliases, sandbox.device_root, sandbox.probed_nodes) =
            (bundle.aliases.clone(), host.root.clone(), host.probed_nodes.clone());
        sandbox.driver = driver_files(&HostLibraries::new(setup.library_path()));

        let workspaces = crate::plan::Order::new(&bundle.suites).workspace;
        let mut shared = HashMap::<u32, std::collections::BTreeSet<ArtifactId>>::default();
        for (suite, workspace) in
            bundle.suites.iter().zip(&workspaces).filter_map(|(suite, workspace)| Some((suite, (*workspace)?)))
        {
            shared.entry(workspace).or_default().extend(&suite.needs);
        }
        let needs = workspaces
            .iter()
            .zip(0..)
            .filter_map(|(workspace, at)| Some((at, shared[&(*workspace)?].iter().copied().collect())))
            .collect();
        Ok(Self {
            digest,
            bundle,
            host,
            setup,
            fetcher,
            variables: &setup.variables,
            secrets: Arc::new(Secrets::new(&setup.variables.passed)),
            sandbox,
            patch,
            listings: None,
            arch: String::new(),
            trees: HashMap::default(),
            base: None,
            needs,
            folders: AtomicU32::new(0),
            scratch: Some(scratch),
            _pin: pin,
        })
    }

    pub(crate) fn choose_gpus(&mut self, suites: &[&Suite], arch: Option<&str>) {
        let fits = |device: &crate::host::Device| arch.is_none_or(|arch| arch_matches(arch, &device.gpu.arch));
        if self.host.devices.iter().any(fits) {
            self.host.devices.retain(fits);
        }
        self.host.keep_one_kind(suites);
        let own = self.host.devices.first().filter(|device| fits(device)).map(|device| device.gpu.target());
        self.arch = own.or(arch).unwrap_or("none").into();
    }

    pub(crate) fn remember_listings(&mut self) {
        self.listings.get_or_insert_default();
    }

    pub fn jobs(&self) -> u32 {
        let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        self.setup.jobs.unwrap_or(cores.max(self.host.devices.len() as u32 * self.setup.per_gpu))
    }

    pub(crate) fn interrupted(&self) -> bool {
        self.setup.interrupt.load(Ordering::Relaxed)
    }

    fn needs_of(&self, suite: u32) -> &Vec<ArtifactId> {
        self.needs.get(&suite).unwrap_or(&self.bundle.suites[suite as usize].needs)
    }

    /// Fetches and verifies what these suites need, and no more.
    pub(crate) fn load(&mut self, suites: impl IntoIterator<Item = u32>) -> Result<()> {
        if !["", std::env::consts::ARCH].contains(&self.bundle.machine.as_str()) {
            return Err(Error::cannot_run(format!(
                "the bundle is built for {}, and this host is {}",
                self.bundle.machine,
                std::env::consts::ARCH
            )));
        }
        for suite in suites {
            if !self.trees.contains_key(self.needs_of(suite)) {
                let needs = self.needs_of(suite).clone();
                let checkout =
                    self.check_out(needs.iter().map(|&at| self.bundle.artifacts[at].tree).collect(), "tree")?;
                self.trees.insert(needs, checkout);
            }
            if let Some(base) = self
                .bundle
                .base
                .tree()
                .filter(|_| self.base.is_none() && !self.bundle.suites[suite as usize].host_userland)
            {
                if matches!(self.bundle.base, Base::Image { .. }) && self.sandbox.level != Level::Namespaces {
                    return Err(self.sandbox.needs_namespaces("a base image"));
                }
                self.base = Some(self.check_out(vec![base], "base")?);
            }
        }
        Ok(())
    }

    /// `part` is the folder of the patch that applies.
    fn check_out(&self, mut layers: Vec<Digest>, part: &str) -> Result<Checkout> {
        let mut trees = layers.par_iter().map(|&layer| self.fetcher.get(layer)).collect::<Result<Vec<Tree>, _>>()?;
        let mut tree = if trees.len() == 1 { trees.remove(0) } else { Tree::merge(&trees)? };
        if let Some(digest) = self.patch {
            let patch: Tree = self.fetcher.get(digest)?;
            let moved =
                |entry: &TreeEntry| TreeEntry { path: entry.path[part.len() + 1..].into(), node: entry.node.clone() };
            let patch = Tree::new(patch.under(part.as_bytes()).iter().map(moved).collect())?;
            let kept = tree.entries().iter().filter(|entry| patch.get(&entry.path).is_none());
            tree = Tree::new(kept.chain(patch.entries()).cloned().collect())?;
            layers.push(digest);
        }
        let tree = Arc::new(tree);
        let (path, anticipated) = thread::scope(|scope| {
            let anticipating = scope.spawn(|| self.sandbox.anticipate(&tree));
            (self.fetcher.checkout(&tree, &layers), anticipating.join().unwrap())
        });
        anticipated.doing(|| "prepare the sandbox")?;
        Ok(Checkout { tree, path: path? })
    }

    /// The tree of a suite that has been loaded, and its base unless that is the host's.
    pub(crate) fn files_of(&self, suite: u32) -> (&Checkout, Option<&Checkout>) {
        (
            &self.trees[self.needs_of(suite)],
            self.base.as_ref().filter(|_| !self.bundle.suites[suite as usize].host_userland),
        )
    }

    /// A new folder for one process.
    pub(crate) fn folder(&self) -> Result<Folder> {
        let scratch = self.scratch.as_ref().expect("it lives as long as the session").path();
        let path = scratch.join(format!("{:08}", self.folders.fetch_add(1, Ordering::Relaxed)));
        std::fs::create_dir_all(path.join("io")).doing(|| format!("create {}", path.display()))?;
        Ok(Folder(path))
    }

    /// This host, with the hashes of the libraries that these suites take from it.
    pub(crate) fn facts(&self, suites: &[u32]) -> Result<HostFacts> {
        let (host, mut used) = (HostLibraries::new(Vec::new()), BTreeMap::new());
        let has_cuda = self.host.devices.iter().any(|device| device.gpu.vendor == "nvidia");
        used.extend(self.sandbox.driver.iter().filter(|(name, _)| has_cuda && name == "libcuda.so.1").cloned());
        let mut programs = BTreeMap::<&Vec<ArtifactId>, (u32, std::collections::BTreeSet<&String>)>::new();
        for &suite in
            suites.iter().filter(|&&suite| self.sandbox.level != Level::Namespaces || self.files_of(suite).1.is_none())
        {
            programs
                .entry(self.needs_of(suite))
                .or_insert((suite, Default::default()))
                .1
                .insert(&self.bundle.suites[suite as usize].command[0]);
        }
        for (suite, programs) in programs.into_values() {
            let checkout = self.files_of(suite).0;
            let on_disk = |path: &[u8]| Some(checkout.path.join(bstr::ByteSlice::to_path(path).ok()?));
            let linker = Linker::new(
                TreeView { tree: &checkout.tree, on_disk: Box::new(on_disk), aliases: self.bundle.aliases.clone() },
                &host,
            );
            used.extend(programs.into_iter().flat_map(|program| linker.host_files(program)));
        }
        let libraries = used.keys().cloned().zip(self.fetcher.store.digests_of(used.values())?).collect();
        Ok(HostFacts::here(self.host.gpus(), self.sandbox.level, self.sandbox.limits.clone(), libraries))
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // What this fails to remove, a later command will.
        let _ = self.scratch.take().map(Scratch::remove);
    }
}
