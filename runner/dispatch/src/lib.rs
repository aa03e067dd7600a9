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
mod inquiry;
mod pace;
#[cfg(test)]
mod tests;
mod trials;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

pub use self::{
    capacity::{Allocation, Capacity, Needs, Sharing},
    inquiry::{Blame, Finding},
    pace::{HUGE, Pace, STRETCHES, Work},
};
use self::{
    company::Doubts,
    inquiry::{Budget, Inquiry},
    pace::{Backlog, IDLE_LANE_SPLIT, Share},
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

/// Something that waits for others: a suite in a run, a process in a replay.
#[derive(Clone, Debug, Default)]
pub struct Stage {
    pub after: Vec<StageId>,
    /// Those of them whose failure leaves this one unrun.
    pub set_up_by: Vec<StageId>,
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

/// A stage that will not run.
#[derive(Debug, PartialEq)]
pub struct Blocked {
    pub stage: StageId,
    /// The set-up that failed.
    pub by: StageId,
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
    followers: Vec<StageId>,
    queues: Vec<QueueId>,
    /// Cases not yet settled.
    open: usize,
    failed: bool,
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

fn progress_at_start(stages: &[Stage], queues: &[Queue], backlogs: &[Backlog]) -> Vec<Progress> {
    let mut progress: Vec<Progress> = stages.iter().map(|_| Progress::default()).collect();
    for ((id, queue), backlog) in QueueId::enumerate(queues).zip(backlogs) {
        progress[queue.stage].queues.push(id);
        progress[queue.stage].open += backlog.len();
    }
    for (id, stage) in StageId::enumerate(stages) {
        for &earlier in &stage.after {
            if progress[earlier].open > 0 {
                progress[id].waiting_for += 1;
                progress[earlier].followers.push(id);
            }
        }
    }
    progress
}

/// What is left to do for the cases of a batch that got a verdict.
#[derive(Default)]
struct Fates {
    voided: Vec<CaseId>,
    /// Those that go back to their queue, the voided ones among them.
    again: HashSet<CaseId>,
    to_clarify: Vec<Work>,
    to_retry: HashSet<CaseId>,
    /// Some case has failed for good.
    has_failure: bool,
    /// Some case has failed for good, and not as was expected.
    fails_the_run: bool,
}

impl Fates {
    /// How many cases go on to another attempt.
    fn unsettled(&self) -> usize {
        self.again.len() + self.to_clarify.len() + self.to_retry.len()
    }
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

    /// Whether a case with this verdict is now certain to fail the run.
    pub fn is_final_failure(
        &self,
        round: u32,
        case: CaseId,
        verdict: Verdict,
        retries: Retries,
    ) -> bool {
        let history = self
            .histories
            .get(&(round, case))
            .copied()
            .unwrap_or_default();
        verdict != Verdict::Unclear
            && retries(case, verdict).is_some_and(|allowed| history.retries >= allowed)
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

    fn finish_batch(
        &mut self,
        queue: QueueId,
        work: Vec<Work>,
        mut doubts: Doubts,
        results: &Results,
        retries: Retries,
    ) -> Consequences {
        let mut suspects = self.suspects(queue, results, retries);
        suspects.retain(|(case, _)| !doubts.excused.contains(case));
        // An inquiry's trials have their GPUs to themselves too.
        let mut undecided: HashSet<CaseId> = suspects.iter().map(|&(case, _)| case).collect();
        doubts.failed.retain(|case| !undecided.contains(case));
        undecided.extend(doubts.excused.iter().chain(&doubts.failed));
        let mut fates = self.fates(self.queues[queue].round, results, &undecided, retries);
        if results.verdicts.len() < work.len() {
            // The rest of a batch resumes, unless its process got nowhere and so would again.
            if results.lost.is_empty() && results.verdicts.is_empty() && !results.was_held_up {
                fates.has_failure = true;
            } else {
                let reported: HashSet<CaseId> =
                    results.verdicts.iter().map(|(case, _)| *case).collect();
                let cases = work.iter().map(|work| work.case);
                fates
                    .again
                    .extend(cases.filter(|case| !reported.contains(case)));
            }
        }
        self.change(queue, |_, pace| pace.learn(results));
        let mut consequences = self.carry_out(queue, &work, fates);
        consequences.findings = self.clear_up(queue, &work, &doubts, results);
        let has_inquiry = work.len() > 1 && self.open_inquiry(queue, results, &suspects);
        if !has_inquiry || !results.has_bad_exit {
            consequences.fails |= results.has_error;
        }
        consequences
    }

    /// Queues those of `work` that are to have another attempt.
    fn carry_out(&mut self, queue: QueueId, work: &[Work], fates: Fates) -> Consequences {
        let stage = self.queues[queue].stage;
        self.progress[stage].open += fates.unsettled();
        self.progress[stage].failed |= fates.has_failure;
        let among = |cases: &HashSet<CaseId>| -> Vec<Work> {
            work.iter()
                .filter(|work| cases.contains(&work.case))
                .copied()
                .collect()
        };
        if !fates.to_retry.is_empty() {
            self.queue_retries(queue, among(&fates.to_retry));
        }
        if !fates.again.is_empty() {
            self.change(queue, |backlog, _| backlog.put_back(among(&fates.again)));
        }
        if !fates.to_clarify.is_empty() {
            self.set_apart(queue, fates.to_clarify);
        }
        Consequences {
            voided: fates.voided,
            fails: fates.fails_the_run,
            ..Consequences::default()
        }
    }

    /// The fates of the `undecided` wait for another process.
    fn fates(
        &mut self,
        round: u32,
        results: &Results,
        undecided: &HashSet<CaseId>,
        retries: Retries,
    ) -> Fates {
        let lost_gpu = !results.lost.is_empty();
        let mut fates = Fates::default();
        for &(case, verdict) in &results.verdicts {
            // An error outside the cases is excused only if all of them run again.
            let is_in_doubt = lost_gpu && (verdict != Verdict::Passed || results.has_error);
            if (!verdict.is_bad() && !is_in_doubt) || undecided.contains(&case) {
                continue;
            }
            let history = self.histories.entry((round, case)).or_default();
            match history.fate(verdict, lost_gpu, retries(case, verdict)) {
                Fate::Settled => {
                    fates.has_failure |= verdict.is_bad();
                    fates.fails_the_run |= retries(case, verdict).is_some();
                }
                Fate::Void => {
                    fates.voided.push(case);
                    fates.again.insert(case);
                }
                Fate::Clarify => fates.to_clarify.push(Work {
                    case,
                    ..Work::default()
                }),
                Fate::Retry => {
                    fates.to_retry.insert(case);
                }
            }
        }
        fates
    }

    /// Queues cases that only a report can settle, away from any that might crash before it is
    /// written.
    fn set_apart(&mut self, like: QueueId, work: Vec<Work>) {
        let max_batch = self.queues[like]
            .max_batch
            .min(rockrun_framework::MAX_REPORTED);
        self.add_queue(
            Queue {
                max_batch,
                work,
                ..self.queues[like].alone()
            },
            self.ranks[like],
        );
    }

    /// All cases of a process have had the same number of retries, so each number has its own queue.
    fn queue_retries(&mut self, like: QueueId, work: Vec<Work>) {
        if let Some(&queue) = self.retry_queues.get(&like) {
            return self.change(queue, |backlog, _| backlog.put_back(work));
        }

        let retry = self.queues[like].retry + 1;
        let queue = Queue {
            retry,
            work,
            ..self.queues[like].clone()
        };
        let id = self.add_queue(queue, self.ranks[like]);
        self.retry_queues.insert(like, id);
    }

    /// If a stage is done, lets those that wait for it start. Returns those that never will.
    fn release_followers(&mut self, stage: StageId) -> Vec<Blocked> {
        let mut blocked = Vec::new();
        let mut done = Vec::new();
        if self.progress[stage].open == 0 {
            done.push(stage);
        }
        while let Some(stage) = done.pop() {
            for follower in std::mem::take(&mut self.progress[stage].followers) {
                self.progress[follower].waiting_for -= 1;
                if self.progress[follower].waiting_for > 0 || self.progress[follower].open == 0 {
                    continue;
                }
                let failed_set_up = self.stages[follower]
                    .set_up_by
                    .iter()
                    .copied()
                    .find(|&set_up| self.progress[set_up].failed);
                for queue in self.progress[follower].queues.clone() {
                    self.change(queue, |backlog, _| {
                        if failed_set_up.is_some() {
                            backlog.clear();
                        }
                    });
                }
                if let Some(by) = failed_set_up {
                    self.progress[follower].open = 0;
                    self.progress[follower].failed = true;
                    blocked.push(Blocked {
                        stage: follower,
                        by,
                    });
                    done.push(follower);
                }
            }
        }
        blocked
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// What a ready queue needs, if one is left. With nothing running, that can never be had.
    pub fn stranded(&self) -> Option<&Needs> {
        self.ready.keys().next()
    }
}
