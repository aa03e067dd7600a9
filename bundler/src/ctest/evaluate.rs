//! Lets ctest run a tree's `CTestTestfile.cmake` scripts, and reads the calls that they make.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};

use rockrun_registry::{IoResultExt, Store};

use super::{
    declarations::Declarations,
    folders::{TEST_FILE, original_location},
};
use crate::{Error, Result};

/// `log.cmake` starts each record with the first of these, and ends each field with the other.
const RECORD_SEPARATOR: char = '\x1e';
const FIELD_SEPARATOR: char = '\x1f';

pub(crate) struct Evaluator<'a> {
    pub store: &'a Store,
    /// The configuration to use, in a build that has several.
    pub configuration: Option<&'a str>,
    /// Whether scripts may run programs to find their tests.
    pub run_discovery: bool,
}

impl Evaluator<'_> {
    pub(super) fn evaluate(&self, root: &Path) -> Result<Declarations> {
        let output = self.run_ctest(root)?;
        let log = String::from_utf8_lossy(&output.stderr);
        let mut records = log.split(RECORD_SEPARATOR);
        // Whatever lies between the records was printed by ctest or by the scripts.
        let mut messages = records.next().unwrap_or_default().to_owned();
        let mut declarations = Declarations::default();
        for record in records {
            let mut fields: Vec<&str> = record.split(FIELD_SEPARATOR).collect();
            let trailing = fields.pop().unwrap_or_default();
            messages += trailing.strip_prefix('\n').unwrap_or(trailing);
            let (call, arguments) = parse_call(&fields)
                .ok_or_else(|| Error::input("a test's arguments hold control characters"))?;
            declarations.apply(call, arguments)?;
        }
        if !output.status.success() || messages.contains("CMake Error") {
            return Err(Error::input(format!(
                "ctest cannot read the tests in {}:\n{}",
                root.display(),
                messages.trim()
            )));
        }
        Ok(declarations)
    }

    /// ctest runs in a scratch folder, so that it writes nothing in `root`.
    fn run_ctest(&self, root: &Path) -> Result<Output> {
        let scratch = self.store.scratch("tmp")?;
        fs::write(
            scratch.path().join(TEST_FILE),
            self.script(root, scratch.path()),
        )
        .doing(|| "prepare to run ctest")?;
        let mut ctest = Command::new("ctest");
        ctest.arg("--show-only=json-v1").current_dir(scratch.path());
        if let Some(configuration) = self.configuration {
            ctest.args(["-C", configuration]);
        }
        let output = ctest.output();
        scratch.remove()?;
        output.map_err(|why| {
            Error::input(format!("cannot run ctest: {why}"))
                .hint("packing CTest files needs CMake; running them does not")
        })
    }

    fn script(&self, root: &Path, scratch: &Path) -> String {
        let here = root.to_string_lossy().into_owned();
        let variables = [
            ("root", here.clone()),
            ("origin", original_location(root).unwrap_or(here)),
            ("scratch", scratch.to_string_lossy().into_owned()),
            ("may_run", self.run_discovery.to_string()),
        ];
        let mut script = String::new();
        for (name, value) in variables {
            script += &format!("set(rockrun_{name} [=====[{value}]=====])\n");
        }
        script + include_str!("log.cmake")
    }
}

/// A record's fields are the kind of call, a count, and at least that many arguments.
fn parse_call<'a>(fields: &'a [&'a str]) -> Option<(&'a str, &'a [&'a str])> {
    let [call, count, arguments @ ..] = fields else {
        return None;
    };
    Some((call, arguments.get(..count.parse().ok()?)?))
}
