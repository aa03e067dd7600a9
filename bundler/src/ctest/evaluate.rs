//! Lets ctest run a tree's `CTestTestfile.cmake` scripts, and collects the tests that they declare.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use foldhash::HashMap;
use rockrun_registry::IoResultExt;

use super::{Test, properties::list};
use crate::{Error, Kind, Packer, Result};

pub(super) const TEST_FILE: &str = "CTestTestfile.cmake";

#[derive(Default)]
pub(super) struct Evaluated {
    pub tests: Vec<Test>,
    /// Every folder that was named, with whether it has a test file.
    pub folders: Vec<(PathBuf, bool)>,
    /// The folders being read, innermost last.
    stack: Vec<PathBuf>,
    by_name: HashMap<String, Vec<usize>>,
    /// Binaries whose cases are listed only on the GPU host, each with its tests' prefix and suffix.
    stubs: Vec<(usize, String, String)>,
    by_folder: HashMap<PathBuf, Vec<usize>>,
}

/// Where a folder was when CMake wrote its test file, if CMake did.
pub(super) fn origin(folder: &Path) -> Option<String> {
    use std::io::BufRead;
    let lines = std::io::BufReader::new(std::fs::File::open(folder.join(TEST_FILE)).ok()?).lines();
    lines.take(4).map_while(Result::ok).find_map(|line| Some(line.strip_prefix("# Build directory: ")?.to_owned()))
}

impl Packer<'_> {
    /// ctest runs in a scratch folder, so writes nothing in `root`.
    pub(super) fn evaluate(&self, root: &Path) -> Result<Evaluated> {
        let scratch = self.store.scratch("tmp")?;
        let here = root.to_string_lossy();
        let variables = [
            ("root", here.to_string()),
            ("origin", origin(root).unwrap_or(here.to_string())),
            ("scratch", scratch.path().to_string_lossy().into_owned()),
            ("may_run", self.run_discovery.to_string()),
        ];
        let script: String =
            variables.iter().map(|(name, value)| format!("set(rockrun_{name} [=====[{value}]=====])\n")).collect();
        std::fs::write(scratch.path().join(TEST_FILE), script + include_str!("log.cmake"))
            .doing(|| "prepare to run ctest")?;
        let mut ctest = Command::new("ctest");
        ctest
            .arg("--show-only=json-v1")
            .args(self.configuration.iter().flat_map(|name| ["-C", name]))
            .current_dir(scratch.path());
        let output = ctest.output().map_err(|why| {
            Error::input(format!("cannot run ctest: {why}"))
                .hint("packing CTest files needs CMake; running them does not")
        });
        scratch.remove()?;
        let output = output?;

        let (log, mut evaluated, mut remarks) =
            (String::from_utf8_lossy(&output.stderr), Evaluated::default(), String::new());
        let mut records = log.split('\x1e');
        remarks.extend(records.next());
        for record in records {
            let mut fields: Vec<&str> = record.split('\x1f').collect();
            remarks.extend(fields.pop().map(|rest| rest.strip_prefix('\n').unwrap_or(rest)));
            let arguments = fields.get(1).and_then(|count| fields.get(2..2 + count.parse::<usize>().ok()?));
            evaluated.apply(
                fields[0],
                arguments.ok_or_else(|| Error::input("a test's arguments hold control characters"))?,
            )?;
        }
        if !output.status.success() || remarks.contains("CMake Error") {
            return Err(Error::input(format!(
                "ctest cannot read the tests in {}:\n{}",
                root.display(),
                remarks.trim()
            )));
        }
        Ok(evaluated)
    }
}

impl Evaluated {
    fn new_test(&self, name: &str, command: Vec<String>, folder: PathBuf) -> Test {
        Test { start: self.stack.first().unwrap_or(&folder).clone(), ..Test::new(name, command, folder) }
    }

    fn add(&mut self, test: Test) -> usize {
        self.by_name.entry(test.entry.name.clone()).or_default().push(self.tests.len());
        self.by_folder.entry(test.folder.clone()).or_default().push(self.tests.len());
        self.tests.push(test);
        self.tests.len() - 1
    }

