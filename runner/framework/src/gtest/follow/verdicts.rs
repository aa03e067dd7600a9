//! Gives cases their verdicts, and reports what failed around them.

use std::{mem, time::Duration};

use bstr::ByteSlice;
use foldhash::HashMap;
use rockrun_record::{Detail, Importance, Verdict, WHERE};

use super::{Follow, Held, Open, OutputState};
use crate::gtest::{marker, stream::Messages};
use crate::{Report, Ticket, Tracker};

/// Longer parameters are a dump of bytes, and no help.
const MAX_PARAMETERS: usize = 300;

/// The verdict of each case that ran, by gtest's report.
fn verdicts_by_name(reported: &[(String, Option<Verdict>)]) -> HashMap<&str, Verdict> {
    let mut verdicts = HashMap::<&str, Verdict>::default();
    for (name, verdict) in reported {
        let Some(verdict) = *verdict else { continue };
        // Twins share a name, and neither may hide the other's failure.
        let known = verdicts.entry(name).or_insert(verdict);
        if !known.is_bad() {
            *known = verdict;
        }
    }
    verdicts
}

impl<'a> Follow<'a> {
    /// Gives the oldest open case its verdict, or holds it until more is known.
    pub(super) fn close_front(&mut self, tracker: &mut Tracker<'a>) {
        let Some(Open {
            ticket,
            name,
            suite,
            end,
            messages,
            mut output,
            state,
            ..
        }) = self.open.pop_front()
        else {
            return;
        };
        let mut cause = String::new();
        let marked = match state {
            OutputState::Ended {
                verdict,
                milliseconds,
                marker,
                since,
            } => {
                if let Some(parameters) = marker::find(&marker).and_then(|marker| marker.parameters)
                    && parameters.len() <= MAX_PARAMETERS
                {
                    cause = format!("{WHERE}{}", parameters.as_bstr());
                }
                for line in since.lines_with_terminator() {
                    self.outside(line, tracker);
                }
                Some((verdict, milliseconds))
            }
            _ => {
                self.shared = true;
                output.write(&messages.text);
                None
            }
        };
        let (verdict, milliseconds) = match end {
            Some(end) if end.passed => (Verdict::Passed, end.milliseconds),
            Some(end) => (
                marked.map_or(Verdict::Unclear, |(verdict, _)| verdict),
                end.milliseconds,
            ),
            None => marked.unwrap_or((Verdict::Unclear, 0)),
        };
        let detail = Detail {
            cause,
            site: messages.site,
            output: tracker.store(output, verdict.into()),
        };
        let report = Report {
            verdict,
            duration: Duration::from_millis(milliseconds),
            detail,
        };
        if end.is_some() && matches!(verdict, Verdict::Passed | Verdict::Failed) {
            self.give(ticket, suite, report, tracker);
        } else {
            self.held.push(Held {
                ticket,
                name,
                suite,
                report,
            });
        }
    }

    fn give(
        &mut self,
        ticket: Ticket,
        suite: Option<usize>,
        mut report: Report,
        tracker: &mut Tracker<'a>,
    ) {
        if !report.verdict.is_bad() {
            report.detail.site.clear();
        } else if let Some(suite) = suite {
            self.suites[suite].failed_any = true;
        }
        tracker.end(ticket, report);
    }

    /// Settles the held cases of suites that passed, in which whatever did not pass was skipped.
    pub(super) fn release_skipped(&mut self, tracker: &mut Tracker<'a>) {
        if self.bad_start {
            return;
        }
        let suite_passed = |held: &mut Held| {
            held.suite
                .is_some_and(|suite| self.suites[suite].passed == Some(true))
        };
        let skipped: Vec<Held> = self.held.extract_if(.., suite_passed).collect();
        for Held {
            ticket,
            suite,
            report,
            ..
        } in skipped
        {
            self.give(
                ticket,
                suite,
                Report {
                    verdict: Verdict::Skipped,
                    ..report
                },
                tracker,
            );
        }
    }

    /// Whether global set-up or tear-down failed.
    fn has_global_failure(&self) -> bool {
        self.passed == Some(false) && !self.environment.text.is_empty()
    }

