//! Publishes an object and all that it needs. Whatever is referred to arrives first, so a push
//! that is cut short leaves nothing incomplete to be found.

use std::{sync::Mutex, time::UNIX_EPOCH};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use rockrun_base::{object::closure, parallel::in_parallel};

use crate::{
    Area, Digest, Error, Fetcher, Object, Result, Silent, Tag, Tree, attachment,
    cache::Cache,
    delta::{BaseFiles, DeltaPlan, FileId, nonempty_files},
    frames::read_together,
    pack::{PACK_SIZE, PackList, PackedFrame, unmade_pack},
    remote::{Remote, retrying},
    scan,
    store::PackedTag,
    stored::{Deltas, Extent, Index},
    verify::{complete_index, has_content, is_sound_pack, verify_remote},
};

/// Packs in flight at once; each is held in memory.
const UPLOADS: usize = 4;

/// How closely a push looks at content that the registry already has. What is damaged is sent
/// again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// A tree that is there is taken to be sound. Every shard of a run pushes the same bundle.
    NewTrees,
    /// Content is checked wherever that costs no download.
    WithoutDownload,
    Everything,
}

#[derive(Clone, Copy)]
pub struct PushOptions<'a> {
    /// This tag is moved once everything has arrived.
    pub tag: Option<&'a Tag>,
    /// Gives hosts that have the tag's previous target a cheaper way to this one.
    pub deltas: bool,
    /// That target is taken from this tag instead.
    pub base: Option<&'a Tag>,
    pub check: Check,
}

#[derive(Debug, Default)]
pub struct Pushed {
    /// The bytes sent.
    pub bytes: u64,
    /// The size of the deltas that were added.
    pub delta_bytes: u64,
    /// Why some deltas could not be added.
    pub delta_failure: Option<String>,
    /// The registry had a damaged copy of something that this needs.
    pub found_damage: bool,
}

/// Where frames lie, by the id of what each holds.
type FrameLocations = HashMap<Digest, PackedFrame>;

/// A frame of the local store that the remote lacks.
struct UnsentFrame {
    id: Digest,
    extent: Extent,
}

/// Whether an upload may count on packs that the registry already has.
#[derive(Clone, Copy, PartialEq)]
enum Reuse {
    /// The server also makes what it can from the tree's deltas.
    PacksAndDeltas,
    SoundPacks,
    Nothing,
}

pub fn push(
    local: &Fetcher,
    remote: &dyn Remote,
    root: Digest,
    options: PushOptions,
) -> Result<Pushed> {
    let _not_collected = remote.hold()?;
    let history = match options.base.or(options.tag) {
        Some(tag) => remote.history(&Area::Tags.named(tag))?,
        None => Vec::new(),
    };
    if let Some(base) = options.base
        && history.is_empty()
    {
        return Err(Error::missing(format!("the tag `{base}`"), remote));
    }
    let previous = history
        .iter()
        .rev()
        .map(|entry| entry.digest)
        .find(|digest| *digest != root);
    // The earlier trees only save bytes, so the push goes on if they cannot be read.
    let earlier = previous
        .and_then(|previous| trees_of(remote, previous).ok())
        .unwrap_or_default();
    let mut upload = Upload {
        local,
        remote,
        options,
        earlier_frames: frames_of(remote, &earlier),
        earlier,
        checked_packs: Mutex::default(),
        report: Mutex::default(),
    };
    let objects = closure(root, |digest| local.object(digest).map(Some))?;
    match upload.send_all(&objects) {
        // A server takes each upload alone, so a clean-up can come between two of them.
        Err(Error::Missing { .. }) => {
            upload.earlier.clear();
            upload.earlier_frames.clear();
            upload.send_all(&objects)?;
        }
        other => other?,
    }
    let pushed = upload.report.into_inner().unwrap();
    if pushed.found_damage && options.check == Check::Everything {
        // A registry that stores blobs by their hash may keep its damaged one.
        verify_remote(local.store, remote, root, local.progress)?;
    }
    if let Some(tag) = options.tag {
        remote.record(&Area::Tags.named(tag), root)?;
        supersede_packed(local, tag, root)?;
    }
    Ok(pushed)
}

/// What was packed here under the tag is now older than the registry's, whatever the clocks say.
fn supersede_packed(local: &Fetcher, tag: &Tag, pushed: Digest) -> Result<()> {
    let history = (local.store.registry() as &dyn Remote).history(&Area::Tags.named(tag))?;
    match local.store.packed(tag, &history) {
        Some(packed) if packed.digest != pushed => local.store.note_packed(
            tag,
            PackedTag {
                time: UNIX_EPOCH,
                ..packed
            },
        ),
        _ => Ok(()),
    }
}

