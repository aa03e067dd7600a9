//! A store for passing use, in which files are rebuilt from a registry and from nothing else.

use foldhash::HashSet;

use crate::{
    Digest, Fetcher, IoResultExt, Progress, Result, Scratch, Store,
    cache::Cache,
    delta::{Archive, FileId},
    origin::Neighbours,
    remote::Remote,
    remove_folder,
    slot::Slot,
    stored::Deltas,
};

pub struct Workshop {
    store: Store,
    scratch: Scratch,
}

impl Workshop {
    /// It lies inside `parent`, whose disk is meant for files of this size.
    pub fn new(parent: &Store) -> Result<Self> {
        for abandoned in parent.abandoned("tmp")? {
            abandoned.remove()?;
        }
        let scratch = parent.scratch("tmp")?;
        Ok(Self {
            store: Store::open(scratch.path())?,
            scratch,
        })
    }

    pub fn fetcher<'a>(
        &'a self,
        remote: &'a dyn Remote,
        progress: &'a dyn Progress,
    ) -> Fetcher<'a> {
        Fetcher {
            remote: Some(remote),
            ..Fetcher::local(&self.store, progress)
        }
    }

    /// Its stamps are never saved, so nothing is synced to the disk.
    pub(crate) fn cache(&self) -> Result<Cache<'_>> {
        Cache::open(&self.store)
    }

    /// Makes `files` from `deltas` and the whole trees that those lead to.
    pub(crate) fn rebuild(
        &self,
        deltas: Deltas,
        files: impl Iterator<Item = FileId>,
        remote: &dyn Remote,
        progress: &dyn Progress,
    ) -> Result<Cache<'_>> {
        let nonempty = files.filter(|(_, size)| *size > 0);
        let slots: HashSet<Slot> = nonempty.map(Slot::plain).collect();
        let cache = self.cache()?;
        Archive::open(deltas, 0)?.fill(
            &self.fetcher(remote, progress),
            remote,
            &cache,
            &Vec::from_iter(slots),
            Neighbours::Discard,
        )?;
        Ok(cache)
    }

    pub(crate) fn discard_all_but(&self, cache: &Cache, kept: &HashSet<Digest>) -> Result<()> {
        for entry in cache.dir.entries().doing(|| cache.writing())? {
            let entry = entry.doing(|| cache.writing())?;
            let content = entry.file_name().to_str().and_then(Slot::content_of);
            if content.is_some_and(|content| !kept.contains(&content)) {
                entry.remove_file().doing(|| cache.writing())?;
            }
        }
        Ok(())
    }
}

impl Drop for Workshop {
    fn drop(&mut self) {
        // What cannot be removed counts as abandoned, and the next command tries again.
        let _ = remove_folder(self.scratch.path());
    }
}
