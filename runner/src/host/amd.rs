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

pub(super) struct Amd;

fn properties(folder: &Path) -> HashMap<String, u64> {
    let pair =
        |line: &str| line.split_once(' ').and_then(|(key, value)| Some((key.to_owned(), value.trim().parse().ok()?)));
    attribute(folder.join("properties")).lines().filter_map(pair).collect()
}

fn target(version: u64, device_id: u64) -> String {
    match (version, device_id) {
        // Old kernels do not give the version.
        (0, 0x6860..=0x687f) => "gfx900".into(),
        (0, 0x66a0..=0x66af) => "gfx906".into(),
        (0, 0x7388..=0x7390) => "gfx908".into(),
        (0, _) => format!("amd-{device_id:04x}"),
        _ => format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100),
    }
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
    let banks = folder.join("mem_banks");
    let banks = numbered(&banks, "").into_iter().map(|bank| properties(&banks.join(bank.to_string())));
    let video = banks
        .filter(|bank| matches!(bank.get("heap_type"), Some(1 | 2)))
        .filter_map(|bank| bank.get("size_in_bytes").copied());
    let names =
        [attribute(root.join("sys/class/drm").join(&id).join("device/product_name")), attribute(folder.join("name"))];
    let name = names.into_iter().find(|name| !name.is_empty() && name != "ip discovery");
    Gpu {
        vendor: Amd.name().into(),
        id,
        arch,
        name: name.unwrap_or_else(|| format!("AMD device {:04x}", value("device_id"))),
        memory: video.sum::<u64>().max(value("local_mem_size")),
        driver: driver_version(root, "amdgpu"),
        firmware: value("fw_version").to_string(),
    }
}

impl Vendor for Amd {
    fn name(&self) -> &'static str {
        "amd"
    }

    fn backend(&self) -> &'static str {
        "hip"
    }

    fn find(&self, around: &Surroundings, host: &mut Host) {
        let (mut devices, mut unique_ids) = (Vec::new(), Vec::new());
        for node in numbered(&around.root.join(NODES), "") {
            let folder = around.root.join(NODES).join(node.to_string());
            // A device cgroup makes another job's properties unreadable, so they come out empty.
            let properties = properties(&folder);
            let value = |key: &str| properties.get(key).copied().unwrap_or(0);
            if value("simd_count") == 0 {
                continue;
            }
            let gpu = describe(&around.root, &folder, value);
            let render = Path::new("/dev/dri").join(&gpu.id);
            if host.can_open(&render) {
                host.probed_nodes.push(render.clone());
                unique_ids.push(format!("GPU-{:016x}", value("unique_id")));
                let (nodes, selector) = (vec![PathBuf::from(KFD), render], devices.len().to_string());
                devices.push(Device {
                    gpu,
                    nodes,
                    links: Vec::new(),
                    selector,
                    number: devices.len(),
                    counted: 0,
                    uuid: None,
                    vendor: &Self,
                });
            }
        }
        if devices.is_empty() || !host.can_open(KFD.as_ref()) {
            return;
        }
        for (device, id) in devices.iter_mut().zip(&unique_ids) {
            let is_unique = id != NO_ID && unique_ids.iter().filter(|other| *other == id).count() == 1;
            device.counted = unique_ids.len();
            device.uuid = is_unique.then(|| id.clone());
        }
        if let Some(list) = around.env.get("ROCR_VISIBLE_DEVICES") {
            // Partitions of one card share an id, and the runtime refuses an ambiguous one.
            let named = |word: &str| {
                let mut matching = (0..unique_ids.len())
                    .filter(|&at| word.len() > 4 && unique_ids[at].to_uppercase().starts_with(&word.to_uppercase()));
                matching.next().filter(|_| matching.next().is_none())
            };
            devices = host.allocate(devices, "ROCR_VISIBLE_DEVICES", list, named);
        }
        // HIP counts within what is left.
        let second = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]
            .into_iter()
            .find_map(|name| Some((name, around.env.get(name)?)));
        if let Some((name, list)) = second {
            // Slurm sets both to the same list, which means those devices once and not twice over.
            if around.env.get("ROCR_VISIBLE_DEVICES") != Some(list) {
                devices = host.allocate(devices, name, list, |_| None);
            }
        }
        host.devices.extend(devices);
    }

    /// During a reset, and after one that failed, the driver refuses to report its load.
    fn fault(&self, root: &Path, device: &Device) -> Option<String> {
        let load = root.join("sys/class/drm").join(&device.gpu.id).join("device/gpu_busy_percent");
        for _ in 0..40 {
            match fs::read(&load).map_err(|cause| (cause.raw_os_error(), cause)) {
                Err((Some(libc::EPERM | libc::EBUSY), _)) => thread::sleep(Duration::from_millis(500)),
                // Partitions and some APUs have no such file.
                Ok(_) | Err((Some(libc::ENOENT | libc::EOPNOTSUPP | libc::EINVAL), _)) => return None,
                Err((_, cause)) => return Some(format!("its driver reports an error: {cause}")),
            }
        }
        Some("it has not come back from a reset".into())
    }

    fn allocation_variables(&self) -> &'static [&'static str] {
        &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"]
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
