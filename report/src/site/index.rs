//! What pages need of one run, laid out so that a case is found without reading the others.
//!
//! A file is the length of its [`Overview`], that overview, a row for each case in the order of their
//! keys, and then the [`Detail`]s that rows point to.

use std::{cmp::Reverse, time::Duration};

use bytes::Bytes;
use foldhash::HashMap;
use rockrun_record::{Case, CaseId, ProcessId, Record, Status};
use rockrun_registry::positional::{self, NoteFormat};
use serde::{Deserialize, Serialize};

use crate::{
    failures::{OutputBudget, excerpt, failed_processes},
    printable,
    subject::keyword_option,
    text::reason,
};

const FORMAT: NoteFormat = NoteFormat {
    kind: *b"page",
    version: 1,
};

/// An overview names this many cases that went wrong, and this many that cost most.
const NOTABLE: usize = 50_000;
const COSTLIEST: usize = 20;

/// The bytes of output that are kept: in all, and of one case.
const OUTPUT: usize = 128 << 20;
const OUTPUT_PER_CASE: usize = 512 << 10;

/// This many attempts of a case are kept.
const ATTEMPTS: usize = 10;

/// A row is three numbers: a key; microseconds; and a status in the lowest byte, under the offset
/// of a detail.
type Row = [[u8; 8]; 3];

/// The offset of a case that has no detail.
const NO_DETAIL: u64 = 0;

/// Stands for a case's suite and name, as pages show them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct CaseKey(u64);

