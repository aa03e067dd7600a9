//! The steps from a bundle and a selection to a plan.

use super::runs_whole;
use rockrun_record::CaseFlags;
use rockrun_record::PlannedSuite;
use std::thread;

use rockrun_bundler::{Bundle, SuiteId};
use rockrun_host::{GpuChoice, assumed_gpu};
use rockrun_policy::sdk::arch_matches;
use rockrun_record::{CaseId, Gpu, Plan};
use rockrun_registry::Digest;
use std::collections::HashMap;

use super::{
    PlanOptions,
    decide::Decider,
    gather::{Gathered, Gatherer, Unlisted, note_on_empty_filters},
    select::Selector,
    shard,
};
use crate::{
    Result, Setup,
    discover::{Discovered, Listings},
    footprints::{Judge, Reason, RunConditions},
    open::OpenBundle,
    order::Order,
    testbed::Testbed,
};

pub(crate) struct Planned {
    pub plan: Plan,
    pub unlisted: Vec<Unlisted>,
    pub notes: Vec<String>,
    /// Among the suites that have something to run.
    pub order: Order,
    pub decider: Decider,
}

/// What a run would do.
pub struct Preview {
    pub bundle: Bundle,
    pub plan: Plan,
    pub unlisted: Vec<Unlisted>,
    pub notes: Vec<String>,
    /// With `--changed-since`, why each case runs that does.
    pub reasons: HashMap<CaseId, Reason>,
}

pub fn preview(setup: &Setup, bundle: Digest, options: &PlanOptions) -> Result<Preview> {
    let (testbed, mut listings) = testbed_for(setup, bundle, options)?;
    let Planned {
        mut plan,
        unlisted,
        notes,
        decider,
        ..
    } = plan(&testbed, options, &mut listings)?;
    let mut reasons = HashMap::new();
    if let Some(since) = options.changed_since {
        let conditions = RunConditions::new(&testbed, options, &plan)?;
        let judge = Judge::new(&testbed, since, &conditions, decider.gpus.first())?;
        reasons.extend(judge.mark(&mut plan, options.shard.index)?.reasons);
    }
    Ok(Preview {
        bundle: testbed.bundle().clone(),
        plan,
        unlisted,
        notes,
        reasons,
    })
}

/// Opens a bundle, on the GPUs that fit the selection best. With it comes what is known of its
/// cases beforehand.
pub(crate) fn testbed_for<'a>(
    setup: &'a Setup<'a>,
    bundle: Digest,
    options: &PlanOptions,
) -> Result<(Testbed<'a>, Listings)> {
    let open = OpenBundle::open(&setup.fetcher, bundle, None)?;
    let suites = Selector::new(options.selection, &open.bundle, None)?.candidates(&open.bundle);
    let listings = match options.cases_from {
        Some(earlier) => Listings::from_plan(&open.bundle, &earlier.plan),
        None => Listings::default(),
    };
    Ok((
        Testbed::new(
            setup,
            open,
            GpuChoice {
                suites: &suites,
                arch: options.arch,
            },
            None,
        )?,
        listings,
    ))
}

/// Adds to `listings` every suite that the plan has.
pub(crate) fn plan(
    testbed: &Testbed,
    options: &PlanOptions,
    listings: &mut Listings,
) -> Result<Planned> {
    let bundle = testbed.bundle();
    let gpus = gpus_to_plan_for(testbed, options);
    let mut selector = selector_for(bundle, options, &gpus)?;
    let mut candidates = selector.candidates(bundle);
    let (decider, listed) = thread::scope(|scope| {
        let compiling = scope.spawn(|| Decider::load(&testbed.setup.fetcher, bundle, gpus));
        let listed = listings.discover(testbed, &candidates, options.seed);
        (compiling.join().unwrap(), listed)
    });
    let decider = decider?;
    listed?;
    let listing_of = |&suite: &SuiteId| (suite, &*listings[suite].listing);
    selector.learn_tags(bundle, candidates.iter().map(listing_of));
    candidates.retain(|&suite| selector.may_select(&bundle.suites[suite]));
    let note_on_tier = selector.note_on_tier(bundle);

    let mut gatherer = Gatherer::new(bundle, options, &selector, &testbed.secrets);
    gatherer.notes.extend(note_on_tier);
    let standbys = add_candidates(&mut gatherer, testbed, &candidates, listings)?;
    listings.discover(testbed, &standbys, options.seed)?;
    for &suite in &standbys {
        gatherer.add_selected(suite, &listings[suite].listing)?;
    }
    add_fixtures(
        &mut gatherer,
        testbed,
        &[candidates, standbys].concat(),
        listings,
    )?;

    let Gathered {
        cases,
        mut unlisted,
        mut notes,
    } = gatherer.finish()?;
    let mut plan = decider.decide(bundle, &testbed.setup.variables, options, cases)?;
    plan.suites = planned_suites(bundle, options);
    if !testbed.under.is_empty() {
        for case in &mut plan.cases {
            case.flags |= CaseFlags::CHECKED;
        }
    }
    if plan.runnable(0).next().is_some() {
        let excused = Vec::from_iter(unlisted.extract_if(.., |suite| suite.passes_under_ctest));
        notes.extend(note_on_empty_filters(bundle, &excused));
    }
    let order = order_of(testbed, &plan)?;
    if options.shard.total > 1 {
        shard::assign(&mut plan, &order, options.shard.total, options.timings);
        super::whole::split_wrappers(testbed, &mut plan, options.shard.total)?;
    }
    Ok(Planned {
        plan,
        unlisted,
        notes,
        order,
        decider,
    })
}

