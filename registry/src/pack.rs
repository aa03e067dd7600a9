//! Gathers frames into packs: large files, named by their hash, that are read by range.

use std::sync::Mutex;

use foldhash::HashMap;

use crate::{
    Area, Digest, Result,
    remote::{Remote, retrying},
    stored::Extent,
};

/// A pack is closed once it reaches this size.
pub(crate) const PACK_SIZE: usize = 64 << 20;

/// The largest pack that a server takes.
pub(crate) const MAX_PACK: u64 = 2 * PACK_SIZE as u64;

/// Takes frames from any thread, and writes each pack as it fills.
pub(crate) struct PackWriter<'a> {
    target: &'a dyn Remote,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By number. One that is still being filled or written has no digest yet.
    packs: Vec<Option<Digest>>,
    numbers: HashMap<Digest, u32>,
    open: Option<(u32, Vec<u8>)>,
    /// The buffers of written packs. Fresh memory costs a page fault for every 4 KiB.
    spares: Vec<Vec<u8>>,
}

impl<'a> PackWriter<'a> {
    pub fn new(target: &'a dyn Remote) -> Self {
        Self { target, state: Mutex::default() }
    }

    pub fn add(&self, frame: &[u8]) -> Result<Extent> {
        let check = Digest::of(frame);
        let mut guard = self.state.lock().unwrap();
        let state = &mut *guard;
        let (pack, bytes) = state.open.get_or_insert_with(|| {
            state.packs.push(None);
            (state.packs.len() as u32 - 1, state.spares.pop().unwrap_or_default())
        });
        let extent = Extent { pack: *pack, offset: bytes.len() as u32, len: frame.len() as u32, check };
        bytes.extend_from_slice(frame);
        let full = state.open.take_if(|(_, bytes)| bytes.len() >= PACK_SIZE);
        drop(guard);
        self.write(full)?;
        Ok(extent)
    }

    /// Refers to a frame that the target already holds.
    pub fn reuse(&self, pack: Digest, extent: Extent) -> Extent {
        let state = &mut *self.state.lock().unwrap();
        let pack = *state.numbers.entry(pack).or_insert_with(|| {
            state.packs.push(Some(pack));
            state.packs.len() as u32 - 1
        });
        Extent { pack, ..extent }
    }

    fn write(&self, pack: Option<(u32, Vec<u8>)>) -> Result<()> {
        if let Some((number, bytes)) = pack {
            let digest = Digest::of(&bytes);
            let bytes = bytes::Bytes::from(bytes);
            retrying(self.target, || self.target.put(&Area::Packs.key(digest), bytes.clone()))?;
            let state = &mut *self.state.lock().unwrap();
            state.packs[number as usize] = Some(digest);
            let mut spare = bytes.try_into_mut().map(Vec::from).unwrap_or_default();
            spare.clear();
            state.spares.push(spare);
        }
        Ok(())
    }

    /// Writes the last pack, and returns the list that the extents point into.
    pub fn finish(&self) -> Result<Vec<Digest>> {
        let last = self.state.lock().unwrap().open.take();
        self.write(last)?;
        Ok(self.state.lock().unwrap().packs.iter().map(|pack| pack.expect("every pack was written")).collect())
    }
}
