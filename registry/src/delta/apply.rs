//! Chooses, for each wanted file, between its whole form and a chain of deltas; and applies those.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use foldhash::{HashMap, HashSet};

use super::{FileId, codec, pieces};
use crate::{
    Digest, Error, Progress, Result, Tree,
    cache::Cache,
    frames::{ReadLimits, read_extents},
    index::{FilePiece, SEGMENT, segment_chain},
    remote::Remote,
    slot::Slot,
    stored::{Deltas, Frame, Patch},
    transfer::Transfer,
};

/// The most patches in a row that lead to one file. Each step writes its files out, so a longer
/// chain saves bytes but not time.
pub(crate) const MAX_STEPS: usize = 7;

/// The most lists of deltas that are asked for.
const MAX_LISTS: usize = 8 * MAX_STEPS;

/// Each worker holds a piece and its streams. Applying is the slow part, so requests stay small
/// enough to spread it over the workers.
const LIMITS: ReadLimits = ReadLimits {
    threads: 16,
    request_size: 512 << 10,
};

/// A patch, by its list and its position in that list.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PatchId {
    list: usize,
    position: usize,
}

/// The patches that lead to a file from what the cache holds, in the order that they are applied.
type Route = Vec<PatchId>;

/// Patches that are applied together. They share their packs, and earlier rounds make their bases.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Round {
    step: usize,
    list: usize,
}

/// A patch, and the slot that it fills.
struct Target<'a> {
    patch: &'a Patch,
    slot: Slot,
}

/// What a fetch is after.
pub(crate) struct Wanted<'a> {
    pub tree: &'a Tree,
    /// The frames that hold the whole forms of `slots`.
    pub frames: &'a [&'a Frame],
    pub slots: &'a [Slot],
    /// Other files of those frames. They come along where that is cheap.
    pub neighbours: &'a [Slot],
}

/// The deltas of a tree and of those before it, as far as they have been read.
pub(crate) struct Chains {
    lists: Vec<Deltas>,
    /// The patch that makes each file.
    makers: HashMap<FileId, PatchId>,
    /// The trees whose lists are yet to be read, each with how many steps back it lies.
    unread: VecDeque<(Digest, usize)>,
    seen: HashSet<Digest>,
}

impl Chains {
    pub fn new(tree: Digest) -> Self {
        Self {
            lists: Vec::new(),
            makers: HashMap::default(),
            unread: VecDeque::from([(tree, 1)]),
            seen: HashSet::default(),
        }
    }

    /// These deltas, and no others.
    pub(super) fn of(deltas: Deltas) -> Self {
        let mut chains = Self::new(deltas.tree);
        chains.add(deltas, MAX_STEPS);
        chains.unread.clear();
        chains
    }

    pub(super) fn has_patch(&self, file: FileId) -> bool {
        self.makers.contains_key(&file)
    }

    /// The file from which the patches to `file` start, unless the cache has it or one on the way.
    pub(super) fn lacking_start(&self, mut file: FileId, cache: &Cache) -> Option<FileId> {
        for _ in 0..=MAX_STEPS {
            let Some(&id) = self.makers.get(&file) else {
                return Some(file);
            };
            file = self.patch(id).base?;
            if cache.holder(file.0, file.1).is_some() {
                break;
            }
        }
        None
    }

    /// Reads lists further and further back, while some file has no route.
    fn load(
        &mut self,
        source: &dyn Remote,
        wanted: &[Slot],
        is_held: &mut impl FnMut(FileId) -> bool,
    ) {
        let mut without_route = wanted.to_vec();
        loop {
            without_route.retain(|slot| self.route(slot.file(), is_held).is_none());
            if without_route.is_empty() || self.seen.len() >= MAX_LISTS {
                return;
            }
            let Some((tree, depth)) = self.unread.pop_front() else {
                return;
            };
            if self.seen.insert(tree)
                && let Ok(Some(deltas)) = Deltas::load(source, tree)
            {
                self.add(deltas, depth);
            }
        }
    }

