//! The frame and the small pieces that all pages share.

use maud::{DOCTYPE, Html, html};
use rockrun_record::{Counts, Outcome, Status};

use crate::text::date;

/// It ends every command. The server puts its own address there, so that the command works elsewhere.
pub(crate) const REGISTRY_SLOT: &str = r#"<span class="registry"></span>"#;

const SCRIPT: Html = Html::from_already_escaped_const(include_str!("page.js"));
const STYLE: Html = Html::from_already_escaped_const(include_str!("page.css"));

pub(crate) fn page(title: &str, body: Html) -> String {
    let body = body.into_string();
    // A page cannot hold the hash of itself, so nothing in it can name this nonce.
    let nonce = blake3::hash(body.as_bytes()).to_hex();
    let policy = format!(
        "default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'; script-src 'nonce-{nonce}'"
    );
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(policy);
                title { (title) }
                style { (STYLE) }
            }
            body { main { (Html::from_already_escaped(body)) } script nonce=(nonce) { (SCRIPT) } }
        }
    };
    page.into_string()
}

/// The style class that gives a status its colour.
pub(crate) fn tone(status: Status) -> &'static str {
    match status {
        _ if status.is_failure() => "bad",
        Status::NotRun | Status::Flaky | Status::KnownFailure => "warn",
        Status::Passed => "good",
        _ => "idle",
    }
}

pub(crate) fn outcome_tone(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Passed => "good",
        Outcome::NothingRan => "warn",
        Outcome::Failed | Outcome::CouldNotRun => "bad",
    }
}

pub(crate) fn chip(status: Status) -> Html {
    html! { span .chip.(tone(status)) { (status) } }
}

pub(crate) fn chips(counts: &Counts) -> Html {
    html! { @for (status, count) in counts.present() {
        span .chip.(tone(status)) { (count) " " (status) } " "
    } }
}

pub(crate) fn verdict(outcome: Outcome, subject: &str, counts: &Counts) -> Html {
    html! {
        header .verdict.(outcome_tone(outcome)) {
            h1 { b { (outcome.title()) } " " (subject) }
            p { (chips(counts)) }
        }
    }
}

/// It takes the focus, so that it can be scrolled by keyboard.
pub(crate) fn output(text: &str) -> Html {
    html! { @if !text.is_empty() { pre tabindex="0" { (text) } } }
}

pub(crate) fn command(line: &str) -> Html {
    let registry = Html::from_already_escaped_const(REGISTRY_SLOT);
    html! { div .command { code { span { (line) } (registry) } button { "Copy" } } }
}

/// `2027-01-02 03:04`, in UTC.
pub(crate) fn minute(time: u64) -> String {
    date(time)[..16].replace('T', " ")
}

/// Says how many of a list were left out, if any were.
pub(crate) fn more(all: usize, shown: usize) -> Html {
    html! { @if all > shown { p .dim { "… and " (all - shown) " more" } } }
}
