//! Where a tree's files come from: its layers, and each layer's frames in the store or a registry.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use crate::{
    Digest, Error, Fetcher, Node, Result, Tree,
    cache::Cache,
    delta::{Archive, Chains, Wanted},
    frames::read_pieces,
    holding::{Holding, MAX_MOVES},
    remote::Remote,
    slot::Slot,
    stored::{Content, Frame, Index},
    transfer::Transfer,
};

/// What becomes of the small files that share a frame with a wanted one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Neighbours {
    /// They go into the cache, so that their frame is fetched only once.
    Keep,
    Discard,
}

/// Keeps what it has read, so that a later fetch costs no more than its own files.
pub(crate) struct Origin {
    digests: Vec<Digest>,
    /// The first of them, as far as they have been needed.
    layers: Vec<Layer>,
    layer_of_file: HashMap<Digest, usize>,
    /// How many archives have led here.
    nesting: usize,
}

struct Layer {
    digest: Digest,
    tree: Tree,
    nesting: usize,
    /// How the local store and the registry hold it, once that has been found.
    local: Option<Found>,
    remote: Option<Found>,
}

struct Found {
    /// See [`Holding::places`].
    places: Vec<Digest>,
    form: Form,
}

enum Form {
    Whole(Located),
    Archived(Archive),
}

/// One source's index of a layer.
struct Located {
    index: Index,
    /// The positions of the frames that make up each file.
    frames_of_file: HashMap<Digest, Vec<u32>>,
    /// `None` where deltas cannot save a download.
    chains: Option<Chains>,
}

impl Origin {
    pub fn new(layers: &[Digest]) -> Self {
        Self::nested(layers, 0)
    }

    pub fn nested(layers: &[Digest], nesting: usize) -> Self {
        Self {
            nesting,
            digests: layers.to_vec(),
            layers: Vec::new(),
            layer_of_file: HashMap::default(),
        }
    }

    /// Makes every slot sound, and returns the files that were fetched. The caller holds the fetch
    /// lock.
    pub fn fill(
        &mut self,
        fetcher: &Fetcher,
        cache: &Cache,
        slots: Vec<Slot>,
        neighbours: Neighbours,
    ) -> Result<Vec<Digest>> {
        let mut lacking = cache.unsound(slots.into_iter().collect::<HashSet<_>>());
        lacking.sort_by_key(|slot| slot.copy);
        // Each content is fetched into one slot, and its other slots are copied from that.
        let mut wanted = Vec::new();
        let mut holders = HashMap::default();
        let mut copies = Vec::new();
        for slot in lacking {
            let holder = *holders
                .entry(slot.digest)
                .or_insert_with(|| cache.holder(slot.digest, slot.size).unwrap_or(slot));
            if holder == slot {
                wanted.push(slot);
            } else {
                copies.push((holder, slot));
            }
        }
        let mut fetched = Vec::new();
        for (layer, slots) in self.by_layer(fetcher, wanted)? {
            fetched.extend(self.layers[layer].fill(fetcher, cache, slots, neighbours)?);
        }
        copies
            .par_iter()
            .try_for_each(|(from, to)| cache.copy(from, to))?;
        Ok(fetched)
    }

    fn by_layer(
        &mut self,
        fetcher: &Fetcher,
        slots: Vec<Slot>,
    ) -> Result<HashMap<usize, Vec<Slot>>> {
        let mut by_layer = HashMap::<usize, Vec<Slot>>::default();
        for slot in slots {
            while !self.layer_of_file.contains_key(&slot.digest)
                && self.layers.len() < self.digests.len()
            {
                self.load_next_layer(fetcher)?;
            }
            if let Some(&layer) = self.layer_of_file.get(&slot.digest) {
                by_layer.entry(layer).or_default().push(slot);
            }
        }
        Ok(by_layer)
    }

    fn load_next_layer(&mut self, fetcher: &Fetcher) -> Result<()> {
        let position = self.layers.len();
        let digest = self.digests[position];
        let tree: Tree = fetcher.get(digest)?;
        for (file, _) in tree.entries().iter().filter_map(|entry| entry.file()) {
            self.layer_of_file.entry(file).or_insert(position);
        }
        self.layers.push(Layer {
            digest,
            tree,
            nesting: self.nesting,
            local: None,
            remote: None,
        });
        Ok(())
    }
}

impl Layer {
    /// Fills slots from the first source that can deliver them.
    fn fill(
        &mut self,
        fetcher: &Fetcher,
        cache: &Cache,
        mut slots: Vec<Slot>,
        neighbours: Neighbours,
    ) -> Result<Vec<Digest>> {
        let (digest, nesting) = (self.digest, self.nesting);
        fetcher.try_sources(format!("the content of tree {digest}"), |source| {
            let known = if fetcher.is_local(source) {
                &mut self.local
            } else {
                &mut self.remote
            };
            let download = Download {
                fetcher,
                source,
                cache,
                tree: &self.tree,
                neighbours,
            };
            if known.is_none() {
                *known = download.find(digest, nesting)?;
            }
            let mut moves = 0;
            while let Some(found) = known {
                let failure = match download.run(&mut found.form, &slots) {
                    Ok(fetched) => return Ok(Some(fetched)),
                    Err(failure) => failure,
                };
                // The next attempt need not deliver what this one did.
                slots.retain(|slot| !cache.is_vouched_for(slot));
                if !matches!(failure, Error::Missing { .. }) || moves == MAX_MOVES {
                    return Err(failure);
                }
                // A clean-up may have moved the content since it was found.
                match download.find(digest, nesting)? {
                    Some(again) if again.places != found.places => *found = again,
                    _ => return Err(failure),
                }
                moves += 1;
            }
            Ok(None)
        })
    }
}

