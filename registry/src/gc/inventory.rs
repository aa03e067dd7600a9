//! All that a registry holds, what refers to what, and how to remove some of it safely.

use std::{cmp::Reverse, sync::Mutex};

use foldhash::{HashMap, HashSet};
use rockrun_base::parallel::in_parallel;

use crate::{
    Area, Digest, Error, Key, Result, Stored, TagEntry, Tree,
    codec::Format,
    holding::Holding,
    remote::{Item, Remote},
    stored::Deltas,
    verify::is_sound_pack,
};

/// Objects that are read at once.
const READERS: usize = 8;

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
    /// Trees that were whole, and are now kept as deltas.
    pub archived: usize,
}

/// Where a tree's content and deltas lie.
#[derive(Clone, Default)]
pub(super) struct TreeStorage {
    packs: Vec<Digest>,
    /// The whole trees that it is made from, if it is archived.
    pub holders: Option<Vec<Digest>>,
}

/// What a clean-up is about to remove.
pub(super) struct Garbage<'a> {
    /// The items, in their order of removal.
    keys: Vec<&'a Key>,
    pub freed: Freed,
}

/// What a clean-up knows of an object.
pub(super) struct ObjectInfo {
    pub is_tree: bool,
    pub links: Vec<Digest>,
}

/// The order of removal. What refers to something goes before it, so a clean-up that is cut short
/// leaves nothing incomplete.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum RemovalStep {
    Logs,
    /// Runs, then bundles, then modules: those that reach most objects go first.
    Objects(Reverse<usize>),
    Archives,
    IndexesAndDeltas,
    Trees,
    Packs,
}

pub(super) struct Inventory<'a> {
    registry: &'a dyn Remote,
    pub items: HashMap<Key, Item>,
    pub objects: HashMap<Digest, ObjectInfo>,
    /// As far as they have been read.
    storage: Mutex<HashMap<Digest, TreeStorage>>,
}

/// `None` for a file of the local store that is damaged, or is not rockrun's. In a published
/// registry such a file stops the clean-up, since what it needs is unknown.
fn read_object(registry: &dyn Remote, digest: Digest) -> Result<Option<ObjectInfo>> {
    let key = Area::Objects.key(digest);
    let start = registry.get_range(&key, 0..16)?;
    match Format::of(&start) {
        // A tree links to nothing, so need not be read.
        Some(Tree::FORMAT) => {
            return Ok(Some(ObjectInfo {
                is_tree: true,
                links: Vec::new(),
            }));
        }
        None if registry.as_folder().is_some_and(|folder| folder.is_local())
            && start.iter().any(|&byte| byte != 0) =>
        {
            return Ok(None);
        }
        _ => {}
    }
    Ok(registry.object(digest)?.map(|object| ObjectInfo {
        is_tree: false,
        links: object.links().to_vec(),
    }))
}

impl<'a> Inventory<'a> {
    pub fn take(registry: &'a dyn Remote) -> Result<Self> {
        let mut items = HashMap::default();
        for area in Area::ALL {
            items.extend(
                registry
                    .list(area, "")?
                    .into_iter()
                    .map(|item| (item.key.clone(), item)),
            );
        }
        let digests = items
            .keys()
            .filter(|key| key.area() == Area::Objects)
            .filter_map(Key::digest)
            .collect();
        let objects = Mutex::new(HashMap::default());
        in_parallel(digests, READERS, |digest| {
            if let Some(info) = read_object(registry, digest)? {
                objects.lock().unwrap().insert(digest, info);
            }
            Ok(())
        })?;
        Ok(Self {
            registry,
            items,
            objects: objects.into_inner().unwrap(),
            storage: Mutex::default(),
        })
    }

    pub fn in_area(&self, area: Area) -> impl Iterator<Item = &Item> {
        self.items
            .values()
            .filter(move |item| item.key.area() == area)
    }

