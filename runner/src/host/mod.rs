//! The machine that tests run on: its GPUs, and what a replay needs to know of the rest.

use rockrun_bundler::{Bundle, SuiteId, userland::HostLibraries};
use rockrun_policy::sdk::arch_matches;
use rockrun_record::Gpu;
use rockrun_registry::position;
use rockrun_sandbox::{Devices, under};
mod amd;
mod facts;
mod gpu;
mod intel;
mod nvidia;
mod sysfs;

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use rockrun_bundler::Suite;
use serde::Serialize;

pub(crate) use self::{
    facts::{cores, facts},
    gpu::{arch_as_seen, assumed_gpu, backend_for},
};

/// A driver that takes longer than this to answer has hung.
const PATIENCE: Duration = Duration::from_secs(30);

/// Every vendor that rockrun knows.
const VENDORS: [&dyn Vendor; 3] = [&amd::Amd, &nvidia::Nvidia, &intel::Intel];

position! {
    /// A position among a host's devices.
    pub struct DeviceId
}

/// What decides among GPUs of several kinds.
pub(crate) struct GpuChoice<'a> {
    pub suites: &'a [SuiteId],
    /// A target or family.
    pub arch: Option<&'a str>,
}

/// What detection may look at.
#[derive(Clone, Debug)]
pub struct Surroundings {
    /// The folder that holds `sys` and `dev`.
    pub root: PathBuf,
    pub env: BTreeMap<String, String>,
}

/// A GPU that this process may use.
#[derive(Clone)]
pub struct Device {
    pub gpu: Gpu,
    /// Its device nodes, shared ones included, as absolute paths under the root.
    pub(crate) nodes: Vec<PathBuf>,
    /// Symlinks under `/dev`, with their targets.
    pub(crate) links: Vec<(PathBuf, PathBuf)>,
    /// What picks it in its runtime's variable, when every node is visible.
    selector: String,
    /// Its runtime's number for it when every node is visible, and how many GPUs the runtime then counts.
    number: usize,
    counted: usize,
    /// Names it to its runtime whatever is visible, if it has such a name.
    uuid: Option<String>,
    vendor: &'static dyn Vendor,
}

/// A maker of GPUs.
trait Vendor: Sync {
    /// As a policy's `vendor` has it.
    fn name(&self) -> &'static str;

    /// Its own runtime, as a suite's `backends` has it.
    fn backend(&self) -> &'static str;

    /// Adds its usable GPUs, and says what is wrong with the others.
    fn find(&self, around: &Surroundings, host: &mut Host);

    /// Why the device can no longer be trusted with tests.
    fn fault(&self, root: &Path, device: &Device) -> Option<String>;

    /// The variables by which a scheduler or a user hands out its GPUs. rockrun itself sets the first.
    fn allocation_variables(&self) -> &'static [&'static str];

    /// Whether an empty allocation hides all its GPUs.
    fn can_hide_all(&self) -> bool {
        true
    }

    /// Variables that a test gets unless its suite says otherwise.
    fn defaults(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// What its runtime prints before it aborts, each with what to call that.
    fn fault_messages(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// Files that must match this host's kernel module, so come from the host and not from a bundle.
    fn driver_files(&self, _libraries: &HostLibraries) -> Vec<(String, PathBuf)> {
        Vec::new()
    }

    /// The one of those whose hash a run records.
    fn driver_library(&self) -> Option<&'static str> {
        None
    }

    /// A GPU's target and features, in a process that has these variables.
    fn arch_as_seen(&self, arch: &str, _variable: &dyn Fn(&str) -> Option<String>) -> String {
        arch.into()
    }
}

pub(crate) fn is_allocation_variable(name: &str) -> bool {
    VENDORS.iter().any(|vendor| vendor.allocation_variables().contains(&name))
}

pub(crate) fn fault_messages() -> impl Iterator<Item = (&'static str, &'static str)> {
    VENDORS.into_iter().flat_map(Vendor::fault_messages).copied()
}

