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

fn count_first(words: &str) -> impl Fn(usize) -> String {
    move |count| format!("{count} {words}")
}

fn count_last(words: &str) -> impl Fn(usize) -> String {
    move |count| format!("{words}: {count}")
}

fn list<T>(
    title: impl Fn(usize) -> String,
    tone: &str,
    items: &[T],
    line: impl Fn(&T) -> Html,
) -> Html {
    html! { @if !items.is_empty() {
        details .card open[tone == "bad" && items.len() <= UNFOLDED] {
            summary { span .chip.(tone) { (title(items.len())) } }
            @for item in items.iter().take(LISTED) { div { (line(item)) } }
            (more(items.len(), LISTED))
        }
    } }
}

fn cases(diff: &RunDiff, venue: Venue) -> Html {
    html! {
        (list(count_first("newly failing"), "bad", &diff.new_failures, |case| venue.case(case)))
        (list(count_first("fixed"), "good", &diff.fixes, |case| venue.case(case)))
        (list(count_first("flaky, and passed this time"), "warn", &diff.lucky, |case| venue.case(case)))
        (list(count_first("no longer run"), "warn", &diff.dropped, |case| html! {
            (venue.case(case)) span .dim { " " (case.status) }
        }))
        (list(count_first("much slower"), "warn", &diff.slowdowns, |(case, took)| html! {
            (venue.case(case))
            span .dim { " " (seconds(*took)) " → " (seconds(case.deciding_time())) }
        }))
    }
}

fn surroundings(diff: &RunDiff) -> Html {
    html! {
        (list(count_last("variables"), "idle", &diff.variables, |changed| html! {
            code { (printable(&format!("{}: {} → {}", changed.name, changed.before, changed.after))) }
        }))
        (list(count_last("host"), "idle", &diff.host, |difference| html! {
            (printable(&difference.to_string()))
        }))
    }
}

fn bundles(diff: &BundleDiff) -> Html {
    let tones = ["bad", "idle", "idle", "idle"];
    html! { @for ((title, changes), tone) in diff.sections().into_iter().zip(tones) {
        (list(count_last(title), tone, changes, |(sign, name)| html! {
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
