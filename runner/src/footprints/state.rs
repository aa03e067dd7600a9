//! Sums up what a use of a path finds there. Stored runs depend on these hashes: if they change,
//! no case is unchanged since an older run.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    sync::Mutex,
};

use foldhash::HashMap;
use rockrun_bundler::SuiteId;
use rockrun_registry::{Digest, Node, Store, Tree};
use rockrun_sandbox::{Place, Touch, Usage};

use crate::{Result, testbed::Testbed};

/// A larger file of the host is known by its size and time, and not by its content.
const MAX_HASHED: u64 = 64 << 20;

#[derive(Default)]
struct State(blake3::Hasher);

impl State {
    fn add(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.update(&bytes.as_ref().len().to_le_bytes());
        self.0.update(bytes.as_ref());
    }

    fn add_node(&mut self, node: &Node, usage: Usage) {
        match node {
            Node::File {
                digest,
                size,
                executable,
            } => {
                self.add(if *executable { "program" } else { "file" });
                self.add(size.to_le_bytes());
                if usage != Usage::Lookup {
                    self.add(digest.0);
                }
            }
            Node::Symlink(target) => {
                self.add("symlink");
                self.add(target);
            }
            Node::Folder => self.add("folder"),
        }
    }

    fn finish(&self) -> u64 {
        u64::from_le_bytes(
            *self
                .0
                .finalize()
                .as_bytes()
                .first_chunk()
                .expect("a hash is longer"),
        )
    }
}

/// The state of each touch now, for a process of `suite`.
pub(crate) fn states_of(testbed: &Testbed, suite: SuiteId, touches: &[&Touch]) -> Result<Vec<u64>> {
    let files = testbed.checkouts.files_of(suite)?;
    let known = &mut *testbed.states.0.lock().unwrap();
    let mut unknown = touches.to_vec();
    unknown.retain(|touch| touch.place == Place::Host && !known.on_host.contains_key(*touch));
    let store = testbed.setup.fetcher.store;
    known.on_host.extend(host_states(store, unknown)?);
    let state_of = |touch: &&Touch| match (touch.place, &files.base) {
        (Place::Tree, _) => state_in(&files.tree.tree, touch),
        (Place::Base, Some(base)) => known.state_in_base(&base.tree, touch),
        (Place::Base, None) => state_in(&Tree::default(), touch),
        (Place::Host, _) => known.on_host[*touch],
    };
    Ok(touches.iter().map(state_of).collect())
}

fn state_in(tree: &Tree, Touch { path, usage, .. }: &Touch) -> u64 {
    let mut state = State::default();
    if tree.has_folder(path) {
        state.add_node(&Node::Folder, *usage);
        match usage {
            Usage::Lookup => {}
            Usage::Read => {
                for (child, node) in tree.children(path) {
                    state.add(child);
                    state.add(match node {
                        Node::File { .. } => "file",
                        Node::Symlink(_) => "symlink",
                        Node::Folder => "folder",
                    });
                }
            }
            Usage::Whole => {
                for entry in tree.under(path) {
                    state.add(&entry.path);
                    state.add_node(&entry.node, *usage);
                }
            }
        }
    } else if let Some(node) = tree.get(path) {
        state.add_node(node, *usage);
    } else {
        // How far a path gets decides whether it can be created, and a symlink would lead on.
        let reached = tree.folders_to(path).last().unwrap_or_default();
        state.add(reached);
        let names = path.iter().enumerate().skip(reached.len() + 1);
        if let Some((end, _)) = names.into_iter().find(|(_, byte)| **byte == b'/')
            && let Some(obstacle) = tree.get(&path[..end])
        {
            state.add_node(obstacle, Usage::Lookup);
        }
    }
    state.finish()
}

/// The states that this command has found so far.
#[derive(Default)]
pub(crate) struct KnownStates(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// Each as it was when it was first asked for.
    on_host: HashMap<Touch, u64>,
    /// A bundle has one base, of which most processes use the same parts.
    in_base: HashMap<Touch, u64>,
}

impl Known {
    fn state_in_base(&mut self, base: &Tree, touch: &Touch) -> u64 {
        if let Some(&state) = self.in_base.get(touch) {
            return state;
        }
        let state = state_in(base, touch);
        self.in_base.insert(touch.clone(), state);
        state
    }
}

fn host_path(touch: &Touch) -> &Path {
    Path::new(OsStr::from_bytes(&touch.path))
}

fn host_states(store: &Store, touches: Vec<&Touch>) -> Result<Vec<(Touch, u64)>> {
    let mut states = Vec::new();
    let mut to_hash = Vec::new();
    for touch in touches {
        let path = host_path(touch);
        match path.symlink_metadata() {
            Ok(found)
                if touch.usage != Usage::Lookup
                    && found.is_file()
                    && found.len() <= MAX_HASHED
                    && File::open(path).is_ok() =>
            {
                to_hash.push((touch, found));
            }
            found => states.push((touch.clone(), host_state(touch, found.ok().as_ref(), None))),
        }
    }
    if !to_hash.is_empty() {
        let paths: Vec<PathBuf> = to_hash
            .iter()
            .map(|(touch, _)| host_path(touch).into())
            .collect();
        for ((touch, found), digest) in to_hash.into_iter().zip(store.digests_of(&paths)?) {
            states.push((touch.clone(), host_state(touch, Some(&found), Some(digest))));
        }
    }
    Ok(states)
}

fn host_state(touch: &Touch, found: Option<&Metadata>, content: Option<Digest>) -> u64 {
    let path = host_path(touch);
    let mut state = State::default();
    let Some(found) = found else {
        return state.finish();
    };
    state.add(found.mode().to_le_bytes());
    if let Some(digest) = content {
        state.add(digest.0);
    } else if found.is_file() {
        // Python goes by a source's time, and does not read it.
        state.add(found.len().to_le_bytes());
        state.add(found.mtime().to_le_bytes());
    } else if found.is_symlink() {
        state.add(path.read_link().unwrap_or_default().as_os_str().as_bytes());
    } else if found.is_dir() && touch.usage != Usage::Lookup {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.file_name()).collect();
        names.sort();
        for name in names {
            state.add(name.as_bytes());
        }
    }
    state.finish()
}
