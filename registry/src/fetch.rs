//! Brings objects and files into the local store, from its own packs or from a registry.

use std::{
    fs::File,
    time::{Duration, UNIX_EPOCH},
};

use foldhash::HashSet;
use rockrun_base::object::closure;

use crate::{
    Area, Digest, Error, IoResultExt, Key, Object, Progress, Result, Signers, Store, Stored, Tag,
    TagEntry, Tree, attachment,
    cache::Cache,
    prefix::{DIGITS, HashPrefix},
    remote::Remote,
    sign::add_signature,
    slot::Slot,
    store::PackedTag,
};

/// The local store, with the registry that backs it.
#[derive(Clone, Copy)]
pub struct Fetcher<'a> {
    pub store: &'a Store,
    pub remote: Option<&'a dyn Remote>,
    pub progress: &'a dyn Progress,
    /// If there are any, only what they have signed may run.
    pub signers: Option<&'a Signers>,
}

/// Files that [`Fetcher::files`] has verified.
pub struct Fetched<'a>(Cache<'a>);

impl Fetched<'_> {
    pub fn open(&self, (digest, size): (Digest, u64)) -> Result<File> {
        if size == 0 {
            return File::open("/dev/null").doing(|| "open an empty file");
        }
        self.0.read(&Slot::plain((digest, size)))
    }
}

/// Whether a tag was packed here after the registry's last moved. `published` is not empty.
fn is_later(packed: PackedTag, remote: &dyn Remote, key: &Key, published: &[TagEntry]) -> bool {
    let current = published[published.len() - 1];
    let was_pushed_since =
        |entry: &TagEntry| entry.digest == packed.digest && entry.time >= packed.seconds();
    if current.digest == packed.digest || current.time > packed.seconds() {
        return false;
    }
    if current.time < packed.seconds() {
        return true;
    }
    // A log has whole seconds. In a folder, its file has the rest.
    let second = UNIX_EPOCH + Duration::from_secs(current.time);
    match remote.as_folder().and_then(|folder| folder.modified(key)) {
        Some(moved) if moved < second + Duration::from_secs(1) => moved < packed.time,
        _ => !published.iter().any(was_pushed_since),
    }
}

impl<'a> Fetcher<'a> {
    pub fn local(store: &'a Store, progress: &'a dyn Progress) -> Self {
        Self {
            store,
            remote: None,
            progress,
            signers: None,
        }
    }

    /// The local store first, then the registry.
    pub fn sources(&self) -> impl DoubleEndedIterator<Item = &'a dyn Remote> + use<'a> {
        [Some(self.store.registry() as &dyn Remote), self.remote]
            .into_iter()
            .flatten()
    }

    pub(crate) fn is_local(&self, source: &dyn Remote) -> bool {
        std::ptr::addr_eq(source, self.store.registry())
    }

    fn missing(&self, what: String) -> Error {
        match self.remote {
            Some(remote) if remote.is_absent() => Error::missing(
                what,
                format!("the local store, and the registry's folder {remote} does not exist"),
            ),
            Some(remote) => Error::missing(what, format!("the local store or {remote}")),
            None => Error::missing(what, "the local store, and no registry was given"),
        }
    }

    /// Tries each source in turn. If none delivers, the last failure is the one reported.
    pub(crate) fn try_sources<T>(
        &self,
        what: String,
        mut attempt: impl FnMut(&dyn Remote) -> Result<Option<T>>,
    ) -> Result<T> {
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

    /// Turns a hash, a unique prefix or a tag into a hash.
    pub fn resolve(&self, reference: &str) -> Result<Digest> {
        if let Ok(digest) = reference.parse() {
            return Ok(digest);
        }
        if reference.is_empty() || !reference.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            let history = self.history(&reference.parse()?)?;
            return Ok(history[history.len() - 1].digest);
        }
        let Some(prefix) = HashPrefix::new(reference) else {
            let (fewest, most) = DIGITS.into_inner();
            return Err(Error::Invalid(format!(
                "`{reference}` is not a hash: give {fewest} to {most} hex digits"
            )));
        };
        self.try_sources(
            format!("a hash that starts with {reference}"),
            |source| match &prefix.objects_in(source)?[..] {
                [] => Ok(None),
                [only] => Ok(Some(*only)),
                many => {
                    let names: Vec<_> = many.iter().take(5).map(Digest::to_string).collect();
                    Err(Error::Invalid(format!(
                        "`{reference}` is ambiguous: it could be {}",
                        names.join(", ")
                    )))
                }
            },
        )
    }

