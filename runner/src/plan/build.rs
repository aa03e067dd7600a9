//! From a bundle and a selection to a plan: discover, select, ask the policy, and shard.

use std::{thread, time::Duration};

use foldhash::HashMap;
use indexmap::IndexSet;
use rockrun_bundler::Bundle;
use rockrun_policy::{Policy, sdk::arch_matches};

use super::{Order, Plan, PlannedSuite, Selection, gather::Builder, select::Selector, shard};
use crate::{
    Error, Result, Session,
    discover::Discovered,
    host::Gpu,
    record::{Record, Shard},
    secrets::Secrets,
};

/// The most cases in a plan, rounds counted.
const MAX_CASES: u64 = 50_000_000;

#[derive(Clone, Copy)]
pub struct PlanOptions<'a> {
    pub selection: &'a Selection,
    /// A target or family. It decides tiers and policy where the host has no such GPU.
    pub arch: Option<&'a str>,
    /// Another host's GPUs, to preview its plan.
    pub profile: Option<&'a [Gpu]>,
    /// An earlier run, whose cases stand in for discovery.
    pub cases_from: Option<&'a Record>,
    pub seed: u64,
    pub shard: Shard,
    pub timings: Option<&'a Record>,
    pub timeout: Option<Duration>,
    pub retries: u32,
    pub repeat: u32,
}

pub struct Planned {
    pub plan: Plan,
    pub problems: Vec<Unlisted>,
    pub notes: Vec<String>,
    pub(crate) order: Order,
    pub(crate) discovered: HashMap<u32, Discovered>,
    pub(crate) decider: Decider,
}

/// A suite that could not be listed, or whose filters leave it nothing to run.
pub struct Unlisted {
    pub suite: u32,
    pub message: String,
    pub printed: Vec<u8>,
}

/// The policy, and the GPUs that it is told of.
pub(crate) struct Decider {
    policy: Policy,
    gpus: Vec<Gpu>,
}

impl Decider {
    /// A plan of one suite alone, from a new listing.
    pub fn plan_suite(
        &self,
        session: &Session,
        options: &PlanOptions,
        at: u32,
        found: &Discovered,
    ) -> Result<Result<Plan, Unlisted>> {
        if let Some((message, printed)) = found.failure.clone() {
            return Ok(Err(Unlisted { suite: at, message, printed }));
        }
        let bundle = &session.bundle;
        let selector = Selector::new(options.selection, bundle, options.arch.or(self.gpus.first().map(Gpu::target)))?;
        let mut builder = Builder::new(options, selector, bundle, &session.secrets);
        if let Some(message) = builder.add(at, &bundle.suites[at as usize], &found.listing, false)? {
            return Ok(Err(Unlisted { suite: at, message, printed: Vec::new() }));
        }
        builder.decide(session, &self.policy, &self.gpus)?;
        for case in &mut builder.plan.cases {
            case.shard = options.shard.index;
        }
        Ok(Ok(builder.plan))
    }
}

impl<'a> Builder<'a> {
    fn new(options: &'a PlanOptions<'a>, selector: Selector<'a>, bundle: &Bundle, secrets: &'a Secrets) -> Self {
        let suites = bundle.suites.iter().map(|suite| {
            let is_fixture = !suite.schedule.sets_up.is_empty() || !suite.schedule.cleans_up.is_empty();
            PlannedSuite { name: suite.name.clone(), rounds: if is_fixture { 1 } else { options.repeat } }
        });
        let plan = Plan { suites: suites.collect(), ..Plan::default() };
        Self { options, selector, plan, traits: IndexSet::new(), notes: Vec::new(), secrets }
    }
}

impl<'a> PlanOptions<'a> {
    pub fn new(selection: &'a Selection) -> Self {
        let (arch, profile, cases_from, timings, timeout) = Default::default();
        Self {
            selection,
            arch,
            profile,
            cases_from,
            seed: 1,
            shard: Shard::WHOLE,
            timings,
            timeout,
            retries: 0,
            repeat: 1,
        }
    }
}

