//! Gives cases their verdicts, and reports what failed around them.

use std::{mem, time::Duration};

use bstr::ByteSlice;
use foldhash::HashMap;
use rockrun_record::{Detail, Importance, Verdict, WHERE};

use super::{super::marker, Follow, Held, Messages, Open, OutputState, SuiteRun};
use crate::framework::{Report, Ticket, Tracker};

/// Longer parameters are a dump of bytes, and no help.
const MAX_PARAMETERS: usize = 300;

impl<'a> Follow<'a> {
    /// Gives the oldest open case its verdict, or holds it until more is known.
    pub(super) fn close_front(&mut self, tracker: &mut Tracker<'a>) {
        let Some(Open { ticket, name, suite, end, messages, mut output, state, .. }) = self.open.pop_front() else {
            return;
        };
        let mut cause = String::new();
        let marked = match state {
            OutputState::Ended { verdict, milliseconds, marker, since } => {
                let parameters = marker::find(&marker)
                    .and_then(|marker| marker.parameters)
                    .filter(|text| text.len() <= MAX_PARAMETERS);
                cause.extend(parameters.map(|text| format!("{WHERE}{}", text.as_bstr())));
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
        let detail = Detail { cause, site: messages.site, output: tracker.store(output, verdict.into()) };
        let report = Report { verdict, duration: Duration::from_millis(milliseconds), detail };
        if end.is_some() && matches!(verdict, Verdict::Passed | Verdict::Failed) {
            self.give(ticket, suite, report, tracker);
        } else {
            self.held.push(Held { ticket, name, suite, report });
        }
    }

    pub(super) fn give(&mut self, ticket: Ticket, suite: usize, mut report: Report, tracker: &mut Tracker<'a>) {
        match self.suites.get_mut(suite).filter(|_| report.verdict.is_bad()) {
            Some(suite) => suite.failed_any = true,
            None if !report.verdict.is_bad() => report.detail.site.clear(),
            None => {}
        }
        tracker.end(ticket, report);
    }

    /// Settles held cases by gtest's report, and picks up those that only the report knows of.
    pub(super) fn settle(&mut self, reported: Option<Vec<(String, Option<Verdict>)>>, tracker: &mut Tracker<'a>) {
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

    pub(super) fn report_failures_outside_cases(&self, tracker: &mut Tracker<'a>) {
        let complain = |what: String, messages: &Messages, tracker: &mut Tracker<'a>| {
            let output = tracker.store(messages.captured(tracker), Importance::Failure).filter(|_| self.shared);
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
