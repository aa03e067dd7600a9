//! AMD GPUs, from the KFD topology in sysfs.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use crate::usage::{GpuUsage, drm_memory};
use rockrun_sandbox::ReplacedFolder;

use super::{
    Device, Gpu, Host, Surroundings, Vendor,
    detect::open_node,
    health::POLL_INTERVAL,
    kfd::{self, Node, Properties},
    sysfs::{attribute, driver_version, numbered, uevent_field},
};

const KFD: &str = "/dev/kfd";

/// How long one question to the driver waits for a reset to end.
const RESET_TIMEOUT: Duration = Duration::from_secs(20);

/// The targets of integrated GPUs, by how their names begin. The topology does not mark them.
const INTEGRATED_TARGETS: [&str; 11] = [
    "gfx801", "gfx810", "gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036",
    "gfx1103", "gfx115",
];

/// The bit of `capability` that says that SRAM has ECC on.
const SRAM_ECC: u64 = 0x0400_0000;

/// The values of `heap_type` for video memory that the CPU can and cannot reach.
const PUBLIC_VIDEO_MEMORY: u64 = 1;
const PRIVATE_VIDEO_MEMORY: u64 = 2;

pub(super) struct Amd;

/// A GPU whose render node opens.
struct Card {
    gpu: Gpu,
    render_node: PathBuf,
    /// Its PCI device id, which partitions have too.
    device_id: u64,
    /// Empty on most cards, and on all partitions of a card but the first.
    product_name: String,
    is_integrated: bool,
}

fn target(version: u64, device_id: u64) -> String {
    match (version, device_id) {
        // Old kernels do not give the version.
        (0, 0x6860..=0x687f) => "gfx900".into(),
        (0, 0x66a0..=0x66af) => "gfx906".into(),
        (0, 0x7388..=0x7390) => "gfx908".into(),
        (0, _) => format!("amd-{device_id:04x}"),
        _ => format!(
            "gfx{}{:x}{:x}",
            version / 10_000,
            version / 100 % 100,
            version % 100
        ),
    }
}

fn video_memory(folder: &Path) -> u64 {
    let banks = folder.join("mem_banks");
    let mut total = 0;
    for number in numbered(&banks, "") {
        let bank = Properties::read(&banks.join(number.to_string()));
        if matches!(
            bank.get("heap_type"),
            Some(PUBLIC_VIDEO_MEMORY | PRIVATE_VIDEO_MEMORY)
        ) {
            total += bank.value("size_in_bytes");
        }
    }
    total
}

/// The device behind a render node. Only a card's first partition is a PCI device; the others are
/// platform devices, with none of the driver's files.
fn drm_device(root: &Path, id: &str) -> PathBuf {
    root.join("sys/class/drm").join(id).join("device")
}

/// One of the driver's files for the card that holds this GPU.
fn card_file(root: &Path, gpu: &Gpu, name: &str) -> PathBuf {
    let own = drm_device(root, &gpu.id).join(name);
    if own.exists() {
        return own;
    }
    root.join("sys/bus/pci/devices")
        .join(&gpu.pci_address)
        .join(name)
}

fn pci_address(root: &Path, node: &Node) -> String {
    let own = uevent_field(&drm_device(root, &node.gpu_id()), "PCI_SLOT_NAME");
    if !own.is_empty() {
        return own;
    }
    let Some(location) = node.properties.get("location_id") else {
        return String::new();
    };
    // A partition has its own number in the three bits of the PCI function.
    let domain = node.properties.value("domain");
    let bus = (location >> 8) & 0xff;
    let slot = (location >> 3) & 0x1f;
    format!("{domain:04x}:{bus:02x}:{slot:02x}.0")
}

