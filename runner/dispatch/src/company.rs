//! Keeps the sharing of a GPU from deciding a verdict: what goes wrong in company runs again alone.

use foldhash::HashSet;
use rockrun_record::{CaseId, Verdict};

use crate::{
    Consequences, Dispatcher, Finding, Needs, Queue, QueueId, Results, Retries, Sharing, Work,
};

/// The cases of a batch whose verdicts may be the doing of another process.
#[derive(Default)]
pub(super) struct Doubts {
    /// They skipped themselves, or memory ran out. What they do alone takes the place of that.
    pub excused: HashSet<CaseId>,
    /// Their failure counts, so they are flaky if they pass alone.
    pub failed: HashSet<CaseId>,
}

impl Doubts {
    pub fn of(work: &[Work], results: &Results, retries: Retries) -> Self {
        let used_to_skip: HashSet<CaseId> = work
            .iter()
            .filter(|work| work.skips)
            .map(|work| work.case)
            .collect();
        let mut doubts = Self::default();
        for &(case, verdict) in &results.verdicts {
            let is_new_skip = verdict == Verdict::Skipped && !used_to_skip.contains(&case);
            if is_new_skip || results.lacked_memory.contains(&case) {
                doubts.excused.insert(case);
            } else if verdict.is_bad()
                && verdict != Verdict::Unclear
                && retries(case, verdict).is_some()
            {
                doubts.failed.insert(case);
            }
        }
        doubts
    }

    pub fn has(&self, case: CaseId) -> bool {
        self.excused.contains(&case) || self.failed.contains(&case)
    }
}

impl Queue {
    /// The same, with its GPUs to itself.
    pub(super) fn alone(&self) -> Self {
        Self {
            needs: Needs {
                sharing: Sharing::Alone,
                ..self.needs.clone()
            },
            ..self.clone()
        }
    }
}

impl Dispatcher {
    /// Notes which running processes the one in `slot` shares a GPU with.
    pub(super) fn note_company(&mut self, slot: u32) {
        let devices = self.running[&slot].devices.clone();
        let mut has_company = false;
        for (&other, running) in &mut self.running {
            if other != slot
                && running
                    .devices
                    .iter()
                    .any(|device| devices.contains(device))
            {
                running.had_company = true;
                has_company = true;
            }
        }
        self.running
            .get_mut(&slot)
            .expect("it has just started")
            .had_company = has_company;
    }

    /// Queues cases to run as they did, with the same random draws, and with their GPUs to themselves.
    pub(super) fn run_alone(&mut self, like: QueueId, work: Vec<Work>) {
        if work.is_empty() {
            return;
        }
        self.progress[self.queues[like].stage].open += work.len();
        if let Some(&queue) = self.lone_queues.get(&like) {
            return self.change(queue, |backlog, _| backlog.put_back(work));
        }
        let queue = self.add_queue(
            Queue {
                work,
                ..self.queues[like].alone()
            },
            self.ranks[like],
        );
        self.lone_queues.insert(like, queue);
    }

    /// For a process that went wrong outside its cases.
    pub(super) fn start_again_alone(
        &mut self,
        queue: QueueId,
        work: Vec<Work>,
        results: &Results,
    ) -> Consequences {
        let mut consequences = Consequences::default();
        if results.error_is_lack_of_memory {
            consequences
                .findings
                .push(Finding::Superseded(results.process));
            consequences.findings.push(Finding::LackedMemory(
                work.iter().map(|work| work.case).collect(),
            ));
        } else {
            consequences.fails = results.has_error;
        }
        self.run_alone(queue, work);
        consequences
    }

    pub(super) fn clear_up(
        &mut self,
        queue: QueueId,
        work: &[Work],
        doubts: &Doubts,
        results: &Results,
    ) -> Vec<Finding> {
        self.run_alone(
            queue,
            work.iter()
                .filter(|work| doubts.has(work.case))
                .copied()
                .collect(),
        );
        let mut findings = Vec::new();
        if !doubts.excused.is_empty() && work.len() == 1 && !results.has_error {
            // A command may have had cases inside it.
            findings.push(Finding::Superseded(results.process));
        } else if !doubts.excused.is_empty() {
            let cases = work
                .iter()
                .map(|work| work.case)
                .filter(|case| doubts.excused.contains(case));
            findings.push(Finding::Discounted {
                process: results.process,
                cases: cases.collect(),
            });
        }
        if !doubts.excused.is_empty() && !results.lacked_memory.is_empty() {
            findings.push(Finding::LackedMemory(
                results.lacked_memory.iter().copied().collect(),
            ));
        }
        findings
    }
}
