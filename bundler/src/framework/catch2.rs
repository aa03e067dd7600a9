//! Catch2.

use super::{Categorized, Framework, Profile, Signature, SkipSignal, has_any_flag};
use crate::{
    Filter, Result, Suite,
    categories::{Categories, Table},
    test::Cases,
};

/// The options that take no value.
const SWITCHES: [&str; 14] = [
    "-s",
    "--success",
    "-b",
    "--break",
    "-e",
    "--nothrow",
    "-i",
    "--invisibles",
    "-a",
    "--abort",
    "-#",
    "--filenames-as-tags",
    "--skip-benchmarks",
    "--allow-running-no-tests",
];

/// The options that rockrun sets itself.
const REPLACED_OPTIONS: [&str; 9] = [
    "-r",
    "--reporter",
    "-o",
    "--out",
    "--order",
    "--shard-count",
    "--shard-index",
    "-d",
    "--durations",
];

/// With any of these, a process does something other than run each case once.
const MODE_OPTIONS: [&str; 10] = [
    "--list",
    "-l",
    "-t",
    "-f",
    "--input-file",
    "-c",
    "--section",
    "--help",
    "-h",
    "--libidentify",
];

/// The specification for what Catch2 runs when it is given none.
const NOT_HIDDEN: &str = "~[.]";

const CATEGORY_KEYS: [&str; 5] = [
    "test_tags",
    "exclude_tags",
    "exclude_tags_linux",
    "exclude_tags_windows",
    "labels",
];

pub(super) struct Catch2;

impl Framework for Catch2 {
    fn profile(&self) -> &'static Profile {
        &Profile {
            name: "catch2",
            interpreter: None,
            signature: Some(Signature {
                libraries: &["libCatch2"],
                strings: &["--rng-seed", "--libidentify"],
            }),
            skip_signal: Some(SkipSignal::ExitCode(4)),
        }
    }

    /// Makes the tests that ROCm's CMake functions would write for this binary.
    fn categorize(&self, suite: &Suite, categories: &Categories) -> Result<Categorized> {
        let mut tests = Vec::new();
        for category in categories.all()? {
            let mut test = categories.test(suite, &category)?;
            category.table.allow(&CATEGORY_KEYS)?;
            let specification = specification(&category.table)?;
            if !specification.is_empty() {
                test.suite.command.push(specification);
            }
            tests.push(test);
        }
        Ok(Categorized::Tests(tests))
    }

    fn runs_each_case_once(&self, suite: &Suite) -> bool {
        !has_any_flag(&suite.command, &MODE_OPTIONS)
    }

    fn take_filter(&self, command: &mut Vec<String>) -> Filter {
        let mut specifications = Vec::new();
        let mut arguments = command.split_off(1).into_iter().peekable();
        while let Some(argument) = arguments.next() {
            if !argument.starts_with('-') {
                specifications.push(argument);
                continue;
            }
            let mut value = None;
            if !argument.contains('=') && !SWITCHES.contains(&argument.as_str()) {
                // A program may add switches of its own, so tags are never taken for a value.
                value = arguments.next_if(|next| !next.starts_with(['-', '[', '~']));
            }
            let option = argument.split('=').next().unwrap_or_default();
            if !REPLACED_OPTIONS.contains(&option) {
                command.push(argument);
                command.extend(value);
            }
        }
        if specifications.is_empty() {
            Filter::All
        } else {
            Filter::Catch2(specifications.join("\n"))
        }
    }

    fn take_selection(&self, suite: &mut Suite, cases: &Cases) -> Filter {
        let given = self.take_filter(&mut suite.command);
        match cases {
            Cases::Only(case) => Filter::Catch2(catch2_quote(case)),
            Cases::AllExcept(others) if others.is_empty() => given,
            Cases::AllExcept(others) => {
                let mut specification = match given {
                    Filter::Catch2(given) => given,
                    _ => NOT_HIDDEN.to_owned(),
                };
                for case in others {
                    specification += "\n~";
                    specification += &catch2_quote(case);
                }
                Filter::Catch2(specification)
            }
        }
    }
}

/// A case's name for a Catch2 test specification: in double quotes, with its syntax escaped.
pub fn catch2_quote(name: &str) -> String {
    let mut quoted = String::with_capacity(name.len() + 2);
    quoted.push('"');
    for c in name.chars() {
        // Catch2 reads a leading `exclude:` as a negation, even within quotes.
        let ends_exclude_prefix = c == ':' && quoted.ends_with("\"exclude");
        if matches!(c, '\\' | ',' | '[' | ']' | '"' | '~') || ends_exclude_prefix {
            quoted.push('\\');
        }
        quoted.push(c);
    }
    quoted.push('"');
    quoted
}

/// A category's specification, such as `[a] ~[x],[b] ~[x]`. It is empty if every case is wanted.
fn specification(category: &Table) -> Result<String> {
    let mut unwanted = category.get("exclude_tags").texts()?;
    unwanted.extend(category.get("exclude_tags_linux").texts()?);
    let exclusions: String = unwanted
        .iter()
        .map(|tag| format!(" ~{}", tag.trim_start_matches('~')))
        .collect();
    let wanted = category.get("test_tags").texts()?;
    if wanted.is_empty() || wanted.iter().any(|tag| tag == "[]") {
        return Ok(exclusions.trim().to_owned());
    }
    let alternatives: Vec<String> = wanted
        .iter()
        .map(|tag| format!("{tag}{exclusions}").trim().to_owned())
        .collect();
    Ok(alternatives.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_escapes_the_syntax_of_specifications() {
        assert_eq!(catch2_quote("plain name"), r#""plain name""#);
        assert_eq!(
            catch2_quote(r#"~a, [b] "c" \"#),
            r#""\~a\, \[b\] \"c\" \\""#
        );
        assert_eq!(catch2_quote("exclude:a"), r#""exclude\:a""#);
        assert_eq!(catch2_quote("a exclude:b"), r#""a exclude:b""#);
    }
}
