//! Pairs a tree's new files with older ones, and encodes them.

use std::{collections::BTreeSet, ops::Range};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use rockrun_base::parallel::in_parallel;

use super::{FileId, PatchWriter, nonempty_file, nonempty_files, write::threads};
use crate::{
    Digest, Progress, Result, Store, Tree,
    cache::Cache,
    frames::{open_frame, read_together},
    index::{FilePiece, SEGMENT},
    pack::PackWriter,
    remote::Remote,
    slot::Slot,
    split_path,
    stored::{Content, Deltas, Frame, Index},
};

/// The most older files of one name whose sizes are compared with a new file's.
const MAX_CANDIDATES: usize = 1_000;

/// A path in which each run of digits and each hash-like word is replaced by `0`, so that
/// `libx.so.1.2` and `libx.so.1.3` agree.
fn shape(path: &[u8]) -> Vec<u8> {
    let words = path.chunk_by(|a, b| a.is_ascii_alphanumeric() == b.is_ascii_alphanumeric());
    let is_hash = |word: &[u8]| word.len() >= 7 && word.iter().all(u8::is_ascii_hexdigit);
    let mut shape: Vec<u8> = words
        .flat_map(|word| if is_hash(word) { b"0" } else { word })
        .map(|byte| if byte.is_ascii_digit() { b'0' } else { *byte })
        .collect();
    shape.dedup_by(|later, earlier| *earlier == b'0' && matches!(later, b'0' | b'.'));
    shape
}

/// The keys by which a file's older version is looked up, the surest first.
fn lookup_keys(path: &[u8]) -> [Vec<u8>; 4] {
    let (_, name) = split_path(path);
    [path.to_vec(), shape(path), name.to_vec(), shape(name)]
}

/// The files of the trees that deltas are made against.
#[derive(Default)]
pub(crate) struct BaseFiles {
    /// The first tree that has each.
    trees: HashMap<FileId, Digest>,
    /// By each of the [`lookup_keys`].
    tables: [HashMap<Vec<u8>, Vec<FileId>>; 4],
}

impl BaseFiles {
    pub fn new(trees: &[(Digest, Tree)]) -> Self {
        let mut bases = Self::default();
        for (digest, tree) in trees {
            for entry in tree.entries() {
                let Some(file) = nonempty_file(entry) else {
                    continue;
                };
                bases.trees.entry(file).or_insert(*digest);
                for (key, table) in lookup_keys(&entry.path).into_iter().zip(&mut bases.tables) {
                    table.entry(key).or_default().push(file);
                }
            }
        }
        bases
    }

    /// Each file of `tree` that is new, with the file here that is most likely another version of it.
    pub fn bases_for(&self, tree: &Tree) -> HashMap<FileId, Option<FileId>> {
        let mut bases = HashMap::default();
        for entry in tree.entries() {
            let Some(file @ (_, size)) = nonempty_file(entry) else {
                continue;
            };
            if self.trees.contains_key(&file) {
                continue;
            }
            let alike = lookup_keys(&entry.path)
                .iter()
                .zip(&self.tables)
                .find_map(|(key, table)| table.get(key));
            let candidates = alike.into_iter().flatten().take(MAX_CANDIDATES);
            let closest = candidates.min_by_key(|(_, old_size)| old_size.abs_diff(size));
            bases.insert(file, closest.copied());
        }
        bases
    }
}

/// Which files of a tree get a delta, and against what.
pub(crate) struct DeltaPlan<'a> {
    tree: &'a Tree,
    index: &'a Index,
    /// The base of each new file. A small file that is wholly new has none.
    bases: HashMap<FileId, Option<FileId>>,
    /// The earlier trees that hold the bases.
    pub base_trees: Vec<Digest>,
}

/// A frame of small files, with those of its files that are encoded from it.
struct SmallFiles<'a> {
    frame: &'a Frame,
    files: HashSet<FileId>,
}

impl<'a> DeltaPlan<'a> {
    /// Returns `None` if deltas would save nothing.
    pub fn new(tree: &'a Tree, index: &'a Index, earlier: &BaseFiles) -> Option<Self> {
        let mut bases = earlier.bases_for(tree);
        bases.retain(|(_, size), base| base.is_some() || *size <= SEGMENT);
        let used: HashSet<FileId> = bases.values().flatten().copied().collect();
        let is_wholly_new =
            used.is_empty() && nonempty_files(tree).all(|file| bases.contains_key(&file));
        if bases.is_empty() || is_wholly_new {
            return None;
        }
        let holders: BTreeSet<Digest> = used.iter().map(|file| earlier.trees[file]).collect();
        let base_trees = Vec::from_iter(holders);
        Some(Self {
            tree,
            index,
            bases,
            base_trees,
        })
    }

