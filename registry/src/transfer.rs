//! Writes verified pieces of files into the cache, in any order.

use std::{
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering},
};

use foldhash::HashMap;

use crate::{
    Digest, Result, Tree,
    cache::{Cache, is_blank},
    index::{FilePiece, SEGMENT, segment_chain},
    slot::Slot,
    stored::{Content, Frame},
};

/// Files on their way into the cache.
pub(crate) struct Transfer<'a> {
    cache: &'a Cache<'a>,
    files: HashMap<Digest, Incoming>,
}

struct Incoming {
    slot: Slot,
    bytes_to_come: AtomicU64,
}

impl<'a> Transfer<'a> {
    pub fn new(cache: &'a Cache, slots: impl Iterator<Item = Slot>) -> Self {
        let files = slots.map(|slot| {
            (
                slot.digest,
                Incoming {
                    slot,
                    bytes_to_come: AtomicU64::new(slot.size),
                },
            )
        });
        Self {
            cache,
            files: files.collect(),
        }
    }

    /// Prepares for the files that come in segments.
    pub fn reserve(&self) -> Result<()> {
        for Incoming { slot, .. } in self.files.values() {
            if slot.size > SEGMENT {
                self.cache.reserve(slot)?;
            }
        }
        Ok(())
    }

    /// Keeps the sound segments that are already here, and returns those of `frames` that hold the
    /// rest.
    pub fn resume<'i>(&self, tree: &Tree, frames: Vec<&'i Frame>) -> Result<Vec<&'i Frame>> {
        self.reserve()?;
        let mut lacking = Vec::new();
        let mut buffer = Vec::new();
        for frame in frames {
            if !self.keep_segment(tree, frame, &mut buffer)? {
                lacking.push(frame);
            }
        }
        Ok(lacking)
    }

    /// Counts a frame as written if it is a segment that its slot already has.
    fn keep_segment(&self, tree: &Tree, frame: &Frame, buffer: &mut Vec<u8>) -> Result<bool> {
        let Content::Segment { number, chain, .. } = frame.content else {
            return Ok(false);
        };
        let mut files = frame.content.files(tree);
        let Some(incoming) = files.find_map(|(digest, _)| self.files.get(&digest)) else {
            return Ok(false);
        };
        let file = self.cache.read(&incoming.slot)?;
        if is_blank(&file) {
            return Ok(false);
        }
        buffer.resize(frame.content.size(tree) as usize, 0);
        let offset = u64::from(number) * SEGMENT;
        if file.read_exact_at(buffer, offset).is_err() || segment_chain(buffer, number) != chain {
            return Ok(false);
        }
        self.count_segment(incoming, buffer.len() as u64)?;
        Ok(true)
    }

    /// Notes that a segment is in its slot, and seals the file if it was the last.
    fn count_segment(&self, incoming: &Incoming, len: u64) -> Result<()> {
        if incoming.bytes_to_come.fetch_sub(len, Ordering::AcqRel) == len {
            self.cache
                .seal(&incoming.slot, &self.cache.read(&incoming.slot)?)?;
        }
        Ok(())
    }

    pub fn write(&self, piece: FilePiece) -> Result<()> {
        let Some(incoming) = self.files.get(&piece.file) else {
            return Ok(());
        };
        let slot = &incoming.slot;
        if slot.size > SEGMENT {
            self.cache.write_segment(slot, piece.bytes, piece.offset)?;
            return self.count_segment(incoming, piece.bytes.len() as u64);
        }
        // A small file can lie in several frames, and only the first to arrive writes it.
        if incoming.bytes_to_come.swap(0, Ordering::AcqRel) > 0 {
            self.cache.write_whole(slot, piece.bytes)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;
    use crate::{Silent, Store, frames::read_pieces, stored::Index};

    /// A store with the packs of one file of three segments, and an empty cache.
    struct Fixture {
        _folder: tempfile::TempDir,
        store: Store,
        content: Vec<u8>,
        tree: Tree,
        index: Index,
        slot: Slot,
    }

    impl Fixture {
        fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let store = Store::open(folder.path()).unwrap();
            let content = vec![7; 2 * SEGMENT as usize + 100];
            let size = content.len() as u64;
            let written = store.write_tree(None, &Silent, |writer| {
                writer.stream("large".into(), false, size, &mut &content[..])
            });
            let (digest, tree) = written.unwrap();
            let index = Index::load(store.registry(), digest, &tree)
                .unwrap()
                .unwrap();
            let slot = Slot::plain((Digest::of(&content), size));
            Self {
                _folder: folder,
                store,
                content,
                tree,
                index,
                slot,
            }
        }

        /// Runs a transfer that breaks off after `limit` frames, and says how many it needed.
        fn transfer(&self, limit: usize) -> usize {
            let cache = Cache::open(&self.store).unwrap();
            let transfer = Transfer::new(&cache, [self.slot].into_iter());
            let mut frames = transfer
                .resume(&self.tree, self.index.frames.iter().collect())
                .unwrap();
            let needed = frames.len();
            frames.truncate(limit);
            read_pieces(
                self.store.registry(),
                &self.tree,
                &self.index,
                frames,
                &Silent,
                |piece| transfer.write(piece),
            )
            .unwrap();
            needed
        }

        fn path(&self, name: String) -> std::path::PathBuf {
            self.store.path().join("files").join(name)
        }

        fn assert_is_whole(&self) {
            assert!(fs::read(self.path(self.slot.name())).unwrap() == self.content);
            assert!(Cache::open(&self.store).unwrap().is_sound(&self.slot));
        }
    }

    #[test]
    fn an_interrupted_transfer_keeps_its_segments_and_does_not_count_as_sound() {
        let fixture = Fixture::new();
        assert_eq!(fixture.transfer(2), 3);
        assert!(!Cache::open(&fixture.store).unwrap().is_sound(&fixture.slot));
        assert_eq!(fixture.transfer(usize::MAX), 1);
        fixture.assert_is_whole();
    }

    #[test]
    fn a_repair_fetches_only_the_damaged_segment_and_reaches_every_link() {
        let fixture = Fixture::new();
        fixture.transfer(usize::MAX);
        let link = fixture.path("link".into());
        fs::hard_link(fixture.path(fixture.slot.name()), &link).unwrap();
        let file = File::options().write(true).open(&link).unwrap();
        file.write_all_at(&[0], SEGMENT).unwrap();

        assert_eq!(fixture.transfer(usize::MAX), 1);
        fixture.assert_is_whole();
        assert!(fs::read(link).unwrap() == fixture.content);
    }
}
