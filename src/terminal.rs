//! Data goes to stdout, and all else to stderr. A closed pipe is no error, and changes no exit
//! code.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
    sync::OnceLock,
};

use console::{StyledObject, style};
use rockrun_record::Status;
use rockrun_report::printable_lines;
pub use rockrun_report::{date, seconds};
use rockrun_runner::Error;

/// Why stdout lacks something that was written to it.
static STDOUT_FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Takes the outcome of a write to stdout. The command goes on after a failure, so that its other
/// reports are not lost too.
pub fn note_write(result: io::Result<()>) {
    if let Err(why) = result
        && why.kind() != io::ErrorKind::BrokenPipe
    {
        let _ = STDOUT_FAILURE.set(why);
    }
}

pub fn check_stdout() -> Result<(), Error> {
    note_write(io::stdout().flush());
    match STDOUT_FAILURE.get() {
        Some(why) => Err(Error::cannot_run(format!("cannot write to stdout: {why}"))),
        None => Ok(()),
    }
}

/// Prints a line of data. Whatever came from a bundle or a test stays text.
pub fn out(line: impl Display) {
    styled(printable_lines(&line.to_string()));
}

/// Prints a line that the caller has made safe, and may have coloured.
pub fn styled(line: impl Display) {
    note_write(writeln!(io::stdout(), "{line}"));
}

/// Prints many lines that the caller has made safe.
pub fn lines(lines: impl Iterator<Item = impl Display>) {
    note_write(write_lines(lines));
}

fn write_lines(lines: impl Iterator<Item = impl Display>) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    for line in lines {
        writeln!(out, "{line}")?;
    }
    out.flush()
}

/// Text that a test wrote, behind a bar that keeps a CI service from reading commands in it.
pub fn barred(text: &str) -> Vec<String> {
    let barred = |line: &str| format!("  {} {}", style("|").dim(), line.replace("##[", "## ["));
    printable_lines(text).lines().map(barred).collect()
}

pub fn quoted(text: &str) {
    lines(barred(text).into_iter());
}

pub fn status(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable_lines(&line.to_string()));
}

fn labelled(label: StyledObject<&str>, text: impl Display) {
    let _ = writeln!(
        io::stderr(),
        "{} {}",
        label.for_stderr().bold(),
        printable_lines(&text.to_string())
    );
}

pub fn note(text: impl Display) {
    labelled(style("note:").cyan(), text);
}

pub fn error(error: &Error) {
    labelled(style("error:").red(), &error.message);
    if let Some(hint) = &error.hint {
        labelled(style("hint:").cyan(), hint);
    }
}

pub fn coloured<D>(status: Status, text: D) -> StyledObject<D> {
    match status {
        Status::Passed => style(text).green(),
        Status::Unchanged | Status::Skipped | Status::Excluded | Status::KnownFailure => {
            style(text).dim()
        }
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
        number => format!(
            "{number} {noun}{}",
            if noun.ends_with('s') { "es" } else { "s" }
        ),
    }
}
