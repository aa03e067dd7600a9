//! Turns Catch2's XML into verdicts and readable output.

use std::{mem, time::Duration};

use quick_xml::events::BytesStart;
use rockrun_record::{Capture, Verdict};
use rockrun_sandbox::{Ending, ProcessFolder};

use crate::xml::{Token, Tokens, attribute};
use crate::{Finish, Follower, Ticket, Tracker};

/// Version 3's exit code when every case skipped itself.
const ALL_SKIPPED: i32 = 4;

/// What Catch2 says of a name that its grammar cannot express, before it exits with no report.
const BAD_FILTER: &str = "Invalid Filter";

/// More blanks than this are copied without waiting for text, which bounds the memory.
const MAX_BLANKS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Follow<'a> {
    tokens: Tokens,
    running: Option<Running<'a>>,
    skips: u32,
    done: bool,
}

struct Running<'a> {
    ticket: Ticket,
    output: Capture<'a>,
    site: String,
    result: Option<(Verdict, Duration)>,
    /// Catch2 caught a signal; it closes its report, and then dies of it.
    fatal: bool,
    copying: Copying,
    /// Blanks that are copied only if more text follows them.
    blanks: Vec<u8>,
}

/// Whether the text of the current element goes to the case's output.
#[derive(Clone, Copy, PartialEq)]
enum Copying {
    Off,
    /// It does, but only indentation has come so far.
    Waiting,
    Started,
}

/// Reads an `OverallResult` element.
fn result_of(tag: &BytesStart) -> (Verdict, Duration) {
    let verdict = match (
        attribute(tag, "success").as_str(),
        attribute(tag, "skips").as_str(),
    ) {
        ("true", "" | "0") => Verdict::Passed,
        ("true", _) => Verdict::Skipped,
        _ => Verdict::Failed,
    };
    let seconds = attribute(tag, "durationInSeconds").parse().unwrap_or(0.0);
    (
        verdict,
        Duration::try_from_secs_f64(seconds).unwrap_or_default(),
    )
}

impl Running<'_> {
    fn open(&mut self, tag: &BytesStart) {
        let value = |name| attribute(tag, name);
        let place = || format!("{}:{}", value("filename"), value("line"));
        let mut failed = |what: &str| {
            if self.site.is_empty() {
                self.site = place();
            }
            format!("{}: {what}", place())
        };
        let (heading, copying) = match tag.name().as_ref() {
            "Section" => (format!("section: {}\n", value("name")), Copying::Off),
            "Expression" if value("success") == "false" => {
                (failed(&format!("{} failed\n", value("type"))), Copying::Off)
            }
            "Expression" => (
                format!("{}: {} passed\n", place(), value("type")),
                Copying::Off,
            ),
            "Original" => ("  ".into(), Copying::Waiting),
            "Expanded" => ("  with expansion: ".into(), Copying::Waiting),
            "Info" => ("message: ".into(), Copying::Waiting),
            "Warning" => ("warning: ".into(), Copying::Waiting),
            "Skip" => (format!("{}: skipped: ", place()), Copying::Waiting),
            "Failure" => (failed("failed: "), Copying::Waiting),
            "Exception" => (failed("unexpected exception: "), Copying::Waiting),
            "FatalErrorCondition" => {
                self.fatal = true;
                (failed("last assertion before: "), Copying::Waiting)
            }
            "StdOut" | "StdErr" => (String::new(), Copying::Waiting),
            "OverallResult" => {
                self.result = Some(result_of(tag));
                return;
            }
            _ => return,
        };
        self.output.write(heading.as_bytes());
        self.copying = copying;
    }

    /// Copies text without the indentation that the XML writer puts around it.
    fn text(&mut self, text: &[u8]) {
        let text = match self.copying {
            Copying::Off => return,
            Copying::Waiting => text.trim_ascii_start(),
            Copying::Started => text,
        };
        let (words, blanks) = text.split_at(text.trim_ascii_end().len());
        if !words.is_empty() || self.blanks.len() > MAX_BLANKS {
            self.copying = Copying::Started;
            self.output.write(&mem::take(&mut self.blanks));
            self.output.write(words);
        }
        self.blanks.extend(blanks);
    }
}

impl<'a> Follow<'a> {
    fn token(&mut self, token: Token, tracker: &mut Tracker<'a>) {
        match (token, &mut self.running) {
            (Token::Open(tag), None) if tag.name().as_ref() == "TestCase" => {
                let ticket = tracker.claim(attribute(tag, "name").trim());
                let output = tracker.capture();
                self.running = Some(Running {
                    ticket,
                    output,
                    site: String::new(),
                    result: None,
                    fatal: false,
                    copying: Copying::Off,
                    blanks: Vec::new(),
                });
            }
            (Token::Close(b"Catch" | b"Catch2TestRun"), None) => self.done = true,
            (Token::Open(tag), Some(case)) => case.open(tag),
            (Token::Text(text), Some(case)) => case.text(text),
            (
                Token::Close(b"TestCase"),
                Some(Running {
                    result: Some(result),
                    fatal: false,
                    ..
                }),
            ) => {
                let (verdict, duration) = *result;
                let Running {
                    ticket,
                    output,
                    site,
                    ..
                } = self.running.take().expect("just matched");

                self.skips += u32::from(verdict == Verdict::Skipped);
                tracker.end_with_output(ticket, verdict, duration, site, output);
            }
            (Token::Close(_), Some(case)) if case.copying != Copying::Off => {
                case.copying = Copying::Off;
                case.blanks.clear();
                case.output.write(b"\n");
            }
            _ => {}
        }
    }
}

impl<'a> Follower<'a> for Follow<'a> {
    /// Catch2 collects the C++ streams itself. What goes around them is buffered, and cannot be
    /// placed.
    fn output(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        tracker.outside.write(bytes);
    }

    fn channel(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        let mut tokens = mem::take(&mut self.tokens);
        tokens.feed(bytes, |token| self.token(token, tracker));
        self.tokens = tokens;
    }

    fn finish(&mut self, ending: &Ending, _: &ProcessFolder, tracker: &mut Tracker<'a>) -> Finish {
        if let Some(Running {
            ticket,
            output,
            site,
            ..
        }) = self.running.take()
        {
            tracker.blame_ending(ticket, ending, output, site);
        }
        // With failures, the exit code is a count or a constant, depending on the version.
        let fits = |code: i32| {
            tracker.failures > 0 || code == 0 || (code == ALL_SKIPPED && self.skips > 0)
        };
        Finish {
            clean: self.done && matches!(*ending, Ending::Exit(code) if fits(code)),
            complete: self.done || tracker.outside.mentions(BAD_FILTER),
            shared: true,
        }
    }
}
