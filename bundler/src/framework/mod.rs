//! All that the packer knows of each test framework.
//!
//! A new framework needs a [`Kind`], a file here, and a line in [`FRAMEWORKS`].

mod catch2;
mod command;
mod gtest;
mod pytest;

use std::fmt;

pub use self::catch2::catch2_quote;
use crate::{
    Filter, Kind, Result, Suite,
    categories::Categories,
    test::{Cases, Test},
};

/// A binary that could be of several frameworks is taken to be of the first.
const FRAMEWORKS: &[(Kind, &dyn Framework)] = &[
    (Kind::Gtest, &gtest::Gtest),
    (Kind::Catch2, &catch2::Catch2),
    (Kind::Pytest, &pytest::Pytest),
    (Kind::Command, &command::Command),
];

/// The default methods suit a framework that has no [`Filter`] of its own.
pub(crate) trait Framework {
    fn profile(&self) -> &'static Profile;

    /// Applies a `test_categories.yaml` to a suite, in this framework's dialect.
    fn categorize(&self, suite: &Suite, categories: &Categories) -> Result<Categorized>;

    /// Whether the suite's process does nothing but run each selected case once. Only then can
    /// rockrun run the cases one by one in its place.
    fn runs_each_case_once(&self, _suite: &Suite) -> bool {
        false
    }

    /// The argument that passes a filter, written in the framework's own syntax.
    fn filter_argument(&self, filter: &str) -> String {
        filter.to_owned()
    }

    /// Takes the filter out of a command, along with the options that only shape the report.
    fn take_filter(&self, _command: &mut Vec<String>) -> Filter {
        Filter::All
    }

    /// Takes all that selects cases out of a test's command and variables, and narrows the
    /// resulting filter to `cases`.
    fn take_selection(&self, suite: &mut Suite, _cases: &Cases) -> Filter {
        self.take_filter(&mut suite.command)
    }
}

/// The fixed facts about a framework.
pub(crate) struct Profile {
    /// Its `kind` in `rockrun.toml`.
    pub name: &'static str,
    /// An interpreter that its suites need, and that a captured base cannot hold.
    pub interpreter: Option<&'static str>,
    pub signature: Option<Signature>,
    pub skip_signal: Option<SkipSignal>,
}

/// Either of these shows that a binary is built with a framework.
pub(crate) struct Signature {
    /// It links a library whose name starts with any of these.
    libraries: &'static [&'static str],
    /// It contains all of these, of which there is at least one.
    strings: &'static [&'static str],
}

/// What CMake's own integration with a framework watches for, to learn that a case was skipped.
#[derive(Clone, Copy)]
pub(crate) enum SkipSignal {
    /// The output matches this regular expression.
    Output(&'static str),
    ExitCode(i32),
}

/// What a suite's categories come to.
pub(crate) enum Categorized {
    /// Filters on one program, which are still to be folded into suites.
    Tests(Vec<Test>),
    Suites(Vec<Suite>),
}

pub(crate) fn of(kind: Kind) -> &'static dyn Framework {
    let (_, framework) = FRAMEWORKS
        .iter()
        .find(|(listed, _)| *listed == kind)
        .expect("FRAMEWORKS lists every kind");
    *framework
}

fn profiles() -> impl Iterator<Item = (Kind, &'static Profile)> {
    FRAMEWORKS
        .iter()
        .map(|(kind, framework)| (*kind, framework.profile()))
}

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    profiles().map(|(_, profile)| profile.name)
}

pub(crate) fn kind_named(name: &str) -> Option<Kind> {
    profiles()
        .find(|(_, profile)| profile.name == name)
        .map(|(kind, _)| kind)
}

/// Whether this is the expression of some framework's [`SkipSignal`].
pub(crate) fn is_skip_expression(expression: &str) -> bool {
    profiles().any(|(_, profile)| matches!(profile.skip_signal, Some(SkipSignal::Output(own)) if own == expression))
}

/// The framework of a binary that links `libraries`. `search` tells which of some strings it has.
pub(crate) fn recognise(
    libraries: &[String],
    search: impl Fn(&[&str]) -> Vec<bool>,
) -> Option<Kind> {
    let signatures: Vec<(Kind, &Signature)> = profiles()
        .filter_map(|(kind, profile)| Some((kind, profile.signature.as_ref()?)))
        .collect();
    // A search reads much of the binary, so one search serves to rule out every framework.
    let first_strings: Vec<&str> = signatures
        .iter()
        .map(|(_, signature)| signature.strings[0])
        .collect();
    for ((kind, signature), has_first) in signatures.into_iter().zip(search(&first_strings)) {
        let is_linked = libraries.iter().any(|library| {
            signature
                .libraries
                .iter()
                .any(|name| library.starts_with(name))
        });
        if is_linked || (has_first && !search(&signature.strings[1..]).contains(&false)) {
            return Some(kind);
        }
    }
    None
}

/// Whether a command has any of these flags. A long flag also stands for those that start with it.
fn has_any_flag(command: &[String], flags: &[&str]) -> bool {
    let matches =
        |word: &str, flag: &str| word == flag || (flag.starts_with("--") && word.starts_with(flag));
    command
        .iter()
        .any(|word| flags.iter().any(|flag| matches(word, flag)))
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(of(*self).profile().name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::EnvChange;

    fn split(kind: Kind, line: &str) -> (String, Filter) {
        let mut command: Vec<String> = line.split(' ').map(Into::into).collect();
        let filter = of(kind).take_filter(&mut command);
        (command.join(" "), filter)
    }

    #[test]
    fn filters_leave_the_command() {
        let line = "t --gtest_filter=A.* --yaml f --gtest_output=xml:x --gtest_filter=B.*-B.C";
        assert_eq!(
            split(Kind::Gtest, line),
            ("t --yaml f".into(), Filter::Gtest("B.*-B.C".into()))
        );
        let line = "t -s name --device 0 -r junit --verbose [a],[b]";
        assert_eq!(
            split(Kind::Catch2, line),
            (
                "t -s --device 0 --verbose".into(),
                Filter::Catch2("name\n[a],[b]".into())
            )
        );
    }

    #[test]
    fn a_binary_is_recognised_by_a_library_or_by_all_strings() {
        let kind = |library: &str, content: &str| {
            recognise(&[library.to_owned()], |strings| {
                strings
                    .iter()
                    .map(|string| content.contains(string))
                    .collect()
            })
        };
        assert_eq!(kind("libgmock.so.1", ""), Some(Kind::Gtest));
        assert_eq!(
            kind("libCatch2.so.3", "--gtest_list_tests"),
            Some(Kind::Gtest)
        );
        assert_eq!(
            kind("libc.so.6", "--rng-seed --libidentify"),
            Some(Kind::Catch2)
        );
        assert_eq!(kind("libc.so.6", "--rng-seed"), None);
    }

    #[test]
    fn gtest_repeat_concerns_only_gtest() {
        let suite = Suite {
            command: vec!["t".into()],
            env: vec![EnvChange::set("GTEST_REPEAT", "3")],
            ..Suite::default()
        };
        assert!(!of(Kind::Gtest).runs_each_case_once(&suite));
        assert!(of(Kind::Catch2).runs_each_case_once(&suite));
    }
}