    fn add(&mut self, deltas: Deltas, depth: usize) {
        if depth < MAX_STEPS {
            self.unread
                .extend(deltas.base_trees.iter().map(|&base| (base, depth + 1)));
        }
        let list = self.lists.len();
        for (position, patch) in deltas.patches.iter().enumerate() {
            self.makers
                .entry(patch.file)
                .or_insert(PatchId { list, position });
        }
        self.lists.push(deltas);
    }

    fn patch(&self, id: PatchId) -> &Patch {
        &self.lists[id.list].patches[id.position]
    }

    fn route(&self, mut file: FileId, is_held: &mut impl FnMut(FileId) -> bool) -> Option<Route> {
        let mut route = Route::new();
        while route.len() < MAX_STEPS {
            let id = *self.makers.get(&file)?;
            route.push(id);
            match self.patch(id).base {
                Some(base) if !is_held(base) => file = base,
                _ => {
                    route.reverse();
                    return Some(route);
                }
            }
        }
        None
    }

    /// The bytes that the routes to `files` would download. It is `None` if one has no route.
    fn cost(&self, files: &[FileId], routes: &HashMap<FileId, Route>) -> Option<u64> {
        let mut cost = 0;
        for file in files {
            for &id in routes.get(file)? {
                cost += self.patch(id).cost();
            }
        }
        Some(cost)
    }
}

impl Chains {
    /// Fills those slots for which deltas are cheaper. The caller fetches the others whole.
    pub fn apply(
        &mut self,
        source: &dyn Remote,
        cache: &Cache,
        wanted: &Wanted,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut held = HashMap::default();
        let mut is_held = |file @ (digest, size): FileId| {
            *held
                .entry(file)
                .or_insert_with(|| cache.holder(digest, size).is_some())
        };
        self.load(source, wanted.slots, &mut is_held);
        let mut slots: HashMap<FileId, Slot> = wanted
            .slots
            .iter()
            .map(|slot| (slot.file(), *slot))
            .collect();
        let mut routes = HashMap::default();
        for slot in wanted.slots.iter().chain(wanted.neighbours) {
            if let Some(route) = self.route(slot.file(), &mut is_held) {
                routes.insert(slot.file(), route);
                slots.insert(slot.file(), *slot);
            }
        }
        if routes.is_empty() {
            return Ok(());
        }
        for (files, whole_cost) in whole_costs(wanted, &slots) {
            if self
                .cost(&files, &routes)
                .is_none_or(|cost| cost >= whole_cost)
            {
                for file in &files {
                    routes.remove(file);
                }
            }
        }
        self.follow(source, cache, &routes, &slots, progress)
    }

    /// Fills each slot to which patches lead from what the cache holds, whatever that costs.
    pub(super) fn make(
        &self,
        source: &dyn Remote,
        cache: &Cache,
        wanted: &[Slot],
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut is_held = |(digest, size): FileId| cache.holder(digest, size).is_some();
        let mut slots = HashMap::default();
        let mut routes = HashMap::default();
        for slot in wanted.iter().filter(|slot| !cache.is_vouched_for(slot)) {
            if let Some(route) = self.route(slot.file(), &mut is_held) {
                routes.insert(slot.file(), route);
                slots.insert(slot.file(), *slot);
            }
        }
        self.follow(source, cache, &routes, &slots, progress)
    }

    fn follow(
        &self,
        source: &dyn Remote,
        cache: &Cache,
        routes: &HashMap<FileId, Route>,
        slots: &HashMap<FileId, Slot>,
        progress: &dyn Progress,
    ) -> Result<()> {
        // Files that are only steps on the way to others are removed afterwards, even after a failure.
        let mut intermediate = Vec::new();
        let mut applied = Ok(());
        for (round, ids) in rounds(routes) {
            let mut targets = Vec::new();
            for id in ids {
                let patch = self.patch(id);
                let slot = slots
                    .get(&patch.file)
                    .copied()
                    .unwrap_or(Slot::plain(patch.file));
                if !slots.contains_key(&patch.file) {
                    intermediate.push(slot);
                }
                targets.push(Target { patch, slot });
            }
            applied = apply_round(
                source,
                cache,
                &self.lists[round.list].packs,
                &targets,
                progress,
            );
            if applied.is_err() {
                break;
            }
        }
        for slot in intermediate.iter().filter(|slot| !cache.is_linked(slot)) {
            cache.discard(slot)?;
        }
        applied
    }
}

