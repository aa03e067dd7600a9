//! A journal: a header, and then events. Launches and output lie in the log beside it.

use super::{FootprintId, Revision, Source};
use std::{collections::BTreeMap, time::Duration};

use bstr::BString;
use rockrun_bundler::SuiteId;
use rockrun_registry::{Digest, fields, position, variants};
use rockrun_sandbox::{Ending, Level, Limit, Stack};
use serde::{Deserialize, Serialize};

use crate::CaseId;

position! {
    /// Processes are numbered in the order in which they start.
    pub struct ProcessId
}

/// What is known before the first test starts.
#[derive(Clone, Debug)]
pub struct Header {
    pub bundle: Digest,
    pub bundle_name: String,
    pub seed: u64,
    /// Seconds since 1970.
    pub started: u64,
    pub host: HostFacts,
    /// The options that chose the cases, as they would be typed.
    pub selection: String,
    pub shard: Shard,
    pub group: Option<String>,
    pub allow_flaky: bool,
    /// Where the user showed tests the host's folders.
    pub mounts: Vec<String>,
    pub network: bool,
    pub replay_of: Option<Digest>,
    /// A tree of files that replaced the bundle's, under `tree/` and `base/`.
    pub patch: Option<Digest>,
    /// How a replay was made to differ from what it repeats.
    pub altered: Vec<String>,
    /// The checker that each process was started under.
    pub under: Vec<String>,
    /// The run that its unchanged cases were compared with.
    pub changed_since: Option<Digest>,
    pub source: Option<Source>,
}

fields!(Header {
    0: bundle,
    1: bundle_name,
    2: seed,
    3: started,
    4: host,
    5: selection,
    6: shard,
    7: group,
    8: allow_flaky,
    9: mounts,
    10: network,
    11: replay_of,
    12: patch,
    13: altered,
    14: under,
    15: changed_since,
    16: source,
});

/// `index` counts from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub index: u32,
    pub total: u32,
}

fields!(Shard { 0: index, 1: total });

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostFacts {
    pub name: String,
    pub kernel: String,
    pub cpu: String,
    pub cores: u32,
    pub gpus: Vec<Gpu>,
    pub level: Level,
    /// Whether address randomisation could be turned off.
    pub fixed_addresses: bool,
    /// The sizes of what the kernel puts in every address space, in bytes.
    pub vdso: u64,
    pub auxiliary_vector: u64,
    pub limits: Vec<Limit>,
    /// What tests load from the host, by name.
    pub libraries: BTreeMap<String, Digest>,
}

fields!(HostFacts {
    0: name,
    1: kernel,
    2: cpu,
    3: cores,
    4: gpus,
    5: level,
    6: fixed_addresses,
    7: vdso,
    8: auxiliary_vector,
    9: limits,
    10: libraries,
});

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub vendor: String,
    /// The name of its device node, such as `renderD128` or `nvidia0`.
    pub id: String,
    /// The target with its features, such as `gfx90a:xnack-`.
    pub arch: String,
    pub name: String,
    /// In bytes; zero if not known.
    pub memory: u64,
    pub driver: String,
    pub firmware: String,
    /// What names the card wherever it is plugged in; empty if not known.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub unique_id: String,
    /// Such as `0000:0a:00.0`; empty if not known.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pci_address: String,
}

fields!(Gpu {
    0: vendor,
    1: id,
    2: arch,
    3: name,
    4: memory,
    5: driver,
    6: firmware,
    7: unique_id,
    8: pci_address,
});

