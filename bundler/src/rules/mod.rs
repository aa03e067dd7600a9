//! `rules.toml`, turned into the built-in module's settings; or a module of the user's own.

mod conditions;

use std::{fs, ops::Range, path::PathBuf};

use rockrun_policy::{
    RULES_MODULE,
    sdk::{Action, Ruling, wire},
};
use rockrun_policy_rules::Rule;
use rockrun_registry::Store;
use serde::Deserialize;
use toml::{Spanned, Value};

use self::conditions::Conditions;
use crate::{
    Error, Module, PolicyRef, Result,
    source::base_name,
    toml_file::{Strings, TomlFile, Variables, scalar},
};

#[derive(Debug)]
pub enum PolicySource {
    Rules(Option<PathBuf>),
    Module { module: PathBuf, settings: Option<PathBuf> },
}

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

const ACTIONS: &str = "skip, known-failure, flaky, serial, exclusive-gpu, isolate, timeout, retries, gpus, env";

impl PolicySource {
    /// Stores the module, and returns it with its settings.
    pub(crate) fn store(&self, store: &Store) -> Result<PolicyRef> {
        let read = |path: &PathBuf| {
            fs::read(path).map_err(|why| Error::input(format!("cannot read {}: {why}", path.display())))
        };
        let (wasm, settings) = match self {
            Self::Rules(None) => (RULES_MODULE.to_vec(), wire::encode(&Vec::<Rule>::new())),
            Self::Rules(Some(path)) => (RULES_MODULE.to_vec(), wire::encode(&TomlFile::read(path)?.rules()?)),
            Self::Module { module, settings } => {
                let wasm = read(module)?;
                if !wasm.starts_with(b"\0asm") {
                    return Err(Error::input(format!("{} is not a WebAssembly module", module.display())));
                }
                (wasm, settings.as_ref().map(read).transpose()?.unwrap_or_default())
            }
        };
        let built_in = matches!(self, Self::Rules(_));
        Ok(PolicyRef { module: store.put(&Module { wasm: wasm.into() })?, settings: settings.into(), built_in })
    }
}

impl TomlFile {
    fn rules(&self) -> Result<Vec<Rule>> {
        let file: File = self
            .parse()
            .map_err(|error| error.hint("each [[rule]] needs an `action` and a `reason`; see docs/policy.md"))?;
        file.rule.into_iter().map(|table| self.rule(table.span(), table.into_inner())).collect()
    }

    fn rule(&self, span: Range<usize>, table: RuleTable) -> Result<Rule> {
        if table.reason.get_ref().trim().is_empty() {
            return Err(self
                .error(table.reason.span(), "the reason is empty")
                .hint("say why, for whoever meets this case next"));
        }
        let source = format!("{}:{}", base_name(&self.path), self.line(&span));
        let ruling = |action| Ruling {
            action,
            reason: table.reason.get_ref().clone(),
            source: source.clone(),
            link: table.link.clone(),
        };
        let rulings = self.actions(&table)?.into_iter().map(ruling).collect();
        let tests = self.globs(table.tests, true)?;
        let rule = Rule {
            except: self.globs(table.except, true)?,
            suites: self.globs(table.suites, false)?,
            labels: self
                .globs(table.labels, false)?
                .iter()
                .map(|label| label.trim_matches(['[', ']']).to_owned())
                .collect(),
            when: conditions::read_conditions(self, &table.when)?,
            unless: conditions::read_conditions(self, &table.unless)?,
            rulings,
            expires: table.expires.map(|date| self.date(&date)).transpose()?.unwrap_or_default(),
            tests: if tests.is_empty() { vec!["*".into()] } else { tests.clone() },
        };
        if tests.is_empty()
            && rule.except.is_empty()
            && rule.suites.is_empty()
            && rule.labels.is_empty()
            && rule.when.is_empty()
            && rule.unless.is_empty()
        {
            return Err(self
                .error(span, "this rule does not say what it applies to")
                .hint("for every case, write tests = [\"*\"]"));
        }
        Ok(rule)
    }

