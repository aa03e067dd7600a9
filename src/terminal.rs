//! Data goes to stdout, and all else to stderr. A closed pipe is no error, and changes no exit code.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
};

use console::{StyledObject, style};
pub use rockrun_runner::report::{date, seconds};
use rockrun_runner::{Error, record::Status, report::printable};

/// Prints a line of data. Whatever came from a bundle or a test stays text.
pub fn out(line: impl Display) {
    let _ = writeln!(io::stdout(), "{}", printable(&line.to_string(), true));
}

/// Prints a line that the caller has made safe, and may have coloured.
pub fn styled(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// Prints many lines that the caller has made safe.
pub fn lines(lines: impl Iterator<Item = impl Display>) {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let _ = { lines }.try_for_each(|line| writeln!(out, "{line}"));
}

/// Prints text that a test wrote, behind a bar that keeps a CI service from reading commands in it.
pub fn quoted(text: &str) {
    lines(printable(text, true).lines().map(|line| format!("  {} {}", style("|").dim(), line.replace("##[", "## ["))));
}

pub fn status(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string(), true));
}

fn labelled(label: StyledObject<&str>, text: impl Display) {
    let _ = writeln!(io::stderr(), "{} {}", label.for_stderr().bold(), printable(&text.to_string(), true));
}

pub fn note(text: impl Display) {
    labelled(style("note:").cyan(), text);
}

pub fn error(error: &Error) {
    labelled(style("error:").red(), &error.message);
    error.hint.iter().for_each(|hint| labelled(style("hint:").cyan(), hint));
}

pub fn coloured<D>(status: Status, text: D) -> StyledObject<D> {
    match status {
        Status::Passed => style(text).green(),
        Status::Skipped | Status::Excluded | Status::KnownFailure => style(text).dim(),
        Status::Flaky | Status::NotRun => style(text).yellow().bold(),
        _ => style(text).red().bold(),
    }
}

pub fn bytes(count: u64) -> impl Display {
    bytesize::ByteSize(count).display().si()
}

/// `1 case`, `2 cases`.
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}{}", if noun.ends_with('s') { "es" } else { "s" }),
    }
}
