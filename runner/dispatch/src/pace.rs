//! How large a batch should be.
//!
//! A process cannot give work back without losing the checks that it makes at exit, so the size is
//! chosen up front: large enough to make start-up negligible, and small enough for all lanes to end
//! together.

use std::{cmp::Reverse, collections::VecDeque};

use rockrun_record::{CONTEXT_TIME, CaseId};

use super::Results;

/// What a case is taken to cost before anything is known, in seconds.
const GUESS: f64 = 0.01;

/// A start-up this long is never paid merely to learn how long cases take.
const SLOW_STARTUP: f64 = 1.0;

/// A start-up of a tenth of [`SLOW_STARTUP`] is paid only once if each lane gets this many cases,
/// since their times average out.
const MANY: f64 = 64.0;

/// Work is held back for balancing only while a further start-up costs under one part in this many.
const NEGLIGIBLE: f64 = 100.0;

/// A batch has at least as much work as its start-up takes, or one part in this many where it only
/// takes a lane that would be idle.
pub(super) const IDLE_LANE_SPLIT: u32 = 4;

/// More cases than this are dealt in [`STRETCHES`] stretches, each of which a short filter can
/// name.
pub const HUGE: usize = 20_000;
pub const STRETCHES: usize = 32;

/// While a suite keeps crashing, a batch has at most this many times the cases that come between two
/// crashes, or else [`FEW`]. Naming the rest to each new process would take quadratic time.
const CRASHES_PER_BATCH: f64 = 8.0;
const FEW: usize = 256;

/// 2^64 divided by the golden ratio. Its multiples spread every arithmetic progression evenly.
const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;

/// One case to run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub case: CaseId,
    /// From an earlier run, in seconds.
    pub estimate: Option<f32>,
    /// It shares a fixture with the case before it.
    pub follows: bool,
    /// It skipped itself when it last ran.
    pub skips: bool,
}

/// What is known of a suite's speed, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    pub startup: f64,
    /// The time that cases have taken in this run.
    measured_seconds: f64,
    measured_cases: f64,
    crashes: u32,
}

/// What each of two or more lanes has to do.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub seconds: f64,
    pub lanes: u32,
    /// How many of the lanes set up their contexts on one GPU.
    pub contexts: u32,
    /// So few queues are ready that cutting this one finer keeps none of them waiting.
    pub has_idle_lanes: bool,
}

impl Share {
    /// The seconds that a process waits for its context, when a GPU has no more processes than its
    /// work repays. Setting up a further one then takes as long as it spares the others.
    fn context_wait(&self) -> f64 {
        let (each, contexts) = (CONTEXT_TIME.as_secs_f64(), f64::from(self.contexts));
        let worth_starting = (self.seconds * contexts / each).sqrt();
        each * worth_starting.min(contexts)
    }
}

/// Where the times that size a batch come from.
#[derive(Clone, Copy, PartialEq)]
enum Times {
    /// They were measured, in this run or an earlier one.
    Known,
    Guessed,
}

impl Pace {
    pub fn new(startup: f64) -> Self {
        Self {
            startup,
            ..Self::default()
        }
    }

    /// The least work, in seconds, that is worth a process.
    fn smallest_batch(&self, share: Share) -> f64 {
        let mut for_startup = self.startup;
        if share.has_idle_lanes {
            for_startup /= f64::from(IDLE_LANE_SPLIT);
        }
        for_startup.max(share.context_wait())
    }

    fn mean(&self) -> Option<f64> {
        if self.measured_cases > 0.0 {
            Some((self.measured_seconds / self.measured_cases).max(1e-6))
        } else {
            None
        }
    }

    fn total_seconds(&self, work: &[Work]) -> f64 {
        work.iter().map(|work| self.seconds(work)).sum()
    }

    pub(super) fn seconds(&self, work: &Work) -> f64 {
        work.estimate
            .map(f64::from)
            .or(self.mean())
            .unwrap_or(GUESS)
    }

