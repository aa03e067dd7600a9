//! Cleans a registry, by age and by count.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use foldhash::HashSet;

use super::{Freed, Inventory};
use crate::{Area, Digest, Result, remote::Remote};

/// A pack or tree that nothing refers to yet may belong to a push in progress for this long.
const GRACE: Duration = Duration::from_secs(6 * 3600);

/// What stays besides each tag's current target: whatever either rule keeps.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// The newest this many of each tag, and of the bundles that no tag has named.
    pub count: Option<usize>,
    pub age: Option<Duration>,
}

/// The runs of a bundle that stays, stay too; and a run that stays keeps its bundle.
pub fn collect_registry(registry: &dyn Remote, retention: Retention, dry_run: bool) -> Result<Freed> {
    let _nobody_pushes = (!dry_run).then(|| registry.hold_alone()).transpose()?;
    let (inventory, now) = (Inventory::take(registry)?, SystemTime::now());
    let within = |time: SystemTime, age: Option<Duration>| {
        age.is_some_and(|age| now.duration_since(time).unwrap_or_default() < age)
    };
    let (mut wanted, mut named) = (Vec::new(), HashSet::default());
    for tag in inventory.in_area(Area::Tags) {
        for (at, entry) in registry.history(&tag.key)?.into_iter().rev().enumerate() {
            let is_young =
                UNIX_EPOCH.checked_add(Duration::from_secs(entry.time)).is_some_and(|time| within(time, retention.age));
            wanted.extend((at < retention.count.unwrap_or(0).max(1) || is_young).then_some(entry.digest));
            named.insert(entry.digest);
        }
    }
    let roots = inventory.roots();
    let is_root: HashSet<Digest> = roots.iter().copied().collect();
    let bundle_of = |root: &Digest| inventory.objects[root].1.iter().find(|link| is_root.contains(*link));
    wanted.extend(
        roots
            .iter()
            .filter(|root| !named.contains(*root) && bundle_of(root).is_none())
            .take(retention.count.unwrap_or(0)),
    );
    wanted.extend(
        roots.iter().filter(|root| within(inventory.items[&Area::Objects.key(**root)].modified, retention.age)),
    );
    let bundles: HashSet<Digest> = wanted.iter().copied().collect();
    wanted.extend(roots.iter().filter(|root| bundle_of(root).is_some_and(|bundle| bundles.contains(bundle))));

    // What a removed bundle or run refers to goes at once; what nothing has ever referred to, only after a while.
    let (mut kept, mut referred) = (HashSet::default(), HashSet::default());
    for &root in &roots {
        referred.extend(inventory.needs(root, &referred)?);
    }
    let in_flight: Vec<_> = inventory
        .items
        .values()
        .filter(|item| !referred.contains(&item.key) && within(item.modified, Some(GRACE)) && !item.key.area().is_log())
        .collect();
    wanted
        .extend(in_flight.iter().filter(|item| item.key.area() == Area::Objects).filter_map(|item| item.key.digest()));
    for root in wanted {
        kept.extend(inventory.needs(root, &kept)?);
    }
    kept.extend(in_flight.into_iter().filter(|item| item.key.area() == Area::Packs).map(|item| item.key.clone()));
    let freed = inventory.sweep(kept, dry_run)?;
    if !dry_run {
        registry.clear_drafts(GRACE);
    }
    Ok(freed)
}
