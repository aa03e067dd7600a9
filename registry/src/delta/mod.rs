//! Deltas: an optional, cheaper way to a tree's files for a host that has an earlier tree's.
//!
//! Like an index, a list of deltas is transport only. Whatever it yields is checked against the
//! file's hash, and if anything is wrong with it the whole form is fetched instead.

mod apply;
mod archive;
mod codec;
mod make;
mod search;
mod write;

use std::ops::Range;

pub(crate) use self::{
    apply::{Chains, MAX_STEPS, Wanted, try_patches},
    archive::Archive,
    make::{BaseFiles, DeltaPlan},
    write::PatchWriter,
};
use crate::{
    Area, Digest, Error, Key, Result, Tree, TreeEntry,
    codec::Format,
    index::{SEGMENT, join_chains},
    pack::{PackedFrame, relocate},
    remote::Remote,
    stored::{DELTAS, Deltas, Extent, Patch},
};

/// A file is encoded in pieces of this size, each of which can be applied and verified alone.
const PIECE: u64 = 4 * SEGMENT;

/// A file's hash and size.
pub(crate) type FileId = (Digest, u64);

fn nonempty_file(entry: &TreeEntry) -> Option<FileId> {
    entry.file().filter(|(_, size)| *size > 0)
}

pub(crate) fn nonempty_files(tree: &Tree) -> impl Iterator<Item = FileId> {
    tree.entries().iter().filter_map(nonempty_file)
}

fn pieces(size: u64) -> impl Iterator<Item = Range<u64>> {
    (0..size)
        .step_by(PIECE as usize)
        .map(move |start| start..size.min(start + PIECE))
}

impl Patch {
    /// Whether its chaining values give the file's hash, and its pieces cover the file.
    fn is_consistent(&self, packs: &[Digest]) -> bool {
        let (digest, size) = self.file;
        if size == 0 || self.pieces.len() as u64 != size.div_ceil(PIECE) {
            return false;
        }
        if size > SEGMENT
            && (self.chains.len() as u64 != size.div_ceil(SEGMENT)
                || join_chains(&self.chains) != digest)
        {
            return false;
        }
        self.pieces
            .iter()
            .all(|extent| extent.validate(packs, 2 * PIECE as u32).is_ok())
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
        Self::unseal(DELTAS, bytes, &Area::Deltas.key(tree))
    }

    pub fn unseal(format: Format, bytes: &[u8], what: &Key) -> Result<Self> {
        let deltas: Self = format.unseal(bytes, what)?;
        if Some(deltas.tree) == what.digest()
            && deltas
                .patches
                .iter()
                .all(|patch| patch.is_consistent(&deltas.packs))
        {
            Ok(deltas)
        } else {
            Err(Error::corrupt(what, "it does not add up"))
        }
    }

    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.patches.iter().flat_map(|patch| &patch.pieces).copied()
    }

    pub fn relocate(&mut self, place: impl FnMut(PackedFrame) -> PackedFrame) {
        let extents = self.patches.iter_mut().flat_map(|patch| &mut patch.pieces);
        relocate(&mut self.packs, extents, place);
    }

    pub fn load(remote: &dyn Remote, tree: Digest) -> Result<Option<Self>> {
        remote.read(&Area::Deltas.key(tree), |bytes| Self::decode(&bytes, tree))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Check, Fetcher, PushOptions, Silent, Store, Tag, push, remote::FolderRegistry};

    #[test]
    fn a_host_that_missed_a_version_follows_a_chain_of_deltas() {
        let folder = tempfile::tempdir().unwrap();
        let builder = Store::open(&folder.path().join("builder")).unwrap();
        let host = Store::open(&folder.path().join("host")).unwrap();
        let registry = FolderRegistry::shared(folder.path().join("registry"));
        let tag: Tag = "t".parse().unwrap();
        let mut content = vec![0; SEGMENT as usize + 1_000];
        fastrand::Rng::with_seed(1).fill(&mut content);
        let mut versions = Vec::new();
        for version in 0..3 {
            content[version * 100] ^= 1;
            let written = builder.write_tree(None, &Silent, |writer| {
                writer.stream(
                    "large".into(),
                    false,
                    content.len() as u64,
                    &mut &content[..],
                )?;
                writer.stream("small".into(), false, 10_000, &mut &content[..])
            });
            let (tree, _) = written.unwrap();
            let options = PushOptions {
                tag: Some(&tag),
                deltas: true,
                base: None,
                check: Check::NewTrees,
            };
            push(&Fetcher::local(&builder, &Silent), &registry, tree, options).unwrap();
            versions.push(tree);
        }
        let fetcher = Fetcher {
            remote: Some(&registry),
            ..Fetcher::local(&host, &Silent)
        };
        fetcher.pull(versions[0]).unwrap();

        // With the whole form gone, only deltas can deliver the last version.
        let index = registry
            .get(&Area::Indexes.key(versions[2]))
            .unwrap()
            .unwrap();
        for pack in crate::stored::Index::decode(&index, versions[2])
            .unwrap()
            .packs
        {
            registry.delete(&Area::Packs.key(pack)).unwrap();
        }
        let checkout = fetcher
            .checkout(&fetcher.get(versions[2]).unwrap(), &[versions[2]])
            .unwrap();
        assert!(std::fs::read(checkout.join("large")).unwrap() == content);
        // The cache holds the stamps and both files of two versions, and nothing in between.
        assert_eq!(
            std::fs::read_dir(host.path().join("files"))
                .unwrap()
                .count(),
            5
        );
    }
}
