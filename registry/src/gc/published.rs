//! Cleans a registry, by age and by count.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use foldhash::{HashMap, HashSet};

use super::{
    compact::Compactor,
    inventory::{Freed, Inventory},
    nights::Nights,
    repack::repack,
};
use crate::{Area, Digest, Fetcher, Key, Result, remote::Remote};

/// A pack or tree that nothing refers to yet may belong to a push in progress for this long.
const GRACE: Duration = Duration::from_secs(6 * 3600);

/// What stays besides each tag's current target: whatever either rule keeps.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// The newest this many of each tag, and of the bundles that no tag has named.
    pub count: Option<usize>,
    pub age: Option<Duration>,
}

/// The runs of a bundle that stays, stay too; and a run that stays keeps its bundle. `local` lends
/// its disk for the files that are rebuilt. A dry run does not tell what archiving would save.
pub fn collect_registry(
    local: &Fetcher,
    registry: &dyn Remote,
    retention: Retention,
    dry_run: bool,
) -> Result<Freed> {
    let _nobody_pushes = if dry_run {
        None
    } else {
        Some(registry.hold_alone()?)
    };
    let inventory = Inventory::take(registry)?;
    let wanted = Wanted {
        roots: retained_roots(registry, &inventory, retention)?,
        in_flight: in_flight(&inventory)?,
    };
    let mut freed = wanted.sweep(&inventory, dry_run)?;
    if dry_run {
        return Ok(freed);
    }
    registry.clear_drafts(GRACE);
    freed.archived = archive_old_nights(local, registry)?;
    repack(registry, &Inventory::take(registry)?)?;
    let left = wanted.sweep(&Inventory::take(registry)?, false)?.left;
    freed.bytes = (freed.bytes + freed.left).saturating_sub(left);
    freed.left = left;
    Ok(freed)
}

/// What stays, with all that it needs.
struct Wanted {
    roots: HashSet<Digest>,
    in_flight: Vec<Key>,
}

impl Wanted {
    fn sweep(&self, inventory: &Inventory, dry_run: bool) -> Result<Freed> {
        let in_flight = |area| self.in_flight.iter().filter(move |key| key.area() == area);
        let objects = in_flight(Area::Objects).filter_map(Key::digest);
        let mut kept = HashSet::default();
        for root in self.roots.iter().copied().chain(objects) {
            kept.extend(inventory.needs(root, &kept)?);
        }
        kept.extend(in_flight(Area::Packs).cloned());
        let garbage = inventory.garbage(&kept)?;
        if !dry_run {
            inventory.sweep(&garbage)?;
        }
        Ok(garbage.freed)
    }
}

/// Returns how many trees it has archived.
fn archive_old_nights(local: &Fetcher, registry: &dyn Remote) -> Result<usize> {
    let inventory = Inventory::take(registry)?;
    let nights = Nights::of(registry, &inventory)?;
    let mut compactor = Compactor {
        registry,
        store: local.store,
        progress: local.progress,
        old_trees: &nights.old_trees,
        whole_trees: HashSet::default(),
        archives: HashMap::default(),
    };
    let indexes = inventory.lists().filter(|key| key.area() == Area::Indexes);
    for tree in indexes.filter_map(Key::digest) {
        if let Some(holders) = inventory.storage(tree)?.holders {
            compactor.archives.insert(tree, holders);
        } else {
            compactor.whole_trees.insert(tree);
        }
    }
    let mut archived = 0;
    for of_tag in &nights.tags {
        archived += compactor.compact(of_tag)?;
    }
    for key in nights.unused_deltas() {
        if inventory.items.contains_key(&key) {
            registry.delete(&key)?;
        }
    }
    Ok(archived)
}

fn is_younger(time: SystemTime, age: Option<Duration>) -> bool {
    age.is_some_and(|age| time.elapsed().unwrap_or_default() < age)
}

/// The bundles and runs that stay.
fn retained_roots(
    registry: &dyn Remote,
    inventory: &Inventory,
    retention: Retention,
) -> Result<HashSet<Digest>> {
    let count = retention.count.unwrap_or(0);
    let mut retained = HashSet::default();
    let mut tagged = HashSet::default();
    for tag in inventory.in_area(Area::Tags) {
        for (newer, entry) in registry.history(&tag.key)?.into_iter().rev().enumerate() {
            let moved = UNIX_EPOCH.checked_add(Duration::from_secs(entry.time));
            if newer < count.max(1) || moved.is_some_and(|moved| is_younger(moved, retention.age)) {
                retained.insert(entry.digest);
            }
            tagged.insert(entry.digest);
        }
    }

    let roots = inventory.roots();
    let is_root: HashSet<Digest> = roots.iter().copied().collect();
    let bundle_of = |run: &Digest| {
        inventory.objects[run]
            .links
            .iter()
            .find(|link| is_root.contains(*link))
    };
    let untagged_bundles = roots
        .iter()
        .filter(|root| !tagged.contains(*root) && bundle_of(root).is_none());
    retained.extend(untagged_bundles.take(count));
    for &root in &roots {
        if is_younger(
            inventory.items[&Area::Objects.key(root)].modified,
            retention.age,
        ) {
            retained.insert(root);
        }
    }
    for root in &roots {
        if bundle_of(root).is_some_and(|bundle| retained.contains(bundle)) {
            retained.insert(*root);
        }
    }
    Ok(retained)
}

/// Recent items to which no bundle or run refers. What a removed one referred to is not among them,
/// and goes at once.
fn in_flight(inventory: &Inventory) -> Result<Vec<Key>> {
    let mut referred_to = HashSet::default();
    for root in inventory.roots() {
        referred_to.extend(inventory.needs(root, &referred_to)?);
    }
    let unreferred = inventory
        .items
        .values()
        .filter(|item| !referred_to.contains(&item.key));
    Ok(unreferred
        .filter(|item| is_younger(item.modified, Some(GRACE)))
        .map(|item| item.key.clone())
        .collect())
}
