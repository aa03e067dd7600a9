//! Decides what runs next, where, and in what batch.
//!
//! The dispatcher is a pure state machine: it starts nothing and reads no clock, so scripts of
//! events test it.

use rockrun_bundler::SuiteId;
use rockrun_host::DeviceId;
use rockrun_record::{CaseId, ProcessId, Verdict};
use rockrun_registry::position;
mod capacity;
mod company;
mod fates;
mod inquiry;
mod pace;
mod stages;
#[cfg(test)]
mod tests;
mod trials;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

pub use self::{
    capacity::{Allocation, Capacity, Needs, Sharing},
    inquiry::{Blame, Finding},
    pace::{HUGE, Pace, STRETCHES, Work},
    stages::{Blocked, Stage},
};
use self::{
    company::Doubts,
    fates::History,
    inquiry::{Budget, Inquiry},
    pace::{Backlog, IDLE_LANE_SPLIT, Share},
    stages::{Progress, progress_at_start},
};

position! {
    /// A position among a dispatcher's stages.
    pub struct StageId
}

position! {
    struct QueueId
}

/// Cases that can share a process.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    /// The stage that it belongs to.
    pub stage: StageId,
    pub suite: SuiteId,
    pub round: u32,
    /// How many retries its cases have had. Each retry draws other random values.
    pub retry: u32,
    pub needs: Needs,
    /// Its cases are not known to leave their GPUs unused.
    pub makes_contexts: bool,
    pub max_batch: usize,
    /// The seconds that each case of a batch adds to every other.
    pub cost_per_pair: f64,
    /// The recorded process that it repeats. Its cases then go in one process as they are, and
    /// nothing is run again.
    pub origin: Option<ProcessId>,
    /// How many cases it has, if they are all of their binary's and are to stay in one process.
    pub whole: Option<usize>,
    /// It holds an inquiry's next trial, whose cases go in one process.
    pub is_trial: bool,
    pub blame: Blame,
    pub work: Vec<Work>,
}

