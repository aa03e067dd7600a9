//! Finds out what a run records of its host.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader},
};

use rockrun_record::HostFacts;
use rockrun_registry::Digest;
use rockrun_sandbox::{Level, Limit};

use super::Gpu;

fn vdso_size() -> u64 {
    let size = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.lines()
        .filter(|line| line.contains("[vdso") || line.contains("[vvar"))
        .filter_map(size)
        .sum()
}

fn cpu_model() -> Option<String> {
    // Reading no further than needed matters: the kernel samples each core's clock for this file.
    let reader = BufReader::with_capacity(512, fs::File::open("/proc/cpuinfo").ok()?);
    let line = reader
        .lines()
        .map_while(Result::ok)
        .find(|line| line.starts_with("model name"))?;
    let (_, model) = line.split_once(':')?;
    Some(model.trim().to_owned())
}

pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

pub fn facts(
    gpus: Vec<Gpu>,
    level: Level,
    limits: Vec<Limit>,
    libraries: BTreeMap<String, Digest>,
) -> HostFacts {
    let uname = rustix::system::uname();
    HostFacts {
        name: uname.nodename().to_string_lossy().into_owned(),
        kernel: uname.release().to_string_lossy().into_owned(),
        cpu: cpu_model().unwrap_or_else(|| std::env::consts::ARCH.into()),
        cores: cores(),
        gpus,
        level,
        fixed_addresses: rockrun_sandbox::can_fix_addresses(),
        vdso: vdso_size(),
        auxiliary_vector: fs::read("/proc/self/auxv").map_or(0, |bytes| bytes.len() as u64),
        limits,
        libraries,
    }
}
