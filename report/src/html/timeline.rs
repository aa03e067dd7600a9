//! When each GPU, or each slot that has none, was busy.

use std::collections::BTreeMap;

use maud::{Html, html};
use rockrun_record::{PartId, Process, Record};

use crate::{printable, seconds};

/// A lane has this many steps, and draws at most one good and one bad bar from each.
const STEPS: f64 = 1000.0;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Lane<'a> {
    Gpu(&'a str),
    Slot(u32),
}

/// Bad bars sort last, so that they are drawn over good ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Bar {
    has_failure: bool,
    step: u32,
}

/// For each process, whether a failure or an error came from it.
fn failed_processes(record: &Record) -> Vec<bool> {
    let mut failed = vec![false; record.processes.len()];
    for case in record.cases() {
        if case.is_notable()
            && let Some(attempt) = case.deciding_attempt()
        {
            failed[attempt.process] = true;
        }
    }
    for problem in &record.problems {
        if let Some(process) = problem.process {
            failed[process] = true;
        }
    }
    failed
}

fn draw(record: &Record, bar: Bar, process: &Process, steps_per_second: f64) -> Html {
    let took = match &process.end {
        Some(end) => end.duration,
        None => record.parts[process.part]
            .duration
            .saturating_sub(process.start.at),
    };
    let width = (took.as_secs_f64() * steps_per_second - 1.0).max(1.0);
    let tone = if bar.has_failure { "bad" } else { "good" };
    let suite = printable(&record.plan.suites[process.start.suite].name);
    let cases = process.start.cases.len();
    html! {
        rect .(tone) x=(bar.step) height="1" width=(format!("{width:.1}")) {
            title { (suite) ": a batch of " (cases) ", in " (seconds(took))
                @if let Some(taken) = crate::text::consumption([process]) { "; " (taken) }
            }
        }
    }
}

pub(super) fn section(record: &Record) -> Html {
    let steps_per_second = STEPS / record.duration().as_secs_f64().max(1e-3);
    let mut lanes = BTreeMap::<(PartId, Lane), BTreeMap<Bar, &Process>>::new();
    for (process, has_failure) in record.processes.iter().zip(failed_processes(record)) {
        let start = &process.start;
        let step = (start.at.as_secs_f64() * steps_per_second) as u32;
        let bar = Bar { has_failure, step };
        for gpu in &start.devices {
            lanes
                .entry((process.part, Lane::Gpu(gpu)))
                .or_default()
                .insert(bar, process);
        }
        if start.devices.is_empty() {
            lanes
                .entry((process.part, Lane::Slot(start.slot)))
                .or_default()
                .insert(bar, process);
        }
    }
    html! {
        @if !lanes.is_empty() {
            h2 { "Timeline " span .dim { "over " (seconds(record.duration())) } }
            div .card { table .lanes {
                @for ((part, lane), bars) in &lanes {
                    @let header = &record.parts[*part].header;
                    tr {
                        td .dim {
                            (header.host.name)
                            @if header.shard.total > 1 { ", shard " (header.shard) }
                            ", "
                            @match lane {
                                Lane::Gpu(gpu) => (gpu),
                                Lane::Slot(slot) => { "slot " (slot) },
                            }
                        }
                        td { svg viewBox={ "0 0 " (STEPS) " 1" } preserveAspectRatio="none" {
                            @for (bar, process) in bars {
                                (draw(record, *bar, process, steps_per_second))
                            }
                        } }
                    }
                }
            } }
        }
    }
}
