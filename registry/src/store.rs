//! The local store: a folder registry, plus a cache of verified files and a few private notes.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use rockrun_base::disk::{is_own_name, own_name, remove_folder};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Area, Digest, IoResultExt, Object, Result, Stored, Tag, TagEntry,
    codec::Format,
    positional::NoteFormat,
    remote::{Durability, FolderRegistry, Item, Remote},
    stamp::Stamp,
};

/// Made when the store is opened, so that clean-up needs no room on a full disk.
const PRIVATE_FOLDERS: [&str; 7] = [
    "active", "files", "locks", "pins", "sources", "tmp", "trees",
];

const DEFAULT_STORE_SIZE: u64 = 20_000_000_000;

pub struct Store {
    folder: FolderRegistry,
    /// Past this many bytes, what can be had again is dropped.
    pub max_size: u64,
}

/// A working folder in the store that is locked while its owner lives, so that whoever comes
/// later can tell that it was abandoned. It is not removed unless asked.
pub struct Scratch {
    path: PathBuf,
    _lock: File,
}

/// An object in the store, not yet verified.
pub struct Listed {
    pub digest: Digest,
    pub format: Format,
    /// When it was stored or last used, in seconds since 1970.
    pub time: u64,
}

/// The last time that `pack` moved a tag.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PackedTag {
    pub digest: Digest,
    pub time: SystemTime,
}

impl PackedTag {
    const FORMAT: NoteFormat = NoteFormat {
        kind: *b"ptag",
        version: 1,
    };

    pub fn seconds(&self) -> u64 {
        self.time
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs()
    }
}

/// See [`Store::pin`].
pub struct Pin(Scratch);

impl Drop for Pin {
    fn drop(&mut self) {
        // A pin that cannot be removed is no longer locked, so clean-up ignores it.
        let _ = remove_folder(&self.0.path);
    }
}

impl Store {
    /// Opens the store, creating it if need be. Only its owner can enter a new one.
    pub fn open(path: &Path) -> Result<Self> {
        let opening = || format!("open the local store {}", path.display());
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .doing(opening)?;
        let store = Self {
            folder: FolderRegistry::local(path.canonicalize().doing(opening)?),
            max_size: DEFAULT_STORE_SIZE,
        };
        // The folder may be one that the user made, with a laxer mode.
        for area in Area::ALL.map(Area::name).into_iter().chain(PRIVATE_FOLDERS) {
            store.private(area)?;
        }
        Ok(store)
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The store, seen as a registry.
    pub fn registry(&self) -> &FolderRegistry {
        &self.folder
    }

    /// A folder in the store that only its owner can enter.
    pub fn private(&self, name: &str) -> Result<PathBuf> {
        let path = self.path().join(name);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .doing(|| format!("create {}", path.display()))?;
        Ok(path)
    }

    pub fn put<T: Stored>(&self, value: &T) -> Result<Digest> {
        let object = Object::encode(value)?;
        self.keep(&object)?;
        Ok(object.digest())
    }

    pub(crate) fn keep(&self, object: &Object) -> Result<()> {
        self.folder
            .put(&Area::Objects.key(object.digest()), object.bytes())
    }

    /// Whether this tree was written on this machine, and not merely fetched.
    pub fn was_made_here(&self, tree: Digest) -> bool {
        self.path().join("made").join(tree.to_string()).exists()
    }

    /// Notes a tree as this machine's own work.
    pub fn claim(&self, tree: Digest) -> Result<()> {
        fs::write(self.private("made")?.join(tree.to_string()), "")
            .doing(|| format!("write in {}", self.path().display()))
    }

    /// Points a tag at a bundle that was just packed here.
    pub fn tag_packed(&self, tag: &Tag, digest: Digest) -> Result<()> {
        (&self.folder as &dyn Remote).record(&Area::Tags.named(tag), digest)?;
        self.note_packed(
            tag,
            PackedTag {
                digest,
                time: SystemTime::now(),
            },
        )
    }

    pub(crate) fn note_packed(&self, tag: &Tag, packed: PackedTag) -> Result<()> {
        self.write_note(&format!("made/tag-{tag}"), PackedTag::FORMAT, &packed)
    }

    /// What was last packed here under a tag, unless a pull has since moved the tag elsewhere.
    pub(crate) fn packed(&self, tag: &Tag, history: &[TagEntry]) -> Option<PackedTag> {
        let packed: PackedTag = self.read_note(&format!("made/tag-{tag}"), PackedTag::FORMAT)?;
        if history.last()?.digest == packed.digest {
            Some(packed)
        } else {
            None
        }
    }

    /// Whether the store's file system refuses to start the programs on it.
    pub fn forbids_programs(&self) -> bool {
        rustix::fs::statvfs(self.path())
            .is_ok_and(|stat| stat.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC))
    }

