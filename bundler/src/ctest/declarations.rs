//! Follows the calls that CTest's scripts make, and collects the tests that they declare.

use std::path::{Path, PathBuf};

use foldhash::HashMap;

use super::{
    folders::TEST_FILE,
    properties::DeclaredTest,
    values::{is_on, list},
};
use crate::{
    Error, Kind, Result, Suite, framework,
    test::{Cases, Origin, Test},
};

#[derive(Default)]
pub(super) struct Declarations {
    pub tests: Vec<DeclaredTest>,
    /// Every folder that a script has named.
    pub folders: Vec<NamedFolder>,
    /// The folders being read, the innermost last.
    stack: Vec<PathBuf>,
    /// Positions in `tests`. Several tests may have one name.
    by_name: HashMap<String, Vec<usize>>,
    by_folder: HashMap<PathBuf, Vec<usize>>,
    stubs: Vec<Stub>,
}

pub(super) struct NamedFolder {
    pub path: PathBuf,
    pub has_test_file: bool,
}

/// A binary whose cases are listed only on the GPU host.
struct Stub {
    /// The position in `tests` of the test that stands for its cases.
    test: usize,
    /// CTest would name each case's test with this before the case's name, and `suffix` after it.
    prefix: String,
    suffix: String,
}

impl Declarations {
    /// Follows one call that `log.cmake` has recorded.
    pub fn apply(&mut self, call: &str, arguments: &[&str]) -> Result<()> {
        let folder = self.stack.last().cloned().unwrap_or_default();
        match (call, arguments) {
            ("enter", [name]) => self.enter(folder.join(name)),
            ("leave", _) => {
                self.stack.pop();
            }
            ("test", [name, command @ ..]) if !command.is_empty() => {
                let command = command.iter().map(|&word| word.to_owned()).collect();
                self.add(self.new_test(name, command, Origin::AddTest, &folder));
            }
            ("properties", _) => self.set_test_properties(arguments, &folder)?,
            ("directory", _) => self.set_directory_properties(arguments, &folder)?,
            ("runs", [script]) => {
                let error = Error::input(format!(
                    "{script} runs a program to find its tests, and packing runs none unasked"
                ));
                return Err(error
                    .hint("pass --run-discovery, on a machine where the test binaries can load"));
            }
            ("unsupported", _) => {
                let error = Error::input(format!(
                    "{} uses `discover_tests`, which rockrun cannot follow",
                    folder.display()
                ));
                return Err(error.hint(
                    "configure with CMAKE_GTEST_DISCOVER_TESTS_DISCOVERY_MODE=POST_BUILD, \
                     or name the binaries in a rockrun.toml",
                ));
            }
            // A stub's call is recorded under its framework's name.
            _ => match framework::kind_named(call) {
                Some(kind) => self.add_stub(kind, arguments, &folder)?,
                None => {
                    let file = folder.join(TEST_FILE);
                    return Err(Error::input(format!(
                        "{}: `{call}` is called with {arguments:?}",
                        file.display()
                    )));
                }
            },
        }
        Ok(())
    }

    fn enter(&mut self, folder: PathBuf) {
        let path = folder.canonicalize().unwrap_or(folder);
        let has_test_file = path.join(TEST_FILE).exists() || path.join("DartTestfile.txt").exists();
        self.stack.push(path.clone());
        self.folders.push(NamedFolder {
            path,
            has_test_file,
        });
    }

    fn new_test(
        &self,
        name: &str,
        command: Vec<String>,
        origin: Origin,
        folder: &Path,
    ) -> DeclaredTest {
        let test = Test::new(
            name.to_owned(),
            Suite {
                command,
                ..Suite::default()
            },
            origin,
        );
        let start_folder = self.stack.first().map_or(folder, PathBuf::as_path);
        DeclaredTest::new(test, folder, start_folder)
    }

    fn add(&mut self, declared: DeclaredTest) {
        let position = self.tests.len();
        self.by_name
            .entry(declared.test.entry.name.clone())
            .or_default()
            .push(position);
        self.by_folder
            .entry(declared.folder.clone())
            .or_default()
            .push(position);
        self.tests.push(declared);
    }

    fn set_test_properties(&mut self, arguments: &[&str], folder: &Path) -> Result<()> {
        let (names, properties) = split_at_properties(arguments);
        for &name in names {
            if !self.by_name.contains_key(name) {
                self.add_stub_case(name, folder);
            }
            let Some(positions) = self.by_name.get(name) else {
                continue;
            };
            for &position in positions {
                for [key, value] in properties {
                    self.tests[position].set(key, value)?;
                }
            }
        }
        Ok(())
    }

