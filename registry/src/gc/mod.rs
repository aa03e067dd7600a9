//! Clean-up: mark what is needed, and sweep the rest. What refers to something goes before it,
//! so a clean-up that is cut short leaves nothing incomplete.

mod local;
mod published;

use foldhash::{HashMap, HashSet};

pub use self::{
    local::collect_store,
    published::{Retention, collect_registry},
};
use crate::{
    Area, Digest, Key, Object, Result, Stored, Tree,
    codec::Format,
    delta::Deltas,
    frames::in_parallel,
    index::Index,
    remote::{Item, Remote},
};

/// What a clean-up removed, or would.
#[derive(Debug, Default)]
pub struct Freed {
    /// Bundles and runs.
    pub roots: Vec<Digest>,
    pub bytes: u64,
    /// The size of what stays.
    pub left: u64,
    /// Bundles and runs that stay only because no other copy is known.
    pub only_copies: usize,
}

/// All that a registry holds, and what refers to what.
struct Inventory<'a> {
    registry: &'a dyn Remote,
    items: HashMap<Key, Item>,
    /// For each object: whether it is a tree, and its links.
    objects: HashMap<Digest, (bool, Vec<Digest>)>,
}

impl<'a> Inventory<'a> {
    fn take(registry: &'a dyn Remote) -> Result<Self> {
        let mut items = HashMap::default();
        for area in Area::ALL {
            items.extend(registry.list(area, "")?.into_iter().map(|item| (item.key.clone(), item)));
        }
        let objects = std::sync::Mutex::new(HashMap::default());
        in_parallel(items.keys().filter(|key| key.area() == Area::Objects).collect(), 8, |key| {
            let digest = key.digest().expect("objects are named by their hash");
            // A tree links to nothing, so need not be read. Any other object that cannot be read stops the clean-up, since what it needs is unknown.
            let is_tree = Format::read(&registry.get_range(key, 0..16)?, key)
                .is_ok_and(|(format, _)| format.kind == Tree::FORMAT.kind);
            let object = if is_tree { None } else { registry.object(digest)? };
            objects
                .lock()
                .unwrap()
                .insert(digest, (is_tree, object.as_ref().map(Object::links).unwrap_or_default().to_vec()));
            Ok(())
        })?;
        Ok(Self { registry, items, objects: objects.into_inner().unwrap() })
    }

    fn in_area(&self, area: Area) -> impl Iterator<Item = &Item> {
        self.items.values().filter(move |item| item.key.area() == area)
    }

    /// Bundles and runs, the most recently written first. They are the objects that have links.
    fn roots(&self) -> Vec<Digest> {
        let mut roots: Vec<Digest> =
            self.objects.iter().filter(|(_, (_, links))| !links.is_empty()).map(|(digest, _)| *digest).collect();
        roots.sort_by_key(|root| std::cmp::Reverse((self.items[&Area::Objects.key(*root)].modified, *root)));
        roots
    }

    /// The objects that `root` needs, itself among them.
    fn reach(&self, root: Digest) -> HashSet<Digest> {
        let (mut reached, mut next) = (HashSet::default(), vec![root]);
        while let Some(digest) = next.pop() {
            if let Some((_, links)) = self.objects.get(&digest).filter(|_| reached.insert(digest)) {
                next.extend(links);
            }
        }
        reached
    }

    /// The items that `root` needs and `kept` lacks.
    fn needs(&self, root: Digest, kept: &HashSet<Key>) -> Result<HashSet<Key>> {
        let mut needed = HashSet::default();
        for digest in self.reach(root).into_iter().filter(|digest| !kept.contains(&Area::Objects.key(*digest))) {
            needed.extend(
                [Area::Objects, Area::Indexes, Area::Deltas, Area::Runs, Area::Signatures].map(|area| area.key(digest)),
            );
            if self.items.contains_key(&Area::Indexes.key(digest)) {
                let index = self.registry.read(&Area::Indexes.key(digest), |bytes| Index::decode(&bytes, digest))?;
                needed.extend(index.into_iter().flat_map(|index| index.packs).map(|pack| Area::Packs.key(pack)));
            }
            if self.items.contains_key(&Area::Deltas.key(digest)) {
                needed.extend(
                    Deltas::load(self.registry, digest)?
                        .into_iter()
                        .flat_map(|deltas| deltas.packs)
                        .map(|pack| Area::Packs.key(pack)),
                );
            }
        }
        needed.retain(|key| self.items.contains_key(key) && !kept.contains(key));
        Ok(needed)
    }

    fn size<'k>(&self, keys: impl IntoIterator<Item = &'k Key>) -> u64 {
        keys.into_iter().filter_map(|key| self.items.get(key)).map(|item| item.size).sum()
    }

    /// Removes every item that is not kept. Tags always are, and so is a group with any member left.
    fn sweep(&self, mut kept: HashSet<Key>, dry_run: bool) -> Result<Freed> {
        for Item { key, .. } in self.in_area(Area::Groups) {
            let is_needed =
                self.registry.history(key)?.iter().any(|entry| kept.contains(&Area::Objects.key(entry.digest)));
            kept.extend(is_needed.then(|| key.clone()));
        }
        let mut doomed: Vec<&Key> =
            self.items.keys().filter(|key| key.area() != Area::Tags && !kept.contains(key)).collect();
        // Logs; objects, those that reach furthest first; indexes before their trees; and last, packs.
        doomed.sort_by_cached_key(|key| {
            match (key.area(), key.digest().and_then(|digest| Some((digest, self.objects.get(&digest)?.0)))) {
                (Area::Objects, Some((digest, false))) => (1, std::cmp::Reverse(self.reach(digest).len())),
                (area, _) => (
                    if area.is_log() {
                        0
                    } else {
                        2 + u8::from(area == Area::Objects) + 2 * u8::from(area == Area::Packs)
                    },
                    std::cmp::Reverse(0),
                ),
            }
        });
        if !dry_run {
            doomed.iter().try_for_each(|key| self.registry.delete(key))?;
        }
        let bytes = self.size(doomed.iter().copied());
        let roots = self.roots().into_iter().filter(|root| !kept.contains(&Area::Objects.key(*root))).collect();
        Ok(Freed { roots, bytes, left: self.size(self.items.keys()) - bytes, only_copies: 0 })
    }
}