    pub(super) fn learn(&mut self, results: &Results) {
        if !results.verdicts.is_empty() {
            self.startup = results.startup;
            self.measured_seconds = self.measured_seconds + results.duration - results.startup;
            self.measured_cases += results.verdicts.len() as f64;
            self.crashes += u32::from(results.ended_early());
        }
    }

    /// The most cases for one batch. Past some size, a further process costs less than the cases'
    /// `cost_per_pair` on each other.
    pub(super) fn most_cases(&self, cost_per_pair: f64) -> usize {
        let mut most = (self.startup.max(GUESS) / cost_per_pair).sqrt().max(1.0) as usize;
        if self.crashes > 1 {
            let between_crashes = self.measured_cases / f64::from(self.crashes);
            most = most.min(FEW.max((CRASHES_PER_BATCH * between_crashes) as usize));
        }
        most
    }

    /// How many seconds of work to take.
    fn budget(&self, share: Share, times: Times) -> f64 {
        let startup = self.startup + share.context_wait();
        if times == Times::Known {
            if share.seconds > NEGLIGIBLE * startup {
                share.seconds / 2.0
            } else {
                share.seconds.max(self.smallest_batch(share))
            }
        } else if startup >= SLOW_STARTUP
            || (startup >= SLOW_STARTUP / 10.0 && share.seconds >= MANY * GUESS)
        {
            share.seconds
        } else {
            share.seconds / 4.0
        }
    }
}

/// A queue's cases, in the order in which they are handed out.
pub(super) struct Backlog {
    work: VecDeque<Work>,
    /// The sum of the estimates.
    estimated: f64,
    /// How many cases have no estimate.
    unknown: usize,
    /// The seconds that all of it takes, as of the last [`update_total`](Self::update_total).
    total: f64,
}

/// Frees the cases of each fixture that would take too much of a lane's `share` to stay together.
fn split_slow_fixtures(work: &mut [Work], pace: &Pace, share: Share, times: Times) {
    let limit = match times {
        Times::Known => (share.seconds / 16.0).max(pace.smallest_batch(share)),
        Times::Guessed => share.seconds / 4.0,
    };
    for fixture in work.chunk_by_mut(|_, next| next.follows) {
        if pace.total_seconds(fixture) > limit {
            for work in fixture {
                work.follows = false;
            }
        }
    }
}

/// Cuts the cases into the units that stay together: fixtures, or stretches if there are very many.
fn units(work: &[Work]) -> impl Iterator<Item = &[Work]> {
    let min_len = if work.len() > HUGE {
        work.len() / STRETCHES
    } else {
        1
    };
    // A stretch may grow to twice its size in order to end where a fixture does.
    let may_grow = move |len: usize| min_len == 1 || len < 2 * min_len;
    let mut len = 0;
    work.chunk_by(move |_, next| {
        len += 1;
        let joins = len < min_len || (next.follows && may_grow(len));
        if !joins {
            len = 0;
        }
        joins
    })
}

/// The lane that a unit is dealt to: the sum of its position's digits, in the base of `lanes`. As in
/// a round robin, neighbours go to different lanes; but so do those that lie whole rounds apart.
fn lane_of(mut position: usize, lanes: usize) -> usize {
    let mut sum = 0;
    while position > 0 {
        sum += position % lanes;
        position /= lanes;
    }
    sum % lanes
}

