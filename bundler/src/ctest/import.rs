//! Turns the CTest files under a folder of the tree into suites.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use foldhash::HashSet;

use super::{
    declarations::NamedFolder,
    evaluate::Evaluator,
    folders::{TEST_FILE, build_aliases, source_folder, test_folder_on_disk, test_folders},
    paths::{missing_folder_error, resolve_program, unpacked_path},
    properties::DeclaredTest,
    relocation::Relocation,
};
use crate::{
    EnvChange, Error, ROOT, Result, Suite,
    categories::{Categories, Labeller},
    fold::check_conditions,
    layers::Layers,
    suite_list::SuiteList,
    test::Test,
    tree_path::join,
    userland::{Linker, Machine},
};

/// Any of these marks a ROCm install tree, whose tests expect `ROCM_PATH`.
const ROCM_SIGNS: [&str; 3] = [".kpack", "lib/libamdhip64.so", "lib/rocm_sysdeps"];

pub(crate) struct Importer<'a> {
    pub evaluator: Evaluator<'a>,
    pub layers: &'a Layers,
    pub linker: &'a Linker<'a>,
    /// This machine, if what tests name of it is packed unasked.
    pub machine: Option<&'a Machine>,
    /// The command that packs the same inputs, if they came from the command line.
    pub pack_command: Option<&'a str>,
}

/// A folder in which ctest could be started.
struct TopFolder<'a> {
    in_tree: &'a str,
    on_disk: PathBuf,
    /// The name of the artifact that has its test file.
    artifact: &'a str,
    /// The project's source folder, if this is a build tree.
    source: Option<PathBuf>,
}

impl Importer<'_> {
    /// Adds the suites of every test file under the folder `under`. If the template has no name,
    /// they are named after their folders.
    pub fn import(
        &self,
        under: &str,
        template: &Suite,
        categories: Option<&Categories>,
        list: &mut SuiteList,
    ) -> Result<()> {
        let aliases = build_aliases(self.layers);
        let relocation = Relocation::new(self.layers, &aliases);
        list.programs.aliases.extend(aliases);
        let template = self.with_rocm_path(template);
        let mut labeller = categories.map(Labeller::new);

        let mut visited = HashSet::<PathBuf>::default();
        let mut build_trees = Vec::new();
        let mut found_tests = false;
        for folder in &test_folders(self.layers) {
            // In a build tree, ctest runs what the top file leads to, and nothing else.
            let is_in_build_tree = build_trees
                .iter()
                .any(|build| Path::new(folder).starts_with(build));
            if is_in_build_tree || !Path::new(folder).starts_with(under) {
                continue;
            }
            let Some(top) = self.unvisited_top_folder(folder, &visited) else {
                continue;
            };
            let declarations = self.evaluator.evaluate(&top.on_disk)?;
            if top.source.is_some() {
                build_trees.push(folder);
            } else {
                note_missing_folders(&declarations.folders, &relocation, list.notes);
            }
            visited.extend(declarations.folders.into_iter().map(|named| named.path));

            let finish = |declared: DeclaredTest| {
                let name = suite_name(&declared, &top, &template.name, under);
                let mut test = declared.finish()?;
                inherit(&mut test.suite, &template);
                test.suite.name = name;
                test.suite.component = format!("/{}", top.in_tree);
                relocation.apply_to_suite(&mut test.suite);
                resolve_program(&mut test.suite, self.linker, self.evaluator.configuration);
                self.check(&test, &top)?;
                if let Some(labeller) = &mut labeller {
                    labeller.label(&mut test.entry)?;
                }
                Ok(test)
            };
            let mut tests: Vec<Test> = declarations
                .tests
                .into_iter()
                .map(finish)
                .collect::<Result<_>>()?;
            found_tests |= !tests.is_empty();
            make_resource_file_a_fixture(&mut tests);
            list.add_tests(tests)?;
        }
        if !found_tests {
            return Err(no_tests_error(under));
        }
        Ok(())
    }

    fn with_rocm_path(&self, template: &Suite) -> Suite {
        let mut template = template.clone();
        if ROCM_SIGNS
            .iter()
            .any(|path| self.layers.tree.resolve(path.as_bytes()).is_some())
        {
            template.env.insert(0, EnvChange::set("ROCM_PATH", ROOT));
        }
        template
    }

    fn unvisited_top_folder<'a>(
        &'a self,
        in_tree: &'a str,
        visited: &HashSet<PathBuf>,
    ) -> Option<TopFolder<'a>> {
        let on_disk = test_folder_on_disk(self.layers, in_tree)?
            .canonicalize()
            .ok()?;
        if visited.contains(&on_disk) {
            return None;
        }
        let artifact = self
            .layers
            .holder_name(&join(in_tree.as_bytes(), TEST_FILE.as_bytes()));
        let source = source_folder(&on_disk);
        Some(TopFolder {
            in_tree,
            on_disk,
            artifact,
            source,
        })
    }

    /// Refuses a test that could not run on the GPU host as it would under ctest here.
    fn check(&self, test: &Test, top: &TopFolder) -> Result<()> {
        let name = &test.entry.name;
        let program = &test.suite.command[0];
        if let Some((target, _)) = program.split_once("_NOT_BUILT") {
            let error = Error::input(format!("the test program {target} has not been built"));
            return Err(error.hint("build it, and pack again"));
        }
        if program == "NOT_AVAILABLE" {
            let error = Error::input(format!(
                "the test {name} is not available in this configuration"
            ));
            return Err(error.hint("name one with --config, such as --config Release"));
        }
        let is_taken = |path: &Path| self.machine.is_some_and(|machine| machine.provides(path));
        if !test.entry.disabled
            && let Some(path) = unpacked_path(&test.suite, self.linker, &is_taken)
        {
            return Err(missing_folder_error(
                name,
                path,
                top.source.as_deref(),
                self.pack_command,
            ));
        }
        check_conditions(test)
    }
}

