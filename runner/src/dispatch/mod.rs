//! Decides what runs next, where, and in what batch.
//!
//! The dispatcher is a pure state machine: it starts nothing and reads no clock, so scripts of events test it.

mod pace;
mod places;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use self::pace::Backlog;
pub(crate) use self::{
    pace::{Pace, Work},
    places::{Needs, Places, Seat},
};
use crate::record::Verdict;

/// Cases that can share a process.
#[derive(Clone, Debug, Default)]
pub(crate) struct Queue {
    /// The stage that it belongs to.
    pub stage: u32,
    pub suite: u32,
    pub round: u32,
    pub needs: Needs,
    pub max_batch: usize,
    /// The seconds that each case of a batch adds to every other.
    pub drag: f64,
    /// The recorded process that it repeats. Its cases then go in one process as they are, and nothing is run again.
    pub origin: Option<u32>,
    /// How many cases it has, if they are all of their binary's and are to stay in one process.
    pub whole: Option<usize>,
    pub work: Vec<Work>,
}

impl Queue {
    fn is_spread_over(&self, lanes: u32) -> bool {
        lanes > 1 && self.origin.is_none() && self.whole.is_none()
    }
}

/// Something that waits for others: a suite in a run, a process in a replay.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stage {
    pub after: Vec<u32>,
    /// Those of them whose failure leaves this one unrun.
    pub set_up_by: Vec<u32>,
}

#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub origin: Option<u32>,
    pub suite: u32,
    pub round: u32,
    /// In ascending order.
    pub cases: Vec<u32>,
    /// They are what the binary runs when it is given no filter.
    pub is_whole: bool,
    pub seat: Seat,
}

/// What came of a batch.
#[derive(Debug, Default)]
pub(crate) struct Results {
    pub verdicts: Vec<(u32, Verdict)>,
    /// In seconds.
    pub startup: f64,
    pub duration: f64,
    /// Its devices that are no longer fit for use.
    pub lost: Vec<usize>,
    /// Something went wrong outside its cases.
    pub has_error: bool,
}

/// What the dispatcher made of a batch's results.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Aftermath {
    /// Cases whose verdict does not count, since their GPU went bad.
    pub voided: Vec<u32>,
    /// Stages that will not run, each with the set-up that failed.
    pub blocked: Vec<(u32, u32)>,
}

#[derive(Clone, Copy, Default)]
struct History {
    retries: u32,
    moved: bool,
    unclear: bool,
}

#[derive(Default)]
struct Progress {
    waiting_for: usize,
    followers: Vec<u32>,
    queues: Vec<usize>,
    /// Cases not yet settled.
    open: usize,
    failed: bool,
}

struct Running {
    queue: usize,
    work: Vec<Work>,
    /// When it should end, and how much of that is not start-up.
    expected_end: f64,
    expected_work: f64,
}

/// How many retries a case with this verdict deserves; `None` if the verdict is as expected.
pub(crate) type Retries<'a> = &'a dyn Fn(u32, Verdict) -> Option<u32>;

/// What becomes of a case after an attempt.
enum Fate {
    Settled,
    /// The attempt does not count, and is made again on another GPU.
    Void,
    /// It runs again, apart from the others, to learn whether it failed or skipped itself.
    Clarify,
    Retry,
}

impl History {
    fn fate(&mut self, verdict: Verdict, lost_gpu: bool, allowed_retries: Option<u32>) -> Fate {
        // A case moves only once, or one that kills GPUs would take them all.
        if lost_gpu && !self.moved {
            self.moved = true;
            Fate::Void
        } else if verdict == Verdict::Unclear && !self.unclear {
            self.unclear = true;
            Fate::Clarify
        } else if allowed_retries.is_some_and(|allowed| self.retries < allowed) {
            self.retries += 1;
            Fate::Retry
        } else {
            Fate::Settled
        }
    }
}

pub(crate) struct Dispatcher {
    pub places: Places,
    queues: Vec<Queue>,
    backlogs: Vec<Backlog>,
    /// By suite.
    paces: HashMap<u32, Pace>,
    stages: Vec<Stage>,
    progress: Vec<Progress>,
    /// The queues that may start now, by what they need, and then by rank.
    ready: BTreeMap<Needs, BTreeSet<(u32, usize)>>,
    ranks: Vec<u32>,
    /// Seconds of work waiting, without a GPU and with one.
    waiting: [f64; 2],
    /// By slot.
    running: HashMap<u32, Running>,
    histories: HashMap<(u32, u32), History>,
}

