//! CMake's values, all of which are text.

use std::time::Duration;

use crate::{Resource, duration::ctest_time_limit};

const MAX_REPEATED_GROUPS: usize = 1024;

/// Splits a list at the semicolons that are neither escaped nor within square brackets.
pub(super) fn list(text: &str) -> Vec<String> {
    let mut items = Vec::new();
    let mut item = String::new();
    let mut depth = 0;
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '[' => depth += 1,
            ']' => depth -= 1,
            _ => {}
        }
        if c == ';' && depth == 0 {
            items.push(std::mem::take(&mut item));
        } else if c == '\\' && chars.next_if_eq(&';').is_some() {
            item.push(';');
        } else {
            item.push(c);
        }
    }
    items.push(item);
    items.retain(|item| !item.is_empty());
    items
}

pub(super) fn is_on(value: &str) -> bool {
    ["1", "on", "yes", "true", "y"].contains(&value.to_lowercase().as_str())
}

/// Reads a number as C's `atof` does: the one at the front, or else zero.
pub(super) fn number(value: &str) -> f64 {
    let value = value.trim();
    (0..=value.len())
        .rev()
        .find_map(|len| value.get(..len)?.parse().ok())
        .unwrap_or(0.0)
}

pub(super) fn time_limit(value: &str) -> Duration {
    ctest_time_limit(number(value))
}

/// Reads `2,gpus:1,memory:4;gpus:2`, in which a group may start with a number of copies.
pub(super) fn resource_groups(value: &str) -> Option<Vec<Vec<Resource>>> {
    let mut groups = Vec::new();
    for group in value.split(';').filter(|group| !group.is_empty()) {
        let mut parts = group
            .split(',')
            .map(str::trim)
            .filter(|part| !part.is_empty())
            .peekable();
        let copies = match parts.next_if(|part| !part.contains(':')) {
            Some(count) => count.parse().ok()?,
            None => 1,
        };
        if copies > MAX_REPEATED_GROUPS {
            return None;
        }
        let mut resources = Vec::new();
        for part in parts {
            let (kind, slots) = part.split_once(':')?;
            resources.push(Resource {
                kind: kind.into(),
                slots: slots.parse().ok()?,
            });
        }
        groups.extend(std::iter::repeat_n(resources, copies));
    }
    Some(groups)
}
