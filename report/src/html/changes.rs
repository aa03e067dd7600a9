//! What has changed since an earlier run.

use maud::{Html, html};
use rockrun_record::{BundleDiff, RunDiff};

use super::{
    layout::{minute, more},
    links::{self, Venue},
};
use crate::{Since, Subject, printable, seconds};

/// The lines of any list.
const LISTED: usize = 100;

/// A list that matters most is unfolded, unless it is longer than this.
const UNFOLDED: usize = 20;

fn list<T>(title: &str, tone: &str, items: &[T], line: impl Fn(&T) -> Html) -> Html {
    html! { @if !items.is_empty() {
        details .card open[tone == "bad" && items.len() <= UNFOLDED] {
            summary { span .chip.(tone) { (items.len()) " " (title) } }
            @for item in items.iter().take(LISTED) { div { (line(item)) } }
            (more(items.len(), LISTED))
        }
    } }
}

fn cases(diff: &RunDiff, venue: Venue) -> Html {
    html! {
        (list("newly failing", "bad", &diff.new_failures, |case| venue.case(case)))
        (list("fixed", "good", &diff.fixes, |case| venue.case(case)))
        (list("flaky, and passed this time", "warn", &diff.lucky, |case| venue.case(case)))
        (list("no longer run", "warn", &diff.dropped, |case| html! {
            (venue.case(case)) span .dim { " " (case.status) }
        }))
        (list("much slower", "warn", &diff.slowdowns, |(case, took)| html! {
            (venue.case(case))
            span .dim { " " (seconds(*took)) " → " (seconds(case.deciding_time())) }
        }))
    }
}

fn surroundings(diff: &RunDiff) -> Html {
    html! {
        (list("changed in the variables", "idle", &diff.variables, |changed| html! {
            code { (printable(&format!("{}: {} → {}", changed.name, changed.before, changed.after))) }
        }))
        (list("changed on the host", "idle", &diff.host, |difference| html! {
            (printable(&difference.to_string()))
        }))
    }
}

fn bundles(diff: &BundleDiff) -> Html {
    let lists = [
        (
            "changed, and read by the new failures",
            "bad",
            &diff.seen_files,
        ),
        ("changed in the files", "idle", &diff.files),
        ("changed in the suites", "idle", &diff.suites),
        ("changed in the policy", "idle", &diff.policy),
    ];
    html! { @for (title, tone, changes) in lists {
        (list(title, tone, changes, |(sign, name)| html! {
            span .dim { (sign) } " " code { (printable(name)) }
        }))
    } }
}

pub(super) fn section(subject: &Subject, since: &Since, venue: Venue) -> Html {
    let diff = &since.diff;
    html! {
        h2 {
            "Since run " (venue.link(links::run_page(since.digest), html! { (since.digest.short()) }))
            span .dim { " of " (minute(since.header.started)) }
        }
        p {
            @if let Some(range) = subject.commits() { "Commits " (links::commits(&range)) ". " }
            @if since.header.bundle == subject.record.header().bundle { "The bundle is the same. " }
            "Cases: " (diff.new_failures.len()) " newly failing, "
            (diff.added) " added, " (diff.removed) " removed."
        }
        (cases(diff, venue))
        @match &since.bundles {
            Some(Ok(diff)) => (bundles(diff)),
            Some(Err(why)) => p .dim { "The bundles cannot be compared: " (why) },
            None => {},
        }
        (surroundings(diff))
    }
}
