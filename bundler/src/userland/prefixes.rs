//! Follows what tests use beyond the tree and the base, and takes each environment or SDK whole.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use bstr::ByteSlice;
use foldhash::HashSet;
use rayon::prelude::*;
use rockrun_registry::{Progress, Scanned, Store};

use super::{
    interpreter::interpreter,
    link::{Closure, Linker, Place},
    machine::{Machine, is_program},
    python::{Python, is_python},
    system,
    taken::{Folder, Taken},
};
use crate::{Alias, Artifact, Environment, Error, Result, Suite, suite::absolute_paths};

pub(crate) struct Prefixes<'a> {
    linker: &'a Linker<'a>,
    machine: &'a Machine,
    /// The base is the captured one. With any other, only what `paths` names is taken.
    pub has_system: bool,
    taken: Taken,
    seen_programs: HashSet<String>,
    seen_paths: HashSet<PathBuf>,
    seen_libraries: HashSet<PathBuf>,
    /// The aliases of the tree that paths have led through.
    aliases: BTreeSet<Alias>,
    /// Each folder that has a program in use, and the one that tests are to search in its place.
    program_folders: BTreeMap<PathBuf, PathBuf>,
    /// The folders in which the loader finds libraries, other than through `$ORIGIN`.
    library_folders: Vec<PathBuf>,
    /// The folders that Python knows by their absolute paths.
    module_folders: Vec<PathBuf>,
    variables: BTreeMap<String, String>,
}

impl<'a> Prefixes<'a> {
    pub fn new(linker: &'a Linker<'a>, machine: &'a Machine, has_system: bool) -> Self {
        Self {
            linker,
            machine,
            has_system,
            taken: Taken::default(),
            seen_programs: HashSet::default(),
            seen_paths: HashSet::default(),
            seen_libraries: HashSet::default(),
            aliases: BTreeSet::new(),
            program_folders: BTreeMap::new(),
            library_folders: Vec::new(),
            module_folders: Vec::new(),
            variables: BTreeMap::new(),
        }
    }

    /// Takes what `paths` in `rockrun.toml` names.
    pub fn add_declared(&mut self, path: &Path) -> Result<()> {
        let shown = path.display();
        let Some(real) = self.follow(path) else {
            return Err(Error::input(format!(
                "`paths` has {shown}, which is no absolute path of this machine"
            )));
        };
        if self.machine.is_shared(&real) || !Alias::is_possible(&real.to_string_lossy()) {
            return Err(Error::input(format!("`paths` cannot take all of {shown}"))
                .hint("name the parts of it that the tests use"));
        }
        if real.is_dir() {
            return self.take_folder(&real);
        }
        if !self.is_packed(&real) {
            self.taken.files.insert(real);
        }
        Ok(())
    }

    /// Takes what a suite's command and variables name.
    pub fn add_named_by(&mut self, suite: &Suite) -> Result<()> {
        if !self.has_system {
            return Ok(());
        }
        for text in suite
            .command
            .iter()
            .map(String::as_str)
            .chain(suite.variable_values())
        {
            for path in absolute_paths(text) {
                self.add_named(path)?;
            }
        }
        Ok(())
    }

    /// Takes a program on `PATH`, or what lies at an absolute path, if that is code or part of a prefix.
    pub fn add_named(&mut self, word: &str) -> Result<()> {
        if !word.starts_with('/') {
            return self.add_program(word);
        }
        let path = Path::new(word);
        // CMake copies the whole of a search path into a test's variables.
        let is_inherited = self
            .machine
            .search_path
            .iter()
            .chain(&self.machine.library_path)
            .any(|folder| folder == path);
        let is_in_tree = matches!(self.linker.place(word.as_bytes()).0, Place::Tree(_));
        if !self.has_system
            || is_inherited
            || (is_in_tree && !is_python(path))
            || !self.seen_paths.insert(path.to_owned())
        {
            return Ok(());
        }
        if is_program(path) && (is_in_tree || self.machine.provides(path)) {
            return self.add_program(word);
        }
        self.add_link_target(path)
    }

    /// Takes where a symlink leads, unless that is mere data of no prefix, which may be private.
    pub fn add_link_target(&mut self, path: &Path) -> Result<()> {
        if self.has_system && self.machine.provides(path) {
            self.take(path)?;
        }
        Ok(())
    }

