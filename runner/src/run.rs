//! `rockrun <hash>`: plan, check that this host will do, run, and store the record.

use crate::pins::keys_of_attempt;
use std::{collections::BTreeSet, sync::Arc, time::Instant};

use foldhash::{HashMap, HashSet};
use rockrun_bundler::SuiteId;
use rockrun_dispatch::{Batch, Dispatcher, Pace, Stage, StageId};
use rockrun_record::{
    Capture, Concluded, Decision, Event, Header, Importance, Journal, Log, Plan, Problem, Secrets,
};
use rockrun_registry::{Digest, IoResultExt};

use crate::{
    Result, Setup,
    discover::{Listings, list_suite},
    engine::{Engine, Revision, Workload},
    fit::check_host,
    launch::launch_of,
    order::Order,
    plan::{
        Decider, PlanOptions, Planned, Unlisted, note_on_empty_filters, plan, plan_suite,
        testbed_for,
    },
    queues::{capacity_of, queues_for},
    testbed::Testbed,
    timings::Timings,
    worker::Recipe,
};

pub struct RunOptions<'a> {
    pub plan: PlanOptions<'a>,
    pub group: Option<String>,
    pub fail_fast: bool,
    pub allow_flaky: bool,
}

/// Runs the selected cases of a bundle, and stores the run.
pub fn run(setup: &Setup, bundle: Digest, options: &RunOptions) -> Result<Concluded> {
    let (testbed, mut listings) = testbed_for(setup, bundle, &options.plan)?;
    let began = Instant::now();
    let Planned {
        plan,
        unlisted,
        notes,
        order,
        decider,
    } = plan(&testbed, &options.plan, &mut listings)?;
    let unlisted_suites: Vec<SuiteId> = unlisted.iter().map(|unlisted| unlisted.suite).collect();
    check_host(&testbed, &plan, &unlisted_suites, options.plan.arch)?;

    let shard = options.plan.shard.index;
    let suites = Vec::from_iter(
        plan.runnable(shard)
            .map(|id| plan.cases[id].suite)
            .collect::<BTreeSet<_>>(),
    );
    testbed.checkouts.fetch(&suites)?;
    let mut journal = begin_journal(&testbed, options, plan, &suites)?;
    record_planning(&testbed, &mut journal, notes, unlisted)?;

    let store = setup.fetcher.store;
    let timings = Timings::load(store, testbed.bundle());
    let mut workload = Planning {
        testbed: &testbed,
        options: &options.plan,
        order,
        decider,
        timings: &timings,
        listings,
        to_list_again: HashSet::default(),
    };
    let engine = Engine {
        testbed: &testbed,
        dispatcher: workload.dispatcher(&journal.record.plan, &suites),
        workload: &mut workload,
        journal: &mut journal,
        observer: setup.observer,
        fail_fast: options.fail_fast,
        began,
    };
    engine.drive();

    let mut concluded = journal.finish(store);
    if let Err(why) = timings.update(store, testbed.bundle(), &concluded.record) {
        concluded
            .record
            .notes
            .push(format!("this run's timings are not remembered: {why}"));
    }
    Ok(concluded)
}

fn begin_journal(
    testbed: &Testbed,
    options: &RunOptions,
    plan: Plan,
    suites: &[SuiteId],
) -> Result<Journal> {
    let header = Header {
        seed: options.plan.seed,
        selection: testbed
            .secrets
            .conceal(&options.plan.selection.to_string())
            .into_owned(),
        shard: options.plan.shard,
        group: options.group.clone(),
        allow_flaky: options.allow_flaky,
        ..testbed.header(suites)?
    };
    let attempts = plan
        .runnable(header.shard.index)
        .map(|id| u64::from(plan.suite(id).rounds))
        .sum();
    let journal = Journal::create(testbed.setup.fetcher.store, header, Arc::new(plan))?;
    testbed.setup.observer.begin(&journal.record, attempts);
    Ok(journal)
}

fn record_planning(
    testbed: &Testbed,
    journal: &mut Journal,
    notes: Vec<String>,
    unlisted: Vec<Unlisted>,
) -> Result<()> {
    let mut events: Vec<Event> = notes.into_iter().map(Event::Note).collect();
    for unlisted in unlisted {
        events.push(problem_of(unlisted, &testbed.secrets, &journal.log)?);
    }
    testbed.setup.observer.events(&journal.record, &events);
    Ok(journal.write(events)?)
}

