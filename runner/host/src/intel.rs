//! Intel GPUs, from their render nodes in sysfs.

use std::path::{Path, PathBuf};

use rockrun_bundler::arch::intel_platform;

use super::{
    Device, Gpu, Host, Surroundings, Vendor,
    sysfs::{attribute, driver_version, numbered, uevent_field},
};

pub(super) struct Intel;

/// A GPU whose render node opens.
struct Card {
    gpu: Gpu,
    render_node: PathBuf,
    is_integrated: bool,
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

/// Intel's processors have their GPU at one address, but a virtual machine can put any GPU anywhere.
fn is_integrated(gpu: &Gpu) -> bool {
    match gpu.arch.as_str() {
        "pvc" | "dg2" | "bmg" => false,
        "mtl" | "lnl" => true,
        _ => gpu.pci_address.starts_with("0000:00:02."),
    }
}

/// The GPUs that this process can open, as Level Zero counts them: discrete ones first, and then by
/// address.
fn open_cards(root: &Path, host: &mut Host) -> Vec<Card> {
    let class = root.join("sys/class/drm");
    let mut cards = Vec::new();
    for minor in numbered(&class, "renderD") {
        let id = format!("renderD{minor}");
        let pci = class.join(&id).join("device");
        let render_node = Path::new("/dev/dri").join(&id);
        let driver = uevent_field(&pci, "DRIVER");
        let is_intel =
            attribute(pci.join("vendor")) == "0x8086" && ["i915", "xe"].contains(&driver.as_str());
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
            driver: driver_version(root, &driver),
            // Neither driver publishes an id, so this is the serial number of the PCI device.
            unique_id: attribute(pci.join("serial_number")),
            pci_address: uevent_field(&pci, "PCI_SLOT_NAME"),
            ..Gpu::default()
        };
        let tiles = tiles(&pci, &gpu.arch);
        host.probed_nodes.push(render_node.clone());
        cards.push(Card {
            is_integrated: is_integrated(&gpu),
            gpu,
            render_node,
            tiles,
        });
    }
    cards.sort_by_key(|card| (card.is_integrated, card.gpu.pci_address.clone()));
    cards
}

/// Whether `ZE_AFFINITY_MASK` leaves every tile of a card to this process.
fn is_allocated(cards: &[Card], card: &Card, surroundings: &Surroundings) -> bool {
    let mask = match surroundings.env.get("ZE_AFFINITY_MASK") {
        Some(mask) if !mask.is_empty() => mask,
        _ => return true,
    };
    let mut cards: Vec<&Card> = cards.iter().collect();
    let order = surroundings.env.get("ZE_ENABLE_PCI_ID_DEVICE_ORDER");
    if order.is_some_and(|by_address| by_address == "1") {
        cards.sort_by_key(|card| &card.gpu.pci_address);
    }
    let number = cards
        .iter()
        .position(|other| other.gpu.id == card.gpu.id)
        .expect("it is one of the cards");
    let lists = |word: String| mask.split(',').any(|listed| listed.trim() == word);
    let mut tiles = 0..card.tiles;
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
    let link = PathBuf::from(format!(
        "/dev/dri/by-path/pci-{}-render",
        card.gpu.pci_address
    ));
    Device {
        gpu: card.gpu.clone(),
        model: card.gpu.name.clone(),
        is_integrated: card.is_integrated,
        nodes: vec![card.render_node.clone()],
        links: vec![(link, Path::new("..").join(&card.gpu.id))],
        selector: number.to_string(),
        number,
        earlier_nodes: cards[..number]
            .iter()
            .map(|card| card.render_node.clone())
            .collect(),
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
            if is_allocated(&cards, card, surroundings) {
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