    /// Takes a program that is started by this name or path, and all that starting it takes.
    pub fn add_program(&mut self, word: &str) -> Result<()> {
        if !self.has_system || !self.seen_programs.insert(word.to_owned()) {
            return Ok(());
        }
        let Some(found) = self.machine.find_program(word) else {
            return Ok(());
        };
        let program = behind_shim(&found).unwrap_or_else(|| found.clone());
        if !word.contains('/')
            && let (Some(searched), Some(real)) = (found.parent(), program.parent())
        {
            self.program_folders
                .insert(searched.to_owned(), real.to_owned());
        }
        self.take(&program)?;
        if is_python(&program)
            && let Some(python) = Python::ask(&program)
        {
            self.add_python(python)?;
        }
        match interpreter(&program) {
            Some(next) => self.add_program(&next),
            None => self.add_libraries(&self.linker.closure(&Place::Host(program), &[])),
        }
    }

    fn add_python(&mut self, python: Python) -> Result<()> {
        self.take(&python.executable)?;
        for prefix in &python.prefixes {
            if let Some(real) = self.follow(prefix)
                && self.machine.prefix_of(&real).is_some()
            {
                self.take(&real)?;
            }
        }
        for folder in &python.module_folders {
            if let Some(real) = self.follow(folder)
                && real
                    .read_dir()
                    .is_ok_and(|mut entries| entries.next().is_some())
                && !self.machine.is_shared(&real)
            {
                self.take_folder(&real)?;
                let is_found_anywhere =
                    system::has_absolute(&real) || python.finds_beside_itself(folder);
                if !is_found_anywhere && !self.module_folders.contains(&real) {
                    self.module_folders.push(real);
                }
            }
        }
        self.variables.extend(
            python
                .user_base
                .map(|folder| ("PYTHONUSERBASE".into(), folder)),
        );
        Ok(())
    }

    /// Takes the libraries of this machine that something links.
    pub fn add_libraries(&mut self, closure: &Closure) -> Result<()> {
        closure
            .host
            .values()
            .try_for_each(|path| self.add_library(path))
    }

    /// `path` is as the loader would spell it.
    pub fn add_library(&mut self, path: &Path) -> Result<()> {
        if !self.has_system || !self.seen_libraries.insert(path.to_owned()) {
            return Ok(());
        }
        let is_from_origin = path.components().any(|name| name == Component::ParentDir);
        if let Some(folder) = path.parent()
            && !is_from_origin
            && !self.library_folders.iter().any(|known| known == folder)
        {
            self.library_folders.push(folder.to_owned());
        }
        self.take(path)
    }

    /// Takes the prefix to which a path belongs, or else just its file.
    fn take(&mut self, path: &Path) -> Result<()> {
        let Some(real) = self.follow(path) else {
            return Ok(());
        };
        // A virtual environment's interpreter is a link that leads out of it.
        let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
        let link = folder
            .zip(path.file_name())
            .map(|(folder, name)| folder.join(name));
        for each in link.iter().chain([&real]) {
            if !self.is_packed(each)
                && let Some(prefix) = self.machine.prefix_of(each)
            {
                self.take_folder(prefix)?;
            }
        }
        if real.is_file() && !self.is_packed(&real) {
            self.taken.files.insert(real);
        }
        Ok(())
    }

    fn take_folder(&mut self, path: &Path) -> Result<()> {
        if self.is_packed(path) {
            return Ok(());
        }
        let folder = Folder::scan(path, &self.machine.private)?;
        let mut targets = Vec::new();
        let mut code = Vec::new();
        for (name, item) in &folder.items {
            let location = || path.join(OsStr::from_bytes(name));
            match item {
                Scanned::Symlink(_) => targets.push(location()),
                Scanned::File(file) if file.is_executable() || name.contains_str(".so") => {
                    code.push(location())
                }
                _ => {}
            }
        }
        self.taken.folders.push(folder);
        if !self.has_system {
            return Ok(());
        }
        // Tests may load any of its libraries, and those may need another prefix.
        let linker = self.linker;
        let closures: Vec<Closure> = code
            .into_par_iter()
            .map(|file| linker.closure(&Place::Host(file), &[]))
            .collect();
        for library in closures.iter().flat_map(|closure| closure.host.values()) {
            if !library.starts_with(path) {
                self.add_library(library)?;
            }
        }
        for link in targets {
            if link
                .canonicalize()
                .is_ok_and(|real| !real.starts_with(path))
            {
                self.add_link_target(&link)?;
            }
        }
        Ok(())
    }

