//! NVIDIA GPUs, from NVML, which is loaded only where there is a driver.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use nvml_wrapper::{Nvml, error::NvmlError};
use rockrun_bundler::userland::{HostLibraries, is_driver_library};

use super::{Device, Gpu, Host, Surroundings, Vendor, under};

const CONTROL: &str = "/dev/nvidiactl";
const UNIFIED_MEMORY: &str = "/dev/nvidia-uvm";
const OPTIONAL: [&str; 2] = ["/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];

const DRIVER_LIBRARY: &str = "libcuda.so.1";

/// Holding NVML open also keeps the driver initialised, which shortens every test's start-up.
static NVML: OnceLock<Nvml> = OnceLock::new();

pub(super) struct Nvidia;

/// The GPU and its UUID. `None` if it is split by MIG.
fn describe(nvml: &Nvml, index: u32) -> Result<Option<(Gpu, String)>, NvmlError> {
    let device = nvml.device_by_index(index)?;
    if device.mig_mode().is_ok_and(|mode| mode.current == 1) {
        return Ok(None);
    }
    let capability = device.cuda_compute_capability()?;
    let gpu = Gpu {
        vendor: Nvidia.name().into(),
        id: format!("nvidia{}", device.minor_number()?),
        arch: format!("sm_{}{}", capability.major, capability.minor),
        name: device.name()?,
        memory: device.memory_info().map_or(0, |memory| memory.total),
        driver: nvml.sys_driver_version()?,
        firmware: device.vbios_version().unwrap_or_default(),
    };
    Ok(Some((gpu, device.uuid()?)))
}

impl Vendor for Nvidia {
    fn name(&self) -> &'static str {
        "nvidia"
    }

    fn backend(&self) -> &'static str {
        "cuda"
    }

    fn find(&self, around: &Surroundings, host: &mut Host) {
        if !under(&around.root, CONTROL).exists() || !host.can_open(CONTROL.as_ref()) {
            return;
        }
        if !under(&around.root, UNIFIED_MEMORY).exists() {
            return host.obstruct(
                format!("{UNIFIED_MEMORY} is missing, and a sandbox cannot create it"),
                "run `nvidia-modprobe -u -c 0`",
            );
        }
        let nvml = match Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init() {
            Ok(nvml) => NVML.get_or_init(|| nvml),
            Err(why) => {
                return host
                    .obstruct(format!("cannot use NVML: {why}"), "install the libraries that match the NVIDIA driver");
            }
        };
        let optional = OPTIONAL.into_iter().filter(|node| super::open_node(&around.root, node.as_ref()).is_ok());
        let shared: Vec<PathBuf> = [CONTROL, UNIFIED_MEMORY].into_iter().chain(optional).map(PathBuf::from).collect();
        let (mut devices, mut broken) = (Vec::new(), Vec::new());
        for index in 0..nvml.device_count().unwrap_or(0) {
            let (gpu, selector) = match describe(nvml, index) {
                Ok(Some(found)) => found,
                Err(NvmlError::NoPermission) => continue,
                other => {
                    broken.push(match other {
                        Err(why) => (
                            format!("NVIDIA GPU {index} does not answer: {why}"),
                            "look at `nvidia-smi` and the kernel's log",
                        ),
                        Ok(_) => (
                            format!("NVIDIA GPU {index} is split by MIG, which rockrun does not use"),
                            "run on a whole GPU",
                        ),
                    });
                    // It keeps its place, so that an allocation's numbers still mean the same GPUs.
                    Default::default()
                }
            };
            let node = Path::new("/dev").join(&gpu.id);
            if selector.is_empty() || host.can_open(&node) {
                host.probed_nodes.extend((!selector.is_empty()).then(|| node.clone()));
                let nodes = shared.iter().cloned().chain([node]).collect();
                devices.push(Device {
                    gpu,
                    nodes,
                    links: Vec::new(),
                    uuid: Some(selector.clone()),
                    selector,
                    number: 0,
                    counted: 0,
                    vendor: &Self,
                });
            }
        }
        // CUDA counts from the fastest, and among equals by bus.
        let mut fastest_first: Vec<usize> = (0..devices.len()).collect();
        if broken.is_empty() {
            fastest_first.sort_by_key(|&at| std::cmp::Reverse(devices[at].gpu.arch[3..].parse::<u32>().unwrap_or(0)));
        }
        for (number, &at) in fastest_first.iter().enumerate() {
            devices[at].number = number;
            devices[at].counted = fastest_first.len();
        }
        if let Some(list) = around.env.get("CUDA_VISIBLE_DEVICES") {
            if around.env.get("CUDA_DEVICE_ORDER").is_none_or(|order| order != "PCI_BUS_ID") {
                devices.sort_by_key(|device| device.number);
            }
            let uuids: Vec<String> = devices.iter().map(|device| device.selector.clone()).collect();
            let named = |word: &str| uuids.iter().position(|uuid| word.len() > 4 && uuid.starts_with(word));
            devices = host.allocate(devices, "CUDA_VISIBLE_DEVICES", list, named);
        }
        broken.into_iter().for_each(|(problem, fix)| host.obstruct(problem, fix));
        host.devices.extend(devices.into_iter().filter(|device| !device.selector.is_empty()));
    }

    fn fault(&self, _: &Path, device: &Device) -> Option<String> {
        match NVML.get()?.device_by_uuid(device.selector.as_str()).and_then(|device| device.performance_state()) {
            Ok(_) | Err(NvmlError::NotSupported) => None,
            Err(why) => Some(format!("NVML reports: {why}")),
        }
    }

    fn allocation_variables(&self) -> &'static [&'static str] {
        &["CUDA_VISIBLE_DEVICES"]
    }

    fn driver_files(&self, libraries: &HostLibraries) -> Vec<(String, PathBuf)> {
        driver_files(libraries)
    }

    fn driver_library(&self) -> Option<&'static str> {
        Some(DRIVER_LIBRARY)
    }
}

/// NVIDIA's libraries, which must match its kernel module, and its monitoring tool.
fn driver_files(libraries: &HostLibraries) -> Vec<(String, PathBuf)> {
    let Some(folder) =
        libraries.candidates(DRIVER_LIBRARY).find_map(|path| Some(path.canonicalize().ok()?.parent()?.to_owned()))
    else {
        return Vec::new();
    };
    let named = |entry: std::fs::DirEntry| {
        Some((entry.file_name().into_string().ok().filter(|name| is_driver_library(name))?, entry.path()))
    };
    let tool = [folder.join("../bin/nvidia-smi"), "/usr/bin/nvidia-smi".into()].into_iter().find(|path| path.is_file());
    let files = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(named)
        .chain(tool.map(|path| ("nvidia-smi".into(), path)));
    files
        .filter_map(|(name, path)| Some((name, path.canonicalize().ok()?)))
        .collect::<BTreeMap<_, _>>()
        .into_iter()
        .collect()
}
