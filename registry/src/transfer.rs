//! Writes verified pieces of files into the cache, in any order.

use std::{
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering},
};

use foldhash::{HashMap, HashSet};

use crate::{
    Digest, IoResultExt, Result, Tree,
    cache::{Cache, Leftover},
    index::{FilePiece, SEGMENT, segment_chain},
    slot::Slot,
    stored::{Content, Frame, Index},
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

    /// Prepares for every byte of every file to be written.
    pub fn start_afresh(&self) -> Result<()> {
        for Incoming { slot, .. } in self.files.values() {
            if slot.size > SEGMENT {
                self.cache.start_partial(slot)?;
            }
        }
        Ok(())
    }

    /// Keeps the sound segments that are already here, and returns the frames that hold the rest.
    pub fn resume<'i>(&self, tree: &Tree, index: &'i Index) -> Result<Vec<&'i Frame>> {
        let mut frames = Vec::new();
        let mut unplanned: HashSet<Digest> = self.files.keys().copied().collect();
        // A file's segments follow one another in an index, so one leftover is open at a time.
        let mut leftover = None;
        let mut buffer = Vec::new();
        for frame in &index.frames {
            let Content::Segment { number, chain, .. } = frame.content else {
                let mut is_wanted = false;
                for (digest, _) in frame.content.files(tree) {
                    is_wanted |= unplanned.remove(&digest);
                }
                if is_wanted {
                    frames.push(frame);
                }
                continue;
            };
            let Some(incoming) = frame
                .content
                .files(tree)
                .find_map(|(digest, _)| self.files.get(&digest))
            else {
                continue;
            };
            if number == 0 {
                leftover = self
                    .cache
                    .resume_partial(&incoming.slot)?
                    .map(|found| (incoming.slot, found));
            }
            if let Some((slot, leftover)) = &leftover
                && *slot == incoming.slot
            {
                buffer.resize(frame.content.size(tree) as usize, 0);
                if self.keep_segment(incoming, leftover, number, chain, &mut buffer)? {
                    continue;
                }
            }
            frames.push(frame);
        }
        Ok(frames)
    }

    /// Takes a segment from `leftover` if it is sound there, and says whether it was. `buffer` has
    /// the segment's size.
    fn keep_segment(
        &self,
        incoming: &Incoming,
        leftover: &Leftover,
        number: u32,
        chain: Digest,
        buffer: &mut [u8],
    ) -> Result<bool> {
        let (Leftover::Partial(file) | Leftover::Damaged(file)) = leftover;
        let offset = u64::from(number) * SEGMENT;
        if file.read_exact_at(buffer, offset).is_err() || segment_chain(buffer, number) != chain {
            return Ok(false);
        }
        if let Leftover::Damaged(_) = leftover {
            self.cache.write_partial(&incoming.slot, buffer, offset)?;
        }
        self.count_segment(incoming, buffer.len() as u64)?;
        Ok(true)
    }

    /// Notes that a segment is in the partial file, and finishes the file if it was the last.
    fn count_segment(&self, incoming: &Incoming, len: u64) -> Result<()> {
        if incoming.bytes_to_come.fetch_sub(len, Ordering::AcqRel) == len {
            self.cache.finish_partial(&incoming.slot)?;
        }
        Ok(())
    }

    pub fn write(&self, piece: FilePiece) -> Result<()> {
        let Some(incoming) = self.files.get(&piece.file) else {
            return Ok(());
        };
        let slot = &incoming.slot;
        if slot.size > SEGMENT {
            self.cache.write_partial(slot, piece.bytes, piece.offset)?;
            return self.count_segment(incoming, piece.bytes.len() as u64);
        }
        // A small file can lie in several frames, and only the first to arrive writes it.
        if incoming.bytes_to_come.swap(0, Ordering::AcqRel) > 0 {
            let file = self.cache.create(slot)?;
            file.write_all_at(piece.bytes, 0)
                .doing(|| self.cache.writing())?;
            self.cache.seal(slot, &file)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use rockrun_base::mapped;

    use super::*;
    use crate::{Silent, Store, frames::read_pieces};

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
            let mut frames = transfer.resume(&self.tree, &self.index).unwrap();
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
            assert!(!self.path(self.slot.partial_name()).exists());
        }
    }

    #[test]
    fn an_interrupted_transfer_keeps_its_segments_outside_the_slot() {
        let fixture = Fixture::new();
        assert_eq!(fixture.transfer(2), 3);
        assert!(!fixture.path(fixture.slot.name()).exists());
        assert_eq!(fixture.transfer(usize::MAX), 1);
        fixture.assert_is_whole();
    }

    #[test]
    fn repairing_a_file_does_not_write_to_the_inode_that_is_mapped() {
        let fixture = Fixture::new();
        fixture.transfer(usize::MAX);
        let file = File::options()
            .read(true)
            .write(true)
            .open(fixture.path(fixture.slot.name()))
            .unwrap();
        file.write_all_at(&[0], SEGMENT).unwrap();
        let map = mapped::map(&file).unwrap();

        assert_eq!(fixture.transfer(usize::MAX), 1);
        fixture.assert_is_whole();
        assert_eq!(map[SEGMENT as usize], 0);
    }
}
