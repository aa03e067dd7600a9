//! Where a tree's bytes lie in packs.
//!
//! An index is transport only. Nothing in it is trusted: whatever it points at is checked against
//! the tree's file hashes before use.

use blake3::hazmat::{self, HasherExt, Mode};
use foldhash::{HashMap, HashSet};

use crate::{
    Area, Digest, Error, Result, Tree,
    holding::Holding,
    pack::{PackedFrame, relocate},
    remote::Remote,
    stored::{Content, Extent, INDEX, Index},
};

/// The most content in one frame. Larger files are cut at multiples of it; being a power of two,
/// each piece is a subtree of the file's BLAKE3 hash, and can be hashed and checked alone.
pub(crate) const SEGMENT: u64 = 4 << 20;

/// The most that a frame can take in a pack.
pub(crate) const MAX_FRAME: u32 = 5 << 20;

/// Verified bytes of a file.
pub(crate) struct FilePiece<'a> {
    pub file: Digest,
    pub offset: u64,
    pub bytes: &'a [u8],
}

pub(crate) fn segment_chain(bytes: &[u8], number: u32) -> Digest {
    Digest(
        blake3::Hasher::new()
            .set_input_offset(u64::from(number) * SEGMENT)
            .update(bytes)
            .finalize_non_root(),
    )
}

/// The hash of a file of two or more segments, from their chaining values.
pub(crate) fn join_chains(chains: &[Digest]) -> Digest {
    fn halves(chains: &[Digest]) -> [hazmat::ChainingValue; 2] {
        let (left, right) = chains.split_at(chains.len().next_power_of_two() / 2);
        [left, right].map(|half| match half {
            [only] => only.0,
            _ => {
                let [left, right] = halves(half);
                hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash)
            }
        })
    }
    let [left, right] = halves(chains);
    hazmat::merge_subtrees_root(&left, &right, Mode::Hash).into()
}

/// Names a group of small files by what it holds.
pub(crate) fn group_id(members: impl IntoIterator<Item = Digest>) -> Digest {
    Digest::of(
        &members
            .into_iter()
            .flat_map(|digest| digest.0)
            .collect::<Vec<u8>>(),
    )
}

fn file_at(tree: &Tree, entry: u32) -> Option<(Digest, u64)> {
    tree.entries().get(entry as usize)?.file()
}

impl Content {
    /// The files that this frame holds all or part of. The index must have been validated.
    pub fn files<'a>(&'a self, tree: &'a Tree) -> impl Iterator<Item = (Digest, u64)> + 'a {
        let entries = match self {
            Self::Files(entries) => entries.as_slice(),
            Self::Segment { entry, .. } => std::slice::from_ref(entry),
        };
        entries.iter().filter_map(|&entry| file_at(tree, entry))
    }

    /// Equal for frames that decompress to the same bytes, in any tree.
    pub fn id(&self, tree: &Tree) -> Digest {
        match self {
            Self::Files(_) => group_id(self.files(tree).map(|(digest, _)| digest)),
            Self::Segment { chain, .. } => *chain,
        }
    }

    pub fn size(&self, tree: &Tree) -> u64 {
        let total: u64 = self.files(tree).map(|(_, size)| size).sum();
        match self {
            Self::Files(_) => total,
            Self::Segment { number, .. } => (total - u64::from(*number) * SEGMENT).min(SEGMENT),
        }
    }

    /// Cuts a decompressed frame into pieces of files, each checked against its file's hash.
    pub fn pieces<'a>(&self, tree: &Tree, mut raw: &'a [u8]) -> Result<Vec<FilePiece<'a>>, String> {
        if raw.len() as u64 != self.size(tree) {
            return Err("a frame has the wrong length".into());
        }
        let mismatch = |file| format!("file {file} does not match its hash");
        let mut pieces = Vec::new();
        for (file, size) in self.files(tree) {
            match *self {
                Self::Segment { number, chain, .. } => {
                    if segment_chain(raw, number) != chain {
                        return Err(mismatch(file));
                    }
                    pieces.push(FilePiece {
                        file,
                        offset: u64::from(number) * SEGMENT,
                        bytes: raw,
                    });
                }
                Self::Files(_) => {
                    let bytes = raw.split_off(..size as usize).expect("the sizes add up");
                    if Digest::of(bytes) != file {
                        return Err(mismatch(file));
                    }
                    pieces.push(FilePiece {
                        file,
                        offset: 0,
                        bytes,
                    });
                }
            }
        }
        Ok(pieces)
    }
}

