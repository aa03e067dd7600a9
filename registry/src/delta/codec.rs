//! Encodes one piece of a file against an older file, and decodes it.
//!
//! Relinking moves code and changes an address every few bytes, so exact matches are short. As in
//! bsdiff, long *nearly* equal stretches are copied and then corrected. The corrections are
//! differences of 32-bit words, which repeat wherever many addresses moved by the same amount.

use super::search::{Base, Stretch, common};
use crate::positional;

const LEVEL: i32 = 12;

impl Base<'_> {
    /// Four streams, each compressed alone: the stretches, new bytes, where corrections go, and the corrections.
    pub fn encode(&self, piece: &[u8], offset: usize) -> std::io::Result<Vec<u8>> {
        let [mut steps, mut fresh, mut gaps, mut fixes] = [const { Vec::<u8>::new() }; 4];
        let (mut done, mut cursor, mut corrected) = (0, offset, 0);
        for Stretch { start, end, from } in self.stretches(piece, offset) {
            fresh.extend(&piece[done..start]);
            let jump = from as i64 - (cursor + start - done) as i64;
            [(start - done) as u64, (end - start) as u64, (jump << 1 ^ jump >> 63) as u64]
                .into_iter()
                .for_each(|number| put(&mut steps, number));
            let mut at = start;
            loop {
                at += common(&piece[at..end], &self.bytes[from + at - start..]);
                if at == end {
                    break;
                }
                // At a stretch's end the word is short. Adding its difference to a whole word leaves the other bytes as they are.
                let len = (end - at).min(4);
                put(&mut gaps, (at - corrected) as u64);
                fixes.extend(
                    short_word(&piece[at..at + len])
                        .wrapping_sub(short_word(&self.bytes[from + at - start..][..len]))
                        .to_le_bytes(),
                );
                (corrected, at) = (at, at + len);
            }
            (done, cursor) = (end, from + end - start);
        }
        fresh.extend(&piece[done..]);
        let compress = |stream: &Vec<u8>| {
            if stream.is_empty() {
                Ok(bstr::BString::default())
            } else {
                zstd::bulk::compress(stream, LEVEL).map(Into::into)
            }
        };
        let mut encoded = Vec::new();
        positional::append(&mut encoded, &[compress(&steps)?, compress(&fresh)?, compress(&gaps)?, compress(&fixes)?]);
        Ok(encoded)
    }
}

/// Up to four bytes, as a little-endian number.
fn short_word(bytes: &[u8]) -> u32 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte))
}

/// Seven bits to a byte, the lowest first.
fn put(stream: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        stream.push(number as u8 | 0x80);
        number >>= 7;
    }
    stream.push(number as u8);
}

fn take(stream: &mut &[u8]) -> Option<u64> {
    let len = stream.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    Some(stream.split_off(..len)?.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

/// Rebuilds a piece of `len` bytes in `piece`. `None` if the delta is malformed; one that is merely wrong is caught by the file's hash.
pub(super) fn decode(base: &[u8], encoded: &[u8], (offset, len): (usize, usize), piece: &mut Vec<u8>) -> Option<()> {
    let streams: [bstr::BString; 4] = positional::decode(encoded, "a delta").ok()?;
    let expand = |stream: &bstr::BString| match zstd::zstd_safe::get_frame_content_size(stream) {
        _ if stream.is_empty() => Some(Vec::new()),
        Ok(Some(size)) if size <= 2 * len as u64 + 64 => zstd::bulk::decompress(stream, size as usize).ok(),
        _ => None,
    };
    let streams = streams.iter().map(expand).collect::<Option<Vec<_>>>()?;
    let [mut steps, mut fresh, mut gaps, fixes] = [0, 1, 2, 3].map(|at| streams[at].as_slice());
    let mut cursor = offset;
    piece.clear();
    while !steps.is_empty() {
        let (new, copied, jump) = (take(&mut steps)? as usize, take(&mut steps)? as usize, take(&mut steps)?);
        piece.extend_from_slice(fresh.split_off(..new)?);
        let from = cursor.checked_add(new)?.checked_add_signed((jump >> 1) as isize ^ -((jump & 1) as isize))?;
        piece.extend_from_slice(base.get(from..)?.get(..copied).filter(|_| copied <= len.saturating_sub(piece.len()))?);
        cursor = from + copied;
    }
    piece.extend_from_slice(fresh);
    let mut at = 0usize;
    for fix in fixes.as_chunks().0 {
        at = at.checked_add(take(&mut gaps)? as usize)?;
        let rest = piece.get_mut(at..)?;
        let room = rest.len().min(4);
        let fixed = short_word(&rest[..room]).wrapping_add(u32::from_le_bytes(*fix));
        rest[..room].copy_from_slice(&fixed.to_le_bytes()[..room]);
    }
    (piece.len() == len).then_some(())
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
            block
                .as_chunks_mut::<4>()
                .0
                .iter_mut()
                .step_by(20)
                .for_each(|word| *word = u32::from_le_bytes(*word).wrapping_add(0x1234).to_le_bytes());
            new.extend(block.into_iter().chain(std::iter::repeat_with(|| rng.u8(..)).take(from % 9)));
        }
        new
    }

    #[test]
    fn any_piece_comes_back_and_a_relinked_one_is_small() {
        let mut piece = Vec::new();
        for seed in 0..120 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (size, variety) = (
                if seed < 100 { rng.usize(1..300) } else { 200_000 },
                if seed % 3 == 0 && seed < 100 { 2 } else { 255 },
            );
            let old: Vec<u8> = (0..size).map(|_| rng.u8(..variety)).collect();
            let (new, offset) = (relinked(&mut rng, &old), rng.usize(..2 * size));
            for base in [&old[..], &[]] {
                let encoded = Base::new(base).encode(&new, offset).unwrap();
                assert!(
                    decode(base, &encoded, (offset, new.len()), &mut piece).is_some() && piece == new,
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
        let (old, mut piece) = ((0..5_000).map(|_| rng.u8(..)).collect::<Vec<u8>>(), Vec::new());
        for _ in 0..5_000 {
            let mut stream = || (0..rng.usize(..40)).map(|_| rng.u8(..) | rng.u8(..)).collect::<Vec<u8>>();
            let streams = [(); 4].map(|()| bstr::BString::from(zstd::bulk::compress(&stream(), 1).unwrap()));
            let mut encoded = Vec::new();
            positional::append(&mut encoded, &streams);
            decode(&old, &encoded, (0, 100), &mut piece);
            assert!(piece.len() <= 200);
        }
    }
}
