//! Where a tree's files come from: its layers, and each layer's frames in the store or a registry.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use crate::{
    Digest, Fetcher, Node, Result, Tree,
    cache::Cache,
    delta::{Chains, Wanted},
    frames::read_pieces,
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
}

struct Layer {
    digest: Digest,
    tree: Tree,
    /// The indexes of the local store and of the registry, once they have been found.
    local: Option<Located>,
    remote: Option<Located>,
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
        Self {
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
        fetcher.try_sources(format!("the content of tree {}", self.digest), |source| {
            let is_local = fetcher.is_local(source);
            let known = if is_local {
                &mut self.local
            } else {
                &mut self.remote
            };
            if known.is_none() {
                let may_have_bases = !is_local && !cache.was_empty();
                let index = Index::load(source, self.digest, &self.tree)?;
                *known = index.map(|index| Located::new(index, &self.tree, may_have_bases));
            }
            let Some(located) = known else {
                return Ok(None);
            };
            let download = Download {
                fetcher,
                source,
                cache,
                tree: &self.tree,
                neighbours,
            };
            let fetched = download.run(located, slots.clone());
            if fetched.is_err() {
                // The next source need not deliver what this one did.
                slots.retain(|slot| !cache.is_vouched_for(slot));
            }
            fetched.map(Some)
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
    fn run(&self, located: &mut Located, mut slots: Vec<Slot>) -> Result<Vec<Digest>> {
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
