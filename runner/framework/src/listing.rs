//! The cases that a suite turned out to have.

use std::hash::BuildHasher;

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use rayon::prelude::*;
use rockrun_record::{CaseFlags, Secrets};

/// Names lie end to end, since there can be millions.
#[derive(Default, PartialEq)]
pub struct Listing {
    names: String,
    items: Vec<Item>,
    pub tag_sets: IndexSet<Vec<String>>,
}

#[derive(PartialEq)]
struct Item {
    /// Where its name ends in `names`.
    name_end: usize,
    /// The position of its tags in `tag_sets`.
    tags: u32,
    flags: CaseFlags,
}

#[derive(Clone, Copy)]
pub struct Listed<'a> {
    pub name: &'a str,
    pub tags: u32,
    pub flags: CaseFlags,
}

impl Listing {
    pub fn push(&mut self, name: &str, tags: Vec<String>, flags: CaseFlags) {
        // Neighbours usually have the same tags, which saves hashing them.
        let tags = match self.items.last() {
            Some(last) if self.tag_sets[last.tags as usize] == tags => last.tags,
            _ => self.tag_sets.insert_full(tags).0 as u32,
        };
        self.names.push_str(name);
        self.items.push(Item {
            name_end: self.names.len(),
            tags,
            flags,
        });
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn has_secret(&self, secrets: &Secrets) -> bool {
        secrets.occur_in(&self.names)
    }

    pub fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        let mut start = 0;
        self.items.iter().map(move |item| {
            let name = &self.names[start..item.name_end];
            start = item.name_end;
            Listed {
                name,
                tags: item.tags,
                flags: item.flags,
            }
        })
    }

    /// The names that several cases have.
    fn repeated_names(&self) -> HashSet<&str> {
        // Sorting hashes finds the few suspects faster than a set of millions of names would.
        let hasher = foldhash::quality::RandomState::default();
        let mut hashes: Vec<u64> = self.iter().map(|case| hasher.hash_one(case.name)).collect();
        hashes.par_sort_unstable();
        let repeated: HashSet<u64> = hashes
            .windows(2)
            .filter(|pair| pair[0] == pair[1])
            .map(|pair| pair[0])
            .collect();
        let mut names = HashSet::default();
        if repeated.is_empty() {
            return names;
        }
        let mut seen = HashSet::default();
        for case in self.iter() {
            if repeated.contains(&hasher.hash_one(case.name)) && !seen.insert(case.name) {
                names.insert(case.name);
            }
        }
        names
    }

    /// Gives cases that share a name each one of their own, numbered in the order in which they
    /// run.
    pub fn number_twins(self) -> Self {
        let mut counts: HashMap<&str, u32> = self
            .repeated_names()
            .into_iter()
            .map(|name| (name, 0))
            .collect();
        if counts.is_empty() {
            return self;
        }
        let mut numbered = Self::default();
        for case in self.iter() {
            let tags = self.tag_sets[case.tags as usize].clone();
            let Some(count) = counts.get_mut(case.name) else {
                numbered.push(case.name, tags, case.flags);
                continue;
            };
            *count += 1;
            let number = *count;
            let name = if number > 1 {
                format!("{} #{number}", case.name)
            } else {
                case.name.to_owned()
            };
            let flags = case
                .flags
                .with(CaseFlags::SHARES_NAME, true)
                .with(CaseFlags::NUMBERED, number > 1);
            numbered.push(&name, tags, flags);
        }
        numbered
    }
}