#[derive(Clone, Debug)]
pub enum Event {
    Started(Start),
    /// Its [`Launch`] is encoded in the log.
    Launched {
        process: ProcessId,
        launch: Span,
    },
    Attempt(Attempt),
    Problem(Problem),
    Ended {
        process: ProcessId,
        end: End,
    },
    /// A GPU went bad. What `voided` came to in this process does not count.
    DeviceLost {
        process: ProcessId,
        device: String,
        why: String,
        voided: Vec<CaseId>,
    },
    Revised(Box<Revision>),
    /// Nothing that came of this process counts, since others decide its cases.
    Superseded(ProcessId),
    /// What these cases came to in this process does not count, since they were tried apart.
    Discounted {
        process: ProcessId,
        cases: Vec<CaseId>,
    },
    /// This process's errors do not count, since they were traced to its cases.
    Explained(ProcessId),
    /// These cases are unchanged, and passed in a process with this footprint.
    Inherited {
        footprint: FootprintId,
        cases: Vec<CaseId>,
    },
    /// Something worth knowing that changes no result.
    Note(String),
    /// Absent if rockrun was killed.
    Finished {
        duration: Duration,
        stop: Option<Stop>,
    },
}

variants!(Event {
    0: Started(start),
    1: Launched {
        0: process,
        1: launch
    },
    2: Attempt(attempt),
    3: Problem(problem),
    4: Ended { 0: process, 1: end },
    5: DeviceLost {
        0: process,
        1: device,
        2: why,
        3: voided
    },
    6: Note(text),
    7: Finished {
        0: duration,
        1: stop
    },
    8: Revised(revision),
    9: Superseded(process),
    10: Discounted {
        0: process,
        1: cases
    },
    11: Explained(process),
    12: Inherited {
        0: footprint,
        1: cases
    },
});

#[derive(Clone, Debug)]
pub struct Start {
    pub suite: SuiteId,
    /// The cases that it was asked to run.
    pub cases: Vec<CaseId>,
    /// Which of the `--repeat` rounds, from 0.
    pub round: u32,
    /// Which of the `-j` slots.
    pub slot: u32,
    pub devices: Vec<String>,
    /// Since the run began.
    pub at: Duration,
    /// In a replay, the recorded process that this one repeats.
    pub origin: Option<ProcessId>,
    /// How many other processes might be on its GPUs at once.
    pub gpu_company: u32,
}

fields!(Start {
    0: suite,
    1: cases,
    2: round,
    3: slot,
    4: devices,
    5: at,
    6: origin,
    7: gpu_company
});

#[derive(Clone, Debug)]
pub struct End {
    pub ending: Ending,
    pub duration: Duration,
    /// Until its first case began.
    pub startup: Duration,
    /// What it printed that belongs to no case.
    pub output: Option<Output>,
    /// Its framework does not say which case printed what, so `output` may hold cases' too.
    pub shared: bool,
    /// Its clock readings, in the log. They are kept only if something went wrong.
    pub clocks: Option<Span>,
    /// These are kept if something went wrong, and in a replay.
    pub escapes: Vec<Escape>,
    /// Its [`Backtrace`], in the log, if it crashed or hung.
    pub stacks: Option<Span>,
    pub footprint: Option<FootprintId>,
    pub consumption: Option<Consumption>,
}

fields!(End {
    0: ending,
    1: duration,
    2: startup,
    3: output,
    4: shared,
    5: clocks,
    6: escapes,
    7: stacks,
    8: footprint,
    9: consumption
});

/// What a process and its children took of the host. Memory is in bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Consumption {
    pub cpu_time: Duration,
    /// The peak resident set of the largest of them.
    pub host_memory: u64,
    /// In ascending order of cases. It is empty if their share of the GPU could not be told.
    pub gpu_memory: Vec<MemorySample>,
    /// The percentage of the time for which its GPU was at work, if it had that to itself.
    pub gpu_load: Option<u32>,
    /// At some time its GPU had next to no memory left.
    pub gpu_was_full: bool,
}

fields!(Consumption {
    0: cpu_time,
    1: host_memory,
    2: gpu_memory,
    3: gpu_load,
    4: gpu_was_full
});

/// The most that a process was seen to hold on one GPU during one case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemorySample {
    /// How many cases the process had begun before that one.
    pub order: u32,
    pub bytes: u64,
}

fields!(MemorySample { 0: order, 1: bytes });

