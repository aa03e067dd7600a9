//! Follows a gtest process by joining its event stream with its printed markers.
//!
//! The stream says that a case started, and that it passed or did not. It does not tell a failure
//! from a skip, so for those the marker, the suite's result and the report are consulted, in turn.
//! Where there is no stream, markers give progress and the report decides.

mod events;
mod printed;

mod verdicts;

use std::{collections::VecDeque, mem};

use bstr::ByteSlice;
use rockrun_record::{Capture, Verdict};
use rockrun_sandbox::{Ending, ProcessFolder};

use super::{
    REPORT, json,
    stream::{Events, Messages, NO_CONNECTION},
};
use crate::{
    Disobedience, Finish, Follower, Report, Ticket, Tracker,
    lines::{Input, Lines},
};

/// A case that has started, whose output is still being looked for.
struct Open<'a> {
    ticket: Ticket,
    name: String,
    /// Its position among `Follow::suites`, if the stream has announced a suite.
    suite: Option<usize>,
    end: Option<StreamedEnd>,
    messages: Messages,
    output: Capture<'a>,
    state: OutputState,
    /// The stream has moved on, so its real end marker has been written.
    superseded: bool,
}

/// What the stream says of a case that has ended.
#[derive(Clone, Copy)]
struct StreamedEnd {
    passed: bool,
    milliseconds: u64,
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
    suite: Option<usize>,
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
    stream: Events,
    printed: Lines,
    streaming: bool,
    /// Whether the program passed, once the stream has said.
    passed: Option<bool>,
    suites: Vec<SuiteRun>,
    /// The messages from global set-up and tear-down.
    environment: Messages,
    /// Global set-up failed, or skipped everything.
    bad_start: bool,
    open: VecDeque<Open<'a>>,
    held: Vec<Held>,
    /// A suite has ended since the held cases were last looked at.
    suite_ended: bool,
    /// The suites that the printed summary says failed outside their cases.
    failed_suites: Vec<String>,
    /// Some case had no markers.
    shared: bool,
    /// The output is within a banner that is too long to come in one piece.
    in_banner: bool,
}

impl<'a> Follow<'a> {
    fn begin(&mut self, name: String, tracker: &mut Tracker<'a>) {
        let ticket = tracker.claim(&name);
        let suite = self.suites.len().checked_sub(1);
        let output = tracker.capture();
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

    /// Reads gtest's report, if there is one and the stream has left something open.
    fn read_report(&self, folder: &ProcessFolder) -> Option<Vec<(String, Option<Verdict>)>> {
        if self.held.is_empty() && self.passed.is_some() {
            return None;
        }
        let file = folder.written(REPORT).ok()?;
        Some(json::read(file).ok()?.collect())
    }

    /// Closes the open cases of a process that ended early, and blames the one that was running.
    fn close_after_early_end(&mut self, ending: &Ending, tracker: &mut Tracker<'a>) {
        while let Some(case) = self.open.front() {
            // Without the stream, the last case's end marker may be its own imitation.
            let announced_end = !self.streaming
                && matches!(&case.state, OutputState::Ended { since, .. } if since.contains_str("[==========]"));
            if case.end.is_some() || announced_end || self.open.len() > 1 {
                self.close_front(tracker);
                continue;
            }
            let Open {
                ticket,
                messages,
                mut output,
                state,
                ..
            } = self.open.pop_front().expect("just seen");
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
    }

    /// Blames a death in `SetUpTestSuite` on each of the suite's cases, since each would meet it.
    fn blame_suite_set_up(&mut self, ending: &Ending, tracker: &mut Tracker<'a>) {
        let Some(suite) = self.suites.last() else {
            return;
        };
        if suite.started_any || suite.passed.is_some() || *ending == Ending::Stopped {
            return;
        }
        self.shared = true;
        for name in tracker.awaited() {
            if name.split('.').next() == Some(&suite.name) {
                let ticket = tracker.claim(name);
                tracker.blame_ending(
                    ticket,
                    ending,
                    suite.set_up.captured(tracker),
                    "SetUpTestSuite".into(),
                );
            }
        }
    }
}

impl<'a> Follower<'a> for Follow<'a> {
    fn channel(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        self.streaming = true;
        let mut stream = mem::take(&mut self.stream);
        stream.feed(bytes, |event| self.event(event, tracker));
        self.stream = stream;
    }

    fn output(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        self.printed.push(bytes);
        // Until the channel has been read once more, it is not known whether there is a stream.
        if self.streaming {
            self.split_output(Input::Open, tracker);
        }
    }

    fn caught_up(&mut self, tracker: &mut Tracker<'a>) {
        loop {
            self.split_output(Input::Open, tracker);
            if !self.open.front().is_some_and(|case| case.superseded) {
                break;
            }
            self.close_front(tracker);
        }
        if mem::take(&mut self.suite_ended) {
            self.release_skipped(tracker);
        }
    }

    fn channel_lost(&mut self, _: &mut Tracker<'a>) {
        if self.passed.is_none() {
            self.streaming = false;
        }
    }

    fn finish(
        &mut self,
        ending: &Ending,
        folder: &ProcessFolder,
        tracker: &mut Tracker<'a>,
    ) -> Finish {
        self.caught_up(tracker);
        let reported = self.read_report(folder);
        // A report with no end to the stream means that a test closed the socket.
        if self.passed.is_none() && reported.is_some() {
            self.streaming = false;
        }
        let complete = self.passed.is_some() || reported.is_some();
        self.split_output(Input::Ended, tracker);
        if tracker.outside.mentions(NO_CONNECTION) {
            tracker.disobeyed(Disobedience::NoChannel);
        }
        if complete {
            while !self.open.is_empty() {
                self.close_front(tracker);
            }
        } else {
            self.close_after_early_end(ending, tracker);
        }
        self.blame_suite_set_up(ending, tracker);
        self.settle(reported, tracker);
        self.report_failures_outside_cases(tracker);
        let expected = if tracker.failures > 0 { 0..=1 } else { 0..=0 };
        let agreed = tracker.failures > 0 || self.passed != Some(false);
        Finish {
            clean: complete
                && agreed
                && matches!(ending, Ending::Exit(code) if expected.contains(code)),
            complete,
            shared: self.shared,
        }
    }
}
