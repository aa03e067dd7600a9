//! Works out, for each suite, what its program is and what that needs from the base and the GPU.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_registry::{Node, TreeEntry};

use super::{
    gpu_code::kpack_target,
    interpreter::{MAX_SCRIPT_DEPTH, interpreter, is_uncapturable},
    link::{Closure, Linker, Place},
    loose_libraries::LooseLibraries,
    machine::Machine,
    minimal::MinimalBase,
    prefixes::Prefixes,
    requirements::Requirements,
    system::has_cpu_opencl,
};
use crate::{
    Alias, BaseSource, Error, ROOT, Result, Suite, framework,
    layers::{Layer, Layers},
    tree_path::file_name,
    wrapper::Wrapped,
};

pub(crate) struct Programs<'a> {
    layers: &'a Layers,
    pub linker: &'a Linker<'a>,
    pub machine: &'a Machine,
    /// This is `None` with any other base.
    pub minimal: Option<MinimalBase<'a>>,
    pub prefixes: Prefixes<'a>,
    /// The library path for the tree's programs that no suite names, which tests may start.
    shared_library_path: Vec<String>,
    /// For each artifact, the targets of its `.kpack` files.
    kpack_targets: Vec<BTreeSet<String>>,
    examined: HashMap<Invocation, Arc<Requirements>>,
    pub aliases: BTreeSet<Alias>,
    pub processor: &'static str,
    /// Interpreters for whose sake some suites use the host's userland.
    pub host_interpreters: BTreeSet<String>,
    pub loose_libraries: LooseLibraries,
}

/// All of a suite that decides which files its program loads.
#[derive(PartialEq, Eq, Hash)]
struct Invocation {
    program: Place,
    /// The suite's own `LD_LIBRARY_PATH`, with its folders made absolute.
    library_path: Vec<BString>,
}

/// A program or a library of the tree, with all that it loads.
struct Loadable {
    place: Place,
    is_program: bool,
    closure: Closure,
}

impl Loadable {
    fn read(file: &TreeEntry, linker: &Linker) -> Option<Self> {
        let Node::File { executable, .. } = file.node else {
            return None;
        };
        if !executable && !file_name(&file.path).contains_str(".so") {
            return None;
        }
        let place = Place::Tree(file.path.clone());
        let is_program = linker.elf(&place)?.interpreter.is_some();
        let closure = linker.closure(&place, &[]);
        Some(Self {
            place,
            is_program,
            closure,
        })
    }
}

impl<'a> Programs<'a> {
    /// Looks at every program and library of the tree, since a test may start or load any of them.
    pub fn new(
        layers: &'a Layers,
        linker: &'a Linker<'a>,
        machine: &'a Machine,
        base: &BaseSource,
    ) -> Result<Self> {
        let mut minimal = None;
        if *base == BaseSource::Minimal {
            minimal = Some(MinimalBase::new(linker)?);
        }
        let mut programs = Self {
            layers,
            linker,
            machine,
            minimal,
            prefixes: Prefixes::new(linker, machine, *base == BaseSource::Captured),
            shared_library_path: Vec::new(),
            kpack_targets: layers.layers.iter().map(kpack_targets).collect(),
            examined: HashMap::default(),
            aliases: BTreeSet::new(),
            processor: "",
            host_interpreters: BTreeSet::new(),
            loose_libraries: LooseLibraries::default(),
        };
        let loadables: Vec<Loadable> = layers
            .tree
            .entries()
            .par_iter()
            .filter_map(|file| Loadable::read(file, linker))
            .collect();
        for Loadable {
            place,
            is_program,
            closure,
        } in loadables
        {
            if let Some(minimal) = &mut programs.minimal {
                minimal.add_dependencies(&place, &closure);
            }
            programs.prefixes.add_libraries(&closure)?;
            programs.aliases.extend(closure.aliases);
            if is_program {
                extend_unique(&mut programs.shared_library_path, &closure.library_path);
            }
        }
        Ok(programs)
    }

