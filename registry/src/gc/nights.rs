//! Sorts the bundles that tags have named into those that stay whole and those that are archived.

use foldhash::HashSet;

use super::inventory::Inventory;
use crate::{Area, Digest, Key, Result, delta::MAX_STEPS, remote::Remote};

/// One entry in this many of a tag's log stays whole. No archive is then far from a whole form, and
/// a clean-up encodes only the nights since the last one again.
const KEYFRAME_INTERVAL: usize = 32;

/// Such an entry stays whole only while the tag keeps at least this many older ones.
const MIN_DEPENDENTS: usize = 16;

/// A bundle that a tag has named.
pub(super) struct Night {
    pub trees: Vec<Digest>,
    /// Its place in the tag's log.
    position: usize,
}

pub(super) struct Nights {
    /// For each tag, the nights that the registry holds, the newest first.
    pub tags: Vec<Vec<Night>>,
    /// The trees that may be archived: nothing but old nights has them.
    pub old_trees: HashSet<Digest>,
}

impl Nights {
    pub fn of(registry: &dyn Remote, inventory: &Inventory) -> Result<Self> {
        let mut tag_keys: Vec<&Key> = inventory.in_area(Area::Tags).map(|tag| &tag.key).collect();
        tag_keys.sort_by_key(|key| key.name());
        let mut tags = Vec::new();
        let mut tagged = HashSet::default();
        for key in tag_keys {
            let mut nights = Vec::new();
            let mut seen = HashSet::default();
            for (position, entry) in registry.history(key)?.iter().enumerate().rev() {
                if inventory.is_bundle(entry.digest) && seen.insert(entry.digest) {
                    let trees = inventory.own_trees(entry.digest);
                    nights.push(Night { trees, position });
                }
            }
            tagged.extend(seen);
            tags.push(nights);
        }

        let mut old_trees = HashSet::default();
        let mut whole_trees = Vec::new();
        for nights in &tags {
            for (age, night) in nights.iter().enumerate() {
                let is_keyframe = (night.position + 1).is_multiple_of(KEYFRAME_INTERVAL)
                    && nights.len() - age > MIN_DEPENDENTS;
                if age == 0 || is_keyframe {
                    whole_trees.extend(&night.trees);
                } else {
                    old_trees.extend(&night.trees);
                }
            }
        }
        for root in inventory.roots() {
            if !tagged.contains(&root) {
                whole_trees.extend(inventory.own_trees(root));
            }
        }
        for tree in whole_trees {
            old_trees.remove(&tree);
        }
        Ok(Self { tags, old_trees })
    }

    /// The lists of deltas that lie further back than any host follows them.
    pub fn unused_deltas(&self) -> Vec<Key> {
        let mut unused = HashSet::default();
        for nights in &self.tags {
            unused.extend(nights.iter().skip(MAX_STEPS).flat_map(|night| &night.trees));
        }
        for nights in &self.tags {
            for tree in nights.iter().take(MAX_STEPS).flat_map(|night| &night.trees) {
                unused.remove(tree);
            }
        }
        unused
            .into_iter()
            .map(|tree: &Digest| Area::Deltas.key(*tree))
            .collect()
    }
}
