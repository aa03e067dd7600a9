//! `rockrun <hash>`: plan, check that this host will do, run, and store the record.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use foldhash::{HashMap, HashSet};
use rockrun_registry::IoResultExt;

use crate::{
    Result, Session,
    capture::{Capture, Log},
    discover::Discovered,
    dispatch::{Batch, Dispatcher, Pace, Stage},
    engine::{Engine, Revision, Workload},
    host::HostFacts,
    plan::{Decider, Decision, Order, Plan, PlanOptions, Planned, Unlisted},
    record::{Concluded, Event, Header, Journal, Problem},
    timings::Timings,
    worker::Recipe,
};

pub struct RunOptions<'a> {
    pub plan: PlanOptions<'a>,
    pub group: Option<String>,
    pub fail_fast: bool,
    pub allow_flaky: bool,
}

/// Runs the selected cases, and stores the run.
pub fn run(session: &mut Session, options: &RunOptions) -> Result<Concluded> {
    let began = Instant::now();
    let Planned { plan, problems, notes, order, discovered, decider } = session.plan(&options.plan)?;
    let (plan, shard, seed) = (Arc::new(plan), options.plan.shard, options.plan.seed);
    let unlisted: Vec<u32> = problems.iter().map(|unlisted| unlisted.suite).collect();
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
        selection: session.secrets.conceal(&options.plan.selection.to_string()).into_owned(),
        shard,
        group: options.group.clone(),
        allow_flaky: options.allow_flaky,
        ..session.header(session.facts(&suites)?)
    };
    let mut journal = Journal::create(store, header, plan.clone())?;
    let observer = session.setup.observer;
    observer.begin(&journal.record, plan.runnable(shard.index).map(|id| u64::from(plan.suite(id).rounds)).sum());
    let mut events: Vec<Event> = notes.into_iter().map(Event::Note).collect();
    for unlisted in problems {
        events.push(problem_of(session, unlisted, &journal.log)?);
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
    let queues = session.queues(&plan, plan.runnable(shard.index), &timings, &discovered);
    let paces = suites.iter().copied().map(startup).collect();
    let dispatcher = Dispatcher::new(queues, stages.collect(), paces, session.places());
    let to_list_again = suites.into_iter().filter(|&at| order.may_change_cases(at, &session.bundle.suites)).collect();
    let mut workload =
        Planning { session, options: &options.plan, order, decider, timings: &timings, discovered, to_list_again };
    Engine {
        session,
        workload: &mut workload,
        dispatcher,
        journal: &mut journal,
        observer,
        fail_fast: options.fail_fast,
        began,
    }
    .drive();
    let mut concluded = journal.finish(store);
    if let Err(why) = timings.update(store, &session.bundle, &concluded.record) {
        concluded.record.notes.push(format!("this run's timings are not remembered: {why}"));
    }
    Ok(concluded)
}

fn problem_of(session: &Session, Unlisted { suite, message, printed }: Unlisted, log: &Log) -> Result<Event> {
    let mut capture = Capture::new(&session.secrets);
    capture.write(&printed);
    let output = capture.store(log, true).doing(|| "write the log")?;
    Ok(Event::Problem(Problem { suite, process: None, message, output }))
}

/// A run's batches, which come from its plan.
struct Planning<'a> {
    session: &'a Session<'a>,
    options: &'a PlanOptions<'a>,
    order: Order,
    decider: Decider,
    timings: &'a Timings,
    discovered: HashMap<u32, Discovered>,
    /// The suites that wait for other tests, and have not yet been listed after those.
    to_list_again: HashSet<u32>,
}

impl Workload for Planning<'_> {
    fn recipe(&self, plan: &Plan, batch: &Batch) -> Result<Recipe> {
        let suite = &self.session.bundle.suites[batch.suite as usize];
        Ok(Recipe {
            launch: self.session.launch(suite, plan.decision(batch.cases[0]), self.options.seed),
            select_from: Some(self.discovered[&batch.suite].listing.clone()),
            workspace: self.order.workspace[batch.suite as usize],
            stop_after: HashSet::default(),
        })
    }

    fn revise(&mut self, journal: &mut Journal, batch: &Batch) -> Result<Option<Revision>> {
        let (session, at) = (self.session, batch.suite);
        if !self.to_list_again.remove(&at) {
            return Ok(None);
        }
        let launch = session.launch(&session.bundle.suites[at as usize], &Decision::default(), self.options.seed);
        let found = session.list_with(at, launch, batch.seat.devices.clone(), self.order.workspace[at as usize])?;
        if session.interrupted() || (found.failure.is_none() && found.listing == self.discovered[&at].listing) {
            return Ok(None);
        }
        let fresh = match self.decider.plan_suite(session, self.options, at, &found)? {
            Ok(fresh) => fresh,
            Err(unlisted) => {
                return Ok(Some(Revision {
                    queues: Vec::new(),
                    events: vec![problem_of(session, unlisted, &journal.log)?],
                }));
            }
        };
        self.discovered.insert(at, found);
        journal.replace_plan(journal.record.plan.revised(at, &fresh)?)?;
        let plan = &journal.record.plan;
        let cases = plan.runnable(self.options.shard.index).filter(|&id| plan.cases[id as usize].suite == at);
        Ok(Some(Revision { queues: session.queues(plan, cases, self.timings, &self.discovered), events: Vec::new() }))
    }
}

impl Session<'_> {
    pub(crate) fn header(&self, host: HostFacts) -> Header {
        Header {
            mounts: self.setup.access.mounts.iter().map(|mount| mount.target.display().to_string()).collect(),
            network: self.setup.access.network,
            patch: self.patch,
            ..Header::new(self.digest, self.bundle.name.clone(), host)
        }
    }
}
