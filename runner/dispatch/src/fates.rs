//! What becomes of each case of a batch that has ended: it is settled, or has another attempt.

use foldhash::HashSet;
use rockrun_record::{CaseId, Verdict};

use crate::{Consequences, Dispatcher, Queue, QueueId, Results, Retries, Work, company::Doubts};

#[derive(Clone, Copy, Default)]
pub(super) struct History {
    retries: u32,
    moved: bool,
    unclear: bool,
}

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

/// What is left to do for the cases of a batch that got a verdict.
#[derive(Default)]
pub(super) struct Fates {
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

    pub(super) fn finish_batch(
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
    pub(super) fn carry_out(
        &mut self,
        queue: QueueId,
        work: &[Work],
        fates: Fates,
    ) -> Consequences {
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
    pub(super) fn fates(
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
    pub(super) fn set_apart(&mut self, like: QueueId, work: Vec<Work>) {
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
}
