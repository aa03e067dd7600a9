//! Reads files that never change without copying them.
#![expect(unsafe_code, reason = "mapping a file")]

use std::{fs::File, io};

use bytes::Bytes;

/// Only for packs and cached files.
pub(crate) fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: rockrun replaces these files and never rewrites them, and nothing read through the
    // map is used before it has been checked against a hash.
    unsafe { memmap2::Mmap::map(file) }.map(Bytes::from_owner)
}
