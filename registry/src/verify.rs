//! Checks every byte of a stored copy, trusting no stamp.

use rayon::prelude::*;
use rockrun_base::object::closure;

use crate::{
    Area, Digest, Error, Progress, Result, Store, Tree,
    cache::{Cache, Condition},
    delta::nonempty_files,
    frames::{check_extents, read_pieces},
    holding::{Holding, MAX_MOVES},
    remote::{Remote, retrying},
    slot::Slot,
    stored::{Deltas, Extent, Index},
    workshop::Workshop,
};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verified {
    pub objects: u64,
    pub files: u64,
    pub bytes: u64,
    /// Objects and trees that this copy does not hold in full. Always zero for a registry.
    pub absent: u64,
}

impl Verified {
    fn count(&mut self, tree: &Tree) {
        let (files, bytes) = tree.totals();
        self.files += files;
        self.bytes += bytes;
    }
}

pub(crate) fn verify_frames(
    source: &dyn Remote,
    tree: &Tree,
    index: &Index,
    progress: &dyn Progress,
) -> Result<()> {
    read_pieces(source, tree, index, &index.frames, progress, |_| Ok(()))
}

pub(crate) fn stored_tree(remote: &dyn Remote, digest: Digest) -> Result<Tree> {
    remote
        .object(digest)?
        .ok_or_else(|| Error::missing(format!("object {digest}"), remote))?
        .decode()
}

/// How the remote holds a tree, if its packs are long enough for that.
fn complete_holding(remote: &dyn Remote, digest: Digest, tree: &Tree) -> Result<Option<Holding>> {
    let holding = match Holding::load(remote, digest, tree) {
        Ok(Some(holding)) => holding,
        Ok(None) | Err(Error::Corrupt { .. }) => return Ok(None),
        Err(error) => return Err(error),
    };
    let size = |pack: &Digest| retrying(remote, || remote.size(&Area::Packs.key(*pack)));
    let sizes = holding
        .packs()
        .iter()
        .map(size)
        .collect::<Result<Vec<_>>>()?;
    let is_there = |extent: Extent| {
        sizes[extent.pack as usize].unwrap_or(0) >= u64::from(extent.offset + extent.len)
    };
    let is_complete = match &holding {
        Holding::Whole(index) => index.frames.iter().all(|frame| is_there(frame.extent)),
        Holding::Archived(archive) => archive.extents().all(is_there),
    };
    Ok(is_complete.then_some(holding))
}

/// The remote's index for a tree, if it has one and its packs are long enough for it.
pub(crate) fn complete_index(
    remote: &dyn Remote,
    digest: Digest,
    tree: &Tree,
) -> Result<Option<Index>> {
    match complete_holding(remote, digest, tree)? {
        Some(Holding::Whole(index)) => Ok(Some(index)),
        _ => Ok(None),
    }
}

