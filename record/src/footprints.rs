//! Collects a run's footprints, and reads them back.

use std::{io::Read, sync::Mutex};

use indexmap::IndexSet;
use rockrun_registry::{self as registry, Digest, Fetcher, IoResultExt, Tree};

use crate::{
    CaseId, Conditions, FOOTPRINTS, Footprint, FootprintId, Footprints, PartId, ProcessId, Record,
    Result, Seen, SeenId, SetId,
};

/// The file's name in a part's tree.
pub(crate) const FILE: &str = "footprints";

/// The most that one part of a run stores: bytes of different paths, and members of all sets.
const MAX_PATH_BYTES: usize = 100 << 20;
const MAX_MEMBERS: usize = 20_000_000;

/// Shared by the threads of all processes of a run.
#[derive(Default)]
pub struct FootprintTable(Mutex<Table>);

#[derive(Default)]
struct Table {
    seen: IndexSet<Seen, foldhash::fast::RandomState>,
    sets: IndexSet<Vec<SeenId>, foldhash::fast::RandomState>,
    list: IndexSet<Footprint>,
    path_bytes: usize,
    members: usize,
}

impl FootprintTable {
    pub fn add(&self, mut all_seen: Vec<Seen>, mut conditions: Conditions) -> FootprintId {
        let table = &mut *self.0.lock().unwrap();
        if table.path_bytes > MAX_PATH_BYTES || table.members > MAX_MEMBERS {
            all_seen.clear();
            conditions.gap = Some("came after the run's footprints were full".into());
        }
        // Paths in order compress well.
        all_seen.sort_unstable_by(|a, b| a.touch.cmp(&b.touch));
        let mut set = Vec::with_capacity(all_seen.len());
        for seen in all_seen {
            let len = seen.touch.path.len() + size_of::<u128>();
            let (position, is_new) = table.seen.insert_full(seen);
            if is_new {
                table.path_bytes += len;
            }
            set.push(SeenId::at(position));
        }
        let len = set.len();
        let (position, is_new) = table.sets.insert_full(set);
        if is_new {
            table.members += len;
        }
        let footprint = Footprint {
            set: SetId::at(position),
            conditions,
        };
        FootprintId::at(table.list.insert_full(footprint).0)
    }

    /// `None` if it has no footprint.
    pub(crate) fn encode(&self) -> Option<Vec<u8>> {
        let table = self.0.lock().unwrap();
        if table.list.is_empty() {
            return None;
        }
        Some(FOOTPRINTS.seal(&Footprints {
            seen: table.seen.iter().cloned().collect(),
            sets: table.sets.iter().cloned().collect(),
            list: table.list.iter().cloned().collect(),
        }))
    }
}

impl Footprints {
    /// Fetches those of one stored part of a run, and nothing else of it. A part that was killed, or
    /// not observed, has none.
    pub fn of_part(fetcher: &Fetcher, part: Digest) -> Result<Self> {
        let what = format!("the footprints in {part}");
        let tree: Tree = fetcher.get(part)?;
        let Some(file) = tree
            .position(FILE.as_bytes())
            .and_then(|at| tree.entries()[at].file())
        else {
            return Ok(Self::default());
        };
        let mut bytes = Vec::new();
        fetcher
            .files(part, [file])?
            .open(file)?
            .read_to_end(&mut bytes)
            .doing(|| format!("read {what}"))?;
        let footprints: Self = FOOTPRINTS.unseal(&bytes, &what)?;
        let has_sets = footprints
            .list
            .iter()
            .all(|footprint| footprint.set.index() < footprints.sets.len());
        let has_members = footprints
            .sets
            .iter()
            .flatten()
            .all(|id| id.index() < footprints.seen.len());
        if !has_sets || !has_members {
            return Err(
                registry::Error::corrupt(what, "it refers to what it does not hold").into(),
            );
        }
        Ok(footprints)
    }

    pub fn seen_by(&self, footprint: &Footprint) -> impl Iterator<Item = &Seen> {
        self.sets[footprint.set].iter().map(|&id| &self.seen[id])
    }
}

/// Names a footprint in a record of any number of parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FootprintKey {
    pub part: PartId,
    pub id: FootprintId,
}

/// The footprints of each part of a record.
pub struct RunFootprints(Vec<Footprints>);

impl RunFootprints {
    /// `None` if its part was stored without footprints.
    pub fn get(&self, key: FootprintKey) -> Option<&Footprint> {
        self.0[key.part].list.get(key.id.index())
    }

    pub fn seen_by(&self, key: FootprintKey) -> impl Iterator<Item = &Seen> {
        self.get(key)
            .into_iter()
            .flat_map(move |footprint| self.0[key.part].seen_by(footprint))
    }
}

impl Record {
    pub fn footprints(&self, fetcher: &Fetcher) -> Result<RunFootprints> {
        let mut of_parts = Vec::new();
        for part in &self.parts {
            of_parts.push(match &part.files {
                Some((digest, _)) => Footprints::of_part(fetcher, *digest)?,
                None => Footprints::default(),
            });
        }
        Ok(RunFootprints(of_parts))
    }

    pub fn footprint_of(&self, process: ProcessId) -> Option<FootprintKey> {
        let process = self.process(process);
        Some(FootprintKey {
            part: process.part,
            id: process.end.as_ref()?.footprint?,
        })
    }

    /// The footprints that an unchanged case took over from the run in which it passed.
    pub fn inherited_by(&self, case: CaseId) -> impl Iterator<Item = FootprintKey> {
        let rest = &self.inherited[self.inherited.partition_point(|&(own, _)| own < case)..];
        rest.iter()
            .take_while(move |&&(own, _)| own == case)
            .map(|&(_, key)| key)
    }
}
