//! A rule's `when` and `unless`.

use std::collections::BTreeMap;

use rockrun_policy_rules::{Bound, Condition};
use toml::{Spanned, Value};

use crate::{
    Error, Result, arch,
    toml_file::{TomlFile, scalar},
};

pub(super) type Conditions = BTreeMap<String, Spanned<Value>>;

const CONDITIONS: &str =
    "arch, vendor, backend, device, gpu, gpus, memory, driver, firmware, tier, variables.NAME";

const VENDORS: [&str; 3] = ["amd", "nvidia", "intel"];

pub(super) fn read_conditions(file: &TomlFile, table: &Conditions) -> Result<Vec<Condition>> {
    let mut conditions = Vec::new();
    for (key, value) in table {
        let written = WrittenCondition { file, key, value };
        if key == "variables" {
            conditions.extend(written.variables()?);
        } else {
            conditions.push(written.condition()?);
        }
    }
    Ok(conditions)
}

/// One key of `when` or `unless`, with its value.
struct WrittenCondition<'a> {
    file: &'a TomlFile,
    key: &'a str,
    value: &'a Spanned<Value>,
}

impl WrittenCondition<'_> {
    fn condition(&self) -> Result<Condition> {
        Ok(match self.key {
            "gpu" => Condition::HasGpu(
                self.value
                    .get_ref()
                    .as_bool()
                    .ok_or_else(|| self.invalid("false"))?,
            ),
            "vendor" => Condition::Vendor(self.vendors()?),
            "backend" => Condition::Backend(self.backends()?),
            "arch" => Condition::Arch(self.architectures()?),
            "device" => Condition::Device(
                self.names("\"MI300\"")?
                    .iter()
                    .map(|name| format!("*{name}*"))
                    .collect(),
            ),
            "tier" => Condition::Tier(self.names("\"quick\"")?),
            "gpus" => Condition::Count(self.bounds("\"<2\"", count)?),
            "memory" => Condition::Memory(self.bounds("\"<16GiB\"", size)?),
            "driver" => Condition::Driver(self.bounds("\">=570, <580.65\"", version)?),
            "firmware" => Condition::Firmware(self.bounds("\"<31\"", version)?),
            key => {
                let error = self
                    .file
                    .error(self.value.span(), format!("unknown condition `{key}`"));
                return Err(error.hint(format!("the conditions are: {CONDITIONS}")));
            }
        })
    }

    fn vendors(&self) -> Result<Vec<String>> {
        let vendors: Vec<String> = self
            .names("\"amd\"")?
            .iter()
            .map(|name| name.to_lowercase())
            .collect();
        if !vendors.iter().all(|name| VENDORS.contains(&name.as_str())) {
            return Err(self.invalid("[\"amd\", \"nvidia\", \"intel\"]"));
        }
        Ok(vendors)
    }

    fn backends(&self) -> Result<Vec<String>> {
        let names = self.names("\"hip\"")?;
        names
            .iter()
            .map(|name| self.file.backend(name, self.value.span()))
            .collect()
    }

    fn architectures(&self) -> Result<Vec<String>> {
        let example = "[\"gfx94X\", \"gfx90a:xnack+\", \"sm_90\"]";
        let names = self.names(example)?;
        if !names.iter().all(|name| arch::is_possible(name)) {
            return Err(self.invalid(example));
        }
        Ok(names)
    }

    fn variables(&self) -> Result<Vec<Condition>> {
        let invalid = || self.invalid("{ sanitizer = \"asan\" }");
        let mut conditions = Vec::new();
        for (name, value) in self.value.get_ref().as_table().ok_or_else(invalid)? {
            conditions.push(Condition::Variable(
                name.clone(),
                texts(value).ok_or_else(invalid)?,
            ));
        }
        Ok(conditions)
    }

    fn names(&self, example: &str) -> Result<Vec<String>> {
        texts(self.value.get_ref()).ok_or_else(|| self.invalid(example))
    }

    fn bounds(&self, example: &str, parse: ParseOperand) -> Result<Vec<Bound>> {
        comparisons(self.value.get_ref(), parse).ok_or_else(|| self.invalid(example))
    }

    fn invalid(&self, example: &str) -> Error {
        let message = format!("`{}` cannot be {}", self.key, self.value.get_ref());
        self.file
            .error(self.value.span(), message)
            .hint(format!("write it like {} = {example}", self.key))
    }
}

/// One value, or a list of them that is not empty.
fn texts(value: &Value) -> Option<Vec<String>> {
    let values = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    if values.is_empty() {
        return None;
    }
    values.iter().map(scalar).collect()
}

/// Turns what follows a comparison's operator into numbers, the most significant first.
type ParseOperand = fn(&str) -> Option<Vec<u64>>;

fn count(text: &str) -> Option<Vec<u64>> {
    Some(vec![text.parse().ok()?])
}

fn version(text: &str) -> Option<Vec<u64>> {
    text.split('.').map(|part| part.parse().ok()).collect()
}

/// A unit is required: a bare 16 is far likelier to mean gigabytes than bytes.
fn size(text: &str) -> Option<Vec<u64>> {
    if !text.ends_with(char::is_alphabetic) {
        return None;
    }
    let size: bytesize::ByteSize = text.parse().ok()?;
    Some(vec![size.as_u64()])
}

/// Reads `>=570, <580`.
fn comparisons(value: &Value, parse: ParseOperand) -> Option<Vec<Bound>> {
    scalar(value)?
        .split(',')
        .map(|text| comparison(text, parse))
        .collect()
}

fn comparison(text: &str, parse: ParseOperand) -> Option<Bound> {
    let operand = text.trim_start_matches(['<', '>', '=', '!', ' ']);
    let operator = text[..text.len() - operand.len()].trim();
    if !matches!(operator, "<" | "<=" | "" | "=" | "==" | "!=" | ">=" | ">") {
        return None;
    }
    Some(Bound {
        less: matches!(operator, "<" | "<=" | "!="),
        equal: matches!(operator, "<=" | "" | "=" | "==" | ">="),
        greater: matches!(operator, ">" | ">=" | "!="),
        parts: parse(operand.trim())?,
    })
}
