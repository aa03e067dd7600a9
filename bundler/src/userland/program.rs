//! Works out, for each suite, what its program is and what that needs from the base and the GPU.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_registry::Node;

use super::{
    Capture, Linker, Place, gpu_code,
    interpreter::{interpreter, is_uncapturable},
};
use crate::{Alias, ArtifactId, Error, Kind, ROOT, Result, Suite, layers::Layers, tree_path::file_name};

/// Where the host's programs are also found inside a sandbox.
const VISIBLE: [&str; 4] = ["/usr/", "/bin/", "/sbin/", "/opt/"];

/// What is known of a program, whichever suites run it.
#[derive(Clone, Default)]
struct Facts {
    /// The interpreter that `captured` cannot hold.
    uncapturable: Option<String>,
    library_path: Vec<String>,
    /// The files of the tree that it cannot start without.
    files: BTreeSet<BString>,
    backends: BTreeSet<&'static str>,
    targets: BTreeSet<String>,
    /// It is native code that loads nothing unseen, so no backend means no GPU.
    transparent: bool,
}

pub(crate) struct Programs<'a> {
    layers: &'a Layers,
    pub linker: &'a Linker<'a>,
    /// `PATH`.
    search_path: &'a [PathBuf],
    /// `None` where the base comes from elsewhere.
    pub capture: Option<Capture<'a>>,
    /// For the tree's programs that no suite names, which tests may start.
    shared_library_path: Vec<String>,
    kpack_targets: Vec<BTreeSet<String>>,
    known: HashMap<(Place, Vec<BString>), Facts>,
    pub aliases: BTreeSet<Alias>,
    pub machine: &'static str,
    /// Interpreters for whose sake some suites use the host's userland.
    pub from_host: BTreeSet<String>,
}

impl<'a> Programs<'a> {
    /// Looks at every program and library of the tree, since a test may start or load any of them.
    pub fn new(
        layers: &'a Layers,
        linker: &'a Linker<'a>,
        search_path: &'a [PathBuf],
        mut capture: Option<Capture<'a>>,
    ) -> Self {
        let loadable = |entry: &rockrun_registry::TreeEntry| match entry.node {
            Node::File { executable, .. } if executable || file_name(&entry.path).contains_str(".so") => {
                let place = Place::Tree(entry.path.clone());
                linker.elf(&place).map(|elf| (elf, linker.closure(&place, &[]), place))
            }
            _ => None,
        };
        let (mut shared_library_path, mut aliases) = (Vec::new(), BTreeSet::new());
        for (elf, closure, place) in layers.tree.entries().par_iter().filter_map(loadable).collect::<Vec<_>>() {
            if let Some(capture) = &mut capture {
                capture.needs(&place, &closure);
            }
            aliases.extend(closure.aliases);
            if elf.interpreter.is_some() {
                extend_unique(&mut shared_library_path, closure.library_path);
            }
        }
        let kpack = |layer: &crate::layers::Layer| {
            layer.tree.entries().iter().filter_map(|entry| gpu_code::kpack_target(&entry.path)).collect()
        };
        let kpack_targets = layers.layers.iter().map(kpack).collect();
        let (known, from_host) = Default::default();
        Self {
            layers,
            linker,
            search_path,
            capture,
            shared_library_path,
            kpack_targets,
            known,
            aliases,
            machine: "",
            from_host,
        }
    }

    fn on_path(&self, name: &str) -> Option<PathBuf> {
        let usual = [Path::new("/usr/bin"), Path::new("/bin")];
        let mut paths = self.search_path.iter().map(PathBuf::as_path).chain(usual).map(|folder| folder.join(name));
        paths.find(|path| path.is_absolute() && path.is_file())
    }

    /// Adds what `tools` and `libraries` in `rockrun.toml` name.
    pub fn add(&mut self, tools: &[String], libraries: &[String]) -> Result<()> {
        for tool in tools {
            let path = self
                .on_path(tool)
                .ok_or_else(|| Error::input(format!("the tool `{tool}` is not on this machine's PATH")))?;
            if let Some(capture) = &mut self.capture {
                capture.program(&path, &Path::new("/usr/bin").join(tool));
            }
        }
        match libraries.iter().find(|name| self.capture.as_mut().is_some_and(|capture| !capture.library(name))) {
            Some(name) => Err(Error::input(format!("this machine's loader does not know the library `{name}`"))),
            None => Ok(()),
        }
    }

