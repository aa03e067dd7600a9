//! A run's record: its plan, and its events folded together. Every report is a view of it.

use std::{fs::File, sync::Arc, time::Duration};

use rockrun_bundler::SuiteId;
use rockrun_registry::{Digest, Tree, position};

use crate::{
    Attempt, Case, CaseFlags, CaseId, Counts, Decision, End, Event, Expression, FootprintKey,
    Header, Outcome, Plan, Problem, ProcessId, Span, Start, Status, Stop,
};

position! {
    /// A position among a record's parts.
    pub struct PartId
}

pub struct Record {
    pub plan: Arc<Plan>,
    /// One for each host that took part: several if shards were merged.
    pub parts: Vec<Part>,
    pub processes: Vec<Process>,
    /// In order of arrival while the run lasts, and then by case.
    pub(crate) attempts: Vec<Attempt>,
    /// Each unchanged case with a footprint of its own, in the same order.
    pub(crate) inherited: Vec<(CaseId, FootprintKey)>,
    pub problems: Vec<Problem>,
    pub notes: Vec<String>,
}

pub struct Part {
    pub header: Header,
    pub duration: Duration,
    pub stop: Option<Stop>,
    pub(crate) log: File,
    /// The stored tree with the log and the kept files.
    pub files: Option<(Digest, Tree)>,

    /// The number that its first process has in the record.
    pub(crate) first_process: ProcessId,
}

pub struct Process {
    pub part: PartId,
    pub start: Start,
    pub(crate) launch: Option<Span>,
    /// Absent if rockrun was killed first.
    pub end: Option<End>,
    /// A GPU that it used went bad.
    pub lost_gpu: bool,
    withdrawn: Withdrawn,
}

/// What of a process does not count.
#[derive(Default)]
struct Withdrawn {
    all_attempts: bool,
    attempts_at: Vec<CaseId>,
    errors: bool,
}

/// What all the rounds of one case come to.
struct RoundResults {
    worst: Status,
    /// Some round makes the run fail.
    fails: bool,
    rounds_done: u32,
}

