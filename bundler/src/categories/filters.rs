//! The gtest and Catch2 dialects: each category is a filter on one binary.

use std::collections::BTreeSet;

use super::{Categories, Table};
use crate::{EnvChange, Kind, Result, Suite, ctest::Test};

/// A category with no limit of its own gets this, in seconds. `default_timeout` is never read upstream.
const DEFAULT_TIMEOUT: f64 = 300.0;

/// One `exclude_gpu` block that applies on Linux.
struct GpuBlock {
    arch: String,
    patterns: Vec<String>,
    labels: Vec<String>,
}

fn gtest_filter(wanted: &[String], unwanted: &[String]) -> String {
    let wanted = if wanted.is_empty() { "*".into() } else { wanted.join(":") };
    format!("--gtest_filter={wanted}{}{}", if unwanted.is_empty() { "" } else { "-" }, unwanted.join(":"))
}

impl Categories {
    /// The tests that ROCm's CMake functions would write for this binary.
    pub fn tests(&self, suite: &Suite) -> Result<Vec<Test>> {
        let (mut tests, blocks) = (Vec::new(), self.gpu_blocks()?);
        let gpus: BTreeSet<&str> =
            blocks.iter().flat_map(|block| &block.labels).filter_map(|label| label.strip_prefix("ex_gpu_")).collect();
        for (name, category) in self.categories(false)? {
            let mut test = Test::of_suite(suite);
            test.suite
                .env
                .splice(..0, self.environment()?.into_iter().map(|(name, value)| EnvChange::set(name, value)));
            test.entry.name = format!("{}_{name}_suite", suite.name);
            (test.entry.labels, test.entry.timeout) =
                (category.get("labels").texts()?, self.timeout(name, Some(DEFAULT_TIMEOUT))?);
            if suite.kind == Kind::Catch2 {
                test.suite.command.extend(catch2_spec(&category)?);
                tests.push(test);
                continue;
            }
            category.allow(&[
                "test_patterns",
                "exclude",
                "exclude_linux",
                "exclude_windows",
                "labels",
                "extra_args",
                "test_yaml",
            ])?;
            let (wanted, yaml) = (category.get("test_patterns").texts()?, category.get("test_yaml").texts()?);
            if wanted.is_empty() && yaml.is_empty() {
                return Err(category.error("a category needs `test_patterns` or `test_yaml`"));
            }
            let (unwanted, extra) = (
                [category.get("exclude").texts()?, category.get("exclude_linux").texts()?].concat(),
                category.get("extra_args"),
            );
            test.suite.command.extend(yaml.into_iter().flat_map(|file| ["--yaml".into(), file]));
            test.suite.command.extend(match extra.value.as_str() {
                Some(line) => shlex::split(line).ok_or_else(|| extra.error("its quotes do not match"))?,
                None => extra.texts()?,
            });
            for gpu in &gpus {
                // A family's block also applies to each of its members.
                let applies = |block: &&GpuBlock| {
                    block.arch == *gpu || block.arch.split_once('X').is_some_and(|(family, _)| gpu.starts_with(family))
                };
                let names_it = |block: &&GpuBlock| block.labels.iter().any(|label| label == name);
                if blocks.iter().filter(applies).any(|block| names_it(&block)) {
                    let more = blocks
                        .iter()
                        .filter(applies)
                        .flat_map(|block| &block.patterns)
                        .filter(|pattern| *pattern != "*");
                    let mut variant = test.clone();
                    variant
                        .suite
                        .command
                        .push(gtest_filter(&wanted, &unwanted.iter().chain(more).cloned().collect::<Vec<_>>()));
                    variant.entry.name = format!("{}_{name}_{gpu}_suite", suite.name);
                    variant.entry.labels.push(format!("ex_gpu_{gpu}"));
                    variant.entry.disabled = blocks
                        .iter()
                        .filter(applies)
                        .filter(names_it)
                        .any(|block| block.patterns.iter().any(|pattern| pattern == "*"));
                    tests.push(variant);
                }
            }
            test.suite.command.push(gtest_filter(&wanted, &unwanted));
            tests.push(test);
        }
        Ok(tests)
    }

    fn gpu_blocks(&self) -> Result<Vec<GpuBlock>> {
        let mut blocks = Vec::new();
        for (key, block) in
            self.section("exclude_gpu").tables()?.into_iter().filter(|(key, _)| !key.ends_with("_windows"))
        {
            let arch =
                key.trim_end_matches("_linux").strip_prefix("exclude_gpu_").filter(|arch| arch.starts_with("gfx"));
            let arch = arch.ok_or_else(|| block.error("this key is not of the form exclude_gpu_gfx…"))?.into();
            block.allow(&["test_patterns", "labels"])?;
            blocks.push(GpuBlock {
                arch,
                patterns: block.get("test_patterns").texts()?,
                labels: block.get("labels").texts()?,
            });
        }
        Ok(blocks)
    }
}

/// `[a] ~[x],[b] ~[x]`, or nothing for every case.
fn catch2_spec(category: &Table) -> Result<Option<String>> {
    category.allow(&["test_tags", "exclude_tags", "exclude_tags_linux", "exclude_tags_windows", "labels"])?;
    let unwanted = [category.get("exclude_tags").texts()?, category.get("exclude_tags_linux").texts()?].concat();
    let unwanted: String = unwanted.iter().map(|tag| format!(" ~{}", tag.trim_start_matches('~'))).collect();
    let mut wanted = category.get("test_tags").texts()?;
    if wanted.is_empty() || wanted.iter().any(|tag| tag == "[]") {
        wanted = vec![String::new()];
    }
    let spec = wanted.iter().map(|tag| format!("{tag}{unwanted}").trim().to_owned()).collect::<Vec<_>>().join(",");
    Ok(Some(spec).filter(|spec| !spec.is_empty()))
}
