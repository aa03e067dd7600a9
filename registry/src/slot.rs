//! The names of the files in the cache.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::{Digest, Node, Tree, stamp::Stamp};

pub(crate) fn file_mode(executable: bool) -> u32 {
    if executable { 0o755 } else { 0o644 }
}

/// One inode in the cache. The execute bit belongs to the inode. So does identity: the loader takes
/// two paths to one inode for one library, so equal files in a tree each get a copy of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Slot {
    pub digest: Digest,
    pub size: u64,
    pub executable: bool,
    pub copy: u32,
}

impl Slot {
    /// The slot of each of the tree's entries. Empty files have none.
    pub fn of(tree: &Tree) -> Vec<Option<Self>> {
        let mut copies =
            HashMap::with_capacity_and_hasher(tree.entries().len(), Default::default());
        let mut slots = Vec::with_capacity(tree.entries().len());
        for entry in tree.entries() {
            if let Node::File {
                digest,
                size,
                executable,
            } = entry.node
                && size > 0
            {
                // A small key is quicker. Files that agree in it only skip a number.
                let key = u64::from_le_bytes(*digest.0.first_chunk().expect("a hash is longer"));
                let earlier_copies = copies.entry((key, executable)).or_insert(0);
                slots.push(Some(Self {
                    digest,
                    size,
                    executable,
                    copy: *earlier_copies,
                }));
                *earlier_copies += 1;
            } else {
                slots.push(None);
            }
        }
        slots
    }

    /// The first slot for some content, given as its hash and size.
    pub fn plain((digest, size): (Digest, u64)) -> Self {
        Self {
            digest,
            size,
            executable: false,
            copy: 0,
        }
    }

    pub fn file(&self) -> (Digest, u64) {
        (self.digest, self.size)
    }

    pub fn name(&self) -> String {
        format!(
            "{}-{}{}",
            self.digest,
            if self.executable { 'x' } else { 'r' },
            self.copy
        )
    }

    /// Whether a file shows all that `stat` should. That says nothing of its content.
    pub fn looks_like(&self, stamp: Stamp) -> bool {
        stamp.kind().is_file()
            && stamp.size == self.size
            && stamp.permissions() == file_mode(self.executable)
            && stamp.has_fixed_time()
    }

    /// The content that a file of this name holds all or part of, if the name is a slot's.
    pub fn content_of(name: &str) -> Option<Digest> {
        let (digest, rest) = name.split_once('-')?;
        rest.strip_prefix(['r', 'x'])?.parse::<u32>().ok()?;
        digest.parse().ok()
    }
}
