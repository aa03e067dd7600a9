//! `--changed-since`: finds the cases that no change since an earlier run can have reached.

use std::{collections::BTreeMap, fmt};

use foldhash::{HashMap, HashSet};
use rockrun_bundler::SuiteId;
use rockrun_record::{
    CaseFlags, CaseId, Decision, Event, FootprintKey, FootprintTable, Gpu, Plan, ProcessId, Record,
    RunFootprints, Seen, Status,
};
use rockrun_registry::Digest;
use rockrun_sandbox::{Ending, Place, Touch, Usage};

use super::{RunConditions, state::states_of};
use crate::{Result, testbed::Testbed};

/// The run to compare with.
#[derive(Clone, Copy)]
pub struct ChangedSince<'a> {
    pub digest: Digest,
    pub record: &'a Record,
    /// The user has asked for this run's seed, so a pass with another does not count.
    pub seed_matters: bool,
}

/// Why a case has to run.
#[derive(Clone, Debug)]
pub enum Reason {
    New,
    DidNotPass(Status),
    /// It completes a sentence that starts with "it".
    InDoubt(String),
    Gpu,
    Settings,
    Seed,
    Policy,
    Path(Touch),
    /// Another case of its fixtures has to run.
    Companion(String),
}

/// The footprints with which a case passed, or why it has to run.
type Judgement = Result<Vec<FootprintKey>, Reason>;

pub(crate) struct Judge<'a> {
    testbed: &'a Testbed<'a>,
    since: ChangedSince<'a>,
    conditions: &'a RunConditions,
    gpu: Option<&'a Gpu>,
    footprints: RunFootprints,
    /// The earlier run's cases by name. Imported suites may share a name, and their cases too.
    earlier: HashMap<(&'a str, &'a str), Vec<CaseId>>,
    /// The earlier run's suites and processes that went otherwise than planned.
    unruly_suites: HashSet<SuiteId>,
    faulty_processes: HashSet<ProcessId>,
    /// What has been found of each footprint, for a suite.
    by_suite: HashMap<(FootprintKey, SuiteId), Option<Reason>>,
}

/// What has been decided for a shard's cases.
pub(crate) struct Marked {
    footprints: RunFootprints,
    /// The unchanged ones, by the footprint that vouches for them.
    cases: BTreeMap<FootprintKey, Vec<CaseId>>,
    pub reasons: HashMap<CaseId, Reason>,
}

impl<'a> Judge<'a> {
    pub fn new(
        testbed: &'a Testbed<'a>,
        since: ChangedSince<'a>,
        conditions: &'a RunConditions,
        gpu: Option<&'a Gpu>,
    ) -> Result<Self> {
        let record = since.record;
        let shards: HashSet<u32> = record
            .parts
            .iter()
            .map(|part| part.header.shard.index)
            .collect();
        let mut earlier = HashMap::<_, Vec<CaseId>>::default();
        let mut unruly_suites = HashSet::default();
        for (id, case) in record.plan.ids().zip(&record.plan.cases) {
            if case.flags.contains(CaseFlags::FOUND) {
                let status = record.case(id).status;
                if status < Status::Passed {
                    unruly_suites.insert(case.suite);
                }
            } else if case.flags.intersects(CaseFlags::ADDED | CaseFlags::WHOLE) {
                unruly_suites.insert(case.suite);
            }
            if shards.contains(&case.shard) {
                earlier
                    .entry((&*record.plan.suite(id).name, record.plan.name(id)))
                    .or_default()
                    .push(id);
            }
        }
        Ok(Self {
            testbed,
            since,
            conditions,
            gpu,
            footprints: record.footprints(&testbed.setup.fetcher)?,
            earlier,
            unruly_suites,
            faulty_processes: record
                .problems
                .iter()
                .filter_map(|problem| problem.process)
                .collect(),
            by_suite: HashMap::default(),
        })
    }

