//! A plain command: one process, judged as CTest would. It is one case, unless others come to light
//! inside it.

use std::time::{Duration, Instant};

use rockrun_bundler::{Suite, cmake_regex};
use rockrun_pins::Marker;
use rockrun_record::{Capture, CaseFlags, Detail, Launch, Verdict};
use rockrun_sandbox::{Ending, ProcessFolder};

use super::{
    Disobedience, Finish, Follower, Framework, ListError, Lister, Listing, Member, Report, Ticket,
    Tracker,
    gtest::{Gtest, NO_CONNECTION, Watcher},
    opening,
};

/// Expressions are searched in windows of this size, which overlap by half.
const WINDOW: usize = 16 << 20;

pub(super) enum Command {
    Plain,
    /// It is known to start a GoogleTest program.
    Wrapper,
}

impl Framework for Command {
    fn prepare(&self, _: &mut Launch, _: u64) {}

    fn list(&self, suite: &Suite, _: Launch, _: &mut dyn Lister) -> Result<Listing, ListError> {
        let mut listing = Listing::default();
        listing.push(suite.case_name(), Vec::new(), CaseFlags::default());
        Ok(listing)
    }

    fn select(&self, _: &mut Launch, _: &[Member], _: &Listing) {}

    fn ask_for_reports(&self, suite: &Suite, launch: &mut Launch, _: &[Member]) {
        if opening::may_open(suite) {
            opening::ask_for_reports(launch);
        }
    }

    fn follower<'a>(&self, suite: &'a Suite, _: &[Member]) -> Box<dyn Follower<'a> + 'a> {
        let watcher = opening::may_open(suite).then(Watcher::default);
        Box::new(Follow::new(suite, watcher))
    }

    fn max_batch(&self) -> usize {
        1
    }

    /// With these, what a case inside it draws does not depend on the shard.
    fn markers(&self) -> &'static [Marker] {
        match self {
            Self::Plain => &[],
            Self::Wrapper => Gtest.markers(),
        }
    }
}

/// The latest part of the output.
#[derive(Default)]
struct Window {
    bytes: Vec<u8>,
    /// Earlier output has been dropped.
    has_slid: bool,
    /// No more output will come.
    is_last: bool,
}

impl Window {
    /// `^` and `$` match only at the true ends of the output.
    fn matches(&self, expression: &str) -> bool {
        let Ok(regex) = cmake_regex(expression) else {
            return false;
        };
        let start = if self.has_slid { 1 } else { 0 };
        let Some(found) = regex.find_at(&self.bytes, start) else {
            return false;
        };
        self.is_last || found.end() < self.bytes.len() || !expression.contains('$')
    }
}

/// Looks for the first of some expressions that the output matches.
struct Search<'a> {
    expressions: &'a [String],
    found: Option<&'a str>,
}

impl<'a> Search<'a> {
    fn new(expressions: &'a [String]) -> Self {
        Self {
            expressions,
            found: None,
        }
    }

    fn look(&mut self, window: &Window) {
        if self.found.is_none() {
            self.found = self
                .expressions
                .iter()
                .map(String::as_str)
                .find(|expression| window.matches(expression));
        }
    }
}

struct Running<'a> {
    ticket: Ticket,
    output: Capture<'a>,
    began: Instant,
}

pub(super) struct Follow<'a> {
    suite: &'a Suite,
    /// Looks for cases inside the command.
    watcher: Option<Watcher<'a>>,
    /// How many of those have been given the time limit anew.
    timed_cases: usize,
    running: Option<Running<'a>>,
    pass: Search<'a>,
    fail: Search<'a>,
    skip: Search<'a>,
    /// A match restarts the clock, with the limit of `TIMEOUT_AFTER_MATCH`.
    restart: Search<'a>,
    window: Window,
}

impl<'a> Follow<'a> {
    pub fn new(suite: &'a Suite, watcher: Option<Watcher<'a>>) -> Self {
        let judge = &suite.judge;
        let restart = judge
            .timeout_after_match
            .as_ref()
            .map_or(&[][..], |(_, expressions)| expressions);
        Self {
            suite,
            watcher,
            timed_cases: 0,
            running: None,
            pass: Search::new(&judge.pass),
            fail: Search::new(&judge.fail),
            skip: Search::new(&judge.skip),
            restart: Search::new(restart),
            window: Window::default(),
        }
    }

