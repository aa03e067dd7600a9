//! `rockrun <hash>`: plan, check that this host will do, run, and store the record.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use foldhash::HashMap;
use rockrun_bundler::Suite;
use rockrun_policy::sdk::{Action, arch_matches};
use rockrun_registry::{Context, Digest};

use crate::{
    Error, Result, Session,
    capture::Capture,
    dispatch::{Batch, Dispatcher, Needs, Pace, Places, Queue, Stage, Work},
    engine::{Engine, Recipe},
    framework::{self, Member},
    host::HostFacts,
    launch::gpus_wanted,
    plan::{Decision, Plan, PlanOptions, Planned},
    record::{Event, Header, Journal, Problem, Record, Shard, Status, Verdict},
    timings::Timings,
};

pub struct RunOptions<'a> {
    pub plan: PlanOptions<'a>,
    pub group: Option<String>,
    pub fail_fast: bool,
    pub allow_flaky: bool,
}

/// Runs the selected cases, and stores the run.
pub fn run(session: &mut Session, options: &RunOptions) -> Result<(Digest, Record)> {
    let began = Instant::now();
    let Planned { plan, problems, notes, order, discovered } = session.plan(&options.plan)?;
    let (plan, shard, seed) = (Arc::new(plan), options.plan.shard, options.plan.seed);
    let unlisted: Vec<u32> = problems.iter().map(|(suite, ..)| *suite).collect();
    session.check_host(&plan, &unlisted, options.plan.arch)?;
    let suites: Vec<u32> = plan
        .runnable(shard.index)
        .map(|id| plan.cases[id as usize].suite)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    session.load(suites.iter().copied())?;
    let (session, store) = (&*session, session.fetcher.store);

    let header = Header {
        seed,
        selection: options.plan.selection.to_string(),
        shard,
        group: options.group.clone(),
        allow_flaky: options.allow_flaky,
        ..session.header(session.facts(&suites)?)
    };
    let mut journal = Journal::create(store, header, plan.clone())?;
    let observer = session.setup.observer;
    observer.begin(&journal.record, plan.runnable(shard.index).map(|id| u64::from(plan.suite(id).rounds)).sum());
    let mut events: Vec<Event> = notes.into_iter().map(Event::Note).collect();
    for (suite, message, printed) in problems {
        let mut capture = Capture::new(&session.secrets);
        capture.write(&printed);
        events.push(Event::Problem(Problem {
            suite,
            process: None,
            message,
            output: capture.store(&journal.log, true).doing(|| "write the log")?,
        }));
    }
    observer.events(&journal.record, &events);
    journal.write(events)?;

    let timings = Timings::load(store, &session.bundle);
    let startup = |suite: u32| {
        let remembered = timings.of(&session.bundle.suites[suite as usize]).map(|timings| f64::from(timings.startup));
        (suite, Pace::new(remembered.unwrap_or(discovered[&suite].startup.as_secs_f64())))
    };
    let stages = order
        .after
        .iter()
        .zip(&order.set_up_by)
        .map(|(after, set_up_by)| Stage { after: after.clone(), set_up_by: set_up_by.clone() });
    let retries = |case, verdict| {
        let decision = plan.decision(case);
        let retries = if verdict == Verdict::Passed { 0 } else { decision.retries };
        Status::of_verdict(verdict, decision).is_failure().then_some(retries)
    };
    let mut queues = queues(session, &plan, shard, &timings);
    for queue in &mut queues {
        let members: Vec<Member> = queue.work.iter().map(|work| plan.member(work.case)).collect();
        let kind = session.bundle.suites[queue.suite as usize].kind;
        queue.drag = framework::of(kind).drag(&members, &discovered[&queue.suite].listing);
    }
    let dispatcher = Dispatcher::new(
        queues,
        stages.collect(),
        suites.iter().copied().map(startup).collect(),
        session.places(),
        retries,
    );
    let recipe = |batch: &Batch, members: &[Member]| {
        let suite = &session.bundle.suites[batch.suite as usize];
        let mut launch = session.launch(suite, plan.decision(batch.cases[0]), seed);
        framework::of(suite.kind).select(&mut launch, members, &discovered[&batch.suite].listing);
        Ok(Recipe { launch, workspace: order.workspace[batch.suite as usize], stop_after: Default::default() })
    };
    Engine { session, recipe: &recipe, observer, fail_fast: options.fail_fast }.drive(
        dispatcher,
        &mut journal,
        began,
    )?;
    let (digest, record) = journal.finish(store)?;
    timings.update(store, &session.bundle, &record)?;
    Ok((digest, record))
}

