//! How much of a GPU is in use, and by whom.

use std::{collections::BTreeMap, fs, path::Path};

use super::{Device, sysfs::numbered};

/// One look at a GPU. Memory is in bytes, and what the driver does not tell is `None`.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuUsage {
    /// What the processes that were asked about hold. In a container, a driver may know them only by
    /// ids that mean nothing here.
    pub own_memory: Option<u64>,
    pub used_memory: Option<u64>,
    /// The percentage of the recent past for which it was at work.
    pub load: Option<u32>,
}

impl Device {
    /// Asks about all that descend from `ancestor`. This can block for as long as the driver does.
    pub fn usage(&self, root: &Path, ancestor: u32) -> GpuUsage {
        self.vendor.usage(root, self, &descendants_of(ancestor))
    }
}

fn descendants_of(ancestor: u32) -> Vec<u32> {
    let mut found = vec![ancestor];
    let mut next = 0;
    while let Some(&process) = found.get(next) {
        let threads = format!("/proc/{process}/task");
        for thread in numbered(threads.as_ref(), "") {
            let children =
                fs::read_to_string(format!("{threads}/{thread}/children")).unwrap_or_default();
            for child in children.split_whitespace().filter_map(|id| id.parse().ok()) {
                if !found.contains(&child) {
                    found.push(child);
                }
            }
        }
        next += 1;
    }
    found.split_off(1)
}

/// What these processes hold through the GPU's render node, as the kernel's `fdinfo` has it.
pub(super) fn drm_memory(device: &Device, processes: &[u32]) -> Option<u64> {
    let mut by_client = BTreeMap::new();
    for process in processes {
        let descriptors = format!("/proc/{process}/fd");
        for number in numbered(descriptors.as_ref(), "") {
            if fs::read_link(format!("{descriptors}/{number}"))
                .is_ok_and(|path| path.ends_with(&device.gpu.id))
            {
                let info = fs::read_to_string(format!("/proc/{process}/fdinfo/{number}"))
                    .unwrap_or_default();
                by_client.extend(drm_client(&info));
            }
        }
    }
    by_client.into_values().reduce(u64::saturating_add)
}

/// A client's id and its bytes of the GPU's own memory. Several descriptors can be one client.
fn drm_client(info: &str) -> Option<(u64, u64)> {
    let mut id = None;
    let mut by_region = BTreeMap::<&str, u64>::new();
    for (key, value) in info.lines().filter_map(|line| line.split_once(':')) {
        if key == "drm-client-id" {
            id = value.trim().parse().ok();
        }
        // Older kernels have the second name, and some have both.
        let region = key
            .strip_prefix("drm-total-")
            .or(key.strip_prefix("drm-memory-"));
        if let Some(region) =
            region.filter(|name| name.starts_with("vram") || name.starts_with("local"))
        {
            let known = by_region.entry(region).or_default();
            *known = (*known).max(bytes_in(value)?);
        }
    }
    Some((id?, by_region.into_values().sum()))
}

fn bytes_in(value: &str) -> Option<u64> {
    let mut words = value.split_whitespace();
    let number: u64 = words.next()?.parse().ok()?;
    match words.next() {
        None => Some(number),
        Some("KiB") => Some(number << 10),
        Some("MiB") => Some(number << 20),
        Some(_) => None,
    }
}

#[test]
fn fdinfo_gives_a_client_s_own_memory() {
    let xe = "pos:\t0\ndrm-driver:\txe\ndrm-client-id:\t3\ndrm-total-gtt:\t192 KiB\ndrm-total-vram0:\t2048 KiB\n\
        drm-shared-vram0:\t16 MiB\ndrm-total-vram1:\t0\ndrm-total-cycles-rcs:\t7655183225\n";
    assert_eq!(drm_client(xe), Some((3, 2 << 20)));
    let amd = "drm-client-id:\t9\ndrm-memory-vram:\t4096 KiB\ndrm-total-vram:\t4 MiB\ndrm-memory-gtt:\t8 KiB\n";
    assert_eq!(drm_client(amd), Some((9, 4 << 20)));
    assert_eq!(drm_client("pos:\t0\n"), None);
}
