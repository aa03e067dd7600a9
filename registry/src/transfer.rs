//! Writes verified parts of files into the cache, in any order.

use std::{
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering},
};

use foldhash::{HashMap, HashSet};

use crate::{
    Digest, IoResultExt, Result, Tree,
    cache::Cache,
    index::{FilePiece, SEGMENT, segment_chain},
    slot::Slot,
    stored::{Content, Frame, Index},
};

/// Files on their way into the cache, each with the number of its bytes still to come.
pub(crate) struct Transfer<'a> {
    cache: &'a Cache<'a>,
    files: HashMap<Digest, (Slot, AtomicU64)>,
}

impl<'a> Transfer<'a> {
    /// Chooses the frames to read. Segments that an interrupted transfer left are kept.
    pub fn plan<'i>(cache: &'a Cache, tree: &Tree, index: &'i Index, slots: &[Slot]) -> Result<(Self, Vec<&'i Frame>)> {
        let files: HashMap<_, _> = slots.iter().map(|slot| (slot.digest, (*slot, AtomicU64::new(slot.size)))).collect();
        let mut small: HashSet<Digest> = files.keys().copied().collect();
        let (mut frames, mut leftover, mut buffer) = (Vec::new(), None, Vec::new());
        for frame in &index.frames {
            let Content::Segment { number, chain, .. } = frame.content else {
                if frame.content.files(tree).filter(|(digest, _)| small.remove(digest)).count() > 0 {
                    frames.push(frame);
                }
                continue;
            };
            let Some((slot, to_come)) = frame.content.files(tree).find_map(|(digest, _)| files.get(&digest)) else {
                continue;
            };
            if number == 0 {
                leftover = cache.leftover(slot).map(|file| (slot.digest, file));
                if leftover.is_none() {
                    cache.create(slot)?.set_len(slot.size).doing(|| cache.writing())?;
                }
            }
            let size = frame.content.size(tree);
            let kept = leftover.as_ref().filter(|(digest, _)| *digest == slot.digest).filter(|(_, file)| {
                buffer.resize(size as usize, 0);
                file.read_exact_at(&mut buffer, u64::from(number) * SEGMENT).is_ok()
                    && segment_chain(&buffer, number) == chain
            });
            match kept {
                Some((_, file)) if to_come.fetch_sub(size, Ordering::AcqRel) == size => cache.seal(slot, file)?,
                Some(_) => {}
                None => frames.push(frame),
            }
        }
        Ok((Self { cache, files }, frames))
    }

    /// For files of which every byte will be written.
    pub fn afresh(cache: &'a Cache, slots: impl Iterator<Item = Slot>) -> Result<Self> {
        let files: HashMap<_, _> = slots.map(|slot| (slot.digest, (slot, AtomicU64::new(slot.size)))).collect();
        for (slot, _) in files.values().filter(|(slot, _)| slot.size > SEGMENT) {
            cache.create(slot)?.set_len(slot.size).doing(|| cache.writing())?;
        }
        Ok(Self { cache, files })
    }

    pub fn write(&self, part: FilePiece) -> Result<()> {
        let Some((slot, to_come)) = self.files.get(&part.file) else { return Ok(()) };
        if slot.size <= SEGMENT {
            // A small file can lie in several frames.
            if to_come.swap(0, Ordering::AcqRel) > 0 {
                let file = self.cache.create(slot)?;
                file.write_all_at(part.bytes, 0).doing(|| self.cache.writing())?;
                self.cache.seal(slot, &file)?;
            }
            return Ok(());
        }
        let (file, len) = (self.cache.write_at(slot, part.bytes, part.offset)?, part.bytes.len() as u64);
        if to_come.fetch_sub(len, Ordering::AcqRel) == len { self.cache.seal(slot, &file) } else { Ok(()) }
    }
}
