//! The patches from which archives are put together. Each new one is read back and tried.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::lineage::MAX_DEPTH;
use crate::{
    Digest, Error, Progress, Result, Store, Tree,
    delta::{FileId, PatchWriter, nonempty_files, try_patches},
    origin::{Neighbours, Origin},
    pack::{PackList, PackWriter, PackedFrame},
    remote::Remote,
    slot::Slot,
    stored::{Deltas, Patch},
    workshop::Workshop,
};

/// Work whose files are on the disk together.
#[derive(Default)]
pub(super) struct Job {
    /// Each file with its base.
    pub to_make: Vec<(FileId, Option<FileId>)>,
    pub to_check: Vec<FileId>,
    files: HashSet<FileId>,
    trees: IndexSet<Digest>,
}

impl Job {
    /// Notes a file that the work reads, and a tree that has it.
    pub fn need(&mut self, file: FileId, tree: Digest) {
        self.files.insert(file);
        self.trees.insert(tree);
    }
}

/// One patch for each file. All point into one list of packs.
#[derive(Default)]
pub(super) struct Patches {
    by_file: HashMap<FileId, Patch>,
    packs: PackList,
}

impl Patches {
    pub fn add(&mut self, patches: Vec<Patch>, packs: &[Digest]) {
        for mut patch in patches {
            for extent in &mut patch.pieces {
                *extent = self.packs.refer_to(PackedFrame::at(packs, *extent));
            }
            self.by_file.insert(patch.file, patch);
        }
    }

    pub fn bases(&self) -> HashMap<FileId, Option<FileId>> {
        let patches = self.by_file.values();
        patches.map(|patch| (patch.file, patch.base)).collect()
    }

    pub fn make(
        &mut self,
        jobs: Vec<Job>,
        registry: &dyn Remote,
        store: &Store,
        progress: &dyn Progress,
    ) -> Result<()> {
        let workshop = Workshop::new(store)?;
        let fetcher = workshop.fetcher(registry, progress);
        let cache = workshop.cache()?;
        for mut job in jobs {
            if job.to_make.is_empty() && job.to_check.is_empty() {
                continue;
            }
            let contents = job.files.iter().map(|(digest, _)| *digest).collect();
            workshop.discard_all_but(&cache, &contents)?;
            let slots = job.files.into_iter().map(Slot::plain).collect();
            Origin::new(&Vec::from_iter(job.trees)).fill(
                &fetcher,
                &cache,
                slots,
                Neighbours::Discard,
            )?;

            progress.expect(job.to_make.iter().map(|((_, size), _)| size).sum());
            job.to_check
                .extend(job.to_make.iter().map(|(file, _)| file));
            let writer = PatchWriter::new(&cache, PackWriter::sparing_existing(registry), progress);
            writer.add_all(job.to_make, |file, range| {
                let bytes = cache.map(Some(file))?;
                Ok(bytes.slice(range.start as usize..range.end as usize))
            })?;
            let (patches, packs) = writer.finish()?;
            self.add(patches, &packs);

            let patches = job.to_check.iter().map(|file| &self.by_file[file]);
            try_patches(registry, &cache, &self.packs.to_list(), patches, progress)?;
        }
        Ok(())
    }

    /// The archive of a tree. `whole_home` gives the whole tree that has a file, if any does.
    pub fn archive(
        &self,
        digest: Digest,
        tree: &Tree,
        whole_home: impl Fn(&FileId) -> Option<Digest>,
    ) -> Result<Deltas> {
        let mut holders = BTreeSet::new();
        let mut needed = BTreeMap::new();
        for wanted in nonempty_files(tree) {
            let mut next = Some(wanted);
            let mut depth = 0;
            while let Some(file) = next {
                if let Some(home) = whole_home(&file) {
                    holders.insert(home);
                    break;
                }
                depth += 1;
                let Some(patch) = self.by_file.get(&file).filter(|_| depth <= MAX_DEPTH) else {
                    let why = format!("nothing leads to its file {}", wanted.0);
                    return Err(Error::corrupt(format!("tree {digest}"), why));
                };
                needed.insert(file, patch);
                next = patch.base;
            }
        }
        let mut archive = Deltas {
            tree: digest,
            base_trees: Vec::from_iter(holders),
            packs: self.packs.to_list(),
            patches: needed.into_values().cloned().collect(),
        };
        archive.relocate(|frame| frame);
        Ok(archive)
    }
}