    /// Bundles and runs, the most recently written first. They are the objects that have links.
    pub fn roots(&self) -> Vec<Digest> {
        let with_links = self
            .objects
            .iter()
            .filter(|(_, info)| !info.links.is_empty());
        let mut roots: Vec<Digest> = with_links.map(|(digest, _)| *digest).collect();
        roots.sort_by_key(|root| Reverse((self.items[&Area::Objects.key(*root)].modified, *root)));
        roots
    }

    /// A run links to its bundle, and a bundle to nothing that has links.
    pub fn is_bundle(&self, digest: Digest) -> bool {
        let has_links = |digest: &Digest| {
            self.objects
                .get(digest)
                .is_some_and(|info| !info.links.is_empty())
        };
        has_links(&digest) && !self.objects[&digest].links.iter().any(has_links)
    }

    /// The trees to which `root` itself links.
    pub fn own_trees(&self, root: Digest) -> Vec<Digest> {
        let is_tree = |link: &Digest| self.objects.get(link).is_some_and(|info| info.is_tree);
        self.objects[&root]
            .links
            .iter()
            .copied()
            .filter(is_tree)
            .collect()
    }

    /// The indexes, archives and lists of deltas whose trees are here.
    pub fn lists(&self) -> impl Iterator<Item = &Key> {
        self.items.keys().filter(|key| {
            matches!(key.area(), Area::Indexes | Area::Deltas)
                && key
                    .digest()
                    .is_some_and(|tree| self.objects.contains_key(&tree))
        })
    }

    /// The objects that `root` needs, itself among them.
    pub fn reach(&self, root: Digest) -> HashSet<Digest> {
        let mut reached = HashSet::default();
        let mut next = vec![root];
        while let Some(digest) = next.pop() {
            if let Some(info) = self.objects.get(&digest)
                && reached.insert(digest)
            {
                next.extend(&info.links);
            }
        }
        reached
    }

    pub fn trees_of(&self, root: Digest) -> Vec<Digest> {
        self.reach(root)
            .into_iter()
            .filter(|digest| self.objects[digest].is_tree)
            .collect()
    }

    /// The items that `root` needs and `kept` lacks.
    pub fn needs(&self, root: Digest, kept: &HashSet<Key>) -> Result<HashSet<Key>> {
        let mut needed = HashSet::default();
        let mut next = Vec::from_iter(self.reach(root));
        while let Some(digest) = next.pop() {
            let object = Area::Objects.key(digest);
            if kept.contains(&object) || needed.contains(&object) {
                continue;
            }
            for area in [
                Area::Objects,
                Area::Indexes,
                Area::Deltas,
                Area::Runs,
                Area::Signatures,
                Area::Commits,
            ] {
                needed.insert(area.key(digest));
            }
            let TreeStorage { packs, holders } = self.storage(digest)?;
            needed.extend(packs.into_iter().map(|pack| Area::Packs.key(pack)));
            next.extend(holders.unwrap_or_default());
        }
        needed.retain(|key| self.items.contains_key(key) && !kept.contains(key));
        Ok(needed)
    }

    pub fn storage(&self, tree: Digest) -> Result<TreeStorage> {
        if let Some(known) = self.storage.lock().unwrap().get(&tree) {
            return Ok(known.clone());
        }
        let mut found = TreeStorage::default();
        let index_key = Area::Indexes.key(tree);
        if self.items.contains_key(&index_key)
            && let Some(holding) = self
                .registry
                .read(&index_key, |bytes| Holding::decode(&bytes, tree))?
        {
            found.packs.extend(holding.packs());
            if let Holding::Archived(archive) = holding {
                found.holders = Some(archive.base_trees);
            }
        }
        if self.items.contains_key(&Area::Deltas.key(tree))
            && let Some(deltas) = Deltas::load(self.registry, tree)?
        {
            found.packs.extend(deltas.packs);
        }
        self.storage.lock().unwrap().insert(tree, found.clone());
        Ok(found)
    }

