//! The cases that a suite turned out to have.

use std::hash::BuildHasher;

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use rayon::prelude::*;
use rockrun_record::{CaseFlags, Secrets};

/// Names lie end to end, since there can be millions.
#[derive(Default, PartialEq)]
pub(crate) struct Listing {
    names: String,
    /// Where each name ends, its tags' position in `tag_sets`, and its flags.
    items: Vec<(usize, u32, CaseFlags)>,
    pub tag_sets: IndexSet<Vec<String>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Listed<'a> {
    pub name: &'a str,
    pub tags: u32,
    pub flags: CaseFlags,
}

impl Listing {
    pub fn push(&mut self, name: &str, tags: Vec<String>, flags: CaseFlags) {
        let same_as_last = self.items.last().map(|item| item.1).filter(|&last| self.tag_sets[last as usize] == tags);
        let tags = same_as_last.unwrap_or_else(|| self.tag_sets.insert_full(tags).0 as u32);
        self.names.push_str(name);
        self.items.push((self.names.len(), tags, flags));
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn has_secret(&self, secrets: &Secrets) -> bool {
        secrets.occur_in(&self.names)
    }

    pub fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        let mut start = 0;
        self.items.iter().map(move |&(end, tags, flags)| Listed {
            name: &self.names[std::mem::replace(&mut start, end)..end],
            tags,
            flags,
        })
    }

    /// Gives cases that share a name each one of their own, numbered in the order in which they run.
    pub fn number_twins(self) -> Self {
        // Sorting hashes finds the few suspects faster than a set of millions of names would.
        let hasher = foldhash::quality::RandomState::default();
        let mut hashes: Vec<u64> = self.iter().map(|case| hasher.hash_one(case.name)).collect();
        hashes.par_sort_unstable();
        let repeated: HashSet<u64> = hashes.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect();
        if repeated.is_empty() {
            return self;
        }
        let (suspects, mut seen) =
            (self.iter().filter(|case| repeated.contains(&hasher.hash_one(case.name))), HashSet::default());
        let mut twins: HashMap<&str, u32> =
            suspects.filter(|case| !seen.insert(case.name)).map(|case| (case.name, 0)).collect();

        let mut numbered = Self::default();
        for case in self.iter() {
            let number = twins.get_mut(case.name).map_or(0, |count| {
                *count += 1;
                *count
            });
            let name = if number > 1 { format!("{} #{number}", case.name) } else { case.name.to_owned() };
            let flags = case.flags.with(CaseFlags::SHARES_NAME, number > 0).with(CaseFlags::NUMBERED, number > 1);
            numbered.push(&name, self.tag_sets[case.tags as usize].clone(), flags);
        }
        numbered
    }
}
