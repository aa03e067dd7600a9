//! Brings objects and files into the local store, from its own packs or from a registry.

use foldhash::HashMap;
use rayon::prelude::*;

use crate::{
    Area, Digest, Error, Object, Progress, Result, Signers, Store, Stored, Tag, Tree,
    cache::{Cache, Slot},
    delta::apply_deltas,
    frames::read_parts,
    index::Index,
    object::closure,
    remote::Remote,
    transfer::Transfer,
};

/// The shortest hash prefix that names an object.
const MIN_PREFIX: usize = 4;

/// The local store, with the registry that backs it.
#[derive(Clone, Copy)]
pub struct Fetcher<'a> {
    pub store: &'a Store,
    pub remote: Option<&'a dyn Remote>,
    pub progress: &'a dyn Progress,
    /// If there are any, only what they have signed may run.
    pub signers: Option<&'a Signers>,
}

impl<'a> Fetcher<'a> {
    pub fn local(store: &'a Store, progress: &'a dyn Progress) -> Self {
        Self { store, remote: None, progress, signers: None }
    }

    /// The local store first, then the registry.
    pub fn sources(&self) -> impl DoubleEndedIterator<Item = &'a dyn Remote> + use<'a> {
        [Some(self.store.registry() as &dyn Remote), self.remote].into_iter().flatten()
    }

    fn is_local(&self, source: &dyn Remote) -> bool {
        std::ptr::addr_eq(source, self.store.registry())
    }

    fn missing(&self, what: String) -> Error {
        match self.remote {
            Some(remote) if remote.is_absent() => {
                Error::missing(what, format!("the local store, and the registry's folder {remote} does not exist"))
            }
            Some(remote) => Error::missing(what, format!("the local store or {remote}")),
            None => Error::missing(what, "the local store, and no registry was given"),
        }
    }

    /// Tries each source in turn. If none delivers, the last failure is the one reported.
    fn first<T>(&self, what: String, mut attempt: impl FnMut(&dyn Remote) -> Result<Option<T>>) -> Result<T> {
        let mut failure = None;
        for source in self.sources() {
            match attempt(source) {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(|| self.missing(what)))
    }

    /// Turns a hash, a unique prefix or a tag into a hash. A registry's tag outranks a local one.
    pub fn resolve(&self, reference: &str) -> Result<Digest> {
        if let Ok(digest) = reference.parse() {
            return Ok(digest);
        }
        if reference.is_empty() || !reference.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            let history = self.history(&reference.parse()?)?;
            return Ok(history[history.len() - 1].digest);
        }
        if !(MIN_PREFIX..64).contains(&reference.len()) {
            return Err(Error::Invalid(format!("`{reference}` is not a hash: give {MIN_PREFIX} to 64 hex digits")));
        }
        let prefix = reference.to_ascii_lowercase();
        self.first(format!("a hash that starts with {prefix}"), |source| {
            match &source.list(Area::Objects, &prefix)?[..] {
                [] => Ok(None),
                [only] => Ok(only.key.digest()),
                many => {
                    let names: Vec<_> = many.iter().take(5).map(|item| item.key.name()).collect();
                    Err(Error::Invalid(format!("`{prefix}` is ambiguous: it could be {}", names.join(", "))))
                }
            }
        })
    }

    /// A tag's entries, oldest first; there is at least one.
    pub fn history(&self, tag: &Tag) -> Result<Vec<crate::TagEntry>> {
        for source in self.sources().rev() {
            let history = source.history(&Area::Tags.named(tag))?;
            if !history.is_empty() {
                return Ok(history);
            }
        }
        Err(self.missing(format!("the tag `{tag}`")))
    }

    pub fn object(&self, digest: Digest) -> Result<Object> {
        self.first(format!("object {digest}"), |source| {
            let object = source.object(digest)?;
            if let Some(object) = object.as_ref().filter(|_| !self.is_local(source)) {
                self.store.keep(object)?;
            }
            Ok(object)
        })
    }

    pub fn get<T: Stored>(&self, digest: Digest) -> Result<T> {
        self.object(digest)?.decode()
    }

    /// Makes `root` and all that it needs usable without the registry.
    pub fn pull(&self, root: Digest) -> Result<()> {
        for object in closure(root, |digest| self.object(digest).map(Some))? {
            if object.is::<Tree>() {
                self.fill(&[object.digest()], Slot::of(&object.decode()?).into_iter().flatten().collect())?;
            } else if let Some(remote) = self.remote.filter(|_| !object.links().is_empty()) {
                crate::sign::copy_signatures(remote, self.store.registry(), object.digest())?;
            }
        }
        Ok(())
    }

    /// Makes every slot sound, with content from the stored trees `layers`.
    pub(crate) fn fill(&self, layers: &[Digest], slots: Vec<Slot>) -> Result<()> {
        // One transfer at a time: those who wait for the same files then find them here.
        let _lock = self.store.lock("fetch")?;
        let cache = Cache::open(self.store)?;
        let filled = self.fill_locked(&cache, layers, slots);
        let _lock = self.store.lock("cache")?;
        filled.and(cache.save(|_| true))
    }

    fn fill_locked(&self, cache: &Cache, layers: &[Digest], slots: Vec<Slot>) -> Result<()> {
        let mut lacking = cache.unsound(slots);
        lacking.sort_by_key(|slot| slot.copy);
        // Each content is fetched into one slot, and its other slots are copied from that.
        let (mut wanted, mut holders, mut copies) = (HashMap::default(), HashMap::default(), Vec::new());
        for slot in lacking {
            let holder =
                *holders.entry(slot.digest).or_insert_with(|| cache.holder(slot.digest, slot.size).unwrap_or(slot));
            if holder == slot {
                wanted.insert(slot.digest, slot);
            } else {
                copies.push((holder, slot));
            }
        }
        for &digest in layers {
            if wanted.is_empty() {
                break;
            }
            let tree: Tree = self.get(digest)?;
            let mut here: Vec<Slot> =
                tree.entries().iter().filter_map(|entry| wanted.remove(&entry.file()?.0)).collect();
            if here.is_empty() {
                continue;
            }
            let mut retried = false;
            self.first(format!("the content of tree {digest}"), |source| {
                if std::mem::replace(&mut retried, true) {
                    here = cache.unsound(here.drain(..));
                }
                self.download(source, cache, (digest, &tree), &here)
            })?;
        }
        copies.par_iter().try_for_each(|(from, to)| cache.copy(from, to))
    }

    /// `None` if the source does not have the tree.
    fn download(
        &self,
        source: &dyn Remote,
        cache: &Cache,
        (digest, tree): (Digest, &Tree),
        slots: &[Slot],
    ) -> Result<Option<()>> {
        let Some(index) = Index::load(source, digest, tree)? else { return Ok(None) };
        let mut slots = slots.to_vec();
        if !self.is_local(source) {
            // Whatever goes wrong with deltas, the whole form makes up for.
            let _ = apply_deltas(source, cache, (tree, &index), &slots, self.progress);
            slots.retain(|slot| !cache.was_sealed(slot));
        }
        let (transfer, frames) = Transfer::plan(cache, tree, &index, &slots)?;
        read_parts(source, (tree, &index), frames, self.progress, |part| transfer.write(part)).map(Some)
    }
}
