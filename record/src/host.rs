//! Describes the host of a run, and how two hosts differ.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use rockrun_sandbox::Level;
use serde::Serialize;

use crate::{Gpu, HostFacts};

/// One way in which two hosts differ.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    pub what: Aspect,
    /// `None` if that host has no such thing.
    #[serde(serialize_with = "serialize_side")]
    pub before: Option<String>,
    #[serde(serialize_with = "serialize_side")]
    pub after: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Aspect {
    General(&'static str),
    Library(String),
    /// A file of the host that a process read.
    File(String),
    Limit(String),
}

fn side(value: &Option<String>) -> &str {
    value.as_deref().unwrap_or("none")
}

fn serialize_side<S: serde::Serializer>(
    value: &Option<String>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(side(value))
}

impl Serialize for Aspect {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Aspect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::General(name) => f.write_str(name),
            Self::Library(name) => write!(f, "host library {name}"),
            Self::File(path) => write!(f, "host file {path}"),
            Self::Limit(name) => write!(f, "limit on {name}"),
        }
    }
}

impl Gpu {
    pub fn target(&self) -> &str {
        rockrun_bundler::arch::target(&self.arch)
    }

    pub fn family(&self) -> String {
        rockrun_bundler::arch::family(&self.arch)
    }

    /// Which card it is, as far as that is known, such as `PCI 0000:0a:00.0, unique id GPU-1f`.
    pub fn identity_in_words(&self) -> Option<String> {
        let mut known = Vec::new();
        if !self.pci_address.is_empty() {
            known.push(format!("PCI {}", self.pci_address));
        }
        if !self.unique_id.is_empty() {
            known.push(format!("unique id {}", self.unique_id));
        }
        if known.is_empty() {
            return None;
        }
        Some(known.join(", "))
    }
}

impl HostFacts {
    /// Such as `2 x NVIDIA H100 (sm_90), driver 580.65`.
    pub fn gpus_in_words(&self) -> String {
        let describe = |gpu: &Gpu| {
            format!(
                "{} x {} ({}), driver {}",
                self.gpus.len(),
                gpu.name,
                gpu.arch,
                gpu.driver
            )
        };
        self.gpus.first().map_or("no GPU".into(), describe)
    }

    fn described(&self) -> BTreeMap<Aspect, String> {
        let gpu =
            |field: fn(&Gpu) -> String| self.gpus.first().map_or_else(|| "none".into(), field);
        let general = [
            ("GPU", gpu(|gpu| format!("{} ({})", gpu.name, gpu.arch))),
            ("driver", gpu(|gpu| gpu.driver.clone())),
            ("firmware", gpu(|gpu| gpu.firmware.clone())),
            ("kernel", self.kernel.clone()),
            ("CPU", self.cpu.clone()),
            ("cores", self.cores.to_string()),
            ("sandbox level", self.level.to_string()),
            (
                "address randomisation",
                if self.fixed_addresses { "off" } else { "on" }.into(),
            ),
        ];
        let mut described =
            BTreeMap::from(general.map(|(name, value)| (Aspect::General(name), value)));
        for limit in &self.limits {
            described.insert(Aspect::Limit(limit.name.clone()), limit.to_string());
        }
        for (name, digest) in &self.libraries {
            described.insert(Aspect::Library(name.clone()), digest.short());
        }
        described
    }

    pub fn differences(&self, after: &Self) -> Vec<Difference> {
        let before = self.described();
        let after = after.described();
        let aspects: BTreeSet<&Aspect> = before.keys().chain(after.keys()).collect();
        let mut differences = Vec::new();
        for what in aspects {
            if before.get(what) != after.get(what) {
                differences.push(Difference {
                    what: what.clone(),
                    before: before.get(what).cloned(),
                    after: after.get(what).cloned(),
                });
            }
        }
        differences
    }

    /// Why addresses cannot be the same on the two hosts, if something says so.
    pub fn moves_addresses(&self, after: &Self) -> Option<String> {
        let mut resized = Vec::new();
        for (what, old, new) in [
            ("vDSO", self.vdso, after.vdso),
            (
                "auxiliary vector",
                self.auxiliary_vector,
                after.auxiliary_vector,
            ),
        ] {
            if old != new {
                resized.push(format!("its {what} takes {new} bytes, not {old}"));
            }
        }
        if !self.fixed_addresses || !after.fixed_addresses {
            Some("address randomisation could not be turned off".into())
        } else if self.level != Level::Namespaces || after.level != Level::Namespaces {
            Some("paths and libraries are pinned only in the namespace sandbox".into())
        } else if !resized.is_empty() {
            let resized = resized.join(", and ");
            Some(format!(
                "kernel {} lays memory out differently from {}: {resized}",
                after.kernel, self.kernel
            ))
        } else if self.kernel != after.kernel {
            Some(format!(
                "kernel {} may lay memory out differently from {}",
                after.kernel, self.kernel
            ))
        } else {
            None
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {} -> {}",
            self.what,
            side(&self.before),
            side(&self.after)
        )
    }
}