/// Where the threads of a process were when it crashed or hung.
#[derive(Clone, Debug)]
pub struct Backtrace {
    pub stacks: Vec<Stack>,
}
fields!(Backtrace { 0: stacks });

/// Something that a process depends on and that was not pinned.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Escape {
    /// It was started with no pins at all.
    Unpinned,
    /// A program did not load the library that pins, as a static one does not.
    Program(String),
    ProcessFull,
    CaseFull,
    /// Some randomness came from the kernel.
    RealRandomness,
    /// A replay had no readings to give back.
    NoReadings,
    /// A replay read a clock where the record has no reading.
    OtherPath,
    /// It shared cache folders with other processes.
    Caches,
}

variants!(Escape {
    0: Unpinned,
    1: Program(name),
    2: ProcessFull,
    3: CaseFull,
    4: RealRandomness,
    5: NoReadings,
    6: OtherPath,
    7: Caches,
});

/// One execution of one case.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub case: CaseId,
    pub process: ProcessId,
    /// How many cases its process had begun before it.
    pub order: u32,
    pub verdict: Verdict,
    pub microseconds: u64,
    pub detail: Option<Box<Detail>>,
    /// It does not count. Mostly that is found out later, and then a later event says so.
    pub void: bool,
}

fields!(Attempt {
    0: case,
    1: process,
    2: order,
    3: verdict,
    4: microseconds,
    5: detail,
    6: void
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Skipped,
    Failed,
    Crashed,
    TimedOut,
    /// It failed or skipped itself, and nothing says which. It is run again to find out.
    Unclear,
}

variants!(Verdict {
    0: Passed,
    1: Skipped,
    2: Failed,
    3: Crashed,
    4: TimedOut,
    5: Unclear
});

#[derive(Clone, Debug, Default)]
pub struct Detail {
    /// How the process ended, if that is what failed the case: `SIGSEGV`, `exit code 3`. Or else
    /// its parameters.
    pub cause: String,
    /// The first assertion that failed, as `file:line`.
    pub site: String,
    pub output: Option<Output>,
}

fields!(Detail {
    0: cause,
    1: site,
    2: output
});

#[derive(Clone, Debug)]
pub struct Output {
    /// What was kept, in the log.
    pub span: Span,
    /// The length and hash of all of it.
    pub total: u64,
    pub digest: Digest,
}

fields!(Output {
    0: span,
    1: total,
    2: digest
});

#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub offset: u64,
    pub len: u64,
}

fields!(Span { 0: offset, 1: len });

/// A failure outside any case.
#[derive(Clone, Debug)]
pub struct Problem {
    pub suite: SuiteId,
    pub process: Option<ProcessId>,
    pub message: String,
    pub output: Option<Output>,
}

fields!(Problem {
    0: suite,
    1: process,
    2: message,
    3: output
});

/// Why a run ended with cases left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    FailFast,
    Interrupted,
    CannotRun(String),
}

variants!(Stop {
    0: FailFast,
    1: Interrupted,
    2: CannotRun(why)
});

/// All that a process is started with, less what depends on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Variables whose values come from the host, and are not stored.
    pub passed: Vec<String>,
    pub cwd: String,
    /// Put in the process's own folder for its framework to read.
    pub files: Vec<(String, BString)>,
    pub channel: Channel,
    /// Runs in format 1 have none.
    pub keys: Option<Keys>,
}

fields!(Launch {
    0: argv,
    1: env,
    2: passed,
    3: cwd,
    4: files,
    5: channel,
    6: keys
});

/// What a process's randomness follows, and its clock readings are filed under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys {
    /// For all that comes before its first case.
    pub start: u64,
    /// Each case's key is made from this and its name.
    pub attempt: u64,
}

fields!(Keys {
    0: start,
    1: attempt
});

/// How a framework reports progress apart from the tests' output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Channel {
    #[default]
    None,
    Fifo,
    Socket,
}

variants!(Channel {
    0: None,
    1: Fifo,
    2: Socket
});
