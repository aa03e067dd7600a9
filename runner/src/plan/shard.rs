//! Splits a plan evenly, from nothing but the plan and an earlier run, so that every host agrees.

use std::{cmp::Reverse, collections::BinaryHeap};

use foldhash::HashMap;
use rayon::prelude::*;

use super::{Order, Plan};
use crate::{record::Record, timings::case_key};

/// Even a case that takes no time costs something to start and report, in microseconds.
const OVERHEAD: u64 = 100;

/// Gives each case its shard: the longest first, each to the shard that has least so far.
pub(super) fn assign(plan: &mut Plan, order: &Order, total: u32, earlier: Option<&Record>) {
    let timed = earlier
        .into_iter()
        .flat_map(Record::cases)
        .filter_map(|case| Some((case_key(case.suite, case.name), case.telling()?.microseconds)));
    let known: HashMap<u64, u64> = timed.collect();
    let mean = known.values().sum::<u64>() / known.len().max(1) as u64;
    let weigh = |id: u32| {
        let key = case_key(&plan.suite(id).name, plan.name(id));
        (if plan.decision(id).excluded { 0 } else { OVERHEAD + known.get(&key).unwrap_or(&mean) }, key, id)
    };
    // A workspace goes to one shard whole, so its first case carries the weight of all.
    let (mut units, mut workspaces) = (Vec::new(), HashMap::<u32, (u64, u64, u32)>::default());
    for (weight, key, id) in plan.ids().into_par_iter().map(weigh).collect::<Vec<_>>() {
        match order.workspace[plan.cases[id as usize].suite as usize] {
            Some(workspace) => {
                let unit = workspaces.entry(workspace).or_insert((0, key, id));
                (unit.0, unit.1) = (unit.0 + weight, unit.1.min(key));
            }
            None => units.push((weight, key, id)),
        }
    }
    units.extend(workspaces.values());
    units.par_sort_unstable_by_key(|&(weight, key, id)| (Reverse(weight), key, id));
    let mut loads: BinaryHeap<_> = (0..total).map(|shard| Reverse((0, shard))).collect();
    for (weight, _, id) in units {
        let mut lightest = loads.peek_mut().expect("there is a shard");
        let Reverse((load, shard)) = &mut *lightest;
        *load += weight.max(1);
        plan.cases[id as usize].shard = *shard;
    }
    for at in 0..plan.cases.len() {
        if let Some(workspace) = order.workspace[plan.cases[at].suite as usize] {
            plan.cases[at].shard = plan.cases[workspaces[&workspace].2 as usize].shard;
        }
    }
}
