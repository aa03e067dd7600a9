//! Supplies the parts of checkouts that are asked for, each verified before it is handed over.

use std::path::PathBuf;

use crate::{
    Checkout, Digest, Error, Fetcher, Result, Tree,
    cache::Cache,
    origin::{Neighbours, Origin},
    slot::Slot,
    split_path,
};

/// One command's use of the cache. Its stamps are saved when it is dropped.
pub struct Supplier<'a> {
    fetcher: Fetcher<'a>,
    cache: Cache<'a>,
}

impl Fetcher<'_> {
    /// A folder that holds exactly `tree`, every byte verified. `tree` is made of the stored trees
    /// `layers`, from which whatever is missing or damaged is fetched. Nothing may write there.
    pub fn checkout(&self, tree: &Tree, layers: &[Digest]) -> Result<PathBuf> {
        let supplier = Supplier::new(*self)?;
        let checkout = supplier.open(tree.clone(), layers)?;
        supplier.supply_under(&checkout, b"")?;
        Ok(checkout.path)
    }

    /// Makes every slot sound, with content from the stored trees `layers`.
    pub(crate) fn fill(&self, layers: &[Digest], slots: Vec<Slot>) -> Result<()> {
        let _lock = self.store.lock("fetch")?;
        let cache = Cache::open(self.store)?;
        let filled = Origin::new(layers).fill(self, &cache, slots, Neighbours::Discard);
        let _lock = self.store.lock("cache")?;
        // The files that did arrive keep their stamps, even if others did not.
        let saved = cache.save(|_| true);
        filled.map(drop).and(saved)
    }
}

impl<'a> Supplier<'a> {
    pub fn new(fetcher: Fetcher<'a>) -> Result<Self> {
        Ok(Self {
            fetcher,
            cache: Cache::open(fetcher.store)?,
        })
    }

    /// The same, once it has [made room](Fetcher::make_room) for what is to be fetched.
    pub fn with_room(fetcher: Fetcher<'a>) -> Result<Self> {
        let supplier = Self::new(fetcher)?;
        if fetcher.make_room_beside(&supplier.cache, 0)? {
            return Self::new(fetcher);
        }
        Ok(supplier)
    }

    /// A checkout of which only the root is laid out. `tree` is made of the stored trees `layers`.
    pub fn open(&self, tree: Tree, layers: &[Digest]) -> Result<Checkout> {
        let _lock = self.fetcher.store.lock("cache")?;
        let checkout = Checkout::open(self.fetcher.store, tree, layers)?;
        checkout.lay_out(&self.cache, b"")?;
        Ok(checkout)
    }

    /// Gives the folders on the way to `path` their names, and `path` too if it is one. Their files
    /// then show all that `stat` should. Nothing is fetched.
    pub fn lay_out(&self, checkout: &Checkout, path: &[u8]) -> Result<()> {
        for folder in checkout.tree.folders_to(path) {
            if !checkout.is_laid_out(folder) {
                let _lock = self.fetcher.store.lock("cache")?;
                checkout.lay_out(&self.cache, folder)?;
            }
        }
        Ok(())
    }

    /// Whether `path` is a file whose content this host does not have.
    pub fn lacks(&self, checkout: &Checkout, path: &[u8]) -> bool {
        checkout
            .slot_at(path)
            .is_some_and(|(_, slot)| !self.cache.is_sound(&slot))
    }

    /// Fetches files that are likely to be asked for, in as few requests as can be. Paths at which
    /// the tree has no file are passed over.
    pub fn fetch_ahead<'p>(
        &self,
        checkout: &Checkout,
        paths: impl IntoIterator<Item = &'p [u8]>,
    ) -> Result<()> {
        let slots = paths
            .into_iter()
            .filter_map(|path| Some(checkout.slot_at(path)?.1));
        self.fetch(checkout, slots.collect())
    }

    /// Makes the file at `path` fit to be read, if there is one.
    pub fn supply(&self, checkout: &Checkout, path: &[u8]) -> Result<()> {
        let Some((position, slot)) = checkout.slot_at(path) else {
            return self.lay_out(checkout, path);
        };
        if !checkout.is_laid_out(split_path(path).0) {
            self.lay_out(checkout, path)?;
        }
        if !self.cache.is_vouched_for(&slot) {
            let mut slots = self.slots_ahead(checkout, position);
            slots.push(slot);
            self.fetch(checkout, slots)?;
        }
        checkout.sweep.lock().unwrap().note_read(&slot);
        self.confirm(checkout, position, &slot)
    }

    /// Makes `path` fit to be read, with all that lies below it.
    pub fn supply_under(&self, checkout: &Checkout, path: &[u8]) -> Result<()> {
        if !checkout.tree.has_folder(path) {
            return self.supply(checkout, path);
        }
        let mut files = Vec::new();
        for entry in checkout.tree.under(path) {
            files.extend(checkout.slot_at(&entry.path));
        }
        self.fetch(checkout, files.iter().map(|&(_, slot)| slot).collect())?;
        self.lay_out(checkout, path)?;
        let _lock = self.fetcher.store.lock("cache")?;
        checkout.lay_out_under(&self.cache, path)?;
        for (position, slot) in &files {
            self.confirm(checkout, *position, slot)?;
        }
        Ok(())
    }

    /// The files after `position` that a sweep of the tree is about to want.
    fn slots_ahead(&self, checkout: &Checkout, position: usize) -> Vec<Slot> {
        let mut room = checkout.sweep.lock().unwrap().bytes_ahead();
        let (before, after) = checkout.slots.split_at(position);
        let mut slots = Vec::new();
        for slot in after[1..].iter().chain(before).flatten() {
            if room == 0 {
                break;
            }
            if slot.size <= room && !self.cache.is_vouched_for(slot) {
                room -= slot.size;
                slots.push(*slot);
            }
        }
        slots
    }

    fn fetch(&self, checkout: &Checkout, mut slots: Vec<Slot>) -> Result<()> {
        slots.retain(|slot| !self.cache.is_vouched_for(slot));
        if slots.is_empty() {
            return Ok(());
        }
        // One transfer at a time: those who wait for the same files then find them here.
        let _lock = self.fetcher.store.lock("fetch")?;
        let mut origin = checkout.origin.lock().unwrap();
        let fetched = origin.fill(&self.fetcher, &self.cache, slots, Neighbours::Keep)?;
        checkout
            .sweep
            .lock()
            .unwrap()
            .note_fetched(fetched.into_iter());
        Ok(())
    }

    /// Checks that the file that was laid out is the one that is now sound. A sandbox may hold on to
    /// it, whatever has taken its name since.
    fn confirm(&self, checkout: &Checkout, position: usize, slot: &Slot) -> Result<()> {
        if let Some(stamp) = self.cache.stat(slot)
            && stamp.inode == checkout.inode(position)
            && (self.cache.vouches_for(slot, stamp) || self.cache.is_sound(slot))
        {
            return Ok(());
        }
        let path = &checkout.tree.entries()[position].path;
        Err(Error::corrupt(
            format!("the cached file {} ({path})", slot.digest),
            "something changed it while it was in use",
        ))
    }
}

impl Drop for Supplier<'_> {
    fn drop(&mut self) {
        if self.cache.has_unsaved_stamps()
            && let Ok(_lock) = self.fetcher.store.lock("cache")
        {
            // A file that has no stamp is only hashed again.
            let _ = self.cache.save(|_| true);
        }
    }
}
