//! Moves what is still of use out of packs that hold much that is not.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;

use super::inventory::Inventory;
use crate::{
    Area, Digest, Error, Key, Result,
    frames::read_together,
    holding::Holding,
    pack::{PackWriter, PackedFrame},
    remote::{Remote, retrying},
    stored::{Deltas, Extent},
    verify::is_sound_pack,
};

/// A pack is left as it is while no more than one part in this many is unused.
const TOLERANCE: u64 = 16;

/// An item that points into packs.
enum List {
    Holding(Holding),
    Deltas(Deltas),
}

impl List {
    fn load(registry: &dyn Remote, key: &Key) -> Result<Option<Self>> {
        let tree = key.digest().expect("such items are named by a hash");
        registry.read(key, |bytes| match key.area() {
            Area::Deltas => Deltas::decode(&bytes, tree).map(Self::Deltas),
            _ => Holding::decode(&bytes, tree).map(Self::Holding),
        })
    }

    fn relocate(&mut self, place: impl FnMut(PackedFrame) -> PackedFrame) {
        match self {
            Self::Holding(Holding::Whole(index)) => index.relocate(place),
            Self::Holding(Holding::Archived(deltas)) | Self::Deltas(deltas) => {
                deltas.relocate(place)
            }
        }
    }

    fn encode(&self) -> Bytes {
        match self {
            Self::Holding(holding) => holding.encode().into(),
            Self::Deltas(deltas) => deltas.encode().into(),
        }
    }
}

/// What is of use in one pack.
#[derive(Default)]
struct Usage<'a> {
    /// By offset and length.
    extents: BTreeMap<(u32, u32), Extent>,
    lists: Vec<&'a Key>,
}

/// The old packs are left for a sweep. A reader that meets their absence reads its list again.
pub(super) fn repack(registry: &dyn Remote, inventory: &Inventory) -> Result<()> {
    let writer = PackWriter::sparing_existing(registry);
    let mut moved = HashMap::default();
    let mut outdated = indexmap::IndexSet::new();
    for (pack, usage) in usages(registry, inventory)? {
        let size = inventory.size([&Area::Packs.key(pack)]);
        let used: u64 = usage.extents.keys().map(|&(_, len)| u64::from(len)).sum();
        if size.saturating_sub(used) <= size / TOLERANCE {
            continue;
        }
        let extents = Vec::from_iter(usage.extents.into_values());
        let frames = match read_together(registry, pack, &extents) {
            // Its sound frames are still of use, and a push can mend it.
            Err(Error::Corrupt { .. }) => continue,
            other => other?,
        };
        for (extent, frame) in extents.iter().zip(frames) {
            moved.insert((pack, extent.offset, extent.len), writer.add(&frame)?);
        }
        outdated.extend(usage.lists);
    }
    let new_packs = writer.finish()?;
    for &pack in &new_packs {
        if !is_sound_pack(registry, pack)? {
            let what = format!("{} in {registry}", Area::Packs.key(pack));
            return Err(Error::corrupt(
                what,
                "it does not read back as it was written",
            ));
        }
    }
    for key in outdated {
        let Some(mut list) = List::load(registry, key)? else {
            continue;
        };
        list.relocate(
            |old| match moved.get(&(old.pack, old.extent.offset, old.extent.len)) {
                Some(&extent) => PackedFrame::at(&new_packs, extent),
                None => old,
            },
        );
        let bytes = list.encode();
        retrying(registry, || registry.put(key, bytes.clone()))?;
    }
    Ok(())
}

fn usages<'a>(
    registry: &dyn Remote,
    inventory: &'a Inventory,
) -> Result<BTreeMap<Digest, Usage<'a>>> {
    let mut usages = BTreeMap::<Digest, Usage>::new();
    for key in inventory.lists() {
        let Some(mut list) = List::load(registry, key)? else {
            continue;
        };
        list.relocate(|frame| {
            let usage = usages.entry(frame.pack).or_default();
            let extent = frame.extent;
            usage.extents.insert((extent.offset, extent.len), extent);
            if usage.lists.last() != Some(&key) {
                usage.lists.push(key);
            }
            frame
        });
    }
    Ok(usages)
}
