//! What the last pack of the same source left behind, so that unchanged files are not read again.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::{
    Area, Digest, Result, Store, Tree,
    pack::PackedFrame,
    positional::NoteFormat,
    remote::Remote,
    stamp::Stamp,
    stored::{Content, Index},
};

const FORMAT: NoteFormat = NoteFormat {
    kind: *b"srce",
    version: 2,
};

#[derive(Serialize, Deserialize)]
struct Note {
    tree: Digest,
    /// The stamp of each of the tree's entries.
    stamps: Vec<Option<Stamp>>,
    /// The packs as they were, so that one that has been damaged since is not built upon.
    packs: Vec<Option<Stamp>>,
}

#[derive(Default)]
pub(super) struct Previous {
    tree: Tree,
    stamps: Vec<Option<Stamp>>,
    /// The frames in undamaged packs, by [`Content::id`].
    pub frames: HashMap<Digest, PackedFrame>,
    /// The chaining values of each large file.
    pub chains: HashMap<Digest, Vec<Digest>>,
}

fn name(source: &[u8]) -> String {
    format!("sources/{}", Digest::of(source))
}

fn pack_stamps(store: &Store, index: &Index) -> Vec<Option<Stamp>> {
    let stamp = |pack: &Digest| {
        rustix::fs::stat(store.path().join(Area::Packs.key(*pack).to_string())).ok()
    };
    index
        .packs
        .iter()
        .map(|pack| stamp(pack).map(Stamp::from))
        .collect()
}

impl Previous {
    /// Anything missing or damaged only means that more is read.
    pub fn load(store: &Store, source: &[u8]) -> Option<Self> {
        let note: Note = store.read_note(&name(source), FORMAT)?;
        let registry: &dyn Remote = store.registry();
        let tree: Tree = registry.object(note.tree).ok()??.decode().ok()?;
        let index = Index::load(registry, note.tree, &tree).ok()??;
        let packs = pack_stamps(store, &index);
        let mut previous = Self {
            stamps: note.stamps,
            ..Self::default()
        };
        for frame in &index.frames {
            let pack = frame.extent.pack as usize;
            if packs[pack].is_some() && note.packs.get(pack) == Some(&packs[pack]) {
                previous.frames.insert(
                    frame.content.id(&tree),
                    PackedFrame {
                        pack: index.packs[pack],
                        extent: frame.extent,
                    },
                );
            }
            if let Content::Segment { chain, .. } = frame.content {
                previous
                    .chains
                    .entry(frame.content.files(&tree).next()?.0)
                    .or_default()
                    .push(chain);
            }
        }
        Some(Self { tree, ..previous })
    }

    pub fn save(
        store: &Store,
        source: &[u8],
        index: &Index,
        stamps: Vec<Option<Stamp>>,
    ) -> Result<()> {
        store.write_note(
            &name(source),
            FORMAT,
            &Note {
                tree: index.tree,
                stamps,
                packs: pack_stamps(store, index),
            },
        )
    }

    /// The file's hash, if it is provably the one that was hashed last time.
    pub fn digest(&self, path: &[u8], stamp: Stamp) -> Option<Digest> {
        let at = self.tree.position(path)?;
        if self.stamps.get(at) != Some(&Some(stamp)) {
            return None;
        }
        Some(self.tree.entries()[at].file()?.0)
    }
}
