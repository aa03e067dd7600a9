//! A folder's content, without owners or times.

use std::cmp::Ordering;

use bstr::{BStr, BString, ByteSlice};
use rayon::prelude::*;

use crate::{
    Digest, Error, Result, Stored,
    codec::Format,
    stored::{self, Node, Tree, TreeEntry},
};

/// Limits that keep a tree usable on every Linux file system.
const MAX_PATH: usize = 3072;
const MAX_NAME: usize = 255;
pub(crate) const MAX_DEPTH: usize = 128;
const MAX_FILE: u64 = 1 << 40;
const MAX_SYMLINK_TARGET: usize = 4095;

/// The most symlinks that are followed in one path, as on Linux.
const MAX_SYMLINKS: usize = 40;

impl TreeEntry {
    /// The digest and size of a regular file.
    pub fn file(&self) -> Option<(Digest, u64)> {
        match self.node {
            Node::File { digest, size, .. } => Some((digest, size)),
            _ => None,
        }
    }
}

/// Two layers that disagree on a path.
#[derive(Debug, PartialEq, Eq)]
pub struct Conflict {
    pub path: BString,
    pub layers: (usize, usize),
}

/// One path that differs between two trees.
#[derive(Debug, PartialEq, Eq)]
pub struct Change<'a> {
    pub path: &'a BStr,
    pub before: Option<&'a Node>,
    pub after: Option<&'a Node>,
}

pub(crate) fn path_order(a: &[u8], b: &[u8]) -> Ordering {
    // Paths that are compared mostly begin alike, so that part is passed over a word at a time.
    let words = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    let alike = 8 * words.take_while(|(x, y)| x == y).count();
    let rank = |byte: u8| if byte == b'/' { 0 } else { byte };
    match a[alike..].iter().zip(&b[alike..]).find(|(x, y)| x != y) {
        Some((&x, &y)) => rank(x).cmp(&rank(y)),
        None => a.len().cmp(&b.len()),
    }
}

/// A path's folder and its last name. The root's path is empty.
pub fn split_path(path: &[u8]) -> (&[u8], &[u8]) {
    path.rfind_byte(b'/')
        .map_or((b"", path), |at| (&path[..at], &path[at + 1..]))
}

fn is_inside(path: &[u8], folder: &[u8]) -> bool {
    path.strip_prefix(folder)
        .is_some_and(|rest| rest.starts_with(b"/"))
}

pub(crate) fn check_path(path: &[u8]) -> Result<(), String> {
    let names = || path.split(|&byte| byte == b'/');
    let why = if path.contains(&0) || names().any(|name| matches!(name, b"" | b"." | b"..")) {
        "is not a plain relative path".to_owned()
    } else if path.len() > MAX_PATH
        || (path.len() > MAX_NAME && names().any(|name| name.len() > MAX_NAME))
    {
        format!("is too long (the limits are {MAX_PATH} bytes, and {MAX_NAME} for one name)")
    } else if path.len() > MAX_DEPTH && names().count() > MAX_DEPTH {
        format!("is more than {MAX_DEPTH} folders deep")
    } else {
        return Ok(());
    };
    Err(format!("{:?} {why}", path.as_bstr()))
}

impl Tree {
    /// Sorts `entries`, and drops the folders that other entries imply.
    pub fn new(entries: Vec<TreeEntry>) -> Result<Self> {
        let layered = entries.into_iter().map(|entry| (entry, 0)).collect();
        let tree = Self::combine(layered).map_err(|conflict| {
            Error::Invalid(format!(
                "{:?} is given twice: as a file or a link, and as something else",
                conflict.path
            ))
        })?;
        tree.validate().map_err(Error::Invalid)?;
        Ok(tree)
    }

