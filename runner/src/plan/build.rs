//! From a bundle and a selection to a plan: discover, select, ask the policy, and shard.

use std::{collections::BTreeMap, thread, time::Duration};

use foldhash::HashMap;
use indexmap::IndexSet;
use rockrun_bundler::{Entry, Kind, Suite};
use rockrun_policy::{
    Policy,
    sdk::{Action, Context, Group, Ruling, arch_matches},
};

use super::{Decision, Order, Plan, PlannedCase, PlannedSuite, Selection, entries::Coverage, select::Selector, shard};
use crate::{
    Error, Result, Session,
    discover::Discovered,
    framework::{Flags, Listing},
    host::Gpu,
    record::{Record, Shard},
};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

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

/// What cases have in common before the policy has spoken.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Traits {
    suite: u32,
    labels: Vec<String>,
    timeout: Duration,
    disabled: Option<&'static str>,
}

/// Gathers the selected cases. Until the policy has been asked, a case's `decision` is its position in `traits`.
struct Builder<'a> {
    options: &'a PlanOptions<'a>,
    selector: Selector<'a>,
    plan: Plan,
    traits: IndexSet<Traits>,
    notes: Vec<String>,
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

        let Builder { mut plan, notes, .. } = builder;
        let mut runs = vec![false; bundle.suites.len()];
        plan.runnable(0).for_each(|id| runs[plan.cases[id as usize].suite as usize] = true);
        order.restrict(&runs, &bundle.suites)?;
        if options.shard.total > 1 {
            shard::assign(&mut plan, &order, options.shard.total, options.timings);
        }
        Ok(Planned { plan, problems, notes, order, discovered })
    }
}