    /// As under ctest, only labels are passed on, and only to the tests that run in the folder.
    fn set_directory_properties(&mut self, arguments: &[&str], folder: &Path) -> Result<()> {
        let (_, properties) = split_at_properties(arguments);
        let Some(positions) = self.by_folder.get(folder) else {
            return Ok(());
        };
        for &position in positions {
            let declared = &mut self.tests[position];
            if Path::new(&declared.test.suite.cwd) != folder {
                continue;
            }
            for &[key, value] in properties {
                if key == "LABELS" {
                    declared.set(key, value)?;
                }
            }
        }
        Ok(())
    }

    /// A stub becomes one test, which is named by its binary's path and stands for all its cases.
    fn add_stub(&mut self, kind: Kind, arguments: &[&str], folder: &Path) -> Result<()> {
        let by_keyword = keyword_arguments(arguments);
        let argument = |key: &str| by_keyword.get(key).map_or("", String::as_str);
        let program = argument("TEST_EXECUTABLE");
        let mut command = vec![program.to_owned()];
        command.extend(list(argument("TEST_SPEC")));
        command.extend(list(argument("TEST_EXTRA_ARGS")));
        let filter = argument("TEST_FILTER");
        if !filter.is_empty() {
            command.push(framework::of(kind).filter_argument(filter));
        }

        let mut declared = self.new_test(program, command, Origin::Stub(kind), folder);
        declared.set("WORKING_DIRECTORY", argument("TEST_WORKING_DIR"))?;
        for [key, value] in pairs(&list(argument("TEST_PROPERTIES"))) {
            declared.set(key, value)?;
        }
        declared.test.entry.tags_as_labels = Some(is_on(argument("ADD_TAGS_AS_LABELS")));
        for path in list(argument("TEST_DL_PATHS")).iter().rev() {
            declared.set(
                "ENVIRONMENT_MODIFICATION",
                &format!("LD_LIBRARY_PATH=path_list_prepend:{path}"),
            )?;
        }
        self.stubs.push(Stub {
            test: self.tests.len(),
            prefix: unquote(argument("TEST_PREFIX")).into(),
            suffix: unquote(argument("TEST_SUFFIX")).into(),
        });
        self.add(declared);
        Ok(())
    }

    /// Properties for a test that does not exist may be meant for a case of a stub in the same
    /// folder. That case then gets a test of its own, in each binary that could have it.
    fn add_stub_case(&mut self, name: &str, folder: &Path) {
        let mut added = Vec::new();
        for stub in &self.stubs {
            let whole = &mut self.tests[stub.test];
            let Some(case) = name
                .strip_prefix(&stub.prefix)
                .and_then(|rest| rest.strip_suffix(&stub.suffix))
            else {
                continue;
            };
            if whole.folder != folder {
                continue;
            }
            let mut single = whole.clone();
            single.test.entry.name = name.into();
            single.test.cases = Cases::Only(case.into());
            added.push(single);
            if let Cases::AllExcept(others) = &mut whole.test.cases {
                others.push(case.into());
            }
        }
        for single in added {
            self.add(single);
        }
    }
}

/// A stub's arguments, as a list for each keyword. A keyword is followed by one value of any form,
/// and by more where a variable that holds a list was not in quotes.
fn keyword_arguments<'a>(arguments: &[&'a str]) -> HashMap<&'a str, String> {
    let is_keyword =
        |word: &str| word.contains('_') && word.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    let mut by_keyword = HashMap::default();
    let mut words = arguments.iter().copied().peekable();
    while let Some(keyword) = words.next() {
        let mut values = Vec::from_iter(words.next());
        while let Some(value) = words.next_if(|word| !is_keyword(word)) {
            values.push(value);
        }
        by_keyword.insert(keyword, values.join(";"));
    }
    by_keyword
}

/// Catch2 puts a prefix or a suffix in single quotes, so that CMake keeps the spaces at its ends.
fn unquote(text: &str) -> &str {
    text.strip_prefix('\'')
        .and_then(|rest| rest.strip_suffix('\''))
        .unwrap_or(text)
}

/// Takes a list two items at a time, and drops an odd one at the end.
fn pairs<T>(list: &[T]) -> &[[T; 2]] {
    list.as_chunks().0
}

/// Splits a call's arguments into the names before `PROPERTIES`, and the keys and values after it.
fn split_at_properties<'a>(arguments: &'a [&'a str]) -> (&'a [&'a str], &'a [[&'a str; 2]]) {
    match arguments.iter().position(|word| *word == "PROPERTIES") {
        Some(keyword) => (&arguments[..keyword], pairs(&arguments[keyword + 1..])),
        None => (arguments, &[]),
    }
}
