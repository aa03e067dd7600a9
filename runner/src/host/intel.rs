//! Intel GPUs, from their render nodes in sysfs.

use std::path::Path;

use rockrun_bundler::arch::intel_platform;

use super::{
    Device, Gpu, Host, Surroundings, Vendor,
    sysfs::{attribute, driver_version, numbered},
};

pub(super) struct Intel;

/// How many devices Level Zero makes of the card in its flat mode.
fn tiles(pci: &Path, arch: &str) -> usize {
    let card = numbered(&pci.join("drm"), "card").first().map(|card| pci.join(format!("drm/card{card}/gt")));
    let units = numbered(pci, "tile").len().max(card.map_or(0, |folder| numbered(&folder, "gt").len()));
    // On other platforms a second unit is the media engine.
    if arch == "pvc" { units.max(1) } else { 1 }
}

impl Vendor for Intel {
    fn name(&self) -> &'static str {
        "intel"
    }

    fn backend(&self) -> &'static str {
        "level-zero"
    }

    fn find(&self, around: &Surroundings, host: &mut Host) {
        let class = around.root.join("sys/class/drm");
        let mut cards: Vec<(Device, usize)> = Vec::new();
        for minor in numbered(&class, "renderD") {
            let id = format!("renderD{minor}");
            let (pci, node) = (class.join(&id).join("device"), Path::new("/dev/dri").join(&id));
            let uevent = attribute(pci.join("uevent"));
            let field = |key: &str| uevent.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
            if attribute(pci.join("vendor")) != "0x8086"
                || !["i915", "xe"].contains(&field("DRIVER="))
                || !host.can_open(&node)
            {
                continue;
            }
            let device_id =
                u32::from_str_radix(attribute(pci.join("device")).trim_start_matches("0x"), 16).unwrap_or(0);
            let (arch, name) = (intel_platform(device_id), format!("Intel device {device_id:04x}"));
            let tiles = tiles(&pci, &arch);
            let link =
                (format!("/dev/dri/by-path/pci-{}-render", field("PCI_SLOT_NAME=")).into(), Path::new("..").join(&id));
            let gpu = Gpu {
                vendor: self.name().into(),
                id,
                arch,
                name,
                driver: driver_version(&around.root, field("DRIVER=")),
                ..Gpu::default()
            };
            host.probed_nodes.push(node.clone());
            cards.push((
                Device {
                    gpu,
                    nodes: vec![node],
                    links: vec![link],
                    selector: cards.len().to_string(),
                    number: cards.len(),
                    counted: 0,
                    uuid: None,
                    vendor: &Self,
                },
                tiles,
            ));
        }
        let mask = around.env.get("ZE_AFFINITY_MASK").filter(|mask| !mask.is_empty());
        let composite = around.env.get("ZE_FLAT_DEVICE_HIERARCHY").is_some_and(|mode| mode == "COMPOSITE");
        let mut first_tile = 0;
        let counted = cards.len();
        for (card, (device, tiles)) in cards.into_iter().enumerate() {
            let lists = |word: String| mask.is_none_or(|mask| mask.split(',').any(|listed| listed.trim() == word));
            let allowed = |tile: usize| {
                if composite {
                    lists(card.to_string()) || lists(format!("{card}.{tile}"))
                } else {
                    lists((first_tile + tile).to_string())
                }
            };
            if (0..tiles).all(allowed) {
                host.devices.push(Device { counted, ..device });
            } else {
                host.obstruct(
                    format!("ZE_AFFINITY_MASK leaves out all or part of {}", device.gpu.id),
                    "rockrun uses whole cards only",
                );
            }
            first_tile += tiles;
        }
    }

    /// Neither driver publishes its state, so being able to open the node is the whole check.
    fn fault(&self, _: &Path, _: &Device) -> Option<String> {
        None
    }

    fn allocation_variables(&self) -> &'static [&'static str] {
        &["ZE_AFFINITY_MASK"]
    }

    fn can_hide_all(&self) -> bool {
        false
    }

    fn fault_messages(&self) -> &'static [(&'static str, &'static str)] {
        &[("DEVICE_LOST", "GPU reset")]
    }

    /// One device for each card; and SYCL fails, rather than taking the CPU, if the GPU is gone.
    fn defaults(&self) -> &'static [(&'static str, &'static str)] {
        &[("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE"), ("ONEAPI_DEVICE_SELECTOR", "level_zero:gpu")]
    }
}