    /// Marks the unchanged ones among a shard's cases, and gives each of the others its reason.
    pub fn mark(mut self, plan: &mut Plan, shard: u32) -> Result<Marked> {
        let mut reasons = HashMap::default();
        let order = &self.testbed.open.order;
        let workspace_of = |plan: &Plan, id: CaseId| order.workspace[plan.cases[id].suite];
        let mut unchanged = Vec::new();
        let mut changed_workspaces = HashMap::default();
        for id in plan.runnable(shard) {
            match self.judge(plan, id)? {
                Ok(keys) => unchanged.push((id, keys)),
                Err(reason) => {
                    if let Some(workspace) = workspace_of(plan, id) {
                        changed_workspaces.entry(workspace).or_insert(id);
                    }
                    reasons.insert(id, reason);
                }
            }
        }
        let mut cases = BTreeMap::<FootprintKey, Vec<CaseId>>::new();
        for (id, keys) in unchanged {
            if let Some(&other) =
                workspace_of(plan, id).and_then(|workspace| changed_workspaces.get(&workspace))
            {
                reasons.insert(id, Reason::Companion(plan.label(other)));
                continue;
            }
            plan.cases[id].flags |= CaseFlags::UNCHANGED;
            for key in keys {
                cases.entry(key).or_default().push(id);
            }
        }
        Ok(Marked {
            footprints: self.footprints,
            cases,
            reasons,
        })
    }

    fn judge(&mut self, plan: &Plan, id: CaseId) -> Result<Judgement> {
        let Some(namesakes) = self.earlier.get(&(&*plan.suite(id).name, plan.name(id))) else {
            return Ok(Err(Reason::New));
        };
        let mut candidates = Vec::new();
        for &earlier in namesakes {
            match self.evidence_of(earlier) {
                Ok(keys) => candidates.push((earlier, keys)),
                Err(reason) => return Ok(Err(reason)),
            }
        }
        let mut reason = Reason::New;
        for (earlier, keys) in candidates {
            match self.difference(plan, id, earlier, &keys)? {
                None => return Ok(Ok(keys)),
                Some(Reason::Settings) if !matches!(reason, Reason::New) => {}
                Some(found) => reason = found,
            }
        }
        Ok(Err(reason))
    }

    /// The footprints of all the processes in which a case of the earlier run passed.
    fn evidence_of(&self, id: CaseId) -> Judgement {
        let record = self.since.record;
        let case = record.case(id);
        let in_doubt = |why: &str| Err(Reason::InDoubt(why.into()));
        if !matches!(case.status, Status::Passed | Status::Unchanged) {
            return Err(Reason::DidNotPass(case.status));
        }
        if self.unruly_suites.contains(&record.plan.cases[id].suite) {
            return in_doubt(
                "was in a suite that failed inside, or ran other cases than it listed",
            );
        }
        let mut keys = Vec::from_iter(record.inherited_by(id));
        for attempt in case.attempts.iter().filter(|attempt| !attempt.void) {
            let end = record.process(attempt.process).end.as_ref();
            if self.faulty_processes.contains(&attempt.process)
                || end.is_none_or(|end| end.ending == Ending::Stopped)
            {
                return in_doubt("was in a process that did not end well");
            }
            match record.footprint_of(attempt.process) {
                Some(key) => keys.push(key),
                None => return in_doubt(UNOBSERVED),
            }
        }
        if keys.is_empty() {
            return in_doubt(UNOBSERVED);
        }
        keys.sort_unstable();
        keys.dedup();
        Ok(keys)
    }

    fn difference(
        &mut self,
        plan: &Plan,
        id: CaseId,
        earlier: CaseId,
        keys: &[FootprintKey],
    ) -> Result<Option<Reason>> {
        let suite = plan.cases[id].suite;
        for &key in keys {
            if !self.by_suite.contains_key(&(key, suite)) {
                let reason = self.difference_in(key, suite)?;
                self.by_suite.insert((key, suite), reason);
            }
            if let Some(reason) = &self.by_suite[&(key, suite)] {
                return Ok(Some(reason.clone()));
            }
        }
        let before = &self.since.record.plan;
        let treatment = CaseFlags::OWN_PROCESS | CaseFlags::SPLIT | CaseFlags::WHOLE;
        if plan.cases[id].flags & treatment != before.cases[earlier].flags & treatment {
            return Ok(Some(Reason::Settings));
        }
        if !have_same_effect(plan.decision(id), before.decision(earlier)) {
            return Ok(Some(Reason::Policy));
        }
        Ok(None)
    }

