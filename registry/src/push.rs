//! Publishes an object and all that it needs. Whatever is referred to arrives first, so a push
//! that is cut short leaves nothing incomplete to be found.

use std::sync::{
    Mutex,
    atomic::{AtomicU64, Ordering},
};

use bstr::ByteSlice;
use foldhash::HashMap;

use crate::{
    Area, Digest, Fetcher, Object, Result, Silent, Tag, Tree,
    delta::make_deltas,
    frames::{in_parallel, read_together},
    index::{Extent, Index},
    object::closure,
    pack::PACK_SIZE,
    remote::{Remote, retrying},
    scan,
};

/// Packs in flight at once; each is held in memory.
const UPLOADS: usize = 4;

#[derive(Debug, Default)]
pub struct Pushed {
    /// The bytes sent.
    pub bytes: u64,
    /// The size of the deltas that were added.
    pub delta_bytes: u64,
    /// Why some could not be.
    pub delta_failure: Option<String>,
}

/// Sends `root` to `remote`, and then moves `tag` to it. With `deltas`, hosts that have the tag's
/// previous target get a cheaper way to this one.
pub fn push(local: &Fetcher, remote: &dyn Remote, root: Digest, tag: Option<&Tag>, deltas: bool) -> Result<Pushed> {
    let _not_collected = remote.hold()?;
    let mut upload = Upload {
        local,
        remote,
        sent: AtomicU64::new(0),
        earlier: Vec::new(),
        shared: HashMap::default(),
        report: Mutex::default(),
    };
    let tag = tag.map(|tag| Area::Tags.named(tag));
    let history = tag.as_ref().map(|tag| remote.history(tag)).transpose()?.unwrap_or_default();
    let previous = history.iter().rev().map(|entry| entry.digest).find(|digest| *digest != root);
    // What only saves bytes may be unreadable without stopping the push.
    upload.earlier = previous.and_then(|previous| trees_of(remote, previous).ok()).unwrap_or_default();
    upload.shared = frames_of(remote, &upload.earlier);
    let objects = closure(root, |digest| local.object(digest).map(Some))?;
    let send_all = |upload: &Upload| objects.iter().try_for_each(|object| upload.send(object, deltas));
    send_all(&upload).or_else(|error| {
        // A server takes each upload alone, so a clean-up can come between two of them.
        (upload.earlier, upload.shared) = Default::default();
        if matches!(error, crate::Error::Missing { .. }) { send_all(&upload) } else { Err(error) }
    })?;
    if let Some(tag) = &tag {
        remote.record(tag, root)?;
    }
    Ok(Pushed { bytes: upload.sent.into_inner(), ..upload.report.into_inner().unwrap() })
}

fn trees_of(remote: &dyn Remote, root: Digest) -> Result<Vec<(Digest, Tree)>> {
    let objects = closure(root, |digest| remote.object(digest))?;
    objects.iter().filter(|object| object.is::<Tree>()).map(|object| Ok((object.digest(), object.decode()?))).collect()
}

/// Where the remote already keeps each frame of `trees`, by what the frame holds.
fn frames_of(remote: &dyn Remote, trees: &[(Digest, Tree)]) -> HashMap<Digest, (Digest, Extent)> {
    let mut frames = HashMap::default();
    for (digest, tree) in trees {
        let Ok(Some(index)) = Index::load(remote, *digest, tree) else { continue };
        let present: Vec<bool> =
            index.packs.iter().map(|pack| remote.has(&Area::Packs.key(*pack)).unwrap_or(false)).collect();
        for frame in index.frames.iter().filter(|frame| present[frame.extent.pack as usize]) {
            frames.insert(frame.content.id(tree), (index.packs[frame.extent.pack as usize], frame.extent));
        }
    }
    frames
}

struct Upload<'a> {
    local: &'a Fetcher<'a>,
    remote: &'a dyn Remote,
    sent: AtomicU64,
    /// The trees of the tag's previous target, and where the remote keeps their frames.
    earlier: Vec<(Digest, Tree)>,
    shared: HashMap<Digest, (Digest, Extent)>,
    report: Mutex<Pushed>,
}

