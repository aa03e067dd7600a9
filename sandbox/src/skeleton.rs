//! Pins the order in which folders list their entries.
//!
//! That order follows each file system's own hash seed. An overlay lists names in the order of its
//! lowest layer, so under every tree goes a tmpfs of empty files with the same names.

use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt};

use bstr::ByteSlice;
use cap_std::fs::Dir;
use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_registry::{Tree, split_path};

/// The files and folders that lie directly in each folder.
type Listings<'a> = HashMap<&'a [u8], Vec<Listed<'a>>>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Listed<'a> {
    path: &'a [u8],
    is_folder: bool,
}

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

/// Fills the empty folder `root` so that an overlay on it lists every folder of `tree` by name.
pub(crate) fn build(root: &Dir, tree: &Tree, order: ListingOrder) -> io::Result<()> {
    let mut listings = Listings::default();
    for (folder, entries) in tree.folders() {
        listings
            .entry(folder)
            .or_default()
            .extend(entries.iter().map(|entry| Listed {
                path: entry.path.as_bytes(),
                is_folder: false,
            }));
        if !folder.is_empty() {
            listings
                .entry(split_path(folder).0)
                .or_default()
                .push(Listed {
                    path: folder,
                    is_folder: true,
                });
        }
    }
    for listing in listings.values_mut() {
        listing.sort_unstable();
        if order == ListingOrder::NewestFirst {
            listing.reverse();
        }
    }
    fill(root, b"", &listings)
}

fn fill(dir: &Dir, folder: &[u8], listings: &Listings) -> io::Result<()> {
    let name = |path| OsStr::from_bytes(split_path(path).1);
    let mut first_file = None;
    for &Listed { path, is_folder } in &listings[folder] {
        if is_folder {
            dir.create_dir(name(path))?;
        } else if let Some(first) = first_file {
            // A link costs less than an inode.
            dir.hard_link(first, dir, name(path))?;
        } else {
            dir.create(name(path))?;
            first_file = Some(name(path));
        }
    }
    listings[folder]
        .par_iter()
        .filter(|entry| entry.is_folder)
        .try_for_each(|entry| fill(&dir.open_dir(name(entry.path))?, entry.path, listings))
}
