//! `--json`. `docs/reports.md` gives the shape.

use std::{
    collections::BTreeMap,
    io::{
        Write, {self},
    },
};

use foldhash::HashMap;
use rockrun_record::{Attempt, Case, CaseId, Comparison, Likeness, Record, Status, Stop, Verdict};
use serde::Serialize;
use serde_json::json;

use super::Subject;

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
    #[serde(skip_serializing_if = "String::is_empty")]
    output: String,
}

#[derive(Serialize)]
struct JsonReplay<'a> {
    replay: Likeness,
    replay_rounds: &'a BTreeMap<Likeness, u32>,
    replay_details: &'a [String],
}

impl<'a> From<&'a Comparison> for JsonReplay<'a> {
    fn from(comparison: &'a Comparison) -> Self {
        Self { replay: comparison.likeness, replay_rounds: &comparison.rounds, replay_details: &comparison.details }
    }
}

fn attempt<'a>(record: &Record, attempt: &'a Attempt, is_deciding: bool) -> JsonAttempt<'a> {
    let Attempt { verdict, process, microseconds, void, .. } = *attempt;
    let output = if is_deciding { String::new() } else { record.output(attempt) };
    JsonAttempt {
        verdict,
        duration: microseconds as f64 / 1e6,
        process: process.0,
        cause: attempt.cause(),
        site: attempt.site(),
        gpu_lost: void,
        output,
    }
}

fn case<'a>(subject: &Subject, case: &Case<'a>, comparison: Option<&'a Comparison>) -> JsonCase<'a> {
    let (record, deciding_attempt) = (subject.record, case.deciding_attempt());
    let output = record.output_of(case);
    let went_wrong =
        deciding_attempt.is_some_and(|attempt| attempt.verdict.is_bad()) || case.status == Status::UnexpectedPass;
    let listed = case.attempts.iter().filter(|_| went_wrong || case.attempts.len() > 1);
    JsonCase {
        suite: case.suite,
        name: case.name,
        status: case.status,
        duration: case.duration().as_secs_f64(),
        reason: super::reason(case, &output),
        output,
        process: deciding_attempt.map(|attempt| attempt.process.0),
        attempts: listed
            .map(|each| {
                attempt(
                    record,
                    each,
                    deciding_attempt.is_some_and(|deciding_attempt| std::ptr::eq(deciding_attempt, each)),
                )
            })
            .collect(),
        replay_command: went_wrong.then(|| subject.replay_command(Some(case))),
        replay: comparison.map(Into::into),
    }
}

/// Streams the cases, a line each, so that a million cost no memory.
pub fn write_json(subject: &Subject, out: &mut dyn Write) -> io::Result<()> {
    let (record, header) = (subject.record, subject.record.header());
    let (comparisons, differences) = subject.replay.unwrap_or_default();
    let errors = record.problems.iter().map(|problem| {
        let suite = &record.plan.suites[problem.suite].name;
        let origin = problem.process.and_then(|process| record.process(process).start.origin);
        let comparison = comparisons.iter().find(|each| each.target.case.is_none() && Some(each.target.process) == origin);
        let likeness = comparison.map(|comparison| comparison.likeness);
        json!({"suite": suite, "message": problem.message, "process": problem.process.map(|process| process.0), "output": record.problem_output(problem), "replay": likeness})
    });
    let hosts = record.parts.iter().map(|part| {
        let host = &part.header.host;
        let libraries: BTreeMap<_, _> = host.libraries.iter().map(|(name, digest)| (name, digest.to_string())).collect();
        json!({"name": host.name, "shard": part.header.shard.to_string(), "seed": part.header.seed, "kernel": host.kernel, "cpu": host.cpu,
            "gpus": host.gpus, "sandbox": host.level, "libraries": libraries, "duration": part.duration.as_secs_f64()})
    });
    let processes = record.processes.iter().map(|process| {
        let (start, end) = (&process.start, process.end.as_ref());
        json!({"suite": record.plan.suites[start.suite].name, "host": process.part.0, "gpus": start.devices, "cases": start.cases.len(),
            "start": start.at.as_secs_f64(), "duration": end.map(|end| end.duration.as_secs_f64()), "ending": end.map(|end| end.ending.to_string())})
    });
    let counts: BTreeMap<_, _> = record.counts().present().map(|(status, count)| (status.name(), count)).collect();
    let head = json!({
        "run": subject.digest.map(|digest| digest.to_string()),
        "bundle": header.bundle.to_string(),
        "name": header.bundle_name,
        "outcome": record.outcome(),
        "stopped": record.stop().map(Stop::reason),
        "seed": header.seed,
        "started": header.started,
        "selection": header.selection,
        "counts": counts,
        "replay_of": header.replay_of.map(|digest| digest.to_string()),
        "altered": header.altered,
        "host_differences": differences,
        "hosts": hosts.collect::<Vec<_>>(),
        "processes": processes.collect::<Vec<_>>(),
        "notes": record.notes,
        "errors": errors.collect::<Vec<_>>(),
    });
    let head = head.to_string();
    write!(out, "{},\"cases\":[", &head[..head.len() - 1])?;
    let by_case: HashMap<CaseId, &Comparison> =
        comparisons.iter().filter_map(|each| Some((each.target.case?, each))).collect();
    let mut line = Vec::new();
    for (at, each) in record.cases().enumerate() {
        line.clear();
        line.extend(if at == 0 { "\n" } else { ",\n" }.as_bytes());
        serde_json::to_writer(&mut line, &case(subject, &each, by_case.get(&each.id).copied()))?;
        out.write_all(&line)?;
    }
    writeln!(out, "\n]}}")
}