    fn apply(&mut self, kind: &str, arguments: &[&str]) -> Result<()> {
        let folder = self.stack.last().cloned().unwrap_or_default();
        let (names, properties) =
            arguments.split_at(arguments.iter().position(|word| *word == "PROPERTIES").unwrap_or(arguments.len()));
        let pairs = || properties.get(1..).unwrap_or_default().chunks_exact(2).map(|pair| (pair[0], pair[1]));
        match (kind, arguments) {
            ("enter", [name]) => {
                let inner = folder.join(name);
                let inner = inner.canonicalize().unwrap_or(inner);
                self.folders
                    .push((inner.clone(), inner.join(TEST_FILE).exists() || inner.join("DartTestfile.txt").exists()));
                self.stack.push(inner);
            }
            ("leave", _) => drop(self.stack.pop()),
            ("test", [name, command @ ..]) if !command.is_empty() => {
                self.add(self.new_test(name, command.iter().map(|&word| word.to_owned()).collect(), folder));
            }
            ("properties", _) => {
                for name in names {
                    if !self.by_name.contains_key(*name) {
                        self.single_out(name, &folder);
                    }
                    for &at in self.by_name.get(*name).into_iter().flatten() {
                        pairs().try_for_each(|(key, value)| self.tests[at].set(key, value))?;
                    }
                }
            }
            ("directory", _) => {
                for &at in self.by_folder.get(&folder).into_iter().flatten() {
                    let test = &mut self.tests[at];
                    if Path::new(&test.suite.cwd) == folder {
                        pairs()
                            .filter(|(key, _)| *key == "LABELS")
                            .try_for_each(|(key, value)| test.set(key, value))?;
                    }
                }
            }
            ("gtest", _) => self.stub(Kind::Gtest, arguments, folder)?,
            ("catch2", _) => self.stub(Kind::Catch2, arguments, folder)?,
            ("runs", [script]) => {
                let error =
                    Error::input(format!("{script} runs a program to find its tests, and packing runs none unasked"));
                return Err(error.hint("pass --run-discovery, on a machine where the test binaries can load"));
            }
            ("unsupported", _) => {
                let error =
                    Error::input(format!("{} uses `discover_tests`, which rockrun cannot follow", folder.display()));
                return Err(error.hint("configure with CMAKE_GTEST_DISCOVER_TESTS_DISCOVERY_MODE=POST_BUILD, or name the binaries in a rockrun.toml"));
            }
            _ => {
                return Err(Error::input(format!(
                    "{}: `{kind}` is called with {arguments:?}",
                    folder.join(TEST_FILE).display()
                )));
            }
        }
        Ok(())
    }

    /// A `PRE_TEST` stub becomes one test that stands for all of its binary's cases.
    fn stub(&mut self, kind: Kind, arguments: &[&str], folder: PathBuf) -> Result<()> {
        let value = |key: &str| arguments.chunks_exact(2).find(|pair| pair[0] == key).map_or("", |pair| pair[1]);
        let program = value("TEST_EXECUTABLE");
        let filter = Some(value("TEST_FILTER"))
            .filter(|filter| !filter.is_empty())
            .map(|filter| format!("--gtest_filter={filter}"));
        let command = [program.to_owned()]
            .into_iter()
            .chain(list(value("TEST_SPEC")))
            .chain(list(value("TEST_EXTRA_ARGS")))
            .chain(filter);
        let mut test = Test { known_kind: Some(kind), ..self.new_test(program, command.collect(), folder) };
        test.set("WORKING_DIRECTORY", value("TEST_WORKING_DIR"))?;
        list(value("TEST_PROPERTIES")).chunks_exact(2).try_for_each(|pair| test.set(&pair[0], &pair[1]))?;
        list(value("TEST_DL_PATHS")).iter().try_for_each(|path| {
            test.set("ENVIRONMENT_MODIFICATION", &format!("LD_LIBRARY_PATH=path_list_prepend:{path}"))
        })?;
        let at = self.add(test);
        self.stubs.push((at, value("TEST_PREFIX").into(), value("TEST_SUFFIX").into()));
        Ok(())
    }

    /// Properties for a test that does not exist may be meant for a case of a stub in the same
    /// folder. That case then gets a test of its own, in each binary that could have it.
    fn single_out(&mut self, name: &str, folder: &Path) {
        for (at, prefix, suffix) in self.stubs.clone() {
            let case = name.strip_prefix(&prefix).and_then(|rest| rest.strip_suffix(&suffix));
            let Some(case) = case.filter(|_| self.tests[at].folder == folder) else { continue };
            let mut single = self.tests[at].clone();
            (single.entry.name, single.only) = (name.into(), Some(case.into()));
            self.tests[at].without.push(case.into());
            self.add(single);
        }
    }
}