    /// Lays trees over one another. They may share a path only if they agree on it.
    pub fn merge<'a>(layers: impl IntoIterator<Item = &'a Tree>) -> Result<Self, Conflict> {
        let numbered = layers.into_iter().enumerate();
        Self::combine(
            numbered
                .flat_map(|(at, tree)| tree.entries.iter().map(move |entry| (entry.clone(), at)))
                .collect(),
        )
    }

    fn combine(mut layered: Vec<(TreeEntry, usize)>) -> Result<Self, Conflict> {
        layered.par_sort_by(|a, b| path_order(&a.0.path, &b.0.path));
        let mut entries = Vec::<TreeEntry>::with_capacity(layered.len());
        let mut last_layer = 0;
        for (entry, layer) in layered {
            if let Some(last) = entries.last() {
                let inside = is_inside(&entry.path, &last.path);
                if *last == entry {
                    continue;
                } else if inside && last.node == Node::Folder {
                    entries.pop();
                } else if inside || last.path == entry.path {
                    let layers = (last_layer.min(layer), last_layer.max(layer));
                    return Err(Conflict {
                        path: last.path.clone(),
                        layers,
                    });
                }
            }
            entries.push(entry);
            last_layer = layer;
        }
        Ok(Self { entries })
    }

    pub fn entries(&self) -> &[TreeEntry] {
        &self.entries
    }

    pub fn position(&self, path: &[u8]) -> Option<usize> {
        self.entries
            .binary_search_by(|entry| path_order(&entry.path, path))
            .ok()
    }

    pub fn get(&self, path: &[u8]) -> Option<&Node> {
        self.position(path).map(|at| &self.entries[at].node)
    }

    /// All that lies in a folder, at any depth. The empty path is the root.
    pub fn under(&self, folder: &[u8]) -> &[TreeEntry] {
        let rest = &self.entries[self
            .entries
            .partition_point(|entry| path_order(&entry.path, folder).is_le())..];
        &rest[..rest.partition_point(|entry| folder.is_empty() || is_inside(&entry.path, folder))]
    }

    /// Whether `path` is a folder, listed or implied.
    pub fn has_folder(&self, path: &[u8]) -> bool {
        path.is_empty() || !self.under(path).is_empty() || self.get(path) == Some(&Node::Folder)
    }

    /// Follows symlinks inside the tree, as if it were the root folder. `None` if nothing is there.
    pub fn resolve(&self, path: &[u8]) -> Option<BString> {
        let mut done: Vec<&[u8]> = Vec::new();
        let mut todo: Vec<&[u8]> = path.rsplit_str("/").collect();
        let mut links = 0;
        while let Some(name) = todo.pop() {
            match name {
                b"" | b"." => continue,
                b".." => {
                    done.pop()?;
                    continue;
                }
                _ => done.push(name),
            }
            if let Some(Node::Symlink(target)) = self.get(&done.join(&b'/')) {
                links += 1;
                if links > MAX_SYMLINKS {
                    return None;
                }
                if target.starts_with(b"/") {
                    done.clear();
                } else {
                    done.pop();
                }
                todo.extend(target.rsplit_str("/"));
            }
        }
        let path = done.join(&b'/');
        if self.get(&path).is_some() || self.has_folder(&path) {
            Some(path.into())
        } else {
            None
        }
    }

    /// The number of regular files, and their total size.
    pub fn totals(&self) -> (u64, u64) {
        let mut files = 0;
        let mut bytes = 0;
        for (_, size) in self.entries.iter().filter_map(TreeEntry::file) {
            files += 1;
            bytes += size;
        }
        (files, bytes)
    }

    /// The path and node of each thing that lies directly in a folder, in order.
    pub fn children(&self, folder: &[u8]) -> Vec<(&BStr, &Node)> {
        let name_start = if folder.is_empty() {
            0
        } else {
            folder.len() + 1
        };
        let mut children = Vec::new();
        let mut rest = self.under(folder);
        while let Some(first) = rest.first() {
            match first.path[name_start..].find_byte(b'/') {
                Some(name_len) => {
                    let path = &first.path[..name_start + name_len];
                    children.push((path.as_bstr(), &Node::Folder));
                    rest = &rest[rest.partition_point(|entry| is_inside(&entry.path, path))..];
                }
                None => {
                    children.push((first.path.as_bstr(), &first.node));
                    rest = &rest[1..];
                }
            }
        }
        children
    }

    /// The folders that lead to `path`, from the root on. It is the last if it is a folder itself.
    pub fn folders_to<'p>(&self, path: &'p [u8]) -> impl Iterator<Item = &'p [u8]> {
        let ends = [0]
            .into_iter()
            .chain(path.find_iter("/"))
            .chain((!path.is_empty()).then_some(path.len()));
        ends.map(|end| &path[..end])
            .take_while(|folder| self.has_folder(folder))
    }

    pub fn diff<'a>(&'a self, after: &'a Tree) -> Vec<Change<'a>> {
        let mut changes = Vec::new();
        for entry in &self.entries {
            let node = after.get(&entry.path);
            if node != Some(&entry.node) {
                changes.push(Change {
                    path: entry.path.as_bstr(),
                    before: Some(&entry.node),
                    after: node,
                });
            }
        }
        for entry in &after.entries {
            if self.get(&entry.path).is_none() {
                changes.push(Change {
                    path: entry.path.as_bstr(),
                    before: None,
                    after: Some(&entry.node),
                });
            }
        }
        changes.sort_by(|a, b| path_order(a.path, b.path));
        changes
    }
}

impl Stored for Tree {
    const FORMAT: Format = stored::TREE;

    fn links(&self) -> Vec<Digest> {
        Vec::new()
    }