    /// What a process of `suite` would find otherwise than the one with this footprint did.
    fn difference_in(&self, key: FootprintKey, suite: SuiteId) -> Result<Option<Reason>> {
        let Some(footprint) = self.footprints.get(key) else {
            return Ok(Some(Reason::InDoubt(UNOBSERVED.into())));
        };
        let then = &footprint.conditions;
        let now = self.conditions.of(suite);
        let gpu_then = self.since.record.parts[key.part].header.host.gpus.first();
        let reason = if gpu_then.map(kind_of) != self.gpu.map(kind_of) {
            Reason::Gpu
        } else if let Some(gap) = &then.gap {
            Reason::InDoubt(gap.clone())
        } else if then.settings != now.settings {
            Reason::Settings
        } else if self.since.seed_matters && then.seed != now.seed {
            Reason::Seed
        } else if then.policy.is_some() && then.policy != now.policy {
            Reason::Policy
        } else {
            return Ok(self.changed_path(key, suite)?.map(Reason::Path));
        };
        Ok(Some(reason))
    }

    fn changed_path(&self, key: FootprintKey, suite: SuiteId) -> Result<Option<Touch>> {
        let seen: Vec<&Seen> = self.footprints.seen_by(key).collect();
        let touches: Vec<&Touch> = seen.iter().map(|seen| &seen.touch).collect();
        let states = states_of(self.testbed, suite, &touches)?;
        let changed = seen
            .iter()
            .zip(states)
            .filter(|(seen, state)| seen.state != *state);
        // A file that was read explains most.
        let clearest = changed.min_by_key(|(seen, _)| seen.touch.usage == Usage::Lookup);
        Ok(clearest.map(|(seen, _)| seen.touch.clone()))
    }
}

const UNOBSERVED: &str = "has no footprint";

fn kind_of(gpu: &Gpu) -> [&String; 4] {
    [&gpu.name, &gpu.arch, &gpu.driver, &gpu.firmware]
}

/// A rule that was only reworded or moved is the same rule, and a pass needed no retries.
fn have_same_effect(one: &Decision, other: &Decision) -> bool {
    one.timeout == other.timeout && one.actions().eq(other.actions())
}

impl Marked {
    /// Copies the footprints into the new run, so that a later one can be compared with it alone.
    pub fn into_events(self, table: &FootprintTable) -> Vec<Event> {
        let mut events = Vec::new();
        for (key, cases) in self.cases {
            if let Some(footprint) = self.footprints.get(key) {
                let seen = self.footprints.seen_by(key).cloned().collect();
                events.push(Event::Inherited {
                    footprint: table.add(seen, footprint.conditions.clone()),
                    cases,
                });
            }
        }
        events
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::New => f.write_str("that run does not have it"),
            Self::DidNotPass(status) => write!(f, "its status in that run is {status}"),
            Self::InDoubt(why) => write!(f, "in that run it {why}"),
            Self::Gpu => f.write_str("the GPU or its driver differs"),
            Self::Settings => f.write_str("its command, variables, fixtures or sandbox differ"),
            Self::Seed => f.write_str("it passed with another seed"),
            Self::Policy => f.write_str("its rules or its time limit differ"),
            Self::Companion(other) => write!(f, "it shares files with {other}, which runs"),
            Self::Path(Touch { place, path, usage }) => {
                let verb = if *usage == Usage::Lookup {
                    "looked up"
                } else {
                    "read"
                };
                match place {
                    Place::Tree if path.is_empty() => write!(f, "it {verb} the tree's top folder")?,
                    Place::Tree => write!(f, "it {verb} {path}")?,
                    Place::Base => write!(f, "it {verb} /{path}")?,
                    Place::Host => write!(f, "it {verb} the host's {path}")?,
                }
                f.write_str(", which has changed")
            }
        }
    }
}
