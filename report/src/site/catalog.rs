//! The tags and runs that the registry has now. What is damaged spoils nothing else.

use std::{cmp::Reverse, sync::Arc, time::SystemTime};

use foldhash::HashMap;
use rayon::prelude::*;
use rockrun_record::{Run, Summary};
use rockrun_registry::{self as registry, Area, Digest, HashPrefix, Key, TagEntry, remote::Item};

use super::{PageError, Result, Site, memo::Memo};

/// This many logs, and this many runs, are remembered.
const MAX_REMEMBERED: usize = 50_000;

/// A run, as far as its object tells.
pub(super) struct Published {
    pub digest: Digest,
    pub bundle: Digest,
    pub parts: Vec<Digest>,
    /// The notable cases of each suite are in the order of their names.
    pub summary: Summary,
}

impl Published {
    /// The GPU target, or its family where only that is known; empty for no GPU.
    pub fn target(&self) -> &str {
        if self.summary.target.is_empty() {
            &self.summary.family
        } else {
            &self.summary.target
        }
    }
}

#[derive(Clone)]
struct Log {
    size: u64,
    modified: SystemTime,
    entries: Arc<[TagEntry]>,
}

/// What earlier requests have read.
#[derive(Default)]
pub(super) struct Memory {
    logs: Memo<Key, Log, MAX_REMEMBERED>,
    /// `None` for an object that is no run.
    runs: Memo<Digest, Option<Arc<Published>>, MAX_REMEMBERED>,
}

pub(super) struct TagLog {
    pub name: String,
    /// Oldest first; empty if it is damaged.
    pub entries: Arc<[TagEntry]>,
    pub damage: Option<String>,
}

pub(super) struct Catalog<'a> {
    pub site: &'a Site,
    /// The one that moved last comes first.
    pub tags: Vec<TagLog>,
    /// The log of runs of each bundle that has one.
    run_logs: HashMap<Digest, Item>,
}

impl<'a> Catalog<'a> {
    pub fn new(site: &'a Site) -> Result<Self> {
        let list = |area| site.registry.list(area, "");
        let (tags, run_logs) = rayon::join(|| list(Area::Tags), || list(Area::Runs));
        let by_bundle = |item: Item| Some((item.key.digest()?, item));
        let mut catalog = Self {
            site,
            tags: Vec::new(),
            run_logs: run_logs?.into_iter().filter_map(by_bundle).collect(),
        };
        let read = |item: &Item| {
            let entries = catalog.log(item);
            TagLog {
                name: item.key.name().into(),
                damage: entries.as_ref().err().map(ToString::to_string),
                entries: entries.unwrap_or_default(),
            }
        };
        let mut tags: Vec<TagLog> = tags?.par_iter().map(read).collect();
        tags.sort_by_cached_key(|tag| {
            let moved = tag.entries.last().map(|entry| entry.time);
            (Reverse(moved), tag.name.clone())
        });
        catalog.tags = tags;
        Ok(catalog)
    }

    fn log(&self, item: &Item) -> registry::Result<Arc<[TagEntry]>> {
        let logs = &self.site.memory.logs;
        // Some registries list no sizes, and then no change can be seen.
        if let Some(log) = logs.get(&item.key)
            && (log.size, log.modified) == (item.size, item.modified)
            && item.size > 0
        {
            return Ok(log.entries);
        }
        let entries: Arc<[TagEntry]> = self.site.registry.history(&item.key)?.into();
        let log = Log {
            size: item.size,
            modified: item.modified,
            entries: entries.clone(),
        };
        logs.insert(item.key.clone(), log);
        Ok(entries)
    }

    /// `None` if the entry names a bundle.
    pub fn tagged_run(&self, entry: &TagEntry) -> registry::Result<Option<Arc<Published>>> {
        // Only a bundle has a log of runs, so such an object need not be read.
        if self.run_logs.contains_key(&entry.digest) {
            return Ok(None);
        }
        self.run(entry.digest)
    }

    /// The runs of a bundle, in the order in which they were published, and why others cannot be
    /// read. One that clean-up has removed is left out.
    pub fn runs_of(&self, bundle: Digest) -> (Vec<Arc<Published>>, Vec<String>) {
        let log = match self.run_logs.get(&bundle).map(|item| self.log(item)) {
            Some(Ok(log)) => log,
            Some(Err(why)) => return (Vec::new(), vec![why.to_string()]),
            None => return Default::default(),
        };
        let mut runs = Vec::new();
        let mut damage = Vec::new();
        for entry in log.iter() {
            match self.run(entry.digest) {
                Ok(run) => runs.extend(run.filter(|run| run.bundle == bundle)),
                Err(why) => damage.push(why.to_string()),
            }
        }
        (runs, damage)
    }

    /// `None` if there is no such object, or it is no run.
    pub fn run(&self, digest: Digest) -> registry::Result<Option<Arc<Published>>> {
        let runs = &self.site.memory.runs;
        if let Some(known) = runs.get(&digest) {
            return Ok(known);
        }
        let Some(object) = self.site.registry.object(digest)? else {
            return Ok(None);
        };
        let mut published = None;
        if object.is::<Run>() {
            let mut run: Run = object.decode()?;
            for suite in run.summary.suites.values_mut() {
                suite.notable.sort();
            }
            published = Some(Arc::new(Published {
                digest,
                bundle: run.bundle,
                parts: run.parts,
                summary: run.summary,
            }));
        }
        runs.insert(digest, published.clone());
        Ok(published)
    }

    /// The object that a whole or a short hash names.
    pub fn resolve(&self, hash: &str) -> Result<Digest> {
        let not_found = |why: &str| PageError::NotFound(format!("`{hash}` {why}."));
        let Some(prefix) = HashPrefix::new(hash) else {
            return Err(not_found("is not a hash"));
        };
        match prefix.objects_in(&*self.site.registry)?[..] {
            [only] => Ok(only),
            [] => Err(not_found(
                "is not in this registry. It may never have been published, or clean-up has removed it",
            )),
            _ => Err(not_found("starts several hashes. Give more digits")),
        }
    }

    pub fn find_run(&self, hash: &str) -> Result<Arc<Published>> {
        let run = self.run(self.resolve(hash)?)?;
        run.ok_or_else(|| PageError::NotFound(format!("`{hash}` is not a run.")))
    }

    /// Of the tags that have pointed at one of these objects, the one with the longest history.
    pub fn tag_of(&self, objects: &[Digest]) -> Option<&TagLog> {
        let holders = self.tags.iter().filter(|tag| {
            tag.entries
                .iter()
                .any(|entry| objects.contains(&entry.digest))
        });
        holders.min_by_key(|tag| Reverse(tag.entries.len()))
    }
}
