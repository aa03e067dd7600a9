//! pytest.

use super::{Categorized, Framework, Profile};
use crate::{
    ARCH, Entry, EnvChange, ROOT, Result, Suite,
    categories::{Categories, Category, Table},
};

/// The keys that make a command line. They stand in a category, or in each of its `runs`.
const RUN_KEYS: [&str; 4] = [
    "test_paths",
    "pytest_markers",
    "exclude_markers",
    "pytest_args",
];

pub(super) struct Pytest;

impl Framework for Pytest {
    fn profile(&self) -> &'static Profile {
        &Profile {
            name: "pytest",
            interpreter: Some("pytest"),
            signature: None,
            skip_signal: None,
        }
    }

    /// Makes a suite for each distinct command line, with an entry for each category that runs it.
    fn categorize(&self, template: &Suite, categories: &Categories) -> Result<Categorized> {
        let all = categories.all()?;
        let mut suites: Vec<Suite> = Vec::new();
        for category in &all {
            let runs = runs(&category.table)?;
            let labels = labels(category, &all)?;
            for run in runs {
                let command = [template.command.clone(), arguments(&run)?].concat();
                let mut name_parts = vec![template.name.clone(), category.name.to_owned()];
                name_parts.extend(run.get("name").texts()?);
                let entry_name = name_parts.join("_");

                let position = suites
                    .iter()
                    .position(|suite| suite.command == command)
                    .unwrap_or(suites.len());
                if position == suites.len() {
                    let mut suite = Suite {
                        command,
                        env: environment(categories, template)?,
                        ..template.clone()
                    };
                    if !suites.is_empty() {
                        suite.name = format!("{}:{entry_name}", template.name);
                    }
                    suites.push(suite);
                }
                suites[position].entries.push(Entry {
                    name: entry_name,
                    labels: labels.clone(),
                    timeout: categories.timeout(category, None)?,
                    ..Entry::default()
                });
            }
        }
        Ok(Categorized::Suites(suites))
    }
}

/// A category's `runs`. One that has none is its own only run.
fn runs<'a>(category: &Table<'a>) -> Result<Vec<Table<'a>>> {
    category.allow(&[RUN_KEYS.as_slice(), &["labels", "runs"]].concat())?;
    let runs = category.get("runs").items();
    for run in &runs {
        run.allow(&RUN_KEYS)?;
    }
    Ok(if runs.is_empty() {
        vec![category.clone()]
    } else {
        runs
    })
}

/// In this dialect a tier is a category's name, so a label must not pass for another category.
fn labels(category: &Category, all: &[Category]) -> Result<Vec<String>> {
    let mut labels = category.table.get("labels").texts()?;
    labels.retain(|label| all.iter().all(|other| other.name != label));
    labels.push(category.name.to_owned());
    Ok(labels)
}

/// The suite's own variables come last, and so override the file's.
fn environment(categories: &Categories, template: &Suite) -> Result<Vec<EnvChange>> {
    let mut env = Vec::new();
    for (name, value) in categories.environment()? {
        env.push(EnvChange::set(name, value.replace("{ROCM_PATH}", ROOT)));
    }
    env.extend(template.env.iter().cloned());
    Ok(env)
}

fn arguments(run: &Table) -> Result<Vec<String>> {
    let markers = marker_expression(run)?;
    let mut arguments = expanded_texts(run, "test_paths")?;
    arguments.extend(["-m".to_owned(), markers]);
    arguments.extend(expanded_texts(run, "pytest_args")?);
    Ok(arguments)
}

/// The value of `-m`, such as `((a) or (b)) and not (c) and not (skip-gfx942)`.
fn marker_expression(run: &Table) -> Result<String> {
    let mut terms = Vec::new();
    let wanted: Vec<String> = expanded_texts(run, "pytest_markers")?
        .iter()
        .map(|marker| format!("({marker})"))
        .collect();
    if !wanted.is_empty() {
        terms.push(format!("({})", wanted.join(" or ")));
    }
    for marker in expanded_texts(run, "exclude_markers")? {
        terms.push(format!("not ({marker})"));
    }
    terms.push(format!("not (skip-{ARCH})"));
    Ok(terms.join(" and "))
}

/// A key's texts, with rockrun's placeholders for ROCm's.
fn expanded_texts(run: &Table, key: &str) -> Result<Vec<String>> {
    let texts = run.get(key).texts()?;
    Ok(texts
        .iter()
        .map(|text| {
            text.replace("{ROCM_PATH}", ROOT)
                .replace("{AMDGPU_TARGETS}", ARCH)
        })
        .collect())
}