impl Record {
    pub fn new(plan: Arc<Plan>, header: Header, log: File) -> Self {
        // A run counts as interrupted until its last event says otherwise, since a killed run
        // writes none.
        let part = Part {
            header,
            duration: Duration::ZERO,
            stop: Some(Stop::Interrupted),
            log,
            files: None,
            first_process: ProcessId(0),
        };
        Self {
            plan,
            parts: vec![part],
            processes: Vec::new(),
            attempts: Vec::new(),
            inherited: Vec::new(),
            problems: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Folds an event in. `None` if it refers to what does not exist.
    pub fn apply(&mut self, event: Event) -> Option<()> {
        let is_case = |case: &CaseId| case.index() < self.plan.cases.len();
        let is_suite = |suite: SuiteId| suite.index() < self.plan.suites.len();
        let is_process = |process: ProcessId| process.index() < self.processes.len();
        match event {
            Event::Started(start) if is_suite(start.suite) && start.cases.iter().all(is_case) => {
                self.processes.push(Process {
                    part: PartId(0),
                    start,
                    launch: None,
                    end: None,
                    lost_gpu: false,
                    withdrawn: Withdrawn::default(),
                });
            }
            Event::Launched { process, launch } => {
                self.processes.get_mut(process.index())?.launch = Some(launch)
            }
            Event::Attempt(attempt) if is_case(&attempt.case) && is_process(attempt.process) => {
                self.attempts.push(attempt)
            }
            Event::Problem(problem)
                if is_suite(problem.suite) && problem.process.is_none_or(is_process) =>
            {
                self.problems.push(problem)
            }
            Event::Ended { process, end } => {
                let process = self.processes.get_mut(process.index())?;
                self.parts[0].duration = self.parts[0]
                    .duration
                    .max(process.start.at.saturating_add(end.duration));
                process.end = Some(end);
            }
            Event::DeviceLost {
                process,
                device,
                why,
                voided,
            } => {
                let process = self.processes.get_mut(process.index())?;
                process.withdrawn.attempts_at.extend(voided);
                process.lost_gpu = true;
                self.notes
                    .push(format!("the GPU {device} was retired: {why}"));
            }
            Event::Revised(revision) => Arc::make_mut(&mut self.plan).revise(&revision)?,
            Event::Superseded(process) => {
                let withdrawn = self.withdrawn(process)?;
                withdrawn.all_attempts = true;
                withdrawn.errors = true;
            }
            Event::Discounted { process, cases } => {
                self.withdrawn(process)?.attempts_at.extend(cases)
            }
            Event::Explained(process) => self.withdrawn(process)?.errors = true,
            Event::Inherited { footprint, cases } if cases.iter().all(is_case) => {
                let key = FootprintKey {
                    part: PartId(0),
                    id: footprint,
                };
                self.inherited
                    .extend(cases.into_iter().map(|case| (case, key)));
            }
            Event::Note(note) => self.notes.push(note),
            Event::Finished { duration, stop } => {
                self.parts[0].duration = duration;
                self.parts[0].stop = stop;
            }
            _ => return None,
        }
        Some(())
    }

    fn withdrawn(&mut self, process: ProcessId) -> Option<&mut Withdrawn> {
        Some(&mut self.processes.get_mut(process.index())?.withdrawn)
    }

    fn drop_what_is_withdrawn(&mut self) {
        let mut has_voids = false;
        for Process { withdrawn, .. } in &mut self.processes {
            withdrawn.attempts_at.sort_unstable();
            has_voids |= withdrawn.all_attempts || !withdrawn.attempts_at.is_empty();
        }
        if has_voids {
            for attempt in &mut self.attempts {
                let withdrawn = &self.processes[attempt.process].withdrawn;
                attempt.void |= withdrawn.all_attempts
                    || withdrawn.attempts_at.binary_search(&attempt.case).is_ok();
            }
        }
        self.problems.retain(|problem| match problem.process {
            Some(process) => !self.processes[process].withdrawn.errors,
            None => true,
        });
    }

    /// Sorts the attempts by case, which every reader of a record relies on. Errors that a lost GPU
    /// excuses become notes.
    pub fn settle(&mut self) {
        self.drop_what_is_withdrawn();
        self.inherited.sort_unstable();
        self.attempts.sort_by_cached_key(|attempt| {
            (attempt.case, self.processes[attempt.process].start.round)
        });
        for problem in std::mem::take(&mut self.problems) {
            if problem
                .process
                .is_some_and(|process| self.was_run_again(process))
            {
                let title = self.problem_title(&problem);
                self.notes.push(format!(
                    "this error came with a lost GPU, and all its cases ran again: {title}"
                ));
            } else {
                self.problems.push(problem);
            }
        }
    }

    /// Whether a process lost its GPU, counts for no case, and had every case repeated by a later
    /// one.
    fn was_run_again(&self, number: ProcessId) -> bool {
        let process = self.process(number);
        process.lost_gpu
            && process
                .start
                .cases
                .iter()
                .all(|&case| self.was_case_run_again(number, case))
    }

    /// Whether a case has no attempt that counts in this process, and has one in a later process of
    /// the same host and round.
    fn was_case_run_again(&self, number: ProcessId, case: CaseId) -> bool {
        let process = self.process(number);
        let mut is_repeated = false;
        for attempt in self
            .attempts_at(case)
            .iter()
            .filter(|attempt| !attempt.void)
        {
            if attempt.process == number {
                return false;
            }
            let other = self.process(attempt.process);
            if attempt.process > number
                && other.part == process.part
                && other.start.round == process.start.round
            {
                is_repeated = true;
            }
        }
        is_repeated
    }

    pub fn header(&self) -> &Header {
        &self.parts[0].header
    }

    pub fn process(&self, number: ProcessId) -> &Process {
        &self.processes[number]
    }

    pub fn process_ids(&self) -> impl DoubleEndedIterator<Item = ProcessId> + use<> {
        ProcessId::all(self.processes.len())
    }

    pub fn part_of(&self, process: ProcessId) -> &Part {
        &self.parts[self.process(process).part]
    }

    /// Every attempt of one process, in the order in which they ran.
    pub fn attempts_of(&self, process: ProcessId) -> Vec<&Attempt> {
        let cases = self
            .process(process)
            .start
            .cases
            .iter()
            .map(|&case| self.attempts_at(case));
        let mut attempts: Vec<_> = cases
            .flatten()
            .filter(|attempt| attempt.process == process)
            .collect();
        attempts.sort_by_key(|attempt| attempt.order);
        attempts
    }

    fn attempts_at(&self, case: CaseId) -> &[Attempt] {
        let rest = &self.attempts[self.attempts.partition_point(|attempt| attempt.case < case)..];
        &rest[..rest
            .iter()
            .take_while(|attempt| attempt.case == case)
            .count()]
    }

    pub fn case(&self, id: CaseId) -> Case<'_> {
        self.view(id, self.attempts_at(id))
    }

    /// The cases that this run answers for, in the plan's order.
    pub fn cases(&self) -> impl Iterator<Item = Case<'_>> {
        let mut shards: Vec<u32> = self
            .parts
            .iter()
            .map(|part| part.header.shard.index)
            .collect();
        shards.sort_unstable();
        let mut rest = self.attempts.as_slice();
        self.plan.ids().filter_map(move |id| {
            let count = rest.iter().take_while(|attempt| attempt.case == id).count();
            let attempts = rest.split_off(..count)?;
            let case = &self.plan.cases[id];
            let is_in_own_shard = shards.binary_search(&case.shard).is_ok();
            let never_existed =
                case.flags.may_not_exist() && attempts.iter().all(|attempt| attempt.void);
            if !is_in_own_shard || never_existed {
                return None;
            }
            let view = self.view(id, attempts);
            if case.flags.contains(CaseFlags::OPENED) && view.status == Status::Passed {
                return None;
            }
            Some(view)
        })
    }

