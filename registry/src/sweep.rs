//! Notices a reader that wants a whole tree, so that it need not wait for one file after another.

use foldhash::HashSet;

use crate::{Digest, slot::Slot};

/// A reader of fewer files than this loses little by asking for each.
const MIN_FILES: usize = 256;

/// Each fetch of a sweep takes this many times the bytes that it has read so far.
const GROWTH: u64 = 3;

/// What has become of the files that this command fetched for one checkout.
#[derive(Default)]
pub(crate) struct Sweep {
    unread: HashSet<Digest>,
    read_files: usize,
    read_bytes: u64,
}

impl Sweep {
    pub fn note_fetched(&mut self, files: impl Iterator<Item = Digest>) {
        self.unread.extend(files);
    }

    pub fn note_read(&mut self, slot: &Slot) {
        if self.unread.remove(&slot.digest) {
            self.read_files += 1;
            self.read_bytes += slot.size;
        }
    }

    /// How many bytes to fetch beyond the next file. Small files arrive with their neighbours, and
    /// only a sweep reads most of those. A wrong guess costs a few times what was read.
    pub fn bytes_ahead(&self) -> u64 {
        if self.read_files >= MIN_FILES && self.read_files >= self.unread.len() {
            GROWTH * self.read_bytes
        } else {
            0
        }
    }
}
