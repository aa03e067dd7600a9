//! The dialect that labels CTest's tests by their names.

use fancy_regex::Regex;

use super::{Categories, Table};
use crate::{Entry, Error, Result, TIERS};

/// Gives labels to the tests that match.
pub(super) struct Labelling {
    patterns: Vec<Regex>,
    having: Vec<String>,
    except: Vec<Regex>,
    labels: Vec<String>,
}

/// A pattern with any special character is a regular expression for the whole name, as Python reads one.
fn patterns(list: &Table) -> Result<Vec<Regex>> {
    let compile = |pattern: &String| {
        Regex::new(&format!("^(?:{pattern})$")).map_err(|why| list.error(format!("{pattern:?}: {why}")))
    };
    list.texts()?.iter().map(compile).collect()
}

impl Categories {
    fn labellings(&self) -> Result<Vec<Labelling>> {
        let simple = |patterns, labels| Labelling { patterns, having: Vec::new(), except: Vec::new(), labels };
        let mut all = Vec::new();
        for (name, category) in self.categories(true)? {
            let later = TIERS.iter().skip_while(|tier| **tier != name).map(|tier| (*tier).to_owned());
            let mut labels: Vec<String> = [name.to_owned()].into_iter().chain(later).collect();
            if category.value.is_array() {
                all.push(simple(patterns(&category)?, labels));
                continue;
            }
            category.allow(&[
                "test_patterns",
                "test_labels",
                "exclude",
                "exclude_tests",
                "exclude_linux",
                "exclude_windows",
                "labels",
            ])?;
            labels.extend(category.get("labels").texts()?);
            let (having, except) = (category.get("test_labels").texts()?, patterns(&category.get("exclude_tests"))?);
            all.push(Labelling { patterns: patterns(&category.get("test_patterns"))?, having, except, labels });
            all.push(simple(patterns(&category.get("exclude"))?, vec![format!("{name}_exclude")]));
        }
        for (_, section) in self.section("general_exclude").tables()? {
            section.allow(&["test_patterns", "labels"])?;
            all.push(simple(patterns(&section.get("test_patterns"))?, section.get("labels").texts()?));
        }
        Ok(all)
    }

    pub fn label(&self, entry: &mut Entry) -> Result<()> {
        if self.labelling.get().is_none() {
            let _ = self.labelling.set(self.labellings()?);
        }
        let matches = |patterns: &[Regex]| {
            let found =
                patterns.iter().map(|pattern| pattern.is_match(&entry.name)).find(|found| !matches!(found, Ok(false)));
            found.unwrap_or(Ok(false)).map_err(|why| Error::input(format!("{}: {why}", self.path.display())))
        };
        let mut added = Vec::new();
        for labelling in self.labelling.get().into_iter().flatten() {
            if (labelling.having.iter().any(|label| entry.labels.contains(label)) || matches(&labelling.patterns)?)
                && !matches(&labelling.except)?
            {
                added.extend(labelling.labels.iter().cloned());
            }
        }
        entry.labels.extend(added);
        entry.labels.sort();
        entry.labels.dedup();
        Ok(())
    }
}