pub(super) fn planned_suites(bundle: &Bundle, options: &PlanOptions) -> Vec<PlannedSuite> {
    let mut planned = Vec::new();
    for suite in &bundle.suites {
        let rounds = if suite.is_fixture() {
            1
        } else {
            options.repeat
        };
        // Several entries of a folder may wrap one program, and so have the same cases.
        let name = if suite.wraps_cases && suite.case_name() != suite.name {
            format!("{}:{}", suite.name, suite.case_name())
        } else {
            suite.name.clone()
        };
        planned.push(PlannedSuite { name, rounds });
    }
    planned
}

/// A profile's GPUs, or else this host's, unless `--arch` names another kind.
fn gpus_to_plan_for(testbed: &Testbed, options: &PlanOptions) -> Vec<Gpu> {
    if let Some(profile) = options.profile {
        return profile.to_vec();
    }
    let own = testbed.host.gpus();
    match options.arch {
        Some(arch) if !own.first().is_some_and(|gpu| arch_matches(arch, &gpu.arch)) => {
            vec![assumed_gpu(arch)]
        }
        _ => own,
    }
}

pub(super) fn selector_for<'a>(
    bundle: &'a Bundle,
    options: &PlanOptions<'a>,
    gpus: &[Gpu],
) -> Result<Selector<'a>> {
    Selector::new(
        options.selection,
        bundle,
        options.arch.or(gpus.first().map(Gpu::target)),
    )
}

/// Returns the standbys that are to run in place of suites that could not be listed.
fn add_candidates(
    gatherer: &mut Gatherer,
    testbed: &Testbed,
    candidates: &[SuiteId],
    listings: &mut Listings,
) -> Result<Vec<SuiteId>> {
    let mut standbys = Vec::new();
    for &suite in candidates {
        if let Some(failure) = &listings[suite].failure
            && let Some(own) = gatherer.standbys_of(suite)
        {
            let name = &testbed.suite(suite).name;
            gatherer.notes.push(runs_whole(name, &failure.clause()));
            standbys.extend(own);
            continue;
        }
        let may_change = testbed
            .open
            .order
            .may_change_cases(suite, &testbed.bundle().suites);
        if let Some(failure) = &listings[suite].failure
            && failure.is_refusal
            && !may_change
            && gatherer.add_entries_whole(suite)?
        {
            let name = &testbed.suite(suite).name;
            gatherer.notes.push(runs_whole(name, &failure.clause()));
            continue;
        }
        let Some(unlisted) = gatherer.add_discovered(suite, &listings[suite])? else {
            continue;
        };
        if may_change && gatherer.add_stand_in(suite)? {
            // Whatever it lists after the tests that it waits for then counts as new.
            listings.set(suite, Discovered::default());
        } else {
            gatherer.unlisted.push(unlisted);
        }
    }
    Ok(standbys)
}

/// Adds the set-ups and clean-ups of those of `suites` that have a selected case, and then theirs.
fn add_fixtures(
    gatherer: &mut Gatherer,
    testbed: &Testbed,
    suites: &[SuiteId],
    listings: &mut Listings,
) -> Result<()> {
    let brings = &testbed.open.order.brings;
    let mut wanted = Vec::new();
    for &suite in suites {
        if gatherer.has_cases_of(suite) {
            wanted.extend(&brings[suite]);
        }
    }
    let mut added = foldhash::HashSet::default();
    while let Some(fixture) = wanted.pop() {
        if !gatherer.has_cases_of(fixture) && added.insert(fixture) {
            listings.discover(testbed, &[fixture], gatherer.options.seed)?;
            gatherer.add_all(fixture, &listings[fixture].listing)?;
            wanted.extend(&brings[fixture]);
        }
    }
    Ok(())
}

fn order_of(testbed: &Testbed, unsharded: &Plan) -> Result<Order> {
    let mut runs = vec![false; unsharded.suites.len()];
    for id in unsharded.runnable(0) {
        runs[unsharded.cases[id].suite] = true;
    }
    testbed.open.order.among(&runs, &testbed.bundle().suites)
}
