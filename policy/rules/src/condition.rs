//! What a rule asks of the host.

use std::cmp::Ordering;

use rockrun_policy_sdk::{Context, Gpu, glob_matches};
use serde::{Deserialize, Serialize};

/// A list of names holds if any does; a list of bounds, if all do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Condition {
    HasGpu(bool),
    Vendor(Vec<String>),
    Backend(Vec<String>),
    Arch(Vec<String>),
    /// Globs on the device's name.
    Device(Vec<String>),
    Count(Vec<Bound>),
    Memory(Vec<Bound>),
    Driver(Vec<Bound>),
    Firmware(Vec<Bound>),
    Tier(Vec<String>),
    Variable(String, Vec<String>),
}

/// A comparison with a number or a dotted version. Only the parts given count, so 580.159 is
/// neither less nor greater than 580.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bound {
    pub less: bool,
    pub equal: bool,
    pub greater: bool,
    pub parts: Vec<u64>,
}

impl Bound {
    fn admits(&self, value: &[u64]) -> bool {
        let padded = value
            .iter()
            .chain(std::iter::repeat(&0))
            .take(self.parts.len());
        match padded.cmp(&self.parts) {
            Ordering::Less => self.less,
            Ordering::Equal => self.equal,
            Ordering::Greater => self.greater,
        }
    }
}

/// An unknown value is within no bounds.
fn within(bounds: &[Bound], value: &[u64]) -> bool {
    !value.is_empty() && bounds.iter().all(|bound| bound.admits(value))
}

fn version(text: &str) -> Vec<u64> {
    text.split(|c: char| !c.is_ascii_digit())
        .filter_map(|part| part.parse().ok())
        .collect()
}

impl Condition {
    pub fn holds(&self, context: &Context, backend: &str) -> bool {
        let gpu = |test: &dyn Fn(&Gpu) -> bool| context.gpu.as_ref().is_some_and(test);
        match self {
            Self::HasGpu(wanted) => context.gpu.is_some() == *wanted,
            Self::Vendor(names) => gpu(&|gpu| names.contains(&gpu.vendor)),
            Self::Backend(names) => names.iter().any(|name| name == backend),
            Self::Arch(patterns) => patterns.iter().any(|pattern| context.is_arch(pattern)),
            Self::Device(globs) => {
                gpu(&|gpu| globs.iter().any(|glob| glob_matches(glob, &gpu.name)))
            }
            Self::Count(bounds) => within(
                bounds,
                &[context.gpu.as_ref().map_or(0, |gpu| gpu.count.into())],
            ),
            Self::Memory(bounds) => gpu(&|gpu| gpu.memory > 0 && within(bounds, &[gpu.memory])),
            Self::Driver(bounds) => gpu(&|gpu| within(bounds, &version(&gpu.driver))),
            Self::Firmware(bounds) => gpu(&|gpu| within(bounds, &version(&gpu.firmware))),
            Self::Tier(names) => names.contains(&context.tier),
            Self::Variable(name, values) => context
                .variable(name)
                .is_some_and(|found| values.iter().any(|value| value == found)),
        }
    }
}