fn trees_of(remote: &dyn Remote, root: Digest) -> Result<Vec<(Digest, Tree)>> {
    let objects = closure(root, |digest| remote.object(digest))?;
    objects
        .iter()
        .filter(|object| object.is::<Tree>())
        .map(|object| Ok((object.digest(), object.decode()?)))
        .collect()
}

/// Where the remote already keeps the frames of `trees`.
fn frames_of(remote: &dyn Remote, trees: &[(Digest, Tree)]) -> FrameLocations {
    let mut frames = HashMap::default();
    for (digest, tree) in trees {
        let Ok(Some(index)) = complete_index(remote, *digest, tree) else {
            continue;
        };
        for frame in &index.frames {
            let pack = index.packs[frame.extent.pack as usize];
            frames.insert(
                frame.content.id(tree),
                PackedFrame {
                    pack,
                    extent: frame.extent,
                },
            );
        }
    }
    frames
}

/// Splits frames into those of each new pack.
fn into_packs(frames: Vec<UnsentFrame>) -> Vec<Vec<UnsentFrame>> {
    let mut packs = Vec::new();
    let mut open = Vec::new();
    let mut filled = 0;
    for frame in frames {
        filled += frame.extent.len as usize;
        open.push(frame);
        if filled >= PACK_SIZE {
            packs.push(std::mem::take(&mut open));
            filled = 0;
        }
    }
    if !open.is_empty() {
        packs.push(open);
    }
    packs
}

struct Upload<'a> {
    local: &'a Fetcher<'a>,
    remote: &'a dyn Remote,
    options: PushOptions<'a>,
    /// The trees of the tag's previous target.
    earlier: Vec<(Digest, Tree)>,
    earlier_frames: FrameLocations,
    /// The remote's packs that have been read or written, and whether each is sound.
    checked_packs: Mutex<HashMap<Digest, bool>>,
    report: Mutex<Pushed>,
}

