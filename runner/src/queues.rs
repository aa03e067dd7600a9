//! Sorts a plan's cases into those that can share a process.

use foldhash::HashMap;
use rockrun_bundler::{Entry, Suite};

use crate::{
    Session,
    discover::Discovered,
    dispatch::{Needs, Places, Queue, Work},
    framework::{
        Member, {self},
    },
    launch::gpus_wanted,
    plan::{Decision, Plan},
    record::{Action, CaseFlags},
    timings::Timings,
};

/// A binary that CTest runs whole is split only if it has more cases than this, or has taken more seconds.
const FEW: usize = 200;
const QUICK: f32 = 2.0;

/// Cases that have only ever run together may depend on that, so they stay together where little is lost by it.
fn stays_whole(suite: &Suite, queue: &Queue, members: &[Member], found: &Discovered) -> bool {
    let is_unfiltered_entry = matches!(suite.entries[..], [Entry { standby: Some(_), .. }]);
    let is_complete =
        members.len() == found.enabled && members.iter().all(|case| !case.flags.contains(CaseFlags::DISABLED));
    let is_small = members.len() <= FEW.min(queue.max_batch)
        && queue.work.iter().filter_map(|work| work.estimate).sum::<f32>() <= QUICK;
    is_unfiltered_entry && is_complete && is_small && suite.backends.is_empty()
}

impl Session<'_> {
    /// The queues for these cases, for every round.
    pub(crate) fn queues(
        &self,
        plan: &Plan,
        cases: impl Iterator<Item = u32>,
        timings: &Timings,
        discovered: &HashMap<u32, Discovered>,
    ) -> Vec<Queue> {
        let mut queues = self.sort(plan, cases, timings);
        for queue in &mut queues {
            let members: Vec<Member> = queue.work.iter().map(|work| plan.member(work.case)).collect();
            let (suite, found) = (&self.bundle.suites[queue.suite as usize], &discovered[&queue.suite]);
            queue.drag = framework::of(suite).drag(&members, &found.listing);
            queue.whole = stays_whole(suite, queue, &members, found).then_some(members.len());
        }
        let later = queues.iter().flat_map(|queue| {
            (1..plan.suites[queue.suite as usize].rounds).map(|round| Queue { round, ..queue.clone() })
        });
        let later: Vec<Queue> = later.collect();
        queues.extend(later);
        queues
    }

    fn sort(&self, plan: &Plan, cases: impl Iterator<Item = u32>, timings: &Timings) -> Vec<Queue> {
        // With no event stream, only its closing report shows that a process ended well.
        let most = if self.sandbox.allows_connections() { usize::MAX } else { framework::MAX_REPORTED };
        let mut queues: Vec<Queue> = Vec::new();
        let mut frameworks = Vec::new();
        let (mut by_decision, mut by_treatment) = (HashMap::default(), HashMap::default());
        for id in cases {
            let case = plan.cases[id as usize];
            let suite = &self.bundle.suites[case.suite as usize];
            let (at, remembered) = *by_decision.entry((case.suite, case.decision)).or_insert_with(|| {
                let decision = plan.decision(id);
                let isolate = suite.isolate || decision.actions().any(|action| *action == Action::Isolate);
                let env: Vec<&Action> =
                    decision.actions().filter(|action| matches!(action, Action::Env { .. })).collect();
                // A known failure's exit code must not hide what goes wrong around other cases.
                let treatment =
                    (case.suite, self.needs(suite, decision), isolate, env, decision.known_failure().is_some());
                let at = *by_treatment.entry(treatment).or_insert_with_key(|(_, needs, ..)| {
                    let max_batch = if isolate { 1 } else { framework::of(suite).max_batch().min(most) };
                    queues.push(Queue {
                        stage: case.suite,
                        suite: case.suite,
                        needs: needs.clone(),
                        max_batch,
                        ..Queue::default()
                    });
                    frameworks.push(framework::of(suite));
                    queues.len() - 1
                });
                (at, timings.of(suite))
            });
            let framework = frameworks[at];
            let (work, fixture) = (&mut queues[at].work, |id| framework.fixture(plan.name(id)));
            let follows = work.last().is_some_and(|last| fixture(last.case) == fixture(id));
            work.push(Work { case: id, estimate: remembered.map(|timings| timings.of_case(plan.name(id))), follows });
        }
        queues
    }

    pub(crate) fn places(&self) -> Places {
        Places::new(self.jobs(), self.host.devices.len(), self.setup.per_gpu)
    }

    pub(crate) fn needs(&self, suite: &Suite, decision: &Decision) -> Needs {
        let ruled = |wanted: Action| decision.actions().any(|action| *action == wanted);
        let group = |group: &Vec<rockrun_bundler::Resource>| {
            group.iter().map(|resource| (resource.kind.clone(), resource.slots)).collect()
        };
        Needs {
            slots: suite.schedule.extra_slots,
            gpus: if self.setup.no_gpu { 0 } else { gpus_wanted(suite, decision, self.host.devices.len()) },
            serial: suite.schedule.serial || ruled(Action::Serial),
            exclusive: ruled(Action::ExclusiveGpu),
            locks: suite.schedule.locks.clone(),
            resources: suite.schedule.resources.iter().map(group).collect(),
        }
    }
}
