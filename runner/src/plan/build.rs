//! From a bundle and a selection to a plan: discover, select, ask the policy, and shard.

use std::{thread, time::Duration};

use foldhash::HashMap;
use indexmap::IndexSet;
use rockrun_policy::sdk::arch_matches;

use super::{Order, Plan, PlannedSuite, Selection, gather::Builder, select::Selector, shard};
use crate::{
    Error, Result, Session,
    discover::Discovered,
    host::Gpu,
    record::{Record, Shard},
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
    /// Suites that could not be listed: position, message and output.
    pub problems: Vec<(u32, String, Vec<u8>)>,
    pub notes: Vec<String>,
    pub(crate) order: Order,
    pub(crate) discovered: HashMap<u32, Discovered>,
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
        let suites = bundle.suites.iter().map(|suite| {
            let is_fixture = !suite.schedule.sets_up.is_empty() || !suite.schedule.cleans_up.is_empty();
            PlannedSuite { name: suite.name.clone(), rounds: if is_fixture { 1 } else { options.repeat } }
        });
        let plan = Plan { suites: suites.collect(), ..Plan::default() };
        let mut builder = Builder { options, selector, plan, traits: IndexSet::new(), notes: Vec::new() };
        let (mut problems, mut chosen) = (Vec::new(), vec![false; bundle.suites.len()]);
        let mut standbys = Vec::new();
        for &at in &candidates {
            let found = discovered.get_mut(&at).expect("every candidate was listed");
            let before = builder.plan.cases.len();
            match found.failure.take() {
                Some((message, output)) => match builder.standbys(&bundle.suites[at as usize]) {
                    Some(own) => {
                        builder.notes.push(format!(
                            "{} runs whole, as under ctest, since {}",
                            bundle.suites[at as usize].name,
                            message.replace("cannot list", "it cannot list")
                        ));
                        standbys.extend(own);
                    }
                    None => problems.push((at, message, output)),
                },
                None => problems.extend(
                    builder
                        .add(at, &bundle.suites[at as usize], &found.listing, false)?
                        .map(|message| (at, message, Vec::new())),
                ),
            }
            chosen[at as usize] = builder.plan.cases.len() > before;
            found.forget_unless_needed();
        }
        discovered.extend(self.discover(&standbys, options.seed, None)?);
        for &at in &standbys {
            let before = builder.plan.cases.len();
            builder.add(at, &bundle.suites[at as usize], &discovered[&at].listing, false)?;
            chosen[at as usize] = builder.plan.cases.len() > before;
        }
        let mut order = Order::new(&bundle.suites);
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
        Ok(Planned { plan, problems, notes, order, discovered })
    }
}
