//! `--html`: one run, in one file that needs nothing else.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

use foldhash::HashSet;
use maud::{Html, html};
use rockrun_record::{Case, CaseId, Record, RunDiff, Status};

use super::{
    layout::{command, minute, more, page, tone, verdict},
    search, timeline,
};
use crate::{Subject, failures, failures::Group, printable, seconds};

/// Groups shown, cases shown of each, and lines of any other list. The search finds the rest.
const GROUPS: usize = 200;
const CASES: usize = 20;
const LISTED: usize = 100;

/// Bytes of output shown for the first case of a group, and for each further one.
const FIRST_OUTPUT: usize = 32 << 10;
const FURTHER_OUTPUT: usize = 2 << 10;

/// This many groups are unfolded when the page loads.
const OPEN_GROUPS: usize = 3;

fn name(case: &Case) -> Html {
    html! { span .dim { (printable(case.suite)) } " " code { (printable(case.name)) } }
}

fn facts(subject: &Subject) -> Html {
    let record = subject.record;
    let header = record.header();
    let host = &header.host;
    html! {
        dl .card {
            dt { "Started" }
            dd { (minute(header.started)) " UTC, and took " (seconds(record.duration())) }
            dt { "Host" } dd {
                (host.name)
                ", " (host.gpus_in_words())
                @if header.shard.total > 1 {
                    @if record.is_whole() { "; merged from " (header.shard.total) " shards" }
                    @else { "; shard " (header.shard) }
                }
            }
            @if let Some(taken) = crate::text::consumption(&record.processes) {
                dt { "Processes" } dd { (taken) }
            }
            @if !header.selection.is_empty() {
                dt { "Selection" } dd { code { (printable(&header.selection)) } }
            }
            dt { "Bundle" } dd { code { (header.bundle) } }
            dt { "Run" } dd { code { (subject.run_name()) } }
            @if let Some(stop) = record.stop() {
                dt { "Stopped" } dd { (printable(stop.reason())) }
            }
            @for note in header.altered.iter().chain(&record.notes).take(LISTED) {
                dt { "Note" } dd { (printable(note)) }
            }
        }
    }
}

fn changes(diff: &RunDiff) -> Html {
    let lists = [
        ("newly failing", "bad", &diff.new_failures),
        ("fixed", "good", &diff.fixes),
        ("no longer run", "warn", &diff.dropped),
    ];
    html! {
        @for (title, tone, cases) in lists.into_iter().filter(|(.., cases)| !cases.is_empty()) {
            details .card open[tone == "bad" && cases.len() <= CASES] {
                summary { span .chip.(tone) { (cases.len()) " " (title) } }
                @for case in cases.iter().take(LISTED) { div { (name(case)) } }
                (more(cases.len(), LISTED))
            }
        }
        @if !diff.slowdowns.is_empty() {
            details .card {
                summary { span .chip.warn { (diff.slowdowns.len()) " much slower" } }
                @for (case, took) in diff.slowdowns.iter().take(LISTED) {
                    div {
                        (name(case))
                        span .dim { " " (seconds(*took)) " → " (seconds(case.deciding_time())) }
                    }
                }
                (more(diff.slowdowns.len(), LISTED))
            }
        }
        p .dim {
            "Cases: " (diff.new_failures.len()) " newly failing, "
            (diff.added) " added, " (diff.removed) " removed"
        }
    }
}

fn group(subject: &Subject, group: &Group, new: &HashSet<CaseId>, position: usize) -> Html {
    let new_mark = html! { " " span .chip.warn { "new" } };
    html! {
        details .card open[position < OPEN_GROUPS] {
            summary {
                span .chip.(tone(group.status)) { (group.cases.len()) " " (group.status) } " "
                (printable(&group.signature))
                @if group.cases.iter().any(|id| new.contains(id)) { (new_mark) }
            }
            @for (at, &id) in group.cases.iter().take(CASES).enumerate() {
                @let case = subject.record.case(id);
                details open[at == 0] {
                    summary { (name(&case)) @if new.contains(&id) { (new_mark) } }
                    @let limit = if at == 0 { FIRST_OUTPUT } else { FURTHER_OUTPUT };
                    @let output = failures::excerpt(&subject.record.account_of(&case), limit);
                    @if !output.is_empty() { pre { (output) } }
                    (command(&subject.replay_command(Some(&case))))
                }
            }
            (more(group.cases.len(), CASES))
        }
    }
}

fn errors(subject: &Subject) -> Html {
    let record = subject.record;
    html! {
        @if !record.problems.is_empty() { h2 { "Errors outside any case" } }
        @for problem in record.problems.iter().take(LISTED) {
            details .card open {
                summary {
                    span .chip.bad { "error" } " " (printable(&record.problem_title(problem)))
                }
                pre { (failures::excerpt(&record.problem_account(problem), FIRST_OUTPUT)) }
                @if problem.process.is_some() { (command(&subject.replay_command(None))) }
            }
        }
        (more(record.problems.len(), LISTED))
    }
}

/// The cases that share a status and a reason.
#[derive(Default)]
struct Sample<'a> {
    count: usize,
    first: Vec<Case<'a>>,
}

/// Cases that did not count, by reason, the most first.
fn exclusions(record: &Record) -> Html {
    let mut reasons = BTreeMap::<(Status, String), Sample>::new();
    for case in record
        .cases()
        .filter(|case| case.status != Status::Passed && !case.is_notable())
    {
        let why = if case.status == Status::KnownFailure {
            case.decision.reason()
        } else {
            case.explanation()
        };
        let sample = reasons.entry((case.status, why)).or_default();
        sample.count += 1;
        if sample.count <= CASES {
            sample.first.push(case);
        }
    }
    let mut reasons: Vec<_> = reasons.into_iter().collect();
    reasons.sort_by_key(|(_, sample)| Reverse(sample.count));
    html! {
        @if !reasons.is_empty() { h2 { "Excluded, skipped and known to fail" } }
        @for ((status, why), Sample { count, first }) in reasons.iter().take(LISTED) {
            details .card {
                summary { span .chip.(tone(*status)) { (count) " " (status) } " " (printable(why)) }
                @for case in first { div { (name(case)) } }
                (more(*count, CASES))
            }
        }
        (more(reasons.len(), LISTED))
    }
}

pub fn write_html(subject: &Subject, out: &mut dyn Write) -> io::Result<()> {
    let record = subject.record;
    let name = printable(&record.header().bundle_name);
    let new = subject.new_failures();
    let groups = failures::groups(record, &new);
    let outcome = record.outcome();
    let body = html! {
        (verdict(outcome, &name, &record.counts()))
        (facts(subject))
        @if let Some(crate::Since { digest, diff, .. }) = &subject.since {
            h2 { "Since run " (digest.short()) }
            (changes(diff))
        }
        @if !groups.is_empty() { h2 { "Failures" } }
        @for (at, each) in groups.iter().take(GROUPS).enumerate() {
            (group(subject, each, &new, at))
        }
        (more(groups.len(), GROUPS))
        (errors(subject))
        (search::section(subject)?)
        (timeline::section(record))
        (exclusions(record))
    };
    out.write_all(page(&format!("{}: {name}", outcome.title()), body).as_bytes())
}
