//! Shrinks the local store to a size, dropping what was used least recently.

use std::os::unix::fs::MetadataExt;
use std::{fs, path::PathBuf, time::Duration};

use foldhash::{HashMap, HashSet};

use super::inventory::{Freed, Inventory};
use crate::{
    Area, Digest, Error, Fetcher, IoResultExt, Key, Result, Store, Tree,
    cache::Cache,
    checkout::LAYERS,
    remote::Remote,
    remove_folder,
    slot::Slot,
    verify::{complete_index, has_content},
};

/// A draft that is this old belongs to a writer that has died.
const DRAFT_AGE: Duration = Duration::from_secs(600);

/// The cache's files by their content. Placeholders are among them.
type CachedFiles = HashMap<Digest, Vec<CachedFile>>;

struct CachedFile {
    path: PathBuf,
    size: u64,
}

/// Cached files that can be made again go first. A bundle or run itself goes only if the
/// fetcher's registry has all of it, or with `even_only_copies`. It never goes while a tag or a
/// process needs it.
pub fn collect_store(
    fetcher: &Fetcher,
    max_size: u64,
    even_only_copies: bool,
    dry_run: bool,
) -> Result<Freed> {
    let _no_writer = fetcher.store.registry().hold_alone()?;
    collect_while_alone(fetcher, max_size, even_only_copies, dry_run)
}

pub(super) fn collect_while_alone(
    fetcher: &Fetcher,
    max_size: u64,
    even_only_copies: bool,
    dry_run: bool,
) -> Result<Freed> {
    let store = fetcher.store;
    let _no_transfer = store.lock("fetch")?;
    let _no_checkout = store.lock("cache")?;
    let inventory = Inventory::take(store.registry())?;
    let cached = cached_files(store)?;
    let mut kept = Kept::new(store, &inventory, &cached);

    for root in pinned(store)? {
        kept.add_objects(root, u64::MAX)?;
        kept.add_files(inventory.trees_of(root), u64::MAX)?;
    }
    for root in tagged(store, &inventory)? {
        kept.add_objects(root, u64::MAX)?;
        kept.add_files(kept.without_packs(root)?, u64::MAX)?;
    }
    let only_copies = if even_only_copies {
        0
    } else {
        kept.add_only_copies(&mut OtherCopies::new(fetcher))?
    };
    kept.fill_up_to(max_size)?;

    let garbage = inventory.garbage(&kept.items)?;
    if !dry_run {
        inventory.sweep(&garbage)?;
        shrink_cache(store, &kept)?;
        store.registry().clear_drafts(DRAFT_AGE);
    }
    let mut freed = Freed {
        only_copies,
        ..garbage.freed
    };
    for (digest, copies) in &cached {
        if kept.files.contains(digest) {
            freed.left += size_of_copies(copies);
        } else {
            freed.bytes += size_of_copies(copies);
        }
    }
    Ok(freed)
}

fn entries(store: &Store, folder: &str) -> Result<Vec<fs::DirEntry>> {
    let path = store.private(folder)?;
    fs::read_dir(&path)
        .and_then(Iterator::collect)
        .doing(|| format!("read {}", path.display()))
}

fn cached_files(store: &Store) -> Result<CachedFiles> {
    let mut files = CachedFiles::default();
    for entry in entries(store, "files")? {
        if let Some(digest) = entry.file_name().to_str().and_then(Slot::content_of)
            && let Ok(metadata) = entry.metadata()
        {
            files.entry(digest).or_default().push(CachedFile {
                path: entry.path(),
                // A placeholder has a length, and takes no room.
                size: metadata.len().min(metadata.blocks() * 512),
            });
        }
    }
    Ok(files)
}

fn size_of_copies(copies: &[CachedFile]) -> u64 {
    copies.iter().map(|copy| copy.size).sum()
}