impl Builder<'_> {
    /// The suites that run this one's selected entries whole, if each has one.
    fn standbys(&self, suite: &Suite) -> Option<Vec<u32>> {
        let selected = suite.entries.iter().filter(|entry| self.selector.admits_entry(suite, entry, &[]));
        selected.map(|entry| entry.standby).collect::<Option<Vec<u32>>>().filter(|standbys| !standbys.is_empty())
    }

    /// Adds the suite's selected cases, or all of them if it is `brought` in as a fixture.
    /// Returns a complaint if its filters leave it nothing to run.
    fn add(&mut self, at: u32, suite: &Suite, listing: &Listing, brought: bool) -> Result<Option<String>> {
        let whole = [Entry::default()];
        let entries = if suite.entries.is_empty() { &whole[..] } else { &suite.entries };
        let coverage = Coverage::new(entries);
        let first_tags = self.plan.tag_sets.len() as u32;
        self.plan.tag_sets.extend(listing.tag_sets.iter().cloned());
        let (mut used, mut covering) = (vec![false; entries.len()], Vec::new());
        // Cases with the same entries, tags and flags fare alike: their traits, the text for `-k`, and whether `-R` is theirs to pass.
        let mut alike = HashMap::<Vec<usize>, Option<(u32, String, bool)>>::default();

        for case in listing.iter() {
            let tags = &listing.tag_sets[case.tags as usize];
            coverage.find(case.name, tags, case.flags, &mut covering);
            covering.iter().for_each(|&entry| used[entry] = true);
            covering.extend([case.tags as usize, case.flags.has(Flags::DISABLED).into()]);
            if !alike.contains_key(&covering) {
                let all = covering[..covering.len() - 2].iter().map(|&entry| &entries[entry]);
                let selected: Vec<&Entry> =
                    all.filter(|entry| brought || self.selector.admits_entry(suite, entry, tags)).collect();
                let fate = (!selected.is_empty()).then(|| {
                    let traits = self.traits_of(at, suite, &selected, tags, case.flags);
                    let names = selected.iter().map(|entry| &entry.name);
                    let around = [&suite.name]
                        .into_iter()
                        .chain(&traits.labels)
                        .chain(names)
                        .map(|text| text.to_lowercase() + "\n")
                        .collect();
                    let number = self.traits.insert_full(traits).0 as u32;
                    (number, around, selected.iter().all(|entry| entry.name.is_empty()))
                });
                alike.insert(covering.clone(), fate);
            }
            let Some((traits, around, unnamed)) = &alike[&covering] else { continue };
            if brought
                || ((!unnamed || self.selector.admits_name(case.name))
                    && self.selector.admits_keyword(around, case.name))
            {
                let too_long = || Error::cannot_run("the cases' names take more than 2 GiB");
                let name_start =
                    u32::try_from(self.plan.names.len()).ok().filter(|&len| len < 1 << 31).ok_or_else(too_long)?;
                self.plan.names.push_str(case.name);
                let (name_len, tags) = (case.name.len() as u32, first_tags + case.tags);
                self.plan.cases.push(PlannedCase {
                    name_len,
                    name_start,
                    suite: at,
                    decision: *traits,
                    tags,
                    shard: 0,
                    flags: case.flags,
                });
            }
        }
        if self.options.cases_from.is_some() {
            return Ok(None);
        }
        let selected = || {
            entries.iter().zip(&used).filter(|(entry, _)| {
                !entry.disabled && !entry.optional && self.selector.admits_entry(suite, entry, &[])
            })
        };
        let empty: Vec<&str> = selected().filter(|(_, used)| !**used).map(|(entry, _)| entry.name.as_str()).collect();
        if !empty.is_empty() && empty.len() == selected().count() {
            return Ok(Some(format!(
                "its filter matches none of its cases{}{}",
                if empty[0].is_empty() { "" } else { ", in " },
                empty[0]
            )));
        }
        self.notes.extend(
            empty
                .first()
                .map(|name| format!("{} entries of {} match no case, such as {name}", empty.len(), suite.name)),
        );
        Ok(None)
    }

    fn traits_of(&self, at: u32, suite: &Suite, entries: &[&Entry], tags: &[String], flags: Flags) -> Traits {
        let mut labels: Vec<String> =
            suite.labels.iter().chain(entries.iter().flat_map(|entry| &entry.labels)).chain(tags).cloned().collect();
        labels.sort();
        labels.dedup();
        let own = entries.iter().filter_map(|entry| entry.timeout).max();
        // An entry's limit is for a whole binary, so the user's limit on one case may be tighter.
        let tighter =
            own.filter(|_| suite.kind != Kind::Command).zip(self.options.timeout).map(|(own, given)| own.min(given));
        let also_disabled = suite.command.iter().any(|word| word.starts_with("--gtest_also_run_disabled_tests"))
            || suite.variable("GTEST_ALSO_RUN_DISABLED_TESTS").is_some_and(|value| value != "0");
        let disabled = match entries.iter().all(|entry| entry.disabled) {
            true => Some("its entry is DISABLED"),
            false => (flags.has(Flags::DISABLED) && !also_disabled).then_some("its name says DISABLED_"),
        };
        Traits {
            suite: at,
            labels,
            timeout: tighter.or(own).or(suite.timeout).or(self.options.timeout).unwrap_or(DEFAULT_TIMEOUT),
            disabled,
        }
    }

    fn decide(&mut self, session: &Session, policy: &Policy, gpus: &[Gpu]) -> Result<()> {
        let bundle = &session.bundle;
        let group = |traits: &Traits| {
            let suite = &bundle.suites[traits.suite as usize];
            let backend = gpus.first().and_then(|gpu| gpu.backend(suite).or(gpu.backend(&Suite::default())));
            Group {
                suite: suite.name.clone(),
                backend: backend.unwrap_or_default().into(),
                labels: traits.labels.clone(),
            }
        };
        let groups: Vec<Group> = self.traits.iter().map(group).collect();
        // A suite that sets HSA_XNACK sees the same GPU with other features.
        let xnack: Vec<Option<String>> = bundle
            .suites
            .iter()
            .map(|suite| session.variables.get("HSA_XNACK").cloned().or_else(|| suite.variable("HSA_XNACK")))
            .collect();
        let mut by_xnack = BTreeMap::<Option<&str>, Vec<u32>>::new();
        for (cases, first) in self
            .plan
            .cases
            .chunk_by(|a, b| a.suite == b.suite)
            .scan(0, |next, cases| Some((cases, std::mem::replace(next, *next + cases.len() as u32))))
        {
            by_xnack
                .entry(xnack[cases[0].suite as usize].as_deref())
                .or_default()
                .extend(first..first + cases.len() as u32);
        }
        let mut known = IndexSet::new();
        for (xnack, ids) in by_xnack {
            let context = Context {
                gpu: Gpu::for_policy(gpus, xnack),
                tier: self.options.selection.tier.clone().unwrap_or_default(),
                variables: bundle.variables.clone().into_iter().collect(),
                settings: bundle.policy.settings.to_vec(),
            };
            let cases: Vec<_> =
                ids.iter().map(|&id| (self.plan.cases[id as usize].decision, self.plan.name(id))).collect();
            let answer = policy.decide(&context, &groups, &cases)?;
            let mut combined = HashMap::<(u32, u32), u32>::default();
            for (id, rulings) in ids.into_iter().zip(answer.cases) {
                let traits = self.plan.cases[id as usize].decision;
                self.plan.cases[id as usize].decision = *combined.entry((traits, rulings)).or_insert_with(|| {
                    let decision = decision(
                        &self.traits[traits as usize],
                        answer.decisions[rulings as usize].clone(),
                        self.options,
                    );
                    known.insert_full(decision).0 as u32
                });
            }
        }
        self.plan.decisions = Vec::from_iter(known);
        Ok(())
    }
}

/// Where rulings disagree on a number, the last wins.
fn decision(traits: &Traits, mut rulings: Vec<Ruling>, options: &PlanOptions) -> Decision {
    rulings.extend(traits.disabled.map(|reason| Ruling { source: String::new(), ..Ruling::new(Action::Skip, reason) }));
    let mut decision =
        Decision { excluded: false, timeout: traits.timeout, retries: options.retries, rulings: Vec::new() };
    for ruling in &rulings {
        match ruling.action {
            Action::Skip => decision.excluded = !options.selection.run_excluded,
            Action::Timeout { milliseconds } => decision.timeout = Duration::from_millis(milliseconds),
            Action::Retries(retries) => decision.retries = retries,
            _ => {}
        }
    }
    Decision { rulings, ..decision }
}
