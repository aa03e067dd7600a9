//! Follows a gtest process by joining its event stream with its printed markers.
//!
//! The stream says that a case started, and that it passed or did not. It does not tell a failure
//! from a skip, so for those the marker, the suite's result and the report are consulted, in turn.
//! Where there is no stream, markers give progress and the report decides.

mod printed;
mod stream;
mod verdicts;

use std::{collections::VecDeque, mem};

use bstr::ByteSlice;
use rockrun_record::{Capture, Verdict};
use rockrun_sandbox::{Ending, ProcessFolder};

use self::stream::Messages;
use super::{REPORT, json};
use crate::framework::{Finish, Follower, Report, Ticket, Tracker, lines::Lines};

/// A case that has started, whose output is still being looked for.
struct Open<'a> {
    ticket: Ticket,
    name: String,
    /// Its position among `Follow::suites`.
    suite: usize,
    /// Whether it passed, and its time, by the stream.
    end: Option<(bool, u64)>,
    messages: Messages,
    output: Capture<'a>,
    state: OutputState,
    /// The stream has moved on, so its real end marker has been written.
    superseded: bool,
}

#[derive(PartialEq)]
enum OutputState {
    Unseen,
    Printing,
    /// An end marker has been seen. Should another follow, this one was the case's own output.
    Ended {
        verdict: Verdict,
        milliseconds: u64,
        marker: Vec<u8>,
        since: Vec<u8>,
    },
}

/// A case whose verdict is not yet certain.
struct Held {
    ticket: Ticket,
    name: String,
    suite: usize,
    report: Report,
}

#[derive(Default)]
struct SuiteRun {
    name: String,
    passed: Option<bool>,
    started_any: bool,
    failed_any: bool,
    set_up: Messages,
    tear_down: Messages,
}

#[derive(Default)]
pub(super) struct Follow<'a> {
    stream: Lines,
    printed: Lines,
    streaming: bool,
    /// Whether the program passed, once the stream has said.
    passed: Option<bool>,
    suites: Vec<SuiteRun>,
    /// From global set-up and tear-down.
    environment: Messages,
    /// Global set-up failed, or skipped everything.
    bad_start: bool,
    open: VecDeque<Open<'a>>,
    held: Vec<Held>,
    /// Since held cases were last looked at.
    suite_ended: bool,
    /// Those that the printed summary says failed outside their cases.
    failed_suites: Vec<String>,
    /// Some case had no markers.
    shared: bool,
    /// Within a banner that is too long to come in one piece.
    in_banner: bool,
    /// Within a stream line that is too long to come in one piece.
    in_long_event: bool,
}

impl<'a> Follow<'a> {
    fn begin(&mut self, name: String, tracker: &mut Tracker<'a>) {
        let (ticket, suite, output) = (tracker.claim(&name), self.suites.len().wrapping_sub(1), tracker.capture());
        self.open.push_back(Open {
            ticket,
            name,
            suite,
            end: None,
            messages: Messages::default(),
            output,
            state: OutputState::Unseen,
            superseded: false,
        });
    }
}

impl<'a> Follower<'a> for Follow<'a> {
    fn channel(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        self.streaming = true;
        let mut stream = mem::take(&mut self.stream);
        stream.push(bytes);
        while let Some(line) = stream.peek(false) {
            if !mem::replace(&mut self.in_long_event, !line.ends_with(b"\n")) {
                self.event(line, tracker);
            }
            let len = line.len();
            stream.advance(len);
        }
        self.stream = stream;
    }

    fn output(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        self.printed.push(bytes);
        // Until the channel has been read once more, it is not known whether there is a stream.
        if self.streaming {
            self.split_output(false, tracker);
        }
    }

    fn caught_up(&mut self, tracker: &mut Tracker<'a>) {
        loop {
            self.split_output(false, tracker);
            if !self.open.front().is_some_and(|case| case.superseded) {
                break;
            }
            self.close_front(tracker);
        }
        if !mem::take(&mut self.suite_ended) {
            return;
        }
        // In a suite that passed, whatever did not pass was skipped.
        let suites = &self.suites;
        let skipped: Vec<Held> = self
            .held
            .extract_if(.., |held| {
                suites.get(held.suite).is_some_and(|suite| suite.passed == Some(true) && !self.bad_start)
            })
            .collect();
        for Held { ticket, suite, report, .. } in skipped {
            self.give(ticket, suite, Report { verdict: Verdict::Skipped, ..report }, tracker);
        }
    }

    fn channel_lost(&mut self, _: &mut Tracker<'a>) {
        self.streaming &= self.passed.is_some();
    }

    fn finish(&mut self, ending: &Ending, folder: &ProcessFolder, tracker: &mut Tracker<'a>) -> Finish {
        self.caught_up(tracker);
        let needed = !self.held.is_empty() || self.passed.is_none();
        let reported = folder
            .written(REPORT)
            .ok()
            .filter(|_| needed)
            .and_then(|file| Some(json::read(file).ok()?.collect::<Vec<_>>()));
        // A report with no end to the stream means that a test closed the socket.
        self.streaming &= self.passed.is_some() || reported.is_none();
        let complete = self.passed.is_some() || reported.is_some();
        self.split_output(true, tracker);
        while let Some(case) = self.open.front() {
            // Without the stream, the last case's end marker may be its own imitation.
            let announced_end = !self.streaming
                && matches!(&case.state, OutputState::Ended { since, .. } if since.contains_str("[==========]"));
            if case.end.is_some() || complete || announced_end || self.open.len() > 1 {
                self.close_front(tracker);
                continue;
            }
            let Open { ticket, messages, mut output, state, .. } = self.open.pop_front().expect("just seen");
            match state {
                OutputState::Ended { marker, since, .. } => output.write(&[marker, since].concat()),
                OutputState::Unseen => {
                    self.shared = true;
                    output.write(&messages.text);
                }
                OutputState::Printing => {}
            }
            tracker.blame_ending(ticket, ending, output, messages.site);
        }
        // Dying in SetUpTestSuite would happen to each of its cases.
        if let Some(suite) = self
            .suites
            .last()
            .filter(|suite| !suite.started_any && suite.passed.is_none() && *ending != Ending::Stopped)
        {
            self.shared = true;
            for name in tracker.awaited().into_iter().filter(|name| name.split('.').next() == Some(&suite.name)) {
                let ticket = tracker.claim(name);
                tracker.blame_ending(ticket, ending, suite.set_up.captured(tracker), "SetUpTestSuite".into());
            }
        }
        self.settle(reported, tracker);
        self.report_failures_outside_cases(tracker);
        let expected = if tracker.failures > 0 { 0..=1 } else { 0..=0 };
        let agreed = tracker.failures > 0 || self.passed != Some(false);
        Finish {
            clean: complete && agreed && matches!(ending, Ending::Exit(code) if expected.contains(code)),
            shared: self.shared,
        }
    }
}
