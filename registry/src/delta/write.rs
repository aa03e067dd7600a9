//! Encodes files against bases that the cache holds, and gathers the patches into packs.

use std::{collections::BTreeMap, ops::Range, sync::Mutex};

use bytes::Bytes;
use rockrun_base::parallel::{in_parallel, workers};

use super::{FileId, PIECE, codec, pieces, search::Base};
use crate::{
    Digest, IoResultExt, Progress, Result,
    cache::Cache,
    index::{SEGMENT, segment_chain},
    pack::PackWriter,
    stored::{Extent, Patch},
};

/// Each worker holds a piece, its streams and a compressor, about 60 MB in all.
const WORKERS: usize = 8;

pub(super) fn threads() -> usize {
    workers().min(WORKERS)
}

pub(crate) struct PatchWriter<'a> {
    cache: &'a Cache<'a>,
    progress: &'a dyn Progress,
    packs: PackWriter<'a>,
    patches: Mutex<Vec<Patch>>,
}

struct EncodedPiece {
    extent: Extent,
    chains: Vec<Digest>,
    uses_base: bool,
}

impl<'a> PatchWriter<'a> {
    pub fn new(cache: &'a Cache, packs: PackWriter<'a>, progress: &'a dyn Progress) -> Self {
        Self {
            cache,
            progress,
            packs,
            patches: Mutex::default(),
        }
    }

    /// Encodes each file against its base. `read` gives one piece of a file.
    pub fn add_all(
        &self,
        pairs: Vec<(FileId, Option<FileId>)>,
        read: impl Fn(FileId, Range<u64>) -> Result<Bytes> + Sync,
    ) -> Result<()> {
        // A file of one or two pieces cannot keep the workers busy, so those go side by side.
        let (medium, large): (Vec<_>, Vec<_>) = pairs
            .into_iter()
            .partition(|((_, size), _)| *size <= 2 * PIECE);
        in_parallel(medium, threads().min(WORKERS / 2), |(file, base)| {
            self.add(file, base, 1, |range| read(file, range))
        })?;
        for (file, base) in large {
            self.add(file, base, threads(), |range| read(file, range))?;
        }
        Ok(())
    }

    pub(super) fn add(
        &self,
        file: FileId,
        base: Option<FileId>,
        threads: usize,
        read: impl Fn(Range<u64>) -> Result<Bytes> + Sync,
    ) -> Result<()> {
        let (_, size) = file;
        let mapped = self.cache.map(base)?;
        let older = Base::new(&mapped);
        let by_offset = Mutex::new(BTreeMap::new());
        in_parallel(pieces(size).collect(), threads, |range| -> Result<()> {
            let start = range.start;
            let piece = read(range)?;
            let encoded = older.encode(&piece, start as usize).doing(|| "compress")?;
            let mut chains = Vec::new();
            if size > SEGMENT {
                let numbers = (start / SEGMENT) as u32..;
                for (segment, number) in piece.chunks(SEGMENT as usize).zip(numbers) {
                    chains.push(segment_chain(segment, number));
                }
            }
            let done = EncodedPiece {
                extent: self.packs.add(&encoded)?,
                chains,
                uses_base: codec::uses_base(&encoded),
            };
            by_offset.lock().unwrap().insert(start, done);
            self.progress.advance(piece.len() as u64);
            Ok(())
        })?;
        let done = Vec::from_iter(by_offset.into_inner().unwrap().into_values());
        self.patches.lock().unwrap().push(Patch {
            file,
            // Nobody should have to fetch a base that has only its name in common with the file.
            base: base.filter(|_| done.iter().any(|piece| piece.uses_base)),
            pieces: done.iter().map(|piece| piece.extent).collect(),
            chains: done.into_iter().flat_map(|piece| piece.chains).collect(),
        });
        Ok(())
    }

    /// Writes the last pack. Returns the patches, and the packs that their pieces point into.
    pub fn finish(self) -> Result<(Vec<Patch>, Vec<Digest>)> {
        let packs = self.packs.finish()?;
        Ok((self.patches.into_inner().unwrap(), packs))
    }
}
