//! Reads the TOML files that people write, and points at their mistakes.

use std::{
    collections::BTreeMap,
    fmt::Display,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use rockrun_policy_rules::BACKENDS;
use rockrun_registry::read_text;
use serde::{Deserialize, de::DeserializeOwned};
use toml::Spanned;

use crate::{Error, Result, parse_duration};

pub(crate) struct TomlFile {
    pub path: PathBuf,
    text: String,
    line_starts: Vec<usize>,
}

/// A table of variables, as it is written.
pub(crate) type Variables = BTreeMap<String, Spanned<toml::Value>>;

/// One string, or a list of them.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub(crate) enum Strings {
    One(String),
    Many(Vec<String>),
}

impl Default for Strings {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl From<Strings> for Vec<String> {
    fn from(strings: Strings) -> Self {
        match strings {
            Strings::One(only) => vec![only],
            Strings::Many(all) => all,
        }
    }
}

/// The text of a value where a number or a switch is as natural as a string.
pub(crate) fn scalar(value: &toml::Value) -> Option<String> {
    match value {
        toml::Value::String(text) => Some(text.clone()),
        toml::Value::Integer(_) | toml::Value::Boolean(_) | toml::Value::Datetime(_) => {
            Some(value.to_string())
        }
        _ => None,
    }
}

impl TomlFile {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let line_starts = std::iter::once(0)
            .chain(text.match_indices('\n').map(|(at, _)| at + 1))
            .collect();
        Ok(Self {
            path: path.to_owned(),
            text,
            line_starts,
        })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text)
            .map_err(|error| self.error(error.span().unwrap_or(0..0), error.message()))
    }

    /// The line on which a span starts, counted from 1.
    pub fn line(&self, span: &Range<usize>) -> usize {
        self.line_starts
            .partition_point(|&start| start <= span.start)
    }

    pub fn error(&self, span: Range<usize>, message: impl Display) -> Error {
        let line = self.line(&span);
        let whole_line = self.text[self.line_starts[line - 1]..]
            .lines()
            .next()
            .unwrap_or_default();
        let shown: String = whole_line.chars().take(160).collect();
        Error::input(format!(
            "{}:{line}: {message}\n  {line} | {shown}",
            self.path.display()
        ))
    }

    /// A path on disk, which is relative to this file.
    pub fn beside(&self, path: &str) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    /// A folder of the tree, without `.` or a slash at either end. The default is the root.
    pub fn tree_folder(&self, path: Option<Spanned<String>>) -> Result<String> {
        let Some(path) = path else {
            return Ok(String::new());
        };
        let names: Vec<&str> = path
            .get_ref()
            .split('/')
            .filter(|name| !matches!(*name, "" | "."))
            .collect();
        if path.get_ref().starts_with('/') || names.contains(&"..") {
            return Err(self.error(path.span(), "this must be a relative path inside the tree"));
        }
        Ok(names.join("/"))
    }

    /// Seconds, or a text such as `90s` or `10m`.
    pub fn duration(&self, value: &Spanned<toml::Value>) -> Result<Duration> {
        let duration = match value.get_ref() {
            toml::Value::String(text) => parse_duration(text),
            toml::Value::Integer(seconds) => u64::try_from(*seconds).ok().map(Duration::from_secs),
            toml::Value::Float(seconds) => Duration::try_from_secs_f64(*seconds).ok(),
            _ => None,
        };
        match duration {
            Some(duration) if duration.as_millis() > 0 => Ok(duration),
            _ => Err(self
                .error(value.span(), "this is not a length of time")
                .hint("write it like \"90s\" or \"10m\"")),
        }
    }

    /// The names and values in a table of variables.
    pub fn variables(&self, table: &Variables) -> Result<Vec<(String, String)>> {
        let mut variables = Vec::new();
        for (name, value) in table {
            let is_valid_name = !name.is_empty() && !name.contains(['=', '\0']);
            match scalar(value.get_ref()) {
                Some(text) if is_valid_name && !text.contains('\0') => {
                    variables.push((name.clone(), text))
                }
                _ => {
                    let error = self.error(value.span(), format!("{name:?} cannot be set to this"));
                    return Err(error.hint("write NAME = \"value\""));
                }
            }
        }
        Ok(variables)
    }

    /// A GPU runtime's name, in any usual spelling, such as `LevelZero` or `level_zero`.
    pub fn backend(&self, name: &str, span: Range<usize>) -> Result<String> {
        let letters = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
        for known in BACKENDS {
            if !known.is_empty() && letters(known) == letters(name) {
                return Ok(known.to_owned());
            }
        }
        let error = self.error(span, format!("unknown backend `{name}`"));
        Err(error.hint("the backends are: hip, cuda, level-zero, opencl"))
    }
}