fn describe(root: &Path, node: &Node) -> Gpu {
    let value = |key: &str| node.properties.value(key);
    let mut arch = target(value("gfx_target_version"), value("device_id"));
    let has_xnack = arch.starts_with("gfx9") || arch.starts_with("gfx101");
    if arch.starts_with("gfx9") && value("capability") & SRAM_ECC != 0 {
        arch += ":sramecc+";
    }
    if has_xnack {
        let retries = attribute(root.join("sys/module/amdgpu/parameters/noretry")) == "0";
        arch += if retries { ":xnack+" } else { ":xnack-" };
    }
    let mut name = attribute(node.folder.join("name"));
    if name.is_empty() || name == "ip discovery" {
        name = format!("AMD device {:04x}", value("device_id"));
    }
    Gpu {
        vendor: Amd.name().into(),
        id: node.gpu_id(),
        arch,
        name,
        memory: video_memory(&node.folder).max(value("local_mem_size")),
        driver: driver_version(root, "amdgpu"),
        firmware: value("fw_version").to_string(),
        unique_id: match value("unique_id") {
            0 => String::new(),
            id => format!("GPU-{id:016x}"),
        },
        pci_address: pci_address(root, node),
    }
}

/// The GPUs that this process can open, in the order in which the runtime counts them.
fn open_cards(root: &Path, host: &mut Host) -> Vec<Card> {
    let mut cards = Vec::new();
    for node in kfd::nodes(root) {
        if !node.has_gpu() {
            continue;
        }
        let gpu = describe(root, &node);
        let render_node = Path::new("/dev/dri").join(&gpu.id);
        if !host.can_open(&render_node) {
            continue;
        }
        let has_integrated_target = INTEGRATED_TARGETS
            .iter()
            .any(|target| gpu.arch.starts_with(target));
        host.probed_nodes.push(render_node.clone());
        cards.push(Card {
            device_id: node.properties.value("device_id"),
            product_name: attribute(card_file(root, &gpu, "product_name")),
            is_integrated: has_integrated_target || node.has_cpu(),
            gpu,
            render_node,
        });
    }
    cards
}

/// The card's product name, or else that of another of its model, or else the driver's name for it.
fn best_name(cards: &[Card], card: &Card) -> String {
    let alike = cards
        .iter()
        .filter(|other| other.device_id == card.device_id && other.gpu.arch == card.gpu.arch);
    for named in [card].into_iter().chain(alike) {
        if !named.product_name.is_empty() {
            return named.product_name.clone();
        }
    }
    card.gpu.name.clone()
}

/// Lets a reset end that is under way as the run starts. Older kernels answer `EAGAIN` meanwhile.
fn wait_for_reset(root: &Path) {
    let began = Instant::now();
    while let Err(cause) = open_node(root, KFD.as_ref())
        && matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EAGAIN))
        && began.elapsed() < RESET_TIMEOUT
    {
        thread::sleep(POLL_INTERVAL);
    }
}

fn device(cards: &[Card], number: usize) -> Device {
    let card = &cards[number];
    let unique_id = &card.gpu.unique_id;
    // Partitions of one card share its id.
    let with_this_id = cards
        .iter()
        .filter(|other| other.gpu.unique_id == *unique_id)
        .count();
    let is_unique = !unique_id.is_empty() && with_this_id == 1;
    Device {
        gpu: Gpu {
            name: best_name(cards, card),
            ..card.gpu.clone()
        },
        model: format!("{:04x}", card.device_id),
        is_integrated: card.is_integrated,
        nodes: vec![PathBuf::from(KFD), card.render_node.clone()],
        links: Vec::new(),
        selector: number.to_string(),
        number,
        earlier_nodes: cards[..number]
            .iter()
            .map(|card| card.render_node.clone())
            .collect(),
        runtime_count: cards.len(),
        uuid: is_unique.then(|| unique_id.clone()),
        vendor: &Amd,
    }
}

/// The card whose id starts with `word`. The runtime refuses a word that fits several.
fn position_by_id(cards: &[Card], word: &str) -> Option<usize> {
    if word.len() <= "GPU-".len() {
        return None;
    }
    let word = word.to_uppercase();
    let mut matching =
        (0..cards.len()).filter(|&at| cards[at].gpu.unique_id.to_uppercase().starts_with(&word));
    let first = matching.next();
    if matching.next().is_some() {
        None
    } else {
        first
    }
}