fn no_tests_error(under: &str) -> Error {
    let folder = if under.is_empty() { "." } else { under };
    Error::input(format!("no {TEST_FILE} under {folder:?} declares a test"))
        .hint("a multi-configuration build needs --config; a script that lists no tests may need its binaries to load")
}

fn note_missing_folders(folders: &[NamedFolder], relocation: &Relocation, notes: &mut Vec<String>) {
    for folder in folders {
        if !folder.has_test_file {
            let shown = relocation
                .apply(&folder.path.to_string_lossy())
                .replace(&format!("{ROOT}/"), "");
            notes.push(format!(
                "{shown} has no {TEST_FILE}, though another names it: is an artifact missing?"
            ));
        }
    }
}

/// A test's suite is named after its folder in the tree, or at the root after its artifact. If the
/// user has given a name, that takes the place of the folder `under`.
fn suite_name(declared: &DeclaredTest, top: &TopFolder, given_name: &str, under: &str) -> String {
    let below_top = declared
        .folder
        .strip_prefix(&top.on_disk)
        .unwrap_or(Path::new(""));
    let mut name = join(
        top.in_tree.as_bytes(),
        below_top.as_os_str().as_encoded_bytes(),
    );
    if !given_name.is_empty() {
        name = join(
            given_name.as_bytes(),
            name[under.len()..].trim_start_with(|c| c == '/'),
        );
    }
    if name.is_empty() {
        top.artifact.to_owned()
    } else {
        name.to_string()
    }
}

/// Takes what a `[[suite]]` says of all the tests that it imports.
fn inherit(suite: &mut Suite, template: &Suite) {
    let Suite {
        command,
        cwd,
        env,
        judge,
        mut schedule,
        ..
    } = std::mem::take(suite);
    schedule.serial |= template.schedule.serial;
    let env = [template.env.clone(), env].concat();
    *suite = Suite {
        command,
        cwd,
        env,
        judge,
        schedule,
        ..template.clone()
    };
}

/// Tests that use resources run after the one that describes them, and bring it with them.
fn make_resource_file_a_fixture(tests: &mut [Test]) {
    const FIXTURE: &str = "(resources)";
    if tests
        .iter()
        .all(|test| test.suite.schedule.resource_file.is_none())
    {
        return;
    }
    for test in tests {
        let schedule = &mut test.suite.schedule;
        if schedule.resource_file.is_some() {
            schedule.sets_up.push(FIXTURE.into());
        }
        if !schedule.resources.is_empty() {
            schedule.requires.push(FIXTURE.into());
        }
    }
}