pub(crate) fn driver_files(libraries: &HostLibraries) -> Vec<(String, PathBuf)> {
    VENDORS.iter().flat_map(|vendor| vendor.driver_files(libraries)).collect()
}

/// Something that keeps a GPU from being used, and the way out.
#[derive(Clone, Debug, Serialize)]
pub struct Obstacle {
    pub problem: String,
    pub fix: String,
}

/// See [`Host::limit_to`].
pub(crate) struct GpuLimit {
    pub variables: Vec<(&'static str, String)>,
    /// CTest's resource id for each of the GPUs.
    pub ids: Vec<String>,
}

fn is_numbered_in_order(devices: &[&Device]) -> bool {
    devices.iter().enumerate().all(|(at, device)| device.number == at)
}

#[derive(Clone, Default)]
pub struct Host {
    pub devices: Vec<Device>,
    pub obstacles: Vec<Obstacle>,
    pub(crate) root: PathBuf,
    /// Every node that a runtime opens while it counts devices, allocated to this process or not.
    pub(crate) probed_nodes: Vec<PathBuf>,
}

/// Runs `work`, giving up on it if it blocks in a driver. The error completes "the driver …".
fn patiently<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, String> {
    let (sender, receiver) = mpsc::channel();
    let started = thread::Builder::new().spawn(move || sender.send(work()));
    started.map_err(|why| format!("cannot be asked, for lack of a thread: {why}"))?;
    receiver.recv_timeout(PATIENCE).map_err(|_| "does not answer".into())
}

impl Host {
    pub fn detect(around: &Surroundings) -> Self {
        let mut host = Self { root: around.root.clone(), ..Self::default() };
        for vendor in VENDORS {
            let (around, mut next) = (around.clone(), host.clone());
            let find = move || {
                vendor.find(&around, &mut next);
                next
            };
            match patiently(find) {
                Ok(next) => host = next,
                Err(why) => host
                    .obstruct(format!("a GPU driver {why}"), "look in the kernel's log; the machine may need a reset"),
            }
        }
        host
    }

    fn obstruct(&mut self, problem: impl Into<String>, fix: impl Into<String>) {
        self.obstacles.push(Obstacle { problem: problem.into(), fix: fix.into() });
    }

    /// Opens a node, as only that shows what a device cgroup allows.
    fn can_open(&mut self, node: &Path) -> bool {
        let Err(cause) = open_node(&self.root, node) else { return true };
        let fix = match cause.raw_os_error() {
            Some(libc::EACCES) => "join the group that owns it, usually `render` or `video`",
            Some(libc::ENOENT) => "load the driver, or pass the device into this container",
            _ => "none is needed if it belongs to another job",
        };
        self.obstruct(format!("cannot open {}: {cause}", node.display()), fix);
        false
    }

    /// Keeps the devices that `variable` lists, in its order. As in the runtimes, a word that names
    /// no device ends the list.
    fn allocate(
        &mut self,
        devices: Vec<Device>,
        variable: &str,
        list: &str,
        named: impl Fn(&str) -> Option<usize>,
    ) -> Vec<Device> {
        let mut chosen = Vec::new();
        for word in list.split(',').map(str::trim) {
            match word.parse().ok().or_else(|| named(word)).filter(|at| *at < devices.len() && !chosen.contains(at)) {
                Some(at) => chosen.push(at),
                None => break,
            }
        }
        if chosen.len() < devices.len() {
            let problem =
                format!("{variable}={list} leaves out {} of {} GPUs", devices.len() - chosen.len(), devices.len());
            self.obstruct(problem, "none is needed if that is the allocation");
        }
        chosen.into_iter().map(|at| devices[at].clone()).collect()
    }

    /// Why the device is no longer fit for tests, if it is not.
    pub(crate) fn fault(&self, device: &Device) -> Option<String> {
        let (root, device) = (self.root.clone(), device.clone());
        let check = move || {
            let closed = |node: &PathBuf| {
                open_node(&root, node).err().map(|why| format!("cannot open {}: {why}", node.display()))
            };
            device.nodes.iter().find_map(closed).or_else(|| device.vendor.fault(&root, &device))
        };
        patiently(check).unwrap_or_else(|why| Some(format!("its driver {why}")))
    }