    /// The cases that `keyword` matches. A whole name means that case, and not also those whose
    /// names contain it.
    pub fn named(&self, keyword: &Expression) -> Vec<Case<'_>> {
        let matches = |case: &Case| {
            let texts = [case.suite, case.name]
                .into_iter()
                .chain(self.plan.tags(case.id).iter().map(String::as_str));
            keyword.matches(&[&texts.collect::<Vec<_>>().join("\n").to_lowercase()])
        };
        let mut named: Vec<Case> = self.cases().filter(matches).collect();
        let text = keyword.to_string();
        if named
            .iter()
            .any(|case| Expression::quote(case.name) == text)
        {
            named.retain(|case| Expression::quote(case.name) == text);
        }
        named
    }

    fn view<'a>(&'a self, id: CaseId, attempts: &'a [Attempt]) -> Case<'a> {
        let decision = self.plan.decision(id);
        let suite = self.plan.suite(id);
        let results = self.combine_rounds(attempts, decision);
        let may_miss_rounds = self.plan.cases[id].flags.may_not_exist();
        let status = if decision.excluded {
            Status::Excluded
        } else if results.rounds_done == 0
            && self.plan.cases[id].flags.contains(CaseFlags::UNCHANGED)
        {
            Status::Unchanged
        } else if results.rounds_done < suite.rounds && !may_miss_rounds {
            // A missing round outweighs a pass, but does not hide a failure.
            results.worst.min(Status::NotRun)
        } else {
            results.worst
        };
        Case {
            id,
            suite: &suite.name,
            name: self.plan.name(id),
            status,
            decision,
            attempts,
            // A command runs the cases inside it whatever the policy says.
            fails: results.fails && !decision.excluded,
        }
    }

    /// Judges each round of one case on its own, and keeps the worst.
    fn combine_rounds(&self, attempts: &[Attempt], decision: &Decision) -> RoundResults {
        let round_of = |attempt: &Attempt| self.process(attempt.process).start.round;
        let part_of = |attempt: &Attempt| self.process(attempt.process).part;
        let mut results = RoundResults {
            worst: Status::Excluded,
            fails: false,
            rounds_done: 0,
        };
        for round in attempts.chunk_by(|a, b| round_of(a) == round_of(b)) {
            // A shard that ran twice has the round on two hosts. Neither is a retry of the other,
            // so the worse result stands, and the round counts once.
            let mut is_done = false;
            for on_one_host in round.chunk_by(|a, b| part_of(a) == part_of(b)) {
                let status = Status::of_round(on_one_host, decision);
                if status == Status::NotRun {
                    // All these attempts are void.
                    continue;
                }
                is_done = true;
                results.worst = results.worst.min(status);
                if self.fails_the_run(status, on_one_host[0].process, decision) {
                    results.fails = true;
                }
            }
            if is_done {
                results.rounds_done += 1;
            }
        }
        results
    }

    fn fails_the_run(&self, status: Status, process: ProcessId, decision: &Decision) -> bool {
        if status == Status::Flaky {
            let is_allowed = self.part_of(process).header.allow_flaky || decision.allows_flaky();
            return !is_allowed;
        }
        status.is_failure()
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for case in self.cases() {
            counts.add(case.status);
        }
        counts
    }

    /// Why cases were left, if some were.
    pub fn stop(&self) -> Option<&Stop> {
        let made_up_for = |part: &Part| {
            self.parts
                .iter()
                .any(|other| other.header.shard == part.header.shard && other.stop.is_none())
        };
        let stops = self
            .parts
            .iter()
            .filter(|part| !made_up_for(part))
            .filter_map(|part| part.stop.as_ref());
        // Any other reason goes before `--fail-fast`, since it makes the run incomplete.
        stops.min_by_key(|stop| **stop == Stop::FailFast)
    }

    pub fn outcome(&self) -> Outcome {
        let mut counts = Counts::default();
        let mut failed = !self.problems.is_empty();
        for case in self.cases() {
            counts.add(case.status);
            failed |= case.fails;
        }
        let ran = counts.total() - counts.of(Status::Excluded) - counts.of(Status::Skipped);
        // One shard may well hold only skipped cases, or none, so only a whole run is faulted for
        // it.
        let all_skipped = ran == 0 && counts.of(Status::Skipped) > 0 && self.is_whole();
        let all_gone = counts.total() == 0 && self.is_whole();
        if matches!(self.stop(), Some(Stop::Interrupted | Stop::CannotRun(_))) {
            Outcome::CouldNotRun
        } else if failed {
            Outcome::Failed
        } else if counts.of(Status::NotRun) > 0 {
            Outcome::CouldNotRun
        } else if self.plan.cases.is_empty() || all_gone || all_skipped {
            Outcome::NothingRan
        } else {
            Outcome::Passed
        }
    }

    /// The duration of the slowest shard.
    pub fn duration(&self) -> Duration {
        self.parts
            .iter()
            .map(|part| part.duration)
            .max()
            .unwrap_or_default()
    }

    /// Whether it covers every shard.
    pub fn is_whole(&self) -> bool {
        (0..self.header().shard.total).all(|index| {
            self.parts
                .iter()
                .any(|part| part.header.shard.index == index)
        })
    }
}
