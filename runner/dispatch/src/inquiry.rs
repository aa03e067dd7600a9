//! Finds the case to blame for what went wrong in a batch, by further processes, one at a time.
//!
//! 1. Cases that failed after others are tried in a fresh process. The first in it is as good as
//!    alone, so its failure stands, and any that passes is cleared.
//! 2. A bad exit is narrowed by halves.
//! 3. If something went wrong only in the batch, the batch is repeated. What goes wrong again
//!    follows from sharing a process, and is forgiven. Anything else is flaky.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use rockrun_record::{CaseId, ProcessId, Verdict};

use crate::Results;

/// How many failures of one suite are confirmed before the rest are taken at face value.
const BUDGET: u32 = 32;

/// A hang takes long to confirm, so it counts as this many failures.
const COST_OF_TIMEOUT: u32 = 8;

/// What a queue's cases may be tried apart for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Blame {
    /// Nothing. What happens in their batch stands.
    #[default]
    Batch,
    /// Their own failures, and a leak or a bad exit. What they do only in company is forgiven.
    Case,
    /// The same, but a bad exit is a checker's finding, and is never forgiven.
    Checked,
}

/// What trials have shown about earlier processes.
#[derive(Debug, PartialEq)]
pub enum Finding {
    /// Nothing that came of the process counts.
    Superseded(ProcessId),
    Discounted {
        process: ProcessId,
        cases: Vec<CaseId>,
    },
    /// The process's bad exit no longer counts.
    Explained(ProcessId),
    /// `cases` fail only when `after` ran before them.
    FailsOnlyAfter {
        cases: Vec<CaseId>,
        after: Vec<CaseId>,
    },
    /// These end badly only when they share a process.
    EndsBadlyTogether(Vec<CaseId>),
    /// Memory ran out while these shared a GPU.
    LackedMemory(Vec<CaseId>),
    /// No more of the suite's failures will be tried alone.
    BudgetSpent,
}

/// How much of a suite's [`BUDGET`] has gone.
#[derive(Default)]
pub(crate) struct Budget {
    spent: u32,
}

impl Budget {
    pub fn is_spent(&self) -> bool {
        self.spent >= BUDGET
    }

    fn spend(&mut self, verdict: Verdict, step: &mut Step) {
        let was_spent = self.is_spent();
        self.spent += if verdict == Verdict::TimedOut {
            COST_OF_TIMEOUT
        } else {
            1
        };
        if self.is_spent() && !was_spent {
            step.findings.push(Finding::BudgetSpent);
        }
    }
}

/// What follows from one trial.
#[derive(Default)]
pub(crate) struct Step {
    pub findings: Vec<Finding>,
    /// The cases whose failure now stands.
    pub failures: Vec<(CaseId, Verdict)>,
    /// The failures that will not get a trial.
    pub untried: Vec<(CaseId, Verdict)>,
    /// An error outside the cases now stands.
    pub has_error: bool,
    /// Cases to run as any others, since their process ended before its checks at exit.
    pub unchecked: Vec<CaseId>,
    /// `None` if the inquiry is over.
    pub next_trial: Option<Vec<CaseId>>,
}

enum Trial {
    Suspects(Vec<CaseId>),
    Part(Vec<CaseId>),
    Repeat,
}

/// What is known of a batch's bad exit.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Clean,
    Untraced,
    Traced,
    /// It cannot be forgiven, since some case could not be tried.
    Untraceable,
}

pub(crate) struct Inquiry {
    origin: ProcessId,
    blame: Blame,
    /// The batch's cases with their verdicts, in the order in which they ran.
    ran: Vec<(CaseId, Verdict)>,
    ended_early: bool,
    suspects: VecDeque<(CaseId, Verdict)>,
    /// How many suspects the next trial takes. It grows while they pass, since one case that
    /// wrecks a GPU context fails thousands after it.
    group: usize,
    cleared: HashSet<CaseId>,
    blamed: HashSet<CaseId>,
    exit: Exit,
    /// The sets of cases that may hold the cause of the bad exit. The last is tried first.
    parts: Vec<Vec<CaseId>>,
    trial: Trial,
}

impl Inquiry {
    /// `None` if there is nothing to find out. `suspects` are in the order in which they ran.
    pub fn open(blame: Blame, results: &Results, suspects: &[(CaseId, Verdict)]) -> Option<Self> {
        let has_bad_exit = results.has_bad_exit && blame != Blame::Batch;
        if suspects.is_empty() && !has_bad_exit {
            return None;
        }
        let mut inquiry = Self {
            origin: results.process,
            blame,
            ran: results.verdicts.clone(),
            ended_early: results.ended_early(),
            suspects: suspects.iter().copied().collect(),
            group: 1,
            cleared: HashSet::default(),
            blamed: HashSet::default(),
            exit: Exit::Clean,
            parts: Vec::new(),
            trial: Trial::Repeat,
        };
        if has_bad_exit {
            inquiry.exit = Exit::Untraced;
            inquiry.push_halves(&cases_of(&results.verdicts));
        }
        Some(inquiry)
    }

    fn push_halves(&mut self, cases: &[CaseId]) {
        let (first, second) = cases.split_at(cases.len() / 2);
        for half in [second, first] {
            if !half.is_empty() {
                self.parts.push(half.to_vec());
            }
        }
    }

