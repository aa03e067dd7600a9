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

/// The `N` in `title` stands for the number of items.
fn list<T>(title: &str, tone: &str, items: &[T], line: impl Fn(&T) -> Html) -> Html {
    html! { @if !items.is_empty() {
        details .card open[tone == "bad" && items.len() <= UNFOLDED] {
            summary { span .chip.(tone) { (title.replace('N', &items.len().to_string())) } }
            @for item in items.iter().take(LISTED) { div { (line(item)) } }
            (more(items.len(), LISTED))
        }
    } }
}

fn cases(diff: &RunDiff, venue: Venue) -> Html {
    html! {
        (list("N newly failing", "bad", &diff.new_failures, |case| venue.case(case)))
        (list("N fixed", "good", &diff.fixes, |case| venue.case(case)))
        (list("N flaky, and passed this time", "warn", &diff.lucky, |case| venue.case(case)))
        (list("N no longer run", "warn", &diff.dropped, |case| html! {
            (venue.case(case)) span .dim { " " (case.status) }
        }))
        (list("N much slower", "warn", &diff.slowdowns, |(case, took)| html! {
            (venue.case(case))
            span .dim { " " (seconds(*took)) " → " (seconds(case.deciding_time())) }
        }))
    }
}

fn surroundings(diff: &RunDiff) -> Html {
    html! {
        (list("variables: N", "idle", &diff.variables, |changed| html! {
            code { (printable(&format!("{}: {} → {}", changed.name, changed.before, changed.after))) }
        }))
        (list("host: N", "idle", &diff.host, |difference| html! {
            (printable(&difference.to_string()))
        }))
    }
}

fn bundles(diff: &BundleDiff) -> Html {
    let tones = ["bad", "idle", "idle", "idle"];
    html! { @for ((title, changes), tone) in diff.sections().into_iter().zip(tones) {
        (list(&format!("{title}: N"), tone, changes, |(sign, name)| html! {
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
