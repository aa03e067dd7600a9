//! Replaces the whole forms of a tag's old nights with archives.
//!
//! An archive leads only to whole trees, at every moment. So the archives that lead to a tree are
//! written anew before that tree becomes one itself, and all is checked before the first of them.

use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};

use super::{
    lineage::{Files, Lineage},
    nights::Night,
    patches::{Job, Patches},
};
use crate::{
    Area, Digest, Error, Progress, Result, Store, Tree,
    codec::MAX_BYTES,
    delta::{BaseFiles, FileId, nonempty_files},
    holding::Holding,
    remote::{Remote, retrying},
    stored::Index,
    verify::{stored_tree, verify_frames},
};

pub(super) struct Compactor<'a> {
    pub registry: &'a dyn Remote,
    /// Files are rebuilt in a passing folder there.
    pub store: &'a Store,
    pub progress: &'a dyn Progress,
    /// The trees that may be archived.
    pub old_trees: &'a HashSet<Digest>,
    pub whole_trees: HashSet<Digest>,
    /// The whole trees that each archive leads to.
    pub archives: HashMap<Digest, Vec<Digest>>,
}

/// The work for one tag.
#[derive(Default)]
struct Plan {
    /// The trees that get a new archive, the newest first.
    trees: IndexMap<Digest, Tree>,
    /// Those of them that are whole so far.
    converted: HashSet<Digest>,
    files: Files,
    /// A tree that has each file. It is one that stays whole, if there is one.
    homes: HashMap<FileId, Digest>,
    patches: Patches,
}

impl Compactor<'_> {
    /// Returns how many trees it has archived.
    pub fn compact(&mut self, nights: &[Night]) -> Result<usize> {
        let mut plan = Plan::default();
        for pair in nights.windows(2) {
            self.convert(&mut plan, &pair[1], &pair[0])?;
        }
        if plan.converted.is_empty() {
            return Ok(0);
        }
        let other_holders = self.add_dependents(&mut plan)?;
        self.find_homes(&mut plan, nights, other_holders)?;
        let jobs = plan.jobs();
        plan.patches
            .make(jobs, self.registry, self.store, self.progress)?;
        self.replace(&plan)?;
        Ok(plan.converted.len())
    }

    /// Adds those whole trees of `night` whose bytes mostly live on in the night after it.
    fn convert(&self, plan: &mut Plan, night: &Night, next: &Night) -> Result<()> {
        let night_trees: HashSet<&Digest> = night.trees.iter().collect();
        let next_trees: HashSet<&Digest> = next.trees.iter().collect();
        let is_due = |tree: &&Digest| {
            self.old_trees.contains(*tree)
                && self.whole_trees.contains(*tree)
                && !next_trees.contains(tree)
                && !plan.converted.contains(*tree)
        };
        let due: Vec<Digest> = night.trees.iter().filter(is_due).copied().collect();
        if due.is_empty() {
            return Ok(());
        }
        let mut later_trees = Vec::new();
        for &digest in next.trees.iter().filter(|tree| !night_trees.contains(tree)) {
            later_trees.push((digest, stored_tree(self.registry, digest)?));
        }
        let later_files = BaseFiles::new(&later_trees);
        for digest in due {
            let tree = stored_tree(self.registry, digest)?;
            let successors = later_files.bases_for(&tree);
            let without_successor = successors.iter().filter(|(_, base)| base.is_none());
            let lone_bytes: u64 = without_successor.map(|((_, size), _)| size).sum();
            if 2 * lone_bytes >= tree.totals().1 {
                continue;
            }
            for (file, successor) in successors {
                plan.files.successors.entry(file).or_insert(successor);
            }
            plan.converted.insert(digest);
            plan.trees.insert(digest, tree);
        }
        // Their patches lead to the successors.
        for (digest, tree) in later_trees {
            if self.archives.contains_key(&digest) {
                plan.trees.insert(digest, tree);
            }
        }
        Ok(())
    }

    /// Adds the archives that lead to a converted tree. Returns all that the plan's archives lead to.
    fn add_dependents(&self, plan: &mut Plan) -> Result<Vec<Digest>> {
        for (&digest, holders) in &self.archives {
            if holders.iter().any(|holder| plan.converted.contains(holder)) {
                plan.trees
                    .insert(digest, stored_tree(self.registry, digest)?);
            }
        }
        let mut holders = Vec::new();
        for (&digest, tree) in &plan.trees {
            if !plan.converted.contains(&digest)
                && let Some(Holding::Archived(archive)) =
                    Holding::load(self.registry, digest, tree)?
            {
                holders.extend(&archive.base_trees);
                plan.patches.add(archive.patches, &archive.packs);
            }
        }
        plan.files.stored_bases = plan.patches.bases();
        Ok(holders)
    }

    fn find_homes(&self, plan: &mut Plan, nights: &[Night], others: Vec<Digest>) -> Result<()> {
        // An older whole form comes before the newest, since it will still be whole tomorrow.
        let by_preference = nights[1..].iter().chain(&nights[..1]);
        let holders: IndexSet<Digest> = by_preference
            .flat_map(|night| night.trees.iter().copied())
            .chain(others)
            .filter(|tree| self.whole_trees.contains(tree) && !plan.converted.contains(tree))
            .collect();
        for holder in holders {
            for file in nonempty_files(&stored_tree(self.registry, holder)?) {
                plan.files.whole.insert(file);
                plan.homes.entry(file).or_insert(holder);
            }
        }
        for (&digest, tree) in &plan.trees {
            for file in nonempty_files(tree) {
                plan.files.archived.insert(file);
                plan.homes.entry(file).or_insert(digest);
            }
        }
        Ok(())
    }

    fn replace(&mut self, plan: &Plan) -> Result<()> {
        let whole_home = |file: &FileId| {
            let home = plan.homes.get(file);
            home.filter(|_| plan.files.whole.contains(file)).copied()
        };
        let mut archives = Vec::new();
        let mut checked = HashSet::default();
        for (&digest, tree) in &plan.trees {
            let archive = plan.patches.archive(digest, tree, whole_home)?;
            let holders = archive.base_trees.clone();
            let bytes = Holding::Archived(archive).encode();
            if bytes.len() > MAX_BYTES {
                return Err(Error::Refused(format!(
                    "tree {digest} has too many changed files to be archived"
                )));
            }
            for &holder in &holders {
                if checked.insert(holder) {
                    self.check_whole(holder)?;
                }
            }
            archives.push((digest, holders, bytes::Bytes::from(bytes)));
        }
        archives.sort_by_key(|(digest, ..)| plan.converted.contains(digest));
        for (digest, holders, bytes) in archives {
            let key = Area::Indexes.key(digest);
            retrying(self.registry, || self.registry.put(&key, bytes.clone()))?;
            self.whole_trees.remove(&digest);
            self.archives.insert(digest, holders);
        }
        Ok(())
    }

    fn check_whole(&self, digest: Digest) -> Result<()> {
        let tree = stored_tree(self.registry, digest)?;
        let index = Index::load(self.registry, digest, &tree)?
            .ok_or_else(|| Error::missing(Area::Indexes.key(digest), self.registry))?;
        verify_frames(self.registry, &tree, &index, self.progress)
    }
}

