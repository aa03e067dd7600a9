//! Writes a run as it goes, so that not even SIGKILL loses a finished result.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use rockrun_registry::{
    self as registry, Digest, IoResultExt, Scanned, Scratch, Silent, Store,
    codec::{self, Format},
    remote::Remote,
    remove_folder, scan,
};

use crate::{
    Event, FootprintTable, Header, JOURNAL, KeptFiles, PLAN, Plan, Record, Result, Run,
    capture::Log, footprints, part,
};

/// The store's folder for runs in progress.
const ACTIVE: &str = "active";

pub struct Journal {
    pub record: Record,
    pub log: Arc<Log>,
    pub kept_files: Arc<KeptFiles>,
    pub footprints: Arc<FootprintTable>,
    file: File,
    /// How many bytes of the file are sound.
    written: u64,
    /// The events that a full disk has kept out of the file so far.
    unwritten: Vec<u8>,
    scratch: Scratch,
}

/// A run that has ended. If it could not be stored, a later command tries again.
pub struct Concluded {
    pub record: Record,
    pub digest: Result<Digest>,
}

impl Journal {
    pub fn create(store: &Store, header: Header, plan: Arc<Plan>) -> Result<Self> {
        let scratch = store.scratch(ACTIVE)?;
        let folder = scratch.path();
        let mut start = JOURNAL.header();
        codec::append(&mut start, &header);
        let create = || {
            fs::create_dir(folder.join("unmasked"))?;
            fs::write(folder.join("plan"), PLAN.seal(&*plan))?;
            let log = File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .open(folder.join("log"))?;
            fs::write(folder.join("journal"), &start)?;
            io::Result::Ok(log)
        };
        let log = create().doing(|| writing(folder))?;
        Self::open(Record::new(plan, header, log), start.len(), scratch)
    }

    fn open(record: Record, written: usize, scratch: Scratch) -> Result<Self> {
        let folder = scratch.path();
        let file = File::options()
            .write(true)
            .open(folder.join("journal"))
            .doing(|| writing(folder))?;
        let log = record.parts[0].log.try_clone().doing(|| writing(folder))?;
        Ok(Self {
            record,
            log: Arc::new(Log::new(log)),
            kept_files: Arc::new(KeptFiles::new(folder)),
            footprints: Arc::default(),
            file,
            written: written as u64,
            unwritten: Vec::new(),
            scratch,
        })
    }

    /// The record gets the events even if the disk does not.
    pub fn write(&mut self, events: Vec<Event>) -> Result<(), registry::Error> {
        for event in events {
            codec::append(&mut self.unwritten, &event);
            self.record
                .apply(event)
                .expect("a run's own events are consistent");
        }
        self.file
            .write_all_at(&self.unwritten, self.written)
            .doing(|| writing(self.scratch.path()))?;
        self.written += self.unwritten.len() as u64;
        self.unwritten.clear();
        Ok(())
    }

    /// Stores the run. If the disk is full, its kept files give way to its results.
    pub fn finish(mut self, store: &Store) -> Concluded {
        let path = self.scratch.path().join(footprints::FILE);
        if let Some(bytes) = self.footprints.encode()
            && fs::write(&path, bytes).is_err()
        {
            // Without them, a later run only has less to go by.
            let _ = fs::remove_file(path);
        }
        let mut digest = self.store(store);
        let output = self.scratch.path().join("output");
        if digest
            .as_ref()
            .is_err_and(registry::Error::is_lack_of_space)
            && output.exists()
        {
            digest = self.store_without_kept_files(store, &output);
        }
        if digest.is_ok() {
            // Storing has synced the run. If this fails, a later command stores the same run again.
            let _ = self.scratch.remove();
        }
        Concluded {
            record: self.record,
            digest: digest.map_err(Into::into),
        }
    }

    fn store_without_kept_files(
        &mut self,
        store: &Store,
        output: &Path,
    ) -> Result<Digest, registry::Error> {
        remove_folder(output)?;
        let note = "the kept files are lost, since the local store has no room for them";
        self.write(vec![Event::Note(note.into())])?;
        self.store(store)
    }

