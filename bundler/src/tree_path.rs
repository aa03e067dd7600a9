//! Paths in a tree. They are bytes, have no slash at either end, and the root's is empty.

use bstr::BString;
use rockrun_registry::split_path;

/// Joins two paths, either of which may be empty.
pub(crate) fn join(folder: &[u8], path: &[u8]) -> BString {
    if folder.is_empty() || path.is_empty() {
        [folder, path].concat().into()
    } else {
        [folder, b"/", path].concat().into()
    }
}

pub(crate) fn parent(path: &[u8]) -> &[u8] {
    split_path(path).0
}

pub(crate) fn file_name(path: &[u8]) -> &[u8] {
    split_path(path).1
}

/// Whether a path is relative, not empty, and made of nothing but names.
pub(crate) fn is_plain(path: &str) -> bool {
    path.split('/').all(|name| !matches!(name, "" | "." | ".."))
}