/// The devices that the allocation variables leave to this process.
fn allocated(cards: &[Card], surroundings: &Surroundings, host: &mut Host) -> Vec<Device> {
    let mut devices = (0..cards.len())
        .map(|number| device(cards, number))
        .collect();
    let rocr_list = surroundings.env.get("ROCR_VISIBLE_DEVICES");
    if let Some(list) = rocr_list {
        devices = host.allocate(devices, "ROCR_VISIBLE_DEVICES", list, |word| {
            position_by_id(cards, word)
        });
    }
    // HIP reads the first of these that is set, and counts within what ROCr has left.
    for variable in ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] {
        let Some(list) = surroundings.env.get(variable) else {
            continue;
        };
        // Slurm sets both to the same list, which means those devices once and not twice over.
        if rocr_list != Some(list) {
            devices = host.allocate(devices, variable, list, |_| None);
        }
        break;
    }
    devices
}

impl Vendor for Amd {
    fn name(&self) -> &'static str {
        "amd"
    }

    fn backend(&self) -> &'static str {
        "hip"
    }

    fn find(&self, surroundings: &Surroundings, host: &mut Host) {
        let cards = open_cards(&surroundings.root, host);
        if cards.is_empty() {
            return;
        }
        wait_for_reset(&surroundings.root);
        if !host.can_open(KFD.as_ref()) {
            return;
        }
        let devices = allocated(&cards, surroundings, host);
        host.devices.extend(devices);
    }

    /// During a reset, and after one that failed, the driver refuses to report its load.
    fn fault(&self, root: &Path, device: &Device) -> Option<String> {
        let load = card_file(root, &device.gpu, "gpu_busy_percent");
        let began = Instant::now();
        while began.elapsed() < RESET_TIMEOUT {
            let Err(cause) = fs::read(&load) else {
                return None;
            };
            match cause.raw_os_error() {
                Some(libc::EPERM | libc::EBUSY) => thread::sleep(POLL_INTERVAL),
                // Some APUs have no such file.
                Some(libc::ENOENT | libc::EOPNOTSUPP | libc::EINVAL) => return None,
                _ => return Some(format!("its driver reports an error: {cause}")),
            }
        }
        Some("it has not come back from a reset".into())
    }

    fn usage(&self, root: &Path, device: &Device, processes: &[u32]) -> GpuUsage {
        let through_kfd = processes
            .iter()
            .filter_map(|&process| kfd::memory_of(root, process))
            .reduce(u64::saturating_add);
        let of_card = |name| attribute(card_file(root, &device.gpu, name));
        GpuUsage {
            own_memory: through_kfd.max(drm_memory(device, processes)),
            used_memory: of_card("mem_info_vram_used").parse().ok(),
            load: of_card("gpu_busy_percent").parse().ok(),
        }
    }

    fn node_shut_by_resets(&self) -> Option<&'static Path> {
        Some(Path::new(KFD))
    }

    fn sysfs_with(&self, root: &Path, devices: &[&Device]) -> Option<ReplacedFolder> {
        let ids: Vec<&str> = devices.iter().map(|device| &*device.gpu.id).collect();
        kfd::topology_with(root, &ids)
    }

    fn allocation_variables(&self) -> &'static [&'static str] {
        &[
            "ROCR_VISIBLE_DEVICES",
            "HIP_VISIBLE_DEVICES",
            "CUDA_VISIBLE_DEVICES",
            "GPU_DEVICE_ORDINAL",
        ]
    }

    fn fault_messages(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("GPU Hang", "GPU hang"),
            ("HW Exception by GPU", "GPU hardware exception"),
            ("Memory access fault by GPU", "GPU memory fault"),
        ]
    }

    fn arch_as_seen(&self, arch: &str, variable: &dyn Fn(&str) -> Option<String>) -> String {
        match variable("HSA_XNACK").as_deref() {
            Some("1") => arch.replace("xnack-", "xnack+"),
            Some("0") => arch.replace("xnack+", "xnack-"),
            _ => arch.into(),
        }
    }
}
