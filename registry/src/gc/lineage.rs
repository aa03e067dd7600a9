//! Decides from which file each file of the archived trees is made, keeping every chain short.

use foldhash::{HashMap, HashSet};

use crate::delta::{FileId, MAX_STEPS};

/// The most patches in a row between a whole file and an archived one.
pub(super) const MAX_DEPTH: usize = 4;

/// What is known of the files before anything is decided.
#[derive(Default)]
pub(super) struct Files {
    /// They lie in a tree that stays whole.
    pub whole: HashSet<FileId>,
    /// They lie in a tree that is or becomes an archive.
    pub archived: HashSet<FileId>,
    /// The base of each patch that is already stored.
    pub stored_bases: HashMap<FileId, Option<FileId>>,
    /// The most similar file of the following night.
    pub successors: HashMap<FileId, Option<FileId>>,
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub base: Option<FileId>,
    /// The stored patch will not do, or there is none.
    pub is_new: bool,
    depth: usize,
}

pub(super) struct Lineage<'a> {
    files: &'a Files,
    /// The longest chain of stored patches that starts from each file.
    heights: HashMap<FileId, usize>,
    pub steps: HashMap<FileId, Step>,
    /// The files whose step is being decided.
    pending: HashSet<FileId>,
}

impl Files {
    /// The bases of a file's stored patches, the nearest first.
    fn ancestors(&self, file: FileId) -> impl Iterator<Item = FileId> {
        let base_of = |file: &FileId| *self.stored_bases.get(file)?;
        std::iter::successors(base_of(&file), base_of).take(MAX_STEPS)
    }

    /// The base that needs least work, among the files that some tree still has.
    fn natural_base(&self, file: FileId) -> Option<FileId> {
        if self.stored_bases.contains_key(&file) {
            self.ancestors(file)
                .find(|base| self.whole.contains(base) || self.archived.contains(base))
        } else {
            *self.successors.get(&file)?
        }
    }
}

impl<'a> Lineage<'a> {
    pub fn new(files: &'a Files) -> Self {
        let mut heights = HashMap::default();
        for &file in &files.archived {
            for (ancestor, distance) in files.ancestors(file).zip(1..) {
                let height = heights.entry(ancestor).or_insert(0);
                *height = distance.max(*height);
            }
        }
        Self {
            files,
            heights,
            steps: HashMap::default(),
            pending: HashSet::default(),
        }
    }

    /// Gives a file its step, and returns how many patches lead to it. That is `None` for a file
    /// that would be made from itself.
    pub fn place(&mut self, file: FileId) -> Option<usize> {
        if self.files.whole.contains(&file) {
            return Some(0);
        }
        if let Some(step) = self.steps.get(&file) {
            return Some(step.depth);
        }
        if !self.pending.insert(file) {
            return None;
        }
        let (base, below) = self.choose_base(file);
        self.pending.remove(&file);
        let step = Step {
            base,
            is_new: self.files.stored_bases.get(&file) != Some(&base),
            depth: below + 1,
        };
        self.steps.insert(file, step);
        Some(step.depth)
    }

    /// A chain that grows too long is cut at its head, so that the patches behind that stay of use.
    fn choose_base(&mut self, file: FileId) -> (Option<FileId>, usize) {
        let Some(mut base) = self.files.natural_base(file) else {
            return (None, 0);
        };
        let Some(mut depth) = self.place(base) else {
            return (None, 0);
        };
        let height = self.heights.get(&file).copied().unwrap_or(0);
        if depth + 1 + height > MAX_DEPTH {
            while let Some(nearer) = self.steps.get(&base).and_then(|step| step.base) {
                base = nearer;
                depth -= 1;
            }
        }
        (Some(base), depth)
    }
}

#[test]
fn chains_stay_short_and_a_night_costs_few_new_patches() {
    let version = |night: u64| (crate::Digest::of(&night.to_le_bytes()), night);
    let mut files = Files::default();
    for newest in 1..32 {
        files.whole = HashSet::from_iter([version(newest)]);
        files.archived.insert(version(newest - 1));
        files.successors = HashMap::from_iter([(version(newest - 1), Some(version(newest)))]);
        let mut lineage = Lineage::new(&files);
        for night in (0..newest).rev() {
            lineage.place(version(night));
        }
        let steps = lineage.steps;
        let new = steps.values().filter(|step| step.is_new).count();
        assert!(
            new <= 1 + newest as usize / MAX_DEPTH,
            "{new} on night {newest}"
        );
        files.stored_bases = steps
            .iter()
            .map(|(file, step)| (*file, step.base))
            .collect();
        for night in 0..newest {
            let chain = Vec::from_iter(files.ancestors(version(night)));
            assert!(chain.len() <= MAX_DEPTH);
            assert_eq!(chain.last(), Some(&version(newest)));
        }
    }
}
