//! NVIDIA GPUs, from NVML, which is loaded only where there is a driver.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use nvml_wrapper::{
    Nvml, enums::device::UsedGpuMemory, error::NvmlError, struct_wrappers::device::PciInfo,
};
use rockrun_bundler::userland::{HostLibraries, is_driver_library};
use rockrun_sandbox::under;

use super::{Device, Gpu, GpuUsage, Host, Obstacle, Surroundings, Vendor, detect::open_node};

const CONTROL: &str = "/dev/nvidiactl";
const UNIFIED_MEMORY: &str = "/dev/nvidia-uvm";
const OPTIONAL: [&str; 2] = ["/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];

const DRIVER_LIBRARY: &str = "libcuda.so.1";

/// Holding NVML open also keeps the driver initialised, which shortens every test's start-up.
static NVML: OnceLock<Nvml> = OnceLock::new();

pub(super) struct Nvidia;

/// A GPU that CUDA counts.
enum Card {
    Usable(Gpu),
    /// It keeps its place, so that an allocation's numbers still mean the same GPUs.
    Unusable(Obstacle),
}

fn describe(nvml: &Nvml, index: u32) -> Result<Card, NvmlError> {
    let device = nvml.device_by_index(index)?;
    if device.mig_mode().is_ok_and(|mode| mode.current == 1) {
        return Ok(Card::Unusable(Obstacle {
            problem: format!("NVIDIA GPU {index} is split by MIG, which rockrun does not use"),
            fix: "run on a whole GPU".into(),
        }));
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
        unique_id: device.uuid()?,
        pci_address: device.pci_info().map(pci_address).unwrap_or_default(),
    };
    Ok(Card::Usable(gpu))
}

/// The address as Linux spells it. NVML has capitals, and eight digits for the domain.
fn pci_address(pci: PciInfo) -> String {
    let (_, function) = pci.bus_id.rsplit_once('.').unwrap_or(("", "0"));
    format!(
        "{:04x}:{:02x}:{:02x}.{function}",
        pci.domain, pci.bus, pci.device
    )
}

/// Loads NVML, if there is a driver that tests can use.
fn load_nvml(root: &Path, host: &mut Host) -> Option<&'static Nvml> {
    if !under(root, CONTROL).exists() || !host.can_open(CONTROL.as_ref()) {
        return None;
    }
    if !under(root, UNIFIED_MEMORY).exists() {
        host.obstruct(
            format!("{UNIFIED_MEMORY} is missing, and a sandbox cannot create it"),
            "run `nvidia-modprobe -u -c 0`",
        );
        return None;
    }
    match Nvml::builder()
        .lib_path("libnvidia-ml.so.1".as_ref())
        .init()
    {
        Ok(nvml) => Some(NVML.get_or_init(|| nvml)),
        Err(why) => {
            host.obstruct(
                format!("cannot use NVML: {why}"),
                "install the libraries that match the NVIDIA driver",
            );
            None
        }
    }
}

fn node_of(gpu: &Gpu) -> PathBuf {
    Path::new("/dev").join(&gpu.id)
}

/// The nodes that a process needs whichever GPU it uses.
fn shared_nodes(root: &Path) -> Vec<PathBuf> {
    let optional = OPTIONAL
        .into_iter()
        .filter(|node| open_node(root, node.as_ref()).is_ok());
    [CONTROL, UNIFIED_MEMORY]
        .into_iter()
        .chain(optional)
        .map(PathBuf::from)
        .collect()
}

/// The GPUs that this process is not kept from, in the order of their buses.
fn open_cards(nvml: &Nvml, host: &mut Host) -> Vec<Card> {
    let mut cards = Vec::new();
    for index in 0..nvml.device_count().unwrap_or(0) {
        let card = match describe(nvml, index) {
            Ok(card) => card,
            Err(NvmlError::NoPermission) => continue,
            Err(why) => Card::Unusable(Obstacle {
                problem: format!("NVIDIA GPU {index} does not answer: {why}"),
                fix: "look at `nvidia-smi` and the kernel's log".into(),
            }),
        };
        if let Card::Usable(gpu) = &card {
            let node = node_of(gpu);
            if !host.can_open(&node) {
                continue;
            }
            host.probed_nodes.push(node);
        }
        cards.push(card);
    }
    cards
}

/// The cards' positions as CUDA counts them: from the fastest, and among equals by bus.
fn cuda_order(cards: &[Card]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..cards.len()).collect();
    let mut capabilities = Vec::new();
    for card in cards {
        // The speed of an unusable card is not known, so the order of the buses has to do.
        let Card::Usable(gpu) = card else {
            return order;
        };
        capabilities.push(gpu.arch["sm_".len()..].parse::<u32>().unwrap_or(0));
    }
    order.sort_by_key(|&at| Reverse(capabilities[at]));
    order
}

