//! A registry in a folder.

use std::{
    any::Any,
    fmt,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use tempfile::NamedTempFile;

use super::{Item, Remote};
use crate::{Area, Context, Error, Key, Result, codec::MAX_BYTES};

pub struct Folder {
    path: PathBuf,
    /// Others depend on it, so a write reaches the disk before it is acknowledged.
    shared: bool,
}

fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl Folder {
    /// A registry that is published. Its folder is created by the first write.
    pub fn shared(path: PathBuf) -> Self {
        Self { path, shared: true }
    }

    pub(crate) fn local(path: PathBuf) -> Self {
        Self { path, shared: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn locate(&self, key: &Key) -> PathBuf {
        self.path.join(key.to_string())
    }

    fn subfolder(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::create_dir_all(&path).doing(|| format!("create {}", path.display()))?;
        Ok(path)
    }

    pub(crate) fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.subfolder("locks")?.join(name);
        // Another user's lock file can still be locked through a read-only handle.
        let opened = File::options().read(true).append(true).create(true).open(&path).or_else(|_| File::open(&path));
        opened.doing(|| format!("open {}", path.display()))
    }

    /// A file to fill, and then to [`publish`](Self::publish).
    pub(crate) fn draft(&self) -> Result<NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        let draft = builder.permissions(PermissionsExt::from_mode(0o666)).tempfile_in(self.subfolder("tmp")?);
        draft.doing(|| format!("write in {self}"))
    }

    pub(crate) fn publish(&self, draft: NamedTempFile, path: &Path) -> Result<()> {
        let parent = path.parent().expect("items lie in a folder");
        let publish = || {
            fs::create_dir_all(parent)?;
            if self.shared {
                draft.as_file().sync_data()?;
            }
            draft.persist(path)?;
            if self.shared { File::open(parent)?.sync_all() } else { Ok(()) }
        };
        publish().doing(|| format!("write {}", path.display()))
    }

    pub(crate) fn replace(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let draft = self.draft()?;
        draft.as_file().write_all(bytes).doing(|| format!("write {}", path.display()))?;
        self.publish(draft, path)
    }

    fn read_from(&self, key: &Key, range: Range<u64>) -> Result<Option<Bytes>> {
        let read = || {
            let mut file = File::open(self.locate(key))?;
            let len = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
            let mut bytes = Vec::with_capacity(len as usize);
            file.seek(SeekFrom::Start(range.start))?;
            file.take(len).read_to_end(&mut bytes).map(|_| bytes.into())
        };
        optional(read()).doing(|| format!("read {key} in {self}"))
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.shared { self.path.display().fmt(f) } else { f.write_str("the local store") }
    }
}

impl Remote for Folder {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        match self.size(key)? {
            Some(size) if size > MAX_BYTES as u64 => Err(super::oversized(key)),
            _ => self.read_from(key, 0..MAX_BYTES as u64),
        }
    }

    fn get_range(&self, key: &Key, range: Range<u64>) -> Result<Bytes> {
        self.read_from(key, range)?.ok_or_else(|| Error::missing(key, self))
    }

    fn size(&self, key: &Key) -> Result<Option<u64>> {
        optional(fs::metadata(self.locate(key)).map(|metadata| metadata.len()))
            .doing(|| format!("read {key} in {self}"))
    }

    fn put(&self, key: &Key, bytes: Bytes) -> Result<()> {
        self.replace(&self.locate(key), &bytes)
    }

    fn append(&self, key: &Key, line: &str) -> Result<()> {
        let lock = self.lock_file("logs")?;
        lock.lock().doing(|| format!("lock {self}"))?;
        self.put(key, [&self.get(key)?.unwrap_or_default(), line.as_bytes(), b"\n"].concat().into())
    }

    fn list(&self, area: Area, prefix: &str) -> Result<Vec<Item>> {
        let entries = optional(fs::read_dir(self.path.join(area.name()))).doing(|| format!("list {self}"))?;
        let item = |entry: fs::DirEntry| {
            let key = area.checked(entry.file_name().to_str().filter(|name| name.starts_with(prefix))?)?;
            let metadata = entry.metadata().ok()?;
            Some(Item { key, size: metadata.len(), modified: metadata.modified().ok()? })
        };
        let entries = entries.into_iter().flatten().collect::<io::Result<Vec<_>>>().doing(|| format!("list {self}"))?;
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
        crate::mapped::map(&File::open(self.locate(key)).ok()?).ok()
    }

    fn delete(&self, key: &Key) -> Result<()> {
        optional(fs::remove_file(self.locate(key))).map(drop).doing(|| format!("remove {key} from {self}"))
    }

    fn clear_drafts(&self, age: Duration) {
        let is_old = |entry: &fs::DirEntry| {
            entry
                .metadata()
                .and_then(|metadata| metadata.modified())
                .is_ok_and(|time| time.elapsed().unwrap_or_default() > age)
        };
        let entries = fs::read_dir(self.path.join("tmp")).into_iter().flatten().flatten();
        entries.filter(is_old).for_each(|entry| drop(fs::remove_file(entry.path())));
    }

    fn is_absent(&self) -> bool {
        !self.path.exists()
    }

    fn connections(&self) -> usize {
        1
    }
}
