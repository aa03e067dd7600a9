//! Keeps the local store within its size, and its disk from filling, without being asked.

use super::local::collect_while_alone;
use crate::{Area, Fetcher, Result, Store, cache::Cache, positional::NoteFormat, remote::Remote};

/// The size that the store had after it was last tidied.
const NOTE: &str = "sources/tidied";
const FORMAT: NoteFormat = NoteFormat {
    kind: *b"tidy",
    version: 1,
};

/// A tidying leaves one part in this many of the store's size for what comes next.
const SLACK: u64 = 8;

/// This much of the disk is kept free, or a sixteenth of a small one.
const RESERVE: u64 = 2 << 30;

/// What the store takes, by its stamps and listings. That is quicker than looking at every file.
fn estimated_size(store: &Store, cache: &Cache) -> Result<u64> {
    let mut size = cache.stamped_bytes();
    for area in [Area::Packs, Area::Objects] {
        let items = store.registry().list(area, "")?;
        size += items.iter().map(|item| item.size).sum::<u64>();
    }
    Ok(size)
}

/// The size to which a store that now takes `size` may grow.
fn allowance(store: &Store, size: u64) -> u64 {
    let Ok(disk) = rustix::fs::statvfs(store.path()) else {
        return store.max_size;
    };
    let reserve = RESERVE.min(disk.f_blocks * disk.f_frsize / 16);
    let fitting = (size + disk.f_bavail * disk.f_frsize).saturating_sub(reserve);
    store.max_size.min(fitting)
}

impl Fetcher<'_> {
    /// Drops what can be had again, if the store has no room for `incoming` more bytes. The caller
    /// has pinned what it needs, and holds no lock of the store.
    pub fn make_room(&self, incoming: u64) -> Result<()> {
        self.make_room_beside(&Cache::open(self.store)?, incoming)?;
        Ok(())
    }

    /// Returns whether it has tidied the store, after which `cache` is out of date.
    pub(crate) fn make_room_beside(&self, cache: &Cache, incoming: u64) -> Result<bool> {
        let store = self.store;
        let size = estimated_size(store, cache)?;
        let allowed = allowance(store, size);
        if size + incoming <= allowed {
            return Ok(false);
        }
        // What had to stay last time most likely still has to.
        if let Some(left) = store.read_note::<u64>(NOTE, FORMAT)
            && left <= size
            && size + incoming - left <= allowed / SLACK
        {
            return Ok(false);
        }
        // A run does not wait for a pack or a push to end.
        let Some(_no_writer) = store.registry().try_hold_alone()? else {
            return Ok(false);
        };
        let target = (allowed - allowed / SLACK).saturating_sub(incoming);
        // Nor does it fail for a registry that cannot say what it has, or for a note.
        let _ = collect_while_alone(self, target, false, false);
        let left = estimated_size(store, &Cache::open(store)?)?;
        let _ = store.write_note(NOTE, FORMAT, &left);
        Ok(true)
    }
}
