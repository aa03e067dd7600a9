//! Stores a large folder that seldom changes. While it does not, its tree is not even listed again.

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::settled_before;
use crate::{
    Area, Digest, Progress, Result, Scanned, Store, positional::NoteFormat, stamp::Stamp,
    stored::Index,
};

const FORMAT: NoteFormat = NoteFormat {
    kind: *b"whol",
    version: 1,
};

/// A stored tree, and how much it holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Written {
    pub tree: Digest,
    pub files: u64,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Note {
    fingerprint: Digest,
    written: Written,
    /// The store's files that hold the tree, as they were.
    holders: Vec<(String, Stamp)>,
}

/// `None` if a file is too fresh for its stamp to prove anything.
fn fingerprint_of(items: &[(BString, Scanned)]) -> Option<Digest> {
    let settled = settled_before();
    let mut bytes = Vec::new();
    for (path, item) in items {
        bytes.extend_from_slice(path);
        bytes.push(0);
        match item {
            Scanned::File(file) => {
                let Stamp {
                    inode,
                    size,
                    mode,
                    mtime,
                    ctime,
                } = file.stamp;
                if ctime >= settled {
                    return None;
                }
                bytes.push(b'f');
                for number in [inode, size, mode.into(), mtime as u64, ctime as u64] {
                    bytes.extend(number.to_le_bytes());
                }
            }
            Scanned::Symlink(target) => bytes.extend([b"l", &target[..], b"\0"].concat()),
            Scanned::Folder => bytes.push(b'd'),
            Scanned::Special => bytes.push(b's'),
        }
    }
    Some(Digest::of(&bytes))
}

impl Store {
    /// As [`write_tree`](Self::write_tree), for what a scan found. The items go in the folder `at`.
    pub fn write_scanned(
        &self,
        source: &[u8],
        progress: &dyn Progress,
        at: &[u8],
        items: Vec<(BString, Scanned)>,
    ) -> Result<Written> {
        let name = format!(
            "sources/{}",
            Digest::of(&[b"whole\0", source, b"\0", at].concat())
        );
        let fingerprint = fingerprint_of(&items);
        if let Some(note) = self.read_note::<Note>(&name, FORMAT)
            && Some(note.fingerprint) == fingerprint
            && note
                .holders
                .iter()
                .all(|(path, stamp)| self.stamp_of(path) == Some(*stamp))
        {
            return Ok(note.written);
        }
        let (digest, tree) = self.write_tree(Some(source), progress, |writer| -> Result<()> {
            if at.is_empty() {
                return items
                    .into_iter()
                    .try_for_each(|(path, item)| writer.scanned(path, item));
            }
            writer.folder(at.into())?;
            items.into_iter().try_for_each(|(path, item)| {
                writer.scanned([at, b"/", &path].concat().into(), item)
            })
        })?;
        let (files, bytes) = tree.totals();
        let written = Written {
            tree: digest,
            files,
            bytes,
        };
        if let Some(fingerprint) = fingerprint
            && let Some(index) = Index::load(self.registry(), digest, &tree)?
            && let Some(holders) = self.holders_of(&index)
        {
            self.write_note(
                &name,
                FORMAT,
                &Note {
                    fingerprint,
                    written,
                    holders,
                },
            )?;
        }
        Ok(written)
    }

    fn stamp_of(&self, path: &str) -> Option<Stamp> {
        rustix::fs::stat(self.path().join(path))
            .ok()
            .map(Stamp::from)
    }

    fn holders_of(&self, index: &Index) -> Option<Vec<(String, Stamp)>> {
        let mut keys = vec![Area::Objects.key(index.tree), Area::Indexes.key(index.tree)];
        keys.extend(index.packs.iter().map(|&pack| Area::Packs.key(pack)));
        let mut holders = Vec::new();
        for key in keys {
            holders.push((key.to_string(), self.stamp_of(&key.to_string())?));
        }
        Some(holders)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{Fetcher, Silent, Tree, scan};

    #[test]
    fn a_change_or_a_lost_pack_is_noticed() {
        let scratch = tempfile::tempdir().unwrap();
        let store = Store::open(&scratch.path().join("store")).unwrap();
        let folder = scratch.path().join("folder");
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("file"), "one").unwrap();
        std::thread::sleep(super::super::TOO_FRESH);
        let write = || {
            store
                .write_scanned(b"s", &Silent, b"at", scan(&folder, &|_| true).unwrap())
                .unwrap()
        };
        let first = write();
        assert_eq!(write(), first);

        for pack in fs::read_dir(store.path().join(Area::Packs.name())).unwrap() {
            fs::remove_file(pack.unwrap().path()).unwrap();
        }
        assert_eq!(write(), first);
        let fetcher = Fetcher::local(&store, &Silent);
        let checkout = fetcher
            .checkout(&fetcher.get::<Tree>(first.tree).unwrap(), &[first.tree])
            .unwrap();
        assert_eq!(fs::read(checkout.join("at/file")).unwrap(), b"one");

        fs::write(folder.join("file"), "two").unwrap();
        assert_ne!(write().tree, first.tree);
    }
}
