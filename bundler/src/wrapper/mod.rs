//! Guesses which test binaries a plain command starts, from the files that it and its scripts name.

mod words;

use std::{collections::BTreeSet, fs, rc::Rc};

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use rockrun_registry::Node;

use self::words::{Word, words};
use crate::{
    Judge, Kind, Suite,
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

/// A driver may keep its commands in a file with one of these endings.
const SETTINGS_ENDINGS: [&str; 5] = [".xml", ".yaml", ".yml", ".json", ".toml"];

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
    /// A program on the way to them that a minimal base cannot hold, such as `mpirun`.
    pub uncapturable: Option<String>,
    /// Absolute paths, and names on `PATH` that are not the distribution's.
    pub named: BTreeSet<String>,
}

pub(crate) struct Wrappers<'a> {
    linker: &'a Linker<'a>,
    binaries: &'a TestBinaries,
    /// The paths of the tree's files and links, by file name.
    by_name: HashMap<&'a [u8], Vec<&'a [u8]>>,
    /// The names to collect in [`Wrapped::named`]. With `None`, nothing is collected.
    added_programs: Option<BTreeSet<String>>,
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
    pub fn new(
        linker: &'a Linker<'a>,
        binaries: &'a TestBinaries,
        added_programs: Option<BTreeSet<String>>,
    ) -> Self {
        let mut by_name = HashMap::<_, Vec<&[u8]>>::default();
        if !binaries.is_empty() || added_programs.is_some() {
            for file in linker.view.tree.entries() {
                if file.node != Node::Folder {
                    let namesakes = by_name.entry(file_name(&file.path)).or_default();
                    namesakes.push(&file.path);
                }
            }
        }
        Self {
            linker,
            binaries,
            by_name,
            added_programs,
            scripts: HashMap::default(),
        }
    }

    /// `program` is where the command's first word leads, which must not be to a test binary.
    pub fn wrapped_by(&mut self, suite: &Suite, program: &Place) -> Wrapped {
        let mut wrapped = Wrapped::default();
        if self.by_name.is_empty() || is_inspector(suite, program) {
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
        let mentions = |text: &str| suite.command.iter().any(|word| word.contains(text));
        let has_own_shards = suite.variable(SHARD_VARIABLE).is_some() || mentions(SHARD_VARIABLE);
        // A shard may lack the text or the failure that the suite's conditions look for.
        suite.is_command()
            && binaries.any(|binary| binary.kind == Kind::Gtest)
            && !suite.is_fixture()
            && !has_own_shards
            && !asks_for_one_case(suite)
            && suite.judge == Judge::default()
    }

    fn read_line(&mut self, line: &str, source: &Source, wrapped: &mut Wrapped) {
        let mut launcher = None;
        for word in words(line) {
            if self.names_something_outside(&word, source) {
                wrapped.named.insert(word.text.to_owned());
            }
            for path in self.files_named(&word, source) {
                if self.binaries.get(&path).is_some() {
                    wrapped.binaries.insert(path);
                } else {
                    let inner = self.read_script(path, source);
                    wrapped.named.extend(inner.named.iter().cloned());
                    if inner.binaries.is_empty() {
                        continue;
                    }
                    wrapped.binaries.extend(inner.binaries.iter().cloned());
                    wrapped.note_uncapturable(inner.uncapturable.as_deref());
                }
                wrapped.note_uncapturable(launcher.as_deref());
            }
            // Names such as `make` are also prose. One counts if it leads a command of a script, or
            // if a test binary follows it on its line.
            if is_uncapturable(word.file_name().as_bytes()) {
                launcher = Some(word.file_name().to_owned());
                if source.script.is_some() && word.leads_command() {
                    wrapped.note_uncapturable(launcher.as_deref());
                }
            }
        }
    }

    fn names_something_outside(&self, word: &Word, source: &Source) -> bool {
        let Some(added_programs) = &self.added_programs else {
            return false;
        };
        // In a shell any word may be a program, and in other languages only a string.
        let is_other_language = source.script.as_ref().is_some_and(|script| {
            let mut endings = SCRIPT_ENDINGS.iter().chain(&SETTINGS_ENDINGS);
            endings.any(|end| !end.ends_with("sh") && script.ends_with_str(end))
        });
        let may_be_program = !is_other_language || word.is_whole_value();
        word.text.starts_with('/') || (may_be_program && added_programs.contains(word.text))
    }

    fn read_script(&mut self, path: BString, named_in: &Source) -> Rc<Wrapped> {
        if named_in.level == MAX_SCRIPT_LEVELS || !self.is_worth_reading(&path, named_in) {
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
            wrapped.named.insert(program.clone());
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

    /// Whether a file is a script, or holds the settings of the script that names it.
    fn is_worth_reading(&self, real_path: &[u8], named_in: &Source) -> bool {
        let Some(&Node::File {
            size, executable, ..
        }) = self.linker.view.tree.get(real_path)
        else {
            return false;
        };
        let ends_with_any =
            |endings: &[&str]| endings.iter().any(|end| real_path.ends_with_str(end));
        let is_native = || self.linker.elf(&Place::Tree(real_path.into())).is_some();
        let is_script = ends_with_any(&SCRIPT_ENDINGS) || (executable && !is_native());
        let is_settings = named_in.script.is_some() && ends_with_any(&SETTINGS_ENDINGS);
        size <= MAX_SCRIPT_SIZE && (is_script || is_settings)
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
    for value in suite.variable_values() {
        line += &format!(" '{value}'");
    }
    line
}

fn is_inspector(suite: &Suite, program: &Place) -> bool {
    let name = file_name(suite.command[0].as_bytes());
    matches!(program, Place::Host(_)) && INSPECTORS.iter().any(|known| known.as_bytes() == name)
}

/// Discovery through a launcher makes such a command of every case. GoogleTest would give each of
/// them to the first shard.
fn asks_for_one_case(suite: &Suite) -> bool {
    let mut filters = suite
        .command
        .iter()
        .filter_map(|word| word.strip_prefix("--gtest_filter="));
    filters.any(|filter| !filter.contains(['*', '?', ':', '-']))
}

/// How many names two paths share, counted from the root.
fn common_folders(one: &[u8], other: &[u8]) -> usize {
    one.split_str("/")
        .zip(other.split_str("/"))
        .take_while(|(one, other)| one == other)
        .count()
}