    /// The bases that the cache lacks. They must be fetched before [`encode`](Self::encode).
    pub fn absent_bases(&self, cache: &Cache) -> Vec<Slot> {
        let mut absent: HashSet<FileId> = self.bases.values().flatten().copied().collect();
        absent.retain(|&(digest, size)| cache.holder(digest, size).is_none());
        absent.into_iter().map(Slot::plain).collect()
    }

    /// Writes packs of deltas to `remote`, and returns their list.
    pub fn encode(
        &self,
        store: &Store,
        cache: &Cache,
        remote: &dyn Remote,
        progress: &dyn Progress,
    ) -> Result<Deltas> {
        let writer = PatchWriter::new(cache, PackWriter::new(remote), progress);
        progress.expect(self.bases.keys().map(|(_, size)| size).sum());
        in_parallel(self.small_files(), threads(), |mut small| {
            self.read(store, small.frame, |part| {
                let file = (part.file, part.bytes.len() as u64);
                if !small.files.remove(&file) {
                    return Ok(());
                }
                writer.add(file, self.bases[&file], 1, |_| {
                    Ok(Bytes::copy_from_slice(part.bytes))
                })
            })
        })?;
        let large = self.large_files();
        let pairs = large.keys().map(|file| (*file, self.bases[file])).collect();
        writer.add_all(pairs, |file, range| {
            self.read_piece(store, &large[&file], range)
        })?;
        let (patches, packs) = writer.finish()?;
        Ok(Deltas {
            tree: self.index.tree,
            base_trees: self.base_trees.clone(),
            packs,
            patches,
        })
    }

    /// The new files are read from their frames, so they are never written out.
    fn read(
        &self,
        store: &Store,
        frame: &Frame,
        each: impl FnMut(FilePiece) -> Result<()>,
    ) -> Result<()> {
        let pack = self.index.packs[frame.extent.pack as usize];
        let stored = read_together(store.registry(), pack, &[frame.extent])?;
        open_frame(self.tree, frame, &stored[0], pack, each)
    }

    fn read_piece(&self, store: &Store, segments: &[&Frame], range: Range<u64>) -> Result<Bytes> {
        let mut piece = Vec::with_capacity((range.end - range.start) as usize);
        for frame in
            &segments[(range.start / SEGMENT) as usize..range.end.div_ceil(SEGMENT) as usize]
        {
            self.read(store, frame, |part| {
                piece.extend_from_slice(part.bytes);
                Ok(())
            })?;
        }
        Ok(piece.into())
    }

    /// A small file can lie in several frames, and is encoded from the first.
    fn small_files(&self) -> Vec<SmallFiles<'a>> {
        let mut small = Vec::new();
        let mut taken = HashSet::default();
        for frame in &self.index.frames {
            let Content::Files(_) = frame.content else {
                continue;
            };
            let mut files = HashSet::default();
            for file in frame.content.files(self.tree) {
                if self.bases.contains_key(&file) && taken.insert(file) {
                    files.insert(file);
                }
            }
            if !files.is_empty() {
                small.push(SmallFiles { frame, files });
            }
        }
        small
    }

    /// Each large file that gets a delta, with its segments in order.
    fn large_files(&self) -> HashMap<FileId, Vec<&'a Frame>> {
        let mut large = HashMap::<FileId, Vec<&Frame>>::default();
        for frame in &self.index.frames {
            if let Content::Segment { .. } = frame.content
                && let Some(file) = frame.content.files(self.tree).next()
                && self.bases.contains_key(&file)
            {
                large.entry(file).or_default().push(frame);
            }
        }
        large
    }
}

#[cfg(test)]
mod tests {
    use super::shape;

    #[test]
    fn versions_and_hashes_in_names_do_not_keep_files_apart() {
        let alike = [
            ("lib/libx.so.1.2", "lib/libx.so.1.13.0"),
            ("a-2.9.0.dist-info/RECORD", "a-2.9.1.dist-info/RECORD"),
            ("libgomp-a34b3233.so", "libgomp-fe81c0d2.so"),
        ];
        for (old, new) in alike {
            assert_eq!(shape(old.as_bytes()), shape(new.as_bytes()), "{old}");
        }
        assert_ne!(shape(b"lib/libx.so.1"), shape(b"lib/liby.so.1"));
    }
}
