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
            .map(|case| f64::from(case.seconds))
            .sum();
        let usual = if measured.quick == 0 {
            notable_time / measured.notable.len() as f64
        } else {
            ((measured.working - notable_time) / f64::from(measured.quick)).clamp(1e-6, 1e-3)
        };
        self.startup = (measured.startup / f64::from(measured.processes)) as f32;
        self.usual = usual as f32;
        self.memory = measured.memory;
        for case in measured.notable {
            // Waiting for others on its GPU does not make a case a slow one.
            let expected = self.notable.get(&case.key).copied().unwrap_or(self.usual);
            let seconds = expected.clamp(case.seconds - case.wait, case.seconds);
            self.notable.insert(case.key, seconds);
        }
    }
}

/// What one run measured of one suite. Times are in seconds, summed over its processes.
#[derive(Default)]
struct Measured {
    startup: f64,
    working: f64,
    processes: u32,
    memory: u64,
    notable: Vec<Notable>,
    /// How many other attempts there were.
    quick: u32,
}

/// An attempt that was slow enough to remember.
struct Notable {
    key: u64,
    seconds: f32,
    /// How many of them it may have waited for others on its GPU.
    wait: f32,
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
                measured.notable.push(Notable {
                    key: case_key("", case.name),
                    seconds: attempt.microseconds as f32 / 1e6,
                    wait: record.wait_for_company(attempt).as_secs_f32(),
                });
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

#[test]
fn a_wait_for_others_on_the_gpu_is_not_remembered_as_a_case_s_time() {
    let mut timings = SuiteTimings::default();
    let mut remembered_after = |seconds, wait| {
        let key = case_key("", "a");
        timings.learn(Measured {
            processes: 1,
            notable: vec![Notable { key, seconds, wait }],
            ..Measured::default()
        });
        timings.of_case("a")
    };
    assert_eq!(remembered_after(0.5, 0.0), 0.5);
    assert_eq!(remembered_after(3.0, 3.0), 0.5);
    assert_eq!(remembered_after(10.0, 3.0), 7.0);
    assert_eq!(remembered_after(0.25, 3.0), 0.25);
}