fn problem_of(
    Unlisted {
        suite,
        message,
        printed,
        ..
    }: Unlisted,
    secrets: &Secrets,
    log: &Log,
) -> Result<Event> {
    let mut capture = Capture::new(secrets);
    capture.write(&printed);
    let output = capture
        .store(log, Importance::Failure)
        .doing(|| "write the log")?;
    Ok(Event::Problem(Problem {
        suite,
        process: None,
        message,
        output,
    }))
}

/// A run's batches, which come from its plan.
struct Planning<'a> {
    testbed: &'a Testbed<'a>,
    options: &'a PlanOptions<'a>,
    order: Order,
    decider: Decider,
    timings: &'a Timings,
    listings: Listings,
    /// The suites that wait for other tests, and have not yet been listed after those.
    to_list_again: HashSet<SuiteId>,
}

impl Planning<'_> {
    /// Queues this shard's cases, which are those of `suites`.
    fn dispatcher(&mut self, plan: &Plan, suites: &[SuiteId]) -> Dispatcher {
        let testbed = self.testbed;
        let mut paces = HashMap::default();
        for &suite in suites {
            if self.order.may_change_cases(suite, &testbed.bundle().suites) {
                self.to_list_again.insert(suite);
            } else {
                self.listings
                    .forget_unless_needed(testbed.bundle(), suite, &testbed.secrets);
            }
            let startup = match self.timings.of(testbed.suite(suite)) {
                Some(remembered) => remembered.startup.into(),
                None => self.listings[suite].startup.as_secs_f64(),
            };
            paces.insert(suite, Pace::new(startup));
        }
        let as_stages = |suites: &[SuiteId]| suites.iter().map(|suite| StageId(suite.0)).collect();
        let stages = SuiteId::all(plan.suites.len())
            .map(|suite| Stage {
                after: as_stages(&self.order.after[suite]),
                set_up_by: as_stages(&self.order.set_up_by[suite]),
            })
            .collect();
        let queues = queues_for(
            testbed,
            plan,
            plan.runnable(self.options.shard.index),
            self.timings,
            &self.listings,
        );
        Dispatcher::new(queues, stages, paces, capacity_of(testbed))
    }
}

impl Workload for Planning<'_> {
    fn recipe(&self, plan: &Plan, batch: &Batch) -> Result<Recipe> {
        let first = batch.cases[0];
        let suite = self.testbed.suite(batch.suite);
        let mut launch = launch_of(
            self.testbed,
            batch.suite,
            plan.decision(first),
            self.options.seed,
        );
        launch.keys = launch
            .keys
            .map(|keys| keys_of_attempt(keys, suite, plan.name(first), batch.round, batch.retry));
        Ok(Recipe {
            launch,
            clocks: None,
            select_from: Some(self.listings[batch.suite].listing.clone()),
            workspace: self.order.workspace[batch.suite],
            stop_after: HashSet::default(),
        })
    }

    fn revise(&mut self, journal: &mut Journal, batch: &Batch) -> Result<Option<Revision>> {
        let testbed = self.testbed;
        let suite = batch.suite;
        if !self.to_list_again.remove(&suite) {
            return Ok(None);
        }
        let launch = launch_of(testbed, suite, &Decision::default(), self.options.seed);
        let found = list_suite(
            testbed,
            suite,
            launch,
            &batch.allocation.devices,
            self.order.workspace[suite],
        )?;
        let is_unchanged = found.failure.is_none() && found.listing == self.listings[suite].listing;
        if is_unchanged || testbed.setup.is_interrupted() {
            return Ok(None);
        }
        let mut events = Vec::new();
        let fresh = match plan_suite(testbed, self.options, &self.decider, suite, &found)? {
            Ok(fresh) => fresh,
            Err(empty) if empty.passes_under_ctest => {
                events.extend(note_on_empty_filters(testbed.bundle(), &[empty]).map(Event::Note));
                Plan::default()
            }
            Err(unlisted) => {
                let problem = problem_of(unlisted, &testbed.secrets, &journal.log)?;
                return Ok(Some(Revision {
                    queues: Vec::new(),
                    events: vec![problem],
                }));
            }
        };
        self.listings.set(suite, found);
        journal.replace_plan(journal.record.plan.revised(suite, &fresh)?)?;
        let plan = &journal.record.plan;
        let cases = plan
            .runnable(self.options.shard.index)
            .filter(|&id| plan.cases[id].suite == suite);
        let queues = queues_for(testbed, plan, cases, self.timings, &self.listings);
        Ok(Some(Revision { queues, events }))
    }
}
