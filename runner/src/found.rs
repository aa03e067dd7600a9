//! Gives the cases that came to light inside a process their places in the plan.

use foldhash::{HashMap, HashSet};
use rockrun_bundler::SuiteId;
use rockrun_framework::{Found, Inside, Listing};
use rockrun_record::{
    Attempt, CaseFlags, CaseId, Event, NO_SHARD, Plan, ProcessId, Revision, Secrets, Verdict,
    some_of,
};

use crate::Result;

/// Puts cases that the plan lacks to the selection and the policy, as cases inside a planned one.
pub(crate) type PlanNew<'a> = &'a dyn Fn(CaseId, &Listing) -> Result<Plan>;

/// What a process with cases inside it adds to the run.
pub(crate) struct Opened {
    pub revision: Vec<Event>,
    pub attempts: Vec<Event>,
    /// The verdict by which its one planned case is retried, and holds up the cases that need it.
    pub verdict: Verdict,
}

/// One run's knowledge of the cases that such processes have had.
pub(crate) struct Finder {
    /// The shard that runs here.
    shard: u32,
    by_name: HashMap<SuiteId, HashMap<Box<str>, CaseId>>,
    /// The suites whose planned cases are in `by_name` too.
    indexed: HashSet<SuiteId>,
    /// For a round and a case, the planned case in which it failed. Passing inside another is no
    /// retry.
    failed_in: HashMap<(u32, CaseId), CaseId>,
    /// The suites that run whole in place of their planned cases.
    replaced: HashMap<SuiteId, Replaced>,
}

struct Replaced {
    /// The entries that have yet to run to their end.
    entries: HashSet<CaseId>,
    /// The planned cases that none has run so far.
    unseen: HashSet<CaseId>,
}

impl Finder {
    pub fn new(plan: &Plan, shard: u32) -> Self {
        let mut by_name = HashMap::<SuiteId, HashMap<_, _>>::default();
        for (id, case) in plan.ids().zip(&plan.cases) {
            if case.flags.contains(CaseFlags::FOUND) {
                by_name
                    .entry(case.suite)
                    .or_default()
                    .insert(plan.name(id).into(), id);
            }
        }
        Self {
            shard,
            by_name,
            indexed: HashSet::default(),
            failed_in: HashMap::default(),
            replaced: HashMap::default(),
        }
    }

    /// From now on, `entries` run in place of `cases`.
    pub fn replace(&mut self, suite: SuiteId, cases: HashSet<CaseId>, entries: HashSet<CaseId>) {
        self.replaced.insert(
            suite,
            Replaced {
                entries,
                unseen: cases,
            },
        );
        self.failed_in
            .retain(|_, whole| !self.replaced[&suite].entries.contains(whole));
    }

    /// With no `plan_new`, as in a replay, cases that the plan lacks are left out.
    pub fn open(
        &mut self,
        plan: &Plan,
        round: u32,
        mut inside: Inside,
        secrets: &Secrets,
        plan_new: Option<PlanNew>,
    ) -> Result<Opened> {
        let whole = inside.whole.case;
        let suite = plan.cases[whole].suite;
        let mut verdict = inside.whole.verdict;
        if plan.decision(whole).known_failure().is_some() {
            // The rule is about the command as a whole.
            return Ok(Opened {
                revision: Vec::new(),
                attempts: vec![Event::Attempt(inside.whole)],
                verdict,
            });
        }
        if plan.cases[whole].flags.contains(CaseFlags::WHOLE) {
            self.index(plan, suite);
            if verdict == Verdict::Passed {
                // A case may start another program, and expect that to fail.
                let known = &self.by_name[&suite];
                inside.cases.retain(|case| {
                    !case.report.verdict.is_bad()
                        || known.contains_key(&*secrets.conceal(&case.name))
                });
            }
        }
        let has_failure = inside.cases.iter().any(|case| case.report.verdict.is_bad());
        if verdict == Verdict::Failed && has_failure && inside.is_complete {
            verdict = Verdict::Passed;
            inside.whole.verdict = verdict;
        }

        let mut revision = Revision {
            opened: vec![whole],
            ..Revision::default()
        };
        if let Some(plan_new) = plan_new {
            revision.added = self.add_new(plan, whole, &inside.cases, secrets, plan_new)?;
        }
        let process = inside.whole.process;
        let mut attempts = self.attempts(plan, whole, process, inside.cases, secrets);
        attempts.retain(|attempt| self.counts(round, whole, attempt));
        for attempt in &attempts {
            let decision = match attempt.case.index().checked_sub(plan.cases.len()) {
                Some(added) => revision.added.decision(CaseId::at(added)),
                None => plan.decision(attempt.case),
            };
            if !decision.excluded
                && decision.retries_after(attempt.verdict).is_some()
                && !verdict.is_bad()
            {
                verdict = Verdict::Failed;
            }
        }
        let mut events = Vec::new();
        if let Some(gone) = self.gone(suite, whole, &attempts, inside.is_complete) {
            let suite = &plan.suites[suite].name;
            let names = some_of(&Vec::from_iter(gone.iter().map(|&id| plan.name(id))));
            events.push(Event::Note(format!(
                "{suite} listed these, and does not run them: {names}"
            )));
            revision.gone = gone;
        }
        events.push(Event::Revised(Box::new(revision)));
        attempts.push(inside.whole);
        Ok(Opened {
            revision: events,
            attempts: attempts.into_iter().map(Event::Attempt).collect(),
            verdict,
        })
    }

