//! Writes a run as it goes, so that not even SIGKILL loses a finished result.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use bstr::ByteSlice;
use rockrun_registry::{
    self as registry, Context, Digest, Scanned, Scratch, Silent, Store, Tree,
    codec::{self, Format},
    reclaim, scan,
};

use super::{Event, Header, Record, Run};
use crate::{
    Result,
    capture::{Log, Secrets},
    plan::Plan,
};

const JOURNAL: Format = Format { kind: *b"jrnl", version: 1 };
const PLAN: Format = Format { kind: *b"plan", version: 1 };

/// The store's folder for runs in progress.
const ACTIVE: &str = "active";

/// Kept files that lie deeper than this, or have longer paths, are left out.
const MAX_DEPTH: usize = 64;
const MAX_PATH: usize = 2048;

pub(crate) struct Journal {
    pub record: Record,
    pub log: Arc<Log>,
    file: File,
    scratch: Scratch,
}

impl Journal {
    pub fn create(store: &Store, header: Header, plan: Arc<Plan>) -> Result<Self> {
        let scratch = store.scratch(ACTIVE)?;
        let folder = scratch.path().to_owned();
        let create = || {
            ["output", "unmasked"].iter().try_for_each(|name| fs::create_dir(folder.join(name)))?;
            fs::write(folder.join("plan"), PLAN.seal(&*plan))?;
            let log = File::options().read(true).write(true).create_new(true).open(folder.join("log"))?;
            let mut start = JOURNAL.header();
            codec::append(&mut start, &header);
            let mut file = File::create_new(folder.join("journal"))?;
            file.write_all(&start)?;
            std::io::Result::Ok((file, log.try_clone()?, log))
        };
        let (file, reader, log) = create().doing(|| format!("write the run in {}", folder.display()))?;
        Ok(Self { record: Record::new(plan, header, reader, folder), log: Arc::new(Log::new(log)), file, scratch })
    }

    pub fn write(&mut self, events: Vec<Event>) -> Result<()> {
        let mut bytes = Vec::new();
        for event in events {
            codec::append(&mut bytes, &event);
            self.record.apply(event).expect("a run's own events are consistent");
        }
        Ok(self.file.write_all(&bytes).doing(|| format!("write the run in {}", self.scratch.path().display()))?)
    }

    /// The folder that a process sees as `ROCKRUN_OUTPUT`.
    pub fn output_folder(&self, process: u32) -> PathBuf {
        self.scratch.path().join(format!("unmasked/{process}"))
    }

    /// Makes a finished process's files part of the run, with secrets masked. Only regular files are
    /// kept: a symlink would lead whoever exports them to a file of their own.
    pub fn keep_files(folder: &Path, secrets: &Secrets) -> Result<()> {
        if fs::remove_dir(folder).is_ok() {
            return Ok(());
        }
        reclaim(folder);
        let keeping = || format!("keep the files in {}", folder.display());
        for (_, item) in scan(folder, &storable)? {
            if let Scanned::File(file) = item {
                secrets.mask_file(&file.location()).doing(keeping)?;
            }
        }
        let kept = folder.with_file_name("../output").join(folder.file_name().unwrap_or_default());
        Ok(fs::rename(folder, kept).doing(keeping)?)
    }

    /// Stores the run.
    pub fn finish(self, store: &Store) -> Result<(Digest, Record)> {
        store_run(store, self.record, self.scratch)
    }

    pub fn discard(self) -> Result<()> {
        Ok(self.scratch.remove()?)
    }
}

fn storable(path: &[u8]) -> bool {
    path.len() <= MAX_PATH && path.split_str("/").count() <= MAX_DEPTH
}

fn store_run(store: &Store, mut record: Record, scratch: Scratch) -> Result<(Digest, Record)> {
    let _not_collected = registry::remote::Remote::hold(store.registry())?;
    let found =
        scan(scratch.path(), &|path| path != b"unmasked" && storable(path.splitn_str(3, "/").last().unwrap_or(path)))?;
    let mut files = found.into_iter().filter(|(_, item)| matches!(item, Scanned::File(_)));
    let stored =
        store.write_tree(None, &Silent, |writer| files.try_for_each(|(path, item)| writer.scanned(path, item)))?;
    store.claim(stored.0)?;
    record.parts[0].files = Some(stored);
    let digest = Run::store(store, &record)?;
    scratch.remove()?;
    Ok((digest, record))
}

/// Reads one part of a run from the folder that holds its files. A journal may end in the middle of an event.
pub(super) fn read(folder: &Path, files: Option<(Digest, Tree)>) -> Result<Record> {
    let what =
        files.as_ref().map_or_else(|| folder.display().to_string(), |(digest, _)| format!("the run's tree {digest}"));
    if files.as_ref().is_some_and(|(_, tree)| tree.entries().iter().any(|entry| entry.file().is_none())) {
        return Err(registry::Error::corrupt(what, "it holds more than files").into());
    }
    let read = |name: &str| fs::read(folder.join(name)).doing(|| format!("read the {name} of {what}"));
    let plan: Plan = PLAN.unseal(&read("plan")?, &what)?;
    plan.validate().map_err(|why| registry::Error::corrupt(&what, why))?;
    let journal = read("journal")?;
    let mut rest = JOURNAL.expect(&journal, &what)?;
    let log = File::open(folder.join("log")).doing(|| format!("read the log of {what}"))?;
    let mut record = Record::new(Arc::new(plan), codec::take(&mut rest, &what)?, log, folder.to_owned());
    while let Ok(event) = codec::take(&mut rest, &what) {
        record.apply(event).ok_or_else(|| registry::Error::corrupt(&what, "an event refers to nothing"))?;
    }
    record.parts[0].files = files;
    record.settle();
    Ok(record)
}

/// Stores the runs whose rockrun was killed, and clears away what dead processes left.
pub fn recover(store: &Store) -> Result<Vec<Digest>> {
    let mut recovered = Vec::new();
    for scratch in store.abandoned("tmp")? {
        scratch.remove()?;
    }
    for scratch in store.abandoned(ACTIVE)? {
        match read(scratch.path(), None) {
            Ok(record) => recovered.push(store_run(store, record, scratch)?.0),
            // It died before its first result.
            Err(_) if fs::metadata(scratch.path().join("journal")).map_or(true, |journal| journal.len() == 0) => {
                scratch.remove()?
            }
            // Perhaps a later rockrun wrote it, and can read it.
            Err(_) => {}
        }
    }
    Ok(recovered)
}
