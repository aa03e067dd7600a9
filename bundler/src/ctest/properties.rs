//! CTest's test properties. Lists add to what is there, and other values replace it.

use std::time::Duration;

use super::Test;
use crate::{EnvChange, EnvOp, Error, Resource, Result, cmake_regex, duration::ctest_time_limit};

/// Splits a CMake list: at semicolons that are neither escaped nor within square brackets.
pub(super) fn list(text: &str) -> Vec<String> {
    let (mut items, mut depth, mut chars) = (vec![String::new()], 0, text.chars().peekable());
    while let Some(c) = chars.next() {
        depth += i32::from(c == '[') - i32::from(c == ']');
        match c {
            ';' if depth == 0 => items.push(String::new()),
            _ => items
                .last_mut()
                .expect("there is always one")
                .push(chars.next_if(|&next| (c, next) == ('\\', ';')).unwrap_or(c)),
        }
    }
    items.retain(|item| !item.is_empty());
    items
}

fn is_on(value: &str) -> bool {
    ["1", "on", "yes", "true", "y"].contains(&value.to_lowercase().as_str())
}

/// As C's `atof` reads it: the number at the front, or zero.
fn number(value: &str) -> f64 {
    let value = value.trim();
    (0..=value.len()).rev().find_map(|len| value.get(..len)?.parse().ok()).unwrap_or(0.0)
}

fn limit(value: &str) -> Duration {
    ctest_time_limit(number(value))
}

/// Reads `2,gpus:1,memory:4;gpus:2`.
fn resource_groups(value: &str) -> Option<Vec<Vec<Resource>>> {
    let mut groups = Vec::new();
    for group in value.split(';').filter(|group| !group.is_empty()) {
        let mut parts = group.split(',').map(str::trim).filter(|part| !part.is_empty()).peekable();
        let count: usize = parts
            .next_if(|part| !part.contains(':'))
            .map_or(Some(1), |count| count.parse().ok().filter(|count| *count <= 1024))?;
        let resource = |part: &str| {
            part.split_once(':')
                .and_then(|(kind, slots)| Some(Resource { kind: kind.into(), slots: slots.parse().ok()? }))
        };
        groups.extend(std::iter::repeat_n(parts.map(resource).collect::<Option<Vec<_>>>()?, count));
    }
    Some(groups)
}

impl Test {
    pub(super) fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let invalid = |why: &str| Error::input(format!("the test {}: {key}: {why}", self.entry.name));
        let expressions = |value| {
            list(value)
                .into_iter()
                .map(|text| cmake_regex(&text).map(|_| text).map_err(|why| invalid(&why)))
                .collect::<Result<Vec<_>>>()
        };
        let (judge, schedule) = (&mut self.suite.judge, &mut self.suite.schedule);
        match key {
            "DISABLED" => self.entry.disabled = is_on(value),
            "LABELS" => self.entry.labels.extend(list(value)),
            "TIMEOUT" => self.entry.timeout = Some(limit(value)),
            "WORKING_DIRECTORY" if !value.is_empty() => {
                self.suite.cwd = self.start.join(value).to_string_lossy().into_owned()
            }
            "ENVIRONMENT" => self.environment.extend(list(value)),
            "ENVIRONMENT_MODIFICATION" => self.modifications.extend(list(value)),
            "WILL_FAIL" => judge.will_fail = is_on(value),
            "PASS_REGULAR_EXPRESSION" => judge.pass.extend(expressions(value)?),
            "FAIL_REGULAR_EXPRESSION" => judge.fail.extend(expressions(value)?),
            // gtest_discover_tests sets this on every one of what may be a million tests.
            "SKIP_REGULAR_EXPRESSION" if value == super::fold::GTEST_SKIPPED => judge.skip.push(value.into()),
            "SKIP_REGULAR_EXPRESSION" => judge.skip.extend(expressions(value)?),
            "SKIP_RETURN_CODE" => judge.skip_code = Some(number(value) as i32).filter(|code| (0..=255).contains(code)),
            "REQUIRED_FILES" => judge.required_files.extend(list(value)),
            "TIMEOUT_AFTER_MATCH" => {
                let (seconds, rest) =
                    value.split_once(';').ok_or_else(|| invalid("it takes a time and an expression"))?;
                let earlier = judge.timeout_after_match.take().unwrap_or_default().1;
                judge.timeout_after_match = Some((limit(seconds), [earlier, expressions(rest)?].concat()));
            }
            "TIMEOUT_SIGNAL_NAME" => {
                judge.timeout_signal.get_or_insert((String::new(), Duration::from_secs(1))).0 = value.into()
            }
            "TIMEOUT_SIGNAL_GRACE_PERIOD" => {
                judge.timeout_signal.get_or_insert_default().1 = limit(value).min(Duration::from_secs(60))
            }
            "RUN_SERIAL" => schedule.serial = is_on(value),
            "PROCESSORS" => schedule.extra_slots = (number(value) as u32).saturating_sub(1),
            "RESOURCE_LOCK" => schedule.locks.extend(list(value)),
            "RESOURCE_GROUPS" => {
                schedule.resources.extend(resource_groups(value).ok_or_else(|| invalid("it is not a list of groups"))?)
            }
            "GENERATED_RESOURCE_SPEC_FILE" => schedule.resource_file = Some(value.into()),
            "DEPENDS" => schedule.after.extend(list(value)),
            "FIXTURES_SETUP" => schedule.sets_up.extend(list(value)),
            "FIXTURES_REQUIRED" => schedule.requires.extend(list(value)),
            "FIXTURES_CLEANUP" => schedule.cleans_up.extend(list(value)),
            // The rest change neither a verdict nor what may run together.
            _ => {}
        }
        Ok(())
    }

    /// Turns `ENVIRONMENT`, and then `ENVIRONMENT_MODIFICATION`, into the suite's changes.
    pub(super) fn settle_environment(&mut self) -> Result<()> {
        let assigned = |line: &String| match line.split_once('=') {
            Some((name, value)) => EnvChange::set(name, value),
            None => EnvChange { name: line.clone(), op: EnvOp::Unset },
        };
        let mut modified: Vec<EnvChange> = Vec::new();
        for line in &self.modifications {
            let invalid = || {
                Error::input(format!(
                    "the test {}: ENVIRONMENT_MODIFICATION: {line:?} is not NAME=OP:VALUE with a known OP",
                    self.entry.name
                ))
            };
            let (name, (op, value)) = line
                .split_once('=')
                .and_then(|(name, rest)| Some((name, rest.split_once(':')?)))
                .ok_or_else(invalid)?;
            let (value, separator) = (
                value.to_owned(),
                if op.starts_with("path_list_") {
                    ":"
                } else if op.starts_with("cmake_list_") {
                    ";"
                } else {
                    ""
                }
                .to_owned(),
            );
            let op = match op {
                "reset" => {
                    modified.retain(|change| change.name != name);
                    continue;
                }
                "set" => EnvOp::Set(value),
                "unset" => EnvOp::Unset,
                "string_append" | "path_list_append" | "cmake_list_append" => EnvOp::Append { value, separator },
                "string_prepend" | "path_list_prepend" | "cmake_list_prepend" => EnvOp::Prepend { value, separator },
                _ => return Err(invalid()),
            };
            modified.push(EnvChange { name: name.into(), op });
        }
        self.suite.env =
            self.environment.iter().map(assigned).chain(modified).filter(|change| !change.name.is_empty()).collect();
        Ok(())
    }
}
