//! A rule's `when` and `unless`.

use std::{collections::BTreeMap, ops::Range};

use rockrun_policy_rules::{BACKENDS, Bound, Condition};
use toml::{Spanned, Value};

use crate::{
    INTEL_PLATFORMS, Result,
    toml_file::{TomlFile, scalar},
};

pub(super) type Conditions = BTreeMap<String, Spanned<Value>>;

const CONDITIONS: &str = "arch, vendor, backend, device, gpu, gpus, memory, driver, firmware, tier, variables.NAME";

impl TomlFile {
    pub(super) fn conditions(&self, table: &Conditions) -> Result<Vec<Condition>> {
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
                    Condition::Arch(
                        Some(names(example)?)
                            .filter(|names| names.iter().all(|name| is_target(name)))
                            .ok_or_else(|| wrong(example))?,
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

/// Whether any GPU could have this target or family. A rule for any other would never apply.
fn is_target(name: &str) -> bool {
    let target = name.split(':').next().unwrap_or_default().to_ascii_lowercase();
    let numbered =
        |prefix| target.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_hexdigit()));
    let is_known = ["gfx", "sm_", "amd-", "intel_"].into_iter().any(numbered)
        || INTEL_PLATFORMS.iter().any(|(name, _)| target.split('-').next() == Some(name));
    is_known && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-+:".contains(&byte))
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
