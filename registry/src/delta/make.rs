//! Pairs a tree's new files with older ones, and encodes them.

use std::sync::Mutex;

use foldhash::{HashMap, HashSet};

use super::{PIECE, pieces, search::Base};
use crate::{
    Digest, Fetcher, IoResultExt, Result, Tree, TreeEntry,
    cache::{Cache, Slot},
    frames::{open_frame, read_together},
    index::SEGMENT,
    pack::PackWriter,
    parallel::{in_parallel, workers},
    remote::Remote,
    stored::{Content, Deltas, Frame, Index, Patch},
};

/// Each worker holds a piece, its streams and a compressor, about 60 MB in all.
const WORKERS: usize = 8;

type File = (Digest, u64);

/// A path with each run of digits, and each hash-like word, made alike: `libx.so.1.2` and `libx.so.1.3` then agree.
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

/// The ways in which a file may be known again, the surest first.
fn likenesses(path: &[u8]) -> [Vec<u8>; 4] {
    let (_, name) = crate::split_path(path);
    [path.to_vec(), shape(path), name.to_vec(), shape(name)]
}

/// Each file that `earlier` lacks, with the older file that it most likely grew from.
fn pair<'a>(tree: &Tree, earlier: impl Iterator<Item = &'a Tree>) -> HashMap<File, Option<File>> {
    let (mut known, mut old) = (HashSet::default(), <[HashMap<Vec<u8>, Vec<File>>; 4]>::default());
    let files = |entry: &TreeEntry| entry.file().filter(|(_, size)| *size > 0);
    for (entry, file) in earlier.flat_map(Tree::entries).filter_map(|entry| Some((entry, files(entry)?))) {
        known.insert(file);
        likenesses(&entry.path).into_iter().zip(&mut old).for_each(|(key, old)| old.entry(key).or_default().push(file));
    }
    let new =
        tree.entries().iter().filter_map(|entry| Some((entry, files(entry).filter(|file| !known.contains(file))?)));
    let base = |entry: &TreeEntry, size: u64| {
        let alike = likenesses(&entry.path).into_iter().zip(&old).find_map(|(key, old)| old.get(&key))?;
        alike.iter().take(1_000).min_by_key(|(_, old)| old.abs_diff(size)).copied()
    };
    new.map(|(entry, file)| (file, base(entry, file.1))).collect()
}

/// Writes packs of deltas to `remote`, and returns their list; `None` if nothing would be saved.
pub(crate) fn make_deltas(
    local: &Fetcher,
    remote: &dyn Remote,
    (tree, index): (&Tree, &Index),
    earlier: &[(Digest, Tree)],
) -> Result<Option<Deltas>> {
    let mut pairs = pair(tree, earlier.iter().map(|(_, tree)| tree));
    pairs.retain(|(_, size), base| base.is_some() || *size <= SEGMENT);
    let bases: HashSet<File> = pairs.values().flatten().copied().collect();
    let is_new = |entry: &TreeEntry| entry.file().is_none_or(|file| file.1 == 0 || pairs.contains_key(&file));
    if pairs.is_empty() || (bases.is_empty() && tree.entries().iter().all(is_new)) {
        return Ok(None);
    }
    let holds_base = |tree: &Tree| tree.entries().iter().filter_map(TreeEntry::file).any(|file| bases.contains(&file));
    let base_trees: Vec<Digest> =
        earlier.iter().filter(|(_, tree)| holds_base(tree)).map(|(digest, _)| *digest).collect();
    let cache = Cache::open(local.store)?;
    let absent = bases.iter().filter(|(digest, size)| cache.holder(*digest, *size).is_none());
    local.fill(&base_trees, absent.map(|&file| Slot::plain(file)).collect())?;
    let maker = Maker {
        local,
        cache: Cache::open(local.store)?,
        tree,
        index,
        packs: PackWriter::new(remote),
        patches: Mutex::default(),
    };
    local.progress.expect(pairs.keys().map(|(_, size)| size).sum());

    let (mut large, mut small, mut taken) = (HashMap::<File, Vec<&Frame>>::default(), Vec::new(), HashSet::default());
    for frame in &index.frames {
        let own: HashSet<File> = frame
            .content
            .files(tree)
            .filter(|file| pairs.contains_key(file) && (file.1 > SEGMENT || taken.insert(*file)))
            .collect();
        match frame.content {
            Content::Segment { .. } => own.into_iter().for_each(|file| large.entry(file).or_default().push(frame)),
            Content::Files(_) => small.extend((!own.is_empty()).then_some((frame, own))),
        }
    }
    in_parallel(small, workers().min(WORKERS), |(frame, own)| maker.small_files(frame, own, &pairs))?;
    // A file of one or two pieces cannot keep the workers busy, so those go side by side.
    let (medium, large): (Vec<_>, Vec<_>) = large.into_iter().partition(|((_, size), _)| *size <= 2 * PIECE);
    in_parallel(medium, workers().min(WORKERS / 2), |(file, frames)| maker.large_file(file, pairs[&file], &frames, 1))?;
    large
        .into_iter()
        .try_for_each(|(file, frames)| maker.large_file(file, pairs[&file], &frames, workers().min(WORKERS)))?;
    Ok(Some(Deltas {
        tree: index.tree,
        base_trees,
        packs: maker.packs.finish()?,
        patches: maker.patches.into_inner().unwrap(),
    }))
}

