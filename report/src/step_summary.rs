//! `--step-summary`, for the page of a GitHub Actions job.

use std::io::{self, Write};

use foldhash::HashSet;
use maud::{Html, html};
use rockrun_record::CaseId;

use crate::{
    Since, Subject,
    failures::{self, Group},
    printable, seconds,
};

/// These keep a summary under GitHub's limit of 1 MiB for a step, even if every byte needs
/// escaping.
const GROUPS: usize = 20;
const OUTPUT: usize = 2 << 10;
const LINE: usize = 500;

/// Writes one line of HTML. Markdown reads nothing in it, since only an empty line ends an HTML
/// block.
pub fn write_step_summary(subject: &Subject, out: &mut dyn Write) -> io::Result<()> {
    let record = subject.record;
    let new = subject.new_failures();
    let groups = failures::groups(record, &new);
    let summary = html! {
        h2 { (record.outcome().title()) ": " (line(&record.header().bundle_name)) }
        p {
            (record.counts()) " in " (seconds(record.duration()))
            ". Run " code { (subject.run_name()) }
        }
        @if let Some(stop) = record.stop() { p { "Stopped: " (line(stop.reason())) } }
        @if let Some(source) = &record.header().source {
            p { @for (name, value) in source.fields() { (name) " " (line(value)) " " } }
        }
        @if let Some(Since { digest, diff, .. }) = &subject.since {
            p {
                "Since " code { (digest.short()) } ": "
                (diff.new_failures.len()) " newly failing, " (diff.fixes.len()) " fixed"
                @if let Some(range) = subject.commits() { "; commits " (line(&range.to_string())) }
            }
        }
        @for group in groups.iter().take(GROUPS) { (failure(subject, group, &new)) }
        @if groups.len() > GROUPS {
            p { "… and " (groups.len() - GROUPS) " more kinds of failure" }
        }
        @for problem in record.problems.iter().take(GROUPS) {
            details {
                summary { "error " (line(&record.problem_title(problem))) }
                pre { (failures::excerpt(&record.problem_account(problem), OUTPUT)) }
            }
        }
    };
    writeln!(out, "\n{}\n", summary.into_string().replace('\n', "&#10;"))
}

/// A group of failures, shown by its first case.
fn failure(subject: &Subject, group: &Group, new: &HashSet<CaseId>) -> Html {
    let case = subject.record.case(group.cases[0]);
    // A name that is cut short would replay the wrong cases, so a long one is left out.
    let named = if case.name.len() <= LINE {
        Some(&case)
    } else {
        None
    };
    html! {
        details {
            summary {
                @if new.contains(&case.id) { b { "New: " } }
                (group.cases.len()) " " (group.status) " " (line(&group.signature))
            }
            p { (line(&format!("{} {}", case.suite, case.name))) }
            pre { (failures::excerpt(&subject.record.account_of(&case), OUTPUT)) }
            pre { (subject.replay_command(named)) }
        }
    }
}

fn line(text: &str) -> Html {
    html! { code { (printable(&text[..text.floor_char_boundary(LINE)])) } }
}
