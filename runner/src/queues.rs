//! Sorts a plan's cases into those that can share a process.

use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_bundler::{Entry, Suite, SuiteId};
use rockrun_dispatch::{Blame, Capacity, HUGE, Needs, Queue, STRETCHES, Sharing, StageId, Work};
use rockrun_framework as framework;
use rockrun_framework::{Member, prefix::common_prefix_len};
use rockrun_record::{Action, CaseFlags, CaseId, Decision, Plan};

use crate::{
    discover::{Discovered, Listings},
    fit::{given_sharing, needs_of},
    sharing::{Demand, Demands, Room},
    testbed::Testbed,
    timings::Timings,
};

/// A binary that CTest runs whole is split only if it has more cases than this, or has taken more
/// seconds.
const FEW: usize = 200;
const QUICK: f32 = 2.0;

/// Memory is counted in this many steps, so that suites which are alike need the same.
const MEMORY_STEPS: u64 = 64;

/// What earlier runs have shown.
#[derive(Default)]
pub(crate) struct Experience {
    pub timings: Timings,
    pub demands: Demands,
}

/// Cases that have only ever run together may depend on that, so they stay together where little is
/// lost by it.
fn stays_whole(suite: &Suite, queue: &Queue, members: &[Member], found: &Discovered) -> bool {
    let is_unfiltered_entry = matches!(
        suite.entries[..],
        [Entry {
            standby: Some(_),
            ..
        }]
    );
    let is_complete = members.len() == found.enabled
        && members.iter().all(|case| {
            !case
                .flags
                .intersects(CaseFlags::DISABLED | CaseFlags::WHOLE)
        });
    let is_small = members.len() <= FEW.min(queue.max_batch)
        && queue
            .work
            .iter()
            .filter_map(|work| work.estimate)
            .sum::<f32>()
            <= QUICK;
    is_unfiltered_entry && is_complete && is_small && suite.backends.is_empty()
}

/// The queues for these cases, for every round.
pub(crate) fn queues_for(
    testbed: &Testbed,
    plan: &Plan,
    cases: impl Iterator<Item = CaseId>,
    experience: &Experience,
    listings: &Listings,
) -> Vec<Queue> {
    let mut queues = sort_into_queues(testbed, plan, cases, experience);
    let mut later_rounds = Vec::new();
    for queue in &mut queues {
        if queue.work.len() > HUGE {
            group_by_prefix(plan, &mut queue.work);
        }
        let members: Vec<Member> = queue
            .work
            .iter()
            .map(|work| Member::of(plan, work.case))
            .collect();
        let suite = testbed.suite(queue.suite);
        let found = &listings[queue.suite];
        queue.cost_per_pair = framework::of(suite).cost_per_pair(&members, &found.listing);
        if stays_whole(suite, queue, &members, found) {
            queue.whole = Some(members.len());
        }
        for round in 1..plan.suites[queue.suite].rounds {
            later_rounds.push(Queue {
                round,
                ..queue.clone()
            });
        }
    }
    queues.extend(later_rounds);
    queues
}

/// Sorts cases by name, and joins them into stretches that end where names have least in common. Few
/// prefixes then select each, and GoogleTest tries every prefix on every case that it has.
fn group_by_prefix(plan: &Plan, work: &mut [Work]) {
    work.par_sort_unstable_by_key(|work| plan.name(work.case));
    let usual = work.len() / STRETCHES;
    for each in work.iter_mut() {
        each.follows = true;
    }
    let mut start = 0;
    while start + 2 * usual < work.len() {
        work[start].follows = false;
        let name = |at: usize| plan.name(work[at].case).as_bytes();
        let ends = start + usual..start + 2 * usual;
        start = ends
            .min_by_key(|&at| common_prefix_len(name(at - 1), name(at)))
            .expect("a stretch is not empty");
    }
    work[start].follows = false;
}

/// Cases can share a process if they agree in all of this.
#[derive(PartialEq, Eq, Hash)]
struct Treatment<'a> {
    suite: SuiteId,
    needs: Needs,
    is_isolated: bool,
    variables: Vec<&'a Action>,
    /// A known failure's exit code must not hide what goes wrong around other cases.
    is_known_failure: bool,
    blame: Blame,
}

