//! When each GPU, or each slot that has none, was busy.

use std::collections::BTreeMap;

use maud::{Html, html};
use rockrun_record::{PartId, Process, Record};

use crate::{failures::failed_processes, printable, seconds};

/// A lane has this many steps, and draws at most one good and one bad bar from each.
const STEPS: f64 = 1000.0;

/// The axis is divided into this many parts.
const TICKS: u32 = 4;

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

fn description(bars: &BTreeMap<Bar, &Process>) -> String {
    let failed = bars.keys().filter(|bar| bar.has_failure).count();
    format!("{} bars, {failed} with a failure", bars.len())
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
                        td { svg viewBox={ "0 0 " (STEPS) " 1" } preserveAspectRatio="none"
                            role="img" aria-label=(description(bars)) {
                            @for (bar, process) in bars {
                                (draw(record, *bar, process, steps_per_second))
                            } }
                    }
                }
                tr { td {} td { div .axis.dim {
                    @for tick in 0..=TICKS { span { (seconds(record.duration() / TICKS * tick)) } }
                } } }
            } }
            p .legend.dim {
                "Each bar is a process. "
                span .chip.good { "nothing failed" } " "
                span .chip.bad { "an attempt failed, or its GPU did" }
            } }
        }
    }
}
