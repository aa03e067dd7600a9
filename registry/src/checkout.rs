//! A tree as a folder of hard links into the cache.
//!
//! Each command checks and completes a folder when it first needs that one, so the cost of a start
//! does not grow with the tree. A link may lead to a placeholder; see [`Supplier`](crate::Supplier).

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use bstr::ByteSlice;
use cap_std::{ambient_authority, fs::Dir};
use foldhash::HashSet;
use rayon::prelude::*;
use rockrun_base::disk::{fixed_times, remove_folder};
use rustix::fs::{AtFlags, Mode, OFlags};

use crate::{
    Digest, IoResultExt, Node, Result, Store, Tree,
    cache::Cache,
    origin::Origin,
    slot::{Slot, file_mode},
    split_path,
    stamp::Stamp,
    sweep::Sweep,
};

/// Beside each checkout, a file with this ending lists the stored trees that it is made of.
pub(crate) const LAYERS: &str = "layers";

const FOLDER_MODE: u32 = 0o755;

/// A tree on disk. Nothing may write there, or use a part that has not been supplied.
pub struct Checkout {
    pub tree: Tree,
    pub path: PathBuf,
    root: Dir,
    /// For each of the tree's entries, its slot, and the inode that it had when it was laid out.
    pub(crate) slots: Vec<Option<Slot>>,
    inodes: Vec<AtomicU64>,
    laid_out: Mutex<HashSet<Vec<u8>>>,
    pub(crate) origin: Mutex<Origin>,
    pub(crate) sweep: Mutex<Sweep>,
}

fn os_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(if path.is_empty() { b"." } else { path }))
}

fn stat(dir: &Dir, name: &Path) -> Option<Stamp> {
    rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)
        .ok()
        .map(Stamp::from)
}