impl Queue {
    /// Its lanes' parts of this many seconds of work, if it is spread over several.
    fn share_of(&self, seconds: f64, ready_queues: usize, capacity: &Capacity) -> Option<Share> {
        let lanes = capacity.lanes(&self.needs);
        if lanes == 1 || self.origin.is_some() || self.whole.is_some() || self.is_trial {
            return None;
        }
        let contexts = if self.makes_contexts {
            capacity.sharers(&self.needs)
        } else {
            0
        };
        Some(Share {
            seconds: seconds / f64::from(lanes),
            lanes,
            contexts,
            has_idle_lanes: ready_queues == 1 || ready_queues <= (lanes / IDLE_LANE_SPLIT) as usize,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub origin: Option<ProcessId>,
    pub suite: SuiteId,
    pub round: u32,
    /// How many retries its cases have had. Each retry draws other random values.
    pub retry: u32,
    /// In ascending order.
    pub cases: Vec<CaseId>,
    /// They are what the binary runs when it is given no filter.
    pub is_whole: bool,
    /// What it shows is judged only once it has ended.
    pub is_trial: bool,
    pub needs: Needs,
    pub allocation: Allocation,
}

/// What came of a batch.
#[derive(Debug, Default)]
pub struct Results {
    pub process: ProcessId,
    /// In the order in which the cases started.
    pub verdicts: Vec<(CaseId, Verdict)>,
    /// In seconds.
    pub startup: f64,
    pub duration: f64,
    /// Its devices that are no longer fit for use.
    pub lost: Vec<DeviceId>,
    /// Something went wrong outside its cases.
    pub has_error: bool,
    /// It leaked or ended badly after its last case.
    pub has_bad_exit: bool,
    /// rockrun ended it.
    pub was_stopped: bool,
    /// A case has no verdict, since it failed after a long wait for files.
    pub was_held_up: bool,
    /// The cases that failed with a sign that memory ran out, if it may have shared a GPU.
    pub lacked_memory: BTreeSet<CaseId>,
    /// The same holds for what went wrong outside its cases.
    pub error_is_lack_of_memory: bool,
}

impl Results {
    /// Whether the process ended in a case or was stopped, and so made none of its checks at exit.
    fn ended_early(&self) -> bool {
        self.was_stopped
            || matches!(
                self.verdicts.last(),
                Some((_, Verdict::Crashed | Verdict::TimedOut))
            )
    }
}

/// What the dispatcher made of a batch's results.
#[derive(Debug, Default, PartialEq)]
pub struct Consequences {
    /// Cases whose verdict does not count, since their GPU went bad.
    pub voided: Vec<CaseId>,
    pub blocked: Vec<Blocked>,
    pub findings: Vec<Finding>,
    /// The run is now certain to fail.
    pub fails: bool,
}

struct Running {
    queue: QueueId,
    work: Vec<Work>,
    devices: Vec<DeviceId>,
    /// Another process has been on one of those since it started.
    had_company: bool,
    /// When it should end, and how much of that is not start-up.
    expected_end: f64,
    expected_work: f64,
}

/// How many retries a case with this verdict deserves; `None` if the verdict is as expected.
pub type Retries<'a> = &'a dyn Fn(CaseId, Verdict) -> Option<u32>;

pub struct Dispatcher {
    pub capacity: Capacity,
    queues: Vec<Queue>,
    backlogs: Vec<Backlog>,
    /// By suite.
    paces: HashMap<SuiteId, Pace>,
    stages: Vec<Stage>,
    progress: Vec<Progress>,
    /// The queues that may start now, by what they need, and then by rank.
    ready: BTreeMap<Needs, BTreeSet<(u32, QueueId)>>,
    ranks: Vec<u32>,
    /// Seconds of work waiting, without a GPU and with one.
    waiting: [f64; 2],
    /// By slot.
    running: HashMap<u32, Running>,
    histories: HashMap<(u32, CaseId), History>,
    retry_queues: HashMap<QueueId, QueueId>,
    /// For each queue that shares GPUs, the one in which its cases run again alone.
    lone_queues: HashMap<QueueId, QueueId>,
    /// By the queue of their trials, each with the queue that its batch came from.
    inquiries: HashMap<QueueId, (Inquiry, QueueId)>,
    budgets: HashMap<SuiteId, Budget>,
    /// Queues whose stage has started over. What comes of their batches is of no account.
    withdrawn: HashSet<QueueId>,
}

/// What needs most goes first, while the host is empty; and then what takes longest.
fn ranks(queues: &[Queue], seconds: &[f64]) -> Vec<u32> {
    let demand = |needs: &Needs| {
        (
            needs.serial,
            needs.gpus,
            !needs.may_share_gpu(),
            needs.slots,
        )
    };
    let mut ranked: Vec<usize> = (0..queues.len()).collect();
    ranked.sort_by(|&a, &b| {
        let by_demand = demand(&queues[b].needs).cmp(&demand(&queues[a].needs));
        by_demand
            .then(queues[a].round.cmp(&queues[b].round))
            .then(seconds[b].total_cmp(&seconds[a]))
    });
    let mut ranks = vec![0; queues.len()];
    for (queue, rank) in ranked.into_iter().zip(0..) {
        ranks[queue] = rank;
    }
    ranks
}

impl Dispatcher {
    pub fn new(
        mut queues: Vec<Queue>,
        stages: Vec<Stage>,
        paces: HashMap<SuiteId, Pace>,
        capacity: Capacity,
    ) -> Self {
        let pace_of = |queue: &Queue| paces.get(&queue.suite).copied().unwrap_or_default();
        let mut seconds = Vec::new();
        let mut waiting = [0.0; 2];
        for queue in &queues {
            let pace = pace_of(queue);
            let own: f64 = queue.work.iter().map(|work| pace.seconds(work)).sum();
            seconds.push(own);
            waiting[queue.needs.class()] += own;
        }
        let mut backlogs = Vec::new();
        let queue_count = queues.len();
        for queue in &mut queues {
            let share = queue.share_of(waiting[queue.needs.class()], queue_count, &capacity);
            backlogs.push(Backlog::new(
                std::mem::take(&mut queue.work),
                &pace_of(queue),
                share,
            ));
        }
        let mut dispatcher = Self {
            capacity,
            ranks: ranks(&queues, &seconds),
            progress: progress_at_start(&stages, &queues, &backlogs),
            queues,
            backlogs,
            paces,
            stages,
            ready: BTreeMap::new(),
            waiting,
            running: HashMap::default(),
            histories: HashMap::default(),
            retry_queues: HashMap::default(),
            lone_queues: HashMap::default(),
            inquiries: HashMap::default(),
            budgets: HashMap::default(),
            withdrawn: HashSet::default(),
        };
        for queue in QueueId::all(dispatcher.queues.len()) {
            dispatcher.refresh(queue);
        }
        dispatcher
    }

    /// Files a queue as ready, or not.
    fn refresh(&mut self, at: QueueId) {
        let (queue, entry) = (&self.queues[at], (self.ranks[at], at));
        if self.backlogs[at].len() > 0 && self.progress[queue.stage].waiting_for == 0 {
            self.ready
                .entry(queue.needs.clone())
                .or_default()
                .insert(entry);
        } else if let Some(ready) = self.ready.get_mut(&queue.needs)
            && ready.remove(&entry)
            && ready.is_empty()
        {
            self.ready.remove(&queue.needs);
        }
    }

    /// Changes a queue's backlog or its suite's pace, and keeps the totals right.
    fn change<T>(&mut self, at: QueueId, change: impl FnOnce(&mut Backlog, &mut Pace) -> T) -> T {
        let (backlog, pace) = (
            &mut self.backlogs[at],
            self.paces.entry(self.queues[at].suite).or_default(),
        );
        let result = change(backlog, pace);
        self.waiting[self.queues[at].needs.class()] += backlog.update_total(pace);
        self.refresh(at);
        result
    }

    /// The next batch that can start at `now`, in seconds since the run began.
    pub fn next(&mut self, now: f64) -> Option<Batch> {
        if self.capacity.is_full() {
            return None;
        }
        let firsts = self
            .ready
            .iter()
            .filter(|(needs, _)| self.capacity.has_room_for(needs))
            .filter_map(|(_, ready)| ready.first());
        let (_, at) = *firsts.min()?;
        let Queue {
            suite,
            round,
            retry,
            needs,
            max_batch,
            cost_per_pair,
            origin,
            whole,
            ..
        } = self.queues[at].clone();
        let alongside = self
            .running
            .values()
            .filter(|running| self.queues[running.queue].needs.class() == needs.class());
        let in_flight: f64 = alongside
            .map(|running| (running.expected_end - now).clamp(0.0, running.expected_work))
            .sum();
        let ready_queues = self.ready.values().map(BTreeSet::len).sum();
        let seconds = self.waiting[needs.class()] + in_flight;
        let share = self.queues[at].share_of(seconds, ready_queues, &self.capacity);
        let (work, expected_work, startup) = self.change(at, |backlog, pace| {
            let work = backlog.take(pace, share, max_batch.min(pace.most_cases(cost_per_pair)));
            let seconds = work.iter().map(|work| pace.seconds(work)).sum();
            (work, seconds, pace.startup)
        });
        let mut cases: Vec<CaseId> = work.iter().map(|work| work.case).collect();
        cases.sort_unstable();
        let allocation = self.capacity.allocate(&needs);
        self.running.insert(
            allocation.slot,
            Running {
                queue: at,
                work,
                devices: allocation.devices.clone(),
                had_company: false,
                expected_end: now + startup + expected_work,
                expected_work,
            },
        );
        self.note_company(allocation.slot);
        Some(Batch {
            origin,
            suite,
            round,
            retry,
            is_whole: whole == Some(cases.len()),
            is_trial: self.queues[at].is_trial,
            cases,
            needs,
            allocation,
        })
    }

    /// Takes back a batch, and gives its stage these queues in place of all that it had.
    pub fn replace_stage(&mut self, batch: &Batch, queues: Vec<Queue>) -> Consequences {
        let like = self
            .running
            .remove(&batch.allocation.slot)
            .expect("the batch was handed out")
            .queue;
        self.capacity
            .release(&self.queues[like].needs, &batch.allocation, &[]);
        let stage = self.queues[like].stage;
        for at in std::mem::take(&mut self.progress[stage].queues) {
            self.change(at, |backlog, _| backlog.clear());
            self.inquiries.remove(&at);
            self.withdrawn.insert(at);
        }
        self.progress[stage].open = queues.iter().map(|queue| queue.work.len()).sum();
        self.progress[stage].failed = false;
        for queue in queues {
            for work in &queue.work {
                self.histories.remove(&(queue.round, work.case));
            }
            self.add_queue(queue, self.ranks[like]);
        }
        Consequences {
            blocked: self.release_followers(stage),
            ..Consequences::default()
        }
    }

    fn add_queue(&mut self, mut queue: Queue, rank: u32) -> QueueId {
        let id = QueueId::at(self.queues.len());
        let work = std::mem::take(&mut queue.work);
        self.progress[queue.stage].queues.push(id);
        self.queues.push(queue);
        self.backlogs
            .push(Backlog::new(Vec::new(), &Pace::default(), None));
        self.ranks.push(rank);
        self.change(id, |backlog, _| backlog.put_back(work));
        id
    }

    pub fn finish(&mut self, batch: &Batch, results: &Results, retries: Retries) -> Consequences {
        let Running {
            queue,
            work,
            had_company,
            ..
        } = self
            .running
            .remove(&batch.allocation.slot)
            .expect("the batch is running");
        self.capacity
            .release(&self.queues[queue].needs, &batch.allocation, &results.lost);
        if self.withdrawn.contains(&queue) {
            return Consequences::default();
        }
        let stage = self.queues[queue].stage;
        self.progress[stage].open -= work.len();
        // A lost GPU explains enough.
        let may_be_disturbed = had_company && results.lost.is_empty() && !results.was_stopped;
        let got_nowhere = results.verdicts.is_empty() && !results.was_held_up;
        let mut consequences = if self.inquiries.contains_key(&queue) {
            self.finish_trial(queue, results, retries)
        } else if batch.origin.is_some() {
            self.progress[stage].failed |= results.verdicts.len() < work.len();
            Consequences::default()
        } else if may_be_disturbed && (got_nowhere || results.error_is_lack_of_memory) {
            self.start_again_alone(queue, work, results)
        } else {
            let mut doubts = Doubts::default();
            if may_be_disturbed {
                doubts = Doubts::of(&work, results, retries);
            }
            self.finish_batch(queue, work, doubts, results, retries)
        };
        consequences.blocked = self.release_followers(stage);
        consequences
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// What a ready queue needs, if one is left. With nothing running, that can never be had.
    pub fn stranded(&self) -> Option<&Needs> {
        self.ready.keys().next()
    }
}
