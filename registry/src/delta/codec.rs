//! Encodes one piece of a file against an older file, and decodes it.
//!
//! Relinking moves code and changes an address every few bytes, so exact matches are short. As in
//! bsdiff, long *nearly* equal stretches are copied and then corrected. The corrections are
//! differences of 32-bit words, which repeat wherever many addresses moved by the same amount.

use crate::codec;

/// The bytes that the table is keyed on.
const WINDOW: usize = 24;

/// The table has at most this many four-byte slots. A larger base is sampled more thinly.
const MAX_SLOTS: usize = 1 << 24;

/// A stretch ends where its score, matches less twice the mismatches, last peaked before falling this far.
const PATIENCE: isize = 96;
const MIN_SCORE: isize = 20;

/// A stretch that needs corrections is compared with its rivals this often, over this many bytes.
const REVIEW: usize = 256;

const LEVEL: i32 = 12;

/// An older file, with a sample of where its windows lie.
pub(super) struct Base<'a> {
    bytes: &'a [u8],
    stride: usize,
    slots: Vec<u32>,
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("callers stay a word from the end"))
}

/// How many bytes at the front are equal.
fn common(a: &[u8], b: &[u8]) -> usize {
    let blocks = a.as_chunks::<32>().0.iter().zip(b.as_chunks().0).take_while(|(a, b)| a == b).count() * 32;
    blocks + a[blocks..].iter().zip(&b[blocks..]).take_while(|(a, b)| a == b).count()
}

/// Where a piece's bytes are taken from: `start..end` of the piece, from `from` on in the base.
#[derive(Clone, Copy)]
struct Stretch {
    start: usize,
    end: usize,
    from: usize,
}

impl<'a> Base<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        // An odd stride meets aligned records at every offset.
        let stride = (bytes.len() / MAX_SLOTS).max(7) | 1;
        let mut base =
            Self { bytes, stride, slots: vec![0; (bytes.len() / stride + 2).next_power_of_two().min(MAX_SLOTS)] };
        for (at, number) in (0..bytes.len().saturating_sub(WINDOW)).step_by(stride).zip(1..) {
            let slot = base.slot(bytes, at);
            base.slots[slot] = number;
        }
        base
    }

    fn slot(&self, bytes: &[u8], at: usize) -> usize {
        let mixed = (0..WINDOW).step_by(8).fold(0u64, |hash, offset| {
            (hash.rotate_left(23) ^ word(bytes, at + offset)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        });
        (mixed >> 36) as usize & (self.slots.len() - 1)
    }

    /// Where the base has the window at `at`, if it was sampled.
    fn find(&self, piece: &[u8], at: usize) -> Option<usize> {
        let window = piece.get(at..at + WINDOW)?;
        let from = (self.slots[self.slot(piece, at)] as usize).checked_sub(1)? * self.stride;
        (self.bytes[from..from + WINDOW] == *window).then_some(from)
    }

    fn mismatches(&self, piece: &[u8], at: usize, from: usize) -> usize {
        let (own, theirs) = (&piece[at..(at + REVIEW).min(piece.len())], &self.bytes[from.min(self.bytes.len())..]);
        own.iter().zip(theirs).filter(|(a, b)| a != b).count() + own.len().saturating_sub(theirs.len())
    }

    /// A clearly better place than `from` to take the bytes at `at` from.
    fn rival(&self, piece: &[u8], at: usize, from: usize) -> Option<usize> {
        let own = self.mismatches(piece, at, from);
        let found = (0..2 * self.stride)
            .take_while(|_| own > 8)
            .filter_map(|ahead| self.find(piece, at + ahead)?.checked_sub(ahead));
        let (best, rival) =
            found.filter(|&rival| rival != from).map(|rival| (self.mismatches(piece, at, rival), rival)).min()?;
        (best + own / 4 + 6 < own).then_some(rival)
    }

    /// Grows a stretch forwards from `at`. Returns its end and score, and any rival to go on with from there.
    fn forwards(&self, piece: &[u8], start: usize, from: usize) -> (usize, isize, Option<usize>) {
        let (mut at, mut score, mut best, mut review) = (start, 0, (start, 0), start + 16);
        let limit = piece.len().min(start + self.bytes.len() - from);
        while at < limit && score > best.1 - PATIENCE {
            let equal = common(&piece[at..limit], &self.bytes[from + at - start..]);
            (at, score) = (at + equal, score + equal as isize);
            if score > best.1 {
                best = (at, score);
                if at >= review && at < limit {
                    review = at + REVIEW / 2;
                    if let Some(rival) = self.rival(piece, at, from + at - start) {
                        return (at, score, Some(rival));
                    }
                }
            }
            (at, score) = (at + 1, score - 2);
        }
        (best.0, best.1, None)
    }

    /// How far a stretch that starts at `at` should reach back, no further than `floor`, and what that scores.
    fn backwards(&self, piece: &[u8], floor: usize, at: usize, from: usize) -> (usize, isize) {
        let (mut score, mut best) = (0, (0, 0));
        for ((a, b), len) in piece[floor..at].iter().rev().zip(self.bytes[..from].iter().rev()).zip(1..) {
            score += if a == b { 1 } else { -2 };
            if score > best.1 {
                best = (len, score);
            } else if score < best.1 - PATIENCE {
                break;
            }
        }
        best
    }

    /// `offset` is where the piece lies in its file, which is the first guess at where it lay in the base.
    fn stretches(&self, piece: &[u8], offset: usize) -> Vec<Stretch> {
        let mut stretches: Vec<Stretch> = Vec::new();
        let (mut at, mut shift, mut rival, mut misses) = (0, offset, None, 0);
        while at + WINDOW <= piece.len() {
            // After an insertion of the same length, or a changed table, the old alignment comes back.
            let same = Some(at.wrapping_add(shift))
                .filter(|&from| self.bytes.get(from..).is_some_and(|rest| rest.starts_with(&piece[at..at + 12])));
            let Some(from) = rival.take().or(same).or_else(|| self.find(piece, at)) else {
                // In new data, look less often; always a whole stride at a time, or no sample might be met.
                misses += 1;
                at += 1 + if misses % self.stride == 0 { (misses / 64).min(1024) } else { 0 };
                continue;
            };
            let floor = stretches.last().map_or(0, |last| last.end);
            let ((back, earned), (end, score, next)) =
                (self.backwards(piece, floor, at, from), self.forwards(piece, at, from));
            if score + earned >= MIN_SCORE {
                stretches.push(Stretch { start: at - back, end, from: from - back });
                (shift, misses) = (from.wrapping_sub(at), 0);
            }
            (at, rival) =
                if next.is_some() || score + earned >= MIN_SCORE { (end.max(at + 1), next) } else { (at + 1, None) };
        }
        stretches
    }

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
        codec::append(&mut encoded, &[compress(&steps)?, compress(&fresh)?, compress(&gaps)?, compress(&fixes)?]);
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
    let streams: [bstr::BString; 4] = codec::decode(encoded, "a delta").ok()?;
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
            codec::append(&mut encoded, &streams);
            decode(&old, &encoded, (0, 100), &mut piece);
            assert!(piece.len() <= 200);
        }
    }
}