    /// Adds what `tools` in `rockrun.toml` names.
    pub fn add_tools(&mut self, tools: &[String]) -> Result<()> {
        for tool in tools {
            let Some(path) = self.machine.find_program(tool) else {
                return Err(Error::input(format!(
                    "the tool `{tool}` is not on this machine's PATH"
                )));
            };
            if let Some(minimal) = &mut self.minimal {
                minimal.add_program(&path, &Path::new("/usr/bin").join(tool));
            }
            self.prefixes.add_program(tool)?;
        }
        Ok(())
    }

    pub fn add_libraries(&mut self, libraries: &[String]) -> Result<()> {
        if !self.packs_host_files() {
            return Ok(());
        }
        for name in libraries {
            let Some(path) = self.linker.host_library(name) else {
                return Err(Error::input(format!(
                    "this machine's loader does not know the library `{name}`"
                )));
            };
            if let Some(minimal) = &mut self.minimal {
                minimal.add_library(name);
            }
            self.prefixes.add_library(&path)?;
            self.prefixes
                .add_libraries(&self.linker.closure(&Place::Host(path), &[]))?;
        }
        Ok(())
    }

    /// Whether the base comes from this machine.
    fn packs_host_files(&self) -> bool {
        self.minimal.is_some() || self.prefixes.has_system
    }

    pub fn follow_symlinks(&mut self) -> Result<()> {
        for item in self.layers.tree.entries() {
            if let Node::Symlink(target) = &item.node
                && target.starts_with(b"/")
            {
                match self.linker.place(target) {
                    (Place::Host(path), _) => self.prefixes.add_link_target(&path)?,
                    (Place::Tree(_), alias) => self.aliases.extend(alias.cloned()),
                }
            }
        }
        Ok(())
    }

    /// Fills in what follows from the suite's program, and from the binaries that it wraps. Those
    /// are a guess, so it returns what is wrong with them, and does not fail.
    pub fn examine(
        &mut self,
        suite: &mut Suite,
        program: Place,
        wrapped: &Wrapped,
    ) -> Result<Vec<String>> {
        self.prefixes.add_named_by(suite)?;
        for word in &wrapped.named {
            self.prefixes.add_named(word)?;
        }
        let wrapped_interpreter = self.capture_wrapped_programs(suite);
        let mut requirements = self.checked_requirements(suite, program)?;
        let mut warnings = Vec::new();
        for path in &wrapped.binaries {
            match self.checked_requirements(suite, Place::Tree(path.clone())) {
                Ok(started) => Arc::make_mut(&mut requirements).add_started(&started),
                Err(Error::Input { message, .. }) => {
                    let name = suite.case_name();
                    warnings.push(format!("{name} may be unable to start {path}: {message}"));
                }
                Err(other) => return Err(other),
            }
        }

        let interpreter = requirements
            .uncapturable
            .as_deref()
            .or(wrapped_interpreter.as_deref())
            .or(wrapped.uncapturable.as_deref())
            .or(framework::of(suite.kind).profile().interpreter);
        suite.library_path = requirements.library_path.clone();
        extend_unique(&mut suite.library_path, &self.shared_library_path);
        if self.minimal.is_some()
            && let Some(name) = interpreter
        {
            suite.host_userland = true;
            self.host_interpreters.insert(name.to_owned());
            self.loose_libraries
                .add(&requirements.host_libraries, suite);
        }
        requirements.fill_in_gpu_use(suite, &self.kpack_targets);
        Ok(warnings)
    }

    fn checked_requirements(&mut self, suite: &Suite, program: Place) -> Result<Arc<Requirements>> {
        let requirements = self.requirements(Invocation {
            program,
            library_path: own_library_path(suite),
        })?;
        self.check_needs(suite, &requirements)?;
        Ok(requirements)
    }

