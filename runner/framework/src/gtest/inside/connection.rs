//! What one program's event stream says.

use std::mem;

use super::Cases;
use crate::gtest::stream::{Event, Events, Messages, full_name};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Unfinished,
    Passed,
    /// It failed or skipped itself, in a suite that is not known to have passed.
    Unclear,
    Skipped,
}

/// One run of one case.
pub(super) struct Run {
    /// A position among the [`Cases`].
    pub case: usize,
    pub outcome: Outcome,
    pub milliseconds: u64,
    pub messages: Option<Box<Messages>>,
}

#[derive(Default)]
pub(super) struct Connection {
    pub runs: Vec<Run>,
    /// The child of a death test connects too, but never starts.
    pub has_started: bool,
    /// Its events are out of order, so a forked child has written some of them.
    pub is_forked: bool,
    /// Another program ran at the same time.
    pub had_company: bool,
    events: Events,
    has_ended: bool,
    suite: Option<Suite>,
    /// From global set-up and tear-down.
    environment: Messages,
    has_failure_outside_cases: bool,
}

struct Suite {
    name: String,
    /// The position of its first run.
    first_run: usize,
    /// From its set-up and tear-down.
    messages: Messages,
}

impl Connection {
    pub fn is_running(&self) -> bool {
        self.has_started && !self.has_ended
    }

    pub fn is_complete(&self) -> bool {
        self.has_ended && (self.is_forked || !self.has_failure_outside_cases)
    }

    pub fn feed(&mut self, bytes: &[u8], cases: &mut Cases) {
        let mut events = mem::take(&mut self.events);
        events.feed(bytes, |event| self.event(event, cases));
        self.events = events;
    }

    fn event(&mut self, event: Event, cases: &mut Cases) {
        let running = self
            .runs
            .last_mut()
            .filter(|run| run.outcome == Outcome::Unfinished);
        match (event, running, &mut self.suite) {
            (Event::ProgramStart, ..) => self.has_started = true,
            (Event::SuiteStart { name }, running, _) => {
                self.is_forked |= running.is_some();
                self.suite = Some(Suite {
                    name: name.into_owned(),
                    first_run: self.runs.len(),
                    messages: Messages::default(),
                });
            }
            (Event::CaseStart { name }, None, Some(suite)) => {
                let entry = cases.entry(full_name(&suite.name, &name));
                self.runs.push(Run {
                    case: entry.index(),
                    outcome: Outcome::Unfinished,
                    milliseconds: 0,
                    messages: None,
                });
                entry.or_default();
            }
            (Event::Message { fields }, Some(run), _) => {
                run.messages.get_or_insert_default().add(fields)
            }
            (Event::Message { fields }, None, Some(suite)) => suite.messages.add(fields),
            (Event::Message { fields }, None, None) => self.environment.add(fields),
            (
                Event::CaseEnd {
                    passed,
                    milliseconds,
                },
                Some(run),
                _,
            ) => {
                run.outcome = if passed {
                    Outcome::Passed
                } else {
                    Outcome::Unclear
                };
                run.milliseconds = milliseconds;
            }
            (Event::SuiteEnd { passed }, None, Some(_)) => self.end_suite(passed),
            (Event::ProgramEnd { passed }, ..) => {
                self.has_ended = true;
                self.has_failure_outside_cases |= !passed && !self.environment.text.is_empty();
            }
            _ => self.is_forked = true,
        }
    }

    fn end_suite(&mut self, passed: bool) {
        let Some(suite) = self.suite.take() else {
            return;
        };
        if !passed {
            self.has_failure_outside_cases |= !suite.messages.text.is_empty();
            return;
        }
        for run in &mut self.runs[suite.first_run..] {
            if run.outcome == Outcome::Unclear {
                run.outcome = Outcome::Skipped;
            }
        }
    }
}
