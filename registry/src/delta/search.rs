//! Finds the long, nearly equal stretches that a piece shares with an older file.

/// The bytes that the table is keyed on.
const WINDOW: usize = 24;

/// The table has at most this many four-byte slots. A larger base is sampled more thinly.
const MAX_SLOTS: usize = 1 << 24;

/// A stretch ends where its score, matches less twice the mismatches, last peaked before falling this far.
const PATIENCE: isize = 96;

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
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("callers stay a word from the end"))
}

/// How many bytes at the front are equal.
pub(super) fn common(a: &[u8], b: &[u8]) -> usize {
    let blocks = a.as_chunks::<32>().0.iter().zip(b.as_chunks().0).take_while(|(a, b)| a == b).count() * 32;
    blocks + a[blocks..].iter().zip(&b[blocks..]).take_while(|(a, b)| a == b).count()
}

/// Where a piece's bytes are taken from: `start..end` of the piece, from `from` on in the base.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub start: usize,
    pub end: usize,
    pub from: usize,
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
    pub fn stretches(&self, piece: &[u8], offset: usize) -> Vec<Stretch> {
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
}
