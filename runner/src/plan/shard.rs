//! Splits a plan evenly, from nothing but the plan and an earlier run, so that every host agrees.

use std::{cmp::Reverse, collections::BinaryHeap};

use foldhash::HashMap;
use rayon::prelude::*;

use super::{Order, Plan};
use crate::{record::Record, timings::case_key};

/// Even a case that takes no time costs something to start and report, in microseconds.
const OVERHEAD: u64 = 100;

/// GoogleTest is slow to select this many scattered cases. A shard of more gets them in groups with a common prefix,
/// each no more than one part in `GROUPS` of its load.
const CROWDED: usize = 20_000;
const GROUPS: u64 = 32;

struct Weighed {
    id: u32,
    weight: u64,
    key: u64,
    /// Its weight is measured, and not a guess.
    is_timed: bool,
}

fn weight(cases: &[Weighed]) -> u64 {
    cases.iter().map(|case| case.weight).sum()
}

/// Cuts one suite's cases, sorted by name, into groups with a common prefix that are known to weigh at most `most`.
fn by_prefix<'a>(plan: &Plan, cases: &'a [Weighed], most: u64) -> Vec<&'a [Weighed]> {
    let name = |case: &Weighed| plan.name(case.id).as_bytes();
    let (mut groups, mut open) = (Vec::new(), vec![cases]);
    while let Some(cases) = open.pop() {
        let (first, last) = (name(&cases[0]), name(&cases[cases.len() - 1]));
        if first == last || (weight(cases) <= most && cases.iter().all(|case| case.is_timed)) {
            groups.push(cases);
        } else {
            let common = first.iter().zip(last).take_while(|(a, b)| a == b).count();
            open.extend(cases.chunk_by(|a, b| name(a).get(common) == name(b).get(common)));
        }
    }
    groups
}

/// Gives each case its shard: the longest first, each to the shard that has least so far.
pub(super) fn assign(plan: &mut Plan, order: &Order, total: u32, earlier: Option<&Record>) {
    let timed = earlier
        .into_iter()
        .flat_map(Record::cases)
        .filter_map(|case| Some((case_key(case.suite, case.name), case.telling()?.microseconds)));
    let known: HashMap<u64, u64> = timed.collect();
    let mean = known.values().sum::<u64>() / known.len().max(1) as u64;
    let weigh = |id: u32| {
        let (key, excluded) = (case_key(&plan.suite(id).name, plan.name(id)), plan.decision(id).excluded);
        let weight = if excluded { 0 } else { OVERHEAD + known.get(&key).unwrap_or(&mean) };
        Weighed { id, weight, key, is_timed: excluded || known.contains_key(&key) }
    };
    let mut cases: Vec<Weighed> = plan.ids().into_par_iter().map(weigh).collect();
    let most = weight(&cases) / u64::from(total) / GROUPS;
    let is_crowded = earlier.is_some() && cases.len() > CROWDED * total as usize;

    let suite = |case: &Weighed| plan.cases[case.id as usize].suite;
    let workspace = |case: &Weighed| order.workspace[suite(case) as usize];
    cases.par_sort_by_key(|case| (workspace(case), suite(case), is_crowded.then(|| plan.name(case.id))));
    let mut units = Vec::new();
    for cases in cases.chunk_by(|a, b| workspace(a) == workspace(b) && (workspace(a).is_some() || suite(a) == suite(b)))
    {
        match workspace(&cases[0]) {
            Some(_) => units.push(cases),
            None if is_crowded => units.extend(by_prefix(plan, cases, most)),
            None => units.extend(cases.chunks(1)),
        }
    }
    // Dealt last, cases of unknown weight would all fill the one gap that the groups leave.
    let is_guess = |unit: &[Weighed]| is_crowded && matches!(unit, [Weighed { is_timed: false, .. }]);
    units.par_sort_by_cached_key(|unit| {
        (!is_guess(unit), Reverse(weight(unit)), unit.iter().map(|case| (case.key, case.id)).min())
    });

    let mut loads: BinaryHeap<_> = (0..total).map(|shard| Reverse((0, shard))).collect();
    for unit in units {
        let mut lightest = loads.peek_mut().expect("there is a shard");
        let Reverse((load, shard)) = &mut *lightest;
        *load += weight(unit).max(1);
        unit.iter().for_each(|case| plan.cases[case.id as usize].shard = *shard);
    }
}