impl CaseKey {
    pub fn new(suite: &str, name: &str) -> Self {
        let hash = blake3::hash(
            [&printable(suite), "\n", &printable(name)]
                .concat()
                .as_bytes(),
        );
        Self(u64::from_le_bytes(
            *hash.as_bytes().first_chunk().expect("a hash is longer"),
        ))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CaseName {
    pub key: CaseKey,
    pub suite: String,
    pub name: String,
}

impl CaseName {
    pub fn new(suite: &str, name: &str) -> Self {
        Self {
            key: CaseKey::new(suite, name),
            suite: suite.into(),
            name: name.into(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Overview {
    pub seed: u64,
    cases: usize,
    pub notable: Vec<CaseName>,
    /// The most first.
    pub costliest: Vec<(CaseName, Duration)>,
    /// Of all cases.
    pub cost: Duration,
    pub gpus: Vec<GpuTally>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct GpuTally {
    /// The same on every night, if the card has a unique id.
    pub identity: String,
    /// Its host and its device node.
    pub place: String,
    pub processes: u64,
    pub failed: u64,
}

/// Why a case did not simply pass.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Detail {
    pub reason: String,
    /// The link of the rule that decided its status.
    pub link: String,
    /// The option that picks it, if it went wrong.
    pub keyword: String,
    pub attempts: Vec<AttemptDetail>,
    pub all_attempts: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct AttemptDetail {
    pub number: usize,
    pub verdict: String,
    pub counts: bool,
    pub duration: Duration,
    pub place: String,
    pub output: String,
    pub backtrace: String,
}

#[derive(Clone, Copy)]
pub(super) struct CaseResult {
    pub status: Status,
    pub duration: Duration,
    detail: u64,
}

pub(super) struct RunIndex {
    pub overview: Overview,
    rows: Bytes,
    details: Bytes,
}

impl RunIndex {
    pub fn encode(record: &Record) -> Vec<u8> {
        let budget = OutputBudget::new(record, OUTPUT, OUTPUT_PER_CASE);
        // No detail starts at the offset that stands for none.
        let mut details = vec![0];
        let mut offsets = HashMap::default();
        let mut rows = Vec::new();
        for case in record.cases() {
            let mut offset = NO_DETAIL;
            if case.status != Status::Passed {
                let mut bytes = Vec::new();
                positional::append(&mut bytes, &Detail::new(record, &case, budget.of(&case)));
                offset = *offsets.entry(blake3::hash(&bytes)).or_insert_with(|| {
                    details.extend(&bytes);
                    (details.len() - bytes.len()) as u64
                });
            }
            let key = CaseKey::new(case.suite, case.name);
            rows.push((key, case.status, case.deciding_time(), offset));
        }
        // Imported suites may share a name, and their cases too. The worst stands for all.
        rows.sort_unstable();
        rows.dedup_by_key(|(key, ..)| *key);

        let overview = FORMAT.seal(&Overview::new(record, rows.len()));
        let mut file = [&overview.len().to_le_bytes()[..], &overview].concat();
        for (key, status, duration, offset) in rows {
            // `Status::ALL` is in the order of the variants.
            let numbers = [
                key.0,
                duration.as_micros() as u64,
                offset << 8 | status as u64,
            ];
            file.extend(numbers.map(u64::to_le_bytes).as_flattened());
        }
        file.extend(details);
        file
    }

    pub fn decode(file: Bytes) -> Option<Self> {
        let (len, rest) = file.split_first_chunk()?;
        let (overview, rest) = rest.split_at_checked(usize::from_le_bytes(*len))?;
        let overview: Overview = FORMAT.unseal(overview)?;
        let (rows, details) = rest.split_at_checked(overview.cases * size_of::<Row>())?;
        Some(Self {
            overview,
            rows: file.slice_ref(rows),
            details: file.slice_ref(details),
        })
    }

    pub fn result(&self, key: CaseKey) -> Option<CaseResult> {
        let rows: &[Row] = self.rows.as_chunks().0.as_chunks().0;
        let found = rows.binary_search_by_key(&key.0, |row| u64::from_le_bytes(row[0]));
        let [_, microseconds, rest] = rows[found.ok()?].map(u64::from_le_bytes);
        Some(CaseResult {
            status: *Status::ALL.get(usize::from(rest as u8))?,
            duration: Duration::from_micros(microseconds),
            detail: rest >> 8,
        })
    }

    pub fn detail(&self, result: CaseResult) -> Option<Detail> {
        if result.detail == NO_DETAIL {
            return None;
        }
        let mut bytes = self.details.get(result.detail as usize..)?;
        positional::take(&mut bytes, "a cached page").ok()
    }
}

impl Detail {
    fn new(record: &Record, case: &Case, limit: usize) -> Self {
        let ruling = case.decision.deciding_ruling();
        let mut detail = Self {
            reason: reason(case, &record.output_of(case)),
            link: ruling.map(|ruling| ruling.link.clone()).unwrap_or_default(),
            ..Self::default()
        };
        if !case.is_notable() && case.status != Status::KnownFailure {
            return detail;
        }
        detail.keyword = keyword_option(case.name);
        detail.all_attempts = case.attempts.len();
        let mut attempts = Vec::from_iter(case.attempts.iter().zip(1..));
        attempts.sort_by_key(|(attempt, _)| (attempt.void, !attempt.verdict.is_bad()));
        attempts.truncate(ATTEMPTS);
        attempts.sort_by_key(|(_, number)| *number);
        let limit = limit / attempts.len().max(1);
        for (attempt, number) in attempts {
            let backtrace = record.backtrace(attempt).map(|stacks| stacks.to_string());
            detail.attempts.push(AttemptDetail {
                number,
                verdict: attempt.verdict.name().into(),
                counts: !attempt.void,
                duration: Duration::from_micros(attempt.microseconds),
                place: place_of(record, attempt.process),
                output: excerpt(&record.output(attempt), limit),
                backtrace: excerpt(&backtrace.unwrap_or_default(), limit),
            });
        }
        detail
    }
}

fn place_of(record: &Record, process: ProcessId) -> String {
    let mut words = vec![record.part_of(process).header.host.name.clone()];
    words.extend(record.process(process).start.devices.iter().cloned());
    words.join(" ")
}

impl Overview {
    fn new(record: &Record, cases: usize) -> Self {
        let name_of = |id: CaseId| CaseName::new(&record.plan.suite(id).name, record.plan.name(id));
        let notable = record.cases().filter(Case::is_notable).take(NOTABLE);
        let mut costs =
            Vec::from_iter(record.cases().map(|case| (case.id, cost_of(record, &case))));
        let cost = costs
            .iter()
            .fold(Duration::ZERO, |sum, (_, cost)| sum.saturating_add(*cost));
        let costliest_first = |&(id, cost): &(CaseId, Duration)| (Reverse(cost), id);
        if costs.len() > COSTLIEST {
            costs.select_nth_unstable_by_key(COSTLIEST, costliest_first);
            costs.truncate(COSTLIEST);
        }
        costs.sort_unstable_by_key(costliest_first);
        Self {
            seed: record.header().seed,
            cases,
            notable: notable.map(|case| name_of(case.id)).collect(),
            costliest: costs
                .into_iter()
                .map(|(id, cost)| (name_of(id), cost))
                .collect(),
            cost,
            gpus: gpu_tallies(record),
        }
    }
}

/// The time of all a case's attempts, once for each GPU that it held. On a host with no GPU, it is
/// just their time.
fn cost_of(record: &Record, case: &Case) -> Duration {
    let mut microseconds = 0_u64;
    for attempt in case.attempts {
        let mut gpus = record.process(attempt.process).start.devices.len() as u64;
        if record.part_of(attempt.process).header.host.gpus.is_empty() {
            gpus = 1;
        }
        microseconds = microseconds.saturating_add(attempt.microseconds.saturating_mul(gpus));
    }
    Duration::from_micros(microseconds)
}

/// Processes are counted, and not cases, since one fault in a batch can fail all its cases.
fn gpu_tallies(record: &Record) -> Vec<GpuTally> {
    let mut tallies = HashMap::<String, GpuTally>::default();
    for (process, has_failed) in record.processes.iter().zip(failed_processes(record)) {
        let host = &record.parts[process.part].header.host;
        for gpu in host
            .gpus
            .iter()
            .filter(|gpu| process.start.devices.contains(&gpu.id))
        {
            let place = format!("{} {}", host.name, gpu.id);
            let identity = if gpu.unique_id.is_empty() {
                &place
            } else {
                &gpu.unique_id
            };
            let tally = tallies.entry(identity.clone()).or_insert(GpuTally {
                identity: identity.clone(),
                place,
                ..GpuTally::default()
            });
            tally.processes += 1;
            tally.failed += u64::from(has_failed);
        }
    }
    tallies.into_values().collect()
}
