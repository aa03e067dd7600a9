//! Reads gtest's event stream.

use std::{borrow::Cow, time::Duration};

use bstr::ByteSlice;
use percent_encoding::percent_decode;
use rockrun_record::{Capture, Detail, Verdict};

use super::names;
use crate::{
    Report, Tracker,
    lines::{Input, Lines},
};

/// gtest aborts with this if it cannot connect, or if `main` runs the cases a second time.
pub(crate) const NO_CONNECTION: &str = "Send() can be called only when there is a connection";

/// Of the messages that the stream carries for one case or set-up, this much is kept.
const MAX_MESSAGES: usize = 1 << 20;

pub(super) enum Event<'b> {
    ProgramStart,
    SuiteStart {
        name: Cow<'b, str>,
    },
    CaseStart {
        name: Cow<'b, str>,
    },
    /// A failure, a skip or `SUCCEED()`, for [`Messages::add`].
    Message {
        fields: &'b [u8],
    },
    /// A case that did not pass has failed or skipped itself.
    CaseEnd {
        passed: bool,
        milliseconds: u64,
    },
    SuiteEnd {
        passed: bool,
    },
    ProgramEnd {
        passed: bool,
    },
}

impl<'b> Event<'b> {
    fn parse(line: &'b [u8]) -> Option<Self> {
        let line = line.strip_prefix(b"event=")?;
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let (event, fields) = line.split_once_str("&").unwrap_or((line, b""));
        let name = || {
            fields
                .strip_prefix(b"name=")
                .unwrap_or_default()
                .to_str_lossy()
        };
        let passed = fields.starts_with(b"passed=1");
        Some(match event {
            b"TestStart" => Self::CaseStart { name: name() },
            b"TestEnd" => Self::CaseEnd {
                passed,
                milliseconds: milliseconds(fields).unwrap_or(0),
            },
            b"TestPartResult" => Self::Message { fields },
            b"TestCaseStart" => Self::SuiteStart { name: name() },
            b"TestCaseEnd" => Self::SuiteEnd { passed },
            b"TestProgramStart" => Self::ProgramStart,
            b"TestProgramEnd" => Self::ProgramEnd { passed },
            _ => return None,
        })
    }
}

fn milliseconds(fields: &[u8]) -> Option<u64> {
    let (_, time) = fields.rsplit_once_str("=")?;
    time.strip_suffix(b"ms")?.to_str().ok()?.parse().ok()
}

pub(super) fn full_name(suite: &str, case: &str) -> String {
    let full = [suite, ".", case].concat();
    match names::normalise(&full) {
        Cow::Owned(normal) => normal,
        Cow::Borrowed(_) => full,
    }
}

/// Cuts one connection's bytes into events.
#[derive(Default)]
pub(super) struct Events {
    lines: Lines,
    /// It is within a line that is too long to come in one piece.
    in_long_line: bool,
}

impl Events {
    pub fn feed(&mut self, bytes: &[u8], mut each: impl FnMut(Event)) {
        self.lines.push(bytes);
        while let Some(line) = self.lines.peek(Input::Open) {
            if !self.in_long_line
                && let Some(event) = Event::parse(line)
            {
                each(event);
            }
            self.in_long_line = !line.ends_with(b"\n");
            let len = line.len();
            self.lines.advance(len);
        }
    }
}

/// Failures and skips as the stream describes them.
#[derive(Default)]
pub(super) struct Messages {
    pub text: Vec<u8>,
    pub site: String,
}

impl Messages {
    pub fn add(&mut self, fields: &[u8]) {
        let field = |key: &str| {
            let value = fields
                .split_str("&")
                .find_map(|field| field.strip_prefix(key.as_bytes()))
                .unwrap_or_default();
            percent_decode(value.trim_end_with(|c| c == '\n')).collect::<Vec<u8>>()
        };
        let message = field("message=");
        let site = format!("{}:{}", field("file=").as_bstr(), field("line=").as_bstr());
        if message.starts_with(b"Succeeded") || self.text.len() > MAX_MESSAGES {
            return;
        }
        self.text
            .extend([site.as_bytes(), b": ", &message, b"\n"].concat());
        if self.site.is_empty() && !site.starts_with(':') {
            self.site = site;
        }
    }

    pub fn captured<'a>(&self, tracker: &Tracker<'a>) -> Capture<'a> {
        let mut capture = tracker.capture();
        capture.write(&self.text);
        capture
    }

    pub fn report(&self, verdict: Verdict, cause: &str, tracker: &mut Tracker) -> Report {
        let output = tracker.store(self.captured(tracker), verdict.into());
        Report {
            verdict,
            duration: Duration::ZERO,
            detail: Detail {
                cause: cause.into(),
                site: self.site.clone(),
                output,
            },
        }
    }
}
