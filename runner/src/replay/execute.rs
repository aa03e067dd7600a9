//! Runs recorded processes as fixed batches.

use crate::found::{Finder, Opened};
use rockrun_framework::Inside;
use std::{collections::BTreeSet, sync::Arc, time::Instant};

use foldhash::{HashMap, HashSet};
use rockrun_bundler::SuiteId;
use rockrun_dispatch::{Batch, Dispatcher, Needs, Queue, Stage, StageId, Work};
use rockrun_record::{CaseId, Conditions, Header, Journal, NO_SHARD, Plan, ProcessId, Target};
use rockrun_sandbox::Workspace;

use super::{Replay, targets::with_fixtures};
use crate::{
    Observer, Result,
    engine::{Engine, Workload},
    fit::needs_of,
    queues::capacity_of,
    timings::suite_key,
    worker::Recipe,
};

/// One go at some targets.
pub(super) struct Trial<'a> {
    pub targets: &'a [Target],
    /// The first target's process runs these cases, in place of those that it had.
    pub only: Option<&'a [CaseId]>,
    pub rounds: u32,
}

impl Trial<'_> {
    fn narrowed_cases(&self, process: ProcessId) -> Option<&[CaseId]> {
        if process == self.targets[0].process {
            self.only
        } else {
            None
        }
    }

    /// The recorded plan, in which only the targets count.
    fn plan(&self, recorded: &Plan) -> Plan {
        let mut plan = recorded.clone();
        for case in &mut plan.cases {
            case.shard = NO_SHARD;
        }
        for case in self.targets.iter().filter_map(|target| target.case) {
            plan.cases[case].shard = 0;
        }
        for suite in &mut plan.suites {
            suite.rounds = self.rounds;
        }
        plan
    }
}

/// A replay's batches, each of which is a recorded process.
struct Repeating<'a> {
    replay: &'a Replay<'a>,
    trial: &'a Trial<'a>,
    finder: Finder,
}

impl Repeating<'_> {
    /// The cases after which a process can be stopped. With none, it runs to its end.
    fn stop_after(&self, process: ProcessId, workspace: Option<Workspace>) -> HashSet<CaseId> {
        let record = self.replay.recorded.record;
        // Kept files and shared output belong to the whole process, so can be compared only if all
        // of it runs.
        let has_shared_output = record
            .process(process)
            .end
            .as_ref()
            .is_some_and(|end| end.shared);
        if has_shared_output || !record.kept_files(process).is_empty() || workspace.is_some() {
            return HashSet::default();
        }
        let own = self
            .trial
            .targets
            .iter()
            .filter(|target| target.process == process);
        own.map(|target| target.case)
            .collect::<Option<_>>()
            .unwrap_or_default()
    }
}

impl Workload for Repeating<'_> {
    fn open(&mut self, plan: &Plan, batch: &Batch, inside: Inside) -> Result<Opened> {
        let secrets = &self.replay.recorded.testbed.secrets;
        self.finder.open(plan, batch.round, inside, secrets, None)
    }
    fn recipe(&self, _: &Plan, batch: &Batch) -> Result<Recipe> {
        let recorded = &self.replay.recorded;
        let process = batch.origin.expect("every queue has one");
        let workspace = self.replay.workspace(batch.suite, batch.round);
        let stop_after = self.stop_after(process, workspace);
        let clocks = recorded.record.clocks(process);
        let conditions = Conditions {
            suite: suite_key(recorded.testbed.suite(batch.suite)),
            gap: Some("was only replayed".into()),
            ..Conditions::default()
        };
        if self.trial.narrowed_cases(process).is_some() || recorded.has_concealed_cases(process) {
            let select_from = Some(self.replay.listings[&process].clone());
            return Ok(Recipe {
                launch: recorded.launch_without_cases(process)?,
                select_from,
                workspace,
                clocks,
                stop_after,
                conditions,
                ..Recipe::default()
            });
        }
        Ok(Recipe {
            launch: recorded.launch(process)?,
            workspace,
            clocks,
            stop_after,
            conditions,
            ..Recipe::default()
        })
    }
}

