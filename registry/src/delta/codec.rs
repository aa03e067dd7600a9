//! Encodes one piece of a file against an older file, and decodes it.
//!
//! Relinking moves code and changes an address every few bytes, so exact matches are short. As in
//! bsdiff, long *nearly* equal stretches are copied and then corrected. The corrections are
//! differences of 32-bit words, which repeat wherever many addresses moved by the same amount.

use std::io;

use bstr::BString;

use super::search::{Base, Stretch, common};
use crate::positional;

const LEVEL: i32 = 12;

impl Base<'_> {
    /// Encodes the piece that lies at `offset` in its file. The result is four streams, each
    /// compressed alone: the stretches, the new bytes, where corrections go, and the corrections.
    pub fn encode(&self, piece: &[u8], offset: usize) -> io::Result<Vec<u8>> {
        let mut steps = Vec::new();
        let mut fresh = Vec::new();
        let mut corrections = Corrections::default();
        // The last stretch ended at these positions in the piece and in the base.
        let mut done = 0;
        let mut cursor = offset;
        for stretch in self.stretches(piece, offset) {
            let Stretch { start, end, from } = stretch;
            let new = start - done;
            fresh.extend(&piece[done..start]);
            put(&mut steps, new as u64);
            put(&mut steps, (end - start) as u64);
            put(&mut steps, zigzag(from as i64 - (cursor + new) as i64));
            corrections.add(piece, self.bytes, stretch);
            done = end;
            cursor = from + end - start;
        }
        fresh.extend(&piece[done..]);
        let streams = [
            compress(&steps)?,
            compress(&fresh)?,
            compress(&corrections.gaps)?,
            compress(&corrections.fixes)?,
        ];
        let mut encoded = Vec::new();
        positional::append(&mut encoded, &streams);
        Ok(encoded)
    }
}

/// The words in which a piece differs from the stretches that it copies.
#[derive(Default)]
struct Corrections {
    /// The distance of each word from the one before.
    gaps: Vec<u8>,
    /// What to add to each word.
    fixes: Vec<u8>,
    /// Where the last word lies in the piece.
    last: usize,
}

impl Corrections {
    fn add(&mut self, piece: &[u8], base: &[u8], Stretch { start, end, from }: Stretch) {
        let mut at = start;
        loop {
            at += common(&piece[at..end], &base[from + at - start..]);
            if at == end {
                return;
            }
            // At a stretch's end the word is short. Adding its difference to a whole word leaves
            // the other bytes as they are.
            let len = (end - at).min(4);
            let new = short_word(&piece[at..at + len]);
            let old = short_word(&base[from + at - start..][..len]);
            put(&mut self.gaps, (at - self.last) as u64);
            self.fixes.extend(new.wrapping_sub(old).to_le_bytes());
            self.last = at;
            at += len;
        }
    }
}

fn compress(stream: &[u8]) -> io::Result<BString> {
    if stream.is_empty() {
        return Ok(BString::default());
    }
    Ok(zstd::bulk::compress(stream, LEVEL)?.into())
}

/// Returns `None` if the stream is malformed, or would take more than `limit` bytes.
fn decompress(stream: &[u8], limit: u64) -> Option<Vec<u8>> {
    if stream.is_empty() {
        return Some(Vec::new());
    }
    match zstd::zstd_safe::get_frame_content_size(stream) {
        Ok(Some(size)) if size <= limit => zstd::bulk::decompress(stream, size as usize).ok(),
        _ => None,
    }
}

/// Moves the sign to the lowest bit, so that a small negative number is short too.
fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

fn unzigzag(number: u64) -> isize {
    (number >> 1) as isize ^ -((number & 1) as isize)
}

/// Up to four bytes, as a little-endian number.
fn short_word(bytes: &[u8]) -> u32 {
    bytes
        .iter()
        .rev()
        .fold(0, |word, &byte| word << 8 | u32::from(byte))
}

/// Appends a number as a varint: seven bits to a byte, the lowest first.
fn put(stream: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        stream.push(number as u8 | 0x80);
        number >>= 7;
    }
    stream.push(number as u8);
}

fn take(stream: &mut &[u8]) -> Option<u64> {
    let len = stream.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    Some(
        stream
            .split_off(..len)?
            .iter()
            .rev()
            .fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)),
    )
}

/// Whether an encoded piece copies anything from its base.
pub(super) fn uses_base(encoded: &[u8]) -> bool {
    positional::decode::<[BString; 4]>(encoded, "a delta")
        .is_ok_and(|[steps, ..]| !steps.is_empty())
}

