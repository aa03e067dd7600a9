//! Divides a command's output among cases, by the markers that its programs print.

use std::mem;

use rockrun_record::{Capture, Importance, Output, Verdict};

use super::Cases;
use crate::{
    Tracker,
    gtest::marker::{self, Marker},
    lines::{Input, Lines},
};

/// Each line goes to every case that is open, so no more than this many are.
const MAX_OPEN: usize = 64;

/// The worst that markers say of a case, with what was printed that time.
pub(super) struct Marked {
    /// It is `Crashed` if no marker ended the case.
    pub verdict: Verdict,
    pub milliseconds: u64,
    pub output: Option<Output>,
    /// Some line has a checker's prefix.
    pub has_finding: bool,
}

/// A case that some rank is printing.
struct Open<'a> {
    /// A position among the [`Cases`].
    case: usize,
    ranks: u32,
    /// Of the ranks that have ended it.
    worst: Option<Verdict>,
    milliseconds: u64,
    output: Capture<'a>,
    has_finding: bool,
}

#[derive(Default)]
pub(super) struct Printed<'a> {
    lines: Lines,
    open: Vec<Open<'a>>,
    /// What was printed since the last case ended. A parent whose forked child has ended a case
    /// prints the rest of it here.
    stray: Option<Capture<'a>>,
}

/// Valgrind and the sanitizers start their lines with `==PID==`, and compute-sanitizer with a row
/// of equals signs.
fn is_checkers(line: &[u8]) -> bool {
    let Some(rest) = line.strip_prefix(b"==") else {
        return false;
    };
    let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (digits > 0 && rest[digits..].starts_with(b"==")) || rest.starts_with(b"======= ")
}

fn severity(verdict: Verdict) -> u8 {
    match verdict {
        Verdict::Skipped => 0,
        Verdict::Passed => 1,
        Verdict::Crashed => 2,
        _ => 3,
    }
}

impl<'a> Printed<'a> {
    pub fn feed(&mut self, bytes: &[u8], cases: &mut Cases, tracker: &mut Tracker<'a>) {
        self.lines.push(bytes);
        self.read(Input::Open, cases, tracker);
    }

    pub fn finish(&mut self, cases: &mut Cases, tracker: &mut Tracker<'a>) {
        self.read(Input::Ended, cases, tracker);
        for open in self.open.drain(..) {
            open.close(cases, tracker);
        }
    }

    fn read(&mut self, input: Input, cases: &mut Cases, tracker: &mut Tracker<'a>) {
        let mut lines = mem::take(&mut self.lines);
        loop {
            if cases.is_empty() {
                // Most commands never print a marker.
                lines.advance(lines.before(b'[').len());
            }
            let Some(line) = lines.peek(input) else { break };
            match marker::find(line) {
                Some(marker) => self.marker(&marker, cases, tracker),
                None if marker::is_banner(line) => {}
                None => self.text(line, tracker),
            }
            let len = line.len();
            lines.advance(len);
        }
        self.lines = lines;
    }

    fn text(&mut self, text: &[u8], tracker: &Tracker<'a>) {
        for open in &mut self.open {
            open.output.write(text);
            open.has_finding |= is_checkers(text);
        }
        if self.open.is_empty() {
            self.stray
                .get_or_insert_with(|| tracker.capture())
                .write(text);
        }
    }

    fn marker(&mut self, marker: &Marker, cases: &mut Cases, tracker: &mut Tracker<'a>) {
        self.text(marker.before, tracker);
        let stray = self.stray.take();
        let Some(verdict) = marker.verdict else {
            let entry = cases.entry(marker.name.to_string());
            let case = entry.index();
            entry.or_default();
            return self.start(case, tracker.capture(), cases, tracker);
        };
        let Some(case) = cases.get_index_of(&*marker.name) else {
            return;
        };
        if self.position(case).is_none() {
            // The closing summary repeats markers, without their times.
            if marker.milliseconds.is_none() {
                return;
            }
            self.start(
                case,
                stray.unwrap_or_else(|| tracker.capture()),
                cases,
                tracker,
            );
        }
        cases[case].marked_skips += u32::from(verdict == Verdict::Skipped);
        let at = self.position(case).expect("it is open");
        let open = &mut self.open[at];
        open.worst = open
            .worst
            .into_iter()
            .chain([verdict])
            .max_by_key(|&verdict| severity(verdict));
        open.milliseconds = marker.milliseconds.unwrap_or(0);
        open.ranks -= 1;
        if open.ranks == 0 {
            self.open.remove(at).close(cases, tracker);
        }
    }

    fn position(&self, case: usize) -> Option<usize> {
        self.open.iter().position(|open| open.case == case)
    }

    fn start(
        &mut self,
        case: usize,
        output: Capture<'a>,
        cases: &mut Cases,
        tracker: &mut Tracker<'a>,
    ) {
        if let Some(at) = self.position(case) {
            self.open[at].ranks += 1;
            return;
        }
        if self.open.len() == MAX_OPEN {
            self.open.remove(0).close(cases, tracker);
        }
        self.open.push(Open {
            case,
            ranks: 1,
            worst: None,
            milliseconds: 0,
            output,
            has_finding: false,
        });
    }
}

impl Open<'_> {
    fn close(self, cases: &mut Cases, tracker: &mut Tracker) {
        let verdict = match self.worst {
            Some(worst) if self.ranks == 0 || worst.is_bad() => worst,
            _ => Verdict::Crashed,
        };
        let known = &mut cases[self.case].marked;
        let is_worse = |known: &Marked| {
            (severity(verdict), self.has_finding) > (severity(known.verdict), known.has_finding)
        };
        if known.as_ref().is_none_or(is_worse) {
            let importance = if self.has_finding {
                Importance::Failure
            } else {
                verdict.into()
            };
            *known = Some(Marked {
                verdict,
                milliseconds: self.milliseconds,
                output: tracker.store(self.output, importance),
                has_finding: self.has_finding,
            });
        }
    }
}
