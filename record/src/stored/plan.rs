//! Which cases a run has, and what was decided for each.

use std::time::Duration;

use bitflags::bitflags;
use rockrun_bundler::SuiteId;
use rockrun_registry::{
    codec::{ReadError, Value},
    fields, position, variants,
};

position! {
    /// A position among a plan's cases.
    pub struct CaseId
}

position! {
    /// A position among a plan's decisions.
    pub struct DecisionId
}

position! {
    /// A position among a plan's sets of tags.
    pub struct TagSetId
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// One for each of the bundle's suites.
    pub suites: Vec<PlannedSuite>,
    /// Every case's name, end to end.
    pub(crate) names: String,
    pub cases: Vec<PlannedCase>,
    pub decisions: Vec<Decision>,
    pub tag_sets: Vec<Vec<String>>,
}

fields!(Plan {
    0: suites,
    1: names,
    2: cases,
    3: decisions,
    4: tag_sets
});

/// How a plan changes during its run.
#[derive(Clone, Debug, Default)]
pub struct Revision {
    /// These take the next numbers. It has no suites of its own.
    pub added: Plan,
    /// These get [`CaseFlags::GONE`].
    pub gone: Vec<CaseId>,
    /// These get [`CaseFlags::OPENED`].
    pub opened: Vec<CaseId>,
}

fields!(Revision {
    0: added,
    1: gone,
    2: opened
});

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedSuite {
    pub name: String,
    /// How many times each of its cases runs.
    pub rounds: u32,
}

fields!(PlannedSuite { 0: name, 1: rounds });

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PlannedCase {
    pub(crate) name_len: u32,
    pub(crate) name_start: u32,
    pub suite: SuiteId,
    pub decision: DecisionId,
    pub tags: TagSetId,
    pub shard: u32,
    pub flags: CaseFlags,
}

fields!(PlannedCase {
    0: name_len,
    1: name_start,
    2: suite,
    3: decision,
    4: tags,
    5: shard,
    6: flags
});

bitflags! {
    /// An earlier release ignores a bit that it does not know. What it must not ignore takes a
    /// `required` field.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct CaseFlags: u32 {
        /// Its framework runs it only if told to.
        const DISABLED = 1;
        /// Its framework leaves it out unless a filter picks it.
        const HIDDEN = 2;
        /// Another case has the same name. Asking for one runs them all.
        const SHARES_NAME = 4;
        /// It shares its name with an earlier case, so has ` #N` added to it.
        const NUMBERED = 8;
        /// If it is hidden, even a filter that only rules others out picks it, as in Catch2 version
        /// 2.
        const PICKED_BY_ANY_FILTER = 16;
        /// It joined the plan during the run, so other shards may not know it.
        const ADDED = 32;
        /// It turned out not to exist.
        const GONE = 64;
        /// Its name has placeholders for secrets.
        const CONCEALED = 128;
        /// CTest would give it a process of its own, so what it does alone decides.
        const OWN_PROCESS = 256;
        /// It runs under a checker, whose findings show only in how its process ends.
        const CHECKED = 512;
        /// It stands for an entry of a framework's suite, run as CTest would run it.
        const WHOLE = 1024;
        /// It stands for one shard's part of a command.
        const SPLIT = 2048;
        /// The cases inside it are reported, so it is shown only if it goes wrong itself.
        const OPENED = 4096;
        /// It was found inside another case, and is never started by itself.
        const FOUND = 8192;
        /// It passed in an earlier run, and nothing that it depends on differs.
        const UNCHANGED = 16384;
    }
}

impl CaseFlags {
    /// Whether it is a command that runs cases by itself, or one of those cases. They cannot be
    /// started one by one.
    pub fn is_left_to_a_command(self) -> bool {
        self.intersects(Self::OPENED | Self::FOUND | Self::WHOLE)
    }
}

impl Value for CaseFlags {
    fn write(&self, out: &mut Vec<u8>) {
        self.bits().write(out);
    }

    fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        u32::read(bytes).map(Self::from_bits_retain)
    }

    fn empty() -> Option<Self> {
        Some(Self::default())
    }

    fn is_empty_value(&self) -> bool {
        self.is_empty()
    }
}

/// What the policy, the suite and the options together say of a case.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Decision {
    pub excluded: bool,
    pub timeout: Duration,
    pub retries: u32,
    pub rulings: Vec<Ruling>,
}

fields!(Decision {
    0: excluded,
    1: timeout,
    2: retries,
    3: rulings
});

/// A policy's answer. The module interface has types like these, and a version of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ruling {
    pub action: Action,
    pub reason: String,
    /// Where the rule is written.
    pub source: String,
    pub link: String,
}

fields!(Ruling {
    0: action,
    1: reason,
    2: source,
    3: link
});

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Skip,
    KnownFailure {
        crash: bool,
        timeout: bool,
        flaky: bool,
    },
    AllowFlaky,
    Serial,
    ExclusiveGpu,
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

variants!(Action {
    0: Skip,
    1: KnownFailure {
        0: crash,
        1: timeout,
        2: flaky
    },
    2: AllowFlaky,
    3: Serial,
    4: ExclusiveGpu,
    5: Isolate,
    6: Timeout { 0: milliseconds },
    7: Retries(count),
    8: Gpus(count),
    9: Env { 0: name, 1: value },
});
