//! Adds one shard's record to another's, if they are shards of the same work.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use rockrun_bundler::SuiteId;

use crate::{
    Attempt, CaseFlags, CaseId, Error, FootprintKey, Header, KnownFailure, Part, PartId, Plan,
    Problem, ProcessId, Record, Result, Shard,
};

/// What the plans of all shards must agree on for a case.
#[derive(PartialEq)]
struct Treatment {
    shard: u32,
    excluded: bool,
    known_failure: Option<KnownFailure>,
    allows_flaky: bool,
}

impl Treatment {
    fn of(plan: &Plan, id: CaseId) -> Self {
        let decision = plan.decision(id);
        Self {
            shard: plan.cases[id].shard,
            excluded: decision.excluded,
            known_failure: decision.known_failure(),
            allows_flaky: decision.allows_flaky(),
        }
    }
}

/// For each case of `other`, its number in `plan`, if it is there. Hosts may list cases in
/// different orders.
fn match_cases(plan: &Plan, other: &Plan, shards: [Shard; 2]) -> Result<Vec<Option<CaseId>>> {
    if plan == other {
        return Ok(plan.ids().map(Some).collect());
    }
    let mut unmatched: HashMap<(SuiteId, &str), CaseId> = plan
        .ids()
        .map(|id| ((plan.cases[id].suite, plan.name(id)), id))
        .collect();
    // Only a shard that has run a suite knows the cases that came to light in it.
    let is_added = |plan: &Plan, id: CaseId| plan.cases[id].flags.contains(CaseFlags::ADDED);
    let mut numbers = Vec::new();
    let mut only_in_one = Vec::new();
    let mut treated_differently = Vec::new();
    for id in other.ids() {
        let own = unmatched.remove(&(other.cases[id].suite, other.name(id)));
        match own {
            Some(own) if is_added(plan, own) && is_added(other, id) => {}
            Some(own) if Treatment::of(plan, own) != Treatment::of(other, id) => {
                treated_differently.push(other.label(id))
            }
            None if !is_added(other, id) => only_in_one.push(other.label(id)),
            _ => {}
        }
        numbers.push(own);
    }
    let left: BTreeSet<CaseId> = unmatched
        .into_values()
        .filter(|&id| !is_added(plan, id))
        .collect();
    only_in_one.extend(left.into_iter().map(|id| plan.label(id)));
    if !only_in_one.is_empty() {
        return Err(Error::CasesDiffer {
            shards,
            cases: only_in_one,
        });
    }
    if !treated_differently.is_empty() || plan.suites != other.suites {
        return Err(Error::PlansDiffer {
            shards,
            cases: treated_differently,
        });
    }
    Ok(numbers)
}

impl Record {
    /// Takes in what only another shard's plan knows, and gives the number that each of its cases
    /// has here.
    fn join_plan(&mut self, other: &Record) -> Result<Vec<CaseId>> {
        let matches = match_cases(
            &self.plan,
            &other.plan,
            [self.header().shard, other.header().shard],
        )?;
        let mut numbers = Vec::with_capacity(matches.len());
        for (id, own) in other.plan.ids().zip(matches) {
            let own = match own {
                Some(own) => own,
                None => Arc::make_mut(&mut self.plan).adopt(&other.plan, id)?,
            };
            let learnt = other.plan.cases[id].flags
                & (CaseFlags::GONE | CaseFlags::OPENED | CaseFlags::UNCHANGED);
            if !learnt.is_empty() {
                Arc::make_mut(&mut self.plan).cases[own].flags |= learnt;
            }
            numbers.push(own);
        }
        Ok(numbers)
    }

    /// Adds a shard. The record must be settled afterwards.
    pub fn join(&mut self, other: Record) -> Result<()> {
        check_same_work(self.header(), other.header())?;
        let case_ids = self.join_plan(&other)?;
        let part = PartId::at(self.parts.len());
        let first_process = ProcessId::at(self.processes.len());
        let renumber = |process: ProcessId| ProcessId(first_process.0 + process.0);

        for mut process in other.processes {
            process.part = part;
            for case in &mut process.start.cases {
                *case = case_ids[*case];
            }
            self.processes.push(process);
        }
        for attempt in other.attempts {
            self.attempts.push(Attempt {
                case: case_ids[attempt.case],
                process: renumber(attempt.process),
                ..attempt
            });
        }
        for (case, key) in other.inherited {
            self.inherited
                .push((case_ids[case], FootprintKey { part, ..key }));
        }
        for problem in other.problems {
            if let Some(process) = problem.process {
                self.problems.push(Problem {
                    process: Some(renumber(process)),
                    ..problem
                });
                continue;
            }
            // Every shard lists every suite, so each reports the same errors from listing.
            if !self
                .problems
                .iter()
                .any(|known| known.suite == problem.suite && known.message == problem.message)
            {
                self.problems.push(Problem {
                    output: None,
                    ..problem
                });
            }
        }
        let new_notes: Vec<String> = other
            .notes
            .into_iter()
            .filter(|note| !self.notes.contains(note))
            .collect();
        self.notes.extend(new_notes);
        self.parts.extend(other.parts.into_iter().map(|part| Part {
            first_process,
            ..part
        }));
        Ok(())
    }
}

fn check_same_work(ours: &Header, theirs: &Header) -> Result<()> {
    let aspects = |header: &Header| {
        let family = header
            .host
            .gpus
            .first()
            .map_or_else(|| "none".into(), |gpu| gpu.family());
        let changed = header
            .patch
            .map_or_else(|| "none".into(), |patch| patch.short());
        [
            ("bundle", header.bundle.short()),
            ("selection", format!("`{}`", header.selection)),
            ("total", header.shard.total.to_string()),
            ("GPU family", family),
            ("altered files", changed),
        ]
    };
    for ((what, our), (_, their)) in aspects(ours).into_iter().zip(aspects(theirs)) {
        if our != their {
            return Err(Error::ShardsDiffer {
                shards: [ours.shard, theirs.shard],
                what,
                values: [our, their],
            });
        }
    }
    Ok(())
}
