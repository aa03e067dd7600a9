//! Test frameworks. Each can list a suite's cases, ask for some of them, and follow a process that
//! runs those.

use rockrun_pins::Marker;
mod catch2;
mod command;
mod disobedience;
mod faulthandler;
#[cfg(test)]
mod fuzz;
mod gtest;
mod judged;
mod junit;
mod lines;
mod listing;
mod opening;
pub mod prefix;
mod pytest;
mod tracker;
mod xml;

use std::io;
use std::time::Duration;

use rockrun_bundler::{Entry, Filter, Judge, Kind, Suite};
use rockrun_record::{CaseFlags, Channel, Launch};
use rockrun_sandbox::{Ending, PORT, ProcessFolder, Stack};

pub use self::{
    disobedience::Disobedience,
    listing::{Listed, Listing},
    pytest::MARK,
    tracker::{Closed, Found, Inside, Member, Report, Ticket, Tracker},
};

/// The name of a [`Channel::Fifo`](rockrun_record::Channel::Fifo) in a process's folder.
pub const FIFO: &str = "channel";

/// A framework's closing report costs more than an empty case does. A larger batch than this may go
/// without, and the few cases that only the report could have settled are run again.
pub const MAX_REPORTED: usize = 20_000;

pub trait Framework: Sync {
    /// Adjusts what every process of the suite starts with.
    fn prepare(&self, launch: &mut Launch, seed: u64);

    /// Finds the suite's cases, by as many processes as that takes.
    fn list(
        &self,
        suite: &Suite,
        launch: Launch,
        lister: &mut dyn Lister,
    ) -> Result<Listing, ListError>;

    /// Makes `launch` run these cases and no others. There is at least one.
    fn select(&self, launch: &mut Launch, cases: &[Member], listed: &Listing);

    /// Selects as [`select`](Self::select) does, where the cases are just those that the binary
    /// runs unasked.
    fn select_all(&self, launch: &mut Launch, cases: &[Member], listed: &Listing) {
        self.select(launch, cases, listed);
    }

    /// Makes `launch` run what CTest would run for an entry with this filter, less the `excluded`
    /// cases as far as the framework can be told.
    fn select_entry(&self, _launch: &mut Launch, _filter: &Filter, _excluded: &[&str]) {}

    /// If `launch` selects in a way that a program may not heed, the size of a batch that can do
    /// without.
    fn plainer_batch(&self, _launch: &Launch, _cases: &[Member]) -> Option<usize> {
        None
    }

    /// Makes `launch` report in the way that the follower reads.
    fn ask_for_reports(&self, _suite: &Suite, _launch: &mut Launch, _cases: &[Member]) {}

    fn follower<'a>(&self, suite: &'a Suite, cases: &[Member]) -> Box<dyn Follower<'a> + 'a>;

    /// Cases with the same fixture share set-up, and are kept together when that costs little.
    fn fixture<'n>(&self, name: &'n str) -> &'n str {
        name
    }

    /// The seconds that each of these cases adds to every other in its process.
    fn cost_per_pair(&self, _cases: &[Member], _listed: &Listing) -> f64 {
        0.0
    }

    fn max_batch(&self) -> usize {
        usize::MAX
    }

    /// What a process writes just before each case starts, from where its randomness follows that
    /// case's name.
    fn markers(&self) -> &'static [Marker] {
        &[]
    }

    /// The signal at which a process writes its interpreter's stacks and dies, if it can.
    fn stack_signal(&self) -> Option<i32> {
        None
    }

    /// The interpreter's stacks, if the process wrote them as it died.
    fn interpreter_stacks(&self, _folder: &ProcessFolder) -> Vec<Stack> {
        Vec::new()
    }

    /// Reads the filters of a suite's entries.
    fn coverage(&self, entries: &[Entry]) -> Box<dyn Coverage> {
        Box::new(Unfiltered {
            entries: entries.len(),
        })
    }

    /// Whether a filter is no more than the name of one case.
    fn names_one_case(&self, _filter: &Filter) -> bool {
        false
    }

    /// Whether its cases have tags, which count as labels.
    fn has_tags(&self) -> bool {
        false
    }

    /// Whether the program succeeds when its filter matches none of the listed cases.
    fn passes_with_no_case(&self, _suite: &Suite, _listed: &Listing) -> bool {
        false
    }

    /// The reason for leaving out the cases that are listed as disabled. `None` if this suite runs
    /// them.
    fn why_disabled(&self, _suite: &Suite) -> Option<&'static str> {
        None
    }

    /// Whether [`select`](Self::select) looks at these cases. If not, they need not be kept in
    /// memory.
    fn selects_with_listing(&self, _listed: &Listing) -> bool {
        false
    }

    /// Whether asking for one case also runs the other, for lack of a way to tell their names
    /// apart.
    fn also_selects(&self, asked: &str, other: &str) -> bool {
        asked == other
    }
}