impl Dispatcher {
    pub fn new(mut queues: Vec<Queue>, stages: Vec<Stage>, paces: HashMap<u32, Pace>, places: Places) -> Self {
        let pace = |queue: &Queue| paces.get(&queue.suite).copied().unwrap_or_default();
        let sizes: Vec<f64> =
            queues.iter().map(|queue| queue.work.iter().map(|work| pace(queue).seconds(work)).sum()).collect();
        let mut waiting = [0.0; 2];
        queues.iter().zip(&sizes).for_each(|(queue, size)| waiting[queue.needs.class()] += size);
        let backlog = |queue: &mut Queue| {
            let (work, lanes) = (std::mem::take(&mut queue.work), places.lanes(&queue.needs));
            Backlog::new(
                work,
                &pace(queue),
                queue.is_spread_over(lanes).then(|| waiting[queue.needs.class()] / lanes as f64),
            )
        };
        let backlogs = queues.iter_mut().map(backlog).collect::<Vec<_>>();

        // What needs most goes first, while the host is empty; and then what takes longest.
        let mut ranked: Vec<usize> = (0..queues.len()).collect();
        let demand = |at: usize| {
            (queues[at].needs.serial, queues[at].needs.gpus, queues[at].needs.exclusive, queues[at].needs.slots)
        };
        ranked.sort_by(|&a, &b| {
            demand(b).cmp(&demand(a)).then(queues[a].round.cmp(&queues[b].round)).then(sizes[b].total_cmp(&sizes[a]))
        });
        let mut ranks = vec![0; queues.len()];
        ranked.into_iter().zip(0..).for_each(|(at, rank)| ranks[at] = rank);

        let mut progress: Vec<Progress> = stages.iter().map(|_| Progress::default()).collect();
        for (at, queue) in queues.iter().enumerate() {
            progress[queue.stage as usize].queues.push(at);
            progress[queue.stage as usize].open += backlogs[at].len();
        }
        for (stage, at) in stages.iter().zip(0..) {
            for &earlier in
                stage.after.iter().filter(|&&earlier| progress[earlier as usize].open > 0).collect::<Vec<_>>()
            {
                progress[at as usize].waiting_for += 1;
                progress[earlier as usize].followers.push(at);
            }
        }
        let (ready, running, histories) = (BTreeMap::new(), HashMap::default(), HashMap::default());
        let mut dispatcher =
            Self { places, queues, backlogs, paces, stages, progress, ready, ranks, waiting, running, histories };
        (0..dispatcher.queues.len()).for_each(|at| dispatcher.refresh(at));
        dispatcher
    }

    /// Files a queue as ready, or not.
    fn refresh(&mut self, at: usize) {
        let (queue, entry) = (&self.queues[at], (self.ranks[at], at));
        if self.backlogs[at].len() > 0 && self.progress[queue.stage as usize].waiting_for == 0 {
            self.ready.entry(queue.needs.clone()).or_default().insert(entry);
        } else if let Some(ready) = self.ready.get_mut(&queue.needs)
            && ready.remove(&entry)
            && ready.is_empty()
        {
            self.ready.remove(&queue.needs);
        }
    }

    /// Changes a queue's backlog or its suite's pace, and keeps the totals right.
    fn change<T>(&mut self, at: usize, change: impl FnOnce(&mut Backlog, &mut Pace) -> T) -> T {
        let (backlog, pace) = (&mut self.backlogs[at], self.paces.entry(self.queues[at].suite).or_default());
        let result = change(backlog, pace);
        self.waiting[self.queues[at].needs.class()] += backlog.reckon(pace);
        self.refresh(at);
        result
    }

    /// The next batch that can start at `now`, in seconds since the run began.
    pub fn next(&mut self, now: f64) -> Option<Batch> {
        if self.places.is_full() {
            return None;
        }
        let firsts =
            self.ready.iter().filter(|(needs, _)| self.places.can_seat(needs)).filter_map(|(_, ready)| ready.first());
        let (_, at) = *firsts.min()?;
        let Queue { suite, round, needs, max_batch, drag, origin, whole, .. } = self.queues[at].clone();
        let lanes = self.places.lanes(&needs);
        let alongside =
            self.running.values().filter(|running| self.queues[running.queue].needs.class() == needs.class());
        let in_flight: f64 =
            alongside.map(|running| (running.expected_end - now).clamp(0.0, running.expected_work)).sum();
        let share =
            self.queues[at].is_spread_over(lanes).then(|| (self.waiting[needs.class()] + in_flight) / lanes as f64);
        let (work, expected_work, startup) = self.change(at, |backlog, pace| {
            let work = backlog.take(pace, share, max_batch.min(pace.most_under(drag)));
            let seconds = work.iter().map(|work| pace.seconds(work)).sum();
            (work, seconds, pace.startup)
        });
        let mut cases: Vec<u32> = work.iter().map(|work| work.case).collect();
        cases.sort_unstable();
        let seat = self.places.seat(&needs);
        self.running
            .insert(seat.slot, Running { queue: at, work, expected_end: now + startup + expected_work, expected_work });
        Some(Batch { origin, suite, round, is_whole: whole == Some(cases.len()), cases, seat })
    }

    /// Whether a case with this verdict is now certain to fail the run.
    pub fn is_final_failure(&self, round: u32, case: u32, verdict: Verdict, retries: Retries) -> bool {
        let history = self.histories.get(&(round, case)).copied().unwrap_or_default();
        verdict != Verdict::Unclear && retries(case, verdict).is_some_and(|allowed| history.retries >= allowed)
    }

