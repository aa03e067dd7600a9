//! The stamps of all cached files. Every command opens the table, so it decodes only the rows
//! that are asked for.

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::{positional, slot::Slot, stamp::Stamp};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StampTable {
    /// Each row's key and its offset in `rows`, sorted by key.
    index: Vec<(u32, usize)>,
    rows: BString,
}

fn key(slot: &Slot) -> u32 {
    let [a, b, c, d, ..] = slot.digest.0;
    // Equal files differ only in their copy, and there can be thousands of them.
    u32::from_le_bytes([a, b, c, d]).wrapping_add(slot.copy)
}

impl StampTable {
    fn row(&self, start: usize) -> Option<(Slot, Stamp)> {
        positional::take(&mut self.rows.get(start..)?, "a stamp").ok()
    }

    pub fn get(&self, slot: &Slot) -> Option<Stamp> {
        let wanted = key(slot);
        let first = self.index.partition_point(|&(key, _)| key < wanted);
        for &(key, start) in &self.index[first..] {
            if key != wanted {
                break;
            }
            if let Some((known, stamp)) = self.row(start)
                && known == *slot
            {
                return Some(stamp);
            }
        }
        None
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, Stamp)> {
        self.index.iter().filter_map(|&(_, start)| self.row(start))
    }
}

impl FromIterator<(Slot, Stamp)> for StampTable {
    fn from_iter<I: IntoIterator<Item = (Slot, Stamp)>>(rows: I) -> Self {
        let mut table = Self::default();
        for row in rows {
            table.index.push((key(&row.0), table.rows.len()));
            positional::append(&mut table.rows, &row);
        }
        table.index.sort_unstable();
        table
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::Digest;

    #[test]
    fn a_stored_table_answers_as_a_map_does_though_keys_collide() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut slot = || {
                let mut digest = Digest([255; 32]);
                digest.0[0] = rng.u8(252..);
                digest.0[31] = rng.u8(..4);
                Slot {
                    digest,
                    size: rng.u64(1..3),
                    executable: rng.bool(),
                    copy: rng.u32(..4),
                }
            };
            let stamp = |inode| Stamp {
                inode,
                size: 1,
                mode: 0o644,
                mtime: -1,
                ctime: i64::MAX,
            };
            let map: HashMap<_, _> = (0..seed * 4).map(|inode| (slot(), stamp(inode))).collect();
            let mut stored = Vec::new();
            positional::append(
                &mut stored,
                &map.clone().into_iter().collect::<StampTable>(),
            );
            let table: StampTable = positional::decode(&stored, "the table").unwrap();
            assert_eq!(table.iter().collect::<HashMap<_, _>>(), map, "seed {seed}");
            for slot in (0..200).map(|_| slot()) {
                assert_eq!(table.get(&slot), map.get(&slot).copied(), "seed {seed}");
            }
        }
    }
}
