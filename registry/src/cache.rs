//! The host's one copy of each file, and the stamps that say which are still sound.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, PermissionsExt},
    sync::Mutex,
};

use cap_std::{
    ambient_authority,
    fs::{Dir, OpenOptions},
};
use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_base::{
    disk::{fixed_times, start_writeback, sync_files},
    mapped,
};
use rustix::fs::AtFlags;

use crate::{
    Digest, Error, IoResultExt, Result, Store, index::SEGMENT, positional::NoteFormat, slot::Slot,
    stamp::Stamp, stamp_table::StampTable,
};

const FORMAT: NoteFormat = NoteFormat {
    kind: *b"stmp",
    version: 2,
};
const STAMPS: &str = "files/stamps";

pub(crate) fn file_mode(executable: bool) -> u32 {
    if executable { 0o755 } else { 0o644 }
}

/// What hashing a slot found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Condition {
    Sound,
    /// The file was sound once, and has changed.
    Corrupt,
    /// The slot is empty, or its transfer never finished.
    Absent,
}

/// An earlier form of a large file, whose sound segments need not be downloaded.
pub(crate) enum Leftover {
    /// The partial file of an interrupted transfer. Its segments are already where they belong.
    Partial(File),
    /// The file that was in the slot. It may have been sound once, and another process may have it
    /// mapped, so its segments are copied out and it is never written to.
    Damaged(File),
}

pub(crate) struct Cache<'a> {
    store: &'a Store,
    pub dir: Dir,
    stamps: StampTable,
    /// The stamps that were taken since the table was read.
    fresh: Mutex<HashMap<Slot, Stamp>>,
    /// The names of files that were hashed here, and may not be on the disk yet.
    unsynced: Mutex<Vec<String>>,
}

impl<'a> Cache<'a> {
    pub fn open(store: &'a Store) -> Result<Self> {
        let dir = Dir::open_ambient_dir(store.path().join("files"), ambient_authority())
            .doing(|| "open the file cache")?;
        Ok(Self {
            store,
            dir,
            stamps: store.read_note(STAMPS, FORMAT).unwrap_or_default(),
            fresh: Mutex::default(),
            unsynced: Mutex::default(),
        })
    }

    /// Whether a file that looks like this now is the one that was verified for `slot`.
    pub fn vouches_for(&self, slot: &Slot, stamp: Stamp) -> bool {
        self.stamps.get(slot) == Some(stamp) || self.fresh.lock().unwrap().get(slot) == Some(&stamp)
    }

    /// Whether this process has verified the slot.
    pub fn was_sealed(&self, slot: &Slot) -> bool {
        self.fresh.lock().unwrap().contains_key(slot)
    }

    fn stat(&self, slot: &Slot) -> Option<Stamp> {
        rustix::fs::statat(&self.dir, slot.name(), AtFlags::SYMLINK_NOFOLLOW)
            .ok()
            .map(Stamp::from)
    }

    /// Whether the slot holds the right bytes, hashing it again if its stamp has changed.
    pub fn is_sound(&self, slot: &Slot) -> bool {
        self.stat(slot).is_some_and(|stamp| {
            self.vouches_for(slot, stamp) || self.rehash(slot) == Condition::Sound
        })
    }

    /// Hashes the slot whatever its stamp says, and seals it if it is sound.
    pub fn rehash(&self, slot: &Slot) -> Condition {
        let Some(stamp) = self.stat(slot) else {
            return Condition::Absent;
        };
        if stamp.kind().is_file()
            && stamp.size == slot.size
            && let Ok(file) = self.read(slot)
            && Digest::of_file(&file).is_ok_and(|digest| digest == slot.digest)
            && self.seal(slot, &file).is_ok()
        {
            return Condition::Sound;
        }
        match self.stamps.get(slot) {
            Some(sealed) if sealed.inode == stamp.inode => Condition::Corrupt,
            _ => Condition::Absent,
        }
    }

    pub fn unsound(&self, slots: impl IntoIterator<Item = Slot>) -> Vec<Slot> {
        slots
            .into_iter()
            .collect::<Vec<_>>()
            .into_par_iter()
            .filter(|slot| !self.is_sound(slot))
            .collect()
    }

    /// Some slot that holds this content, whichever tree it came with.
    pub fn holder(&self, digest: Digest, size: u64) -> Option<Slot> {
        let slots = [false, true].map(|executable| Slot {
            digest,
            size,
            executable,
            copy: 0,
        });
        slots.into_iter().find(|slot| self.is_sound(slot))
    }

    pub fn read(&self, slot: &Slot) -> Result<File> {
        self.dir
            .open(slot.name())
            .map(|file| file.into_std())
            .doing(|| format!("read the cached file {}", slot.digest))
    }

    /// Maps some content that the cache holds. `None` gives no bytes.
    pub fn map(&self, file: Option<(Digest, u64)>) -> Result<bytes::Bytes> {
        let Some((digest, size)) = file else {
            return Ok(bytes::Bytes::new());
        };
        let slot = self
            .holder(digest, size)
            .ok_or_else(|| Error::missing(format!("file {digest}"), "the cache"))?;
        mapped::map(&self.read(&slot)?).doing(|| format!("read the cached file {digest}"))
    }

