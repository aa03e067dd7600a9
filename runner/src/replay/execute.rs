//! Runs recorded processes as fixed batches.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use foldhash::{HashMap, HashSet};

use super::{Replay, Target, with_fixtures};
use crate::{
    Observer, Result,
    dispatch::{Batch, Dispatcher, Needs, Queue, Stage, Work},
    engine::{Engine, Workload},
    plan::{NO_SHARD, Plan},
    record::{CaseFlags, Header, Journal, Launch},
    worker::Recipe,
};

/// A replay's batches, each of which is a recorded process.
struct Recorded<'a> {
    replay: &'a Replay<'a>,
    targets: &'a [Target],
    /// The first target's process runs fewer cases than it did.
    is_narrowed: bool,
}

impl Workload for Recorded<'_> {
    fn recipe(&self, _: &Plan, batch: &Batch) -> Result<Recipe> {
        let (replay, process) = (self.replay, batch.origin.expect("every queue has one"));
        let own: Option<HashSet<u32>> =
            self.targets.iter().filter(|target| target.process == process).map(|target| target.case).collect();
        // Kept files and shared output belong to the whole process, so can be compared only if all of it runs.
        let whole = replay.original.process(process).end.as_ref().is_some_and(|end| end.shared)
            || !replay.original.kept_files(process).is_empty();
        let workspace = replay.workspace(batch.suite, batch.round);
        let stop_after = own.filter(|_| !whole && workspace.is_none()).unwrap_or_default();
        if (self.is_narrowed && process == self.targets[0].process) || replay.has_concealed_cases(process) {
            let select_from = Some(replay.listings[&process].clone());
            return Ok(Recipe { launch: replay.launch_without_cases(process)?, select_from, workspace, stop_after });
        }
        Ok(Recipe { launch: replay.launch(process)?, select_from: None, workspace, stop_after })
    }
}

impl Replay<'_> {
    /// Whether the recorded launch lacks the real names of some cases, which hold a secret.
    pub(super) fn has_concealed_cases(&self, process: u32) -> bool {
        let cases = &self.original.process(process).start.cases;
        cases.iter().any(|&id| self.original.plan.cases[id as usize].flags.contains(CaseFlags::CONCEALED))
    }

    /// What the process would be started with before any cases are chosen, with its recorded variables.
    pub(super) fn launch_without_cases(&self, process: u32) -> Result<Launch> {
        let suite = &self.session.bundle.suites[self.original.process(process).start.suite as usize];
        let fresh = self.session.launch(suite, &Default::default(), self.original.part_of(process).header.seed);
        let Launch { env, passed, .. } = self.launch(process)?;
        Ok(Launch { env, passed, ..fresh })
    }

    /// The recorded launch, with any variables that the user gives now.
    pub(super) fn launch(&self, process: u32) -> Result<Launch> {
        let mut launch = self.original.launch(process)?;
        let given = &self.session.variables;
        launch.env.extend(given.recorded.clone());
        launch.passed.retain(|name| !given.recorded.contains_key(name));
        let added: Vec<String> = given.passed.keys().filter(|name| !launch.passed.contains(name)).cloned().collect();
        launch.passed.extend(added);
        Ok(launch)
    }

    /// A workspace that no earlier round or trial has written in.
    pub(super) fn workspace(&self, suite: u32, round: u32) -> Option<u32> {
        Some(self.workspaces[suite as usize]? + (self.generation + round) * self.workspaces.len() as u32)
    }

    /// Runs the targets' processes after their fixtures. With `only`, the one target's process runs just those cases.
    pub(super) fn execute(
        &mut self,
        targets: &[Target],
        only: Option<&[u32]>,
        rounds: u32,
        observer: &dyn Observer,
    ) -> Result<Journal> {
        let processes = with_fixtures(self.original, &self.workspaces, targets);
        let journal = self.execute_processes(&processes, targets, only, rounds, observer);
        self.generation += rounds;
        journal
    }

    pub(super) fn execute_processes(
        &self,
        processes: &BTreeSet<u32>,
        targets: &[Target],
        only: Option<&[u32]>,
        rounds: u32,
        observer: &dyn Observer,
    ) -> Result<Journal> {
        let (original, session) = (self.original, &self.session);
        let narrowed = |process: u32| only.filter(|_| process == targets[0].process);
        let mut plan = Plan::clone(&original.plan);
        plan.cases.iter_mut().for_each(|case| case.shard = NO_SHARD);
        targets.iter().filter_map(|target| target.case).for_each(|case| plan.cases[case as usize].shard = 0);
        plan.suites.iter_mut().for_each(|suite| suite.rounds = rounds);

        let (mut queues, mut stages, mut latest) = (Vec::new(), Vec::new(), HashMap::default());
        for (round, &process) in (0..rounds).flat_map(|round| processes.iter().map(move |process| (round, process))) {
            let (start, stage) = (&original.process(process).start, stages.len() as u32);
            let cases = narrowed(process).unwrap_or(&start.cases);
            let needs = session.needs(&session.bundle.suites[start.suite as usize], original.plan.decision(cases[0]));
            let needs = Needs { gpus: session.gpus_as_recorded(original, process), resources: Vec::new(), ..needs };
            let work = cases.iter().map(|&case| Work { case, ..Work::default() }).collect();
            queues.push(Queue {
                stage,
                suite: start.suite,
                round,
                needs,
                max_batch: usize::MAX,
                origin: Some(process),
                work,
                ..Queue::default()
            });
            let before = self.workspace(start.suite, round).and_then(|workspace| latest.insert(workspace, stage));
            stages.push(Stage { after: before.into_iter().collect(), set_up_by: Vec::new() });
        }

        let recorded = &original.part_of(targets[0].process).header;
        let mut altered = self.altered.clone();
        altered.extend(only.map(|_| "fewer cases ran before it".into()));
        let header =
            Header { seed: recorded.seed, replay_of: Some(self.digest), altered, ..session.header(self.host.clone()) };
        let mut journal = Journal::create(session.fetcher.store, header, Arc::new(plan))?;
        observer.begin(&journal.record, queues.iter().map(|queue| queue.work.len() as u64).sum());
        let dispatcher = Dispatcher::new(queues, stages, HashMap::default(), session.places());
        let mut workload = Recorded { replay: self, targets, is_narrowed: only.is_some() };
        Engine {
            session,
            workload: &mut workload,
            dispatcher,
            journal: &mut journal,
            observer,
            fail_fast: false,
            began: Instant::now(),
        }
        .drive();
        Ok(journal)
    }
}