/// The bytes that it takes to fetch the wanted files whole. Files that share a frame are priced
/// together, since a frame is fetched as one or not at all.
fn whole_costs(wanted: &Wanted, slots: &HashMap<FileId, Slot>) -> HashMap<Vec<FileId>, u64> {
    let mut costs = HashMap::default();
    for frame in wanted.frames {
        let files = frame
            .content
            .files(wanted.tree)
            .filter(|file| slots.contains_key(file))
            .collect();
        *costs.entry(files).or_default() += u64::from(frame.extent.len);
    }
    costs
}

fn rounds(routes: &HashMap<FileId, Route>) -> BTreeMap<Round, HashSet<PatchId>> {
    let mut rounds = BTreeMap::<Round, HashSet<PatchId>>::new();
    for route in routes.values() {
        for (step, &id) in route.iter().enumerate() {
            rounds
                .entry(Round {
                    step,
                    list: id.list,
                })
                .or_default()
                .insert(id);
        }
    }
    rounds
}

fn apply_round(
    source: &dyn Remote,
    cache: &Cache,
    packs: &[Digest],
    targets: &[Target],
    progress: &dyn Progress,
) -> Result<()> {
    let transfer = Transfer::new(cache, targets.iter().map(|target| target.slot));
    transfer.reserve()?;
    let patches = targets.iter().map(|target| target.patch);
    rebuild(source, cache, packs, patches, progress, |piece| {
        transfer.write(piece)
    })
}

/// Checks that each patch gives its file, and writes nothing. The cache holds their bases.
pub(crate) fn try_patches<'a>(
    source: &dyn Remote,
    cache: &Cache,
    packs: &[Digest],
    patches: impl Iterator<Item = &'a Patch>,
    progress: &dyn Progress,
) -> Result<()> {
    rebuild(source, cache, packs, patches, progress, |_| Ok(()))
}

fn rebuild<'a>(
    source: &dyn Remote,
    cache: &Cache,
    packs: &[Digest],
    patches: impl Iterator<Item = &'a Patch>,
    progress: &dyn Progress,
    each: impl Fn(FilePiece) -> Result<()> + Sync,
) -> Result<()> {
    let mut wanted = Vec::new();
    for patch in patches {
        for (&extent, range) in patch.pieces.iter().zip(pieces(patch.file.1)) {
            wanted.push((extent, (patch, range)));
        }
    }
    read_extents(
        source,
        packs,
        wanted,
        LIMITS,
        progress,
        |(patch, range), encoded, _| apply_piece(cache, patch, range, &encoded, &each),
    )
}

/// Rebuilds `range` of the patch's file, and hands over each segment of it once that is verified.
fn apply_piece(
    cache: &Cache,
    patch: &Patch,
    range: Range<u64>,
    encoded: &[u8],
    each: impl Fn(FilePiece) -> Result<()>,
) -> Result<()> {
    thread_local! {
        static PIECE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    }
    let (digest, size) = patch.file;
    let wrong = || {
        Error::corrupt(
            format!("the delta for file {digest}"),
            "it does not give that file",
        )
    };
    PIECE.with_borrow_mut(|piece| {
        let len = (range.end - range.start) as usize;
        codec::decode(
            &cache.map(patch.base)?,
            encoded,
            range.start as usize,
            len,
            piece,
        )
        .ok_or_else(wrong)?;
        let first_segment = (range.start / SEGMENT) as u32;
        for (bytes, number) in piece.chunks(SEGMENT as usize).zip(first_segment..) {
            let is_sound = if size > SEGMENT {
                segment_chain(bytes, number) == patch.chains[number as usize]
            } else {
                Digest::of(bytes) == digest
            };
            if !is_sound {
                return Err(wrong());
            }
            each(FilePiece {
                file: digest,
                offset: u64::from(number) * SEGMENT,
                bytes,
            })?;
        }
        Ok(())
    })
}