    /// The framework that a program of the tree is built with, if any.
    pub fn framework(&self, program: &str) -> Option<Kind> {
        let place = Some(self.linker.place(program.as_bytes()).0).filter(|place| matches!(place, Place::Tree(_)))?;
        let elf = self.linker.elf(&place).filter(|elf| elf.interpreter.is_some() || elf.needed.is_empty())?;
        let links = |name: &str| elf.needed.iter().any(|library| library.starts_with(name));
        match elf.mentions(&self.linker.on_disk(&place)?, ["--gtest_list_tests", "--rng-seed"]) {
            [gtest, _] if gtest || links("libgtest") || links("libgmock") => Some(Kind::Gtest),
            [_, catch2]
                if links("libCatch2")
                    || (catch2 && elf.mentions(&self.linker.on_disk(&place)?, ["--libidentify"])[0]) =>
            {
                Some(Kind::Catch2)
            }
            _ => None,
        }
    }

    /// Resolves the suite's program, and fills in what follows from it.
    pub fn examine(&mut self, suite: &mut Suite) -> Result<()> {
        let place = self.locate(suite)?;
        // A wrapper such as `env` is told which program of this machine to start.
        let started: Vec<&str> = suite.command[1..]
            .iter()
            .map(String::as_str)
            .filter(|word| word.starts_with("/usr/bin/") || word.starts_with("/bin/"))
            .collect();
        let started_interpreter = started
            .iter()
            .map(|word| file_name(word.as_bytes()))
            .find(|name| is_uncapturable(name))
            .map(|name| name.to_str_lossy().into_owned());
        if let Some(capture) = self.capture.as_mut().filter(|_| started_interpreter.is_none()) {
            started.iter().map(Path::new).filter(|path| path.is_file()).for_each(|path| capture.program(path, path));
        }
        let own_path = suite.variable("LD_LIBRARY_PATH").unwrap_or_default();
        let absolute = |folder: &str| {
            if folder.starts_with(['/', '$']) { folder.into() } else { format!("{}/{folder}", suite.cwd).into() }
        };
        let key =
            (place, own_path.split(':').filter(|folder| !folder.is_empty()).map(absolute).collect::<Vec<BString>>());
        if !self.known.contains_key(&key) {
            let facts = self.facts(&key.0, &key.1)?;
            self.known.insert(key.clone(), facts);
        }
        let facts = &self.known[&key];
        if suite.needs.len() < self.layers.layers.len() {
            let is_needed = |artifact: ArtifactId| suite.needs.contains(&artifact);
            if let Some(path) = facts.files.iter().find(|path| !self.layers.holders(path).any(is_needed)) {
                let holder = self.layers.holders(path).next().map_or("", |at| &self.layers.layers[at].name);
                return Err(Error::input(format!("{path:?} is in the artifact `{holder}`"))
                    .hint("add that to the suite's `needs`"));
            }
        }
        let uncapturable = facts
            .uncapturable
            .clone()
            .or(started_interpreter)
            .or_else(|| (suite.kind == Kind::Pytest).then(|| "pytest".into()));
        if let Some(name) = uncapturable.filter(|_| self.capture.is_some()) {
            suite.host_userland = true;
            self.from_host.insert(name);
        }
        suite.library_path = facts.library_path.clone();
        extend_unique(&mut suite.library_path, self.shared_library_path.clone());
        if suite.backends.is_empty() {
            suite.backends = facts.backends.iter().map(|&name| name.to_owned()).collect();
        }
        if suite.targets.is_empty() {
            let packed = suite
                .needs
                .iter()
                .flat_map(|&artifact| &self.kpack_targets[artifact])
                .filter(|_| facts.backends.contains("hip"));
            let targets =
                if facts.targets.is_empty() { packed.collect::<BTreeSet<_>>() } else { facts.targets.iter().collect() };
            suite.targets = targets.into_iter().cloned().collect();
        }
        let uses_gpu = !suite.backends.is_empty() || !suite.targets.is_empty();
        let asks_for = |group: &&Vec<crate::Resource>| group.iter().any(crate::Resource::is_gpu);
        suite.gpus = suite.gpus.or(match suite.schedule.resources.iter().filter(asks_for).count() {
            0 => {
                if uses_gpu {
                    Some(1)
                } else {
                    facts.transparent.then_some(0)
                }
            }
            groups => uses_gpu.then_some(groups as u32),
        });
        Ok(())
    }