    /// Settles held cases by gtest's report, and picks up those that only the report knows of.
    pub(super) fn settle(
        &mut self,
        reported: Option<Vec<(String, Option<Verdict>)>>,
        tracker: &mut Tracker<'a>,
    ) {
        let verdicts = verdicts_by_name(reported.as_deref().unwrap_or_default());
        for mut held in mem::take(&mut self.held) {
            if let Some(&verdict) = verdicts.get(held.name.as_str()) {
                held.report.verdict = verdict;
            }
            if matches!(held.report.verdict, Verdict::Skipped | Verdict::Unclear) {
                self.judge_by_set_up(&mut held, tracker);
            }
            self.give(held.ticket, held.suite, held.report, tracker);
        }
        self.settle_unstarted(&verdicts, tracker);
    }

    /// Corrects a skipped or unclear case by what happened around it, since gtest shows the cases
    /// after a failed set-up as skipped.
    fn judge_by_set_up(&self, held: &mut Held, tracker: &mut Tracker<'a>) {
        let Some(suite) = held.suite else {
            // Without the stream, only the printed summary says which suites failed.
            let suite_failed = || {
                self.failed_suites
                    .iter()
                    .any(|suite| held.name.split('.').next() == Some(suite))
            };
            if held.report.verdict == Verdict::Skipped && suite_failed() {
                held.report.verdict = Verdict::Failed;
                held.report.detail.cause = "its suite's set-up or tear-down failed".into();
            }
            return;
        };
        let suite = &self.suites[suite];
        if suite.passed == Some(false) && !suite.set_up.text.is_empty() {
            held.report = suite
                .set_up
                .report(Verdict::Failed, "SetUpTestSuite failed", tracker);
        } else if self.has_global_failure() && self.bad_start {
            held.report = self
                .environment
                .report(Verdict::Failed, "global set-up failed", tracker);
        } else if suite.passed == Some(true) {
            held.report.verdict = Verdict::Skipped;
        }
    }

    /// Gives a verdict, where one is known, to each case that was never seen to start.
    fn settle_unstarted(&mut self, verdicts: &HashMap<&str, Verdict>, tracker: &mut Tracker<'a>) {
        // After a global skip or failure, no case starts, and the report calls them all passed.
        let nothing_ran = self.bad_start && self.passed.is_some() && self.suites.is_empty();
        for name in tracker.awaited() {
            let report = if nothing_ran && self.has_global_failure() {
                self.environment
                    .report(Verdict::Failed, "global set-up failed", tracker)
            } else if nothing_ran {
                self.environment.report(Verdict::Skipped, "", tracker)
            } else if !self.streaming
                && let Some(&verdict) = verdicts.get(name)
                && (verdict != Verdict::Passed || !tracker.outside.mentions(": Skipped"))
            {
                self.shared = true;
                Messages::default().report(verdict, "", tracker)
            } else {
                continue;
            };
            let ticket = tracker.claim(name);
            self.give(ticket, None, report, tracker);
        }
    }

    pub(super) fn report_failures_outside_cases(&self, tracker: &mut Tracker<'a>) {
        for suite in self
            .suites
            .iter()
            .filter(|suite| suite.passed == Some(false))
        {
            if !suite.set_up.text.is_empty() {
                self.report_failure(
                    &format!("{}: SetUpTestSuite", suite.name),
                    &suite.set_up,
                    tracker,
                );
            } else if !suite.tear_down.text.is_empty() || !suite.failed_any {
                self.report_failure(
                    &format!("{}: TearDownTestSuite", suite.name),
                    &suite.tear_down,
                    tracker,
                );
            }
        }
        for suite in &self.failed_suites {
            self.report_failure(
                &format!("{suite}: SetUpTestSuite or TearDownTestSuite"),
                &Messages::default(),
                tracker,
            );
        }
        if self.has_global_failure() {
            self.report_failure("global set-up or tear-down", &self.environment, tracker);
        }
    }

    fn report_failure(&self, what: &str, messages: &Messages, tracker: &mut Tracker<'a>) {
        let stored = tracker.store(messages.captured(tracker), Importance::Failure);
        // Where markers divided the output, what was printed outside the cases has these messages
        // already.
        let output = if self.shared { stored } else { None };
        let message = if messages.site.is_empty() {
            format!("{what} failed")
        } else {
            format!("{what} failed at {}", messages.site)
        };
        tracker.problem(message, output);
    }
}
