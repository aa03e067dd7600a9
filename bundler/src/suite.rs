//! How a suite is launched, scheduled and judged.

use std::collections::BTreeMap;

use crate::{Entry, EnvChange, EnvOp, Kind, Resource, Suite};

/// In commands, folders and variables, this stands for the tree's location when a test runs.
pub const ROOT: &str = "${ROCKRUN_ROOT}";

/// In a command, this stands for the GPU's target.
pub const ARCH: &str = "${ROCKRUN_ARCH}";

/// The labels by which ROCm sizes a run. A test of one tier is also in those after it.
pub const TIERS: [&str; 4] = ["quick", "standard", "comprehensive", "full"];

/// How a command names a folder of the tree.
pub(crate) fn under_root(folder: &str) -> String {
    format!("{ROOT}/{folder}").trim_end_matches('/').to_owned()
}

impl EnvChange {
    pub fn set(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            op: EnvOp::Set(value.into()),
        }
    }

    pub(crate) fn value(&self) -> Option<&str> {
        match &self.op {
            EnvOp::Set(value) | EnvOp::Append { value, .. } | EnvOp::Prepend { value, .. } => {
                Some(value)
            }
            EnvOp::Unset => None,
        }
    }

    pub fn apply(&self, env: &mut BTreeMap<String, String>) {
        let old = env.remove(&self.name).unwrap_or_default();
        let new = match &self.op {
            EnvOp::Unset => return,
            EnvOp::Set(value) => value.clone(),
            EnvOp::Append { value, .. } | EnvOp::Prepend { value, .. } if old.is_empty() => {
                value.clone()
            }
            EnvOp::Append { value, separator } => format!("{old}{separator}{value}"),
            EnvOp::Prepend { value, separator } => format!("{value}{separator}{old}"),
        };
        env.insert(self.name.clone(), new);
    }
}

impl Suite {
    /// Whether it is a plain command: one case, judged by how its process ends.
    pub fn is_command(&self) -> bool {
        self.kind == Kind::Command
    }

    /// Whether other suites rely on it to set something up or to clean it away.
    pub fn is_fixture(&self) -> bool {
        !self.schedule.sets_up.is_empty() || !self.schedule.cleans_up.is_empty()
    }

    /// The value that its own changes give a variable.
    pub fn variable(&self, name: &str) -> Option<String> {
        let mut env = BTreeMap::new();
        for change in &self.env {
            if change.name == name {
                change.apply(&mut env);
            }
        }
        env.remove(name)
    }

    /// The texts that its own changes put into variables.
    pub(crate) fn variable_values(&self) -> impl Iterator<Item = &str> {
        self.env.iter().filter_map(EnvChange::value)
    }

    /// Its own labels and those of its entries, with repeats.
    pub fn all_labels(&self) -> impl Iterator<Item = &String> {
        let of_entries = self.entries.iter().flat_map(|entry| &entry.labels);
        self.labels.iter().chain(of_entries)
    }

    /// The folder of its top test file, or else the name under which it was declared.
    pub fn component_name(&self) -> &str {
        // A folder is stored with a slash before it, to keep it apart from any declared name.
        match self.component.strip_prefix('/') {
            Some("") => ".",
            Some(folder) => folder,
            None => &self.component,
        }
    }

    /// The name of a command's one case.
    pub fn case_name(&self) -> &str {
        self.entries.first().map_or(&self.name, |entry| &entry.name)
    }
}

impl Entry {
    pub fn has_tags_as_labels(&self) -> bool {
        self.tags_as_labels.unwrap_or(self.name.is_empty())
    }
}

/// Replaces the path or placeholder `from` wherever it is not merely part of a longer path.
pub fn replace_path(text: &str, from: &str, to: &str) -> String {
    let is_placeholder = from.starts_with('$');
    let mut replaced = String::new();
    let mut copied = 0;
    for (start, _) in text.match_indices(from) {
        let end = start + from.len();
        if is_placeholder
            || (path_may_follow(&text[..start]) && !text[end..].starts_with(is_name_character))
        {
            replaced.push_str(&text[copied..start]);
            replaced.push_str(to);
            copied = end;
        }
    }
    replaced + &text[copied..]
}

/// The absolute paths in an argument or a value, such as `--data=/a` or `/a:/b`.
pub(crate) fn absolute_paths(text: &str) -> impl Iterator<Item = &str> {
    // A space or a comma may separate paths, or be part of one.
    let whole = if text.contains([' ', ',']) {
        Some(text)
    } else {
        None
    };
    let parts = text.split(['=', ':', ' ', ',', ';', '"', '\'']);
    whole
        .into_iter()
        .chain(parts)
        .filter(|path| path.starts_with('/'))
}

fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || "_-.".contains(c)
}

/// What comes before a path may be a flag, as in `-I/path`, but not more of a path.
fn path_may_follow(before: &str) -> bool {
    let last_word = before
        .rsplit(|c: char| !is_name_character(c) && c != '/' && c != '}')
        .next()
        .unwrap_or_default();
    last_word.is_empty() || (last_word.starts_with('-') && !last_word.contains('/'))
}

impl Resource {
    /// Projects name this kind `gpus`, or after a target.
    pub fn is_gpu(&self) -> bool {
        self.kind.contains("gpu") || self.kind.starts_with("gfx")
    }
}
