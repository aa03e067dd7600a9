//! ROCm's `test_categories.yaml`. The file does not say which dialect it is in, so the suite's kind does.

mod filters;
mod names;
mod pytest;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use rockrun_registry::read_text;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Keys that only describe, in any dialect.
const DESCRIPTIVE: [&str; 10] = [
    "description",
    "name",
    "notes",
    "test_files",
    "source_coverage",
    "api_coverage",
    "feature_tags",
    "dependencies",
    "llm_context",
    "parallel_workers",
];

const SECTIONS: [&str; 4] = ["test_categories", "execution_settings", "exclude_gpu", "general_exclude"];

pub(crate) struct Categories {
    path: PathBuf,
    root: Map<String, Value>,
    /// Top-level keys that are there to hold an anchor.
    anchors: Vec<String>,
    labelling: std::sync::OnceLock<Vec<names::Labelling>>,
}

/// A mapping in the file, with its place for messages.
#[derive(Clone)]
struct Table<'a> {
    file: &'a Path,
    place: String,
    value: &'a Value,
}

impl Categories {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        // PyYAML, which these files are written for, lets a later key replace an earlier one.
        let options = serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins, strict_booleans: true };
        let root = serde_saphyr::from_str_with_options(&text, options)
            .map_err(|why| Error::input(format!("{}: {why}", path.display())))?;
        let anchor = |line: &str| {
            line.split_once(':')
                .filter(|(_, rest)| rest.trim_start().starts_with('&'))
                .map(|(key, _)| key.trim_end().to_owned())
        };
        Ok(Self {
            path: path.to_owned(),
            root,
            anchors: text.split(['\r', '\n']).filter_map(anchor).collect(),
            labelling: Default::default(),
        })
    }

    fn section(&self, name: &str) -> Table<'_> {
        Table { file: &self.path, place: name.into(), value: self.root.get(name).unwrap_or(&Value::Null) }
    }

    /// The categories by name. With `bare`, they may stand at the top, with no `test_categories` around them.
    fn categories(&self, bare: bool) -> Result<Vec<(&str, Table<'_>)>> {
        let is_other = |key: &&String| {
            ![SECTIONS.as_slice(), &DESCRIPTIVE].concat().contains(&key.as_str()) && !self.anchors.contains(key)
        };
        let mut others = self.root.keys().filter(is_other);
        let found = match (self.root.contains_key("test_categories"), bare) {
            (false, true) => others.map(|name| (name.as_str(), self.section(name))).collect(),
            _ => match others.next() {
                Some(key) => return Err(self.section(key).error("this key is not understood")),
                None => self.section("test_categories").tables()?,
            },
        };
        if found.is_empty() { Err(self.section("test_categories").error("there are no categories")) } else { Ok(found) }
    }

    /// A category's time limit; `default` is in seconds.
    fn timeout(&self, category: &str, default: Option<f64>) -> Result<Option<Duration>> {
        let settings = self.section("execution_settings");
        let Some(seconds) = settings.get("category_timeouts").get(category).number()?.or(default) else {
            return Ok(None);
        };
        let limit = (seconds * settings.get("timeout_multiplier").number()?.unwrap_or(1.0)).trunc();
        Ok(Some(Duration::try_from_secs_f64(limit).ok().filter(|limit| !limit.is_zero()).unwrap_or(Duration::MAX)))
    }

    fn environment(&self) -> Result<Vec<(String, String)>> {
        let variables = self.section("execution_settings").get("environment");
        variables.tables()?.into_iter().map(|(name, value)| Ok((name.to_owned(), value.texts()?.concat()))).collect()
    }
}

impl<'a> Table<'a> {
    fn error(&self, why: impl std::fmt::Display) -> Error {
        Error::input(format!("{}: {}: {why}", self.file.display(), self.place))
    }

    fn get(&self, key: &str) -> Self {
        Self { file: self.file, place: format!("{}.{key}", self.place), value: &self.value[key] }
    }

    fn tables(&self) -> Result<Vec<(&'a str, Self)>> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Object(map) => Ok(map.keys().map(|key| (key.as_str(), self.get(key))).collect()),
            _ => Err(self.error("expected a mapping")),
        }
    }

    /// A list, with any lists in it flattened. One value is a list of one.
    fn texts(&self) -> Result<Vec<String>> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::String(text) => Ok(vec![text.clone()]),
            Value::Array(items) => Ok(items
                .iter()
                .map(|value| Self { value, ..self.clone() }.texts())
                .collect::<Result<Vec<_>>>()?
                .concat()),
            Value::Object(_) => Err(self.error("expected text, not a mapping")),
            other => Ok(vec![other.to_string()]),
        }
    }

    fn number(&self) -> Result<Option<f64>> {
        let number = self.value.as_f64().or_else(|| self.value.as_str()?.parse().ok());
        if number.is_none() && !self.value.is_null() { Err(self.error("expected a number")) } else { Ok(number) }
    }

    /// Refuses a key that could change the selection and is not among `known`. An empty one changes nothing.
    fn allow(&self, known: &[&str]) -> Result<()> {
        let is_empty = |value: &Value| {
            matches!(value, Value::Null | Value::Bool(false)) || value.as_array().is_some_and(Vec::is_empty)
        };
        match self
            .tables()?
            .into_iter()
            .find(|(key, table)| !known.contains(key) && !DESCRIPTIVE.contains(key) && !is_empty(table.value))
        {
            Some((_, table)) => Err(table
                .error("this key is not understood, and could change which tests run")
                .hint(format!("for this kind of suite the keys are: {}", known.join(", ")))),
            None => Ok(()),
        }
    }
}
