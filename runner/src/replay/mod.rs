//! Runs recorded processes again, and measures how like the record they came out.

mod bisect;
mod compare;
mod interact;
mod minimize;
mod patch;

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Instant};

use foldhash::{HashMap, HashSet};
use rockrun_registry::Digest;

pub use self::{
    bisect::{Bisection, Probe, bisect},
    compare::{Comparison, Likeness},
    minimize::Minimized,
};
use crate::{
    Error, Observer, Result, Session, Setup,
    discover::Discovered,
    dispatch::{Batch, Dispatcher, Needs, Queue, Stage, Work},
    engine::{Engine, Recipe},
    framework::{self, Member},
    host::{Difference, HostFacts},
    plan::{Expression, NO_SHARD, Order, Plan},
    record::{Case, Header, Journal, Launch, Record, Status},
};

/// What to bring back: a case, or a failure of the process itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub process: u32,
    pub case: Option<u32>,
}

pub struct Replay<'a> {
    pub targets: Vec<Target>,
    /// What the recorded run had and this one lacks, a line each.
    pub lacking: Vec<String>,
    /// How this host differs from the recorded one.
    pub differences: Vec<Difference>,
    session: Session<'a>,
    digest: Digest,
    original: &'a Record,
    host: HostFacts,
    altered: Vec<String>,
    workspaces: Vec<Option<u32>>,
    discovered: HashMap<u32, Discovered>,
    /// How many workspaces have been used up.
    generation: u32,
}

pub struct Replayed {
    pub digest: Digest,
    pub record: Record,
    /// One for each target.
    pub comparisons: Vec<Comparison>,
}

fn went_wrong(case: &Case) -> bool {
    case.status.is_failure() || case.status == Status::Flaky
}

/// The cases that `keyword` names; or else all that went wrong, in cases or outside them.
fn targets(record: &Record, keyword: Option<&Expression>) -> Vec<Target> {
    let target = |case: &Case| Some(Target { process: case.telling()?.process, case: Some(case.id) });
    let Some(keyword) = keyword else {
        let mut targets: Vec<Target> = record.cases().filter(went_wrong).filter_map(|case| target(&case)).collect();
        let processes: BTreeSet<u32> = record.problems.iter().filter_map(|problem| problem.process).collect();
        targets.extend(processes.into_iter().map(|process| Target { process, case: None }));
        return targets;
    };
    let mut named = record.named(keyword);
    // Two suites may each have a case of the name that a failure's command gives.
    if named.iter().any(went_wrong) && named.iter().all(|case| case.name == named[0].name) {
        named.retain(went_wrong);
    }
    named.iter().filter_map(target).collect()
}

