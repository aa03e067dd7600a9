//! Stores, opens and publishes runs.

use std::collections::BTreeMap;

use rockrun_registry::{
    self as registry, Area, Digest, Fetcher, Key, PushOptions, Pushed, Store, Stored, Tag,
    codec::Format, push, remote::Remote,
};

use crate::{Counts, Error, Gpu, Record, Result, Run, SuiteSummary, Summary, part, stored};

/// A summary names at most this many cases.
const NAMED: usize = 2_000;

impl Stored for Run {
    const FORMAT: Format = stored::RUN;

    fn links(&self) -> Vec<Digest> {
        [self.bundle]
            .into_iter()
            .chain(self.parts.iter().copied())
            .chain(self.patch)
            .collect()
    }

    fn validate(&self) -> Result<(), String> {
        if self.parts.is_empty() {
            Err("it has no parts".into())
        } else {
            Ok(())
        }
    }
}

impl Summary {
    pub fn of(record: &Record) -> Self {
        let header = record.header();
        let mut suites = BTreeMap::<&str, SuiteSummary>::new();
        let gpu = header.host.gpus.first();
        let mut named = 0;
        for case in record.cases() {
            let suite = suites.entry(case.suite).or_default();
            suite.counts.add(case.status);
            if case.is_notable() && named < NAMED {
                suite.notable.push((case.name.to_owned(), case.status));
                named += 1;
            }
        }
        for problem in &record.problems {
            suites
                .entry(&record.plan.suites[problem.suite].name)
                .or_default()
                .problems += 1;
        }
        Self {
            bundle_name: header.bundle_name.clone(),
            started: record
                .parts
                .iter()
                .map(|part| part.header.started)
                .min()
                .unwrap_or_default(),
            duration: record.duration(),
            family: gpu.map(Gpu::family).unwrap_or_default(),
            target: gpu.map(Gpu::target).unwrap_or_default().to_owned(),
            source: header.source.clone(),
            shard: if record.is_whole() {
                None
            } else {
                Some(header.shard)
            },
            group: header.group.clone(),
            selection: header.selection.clone(),
            is_replay: header.replay_of.is_some(),
            outcome: record.outcome(),
            suites: suites
                .into_iter()
                .map(|(name, suite)| (name.to_owned(), suite))
                .collect(),
        }
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for suite in self.suites.values() {
            counts.merge(&suite.counts);
        }
        counts
    }
}

/// The log of a bundle's runs.
pub fn runs_of(bundle: Digest) -> Key {
    Area::Runs.key(bundle)
}

impl Run {
    /// Stores the run of a record whose parts are stored.
    pub(crate) fn store(store: &Store, record: &Record) -> registry::Result<Digest> {
        let parts = record
            .parts
            .iter()
            .filter_map(|part| Some(part.files.as_ref()?.0))
            .collect();
        let run = Self {
            bundle: record.header().bundle,
            parts,
            patch: record.header().patch,
            summary: Summary::of(record),
        };
        let digest = store.put(&run)?;
        run.announce(store.registry(), digest)?;
        Ok(digest)
    }

    /// Lists the run under its bundle, and a shard under its group.
    fn announce(&self, registry: &dyn Remote, digest: Digest) -> registry::Result<()> {
        let mut logs = vec![runs_of(self.bundle)];
        if let Some(group) = &self.summary.group
            && self.parts.len() == 1
            && !self.summary.is_replay
        {
            logs.push(Area::Groups.named(&Tag::any(group)?));
        }
        for key in logs {
            if registry
                .history(&key)?
                .iter()
                .all(|entry| entry.digest != digest)
            {
                registry.record(&key, digest)?;
            }
        }
        Ok(())
    }
}

/// Pushes a bundle, or a run with its bundle.
pub fn publish(
    local: &Fetcher,
    registry: &dyn Remote,
    digest: Digest,
    options: PushOptions,
) -> Result<Pushed> {
    let object = local.object(digest)?;
    let is_run = object.is::<Run>();
    let options = PushOptions {
        deltas: options.deltas && !is_run,
        ..options
    };
    let pushed = push(local, registry, digest, options)?;
    if is_run {
        object.decode::<Run>()?.announce(registry, digest)?;
    }
    Ok(pushed)
}

impl Record {
    /// Fetches a stored run. Its bundle is not needed.
    pub fn open(fetcher: &Fetcher, digest: Digest) -> Result<Self> {
        let object = fetcher.object(digest)?;
        if !object.is::<Run>() {
            return Err(Error::NotARun(digest));
        }
        Self::from_parts(fetcher, &object.decode::<Run>()?.parts)
    }

    pub(crate) fn from_parts(fetcher: &Fetcher, parts: &[Digest]) -> Result<Self> {
        let mut last_plan = part::LastPlan::default();
        let mut whole = part::read_stored(fetcher, parts[0], &mut last_plan)?;
        for &part in &parts[1..] {
            whole.join(part::read_stored(fetcher, part, &mut last_plan)?)?;
        }
        if parts.len() > 1 {
            whole.settle();
        }
        Ok(whole)
    }
}