    /// Opens a file to read, if it is a regular one of this size that no tree links to.
    fn open_unshared(&self, name: &str, size: u64) -> Option<File> {
        let stat = rustix::fs::statat(&self.dir, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        if stat.st_nlink != 1 || stat.st_size as u64 != size || !Stamp::from(stat).kind().is_file()
        {
            return None;
        }
        Some(self.dir.open(name).ok()?.into_std())
    }

    /// Puts a new, empty inode under `name`.
    fn create_named(&self, name: &str) -> Result<File> {
        let create = || {
            self.dir
                .open_with(name, OpenOptions::new().write(true).create_new(true))
        };
        let created = create().or_else(|_| {
            self.remove(name)?;
            create()
        });
        Ok(created.doing(|| self.writing())?.into_std())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match self.dir.remove_file(name) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    /// Puts a new, empty inode in the slot. The caller holds the fetch lock, and only appends.
    pub fn create(&self, slot: &Slot) -> Result<File> {
        self.create_named(&slot.name())
    }

    /// Removes the slot's file, and its partial file if it has one.
    pub fn discard(&self, slot: &Slot) -> Result<()> {
        self.remove(&slot.name()).doing(|| self.writing())?;
        self.discard_partial(slot)
    }

    fn discard_partial(&self, slot: &Slot) -> Result<()> {
        if slot.size > SEGMENT {
            self.remove(&slot.partial_name()).doing(|| self.writing())?;
        }
        Ok(())
    }

    /// Empties the slot, and starts a partial file for it. The caller holds the fetch lock.
    pub fn start_partial(&self, slot: &Slot) -> Result<()> {
        self.remove(&slot.name()).doing(|| self.writing())?;
        self.create_named(&slot.partial_name())?
            .set_len(slot.size)
            .doing(|| self.writing())
    }

    /// Makes sure that the slot has a partial file, and returns what may hold some of its segments.
    pub fn resume_partial(&self, slot: &Slot) -> Result<Option<Leftover>> {
        if let Some(file) = self.open_unshared(&slot.partial_name(), slot.size) {
            return Ok(Some(Leftover::Partial(file)));
        }
        let damaged = self.open_unshared(&slot.name(), slot.size);
        self.start_partial(slot)?;
        Ok(damaged.map(Leftover::Damaged))
    }

    pub fn write_partial(&self, slot: &Slot, bytes: &[u8], offset: u64) -> Result<()> {
        let file = self
            .dir
            .open_with(slot.partial_name(), OpenOptions::new().write(true))
            .doing(|| self.writing())?
            .into_std();
        file.write_all_at(bytes, offset).doing(|| self.writing())?;
        start_writeback(&file, offset..offset + bytes.len() as u64);
        Ok(())
    }

    /// Moves a partial file whose segments are all verified into its slot, and seals it.
    pub fn finish_partial(&self, slot: &Slot) -> Result<()> {
        // Renaming changes the ctime, so it must come before the stamp is taken.
        self.dir
            .rename(slot.partial_name(), &self.dir, slot.name())
            .doing(|| self.writing())?;
        self.seal(slot, &self.read(slot)?)
    }

    pub fn writing(&self) -> String {
        format!("write to the file cache in {}", self.store.path().display())
    }

    pub fn copy(&self, from: &Slot, to: &Slot) -> Result<()> {
        self.discard_partial(to)?;
        let mut file = self.create(to)?;
        io::copy(&mut self.read(from)?, &mut file).doing(|| self.writing())?;
        self.seal(to, &file)
    }

    /// Gives a file whose bytes are verified its fixed mode and time, and vouches for it.
    pub fn seal(&self, slot: &Slot, file: &File) -> Result<()> {
        file.set_permissions(PermissionsExt::from_mode(file_mode(slot.executable)))
            .doing(|| self.writing())?;
        rustix::fs::futimens(file, &fixed_times()).doing(|| self.writing())?;
        let stamp = rustix::fs::fstat(file).doing(|| self.writing())?.into();
        self.fresh.lock().unwrap().insert(*slot, stamp);
        self.unsynced.lock().unwrap().push(slot.name());
        Ok(())
    }

    /// Runs `change`, which links or unlinks these slots' inodes and so moves their ctimes, and
    /// goes on vouching for those that were sound before.
    pub fn relinking<T>(&self, slots: impl Iterator<Item = Slot>, change: impl FnOnce() -> T) -> T {
        let mut sound = Vec::new();
        for slot in slots {
            if let Some(stamp) = self.stat(&slot)
                && self.vouches_for(&slot, stamp)
            {
                sound.push((slot, stamp));
            }
        }
        let result = change();
        for (slot, before) in sound {
            if let Some(after) = self.stat(&slot)
                && after.equals_except_for_ctime(&before)
            {
                self.fresh.lock().unwrap().insert(slot, after);
            }
        }
        result
    }

    /// Does what [`relinking`](Self::relinking) does, for a change that may touch any slot.
    pub fn relinking_any<T>(&self, change: impl FnOnce() -> T) -> T {
        self.relinking(self.stamps.iter().map(|(slot, _)| slot), change)
    }

    /// Adds the stamps taken here to the store's table. The caller holds the cache lock.
    pub fn save(&self, keep: impl Fn(&Slot) -> bool) -> Result<()> {
        // After a power cut, a file can have its size and times without its content.
        let unsynced = std::mem::take(&mut *self.unsynced.lock().unwrap());
        sync_files(&self.store.path().join("files"), &unsynced).doing(|| self.writing())?;
        let table: StampTable = self.store.read_note(STAMPS, FORMAT).unwrap_or_default();
        let mut stamps: HashMap<Slot, Stamp> = table.iter().collect();
        for (slot, stamp) in self.fresh.lock().unwrap().iter() {
            // Another process may have linked and stamped the same inode since.
            let known = stamps.entry(*slot).or_insert(*stamp);
            if known.inode != stamp.inode || known.ctime <= stamp.ctime {
                *known = *stamp;
            }
        }
        let table: StampTable = stamps.into_iter().filter(|(slot, _)| keep(slot)).collect();
        self.store.write_note(STAMPS, FORMAT, &table)
    }
}