    /// Rewrites the command's first word into the form that a sandbox runs.
    pub fn locate(&mut self, suite: &mut Suite) -> Result<Place> {
        let word = suite.command[0].clone();
        if !word.starts_with(['/', '$'])
            && let Some(path) = self.find_in_tree(&word)?
        {
            suite.command[0] = format!("{ROOT}/{path}");
        }
        let (place, alias) = self.linker.place(suite.command[0].as_bytes());
        self.aliases.extend(alias.cloned());
        if let Place::Tree(path) = &place {
            if let Some(link) = self.layers.link_to_outside(path)
                && let Ok(real) = link.canonicalize()
            {
                self.prefixes.add_program(&link.to_string_lossy())?;
                return Ok(Place::Host(real));
            }
            self.check_executable(path)?;
        }
        Ok(place)
    }

    /// A relative path must be in the tree. A bare name may be at its root, in `bin`, or neither.
    fn find_in_tree(&self, word: &str) -> Result<Option<String>> {
        let path = word.trim_start_matches("./");
        let is_there = |path: &str| {
            self.layers.is_file(path.as_bytes())
                || self.layers.link_to_outside(path.as_bytes()).is_some()
        };
        if is_there(path) {
            return Ok(Some(path.to_owned()));
        }
        if word.contains('/') {
            return Err(self.not_in_tree(path));
        }
        let in_bin = format!("bin/{word}");
        if is_there(&in_bin) {
            return Ok(Some(in_bin));
        }
        Ok(None)
    }

    fn check_executable(&self, path: &BString) -> Result<()> {
        let tree = &self.layers.tree;
        match tree.resolve(path).and_then(|real| tree.get(&real)) {
            Some(Node::File {
                executable: true, ..
            }) => Ok(()),
            Some(Node::File { .. }) => Err(Error::input(format!("{path:?} is not executable"))
                .hint("give it the execute bit with `chmod +x`")),
            _ => Err(self.not_in_tree(&path.to_str_lossy())),
        }
    }

    fn not_in_tree(&self, path: &str) -> Error {
        let error = Error::input(format!("no artifact has the program {path:?}"));
        let name = file_name(path.as_bytes());
        match self
            .layers
            .tree
            .entries()
            .iter()
            .find(|other| file_name(&other.path) == name)
        {
            Some(namesake) => error.hint(format!("did you mean {:?}?", namesake.path)),
            None => error.hint("paths in commands are relative to the tree"),
        }
    }

    /// A wrapper such as `env` is told which program of this machine to start. If one of those
    /// cannot be captured, this captures none and returns its name.
    fn capture_wrapped_programs(&mut self, suite: &Suite) -> Option<String> {
        let arguments = suite.command[1..].iter();
        let wrapped =
            arguments.filter(|word| word.starts_with("/usr/bin/") || word.starts_with("/bin/"));
        for word in wrapped.clone() {
            let name = file_name(word.as_bytes());
            if is_uncapturable(name) {
                return Some(name.to_str_lossy().into_owned());
            }
        }
        if let Some(minimal) = &mut self.minimal {
            for path in wrapped.map(Path::new).filter(|path| path.is_file()) {
                minimal.add_program(path, path);
            }
        }
        None
    }

    /// Refuses a suite whose program loads a file from an artifact that its `needs` leave out.
    fn check_needs(&self, suite: &Suite, requirements: &Requirements) -> Result<()> {
        if suite.needs.len() >= self.layers.layers.len() {
            return Ok(());
        }
        for path in &requirements.files {
            if !self
                .layers
                .holders(path)
                .any(|artifact| suite.needs.contains(&artifact))
            {
                let error = Error::input(format!(
                    "{path:?} is in the artifact `{}`",
                    self.layers.holder_name(path)
                ));
                return Err(error.hint("add that to the suite's `needs`"));
            }
        }
        Ok(())
    }