impl Session<'_> {
    pub fn plan(&mut self, options: &PlanOptions) -> Result<Planned> {
        let bundle = self.bundle.clone();
        let wanted = Selector::new(options.selection, &bundle, None)?;
        self.choose_gpus(
            &bundle.suites.iter().filter(|suite| wanted.may_select(suite)).collect::<Vec<_>>(),
            options.arch,
        );
        let gpus = match (options.profile, options.arch, self.host.gpus()) {
            (Some(profile), ..) => profile.to_vec(),
            (None, Some(arch), found) if !found.first().is_some_and(|gpu| arch_matches(arch, &gpu.arch)) => {
                vec![Gpu::assumed(arch)]
            }
            (.., found) => found,
        };
        let arch = options.arch.or(gpus.first().map(Gpu::target));
        let selector = Selector::new(options.selection, &bundle, arch)?;
        let candidates: Vec<u32> =
            (0..bundle.suites.len() as u32).filter(|&at| selector.may_select(&bundle.suites[at as usize])).collect();

        let (fetcher, wasm) = (self.fetcher, bundle.policy.module);
        let (policy, discovered) = thread::scope(|scope| {
            let compiling = scope.spawn(move || crate::session::load_policy(&fetcher, wasm));
            let discovered = self.discover(&candidates, options.seed, options.cases_from);
            (compiling.join().unwrap(), discovered)
        });
        let (policy, mut discovered) = (policy?, discovered?);
        let secrets = self.secrets.clone();
        let mut builder = Builder::new(options, selector, &bundle, &secrets);
        let mut order = Order::new(&bundle.suites);
        let (mut problems, mut chosen) = (Vec::new(), vec![false; bundle.suites.len()]);
        let mut standbys = Vec::new();
        for &at in &candidates {
            let suite = &bundle.suites[at as usize];
            let found = discovered.get_mut(&at).expect("every candidate was listed");
            let before = builder.plan.cases.len();
            let trouble = match (found.failure.take(), builder.standbys(suite)) {
                (Some((message, _)), Some(own)) => {
                    let why = message.replace("cannot list", "it cannot list");
                    builder.notes.push(format!("{} runs whole, as under ctest, since {why}", suite.name));
                    standbys.extend(own);
                    None
                }
                (Some(failure), None) => Some(failure),
                (None, _) => builder.add(at, suite, &found.listing, false)?.map(|message| (message, Vec::new())),
            };
            let may_change = order.may_change_cases(at, &bundle.suites);
            match trouble {
                Some(_) if may_change && builder.add_stand_in(at, suite)? => *found = Discovered::default(),
                Some((message, printed)) => problems.push(Unlisted { suite: at, message, printed }),
                None if may_change => {}
                None => found.forget_unless_needed(&secrets),
            }
            chosen[at as usize] = builder.plan.cases.len() > before;
        }
        discovered.extend(self.discover(&standbys, options.seed, None)?);
        for &at in &standbys {
            let before = builder.plan.cases.len();
            builder.add(at, &bundle.suites[at as usize], &discovered[&at].listing, false)?;
            chosen[at as usize] = builder.plan.cases.len() > before;
        }
        let mut fixtures: Vec<u32> = candidates
            .iter()
            .chain(&standbys)
            .filter(|&&at| chosen[at as usize])
            .flat_map(|&at| order.brings[at as usize].clone())
            .collect();
        while let Some(at) = fixtures.pop() {
            if !std::mem::replace(&mut chosen[at as usize], true) {
                discovered.extend(self.discover(&[at], options.seed, None)?);
                builder.add(at, &bundle.suites[at as usize], &discovered[&at].listing, true)?;
                fixtures.extend(&order.brings[at as usize]);
            }
        }
        if builder.plan.cases.len() as u64 * u64::from(options.repeat) > MAX_CASES {
            return Err(Error::input(format!("a run can hold {MAX_CASES} cases, repeats counted")));
        }
        builder.decide(self, &policy, &gpus)?;

        let Builder { mut plan, mut notes, selector, .. } = builder;
        notes.extend((plan.cases.is_empty() && problems.is_empty()).then(|| selector.advice(&bundle)));
        let mut runs = vec![false; bundle.suites.len()];
        plan.runnable(0).for_each(|id| runs[plan.cases[id as usize].suite as usize] = true);
        order.restrict(&runs, &bundle.suites)?;
        if options.shard.total > 1 {
            shard::assign(&mut plan, &order, options.shard.total, options.timings);
        }
        Ok(Planned { plan, problems, notes, order, discovered, decider: Decider { policy, gpus } })
    }
}