impl Index {
    pub fn encode(&self) -> Vec<u8> {
        INDEX.seal(self)
    }

    /// Decodes without the tree, for those who only want the list of packs.
    pub fn decode(bytes: &[u8], digest: Digest) -> Result<Self> {
        let what = Area::Indexes.key(digest);
        let index: Self = INDEX.unseal(bytes, &what)?;
        if index.tree != digest {
            return Err(Error::corrupt(what, "it describes another tree"));
        }
        for frame in &index.frames {
            let fits = frame.extent.validate(&index.packs, MAX_FRAME);
            fits.map_err(|why| Error::corrupt(&what, why))?;
        }
        Ok(index)
    }

    pub fn check(&self, tree: &Tree) -> Result<()> {
        self.validate(tree)
            .map_err(|why| Error::corrupt(Area::Indexes.key(self.tree), why))
    }

    pub fn relocate(&mut self, place: impl FnMut(PackedFrame) -> PackedFrame) {
        let extents = self.frames.iter_mut().map(|frame| &mut frame.extent);
        relocate(&mut self.packs, extents, place);
    }

    /// `None` also for a tree that is archived.
    pub fn load(remote: &dyn Remote, digest: Digest, tree: &Tree) -> Result<Option<Self>> {
        match Holding::load(remote, digest, tree)? {
            Some(Holding::Whole(index)) => Ok(Some(index)),
            _ => Ok(None),
        }
    }

    /// Checks that the frames cover every file, and that the segments add up to their file's hash.
    fn validate(&self, tree: &Tree) -> Result<(), String> {
        let mut covered = HashSet::default();
        let mut chains = HashMap::<(Digest, u64), Vec<Digest>>::default();
        for frame in &self.frames {
            match &frame.content {
                Content::Files(entries) => {
                    let mut room = SEGMENT;
                    for &entry in entries {
                        let (digest, size) =
                            file_at(tree, entry).ok_or("a frame holds what is not a file")?;
                        room = room.checked_sub(size).ok_or("a frame is too large")?;
                        covered.insert(digest);
                    }
                }
                Content::Segment {
                    entry,
                    number,
                    chain,
                } => {
                    let file = match file_at(tree, *entry) {
                        Some(file @ (_, size)) if size > SEGMENT => file,
                        _ => return Err("a segment is not of a large file".into()),
                    };
                    let known = chains.entry(file).or_default();
                    if known.len() != *number as usize {
                        return Err("segments are out of order".into());
                    }
                    known.push(*chain);
                }
            }
        }
        for ((digest, size), chains) in chains {
            if chains.len() as u64 != size.div_ceil(SEGMENT) || join_chains(&chains) != digest {
                return Err(format!(
                    "the segments of file {digest} do not match its hash"
                ));
            }
            covered.insert(digest);
        }
        for entry in tree.entries() {
            if let Some((digest, size)) = entry.file()
                && size > 0
                && !covered.contains(&digest)
            {
                return Err(format!("it leaves out {:?}", entry.path));
            }
        }
        Ok(())
    }
}

impl Extent {
    pub fn validate(&self, packs: &[Digest], max_len: u32) -> Result<(), String> {
        let fits = (1..=max_len).contains(&self.len) && self.offset.checked_add(self.len).is_some();
        if fits && (self.pack as usize) < packs.len() {
            Ok(())
        } else {
            Err("a frame lies outside its packs".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_segments_equal_the_plain_hash() {
        let mut bytes = vec![0; 5 * SEGMENT as usize + 1];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for len in [
            SEGMENT + 1,
            2 * SEGMENT,
            3 * SEGMENT - 1,
            4 * SEGMENT,
            5 * SEGMENT + 1,
        ] {
            let file = &bytes[..len as usize];
            let chains: Vec<_> = file
                .chunks(SEGMENT as usize)
                .zip(0..)
                .map(|(part, at)| segment_chain(part, at))
                .collect();
            assert_eq!(join_chains(&chains), Digest::of(file), "{len} bytes");
        }
    }
}