impl<'a> Replay<'a> {
    /// Gets ready to replay. `None` if there is nothing to. `swaps` are files to use in place of the bundle's.
    pub fn prepare(
        setup: &'a Setup<'a>,
        (digest, original): (Digest, &'a Record),
        keyword: Option<&Expression>,
        swaps: &[(String, PathBuf)],
    ) -> Result<Option<Self>> {
        let targets = targets(original, keyword);
        let Some(first) = targets.first() else { return Ok(None) };
        // A run says what to execute just as a bundle does, so one from elsewhere needs a signature too.
        if !original
            .parts
            .iter()
            .all(|part| part.files.as_ref().is_some_and(|(tree, _)| setup.fetcher.store.was_made_here(*tree)))
        {
            setup.fetcher.require_signature(digest)?;
        }
        let recorded = &original.part_of(first.process).header;
        let mut session = Session::reopen(setup, recorded.bundle, &recorded.host.limits, recorded.patch)?;
        if original.plan.suites.len() != session.bundle.suites.len() {
            return Err(Error::cannot_run("the run's plan does not fit its bundle"));
        }
        let mut altered = recorded.altered.clone();
        session.patch = patch::apply(&session, swaps, &mut altered)?;
        altered.extend(setup.variables.recorded.keys().map(|name| format!("{name} was set")));
        let bundle = session.bundle.clone();
        let suite_of = |process: u32| original.process(process).start.suite;
        let arch = recorded.host.gpus.first().map(|gpu| gpu.target());
        session.choose_gpus(
            &targets.iter().map(|target| &bundle.suites[suite_of(target.process) as usize]).collect::<Vec<_>>(),
            arch,
        );

        let workspaces = Order::new(&bundle.suites).workspace;
        let processes = with_fixtures(original, &workspaces, &targets);
        let suites: Vec<u32> =
            processes.iter().map(|&process| suite_of(process)).collect::<BTreeSet<_>>().into_iter().collect();
        let mut lacking = BTreeSet::new();
        for &process in &processes {
            session
                .check_gpus(&bundle.suites[suite_of(process) as usize], session.gpus_as_recorded(original, process))?;
            let absent =
                original.launch(process)?.passed.into_iter().filter(|name| setup.variables.get(name).is_none());
            lacking.extend(
                absent.map(|name| format!("the run was given {name}, whose value is not stored; pass --env {name}")),
            );
        }
        let unmounted = recorded
            .mounts
            .iter()
            .filter(|target| !setup.access.mounts.iter().any(|mount| mount.target.as_os_str() == target.as_str()));
        lacking.extend(unmounted.map(|target| format!("the run could see the host's files at {target}; pass --mount")));
        lacking.extend(
            (recorded.network && !setup.access.network)
                .then(|| "the run could reach the network; pass --network".to_owned()),
        );

        session.load(suites.iter().copied())?;
        let discovered = session.discover(&suites, recorded.seed, None)?;
        let host = session.facts(&suites)?;
        let mut differences = recorded.host.differences(&host);
        // The recorded run may have had more suites, and so more libraries.
        differences.retain(|difference| {
            !(difference.what.starts_with("host library")
                && difference.after == "none"
                && host.level == recorded.host.level)
        });
        let lacking = lacking.into_iter().collect();
        let replay = Self {
            targets,
            lacking,
            differences,
            session,
            digest,
            original,
            host,
            altered,
            workspaces,
            discovered,
            generation: 0,
        };
        replay.check_cases(&suites, &processes)?;
        Ok(Some(replay))
    }

    /// Every case that these processes ran must exist here.
    fn check_cases(&self, suites: &[u32], processes: &BTreeSet<u32>) -> Result<()> {
        for &suite in suites {
            let (found, name) = (&self.discovered[&suite], &self.original.plan.suites[suite as usize].name);
            if let Some((why, printed)) = &found.failure {
                return Err(Error::cannot_run(format!(
                    "{name}: {why}\n{}",
                    String::from_utf8_lossy(printed).trim_end()
                )));
            }
            let listed: HashSet<&str> = found.listing.iter().map(|case| case.name).collect();
            let own = processes.iter().filter(|&&process| self.original.process(process).start.suite == suite);
            let ran = own
                .flat_map(|&process| self.original.attempts_of(process))
                .map(|attempt| self.original.plan.name(attempt.case));
            let missing: Vec<&str> = ran.filter(|name| !listed.contains(name)).collect();
            if let Some(first) = missing.first() {
                let message =
                    format!("{} recorded cases of {name} do not exist on this host, such as {first}", missing.len());
                return Err(Error::cannot_run(message)
                    .hint("their names may depend on the GPU, or on a variable that is missing"));
            }
        }
        Ok(())
    }

    /// Replays every target `rounds` times, and stores that as a run of its own.
    pub fn run(&mut self, rounds: u32) -> Result<Replayed> {
        let journal = self.execute(&self.targets.clone(), None, rounds, self.session.setup.observer)?;
        let (digest, record) = journal.finish(self.session.fetcher.store)?;
        let comparisons = self.targets.iter().map(|&target| compare::compare(self.original, &record, target)).collect();
        Ok(Replayed { digest, record, comparisons })
    }

    /// The recorded launch, with any variables that the user gives now. With `cases`, it runs those instead.
    fn launch(&self, process: u32, cases: Option<&[Member]>) -> Result<Launch> {
        let mut launch = self.original.launch(process)?;
        if let Some(cases) = cases {
            let at = self.original.process(process).start.suite;
            let suite = &self.session.bundle.suites[at as usize];
            let fresh = self.session.launch(
                suite,
                self.original.plan.decision(cases[0].id),
                self.original.part_of(process).header.seed,
            );
            launch = Launch { env: launch.env, passed: launch.passed, ..fresh };
            framework::of(suite.kind).select(&mut launch, cases, &self.discovered[&at].listing);
        }
        let given = &self.session.variables;
        launch.env.extend(given.recorded.clone());
        launch.passed.retain(|name| !given.recorded.contains_key(name));
        let added: Vec<String> = given.passed.keys().filter(|name| !launch.passed.contains(name)).cloned().collect();
        launch.passed.extend(added);
        Ok(launch)
    }

    /// A workspace that no earlier round or trial has written in.
    fn workspace(&self, suite: u32, round: u32) -> Option<u32> {
        Some(self.workspaces[suite as usize]? + (self.generation + round) * self.workspaces.len() as u32)
    }

    /// Runs the targets' processes after their fixtures. With `only`, the one target's process runs just those cases.
    fn execute(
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

    fn execute_processes(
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
        let recipe = |batch: &Batch, members: &[Member]| {
            let process = batch.origin.expect("every queue has one");
            let own: Option<HashSet<u32>> =
                targets.iter().filter(|target| target.process == process).map(|target| target.case).collect();
            // Kept files and shared output belong to the whole process, so can be compared only if all of it runs.
            let whole = original.process(process).end.as_ref().is_some_and(|end| end.shared)
                || !original.kept_files(process).is_empty();
            let workspace = self.workspace(batch.suite, batch.round);
            let stop_after = own.filter(|_| !whole && workspace.is_none()).unwrap_or_default();
            Ok(Recipe { launch: self.launch(process, narrowed(process).map(|_| members))?, workspace, stop_after })
        };
        let recorded = &original.part_of(targets[0].process).header;
        let mut altered = self.altered.clone();
        altered.extend(only.map(|_| "fewer cases ran before it".into()));
        let header =
            Header { seed: recorded.seed, replay_of: Some(self.digest), altered, ..session.header(self.host.clone()) };
        let mut journal = Journal::create(session.fetcher.store, header, Arc::new(plan))?;
        observer.begin(&journal.record, queues.iter().map(|queue| queue.work.len() as u64).sum());
        let dispatcher = Dispatcher::new(queues, stages, HashMap::default(), session.places(), |_, _| None);
        Engine { session, recipe: &recipe, observer, fail_fast: false }.drive(
            dispatcher,
            &mut journal,
            Instant::now(),
        )?;
        Ok(journal)
    }

    /// The one target that `what` can work on.
    fn single(&self, what: &str) -> Result<Target> {
        match self.targets[..] {
            [only] => Ok(only),
            _ => {
                let names: Vec<&str> = self
                    .targets
                    .iter()
                    .filter_map(|target| Some(self.original.plan.name(target.case?)))
                    .take(5)
                    .collect();
                Err(Error::input(format!("{what} takes one failure, and there are {}", self.targets.len()))
                    .hint(format!("pick one with -k: {}", names.join(", "))))
            }
        }
    }
}

/// The targets' processes, and those that ran before them in the same workspace.
fn with_fixtures(record: &Record, workspaces: &[Option<u32>], targets: &[Target]) -> BTreeSet<u32> {
    let place =
        |process: u32| Some((record.process(process).part, workspaces[record.process(process).start.suite as usize]?));
    let mut last = HashMap::<_, u32>::default();
    for (place, process) in targets.iter().filter_map(|target| Some((place(target.process)?, target.process))) {
        last.entry(place).and_modify(|last| *last = process.max(*last)).or_insert(process);
    }
    let precedes =
        |&process: &u32| place(process).and_then(|place| last.get(&place)).is_some_and(|&last| process < last);
    (0..record.processes.len() as u32).filter(precedes).chain(targets.iter().map(|target| target.process)).collect()
}

impl Session<'_> {
    fn gpus_as_recorded(&self, record: &Record, process: u32) -> u32 {
        if self.setup.no_gpu { 0 } else { record.process(process).start.devices.len() as u32 }
    }
}