impl Located {
    fn new(index: Index, tree: &Tree, may_have_bases: bool) -> Self {
        let mut frames_of_file = HashMap::<Digest, Vec<u32>>::default();
        for (frame, position) in index.frames.iter().zip(0..) {
            for (file, _) in frame.content.files(tree) {
                let frames = frames_of_file.entry(file).or_default();
                // A small file can lie in several frames, and any one will do.
                if frames.is_empty() || matches!(frame.content, Content::Segment { .. }) {
                    frames.push(position);
                }
            }
        }
        Self {
            chains: may_have_bases.then(|| Chains::new(index.tree)),
            index,
            frames_of_file,
        }
    }

    fn positions_of(&self, slots: &[Slot]) -> BTreeSet<u32> {
        let of_each = slots
            .iter()
            .filter_map(|slot| self.frames_of_file.get(&slot.digest));
        of_each.flatten().copied().collect()
    }
}

fn frames_at(index: &Index, positions: BTreeSet<u32>) -> Vec<&Frame> {
    positions
        .into_iter()
        .map(|at| &index.frames[at as usize])
        .collect()
}

/// One fetch of some of a layer's files from one source.
struct Download<'a> {
    fetcher: &'a Fetcher<'a>,
    source: &'a dyn Remote,
    cache: &'a Cache<'a>,
    tree: &'a Tree,
    neighbours: Neighbours,
}

impl Download<'_> {
    fn find(&self, digest: Digest, nesting: usize) -> Result<Option<Found>> {
        let Some(holding) = Holding::load(self.source, digest, self.tree)? else {
            return Ok(None);
        };
        let places = holding.places();
        let may_have_bases = !self.fetcher.is_local(self.source) && !self.cache.was_empty();
        let form = match holding {
            Holding::Whole(index) => Form::Whole(Located::new(index, self.tree, may_have_bases)),
            Holding::Archived(deltas) => Form::Archived(Archive::open(deltas, nesting)?),
        };
        Ok(Some(Found { places, form }))
    }

    fn run(&self, form: &mut Form, slots: &[Slot]) -> Result<Vec<Digest>> {
        match form {
            Form::Whole(located) => self.run_whole(located, slots.to_vec()),
            Form::Archived(archive) => archive.fill(
                self.fetcher,
                self.source,
                self.cache,
                slots,
                self.neighbours,
            ),
        }
    }

    fn run_whole(&self, located: &mut Located, mut slots: Vec<Slot>) -> Result<Vec<Digest>> {
        let progress = self.fetcher.progress;
        let mut fetched = Vec::new();
        let mut frames = frames_at(&located.index, located.positions_of(&slots));
        let mut neighbours = self.neighbours_in(&frames, &slots);
        if let Some(chains) = &mut located.chains {
            let wanted = Wanted {
                tree: self.tree,
                frames: &frames,
                slots: &slots,
                neighbours: &neighbours,
            };
            // An error is ignored, since the files that deltas fail to make are fetched whole.
            let _ = chains.apply(self.source, self.cache, &wanted, progress);
            for list in [&mut slots, &mut neighbours] {
                let made = list.extract_if(.., |slot| self.cache.is_vouched_for(slot));
                fetched.extend(made.map(|slot| slot.digest));
            }
            frames = frames_at(&located.index, located.positions_of(&slots));
            neighbours = self.neighbours_in(&frames, &slots);
        }
        slots.extend(neighbours);
        fetched.extend(slots.iter().map(|slot| slot.digest));
        let transfer = Transfer::new(self.cache, slots.into_iter());
        let frames = transfer.resume(self.tree, frames)?;
        read_pieces(
            self.source,
            self.tree,
            &located.index,
            frames,
            progress,
            |piece| transfer.write(piece),
        )?;
        Ok(fetched)
    }

    /// The other files of these frames that are to be kept, and that the cache lacks.
    fn neighbours_in(&self, frames: &[&Frame], wanted: &[Slot]) -> Vec<Slot> {
        if self.neighbours == Neighbours::Discard {
            return Vec::new();
        }
        let mut seen: HashSet<Digest> = wanted.iter().map(|slot| slot.digest).collect();
        let mut slots = Vec::new();
        for frame in frames {
            let Content::Files(entries) = &frame.content else {
                continue;
            };
            for &entry in entries {
                if let Node::File {
                    digest,
                    size,
                    executable,
                } = self.tree.entries()[entry as usize].node
                    && size > 0
                    && seen.insert(digest)
                {
                    slots.push(Slot {
                        digest,
                        size,
                        executable,
                        copy: 0,
                    });
                }
            }
        }
        self.cache.unsound(slots)
    }
}