/// The positions of the cards that `CUDA_VISIBLE_DEVICES` leaves to this process.
fn allocated(
    cards: &[Card],
    cuda_order: &[usize],
    surroundings: &Surroundings,
    host: &mut Host,
) -> Vec<usize> {
    let bus_order: Vec<usize> = (0..cards.len()).collect();
    let Some(list) = surroundings.env.get("CUDA_VISIBLE_DEVICES") else {
        return bus_order;
    };
    let counts_by_bus = surroundings
        .env
        .get("CUDA_DEVICE_ORDER")
        .is_some_and(|order| order == "PCI_BUS_ID");
    let order = if counts_by_bus {
        &bus_order
    } else {
        cuda_order
    };
    let position_by_uuid = |word: &str| {
        if word.len() <= "GPU-".len() {
            return None;
        }
        order.iter().position(
            |&at| matches!(&cards[at], Card::Usable(gpu) if gpu.unique_id.starts_with(word)),
        )
    };
    host.allocate(
        order.to_vec(),
        "CUDA_VISIBLE_DEVICES",
        list,
        position_by_uuid,
    )
}

impl Vendor for Nvidia {
    fn name(&self) -> &'static str {
        "nvidia"
    }

    fn backend(&self) -> &'static str {
        "cuda"
    }

    fn find(&self, surroundings: &Surroundings, host: &mut Host) {
        let Some(nvml) = load_nvml(&surroundings.root, host) else {
            return;
        };
        let cards = open_cards(nvml, host);
        let cuda_order = cuda_order(&cards);
        let shared_nodes = shared_nodes(&surroundings.root);
        for at in allocated(&cards, &cuda_order, surroundings, host) {
            let Card::Usable(gpu) = &cards[at] else {
                continue;
            };
            let mut nodes = shared_nodes.clone();
            nodes.push(node_of(gpu));
            host.devices.push(Device {
                gpu: gpu.clone(),
                nodes,
                links: Vec::new(),
                model: gpu.name.clone(),
                is_integrated: false,
                selector: gpu.unique_id.clone(),
                number: cuda_order
                    .iter()
                    .position(|&other| other == at)
                    .expect("the order has every card"),
                earlier_nodes: Vec::new(),
                runtime_count: cards.len(),
                uuid: Some(gpu.unique_id.clone()),
                vendor: &Self,
            });
        }
        for card in cards {
            if let Card::Unusable(obstacle) = card {
                host.obstacles.push(obstacle);
            }
        }
    }

    fn fault(&self, _: &Path, device: &Device) -> Option<String> {
        match NVML
            .get()?
            .device_by_uuid(device.selector.as_str())
            .and_then(|device| device.performance_state())
        {
            Ok(_) | Err(NvmlError::NotSupported) => None,
            Err(why) => Some(format!("NVML reports: {why}")),
        }
    }

    fn usage(&self, _: &Path, device: &Device, processes: &[u32]) -> GpuUsage {
        let Some(Ok(card)) = NVML
            .get()
            .map(|nvml| nvml.device_by_uuid(device.selector.as_str()))
        else {
            return GpuUsage::default();
        };
        let mut own_memory = None;
        for user in card.running_compute_processes().unwrap_or_default() {
            if let UsedGpuMemory::Used(bytes) = user.used_gpu_memory
                && processes.contains(&user.pid)
            {
                *own_memory.get_or_insert(0) += bytes;
            }
        }
        GpuUsage {
            own_memory,
            used_memory: card
                .memory_info()
                .ok()
                .map(|memory| memory.used + memory.reserved),
            load: card.utilization_rates().ok().map(|rates| rates.gpu),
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
    let Some(folder) = libraries
        .candidates(DRIVER_LIBRARY)
        .find_map(|path| Some(path.canonicalize().ok()?.parent()?.to_owned()))
    else {
        return Vec::new();
    };
    let mut files = BTreeMap::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if let Ok(name) = entry.file_name().into_string()
            && is_driver_library(&name)
            && let Ok(path) = entry.path().canonicalize()
        {
            files.insert(name, path);
        }
    }
    let tool = [
        folder.join("../bin/nvidia-smi"),
        "/usr/bin/nvidia-smi".into(),
    ]
    .into_iter()
    .find(|path| path.is_file());
    if let Some(tool) = tool
        && let Ok(path) = tool.canonicalize()
    {
        files.insert("nvidia-smi".into(), path);
    }
    files.into_iter().collect()
}