impl Checkout {
    /// `tree` is made of the stored trees `layers`. The caller holds the cache lock.
    pub(crate) fn open(store: &Store, tree: Tree, layers: &[Digest]) -> Result<Self> {
        let list: String = layers.iter().map(|layer| format!("{layer}\n")).collect();
        let name = match layers {
            [only] => *only,
            _ => Digest::of(list.as_bytes()),
        };
        let path = store.path().join("trees").join(name.to_string());
        let building = || format!("build {}", path.display());
        if !fs::read(path.with_extension(LAYERS)).is_ok_and(|found| found == list.as_bytes()) {
            fs::write(path.with_extension(LAYERS), list).doing(building)?;
        }
        if !path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            remove_folder(&path)?;
            fs::create_dir(&path).doing(building)?;
        }
        let slots = Slot::of(&tree);
        Ok(Self {
            root: Dir::open_ambient_dir(&path, ambient_authority()).doing(building)?,
            inodes: slots.iter().map(|_| AtomicU64::new(0)).collect(),
            slots,
            tree,
            path,
            laid_out: Mutex::default(),
            origin: Mutex::new(Origin::new(layers)),
            sweep: Mutex::default(),
        })
    }

    /// Where a path of the tree lies on this host.
    pub fn locate(&self, path: &[u8]) -> PathBuf {
        self.path.join(OsStr::from_bytes(path))
    }

    pub(crate) fn is_laid_out(&self, folder: &[u8]) -> bool {
        self.laid_out.lock().unwrap().contains(folder)
    }

    pub(crate) fn inode(&self, position: usize) -> u64 {
        self.inodes[position].load(Ordering::Relaxed)
    }

    /// Does [`lay_out`](Self::lay_out) for a folder and all below it.
    pub(crate) fn lay_out_under(&self, cache: &Cache, folder: &[u8]) -> Result<()> {
        self.lay_out(cache, folder)?;
        let mut children = self.tree.children(folder);
        children.retain(|(_, node)| **node == Node::Folder);
        children
            .par_iter()
            .try_for_each(|(path, _)| self.lay_out_under(cache, path))
    }

    /// Makes a folder hold exactly its names, each with the right kind, size and mode. Its parent
    /// has been laid out, and the caller holds the cache lock.
    pub(crate) fn lay_out(&self, cache: &Cache, folder: &[u8]) -> Result<()> {
        if self.is_laid_out(folder) {
            return Ok(());
        }
        let building = || format!("build {}", self.locate(folder).display());
        let own = os_path(folder);
        if stat(&self.root, own).is_some_and(|stamp| stamp.permissions() != FOLDER_MODE) {
            rustix::fs::chmodat(&self.root, own, Mode::from(FOLDER_MODE), AtFlags::empty())
                .doing(building)?;
        }
        let dir = self.root.open_dir(own).doing(building)?;
        let mut unexpected = HashSet::default();
        for entry in dir.entries().doing(building)? {
            unexpected.insert(entry.doing(building)?.file_name());
        }
        for (path, node) in self.tree.children(folder) {
            let name = os_path(split_path(path).1);
            if unexpected.remove(name.as_os_str()) {
                if self.keep(cache, &dir, path, node)? {
                    continue;
                }
                remove_folder(&self.locate(path))?;
            }
            self.place(cache, &dir, path, node)?;
        }
        for name in unexpected {
            remove_folder(&self.locate(folder).join(name))?;
        }
        if !stat(&self.root, own).is_some_and(|stamp| stamp.has_fixed_time()) {
            rustix::fs::utimensat(&dir, ".", &fixed_times(), AtFlags::empty()).doing(building)?;
        }
        self.laid_out.lock().unwrap().insert(folder.to_vec());
        Ok(())
    }

    /// The position and slot of a file that is not empty.
    pub(crate) fn slot_at(&self, path: &[u8]) -> Option<(usize, Slot)> {
        let position = self.tree.position(path)?;
        Some((position, self.slots[position]?))
    }

    /// Whether what lies at `path` can stay.
    fn keep(&self, cache: &Cache, dir: &Dir, path: &[u8], node: &Node) -> Result<bool> {
        let name = os_path(split_path(path).1);
        let Some(stamp) = stat(dir, name) else {
            return Ok(false);
        };
        if let Some((position, slot)) = self.slot_at(path) {
            self.inodes[position].store(stamp.inode, Ordering::Relaxed);
            return Ok(cache.reserve(&slot)?.inode == stamp.inode);
        }
        Ok(match node {
            Node::Folder => stamp.kind().is_dir(),
            Node::Symlink(target) => dir
                .read_link_contents(name)
                .is_ok_and(|found| found.as_os_str().as_bytes() == target.as_bytes()),
            Node::File { executable, .. } => {
                stamp.kind().is_file()
                    && stamp.size == 0
                    && stamp.permissions() == file_mode(*executable)
            }
        })
    }

    fn place(&self, cache: &Cache, dir: &Dir, path: &[u8], node: &Node) -> Result<()> {
        let building = || format!("build {}", self.locate(path).display());
        let name = os_path(split_path(path).1);
        if let Some((position, slot)) = self.slot_at(path) {
            self.inodes[position].store(cache.reserve(&slot)?.inode, Ordering::Relaxed);
            let link = || cache.dir.hard_link(slot.name(), dir, name);
            return cache.relinking([slot].into_iter(), link).doing(building);
        }
        match node {
            Node::Folder => dir.create_dir(name).doing(building)?,
            Node::Symlink(target) => dir
                .symlink_contents(os_path(target), name)
                .doing(building)?,
            Node::File { executable, .. } => {
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = rustix::fs::openat(dir, name, flags, Mode::RUSR).doing(building)?;
                rustix::fs::fchmod(file, Mode::from(file_mode(*executable))).doing(building)?;
            }
        }
        rustix::fs::utimensat(dir, name, &fixed_times(), AtFlags::SYMLINK_NOFOLLOW).doing(building)
    }
}