    /// The one case, which starts when it is first asked for.
    fn running(&mut self, tracker: &mut Tracker<'a>) -> &mut Running<'a> {
        self.running.get_or_insert_with(|| Running {
            ticket: tracker.claim(tracker.members[0].name),
            output: tracker.capture(),
            began: Instant::now(),
        })
    }

    fn has_expressions(&self) -> bool {
        [&self.pass, &self.fail, &self.skip, &self.restart]
            .iter()
            .any(|search| !search.expressions.is_empty())
    }

    fn search_window(&mut self) {
        for search in [
            &mut self.pass,
            &mut self.fail,
            &mut self.skip,
            &mut self.restart,
        ] {
            search.look(&self.window);
        }
    }

    /// Why the command failed, if it did, before `WILL_FAIL` is applied.
    fn failure(&self, code: i32) -> Option<String> {
        if let Some(expression) = self.fail.found {
            Some(format!("its output matches {expression:?}"))
        } else if self.pass.found.is_some() {
            None
        } else if !self.pass.expressions.is_empty() {
            Some(format!(
                "its output does not match {:?}",
                self.pass.expressions.join("|")
            ))
        } else if code != 0 {
            Some(Ending::Exit(code).to_string())
        } else {
            None
        }
    }

    fn judge(&self, code: i32) -> (Verdict, String) {
        let judge = &self.suite.judge;
        if judge.skip_code == Some(code) || self.skip.found.is_some() {
            return (Verdict::Skipped, String::new());
        }
        match self.failure(code) {
            Some(cause) if !judge.will_fail => (Verdict::Failed, cause),
            None if judge.will_fail => (Verdict::Failed, "it should have failed".into()),
            _ => (Verdict::Passed, String::new()),
        }
    }
}

impl<'a> Follower<'a> for Follow<'a> {
    fn output(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        self.running(tracker).output.write(bytes);
        if let Some(watcher) = &mut self.watcher {
            watcher.output(bytes, tracker);
        }
        if !self.has_expressions() {
            return;
        }
        self.window.bytes.extend(bytes);
        if let Some((limit, _)) = &self.suite.judge.timeout_after_match
            && self.restart.found.is_none()
        {
            self.restart.look(&self.window);
            if self.restart.found.is_some() {
                tracker.restart_clock(Some(*limit));
            }
        }
        if self.window.bytes.len() > WINDOW {
            self.search_window();
            self.window.bytes.drain(..WINDOW / 2);
            self.window.has_slid = true;
        }
    }

    fn connection(&mut self, number: usize, bytes: &[u8], _: &mut Tracker<'a>) {
        if let Some(watcher) = &mut self.watcher {
            watcher.connection(number, bytes);
        }
    }

    fn connection_closed(&mut self, number: usize) {
        if let Some(watcher) = &mut self.watcher {
            watcher.connection_closed(number);
        }
    }

    fn pause(&mut self, waited: Duration) {
        if let Some(watcher) = &mut self.watcher {
            watcher.pause(waited);
        }
    }

    fn caught_up(&mut self, tracker: &mut Tracker<'a>) {
        self.running(tracker);
        // As in a batch, the limit is on each case and not on their sum.
        let started = self.watcher.as_ref().map_or(0, Watcher::started);
        if started > self.timed_cases && self.restart.found.is_none() {
            self.timed_cases = started;
            tracker.restart_clock(Some(tracker.members[0].timeout));
        }
    }

    fn finish(
        &mut self,
        ending: &Ending,
        folder: &ProcessFolder,
        tracker: &mut Tracker<'a>,
    ) -> Finish {
        self.running(tracker);
        let Running {
            ticket,
            output,
            began,
        } = self.running.take().expect("just made");
        let mut judged = None;
        if let Ending::Exit(code) = *ending {
            self.window.is_last = true;
            self.search_window();
            judged = Some(self.judge(code));
        }
        if let Some(watcher) = self.watcher.take() {
            if output.mentions(NO_CONNECTION) {
                tracker.disobeyed(Disobedience::NoChannel);
            }
            let verdict = judged
                .as_ref()
                .map_or(Verdict::Crashed, |(verdict, _)| *verdict);
            opening::open(self.suite, watcher, verdict, ending, folder, tracker);
        }
        if let Some((verdict, cause)) = judged {
            let output = tracker.store(output, verdict.into());
            let detail = Detail {
                cause,
                site: String::new(),
                output,
            };
            tracker.end(
                ticket,
                Report {
                    verdict,
                    duration: began.elapsed(),
                    detail,
                },
            );
        } else {
            tracker.blame_ending(ticket, ending, output, String::new());
        }
        Finish {
            clean: true,
            complete: true,
            shared: false,
        }
    }
}