impl Replay<'_> {
    /// A workspace that no earlier round or trial has written in.
    pub(super) fn workspace(&self, suite: SuiteId, round: u32) -> Option<Workspace> {
        let workspaces = &self.recorded.testbed.open.order.workspace;
        Some(Workspace(
            workspaces[suite]?.0 + (self.rounds_done + round) * workspaces.len() as u32,
        ))
    }

    /// Runs the targets' processes after their fixtures.
    pub(super) fn execute(&mut self, trial: &Trial, observer: &dyn Observer) -> Result<Journal> {
        let processes = with_fixtures(
            self.recorded.record,
            &self.recorded.testbed.open.order,
            trial.targets,
        );
        let journal = self.execute_processes(&processes, trial, observer);
        self.rounds_done += trial.rounds;
        journal
    }

    pub(super) fn execute_processes(
        &self,
        processes: &BTreeSet<ProcessId>,
        trial: &Trial,
        observer: &dyn Observer,
    ) -> Result<Journal> {
        let testbed = &self.recorded.testbed;
        let mut header = Header {
            started: rockrun_registry::now(),
            ..self.header.clone()
        };
        if trial.only.is_some() {
            header.altered.push("fewer cases ran before it".into());
        }
        let plan = trial.plan(&self.recorded.record.plan);
        let mut journal = Journal::create(testbed.setup.fetcher.store, header, Arc::new(plan))?;
        let (queues, stages) = self.schedule(processes, trial);
        observer.begin(
            &journal.record,
            queues.iter().map(|queue| queue.work.len() as u64).sum(),
        );
        let engine = Engine {
            testbed,
            workload: &mut Repeating {
                replay: self,
                trial,
                finder: Finder::new(&self.recorded.record.plan, 0),
            },
            dispatcher: Dispatcher::new(queues, stages, HashMap::default(), capacity_of(testbed)),
            journal: &mut journal,
            observer,
            fail_fast: false,
            began: Instant::now(),
        };
        engine.drive();
        Ok(journal)
    }

    /// A queue and a stage for each process in each round. Those of a workspace follow one another.
    fn schedule(&self, processes: &BTreeSet<ProcessId>, trial: &Trial) -> (Vec<Queue>, Vec<Stage>) {
        let recorded = &self.recorded;
        let mut queues = Vec::new();
        let mut stages = Vec::new();
        let mut latest_in = HashMap::default();
        let mut latest_round = HashMap::default();
        for round in 0..trial.rounds {
            for &process in processes {
                let start = &recorded.record.process(process).start;
                let cases = trial.narrowed_cases(process).unwrap_or(&start.cases);
                let usual = needs_of(
                    &recorded.testbed,
                    start.suite,
                    recorded.record.plan.decision(cases[0]),
                );
                let stage = StageId::at(stages.len());
                queues.push(Queue {
                    stage,
                    suite: start.suite,
                    round,
                    needs: Needs {
                        gpus: recorded.gpus_for(process),
                        resources: Vec::new(),
                        ..usual
                    },
                    max_batch: usize::MAX,
                    origin: Some(process),
                    work: cases
                        .iter()
                        .map(|&case| Work {
                            case,
                            ..Work::default()
                        })
                        .collect(),
                    ..Queue::default()
                });
                let before = self
                    .workspace(start.suite, round)
                    .and_then(|workspace| latest_in.insert(workspace, stage));
                let mut after = Vec::from_iter(before);
                // Rounds draw the same random names, which must not meet in a shared place.
                if recorded.testbed.sandbox.has_shared_places() {
                    after.extend(latest_round.insert(process, stage));
                }
                stages.push(Stage {
                    after,
                    set_up_by: Vec::new(),
                });
            }
        }
        (queues, stages)
    }
}