impl Upload<'_> {
    fn put(&self, area: Area, name: Digest, bytes: bytes::Bytes) -> Result<()> {
        self.sent.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        retrying(self.remote, || self.remote.put(&area.key(name), bytes.clone()))
    }

    fn send(&self, object: &Object, deltas: bool) -> Result<()> {
        if !object.is::<Tree>() {
            self.object(object)?;
            return crate::sign::copy_signatures(self.local.store.registry(), self.remote, object.digest());
        }
        let tree = object.decode()?;
        self.tree(object, &tree)?;
        if let Some(Err(why)) = deltas.then(|| self.deltas(object.digest(), &tree)) {
            self.report.lock().unwrap().delta_failure = Some(why.to_string());
        }
        Ok(())
    }

    fn deltas(&self, digest: Digest, tree: &Tree) -> Result<()> {
        if self.earlier.iter().all(|(old, _)| *old != digest)
            && !self.earlier.is_empty()
            && !self.remote.has(&Area::Deltas.key(digest))?
        {
            let fetcher = Fetcher { remote: Some(self.remote), ..*self.local };
            if let Some(deltas) =
                make_deltas(&fetcher, self.remote, (tree, &self.local_index(digest, tree)?), &self.earlier)?
            {
                let bytes: u64 = deltas.patches.iter().map(|patch| patch.cost()).sum();
                self.sent.fetch_add(bytes, Ordering::Relaxed);
                self.put(Area::Deltas, digest, deltas.encode().into())?;
                self.report.lock().unwrap().delta_bytes += bytes;
            }
        }
        Ok(())
    }

    /// Sends the object unless the remote has a sound copy.
    fn object(&self, object: &Object) -> Result<()> {
        match self.remote.object(object.digest()) {
            Ok(Some(_)) => Ok(()),
            Ok(None) | Err(crate::Error::Corrupt { .. }) => self.put(Area::Objects, object.digest(), object.bytes()),
            Err(error) => Err(error),
        }
    }

    /// Whether the remote has an index for the tree, and packs long enough for it.
    fn has_content(&self, digest: Digest, tree: &Tree) -> Result<bool> {
        let index = match Index::load(self.remote, digest, tree) {
            Ok(Some(index)) => index,
            Ok(None) | Err(crate::Error::Corrupt { .. }) => return Ok(false),
            Err(error) => return Err(error),
        };
        let size = |pack: &Digest| retrying(self.remote, || self.remote.size(&Area::Packs.key(*pack)));
        let sizes = index.packs.iter().map(size).collect::<Result<Vec<_>>>()?;
        let fits = |extent: Extent| {
            sizes[extent.pack as usize].is_some_and(|size| size >= u64::from(extent.offset + extent.len))
        };
        Ok(index.frames.iter().all(|frame| fits(frame.extent)))
    }

    /// The local index, made now if this host only has the tree's files.
    fn local_index(&self, digest: Digest, tree: &Tree) -> Result<Index> {
        let store = self.local.store;
        if let Ok(Some(index)) = Index::load(store.registry(), digest, tree) {
            return Ok(index);
        }
        let found = scan(&self.local.checkout(tree, &[digest])?, &|_| true)?;
        store.write_tree(None, &Silent, |writer| {
            found.into_iter().try_for_each(|(path, item)| writer.scanned(path, item))
        })?;
        let what = || format!("the content of tree {digest}");
        Index::load(store.registry(), digest, tree)?.ok_or_else(|| crate::Error::missing(what(), "the local store"))
    }

    /// Packs are made afresh, from this tree's frames alone: a local pack may also hold files that
    /// were never meant to be published.
    fn tree(&self, object: &Object, tree: &Tree) -> Result<()> {
        let (digest, shared) = (object.digest(), &self.shared);
        if self.has_content(digest, tree)? {
            return self.object(object);
        }
        let local = self.local_index(digest, tree)?;
        let ids: Vec<Digest> = local.frames.iter().map(|frame| frame.content.id(tree)).collect();
        let (mut packs, mut filled) = (Vec::<Vec<(Digest, Extent)>>::new(), PACK_SIZE);
        let mut planned = foldhash::HashSet::default();
        for (frame, id) in
            local.frames.iter().zip(&ids).filter(|(_, id)| !shared.contains_key(*id) && planned.insert(**id))
        {
            if filled >= PACK_SIZE {
                packs.push(Vec::new());
                filled = 0;
            }
            filled += frame.extent.len as usize;
            self.local.progress.expect(frame.extent.len.into());
            packs.last_mut().expect("just pushed").push((*id, frame.extent));
        }
        let placed = Mutex::new(shared.clone());
        in_parallel(packs, UPLOADS, |frames| {
            let (pack, offsets) = self.pack(&local, &frames)?;
            let moved =
                frames.into_iter().zip(offsets).map(|((id, extent), offset)| (id, (pack, Extent { offset, ..extent })));
            placed.lock().unwrap().extend(moved);
            Ok(())
        })?;

        let (placed, mut numbers) = (placed.into_inner().unwrap(), indexmap::IndexSet::new());
        let mut index = local;
        for (frame, id) in index.frames.iter_mut().zip(&ids) {
            let (pack, extent) = placed[id];
            frame.extent = Extent { pack: numbers.insert_full(pack).0 as u32, ..extent };
        }
        index.packs = Vec::from_iter(numbers);
        self.object(object)?;
        self.put(Area::Indexes, digest, index.encode().into())
    }

    /// Sends one pack. Its bytes depend only on its frames, so a repeated push finds it there.
    fn pack(&self, local: &Index, frames: &[(Digest, Extent)]) -> Result<(Digest, Vec<u32>)> {
        let mut bytes = Vec::with_capacity(frames.iter().map(|(_, extent)| extent.len as usize).sum());
        let mut offsets = Vec::new();
        for (_, extent) in frames {
            offsets.push(bytes.len() as u32);
            let stored = read_together(self.local.store.registry(), local.packs[extent.pack as usize], &[*extent])?;
            bytes.extend_from_slice(stored[0].as_bytes());
        }
        let (digest, len) = (Digest::of(&bytes), bytes.len() as u64);
        if retrying(self.remote, || self.remote.size(&Area::Packs.key(digest)))? != Some(len) {
            self.put(Area::Packs, digest, bytes.into())?;
        }
        self.local.progress.advance(len);
        Ok((digest, offsets))
    }
}
