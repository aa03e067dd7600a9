//! Makes one run of shards, and proves that together they ran the whole plan.

use std::collections::BTreeSet;

use rockrun_registry::{Area, Digest, Fetcher, Tag};

use crate::{Error, Record, Result, Run, Shard};

/// The shards that were run with `--group`, here or in the registry.
pub fn group_members(fetcher: &Fetcher, group: &str) -> Result<Vec<Digest>> {
    let key = Area::Groups.named(&Tag::any(group)?);
    let mut members = Vec::new();
    for source in fetcher.sources() {
        members.extend(source.history(&key)?.iter().map(|entry| entry.digest));
    }
    if members.is_empty() {
        return Err(Error::EmptyGroup(group.into()));
    }
    Ok(members)
}

/// Stores one run made of `runs`, which must between them hold every shard.
pub fn merge(fetcher: &Fetcher, runs: &[Digest]) -> Result<(Digest, Record)> {
    let record = Record::from_parts(fetcher, &parts_in_order(fetcher, runs)?)?;
    check_complete(&record)?;
    Ok((Run::store(fetcher.store, &record)?, record))
}

/// Each part once, by shard and then by time, so that the order of `runs` does not change the
/// merged run's hash.
fn parts_in_order(fetcher: &Fetcher, runs: &[Digest]) -> Result<Vec<Digest>> {
    let mut sorted = BTreeSet::new();
    for &digest in runs {
        let object = fetcher.object(digest)?;
        if !object.is::<Run>() {
            return Err(Error::NotAShard(digest));
        }
        let Run { parts, summary, .. } = object.decode()?;
        if summary.is_replay {
            return Err(Error::NotAShard(digest));
        }
        for part in parts {
            sorted.insert((
                summary.shard.map(|shard| shard.index),
                summary.started,
                part,
            ));
        }
    }
    let mut seen = BTreeSet::new();
    let mut parts = Vec::new();
    for (_shard, _started, part) in sorted {
        if seen.insert(part) {
            parts.push(part);
        }
    }
    Ok(parts)
}

fn check_complete(record: &Record) -> Result<()> {
    let total = record.header().shard.total;
    let mut missing: BTreeSet<u32> = (0..total).collect();
    for part in &record.parts {
        missing.remove(&part.header.shard.index);
    }
    if missing.is_empty() {
        return Ok(());
    }
    let plan = &record.plan;
    let unrun = plan
        .ids()
        .filter(|&id| missing.contains(&plan.cases[id].shard));
    Err(Error::MissingShards {
        shards: missing
            .iter()
            .map(|&index| Shard { index, total }.to_string())
            .collect(),
        cases: unrun.map(|id| plan.label(id)).collect(),
    })
}
