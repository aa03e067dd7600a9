//! The entries that a writer was given, and how they become a tree once their files are hashed.

use bstr::BString;
use foldhash::{HashMap, HashSet};

use super::encode::{Encoded, Encoder, HashedPiece, Member};
use crate::{
    Digest, Node, Result, Store, Tree, TreeEntry,
    index::join_chains,
    stamp::Stamp,
    stored::{Content, Frame},
};

#[derive(Default)]
pub(super) struct Listing {
    /// The files by number, which is their order of arrival.
    pub files: Vec<ListedFile>,
    pub entries: HashMap<BString, Listed>,
}

#[derive(Clone, Copy)]
pub(super) struct ListedFile {
    pub size: u64,
    pub executable: bool,
    /// A file that came from a stream has no stamp.
    pub stamp: Option<Stamp>,
}

#[derive(Clone)]
pub(super) enum Listed {
    File { number: u32 },
    Other(Node),
}

impl Listing {
    /// The hash of each file, by number. `encoded` is in the order of files and segments.
    pub fn digests(&self, encoded: &[Encoded]) -> Vec<Digest> {
        let mut hashes = vec![Vec::new(); self.files.len()];
        for piece in encoded.iter().flat_map(|frame| &frame.pieces) {
            hashes[piece.file as usize].push(piece.hash);
        }
        let whole = |hashes: &Vec<Digest>| match hashes.as_slice() {
            [] => Digest::of(b""),
            [only] => *only,
            chains => join_chains(chains),
        };
        hashes.iter().map(whole).collect()
    }

    pub fn tree(&self, digests: &[Digest]) -> Result<Tree> {
        let mut entries = Vec::with_capacity(self.entries.len());
        for (path, listed) in &self.entries {
            let node = match listed {
                Listed::File { number } => {
                    let ListedFile {
                        size, executable, ..
                    } = self.files[*number as usize];
                    Node::File {
                        digest: digests[*number as usize],
                        size,
                        executable,
                    }
                }
                Listed::Other(node) => node.clone(),
            };
            entries.push(TreeEntry {
                path: path.clone(),
                node,
            });
        }
        Tree::new(entries)
    }

    /// The frames of the tree's index. Content that was replaced or taken back is left out.
    pub fn frames(
        &self,
        store: &Store,
        encoder: &Encoder,
        tree: &Tree,
        digests: &[Digest],
        encoded: Vec<Encoded>,
    ) -> Result<Vec<Frame>> {
        let numbered = tree.entries().iter().zip(0..);
        let positions: HashMap<Digest, u32> = numbered
            .filter_map(|(entry, at)| Some((entry.file()?.0, at)))
            .collect();
        let position = |file: u32| positions.get(&digests[file as usize]).copied();

        let mut frames = Vec::new();
        let mut segments = HashSet::default();
        for Encoded { pieces, mut extent } in encoded {
            if let [
                HashedPiece {
                    file,
                    segment: Some(number),
                    hash: chain,
                },
            ] = pieces[..]
            {
                // Equal large files share one run of segments.
                if let Some(entry) = position(file)
                    && segments.insert((entry, number))
                {
                    frames.push(Frame {
                        content: Content::Segment {
                            entry,
                            number,
                            chain,
                        },
                        extent,
                    });
                }
                continue;
            }
            let entries: Vec<u32> = pieces
                .iter()
                .filter_map(|piece| position(piece.file))
                .collect();
            if entries.is_empty() {
                continue;
            }
            if entries.len() < pieces.len() {
                // Bytes that were taken back must not travel with their neighbours.
                let members = pieces.iter().map(|piece| Member {
                    size: self.files[piece.file as usize].size as usize,
                    is_kept: position(piece.file).is_some(),
                });
                extent = encoder.without_dropped(store, extent, members)?;
            }
            frames.push(Frame {
                content: Content::Files(entries),
                extent,
            });
        }
        Ok(frames)
    }

    /// The stamp of each of the tree's entries, if it is a file whose ctime is before `settled`.
    pub fn stamps(&self, tree: &Tree, settled: i64) -> Vec<Option<Stamp>> {
        let stamp = |entry: &TreeEntry| match self.entries[&entry.path] {
            Listed::File { number } => self.files[number as usize]
                .stamp
                .filter(|stamp| stamp.ctime < settled),
            Listed::Other(_) => None,
        };
        tree.entries().iter().map(stamp).collect()
    }
}
