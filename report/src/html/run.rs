//! One run: in a file that needs nothing else, or on the server.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

use foldhash::HashSet;
use maud::{Html, html};
use rockrun_record::{Case, CaseId, Counts, Outcome, Record, Status};

use super::{
    changes,
    layout::{chips, command, minute, more, output, page, tone, verdict},
    links::{self, Venue},
    search, timeline,
};
use crate::{Subject, failures, failures::Group, printable, seconds, text::reason};

/// Groups shown, cases shown of each, and lines of any other list. The search finds the rest.
const GROUPS: usize = 200;
const CASES: usize = 20;
const LISTED: usize = 100;

/// Bytes of output shown for the first case of a group, and for each further one.
const FIRST_OUTPUT: usize = 32 << 10;
const FURTHER_OUTPUT: usize = 2 << 10;

/// This many groups are unfolded when the page loads.
const OPEN_GROUPS: usize = 3;

fn facts(subject: &Subject, venue: Venue) -> Html {
    let record = subject.record;
    let header = record.header();
    let host = &header.host;
    html! {
        dl .card {
            (links::source_facts(header.source.as_ref()))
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
            dt { "Bundle" }
            dd { (venue.link(links::bundle_page(header.bundle), html! { code { (header.bundle) } })) }
            dt { "Run" } dd { code { (subject.run_name()) } }
            @if let Some(stop) = record.stop() {
                dt { "Stopped" } dd { (printable(stop.reason())) }
            }
            @for note in header.altered.iter().chain(&record.notes).take(LISTED) {
                dt { "Note" } dd { (printable(note)) }
            }
            @let notes = header.altered.len() + record.notes.len();
            @if notes > LISTED { dt { "Note" } dd { (more(notes, LISTED)) } }
        }
    }
}

fn group(
    subject: &Subject,
    venue: Venue,
    group: &Group,
    new: &HashSet<CaseId>,
    position: usize,
) -> Html {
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
                    summary { (venue.case(&case)) @if new.contains(&id) { (new_mark) } }
                    @let limit = if at == 0 { FIRST_OUTPUT } else { FURTHER_OUTPUT };
                    (output(&failures::excerpt(&subject.record.account_of(&case), limit)))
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
                (output(&failures::excerpt(&record.problem_account(problem), FIRST_OUTPUT)))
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
fn exclusions(record: &Record, venue: Venue) -> Html {
    let mut reasons = BTreeMap::<(Status, String), Sample>::new();
    for case in record
        .cases()
        .filter(|case| case.status != Status::Passed && !case.is_notable())
    {
        let why = if case.status == Status::KnownFailure {
            case.decision.reason()
        } else {
            reason(&case, &record.output_of(&case))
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
        @if !reasons.is_empty() { h2 { "Not run, skipped and known to fail" } }
        @for ((status, why), Sample { count, first }) in reasons.iter().take(LISTED) {
            details .card {
                summary { span .chip.(tone(*status)) { (count) " " (status) } " " (printable(why)) }
                @if let Some(ruling) = first[0].decision.deciding_ruling() { (links::rule(&ruling.link)) }
                @for case in first { div { (venue.case(case)) } }
                (more(*count, CASES))
            }
        }
        (more(reasons.len(), LISTED))
    }
}

/// The cases of each suite, by status.
fn suites(record: &Record) -> Html {
    let mut suites = BTreeMap::<&str, Counts>::new();
    for case in record.cases() {
        suites.entry(case.suite).or_default().add(case.status);
    }
    let mut suites = Vec::from_iter(suites);
    suites.sort_by_key(|(_, counts)| counts.present().next().map(|(worst, _)| worst));
    html! { @if !suites.is_empty() {
        h2 { "Suites" }
        div .card {
            table { @for (name, counts) in suites.iter().take(LISTED) {
                tr { td { a href=(search::fragment(name)) { (printable(name)) } } td { (chips(counts)) } }
            } }
            (more(suites.len(), LISTED))
        }
    } }
}

pub(crate) fn title(outcome: Outcome, bundle_name: &str) -> String {
    format!("{}: {}", outcome.title(), printable(bundle_name))
}

pub(crate) fn body(subject: &Subject, venue: Venue) -> io::Result<Html> {
    let record = subject.record;
    let mut name = printable(&record.header().bundle_name).into_owned();
    if !record.is_whole() {
        name += &format!(", shard {} only", record.header().shard);
    }
    let counts = record.counts();
    let outcome = record.outcome();
    let new = subject.new_failures();
    let groups = failures::groups(record, &new);
    Ok(html! {
        (verdict(outcome, &name, &counts))
        @if outcome == Outcome::Failed && counts.failures() == 0 && record.problems.is_empty() {
            p { "A flaky case fails a run, unless a rule or --allow-flaky allows it." }
        }
        (facts(subject, venue))
        @if let Some(since) = &subject.since { (changes::section(subject, since, venue)) }
        @if !groups.is_empty() { h2 { "Failures" } }
        @for (at, each) in groups.iter().take(GROUPS).enumerate() {
            (group(subject, venue, each, &new, at))
        }
        (more(groups.len(), GROUPS))
        (errors(subject))
        (search::section(subject, venue)?)
        (suites(record))
        (timeline::section(record))
        (exclusions(record, venue))
    })
}

pub fn write_html(subject: &Subject, out: &mut dyn Write) -> io::Result<()> {
    let title = title(
        subject.record.outcome(),
        &subject.record.header().bundle_name,
    );
    out.write_all(page(&title, body(subject, Venue::File)?).as_bytes())
}
