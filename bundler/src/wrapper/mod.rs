//! Guesses which test binaries a plain command starts, from the files that it and its scripts name.

mod words;

use std::{collections::BTreeSet, fs, rc::Rc};

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use rockrun_registry::Node;

use self::words::{Word, words};
use crate::{
    EnvOp, Judge, Kind, Suite,
    test_binaries::TestBinaries,
    tree_path::{file_name, join, parent},
    userland::{Linker, Place, interpreter, is_uncapturable},
};

const MAX_SCRIPT_SIZE: u64 = 256 << 10;

/// A command's script is read, and those that it names, and those that they name.
const MAX_SCRIPT_LEVELS: u8 = 3;

/// A file with one of these endings is a script even if it is not executable.
const SCRIPT_ENDINGS: [&str; 8] = [
    ".sh", ".bash", ".py", ".pl", ".rb", ".lua", ".tcl", ".cmake",
];

/// These programs look at a file that they are given, and never start it.
const INSPECTORS: [&str; 18] = [
    "[",
    "cat",
    "chmod",
    "cmp",
    "cp",
    "diff",
    "echo",
    "file",
    "grep",
    "ldd",
    "ls",
    "nm",
    "objdump",
    "readelf",
    "sha256sum",
    "stat",
    "strings",
    "test",
];

const SHARD_VARIABLE: &str = "GTEST_TOTAL_SHARDS";

/// What a command or a script seems to start.
#[derive(Default)]
pub(crate) struct Wrapped {
    /// Paths of test binaries, with no link in them.
    pub binaries: BTreeSet<BString>,
    /// A program on the way to them that a captured base cannot hold, such as `mpirun`.
    pub uncapturable: Option<String>,
}

pub(crate) struct Wrappers<'a> {
    linker: &'a Linker<'a>,
    binaries: &'a TestBinaries,
    /// The paths that lead to test binaries and scripts, by file name.
    by_name: HashMap<&'a [u8], Vec<&'a [u8]>>,
    /// Many commands run one script, so each is read once.
    scripts: HashMap<Source, Rc<Wrapped>>,
}

/// Where some text comes from, which decides what its relative paths mean.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Source {
    /// This is `None` for the command itself.
    script: Option<BString>,
    working_folder: BString,
    /// How many scripts lead to it, with itself.
    level: u8,
}

impl<'a> Wrappers<'a> {
    pub fn new(linker: &'a Linker<'a>, binaries: &'a TestBinaries) -> Self {
        let tree = linker.view.tree;
        let mut by_name = HashMap::<_, Vec<&[u8]>>::default();
        for file in tree.entries() {
            let is_test_binary_or_script =
                |real: &[u8]| binaries.get(real).is_some() || is_script(real, linker);
            let is_wanted = match file.node {
                Node::File {
                    executable: true, ..
                } => is_test_binary_or_script(&file.path),
                Node::File { .. } => has_script_ending(&file.path),
                Node::Symlink(_) => tree
                    .resolve(&file.path)
                    .is_some_and(|real| is_test_binary_or_script(&real)),
                Node::Folder => false,
            };
            if is_wanted {
                by_name
                    .entry(file_name(&file.path))
                    .or_default()
                    .push(&file.path);
            }
        }
        Self {
            linker,
            binaries,
            by_name,
            scripts: HashMap::default(),
        }
    }

    /// `program` is where the command's first word leads, which must not be to a test binary.
    pub fn wrapped_by(&mut self, suite: &Suite, program: &Place) -> Wrapped {
        let mut wrapped = Wrapped::default();
        if self.binaries.is_empty() || is_inspector(suite, program) {
            return wrapped;
        }
        let working_folder = match self.linker.place(suite.cwd.as_bytes()) {
            (Place::Tree(folder), _) => folder,
            (Place::Host(_), _) => BString::default(),
        };
        let source = Source {
            script: None,
            working_folder,
            level: 0,
        };
        self.read_line(&command_line(suite), &source, &mut wrapped);
        wrapped
    }

    /// Whether each shard can run the command, and have GoogleTest pick that shard's cases.
    pub fn wraps_cases(&self, suite: &Suite, wrapped: &Wrapped) -> bool {
        let mut binaries = wrapped
            .binaries
            .iter()
            .filter_map(|path| self.binaries.get(path));
        let has_own_shards = suite.variable(SHARD_VARIABLE).is_some()
            || suite
                .command
                .iter()
                .any(|word| word.contains(SHARD_VARIABLE));
        // A shard may lack the text or the failure that the suite's conditions look for.
        binaries.any(|binary| binary.kind == Kind::Gtest)
            && !suite.is_fixture()
            && !has_own_shards
            && suite.judge == Judge::default()
    }

    fn read_line(&mut self, line: &str, source: &Source, wrapped: &mut Wrapped) {
        let mut launcher = None;
        for word in words(line) {
            for path in self.files_named(&word, source) {
                if self.binaries.get(&path).is_some() {
                    wrapped.binaries.insert(path);
                } else {
                    let inner = self.read_script(path, source);
                    if inner.binaries.is_empty() {
                        continue;
                    }
                    wrapped.binaries.extend(inner.binaries.iter().cloned());
                    wrapped.note_uncapturable(inner.uncapturable.as_deref());
                }
                wrapped.note_uncapturable(launcher.as_deref());
            }
            if is_uncapturable(word.file_name().as_bytes()) {
                launcher = Some(word.file_name().to_owned());
            }
        }
    }

