//! `rules.toml`, and each `[[rule]]` in it.

use std::{ops::Range, path::Path};

use rockrun_policy::sdk::{Action, Ruling};
use rockrun_policy_rules::Rule;
use serde::Deserialize;
use toml::{Spanned, Value};

use super::conditions::{Conditions, read_conditions};
use crate::{
    Result,
    source::base_name,
    toml_file::{Strings, TomlFile, Variables, scalar},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    rule: Vec<Spanned<RuleTable>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleTable {
    tests: Option<Spanned<Strings>>,
    except: Option<Spanned<Strings>>,
    #[serde(alias = "suite")]
    suites: Option<Spanned<Strings>>,
    #[serde(alias = "tags")]
    labels: Option<Spanned<Strings>>,
    #[serde(default)]
    when: Conditions,
    #[serde(default)]
    unless: Conditions,
    action: Spanned<String>,
    reason: Spanned<String>,
    #[serde(default)]
    link: String,
    expires: Option<Spanned<Value>>,
    covers: Option<Spanned<Strings>>,
    flaky: Option<Spanned<bool>>,
    timeout: Option<Spanned<Value>>,
    retries: Option<Spanned<u32>>,
    gpus: Option<Spanned<u32>>,
    #[serde(default)]
    env: Variables,
}

const ACTIONS: &str =
    "skip, known-failure, flaky, serial, exclusive-gpu, isolate, timeout, retries, gpus, env";

const MAX_RETRIES: u32 = 100;
const DEFAULT_FLAKY_RETRIES: u32 = 2;

pub(super) fn read_rules(path: &Path) -> Result<Vec<Rule>> {
    let file = TomlFile::read(path)?;
    let top: File = file.parse().map_err(|error| {
        error.hint("each [[rule]] needs an `action` and a `reason`; see docs/policy.md")
    })?;
    top.rule
        .iter()
        .map(|table| table.get_ref().rule(&file, table.span()))
        .collect()
}

impl RuleTable {
    fn rule(&self, file: &TomlFile, span: Range<usize>) -> Result<Rule> {
        let mut rule = Rule {
            rulings: self.rulings(file, &span)?,
            tests: case_globs(file, self.tests.as_ref())?,
            except: case_globs(file, self.except.as_ref())?,
            suites: globs(file, self.suites.as_ref())?,
            labels: label_globs(file, self.labels.as_ref())?,
            when: read_conditions(file, &self.when)?,
            unless: read_conditions(file, &self.unless)?,
            expires: self.expiry_date(file)?,
        };
        let has_globs = [&rule.tests, &rule.except, &rule.suites, &rule.labels]
            .iter()
            .any(|globs| !globs.is_empty());
        let has_conditions = !rule.when.is_empty() || !rule.unless.is_empty();
        if !has_globs && !has_conditions {
            let error = file.error(span, "this rule does not say what it applies to");
            return Err(error.hint("for every case, write tests = [\"*\"]"));
        }
        if rule.tests.is_empty() {
            rule.tests.push("*".into());
        }
        Ok(rule)
    }

    /// The date is empty if the rule does not expire.
    fn expiry_date(&self, file: &TomlFile) -> Result<String> {
        let Some(value) = &self.expires else {
            return Ok(String::new());
        };
        match scalar(value.get_ref()) {
            Some(date) if humantime::parse_rfc3339(&format!("{date}T00:00:00Z")).is_ok() => {
                Ok(date)
            }
            _ => Err(file
                .error(value.span(), "this is not a date")
                .hint("write it like 2027-06-30")),
        }
    }

    fn rulings(&self, file: &TomlFile, span: &Range<usize>) -> Result<Vec<Ruling>> {
        let reason = self.reason.get_ref();
        if reason.trim().is_empty() {
            let error = file.error(self.reason.span(), "the reason is empty");
            return Err(error.hint("say why, for whoever meets this case next"));
        }
        self.check_known_failure_keys(file)?;
        if let Some(retries) = &self.retries
            && *retries.get_ref() > MAX_RETRIES
        {
            return Err(file
                .error(retries.span(), "too many retries")
                .hint(format!("the limit is {MAX_RETRIES}")));
        }
        let mut actions = self.named_actions(file)?;
        actions.extend(self.actions_from_keys(file)?);

        let source = format!("{}:{}", base_name(&file.path), file.line(span));
        let ruling = |action| Ruling {
            action,
            reason: reason.clone(),
            source: source.clone(),
            link: self.link.clone(),
        };
        Ok(actions.into_iter().map(ruling).collect())
    }

    /// The kinds of failure that `covers` names.
    fn covered(&self) -> Vec<String> {
        self.covers
            .clone()
            .map(|list| list.into_inner().into())
            .unwrap_or_default()
    }

    fn check_known_failure_keys(&self, file: &TomlFile) -> Result<()> {
        if let Some(covers) = &self.covers
            && self
                .covered()
                .iter()
                .any(|kind| kind != "crash" && kind != "timeout")
        {
            let error = file.error(covers.span(), "unknown kind of failure");
            return Err(error.hint("write covers = [\"crash\", \"timeout\"], or one of the two"));
        }
        let key_span = self
            .covers
            .as_ref()
            .map(Spanned::span)
            .or(self.flaky.as_ref().map(Spanned::span));
        if let Some(span) = key_span
            && self.action.get_ref() != "known-failure"
        {
            return Err(file
                .error(span, "this key belongs to known failures")
                .hint("write action = \"known-failure\""));
        }
        Ok(())
    }

    /// What `action` asks for. An action that takes a value only requires the key of its own name.
    fn named_actions(&self, file: &TomlFile) -> Result<Vec<Action>> {
        let name = self.action.get_ref().as_str();
        let has_key = match name {
            "skip" => return Ok(vec![Action::Skip]),
            "known-failure" => return Ok(vec![self.known_failure()]),
            "flaky" if self.retries.is_some() => return Ok(vec![Action::AllowFlaky]),
            "flaky" => {
                return Ok(vec![
                    Action::AllowFlaky,
                    Action::Retries(DEFAULT_FLAKY_RETRIES),
                ]);
            }
            "serial" => return Ok(vec![Action::Serial]),
            "exclusive-gpu" => return Ok(vec![Action::ExclusiveGpu]),
            "isolate" => return Ok(vec![Action::Isolate]),
            "timeout" => self.timeout.is_some(),
            "retries" => self.retries.is_some(),
            "gpus" => self.gpus.is_some(),
            "env" => !self.env.is_empty(),
            _ => {
                let error = file.error(self.action.span(), format!("unknown action `{name}`"));
                return Err(error.hint(format!("the actions are: {ACTIONS}")));
            }
        };
        if !has_key {
            let error = file.error(self.action.span(), format!("this action needs `{name}`"));
            return Err(error.hint(format!("add {name} = … to the rule")));
        }
        Ok(Vec::new())
    }

    fn known_failure(&self) -> Action {
        let covered = self.covered();
        Action::KnownFailure {
            crash: covered.iter().any(|kind| kind == "crash"),
            timeout: covered.iter().any(|kind| kind == "timeout"),
            flaky: self.flaky.as_ref().is_some_and(|flaky| *flaky.get_ref()),
        }
    }

    /// These keys take effect in any rule, whatever its `action`.
    fn actions_from_keys(&self, file: &TomlFile) -> Result<Vec<Action>> {
        let mut actions = Vec::new();
        if let Some(timeout) = &self.timeout {
            let milliseconds = file
                .duration(timeout)?
                .as_millis()
                .try_into()
                .unwrap_or(u64::MAX);
            actions.push(Action::Timeout { milliseconds });
        }
        if let Some(retries) = &self.retries {
            actions.push(Action::Retries(*retries.get_ref()));
        }
        if let Some(gpus) = &self.gpus {
            actions.push(Action::Gpus(*gpus.get_ref()));
        }
        for (name, value) in file.variables(&self.env)? {
            actions.push(Action::Env { name, value });
        }
        Ok(actions)
    }
}

fn globs(file: &TomlFile, list: Option<&Spanned<Strings>>) -> Result<Vec<String>> {
    let Some(list) = list else {
        return Ok(Vec::new());
    };
    let globs = Vec::from(list.get_ref().clone());
    if globs.is_empty() || globs.iter().any(String::is_empty) {
        let error = file.error(list.span(), "this matches nothing");
        return Err(error.hint("leave the key out, or give a glob such as \"*\""));
    }
    Ok(globs)
}

/// A label may be written as a tag, in square brackets.
fn label_globs(file: &TomlFile, list: Option<&Spanned<Strings>>) -> Result<Vec<String>> {
    Ok(globs(file, list)?
        .iter()
        .map(|label| label.trim_matches(['[', ']']).to_owned())
        .collect())
}

fn case_globs(file: &TomlFile, list: Option<&Spanned<Strings>>) -> Result<Vec<String>> {
    let globs = globs(file, list)?;
    if let Some(list) = list
        && let Some(glob) = globs.iter().find(|glob| looks_like_several_globs(glob))
    {
        let error = file.error(
            list.span(),
            format!("{glob:?} looks like a whole gtest filter"),
        );
        return Err(error.hint("give each glob as its own string; `?` matches a colon"));
    }
    Ok(globs)
}

/// Case names may hold `::` and `: `, but any other colon beside a star is from a pasted filter.
fn looks_like_several_globs(glob: &str) -> bool {
    let has_colon_of_name = glob.contains("::") || glob.contains(": ");
    !has_colon_of_name && (glob.contains("*:") || glob.contains(":*"))
}
