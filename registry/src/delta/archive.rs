//! Makes files from patches and from the whole trees that those start from.

use foldhash::HashMap;

use super::Chains;
use crate::{
    Digest, Error, Fetcher, Result,
    cache::Cache,
    origin::{Neighbours, Origin},
    remote::Remote,
    slot::Slot,
    stored::Deltas,
};

/// A reader can meet an archive behind an archive while a clean-up is at work, but not many.
const MAX_NESTING: usize = 8;

pub(crate) struct Archive {
    tree: Digest,
    chains: Chains,
    holders: Origin,
}

impl Archive {
    /// `nesting` is the number of archives that have led to this one.
    pub fn open(deltas: Deltas, nesting: usize) -> Result<Self> {
        if nesting >= MAX_NESTING {
            return Err(Error::corrupt(
                format!("the archive of tree {}", deltas.tree),
                "it leads to no whole tree",
            ));
        }
        Ok(Self {
            tree: deltas.tree,
            holders: Origin::nested(&deltas.base_trees, nesting + 1),
            chains: Chains::of(deltas),
        })
    }

    /// Makes every slot sound, and returns the files that were fetched. No two slots have the same
    /// content.
    pub fn fill(
        &mut self,
        fetcher: &Fetcher,
        source: &dyn Remote,
        cache: &Cache,
        slots: &[Slot],
        neighbours: Neighbours,
    ) -> Result<Vec<Digest>> {
        let (patched, whole): (Vec<Slot>, Vec<Slot>) = slots
            .iter()
            .partition(|slot| self.chains.has_patch(slot.file()));
        let mut starts: HashMap<Digest, Slot> =
            whole.into_iter().map(|slot| (slot.digest, slot)).collect();
        for slot in &patched {
            if let Some(start) = self.chains.lacking_start(slot.file(), cache) {
                starts.entry(start.0).or_insert(Slot::plain(start));
            }
        }
        let starts = starts.into_values().collect();
        let mut fetched = self.holders.fill(fetcher, cache, starts, neighbours)?;
        self.chains
            .make(source, cache, &patched, fetcher.progress)?;
        fetched.extend(patched.iter().map(|slot| slot.digest));
        match slots.iter().find(|slot| !cache.is_sound(slot)) {
            Some(slot) => Err(Error::corrupt(
                format!("the archive of tree {} in {source}", self.tree),
                format!("it leaves out file {}", slot.digest),
            )),
            None => Ok(fetched),
        }
    }
}