/// Puts the units that are known to be slow first, from the slowest, and spreads the rest evenly.
fn spread(work: &[Work], pace: &Pace, share: Share, times: Times) -> Vec<Work> {
    let mut keyed = Vec::new();
    for (at, unit) in units(work).enumerate() {
        let seconds = pace.total_seconds(unit);
        let is_slow = times == Times::Known && seconds > share.seconds / 16.0;
        // The bits of positive floats sort as their values do.
        let slowness = is_slow.then_some(seconds.to_bits());
        let key = (
            Reverse(slowness),
            lane_of(at, share.lanes as usize),
            (at as u64).wrapping_mul(GOLDEN_RATIO),
        );
        keyed.push((key, unit));
    }
    keyed.sort_unstable_by_key(|(key, _)| *key);
    keyed
        .into_iter()
        .flat_map(|(_, unit)| unit)
        .copied()
        .collect()
}

impl Backlog {
    /// Orders the cases so that any stretch of them is a fair sample, since slow cases come in
    /// runs or at regular steps. With no `share`, they stay as they are.
    pub fn new(mut work: Vec<Work>, pace: &Pace, share: Option<Share>) -> Self {
        if let Some(share) = share {
            let times = if work.iter().all(|work| work.estimate.is_some()) {
                Times::Known
            } else {
                Times::Guessed
            };
            split_slow_fixtures(&mut work, pace, share, times);
            work = spread(&work, pace, share, times);
        }
        let mut backlog = Self {
            work: VecDeque::new(),
            estimated: 0.0,
            unknown: 0,
            total: 0.0,
        };
        backlog.put_back(work);
        backlog.update_total(pace);
        backlog
    }

    pub fn len(&self) -> usize {
        self.work.len()
    }

    /// By how many seconds it has grown since this was last asked.
    pub fn update_total(&mut self, pace: &Pace) -> f64 {
        let now = self.estimated + self.unknown as f64 * pace.seconds(&Work::default());
        let growth = now - self.total;
        self.total = now;
        growth
    }

    pub fn put_back(&mut self, work: Vec<Work>) {
        for work in work.into_iter().rev() {
            self.estimated += work.estimate.map_or(0.0, f64::from);
            self.unknown += usize::from(work.estimate.is_none());
            self.work.push_front(work);
        }
    }

    pub fn clear(&mut self) {
        self.work = VecDeque::new();
        self.estimated = 0.0;
        self.unknown = 0;
    }

    /// How many seconds of work the next batch may take.
    fn budget(&self, pace: &Pace, share: Option<Share>) -> f64 {
        let Some(share) = share else {
            return f64::INFINITY;
        };
        let times = if self.unknown == 0 || pace.mean().is_some() {
            Times::Known
        } else {
            Times::Guessed
        };
        let budget = pace.budget(share, times);
        // A small remainder is not worth a process of its own.
        let min_remainder = match times {
            Times::Known => pace.smallest_batch(share) / 2.0,
            Times::Guessed => budget / 8.0,
        };
        if self.total - budget < min_remainder {
            f64::INFINITY
        } else {
            budget
        }
    }

    /// Takes at least one case. With no `share`, it takes as many as are allowed.
    pub fn take(&mut self, pace: &Pace, share: Option<Share>, most: usize) -> Vec<Work> {
        let budget = self.budget(pace, share);
        let mut taken = Vec::new();
        let mut seconds = 0.0;
        while taken.len() < most {
            let fits = |work: &Work| seconds + pace.seconds(work) / 2.0 <= budget;
            // A fixture is split only once it has proved far slower than was thought.
            let belongs = |work: &Work| work.follows && seconds < (2.0 * budget).max(SLOW_STARTUP);
            let next = match self.work.front() {
                Some(work) if taken.is_empty() || fits(work) || belongs(work) => {
                    self.work.pop_front()
                }
                // The slowest cases are at the front, so quick ones from the back fill the gap.
                Some(_) if self.unknown == 0 => {
                    self.work.pop_back_if(|work| !work.follows && fits(work))
                }
                _ => None,
            };
            let Some(work) = next else { break };
            seconds += pace.seconds(&work);
            self.estimated -= work.estimate.map_or(0.0, f64::from);
            self.unknown -= usize::from(work.estimate.is_none());
            taken.push(work);
        }
        taken
    }
}