impl<'a> Treatment<'a> {
    /// `sharers` is how many such cases are known to fit on a GPU, and `memory` what a process takes.
    fn of(
        testbed: &Testbed,
        suite: SuiteId,
        decision: &'a Decision,
        flags: CaseFlags,
        sharers: u32,
        memory: u64,
    ) -> Self {
        let mut needs = needs_of(testbed, suite, decision);
        // A test that shares its files with others cannot simply run again.
        let can_run_again = testbed.open.order.workspace[suite].is_none();
        if sharers > 1
            && needs.gpus == 1
            && can_run_again
            && given_sharing(testbed, testbed.suite(suite), decision).is_none()
        {
            needs.sharing = Sharing::Among(sharers);
        }
        if memory.saturating_mul(testbed.jobs().into()) > testbed.memory {
            needs.memory = memory.next_multiple_of((testbed.memory / MEMORY_STEPS).max(1));
        }
        let blame = if flags.contains(CaseFlags::CHECKED) {
            Blame::Checked
        } else if flags.contains(CaseFlags::OWN_PROCESS) {
            Blame::Case
        } else {
            Blame::Batch
        };
        Self {
            blame,
            suite,
            needs,
            is_isolated: testbed.suite(suite).isolate
                || flags.contains(CaseFlags::WHOLE)
                || decision.actions().any(|action| *action == Action::Isolate),
            variables: decision
                .actions()
                .filter(|action| matches!(action, Action::Env { .. }))
                .collect(),
            is_known_failure: decision.known_failure().is_some(),
        }
    }

    fn empty_queue(&self, testbed: &Testbed) -> Queue {
        let max_batch = if self.is_isolated {
            1
        } else {
            framework::of(testbed.suite(self.suite)).max_batch()
        };

        Queue {
            stage: StageId(self.suite.0),
            suite: self.suite,
            needs: self.needs.clone(),
            max_batch,
            blame: self.blame,
            ..Queue::default()
        }
    }
}

fn sort_into_queues(
    testbed: &Testbed,
    plan: &Plan,
    cases: impl Iterator<Item = CaseId>,
    experience: &Experience,
) -> Vec<Queue> {
    let mut queues: Vec<Queue> = Vec::new();
    let mut by_treatment = HashMap::default();
    // Most cases share their suite and decision with many others, so what follows from those is
    // worked out once.
    let mut by_decision = HashMap::default();
    let room = room_on_each_gpu(testbed);
    for id in cases {
        let case = plan.cases[id];
        let demand = experience.demands.of(plan, id);
        let sharers = demand.map_or(1, |demand| {
            demand.sharers(room, Member::of(plan, id).timeout)
        });
        let (queue, framework, remembered) = *by_decision
            .entry((case.suite, case.decision, case.flags, sharers))
            .or_insert_with(|| {
                let suite = testbed.suite(case.suite);
                let timings = experience.timings.of(suite);
                let memory = timings.map_or(0, |timings| timings.memory);
                let treatment = Treatment::of(
                    testbed,
                    case.suite,
                    plan.decision(id),
                    case.flags,
                    sharers,
                    memory,
                );
                let queue = *by_treatment
                    .entry(treatment)
                    .or_insert_with_key(|treatment| {
                        queues.push(treatment.empty_queue(testbed));
                        queues.len() - 1
                    });
                (queue, framework::of(suite), timings)
            });
        let queue = &mut queues[queue];
        queue.makes_contexts |= queue.needs.gpus > 0 && demand.is_none_or(Demand::uses_gpu);
        let work = &mut queue.work;
        let fixture = |id| framework.fixture(plan.name(id));
        let follows = work
            .last()
            .is_some_and(|last| fixture(last.case) == fixture(id));
        work.push(Work {
            case: id,
            estimate: remembered.map(|timings| timings.of_case(plan.name(id))),
            follows,
            skips: demand.is_some_and(|demand| demand.skips),
        });
    }
    queues
}

fn room_on_each_gpu(testbed: &Testbed) -> Room {
    let devices = &testbed.host.devices;
    let count = devices.len().max(1);
    Room {
        gpu_memory: devices
            .iter()
            .map(|device| device.gpu.memory)
            .min()
            .unwrap_or(0),
        host_memory: testbed.memory / count as u64,
        cores: testbed.jobs() / count as u32,
    }
}

pub(crate) fn capacity_of(testbed: &Testbed) -> Capacity {
    Capacity::new(testbed.jobs(), testbed.host.devices.len(), testbed.memory)
}