/// Rebuilds in `piece` the `len` bytes at `offset` of a file. Returns `None` if the delta is
/// malformed; one that is merely wrong is caught by the file's hash.
pub(super) fn decode(
    base: &[u8],
    encoded: &[u8],
    offset: usize,
    len: usize,
    piece: &mut Vec<u8>,
) -> Option<()> {
    let [steps, fresh, gaps, fixes]: [BString; 4] = positional::decode(encoded, "a delta").ok()?;
    let limit = 2 * len as u64 + 64;
    piece.clear();
    copy_stretches(
        base,
        &decompress(&steps, limit)?,
        &decompress(&fresh, limit)?,
        offset,
        len,
        piece,
    )?;
    if piece.len() != len {
        return None;
    }
    apply_corrections(
        &decompress(&gaps, limit)?,
        &decompress(&fixes, limit)?,
        piece,
    )
}

fn copy_stretches(
    base: &[u8],
    mut steps: &[u8],
    mut fresh: &[u8],
    offset: usize,
    len: usize,
    piece: &mut Vec<u8>,
) -> Option<()> {
    let mut cursor = offset;
    while !steps.is_empty() {
        let new = take(&mut steps)? as usize;
        let copied = take(&mut steps)? as usize;
        let jump = unzigzag(take(&mut steps)?);
        piece.extend_from_slice(fresh.split_off(..new)?);
        if copied > len.saturating_sub(piece.len()) {
            return None;
        }
        let from = cursor.checked_add(new)?.checked_add_signed(jump)?;
        piece.extend_from_slice(base.get(from..)?.get(..copied)?);
        cursor = from + copied;
    }
    piece.extend_from_slice(fresh);
    Some(())
}

fn apply_corrections(mut gaps: &[u8], fixes: &[u8], piece: &mut [u8]) -> Option<()> {
    let mut at = 0usize;
    for fix in fixes.as_chunks().0 {
        at = at.checked_add(take(&mut gaps)? as usize)?;
        let rest = piece.get_mut(at..)?;
        let room = rest.len().min(4);
        let fixed = short_word(&rest[..room]).wrapping_add(u32::from_le_bytes(*fix));
        rest[..room].copy_from_slice(&fixed.to_le_bytes()[..room]);
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves blocks about, inserts new bytes, and shifts every twentieth word, as a linker would.
    fn relinked(rng: &mut fastrand::Rng, old: &[u8]) -> Vec<u8> {
        let mut new = Vec::new();
        while new.len() < old.len() {
            let from = rng.usize(..old.len());
            let mut block = old[from..old.len().min(from + rng.usize(1..20_000))].to_vec();
            let (words, _) = block.as_chunks_mut::<4>();
            for word in words.iter_mut().step_by(20) {
                *word = u32::from_le_bytes(*word).wrapping_add(0x1234).to_le_bytes();
            }
            new.extend(
                block
                    .into_iter()
                    .chain(std::iter::repeat_with(|| rng.u8(..)).take(from % 9)),
            );
        }
        new
    }

    #[test]
    fn any_piece_comes_back_and_a_relinked_one_is_small() {
        let mut piece = Vec::new();
        for seed in 0..120 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let size = if seed < 100 {
                rng.usize(1..300)
            } else {
                200_000
            };
            let variety = if seed % 3 == 0 && seed < 100 { 2 } else { 255 };
            let old: Vec<u8> = (0..size).map(|_| rng.u8(..variety)).collect();
            let new = relinked(&mut rng, &old);
            let offset = rng.usize(..2 * size);
            for base in [&old[..], &[]] {
                let encoded = Base::new(base).encode(&new, offset).unwrap();
                assert!(
                    decode(base, &encoded, offset, new.len(), &mut piece).is_some() && piece == new,
                    "seed {seed}"
                );
                assert!(
                    base.len() < 200_000 || encoded.len() < new.len() / 100,
                    "seed {seed}: {} bytes",
                    encoded.len()
                );
            }
        }
    }

    #[test]
    fn a_damaged_delta_never_panics_or_outgrows_its_piece() {
        let mut rng = fastrand::Rng::with_seed(1);
        let old: Vec<u8> = (0..5_000).map(|_| rng.u8(..)).collect();
        let mut piece = Vec::new();
        for _ in 0..5_000 {
            let mut stream = || {
                (0..rng.usize(..40))
                    .map(|_| rng.u8(..) | rng.u8(..))
                    .collect::<Vec<u8>>()
            };
            let streams =
                [(); 4].map(|()| BString::from(zstd::bulk::compress(&stream(), 1).unwrap()));
            let mut encoded = Vec::new();
            positional::append(&mut encoded, &streams);
            decode(&old, &encoded, 0, 100, &mut piece);
            assert!(piece.len() <= 200);
        }
    }
}
