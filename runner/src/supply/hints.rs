//! Learns from earlier runs which files a suite is about to read.

use std::{collections::BTreeMap, sync::Mutex};

use foldhash::HashMap;
use rockrun_record::{Footprints, Run, runs_of};
use rockrun_registry::{Digest, Fetcher};
use rockrun_sandbox::{Touch, Usage};

use crate::Setup;

/// How many of a tag's bundles are searched for runs, and how many parts of runs are read.
const MAX_BUNDLES: usize = 4;
const MAX_PARTS: usize = 4;

/// The files to fetch ahead, by the key of their suite. They are looked for when a file is first
/// lacking, so a host that has all it needs asks for nothing.
#[derive(Default)]
pub(crate) struct Hints(Mutex<Option<HashMap<u64, Vec<Touch>>>>);

impl Hints {
    pub fn none() -> Self {
        Self(Mutex::new(Some(HashMap::default())))
    }

    /// Each suite's hints are given out once.
    pub fn take(&self, setup: &Setup, bundle: Digest, suite: u64) -> Vec<Touch> {
        let mut known = self.0.lock().unwrap();
        let by_suite = known.get_or_insert_with(|| load(setup, bundle));
        by_suite.remove(&suite).unwrap_or_default()
    }
}

/// A run that cannot be read only means more requests later.
fn load(setup: &Setup, bundle: Digest) -> HashMap<u64, Vec<Touch>> {
    let fetcher = &setup.fetcher;
    let mut by_suite = HashMap::default();
    if fetcher
        .remote
        .is_none_or(|remote| remote.as_folder().is_some())
    {
        return by_suite;
    }
    let mut runs = setup.earlier_runs.clone();
    if runs.is_empty() {
        runs = latest_runs(setup, bundle);
    }
    let stored = runs
        .into_iter()
        .filter_map(|run| fetcher.get::<Run>(run).ok());
    for part in stored.flat_map(|run| run.parts).take(MAX_PARTS) {
        for (suite, touches) in usual_reads(&Footprints::of_part(fetcher, part).unwrap_or_default())
        {
            by_suite.entry(suite).or_insert(touches);
        }
    }
    by_suite
}

/// The published runs of this bundle, or else of the latest one of its tag that has any.
fn latest_runs(setup: &Setup, bundle: Digest) -> Vec<Digest> {
    let own = published_runs(&setup.fetcher, bundle);
    if !own.is_empty() {
        return own;
    }
    let Some(tag) = &setup.tag else {
        return Vec::new();
    };
    let history = setup.fetcher.history(tag).unwrap_or_default();
    for entry in history
        .iter()
        .rev()
        .filter(|entry| entry.digest != bundle)
        .take(MAX_BUNDLES)
    {
        let runs = published_runs(&setup.fetcher, entry.digest);
        if !runs.is_empty() {
            return runs;
        }
    }
    Vec::new()
}

/// The newest comes first.
fn published_runs(fetcher: &Fetcher, bundle: Digest) -> Vec<Digest> {
    let history = fetcher
        .remote
        .and_then(|remote| remote.history(&runs_of(bundle)).ok());
    history
        .unwrap_or_default()
        .iter()
        .rev()
        .map(|entry| entry.digest)
        .collect()
}

/// What at least half of each suite's processes read. The rest may belong to cases that this host
/// does not run.
fn usual_reads(footprints: &Footprints) -> HashMap<u64, Vec<Touch>> {
    let mut tallies = HashMap::<u64, (usize, BTreeMap<&Touch, usize>)>::default();
    for footprint in &footprints.list {
        let (processes, readers) = tallies.entry(footprint.conditions.suite).or_default();
        *processes += 1;
        for seen in footprints
            .seen_by(footprint)
            .filter(|seen| seen.touch.usage != Usage::Lookup)
        {
            *readers.entry(&seen.touch).or_default() += 1;
        }
    }
    let mut by_suite = HashMap::default();
    for (suite, (processes, mut readers)) in tallies {
        readers.retain(|_, count| 2 * *count >= processes);
        by_suite.insert(suite, readers.into_keys().cloned().collect());
    }
    by_suite
}
