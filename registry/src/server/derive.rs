//! Makes a tree's frames from its deltas, so that a client need not upload them.

use std::{collections::hash_map::Entry, sync::Mutex};

use foldhash::HashMap;
use rockrun_base::parallel::{in_parallel, workers};

use crate::{
    Area, Digest, Error, IoResultExt, Result, Silent, Store, Tree,
    cache::Cache,
    index::SEGMENT,
    pack::{PackList, PackWriter, PackedFrame, unmade_pack},
    remote::Remote,
    stored::{Content, Deltas, Index},
    workshop::Workshop,
    writer::frame_compressor,
};

/// Stores the frames that `index` places in [`unmade_pack`], and points it at them.
pub(super) fn make_frames(
    registry: &dyn Remote,
    store: &Store,
    tree: &Tree,
    index: &mut Index,
) -> Result<()> {
    let mut places: Vec<PackedFrame> = index
        .frames
        .iter()
        .map(|frame| PackedFrame::at(&index.packs, frame.extent))
        .collect();
    let unmade_pack = unmade_pack();
    let unmade: Vec<usize> = (0..places.len())
        .filter(|&position| places[position].pack == unmade_pack)
        .collect();
    let deltas = Deltas::load(registry, index.tree)?
        .ok_or_else(|| Error::missing(Area::Deltas.key(index.tree), "this registry"))?;
    let files = unmade
        .iter()
        .flat_map(|&position| index.frames[position].content.files(tree));
    let workshop = Workshop::new(store)?;
    let cache = workshop.rebuild(deltas, files, registry, &Silent)?;

    let writer = PackWriter::new(registry);
    let made = Mutex::new(Vec::new());
    // Frames with the same bytes are stored once.
    let extents = Mutex::new(HashMap::default());
    in_parallel(unmade, workers(), |position| -> Result<()> {
        let raw = raw_frame(&cache, tree, &index.frames[position].content)?;
        let stored = frame_compressor().compress(&raw).doing(|| "compress")?;
        let extent = match extents.lock().unwrap().entry(Digest::of(&stored)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(writer.add(&stored)?),
        };
        made.lock().unwrap().push((position, extent));
        Ok(())
    })?;
    let new_packs = writer.finish()?;
    for (position, extent) in made.into_inner().unwrap() {
        places[position] = PackedFrame::at(&new_packs, extent);
    }
    let mut packs = PackList::default();
    for (frame, place) in index.frames.iter_mut().zip(places) {
        frame.extent = packs.refer_to(place);
    }
    index.packs = packs.to_list();
    Ok(())
}

fn raw_frame(cache: &Cache, tree: &Tree, content: &Content) -> Result<Vec<u8>> {
    let mut raw = Vec::new();
    for file in content.files(tree).filter(|(_, size)| *size > 0) {
        let bytes = cache.map(Some(file))?;
        match content {
            Content::Files(_) => raw.extend_from_slice(&bytes),
            Content::Segment { number, .. } => {
                let start = *number as usize * SEGMENT as usize;
                raw.extend_from_slice(&bytes[start..][..content.size(tree) as usize]);
            }
        }
    }
    Ok(raw)
}
