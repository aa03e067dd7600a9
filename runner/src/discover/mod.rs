//! Lists each suite's cases here, in the sandbox, since their names can depend on the GPU.

mod list;

use rockrun_record::CaseFlags;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use rockrun_bundler::{Bundle, SuiteId};
use rockrun_framework as framework;
use rockrun_framework::Listing;
use rockrun_host::DeviceId;
use rockrun_record::{Decision, Plan, Secrets};
use rockrun_registry::in_parallel;

pub(crate) use self::list::{Discovered, list_suite};
use crate::{Error, Result, fit::needs_of, launch::launch_of, testbed::Testbed};

/// What has been found out about suites so far.
#[derive(Default)]
pub(crate) struct Listings(HashMap<SuiteId, Discovered>);

impl std::ops::Index<SuiteId> for Listings {
    type Output = Discovered;

    fn index(&self, suite: SuiteId) -> &Discovered {
        &self.0[&suite]
    }
}

impl Listings {
    /// The cases of an earlier plan stand in for those of the suites that have the same name here.
    pub fn from_plan(bundle: &Bundle, plan: &Plan) -> Self {
        let counterparts: Vec<Option<SuiteId>> = SuiteId::enumerate(&plan.suites)
            .map(|(id, planned)| {
                if bundle
                    .suites
                    .get(id.index())
                    .is_some_and(|suite| suite.name == planned.name)
                {
                    Some(id)
                } else {
                    bundle
                        .suites
                        .iter()
                        .position(|suite| suite.name == planned.name)
                        .map(SuiteId::at)
                }
            })
            .collect();
        let mut listings: Vec<Listing> = bundle.suites.iter().map(|_| Listing::default()).collect();
        for (id, case) in plan.ids().zip(&plan.cases) {
            if let Some(suite) = counterparts[case.suite]
                && !case.flags.contains(CaseFlags::WHOLE)
            {
                let flags =
                    case.flags - CaseFlags::FOUND - CaseFlags::CHECKED - CaseFlags::UNCHANGED;
                listings[suite].push(plan.name(id), plan.tags(id).to_vec(), flags);
            }
        }
        let mut known = Self::default();
        for ((id, suite), listing) in SuiteId::enumerate(&bundle.suites).zip(listings) {
            if !suite.is_command() {
                known.set(
                    id,
                    Discovered {
                        listing: Arc::new(listing),
                        ..Discovered::default()
                    },
                );
            }
        }
        known
    }

    pub fn iter(&self) -> impl Iterator<Item = (SuiteId, &Listing)> {
        self.0
            .iter()
            .map(|(&suite, found)| (suite, &*found.listing))
    }

    pub fn set(&mut self, suite: SuiteId, found: Discovered) {
        self.0.insert(suite, found);
    }

    /// Lists those of `suites` that are not known yet.
    pub fn discover(&mut self, testbed: &Testbed, suites: &[SuiteId], seed: u64) -> Result<()> {
        let mut to_list = Vec::new();
        for &suite in suites {
            if self.0.contains_key(&suite) {
                continue;
            }
            if testbed.suite(suite).is_command() {
                // Its one case is known without its files, and without a process.
                self.set(
                    suite,
                    list_suite(testbed, suite, Default::default(), &[], None)?,
                );
            } else {
                to_list.push(suite);
            }
        }
        testbed.checkouts.fetch(&to_list)?;
        testbed.setup.observer.listing(to_list.len());
        self.0.extend(list_all(testbed, to_list, seed)?);
        if testbed.setup.is_interrupted() {
            return Err(Error::cannot_run("interrupted before any test ran"));
        }
        Ok(())
    }

    /// Frees a suite's names, of which the plan has a copy, unless selecting cases takes them or
    /// they hold a secret.
    pub fn forget_unless_needed(&mut self, bundle: &Bundle, suite: SuiteId, secrets: &Secrets) {
        if let Some(found) = self.0.get_mut(&suite)
            && !framework::of(&bundle.suites[suite]).selects_with_listing(&found.listing)
            && !found.listing.has_secret(secrets)
        {
            found.listing = Arc::default();
        }
    }
}

/// Suites that use GPUs take turns on them, as their tests will.
fn list_all(
    testbed: &Testbed,
    suites: Vec<SuiteId>,
    seed: u64,
) -> Result<Vec<(SuiteId, Discovered)>> {
    let listed = Mutex::new(Vec::new());
    let list = |suite: SuiteId, devices: &[DeviceId]| -> Result<()> {
        let launch = launch_of(testbed, suite, &Decision::default(), seed);
        let found = list_suite(testbed, suite, launch, devices, None)?;
        listed.lock().unwrap().push((suite, found));
        Ok(())
    };

    let gpus = testbed.host.devices.len();
    let mut on_one_gpu = Vec::new();
    let mut without_gpu = Vec::new();
    for suite in suites {
        match gpus.min(needs_of(testbed, suite, &Decision::default()).gpus as usize) {
            0 => without_gpu.push(suite),
            1 => on_one_gpu.push(suite),
            several => list(suite, &Vec::from_iter(DeviceId::all(several)))?,
        }
    }

    let lanes = (on_one_gpu.len() + without_gpu.len()).min(testbed.jobs() as usize);
    let on_one_gpu = Mutex::new(on_one_gpu.into_iter());
    let without_gpu = Mutex::new(without_gpu.into_iter());
    let next = |lane: usize| {
        if lane < gpus * testbed.setup.per_gpu.unwrap_or(1) as usize
            && let Some(suite) = on_one_gpu.lock().unwrap().next()
        {
            return Some((suite, vec![DeviceId::at(lane % gpus)]));
        }
        Some((without_gpu.lock().unwrap().next()?, Vec::new()))
    };
    in_parallel((0..lanes).collect(), lanes, |lane| -> Result<()> {
        while !testbed.setup.is_interrupted()
            && let Some((suite, devices)) = next(lane)
        {
            list(suite, &devices)?;
        }
        Ok(())
    })?;
    Ok(listed.into_inner().unwrap())
}
