//! Which entries cover a case, by the rules of `--gtest_filter`.

use rockrun_bundler::{Entry, Filter};
use rockrun_policy::sdk::GlobSet;
use rockrun_record::CaseFlags;

use crate::Coverage;

pub(super) struct Filters {
    /// The patterns of all entries. Those of an entry that rule cases out come after its others.
    globs: GlobSet,
    patterns: Vec<Pattern>,
    /// The entries that have no filter.
    unfiltered: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Pattern {
    entry: usize,
    rules_out: bool,
}

impl Filters {
    pub fn new(entries: &[Entry]) -> Self {
        let mut globs = Vec::new();
        let mut patterns = Vec::new();
        let mut unfiltered = Vec::new();
        for (entry, Entry { filter, .. }) in entries.iter().enumerate() {
            let Filter::Gtest(filter) = filter else {
                unfiltered.push(entry);
                continue;
            };
            // The filter splits at its first dash, and `-X` alone means all but X.
            let (wanted, unwanted) = match filter.split_once('-') {
                Some(("", unwanted)) => ("*", unwanted),
                Some(halves) => halves,
                None => (filter.as_str(), ""),
            };
            for (half, rules_out) in [(wanted, false), (unwanted, true)] {
                globs.extend(half.split(':').filter(|glob| !glob.is_empty()));
                patterns.resize(globs.len(), Pattern { entry, rules_out });
            }
        }
        Self {
            globs: GlobSet::new(globs),
            patterns,
            unfiltered,
        }
    }
}

impl Coverage for Filters {
    fn find(&self, name: &str, _: &[String], flags: CaseFlags, covering: &mut Vec<usize>) {
        if !flags.contains(CaseFlags::HIDDEN) {
            covering.extend(&self.unfiltered);
        }
        if self.patterns.is_empty() {
            return;
        }
        let hits = self.globs.matches(name);
        for of_entry in hits.chunk_by(|&a, &b| self.patterns[a].entry == self.patterns[b].entry) {
            let last = self.patterns[of_entry[of_entry.len() - 1]];
            if !last.rules_out {
                covering.push(last.entry);
            }
        }
        covering.sort_unstable();
    }
}
