//! Sorts a tag's runs into nights, for each GPU target.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_record::{Outcome, Shard, Source, Summary};
use rockrun_registry::{Digest, TagEntry};

use super::catalog::{Catalog, Published, TagLog};

/// How many entries of a tag are read, to tell since when a case fails.
pub(super) const HISTORY: usize = 1_000;

/// A run that starts this many seconds after a night's first belongs to another night.
const NIGHT_LENGTH: u64 = 12 * 60 * 60;

/// Runs of one bundle on one target that complement each other, such as shards. Their worst result
/// stands.
pub(super) struct Night {
    pub bundle: Digest,
    pub time: u64,
    /// Empty if the bundle has not run on this target.
    pub runs: Vec<Arc<Published>>,
    missing_shards: OnceLock<Vec<Shard>>,
}

fn complement_each_other(one: &Summary, other: &Summary) -> bool {
    if one.group.is_some() && other.group.is_some() {
        return one.group == other.group;
    }
    one.selection != other.selection || one.shard != other.shard
}

impl Night {
    fn new(bundle: Digest, time: u64, runs: Vec<Arc<Published>>) -> Self {
        Self {
            bundle,
            time,
            runs,
            missing_shards: OnceLock::new(),
        }
    }

    /// Whether `run` adds to this night, and does not repeat it.
    fn is_continued_by(&self, run: &Published) -> bool {
        let is_soon = run.summary.started.saturating_sub(self.time) < NIGHT_LENGTH;
        is_soon
            && self
                .runs
                .iter()
                .all(|own| complement_each_other(&own.summary, &run.summary))
    }

    /// The shards that were not published.
    pub fn missing_shards(&self) -> &[Shard] {
        self.missing_shards
            .get_or_init(|| self.find_missing_shards())
    }

    fn find_missing_shards(&self) -> Vec<Shard> {
        let mut present = BTreeMap::<_, BTreeSet<u32>>::new();
        for run in &self.runs {
            if let Some(shard) = run.summary.shard {
                let split = (&run.summary.selection, shard.total);
                present.entry(split).or_default().insert(shard.index);
            }
        }
        let mut missing = Vec::new();
        for ((selection, total), indexes) in present {
            let is_covered = self
                .runs
                .iter()
                .any(|run| run.summary.shard.is_none() && run.summary.selection == *selection);
            if !is_covered {
                let absent = (0..total).filter(|index| !indexes.contains(index));
                missing.extend(absent.take(MAX_SHARDS).map(|index| Shard { index, total }));
            }
        }
        missing
    }

    /// `None` if nothing has run.
    pub fn outcome(&self) -> Option<Outcome> {
        let worst = self.main_run()?.summary.outcome;
        if worst != Outcome::Failed && !self.missing_shards().is_empty() {
            return Some(Outcome::CouldNotRun);
        }
        Some(worst)
    }

    /// The run that tells most: the worst, and of those the largest.
    pub fn main_run(&self) -> Option<&Arc<Published>> {
        self.runs.iter().max_by_key(|run| {
            let badness = match run.summary.outcome {
                Outcome::Failed => 3,
                Outcome::CouldNotRun => 2,
                Outcome::Passed => 1,
                Outcome::NothingRan => 0,
            };
            let cases = run
                .summary
                .suites
                .values()
                .map(|suite| suite.counts.total());
            (badness, cases.fold(0, u64::saturating_add))
        })
    }

    pub fn source(&self) -> Option<&Source> {
        self.runs.iter().find_map(|run| run.summary.source.as_ref())
    }

    pub fn has(&self, run: Digest) -> bool {
        self.runs.iter().any(|own| own.digest == run)
    }
}

/// This many missing shards are named.
const MAX_SHARDS: usize = 1_000;

/// A time during which the tag stood for one bundle.
struct Stage {
    bundle: Digest,
    time: u64,
    runs: Vec<Arc<Published>>,
    /// The tag named the bundle, and not its runs, so a target with no run has missed it.
    expects_runs: bool,
}

#[derive(Default)]
pub(super) struct Timeline {
    /// The nights of each target, oldest first.
    pub targets: BTreeMap<String, Vec<Night>>,
    /// Why some runs are not among them.
    pub damage: Vec<String>,
    /// The tag has older entries than those that were read.
    pub is_cut: bool,
}

