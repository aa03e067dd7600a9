//! This crate's part of the stored format. See [`fields!`] before changing it.

use bstr::BString;

use crate::{Digest, codec::Format, fields, variants};

pub(crate) const TREE: Format = Format(*b"tree");
pub(crate) const INDEX: Format = Format(*b"indx");
pub(crate) const DELTAS: Format = Format(*b"dlta");
/// It holds [`Deltas`], and takes the place of an index.
pub(crate) const ARCHIVE: Format = Format(*b"arch");

/// Entries in the one order that is hashed: by path, component by component.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tree {
    pub(crate) entries: Vec<TreeEntry>,
}

fields!(Tree { 0: entries });

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TreeEntry {
    pub path: BString,
    pub node: Node,
}

fields!(TreeEntry { 0: path, 1: node });

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    File {
        digest: Digest,
        size: u64,
        executable: bool,
    },
    /// The target is text: rockrun never follows it on the host.
    Symlink(BString),
    /// An empty folder. Others are implied by what they hold.
    Folder,
}

variants!(Node {
    0: File {
        0: digest,
        1: size,
        2: executable
    },
    1: Symlink(target),
    2: Folder
});

#[derive(Clone, Debug)]
pub(crate) struct Index {
    pub tree: Digest,
    pub packs: Vec<Digest>,
    pub frames: Vec<Frame>,
}

fields!(Index {
    0: tree,
    1: packs,
    2: frames
});

/// One zstd frame.
#[derive(Clone, Debug)]
pub(crate) struct Frame {
    pub content: Content,
    pub extent: Extent,
}

fields!(Frame {
    0: content,
    1: extent
});

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// Whole small files, end to end, by their position in the tree.
    Files(Vec<u32>),
    /// One piece of a large file, with its BLAKE3 chaining value.
    Segment {
        entry: u32,
        number: u32,
        chain: Digest,
    },
}

variants!(Content {
    0: Files(entries),
    1: Segment {
        0: entry,
        1: number,
        2: chain
    }
});

/// A run of bytes in a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    /// A position in the list of packs that comes with it.
    pub pack: u32,
    pub offset: u32,
    pub len: u32,
    /// The hash of those bytes as stored.
    pub check: Digest,
}

fields!(Extent {
    0: pack,
    1: offset,
    2: len,
    3: check
});

/// How to make a tree's files from those of other trees.
#[derive(Debug)]
pub(crate) struct Deltas {
    pub tree: Digest,
    /// The trees that the bases come from, which may have deltas of their own.
    pub base_trees: Vec<Digest>,
    pub packs: Vec<Digest>,
    pub patches: Vec<Patch>,
}

fields!(Deltas {
    0: tree,
    1: base_trees,
    2: packs,
    3: patches
});

#[derive(Clone, Debug)]
pub(crate) struct Patch {
    /// Each is a hash and a size. A small file that is wholly new has no base.
    pub file: (Digest, u64),
    pub base: Option<(Digest, u64)>,
    /// The chaining value of each segment, if there are several.
    pub chains: Vec<Digest>,
    pub pieces: Vec<Extent>,
}

fields!(Patch {
    0: file,
    1: base,
    2: chains,
    3: pieces
});
