//! Imports CTest's tests, from build trees and install trees.

mod evaluate;
mod fold;
mod paths;
mod properties;

use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};

use self::{evaluate::TEST_FILE, fold::fold, paths::Relocation};
use crate::{
    Alias, Entry, EnvChange, Error, Kind, Packer, ROOT, Result, Suite,
    categories::Categories,
    layers::Layers,
    tree_path::{file_name, join, parent},
    userland::{Linker, Programs},
};

/// Any of these marks a ROCm install tree, whose tests expect `ROCM_PATH`.
const ROCM_SIGNS: [&str; 3] = [".kpack", "lib/libamdhip64.so", "lib/rocm_sysdeps"];

/// One CTest test, or one category of a binary.
#[derive(Clone, Debug, Default)]
pub(crate) struct Test {
    pub entry: Entry,
    /// How it would run on its own.
    pub suite: Suite,
    /// Its framework, where that is declared and not guessed.
    known_kind: Option<Kind>,
    /// The suite's name is the user's, and is not to have the program's added.
    keeps_name: bool,
    /// The folder on this machine whose file declares it.
    folder: PathBuf,
    /// Where ctest would be started, from which a relative working directory counts.
    start: PathBuf,
    environment: Vec<String>,
    modifications: Vec<String>,
    /// The name that it was declared with, which for a stub is its binary's path.
    stub_name: String,
    /// Of a stub's cases, the one that it stands for; or those that have tests of their own.
    only: Option<String>,
    without: Vec<String>,
}

impl Test {
    fn new(name: &str, command: Vec<String>, folder: PathBuf) -> Self {
        let suite = Suite { command, cwd: folder.to_string_lossy().into_owned(), ..Suite::default() };
        Self {
            entry: Entry { name: name.into(), ..Entry::default() },
            suite,
            folder,
            stub_name: name.into(),
            ..Self::default()
        }
    }

    /// A part of a suite that the user has declared.
    pub fn of_suite(suite: &Suite) -> Self {
        Self { suite: suite.clone(), known_kind: Some(suite.kind), keeps_name: true, ..Self::default() }
    }

    /// Takes what a `[[suite]]` says of all the tests that it imports.
    fn inherit(&mut self, template: &Suite) {
        let Suite { command, cwd, env, judge, mut schedule, .. } = std::mem::take(&mut self.suite);
        schedule.serial |= template.schedule.serial;
        self.suite =
            Suite { command, cwd, env: [template.env.clone(), env].concat(), judge, schedule, ..template.clone() };
    }
}

/// The folders of the tree that have a test file, the shallowest first.
pub(crate) fn test_folders(layers: &Layers) -> Vec<String> {
    let files = layers.tree.entries().iter().filter(|entry| file_name(&entry.path) == TEST_FILE.as_bytes());
    let mut folders: Vec<String> = files.map(|entry| parent(&entry.path).to_str_lossy().into_owned()).collect();
    folders.sort_by_key(|folder| Path::new(folder).components().count());
    folders
}

fn on_disk(layers: &Layers, folder: &str) -> Option<PathBuf> {
    Some(layers.on_disk(&join(folder.as_bytes(), TEST_FILE.as_bytes()))?.parent()?.to_owned())
}

/// Where the tree's CMake build folders were made, and must appear again. A build folder's files
/// are full of its own path and its sources', so with one present every other folder appears too.
pub(crate) fn build_aliases(layers: &Layers) -> Vec<Alias> {
    let mut aliases: Vec<Alias> = Vec::new();
    for inside in test_folders(layers) {
        let is_covered = aliases.iter().any(|alias| Path::new(&inside).starts_with(&alias.inside));
        let origin = on_disk(layers, &inside).filter(|_| !is_covered).and_then(|folder| evaluate::origin(&folder));
        aliases.extend(origin.filter(|outside| Alias::is_possible(outside)).map(|outside| Alias { outside, inside }));
    }
    if !aliases.is_empty() {
        aliases.extend(layers.aliases());
    }
    aliases.sort();
    aliases.dedup();
    aliases
}

/// A value of CMake's cache in a build folder.
fn cached(build: &Path, key: &str) -> Option<Vec<u8>> {
    let cache = std::fs::read(build.join("CMakeCache.txt")).ok()?;
    Some(cache.lines().find_map(|line| line.strip_prefix(key.as_bytes()))?.to_vec())
}

/// The source folder that a build folder was configured from.
pub(crate) fn source_folder(build: &Path) -> Option<PathBuf> {
    Some(cached(build, "CMAKE_HOME_DIRECTORY:INTERNAL=")?.to_path().ok()?.to_owned())
}

pub(crate) fn project_name(build: &Path) -> Option<String> {
    Some(cached(build, "CMAKE_PROJECT_NAME:STATIC=")?.to_str_lossy().into_owned())
}

/// What an import has to work with.
pub(crate) struct Import<'a, 'p> {
    pub packer: &'a Packer<'a>,
    pub layers: &'a Layers,
    pub programs: &'a mut Programs<'p>,
    /// The command that packs the same inputs, if they came from the command line.
    pub command: Option<&'a str>,
    pub notes: &'a mut Vec<String>,
}

