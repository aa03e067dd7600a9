//! The dialect that labels CTest's tests by their names.

use fancy_regex::Regex;

use super::{Categories, Category, Table};
use crate::{Entry, Error, Result, TIERS};

const CATEGORY_KEYS: [&str; 7] = [
    "test_patterns",
    "test_labels",
    "exclude",
    "exclude_tests",
    "exclude_linux",
    "exclude_windows",
    "labels",
];

pub(crate) struct Labeller<'a> {
    categories: &'a Categories,
    /// These are compiled when the first test is labelled.
    rules: Option<Vec<LabelRule>>,
}

impl<'a> Labeller<'a> {
    pub fn new(categories: &'a Categories) -> Self {
        Self {
            categories,
            rules: None,
        }
    }

    pub fn label(&mut self, entry: &mut Entry) -> Result<()> {
        let rules = match &mut self.rules {
            Some(rules) => rules,
            none => none.insert(read_rules(self.categories)?),
        };
        // Rules see only the labels that the test came with, not those that other rules add.
        let mut added = Vec::new();
        for rule in rules {
            let applies = rule.applies_to(entry);
            if applies
                .map_err(|why| Error::input(format!("{}: {why}", self.categories.path.display())))?
            {
                added.extend(rule.labels.iter().cloned());
            }
        }
        entry.labels.extend(added);
        entry.labels.sort();
        entry.labels.dedup();
        Ok(())
    }
}

/// Gives `labels` to the tests that have one of `names` or `having_labels`, and none of `except`.
struct LabelRule {
    names: Vec<Regex>,
    having_labels: Vec<String>,
    except: Vec<Regex>,
    labels: Vec<String>,
}

impl LabelRule {
    fn by_name(names: Vec<Regex>, labels: Vec<String>) -> Self {
        Self {
            names,
            having_labels: Vec::new(),
            except: Vec::new(),
            labels,
        }
    }

    fn applies_to(&self, entry: &Entry) -> fancy_regex::Result<bool> {
        let has_label = self
            .having_labels
            .iter()
            .any(|label| entry.labels.contains(label));
        let is_included = has_label || matches_any(&self.names, &entry.name)?;
        Ok(is_included && !matches_any(&self.except, &entry.name)?)
    }
}

fn matches_any(patterns: &[Regex], name: &str) -> fancy_regex::Result<bool> {
    for pattern in patterns {
        if pattern.is_match(name)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A pattern is a regular expression for the whole name, as Python reads one.
fn patterns(list: &Table) -> Result<Vec<Regex>> {
    let compile = |pattern: &String| {
        Regex::new(&format!("^(?:{pattern})$"))
            .map_err(|why| list.error(format!("{pattern:?}: {why}")))
    };
    list.texts()?.iter().map(compile).collect()
}

fn read_rules(categories: &Categories) -> Result<Vec<LabelRule>> {
    let mut rules = Vec::new();
    for Category { name, table } in categories.all_or_top_level()? {
        // A test of one tier is also in those after it.
        let mut labels = vec![name.to_owned()];
        labels.extend(
            TIERS
                .into_iter()
                .skip_while(|tier| *tier != name)
                .map(str::to_owned),
        );
        if table.is_list() {
            rules.push(LabelRule::by_name(patterns(&table)?, labels));
            continue;
        }
        table.allow(&CATEGORY_KEYS)?;
        labels.extend(table.get("labels").texts()?);
        rules.push(LabelRule {
            having_labels: table.get("test_labels").texts()?,
            except: patterns(&table.get("exclude_tests"))?,
            names: patterns(&table.get("test_patterns"))?,
            labels,
        });
        rules.push(LabelRule::by_name(
            patterns(&table.get("exclude"))?,
            vec![format!("{name}_exclude")],
        ));
    }
    for (_, section) in categories.section("general_exclude").tables()? {
        section.allow(&["test_patterns", "labels"])?;
        rules.push(LabelRule::by_name(
            patterns(&section.get("test_patterns"))?,
            section.get("labels").texts()?,
        ));
    }
    Ok(rules)
}
