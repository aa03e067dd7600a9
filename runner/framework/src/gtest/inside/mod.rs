//! Watches the GoogleTest programs that a command starts: any number, one after another or at once.
//!
//! Nothing is known of their cases beforehand. Each program's event stream says what it ran, the
//! printed markers say who wrote what, and a case gets the worst that either says of it.

mod connection;
mod printed;

use std::{collections::BTreeMap, time::Duration};

use indexmap::IndexMap;
use rockrun_record::{Detail, Importance, Verdict};
use rockrun_sandbox::Ending;

use self::{
    connection::{Connection, Outcome},
    printed::{Marked, Printed},
};
use super::stream::Messages;
use crate::{Found, Report, Tracker};

/// All that is known of one case, however often it ran.
#[derive(Default)]
struct Case {
    marked: Option<Marked>,
    /// How many end markers say that it skipped itself.
    marked_skips: u32,
    /// How long it has waited for files.
    waited: Duration,
    /// The rest is filled in from the streams, once they have all ended.
    streamed: Vec<connection::Run>,
    /// How many programs ran it while another program was running.
    concurrent_runs: u32,
    /// Some program passed it each time that it ran it. Twins in one program share a name.
    has_passing_program: bool,
}

/// In the order in which they first started.
type Cases = IndexMap<String, Case>;

#[derive(Default)]
pub(crate) struct Watcher<'a> {
    cases: Cases,
    open: BTreeMap<usize, Connection>,
    closed: Vec<Connection>,
    printed: Printed<'a>,
}

/// What the programs came to.
pub(crate) struct Watched {
    pub cases: Vec<Found>,
    /// Some program was seen to start, even if it had no case to run.
    pub has_program: bool,
    /// Each program ran to its end, and nothing failed outside the cases.
    pub is_complete: bool,
    /// One of several ranks, or a forked child, failed a case.
    pub has_failed_rank: bool,
    /// The positions of the cases during which a checker printed something.
    pub with_findings: Vec<usize>,
}

impl<'a> Watcher<'a> {
    /// How many different cases have started.
    pub fn started(&self) -> usize {
        self.cases.len()
    }

    pub fn output(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        self.printed.feed(bytes, &mut self.cases, tracker);
    }

    pub fn connection(&mut self, number: usize, bytes: &[u8]) {
        self.open
            .entry(number)
            .or_default()
            .feed(bytes, &mut self.cases);
        let running = self.open.values().filter(|other| other.is_running());
        let has_company = running.count() > usize::from(self.open[&number].is_running());
        if has_company {
            for (&other, connection) in &mut self.open {
                connection.had_company |= other == number || connection.is_running();
            }
        }
    }

    pub fn pause(&mut self, waited: Duration) {
        let mut running = self
            .open
            .values()
            .filter_map(|connection| connection.runs.last());
        if let Some(run) = running.rfind(|run| run.outcome == Outcome::Unfinished) {
            self.cases[run.case].waited += waited;
        }
    }

    pub fn connection_closed(&mut self, number: usize) {
        self.closed.extend(self.open.remove(&number));
    }

    /// `reported` gives a case's verdict in gtest's own report, where there is one.
    pub fn finish(
        mut self,
        ending: &Ending,
        reported: impl Fn(&str) -> Option<Verdict>,
        tracker: &mut Tracker<'a>,
    ) -> Watched {
        self.printed.finish(&mut self.cases, tracker);
        let has_markers = self.cases.values().any(|case| case.marked.is_some());
        let mut connections = self.closed;
        connections.extend(self.open.into_values());
        connections.retain(|connection| connection.has_started);
        let has_fork = connections.iter().any(|connection| connection.is_forked);
        let mut watched = Watched {
            cases: Vec::new(),
            has_program: !connections.is_empty(),
            is_complete: connections.iter().all(Connection::is_complete),
            has_failed_rank: false,
            with_findings: Vec::new(),
        };
        for connection in connections {
            let mut always_passed = BTreeMap::new();
            for mut run in connection.runs {
                if connection.is_forked && has_markers {
                    // The stream does not say which process an end belongs to, and markers do.
                    run.outcome = Outcome::Passed;
                }
                *always_passed.entry(run.case).or_insert(true) &= run.outcome == Outcome::Passed;
                self.cases[run.case].streamed.push(run);
            }
            for (case, passed) in always_passed {
                let case = &mut self.cases[case];
                case.concurrent_runs += u32::from(connection.had_company);
                case.has_passing_program |= passed;
            }
        }
        for (name, mut case) in self.cases {
            if watched.has_program && case.streamed.is_empty() {
                // Some test printed these markers itself.
                continue;
            }
            let verdict = case.verdict(reported(&name));
            watched.is_complete &= verdict != Verdict::Crashed;
            watched.has_failed_rank |= verdict == Verdict::Failed && (has_fork || case.has_ranks());
            if case
                .marked
                .as_ref()
                .is_some_and(|marked| marked.has_finding)
            {
                watched.with_findings.push(watched.cases.len());
            }
            let report = case.report(verdict, ending, tracker);
            watched.cases.push(Found { name, report });
        }
        watched
    }
}

