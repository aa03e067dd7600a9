//! Keeps Python's cached bytecode valid in a tree, in which every file has the same time.
//!
//! A `.pyc` file starts with the time of its source, and Python compiles the source again if that
//! differs.

use bstr::{BString, ByteSlice};

use crate::{FIXED_MTIME, Scanned, split_path, tree::path_order};

/// Has each `.pyc` file that is valid on disk read as if its source had the fixed time. `found` is
/// what [`scan`](crate::scan) returned.
pub fn redate_bytecode(found: &mut [(BString, Scanned)]) {
    for position in 0..found.len() {
        let Some(source_path) = source_of(&found[position].0) else {
            continue;
        };
        let Ok(at) = found.binary_search_by(|(path, _)| path_order(path, &source_path)) else {
            continue;
        };
        let Scanned::File(source) = &found[at].1 else {
            continue;
        };
        let source = source.stamp;
        if let Scanned::File(bytecode) = &mut found[position].1 {
            bytecode.source_time = Some(source.mtime.div_euclid(1_000_000_000) as u32);
            // What is read of it now depends on its source too.
            bytecode.stamp.ctime = bytecode.stamp.ctime.max(source.ctime);
        }
    }
}

fn source_of(path: &[u8]) -> Option<Vec<u8>> {
    let (folder, name) = split_path(path.strip_suffix(b".pyc")?);
    let (module, tag) = name.split_once_str(".")?;
    // pytest trusts the paths in its own bytecode, and those are of this machine.
    if tag.contains_str("pytest") {
        return None;
    }
    Some([folder.strip_suffix(b"__pycache__")?, module, b".py"].concat())
}

/// `start` is the beginning of a `.pyc` file: its magic number, its flags, and then the time.
pub(crate) fn redate(start: &mut [u8], source_time: u32) {
    let goes_by_time = start.get(4..8) == Some(&[0; 4]);
    if goes_by_time
        && let Some(time) = start.get_mut(8..12)
        && *time == source_time.to_le_bytes()
    {
        time.copy_from_slice(&(FIXED_MTIME as u32).to_le_bytes());
    }
}
