//! Splits a plan evenly, from nothing but the plan and an earlier run, so that every host agrees.

use std::{cmp::Reverse, collections::BinaryHeap};

use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_framework::prefix::{branches, common_prefix_len};
use rockrun_record::{CaseId, Plan, Record};

use crate::{order::Order, timings::case_key};

/// Even a case that takes no time costs something to start and report, in microseconds.
const OVERHEAD: u64 = 100;

/// GoogleTest is slow to select this many scattered cases. A shard of more gets them in groups with
/// a common prefix, each no more than one part in `GROUPS` of its load.
const CROWDED: usize = 20_000;
const GROUPS: u64 = 32;

struct Weighed {
    id: CaseId,
    weight: u64,
    key: u64,
    /// Its weight is measured, and not a guess.
    is_timed: bool,
}

fn weight(cases: &[Weighed]) -> u64 {
    cases.iter().map(|case| case.weight).sum()
}

/// Cuts one suite's cases, sorted by name, into groups with a common prefix that are known to weigh
/// at most `most`.
fn by_prefix<'a>(plan: &Plan, cases: &'a [Weighed], most: u64) -> Vec<&'a [Weighed]> {
    let name = |case: &Weighed| plan.name(case.id).as_bytes();
    let (mut groups, mut open) = (Vec::new(), vec![cases]);
    while let Some(cases) = open.pop() {
        let (first, last) = (name(&cases[0]), name(&cases[cases.len() - 1]));
        if first == last || (weight(cases) <= most && cases.iter().all(|case| case.is_timed)) {
            groups.push(cases);
        } else {
            open.extend(branches(cases, common_prefix_len(first, last), name));
        }
    }
    groups
}

/// Gives each case its shard: the longest first, each to the shard that has least so far.
pub(super) fn assign(plan: &mut Plan, order: &Order, total: u32, earlier: Option<&Record>) {
    let mut cases = weigh(plan, earlier);
    let heaviest_group = weight(&cases) / u64::from(total) / GROUPS;
    let is_crowded = earlier.is_some() && cases.len() > CROWDED * total as usize;
    let suite = |case: &Weighed| plan.cases[case.id].suite;
    let workspace = |case: &Weighed| order.workspace[suite(case)];
    cases.par_sort_by_key(|case| {
        (
            workspace(case),
            suite(case),
            is_crowded.then(|| plan.name(case.id)),
        )
    });

    // A unit goes to one shard.
    let mut units = Vec::new();
    let belong_together = |a: &Weighed, b: &Weighed| {
        workspace(a) == workspace(b) && (workspace(a).is_some() || suite(a) == suite(b))
    };
    for cases in cases.chunk_by(belong_together) {
        match workspace(&cases[0]) {
            Some(_) => units.push(cases),
            None if is_crowded => units.extend(by_prefix(plan, cases, heaviest_group)),
            None => units.extend(cases.chunks(1)),
        }
    }
    // Dealt last, cases of unknown weight would all fill the one gap that the groups leave.
    let is_guess = |unit: &[Weighed]| {
        is_crowded
            && matches!(
                unit,
                [Weighed {
                    is_timed: false,
                    ..
                }]
            )
    };
    units.par_sort_by_cached_key(|unit| {
        (
            !is_guess(unit),
            Reverse(weight(unit)),
            unit.iter().map(|case| (case.key, case.id)).min(),
        )
    });
    deal(plan, &units, total);
}

/// A case that the earlier run lacks is taken to be of its mean weight.
fn weigh(plan: &Plan, earlier: Option<&Record>) -> Vec<Weighed> {
    let mut known = HashMap::<u64, u64>::default();
    for case in earlier.into_iter().flat_map(Record::cases) {
        if let Some(attempt) = case.deciding_attempt() {
            known.insert(case_key(case.suite, case.name), attempt.microseconds);
        }
    }
    let mean = known.values().sum::<u64>() / known.len().max(1) as u64;
    let weigh_case = |id: CaseId| {
        let key = case_key(&plan.suite(id).name, plan.name(id));
        if plan.decision(id).excluded {
            return Weighed {
                id,
                weight: 0,
                key,
                is_timed: true,
            };
        }
        let time = known.get(&key);
        Weighed {
            id,
            weight: OVERHEAD + time.unwrap_or(&mean),
            key,
            is_timed: time.is_some(),
        }
    };
    (0..plan.cases.len())
        .into_par_iter()
        .map(CaseId::at)
        .map(weigh_case)
        .collect()
}

fn deal(plan: &mut Plan, units: &[&[Weighed]], total: u32) {
    let mut loads: BinaryHeap<_> = (0..total).map(|shard| Reverse((0, shard))).collect();
    for unit in units {
        let mut lightest = loads.peek_mut().expect("there is a shard");
        let Reverse((load, shard)) = &mut *lightest;
        *load += weight(unit).max(1);
        for case in *unit {
            plan.cases[case.id].shard = *shard;
        }
    }
}
