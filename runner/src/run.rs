//! `rockrun <hash>`: plan, check that this host will do, run, and store the record.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use rockrun_registry::{Context, Digest};

use crate::{
    Result, Session,
    capture::Capture,
    dispatch::{Batch, Dispatcher, Pace, Stage},
    engine::{Engine, Recipe},
    framework::{self, Member},
    host::HostFacts,
    plan::{PlanOptions, Planned},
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
    let queues = session.queues(&plan, shard, &timings, &discovered);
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
        let (framework, listing) = (framework::of(suite.kind), &discovered[&batch.suite].listing);
        if batch.is_whole {
            framework.select_all(&mut launch, members, listing);
        } else {
            framework.select(&mut launch, members, listing);
        }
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

impl Session<'_> {
    pub(crate) fn header(&self, host: HostFacts) -> Header {
        Header {
            bundle: self.digest,
            bundle_name: self.bundle.name.clone(),
            seed: 0,
            started: rockrun_registry::now(),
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
}