    fn is_archived(&self, tree: Digest) -> bool {
        let known = self.storage.lock().unwrap();
        known
            .get(&tree)
            .is_some_and(|found| found.holders.is_some())
    }

    pub fn size<'k>(&self, keys: impl IntoIterator<Item = &'k Key>) -> u64 {
        keys.into_iter()
            .filter_map(|key| self.items.get(key))
            .map(|item| item.size)
            .sum()
    }

    /// Whether an item to which no object leads shows by its content that rockrun wrote it.
    fn is_rockruns(&self, key: &Key) -> Result<bool> {
        let verdict = match (key.area(), key.digest()) {
            (Area::Packs, Some(pack)) => is_sound_pack(self.registry, pack),
            (Area::Indexes | Area::Deltas, _) => self
                .registry
                .get_range(key, 0..16)
                .map(|start| Format::of(&start).is_some()),
            (Area::Runs, _) => self
                .registry
                .get(key)
                .map(|log| log.is_some_and(|log| TagEntry::parse_log(key, &log).is_ok())),
            _ => Ok(false),
        };
        match verdict {
            Err(Error::Missing { .. } | Error::Refused(_)) => Ok(false),
            other => other,
        }
    }

    /// Whether a group's log is sound, and names only runs that are not kept.
    fn is_spent_group(&self, key: &Key, kept: &HashSet<Key>) -> Result<bool> {
        let members = match self.registry.history(key) {
            Err(Error::Corrupt { .. }) => return Ok(false),
            other => other?,
        };
        Ok(!members.is_empty()
            && members
                .iter()
                .all(|entry| !kept.contains(&Area::Objects.key(entry.digest))))
    }

    /// The items that are not kept and that rockrun wrote, in their order of removal. Tags always
    /// stay.
    fn removable(&self, kept: &HashSet<Key>) -> Result<Vec<&Key>> {
        let mut accounted_for = kept.clone();
        for &digest in self.objects.keys() {
            accounted_for.extend(self.needs(digest, &accounted_for)?);
        }
        let mut removable = Vec::new();
        for key in self.items.keys().filter(|key| !kept.contains(key)) {
            let goes = match key.area() {
                Area::Tags => false,
                Area::Groups => self.is_spent_group(key, kept)?,
                _ => accounted_for.contains(key) || self.is_rockruns(key)?,
            };
            if goes {
                removable.push(key);
            }
        }
        removable.sort_by_cached_key(|key| self.removal_step(key));
        Ok(removable)
    }

    fn removal_step(&self, key: &Key) -> RemovalStep {
        match (key.area(), key.digest()) {
            (Area::Objects, Some(digest)) if self.objects[&digest].is_tree => RemovalStep::Trees,
            (Area::Objects, Some(digest)) => {
                RemovalStep::Objects(Reverse(self.reach(digest).len()))
            }
            (Area::Indexes, Some(tree)) if self.is_archived(tree) => RemovalStep::Archives,
            (Area::Indexes | Area::Deltas, _) => RemovalStep::IndexesAndDeltas,
            (Area::Packs, _) => RemovalStep::Packs,
            _ => RemovalStep::Logs,
        }
    }

    /// Finds what is not kept. Nothing is removed until [`sweep`](Self::sweep).
    pub fn garbage(&self, kept: &HashSet<Key>) -> Result<Garbage<'_>> {
        let keys = self.removable(kept)?;
        let bytes = self.size(keys.iter().copied());
        let mut roots = self.roots();
        roots.retain(|root| !kept.contains(&Area::Objects.key(*root)));
        let left = self.size(self.items.keys()) - bytes;
        Ok(Garbage {
            keys,
            freed: Freed {
                roots,
                bytes,
                left,
                ..Freed::default()
            },
        })
    }

    pub fn sweep(&self, garbage: &Garbage) -> Result<()> {
        for key in &garbage.keys {
            self.registry.delete(key)?;
        }
        Ok(())
    }
}
