//! Lets each stage start once those that it waits for are done.

use crate::{Dispatcher, Queue, QueueId, StageId, pace::Backlog};

/// Something that waits for others: a suite in a run, a process in a replay.
#[derive(Clone, Debug, Default)]
pub struct Stage {
    pub after: Vec<StageId>,
    /// Those of them whose failure leaves this one unrun.
    pub set_up_by: Vec<StageId>,
}

/// A stage that will not run.
#[derive(Debug, PartialEq)]
pub struct Blocked {
    pub stage: StageId,
    /// The set-up that failed.
    pub by: StageId,
}

#[derive(Default)]
pub(super) struct Progress {
    pub waiting_for: usize,
    pub followers: Vec<StageId>,
    pub queues: Vec<QueueId>,
    /// Cases not yet settled.
    pub open: usize,
    pub failed: bool,
}

pub(super) fn progress_at_start(
    stages: &[Stage],
    queues: &[Queue],
    backlogs: &[Backlog],
) -> Vec<Progress> {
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

impl Dispatcher {
    /// If a stage is done, lets those that wait for it start. Returns those that never will.
    pub(super) fn release_followers(&mut self, stage: StageId) -> Vec<Blocked> {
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
}
