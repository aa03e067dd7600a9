//! A plain command: one process, one case, judged as CTest would.

use std::time::Instant;

use rockrun_bundler::{Suite, cmake_regex};
use rockrun_record::{Capture, CaseFlags, Detail, Launch, Verdict};
use rockrun_sandbox::{Ending, ProcessFolder};

use super::{Finish, Follower, Framework, ListError, Lister, Listing, Member, Report, Ticket, Tracker};

/// Expressions are searched in windows of this size, which overlap by half.
const WINDOW: usize = 16 << 20;

pub(super) struct Command;

impl Framework for Command {
    fn prepare(&self, _: &mut Launch, _: u64) {}

    fn list(&self, suite: &Suite, _: Launch, _: &mut dyn Lister) -> Result<Listing, ListError> {
        let mut listing = Listing::default();
        listing.push(suite.case_name(), Vec::new(), CaseFlags::default());
        Ok(listing)
    }

    fn select(&self, _: &mut Launch, _: &[Member], _: &Listing) {}

    fn follower<'a>(&self, suite: &'a Suite) -> Box<dyn Follower<'a> + 'a> {
        let judge = &suite.judge;
        let restart = judge.timeout_after_match.as_ref().map_or(&[][..], |(_, expressions)| expressions);
        let searches =
            [&judge.pass[..], &judge.fail, &judge.skip, restart].map(|expressions| Search { expressions, found: None });
        Box::new(Follow { suite, running: None, searches, window: Vec::new(), slid: false })
    }
}

struct Search<'a> {
    expressions: &'a [String],
    found: Option<&'a str>,
}

struct Follow<'a> {
    suite: &'a Suite,
    running: Option<(Ticket, Capture<'a>, Instant)>,
    /// For passing, failing, skipping, and restarting the clock.
    searches: [Search<'a>; 4],
    window: Vec<u8>,
    slid: bool,
}

impl Search<'_> {
    /// `^` and `$` match only at the true ends of the output.
    fn look(&mut self, window: &[u8], slid: bool, at_end: bool) {
        let matches = |expression: &&String| {
            let regex = cmake_regex(expression).ok();
            regex
                .and_then(|regex| {
                    regex
                        .find_at(window, usize::from(slid))
                        .filter(|found| at_end || found.end() < window.len() || !expression.contains('$'))
                })
                .is_some()
        };
        self.found = self.found.or_else(|| self.expressions.iter().find(matches).map(String::as_str));
    }
}

impl<'a> Follow<'a> {
    fn running(&mut self, tracker: &mut Tracker<'a>) -> &mut (Ticket, Capture<'a>, Instant) {
        self.running.get_or_insert_with(|| (tracker.claim(tracker.members[0].name), tracker.capture(), Instant::now()))
    }

    fn judge(&self, code: i32) -> (Verdict, String) {
        let (judge, [pass, fail, skip, _]) = (&self.suite.judge, &self.searches);
        let failure = match (fail.found, pass.found) {
            _ if judge.skip_code == Some(code) || skip.found.is_some() => return (Verdict::Skipped, String::new()),
            (Some(expression), _) => Some(format!("its output matches {expression:?}")),
            (_, None) if !judge.pass.is_empty() => {
                Some(format!("its output does not match {:?}", judge.pass.join("|")))
            }
            (_, None) if code != 0 => Some(Ending::Exit(code).to_string()),
            _ => None,
        };
        match (failure, judge.will_fail) {
            (Some(cause), false) => (Verdict::Failed, cause),
            (None, true) => (Verdict::Failed, "it should have failed".into()),
            _ => (Verdict::Passed, String::new()),
        }
    }
}

impl<'a> Follower<'a> for Follow<'a> {
    fn output(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>) {
        self.running(tracker).1.write(bytes);
        if self.searches.iter().all(|search| search.expressions.is_empty()) {
            return;
        }
        self.window.extend(bytes);
        if let (Some((limit, _)), None) = (&self.suite.judge.timeout_after_match, self.searches[3].found) {
            self.searches[3].look(&self.window, self.slid, false);
            if self.searches[3].found.is_some() {
                tracker.restart_clock(Some(*limit));
            }
        }
        if self.window.len() > WINDOW {
            self.searches.iter_mut().for_each(|search| search.look(&self.window, self.slid, false));
            self.window.drain(..WINDOW / 2);
            self.slid = true;
        }
    }

    fn caught_up(&mut self, tracker: &mut Tracker<'a>) {
        self.running(tracker);
    }

    fn finish(&mut self, ending: &Ending, _: &ProcessFolder, tracker: &mut Tracker<'a>) -> Finish {
        self.running(tracker);
        let (ticket, output, began) = self.running.take().expect("just made");
        if let Ending::Exit(code) = *ending {
            self.searches.iter_mut().for_each(|search| search.look(&self.window, self.slid, true));
            let (verdict, cause) = self.judge(code);
            let detail = Detail { cause, site: String::new(), output: tracker.store(output, verdict.into()) };
            tracker.end(ticket, Report { verdict, duration: began.elapsed(), detail });
        } else {
            tracker.blame_ending(ticket, ending, output, String::new());
        }
        Finish { clean: true, shared: false }
    }
}
