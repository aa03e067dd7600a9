//! How long cases and start-ups took here before, and how much memory. It only sizes and places
//! batches, and never changes a plan.

use foldhash::HashMap;
use rockrun_bundler::{Bundle, Suite, SuiteId};
use rockrun_record::Record;
use rockrun_registry::{Digest, Store, positional::NoteFormat};
use serde::{Deserialize, Serialize};

use crate::Result;

const FORMAT: NoteFormat = NoteFormat {
    kind: *b"time",
    version: 2,
};

/// Quicker cases are remembered only as their suite's average.
const NOTABLE_MICROSECONDS: u64 = 1_000;

/// The timings of all bundles of one name, by suite.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timings(HashMap<u64, SuiteTimings>);

/// One suite's timings, in seconds.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SuiteTimings {
    pub startup: f32,
    /// For a case that is not in `notable`, its share of the time between cases included.
    pub usual: f32,
    /// The most bytes that one of its processes took.
    pub memory: u64,
    notable: HashMap<u64, f32>,
}

/// A hash of a case that is the same on every host.
pub(crate) fn case_key(suite: &str, name: &str) -> u64 {
    let hash = blake3::Hasher::new()
        .update(suite.as_bytes())
        .update(b"\0")
        .update(name.as_bytes())
        .finalize();
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"))
}

pub(crate) fn suite_key(suite: &Suite) -> u64 {
    case_key(&suite.name, &suite.command.join("\0"))
}

fn note(bundle: &Bundle) -> String {
    format!("timings/{}", Digest::of(bundle.name.as_bytes()))
}

impl SuiteTimings {
    pub fn of_case(&self, name: &str) -> f32 {
        // Hashing each name is wasted on a suite whose cases are all quick.
        if self.notable.is_empty() {
            return self.usual;
        }
        self.notable
            .get(&case_key("", name))
            .copied()
            .unwrap_or(self.usual)
    }

    fn learn(&mut self, measured: Measured) {
        let notable_time: f64 = measured
            .notable
            .iter()
            .map(|(_, time)| f64::from(*time))
            .sum();
        let usual = if measured.quick == 0 {
            notable_time / measured.notable.len() as f64
        } else {
            ((measured.working - notable_time) / f64::from(measured.quick)).clamp(1e-6, 1e-3)
        };
        self.startup = (measured.startup / f64::from(measured.processes)) as f32;
        self.usual = usual as f32;
        self.memory = measured.memory;
        self.notable.extend(measured.notable);
    }
}

/// What one run measured of one suite. Times are in seconds, summed over its processes.
#[derive(Default)]
struct Measured {
    startup: f64,
    working: f64,
    processes: u32,
    memory: u64,
    /// The key and the time of each attempt that was slow enough to remember.
    notable: Vec<(u64, f32)>,
    /// How many other attempts there were.
    quick: u32,
}

fn measure(record: &Record) -> HashMap<SuiteId, Measured> {
    let mut suites = HashMap::<SuiteId, Measured>::default();
    for process in record.processes.iter() {
        let Some(end) = &process.end else { continue };
        let measured = suites.entry(process.start.suite).or_default();
        measured.startup += end.startup.as_secs_f64();
        measured.working += end.duration.saturating_sub(end.startup).as_secs_f64();
        measured.processes += 1;
        measured.memory = measured
            .memory
            .max(process.consumption().map_or(0, |taken| taken.host_memory));
    }
    for case in record.cases() {
        for attempt in case.attempts {
            let measured = suites.entry(record.plan.cases[case.id].suite).or_default();
            if attempt.microseconds < NOTABLE_MICROSECONDS {
                measured.quick += 1;
            } else {
                measured
                    .notable
                    .push((case_key("", case.name), attempt.microseconds as f32 / 1e6));
            }
        }
    }
    suites
}

impl Timings {
    pub fn load(store: &Store, bundle: &Bundle) -> Self {
        store.read_note(&note(bundle), FORMAT).unwrap_or_default()
    }

    pub fn of(&self, suite: &Suite) -> Option<&SuiteTimings> {
        if self.0.is_empty() {
            return None;
        }
        self.0.get(&suite_key(suite))
    }

    pub fn update(mut self, store: &Store, bundle: &Bundle, record: &Record) -> Result<()> {
        for (suite, measured) in measure(record) {
            let ran_a_case = measured.quick > 0 || !measured.notable.is_empty();
            if bundle.suites[suite].is_command() && measured.processes > 0 {
                // What is scheduled is the command, whichever cases ran inside it.
                let timings = SuiteTimings {
                    startup: (measured.startup / f64::from(measured.processes)) as f32,
                    usual: (measured.working / f64::from(measured.processes)) as f32,
                    memory: measured.memory,
                    notable: HashMap::default(),
                };
                self.0.insert(suite_key(&bundle.suites[suite]), timings);
            } else if measured.processes > 0 && ran_a_case {
                self.0
                    .entry(suite_key(&bundle.suites[suite]))
                    .or_default()
                    .learn(measured);
            }
        }
        let current: foldhash::HashSet<u64> = bundle.suites.iter().map(suite_key).collect();
        self.0.retain(|key, _| current.contains(key));
        Ok(store.write_note(&note(bundle), FORMAT, &self)?)
    }
}
