//! Chooses, for each wanted file, between its whole form and a chain of deltas; and applies those.

use std::{cell::RefCell, collections::VecDeque};

use foldhash::{HashMap, HashSet};

use super::{codec, pieces};
use crate::{
    Digest, Error, Progress, Result, Tree,
    cache::Cache,
    frames::read_extents,
    index::{FilePiece, SEGMENT, segment_chain},
    remote::Remote,
    slot::Slot,
    stored::{Deltas, Index, Patch},
    transfer::Transfer,
};

/// How many nights a host can miss. Each step writes its files out, so a longer chain saves bytes but not time.
const MAX_STEPS: usize = 7;

/// Each worker holds a piece and its streams.
const WORKERS: usize = 16;

type File = (Digest, u64);

/// The deltas of a tree and of those before it.
struct Chains {
    lists: Vec<Deltas>,
    /// The list and position of the patch that makes each file.
    makers: HashMap<File, (usize, usize)>,
}

impl Chains {
    fn patch(&self, (list, at): (usize, usize)) -> &Patch {
        &self.lists[list].patches[at]
    }

    /// The patches that lead to `file` from what the cache holds, the last first.
    fn route(&self, mut file: File, is_held: &mut impl FnMut(File) -> bool) -> Option<Vec<(usize, usize)>> {
        let mut route = Vec::new();
        while route.len() < MAX_STEPS {
            route.push(*self.makers.get(&file)?);
            match self.patch(route[route.len() - 1]).base.filter(|&base| !is_held(base)) {
                Some(base) => file = base,
                None => return Some(route),
            }
        }
        None
    }

    /// Reads lists further and further back, while some file has no route.
    fn load(source: &dyn Remote, tree: Digest, wanted: &[Slot], is_held: &mut impl FnMut(File) -> bool) -> Self {
        let mut chains = Self { lists: Vec::new(), makers: HashMap::default() };
        let (mut next, mut seen, mut open) = (VecDeque::from([(tree, 1)]), HashSet::default(), wanted.to_vec());
        while let Some((tree, depth)) = next.pop_front().filter(|_| !open.is_empty() && seen.len() < 8 * MAX_STEPS) {
            let Some(Ok(Some(deltas))) = seen.insert(tree).then(|| Deltas::load(source, tree)) else { continue };
            next.extend(deltas.base_trees.iter().filter(|_| depth < MAX_STEPS).map(|&base| (base, depth + 1)));
            for (at, patch) in deltas.patches.iter().enumerate() {
                chains.makers.entry(patch.file).or_insert((chains.lists.len(), at));
            }
            chains.lists.push(deltas);
            open.retain(|slot| chains.route(slot.file(), is_held).is_none());
        }
        chains
    }
}

/// Fills those of `wanted` for which deltas are cheaper. The caller fetches whatever is then still unsound.
pub(crate) fn apply_deltas(
    source: &dyn Remote,
    cache: &Cache,
    (tree, index): (&Tree, &Index),
    wanted: &[Slot],
    progress: &dyn Progress,
) -> Result<()> {
    let mut held = HashMap::default();
    let mut is_held = |file: File| *held.entry(file).or_insert_with(|| cache.holder(file.0, file.1).is_some());
    let chains = Chains::load(source, index.tree, wanted, &mut is_held);
    let slots: HashMap<File, Slot> = wanted.iter().map(|slot| (slot.file(), *slot)).collect();
    let mut routes: HashMap<File, _> =
        slots.keys().filter_map(|&file| Some((file, chains.route(file, &mut is_held)?))).collect();

    // The whole form of a large file is its segments. A frame of small files comes as one, or not at all.
    let mut units = HashMap::<Vec<File>, u64>::default();
    for frame in index.frames.iter().filter(|_| !routes.is_empty()) {
        *units.entry(frame.content.files(tree).filter(|file| slots.contains_key(file)).collect()).or_default() +=
            u64::from(frame.extent.len);
    }
    for (files, whole) in units {
        let cost = |file| Some(routes.get(file)?.iter().map(|&step| chains.patch(step).cost()).sum::<u64>());
        if files.iter().map(cost).sum::<Option<u64>>().is_none_or(|cost| cost >= whole) {
            files.iter().for_each(|file| drop(routes.remove(file)));
        }
    }

    // Steps by how many come before them, and then by list.
    let mut rounds = std::collections::BTreeMap::<(usize, usize), HashSet<usize>>::new();
    for (depth, &(list, at)) in routes.values().flat_map(|route| route.iter().rev().enumerate()) {
        rounds.entry((depth, list)).or_default().insert(at);
    }
    let (mut passing, mut applied) = (Vec::new(), Ok(()));
    for ((_, list), patches) in rounds {
        let patches = patches.into_iter().map(|at| chains.patch((list, at)));
        let targets: Vec<(&Patch, Slot)> =
            patches.map(|patch| (patch, slots.get(&patch.file).copied().unwrap_or(Slot::plain(patch.file)))).collect();
        passing.extend(targets.iter().map(|(_, slot)| *slot).filter(|slot| !slots.contains_key(&slot.file())));
        applied = applied.and_then(|()| apply(source, cache, &chains.lists[list].packs, &targets, progress));
    }
    passing.iter().try_for_each(|slot| cache.discard(slot))?;
    applied
}

fn apply(
    source: &dyn Remote,
    cache: &Cache,
    packs: &[Digest],
    targets: &[(&Patch, Slot)],
    progress: &dyn Progress,
) -> Result<()> {
    thread_local! {
        static PIECE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    }
    let transfer = Transfer::new(cache, targets.iter().map(|(_, slot)| *slot));
    transfer.start_afresh()?;
    let work = targets.iter().flat_map(|&(patch, _)| {
        patch.pieces.iter().zip(pieces(patch.file.1)).map(move |(extent, range)| (*extent, (patch, range)))
    });
    // Applying is the slow part, so requests stay small enough to spread it over the workers.
    read_extents(source, packs, work.collect(), (WORKERS, 512 << 10), progress, |(patch, range), encoded, _| {
        let (digest, size) = patch.file;
        let wrong = || Error::corrupt(format!("the delta for file {digest}"), "it does not give that file");
        PIECE.with_borrow_mut(|piece| {
            codec::decode(
                &cache.map(patch.base)?,
                &encoded,
                (range.start as usize, (range.end - range.start) as usize),
                piece,
            )
            .ok_or_else(wrong)?;
            for (bytes, number) in piece.chunks(SEGMENT as usize).zip((range.start / SEGMENT) as u32..) {
                let sound = if size > SEGMENT {
                    segment_chain(bytes, number) == patch.chains[number as usize]
                } else {
                    Digest::of(bytes) == digest
                };
                sound.then_some(()).ok_or_else(wrong)?;
                transfer.write(FilePiece { file: digest, offset: u64::from(number) * SEGMENT, bytes })?;
            }
            Ok(())
        })
    })
}
