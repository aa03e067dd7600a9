//! Shrinks the local store to a size, dropping what was used least recently.

use std::{fs, time::Duration};

use foldhash::{HashMap, HashSet};

use super::{Freed, Inventory};
use crate::{
    Area, Context, Digest, Fetcher, Result, Store, Tree,
    cache::{Cache, Slot},
    checkout::LAYERS,
    remote::Remote,
    remove_folder,
};

fn names(store: &Store, folder: &str) -> Result<Vec<fs::DirEntry>> {
    let path = store.private(folder)?;
    fs::read_dir(&path).and_then(Iterator::collect).doing(|| format!("read {}", path.display()))
}

/// What live processes are using.
fn pinned(store: &Store) -> Result<Vec<Digest>> {
    store.abandoned("pins")?.into_iter().try_for_each(crate::Scratch::remove)?;
    let pins =
        names(store, "pins")?.into_iter().flat_map(|pin| fs::read_dir(pin.path()).into_iter().flatten().flatten());
    Ok(pins.filter_map(|pin| pin.file_name().to_str()?.parse().ok()).collect())
}

/// Unpacked files can always be made again, and go first. A bundle or run itself goes only if the
/// fetcher's registry has it, or with `even_only_copies`; and never while a tag or a process needs it.
pub fn collect_store(fetcher: &Fetcher, max_size: u64, even_only_copies: bool, dry_run: bool) -> Result<Freed> {
    let (store, registry): (_, &dyn Remote) = (fetcher.store, fetcher.store.registry());
    let _locks = (registry.hold_alone()?, store.lock("fetch")?, store.lock("cache")?);
    let (inventory, pinned) = (Inventory::take(registry)?, pinned(store)?);
    let mut tagged = Vec::new();
    for tag in inventory.in_area(Area::Tags) {
        tagged.extend(registry.history(&tag.key)?.last().map(|entry| entry.digest));
    }
    // Each cached file's name starts with the hash of its content.
    let mut files = HashMap::<Digest, Vec<(fs::DirEntry, u64)>>::default();
    for entry in names(store, "files")? {
        if let Some((digest, metadata)) =
            entry.file_name().to_str().and_then(|name| name.get(..64)?.parse().ok()).zip(entry.metadata().ok())
        {
            files.entry(digest).or_default().push((entry, metadata.len()));
        }
    }
    let trees_of = |root| inventory.reach(root).into_iter().filter(|digest| inventory.objects[digest].0);
    let (mut kept, mut unpacked, mut kept_files, mut size) =
        (HashSet::default(), HashSet::default(), HashSet::default(), 0);
    // Keeps the cached files of `trees`, if they fit in `room`, and says how much they take.
    let mut keep_files = |trees: Vec<Digest>, room: u64| -> Result<Option<u64>> {
        let mut more = HashSet::default();
        for &digest in trees.iter().filter(|digest| !unpacked.contains(*digest)) {
            // A damaged tree is fetched again, and its files with it.
            let tree: Tree =
                registry.object(digest).ok().flatten().and_then(|object| object.decode().ok()).unwrap_or_default();
            more.extend(
                tree.entries()
                    .iter()
                    .filter_map(|entry| Some(entry.file()?.0))
                    .filter(|file| !kept_files.contains(file)),
            );
        }
        let bytes = more.iter().filter_map(|file| files.get(file)).flatten().map(|(_, size)| size).sum();
        if bytes > room {
            return Ok(None);
        }
        kept_files.extend(more);
        unpacked.extend(trees);
        Ok(Some(bytes))
    };

    let (roots, mut only_copies) = (inventory.roots(), 0);
    let is_elsewhere = |root: &Digest| fetcher.remote.map_or(Ok(false), |remote| remote.has(&Area::Objects.key(*root)));
    for &root in pinned.iter().chain(&tagged).chain(&roots) {
        let is_needed = pinned.contains(&root) || tagged.contains(&root);
        if is_needed || (!even_only_copies && !kept.contains(&Area::Objects.key(root)) && !is_elsewhere(&root)?) {
            only_copies += usize::from(!is_needed);
            let needs = inventory.needs(root, &kept)?;
            size += inventory.size(&needs);
            kept.extend(needs);
        }
        // For a tag that was pulled, the cached files are all that there is of it here.
        let is_content =
            |tree: &Digest| pinned.contains(&root) || !inventory.items.contains_key(&Area::Indexes.key(*tree));
        size +=
            keep_files(trees_of(root).filter(|tree| is_needed && is_content(tree)).collect(), u64::MAX)?.unwrap_or(0);
    }
    let mut has_room = true;
    for &root in &roots {
        let needs = inventory.needs(root, &kept)?;
        if size + inventory.size(&needs) > max_size {
            break;
        }
        size += inventory.size(&needs);
        kept.extend(needs);
        let added = has_room.then(|| keep_files(trees_of(root).collect(), max_size - size)).transpose()?.flatten();
        (has_room, size) = (added.is_some(), size + added.unwrap_or(0));
    }

    let mut freed = Freed { only_copies, ..inventory.sweep(kept, dry_run)? };
    for (digest, copies) in &files {
        *if kept_files.contains(digest) { &mut freed.left } else { &mut freed.bytes } +=
            copies.iter().map(|(_, size)| size).sum::<u64>();
    }
    if !dry_run {
        let cache = Cache::open(store)?;
        cache.despite_relinking(|| remove_checkouts(store, &unpacked))?;
        let doomed = files.iter().filter(|(digest, _)| !kept_files.contains(*digest)).flat_map(|(_, copies)| copies);
        doomed.into_iter().try_for_each(|(entry, _)| fs::remove_file(entry.path())).doing(|| cache.writing())?;
        cache.save(|slot: &Slot| kept_files.contains(&slot.digest))?;
        registry.clear_drafts(Duration::from_secs(600));
    }
    Ok(freed)
}

/// Removes the checkouts that are made of any tree but these.
fn remove_checkouts(store: &Store, unpacked: &HashSet<Digest>) -> Result<()> {
    for path in names(store, "trees")?.into_iter().map(|entry| entry.path()).filter(|path| path.extension().is_none()) {
        let layers = fs::read_to_string(path.with_extension(LAYERS));
        if !layers
            .is_ok_and(|layers| layers.lines().all(|layer| layer.parse().is_ok_and(|layer| unpacked.contains(&layer))))
        {
            remove_folder(&path)?;
            let _ = fs::remove_file(path.with_extension(LAYERS));
        }
    }
    Ok(())
}
