//! A registry in a folder.

use std::{
    any::Any,
    fmt,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use rockrun_base::{
    Error, IoResultExt, Result,
    codec::MAX_BYTES,
    disk::{is_own_name, own_name, start_writeback},
};
use tempfile::NamedTempFile;

use super::{Item, Remote};
use crate::{Area, Key, TagEntry};

pub struct FolderRegistry {
    path: PathBuf,
    /// It is a published registry, and not the local store.
    shared: bool,
    /// The damage that has been met in the local store, a line each.
    damage: Mutex<Vec<String>>,
}

/// When a written file must be on the disk.
#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// It is synced before it takes its name.
    Now,
    /// The caller syncs it.
    Later,
    /// It is not synced, since it has a checksum and only saves time.
    Never,
}

/// Gives something new the access that `folder` gives, whatever the umask of its writer.
fn inherit_access(new: &File, folder: &Path) -> io::Result<()> {
    let model = folder.metadata()?;
    let mode = if new.metadata()?.is_dir() {
        model.mode() & 0o7777
    } else {
        // Whoever may enter the folder may read. In a sticky one, nobody may change another's
        // files.
        let is_sticky = model.mode() & 0o1000 != 0;
        let readable = (model.mode() & 0o111) << 2;
        let writable = model.mode() & if is_sticky { 0o200 } else { 0o222 };
        readable | writable
    };
    // The writer may not be in the folder's group, and some file systems have no groups or modes.
    let _ = std::os::unix::fs::fchown(new, None, Some(model.gid()));
    let _ = new.set_permissions(PermissionsExt::from_mode(mode));
    Ok(())
}

fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl FolderRegistry {
    /// A registry that is published. Its folder is created by the first write.
    pub fn shared(path: PathBuf) -> Self {
        Self {
            path,
            shared: true,
            damage: Mutex::default(),
        }
    }

    pub fn local(path: PathBuf) -> Self {
        Self {
            path,
            shared: false,
            damage: Mutex::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_local(&self) -> bool {
        !self.shared
    }

    pub fn locate(&self, key: &Key) -> PathBuf {
        self.path.join(key.to_string())
    }

    fn subfolder(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        if !path.is_dir() {
            let create = || {
                fs::create_dir_all(&path)?;
                inherit_access(&File::open(&path)?, &self.path)?;
                File::open(&self.path)?.sync_all()
            };
            create().doing(|| format!("create {}", path.display()))?;
        }
        Ok(path)
    }

    pub fn lock_file(&self, name: &str) -> Result<File> {
        let folder = self.subfolder("locks")?;
        let path = folder.join(name);
        let opened = match File::create_new(&path) {
            Ok(file) => inherit_access(&file, &folder).map(|()| file),
            // Another user's lock file can still be locked through a read-only handle.
            Err(_) if path.exists() => File::options()
                .read(true)
                .append(true)
                .open(&path)
                .or_else(|_| File::open(&path)),
            Err(cause) => Err(cause),
        };
        opened.doing(|| format!("open {}", path.display()))
    }

    /// Does what [`Remote::hold_alone`] does, unless it would have to wait.
    pub fn try_hold_alone(&self) -> Result<Option<File>> {
        let lock = self.lock_file("gc")?;
        Ok(lock.try_lock().is_ok().then_some(lock))
    }

    /// Writes a file of this folder. Readers see all of it, or what was there before.
    pub fn replace(&self, path: &Path, bytes: &[u8], durability: Durability) -> Result<()> {
        let parent = path.parent().expect("items lie in a folder");
        let draft_path = self.subfolder("tmp")?.join(own_name());
        let write = || {
            let file = File::create_new(&draft_path)?;
            let mut draft =
                NamedTempFile::from_parts(file, tempfile::TempPath::try_from_path(&draft_path)?);
            inherit_access(draft.as_file(), parent)?;
            draft.as_file_mut().write_all(bytes)?;
            match durability {
                Durability::Now => draft.as_file().sync_all()?,
                Durability::Later => start_writeback(draft.as_file(), 0..bytes.len() as u64),
                Durability::Never => {}
            }
            draft.persist(path)?;
            if durability == Durability::Now {
                File::open(parent)?.sync_all()?;
            }
            io::Result::Ok(())
        };
        write().doing(|| format!("write {}", path.display()))
    }

    /// Moves a damaged file or folder of the local store to `damaged/`, where nothing reads or
    /// removes it.
    pub fn set_aside(&self, path: &Path, damage: &Error) -> Result<()> {
        let name = format!(
            "{}-{}",
            path.file_name().unwrap_or_default().display(),
            own_name()
        );
        let target = self.subfolder("damaged")?.join(name);
        optional(fs::rename(path, &target)).doing(|| format!("set {} aside", path.display()))?;
        self.note_damage(format!("{damage}; it is now {}", target.display()));
        Ok(())
    }

    fn note_damage(&self, line: String) {
        let mut damage = self.damage.lock().unwrap();
        if !damage.contains(&line) {
            damage.push(line);
        }
    }

    /// The damage that has been passed over since this was last asked.
    pub fn take_damage(&self) -> Vec<String> {
        std::mem::take(&mut self.damage.lock().unwrap())
    }

    pub fn modified(&self, key: &Key) -> Option<SystemTime> {
        fs::metadata(self.locate(key)).ok()?.modified().ok()
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        match (self.path.metadata(), other.path.metadata()) {
            (Ok(own), Ok(other)) => (own.dev(), own.ino()) == (other.dev(), other.ino()),
            _ => false,
        }
    }

    fn read_from(&self, key: &Key, range: Range<u64>) -> Result<Option<Bytes>> {
        let read = || {
            let mut file = File::open(self.locate(key))?;
            let len = range
                .end
                .min(file.metadata()?.len())
                .saturating_sub(range.start);
            let mut bytes = Vec::with_capacity(len as usize);
            file.seek(SeekFrom::Start(range.start))?;
            file.take(len).read_to_end(&mut bytes)?;
            Ok(bytes.into())
        };
        optional(read()).doing(|| format!("read {key} in {self}"))
    }
}

impl fmt::Display for FolderRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.shared {
            self.path.display().fmt(f)
        } else {
            f.write_str("the local store")
        }
    }
}

