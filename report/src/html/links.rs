//! Where pages lead. Links are relative, so a proxy may put the server under any prefix. They start
//! from a page one level down, as all but the first are.

use maud::{Html, html};
use rockrun_record::{Case, CommitRange, Source};
use rockrun_registry::Digest;

use crate::printable;

/// Where a run's page is read.
#[derive(Clone, Copy)]
pub(crate) enum Venue {
    File,
    /// On the server, as the page of this run.
    Server(Digest),
}

impl Venue {
    /// `label`, as a link to a page if there is a server.
    pub fn link(self, page: String, label: Html) -> Html {
        match self {
            Self::File => label,
            Self::Server(_) => html! { a href=(page) { (label) } },
        }
    }

    pub fn case(self, case: &Case) -> Html {
        let name = case_name(case.suite, case.name);
        match self {
            Self::File => name,
            Self::Server(run) => self.link(case_page(run, case.suite, case.name), name),
        }
    }
}

pub(crate) fn case_name(suite: &str, name: &str) -> Html {
    html! { span .dim { (printable(suite)) } " " code { (printable(name)) } }
}

pub(crate) fn run_page(run: Digest) -> String {
    format!("../run/{run}")
}

pub(crate) fn bundle_page(bundle: Digest) -> String {
    format!("../bundle/{bundle}")
}

pub(crate) fn comparison_page(from: Digest, to: Digest) -> String {
    format!("../compare/?from={from}&to={to}")
}

pub(crate) fn case_page(run: Digest, suite: &str, name: &str) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("suite", suite).append_pair("name", name);
    format!("../case/{run}?{}", query.finish())
}

/// Text from a bundle or a run, which is a link only if `url` is one of the web.
pub(crate) fn external(text: &str, url: Option<&str>) -> Html {
    let text = printable(text);
    match url {
        Some(url) if url.starts_with("https://") || url.starts_with("http://") => {
            html! { a href=(url) rel="noreferrer" { (text) } }
        }
        _ => html! { (text) },
    }
}

pub(crate) fn commit(source: &Source) -> Html {
    html! { @if !source.commit.is_empty() {
        code { (external(source.short_commit(), source.commit_page().as_deref())) }
    } }
}

pub(crate) fn commits(range: &CommitRange) -> Html {
    html! { code { (external(&range.to_string(), range.page().as_deref())) } }
}

/// Entries for a list of facts.
pub(crate) fn source_facts(source: Option<&Source>) -> Html {
    html! { @if let Some(source) = source {
        @if !source.commit.is_empty() { dt { "Commit" } dd { (commit(source)) } }
        @for (title, value) in [
            ("Branch", &source.branch),
            ("Repository", &source.repository),
            ("Job", &source.job),
        ] {
            @if !value.is_empty() { dt { (title) } dd { (external(value, Some(value))) } }
        }
    } }
}

/// The link of the rule that decided a case's status, if it has one.
pub(crate) fn rule(link: &str) -> Html {
    html! { @if !link.is_empty() { p { "Its rule links to " (external(link, Some(link))) } } }
}
