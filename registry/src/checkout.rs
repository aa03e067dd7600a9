//! A tree as a folder of hard links into the cache, built once and checked before every use.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::{BStr, ByteSlice};
use cap_std::{ambient_authority, fs::Dir};
use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_base::disk::{FIXED_MTIME, fixed_times, remove_folder};
use rustix::fs::{AtFlags, Mode, OFlags};

use crate::{
    Digest, Error, Fetcher, IoResultExt, Node, Object, Result, Store, Tree, TreeEntry,
    cache::{Cache, file_mode},
    slot::Slot,
    split_path,
    stamp::Stamp,
};

/// Beside each checkout, a file with this ending lists the stored trees that it is made of.
pub(crate) const LAYERS: &str = "layers";

/// A tree, with the cache slot of each file.
struct Layout<'a> {
    folders: Vec<(&'a BStr, Vec<&'a TreeEntry>)>,
    entries: &'a [TreeEntry],
    slots: Vec<Option<Slot>>,
}

fn os_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(if path.is_empty() { b"." } else { path }))
}

impl Fetcher<'_> {
    /// A folder that holds exactly `tree`, every byte verified. `tree` is made of the stored trees
    /// `layers`, from which whatever is missing or damaged is fetched. Nothing may write there.
    pub fn checkout(&self, tree: &Tree, layers: &[Digest]) -> Result<PathBuf> {
        let name = match layers {
            [only] => *only,
            _ => Object::encode(tree)?.digest(),
        };
        let path = self.store.path().join("trees").join(name.to_string());
        let lay_out = || Layout {
            folders: tree.folders(),
            entries: tree.entries(),
            slots: Slot::of(tree),
        };
        let (layout, cache) = rayon::join(lay_out, || Cache::open(self.store));
        if layout.is_at(&path, &cache?) {
            return Ok(path);
        }
        self.fill(layers, layout.file_slots().collect())?;

        let _lock = self.store.lock("cache")?;
        let cache = Cache::open(self.store)?;
        if let Some(slot) = cache.unsound(layout.file_slots()).first() {
            return Err(Error::corrupt(
                format!("the cached file {}", slot.digest),
                "it changed as soon as it was written",
            ));
        }
        if !layout.is_at(&path, &cache) {
            layout.replace(&path, layers, self.store, &cache)?;
        }
        cache.save(|_| true)?;
        Ok(path)
    }
}

impl Layout<'_> {
    fn file_slots(&self) -> impl Iterator<Item = Slot> {
        self.slots.iter().flatten().copied()
    }

    /// Builds the checkout in a scratch folder, and moves it to `path` in place of what is there.
    fn replace(&self, path: &Path, layers: &[Digest], store: &Store, cache: &Cache) -> Result<()> {
        let building = || format!("build {}", path.display());
        let scratch = store.scratch("tmp")?;
        if path.symlink_metadata().is_ok() {
            let old = scratch.path().join("old");
            fs::rename(path, &old).doing(building)?;
            cache.relinking(self.file_slots(), || remove_folder(&old))?;
        }
        let list: String = layers.iter().map(|layer| format!("{layer}\n")).collect();
        fs::write(path.with_extension(LAYERS), list).doing(building)?;
        let new = scratch.path().join("new");
        self.build(&new, cache).doing(building)?;
        fs::rename(&new, path).doing(building)?;
        scratch.remove()
    }

    fn slot(&self, entry: &TreeEntry) -> Slot {
        self.entries
            .element_offset(entry)
            .and_then(|at| self.slots[at])
            .expect("it is a file of the tree, and not empty")
    }

    /// Whether `path` holds these entries and no others, each file still as it was when hashed.
    fn is_at(&self, path: &Path, cache: &Cache) -> bool {
        let Ok(root) = Dir::open_ambient_dir(path, ambient_authority()) else {
            return false;
        };
        let mut subfolders = HashMap::<&[u8], usize>::default();
        for (folder, _) in &self.folders[1..] {
            *subfolders.entry(split_path(folder).0).or_default() += 1;
        }
        let check = |folder: &BStr, entries: &[&TreeEntry]| -> io::Result<bool> {
            let own = Stamp::from(rustix::fs::statat(
                &root,
                os_path(folder),
                AtFlags::SYMLINK_NOFOLLOW,
            )?);
            let dir = root.open_dir(os_path(folder))?;
            let expected = entries.len() + subfolders.get(folder.as_bytes()).unwrap_or(&0);
            Ok(own.kind().is_dir()
                && own.mode & 0o7777 == 0o755
                && own.mtime == FIXED_MTIME * 1_000_000_000
                && dir.entries()?.count() == expected
                && entries
                    .iter()
                    .all(|entry| self.holds(&dir, entry, cache).unwrap_or(false)))
        };
        self.folders
            .par_iter()
            .all(|(folder, entries)| check(folder, entries).unwrap_or(false))
    }

    fn holds(&self, dir: &Dir, entry: &TreeEntry, cache: &Cache) -> io::Result<bool> {
        let name = os_path(split_path(&entry.path).1);
        let stamp = Stamp::from(rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?);
        Ok(match &entry.node {
            Node::Symlink(target) => {
                dir.read_link_contents(name)?.as_os_str().as_bytes() == target.as_bytes()
            }
            Node::File {
                size: 0,
                executable,
                ..
            } => {
                stamp.kind().is_file()
                    && stamp.size == 0
                    && stamp.mode & 0o7777 == file_mode(*executable)
            }
            _ => cache.vouches_for(&self.slot(entry), stamp),
        })
    }

    fn build(&self, path: &Path, cache: &Cache) -> io::Result<()> {
        fs::create_dir(path)?;
        let root = Dir::open_ambient_dir(path, ambient_authority())?;
        for (folder, _) in &self.folders[1..] {
            root.create_dir(os_path(folder))?;
        }
        self.folders.par_iter().try_for_each(|(folder, entries)| {
            let dir = root.open_dir(os_path(folder))?;
            for entry in entries {
                self.place(&dir, entry, cache)?;
            }
            rustix::fs::chmodat(&dir, ".", Mode::from(0o755), AtFlags::empty())?;
            Ok(rustix::fs::utimensat(
                &dir,
                ".",
                &fixed_times(),
                AtFlags::empty(),
            )?)
        })
    }

    fn place(&self, dir: &Dir, entry: &TreeEntry, cache: &Cache) -> io::Result<()> {
        let name = os_path(split_path(&entry.path).1);
        match &entry.node {
            Node::Symlink(target) => dir.symlink_contents(os_path(target), name)?,
            Node::File {
                size: 0,
                executable,
                ..
            } => {
                let file = rustix::fs::openat(
                    dir,
                    name,
                    OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                    Mode::RUSR,
                )?;
                rustix::fs::fchmod(file, Mode::from(file_mode(*executable)))?;
            }
            _ => {
                let slot = self.slot(entry);
                return cache.relinking([slot].into_iter(), || {
                    cache.dir.hard_link(slot.name(), dir, name)
                });
            }
        }
        Ok(rustix::fs::utimensat(
            dir,
            name,
            &fixed_times(),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }
}
