//! How large a batch should be.
//!
//! A process cannot give work back without losing the checks that it makes at exit, so the size is
//! chosen up front: large enough to make start-up negligible, and small enough for all lanes to end together.

use std::collections::VecDeque;

use rockrun_record::CaseId;

use super::Results;

/// What a case is taken to cost before anything is known, in seconds.
const GUESS: f64 = 0.01;

/// A start-up this long is never paid merely to learn how long cases take.
const SLOW_STARTUP: f64 = 1.0;

/// A start-up of a tenth of that is not paid twice either if each lane gets this many cases, since their times average out.
const MANY: f64 = 64.0;

/// Work is held back for balancing only while a further start-up costs under one part in this many.
const NEGLIGIBLE: f64 = 100.0;

/// More cases than this are dealt in this many stretches, each of which a short filter can name.
const HUGE: usize = 20_000;
const STRETCHES: usize = 32;

/// One case to run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Work {
    pub case: CaseId,
    /// From an earlier run, in seconds.
    pub estimate: Option<f32>,
    /// It shares a fixture with the case before it.
    pub follows: bool,
}

/// What is known of a suite's speed, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pace {
    pub startup: f64,
    /// Time spent, and cases run, in this run.
    measured: (f64, f64),
}

impl Pace {
    pub fn new(startup: f64) -> Self {
        Self { startup, measured: (0.0, 0.0) }
    }

    fn mean(&self) -> Option<f64> {
        (self.measured.1 > 0.0).then(|| (self.measured.0 / self.measured.1).max(1e-6))
    }

    pub(super) fn seconds(&self, work: &Work) -> f64 {
        work.estimate.map(f64::from).or(self.mean()).unwrap_or(GUESS)
    }

    pub(super) fn learn(&mut self, results: &Results) {
        if !results.verdicts.is_empty() {
            self.startup = results.startup;
            self.measured =
                (self.measured.0 + results.duration - results.startup, self.measured.1 + results.verdicts.len() as f64);
        }
    }

    /// The size past which a further process costs less than the cases' `cost_per_pair` on each other.
    pub(super) fn most_under(&self, cost_per_pair: f64) -> usize {
        (self.startup.max(GUESS) / cost_per_pair).sqrt().max(1000.0) as usize
    }

    /// How much to take, when `share` is what each lane has left to do.
    fn budget(&self, share: f64, informed: bool) -> f64 {
        if informed {
            if share > NEGLIGIBLE * self.startup { share / 2.0 } else { share.max(self.startup) }
        } else if self.startup >= SLOW_STARTUP || (self.startup >= SLOW_STARTUP / 10.0 && share >= MANY * GUESS) {
            share
        } else {
            share / 4.0
        }
    }
}

/// A queue's cases, in the order in which they are handed out.
pub(super) struct Backlog {
    work: VecDeque<Work>,
    /// The sum of the estimates, and how many cases have none.
    estimated: f64,
    unknown: usize,
    /// What it was last said to come to.
    total: f64,
}

impl Backlog {
    /// Orders the cases so that any stretch of them is a fair sample, since slow cases come in
    /// runs or at regular steps. With no `share`, they stay as they are.
    pub fn new(mut work: Vec<Work>, pace: &Pace, share: Option<f64>) -> Self {
        if let Some(share) = share {
            let seconds = |unit: &[Work]| unit.iter().map(|work| pace.seconds(work)).sum::<f64>();
            let informed = work.iter().all(|work| work.estimate.is_some());
            let small = if informed { (share / 16.0).max(pace.startup) } else { share / 4.0 };
            for fixture in work.chunk_by_mut(|_, next| next.follows).filter(|fixture| seconds(fixture) > small) {
                fixture.iter_mut().for_each(|work| work.follows = false);
            }
            // Multiples of the golden ratio spread every arithmetic progression evenly. Known giants go first.
            let key = |(unit, at): (&[Work], u64)| {
                let giant = Some(seconds(unit)).filter(|&seconds| informed && seconds > share / 16.0);
                (std::cmp::Reverse(giant.map(f64::to_bits)), at.wrapping_mul(0x9E37_79B9_7F4A_7C15))
            };
            let least = if work.len() > HUGE { work.len() / STRETCHES } else { 1 };
            let mut len = 0;
            let together = |_: &Work, next: &Work| {
                len += 1;
                let joins = len < least || (next.follows && (least == 1 || len < 2 * least));
                len *= usize::from(joins);
                joins
            };
            let mut units: Vec<_> = work.chunk_by(together).zip(0..).map(|unit| (key(unit), unit.0)).collect();
            units.sort_unstable_by_key(|(key, _)| *key);
            work = units.into_iter().flat_map(|(_, unit)| unit).copied().collect();
        }
        let mut backlog = Self { work: VecDeque::new(), estimated: 0.0, unknown: 0, total: 0.0 };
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
        now - std::mem::replace(&mut self.total, now)
    }

    pub fn put_back(&mut self, work: Vec<Work>) {
        for work in work.into_iter().rev() {
            self.estimated += work.estimate.map_or(0.0, f64::from);
            self.unknown += usize::from(work.estimate.is_none());
            self.work.push_front(work);
        }
    }

    pub fn clear(&mut self) {
        (self.work, self.estimated, self.unknown) = (VecDeque::new(), 0.0, 0);
    }

    /// At least one case; with no `share`, as many as are allowed.
    pub fn take(&mut self, pace: &Pace, share: Option<f64>, most: usize) -> Vec<Work> {
        let informed = self.unknown == 0 || pace.mean().is_some();
        let mut budget = share.map_or(f64::INFINITY, |share| pace.budget(share, informed));
        // A remainder is not worth a process of its own.
        if self.total - budget < if informed { pace.startup / 2.0 } else { budget / 8.0 } {
            budget = f64::INFINITY;
        }
        let (mut taken, mut seconds) = (Vec::new(), 0.0);
        while taken.len() < most {
            let fits = |work: &Work| seconds + pace.seconds(work) / 2.0 <= budget;
            // A fixture is split only once it has proved far slower than was thought.
            let belongs = |work: &Work| work.follows && seconds < (2.0 * budget).max(SLOW_STARTUP);
            let next = match self.work.front() {
                Some(work) if taken.is_empty() || fits(work) || belongs(work) => self.work.pop_front(),
                // Giants are at the front, so small ones from the back fill the gap.
                Some(_) if self.unknown == 0 => self.work.pop_back_if(|work| !work.follows && fits(work)),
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
