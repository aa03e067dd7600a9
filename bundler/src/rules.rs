//! `rules.toml`, turned into the built-in module's settings; or a module of the user's own.

use std::{collections::BTreeMap, fs, ops::Range, path::PathBuf};

use rockrun_policy::{
    RULES_MODULE,
    sdk::{Action, Ruling, wire},
};
use rockrun_policy_rules::{BACKENDS, Bound, Condition, Rule};
use rockrun_registry::Store;
use serde::Deserialize;
use toml::{Spanned, Value};

use crate::{
    Error, Module, PolicyRef, Result,
    config::base_name,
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

type Conditions = BTreeMap<String, Spanned<Value>>;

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
const CONDITIONS: &str = "arch, vendor, backend, device, gpu, gpus, memory, driver, firmware, tier, variables.NAME";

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
        Ok(PolicyRef { module: store.put(&Module(wasm.into()))?, settings: settings.into(), built_in })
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
            when: self.conditions(&table.when)?,
            unless: self.conditions(&table.unless)?,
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

    fn conditions(&self, table: &Conditions) -> Result<Vec<Condition>> {
        let mut conditions = Vec::new();
        for (key, spanned) in table {
            let (value, span) = (spanned.get_ref(), spanned.span());
            let wrong = |example: &str| {
                self.error(span.clone(), format!("`{key}` cannot be {value}"))
                    .hint(format!("write it like {key} = {example}"))
            };
            let names = |example| texts(value).ok_or_else(|| wrong(example));
            let bounds =
                |example, parts: fn(&str) -> Option<Vec<u64>>| comparisons(value, parts).ok_or_else(|| wrong(example));
            conditions.push(match key.as_str() {
                "gpu" => Condition::HasGpu(value.as_bool().ok_or_else(|| wrong("false"))?),
                "vendor" => {
                    let vendors = names("\"amd\"")?.iter().map(|name| name.to_lowercase()).collect::<Vec<_>>();
                    let known = vendors.iter().all(|name| ["amd", "nvidia", "intel"].contains(&name.as_str()));
                    Condition::Vendor(
                        known.then_some(vendors).ok_or_else(|| wrong("[\"amd\", \"nvidia\", \"intel\"]"))?,
                    )
                }
                "backend" => Condition::Backend(
                    names("\"hip\"")?.iter().map(|name| self.backend(name, span.clone())).collect::<Result<_>>()?,
                ),
                "arch" => {
                    let example = "[\"gfx94X\", \"gfx90a:xnack+\", \"sm_90\"]";
                    let plain = |name: &String| {
                        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-+:".contains(&byte))
                    };
                    Condition::Arch(
                        Some(names(example)?).filter(|names| names.iter().all(plain)).ok_or_else(|| wrong(example))?,
                    )
                }
                "device" => Condition::Device(names("\"MI300\"")?.iter().map(|name| format!("*{name}*")).collect()),
                "tier" => Condition::Tier(names("\"quick\"")?),
                "gpus" => Condition::Count(bounds("\"<2\"", |text| Some(vec![text.parse().ok()?]))?),
                "memory" => Condition::Memory(bounds("\"<16GiB\"", size)?),
                "driver" => Condition::Driver(bounds("\">=570, <580.65\"", version)?),
                "firmware" => Condition::Firmware(bounds("\"<31\"", version)?),
                "variables" => {
                    let example = "{ sanitizer = \"asan\" }";
                    for (name, value) in value.as_table().ok_or_else(|| wrong(example))? {
                        conditions.push(Condition::Variable(name.clone(), texts(value).ok_or_else(|| wrong(example))?));
                    }
                    continue;
                }
                _ => {
                    return Err(self
                        .error(span, format!("unknown condition `{key}`"))
                        .hint(format!("the conditions are: {CONDITIONS}")));
                }
            });
        }
        Ok(conditions)
    }

    /// Accepts the spellings that projects use, such as `LevelZero` and `level_zero`.
    pub(crate) fn backend(&self, name: &str, span: Range<usize>) -> Result<String> {
        let letters = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
        let known = BACKENDS.into_iter().find(|known| !known.is_empty() && letters(known) == letters(name));
        let unknown = || {
            self.error(span, format!("unknown backend `{name}`"))
                .hint("the backends are: hip, cuda, level-zero, opencl")
        };
        known.map(str::to_owned).ok_or_else(unknown)
    }
}

fn texts(value: &Value) -> Option<Vec<String>> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().map(scalar).collect::<Option<Vec<_>>>().filter(|texts| !texts.is_empty())
}

fn version(text: &str) -> Option<Vec<u64>> {
    text.split('.').map(|part| part.parse().ok()).collect()
}

/// A unit is required: a bare 16 is far likelier to mean gigabytes than bytes.
fn size(text: &str) -> Option<Vec<u64>> {
    text.parse::<bytesize::ByteSize>()
        .ok()
        .filter(|_| text.ends_with(char::is_alphabetic))
        .map(|size| vec![size.as_u64()])
}

/// Reads `>=570, <580`.
fn comparisons(value: &Value, parts: fn(&str) -> Option<Vec<u64>>) -> Option<Vec<Bound>> {
    let bound = |text: &str| {
        let operand = text.trim_start_matches(['<', '>', '=', '!', ' ']);
        let (less, equal, greater) = match text[..text.len() - operand.len()].trim() {
            "<" => (true, false, false),
            "<=" => (true, true, false),
            "" | "=" | "==" => (false, true, false),
            "!=" => (true, false, true),
            ">=" => (false, true, true),
            ">" => (false, false, true),
            _ => return None,
        };
        Some(Bound { less, equal, greater, parts: parts(operand.trim())? })
    };
    scalar(value)?.split(',').map(bound).collect()
}
