//! GoogleTest.

use std::collections::BTreeSet;

use super::{Categorized, Framework, Profile, Signature, SkipSignal, has_any_flag};
use crate::{
    Filter, Result, Suite,
    categories::{Categories, Category, Table},
    test::{Cases, Test},
};

const FILTER_FLAG: &str = "--gtest_filter";

/// The flags that rockrun sets itself.
const REPLACED_FLAGS: [&str; 4] = [
    "--gtest_output",
    "--gtest_color",
    "--gtest_brief",
    "--gtest_print_time",
];

/// With any of these, a process does something other than run each case once.
const MODE_FLAGS: [&str; 5] = [
    "--gtest_list_tests",
    "--gtest_repeat",
    "--gtest_flagfile",
    "--gtest_help",
    "--help",
];

/// Without these, the shards that a project has declared all come to the same cases, which then
/// run once.
const SELECTION_VARIABLES: [&str; 3] = ["GTEST_FILTER", "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX"];

const CATEGORY_KEYS: [&str; 7] = [
    "test_patterns",
    "exclude",
    "exclude_linux",
    "exclude_windows",
    "labels",
    "extra_args",
    "test_yaml",
];

pub(super) struct Gtest;

impl Framework for Gtest {
    fn profile(&self) -> &'static Profile {
        &Profile {
            name: "gtest",
            interpreter: None,
            signature: Some(Signature {
                libraries: &["libgtest", "libgmock"],
                strings: &["--gtest_list_tests"],
            }),
            skip_signal: Some(SkipSignal::Output(r"\[  SKIPPED \]")),
        }
    }

    /// Makes the tests that ROCm's CMake functions would write for this binary.
    fn categorize(&self, suite: &Suite, categories: &Categories) -> Result<Categorized> {
        let exclusions = gpu_exclusions(categories)?;
        let labels = exclusions.iter().flat_map(|exclusion| &exclusion.labels);
        let gpus: BTreeSet<&str> = labels
            .filter_map(|label| label.strip_prefix("ex_gpu_"))
            .collect();
        let mut tests = Vec::new();
        for category in categories.all()? {
            let mut test = categories.test(suite, &category)?;
            category.table.allow(&CATEGORY_KEYS)?;
            let patterns = Patterns::read(&category.table)?;
            test.suite.command.extend(extra_arguments(&category.table)?);
            for gpu in &gpus {
                tests.extend(gpu_variant(&test, &category, &patterns, gpu, &exclusions));
            }
            test.suite.command.push(patterns.argument());
            tests.push(test);
        }
        Ok(Categorized::Tests(tests))
    }

    fn runs_each_case_once(&self, suite: &Suite) -> bool {
        !has_any_flag(&suite.command, &MODE_FLAGS) && suite.variable("GTEST_REPEAT").is_none()
    }

    fn filter_argument(&self, filter: &str) -> String {
        format!("{FILTER_FLAG}={filter}")
    }

    fn take_filter(&self, command: &mut Vec<String>) -> Filter {
        let mut filter = Filter::All;
        for argument in command.split_off(1) {
            let (flag, value) = argument.split_once('=').unwrap_or((&argument, ""));
            if flag == FILTER_FLAG {
                filter = Filter::Gtest(value.to_owned());
            } else if !REPLACED_FLAGS.contains(&flag) {
                command.push(argument);
            }
        }
        filter
    }

    fn take_selection(&self, suite: &mut Suite, cases: &Cases) -> Filter {
        let given = match self.take_filter(&mut suite.command) {
            Filter::Gtest(given) => Some(given),
            _ => suite.variable("GTEST_FILTER"),
        };
        suite
            .env
            .retain(|change| !SELECTION_VARIABLES.contains(&change.name.as_str()));
        match cases {
            Cases::Only(case) => Filter::Gtest(case.clone()),
            Cases::AllExcept(others) if others.is_empty() => {
                given.map_or(Filter::All, Filter::Gtest)
            }
            Cases::AllExcept(others) => {
                let given = given.unwrap_or_default();
                // Every pattern after a filter's first dash is negative.
                let separator = if given.contains('-') { ':' } else { '-' };
                Filter::Gtest(format!("{given}{separator}{}", others.join(":")))
            }
        }
    }
}

