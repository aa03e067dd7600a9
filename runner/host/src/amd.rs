//! AMD GPUs, from the KFD topology in sysfs.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use super::{
    Device, Gpu, Host, Surroundings, Vendor,
    sysfs::{attribute, driver_version, numbered},
};

const NODES: &str = "sys/devices/virtual/kfd/kfd/topology/nodes";
const KFD: &str = "/dev/kfd";

/// The id of a card that has none.
const NO_ID: &str = "GPU-0000000000000000";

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
    /// Partitions of one card share this id.
    unique_id: String,
}

fn properties(folder: &Path) -> HashMap<String, u64> {
    let mut properties = HashMap::new();
    for line in attribute(folder.join("properties")).lines() {
        if let Some((key, value)) = line.split_once(' ')
            && let Ok(value) = value.trim().parse()
        {
            properties.insert(key.to_owned(), value);
        }
    }
    properties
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
        let bank = properties(&banks.join(number.to_string()));
        if matches!(
            bank.get("heap_type"),
            Some(&(PUBLIC_VIDEO_MEMORY | PRIVATE_VIDEO_MEMORY))
        ) {
            total += bank.get("size_in_bytes").copied().unwrap_or(0);
        }
    }
    total
}

fn describe(root: &Path, folder: &Path, value: impl Fn(&str) -> u64) -> Gpu {
    let id = format!("renderD{}", value("drm_render_minor"));
    let mut arch = target(value("gfx_target_version"), value("device_id"));
    let has_xnack = arch.starts_with("gfx9") || arch.starts_with("gfx101");
    if arch.starts_with("gfx9") && value("capability") & SRAM_ECC != 0 {
        arch += ":sramecc+";
    }
    if has_xnack {
        let retries = attribute(root.join("sys/module/amdgpu/parameters/noretry")) == "0";
        arch += if retries { ":xnack+" } else { ":xnack-" };
    }
    let names = [
        attribute(
            root.join("sys/class/drm")
                .join(&id)
                .join("device/product_name"),
        ),
        attribute(folder.join("name")),
    ];
    let name = names
        .into_iter()
        .find(|name| !name.is_empty() && name != "ip discovery");
    Gpu {
        vendor: Amd.name().into(),
        id,
        arch,
        name: name.unwrap_or_else(|| format!("AMD device {:04x}", value("device_id"))),
        memory: video_memory(folder).max(value("local_mem_size")),
        driver: driver_version(root, "amdgpu"),
        firmware: value("fw_version").to_string(),
    }
}

/// The GPUs that this process can open, in the order in which the runtime counts them.
fn open_cards(root: &Path, host: &mut Host) -> Vec<Card> {
    let mut cards = Vec::new();
    for node in numbered(&root.join(NODES), "") {
        let folder = root.join(NODES).join(node.to_string());
        // A device cgroup makes another job's properties unreadable, so they come out empty.
        let properties = properties(&folder);
        let value = |key: &str| properties.get(key).copied().unwrap_or(0);
        if value("simd_count") == 0 {
            continue;
        }
        let gpu = describe(root, &folder, value);
        let render_node = Path::new("/dev/dri").join(&gpu.id);
        if host.can_open(&render_node) {
            host.probed_nodes.push(render_node.clone());
            cards.push(Card {
                gpu,
                render_node,
                unique_id: format!("GPU-{:016x}", value("unique_id")),
            });
        }
    }
    cards
}

fn device(cards: &[Card], number: usize) -> Device {
    let card = &cards[number];
    let with_this_id = cards
        .iter()
        .filter(|other| other.unique_id == card.unique_id)
        .count();
    let is_unique = card.unique_id != NO_ID && with_this_id == 1;
    Device {
        gpu: card.gpu.clone(),
        nodes: vec![PathBuf::from(KFD), card.render_node.clone()],
        links: Vec::new(),
        selector: number.to_string(),
        number,
        runtime_count: cards.len(),
        uuid: is_unique.then(|| card.unique_id.clone()),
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
        (0..cards.len()).filter(|&at| cards[at].unique_id.to_uppercase().starts_with(&word));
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
        if cards.is_empty() || !host.can_open(KFD.as_ref()) {
            return;
        }
        let devices = allocated(&cards, surroundings, host);
        host.devices.extend(devices);
    }

    /// During a reset, and after one that failed, the driver refuses to report its load.
    fn fault(&self, root: &Path, device: &Device) -> Option<String> {
        let load = root
            .join("sys/class/drm")
            .join(&device.gpu.id)
            .join("device/gpu_busy_percent");
        for _ in 0..40 {
            let Err(cause) = fs::read(&load) else {
                return None;
            };
            match cause.raw_os_error() {
                Some(libc::EPERM | libc::EBUSY) => thread::sleep(Duration::from_millis(500)),
                // Partitions and some APUs have no such file.
                Some(libc::ENOENT | libc::EOPNOTSUPP | libc::EINVAL) => return None,
                _ => return Some(format!("its driver reports an error: {cause}")),
            }
        }
        Some("it has not come back from a reset".into())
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
