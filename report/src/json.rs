//! `--json`. `docs/reports.md` gives the shape.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
};

use foldhash::HashMap;
use rockrun_record::{
    Attempt, Case, CaseId, Comparison, Difference, Gpu, Likeness, Outcome, Part, Problem, Process,
    Record, Source, Status, Stop, Verdict,
};
use rockrun_sandbox::Level;
use serde::{Serialize, Serializer};
use serde_json::ser::Formatter;

use crate::{Subject, text::reason};

#[derive(Serialize)]
struct JsonRun<'a> {
    run: Option<String>,
    bundle: String,
    name: &'a str,
    outcome: Outcome,
    stopped: Option<&'a str>,
    seed: u64,
    started: u64,
    selection: &'a str,
    counts: BTreeMap<&'static str, u64>,
    replay_of: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    changed_since: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<&'a Source>,
    altered: &'a [String],
    host_differences: &'a [Difference],
    hosts: Vec<JsonHost<'a>>,
    processes: Vec<JsonProcess<'a>>,
    notes: &'a [String],
    errors: Vec<JsonError<'a>>,
    cases: JsonCases<'a>,
}

#[derive(Serialize)]
struct JsonHost<'a> {
    name: &'a str,
    shard: String,
    seed: u64,
    kernel: &'a str,
    cpu: &'a str,
    gpus: &'a [Gpu],
    sandbox: Level,
    libraries: BTreeMap<&'a str, String>,
    duration: f64,
}

#[derive(Serialize)]
struct JsonProcess<'a> {
    suite: &'a str,
    host: u32,
    gpus: &'a [String],
    cases: usize,
    start: f64,
    duration: Option<f64>,
    ending: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_time: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu_memory: Option<u64>,
}

#[derive(Serialize)]
struct JsonError<'a> {
    suite: &'a str,
    message: &'a str,
    process: Option<u32>,
    output: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    backtrace: Option<String>,
    replay: Option<Likeness>,
}

/// Makes each case only as it is written, so that a million cost no memory.
struct JsonCases<'a> {
    subject: &'a Subject<'a>,
    comparisons: HashMap<CaseId, &'a Comparison>,
}

impl Serialize for JsonCases<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let cases = self.subject.record.cases();
        serializer.collect_seq(cases.map(|case| {
            let comparison = self.comparisons.get(&case.id).copied();
            JsonCase::new(self.subject, &case, comparison)
        }))
    }
}

#[derive(Serialize)]
struct JsonCase<'a> {
    suite: &'a str,
    name: &'a str,
    status: Status,
    duration: f64,
    #[serde(skip_serializing_if = "String::is_empty")]
    reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    output: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    backtrace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    process: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attempts: Vec<JsonAttempt<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replay_command: Option<String>,
    #[serde(flatten)]
    replay: Option<JsonReplay<'a>>,
}

#[derive(Serialize)]
struct JsonAttempt<'a> {
    verdict: Verdict,
    duration: f64,
    process: u32,
    #[serde(skip_serializing_if = "str::is_empty")]
    cause: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    site: &'a str,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    gpu_lost: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    superseded: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    output: String,
}

#[derive(Serialize)]
struct JsonReplay<'a> {
    replay: Likeness,
    replay_rounds: &'a BTreeMap<Likeness, u32>,
    replay_details: &'a [String],
    replay_not_pinned: Vec<String>,
}

impl<'a> From<&'a Comparison> for JsonReplay<'a> {
    fn from(comparison: &'a Comparison) -> Self {
        Self {
            replay: comparison.likeness,
            replay_rounds: &comparison.rounds,
            replay_details: &comparison.details,
            replay_not_pinned: comparison.escapes.iter().map(ToString::to_string).collect(),
        }
    }
}

impl<'a> JsonRun<'a> {
    fn new(subject: &'a Subject<'a>) -> Self {
        let record = subject.record;
        let header = record.header();
        let (comparisons, host_differences) = subject.replay.unwrap_or_default();
        let mut by_case = HashMap::default();
        for comparison in comparisons {
            if let Some(case) = comparison.target.case {
                by_case.insert(case, comparison);
            }
        }
        Self {
            run: subject.digest.map(|digest| digest.to_string()),
            bundle: header.bundle.to_string(),
            name: &header.bundle_name,
            outcome: record.outcome(),
            stopped: record.stop().map(Stop::reason),
            seed: header.seed,
            started: header.started,
            selection: &header.selection,
            counts: record
                .counts()
                .present()
                .map(|(status, count)| (status.name(), count))
                .collect(),
            replay_of: header.replay_of.map(|digest| digest.to_string()),
            source: header.source.as_ref(),
            changed_since: header.changed_since.map(|digest| digest.to_string()),
            altered: &header.altered,
            host_differences,
            hosts: record.parts.iter().map(JsonHost::new).collect(),
            processes: record
                .processes
                .iter()
                .map(|process| JsonProcess::new(record, process))
                .collect(),
            notes: &record.notes,
            errors: record
                .problems
                .iter()
                .map(|problem| JsonError::new(record, problem, comparisons))
                .collect(),
            cases: JsonCases {
                subject,
                comparisons: by_case,
            },
        }
    }
}

impl<'a> JsonHost<'a> {
    fn new(part: &'a Part) -> Self {
        let host = &part.header.host;
        Self {
            name: &host.name,
            shard: part.header.shard.to_string(),
            seed: part.header.seed,
            kernel: &host.kernel,
            cpu: &host.cpu,
            gpus: &host.gpus,
            sandbox: host.level,
            libraries: host
                .libraries
                .iter()
                .map(|(name, digest)| (name.as_str(), digest.to_string()))
                .collect(),
            duration: part.duration.as_secs_f64(),
        }
    }
}

