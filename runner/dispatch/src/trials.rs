//! Gives inquiries their trials, as batches like any other.

use rockrun_record::{CaseId, Verdict};

use crate::{
    Blame, Consequences, Dispatcher, Queue, QueueId, Results, Retries, Work,
    inquiry::{Inquiry, Step},
};

fn work_of(cases: impl IntoIterator<Item = CaseId>) -> Vec<Work> {
    cases
        .into_iter()
        .map(|case| Work {
            case,
            ..Work::default()
        })
        .collect()
}

impl Dispatcher {
    /// A lost GPU explains enough.
    fn may_inquire(&self, queue: QueueId, results: &Results) -> bool {
        let budget = self.budgets.get(&self.queues[queue].suite);
        results.lost.is_empty() && budget.is_none_or(|budget| !budget.is_spent())
    }

    /// The cases whose failure may be the fault of those that ran before them.
    pub(super) fn suspects(
        &self,
        queue: QueueId,
        results: &Results,
        retries: Retries,
    ) -> Vec<(CaseId, Verdict)> {
        let mut suspects = Vec::new();
        if self.queues[queue].blame == Blame::Batch || !self.may_inquire(queue, results) {
            return suspects;
        }
        for &(case, verdict) in results.verdicts.iter().skip(1) {
            if verdict.is_bad() && verdict != Verdict::Unclear && retries(case, verdict).is_some() {
                suspects.push((case, verdict));
            }
        }
        suspects
    }

    /// Says whether the batch called for one.
    pub(super) fn open_inquiry(
        &mut self,
        source: QueueId,
        results: &Results,
        suspects: &[(CaseId, Verdict)],
    ) -> bool {
        if !self.may_inquire(source, results) {
            return false;
        }
        let Queue { suite, blame, .. } = self.queues[source];
        let Some(mut inquiry) = Inquiry::open(blame, results, suspects) else {
            return false;
        };
        let mut step = Step::default();
        inquiry.choose_trial(self.budgets.entry(suite).or_default(), &mut step);
        let trials = Queue {
            max_batch: usize::MAX,
            cost_per_pair: 0.0,
            whole: None,
            is_trial: true,
            ..self.queues[source].alone()
        };
        // Trials go first, so that a failure is known early.
        let trials = self.add_queue(trials, 0);
        self.inquiries.insert(trials, (inquiry, source));
        self.queue_trial(trials, step.next_trial);
        true
    }

    fn queue_trial(&mut self, trials: QueueId, cases: Option<Vec<CaseId>>) {
        let Some(cases) = cases else {
            self.inquiries.remove(&trials);
            return;
        };
        self.progress[self.queues[trials].stage].open += cases.len();
        self.change(trials, |backlog, _| backlog.put_back(work_of(cases)));
    }

    pub(super) fn finish_trial(
        &mut self,
        trials: QueueId,
        results: &Results,
        retries: Retries,
    ) -> Consequences {
        let Queue {
            suite,
            round,
            stage,
            ..
        } = self.queues[trials];
        let (inquiry, source) = self
            .inquiries
            .get_mut(&trials)
            .expect("it is a queue of trials");
        let source = *source;
        let mut step = inquiry.step(results, self.budgets.entry(suite).or_default());
        if self.queues[source].needs.may_share_gpu() {
            self.run_alone(source, work_of(step.untried.iter().map(|&(case, _)| case)));
        } else {
            step.failures.append(&mut step.untried);
        }
        self.queue_trial(trials, step.next_trial);
        if !step.unchecked.is_empty() {
            self.progress[stage].open += step.unchecked.len();
            self.set_apart(source, work_of(step.unchecked));
        }
        let work = work_of(step.failures.iter().map(|&(case, _)| case));
        let standing = Results {
            verdicts: step.failures,
            ..Results::default()
        };
        let fates = self.fates(round, &standing, &Default::default(), retries);
        let mut consequences = self.carry_out(source, &work, fates);
        consequences.findings = step.findings;
        consequences.fails |= step.has_error;
        consequences
    }
}