/// Whether all that it takes to get a tree's files is there, whole or archived.
pub(crate) fn has_content(remote: &dyn Remote, digest: Digest, tree: &Tree) -> Result<bool> {
    let holders = match complete_holding(remote, digest, tree)? {
        None => return Ok(false),
        Some(Holding::Whole(_)) => return Ok(true),
        Some(Holding::Archived(archive)) => archive.base_trees,
    };
    for holder in holders {
        let tree = match stored_tree(remote, holder) {
            Err(Error::Missing { .. } | Error::Corrupt { .. }) => return Ok(false),
            other => other?,
        };
        if complete_index(remote, holder, &tree)?.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Reads a whole pack, and says whether it is there and matches its name.
pub(crate) fn is_sound_pack(remote: &dyn Remote, pack: Digest) -> Result<bool> {
    let bytes = retrying(remote, || remote.get(&Area::Packs.key(pack)))?;
    Ok(bytes.is_some_and(|bytes| Digest::of(&bytes) == pack))
}

/// Reads all of `root` from a registry, keeping nothing. `store` lends its disk for the files of
/// archived trees.
pub fn verify_remote(
    store: &Store,
    remote: &dyn Remote,
    root: Digest,
    progress: &dyn Progress,
) -> Result<Verified> {
    let require = |digest| {
        remote
            .object(digest)?
            .map(Some)
            .ok_or_else(|| Error::missing(format!("object {digest}"), remote))
    };
    let objects = closure(root, require)?;
    let mut verified = Verified {
        objects: objects.len() as u64,
        ..Verified::default()
    };
    for object in objects.iter().filter(|object| object.is::<Tree>()) {
        let digest = object.digest();
        let tree = object.decode()?;
        despite_moves(|| verify_content(store, remote, digest, &tree, progress))?;
        despite_moves(|| match Deltas::load(remote, digest)? {
            Some(deltas) => check_extents(remote, &deltas.packs, deltas.extents(), progress),
            None => Ok(()),
        })?;
        verified.count(&tree);
    }
    Ok(verified)
}

/// Starts a check again if it misses something, since a clean-up may have moved that meanwhile.
fn despite_moves(check: impl Fn() -> Result<()>) -> Result<()> {
    for _ in 0..MAX_MOVES {
        match check() {
            Err(Error::Missing { .. }) => {}
            other => return other,
        }
    }
    check()
}

fn verify_content(
    store: &Store,
    remote: &dyn Remote,
    digest: Digest,
    tree: &Tree,
    progress: &dyn Progress,
) -> Result<()> {
    match Holding::load(remote, digest, tree)? {
        None => Err(Error::missing(Area::Indexes.key(digest), remote)),
        Some(Holding::Whole(index)) => verify_frames(remote, tree, &index, progress),
        Some(Holding::Archived(deltas)) => {
            Workshop::new(store)?.rebuild(deltas, nonempty_files(tree), remote, progress)?;
            Ok(())
        }
    }
}

/// Hashes whatever the local store holds of `root`: objects, packs and cached files. A corrupt
/// cached file is reported and dropped, so that its next use fetches it again.
pub fn verify_local(store: &Store, root: Digest, progress: &dyn Progress) -> Result<Verified> {
    let registry: &dyn Remote = store.registry();
    let mut absent = 0;
    let objects = closure(root, |digest| {
        let object = registry.object(digest)?;
        if object.is_none() {
            absent += 1;
        }
        Ok(object)
    })?;
    let mut verified = Verified {
        objects: objects.len() as u64,
        absent,
        ..Verified::default()
    };
    let _no_transfer = store.lock("fetch")?;
    let _lock = store.lock("cache")?;
    let cache = Cache::open(store)?;
    for object in objects.iter().filter(|object| object.is::<Tree>()) {
        let tree: Tree = object.decode()?;
        let index = Index::load(registry, object.digest(), &tree)?;
        if let Some(index) = &index {
            verify_frames(registry, &tree, index, progress)?;
        }
        let cached = verify_cached_files(&cache, &tree, progress)?;
        if index.is_some() || cached == Condition::Sound {
            verified.count(&tree);
        } else {
            verified.absent += 1;
        }
    }
    if let Some(damage) = store.registry().take_damage().first() {
        return Err(Error::corrupt("the local store", damage));
    }
    Ok(verified)
}

/// Hashes the tree's cached files, and says whether they are all sound or some are absent. Corrupt
/// ones are dropped, and are an error.
fn verify_cached_files(cache: &Cache, tree: &Tree, progress: &dyn Progress) -> Result<Condition> {
    let (_, bytes) = tree.totals();
    progress.expect(bytes);
    let slots = tree.entries().iter().zip(Slot::of(tree));
    let files: Vec<_> = slots
        .filter_map(|(entry, slot)| Some((&entry.path, slot?)))
        .collect();
    let conditions: Vec<Condition> = files
        .par_iter()
        .map(|(_, slot)| {
            let condition = cache.rehash(slot);
            progress.advance(slot.size);
            condition
        })
        .collect();

    let mut overall = Condition::Sound;
    let mut corrupt = Vec::new();
    for ((path, slot), condition) in files.into_iter().zip(conditions) {
        match condition {
            Condition::Sound => {}
            Condition::Absent => overall = Condition::Absent,
            Condition::Corrupt => {
                cache.discard(&slot)?;
                corrupt.push((path, slot));
            }
        }
    }
    cache.save(|slot| corrupt.iter().all(|(_, dropped)| dropped != slot))?;
    if let Some((path, slot)) = corrupt.first() {
        let why = format!(
            "its bytes do not match its hash ({} such, dropped from the cache)",
            corrupt.len()
        );
        return Err(Error::corrupt(
            format!("the cached file {} ({path})", slot.digest),
            why,
        ));
    }
    Ok(overall)
}
