//! What a run records of its host, and how two hosts differ.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use rockrun_registry::Digest;
use serde::Serialize;

use super::Gpu;
use crate::{
    record::HostFacts,
    sandbox::{Level, Limit},
};

/// One way in which two hosts differ.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    pub what: String,
    pub before: String,
    pub after: String,
}

fn vdso_size() -> u64 {
    let size = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.lines().filter(|line| line.contains("[vdso") || line.contains("[vvar")).filter_map(size).sum()
}

fn cpu_model() -> Option<String> {
    use std::io::BufRead;
    // Reading no further than needed matters: the kernel samples each core's clock for this file.
    let mut lines =
        std::io::BufReader::with_capacity(512, fs::File::open("/proc/cpuinfo").ok()?).lines().map_while(Result::ok);
    Some(lines.find(|line| line.starts_with("model name"))?.split_once(':')?.1.trim().to_owned())
}

impl HostFacts {
    pub(crate) fn here(gpus: Vec<Gpu>, level: Level, limits: Vec<Limit>, libraries: BTreeMap<String, Digest>) -> Self {
        let uname = rustix::system::uname();
        Self {
            name: uname.nodename().to_string_lossy().into_owned(),
            kernel: uname.release().to_string_lossy().into_owned(),
            cpu: cpu_model().unwrap_or_else(|| std::env::consts::ARCH.into()),
            cores: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
            gpus,
            level,
            fixed_addresses: crate::sandbox::can_fix_addresses(),
            vdso: vdso_size(),
            auxiliary_vector: fs::read("/proc/self/auxv").map_or(0, |bytes| bytes.len() as u64),
            limits,
            libraries,
        }
    }

    /// Such as `2 x NVIDIA H100 (sm_90), driver 580.65`.
    pub fn gpus_in_words(&self) -> String {
        let describe = |gpu: &Gpu| format!("{} x {} ({}), driver {}", self.gpus.len(), gpu.name, gpu.arch, gpu.driver);
        self.gpus.first().map_or("no GPU".into(), describe)
    }

    fn described(&self) -> BTreeMap<String, String> {
        let gpu = |field: fn(&Gpu) -> String| self.gpus.first().map_or_else(|| "none".into(), field);
        let general = [
            ("GPU", gpu(|gpu| format!("{} ({})", gpu.name, gpu.arch))),
            ("driver", gpu(|gpu| gpu.driver.clone())),
            ("firmware", gpu(|gpu| gpu.firmware.clone())),
            ("kernel", self.kernel.clone()),
            ("CPU", self.cpu.clone()),
            ("cores", self.cores.to_string()),
            ("sandbox level", self.level.to_string()),
            ("address randomisation", if self.fixed_addresses { "off" } else { "on" }.into()),
        ];
        let limits = self.limits.iter().map(|limit| (format!("limit on {}", limit.name), limit.to_string()));
        let libraries = self.libraries.iter().map(|(name, digest)| (format!("host library {name}"), digest.short()));
        general.into_iter().map(|(what, value)| (what.to_owned(), value)).chain(limits).chain(libraries).collect()
    }

    pub fn differences(&self, after: &Self) -> Vec<Difference> {
        let (before, after) = (self.described(), after.described());
        let difference = |what: &String| {
            let [before, after] =
                [&before, &after].map(|side| side.get(what).cloned().unwrap_or_else(|| "none".into()));
            (before != after).then(|| Difference { what: what.clone(), before, after })
        };
        before.keys().chain(after.keys()).collect::<BTreeSet<_>>().into_iter().filter_map(difference).collect()
    }

    /// Why addresses cannot be the same on the two hosts, if something says so.
    pub fn moves_addresses(&self, after: &Self) -> Option<String> {
        let sizes =
            [("vDSO", self.vdso, after.vdso), ("auxiliary vector", self.auxiliary_vector, after.auxiliary_vector)];
        let grown =
            sizes.iter().filter(|(_, a, b)| a != b).map(|(what, a, b)| format!("its {what} takes {b} bytes, not {a}"));
        let grown = grown.collect::<Vec<_>>().join(", and ");
        if !self.fixed_addresses || !after.fixed_addresses {
            Some("address randomisation could not be turned off".into())
        } else if self.level != Level::Namespaces || after.level != Level::Namespaces {
            Some("paths and libraries are pinned only in the namespace sandbox".into())
        } else if !grown.is_empty() {
            Some(format!("kernel {} lays memory out differently from {}: {grown}", after.kernel, self.kernel))
        } else {
            (self.kernel != after.kernel)
                .then(|| format!("kernel {} may lay memory out differently from {}", after.kernel, self.kernel))
        }
    }
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {} -> {}", self.what, self.before, self.after)
    }
}
