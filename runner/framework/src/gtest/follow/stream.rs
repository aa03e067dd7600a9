//! Reads gtest's event stream.

use std::{borrow::Cow, time::Duration};

use bstr::ByteSlice;
use percent_encoding::percent_decode;
use rockrun_record::{Capture, Detail, Verdict};

use super::{super::names, Follow, StreamedEnd, SuiteRun};
use crate::{Report, Tracker};

/// Of the messages that the stream carries for one case or set-up, this much is kept.
const MAX_MESSAGES: usize = 1 << 20;

/// Failures and skips as the stream describes them.
#[derive(Default)]
pub(super) struct Messages {
    pub(super) text: Vec<u8>,
    pub(super) site: String,
}

impl Messages {
    fn add(&mut self, fields: &[u8]) {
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

    pub(super) fn captured<'a>(&self, tracker: &Tracker<'a>) -> Capture<'a> {
        let mut capture = tracker.capture();
        capture.write(&self.text);
        capture
    }

    pub(super) fn report(&self, verdict: Verdict, cause: &str, tracker: &mut Tracker) -> Report {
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

impl<'a> Follow<'a> {
    pub(super) fn event(&mut self, line: &[u8], tracker: &mut Tracker<'a>) {
        let Some(line) = line.strip_prefix(b"event=") else {
            return;
        };
        let (event, fields) = line.split_once_str("&").unwrap_or((line, b""));
        let name = || {
            fields
                .strip_prefix(b"name=")
                .unwrap_or_default()
                .trim_end_with(|c| c == '\n')
                .to_str_lossy()
        };
        let passed = fields.starts_with(b"passed=1");
        let mut running = None;
        if let Some(case) = self.open.back_mut() {
            if case.end.is_some() {
                case.superseded = true;
            } else {
                running = Some(case);
            }
        }
        let suite = self
            .suites
            .last_mut()
            .filter(|suite| suite.passed.is_none());
        match (event, running, suite) {
            (b"TestStart", None, Some(suite)) => {
                suite.started_any = true;
                let full = [&*suite.name, ".", &name()].concat();
                let normal = if let Cow::Owned(normal) = names::normalise(&full) {
                    normal
                } else {
                    full
                };
                self.begin(normal, tracker);
            }
            (b"TestEnd", Some(case), _) => {
                let time = fields
                    .rsplit_once_str("=")
                    .and_then(|(_, time)| time.strip_suffix(b"ms\n")?.to_str().ok()?.parse().ok());
                case.end = Some(StreamedEnd {
                    passed,
                    milliseconds: time.unwrap_or(0),
                });
                tracker.restart_clock(None);
            }
            (b"TestPartResult", Some(case), _) => case.messages.add(fields),
            (b"TestPartResult", None, Some(suite)) if suite.started_any => {
                suite.tear_down.add(fields)
            }
            (b"TestPartResult", None, Some(suite)) => suite.set_up.add(fields),
            (b"TestPartResult", None, None) => {
                self.environment.add(fields);
                self.bad_start |= self.suites.is_empty() && !self.environment.text.is_empty();
            }
            (b"TestCaseStart", None, _) => {
                self.suites.push(SuiteRun {
                    name: name().into_owned(),
                    ..SuiteRun::default()
                });
                tracker.restart_clock(None);
            }
            (b"TestCaseEnd", None, Some(suite)) => {
                suite.passed = Some(passed);
                self.suite_ended = true;
            }
            (b"TestProgramEnd", None, _) => self.passed = Some(passed),
            _ => {}
        }
    }
}
