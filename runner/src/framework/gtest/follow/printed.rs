//! Gives each case what it printed, by the markers that the stream confirms.

use std::mem;

use bstr::ByteSlice;
use rockrun_record::Verdict;

use super::{
    super::marker::{
        Marker, {self},
    },
    Follow, OutputState,
};
use crate::framework::Tracker;

/// How much output may wait for the stream to confirm a marker.
const MAX_WAITING: usize = 4 << 20;

impl<'a> Follow<'a> {
    pub(super) fn split_output(&mut self, at_end: bool, tracker: &mut Tracker<'a>) {
        let mut printed = mem::take(&mut self.printed);
        loop {
            if let Some(case) = self.open.front_mut().filter(|case| case.state == OutputState::Printing) {
                let plain = printed.before(b'[');
                case.output.write(plain);
                printed.advance(plain.len());
            }
            let patient = !at_end && printed.len() < MAX_WAITING;
            let Some(line) = printed.peek(at_end) else { break };
            if !self.line(line, patient, tracker) {
                break;
            }
            let len = line.len();
            printed.advance(len);
        }
        self.printed = printed;
    }

    /// Files one line of output. False if it must wait for the stream.
    fn line(&mut self, line: &[u8], patient: bool, tracker: &mut Tracker<'a>) -> bool {
        match marker::find(line) {
            Some(marker @ Marker { verdict: None, .. }) => self.start_marker(line, marker, patient, tracker),
            Some(marker) => self.end_marker(line, marker, patient, tracker),
            None => self.as_text(line, tracker),
        }
    }

    fn start_marker(&mut self, line: &[u8], marker: Marker, patient: bool, tracker: &mut Tracker<'a>) -> bool {
        let next = match self.open.front().map(|case| &case.state) {
            Some(OutputState::Printing) => return self.as_text(line, tracker),
            Some(OutputState::Ended { .. }) => 1,
            _ => 0,
        };
        if !self.streaming && tracker.awaits(&marker.name) {
            self.begin(marker.name.to_string(), tracker);
        }
        match self.open.get(next) {
            Some(case) if case.name == marker.name => {
                if next == 1 {
                    self.close_front(tracker);
                }
                tracker.outside.write(marker.before);
                self.open[0].state = OutputState::Printing;
            }
            None if self.streaming && patient && self.passed.is_none() => return false,
            _ => self.text(line, tracker),
        }
        true
    }

    fn end_marker(&mut self, line: &[u8], marker: Marker, patient: bool, tracker: &mut Tracker<'a>) -> bool {
        let verdict = marker.verdict.expect("it is an end marker");
        let own = self.open.front_mut().filter(|case| case.name == marker.name && case.state != OutputState::Unseen);
        // The closing summary repeats markers, without their times.
        let Some(case) = own.filter(|case| case.state == OutputState::Printing || marker.milliseconds.is_some()) else {
            return self.as_text(line, tracker);
        };
        let genuine = match case.end {
            None if self.streaming && patient => return false,
            None => !self.streaming,
            Some((passed, time)) => {
                passed == (verdict == Verdict::Passed) && marker.milliseconds.is_none_or(|shown| shown == time)
            }
        };
        if !genuine {
            return self.as_text(line, tracker);
        }
        let certain = case.end.is_some_and(|(passed, _)| passed);
        let text = if certain { Vec::new() } else { line[marker.before.len()..].to_vec() };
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
        true
    }

    /// Files a line that is no genuine marker, which never has to wait.
    fn as_text(&mut self, line: &[u8], tracker: &mut Tracker<'a>) -> bool {
        self.text(line, tracker);
        true
    }

    fn text(&mut self, line: &[u8], tracker: &mut Tracker<'a>) {
        match self.open.front_mut().map(|case| (&mut case.state, &mut case.output)) {
            Some((OutputState::Printing, output)) => output.write(line),
            Some((OutputState::Ended { since, .. }, _)) if since.len() < MAX_WAITING => since.extend(line),
            _ => self.outside(line, tracker),
        }
    }

    pub(super) fn outside(&mut self, line: &[u8], tracker: &mut Tracker<'a>) {
        let failed = line
            .strip_suffix(b": SetUpTestSuite or TearDownTestSuite\n")
            .and_then(|rest| rest.strip_prefix(b"[  FAILED  ] "));
        self.failed_suites.extend(failed.filter(|_| !self.streaming).map(|suite| suite.to_str_lossy().into_owned()));
        let banner = self.in_banner || marker::is_banner(line);
        self.in_banner = banner && !line.ends_with(b"\n");
        if !banner {
            tracker.outside.write(line);
        }
    }
}
