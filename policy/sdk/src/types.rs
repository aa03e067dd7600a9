//! What a policy is told, and what it can answer. Field and variant order is the wire format.

use serde::{Deserialize, Serialize};

/// The same for every case of a run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    /// A run uses GPUs of one kind.
    pub gpu: Option<Gpu>,
    /// Empty if no tier was asked for.
    pub tier: String,
    /// The bundle's own variables, sorted by name.
    pub variables: Vec<(String, String)>,
    /// The bytes that were packed with the module.
    pub settings: Vec<u8>,
}

/// What is not known is empty, or zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// `amd`, `nvidia` or `intel`.
    pub vendor: String,
    /// A target with its features, such as `gfx90a:xnack+` or `sm_90`.
    pub arch: String,
    pub name: String,
    /// How many the run may use.
    pub count: u32,
    /// In bytes, of the smallest.
    pub memory: u64,
    pub driver: String,
    pub firmware: String,
}

/// What many cases have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub suite: String,
    /// `hip`, `cuda`, `level-zero` or `opencl`; empty on a host with no GPU.
    pub backend: String,
    /// The suite's labels, and the case's tags or markers.
    pub labels: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Case<'a> {
    pub name: &'a str,
    pub group: &'a Group,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Action {
    Skip,
    /// The case should fail. A crash or a timeout counts only if said; so does a pass, as `flaky`.
    KnownFailure {
        crash: bool,
        timeout: bool,
        flaky: bool,
    },
    /// Passing on a retry is good enough.
    AllowFlaky,
    /// Nothing else runs meanwhile.
    Serial,
    /// Nothing else uses its GPU meanwhile.
    ExclusiveGpu,
    /// A process of its own.
    Isolate,
    Timeout {
        milliseconds: u64,
    },
    Retries(u32),
    Gpus(u32),
    Env {
        name: String,
        value: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ruling {
    pub action: Action,
    /// Shown wherever the case is. It may not be empty.
    pub reason: String,
    /// Where the decision is written down, such as `rules.toml:12`.
    pub source: String,
    /// An issue that tracks it.
    pub link: String,
}

impl Context {
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables
            .iter()
            .find(|(known, _)| known == name)
            .map(|(_, value)| value.as_str())
    }

    /// Whether the host's GPU is of this target or family; see
    /// [`arch_matches`](crate::arch_matches).
    pub fn is_arch(&self, pattern: &str) -> bool {
        self.gpu
            .as_ref()
            .is_some_and(|gpu| crate::arch_matches(pattern, &gpu.arch))
    }
}

impl<'a> Case<'a> {
    /// A case with no suite or labels, for tests.
    pub fn named(name: &'a str) -> Self {
        static NONE: Group = Group {
            suite: String::new(),
            backend: String::new(),
            labels: Vec::new(),
        };
        Self { name, group: &NONE }
    }
}

impl Ruling {
    /// A ruling whose source is the line that calls this.
    #[track_caller]
    pub fn new(action: Action, reason: impl Into<String>) -> Self {
        let caller = std::panic::Location::caller();
        Self {
            action,
            reason: reason.into(),
            source: format!("{}:{}", caller.file(), caller.line()),
            link: String::new(),
        }
    }
}
