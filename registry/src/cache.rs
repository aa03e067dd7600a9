//! The host's one copy of each file, and the stamps that say which are still sound.
//!
//! A slot keeps its inode, since checkouts link to it before it has content. It starts as a sparse
//! placeholder, and is filled and mended in place. Only a stamp or a hash says that it is whole.

use std::io::Seek;
use std::{fs::File, io, os::unix::fs::FileExt, sync::Mutex};

use cap_std::{ambient_authority, fs::Dir};
use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_base::{
    disk::{fixed_times, remove_folder, start_writeback, sync_files},
    mapped,
};
use rustix::{
    fs::{AtFlags, Mode, OFlags, SeekFrom},
    io::Errno,
};

use crate::{
    Digest, Error, IoResultExt, Result, Store,
    positional::NoteFormat,
    slot::{Slot, file_mode},
    stamp::Stamp,
    stamp_table::StampTable,
};

const FORMAT: NoteFormat = NoteFormat {
    kind: *b"stmp",
    version: 2,
};
const STAMPS: &str = "files/stamps";

/// Whether nothing was ever written to a file.
pub(crate) fn is_blank(mut file: &File) -> bool {
    let is_blank = rustix::fs::seek(file, SeekFrom::Data(0)) == Err(Errno::NXIO);
    // If this fails, so does the hash that follows.
    let _ = file.rewind();
    is_blank
}

/// Gives a file the slot's size, mode and time. One that has them keeps its stamp.
fn shape(slot: &Slot, file: &File) -> io::Result<Stamp> {
    let stamp = Stamp::from(rustix::fs::fstat(file)?);
    if slot.looks_like(stamp) {
        return Ok(stamp);
    }
    if stamp.size != slot.size {
        file.set_len(slot.size)?;
    }
    if stamp.permissions() != file_mode(slot.executable) {
        rustix::fs::fchmod(file, Mode::from(file_mode(slot.executable)))?;
    }
    rustix::fs::futimens(file, &fixed_times())?;
    Ok(rustix::fs::fstat(file)?.into())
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

    /// Whether the slot is known to be sound, with no hashing.
    pub fn is_vouched_for(&self, slot: &Slot) -> bool {
        self.stat(slot)
            .is_some_and(|stamp| self.vouches_for(slot, stamp))
    }

    /// Whether it had no verified file when it was opened.
    pub fn was_empty(&self) -> bool {
        self.stamps.iter().next().is_none()
    }

    pub fn stamped_bytes(&self) -> u64 {
        self.stamps.iter().map(|(slot, _)| slot.size).sum()
    }

    pub fn stat(&self, slot: &Slot) -> Option<Stamp> {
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
        {
            if is_blank(&file) {
                return Condition::Absent;
            }
            if Digest::of_file(&file).is_ok_and(|digest| digest == slot.digest)
                && self.seal(slot, &file).is_ok()
            {
                return Condition::Sound;
            }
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

    /// Gives the slot a file that looks right from outside. Any content that it has stays.
    pub fn reserve(&self, slot: &Slot) -> Result<Stamp> {
        if let Some(stamp) = self.stat(slot)
            && slot.looks_like(stamp)
        {
            return Ok(stamp);
        }
        shape(slot, &self.open_to_write(slot)?).doing(|| self.writing())
    }

    fn open_to_write(&self, slot: &Slot) -> Result<File> {
        let name = slot.name();
        let mode = Mode::from(file_mode(slot.executable));
        let flags =
            OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = || rustix::fs::openat(&self.dir, &name, flags, mode);
        if let Ok(file) = open() {
            return Ok(file.into());
        }
        if self.stat(slot).is_some_and(|stamp| stamp.kind().is_file()) {
            rustix::fs::chmodat(&self.dir, &name, mode, AtFlags::empty())
                .doing(|| self.writing())?;
        } else {
            self.discard(slot)?;
        }
        Ok(open().doing(|| self.writing())?.into())
    }

    pub fn discard(&self, slot: &Slot) -> Result<()> {
        remove_folder(&self.store.path().join("files").join(slot.name()))
    }

    /// Whether some checkout has the slot's file.
    pub fn is_linked(&self, slot: &Slot) -> bool {
        rustix::fs::statat(&self.dir, slot.name(), AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|stat| stat.st_nlink > 1)
    }

    /// Writes all of a file's verified bytes. The caller holds the fetch lock.
    pub fn write_whole(&self, slot: &Slot, bytes: &[u8]) -> Result<()> {
        let file = self.open_to_write(slot)?;
        file.write_all_at(bytes, 0).doing(|| self.writing())?;
        self.seal(slot, &file)
    }

    /// Writes one verified segment into a reserved slot. The caller holds the fetch lock.
    pub fn write_segment(&self, slot: &Slot, bytes: &[u8], offset: u64) -> Result<()> {
        let file = self.open_to_write(slot)?;
        file.write_all_at(bytes, offset).doing(|| self.writing())?;
        // A test may look at the file's time while it is on its way.
        rustix::fs::futimens(&file, &fixed_times()).doing(|| self.writing())?;
        start_writeback(&file, offset..offset + bytes.len() as u64);
        Ok(())
    }

    pub fn writing(&self) -> String {
        format!("write to the file cache in {}", self.store.path().display())
    }

    pub fn copy(&self, from: &Slot, to: &Slot) -> Result<()> {
        let mut file = self.open_to_write(to)?;
        io::copy(&mut self.read(from)?, &mut file).doing(|| self.writing())?;
        self.seal(to, &file)
    }

    /// Vouches for a file whose bytes are all verified.
    pub fn seal(&self, slot: &Slot, file: &File) -> Result<()> {
        let stamp = shape(slot, file).doing(|| self.writing())?;
        self.fresh.lock().unwrap().insert(*slot, stamp);
        self.unsynced.lock().unwrap().push(slot.name());
        Ok(())
    }

    pub fn has_unsaved_stamps(&self) -> bool {
        !self.fresh.lock().unwrap().is_empty()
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