    fn globs(&self, list: Option<Spanned<Strings>>, of_cases: bool) -> Result<Vec<String>> {
        let Some(list) = list else { return Ok(Vec::new()) };
        let globs = Vec::from(list.get_ref().clone());
        if globs.is_empty() || globs.iter().any(String::is_empty) {
            return Err(self
                .error(list.span(), "this matches nothing")
                .hint("leave the key out, or give a glob such as \"*\""));
        }
        // Case names hold `::` and `: `, but a colon beside a star is a pasted gtest filter.
        let pasted = |glob: &&String| {
            of_cases && !glob.contains("::") && !glob.contains(": ") && (glob.contains("*:") || glob.contains(":*"))
        };
        match globs.iter().find(pasted) {
            Some(glob) => Err(self
                .error(list.span(), format!("{glob:?} looks like a whole gtest filter"))
                .hint("give each glob as its own string; `?` matches a colon")),
            None => Ok(globs),
        }
    }

    fn date(&self, value: &Spanned<Value>) -> Result<String> {
        let valid = |date: &String| humantime::parse_rfc3339(&format!("{date}T00:00:00Z")).is_ok();
        scalar(value.get_ref())
            .filter(valid)
            .ok_or_else(|| self.error(value.span(), "this is not a date").hint("write it like 2027-06-30"))
    }

    fn actions(&self, table: &RuleTable) -> Result<Vec<Action>> {
        let name = table.action.get_ref().as_str();
        let needs = |key: &str| {
            self.error(table.action.span(), format!("this action needs `{key}`"))
                .hint(format!("add {key} = … to the rule"))
        };
        let covers: Vec<String> = table.covers.clone().map(|list| list.into_inner().into()).unwrap_or_default();
        let covered = |what: &str| covers.iter().any(|known| known == what);
        if let Some(list) =
            table.covers.as_ref().filter(|_| covers.iter().any(|what| what != "crash" && what != "timeout"))
        {
            return Err(self
                .error(list.span(), "unknown kind of failure")
                .hint("write covers = [\"crash\", \"timeout\"], or one of the two"));
        }
        let stray = table.covers.as_ref().map(Spanned::span).or(table.flaky.as_ref().map(Spanned::span));
        if let Some(span) = stray.filter(|_| name != "known-failure") {
            return Err(self
                .error(span, "this key belongs to known failures")
                .hint("write action = \"known-failure\""));
        }
        if let Some(retries) = table.retries.as_ref().filter(|retries| *retries.get_ref() > 100) {
            return Err(self.error(retries.span(), "too many retries").hint("the limit is 100"));
        }
        let mut actions = match name {
            "skip" => vec![Action::Skip],
            "known-failure" => {
                let flaky = table.flaky.as_ref().is_some_and(|flaky| *flaky.get_ref());
                vec![Action::KnownFailure { crash: covered("crash"), timeout: covered("timeout"), flaky }]
            }
            "flaky" if table.retries.is_none() => vec![Action::AllowFlaky, Action::Retries(2)],
            "flaky" => vec![Action::AllowFlaky],
            "serial" => vec![Action::Serial],
            "exclusive-gpu" => vec![Action::ExclusiveGpu],
            "isolate" => vec![Action::Isolate],
            "timeout" if table.timeout.is_none() => return Err(needs(name)),
            "retries" if table.retries.is_none() => return Err(needs(name)),
            "gpus" if table.gpus.is_none() => return Err(needs(name)),
            "env" if table.env.is_empty() => return Err(needs(name)),
            "timeout" | "retries" | "gpus" | "env" => Vec::new(),
            _ => {
                return Err(self
                    .error(table.action.span(), format!("unknown action `{name}`"))
                    .hint(format!("the actions are: {ACTIONS}")));
            }
        };
        if let Some(timeout) = &table.timeout {
            actions.push(Action::Timeout {
                milliseconds: self.duration(timeout)?.as_millis().try_into().unwrap_or(u64::MAX),
            });
        }
        actions.extend(table.retries.as_ref().map(|retries| Action::Retries(*retries.get_ref())));
        actions.extend(table.gpus.as_ref().map(|gpus| Action::Gpus(*gpus.get_ref())));
        actions.extend(self.variables(&table.env)?.into_iter().map(|(name, value)| Action::Env { name, value }));
        Ok(actions)
    }
}
