//! A run's batches, which come from its plan, and from what comes to light on the way.

use foldhash::{HashMap, HashSet};
use rockrun_bundler::SuiteId;
use rockrun_dispatch::{Batch, Capacity, Dispatcher, Pace, Queue, Stage, StageId};
use rockrun_framework::{Disobedience, Inside};
use rockrun_record::{
    Capture, CaseFlags, CaseId, Decision, Event, Importance, Launch, Log, Plan, Problem, Revision,
    Secrets,
};
use rockrun_registry::IoResultExt;

use crate::{
    Result,
    discover::{Discovered, Listings, list_suite},
    engine::{Change, Workload},
    footprints::RunConditions,
    found::{Finder, Opened},
    launch::{launch_of, limit_threads},
    order::Order,
    pins::keys_of_attempt,
    plan::{PlanOptions, Reviser, Unlisted, note_on_empty_filters, runs_whole},
    queues::{Experience, capacity_of, queues_for},
    testbed::Testbed,
    worker::{Disobeyed, Recipe},
};

pub(crate) struct Planning<'a> {
    testbed: &'a Testbed<'a>,
    options: &'a PlanOptions<'a>,
    order: Order,
    conditions: RunConditions,
    reviser: Reviser<'a>,
    experience: &'a Experience,
    listings: Listings,
    finder: Finder,
    /// The host when nothing runs on it.
    capacity: Capacity,
    cores: u32,
    /// The most processes that the plan can keep busy.
    most_processes: u32,
    /// The suites that wait for other tests, and have not yet been listed after those.
    to_list_again: HashSet<SuiteId>,
    /// The suites that have started over.
    fallbacks: HashMap<SuiteId, Fallback>,
}

/// What has been found out about a run's suites before it starts.
pub(crate) struct Groundwork {
    pub order: Order,
    pub conditions: RunConditions,
    pub listings: Listings,
}

/// How a suite runs that did not do as it was asked.
#[derive(Default)]
struct Fallback {
    max_batch: Option<usize>,
    has_no_channel: bool,
    /// The cases to leave out of its entries, if they run whole.
    excluded: Vec<String>,
}