struct Maker<'a> {
    local: &'a Fetcher<'a>,
    cache: Cache<'a>,
    tree: &'a Tree,
    index: &'a Index,
    packs: PackWriter<'a>,
    patches: Mutex<Vec<Patch>>,
}

impl Maker<'_> {
    /// The new files are read from their frames, so they are never written out.
    fn read(&self, frame: &Frame, each: impl FnMut(crate::index::FilePiece) -> Result<()>) -> Result<()> {
        let pack = self.index.packs[frame.extent.pack as usize];
        open_frame(self.tree, frame, &read_together(self.local.store.registry(), pack, &[frame.extent])?[0], pack, each)
    }

    fn small_files(&self, frame: &Frame, mut own: HashSet<File>, pairs: &HashMap<File, Option<File>>) -> Result<()> {
        self.read(frame, |part| {
            let Some(file) = own.take(&(part.file, part.bytes.len() as u64)) else { return Ok(()) };
            let encoded = Base::new(&self.cache.map(pairs[&file])?).encode(part.bytes, 0).doing(|| "compress")?;
            let patch = Patch { file, base: pairs[&file], chains: Vec::new(), pieces: vec![self.packs.add(&encoded)?] };
            self.patches.lock().unwrap().push(patch);
            self.local.progress.advance(file.1);
            Ok(())
        })
    }

    fn large_file(&self, file: File, base: Option<File>, frames: &[&Frame], threads: usize) -> Result<()> {
        let mapped = self.cache.map(base)?;
        let (older, extents) = (Base::new(&mapped), Mutex::new(Vec::new()));
        in_parallel(
            pieces(file.1).zip(frames.chunks((PIECE / SEGMENT) as usize)).collect(),
            threads,
            |(range, frames)| {
                let mut piece = Vec::with_capacity((range.end - range.start) as usize);
                frames.iter().try_for_each(|frame| {
                    self.read(frame, |part| {
                        piece.extend_from_slice(part.bytes);
                        Ok(())
                    })
                })?;
                let extent = self.packs.add(&older.encode(&piece, range.start as usize).doing(|| "compress")?)?;
                extents.lock().unwrap().push((range.start, extent));
                self.local.progress.advance(piece.len() as u64);
                Ok(())
            },
        )?;
        let mut extents = extents.into_inner().unwrap();
        extents.sort_by_key(|(start, _)| *start);
        let chains = frames.iter().map(|frame| frame.content.id(self.tree)).collect();
        self.patches.lock().unwrap().push(Patch {
            file,
            base,
            chains,
            pieces: extents.into_iter().map(|(_, extent)| extent).collect(),
        });
        Ok(())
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
        alike.iter().for_each(|(old, new)| assert_eq!(shape(old.as_bytes()), shape(new.as_bytes()), "{old}"));
        assert_ne!(shape(b"lib/libx.so.1"), shape(b"lib/liby.so.1"));
    }
}
