//! A value in a categories file, which knows where it stands so that errors can say.

use std::{fmt::Display, path::Path};

use serde_json::Value;

use crate::{Error, Result};

/// Keys that only describe, in any dialect.
pub(super) const DESCRIPTIVE_KEYS: [&str; 10] = [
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

/// An absent key gives a table whose value is null, which reads as empty.
#[derive(Clone)]
pub(crate) struct Table<'a> {
    file: &'a Path,
    /// The keys that lead to it, joined by dots.
    key_path: String,
    value: &'a Value,
}

impl<'a> Table<'a> {
    pub(super) fn top_level(file: &'a Path, key: &str, value: &'a Value) -> Self {
        Self {
            file,
            key_path: key.to_owned(),
            value,
        }
    }

    pub fn error(&self, why: impl Display) -> Error {
        Error::input(format!("{}: {}: {why}", self.file.display(), self.key_path))
    }

    pub fn get(&self, key: &str) -> Self {
        Self {
            file: self.file,
            key_path: format!("{}.{key}", self.key_path),
            value: &self.value[key],
        }
    }

    /// The keys and values of a mapping.
    pub fn tables(&self) -> Result<Vec<(&'a str, Self)>> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Object(map) => Ok(map
                .keys()
                .map(|key| (key.as_str(), self.get(key)))
                .collect()),
            _ => Err(self.error("expected a mapping")),
        }
    }

    pub fn is_list(&self) -> bool {
        self.value.is_array()
    }

    /// The items of a list. Any other value has none.
    pub fn items(&self) -> Vec<Self> {
        let Value::Array(items) = self.value else {
            return Vec::new();
        };
        items
            .iter()
            .map(|value| Self {
                value,
                ..self.clone()
            })
            .collect()
    }

    pub fn as_str(&self) -> Option<&'a str> {
        self.value.as_str()
    }

    /// A list, with any lists in it flattened. One value is a list of one.
    pub fn texts(&self) -> Result<Vec<String>> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::String(text) => Ok(vec![text.clone()]),
            Value::Array(_) => {
                let mut texts = Vec::new();
                for item in self.items() {
                    texts.extend(item.texts()?);
                }
                Ok(texts)
            }
            Value::Object(_) => Err(self.error("expected text, not a mapping")),
            other => Ok(vec![other.to_string()]),
        }
    }

    pub fn number(&self) -> Result<Option<f64>> {
        let number = self.value.as_f64().or_else(|| self.as_str()?.parse().ok());
        if number.is_none() && !self.value.is_null() {
            return Err(self.error("expected a number"));
        }
        Ok(number)
    }

    /// Refuses a key that is not among `known` and could change the selection.
    pub fn allow(&self, known: &[&str]) -> Result<()> {
        for (key, table) in self.tables()? {
            if !known.contains(&key) && !DESCRIPTIVE_KEYS.contains(&key) && !table.is_empty() {
                let error =
                    table.error("this key is not understood, and could change which tests run");
                return Err(error.hint(format!(
                    "for this kind of suite the keys are: {}",
                    known.join(", ")
                )));
            }
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        matches!(self.value, Value::Null | Value::Bool(false))
            || self.value.as_array().is_some_and(Vec::is_empty)
    }
}