impl<'a> JsonProcess<'a> {
    fn new(record: &'a Record, process: &'a Process) -> Self {
        let start = &process.start;
        let end = process.end.as_ref();
        let measured = process.consumption();
        Self {
            suite: &record.plan.suites[start.suite].name,
            host: process.part.0,
            gpus: &start.devices,
            cases: start.cases.len(),
            start: start.at.as_secs_f64(),
            duration: end.map(|end| end.duration.as_secs_f64()),
            ending: end.map(|end| end.ending.to_string()),
            cpu_time: measured.map(|taken| taken.cpu_time.as_secs_f64()),
            host_memory: measured.map(|taken| taken.host_memory),
            gpu_memory: measured.and_then(|taken| taken.peak_gpu_memory()),
        }
    }
}

impl<'a> JsonError<'a> {
    fn new(record: &'a Record, problem: &'a Problem, comparisons: &[Comparison]) -> Self {
        let origin = problem
            .process
            .and_then(|process| record.process(process).start.origin);
        let comparison = comparisons
            .iter()
            .find(|each| each.target.case.is_none() && Some(each.target.process) == origin);
        Self {
            suite: &record.plan.suites[problem.suite].name,
            message: &problem.message,
            process: problem.process.map(|process| process.0),
            output: record.problem_output(problem),
            backtrace: record
                .problem_backtrace(problem)
                .map(|backtrace| backtrace.to_string()),
            replay: comparison.map(|comparison| comparison.likeness),
        }
    }
}

impl<'a> JsonCase<'a> {
    fn new(subject: &Subject, case: &Case<'a>, comparison: Option<&'a Comparison>) -> Self {
        let record = subject.record;
        let deciding = case.deciding_attempt();
        let went_wrong = deciding.is_some_and(|attempt| attempt.verdict.is_bad())
            || case.status == Status::UnexpectedPass;
        let mut attempts = Vec::new();
        if went_wrong || case.attempts.len() > 1 {
            for attempt in case.attempts {
                // The deciding attempt's output is given once, as the case's own.
                let is_deciding = deciding.is_some_and(|deciding| std::ptr::eq(deciding, attempt));
                let output = if is_deciding {
                    String::new()
                } else {
                    record.output(attempt)
                };
                attempts.push(JsonAttempt::new(record, attempt, output));
            }
        }
        let replay_command = if went_wrong {
            Some(subject.replay_command(Some(case)))
        } else {
            None
        };
        let output = record.output_of(case);
        Self {
            suite: case.suite,
            name: case.name,
            status: case.status,
            duration: case.duration().as_secs_f64(),
            reason: reason(case, &output),
            output,
            backtrace: deciding.and_then(|attempt| Some(record.backtrace(attempt)?.to_string())),
            process: deciding.map(|attempt| attempt.process.0),
            attempts,
            replay_command,
            replay: comparison.map(JsonReplay::from),
        }
    }
}

impl<'a> JsonAttempt<'a> {
    fn new(record: &Record, attempt: &'a Attempt, output: String) -> Self {
        let lost_gpu = record.process(attempt.process).lost_gpu;
        Self {
            verdict: attempt.verdict,
            duration: attempt.microseconds as f64 / 1e6,
            process: attempt.process.0,
            cause: attempt.cause(),
            site: attempt.site(),
            gpu_lost: attempt.void && lost_gpu,
            superseded: attempt.void && !lost_gpu,
            output,
        }
    }
}

/// Compact JSON, but with a line for each element of the run's `cases`.
#[derive(Default)]
struct LinePerCase {
    open_objects: usize,
    /// The latest string directly in the run's object was `cases`.
    after_cases_key: bool,
    /// The open array of the run's object is `cases`.
    in_cases: bool,
}

impl LinePerCase {
    fn break_line<W: Write + ?Sized>(&self, out: &mut W) -> io::Result<()> {
        if self.open_objects == 1 && self.in_cases {
            out.write_all(b"\n")?;
        }
        Ok(())
    }
}

impl Formatter for LinePerCase {
    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.break_line(out)?;
        self.open_objects += 1;
        out.write_all(b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open_objects -= 1;
        out.write_all(b"}")
    }

    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        fragment: &str,
    ) -> io::Result<()> {
        if self.open_objects == 1 {
            self.after_cases_key = fragment == "cases";
        }
        out.write_all(fragment.as_bytes())
    }

    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        if self.open_objects == 1 {
            self.in_cases = self.after_cases_key;
        }
        out.write_all(b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.break_line(out)?;
        out.write_all(b"]")
    }
}

/// Streams the report, with a line for each case.
pub fn write_json(subject: &Subject, out: &mut dyn Write) -> io::Result<()> {
    // The serializer writes a token at a time, which is slow through `dyn Write`.
    let mut out = BufWriter::new(out);
    let mut serializer = serde_json::Serializer::with_formatter(&mut out, LinePerCase::default());
    JsonRun::new(subject).serialize(&mut serializer)?;
    writeln!(out)?;
    out.flush()
}

#[test]
fn only_the_cases_get_lines_of_their_own() {
    let value =
        serde_json::json!({"a": [{"cases": [1]}], "cases": [{"b": [{}]}, {}], "d": ["cases"]});
    let mut out = Vec::new();
    value
        .serialize(&mut serde_json::Serializer::with_formatter(
            &mut out,
            LinePerCase::default(),
        ))
        .unwrap();
    let text = String::from_utf8(out).unwrap();
    let lines: Vec<&str> = text.lines().collect();
    assert_eq!(
        lines,
        [
            r#"{"a":[{"cases":[1]}],"cases":["#,
            r#"{"b":[{}]},"#,
            "{}",
            r#"],"d":["cases"]}"#
        ]
    );
}