impl Upload<'_> {
    fn put(&self, area: Area, name: Digest, bytes: Bytes) -> Result<()> {
        self.report.lock().unwrap().bytes += bytes.len() as u64;
        retrying(self.remote, || {
            self.remote.put(&area.key(name), bytes.clone())
        })
    }

    fn send_all(&self, objects: &[Object]) -> Result<()> {
        let earlier: HashSet<Digest> = self.earlier.iter().map(|(digest, _)| *digest).collect();
        let mut changed = Vec::new();
        for object in objects.iter().filter(|object| object.is::<Tree>()) {
            let tree = object.decode()?;
            self.send_object(object)?;
            if self.options.deltas && !earlier.is_empty() && !earlier.contains(&object.digest()) {
                changed.push((object.digest(), tree));
            } else {
                self.send_tree(object.digest(), &tree, Reuse::SoundPacks)?;
            }
        }
        if let Err(why) = self.send_deltas(&changed) {
            self.report.lock().unwrap().delta_failure = Some(why.to_string());
        }
        for (digest, tree) in &changed {
            // Whatever keeps a server from making the frames, it can still be sent them.
            if !self.remote.checks_uploads()
                || self
                    .send_tree(*digest, tree, Reuse::PacksAndDeltas)
                    .is_err()
            {
                self.send_tree(*digest, tree, Reuse::SoundPacks)?;
            }
        }
        for object in objects.iter().filter(|object| !object.is::<Tree>()) {
            self.send_object(object)?;
            attachment::copy_all(self.local.store.registry(), self.remote, object.digest())?;
        }
        Ok(())
    }

    /// Sends the object unless the remote has a sound copy.
    fn send_object(&self, object: &Object) -> Result<()> {
        match self.remote.object(object.digest()) {
            Ok(Some(_)) => return Ok(()),
            Ok(None) => {}
            Err(Error::Corrupt { .. }) => self.report.lock().unwrap().found_damage = true,
            Err(error) => return Err(error),
        }
        self.put(Area::Objects, object.digest(), object.bytes())
    }

    fn send_deltas(&self, changed: &[(Digest, Tree)]) -> Result<()> {
        let is_repair = self.options.check == Check::Everything;
        let mut indexed = Vec::new();
        for (digest, tree) in changed {
            if is_repair || !self.remote.has(&Area::Deltas.key(*digest))? {
                indexed.push((self.local_index(*digest, tree)?, tree));
            }
        }
        if indexed.is_empty() {
            return Ok(());
        }
        let earlier = BaseFiles::new(&self.earlier);
        let plans: Vec<DeltaPlan> = indexed
            .iter()
            .filter_map(|(index, tree)| DeltaPlan::new(tree, index, &earlier))
            .collect();
        self.fetch_bases(&plans)?;
        let store = self.local.store;
        let cache = Cache::open(store)?;
        for plan in plans {
            let deltas = plan.encode(store, &cache, self.remote, self.local.progress)?;
            self.put(Area::Deltas, deltas.tree, deltas.encode().into())?;
            let bytes: u64 = deltas.patches.iter().map(|patch| patch.cost()).sum();
            let mut report = self.report.lock().unwrap();
            report.bytes += bytes;
            report.delta_bytes += bytes;
        }
        Ok(())
    }

    fn fetch_bases(&self, plans: &[DeltaPlan]) -> Result<()> {
        let cache = Cache::open(self.local.store)?;
        let absent = plans
            .iter()
            .flat_map(|plan| plan.absent_bases(&cache))
            .collect();
        let trees: indexmap::IndexSet<Digest> = plans
            .iter()
            .flat_map(|plan| &plan.base_trees)
            .copied()
            .collect();
        let fetcher = Fetcher {
            remote: Some(self.remote),
            ..*self.local
        };
        fetcher.fill(&Vec::from_iter(trees), absent)
    }

    fn send_tree(&self, digest: Digest, tree: &Tree, reuse: Reuse) -> Result<()> {
        let sent = match self.has_sound_content(digest, tree) {
            Ok(true) => Ok(()),
            Ok(false) => self.send_content(digest, tree, reuse),
            Err(error) => Err(error),
        };
        if reuse == Reuse::SoundPacks && matches!(sent, Err(Error::Rejected(_))) {
            self.report.lock().unwrap().found_damage = true;
            return self.send_content(digest, tree, Reuse::Nothing);
        }
        sent
    }

    fn has_sound_content(&self, digest: Digest, tree: &Tree) -> Result<bool> {
        if self.options.check == Check::NewTrees {
            return has_content(self.remote, digest, tree);
        }
        // A tree that is archived there becomes whole again.
        let Some(index) = complete_index(self.remote, digest, tree)? else {
            return Ok(false);
        };
        if self.remote.checks_uploads() {
            // The server reads its own packs, and rejects the index if they are damaged.
            let bytes = Bytes::from(index.encode());
            retrying(self.remote, || {
                self.remote.put(&Area::Indexes.key(digest), bytes.clone())
            })?;
            return Ok(true);
        }
        Ok(self.damaged_among(index.packs)?.is_empty())
    }

    /// Those of the remote's packs that are damaged, as far as this push may read them.
    fn damaged_among(&self, packs: Vec<Digest>) -> Result<HashSet<Digest>> {
        let may_download = self.options.check == Check::Everything && !self.remote.checks_uploads();
        if self.remote.as_folder().is_none() && !may_download {
            return Ok(HashSet::default());
        }
        let damaged = Mutex::new(HashSet::default());
        in_parallel(packs, UPLOADS, |pack| {
            let known = self.checked_packs.lock().unwrap().get(&pack).copied();
            let is_sound = match known {
                Some(is_sound) => is_sound,
                None => is_sound_pack(self.remote, pack)?,
            };
            self.checked_packs.lock().unwrap().insert(pack, is_sound);
            if !is_sound {
                self.report.lock().unwrap().found_damage = true;
                damaged.lock().unwrap().insert(pack);
            }
            Ok(())
        })?;
        Ok(damaged.into_inner().unwrap())
    }

    /// The local index, made now if this host only has the tree's files.
    fn local_index(&self, digest: Digest, tree: &Tree) -> Result<Index> {
        let store = self.local.store;
        if let Some(index) = complete_index(store.registry(), digest, tree)? {
            return Ok(index);
        }
        let found = scan(&self.local.checkout(tree, &[digest])?, &|_| true)?;
        store.write_tree(None, &Silent, |writer| -> Result<()> {
            for (path, item) in found {
                writer.scanned(path, item)?;
            }
            Ok(())
        })?;
        let index = Index::load(store.registry(), digest, tree)?;
        index.ok_or_else(|| {
            Error::missing(format!("the content of tree {digest}"), "the local store")
        })
    }

    /// Those of these frames that the remote has in a sound pack of the tag's previous target.
    fn reusable(&self, ids: &[Digest]) -> Result<FrameLocations> {
        let mut places: FrameLocations = ids
            .iter()
            .filter_map(|id| Some((*id, *self.earlier_frames.get(id)?)))
            .collect();
        let packs: HashSet<Digest> = places.values().map(|place| place.pack).collect();
        let damaged = self.damaged_among(Vec::from_iter(packs))?;
        places.retain(|_, place| !damaged.contains(&place.pack));
        Ok(places)
    }

    /// The files that the remote can make from its deltas for a tree, or has in their base trees.
    fn derivable_files(&self, digest: Digest) -> Result<HashSet<FileId>> {
        let Some(deltas) = Deltas::load(self.remote, digest)? else {
            return Ok(HashSet::default());
        };
        let mut files: HashSet<FileId> = deltas.patches.iter().map(|patch| patch.file).collect();
        for (earlier, tree) in &self.earlier {
            if deltas.base_trees.contains(earlier) {
                files.extend(nonempty_files(tree));
            }
        }
        Ok(files)
    }

    /// Packs are made afresh, from this tree's frames alone: a local pack may also hold files that
    /// were never meant to be published.
    fn send_content(&self, digest: Digest, tree: &Tree, reuse: Reuse) -> Result<()> {
        let mut index = self.local_index(digest, tree)?;
        let ids: Vec<Digest> = index
            .frames
            .iter()
            .map(|frame| frame.content.id(tree))
            .collect();
        let mut places = FrameLocations::default();
        if reuse != Reuse::Nothing {
            places = self.reusable(&ids)?;
        }
        if reuse == Reuse::PacksAndDeltas {
            let derivable = self.derivable_files(digest)?;
            let pack = unmade_pack();
            for (frame, &id) in index.frames.iter().zip(&ids) {
                if frame
                    .content
                    .files(tree)
                    .all(|file| file.1 == 0 || derivable.contains(&file))
                {
                    places.entry(id).or_insert(PackedFrame {
                        pack,
                        extent: frame.extent,
                    });
                }
            }
        }
        let mut seen = HashSet::default();
        let mut to_send = Vec::new();
        for (frame, &id) in index.frames.iter().zip(&ids) {
            if !places.contains_key(&id) && seen.insert(id) {
                self.local.progress.expect(frame.extent.len.into());
                to_send.push(UnsentFrame {
                    id,
                    extent: frame.extent,
                });
            }
        }
        let places = Mutex::new(places);
        in_parallel(into_packs(to_send), UPLOADS, |frames| {
            let sent = self.send_pack(&index, &frames, reuse)?;
            places.lock().unwrap().extend(sent);
            Ok(())
        })?;

        let places = places.into_inner().unwrap();
        let mut packs = PackList::default();
        for (frame, id) in index.frames.iter_mut().zip(&ids) {
            frame.extent = packs.refer_to(places[id]);
        }
        index.packs = packs.to_list();
        let bytes = Bytes::from(index.encode());
        if !index.packs.contains(&unmade_pack()) {
            return self.put(Area::Indexes, digest, bytes);
        }
        self.report.lock().unwrap().bytes += bytes.len() as u64;
        self.remote
            .complete_index(&Area::Indexes.key(digest), bytes)
    }

    /// Sends one pack. Its bytes depend only on its frames, so a repeated push finds it there.
    fn send_pack(
        &self,
        local: &Index,
        frames: &[UnsentFrame],
        reuse: Reuse,
    ) -> Result<FrameLocations> {
        let mut bytes =
            Vec::with_capacity(frames.iter().map(|frame| frame.extent.len as usize).sum());
        let mut moved = Vec::new();
        for &UnsentFrame { id, extent } in frames {
            moved.push((
                id,
                Extent {
                    offset: bytes.len() as u32,
                    ..extent
                },
            ));
            let stored = read_together(
                self.local.store.registry(),
                local.packs[extent.pack as usize],
                &[extent],
            )?;
            bytes.extend_from_slice(&stored[0]);
        }
        let pack = Digest::of(&bytes);
        let len = bytes.len() as u64;
        let is_there = reuse != Reuse::Nothing
            && retrying(self.remote, || self.remote.size(&Area::Packs.key(pack)))? == Some(len)
            && self.damaged_among(vec![pack])?.is_empty();
        if !is_there {
            self.put(Area::Packs, pack, bytes.into())?;
            self.checked_packs.lock().unwrap().insert(pack, true);
        }
        self.local.progress.advance(len);
        Ok(moved
            .into_iter()
            .map(|(id, extent)| (id, PackedFrame { pack, extent }))
            .collect())
    }
}
