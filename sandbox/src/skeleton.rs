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

/// Names in a folder, each with whether it is a folder.
type Listings<'a> = HashMap<&'a [u8], Vec<(&'a [u8], bool)>>;

/// Whether this tmpfs lists the newest entry first; kernels differ.
pub(crate) fn lists_newest_first(memory: &Dir) -> io::Result<bool> {
    memory.create_dir("order")?;
    ["order/old", "order/new"].iter().try_for_each(|name| memory.write(name, ""))?;
    Ok(memory.read_dir("order")?.next().transpose()?.is_some_and(|entry| entry.file_name() == "new"))
}

/// Fills the empty folder `root` so that an overlay on it lists every folder of `tree` by name.
pub(crate) fn build(root: &Dir, tree: &Tree, newest_first: bool) -> io::Result<()> {
    let mut listings = Listings::default();
    for (folder, entries) in tree.folders() {
        listings.entry(folder).or_default().extend(entries.iter().map(|entry| (entry.path.as_bytes(), false)));
        if !folder.is_empty() {
            listings.entry(split_path(folder).0).or_default().push((folder, true));
        }
    }
    for listing in listings.values_mut() {
        listing.sort_unstable();
        if newest_first {
            listing.reverse();
        }
    }
    fn fill(dir: &Dir, folder: &[u8], listings: &Listings) -> io::Result<()> {
        let name = |path| OsStr::from_bytes(split_path(path).1);
        let mut first_file = None;
        for &(path, is_folder) in &listings[folder] {
            match first_file {
                _ if is_folder => dir.create_dir(name(path))?,
                // A link costs less than an inode.
                Some(first) => dir.hard_link(first, dir, name(path))?,
                None => dir.create(first_file.insert(name(path))).map(drop)?,
            }
        }
        listings[folder]
            .par_iter()
            .filter(|entry| entry.1)
            .try_for_each(|(path, _)| fill(&dir.open_dir(name(path))?, path, listings))
    }
    fill(root, b"", &listings)
}
