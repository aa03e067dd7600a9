//! How long cases and start-ups took here before. It only sizes batches, and never changes a plan.

use foldhash::HashMap;
use rockrun_bundler::{Bundle, Suite, SuiteId};
use rockrun_record::Record;
use rockrun_registry::{Digest, Store, positional::NoteFormat};
use serde::{Deserialize, Serialize};

use crate::Result;

const FORMAT: NoteFormat = NoteFormat { kind: *b"time", version: 1 };

/// Quicker cases are remembered only as their suite's average.
const NOTABLE_MICROSECONDS: u64 = 1_000;

/// For all bundles of one name, by suite.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timings(HashMap<u64, SuiteTimings>);

/// In seconds.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SuiteTimings {
    pub startup: f32,
    /// For a case that is not in `notable`, its share of the time between cases included.
    pub usual: f32,
    notable: HashMap<u64, f32>,
}

/// The same on every host.
pub(crate) fn case_key(suite: &str, name: &str) -> u64 {
    let hash = blake3::Hasher::new().update(suite.as_bytes()).update(b"\0").update(name.as_bytes()).finalize();
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"))
}

fn suite_key(suite: &Suite) -> u64 {
    case_key(&suite.name, &suite.command.join("\0"))
}

fn note(bundle: &Bundle) -> String {
    format!("timings/{}", Digest::of(bundle.name.as_bytes()))
}

impl SuiteTimings {
    pub fn of_case(&self, name: &str) -> f32 {
        let notable = (!self.notable.is_empty()).then(|| self.notable.get(&case_key("", name)));
        notable.flatten().copied().unwrap_or(self.usual)
    }
}

impl Timings {
    pub fn load(store: &Store, bundle: &Bundle) -> Self {
        store.read_note(&note(bundle), FORMAT).unwrap_or_default()
    }

    pub fn of(&self, suite: &Suite) -> Option<&SuiteTimings> {
        (!self.0.is_empty()).then(|| self.0.get(&suite_key(suite)))?
    }

    pub fn update(mut self, store: &Store, bundle: &Bundle, record: &Record) -> Result<()> {
        #[derive(Default)]
        struct Sums {
            startup: f64,
            working: f64,
            processes: u32,
            notable: Vec<(u64, f32)>,
            quick: u32,
        }
        let mut sums = HashMap::<SuiteId, Sums>::default();
        for (process, end) in record.processes.iter().filter_map(|process| Some((process, process.end.as_ref()?))) {
            let sums = sums.entry(process.start.suite).or_default();
            sums.startup += end.startup.as_secs_f64();
            sums.working += end.duration.saturating_sub(end.startup).as_secs_f64();
            sums.processes += 1;
        }
        for (case, attempt) in record.cases().flat_map(|case| case.attempts.iter().map(move |attempt| (case, attempt)))
        {
            let sums = sums.entry(record.plan.cases[case.id].suite).or_default();
            match attempt.microseconds {
                ..NOTABLE_MICROSECONDS => sums.quick += 1,
                time => sums.notable.push((case_key("", case.name), time as f32 / 1e6)),
            }
        }
        for (suite, sums) in
            sums.into_iter().filter(|(_, sums)| sums.processes > 0 && sums.quick as usize + sums.notable.len() > 0)
        {
            let (known, notable_time) = (
                self.0.entry(suite_key(&bundle.suites[suite])).or_default(),
                sums.notable.iter().map(|(_, time)| f64::from(*time)).sum::<f64>(),
            );
            known.startup = (sums.startup / f64::from(sums.processes)) as f32;
            known.usual = match sums.quick {
                0 => notable_time / sums.notable.len() as f64,
                quick => ((sums.working - notable_time) / f64::from(quick)).clamp(1e-6, 1e-3),
            } as f32;
            known.notable.extend(sums.notable);
        }
        let current: foldhash::HashSet<u64> = bundle.suites.iter().map(suite_key).collect();
        self.0.retain(|key, _| current.contains(key));
        Ok(store.write_note(&note(bundle), FORMAT, &self)?)
    }
}