    fn validate(&self) -> Result<(), String> {
        let mut sizes =
            foldhash::HashMap::with_capacity_and_hasher(self.entries.len(), Default::default());
        for entry in &self.entries {
            check_path(&entry.path)?;
            match &entry.node {
                Node::File { digest, size, .. } => {
                    if *size > MAX_FILE {
                        return Err(format!("{:?} is over 1 TiB", entry.path));
                    }
                    let first_size = *sizes.entry(digest).or_insert(size);
                    if first_size != size || (*size == 0 && *digest != Digest::of(b"")) {
                        return Err(format!("the size of {:?} contradicts its hash", entry.path));
                    }
                }
                Node::Symlink(target)
                    if target.is_empty()
                        || target.len() > MAX_SYMLINK_TARGET
                        || target.contains(&0) =>
                {
                    return Err(format!(
                        "the symlink {:?} has an impossible target",
                        entry.path
                    ));
                }
                _ => {}
            }
        }
        for [earlier, later] in self.entries.array_windows() {
            if path_order(&earlier.path, &later.path).is_ge()
                || is_inside(&later.path, &earlier.path)
            {
                return Err(format!("{:?} cannot follow {:?}", later.path, earlier.path));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Object;

    fn file(path: &str, content: &str) -> TreeEntry {
        let node = Node::File {
            digest: Digest::of(content.as_bytes()),
            size: content.len() as u64,
            executable: false,
        };
        TreeEntry {
            path: path.into(),
            node,
        }
    }

    fn link(path: &str, target: &str) -> TreeEntry {
        TreeEntry {
            path: path.into(),
            node: Node::Symlink(target.into()),
        }
    }

    fn folder(path: &str) -> TreeEntry {
        TreeEntry {
            path: path.into(),
            node: Node::Folder,
        }
    }

    #[test]
    fn order_and_implied_folders_do_not_change_the_tree() {
        let mut entries = vec![
            file("a/b", "1"),
            file("a.b", "2"),
            folder("a"),
            folder("e/f"),
            file("a/c/d", "3"),
        ];
        let expected = Tree::new(entries.clone()).unwrap();
        let paths: Vec<_> = expected
            .entries()
            .iter()
            .map(|entry| entry.path.to_string())
            .collect();
        assert_eq!(paths, ["a/b", "a/c/d", "a.b", "e/f"]);
        let names = |folder: &str| {
            let children = expected.children(folder.as_bytes());
            Vec::from_iter(children.iter().map(|(path, _)| path.to_string()))
        };
        assert_eq!(names(""), ["a", "a.b", "e"]);
        assert_eq!(names("a"), ["a/b", "a/c"]);
        assert_eq!(names("e"), ["e/f"]);
        let folders = Vec::from_iter(expected.folders_to(b"a/c/d/x"));
        assert_eq!(folders, ["", "a", "a/c"].map(str::as_bytes));
        for seed in 0..20 {
            fastrand::Rng::with_seed(seed).shuffle(&mut entries);
            assert_eq!(Tree::new(entries.clone()).unwrap(), expected);
        }
    }

    #[test]
    fn stored_trees_that_could_escape_do_not_decode() {
        let hostile = [
            vec![file("../x", "")],
            vec![file("/etc/x", "")],
            vec![file("a/../../x", "")],
            vec![link("a", "/etc"), file("a/passwd", "")],
            vec![link("a", "/etc"), file("a.b", ""), file("a/passwd", "")],
            vec![link("a", "/etc/passwd"), file("a", "")],
        ];
        for entries in hostile {
            let object = Object::encode(&Tree { entries }).unwrap();
            assert!(matches!(
                object.decode::<Tree>(),
                Err(Error::Corrupt { .. })
            ));
        }
    }

    #[test]
    fn merging_names_both_layers_of_a_conflict() {
        let tree = |entries| Tree::new(entries).unwrap();
        let layers = [
            tree(vec![file("x", "1")]),
            tree(vec![file("x", "1"), file("y/z", "")]),
            tree(vec![link("y", "x")]),
        ];
        assert_eq!(Tree::merge(&layers[..2]).unwrap(), layers[1]);
        assert_eq!(
            Tree::merge(&layers),
            Err(Conflict {
                path: "y".into(),
                layers: (1, 2)
            })
        );
    }

    #[test]
    fn resolving_follows_links_and_stays_inside() {
        let entries = vec![
            file("usr/lib/a.1", ""),
            link("usr/lib/a", "a.1"),
            link("lib", "/usr/lib"),
            link("o", "o"),
        ];
        let tree = Tree::new(entries).unwrap();
        assert_eq!(tree.resolve(b"lib/../lib/a").unwrap(), "usr/lib/a.1");
        assert_eq!(tree.resolve(b"./lib").unwrap(), "usr/lib");
        assert_eq!(
            [b"o".as_slice(), b"../lib", b"lib/b"].map(|path| tree.resolve(path)),
            [None, None, None]
        );
    }
}
