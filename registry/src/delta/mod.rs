//! Deltas: an optional, cheaper way to a tree's files for a host that has an earlier tree's.
//!
//! Like an index, a list of deltas is transport only. Whatever it yields is checked against the
//! file's hash, and if anything is wrong with it the whole form is fetched instead.

mod apply;
mod codec;
mod make;
mod search;

use std::ops::Range;

pub(crate) use self::{apply::apply_deltas, make::DeltaPlan};
use crate::{
    Area, Digest, Error, Result,
    index::{SEGMENT, join_chains},
    remote::Remote,
    stored::{DELTAS, Deltas, Patch},
};

/// A file is encoded in pieces of this size, each of which can be applied and verified alone.
const PIECE: u64 = 4 * SEGMENT;

/// A file's hash and size.
type FileId = (Digest, u64);

fn pieces(size: u64) -> impl Iterator<Item = Range<u64>> {
    (0..size).step_by(PIECE as usize).map(move |start| start..size.min(start + PIECE))
}

impl Patch {
    /// Whether its chaining values give the file's hash, and its pieces cover the file.
    fn is_consistent(&self, packs: &[Digest]) -> bool {
        let (digest, size) = self.file;
        if size == 0 || self.pieces.len() as u64 != size.div_ceil(PIECE) {
            return false;
        }
        if size > SEGMENT && (self.chains.len() as u64 != size.div_ceil(SEGMENT) || join_chains(&self.chains) != digest)
        {
            return false;
        }
        self.pieces.iter().all(|extent| extent.validate(packs, 2 * PIECE as u32).is_ok())
    }

    /// The bytes that it takes to download.
    pub fn cost(&self) -> u64 {
        self.pieces.iter().map(|extent| u64::from(extent.len)).sum()
    }
}

impl Deltas {
    pub fn encode(&self) -> Vec<u8> {
        DELTAS.seal(self)
    }

    pub fn decode(bytes: &[u8], tree: Digest) -> Result<Self> {
        let what = Area::Deltas.key(tree);
        let deltas: Self = DELTAS.unseal(bytes, &what)?;
        if deltas.tree == tree && deltas.patches.iter().all(|patch| patch.is_consistent(&deltas.packs)) {
            Ok(deltas)
        } else {
            Err(Error::corrupt(what, "it does not add up"))
        }
    }

    pub fn load(remote: &dyn Remote, tree: Digest) -> Result<Option<Self>> {
        remote.read(&Area::Deltas.key(tree), |bytes| Self::decode(&bytes, tree))
    }
}
