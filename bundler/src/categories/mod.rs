//! ROCm's `test_categories.yaml`.
//!
//! The file does not say which dialect it is in, so the suite's kind does. This module reads what
//! all dialects share, and each framework reads its own keys.

mod labeller;
mod table;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use rockrun_registry::read_text;
use serde_json::{Map, Value};

use self::table::DESCRIPTIVE_KEYS;
pub(crate) use self::{labeller::Labeller, table::Table};
use crate::{
    EnvChange, Error, Result, Suite,
    duration::ctest_time_limit,
    test::{Origin, Test},
};

const CATEGORIES: &str = "test_categories";
const SECTIONS: [&str; 4] = [
    CATEGORIES,
    "execution_settings",
    "exclude_gpu",
    "general_exclude",
];

/// A binary's category with no limit of its own gets this. ROCm never reads `default_timeout`.
const DEFAULT_TIMEOUT_SECONDS: f64 = 300.0;

pub(crate) struct Categories {
    path: PathBuf,
    root: Map<String, Value>,
    /// Top-level keys that are there to hold an anchor.
    anchor_keys: Vec<String>,
}

pub(crate) struct Category<'a> {
    pub name: &'a str,
    pub table: Table<'a>,
}

impl Categories {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        // PyYAML, which these files are written for, lets a later key replace an earlier one.
        let options = serde_saphyr::options! {
            duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
            strict_booleans: true
        };
        let root = serde_saphyr::from_str_with_options(&text, options)
            .map_err(|why| Error::input(format!("{}: {why}", path.display())))?;
        let mut anchor_keys = Vec::new();
        for line in text.split(['\r', '\n']) {
            if let Some((key, value)) = line.split_once(':')
                && value.trim_start().starts_with('&')
            {
                anchor_keys.push(key.trim_end().to_owned());
            }
        }
        Ok(Self {
            path: path.to_owned(),
            root,
            anchor_keys,
        })
    }

    pub fn section(&self, key: &str) -> Table<'_> {
        Table::top_level(&self.path, key, self.root.get(key).unwrap_or(&Value::Null))
    }

    /// The categories under `test_categories`, of which there must be some.
    pub fn all(&self) -> Result<Vec<Category<'_>>> {
        if let Some(key) = self.unknown_keys().next() {
            return Err(self.section(key).error("this key is not understood"));
        }
        let section = self.section(CATEGORIES);
        let tables = section.tables()?;
        if tables.is_empty() {
            return Err(section.error("there are no categories"));
        }
        Ok(tables
            .into_iter()
            .map(|(name, table)| Category { name, table })
            .collect())
    }

    /// Like [`Self::all`], but in a file with no `test_categories` they may stand at the top level.
    fn all_or_top_level(&self) -> Result<Vec<Category<'_>>> {
        if self.root.contains_key(CATEGORIES) || self.unknown_keys().next().is_none() {
            return self.all();
        }
        Ok(self
            .unknown_keys()
            .map(|name| Category {
                name,
                table: self.section(name),
            })
            .collect())
    }

    fn unknown_keys(&self) -> impl Iterator<Item = &str> {
        self.root.keys().map(String::as_str).filter(|key| {
            let holds_anchor = self.anchor_keys.iter().any(|anchor_key| anchor_key == key);
            !SECTIONS.contains(key) && !DESCRIPTIVE_KEYS.contains(key) && !holds_anchor
        })
    }

    pub fn timeout(
        &self,
        category: &Category,
        default_seconds: Option<f64>,
    ) -> Result<Option<Duration>> {
        let settings = self.section("execution_settings");
        let own_seconds = settings
            .get("category_timeouts")
            .get(category.name)
            .number()?;
        let Some(seconds) = own_seconds.or(default_seconds) else {
            return Ok(None);
        };
        let multiplier = settings.get("timeout_multiplier").number()?.unwrap_or(1.0);
        Ok(Some(ctest_time_limit((seconds * multiplier).trunc())))
    }

    /// The names and values of the variables that every category runs with.
    pub fn environment(&self) -> Result<Vec<(String, String)>> {
        let mut variables = Vec::new();
        for (name, value) in self
            .section("execution_settings")
            .get("environment")
            .tables()?
        {
            variables.push((name.to_owned(), value.texts()?.concat()));
        }
        Ok(variables)
    }

    /// The test for one category of a binary, to which the framework has yet to add the filter.
    pub fn test(&self, suite: &Suite, category: &Category) -> Result<Test> {
        let name = format!("{}_{}_suite", suite.name, category.name);
        let mut test = Test::new(name, suite.clone(), Origin::Category(suite.kind));
        // The suite's own variables come last, and so override the file's.
        let shared = self
            .environment()?
            .into_iter()
            .map(|(name, value)| EnvChange::set(name, value));
        test.suite.env.splice(..0, shared);
        test.entry.labels = category.table.get("labels").texts()?;
        test.entry.timeout = self.timeout(category, Some(DEFAULT_TIMEOUT_SECONDS))?;
        Ok(test)
    }
}
