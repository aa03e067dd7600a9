//! Gives each case what it printed, by the markers that the stream confirms.

use std::mem;

use bstr::ByteSlice;
use rockrun_record::Verdict;

use super::{
    super::marker::{self, Marker},
    Follow, OutputState,
};
use crate::{Tracker, lines::Input};

/// How much output may wait for the stream to confirm a marker.
const MAX_WAITING: usize = 4 << 20;

/// What to do with a marker that the stream has not confirmed yet.
#[derive(Clone, Copy, PartialEq)]
enum Unconfirmed {
    Wait,
    /// The output has ended, or too much of it is waiting.
    DecideNow,
}

/// What became of a line of output.
#[derive(PartialEq)]
enum Progress {
    Consumed,
    /// It must be looked at again when the stream has said more.
    Blocked,
}

impl<'a> Follow<'a> {
    pub(super) fn split_output(&mut self, input: Input, tracker: &mut Tracker<'a>) {
        let mut printed = mem::take(&mut self.printed);
        loop {
            if let Some(case) = self.open.front_mut()
                && case.state == OutputState::Printing
            {
                let plain = printed.before(b'[');
                case.output.write(plain);
                printed.advance(plain.len());
            }
            let can_wait = input == Input::Open && printed.len() < MAX_WAITING;
            let unconfirmed = if can_wait {
                Unconfirmed::Wait
            } else {
                Unconfirmed::DecideNow
            };
            let Some(line) = printed.peek(input) else {
                break;
            };
            if self.line(line, unconfirmed, tracker) == Progress::Blocked {
                break;
            }
            let len = line.len();
            printed.advance(len);
        }
        self.printed = printed;
    }

    /// Gives one line of output to the case that printed it.
    fn line(
        &mut self,
        line: &[u8],
        unconfirmed: Unconfirmed,
        tracker: &mut Tracker<'a>,
    ) -> Progress {
        match marker::find(line) {
            Some(marker @ Marker { verdict: None, .. }) => {
                self.start_marker(line, marker, unconfirmed, tracker)
            }
            Some(marker) => self.end_marker(line, marker, unconfirmed, tracker),
            None => self.as_text(line, tracker),
        }
    }

    fn start_marker(
        &mut self,
        line: &[u8],
        marker: Marker,
        unconfirmed: Unconfirmed,
        tracker: &mut Tracker<'a>,
    ) -> Progress {
        let front_has_ended = match self.open.front().map(|case| &case.state) {
            Some(OutputState::Printing) => return self.as_text(line, tracker),
            Some(OutputState::Ended { .. }) => true,
            _ => false,
        };
        if !self.streaming && tracker.awaits(&marker.name) {
            self.begin(marker.name.to_string(), tracker);
        }
        let next = if front_has_ended {
            self.open.get(1)
        } else {
            self.open.front()
        };
        match next {
            Some(case) if case.name == marker.name => {
                if front_has_ended {
                    self.close_front(tracker);
                }
                tracker.outside.write(marker.before);
                self.open[0].state = OutputState::Printing;
            }
            None if self.streaming && unconfirmed == Unconfirmed::Wait && self.passed.is_none() => {
                return Progress::Blocked;
            }
            _ => self.text(line, tracker),
        }
        Progress::Consumed
    }

    fn end_marker(
        &mut self,
        line: &[u8],
        marker: Marker,
        unconfirmed: Unconfirmed,
        tracker: &mut Tracker<'a>,
    ) -> Progress {
        let verdict = marker.verdict.expect("it is an end marker");
        let Some(case) = self.open.front_mut() else {
            return self.as_text(line, tracker);
        };
        let may_end_case = match case.state {
            OutputState::Unseen => false,
            OutputState::Printing => true,
            // The closing summary repeats markers, without their times.
            OutputState::Ended { .. } => marker.milliseconds.is_some(),
        };
        if !may_end_case || case.name != marker.name {
            return self.as_text(line, tracker);
        }
        let genuine = match case.end {
            None if self.streaming && unconfirmed == Unconfirmed::Wait => return Progress::Blocked,
            None => !self.streaming,
            Some(end) => {
                end.passed == (verdict == Verdict::Passed)
                    && marker
                        .milliseconds
                        .is_none_or(|shown| shown == end.milliseconds)
            }
        };
        if !genuine {
            return self.as_text(line, tracker);
        }
        let certain = case.end.is_some_and(|end| end.passed);
        let text = if certain {
            Vec::new()
        } else {
            line[marker.before.len()..].to_vec()
        };
        let ended = OutputState::Ended {
            verdict,
            milliseconds: marker.milliseconds.unwrap_or(0),
            marker: text,
            since: Vec::new(),
        };
        if let OutputState::Ended { marker, since, .. } = mem::replace(&mut case.state, ended) {
            case.output.write(&marker);
            case.output.write(&since);
        }
        case.output.write(marker.before);
        if certain {
            self.close_front(tracker);
        } else if !self.streaming {
            tracker.restart_clock(None);
        }
        Progress::Consumed
    }

    /// Consumes a line that is no genuine marker, which never has to wait.
    fn as_text(&mut self, line: &[u8], tracker: &mut Tracker<'a>) -> Progress {
        self.text(line, tracker);
        Progress::Consumed
    }

    fn text(&mut self, line: &[u8], tracker: &mut Tracker<'a>) {
        match self
            .open
            .front_mut()
            .map(|case| (&mut case.state, &mut case.output))
        {
            Some((OutputState::Printing, output)) => output.write(line),
            Some((OutputState::Ended { since, .. }, _)) if since.len() < MAX_WAITING => {
                since.extend(line)
            }
            _ => self.outside(line, tracker),
        }
    }

    pub(super) fn outside(&mut self, line: &[u8], tracker: &mut Tracker<'a>) {
        let failed = line
            .strip_suffix(b": SetUpTestSuite or TearDownTestSuite\n")
            .and_then(|rest| rest.strip_prefix(b"[  FAILED  ] "));
        if !self.streaming
            && let Some(suite) = failed
        {
            self.failed_suites.push(suite.to_str_lossy().into_owned());
        }
        let banner = self.in_banner || marker::is_banner(line);
        self.in_banner = banner && !line.ends_with(b"\n");
        if !banner {
            tracker.outside.write(line);
        }
    }
}