impl Import<'_, '_> {
    /// Appends the suites of every test file under the folder `under`. An empty `template.name` names them by their folders.
    pub fn ctest(
        &mut self,
        under: &str,
        template: &Suite,
        categories: Option<&Categories>,
        suites: &mut Vec<Suite>,
    ) -> Result<()> {
        let (layers, linker) = (self.layers, self.programs.linker);
        let aliases = build_aliases(layers);
        let relocation = Relocation::new(layers, &aliases);
        self.programs.aliases.extend(aliases);
        let mut template = template.clone();
        if ROCM_SIGNS.iter().any(|path| layers.tree.resolve(path.as_bytes()).is_some()) {
            template.env.insert(0, EnvChange::set("ROCM_PATH", ROOT));
        }
        let (mut visited, mut builds, mut found) = (HashSet::default(), Vec::<String>::new(), false);
        for root in test_folders(layers).into_iter().filter(|root| Path::new(root).starts_with(under)) {
            // In a build tree, ctest runs what the top file leads to, and nothing else.
            let folder =
                on_disk(layers, &root).filter(|_| !builds.iter().any(|build| Path::new(&root).starts_with(build)));
            let Some(folder) =
                folder.and_then(|folder| folder.canonicalize().ok()).filter(|folder| !visited.contains(folder))
            else {
                continue;
            };
            let (evaluated, source) = (self.packer.evaluate(&folder)?, source_folder(&folder));
            builds.extend(source.as_ref().map(|_| root.clone()));
            let absent = evaluated.folders.iter().filter(|(_, present)| !present && source.is_none());
            self.notes.extend(absent.map(|(path, _)| {
                format!(
                    "{} has no {TEST_FILE}, though another names it: is an artifact missing?",
                    relocation.apply(&path.to_string_lossy()).replace(&format!("{ROOT}/"), "")
                )
            }));
            visited.extend(evaluated.folders.into_iter().map(|(path, _)| path));

            let holder = layers.holder_name(&join(root.as_bytes(), TEST_FILE.as_bytes()));
            let mut tests = evaluated.tests;
            for test in &mut tests {
                test.settle_environment()?;
                test.inherit(&template);
                let below = join(
                    root.as_bytes(),
                    test.folder.strip_prefix(&folder).unwrap_or("".as_ref()).as_os_str().as_encoded_bytes(),
                );
                let name = if template.name.is_empty() {
                    below
                } else {
                    join(template.name.as_bytes(), below[under.len()..].trim_start_with(|c| c == '/'))
                };
                test.suite.name = if name.is_empty() { holder.into() } else { name.to_string() };
                test.suite.component = format!("/{root}");
                test.relocate(&relocation, linker, self.packer.configuration.as_deref());
                self.check(test, linker, source.as_deref())?;
                test.check_conditions()?;
                categories.map_or(Ok(()), |categories| categories.label(&mut test.entry))?;
            }
            found |= !tests.is_empty();
            follow_resource_file(&mut tests);
            self.add(tests, suites)?;
        }
        let hint =
            "a multi-configuration build needs --config; a script that lists no tests may need its binaries to load";
        if found {
            Ok(())
        } else {
            Err(Error::input(format!(
                "no {TEST_FILE} under {:?} declares a test",
                if under.is_empty() { "." } else { under }
            ))
            .hint(hint))
        }
    }

    fn check(&self, test: &Test, linker: &Linker, source: Option<&Path>) -> Result<()> {
        let (name, program) = (&test.entry.name, &test.suite.command[0]);
        if program.contains("_NOT_BUILT") {
            return Err(Error::input(format!(
                "the test program {} has not been built",
                program.split("_NOT_BUILT").next().unwrap_or_default()
            ))
            .hint("build it, and pack again"));
        } else if program == "NOT_AVAILABLE" {
            return Err(Error::input(format!("the test {name} is not available in this configuration"))
                .hint("name one with --config, such as --config Release"));
        }
        let outside = test.outside_path(linker).filter(|_| !test.entry.disabled);
        outside.map_or(Ok(()), |path| paths::needs_folder(test, &path, source, self.command))
    }

    /// Opens the tests that can be, and appends their suites. A program that cannot run is not an
    /// error here: as under ctest, its tests will fail, and the others still run.
    pub fn add(&mut self, tests: Vec<Test>, suites: &mut Vec<Suite>) -> Result<()> {
        let mut kinds = HashMap::default();
        let mut kind = |test: &Test| {
            test.known_kind.or_else(|| {
                *kinds
                    .entry(test.suite.command[0].clone())
                    .or_insert_with_key(|program| self.programs.framework(program))
            })
        };
        let first = suites.len();
        fold(tests.into_iter().map(|test| (kind(&test), test)).collect(), suites);
        let mut troubles = Vec::new();
        for suite in &mut suites[first..] {
            match self.programs.examine(suite) {
                Err(Error::Input { message, .. })
                    if !suite.is_standby && suite.entries.iter().any(|entry| !entry.disabled) =>
                {
                    troubles.push(format!(
                        "{} will fail unless another test makes its program: {message}",
                        suite.case_name()
                    ));
                }
                Err(Error::Input { .. }) | Ok(()) => {}
                Err(other) => return Err(other),
            }
        }
        let more = troubles.len().saturating_sub(10);
        self.notes
            .extend(troubles.into_iter().take(10).chain((more > 0).then(|| format!("and {more} more like that"))));
        Ok(())
    }
}

/// Tests that use resources run after the one that describes them, and bring it with them.
fn follow_resource_file(tests: &mut [Test]) {
    const FIXTURE: &str = "(resources)";
    if tests.iter().any(|test| test.suite.schedule.resource_file.is_some()) {
        for schedule in tests.iter_mut().map(|test| &mut test.suite.schedule) {
            schedule.sets_up.extend(schedule.resource_file.as_ref().map(|_| FIXTURE.into()));
            schedule.requires.extend((!schedule.resources.is_empty()).then(|| FIXTURE.into()));
        }
    }
}