    fn index(&mut self, plan: &Plan, suite: SuiteId) {
        if self.indexed.insert(suite) {
            let own = plan.ids().filter(|&id| plan.cases[id].suite == suite);
            self.by_name
                .entry(suite)
                .or_default()
                .extend(own.map(|id| (plan.name(id).into(), id)));
        }
    }

    fn add_new(
        &mut self,
        plan: &Plan,
        whole: CaseId,
        cases: &[Found],
        secrets: &Secrets,
        plan_new: PlanNew,
    ) -> Result<Plan> {
        let known = self.by_name.entry(plan.cases[whole].suite).or_default();
        let mut listing = Listing::default();
        for case in cases {
            if !known.contains_key(&*secrets.conceal(&case.name)) {
                listing.push(&case.name, Vec::new(), CaseFlags::FOUND);
            }
        }
        if listing.is_empty() {
            return Ok(Plan::default());
        }
        let added = plan_new(whole, &listing)?;
        for id in added.ids() {
            known.insert(
                added.name(id).into(),
                CaseId::at(plan.cases.len() + id.index()),
            );
        }
        Ok(added)
    }

    /// The attempts at those of `cases` that are this host's to report.
    fn attempts(
        &self,
        plan: &Plan,
        whole: CaseId,
        process: ProcessId,
        cases: Vec<Found>,
        secrets: &Secrets,
    ) -> Vec<Attempt> {
        let Some(known) = self.by_name.get(&plan.cases[whole].suite) else {
            return Vec::new();
        };
        let mut attempts = Vec::new();
        for (case, order) in cases.into_iter().zip(0..) {
            let Some(&id) = known.get(&*secrets.conceal(&case.name)) else {
                continue;
            };
            let shard = plan
                .cases
                .get(id.index())
                .map_or(self.shard, |planned| planned.shard);
            if shard == self.shard || shard == NO_SHARD {
                attempts.push(case.report.into_attempt(id, process, order, secrets));
            }
        }
        attempts
    }

    /// Notes a failure, and says whether an attempt is to be recorded.
    fn counts(&mut self, round: u32, whole: CaseId, attempt: &Attempt) -> bool {
        if attempt.verdict.is_bad() {
            self.failed_in.entry((round, attempt.case)).or_insert(whole);
            return true;
        }
        self.failed_in
            .get(&(round, attempt.case))
            .is_none_or(|&other| other == whole)
    }

    /// The planned cases that turn out not to exist, once all of a suite's entries have run.
    fn gone(
        &mut self,
        suite: SuiteId,
        whole: CaseId,
        attempts: &[Attempt],
        is_complete: bool,
    ) -> Option<Vec<CaseId>> {
        let replaced = self.replaced.get_mut(&suite)?;
        for attempt in attempts {
            replaced.unseen.remove(&attempt.case);
        }
        if is_complete {
            replaced.entries.remove(&whole);
        }
        if !replaced.entries.is_empty() || replaced.unseen.is_empty() {
            return None;
        }
        let mut gone: Vec<CaseId> = replaced.unseen.drain().collect();
        gone.sort_unstable();
        Some(gone)
    }
}
