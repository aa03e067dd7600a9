//! The two ways in which a registry holds a tree's content. Both lie under `indexes/`, so one
//! takes the other's place in a single step.

use crate::{
    Area, Digest, Result, Tree,
    codec::Format,
    remote::Remote,
    stored::{ARCHIVE, Deltas, Index},
};

/// How often a reader follows content that clean-ups move while it reads.
pub(crate) const MAX_MOVES: usize = 4;

pub(crate) enum Holding {
    Whole(Index),
    /// Each file has a patch, or lies in one of the base trees. Those are whole.
    Archived(Deltas),
}

impl Holding {
    /// Decodes without the tree, for those who only want to know where the content lies.
    pub fn decode(bytes: &[u8], digest: Digest) -> Result<Self> {
        if Format::of(bytes) == Some(ARCHIVE) {
            let archive = Deltas::unseal(ARCHIVE, bytes, &Area::Indexes.key(digest))?;
            return Ok(Self::Archived(archive));
        }
        Index::decode(bytes, digest).map(Self::Whole)
    }

    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Whole(index) => index.encode(),
            Self::Archived(archive) => ARCHIVE.seal(archive),
        }
    }

    pub fn load(remote: &dyn Remote, digest: Digest, tree: &Tree) -> Result<Option<Self>> {
        remote.read(&Area::Indexes.key(digest), |bytes| {
            let holding = Self::decode(&bytes, digest)?;
            if let Self::Whole(index) = &holding {
                index.check(tree)?;
            }
            Ok(holding)
        })
    }

    pub fn packs(&self) -> &[Digest] {
        match self {
            Self::Whole(index) => &index.packs,
            Self::Archived(archive) => &archive.packs,
        }
    }

    /// The packs and trees that it leads to. They change whenever a clean-up moves the content.
    pub fn places(&self) -> Vec<Digest> {
        let mut places = self.packs().to_vec();
        if let Self::Archived(archive) = self {
            places.extend(&archive.base_trees);
        }
        places
    }
}