    /// Whether the tree, the base or a prefix has a path. The folders above it are no links.
    fn is_packed(&mut self, path: &Path) -> bool {
        if let Some((alias, _)) = Alias::locate(&self.linker.view.aliases, path) {
            self.aliases.insert(alias.clone());
            return true;
        }
        (self.has_system && system::has_absolute(path)) || self.taken.has_in_a_folder(path)
    }

    /// Returns where an absolute path leads, and takes each link on the way.
    fn follow(&mut self, path: &Path) -> Option<PathBuf> {
        // This also rules out a loop of links.
        let real = path.canonicalize().ok().filter(|_| path.is_absolute())?;
        let mut reached = PathBuf::new();
        for name in path.components() {
            let next = reached.join(name);
            let end = next.canonicalize().ok()?;
            if let Ok(target) = next.read_link() {
                if !self.is_packed(&next) {
                    self.taken.links.insert(next, end.clone());
                }
                self.follow(&reached.join(target))?;
            }
            reached = end;
        }
        Some(real)
    }

    /// Stores all that was taken, and returns it with what lets tests find it.
    pub fn store(
        mut self,
        store: &Store,
        progress: &dyn Progress,
        aliases: &mut BTreeSet<Alias>,
        notes: &mut Vec<String>,
    ) -> Result<(Vec<Artifact>, Environment)> {
        let search_path = self.search_path();
        let library_path = self.library_path();
        let mut linked_folders = std::mem::take(&mut self.library_folders);
        linked_folders
            .retain(|folder| !system::has_absolute(folder) && !library_path.contains(folder));
        let searched = [&search_path[..], &library_path, &linked_folders].concat();
        for folder in &searched {
            self.follow(folder);
        }
        aliases.append(&mut self.aliases);
        let artifacts = self
            .taken
            .store(store, progress, &searched, aliases, notes)?;
        let texts = |folders: Vec<PathBuf>| {
            folders
                .iter()
                .map(|folder| folder.display().to_string())
                .collect()
        };
        let environment = Environment {
            search_path: texts(search_path),
            library_path: texts(library_path),
            linked_folders: texts(linked_folders),
            variables: self.variables,
            module_folders: texts(self.module_folders),
        };
        Ok((artifacts, environment))
    }

    fn lies_in_a_prefix(&self, folder: &Path) -> bool {
        folder
            .canonicalize()
            .is_ok_and(|real| self.taken.has_in_a_folder(&real))
    }

    /// This machine's `PATH`, without the folders that tests do not get.
    fn search_path(&self) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        for folder in &self.machine.search_path {
            let kept = match self.program_folders.get(folder) {
                Some(real) => real,
                None if Machine::is_usual(folder) || self.lies_in_a_prefix(folder) => folder,
                None => continue,
            };
            if !folders.contains(kept) {
                folders.push(kept.clone());
            }
        }
        while folders
            .last()
            .is_some_and(|folder| Machine::is_usual(folder))
        {
            folders.pop();
        }
        folders
    }

    /// The same for `LD_LIBRARY_PATH`. A toolkit's stubs would hide the driver.
    fn library_path(&self) -> Vec<PathBuf> {
        let mut folders = self.machine.library_path.clone();
        folders.retain(|folder| {
            (self.library_folders.contains(folder) || self.lies_in_a_prefix(folder))
                && !folder.ends_with("stubs")
        });
        folders
    }
}

/// The program that a version manager's shim would start, as those of pyenv and asdf do.
fn behind_shim(program: &Path) -> Option<PathBuf> {
    let folder = program
        .parent()
        .filter(|folder| folder.ends_with("shims"))?;
    if is_python(program) {
        return Some(Python::ask(program)?.executable);
    }
    let beside_python = Python::ask(&folder.join("python3"))?
        .executable
        .with_file_name(program.file_name()?);
    beside_python.exists().then_some(beside_python)
}