impl Plan {
    /// The patches to make, and the stored ones on which a converted tree will come to depend. They
    /// are grouped by the tree that has their files.
    fn jobs(&self) -> Vec<Job> {
        let mut lineage = Lineage::new(&self.files);
        let mut relied_on = HashSet::default();
        for (digest, tree) in &self.trees {
            for file in nonempty_files(tree) {
                lineage.place(file);
                if self.converted.contains(digest) {
                    add_with_bases(&mut relied_on, file, &lineage);
                }
            }
        }
        let mut jobs: IndexMap<Digest, Job> = self
            .trees
            .keys()
            .map(|&tree| (tree, Job::default()))
            .collect();
        for (&file, step) in &lineage.steps {
            let Some(job) = self.homes.get(&file).and_then(|home| jobs.get_mut(home)) else {
                continue;
            };
            if step.is_new {
                job.to_make.push((file, step.base));
                job.need(file, self.homes[&file]);
            } else if relied_on.contains(&file) {
                job.to_check.push(file);
            } else {
                continue;
            }
            if let Some(base) = step.base
                && let Some(&home) = self.homes.get(&base)
            {
                job.need(base, home);
            }
        }
        jobs.into_values().collect()
    }
}

/// Adds `file` to `files`, and the chain of files from which it is made.
fn add_with_bases(files: &mut HashSet<FileId>, mut file: FileId, lineage: &Lineage) {
    while files.insert(file) {
        match lineage.steps.get(&file).and_then(|step| step.base) {
            Some(base) => file = base,
            None => break,
        }
    }
}