    /// Takes the results of the trial that was asked for last.
    pub fn step(&mut self, results: &Results, budget: &mut Budget) -> Step {
        let mut step = Step::default();
        match std::mem::replace(&mut self.trial, Trial::Repeat) {
            Trial::Suspects(tried) => self.judge_suspects(tried.len(), results, budget, &mut step),
            Trial::Part(part) => self.judge_part(&part, results, budget, &mut step),
            Trial::Repeat => {
                self.judge_repeat(results, &mut step);
                return step;
            }
        }
        self.choose_trial(budget, &mut step);
        step
    }

    pub fn choose_trial(&mut self, budget: &Budget, step: &mut Step) {
        if budget.is_spent() {
            step.untried.extend(self.suspects.drain(..));
            if !self.parts.is_empty() {
                self.parts.clear();
                self.exit = Exit::Untraceable;
            }
        }
        if !self.suspects.is_empty() {
            let group = self.suspects.iter().take(self.group);
            let cases: Vec<CaseId> = group.map(|&(case, _)| case).collect();
            self.trial = Trial::Suspects(cases.clone());
            step.next_trial = Some(cases);
        } else if let Some(part) = self.parts.pop() {
            self.trial = Trial::Part(part.clone());
            step.next_trial = Some(part);
        } else if self.exit == Exit::Untraced && self.blame == Blame::Case {
            step.next_trial = Some(cases_of(&self.ran));
        } else {
            match self.exit {
                Exit::Clean => {}
                Exit::Traced => step.findings.push(Finding::Explained(self.origin)),
                Exit::Untraced | Exit::Untraceable => step.has_error = true,
            }
            let last = self
                .ran
                .iter()
                .rposition(|(case, _)| self.cleared.contains(case));
            step.next_trial = last.map(|last| cases_of(&self.ran[..=last]));
        }
    }

    /// The case's attempt in a trial takes the place of that in the batch.
    fn blame(&mut self, case: CaseId, verdict: Verdict, budget: &mut Budget, step: &mut Step) {
        if self.blamed.insert(case) {
            self.cleared.remove(&case);
            step.findings.push(Finding::Discounted {
                process: self.origin,
                cases: vec![case],
            });
            step.failures.push((case, verdict));
            budget.spend(verdict, step);
        }
    }

    fn judge_suspects(
        &mut self,
        count: usize,
        results: &Results,
        budget: &mut Budget,
        step: &mut Step,
    ) {
        let tried: Vec<(CaseId, Verdict)> = self.suspects.drain(..count).collect();
        step.has_error |= results.has_error;
        let Some(&(first, first_verdict)) = results.verdicts.first() else {
            // The trial got nowhere, and so would another.
            return step.failures.extend(tried);
        };
        if first_verdict.is_bad() {
            self.blame(first, first_verdict, budget, step);
        }
        let verdicts: HashMap<CaseId, Verdict> = results.verdicts.iter().copied().collect();
        let mut passed = 0;
        let mut undecided = Vec::new();
        for &(case, in_batch) in tried.iter().rev() {
            if verdicts.get(&case).is_some_and(|verdict| !verdict.is_bad()) {
                self.cleared.insert(case);
                passed += 1;
            } else if case != first {
                self.suspects.push_front((case, in_batch));
                undecided.push(case);
            }
        }
        self.group = if passed == count {
            2 * count
        } else {
            passed.max(1)
        };
        if !undecided.is_empty() {
            step.findings.push(Finding::Discounted {
                process: results.process,
                cases: undecided,
            });
        }
    }

    fn judge_part(
        &mut self,
        part: &[CaseId],
        results: &Results,
        budget: &mut Budget,
        step: &mut Step,
    ) {
        let is_clean =
            !results.has_error && !results.has_bad_exit && results.verdicts.len() == part.len();
        if let [(case, verdict)] = results.verdicts[..]
            && part.len() == 1
            && results.has_bad_exit
        {
            self.blame(case, verdict, budget, step);
            step.has_error |= results.has_error;
            if self.exit == Exit::Untraced {
                self.exit = Exit::Traced;
            }
            return;
        }
        step.findings.push(Finding::Superseded(results.process));
        if is_clean && !results.ended_early() {
            return;
        }
        if part.len() > 1 {
            self.push_halves(part);
        } else if !is_clean {
            self.exit = Exit::Untraceable;
        }
    }

    fn judge_repeat(&mut self, results: &Results, step: &mut Step) {
        step.findings.push(Finding::Superseded(results.process));
        if self.exit == Exit::Untraced && self.blame == Blame::Case {
            if results.has_bad_exit {
                step.findings.push(Finding::Explained(self.origin));
                step.findings
                    .push(Finding::EndsBadlyTogether(cases_of(&self.ran)));
            } else {
                step.has_error = true;
            }
        }
        if self.ended_early && self.blamed.is_empty() {
            let passed = self.ran.iter().filter(|(_, verdict)| !verdict.is_bad());
            step.unchecked = passed.map(|&(case, _)| case).collect();
        }
        let mut forgiven = Vec::new();
        for &(case, verdict) in &results.verdicts {
            if verdict.is_bad() && self.cleared.contains(&case) {
                forgiven.push(case);
            }
        }
        let Some(&first) = forgiven.first() else {
            return;
        };
        let mut after = cases_of(&self.ran);
        after.truncate(after.iter().position(|&case| case == first).unwrap_or(0));

        step.findings.push(Finding::Discounted {
            process: self.origin,
            cases: forgiven.clone(),
        });
        step.findings.push(Finding::FailsOnlyAfter {
            cases: forgiven,
            after,
        });
    }
}

fn cases_of(verdicts: &[(CaseId, Verdict)]) -> Vec<CaseId> {
    verdicts.iter().map(|&(case, _)| case).collect()
}