impl Case {
    fn runs_with(&self, outcome: Outcome) -> u32 {
        self.streamed
            .iter()
            .filter(|run| run.outcome == outcome)
            .count() as u32
    }

    /// Whether its runs are those of ranks, and not a driver's tries. Short runs at the same time
    /// may be read one after the other, so runs that disagree are ranks unless they look like a
    /// printed failure and then a retry that passes.
    fn has_ranks(&self) -> bool {
        let failure_was_printed = self
            .marked
            .as_ref()
            .is_some_and(|marked| marked.verdict == Verdict::Failed);
        let passed_at_last = self
            .streamed
            .last()
            .is_some_and(|run| run.outcome == Outcome::Passed);
        let is_retry = failure_was_printed && passed_at_last;
        self.concurrent_runs > 1 || (self.has_passing_program && !is_retry)
    }

    fn verdict(&self, reported: Option<Verdict>) -> Verdict {
        let marked = self.marked.as_ref().map(|marked| marked.verdict);
        if self.streamed.is_empty() {
            return match (marked, reported) {
                // A quiet printer may leave out the end markers of cases that pass.
                (Some(Verdict::Crashed) | None, Some(reported)) => reported,
                (marked, _) => marked.unwrap_or(Verdict::Crashed),
            };
        }
        let unclear = self.runs_with(Outcome::Unclear);
        let is_reported_skip = self.streamed.len() == 1 && reported == Some(Verdict::Skipped);
        if self.runs_with(Outcome::Unfinished) > 0 {
            Verdict::Crashed
        } else if marked == Some(Verdict::Failed)
            || (unclear > self.marked_skips && !is_reported_skip)
        {
            Verdict::Failed
        } else if self.runs_with(Outcome::Passed) > self.marked_skips {
            Verdict::Passed
        } else {
            Verdict::Skipped
        }
    }

    fn report(&mut self, mut verdict: Verdict, ending: &Ending, tracker: &mut Tracker) -> Report {
        let streamed_times = self.streamed.iter().map(|run| run.milliseconds);
        let marked_time = self.marked.as_ref().map(|marked| marked.milliseconds);
        let milliseconds = streamed_times.chain(marked_time).max().unwrap_or(0);
        let messages: Option<&Messages> =
            self.streamed.iter().find_map(|run| run.messages.as_deref());
        let mut detail = Detail::default();
        match self.marked.take() {
            Some(marked) if marked.verdict == verdict || messages.is_none() => {
                detail.output = marked.output;
            }
            // The rank that failed is not one that prints.
            _ => {
                let captured = messages.map(|messages| messages.captured(tracker));
                detail.output =
                    captured.and_then(|text| tracker.store(text, Importance::from(verdict)));
            }
        }
        if let Some(messages) = messages
            && verdict.is_bad()
        {
            detail.site = messages.site.clone();
        }
        if verdict == Verdict::Crashed {
            if let Ending::TimedOut(why) = ending {
                verdict = Verdict::TimedOut;
                detail.cause = why.clone();
            } else {
                detail.cause = "its program ended in the middle of the case".into();
            }
        }
        Report {
            verdict,
            duration: Duration::from_millis(milliseconds).saturating_sub(self.waited),
            detail,
        }
    }
}