    fn read_script(&mut self, path: BString, named_in: &Source) -> Rc<Wrapped> {
        if named_in.level == MAX_SCRIPT_LEVELS || !is_script(&path, self.linker) {
            return Rc::default();
        }
        let source = Source {
            script: Some(path.clone()),
            working_folder: named_in.working_folder.clone(),
            level: named_in.level + 1,
        };
        if let Some(known) = self.scripts.get(&source) {
            return Rc::clone(known);
        }
        let on_disk = self.linker.on_disk(&Place::Tree(path)).unwrap_or_default();
        let mut wrapped = Wrapped::default();
        if let Some(program) = interpreter(&on_disk) {
            let name = file_name(program.as_bytes());
            if is_uncapturable(name) {
                wrapped.uncapturable = Some(name.to_str_lossy().into_owned());
            }
        }
        let content = fs::read(&on_disk).unwrap_or_default();
        if !content.contains(&0) {
            for line in content.to_str_lossy().replace("\\\n", " ").lines() {
                if !line.trim_start().starts_with('#') {
                    self.read_line(line, &source, &mut wrapped);
                }
            }
        }
        let wrapped = Rc::new(wrapped);
        self.scripts.insert(source, Rc::clone(&wrapped));
        wrapped
    }

    /// The files that a word may stand for, by paths with no link in them.
    fn files_named(&self, word: &Word, source: &Source) -> Vec<BString> {
        let tree = self.linker.view.tree;
        if word.is_module() {
            let file = format!("{}.py", word.text.replace('.', "/"));
            if let Some(module) = self.find_beside(&file, source) {
                return vec![module];
            }
        }
        let Some(namesakes) = self.by_name.get(word.file_name().as_bytes()) else {
            return Vec::new();
        };
        if let (Place::Tree(path), _) = self.linker.place(word.text.as_bytes()) {
            return Vec::from_iter(tree.resolve(&path));
        }
        if word.is_system_path() || (word.is_ordinary() && !word.is_whole_value()) {
            return Vec::new();
        }
        if let Some(path) = self.find_beside(word.text, source) {
            return vec![path];
        }
        if word.is_ordinary() {
            return Vec::new();
        }

        // Its folder is known only when it runs, so the nearest files of that name are taken.
        let from = source.script.as_ref().unwrap_or(&source.working_folder);
        let nearness = |path: &[u8]| common_folders(path, from);
        let best = namesakes.iter().map(|path| nearness(path)).max();
        namesakes
            .iter()
            .filter(|path| Some(nearness(path)) == best)
            .filter_map(|path| tree.resolve(path))
            .collect()
    }

    /// Looks for a relative path in the working folder, and then in the script's own.
    fn find_beside(&self, path: &str, source: &Source) -> Option<BString> {
        let mut folders = vec![source.working_folder.as_bytes()];
        folders.extend(source.script.as_ref().map(|script| parent(script)));
        let tree = self.linker.view.tree;
        folders
            .into_iter()
            .find_map(|folder| tree.resolve(&join(folder, path.as_bytes())))
    }
}

impl Wrapped {
    fn note_uncapturable(&mut self, name: Option<&str>) {
        if self.uncapturable.is_none() {
            self.uncapturable = name.map(str::to_owned);
        }
    }
}

/// The command and the values of its variables, as one line with each of them in quotes.
fn command_line(suite: &Suite) -> String {
    let mut line = String::new();
    for word in &suite.command {
        line += &format!(" '{word}'");
    }
    for change in &suite.env {
        if let EnvOp::Set(value) | EnvOp::Append { value, .. } | EnvOp::Prepend { value, .. } =
            &change.op
        {
            line += &format!(" '{value}'");
        }
    }
    line
}

fn is_inspector(suite: &Suite, program: &Place) -> bool {
    let name = file_name(suite.command[0].as_bytes());
    matches!(program, Place::Host(_)) && INSPECTORS.iter().any(|known| known.as_bytes() == name)
}

fn has_script_ending(path: &[u8]) -> bool {
    SCRIPT_ENDINGS
        .iter()
        .any(|ending| path.ends_with_str(ending))
}

fn is_script(real_path: &[u8], linker: &Linker) -> bool {
    let Some(&Node::File {
        size, executable, ..
    }) = linker.view.tree.get(real_path)
    else {
        return false;
    };
    size <= MAX_SCRIPT_SIZE
        && (has_script_ending(real_path)
            || (executable && linker.elf(&Place::Tree(real_path.into())).is_none()))
}

/// How many names two paths share, counted from the root.
fn common_folders(one: &[u8], other: &[u8]) -> usize {
    one.split_str("/")
        .zip(other.split_str("/"))
        .take_while(|(one, other)| one == other)
        .count()
}
