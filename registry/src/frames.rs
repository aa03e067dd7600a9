//! Reads many extents from packs at once: merged range requests, on several threads.

use std::cell::RefCell;

use bytes::Bytes;

use crate::{
    Area, Digest, Error, Progress, Result, Tree,
    index::{FilePiece, SEGMENT},
    parallel::{in_parallel, workers},
    remote::{Remote, retrying},
    stored::{Extent, Frame, Index},
};

/// Neighbours this close are fetched in one request, up to this size.
const MAX_GAP: u32 = 64 << 10;
const MAX_REQUEST: u32 = 4 << 20;

/// Calls `each` with the stored bytes of every extent, once they match its checksum. It uses at most `threads` threads, and merges requests up to `request_size`.
pub(crate) fn read_extents<T: Send>(
    source: &dyn Remote,
    packs: &[Digest],
    wanted: Vec<(Extent, T)>,
    (threads, request_size): (usize, u32),
    progress: &dyn Progress,
    each: impl Fn(T, Bytes, Digest) -> Result<()> + Sync,
) -> Result<()> {
    progress.expect(wanted.iter().map(|(extent, _)| u64::from(extent.len)).sum());
    in_parallel(requests(wanted, request_size), workers().max(source.connections()).min(threads), |request| {
        let pack = packs[request[0].0.pack as usize];
        let extents: Vec<_> = request.iter().map(|(extent, _)| *extent).collect();
        let stored = read_together(source, pack, &extents)?;
        request.into_iter().zip(stored).try_for_each(|((extent, item), bytes)| {
            each(item, bytes, pack).inspect(|()| progress.advance(extent.len.into()))
        })
    })
}

fn requests<T>(mut wanted: Vec<(Extent, T)>, size: u32) -> Vec<Vec<(Extent, T)>> {
    wanted.sort_by_key(|(extent, _)| (extent.pack, extent.offset));
    let mut requests: Vec<Vec<(Extent, T)>> = Vec::new();
    for (extent, item) in wanted {
        let joins = |request: &&mut Vec<(Extent, T)>| {
            let (first, last) = (request[0].0, request[request.len() - 1].0);
            first.pack == extent.pack
                && extent.offset.saturating_sub(last.offset + last.len) <= MAX_GAP
                && extent.offset + extent.len - first.offset <= size
        };
        match requests.last_mut().filter(joins) {
            Some(request) => request.push((extent, item)),
            None => requests.push(vec![(extent, item)]),
        }
    }
    requests
}

/// Reads extents of one pack, sorted by offset, in one request.
pub(crate) fn read_together(source: &dyn Remote, pack: Digest, extents: &[Extent]) -> Result<Vec<Bytes>> {
    let key = Area::Packs.key(pack);
    let start = extents[0].offset;
    let end = extents.iter().map(|extent| extent.offset + extent.len).max().unwrap_or(start);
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
        let cut = |extent: &Extent| {
            let stored = bytes.slice((extent.offset - start) as usize..).slice(..extent.len as usize);
            let sound = Digest::of(&stored) == extent.check;
            sound.then_some(stored).ok_or_else(|| corrupt(format!("the frame at byte {} has changed", extent.offset)))
        };
        extents.iter().map(cut).collect()
    })
}

/// Decompresses one frame, and calls `each` with the parts of files in it once they are verified.
pub(crate) fn open_frame(
    tree: &Tree,
    frame: &Frame,
    stored: &[u8],
    pack: Digest,
    each: impl FnMut(FilePiece) -> Result<()>,
) -> Result<()> {
    thread_local! {
        static DECODER: RefCell<(zstd::bulk::Decompressor<'static>, Vec<u8>)> =
            RefCell::new((Default::default(), Vec::with_capacity(SEGMENT as usize)));
    }
    DECODER.with_borrow_mut(|(decoder, raw)| {
        // The buffer never grows, so a decompression bomb stops at one segment.
        let size = decoder.decompress_to_buffer(stored, raw).map_err(|why| why.to_string());
        let parts = size.and_then(|size| frame.content.parts(tree, &raw[..size]));
        parts.map_err(|why| Error::corrupt(Area::Packs.key(pack), why))?.into_iter().try_for_each(each)
    })
}

/// Calls `each` with the verified parts of files in `frames`.
pub(crate) fn read_parts<'a>(
    source: &dyn Remote,
    (tree, index): (&Tree, &Index),
    frames: impl IntoIterator<Item = &'a Frame>,
    progress: &dyn Progress,
    each: impl Fn(FilePiece) -> Result<()> + Sync,
) -> Result<()> {
    let wanted = frames.into_iter().map(|frame| (frame.extent, frame)).collect();
    read_extents(source, &index.packs, wanted, (usize::MAX, MAX_REQUEST), progress, |frame, stored, pack| {
        open_frame(tree, frame, &stored, pack, &each)
    })
}

#[test]
fn a_decompression_bomb_stops_at_one_segment() {
    let node = crate::Node::File { digest: Digest::of(b"x"), size: 1, executable: false };
    let tree = Tree::new(vec![crate::TreeEntry { path: "x".into(), node }]).unwrap();
    let bomb = zstd::encode_all(std::io::Read::take(std::io::repeat(0), 256 << 20), 1).unwrap();
    let extent = Extent { pack: 0, offset: 0, len: bomb.len() as u32, check: Digest::of(&bomb) };
    let frame = Frame { content: crate::stored::Content::Files(vec![0]), extent };
    let error = open_frame(&tree, &frame, &bomb, extent.check, |_| Ok(())).unwrap_err();
    assert!(error.to_string().contains("too small"), "{error}");
}
