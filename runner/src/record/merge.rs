//! Joins shards into one run, and proves that together they ran the whole plan.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use rockrun_registry::{Area, Digest, Fetcher, Tag};

use super::{Header, Record, Run, Shard};
use crate::{Error, Result, error::some_of, plan::Plan, record::CaseFlags};

fn label(plan: &Plan, id: u32) -> String {
    format!("{} {}", plan.suite(id).name, plan.name(id))
}

/// For each case of `other`, its number in `plan`, if it is there. Hosts may list cases in different orders.
fn match_cases(plan: &Plan, other: &Plan, [first, second]: [Shard; 2]) -> Result<Vec<Option<u32>>> {
    if plan == other {
        return Ok(plan.ids().map(Some).collect());
    }
    let mut unmatched: HashMap<(u32, &str), u32> =
        plan.ids().map(|id| ((plan.cases[id as usize].suite, plan.name(id)), id)).collect();
    let treatment = |plan: &Plan, id: u32| {
        let decision = plan.decision(id);
        (plan.cases[id as usize].shard, decision.excluded, decision.known_failure(), decision.allows_flaky())
    };
    // Only the shard that ran a suite's fixtures knows the cases that those made.
    let is_added = |plan: &Plan, id: u32| plan.cases[id as usize].flags.contains(CaseFlags::ADDED);
    let mut numbers = Vec::new();
    let mut only_in_one = Vec::new();
    let mut treated_differently = Vec::new();
    for id in other.ids() {
        let own = unmatched.remove(&(other.cases[id as usize].suite, other.name(id)));
        match own {
            Some(own) if treatment(plan, own) != treatment(other, id) => treated_differently.push(label(other, id)),
            None if !is_added(other, id) => only_in_one.push(label(other, id)),
            _ => {}
        }
        numbers.push(own);
    }
    let left: BTreeSet<u32> = unmatched.into_values().filter(|&id| !is_added(plan, id)).collect();
    only_in_one.extend(left.into_iter().map(|id| label(plan, id)));
    if !only_in_one.is_empty() {
        return Err(Error::cannot_run(format!(
            "shards {first} and {second} do not have the same cases; only one has {}",
            some_of(&only_in_one)
        )));
    }
    if !treated_differently.is_empty() || plan.suites != other.suites {
        let message = format!(
            "shards {first} and {second} do not have the same plan; they split or judge these differently: {}",
            some_of(&treated_differently)
        );
        return Err(Error::cannot_run(message)
            .hint("give every shard the same --timings and --repeat, and the same kind of GPU"));
    }
    Ok(numbers)
}

impl Record {
    /// Takes in what only another shard's plan knows, and gives the number that each of its cases has here.
    fn join_plan(&mut self, other: &Record) -> Result<Vec<u32>> {
        let matches = match_cases(&self.plan, &other.plan, [self.header().shard, other.header().shard])?;
        let mut numbers = Vec::with_capacity(matches.len());
        for (id, own) in other.plan.ids().zip(matches) {
            let own = match own {
                Some(own) => own,
                None => Arc::make_mut(&mut self.plan).adopt(&other.plan, id)?,
            };
            if other.plan.cases[id as usize].flags.contains(CaseFlags::GONE) {
                Arc::make_mut(&mut self.plan).mark_gone(own);
            }
            numbers.push(own);
        }
        Ok(numbers)
    }

