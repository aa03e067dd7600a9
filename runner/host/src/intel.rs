//! Intel GPUs, from their render nodes in sysfs.

use std::path::{Path, PathBuf};

use rockrun_bundler::arch::intel_platform;

use super::{
    Device, Gpu, Host, Surroundings, Vendor,
    sysfs::{attribute, driver_version, numbered},
};

pub(super) struct Intel;

/// A GPU whose render node opens.
struct Card {
    gpu: Gpu,
    render_node: PathBuf,
    pci_slot: String,
    tiles: usize,
}

/// How many devices Level Zero makes of the card in its flat mode.
fn tiles(pci: &Path, arch: &str) -> usize {
    let card = numbered(&pci.join("drm"), "card")
        .first()
        .map(|card| pci.join(format!("drm/card{card}/gt")));
    let units = numbered(pci, "tile")
        .len()
        .max(card.map_or(0, |folder| numbered(&folder, "gt").len()));
    // On other platforms a second unit is the media engine.
    if arch == "pvc" { units.max(1) } else { 1 }
}

/// The GPUs that this process can open, in the order of their render nodes.
fn open_cards(root: &Path, host: &mut Host) -> Vec<Card> {
    let class = root.join("sys/class/drm");
    let mut cards = Vec::new();
    for minor in numbered(&class, "renderD") {
        let id = format!("renderD{minor}");
        let pci = class.join(&id).join("device");
        let render_node = Path::new("/dev/dri").join(&id);
        let uevent = attribute(pci.join("uevent"));
        let field = |key: &str| {
            uevent
                .lines()
                .find_map(|line| line.strip_prefix(key))
                .unwrap_or_default()
        };
        let driver = field("DRIVER=");
        let is_intel =
            attribute(pci.join("vendor")) == "0x8086" && ["i915", "xe"].contains(&driver);
        if !is_intel || !host.can_open(&render_node) {
            continue;
        }
        let device_id =
            u32::from_str_radix(attribute(pci.join("device")).trim_start_matches("0x"), 16)
                .unwrap_or(0);
        let gpu = Gpu {
            vendor: Intel.name().into(),
            id,
            arch: intel_platform(device_id),
            name: format!("Intel device {device_id:04x}"),
            driver: driver_version(root, driver),
            ..Gpu::default()
        };
        let tiles = tiles(&pci, &gpu.arch);
        host.probed_nodes.push(render_node.clone());
        cards.push(Card {
            gpu,
            render_node,
            pci_slot: field("PCI_SLOT_NAME=").into(),
            tiles,
        });
    }
    cards
}

/// Whether `ZE_AFFINITY_MASK` leaves every tile of a card to this process.
fn is_allocated(cards: &[Card], number: usize, surroundings: &Surroundings) -> bool {
    let mask = match surroundings.env.get("ZE_AFFINITY_MASK") {
        Some(mask) if !mask.is_empty() => mask,
        _ => return true,
    };
    let lists = |word: String| mask.split(',').any(|listed| listed.trim() == word);
    let mut tiles = 0..cards[number].tiles;
    if surroundings
        .env
        .get("ZE_FLAT_DEVICE_HIERARCHY")
        .is_some_and(|mode| mode == "COMPOSITE")
    {
        lists(number.to_string()) || tiles.all(|tile| lists(format!("{number}.{tile}")))
    } else {
        // The flat mode numbers the tiles of all cards in one sequence.
        let first_tile: usize = cards[..number].iter().map(|card| card.tiles).sum();
        tiles.all(|tile| lists((first_tile + tile).to_string()))
    }
}

fn device(cards: &[Card], number: usize) -> Device {
    let card = &cards[number];
    let link = PathBuf::from(format!("/dev/dri/by-path/pci-{}-render", card.pci_slot));
    Device {
        gpu: card.gpu.clone(),
        nodes: vec![card.render_node.clone()],
        links: vec![(link, Path::new("..").join(&card.gpu.id))],
        selector: number.to_string(),
        number,
        runtime_count: cards.len(),
        uuid: None,
        vendor: &Intel,
    }
}

impl Vendor for Intel {
    fn name(&self) -> &'static str {
        "intel"
    }

    fn backend(&self) -> &'static str {
        "level-zero"
    }

    fn find(&self, surroundings: &Surroundings, host: &mut Host) {
        let cards = open_cards(&surroundings.root, host);
        for (number, card) in cards.iter().enumerate() {
            if is_allocated(&cards, number, surroundings) {
                host.devices.push(device(&cards, number));
            } else {
                host.obstruct(
                    format!("ZE_AFFINITY_MASK leaves out all or part of {}", card.gpu.id),
                    "rockrun uses whole cards only",
                );
            }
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

    /// These give one device for each card, and make SYCL fail rather than take the CPU if the GPU
    /// is gone.
    fn defaults(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE"),
            ("ONEAPI_DEVICE_SELECTOR", "level_zero:gpu"),
        ]
    }
}