    /// Takes back a batch that has not started, and gives its stage these queues in place of all that it had.
    pub fn replace_stage(&mut self, batch: &Batch, queues: Vec<Queue>) -> Aftermath {
        let like = self.running.remove(&batch.seat.slot).expect("the batch was handed out").queue;
        self.places.leave(&self.queues[like].needs, &batch.seat, &[]);
        let stage = self.queues[like].stage;
        for at in std::mem::take(&mut self.progress[stage as usize].queues) {
            self.change(at, |backlog, _| backlog.clear());
        }
        self.progress[stage as usize].open = queues.iter().map(|queue| queue.work.len()).sum();
        for queue in queues {
            self.add_queue(queue, self.ranks[like]);
        }
        let mut aftermath = Aftermath::default();
        self.settle(stage, &mut aftermath);
        aftermath
    }

    fn add_queue(&mut self, mut queue: Queue, rank: u32) {
        let work = std::mem::take(&mut queue.work);
        self.queues.push(queue);
        self.backlogs.push(Backlog::new(Vec::new(), &Pace::default(), None));
        self.ranks.push(rank);
        self.change(self.queues.len() - 1, |backlog, _| backlog.put_back(work));
    }

    pub fn finish(&mut self, batch: &Batch, results: &Results, retries: Retries) -> Aftermath {
        let Running { queue: at, work, .. } = self.running.remove(&batch.seat.slot).expect("the batch is running");
        self.places.leave(&self.queues[at].needs, &batch.seat, &results.lost);
        let (mut aftermath, mut again, mut failed) = (Aftermath::default(), HashSet::default(), false);
        let mut unclear = Vec::new();
        let (fixed, lost) = (self.queues[at].origin.is_some(), !results.lost.is_empty());
        for &(case, verdict) in &results.verdicts {
            // An error outside the cases is excused only if all of them run again.
            let is_in_doubt = lost && (verdict != Verdict::Passed || results.has_error);
            if fixed || !(verdict.is_bad() || is_in_doubt) {
                continue;
            }
            let history = self.histories.entry((batch.round, case)).or_default();
            match history.fate(verdict, lost, retries(case, verdict)) {
                Fate::Settled => failed |= verdict.is_bad(),
                Fate::Void => {
                    aftermath.voided.push(case);
                    again.insert(case);
                }
                Fate::Clarify => unclear.push(Work { case, ..Work::default() }),
                Fate::Retry => {
                    again.insert(case);
                }
            }
        }
        // The rest of a batch resumes, unless its process got nowhere and so would again.
        let resumes = !fixed && (lost || !results.verdicts.is_empty());
        let (size, complete) = (work.len(), results.verdicts.len() == work.len());
        let reported: HashSet<u32> = results.verdicts.iter().map(|(case, _)| *case).filter(|_| !complete).collect();
        let is_open =
            |work: &Work| again.contains(&work.case) || (resumes && !complete && !reported.contains(&work.case));
        let returned: Vec<Work> = work.into_iter().filter(is_open).collect();
        let stage = self.queues[at].stage;
        let progress = &mut self.progress[stage as usize];
        progress.open -= size - returned.len() - unclear.len();
        progress.failed |= failed || (!complete && !resumes);
        self.change(at, |backlog, pace| {
            pace.learn(results);
            backlog.put_back(returned);
        });
        if !unclear.is_empty() {
            self.set_apart(at, unclear);
        }
        self.settle(stage, &mut aftermath);
        aftermath
    }

    /// Queues cases that only a report can settle, away from any that might crash before it is written.
    fn set_apart(&mut self, like: usize, work: Vec<Work>) {
        let max_batch = self.queues[like].max_batch.min(crate::framework::MAX_REPORTED);
        self.add_queue(Queue { max_batch, work, ..self.queues[like].clone() }, self.ranks[like]);
    }

    /// Releases or blocks what waits for a stage, if it is done.
    fn settle(&mut self, stage: u32, aftermath: &mut Aftermath) {
        let mut done: Vec<u32> = (self.progress[stage as usize].open == 0).then_some(stage).into_iter().collect();
        while let Some(stage) = done.pop() {
            for follower in std::mem::take(&mut self.progress[stage as usize].followers) {
                self.progress[follower as usize].waiting_for -= 1;
                if self.progress[follower as usize].waiting_for > 0 || self.progress[follower as usize].open == 0 {
                    continue;
                }
                let broken = self.stages[follower as usize]
                    .set_up_by
                    .iter()
                    .copied()
                    .find(|&set_up| self.progress[set_up as usize].failed);
                for at in self.progress[follower as usize].queues.clone() {
                    self.change(at, |backlog, _| broken.inspect(|_| backlog.clear()));
                }
                if let Some(set_up) = broken {
                    (self.progress[follower as usize].open, self.progress[follower as usize].failed) = (0, true);
                    aftermath.blocked.push((follower, set_up));
                    done.push(follower);
                }
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// What a ready queue needs, if one is left. With nothing running, that can never be had.
    pub fn stranded(&self) -> Option<&Needs> {
        self.ready.keys().next()
    }
}
