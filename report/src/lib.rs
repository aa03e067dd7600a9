//! Views of a record. Names and output are text in all of them, whatever bytes they hold.

mod export;
mod failures;
mod html;
mod json;
mod junit;
mod step_summary;

use std::{
    borrow::Cow,
    time::{Duration, UNIX_EPOCH},
};

use rockrun_record::{Case, CaseId, Comparison, Difference, Expression, Record, RunDiff, Status, shell_word};
use rockrun_registry::Digest;

pub use self::{
    export::export,
    html::{registry_page, write_html},
    json::write_json,
    junit::write_junit,
    step_summary::write_step_summary,
};

/// The bytes of a test's own words that stand as its reason.
const MAX_REASON: usize = 500;

/// A run, with what a report may add to it.
pub struct Subject<'a> {
    /// `None` if it could not be stored.
    pub digest: Option<Digest>,
    pub record: &'a Record,
    /// If it is a replay that has just been made.
    pub replay: Option<(&'a [Comparison], &'a [Difference])>,
    /// An earlier run, and what has changed since.
    pub since: Option<(Digest, RunDiff<'a>)>,
}

/// One line that is safe on a terminal, and in XML: control characters become visible escapes.
pub fn printable(text: &str) -> Cow<'_, str> {
    escape_controls(text, &[])
}

/// The same, but newlines and tabs stay.
pub fn printable_lines(text: &str) -> Cow<'_, str> {
    escape_controls(text, &['\n', '\t'])
}

fn escape_controls<'t>(text: &'t str, kept: &[char]) -> Cow<'t, str> {
    let is_unsafe = |c: char| (c.is_control() && !kept.contains(&c)) || matches!(c, '\u{fffe}' | '\u{ffff}');
    // This form of the usual case is one that the compiler does many bytes at a time.
    let is_plain = text.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~'));
    if is_plain || !text.contains(is_unsafe) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if is_unsafe(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// Why a case has its status, given what it printed. One that skips itself says why last.
fn reason(case: &Case, output: &str) -> String {
    match (case.status, output.trim_end().lines().next_back()) {
        (Status::Passed, _) => String::new(),
        (Status::Skipped, Some(line)) => line[..line.floor_char_boundary(MAX_REASON)].into(),
        _ => case.explanation(),
    }
}

pub fn seconds(duration: Duration) -> String {
    match duration.as_secs() {
        ..120 => format!("{:.2} s", duration.as_secs_f64()),
        whole => humantime::format_duration(Duration::from_secs(whole)).to_string(),
    }
}

/// A time, given in seconds since 1970.
pub fn date(time: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.min(250_000_000_000))).to_string()
}

impl<'a> Subject<'a> {
    pub fn new(digest: Option<Digest>, record: &'a Record) -> Self {
        Self { digest, record, replay: None, since: None }
    }

    /// The cases that did not fail in the earlier run.
    fn new_failures(&self) -> foldhash::HashSet<CaseId> {
        self.since.iter().flat_map(|(_, diff)| &diff.new_failures).map(|case| case.id).collect()
    }

    /// The command that replays a case, or with none, all that went wrong. The hash is whole, since not every registry can complete a prefix.
    pub fn replay_command(&self, case: Option<&Case>) -> String {
        // What cannot be typed is left out, and the longest piece that can still finds the case.
        let name =
            case.map(|case| case.name.split(char::is_control).max_by_key(|piece| piece.len()).unwrap_or_default());
        let keyword = name.map(|name| format!(" -k {}", shell_word(&Expression::quote(name))));
        format!("rockrun replay {}{}", self.run_name(), keyword.unwrap_or_default())
    }

    /// The run's hash; or, until it has been stored, the word that the manual has for one.
    pub fn run_name(&self) -> String {
        self.digest.map_or_else(|| "RUN".into(), |digest| digest.to_string())
    }
}
