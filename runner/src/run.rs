//! `rockrun <hash>`: plan, check that this host will do, run, and store the record.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use rockrun_bundler::SuiteId;
use rockrun_record::{Concluded, Event, Header, Journal, Plan, Record};
use rockrun_registry::Digest;

use crate::{
    Result, Setup,
    engine::Engine,
    fit::check_host,
    footprints::{Judge, RunConditions},
    plan::{PlanOptions, Planned, Reviser, Unlisted, plan, testbed_for},
    planning::{Groundwork, Planning, problem_of},
    queues::Experience,
    sharing::Demands,
    testbed::Testbed,
    timings::Timings,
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
        mut plan,
        unlisted,
        notes,
        order,
        decider,
    } = plan(&testbed, &options.plan, &mut listings)?;
    let unlisted_suites: Vec<SuiteId> = unlisted.iter().map(|unlisted| unlisted.suite).collect();
    check_host(&testbed, &plan, &unlisted_suites, options.plan.arch)?;

    let shard = options.plan.shard.index;
    let conditions = RunConditions::new(&testbed, &options.plan, &plan)?;
    let mut marked = None;
    if let Some(since) = options.plan.changed_since {
        let judge = Judge::new(&testbed, since, &conditions, decider.gpus.first())?;
        marked = Some(judge.mark(&mut plan, shard)?);
    }
    let suites = Vec::from_iter(
        plan.runnable(shard)
            .map(|id| plan.cases[id].suite)
            .collect::<BTreeSet<_>>(),
    );
    testbed.checkouts.fetch(&suites)?;
    let mut journal = begin_journal(&testbed, options, plan, &suites)?;
    record_planning(&testbed, &mut journal, notes, unlisted)?;

    if let Some(marked) = marked {
        journal.write(marked.into_events(&journal.footprints))?;
    }
    let store = setup.fetcher.store;
    let experience = experience_for(&testbed, &options.plan);
    let reviser = Reviser::new(&testbed, &options.plan, decider, &listings)?;
    let mut workload = Planning::new(
        &testbed,
        &options.plan,
        Groundwork {
            order,
            conditions,
            listings,
        },
        reviser,
        &experience,
        &journal.record.plan,
    );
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
    if let Err(why) = remember(&testbed, experience, &concluded.record) {
        concluded
            .record
            .notes
            .push(format!("this run's timings are not remembered: {why}"));
    }
    Ok(concluded)
}

/// Whether this run shows what cases take of a GPU. A checker changes that.
fn measures_gpu_use(testbed: &Testbed) -> bool {
    !testbed.host.devices.is_empty() && testbed.under.is_empty()
}

fn experience_for(testbed: &Testbed, options: &PlanOptions) -> Experience {
    let store = testbed.setup.fetcher.store;
    let mut demands = Demands::default();
    if measures_gpu_use(testbed) {
        demands = Demands::load(store, testbed.bundle());
        if let Some(earlier) = options.timings {
            demands.learn(earlier);
        }
    }
    Experience {
        timings: Timings::load(store, testbed.bundle()),
        demands,
    }
}

fn remember(testbed: &Testbed, mut experience: Experience, record: &Record) -> Result<()> {
    let store = testbed.setup.fetcher.store;

    if measures_gpu_use(testbed) {
        experience.demands.learn(record);
        experience.demands.save(store, testbed.bundle())?;
    }
    experience.timings.update(store, testbed.bundle(), record)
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
        changed_since: options.plan.changed_since.map(|since| since.digest),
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