    /// The host with GPUs of one kind, so that one policy decision holds for all of them: the kind that was asked for,
    /// then the one that most suites can use, and then the one with the most memory.
    pub(crate) fn narrowed(mut self, bundle: &Bundle, choice: &GpuChoice) -> Self {
        if self.devices.iter().any(|device| choice.admits(device)) {
            self.devices.retain(|device| choice.admits(device));
        }
        let rank = |device: &&Device| {
            let suites = choice.suites.iter().filter(|&&suite| device.can_run(&bundle.suites[suite])).count();
            (suites, device.gpu.memory)
        };
        if let Some(best) = self.devices.iter().rev().max_by_key(rank).map(|device| device.gpu.clone()) {
            self.devices.retain(|device| device.gpu.arch == best.arch && device.gpu.name == best.name);
        }
        self
    }

    /// The target of its GPUs, unless another was asked for.
    pub(crate) fn target_for(&self, choice: &GpuChoice) -> String {
        match self.devices.first() {
            Some(device) if choice.admits(device) => device.gpu.target().into(),
            _ => choice.arch.unwrap_or("none").into(),
        }
    }

    /// What a sandbox must show for a process to use these devices.
    pub(crate) fn nodes_of(&self, ids: &[DeviceId]) -> Devices {
        let mut shown = Devices { root: self.root.clone(), ..Devices::default() };
        for &id in ids {
            shown.nodes.extend_from_slice(&self.devices[id].nodes);
            shown.links.extend_from_slice(&self.devices[id].links);
        }
        if !ids.is_empty() {
            shown.probed_nodes = self.probed_nodes.clone();
        }
        shown
    }

    pub fn gpus(&self) -> Vec<Gpu> {
        self.devices.iter().map(|device| device.gpu.clone()).collect()
    }

    /// How a process that can see every GPU is kept to these.
    pub(crate) fn limit_to(&self, ids: &[DeviceId], gets_ids: bool) -> GpuLimit {
        let own: Vec<&Device> = ids.iter().map(|&id| &self.devices[id]).collect();
        let Some(first) = own.first() else {
            let hiding = VENDORS.iter().filter(|vendor| vendor.can_hide_all());
            let variables = hiding.map(|vendor| (vendor.allocation_variables()[0], String::new())).collect();
            return GpuLimit { variables, ids: Vec::new() };
        };
        // A test may use its id as a position in the runtime's variable, or put it in that variable.
        // A number serves both ways only if each listed GPU is at the position of its own number.
        let mut listed = own.clone();
        if gets_ids && !is_numbered_in_order(&own) && self.devices.len() == first.counted {
            listed = self.devices.iter().collect();
            listed.sort_by_key(|device| device.number);
        }
        let id = |device: &&Device| match &device.uuid {
            Some(uuid) if !is_numbered_in_order(&listed) => uuid.clone(),
            _ => device.number.to_string(),
        };
        let selectors: Vec<&str> = listed.iter().map(|device| device.selector.as_str()).collect();
        GpuLimit {
            variables: vec![(first.vendor.allocation_variables()[0], selectors.join(","))],
            ids: own.iter().map(id).collect(),
        }
    }
}

impl Device {
    pub(crate) fn defaults(&self) -> &'static [(&'static str, &'static str)] {
        self.vendor.defaults()
    }

    pub(crate) fn driver_library(&self) -> Option<&'static str> {
        self.vendor.driver_library()
    }

    pub(crate) fn can_run(&self, suite: &Suite) -> bool {
        gpu::can_run(&self.gpu, suite)
    }
}

impl GpuChoice<'_> {
    fn admits(&self, device: &Device) -> bool {
        self.arch.is_none_or(|arch| arch_matches(arch, &device.gpu.arch))
    }
}

fn open_node(root: &Path, node: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(under(root, node))
}