    /// Rewrites the command's first word into the form that a sandbox runs.
    fn locate(&mut self, suite: &mut Suite) -> Result<Place> {
        let word = suite.command[0].clone();
        let is_file = |path: &str| self.layers.is_file(path.as_bytes());
        let relative = [word.trim_start_matches("./").to_owned(), format!("bin/{word}")];
        if !word.starts_with(['/', '$']) {
            match relative.iter().take(if word.contains('/') { 1 } else { 2 }).find(|path| is_file(path)) {
                Some(path) => suite.command[0] = format!("{ROOT}/{path}"),
                None if word.contains('/') => return Err(self.not_in_tree(&relative[0])),
                None => {}
            }
        }
        let (place, alias) = self.linker.place(suite.command[0].as_bytes());
        self.aliases.extend(alias.cloned());
        match &place {
            Place::Tree(path) => {
                match self.layers.tree.resolve(path).and_then(|path| self.layers.tree.get(&path)) {
                    Some(Node::File { executable: true, .. }) => Ok(place),
                    Some(Node::File { .. }) => Err(Error::input(format!("{path:?} is not executable"))
                        .hint("give it the execute bit with `chmod +x`")),
                    _ => Err(self.not_in_tree(&path.to_str_lossy())),
                }
            }
            Place::Host(_) => {
                let name = file_name(word.as_bytes());
                // An interpreter in someone's home will not be there on the GPU host.
                if is_uncapturable(name) && !VISIBLE.iter().any(|folder| word.starts_with(folder)) {
                    suite.command[0] = name.to_str_lossy().into_owned();
                }
                Ok(place)
            }
        }
    }

    fn not_in_tree(&self, path: &str) -> Error {
        let similar =
            self.layers.tree.entries().iter().find(|entry| file_name(&entry.path) == file_name(path.as_bytes()));
        let hint = similar.map_or_else(
            || "paths in commands are relative to the tree".into(),
            |entry| format!("did you mean {:?}?", entry.path),
        );
        Error::input(format!("no artifact has the program {path:?}")).hint(hint)
    }

    fn facts(&mut self, place: &Place, own_path: &[BString]) -> Result<Facts> {
        let mut facts = Facts::default();
        let (mut place, mut depth) = (place.clone(), 0);
        loop {
            match &place {
                Place::Tree(path) => facts.files.extend(self.layers.tree.resolve(path)),
                Place::Host(word) => {
                    let name = word.file_name().unwrap_or_default().to_string_lossy();
                    if is_uncapturable(name.as_bytes()) {
                        facts.uncapturable = Some(name.into_owned());
                    }
                    if facts.uncapturable.is_some() || self.capture.is_none() {
                        return Ok(facts);
                    }
                    let absent =
                        || Error::input(format!("the program {word:?} is in no artifact, and not on this machine"));
                    let source = self.on_path(&word.to_string_lossy()).ok_or_else(absent)?;
                    self.capture.as_mut().expect("checked above").program(&source, &Path::new("/usr/bin").join(word));
                    place = Place::Host(source);
                }
            }
            let path = self.linker.on_disk(&place).unwrap_or_default();
            match interpreter(&path).filter(|_| depth < 4) {
                Some(next) => (place, depth) = (self.linker.place(next.as_bytes()).0, depth + 1),
                None => break,
            }
        }
        self.link(&place, own_path, &mut facts)?;
        Ok(facts)
    }

    fn link(&mut self, place: &Place, own_path: &[BString], facts: &mut Facts) -> Result<()> {
        let Some(elf) = self.linker.elf(place) else { return Ok(()) };
        let closure = self.linker.closure(place, own_path);
        if let Some(capture) = &mut self.capture {
            if !closure.missing.is_empty() {
                let message = format!(
                    "its program needs {}, found in no artifact and not on this machine",
                    closure.missing.join(", ")
                );
                return Err(Error::input(message)
                    .hint("add the artifact that has it, or put its folder in LD_LIBRARY_PATH while packing"));
            }
            capture.needs(place, &closure);
        }
        self.machine = elf.machine;
        facts.backends = closure.names.iter().filter_map(|name| gpu_code::backend_of(name)).collect();
        facts.transparent = matches!(place, Place::Tree(_)) && closure.missing.is_empty();
        for part in [place.clone()].into_iter().chain(closure.tree.iter().cloned().map(Place::Tree)) {
            let (Some(elf), Some(path)) = (self.linker.elf(&part), self.linker.on_disk(&part)) else { continue };
            if let Some((backend, targets)) = gpu_code::embedded(&elf, &path) {
                facts.backends.insert(backend);
                if part == *place {
                    facts.targets = targets;
                }
            } else if facts.transparent && facts.backends.is_empty() {
                facts.transparent =
                    elf.mentions(&path, ["\0dlopen\0", "\0system\0", "\0popen\0", "libcuda.so"]) == [false; 4];
            }
        }
        self.aliases.extend(closure.aliases);
        facts.files.extend(closure.tree);
        facts.library_path = closure.library_path;
        Ok(())
    }
}

fn extend_unique(list: &mut Vec<String>, more: Vec<String>) {
    for item in more {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}
