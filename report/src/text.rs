//! Names, reasons and times as every report writes them.

use std::sync::LazyLock;
use std::{
    borrow::Cow,
    time::{Duration, UNIX_EPOCH},
};

use regex::Regex;
use rockrun_record::{Case, Status};

/// At most this many bytes of a test's own output stand as its reason.
const MAX_REASON: usize = 500;

/// One line that is safe on a terminal, and in XML: control characters become visible escapes.
pub fn printable(text: &str) -> Cow<'_, str> {
    escape_controls(text, &[])
}

/// Like [`printable`], but newlines and tabs stay, and colour codes go.
pub fn printable_lines(text: &str) -> Cow<'_, str> {
    static COLOUR: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("\x1b\\[[0-9;:]*[mK]").expect("it is valid"));
    if text.contains('\x1b') {
        let plain = COLOUR.replace_all(text, "");
        return escape_controls(&plain, &['\n', '\t']).into_owned().into();
    }
    escape_controls(text, &['\n', '\t'])
}

fn escape_controls<'t>(text: &'t str, kept: &[char]) -> Cow<'t, str> {
    let is_unsafe =
        |c: char| (c.is_control() && !kept.contains(&c)) || matches!(c, '\u{fffe}' | '\u{ffff}');
    // Unlike `all`, a fold has no early exit, so the compiler vectorises this usual case.
    let is_plain = text
        .bytes()
        .fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~'));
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

/// Why a case has its status, given what it printed. A case that skips itself gives the reason in
/// its last line.
pub(crate) fn reason(case: &Case, output: &str) -> String {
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
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.min(250_000_000_000)))
        .to_string()
}

/// The CPU time of some processes together, and the most memory that any one took.
pub fn consumption<'a>(
    processes: impl IntoIterator<Item = &'a rockrun_record::Process>,
) -> Option<String> {
    let measured: Vec<_> = processes
        .into_iter()
        .filter_map(|process| process.consumption())
        .collect();
    let size = |bytes| bytesize::ByteSize(bytes).display().si();
    let host_memory = size(measured.iter().map(|taken| taken.host_memory).max()?);
    let cpu_time = seconds(measured.iter().map(|taken| taken.cpu_time).sum());
    let mut text = format!("{cpu_time} of CPU time; at most {host_memory} of host memory");
    if let Some(bytes) = measured
        .iter()
        .filter_map(|taken| taken.peak_gpu_memory())
        .max()
    {
        text += &format!(" and {} of GPU memory", size(bytes));
    }
    Some(text)
}