/// What live processes are using.
fn pinned(store: &Store) -> Result<Vec<Digest>> {
    for scratch in store.abandoned("pins")? {
        scratch.remove()?;
    }
    let mut roots = Vec::new();
    for folder in entries(store, "pins")? {
        for pin in fs::read_dir(folder.path()).into_iter().flatten().flatten() {
            roots.extend(
                pin.file_name()
                    .to_str()
                    .and_then(|name| name.parse::<Digest>().ok()),
            );
        }
    }
    Ok(roots)
}

fn tagged(store: &Store, inventory: &Inventory) -> Result<Vec<Digest>> {
    let registry: &dyn Remote = store.registry();
    let mut roots = Vec::new();
    for tag in inventory.in_area(Area::Tags) {
        roots.extend(registry.history(&tag.key)?.last().map(|entry| entry.digest));
    }
    Ok(roots)
}

/// Returns `None` if the tree is absent or damaged. One that only a later release can read stops
/// the clean-up, since the files that it needs are unknown.
fn local_tree(store: &Store, digest: Digest) -> Result<Option<Tree>> {
    let Some(object) = (store.registry() as &dyn Remote).object(digest)? else {
        return Ok(None);
    };
    match object.decode() {
        Err(Error::Corrupt { .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// Asks the registry, once for each object, whether it has that whole.
struct OtherCopies<'a> {
    store: &'a Store,
    registry: Option<&'a dyn Remote>,
    answers: HashMap<Digest, bool>,
}

impl<'a> OtherCopies<'a> {
    fn new(fetcher: &Fetcher<'a>) -> Self {
        let mut registry = fetcher.remote;
        // The store itself is no other copy, even if it is given as the registry.
        if let Some(folder) = registry.and_then(Remote::as_folder)
            && folder.is_same_as(fetcher.store.registry())
        {
            registry = None;
        }
        Self {
            store: fetcher.store,
            registry,
            answers: HashMap::default(),
        }
    }

    fn has(&mut self, digest: Digest, inventory: &Inventory) -> Result<bool> {
        let Some(registry) = self.registry else {
            return Ok(false);
        };
        if let Some(&answer) = self.answers.get(&digest) {
            return Ok(answer);
        }
        let answer = if inventory.objects[&digest].is_tree {
            self.has_tree(registry, digest)?
        } else {
            match registry.object(digest) {
                Err(Error::Corrupt { .. }) => false,
                other => other?.is_some(),
            }
        };
        self.answers.insert(digest, answer);
        Ok(answer)
    }

    fn has_tree(&self, registry: &dyn Remote, digest: Digest) -> Result<bool> {
        // A tree that is damaged here is not a copy worth keeping.
        let Some(tree) = local_tree(self.store, digest)? else {
            return Ok(true);
        };
        Ok(registry.has(&Area::Objects.key(digest))? && has_content(registry, digest, &tree)?)
    }

    fn has_all_of(&mut self, root: Digest, inventory: &Inventory) -> Result<bool> {
        for digest in inventory.reach(root) {
            if !self.has(digest, inventory)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// What stays, and how much room it takes.
struct Kept<'a> {
    store: &'a Store,
    inventory: &'a Inventory<'a>,
    cached: &'a CachedFiles,
    items: HashSet<Key>,
    /// The trees whose cached files stay, and those files.
    trees: HashSet<Digest>,
    files: HashSet<Digest>,
    size: u64,
}

impl<'a> Kept<'a> {
    fn new(store: &'a Store, inventory: &'a Inventory, cached: &'a CachedFiles) -> Self {
        Self {
            store,
            inventory,
            cached,
            items: HashSet::default(),
            trees: HashSet::default(),
            files: HashSet::default(),
            size: 0,
        }
    }

    /// Keeps the objects and packs of `root`, unless all that is kept would then exceed `max_size`.
    fn add_objects(&mut self, root: Digest, max_size: u64) -> Result<bool> {
        let needs = self.inventory.needs(root, &self.items)?;
        let size = self.size + self.inventory.size(&needs);
        if size > max_size {
            return Ok(false);
        }
        self.size = size;
        self.items.extend(needs);
        Ok(true)
    }

    /// Keeps the cached files of `trees`, unless all that is kept would then exceed `max_size`.
    fn add_files(&mut self, trees: Vec<Digest>, max_size: u64) -> Result<bool> {
        let mut more = HashSet::default();
        for &digest in trees.iter().filter(|digest| !self.trees.contains(*digest)) {
            // A damaged tree is fetched again, and its files with it.
            let tree = local_tree(self.store, digest)?.unwrap_or_default();
            let files = tree
                .entries()
                .iter()
                .filter_map(|entry| Some(entry.file()?.0));
            more.extend(files.filter(|file| !self.files.contains(file)));
        }
        let bytes: u64 = more
            .iter()
            .filter_map(|file| self.cached.get(file))
            .map(|copies| size_of_copies(copies))
            .sum();
        if self.size + bytes > max_size {
            return Ok(false);
        }
        self.size += bytes;
        self.files.extend(more);
        self.trees.extend(trees);
        Ok(true)
    }

    /// The trees of `root` whose cached files are all that there is of them here, as after a pull.
    fn without_packs(&self, root: Digest) -> Result<Vec<Digest>> {
        let mut trees = Vec::new();
        for digest in self.inventory.trees_of(root) {
            if !self.trees.contains(&digest)
                && let Some(tree) = local_tree(self.store, digest)?
                && complete_index(self.store.registry(), digest, &tree)?.is_none()
            {
                trees.push(digest);
            }
        }
        Ok(trees)
    }

    /// Keeps each bundle and run that the registry lacks in any part, and says how many there are.
    fn add_only_copies(&mut self, others: &mut OtherCopies) -> Result<usize> {
        let mut count = 0;
        let mut roots = self.inventory.roots();
        roots.retain(|root| !self.items.contains(&Area::Objects.key(*root)));
        let mut examined = HashSet::default();
        for root in roots {
            if others.has_all_of(root, self.inventory)? {
                continue;
            }
            count += 1;
            self.add_objects(root, u64::MAX)?;
            for tree in self.inventory.trees_of(root) {
                if examined.insert(tree) && !others.has(tree, self.inventory)? {
                    self.add_files(self.without_packs(tree)?, u64::MAX)?;
                }
            }
        }
        Ok(count)
    }

    /// Keeps bundles and runs, the most recently used first, until one does not fit. Their cached
    /// files are kept too, until those of one do not fit.
    fn fill_up_to(&mut self, max_size: u64) -> Result<()> {
        let mut has_room_for_files = true;
        for root in self.inventory.roots() {
            if !self.add_objects(root, max_size)? {
                break;
            }
            has_room_for_files =
                has_room_for_files && self.add_files(self.inventory.trees_of(root), max_size)?;
        }
        Ok(())
    }
}

fn shrink_cache(store: &Store, kept: &Kept) -> Result<()> {
    let cache = Cache::open(store)?;
    cache.relinking_any(|| remove_checkouts(store, &kept.trees))?;
    for (digest, copies) in kept.cached {
        if !kept.files.contains(digest) {
            for copy in copies {
                fs::remove_file(&copy.path).doing(|| cache.writing())?;
            }
        }
    }
    cache.save(|slot: &Slot| kept.files.contains(&slot.digest))
}

/// Removes the checkouts that are made of any tree but these. A checkout is known by the list of
/// layers beside it.
fn remove_checkouts(store: &Store, kept_trees: &HashSet<Digest>) -> Result<()> {
    for entry in entries(store, "trees")? {
        let list = entry.path();
        let checkout = list.with_extension("");
        let is_named_by_hash = checkout
            .file_name()
            .and_then(|name| name.to_str()?.parse::<Digest>().ok())
            .is_some();
        if !is_named_by_hash || list.extension().is_none_or(|extension| extension != LAYERS) {
            continue;
        }
        let layers = fs::read_to_string(&list).unwrap_or_default();
        let is_kept = |layer: &str| layer.parse().is_ok_and(|layer| kept_trees.contains(&layer));
        if layers.is_empty() || !layers.lines().all(is_kept) {
            remove_folder(&checkout)?;
            fs::remove_file(&list).doing(|| format!("remove {}", list.display()))?;
        }
    }
    Ok(())
}