/// Sorts the shard's cases into those that can share a process.
fn queues(session: &Session, plan: &Plan, shard: Shard, timings: &Timings) -> Vec<Queue> {
    let mut queues: Vec<Queue> = Vec::new();
    let (mut by_decision, mut by_treatment) = (HashMap::default(), HashMap::default());
    for id in plan.runnable(shard.index) {
        let case = plan.cases[id as usize];
        let suite = &session.bundle.suites[case.suite as usize];
        let (at, remembered) = *by_decision.entry((case.suite, case.decision)).or_insert_with(|| {
            let decision = plan.decision(id);
            let isolate = suite.isolate || decision.actions().any(|action| *action == Action::Isolate);
            let env: Vec<&Action> = decision.actions().filter(|action| matches!(action, Action::Env { .. })).collect();
            // A known failure's exit code must not hide what goes wrong around other cases.
            let treatment =
                (case.suite, session.needs(suite, decision), isolate, env, decision.known_failure().is_some());
            let at = *by_treatment.entry(treatment).or_insert_with_key(|(_, needs, ..)| {
                let max_batch = if isolate { 1 } else { framework::of(suite.kind).max_batch() };
                queues.push(Queue {
                    stage: case.suite,
                    suite: case.suite,
                    needs: needs.clone(),
                    max_batch,
                    ..Queue::default()
                });
                queues.len() - 1
            });
            (at, timings.of(suite))
        });
        let (work, fixture) = (&mut queues[at].work, |id| framework::of(suite.kind).fixture(plan.name(id)));
        let follows = work.last().is_some_and(|last| fixture(last.case) == fixture(id));
        work.push(Work { case: id, estimate: remembered.map(|timings| timings.of_case(plan.name(id))), follows });
    }
    let later = queues
        .iter()
        .flat_map(|queue| (1..plan.suites[queue.suite as usize].rounds).map(|round| Queue { round, ..queue.clone() }));
    let later: Vec<Queue> = later.collect();
    queues.extend(later);
    queues
}

impl Session<'_> {
    pub(crate) fn places(&self) -> Places {
        Places::new(self.jobs(), self.host.devices.len(), self.setup.per_gpu)
    }

    pub(crate) fn needs(&self, suite: &Suite, decision: &Decision) -> Needs {
        let ruled = |wanted: Action| decision.actions().any(|action| *action == wanted);
        let group = |group: &Vec<rockrun_bundler::Resource>| {
            group.iter().map(|resource| (resource.kind.clone(), resource.slots)).collect()
        };
        Needs {
            slots: suite.schedule.extra_slots,
            gpus: if self.setup.no_gpu { 0 } else { gpus_wanted(suite, decision, self.host.devices.len()) },
            serial: suite.schedule.serial || ruled(Action::Serial),
            exclusive: ruled(Action::ExclusiveGpu),
            locks: suite.schedule.locks.clone(),
            resources: suite.schedule.resources.iter().map(group).collect(),
        }
    }

    pub(crate) fn header(&self, host: HostFacts) -> Header {
        Header {
            bundle: self.digest,
            bundle_name: self.bundle.name.clone(),
            seed: 0,
            started: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            host,
            selection: String::new(),
            shard: Shard::WHOLE,
            group: None,
            allow_flaky: false,
            mounts: self.setup.access.mounts.iter().map(|mount| mount.target.display().to_string()).collect(),
            network: self.setup.access.network,
            replay_of: None,
            patch: self.patch,
            altered: Vec::new(),
        }
    }

    /// Refuses a host that lacks the GPUs that the plan, or a suite that could not be listed, calls for.
    fn check_host(&self, plan: &Plan, unlisted: &[u32], arch: Option<&str>) -> Result<()> {
        if let Some((arch, device)) =
            arch.zip(self.host.devices.first()).filter(|(arch, device)| !arch_matches(arch, &device.gpu.arch))
        {
            return Err(Error::cannot_run(format!(
                "--arch {arch} contradicts this host's GPU, which is {}",
                device.gpu.arch
            )));
        }
        let pairs: BTreeSet<(u32, u32)> = plan.cases.iter().map(|case| (case.suite, case.decision)).collect();
        let whole = Decision::default();
        let planned = pairs.into_iter().map(|(suite, decision)| (suite, &plan.decisions[decision as usize]));
        for (suite, decision) in planned.chain(unlisted.iter().map(|&suite| (suite, &whole))) {
            let suite = &self.bundle.suites[suite as usize];
            // With no GPU at all, a policy that skips what needs one must not turn a dead host green.
            if !decision.excluded || self.host.devices.is_empty() {
                self.check_gpus(suite, self.needs(suite, decision).gpus)?;
            }
        }
        Ok(())
    }

    pub(crate) fn check_gpus(&self, suite: &Suite, wanted: u32) -> Result<()> {
        let name = &suite.name;
        match self.host.devices.first().map(|device| &device.gpu) {
            _ if wanted == 0 => Ok(()),
            None => {
                let why =
                    self.host.obstacles.first().map(|obstacle| format!(" ({})", obstacle.problem)).unwrap_or_default();
                let error = Error::cannot_run(format!(
                    "the suite `{name}` needs a GPU, and this host has none that can be used{why}"
                ));
                Err(error.hint("`rockrun host` says what was found; --no-gpu runs the suite without one"))
            }
            Some(gpu) if !gpu.suits(suite) => {
                let built = if suite.targets.is_empty() { &suite.backends } else { &suite.targets }.join(", ");
                Err(Error::cannot_run(format!(
                    "the suite `{name}` is built for {built}, and this host's GPU is {}",
                    gpu.arch
                )))
            }
            Some(_) if wanted as usize > self.host.devices.len() => {
                let error = Error::cannot_run(format!(
                    "the suite `{name}` needs {wanted} GPUs, and this host has {}",
                    self.host.devices.len()
                ));
                Err(error
                    .hint(format!("leave it out with -k, or skip it by a rule with when = {{ gpus = \"<{wanted}\" }}")))
            }
            Some(_) => Ok(()),
        }
    }
}