impl Catalog<'_> {
    /// From the tag's newest `entries` entries.
    pub fn timeline(&self, tag: &TagLog, entries: usize) -> Timeline {
        let skipped = tag.entries.len().saturating_sub(entries);
        let mut timeline = Timeline {
            damage: Vec::from_iter(tag.damage.clone()),
            is_cut: skipped > 0,
            ..Timeline::default()
        };
        for stage in self.stages(&tag.entries[skipped..], &mut timeline.damage) {
            timeline.add(stage);
        }
        timeline
    }

    fn stages(&self, entries: &[TagEntry], damage: &mut Vec<String>) -> Vec<Stage> {
        let tagged_runs: Vec<_> = entries
            .par_iter()
            .map(|entry| self.tagged_run(entry))
            .collect();
        let mut stages: Vec<Stage> = Vec::new();
        let mut stages_of = HashMap::<Digest, Vec<usize>>::default();
        for (entry, tagged) in entries.iter().zip(tagged_runs) {
            match (tagged, stages.last_mut()) {
                (Err(why), _) => damage.push(why.to_string()),
                (Ok(Some(run)), Some(last)) if last.bundle == run.bundle => last.runs.push(run),
                (Ok(tagged), _) => {
                    if tagged.is_none() {
                        stages_of
                            .entry(entry.digest)
                            .or_default()
                            .push(stages.len());
                    }
                    stages.push(Stage {
                        bundle: tagged.as_ref().map_or(entry.digest, |run| run.bundle),
                        time: entry.time,
                        expects_runs: tagged.is_none(),
                        runs: Vec::from_iter(tagged),
                    });
                }
            }
        }
        let bundles = Vec::from_iter(stages_of);
        let found: Vec<_> = bundles
            .par_iter()
            .map(|(bundle, _)| self.runs_of(*bundle))
            .collect();
        for ((_, positions), (runs, unreadable)) in bundles.iter().zip(found) {
            damage.extend(unreadable);
            // A tag may come back to a bundle. A run belongs to the time at which it started.
            for run in runs {
                let latest = positions
                    .iter()
                    .rfind(|&&at| stages[at].time <= run.summary.started);
                stages[*latest.unwrap_or(&positions[0])].runs.push(run);
            }
        }
        damage.sort();
        stages
    }
}

/// Leaves out replays, and the shards that a merged run stands for. The rest are put in order.
fn results_among(mut runs: Vec<Arc<Published>>) -> Vec<Arc<Published>> {
    runs.retain(|run| !run.summary.is_replay);
    let mut largest = HashMap::<Digest, usize>::default();
    for run in &runs {
        for part in &run.parts {
            let size = largest.entry(*part).or_default();
            *size = run.parts.len().max(*size);
        }
    }
    let mut seen = BTreeSet::new();
    runs.retain(|run| {
        let is_merged = run.parts.iter().all(|part| largest[part] > run.parts.len());
        !is_merged && seen.insert(run.digest)
    });
    runs.sort_by_key(|run| run.summary.started);
    runs
}

impl Timeline {
    fn add(&mut self, stage: Stage) {
        let mut new = BTreeMap::<String, Vec<Night>>::new();
        for run in results_among(stage.runs) {
            let nights = new.entry(run.target().into()).or_default();
            match nights.last_mut() {
                Some(night) if night.is_continued_by(&run) => night.runs.push(run),
                _ => nights.push(Night::new(stage.bundle, run.summary.started, vec![run])),
            }
        }
        for (target, nights) in &mut self.targets {
            if stage.expects_runs && !new.contains_key(target) {
                // One column stands for all the bundles in a row that have not run.
                nights.pop_if(|last| last.runs.is_empty());
                nights.push(Night::new(stage.bundle, stage.time, Vec::new()));
            }
        }
        for (target, nights) in new {
            self.targets.entry(target).or_default().extend(nights);
        }
    }
}

pub(super) fn target_name(target: &str) -> std::borrow::Cow<'_, str> {
    if target.is_empty() {
        return "No GPU".into();
    }
    crate::printable(target)
}