    /// Many suites run one program, so each invocation is examined once.
    fn requirements(&mut self, invocation: Invocation) -> Result<Arc<Requirements>> {
        if let Some(known) = self.examined.get(&invocation) {
            return Ok(Arc::clone(known));
        }
        let mut requirements = Requirements::default();
        if let Some(binary) = self.follow_interpreters(&invocation.program, &mut requirements)? {
            self.follow_libraries(&binary, &invocation.library_path, &mut requirements)?;
        }
        let requirements = Arc::new(requirements);
        self.examined.insert(invocation, Arc::clone(&requirements));
        Ok(requirements)
    }

    /// Goes from a script to its interpreter until it reaches a binary, and captures the programs
    /// on the way. Returns `None` if the rest of the way lies in a userland that is not captured.
    fn follow_interpreters(
        &mut self,
        program: &Place,
        requirements: &mut Requirements,
    ) -> Result<Option<Place>> {
        let mut place = program.clone();
        let mut depth = 0;
        loop {
            match &place {
                Place::Tree(path) => requirements.files.extend(self.layers.tree.resolve(path)),
                Place::Host(word) => {
                    let name = word.file_name().unwrap_or_default().to_string_lossy();
                    if !self.prefixes.has_system && is_uncapturable(name.as_bytes()) {
                        requirements.uncapturable = Some(name.into_owned());
                        return Ok(None);
                    }
                    if !self.packs_host_files() {
                        return Ok(None);
                    }
                    let Some(source) = self.machine.find_program(&word.to_string_lossy()) else {
                        return Err(Error::input(format!(
                            "the program {word:?} is in no artifact, and not on this machine"
                        )));
                    };
                    if let Some(minimal) = &mut self.minimal {
                        minimal.add_program(&source, &Path::new("/usr/bin").join(word));
                    }
                    self.prefixes.add_program(&word.to_string_lossy())?;
                    place = Place::Host(source);
                }
            }
            match interpreter(&self.linker.on_disk(&place).unwrap_or_default()) {
                Some(next) if depth < MAX_SCRIPT_DEPTH => {
                    (place, _) = self.linker.place(next.as_bytes())
                }
                _ => return Ok(Some(place)),
            }
            depth += 1;
        }
    }

    fn follow_libraries(
        &mut self,
        binary: &Place,
        library_path: &[BString],
        requirements: &mut Requirements,
    ) -> Result<()> {
        let Some(elf) = self.linker.elf(binary) else {
            return Ok(());
        };
        let closure = self.linker.closure(binary, library_path);
        if self.packs_host_files() && !closure.missing.is_empty() {
            let missing = closure.missing.join(", ");
            let error = Error::input(format!(
                "its program needs {missing}, found in no artifact and not on this machine"
            ));
            return Err(error.hint(
                "add the artifact that has it, or put its folder in LD_LIBRARY_PATH while packing",
            ));
        }

        if let Some(minimal) = &mut self.minimal {
            minimal.add_dependencies(binary, &closure);
        }
        self.prefixes.add_libraries(&closure)?;
        self.processor = elf.machine;
        requirements.find_gpu_use(self.linker, binary, &closure);
        if self.prefixes.has_system && has_cpu_opencl() {
            requirements.allow_cpu_opencl();
        }
        self.aliases.extend(closure.aliases);
        requirements.files.extend(closure.tree);
        if matches!(binary, Place::Tree(_)) {
            requirements.host_libraries = closure.host;
        }
        requirements.library_path = closure.library_path;
        Ok(())
    }
}

fn kpack_targets(layer: &Layer) -> BTreeSet<String> {
    layer
        .tree
        .entries()
        .iter()
        .filter_map(|file| kpack_target(&file.path))
        .collect()
}

fn own_library_path(suite: &Suite) -> Vec<BString> {
    let value = suite.variable("LD_LIBRARY_PATH").unwrap_or_default();
    let absolute = |folder: &str| {
        if folder.starts_with(['/', '$']) {
            folder.into()
        } else {
            format!("{}/{folder}", suite.cwd).into()
        }
    };
    value
        .split(':')
        .filter(|folder| !folder.is_empty())
        .map(absolute)
        .collect()
}

fn extend_unique(list: &mut Vec<String>, more: &[String]) {
    for item in more {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}
