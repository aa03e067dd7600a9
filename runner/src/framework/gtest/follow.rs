//! Follows a gtest process by joining its event stream with its printed markers.
//!
//! The stream says that a case started, and that it passed or did not. It does not tell a failure
//! from a skip, so for those the marker, the suite's result and the report are consulted, in turn.
//! Where there is no stream, markers give progress and the report decides.

use std::{collections::VecDeque, mem, time::Duration};

use bstr::ByteSlice;
use foldhash::HashMap;
use percent_encoding::percent_decode;

use super::{
    REPORT, json,
    marker::{self, Marker},
    names,
};
use crate::{
    capture::Capture,
    framework::{Finish, Folder, Follower, Report, Ticket, Tracker, lines::Lines},
    record::{Detail, Verdict},
    sandbox::Ending,
};

/// How much output may wait for the stream to confirm a marker.
const MAX_WAITING: usize = 4 << 20;

/// Of the messages that the stream carries for one case or set-up, this much is kept.
const MAX_MESSAGES: usize = 1 << 20;

/// Failures and skips as the stream describes them.
#[derive(Default)]
struct Messages {
    text: Vec<u8>,
    site: String,
}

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
    stage: Stage,
    /// The stream has moved on, so its real end marker has been written.
    superseded: bool,
}

#[derive(PartialEq)]
enum Stage {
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

impl Messages {
    fn add(&mut self, fields: &[u8]) {
        let field = |key: &str| {
            let value = fields.split_str("&").find_map(|field| field.strip_prefix(key.as_bytes())).unwrap_or_default();
            percent_decode(value.trim_end_with(|c| c == '\n')).collect::<Vec<u8>>()
        };
        let (message, site) = (field("message="), format!("{}:{}", field("file=").as_bstr(), field("line=").as_bstr()));
        if message.starts_with(b"Succeeded") || self.text.len() > MAX_MESSAGES {
            return;
        }
        self.text.extend([site.as_bytes(), b": ", &message, b"\n"].concat());
        if self.site.is_empty() && !site.starts_with(':') {
            self.site = site;
        }
    }

