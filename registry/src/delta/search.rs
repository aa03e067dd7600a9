//! Finds the long, nearly equal stretches that a piece shares with an older file.

/// The bytes that the table is keyed on.
const WINDOW: usize = 24;

/// The table has at most this many four-byte slots. A larger base is sampled more thinly.
const MAX_SLOTS: usize = 1 << 24;

/// A stretch scores its matching bytes less twice its mismatches. Once the score has fallen this
/// far below its peak, the stretch ends at the peak.
const MAX_DROP: isize = 96;

/// A stretch that scores less is not worth copying.
const MIN_SCORE: isize = 20;

/// A stretch that needs corrections is compared with its rivals this often, over this many bytes.
const REVIEW: usize = 256;

/// An older file, with a sample of where its windows lie.
pub(super) struct Base<'a> {
    pub bytes: &'a [u8],
    stride: usize,
    slots: Vec<u32>,
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(
        *bytes[at..]
            .first_chunk()
            .expect("callers stay a word from the end"),
    )
}

/// How many bytes at the front are equal.
pub(super) fn common(a: &[u8], b: &[u8]) -> usize {
    let blocks = a
        .as_chunks::<32>()
        .0
        .iter()
        .zip(b.as_chunks().0)
        .take_while(|(a, b)| a == b)
        .count()
        * 32;
    blocks
        + a[blocks..]
            .iter()
            .zip(&b[blocks..])
            .take_while(|(a, b)| a == b)
            .count()
}

/// Where a piece's bytes are taken from: `start..end` of the piece, from `from` on in the base.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub start: usize,
    pub end: usize,
    pub from: usize,
}

/// How far a stretch has grown in one direction, and what those bytes score.
#[derive(Clone, Copy, Default)]
struct Extension {
    len: usize,
    score: isize,
}

impl<'a> Base<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        // An odd stride meets aligned records at every offset.
        let stride = (bytes.len() / MAX_SLOTS).max(7) | 1;
        let slots = (bytes.len() / stride + 2)
            .next_power_of_two()
            .min(MAX_SLOTS);
        let mut base = Self {
            bytes,
            stride,
            slots: vec![0; slots],
        };
        for (at, number) in (0..bytes.len().saturating_sub(WINDOW))
            .step_by(stride)
            .zip(1..)
        {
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
        if self.bytes[from..from + WINDOW] == *window {
            Some(from)
        } else {
            None
        }
    }

    /// How many of the next [`REVIEW`] bytes at `at` differ from the base's at `from`.
    fn mismatches(&self, piece: &[u8], at: usize, from: usize) -> usize {
        let own = &piece[at..(at + REVIEW).min(piece.len())];
        let theirs = &self.bytes[from.min(self.bytes.len())..];
        own.iter().zip(theirs).filter(|(a, b)| a != b).count()
            + own.len().saturating_sub(theirs.len())
    }

    /// A clearly better place than `from` to take the bytes at `at` from.
    fn rival(&self, piece: &[u8], at: usize, from: usize) -> Option<usize> {
        let own = self.mismatches(piece, at, from);
        if own <= 8 {
            return None;
        }
        let found = (0..2 * self.stride)
            .filter_map(|ahead| self.find(piece, at + ahead)?.checked_sub(ahead));
        let rivals = found.filter(|&rival| rival != from);
        let (fewest, rival) = rivals
            .map(|rival| (self.mismatches(piece, at, rival), rival))
            .min()?;
        if fewest + own / 4 + 6 < own {
            Some(rival)
        } else {
            None
        }
    }

    /// Grows a stretch forwards from `start`. If it ends because a rival does better from there on,
    /// the rival is returned too.
    fn forwards(&self, piece: &[u8], start: usize, from: usize) -> (Extension, Option<usize>) {
        let limit = piece.len().min(start + self.bytes.len() - from);
        let mut at = start;
        let mut score = 0;
        let mut best = Extension::default();
        let mut next_review = start + 16;
        while at < limit && score > best.score - MAX_DROP {
            let equal = common(&piece[at..limit], &self.bytes[from + at - start..]);
            at += equal;
            score += equal as isize;
            if score > best.score {
                best = Extension {
                    len: at - start,
                    score,
                };
                if at >= next_review && at < limit {
                    next_review = at + REVIEW / 2;
                    if let Some(rival) = self.rival(piece, at, from + at - start) {
                        return (best, Some(rival));
                    }
                }
            }
            // The byte at `at` is a mismatch.
            at += 1;
            score -= 2;
        }
        (best, None)
    }

    /// Grows a stretch backwards from `at`, no further than `floor`.
    fn backwards(&self, piece: &[u8], floor: usize, at: usize, from: usize) -> Extension {
        let mut score = 0;
        let mut best = Extension::default();
        let pairs = piece[floor..at]
            .iter()
            .rev()
            .zip(self.bytes[..from].iter().rev());
        for ((a, b), len) in pairs.zip(1..) {
            score += if a == b { 1 } else { -2 };
            if score > best.score {
                best = Extension { len, score };
            } else if score < best.score - MAX_DROP {
                break;
            }
        }
        best
    }

    /// Where the base may have the bytes at `at`. The last stretch's `shift` is tried first, since
    /// that alignment comes back after a replacement of the same length.
    fn candidate(&self, piece: &[u8], at: usize, shift: usize) -> Option<usize> {
        let aligned = at.wrapping_add(shift);
        if self
            .bytes
            .get(aligned..)
            .is_some_and(|rest| rest.starts_with(&piece[at..at + 12]))
        {
            return Some(aligned);
        }
        self.find(piece, at)
    }

    /// The stretches of a piece, in order. `offset` is where the piece lies in its file, which is
    /// the first guess at where it lay in the base.
    pub fn stretches(&self, piece: &[u8], offset: usize) -> Vec<Stretch> {
        let mut stretches: Vec<Stretch> = Vec::new();
        let mut at = 0;
        let mut shift = offset;
        let mut rival = None;
        let mut misses = 0;
        while at + WINDOW <= piece.len() {
            let Some(from) = rival.take().or_else(|| self.candidate(piece, at, shift)) else {
                misses += 1;
                at += 1;
                // New data is skipped ever faster. A whole stride is searched between skips, or
                // every sample might be missed.
                if misses % self.stride == 0 {
                    at += (misses / 64).min(1024);
                }
                continue;
            };
            let floor = stretches.last().map_or(0, |last| last.end);
            let behind = self.backwards(piece, floor, at, from);
            let (ahead, next_rival) = self.forwards(piece, at, from);
            let is_worth_copying = behind.score + ahead.score >= MIN_SCORE;
            if is_worth_copying {
                stretches.push(Stretch {
                    start: at - behind.len,
                    end: at + ahead.len,
                    from: from - behind.len,
                });
                shift = from.wrapping_sub(at);
                misses = 0;
            }
            rival = next_rival;
            if is_worth_copying || rival.is_some() {
                at += ahead.len.max(1);
            } else {
                at += 1;
            }
        }
        stretches
    }
}
