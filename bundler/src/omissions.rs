//! What the packing machine had, so that a failure can name the paths that the bundle lacks.

use std::path::Path;

use bstr::ByteSlice;
use rockrun_registry::{Digest, Reader, Stored, codec::Format, scan_readable};

use crate::{Omissions, Result, stored, userland::system};

const TOP_FOLDERS: [&str; 3] = ["etc", "opt", "usr"];

/// A path with more names than this is known by its first ones.
const MAX_NAMES: usize = 4;

/// The beginnings of paths that nearly every program looks for, and does well without.
const OPTIONAL: [&str; 9] = [
    "etc/gai.conf",
    "etc/host.conf",
    "etc/ld.so.",
    "etc/local",
    "etc/resolv.conf",
    "usr/lib/locale",
    "usr/share/doc",
    "usr/share/locale",
    "usr/share/zoneinfo/UTC",
];

fn hash_of(path: &[u8]) -> u64 {
    u64::from_le_bytes(*Digest::of(path).0.first_chunk().expect("a hash is longer"))
}

impl Omissions {
    pub(crate) fn of_this_machine(base_has_system: bool) -> Result<Self> {
        let is_listed = |path: &[u8]| {
            let top = path.split_str("/").next().unwrap_or_default();
            TOP_FOLDERS.iter().any(|folder| folder.as_bytes() == top)
                && path.split_str("/").count() <= MAX_NAMES
                && !OPTIONAL.iter().any(|start| path.starts_with_str(start))
                && !(base_has_system && path.contains(&b'/') && system::has(path))
        };
        let found = scan_readable(Path::new("/"), Reader::Anyone, &is_listed)?;
        let mut hashes: Vec<u64> = found.iter().map(|(path, _)| hash_of(path)).collect();
        hashes.sort_unstable();
        Ok(Self { hashes })
    }

    /// As much of a path as is known to have been there. The path has no slash before it.
    pub fn find<'p>(&self, path: &'p [u8]) -> Option<&'p [u8]> {
        let end = path.find_iter("/").nth(MAX_NAMES - 1);
        let known = &path[..end.unwrap_or(path.len())];
        self.hashes.binary_search(&hash_of(known)).ok()?;
        Some(known)
    }
}

impl Stored for Omissions {
    const FORMAT: Format = stored::OMISSIONS;

    fn links(&self) -> Vec<Digest> {
        Vec::new()
    }

    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}
