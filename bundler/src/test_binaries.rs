//! Finds the executables of a tree that are built with a test framework.

use std::collections::BTreeMap;

use bstr::{BStr, BString};
use rayon::prelude::*;
use rockrun_registry::{Digest, Node, Store, TreeEntry, positional::NoteFormat};

use crate::{
    Kind, framework,
    userland::{Linker, Place},
};

/// The version must change whenever a framework's signature does.
const FORMAT: NoteFormat = NoteFormat {
    kind: *b"fmwk",
    version: 1,
};

/// For the content of each program, the name of its framework if it has one.
type Searched = BTreeMap<Digest, Option<String>>;

#[derive(Clone, Copy)]
pub(crate) struct TestBinary {
    pub kind: Kind,
    pub content: Digest,
}

/// A tree's test binaries, by paths that have no link in them.
pub(crate) struct TestBinaries(BTreeMap<BString, TestBinary>);

impl TestBinaries {
    /// A search reads much of a program, so the answers are kept for the project's next pack.
    pub fn find(linker: &Linker, store: &Store, project: &str) -> Self {
        let note = format!("sources/frameworks-{}", Digest::of(project.as_bytes()));
        let earlier: Searched = store.read_note(&note, FORMAT).unwrap_or_default();
        let programs: Vec<(&BString, Digest, Option<Kind>)> = linker
            .view
            .tree
            .entries()
            .par_iter()
            .filter_map(|file| {
                let content = program_content(file, linker)?;
                let kind = match earlier.get(&content) {
                    Some(name) => name.as_deref().and_then(framework::kind_named),
                    None => search(&file.path, linker),
                };
                Some((&file.path, content, kind))
            })
            .collect();

        let mut searched = Searched::new();
        let mut binaries = BTreeMap::new();
        for (path, content, kind) in programs {
            searched.insert(content, kind.map(|kind| kind.to_string()));
            if let Some(kind) = kind {
                binaries.insert(path.clone(), TestBinary { kind, content });
            }
        }
        if searched != earlier {
            // Without the note, the next pack only takes longer.
            let _ = store.write_note(&note, FORMAT, &searched);
        }
        Self(binaries)
    }

    pub fn get(&self, real_path: &[u8]) -> Option<TestBinary> {
        self.0.get(BStr::new(real_path)).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those that could be suites, which leaves out the trial programs that CMake has built.
    pub fn of_project(&self) -> impl Iterator<Item = (&str, TestBinary)> {
        self.0.iter().filter_map(|(path, &binary)| {
            let path = str::from_utf8(path).ok()?;
            if path.split('/').any(|name| name == "CMakeFiles") {
                return None;
            }
            Some((path, binary))
        })
    }
}

/// The hash of a file, if it is a native program.
fn program_content(file: &TreeEntry, linker: &Linker) -> Option<Digest> {
    let Node::File {
        digest,
        executable: true,
        ..
    } = file.node
    else {
        return None;
    };
    let elf = linker.elf(&Place::Tree(file.path.clone()))?;
    let is_shared_library = elf.interpreter.is_none() && !elf.needed.is_empty();
    if is_shared_library {
        return None;
    }
    Some(digest)
}

fn search(path: &BString, linker: &Linker) -> Option<Kind> {
    let place = Place::Tree(path.clone());
    let elf = linker.elf(&place)?;
    let on_disk = linker.on_disk(&place)?;
    framework::recognise(&elf.needed, |strings| elf.mentions(&on_disk, strings))
}