    /// A tag's entries, oldest first; there is at least one.
    ///
    /// Where there is a registry, its log is the one that counts. The local store adds only a
    /// bundle that was packed here after the registry's tag last moved.
    pub fn history(&self, tag: &Tag) -> Result<Vec<TagEntry>> {
        let key = Area::Tags.named(tag);
        let local = (self.store.registry() as &dyn Remote).history(&key)?;
        let Some(remote) = self.remote else {
            return if local.is_empty() {
                Err(self.missing(format!("the tag `{tag}`")))
            } else {
                Ok(local)
            };
        };
        let mut published = remote.history(&key)?;
        let packed = self.store.packed(tag, &local);
        if published.is_empty() {
            if packed.is_some() {
                return Ok(local);
            }
            let what = format!("the tag `{tag}`");
            let Some(pulled) = local.last() else {
                return Err(self.missing(what));
            };
            let short = pulled.digest.short();
            let place = format!(
                "{remote}; the local one was not packed here, so name it as {short} if you mean it"
            );
            return Err(Error::missing(what, place));
        }
        if let Some(packed) = packed
            && is_later(packed, remote, &key, &published)
        {
            published.push(TagEntry {
                digest: packed.digest,
                time: packed.seconds(),
            });
        }
        Ok(published)
    }

    /// Fetches some files of the stored tree `tree`, each given by its hash and size, and no
    /// others.
    pub fn files(
        &self,
        tree: Digest,
        files: impl IntoIterator<Item = (Digest, u64)>,
    ) -> Result<Fetched<'a>> {
        let cache = Cache::open(self.store)?;
        let slots: HashSet<Slot> = files
            .into_iter()
            .filter(|(_, size)| *size > 0)
            .map(Slot::plain)
            .collect();
        let lacking = cache.unsound(slots);
        if !lacking.is_empty() {
            self.fill(&[tree], lacking)?;
        }
        Ok(Fetched(cache))
    }

    pub fn object(&self, digest: Digest) -> Result<Object> {
        self.try_sources(format!("object {digest}"), |source| {
            let object = source.object(digest)?;
            if let Some(object) = &object
                && !self.is_local(source)
            {
                self.store.keep(object)?;
            }
            Ok(object)
        })
    }

    pub fn get<T: Stored>(&self, digest: Digest) -> Result<T> {
        self.object(digest)?.decode()
    }

    /// Refuses an object that none of the allowed signers has signed, if there is a list of them.
    pub fn require_signature(&self, digest: Digest) -> Result<()> {
        let Some(signers) = self.signers else {
            return Ok(());
        };
        for source in self.sources() {
            if let Some(signature) = signers.find_signature(source, digest)? {
                return add_signature(self.store.registry(), digest, signature);
            }
        }
        Err(Error::Refused(format!(
            "{digest} is not signed by any key in {}",
            signers.source
        )))
    }

    /// Makes `root` and all that it needs usable without the registry. The caller has pinned it.
    pub fn pull(&self, root: Digest) -> Result<()> {
        let mut trees = Vec::new();
        let mut slots = HashSet::default();
        for object in closure(root, |digest| self.object(digest).map(Some))? {
            if object.is::<Tree>() {
                trees.push(object.digest());
                slots.extend(Slot::of(&object.decode()?).into_iter().flatten());
            } else if let Some(remote) = self.remote
                && !object.links().is_empty()
            {
                attachment::copy_all(remote, self.store.registry(), object.digest())?;
            }
        }
        let cache = Cache::open(self.store)?;
        slots.retain(|slot| !cache.is_vouched_for(slot));
        self.make_room_beside(&cache, slots.iter().map(|slot| slot.size).sum())?;
        self.fill(&trees, Vec::from_iter(slots))
    }
}
