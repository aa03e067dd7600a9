//! Reads files that never change without copying them.
#![expect(unsafe_code, reason = "mapping a file")]

use std::{fs::File, io};

use bytes::Bytes;

/// Only for packs and cached files.
pub fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: rockrun never changes or truncates the bytes that such a file has. It replaces the
    // file, and assembles a large one under a name that is not mapped. Nothing read through the
    // map is used before it has been checked against a hash.
    unsafe { memmap2::Mmap::map(file) }.map(Bytes::from_owner)
}