    /// Every object here, oldest first.
    pub fn objects(&self) -> Result<Vec<Listed>> {
        let mut items = self.folder.list(Area::Objects, "")?;
        items.sort_by_key(|item| item.modified);
        let listed = |item: &Item| {
            let format = Format::of(&self.folder.get_range(&item.key, 0..16).ok()?)?;
            Some(Listed {
                digest: item.key.digest()?,
                format,
                time: item.modified.duration_since(UNIX_EPOCH).ok()?.as_secs(),
            })
        };
        Ok(items.iter().filter_map(listed).collect())
    }

    /// Reads a note that only saves time: one that is absent or damaged is `None`.
    pub fn read_note<T: DeserializeOwned>(&self, name: &str, format: NoteFormat) -> Option<T> {
        format.unseal(&fs::read(self.path().join(name)).ok()?)
    }

    pub fn write_note(&self, name: &str, format: NoteFormat, value: &impl Serialize) -> Result<()> {
        if let Some((folder, _)) = name.split_once('/') {
            self.private(folder)?;
        }
        self.folder.replace(
            &self.path().join(name),
            &format.seal(value),
            Durability::Never,
        )
    }

    /// Waits for a named lock, which is held until the file is dropped or the process dies.
    pub(crate) fn lock(&self, name: &str) -> Result<File> {
        let file = self.folder.lock_file(name)?;
        file.lock()
            .doing(|| format!("lock {}", self.path().display()))?;
        Ok(file)
    }

    /// The hashes of files outside the store, each read only if it has changed since it last was.
    pub fn digests_of<'p>(
        &self,
        paths: impl IntoIterator<Item = &'p PathBuf>,
    ) -> Result<Vec<Digest>> {
        const FORMAT: NoteFormat = NoteFormat {
            kind: *b"host",
            version: 1,
        };
        let mut known: BTreeMap<Vec<u8>, (Stamp, Digest)> =
            self.read_note("sources/host", FORMAT).unwrap_or_default();
        let mut changed = false;
        let mut digest = |path: &PathBuf| -> std::io::Result<Digest> {
            let file = File::open(path)?;
            let name = path.as_os_str().as_encoded_bytes();
            let stamp = Stamp::from(rustix::fs::fstat(&file)?);
            if let Some(&(was, digest)) = known.get(name)
                && was == stamp
            {
                return Ok(digest);
            }
            let digest = Digest::of_file(&file)?;
            known.insert(name.to_vec(), (stamp, digest));
            changed = true;
            Ok(digest)
        };
        let digests = paths
            .into_iter()
            .map(|path| digest(path).doing(|| format!("read {}", path.display())))
            .collect();
        if changed {
            self.write_note("sources/host", FORMAT, &known)?;
        }
        digests
    }

    /// Keeps clean-up away from these objects, and all that they need, until the pin is dropped.
    pub fn pin(&self, roots: impl IntoIterator<Item = Digest>) -> Result<Pin> {
        let _not_collecting = self.folder.hold()?;
        let scratch = self.scratch("pins")?;
        for root in roots {
            fs::write(scratch.path.join(root.to_string()), "")
                .doing(|| format!("write in {}", self.path().display()))?;
            // Clean-up goes by this time. An object that is not here yet will get it when it
            // arrives.
            let _ = File::open(self.folder.locate(&Area::Objects.key(root)))
                .and_then(|file| file.set_modified(SystemTime::now()));
        }
        Ok(Pin(scratch))
    }

    pub fn scratch(&self, area: &str) -> Result<Scratch> {
        let parent = self.private(area)?;
        let creating = || format!("create a folder in {}", parent.display());
        let _nobody_looks = self.lock("scratch")?;
        let path = parent.join(own_name());
        DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .doing(creating)?;
        let lock = File::open(&path).doing(creating)?;
        lock.lock().doing(creating)?;
        Ok(Scratch { path, _lock: lock })
    }

    /// Takes over the scratch folders in `area` whose owners have died.
    pub fn abandoned(&self, area: &str) -> Result<Vec<Scratch>> {
        self.abandoned_or(area, |_| false)
    }

    /// Takes over the abandoned scratch folders in `area`, and also the unlocked folders of any
    /// other name that `is_rockruns` knows by their content.
    pub fn abandoned_or(
        &self,
        area: &str,
        is_rockruns: impl Fn(&Path) -> bool,
    ) -> Result<Vec<Scratch>> {
        let parent = self.private(area)?;
        let _nobody_creates = self.lock("scratch")?;
        let mut abandoned = Vec::new();
        for entry in fs::read_dir(&parent)
            .doing(|| format!("read {}", parent.display()))?
            .flatten()
        {
            let path = entry.path();
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_folder
                && (is_own_name(&entry.file_name()) || is_rockruns(&path))
                && let Ok(lock) = File::open(&path)
                && lock.try_lock().is_ok()
            {
                abandoned.push(Scratch { path, _lock: lock });
            }
        }
        Ok(abandoned)
    }
}

impl Scratch {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn remove(self) -> Result<()> {
        remove_folder(&self.path)
    }
}