    /// Adds a shard. The record must be settled afterwards.
    pub(crate) fn join(&mut self, mut other: Record) -> Result<()> {
        let whole = self;
        let (ours, theirs) = (whole.header(), other.header());
        let aspects = |header: &Header| {
            let family = header.host.gpus.first().map_or_else(|| "none".into(), |gpu| gpu.family());
            let changed = header.patch.map_or_else(|| "none".into(), |patch| patch.short());
            [
                ("bundle", header.bundle.short()),
                ("selection", format!("`{}`", header.selection)),
                ("total", header.shard.total.to_string()),
                ("GPU family", family),
                ("altered files", changed),
            ]
        };
        if let Some(((what, a), (_, b))) = aspects(ours).into_iter().zip(aspects(theirs)).find(|(a, b)| a != b) {
            return Err(Error::cannot_run(format!(
                "shards {} and {} differ in {what}: {a} and {b}",
                ours.shard, theirs.shard
            ))
            .hint("run the shards again under a new --group, or merge the right runs by their hashes"));
        }
        let numbers = whole.join_plan(&other)?;
        let (part, first_process) = (whole.parts.len() as u32, whole.processes.len() as u32);
        for mut process in other.processes {
            process.part = part;
            process.start.cases.iter_mut().for_each(|case| *case = numbers[*case as usize]);
            whole.processes.push(process);
        }
        for attempt in &mut other.attempts {
            (attempt.case, attempt.process) = (numbers[attempt.case as usize], attempt.process + first_process);
        }
        whole.attempts.append(&mut other.attempts);
        for mut problem in other.problems {
            problem.process = problem.process.map(|process| process + first_process);
            // Every shard lists every suite, so each meets the same trouble there.
            if problem.process.is_none() {
                problem.output = None;
                if whole.problems.iter().any(|known| (known.suite, &known.message) == (problem.suite, &problem.message))
                {
                    continue;
                }
            }
            whole.problems.push(problem);
        }
        other.notes.retain(|note| !whole.notes.contains(note));
        whole.notes.append(&mut other.notes);
        whole.parts.extend(other.parts.into_iter().map(|part| super::Part { first_process, ..part }));
        Ok(())
    }
}

/// The shards that were run with `--group`, here or in the registry.
pub fn group_members(fetcher: &Fetcher, group: &str) -> Result<Vec<Digest>> {
    let key = Area::Groups.named(&Tag::any(group)?);
    let mut members = Vec::new();
    for source in fetcher.sources() {
        members.extend(source.history(&key)?.iter().map(|entry| entry.digest));
    }
    if members.is_empty() {
        return Err(Error::cannot_run(format!("no run belongs to the group `{group}`"))
            .hint("run the shards with --group and --publish"));
    }
    Ok(members)
}

/// Stores one run made of `runs`, which must between them hold every shard.
pub fn merge(fetcher: &Fetcher, runs: &[Digest]) -> Result<(Digest, Record)> {
    let mut parts = BTreeSet::new();
    for &digest in runs {
        let object = fetcher.object(digest)?;
        let run = object.is::<Run>().then(|| object.decode::<Run>()).transpose()?.filter(|run| !run.summary.is_replay);
        let run = run.ok_or_else(|| Error::input(format!("{} is not a shard of a run", digest.short())))?;
        parts.extend(
            run.parts.into_iter().map(|part| (run.summary.shard.map(|shard| shard.index), run.summary.started, part)),
        );
    }
    let mut seen = BTreeSet::new();
    let parts: Vec<Digest> = parts.into_iter().map(|(.., part)| part).filter(|part| seen.insert(*part)).collect();
    let record = Record::from_parts(fetcher, &parts)?;
    let total = record.header().shard.total;
    let missing: BTreeSet<u32> =
        (0..total).filter(|&index| record.parts.iter().all(|part| part.header.shard.index != index)).collect();
    if !missing.is_empty() {
        let shards: Vec<String> = missing.iter().map(|index| format!("{}/{total}", index + 1)).collect();
        let left =
            (0..record.plan.cases.len() as u32).filter(|&id| missing.contains(&record.plan.cases[id as usize].shard));
        let names: Vec<String> =
            left.map(|id| format!("{} {}", record.plan.suite(id).name, record.plan.name(id))).collect();
        let message =
            format!("missing shard {}; {} cases have no result: {}", some_of(&shards), names.len(), some_of(&names));
        return Err(Error::cannot_run(message).hint("run what is missing, and merge again"));
    }
    Ok((Run::store(fetcher.store, &record)?, record))
}
