//! Follows the cases and suites that gtest's event stream announces.

use super::{Follow, StreamedEnd, SuiteRun};
use crate::{
    Disobedience, Tracker,
    gtest::stream::{Event, full_name},
};

impl<'a> Follow<'a> {
    pub(super) fn event(&mut self, event: Event, tracker: &mut Tracker<'a>) {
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
            (Event::ProgramStart, ..) => {}
            (Event::CaseStart { name }, None, Some(suite)) => {
                suite.started_any = true;
                let name = full_name(&suite.name, &name);
                self.begin(name, tracker);
            }
            (
                Event::CaseEnd {
                    passed,
                    milliseconds,
                },
                Some(case),
                _,
            ) => {
                case.end = Some(StreamedEnd {
                    passed,
                    milliseconds,
                });
                tracker.restart_clock(None);
            }
            (Event::Message { fields }, Some(case), _) => case.messages.add(fields),
            (Event::Message { fields }, None, Some(suite)) if suite.started_any => {
                suite.tear_down.add(fields)
            }
            (Event::Message { fields }, None, Some(suite)) => suite.set_up.add(fields),
            (Event::Message { fields }, None, None) => {
                self.environment.add(fields);
                self.bad_start |= self.suites.is_empty() && !self.environment.text.is_empty();
            }
            (Event::SuiteStart { name }, None, _) => {
                self.suites.push(SuiteRun {
                    name: name.into_owned(),
                    ..SuiteRun::default()
                });
                tracker.restart_clock(None);
            }
            (Event::SuiteEnd { passed }, None, Some(suite)) => {
                suite.passed = Some(passed);
                self.suite_ended = true;
            }
            (Event::ProgramEnd { passed }, None, _) => self.passed = Some(passed),
            // One process never sends events in any other order.
            _ => tracker.disobeyed(Disobedience::Forked),
        }
    }
}
