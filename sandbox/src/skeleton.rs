//! Pins the order in which folders list their entries.
//!
//! That order follows each file system's own hash seed. An overlay lists names in the order of its
//! lowest layer, so under every tree goes a tmpfs of empty files with the same names.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use cap_std::fs::Dir;
use foldhash::HashSet;
use rockrun_registry::{Checkout, Node, split_path};

/// The order in which a tmpfs lists a folder. Kernels differ in this.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ListingOrder {
    OldestFirst,
    NewestFirst,
}

pub(crate) fn listing_order(memory: &Dir) -> io::Result<ListingOrder> {
    memory.create_dir("order")?;
    memory.write("order/old", "")?;
    memory.write("order/new", "")?;
    match memory.read_dir("order")?.next().transpose()? {
        Some(first) if first.file_name() == "new" => Ok(ListingOrder::NewestFirst),
        _ => Ok(ListingOrder::OldestFirst),
    }
}

/// The lowest layer under one checkout. Like that, it gets each folder when it is first needed.
pub(crate) struct Skeleton {
    pub checkout: Arc<Checkout>,
    /// Where the run's namespaces have it.
    pub path: PathBuf,
    root: Dir,
    order: ListingOrder,
    filled: Mutex<HashSet<Vec<u8>>>,
}

impl Skeleton {
    pub fn new(checkout: Arc<Checkout>, path: PathBuf, root: Dir, order: ListingOrder) -> Self {
        Self {
            checkout,
            path,
            root,
            order,
            filled: Mutex::default(),
        }
    }

    /// Fills the folders on the way to `path`, and `path` too if it is one.
    pub fn lay_out(&self, path: &[u8]) -> io::Result<()> {
        self.checkout
            .tree
            .folders_to(path)
            .try_for_each(|folder| self.fill(folder))
    }

    pub fn lay_out_under(&self, path: &[u8]) -> io::Result<()> {
        self.lay_out(path)?;
        for (child, node) in self.checkout.tree.children(path) {
            if *node == Node::Folder {
                self.lay_out_under(child)?;
            }
        }
        Ok(())
    }

    /// Makes an overlay list the folder by name.
    fn fill(&self, folder: &[u8]) -> io::Result<()> {
        let mut filled = self.filled.lock().unwrap();
        if filled.contains(folder) {
            return Ok(());
        }
        let mut children = self.checkout.tree.children(folder);
        if self.order == ListingOrder::NewestFirst {
            children.reverse();
        }
        let dir = self
            .root
            .open_dir(Path::new(".").join(OsStr::from_bytes(folder)))?;
        let mut first_file = None;
        for (path, node) in children {
            let name = OsStr::from_bytes(split_path(path).1);
            if *node == Node::Folder {
                dir.create_dir(name)?;
            } else if let Some(first) = first_file {
                // A link costs less than an inode.
                dir.hard_link(first, &dir, name)?;
            } else {
                dir.create(name)?;
                first_file = Some(name);
            }
        }
        filled.insert(folder.to_vec());
        Ok(())
    }
}