pub fn of(suite: &Suite) -> &'static dyn Framework {
    let is_judged = suite.judge != Judge::default();
    match suite.kind {
        Kind::Gtest if is_judged => &judged::Judged(gtest::Gtest),
        Kind::Catch2 if is_judged => &judged::Judged(catch2::Catch2),
        Kind::Gtest => &gtest::Gtest,
        Kind::Catch2 => &catch2::Catch2,
        Kind::Pytest => &pytest::Pytest,
        Kind::Command if suite.wraps_cases => &command::Command::Wrapper,
        Kind::Command => &command::Command::Plain,
    }
}

/// Takes back the connection that [`Framework::ask_for_reports`] has asked for.
pub fn do_without_channel(launch: &mut Launch) {
    launch.env.retain(|_, value| !value.contains(PORT));
    launch.channel = Channel::None;
}

/// Which of a suite's entries would run a case.
pub trait Coverage {
    /// Adds their positions to `covering`, which is empty, in ascending order.
    fn find(&self, name: &str, tags: &[String], flags: CaseFlags, covering: &mut Vec<usize>);
}

/// Every entry covers every case.
struct Unfiltered {
    entries: usize,
}

impl Coverage for Unfiltered {
    fn find(&self, _: &str, _: &[String], _: CaseFlags, covering: &mut Vec<usize>) {
        covering.extend(0..self.entries);
    }
}

/// Turns what a process writes into verdicts.
pub trait Follower<'a> {
    /// Its stdout and stderr, which are one pipe.
    fn output(&mut self, bytes: &[u8], tracker: &mut Tracker<'a>);

    fn channel(&mut self, _bytes: &[u8], _tracker: &mut Tracker<'a>) {}

    /// Connections to the channel are numbered from 0. All but the first are from child processes.
    fn connection(&mut self, number: usize, bytes: &[u8], tracker: &mut Tracker<'a>) {
        if number == 0 {
            self.channel(bytes, tracker);
        }
    }

    fn connection_closed(&mut self, _number: usize) {}

    /// All output that was written before the channel's last bytes has now been delivered.
    fn caught_up(&mut self, _tracker: &mut Tracker<'a>) {}

    /// The process has just waited this long for files.
    fn pause(&mut self, _waited: Duration) {}

    /// The channel closed, and the process lives on.
    fn channel_lost(&mut self, _tracker: &mut Tracker<'a>) {}

    /// Settles all that is open. A case that was running goes to [`Tracker::blame_ending`].
    fn finish(
        &mut self,
        ending: &Ending,
        folder: &ProcessFolder,
        tracker: &mut Tracker<'a>,
    ) -> Finish;
}

/// What a follower makes of a process as a whole.
pub struct Finish {
    /// The framework reached its normal end, with an exit code that fits its results.
    pub clean: bool,
    /// The framework ran all the cases that it meant to.
    pub complete: bool,
    /// Cases' output could not be told apart.
    pub shared: bool,
}

/// Runs the processes that list cases.
pub trait Lister {
    /// Runs `launch` until it ends, or until `enough`, which is asked now and then, says to stop
    /// it.
    fn run(
        &mut self,
        launch: &Launch,
        enough: &mut dyn FnMut(&ProcessFolder) -> bool,
    ) -> Result<(Ending, &ProcessFolder), ListError>;
}

pub enum ListError {
    /// The suite's own fault, as the end of a sentence that starts "cannot list its cases: ".
    Suite(String),
    /// The [`Lister`] could not run a process, through no fault of the suite. It keeps the cause.
    CannotRun,
}

impl From<io::Error> for ListError {
    fn from(why: io::Error) -> Self {
        Self::Suite(why.to_string())
    }
}

/// The error for a listing process that did not end well.
fn expect_success(ending: &Ending) -> Result<(), ListError> {
    match ending {
        Ending::Exit(0) => Ok(()),
        Ending::Exit(_) | Ending::Signal(_) => {
            Err(ListError::Suite(format!("it ended with {ending}")))
        }
        other => Err(ListError::Suite(other.to_string())),
    }
}