pub(crate) fn problem_of(unlisted: Unlisted, secrets: &Secrets, log: &Log) -> Result<Event> {
    let Unlisted {
        suite,
        message,
        printed,
        ..
    } = unlisted;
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

impl<'a> Planning<'a> {
    pub fn new(
        testbed: &'a Testbed<'a>,
        options: &'a PlanOptions<'a>,
        Groundwork {
            order,
            conditions,
            listings,
        }: Groundwork,
        reviser: Reviser<'a>,
        experience: &'a Experience,
        plan: &Plan,
    ) -> Self {
        Self {
            testbed,
            options,
            order,
            conditions,
            reviser,
            experience,
            listings,
            finder: Finder::new(plan, options.shard.index),
            capacity: capacity_of(testbed),
            cores: rockrun_host::cores(),
            most_processes: 1,
            to_list_again: HashSet::default(),
            fallbacks: HashMap::default(),
        }
    }

    /// Queues this shard's cases, which are those of `suites`.
    pub fn dispatcher(&mut self, plan: &Plan, suites: &[SuiteId]) -> Dispatcher {
        let testbed = self.testbed;
        let mut paces = HashMap::default();
        for &suite in suites {
            if self.order.may_change_cases(suite, &testbed.bundle().suites) {
                self.to_list_again.insert(suite);
            } else {
                self.listings
                    .forget_unless_needed(testbed.bundle(), suite, &testbed.secrets);
            }
            let startup = match self.experience.timings.of(testbed.suite(suite)) {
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
        let cases = plan.runnable(self.options.shard.index);
        let queues = queues_for(testbed, plan, cases, self.experience, &self.listings);
        let processes = |queue: &Queue| {
            if queue.whole.is_some() {
                1
            } else {
                queue.work.len() as u32
            }
        };
        self.most_processes = queues.iter().map(processes).sum::<u32>().max(1);
        Dispatcher::new(queues, stages, paces, capacity_of(testbed))
    }

    fn runnable(&self, plan: &Plan, suite: SuiteId) -> Vec<CaseId> {
        let cases = plan.runnable(self.options.shard.index);
        cases.filter(|&id| plan.cases[id].suite == suite).collect()
    }

    fn launch(&self, plan: &Plan, batch: &Batch) -> Launch {
        let first = batch.cases[0];
        let suite = self.testbed.suite(batch.suite);
        let decision = plan.decision(first);
        let mut launch = launch_of(self.testbed, batch.suite, decision, self.options.seed);
        // The parts of a split command must agree on its cases.
        let name = if suite.is_command() {
            suite.case_name()
        } else {
            plan.name(first)
        };
        launch.keys = launch
            .keys
            .map(|keys| keys_of_attempt(keys, suite, name, batch.round, batch.retry));
        let lanes = self.capacity.lanes(&batch.needs);
        limit_threads(
            &mut launch,
            (self.cores / lanes.min(self.most_processes)).max(1),
        );
        if plan.cases[first].flags.contains(CaseFlags::SPLIT) {
            let shard = self.options.shard;
            launch
                .env
                .insert("GTEST_TOTAL_SHARDS".into(), shard.total.to_string());
            launch
                .env
                .insert("GTEST_SHARD_INDEX".into(), shard.index.to_string());
        }
        launch
    }

    /// Plans a suite's entries in place of its cases.
    fn run_whole(&mut self, plan: &Plan, batch: &Batch) -> Result<Revision> {
        let cases = self.runnable(plan, batch.suite);
        // The names of the cases that are not planned were not kept.
        let found = self.list(batch)?;
        let entries = self.reviser.plan_entries(plan, &cases, &found.listing)?;
        let ids = entries
            .plan
            .ids()
            .map(|id| CaseId::at(plan.cases.len() + id.index()));
        self.finder
            .replace(batch.suite, cases.into_iter().collect(), ids.collect());
        self.fallbacks.entry(batch.suite).or_default().excluded = entries.unwanted;
        Ok(Revision {
            added: entries.plan,
            ..Revision::default()
        })
    }

    /// Lists a batch's suite in the batch's place.
    fn list(&self, batch: &Batch) -> Result<Discovered> {
        let launch = launch_of(
            self.testbed,
            batch.suite,
            &Decision::default(),
            self.options.seed,
        );
        list_suite(
            self.testbed,
            batch.suite,
            launch,
            &batch.allocation.devices,
            self.order.workspace[batch.suite],
        )
    }
}

impl Workload for Planning<'_> {
    fn recipe(&self, plan: &Plan, batch: &Batch) -> Result<Recipe> {
        let mut recipe = Recipe {
            launch: self.launch(plan, batch),
            select_from: Some(self.listings[batch.suite].listing.clone()),
            workspace: self.order.workspace[batch.suite],
            conditions: self.conditions.of(batch.suite),
            ..Recipe::default()
        };
        if let Some(fallback) = self.fallbacks.get(&batch.suite) {
            recipe.excluded = fallback.excluded.clone();
            recipe.has_no_channel = fallback.has_no_channel;
        }
        Ok(recipe)
    }

    fn open(&mut self, plan: &Plan, batch: &Batch, inside: Inside) -> Result<Opened> {
        let plan_new = |whole, found: &_| self.reviser.plan_found(plan, whole, found);
        self.finder.open(
            plan,
            batch.round,
            inside,
            &self.testbed.secrets,
            Some(&plan_new),
        )
    }

    fn list_again(&mut self, plan: &Plan, log: &Log, batch: &Batch) -> Result<Option<Change>> {
        let testbed = self.testbed;
        let suite = batch.suite;
        if !self.to_list_again.remove(&suite) {
            return Ok(None);
        }
        let found = self.list(batch)?;
        let is_unchanged = found.failure.is_none() && found.listing == self.listings[suite].listing;
        if is_unchanged || testbed.setup.is_interrupted() {
            return Ok(None);
        }
        Ok(Some(match self.reviser.plan_suite(suite, &found)? {
            Ok(fresh) => {
                self.listings.set(suite, found);
                Change::Requeue(vec![Event::Revised(Box::new(
                    plan.revision_to(suite, &fresh)?,
                ))])
            }
            Err(empty) if empty.passes_under_ctest => {
                let mut events = vec![Event::Revised(Box::new(
                    plan.revision_to(suite, &Plan::default())?,
                ))];
                events.extend(note_on_empty_filters(testbed.bundle(), &[empty]).map(Event::Note));
                Change::Requeue(events)
            }
            Err(unlisted) => Change::GiveUp(vec![problem_of(unlisted, &testbed.secrets, log)?]),
        }))
    }

    fn start_over(&mut self, plan: &Plan, batch: &Batch, disobeyed: Disobeyed) -> Result<Change> {
        let suite = batch.suite;
        let name = &plan.suites[suite].name;
        let reason = self
            .testbed
            .secrets
            .conceal(&disobeyed.how.to_string())
            .into_owned();
        let is_whole = self.testbed.suite(suite).is_command()
            || plan.cases[batch.cases[0]].flags.contains(CaseFlags::WHOLE);
        let fallback = self.fallbacks.entry(suite).or_default();
        if disobeyed.how == Disobedience::NoChannel && !fallback.has_no_channel {
            fallback.has_no_channel = true;
        } else if is_whole {
            let message = format!("{name} cannot be followed, since {reason}");
            return Ok(Change::GiveUp(vec![Event::Problem(Problem {
                suite,
                process: None,
                message,
                output: None,
            })]));
        } else if disobeyed.plainer_batch.is_some() && fallback.max_batch.is_none() {
            fallback.max_batch = disobeyed.plainer_batch;
            let note = format!("{name} runs in smaller batches, since {reason}");
            return Ok(Change::Requeue(vec![Event::Note(note)]));
        }
        if is_whole {
            return Ok(Change::Requeue(vec![Event::Note(format!(
                "{name} ran again, since {reason}"
            ))]));
        }
        let note = Event::Note(runs_whole(name, &reason));
        let revision = Event::Revised(Box::new(self.run_whole(plan, batch)?));
        Ok(Change::Requeue(vec![note, revision]))
    }

    fn queues(&self, plan: &Plan, suite: SuiteId) -> Vec<Queue> {
        let mut cases = self.runnable(plan, suite);
        let is_whole = |&id: &CaseId| plan.cases[id].flags.contains(CaseFlags::WHOLE);
        if cases.iter().any(is_whole) {
            cases.retain(is_whole);
        }
        let mut queues = queues_for(
            self.testbed,
            plan,
            cases.into_iter(),
            self.experience,
            &self.listings,
        );
        if let Some(most) = self
            .fallbacks
            .get(&suite)
            .and_then(|fallback| fallback.max_batch)
        {
            for queue in &mut queues {
                queue.max_batch = queue.max_batch.min(most);
            }
        }
        queues
    }
}