/// The two halves of a category's filter.
#[derive(Clone)]
struct Patterns {
    wanted: Vec<String>,
    unwanted: Vec<String>,
}

impl Patterns {
    fn read(category: &Table) -> Result<Self> {
        let wanted = category.get("test_patterns").texts()?;
        if wanted.is_empty() && category.get("test_yaml").texts()?.is_empty() {
            return Err(category.error("a category needs `test_patterns` or `test_yaml`"));
        }
        let mut unwanted = category.get("exclude").texts()?;
        unwanted.extend(category.get("exclude_linux").texts()?);
        Ok(Self { wanted, unwanted })
    }

    fn argument(&self) -> String {
        let mut filter = if self.wanted.is_empty() {
            "*".to_owned()
        } else {
            self.wanted.join(":")
        };
        if !self.unwanted.is_empty() {
            filter.push('-');
            filter += &self.unwanted.join(":");
        }
        Gtest.filter_argument(&filter)
    }
}

fn extra_arguments(category: &Table) -> Result<Vec<String>> {
    let mut arguments = Vec::new();
    for file in category.get("test_yaml").texts()? {
        arguments.extend(["--yaml".to_owned(), file]);
    }
    let extra = category.get("extra_args");
    match extra.as_str() {
        Some(line) => arguments
            .extend(shlex::split(line).ok_or_else(|| extra.error("its quotes do not match"))?),
        None => arguments.extend(extra.texts()?),
    }
    Ok(arguments)
}

/// One `exclude_gpu` block that applies on Linux.
struct GpuExclusion {
    arch: String,
    patterns: Vec<String>,
    labels: Vec<String>,
}

impl GpuExclusion {
    /// A family's block also applies to each of its members.
    fn applies_to(&self, gpu: &str) -> bool {
        self.arch == gpu
            || self
                .arch
                .split_once('X')
                .is_some_and(|(prefix, _)| gpu.starts_with(prefix))
    }

    fn names(&self, category: &Category) -> bool {
        self.labels.iter().any(|label| label == category.name)
    }
}

fn gpu_exclusions(categories: &Categories) -> Result<Vec<GpuExclusion>> {
    let mut exclusions = Vec::new();
    for (key, block) in categories.section("exclude_gpu").tables()? {
        if key.ends_with("_windows") {
            continue;
        }
        let arch = key
            .trim_end_matches("_linux")
            .strip_prefix("exclude_gpu_")
            .unwrap_or_default();
        if !arch.starts_with("gfx") {
            return Err(block.error("this key is not of the form exclude_gpu_gfx…"));
        }
        block.allow(&["test_patterns", "labels"])?;
        exclusions.push(GpuExclusion {
            arch: arch.to_owned(),
            patterns: block.get("test_patterns").texts()?,
            labels: block.get("labels").texts()?,
        });
    }
    Ok(exclusions)
}

/// A category's test for one GPU, if any exclusion for that GPU names the category. `test` must
/// not have its filter yet.
fn gpu_variant(
    test: &Test,
    category: &Category,
    patterns: &Patterns,
    gpu: &str,
    exclusions: &[GpuExclusion],
) -> Option<Test> {
    let applying: Vec<&GpuExclusion> = exclusions
        .iter()
        .filter(|exclusion| exclusion.applies_to(gpu))
        .collect();
    if !applying.iter().any(|exclusion| exclusion.names(category)) {
        return None;
    }
    let mut variant = test.clone();
    let mut patterns = patterns.clone();
    for exclusion in applying {
        for pattern in &exclusion.patterns {
            if pattern != "*" {
                patterns.unwanted.push(pattern.clone());
            } else if exclusion.names(category) {
                variant.entry.disabled = true;
            }
        }
    }
    variant.suite.command.push(patterns.argument());
    variant.entry.name = format!("{}_{}_{gpu}_suite", test.suite.name, category.name);
    variant.entry.labels.push(format!("ex_gpu_{gpu}"));
    Some(variant)
}
