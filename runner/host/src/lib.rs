//! The machine that tests run on: its GPUs, and what a replay needs to know of the rest.

mod amd;
mod choice;
mod detect;
mod facts;
mod gpu;
mod health;
mod intel;
mod kfd;
mod limit;
mod memory;
mod nvidia;
mod sysfs;
mod usage;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use rockrun_bundler::{Suite, userland::HostLibraries};
use rockrun_record::Gpu;
use rockrun_registry::position;
use rockrun_sandbox::ReplacedFolder;
use serde::Serialize;

pub use self::{
    choice::GpuChoice,
    facts::{cores, facts},
    gpu::{arch_as_seen, assumed_gpu, backend_for},
    memory::available_memory,
    usage::GpuUsage,
};

/// Every vendor that rockrun knows.
const VENDORS: [&dyn Vendor; 3] = [&amd::Amd, &nvidia::Nvidia, &intel::Intel];

position! {
    /// A position among a host's devices.
    pub struct DeviceId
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
    pub nodes: Vec<PathBuf>,
    /// Symlinks under `/dev`, with their targets.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// With its target, this tells which GPUs are of one kind.
    model: String,
    /// Whether it is part of the CPU's package, and has no memory of its own.
    is_integrated: bool,
    /// What picks it in its runtime's variable, when every node is visible.
    selector: String,
    /// Its runtime's number for it when every node is visible.
    number: usize,
    /// The nodes of the GPUs that its runtime counts before it, if its number is what picks it.
    earlier_nodes: Vec<PathBuf>,
    /// How many GPUs its runtime counts when every node is visible.
    runtime_count: usize,
    /// Names it to its runtime whatever is visible, if it has such a name.
    uuid: Option<String>,
    vendor: &'static dyn Vendor,
}

/// A maker of GPUs.
trait Vendor: Sync {
    /// Its name, as a policy's `vendor` spells it.
    fn name(&self) -> &'static str;

    /// Its own runtime, as a suite's `backends` spells it.
    fn backend(&self) -> &'static str;

    /// Adds its usable GPUs, and says what is wrong with the others.
    fn find(&self, surroundings: &Surroundings, host: &mut Host);

    /// Why the device can no longer be trusted with tests.
    fn fault(&self, root: &Path, device: &Device) -> Option<String>;

    /// How much of the device is in use, in all and by these processes.
    fn usage(&self, _root: &Path, device: &Device, processes: &[u32]) -> GpuUsage {
        GpuUsage {
            own_memory: usage::drm_memory(device, processes),
            ..GpuUsage::default()
        }
    }

    /// A node that all its GPUs need, and that does not open while any one of them is reset.
    fn node_shut_by_resets(&self) -> Option<&'static Path> {
        None
    }

    /// What takes the place of its list of GPUs in sysfs, for a process that has only these.
    fn sysfs_with(&self, _root: &Path, _devices: &[&Device]) -> Option<ReplacedFolder> {
        None
    }

    /// The variables by which a scheduler or a user hands out its GPUs. rockrun itself sets the
    /// first.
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

    /// Files that must match this host's kernel module, so come from the host and not from a
    /// bundle.
    fn driver_files(&self, _libraries: &HostLibraries) -> Vec<(String, PathBuf)> {
        Vec::new()
    }

    /// The driver file whose hash a run records.
    fn driver_library(&self) -> Option<&'static str> {
        None
    }

    /// A GPU's target and features, in a process that has these variables.
    fn arch_as_seen(&self, arch: &str, _variable: &dyn Fn(&str) -> Option<String>) -> String {
        arch.into()
    }
}

pub fn is_allocation_variable(name: &str) -> bool {
    VENDORS
        .iter()
        .any(|vendor| vendor.allocation_variables().contains(&name))
}

pub fn fault_messages() -> impl Iterator<Item = (&'static str, &'static str)> {
    VENDORS
        .into_iter()
        .flat_map(Vendor::fault_messages)
        .copied()
}

pub fn driver_files(libraries: &HostLibraries) -> Vec<(String, PathBuf)> {
    VENDORS
        .iter()
        .flat_map(|vendor| vendor.driver_files(libraries))
        .collect()
}

/// Something that keeps a GPU from being used, and the way out.
#[derive(Clone, Debug, Serialize)]
pub struct Obstacle {
    pub problem: String,
    pub fix: String,
}

#[derive(Clone, Default)]
pub struct Host {
    pub devices: Vec<Device>,
    pub obstacles: Vec<Obstacle>,
    pub root: PathBuf,
    /// Every node that a runtime opens while it counts devices, allocated to this process or not.
    pub probed_nodes: Vec<PathBuf>,
    outage: health::Outage,
}

impl Host {
    /// A host on which no GPU is to be used.
    pub fn without_gpus(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            ..Self::default()
        }
    }

    pub fn gpus(&self) -> Vec<Gpu> {
        self.devices
            .iter()
            .map(|device| device.gpu.clone())
            .collect()
    }
}

impl Device {
    pub fn defaults(&self) -> &'static [(&'static str, &'static str)] {
        self.vendor.defaults()
    }

    pub fn driver_library(&self) -> Option<&'static str> {
        self.vendor.driver_library()
    }

    pub fn can_run(&self, suite: &Suite) -> bool {
        gpu::can_run(&self.gpu, suite)
    }
}