    fn captured<'a>(&self, tracker: &Tracker<'a>) -> Capture<'a> {
        let mut capture = tracker.capture();
        capture.write(&self.text);
        capture
    }

    fn report(&self, verdict: Verdict, cause: &str, tracker: &mut Tracker) -> Report {
        let output = tracker.store(self.captured(tracker), verdict.is_bad());
        Report {
            verdict,
            duration: Duration::ZERO,
            detail: Detail { cause: cause.into(), site: self.site.clone(), output },
        }
    }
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
            stage: Stage::Unseen,
            superseded: false,
        });
    }

    fn event(&mut self, line: &[u8], tracker: &mut Tracker<'a>) {
        let Some(line) = line.strip_prefix(b"event=") else { return };
        let (event, fields) = line.split_once_str("&").unwrap_or((line, b""));
        let name = || fields.strip_prefix(b"name=").unwrap_or_default().trim_end_with(|c| c == '\n').to_str_lossy();
        let passed = fields.starts_with(b"passed=1");
        let running = self.open.back_mut().and_then(|case| {
            case.superseded = case.end.is_some();
            case.end.is_none().then_some(case)
        });
        let suite = self.suites.last_mut().filter(|suite| suite.passed.is_none());
        match (event, running, suite) {
            (b"TestStart", None, Some(suite)) => {
                suite.started_any = true;
                let full = [&*suite.name, ".", &name()].concat();
                let normal = if let std::borrow::Cow::Owned(normal) = names::normalise(&full) { normal } else { full };
                self.begin(normal, tracker);
            }
            (b"TestEnd", Some(case), _) => {
                let time = fields
                    .rsplit_once_str("=")
                    .and_then(|(_, time)| time.strip_suffix(b"ms\n")?.to_str().ok()?.parse().ok());
                case.end = Some((passed, time.unwrap_or(0)));
                tracker.restart_clock(None);
            }
            (b"TestPartResult", Some(case), _) => case.messages.add(fields),
            (b"TestPartResult", None, Some(suite)) if suite.started_any => suite.tear_down.add(fields),
            (b"TestPartResult", None, Some(suite)) => suite.set_up.add(fields),
            (b"TestPartResult", None, None) => {
                self.environment.add(fields);
                self.bad_start |= self.suites.is_empty() && !self.environment.text.is_empty();
            }
            (b"TestCaseStart", None, _) => {
                self.suites.push(SuiteRun { name: name().into_owned(), ..SuiteRun::default() });
                tracker.restart_clock(None);
            }
            (b"TestCaseEnd", None, Some(suite)) => (suite.passed, self.suite_ended) = (Some(passed), true),
            (b"TestProgramEnd", None, _) => self.passed = Some(passed),
            _ => {}
        }
    }

    fn split_output(&mut self, at_end: bool, tracker: &mut Tracker<'a>) {
        let mut printed = mem::take(&mut self.printed);
        loop {
            if let Some(case) = self.open.front_mut().filter(|case| case.stage == Stage::Printing) {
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
        let next = match self.open.front().map(|case| &case.stage) {
            Some(Stage::Printing) => return self.as_text(line, tracker),
            Some(Stage::Ended { .. }) => 1,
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
                self.open[0].stage = Stage::Printing;
            }
            None if self.streaming && patient && self.passed.is_none() => return false,
            _ => self.text(line, tracker),
        }
        true
    }

    fn end_marker(&mut self, line: &[u8], marker: Marker, patient: bool, tracker: &mut Tracker<'a>) -> bool {
        let verdict = marker.verdict.expect("it is an end marker");
        let own = self.open.front_mut().filter(|case| case.name == marker.name && case.stage != Stage::Unseen);
        // The closing summary repeats markers, without their times.
        let Some(case) = own.filter(|case| case.stage == Stage::Printing || marker.milliseconds.is_some()) else {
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
        let ended =
            Stage::Ended { verdict, milliseconds: marker.milliseconds.unwrap_or(0), marker: text, since: Vec::new() };
        if let Stage::Ended { marker, since, .. } = mem::replace(&mut case.stage, ended) {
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
        match self.open.front_mut().map(|case| (&mut case.stage, &mut case.output)) {
            Some((Stage::Printing, output)) => output.write(line),
            Some((Stage::Ended { since, .. }, _)) if since.len() < MAX_WAITING => since.extend(line),
            _ => self.outside(line, tracker),
        }
    }

    fn outside(&mut self, line: &[u8], tracker: &mut Tracker<'a>) {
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

    /// Gives the oldest open case its verdict, or holds it until more is known.
    fn close_front(&mut self, tracker: &mut Tracker<'a>) {
        let Some(Open { ticket, name, suite, end, messages, mut output, stage, .. }) = self.open.pop_front() else {
            return;
        };
        let marked = match stage {
            Stage::Ended { verdict, milliseconds, since, .. } => {
                since.lines_with_terminator().for_each(|line| self.outside(line, tracker));
                Some((verdict, milliseconds))
            }
            _ => {
                self.shared = true;
                output.write(&messages.text);
                None
            }
        };
        let (verdict, milliseconds) = match end {
            Some((true, time)) => (Verdict::Passed, time),
            Some((false, time)) => (marked.map_or(Verdict::Unclear, |(verdict, _)| verdict), time),
            None => marked.unwrap_or((Verdict::Unclear, 0)),
        };
        let detail =
            Detail { cause: String::new(), site: messages.site, output: tracker.store(output, verdict.is_bad()) };
        let report = Report { verdict, duration: Duration::from_millis(milliseconds), detail };
        if end.is_some() && matches!(verdict, Verdict::Passed | Verdict::Failed) {
            self.give(ticket, suite, report, tracker);
        } else {
            self.held.push(Held { ticket, name, suite, report });
        }
    }

    fn give(&mut self, ticket: Ticket, suite: usize, mut report: Report, tracker: &mut Tracker<'a>) {
        match self.suites.get_mut(suite).filter(|_| report.verdict.is_bad()) {
            Some(suite) => suite.failed_any = true,
            None if !report.verdict.is_bad() => report.detail.site.clear(),
            None => {}
        }
        tracker.end(ticket, report);
    }

    /// Settles held cases by gtest's report, and picks up those that only the report knows of.
    fn settle(&mut self, reported: Option<Vec<(String, Option<Verdict>)>>, tracker: &mut Tracker<'a>) {
        let mut verdicts = HashMap::<&str, Verdict>::default();
        for (name, verdict) in reported.iter().flatten().filter_map(|(name, verdict)| Some((name, (*verdict)?))) {
            // Twins share a name, and neither may hide the other's failure.
            verdicts
                .entry(name)
                .and_modify(|known| *known = if known.is_bad() { *known } else { verdict })
                .or_insert(verdict);
        }
        let global_failure = self.passed == Some(false) && !self.environment.text.is_empty();
        for Held { ticket, name, suite, mut report } in mem::take(&mut self.held) {
            report.verdict = verdicts.get(name.as_str()).copied().unwrap_or(report.verdict);
            // gtest shows the cases after a failed set-up as skipped.
            match self.suites.get(suite).filter(|_| matches!(report.verdict, Verdict::Skipped | Verdict::Unclear)) {
                Some(run) if run.passed == Some(false) && !run.set_up.text.is_empty() => {
                    report = run.set_up.report(Verdict::Failed, "SetUpTestSuite failed", tracker);
                }
                Some(_) if global_failure && self.bad_start => {
                    report = self.environment.report(Verdict::Failed, "global set-up failed", tracker);
                }
                Some(SuiteRun { passed: Some(true), .. }) => report.verdict = Verdict::Skipped,
                None if report.verdict == Verdict::Skipped
                    && self.failed_suites.iter().any(|suite| name.split('.').next() == Some(suite)) =>
                {
                    (report.verdict, report.detail.cause) =
                        (Verdict::Failed, "its suite's set-up or tear-down failed".into());
                }
                _ => {}
            }
            self.give(ticket, suite, report, tracker);
        }
        // After a global skip or failure, no case starts, and the report calls them all passed.
        let nothing_ran = self.bad_start && self.passed.is_some() && self.suites.is_empty();
        for name in tracker.awaited() {
            let report = match verdicts.get(name) {
                _ if nothing_ran && global_failure => {
                    self.environment.report(Verdict::Failed, "global set-up failed", tracker)
                }
                _ if nothing_ran => self.environment.report(Verdict::Skipped, "", tracker),
                Some(&verdict)
                    if !self.streaming && (verdict != Verdict::Passed || !tracker.outside.mentions(": Skipped")) =>
                {
                    self.shared = true;
                    Messages::default().report(verdict, "", tracker)
                }
                _ => continue,
            };
            let ticket = tracker.claim(name);
            self.give(ticket, usize::MAX, report, tracker);
        }
    }

    fn report_failures_outside_cases(&self, tracker: &mut Tracker<'a>) {
        let complain = |what: String, messages: &Messages, tracker: &mut Tracker<'a>| {
            let output = tracker.store(messages.captured(tracker), true).filter(|_| self.shared);
            tracker.problem(
                format!("{what} failed{}{}", if messages.site.is_empty() { "" } else { " at " }, messages.site),
                output,
            );
        };
        for suite in self.suites.iter().filter(|suite| suite.passed == Some(false)) {
            if !suite.set_up.text.is_empty() {
                complain(format!("{}: SetUpTestSuite", suite.name), &suite.set_up, tracker);
            } else if !suite.tear_down.text.is_empty() || !suite.failed_any {
                complain(format!("{}: TearDownTestSuite", suite.name), &suite.tear_down, tracker);
            }
        }
        for suite in &self.failed_suites {
            complain(format!("{suite}: SetUpTestSuite or TearDownTestSuite"), &Messages::default(), tracker);
        }
        if self.passed == Some(false) && !self.environment.text.is_empty() {
            complain("global set-up or tear-down".into(), &self.environment, tracker);
        }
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

    fn finish(&mut self, ending: &Ending, folder: &Folder, tracker: &mut Tracker<'a>) -> Finish {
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
                && matches!(&case.stage, Stage::Ended { since, .. } if since.contains_str("[==========]"));
            if case.end.is_some() || complete || announced_end || self.open.len() > 1 {
                self.close_front(tracker);
                continue;
            }
            let Open { ticket, messages, mut output, stage, .. } = self.open.pop_front().expect("just seen");
            match stage {
                Stage::Ended { marker, since, .. } => output.write(&[marker, since].concat()),
                Stage::Unseen => {
                    self.shared = true;
                    output.write(&messages.text);
                }
                Stage::Printing => {}
            }
            tracker.charge(ticket, ending, output, messages.site);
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
                tracker.charge(ticket, ending, suite.set_up.captured(tracker), "SetUpTestSuite".into());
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