impl Remote for FolderRegistry {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        match self.size(key)? {
            Some(size) if size > MAX_BYTES as u64 => Err(super::oversized(key)),
            _ => self.read_from(key, 0..MAX_BYTES as u64),
        }
    }

    fn get_range(&self, key: &Key, range: Range<u64>) -> Result<Bytes> {
        self.read_from(key, range)?
            .ok_or_else(|| Error::missing(key, self))
    }

    fn size(&self, key: &Key) -> Result<Option<u64>> {
        optional(fs::metadata(self.locate(key)).map(|metadata| metadata.len()))
            .doing(|| format!("read {key} in {self}"))
    }

    fn put(&self, key: &Key, bytes: Bytes) -> Result<()> {
        self.subfolder(key.area().name())?;
        let path = self.locate(key);
        // The writer of a tree syncs its new packs together, before anything refers to them.
        let is_new_local_pack = !self.shared && key.area() == Area::Packs && !path.exists();
        let durability = if is_new_local_pack {
            Durability::Later
        } else {
            Durability::Now
        };
        self.replace(&path, &bytes, durability)
    }

    fn append(&self, key: &Key, line: &str) -> Result<()> {
        let lock = self.lock_file("logs")?;
        lock.lock().doing(|| format!("lock {self}"))?;
        let mut log = self.get(key)?.unwrap_or_default();
        if !self.shared
            && !log.is_empty()
            && !key.area().is_attachment()
            && let Err(damage) = TagEntry::parse_log(key, &log)
        {
            self.set_aside(&self.locate(key), &damage)?;
            log.clear();
        }
        self.put(key, [&log, line.as_bytes(), b"\n"].concat().into())
    }

    fn list(&self, area: Area, prefix: &str) -> Result<Vec<Item>> {
        let entries =
            optional(fs::read_dir(self.path.join(area.name()))).doing(|| format!("list {self}"))?;
        let item = |entry: fs::DirEntry| {
            let key = area.checked(
                entry
                    .file_name()
                    .to_str()
                    .filter(|name| name.starts_with(prefix))?,
            )?;
            let metadata = entry.metadata().ok()?;
            Some(Item {
                key,
                size: metadata.len(),
                modified: metadata.modified().ok()?,
            })
        };
        let entries = entries
            .into_iter()
            .flatten()
            .collect::<io::Result<Vec<_>>>()
            .doing(|| format!("list {self}"))?;
        Ok(entries.into_iter().filter_map(item).collect())
    }

    fn hold(&self) -> Result<Box<dyn Any>> {
        let lock = self.lock_file("gc")?;
        lock.lock_shared().doing(|| format!("lock {self}"))?;
        Ok(Box::new(lock))
    }

    fn hold_alone(&self) -> Result<Box<dyn Any>> {
        let lock = self.lock_file("gc")?;
        lock.lock().doing(|| format!("lock {self}"))?;
        Ok(Box::new(lock))
    }

    fn map(&self, key: &Key) -> Option<Bytes> {
        rockrun_base::mapped::map(&File::open(self.locate(key)).ok()?).ok()
    }

    fn delete(&self, key: &Key) -> Result<()> {
        optional(fs::remove_file(self.locate(key)))
            .doing(|| format!("remove {key} from {self}"))?;
        Ok(())
    }

    fn clear_drafts(&self, age: Duration) {
        let is_old = |entry: &fs::DirEntry| {
            entry
                .metadata()
                .and_then(|metadata| metadata.modified())
                .is_ok_and(|time| time.elapsed().unwrap_or_default() > age)
        };
        let entries = fs::read_dir(self.path.join("tmp"))
            .into_iter()
            .flatten()
            .flatten();
        for entry in entries {
            if is_own_name(&entry.file_name()) && is_old(&entry) {
                // A scratch folder has such a name too, and this leaves it alone.
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn is_absent(&self) -> bool {
        !self.path.exists()
    }

    fn as_folder(&self) -> Option<&FolderRegistry> {
        Some(self)
    }

    fn passes_over(&self, key: &Key, damage: &Error) -> bool {
        if self.shared {
            return false;
        }
        let path = self.locate(key);
        if key.area() == Area::Packs {
            // The pack stays, since its other frames are still of use. A new mtime keeps the next
            // `pack` from building on it.
            let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
            return false;
        }
        // A file with content and a freely chosen name may be the user's own, so it stays until
        // that name is written.
        let is_named_by_hash = !matches!(key.area(), Area::Tags | Area::Groups);
        let is_rockruns =
            is_named_by_hash || path.metadata().is_ok_and(|metadata| metadata.len() == 0);
        if !is_rockruns || self.set_aside(&path, damage).is_err() {
            self.note_damage(format!("{damage}; it is ignored"));
        }
        true
    }

    fn connections(&self) -> usize {
        1
    }
}
