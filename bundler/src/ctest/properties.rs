//! CTest's test properties. Lists add to what is there, and other values replace it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::values::{is_on, list, number, resource_groups, time_limit};
use crate::{EnvChange, EnvOp, Error, Result, cmake_regex, framework, test::Test};

const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(1);
const MAX_GRACE_PERIOD: Duration = Duration::from_secs(60);

/// A test on which scripts may still set properties.
#[derive(Clone)]
pub(super) struct DeclaredTest {
    pub test: Test,
    /// The folder on this machine whose file declares it.
    pub folder: PathBuf,
    /// Where ctest would be started, from which a relative working directory counts.
    start_folder: PathBuf,
    environment: Vec<String>,
    modifications: Vec<String>,
}

impl DeclaredTest {
    pub fn new(mut test: Test, folder: &Path, start_folder: &Path) -> Self {
        test.suite.cwd = folder.to_string_lossy().into_owned();
        Self {
            test,
            folder: folder.to_owned(),
            start_folder: start_folder.to_owned(),
            environment: Vec::new(),
            modifications: Vec::new(),
        }
    }

    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.try_set(key, value)
            .map_err(|why| self.invalid(key, &why))
    }

    fn invalid(&self, key: &str, why: &str) -> Error {
        Error::input(format!("the test {}: {key}: {why}", self.test.entry.name))
    }

    fn try_set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let entry = &mut self.test.entry;
        let judge = &mut self.test.suite.judge;
        let schedule = &mut self.test.suite.schedule;
        match key {
            "DISABLED" => entry.disabled = is_on(value),
            "LABELS" => entry.labels.extend(list(value)),
            "TIMEOUT" => entry.timeout = Some(time_limit(value)),

            "WORKING_DIRECTORY" if !value.is_empty() => {
                self.test.suite.cwd = self.start_folder.join(value).to_string_lossy().into_owned();
            }
            "ENVIRONMENT" => self.environment.extend(list(value)),
            "ENVIRONMENT_MODIFICATION" => self.modifications.extend(list(value)),

            "WILL_FAIL" => judge.will_fail = is_on(value),
            "PASS_REGULAR_EXPRESSION" => judge.pass.extend(expressions(value)?),
            "FAIL_REGULAR_EXPRESSION" => judge.fail.extend(expressions(value)?),
            // Discovery sets this on each of what may be a million tests, so it is not compiled.
            "SKIP_REGULAR_EXPRESSION" if framework::is_skip_expression(value) => {
                judge.skip.push(value.into())
            }
            "SKIP_REGULAR_EXPRESSION" => judge.skip.extend(expressions(value)?),
            "SKIP_RETURN_CODE" => {
                judge.skip_code = u8::try_from(number(value) as i32).ok().map(i32::from)
            }
            "REQUIRED_FILES" => judge.required_files.extend(list(value)),
            "TIMEOUT_AFTER_MATCH" => {
                let (seconds, rest) = value
                    .split_once(';')
                    .ok_or("it takes a time and an expression")?;
                let (limit, triggers) = judge.timeout_after_match.get_or_insert_default();
                *limit = time_limit(seconds);
                triggers.extend(expressions(rest)?);
            }
            "TIMEOUT_SIGNAL_NAME" => {
                let (signal, _) = judge
                    .timeout_signal
                    .get_or_insert((String::new(), DEFAULT_GRACE_PERIOD));
                *signal = value.into();
            }
            "TIMEOUT_SIGNAL_GRACE_PERIOD" => {
                let (_, grace_period) = judge.timeout_signal.get_or_insert_default();
                *grace_period = time_limit(value).min(MAX_GRACE_PERIOD);
            }

            "RUN_SERIAL" => schedule.serial = is_on(value),
            "PROCESSORS" => schedule.extra_slots = (number(value) as u32).saturating_sub(1),
            "RESOURCE_LOCK" => schedule.locks.extend(list(value)),
            "RESOURCE_GROUPS" => schedule
                .resources
                .extend(resource_groups(value).ok_or("it is not a list of groups")?),
            "GENERATED_RESOURCE_SPEC_FILE" => schedule.resource_file = Some(value.into()),
            "DEPENDS" => schedule.after.extend(list(value)),
            "FIXTURES_SETUP" => schedule.sets_up.extend(list(value)),
            "FIXTURES_REQUIRED" => schedule.requires.extend(list(value)),
            "FIXTURES_CLEANUP" => schedule.cleans_up.extend(list(value)),

            // Other properties change neither a verdict nor what may run together.
            _ => {}
        }
        Ok(())
    }

    /// Turns `ENVIRONMENT`, and then `ENVIRONMENT_MODIFICATION`, into the suite's changes.
    pub fn finish(mut self) -> Result<Test> {
        let mut env = Vec::new();
        for line in &self.environment {
            env.push(match line.split_once('=') {
                Some((name, value)) => EnvChange::set(name, value),
                None => EnvChange {
                    name: line.clone(),
                    op: EnvOp::Unset,
                },
            });
        }
        env.extend(self.modified_environment()?);
        env.retain(|change| !change.name.is_empty());
        self.test.suite.env = env;
        Ok(self.test)
    }

    fn modified_environment(&self) -> Result<Vec<EnvChange>> {
        let mut changes: Vec<EnvChange> = Vec::new();
        for line in &self.modifications {
            let invalid = || {
                self.invalid(
                    "ENVIRONMENT_MODIFICATION",
                    &format!("{line:?} is not NAME=OP:VALUE with a known OP"),
                )
            };
            let (name, rest) = line.split_once('=').ok_or_else(invalid)?;
            let (operation, value) = rest.split_once(':').ok_or_else(invalid)?;
            if operation == "reset" {
                changes.retain(|change| change.name != name);
            } else {
                changes.push(EnvChange {
                    name: name.into(),
                    op: env_op(operation, value).ok_or_else(invalid)?,
                });
            }
        }
        Ok(changes)
    }
}

/// Splits a list of regular expressions, and checks each.
fn expressions(value: &str) -> Result<Vec<String>, String> {
    let expressions = list(value);
    for expression in &expressions {
        cmake_regex(expression)?;
    }
    Ok(expressions)
}

fn env_op(operation: &str, value: &str) -> Option<EnvOp> {
    let append = |separator: &str| EnvOp::Append {
        value: value.into(),
        separator: separator.into(),
    };
    let prepend = |separator: &str| EnvOp::Prepend {
        value: value.into(),
        separator: separator.into(),
    };
    Some(match operation {
        "set" => EnvOp::Set(value.into()),
        "unset" => EnvOp::Unset,
        "string_append" => append(""),
        "string_prepend" => prepend(""),
        "path_list_append" => append(":"),
        "path_list_prepend" => prepend(":"),
        "cmake_list_append" => append(";"),
        "cmake_list_prepend" => prepend(";"),
        _ => return None,
    })
}