    fn store(&mut self, store: &Store) -> Result<Digest, registry::Error> {
        remove_folder(&self.scratch.path().join("unmasked"))?;
        self.write(Vec::new())?;
        let folder = self.scratch.path();
        self.file.set_len(self.written).doing(|| writing(folder))?;
        let _not_collected = store.registry().hold()?;
        let mut scanned = scan(folder, &|_| true)?;
        scanned.retain(|(_, item)| matches!(item, Scanned::File(_)));
        scanned.sort_by_key(|(path, _)| Purpose::of(path));
        let (digest, tree) = store.write_tree(None, &Silent, |writer| {
            let mut purpose = Purpose::Results;
            for (path, item) in scanned {
                if purpose != Purpose::of(&path) {
                    purpose = Purpose::of(&path);
                    writer.flush()?;
                }
                writer.scanned(path, item)?;
            }
            Ok(())
        })?;
        store.claim(digest)?;
        self.record.parts[0].files = Some((digest, tree));
        Run::store(store, &self.record)
    }

    pub fn discard(self) -> Result<()> {
        Ok(self.scratch.remove()?)
    }
}

/// A run's files of one purpose are read together, and share no frame with the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Results,
    Footprints,
    KeptFiles,
}

impl Purpose {
    fn of(path: &[u8]) -> Self {
        if path.starts_with(b"output/") {
            Self::KeptFiles
        } else if path == footprints::FILE.as_bytes() {
            Self::Footprints
        } else {
            Self::Results
        }
    }
}

fn writing(folder: &Path) -> String {
    format!("write the run in {}", folder.display())
}

/// A kill or a power cut leaves the old content or the new.
fn replace_file(folder: &Path, name: &str, bytes: &[u8]) -> registry::Result<()> {
    let replace = || {
        fs::create_dir_all(folder.join("unmasked"))?;
        let draft = folder.join("unmasked").join(name);
        fs::write(&draft, bytes)?;
        File::open(&draft)?.sync_data()?;
        fs::rename(draft, folder.join(name))
    };
    replace().doing(|| writing(folder))
}

/// Stores the runs whose rockrun was killed, and clears away what dead processes left. An error
/// with one of them does not stop the others.
pub fn recover(store: &Store) -> Result<Vec<Result<Digest>>> {
    let mut outcomes = Vec::new();
    for scratch in store.abandoned("tmp")? {
        if let Err(why) = scratch.remove() {
            outcomes.push(Err(why.into()));
        }
    }
    for scratch in store.abandoned_or(ACTIVE, has_journal)? {
        outcomes.extend(recover_run(store, scratch).transpose());
    }
    Ok(outcomes)
}

fn has_journal(folder: &Path) -> bool {
    let mut start = [0; codec::HEADER_LEN];
    let read = File::open(folder.join("journal")).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && Format::of(&start) == Some(JOURNAL)
}

fn recover_run(store: &Store, scratch: Scratch) -> Result<Option<Digest>> {
    let folder = scratch.path().to_owned();
    if fs::metadata(folder.join("journal")).map_or(true, |journal| journal.len() == 0) {
        // It died before its first result.
        scratch.remove()?;
        return Ok(None);
    }
    let open = |name: &str| match File::open(folder.join(name)) {
        Err(why) if why.kind() == io::ErrorKind::NotFound => Err(registry::Error::corrupt(
            "a killed run",
            format!("it has no {name}"),
        )),
        other => other.doing(|| format!("read the run in {}", folder.display())),
    };
    match part::read("a killed run", &mut part::LastPlan::default(), open) {
        Ok(part::ReadPart { record, journal }) => {
            if !fs::read(folder.join("journal")).is_ok_and(|found| found.starts_with(&journal)) {
                replace_file(&folder, "journal", &journal)?;
            }
            Journal::open(record, journal.len(), scratch)?
                .finish(store)
                .digest
                .map(Some)
        }
        Err(damage @ registry::Error::Corrupt { .. }) => {
            // What a test was still writing may hold a secret.
            remove_folder(&folder.join("unmasked"))?;
            store.registry().set_aside(&folder, &damage)?;
            Ok(None)
        }
        // A later rockrun wrote it, and will store it.
        Err(registry::Error::TooNew { .. }) => Ok(None),
        Err(why) => Err(why.into()),
    }
}
