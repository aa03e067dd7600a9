//! The worker side of writing a tree: read, hash, and compress what is new.

use std::sync::Mutex;

use foldhash::HashMap;

use super::previous::Previous;
use crate::{
    Digest, DiskFile, IoResultExt, Progress, Result, Store,
    frames::read_together,
    index::{SEGMENT, group_id, segment_chain},
    pack::PackWriter,
    stored::Extent,
};

const LEVEL: i32 = 3;

/// This is one more than the level's own minimum, which saves a fifth of the time and costs a
/// hundredth more bytes.
const MIN_MATCH: u32 = 6;

pub(super) enum Input {
    Disk(DiskFile),
    Memory(Vec<u8>),
}

/// A small file, or one segment of a large one.
pub(super) struct Piece {
    /// The file's number, in order of arrival.
    pub file: u32,
    /// `None` for a whole small file.
    pub segment: Option<u32>,
    pub len: usize,
    pub input: Input,
    /// Its hash or chaining value, if the file is unchanged since the last pack.
    pub known: Option<Digest>,
}

/// A piece that has been read. Pieces sort by file, and then by segment.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HashedPiece {
    pub file: u32,
    pub segment: Option<u32>,
    /// A small file's hash, or a segment's chaining value.
    pub hash: Digest,
}

/// A small file in a frame that is written again.
pub(super) struct Member {
    pub size: usize,
    pub is_kept: bool,
}

/// A finished frame.
pub(super) struct Encoded {
    pub pieces: Vec<HashedPiece>,
    pub extent: Extent,
}

/// What the workers share.
pub(super) struct Encoder<'a> {
    pub previous: Previous,
    pub packs: PackWriter<'a>,
    pub progress: &'a dyn Progress,
    pub written: Mutex<HashMap<Digest, Extent>>,
}

/// One worker's buffers.
pub(super) struct Workspace {
    compressor: zstd::bulk::Compressor<'static>,
    raw: Vec<u8>,
    stored: Vec<u8>,
}

pub(crate) fn frame_compressor() -> zstd::bulk::Compressor<'static> {
    let mut compressor = zstd::bulk::Compressor::new(LEVEL).expect("the level is valid");
    compressor
        .set_parameter(zstd::zstd_safe::CParameter::MinMatch(MIN_MATCH))
        .expect("the length is valid");
    compressor
}

impl Workspace {
    pub fn new() -> Self {
        Self {
            compressor: frame_compressor(),
            raw: vec![0; SEGMENT as usize],
            stored: Vec::with_capacity(zstd::zstd_safe::compress_bound(SEGMENT as usize)),
        }
    }
}

fn frame_id(pieces: &[Piece], hashes: &[Digest]) -> Digest {
    if pieces[0].segment.is_some() {
        hashes[0]
    } else {
        group_id(hashes.iter().copied())
    }
}

impl Encoder<'_> {
    pub fn encode(&self, pieces: &[Piece], workspace: &mut Workspace) -> Result<Encoded> {
        let known: Option<Vec<Digest>> = pieces.iter().map(|piece| piece.known).collect();
        let (extent, hashes) = if let Some(hashes) = known
            && let Some(extent) = self.existing(frame_id(pieces, &hashes))
        {
            (extent, hashes)
        } else {
            self.read_and_store(pieces, workspace)?
        };
        self.progress
            .advance(pieces.iter().map(|piece| piece.len as u64).sum());
        let hashed = pieces.iter().zip(hashes).map(|(piece, hash)| HashedPiece {
            file: piece.file,
            segment: piece.segment,
            hash,
        });
        Ok(Encoded {
            pieces: hashed.collect(),
            extent,
        })
    }

    /// Writes a frame of small files again, with only those that are kept.
    pub fn without_dropped(
        &self,
        store: &Store,
        extent: Extent,
        members: impl Iterator<Item = Member>,
    ) -> Result<Extent> {
        let pack = self.packs.finish()?[extent.pack as usize];
        let stored = read_together(store.registry(), pack, &[extent])?.remove(0);
        let raw = zstd::bulk::decompress(&stored, SEGMENT as usize).doing(|| "decompress")?;
        let mut rest = raw.as_slice();
        let mut kept = Vec::with_capacity(raw.len());
        for member in members {
            if let Some(bytes) = rest.split_off(..member.size)
                && member.is_kept
            {
                kept.extend_from_slice(bytes);
            }
        }
        self.packs
            .add(&zstd::bulk::compress(&kept, LEVEL).doing(|| "compress")?)
    }

    /// A frame with this content that the previous tree has, or that was written for this one.
    fn existing(&self, id: Digest) -> Option<Extent> {
        match self.previous.frames.get(&id) {
            Some(&frame) => Some(self.packs.reuse(frame)),
            None => self.written.lock().unwrap().get(&id).copied(),
        }
    }

    fn read_and_store(
        &self,
        pieces: &[Piece],
        workspace: &mut Workspace,
    ) -> Result<(Extent, Vec<Digest>)> {
        let mut hashes = Vec::with_capacity(pieces.len());
        let mut filled = 0;
        for piece in pieces {
            let bytes = &mut workspace.raw[filled..][..piece.len];
            match &piece.input {
                Input::Disk(file) => {
                    file.read_at(bytes, u64::from(piece.segment.unwrap_or(0)) * SEGMENT)?
                }
                Input::Memory(held) => bytes.copy_from_slice(held),
            }
            hashes.push(match piece.segment {
                Some(number) => segment_chain(bytes, number),
                None => Digest::of(bytes),
            });
            filled += piece.len;
        }
        let id = frame_id(pieces, &hashes);
        if let Some(extent) = self.existing(id) {
            return Ok((extent, hashes));
        }
        workspace
            .compressor
            .compress_to_buffer(&workspace.raw[..filled], &mut workspace.stored)
            .doing(|| "compress")?;
        let extent = self.packs.add(&workspace.stored)?;
        self.written.lock().unwrap().insert(id, extent);
        Ok((extent, hashes))
    }
}
