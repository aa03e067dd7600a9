//! Gathers frames into packs: large files, named by their hash, that are read by range.

use std::sync::Mutex;

use foldhash::HashMap;

use crate::{
    Area, Digest, Result,
    remote::{Remote, retrying},
    stored::Extent,
    verify::is_sound_pack,
};

/// A pack is closed once it reaches this size.
pub(crate) const PACK_SIZE: usize = 64 << 20;

/// The largest pack that a server takes.
pub(crate) const MAX_PACK: u64 = 2 * PACK_SIZE as u64;

/// A frame in a pack that is known by its name. The pack number in its extent means nothing.
#[derive(Clone, Copy)]
pub(crate) struct PackedFrame {
    pub pack: Digest,
    pub extent: Extent,
}

impl PackedFrame {
    /// `extent` has been validated against `packs`.
    pub fn at(packs: &[Digest], extent: Extent) -> Self {
        Self {
            pack: packs[extent.pack as usize],
            extent,
        }
    }
}

/// The name of the empty pack. In an upload, it marks the frames that the server is to make.
pub(crate) fn unmade_pack() -> Digest {
    Digest::of(&[])
}

/// The packs that some extents point into.
#[derive(Default)]
pub(crate) struct PackList(indexmap::IndexSet<Digest>);

impl PackList {
    pub fn refer_to(&mut self, frame: PackedFrame) -> Extent {
        Extent {
            pack: self.0.insert_full(frame.pack).0 as u32,
            ..frame.extent
        }
    }

    pub fn to_list(&self) -> Vec<Digest> {
        self.0.iter().copied().collect()
    }
}

/// Points each extent at the place that `place` gives for it, and leaves in `packs` only those that
/// are then used.
pub(crate) fn relocate<'a>(
    packs: &mut Vec<Digest>,
    extents: impl Iterator<Item = &'a mut Extent>,
    mut place: impl FnMut(PackedFrame) -> PackedFrame,
) {
    let mut used = PackList::default();
    for extent in extents {
        *extent = used.refer_to(place(PackedFrame::at(packs, *extent)));
    }
    *packs = used.to_list();
}

/// Takes frames from any thread, and writes each pack as it fills.
pub(crate) struct PackWriter<'a> {
    target: &'a dyn Remote,
    /// A sound pack that is already there is not written again.
    spares_existing: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The packs by number. One that is still being filled or written has no digest yet.
    packs: Vec<Option<Digest>>,
    numbers: HashMap<Digest, u32>,
    open: Option<OpenPack>,
    /// The buffers of written packs. Fresh memory costs a page fault for every 4 KiB.
    spares: Vec<Vec<u8>>,
}

/// The pack that is being filled.
struct OpenPack {
    number: u32,
    bytes: Vec<u8>,
}

impl<'a> PackWriter<'a> {
    pub fn new(target: &'a dyn Remote) -> Self {
        Self {
            target,
            spares_existing: false,
            state: Mutex::default(),
        }
    }

    /// For a clean-up, which must not put at risk a pack that is in use.
    pub fn sparing_existing(target: &'a dyn Remote) -> Self {
        Self {
            spares_existing: true,
            ..Self::new(target)
        }
    }

    pub fn add(&self, frame: &[u8]) -> Result<Extent> {
        let check = Digest::of(frame);
        let mut guard = self.state.lock().unwrap();
        let state = &mut *guard;
        let open = state.open.get_or_insert_with(|| {
            let number = state.packs.len() as u32;
            state.packs.push(None);
            OpenPack {
                number,
                bytes: state.spares.pop().unwrap_or_default(),
            }
        });
        let extent = Extent {
            pack: open.number,
            offset: open.bytes.len() as u32,
            len: frame.len() as u32,
            check,
        };
        open.bytes.extend_from_slice(frame);
        let full = state.open.take_if(|open| open.bytes.len() >= PACK_SIZE);
        // Other threads fill the next pack while this one is written.
        drop(guard);
        if let Some(full) = full {
            self.write(full)?;
        }
        Ok(extent)
    }

    /// Refers to a frame that the target already holds.
    pub fn reuse(&self, PackedFrame { pack, extent }: PackedFrame) -> Extent {
        let state = &mut *self.state.lock().unwrap();
        let pack = *state.numbers.entry(pack).or_insert_with(|| {
            state.packs.push(Some(pack));
            state.packs.len() as u32 - 1
        });
        Extent { pack, ..extent }
    }

    fn write(&self, pack: OpenPack) -> Result<()> {
        let digest = Digest::of(&pack.bytes);
        let bytes = bytes::Bytes::from(pack.bytes);
        if !(self.spares_existing && is_sound_pack(self.target, digest)?) {
            retrying(self.target, || {
                self.target.put(&Area::Packs.key(digest), bytes.clone())
            })?;
        }
        let state = &mut *self.state.lock().unwrap();
        state.packs[pack.number as usize] = Some(digest);
        let mut spare = bytes.try_into_mut().map(Vec::from).unwrap_or_default();
        spare.clear();
        state.spares.push(spare);
        Ok(())
    }

    /// Writes the last pack, and returns the list that the extents point into.
    pub fn finish(&self) -> Result<Vec<Digest>> {
        let last = self.state.lock().unwrap().open.take();
        if let Some(last) = last {
            self.write(last)?;
        }
        let state = self.state.lock().unwrap();
        Ok(state
            .packs
            .iter()
            .map(|pack| pack.expect("every pack was written"))
            .collect())
    }
}
