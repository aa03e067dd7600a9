//! When each GPU, or each slot that has none, was busy.

use std::collections::BTreeMap;

use maud::{Markup, html};
use rockrun_record::{PartId, Process, Record};

use crate::{printable, seconds};

/// A lane has this many steps, and draws at most one good and one bad bar from each.
const STEPS: f64 = 1000.0;

pub(super) fn section(record: &Record) -> Markup {
    let mut failed = vec![false; record.processes.len()];
    let notable =
        record.cases().filter(|case| case.is_notable()).filter_map(|case| Some(case.deciding_attempt()?.process));
    for process in notable.chain(record.problems.iter().filter_map(|problem| problem.process)) {
        failed[process] = true;
    }
    let scale = STEPS / record.duration().as_secs_f64().max(1e-3);
    let mut lanes = BTreeMap::<(PartId, Option<u32>, &str), BTreeMap<(bool, u32), &Process>>::new();
    for (process, failed) in record.processes.iter().zip(failed) {
        let start = &process.start;
        let gpus = start.devices.iter().map(|gpu| (process.part, None, gpu.as_str()));
        for lane in gpus.chain(start.devices.is_empty().then_some((process.part, Some(start.slot), ""))) {
            lanes.entry(lane).or_default().insert((failed, (start.at.as_secs_f64() * scale) as u32), process);
        }
    }
    let bar = |&(failed, step): &(bool, u32), process: &Process| {
        let unfinished = || record.parts[process.part].duration.saturating_sub(process.start.at);
        let took = process.end.as_ref().map_or_else(unfinished, |end| end.duration);
        let suite = printable(&record.plan.suites[process.start.suite].name);
        html! {
            rect .(if failed { "bad" } else { "good" }) x=(step) height="1"
                width=(format!("{:.1}", (took.as_secs_f64() * scale - 1.0).max(1.0))) {
                title { (suite) ": a batch of " (process.start.cases.len()) ", in " (seconds(took)) }
            }
        }
    };
    html! {
        @if !lanes.is_empty() {
            h2 { "Timeline " span .dim { "over " (seconds(record.duration())) } }
            div .card { table .lanes {
                @for (&(part, slot, gpu), bars) in &lanes {
                    @let header = &record.parts[part].header;
                    tr {
                        td .dim {
                            (header.host.name) @if header.shard.total > 1 { ", shard " (header.shard) } ", "
                            @if let Some(slot) = slot { "slot " (slot) } @else { (gpu) }
                        }
                        td { svg viewBox={ "0 0 " (STEPS) " 1" } preserveAspectRatio="none" {
                            @for (key, process) in bars { (bar(key, process)) }
                        } }
                    }
                }
            } }
        }
    }
}
