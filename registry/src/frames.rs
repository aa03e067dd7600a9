//! Reads many extents from packs at once: merged range requests, on several threads.

use std::cell::RefCell;

use bytes::Bytes;
use rockrun_base::parallel::{in_parallel, workers};

use crate::{
    Area, Digest, Error, Progress, Result, Tree,
    index::{FilePiece, SEGMENT},
    remote::{Remote, retrying},
    stored::{Extent, Frame, Index},
};

/// Extents with no more than this many bytes between them are fetched in one request.
const MAX_GAP: u32 = 64 << 10;

/// How a read is spread over requests and threads.
#[derive(Clone, Copy)]
pub(crate) struct ReadLimits {
    pub threads: usize,
    /// Neighbouring extents are merged into requests of up to this many bytes.
    pub request_size: u32,
}

const FRAME_LIMITS: ReadLimits = ReadLimits {
    threads: usize::MAX,
    request_size: 4 << 20,
};

/// Neighbouring extents of one pack, sorted by offset, each with what the caller wants it for.
struct Request<T> {
    extents: Vec<Extent>,
    items: Vec<T>,
}

impl<T> Request<T> {
    fn can_take(&self, extent: Extent, max_size: u32) -> bool {
        let first = self.extents[0];
        let last = self.extents[self.extents.len() - 1];
        first.pack == extent.pack
            && extent.offset.saturating_sub(last.offset + last.len) <= MAX_GAP
            && extent.offset + extent.len - first.offset <= max_size
    }
}

/// Calls `each` with every item, the stored bytes of its extent once they match their checksum,
/// and the pack that they came from.
pub(crate) fn read_extents<T: Send>(
    source: &dyn Remote,
    packs: &[Digest],
    wanted: Vec<(Extent, T)>,
    limits: ReadLimits,
    progress: &dyn Progress,
    each: impl Fn(T, Bytes, Digest) -> Result<()> + Sync,
) -> Result<()> {
    progress.expect(wanted.iter().map(|(extent, _)| u64::from(extent.len)).sum());
    let threads = workers().max(source.connections()).min(limits.threads);
    in_parallel(
        merge_into_requests(wanted, limits.request_size),
        threads,
        |request| {
            if progress.is_cancelled() {
                return Err(Error::Refused("the download was interrupted".into()));
            }
            let pack = packs[request.extents[0].pack as usize];
            let stored = read_together(source, pack, &request.extents)?;
            for (item, bytes) in request.items.into_iter().zip(stored) {
                let len = bytes.len() as u64;
                each(item, bytes, pack)?;
                progress.advance(len);
            }
            Ok(())
        },
    )
}

fn merge_into_requests<T>(mut wanted: Vec<(Extent, T)>, max_size: u32) -> Vec<Request<T>> {
    wanted.sort_by_key(|(extent, _)| (extent.pack, extent.offset));
    let mut requests: Vec<Request<T>> = Vec::new();
    for (extent, item) in wanted {
        if let Some(request) = requests.last_mut()
            && request.can_take(extent, max_size)
        {
            request.extents.push(extent);
            request.items.push(item);
        } else {
            requests.push(Request {
                extents: vec![extent],
                items: vec![item],
            });
        }
    }
    requests
}

/// Reads extents of one pack, sorted by offset, in one request.
pub(crate) fn read_together(
    source: &dyn Remote,
    pack: Digest,
    extents: &[Extent],
) -> Result<Vec<Bytes>> {
    let key = Area::Packs.key(pack);
    let start = extents[0].offset;
    let end = extents
        .iter()
        .map(|extent| extent.offset + extent.len)
        .max()
        .unwrap_or(start);
    let corrupt = |why: String| {
        let damage = Error::corrupt(format!("{key} in {source}"), why);
        source.passes_over(&key, &damage);
        damage
    };
    retrying(source, || {
        let bytes = source.get_range(&key, start.into()..end.into())?;
        if bytes.len() != (end - start) as usize {
            return Err(corrupt(format!("it ends before byte {end}")));
        }
        let mut frames = Vec::with_capacity(extents.len());
        for extent in extents {
            let from = (extent.offset - start) as usize;
            let stored = bytes.slice(from..from + extent.len as usize);
            if Digest::of(&stored) != extent.check {
                return Err(corrupt(format!(
                    "the frame at byte {} has changed",
                    extent.offset
                )));
            }
            frames.push(stored);
        }
        Ok(frames)
    })
}

/// Decompresses one frame, and calls `each` with the pieces of files in it once they are verified.
pub(crate) fn open_frame(
    tree: &Tree,
    frame: &Frame,
    stored: &[u8],
    pack: Digest,
    mut each: impl FnMut(FilePiece) -> Result<()>,
) -> Result<()> {
    thread_local! {
        static DECODER: RefCell<(zstd::bulk::Decompressor<'static>, Vec<u8>)> =
            RefCell::new((Default::default(), Vec::with_capacity(SEGMENT as usize)));
    }
    DECODER.with_borrow_mut(|(decoder, raw)| {
        // The buffer never grows, so a decompression bomb stops at one segment.
        let corrupt = |why: String| Error::corrupt(Area::Packs.key(pack), why);
        let size = decoder
            .decompress_to_buffer(stored, raw)
            .map_err(|why| corrupt(why.to_string()))?;
        for piece in frame.content.pieces(tree, &raw[..size]).map_err(corrupt)? {
            each(piece)?;
        }
        Ok(())
    })
}

/// Calls `each` with the verified pieces of files in `frames`.
pub(crate) fn read_pieces<'a>(
    source: &dyn Remote,
    tree: &Tree,
    index: &Index,
    frames: impl IntoIterator<Item = &'a Frame>,
    progress: &dyn Progress,
    each: impl Fn(FilePiece) -> Result<()> + Sync,
) -> Result<()> {
    let wanted = frames
        .into_iter()
        .map(|frame| (frame.extent, frame))
        .collect();
    read_extents(
        source,
        &index.packs,
        wanted,
        FRAME_LIMITS,
        progress,
        |frame, stored, pack| open_frame(tree, frame, &stored, pack, &each),
    )
}

/// Reads extents, and checks no more than their checksums.
pub(crate) fn check_extents(
    source: &dyn Remote,
    packs: &[Digest],
    extents: impl Iterator<Item = Extent>,
    progress: &dyn Progress,
) -> Result<()> {
    let wanted = extents.map(|extent| (extent, ())).collect();
    read_extents(source, packs, wanted, FRAME_LIMITS, progress, |(), _, _| {
        Ok(())
    })
}

#[test]
fn a_decompression_bomb_stops_at_one_segment() {
    let node = crate::Node::File {
        digest: Digest::of(b"x"),
        size: 1,
        executable: false,
    };
    let tree = Tree::new(vec![crate::TreeEntry {
        path: "x".into(),
        node,
    }])
    .unwrap();
    let bomb = zstd::encode_all(std::io::Read::take(std::io::repeat(0), 256 << 20), 1).unwrap();
    let extent = Extent {
        pack: 0,
        offset: 0,
        len: bomb.len() as u32,
        check: Digest::of(&bomb),
    };
    let frame = Frame {
        content: crate::stored::Content::Files(vec![0]),
        extent,
    };
    let error = open_frame(&tree, &frame, &bomb, extent.check, |_| Ok(())).unwrap_err();
    assert!(error.to_string().contains("too small"), "{error}");
}
