//! Runs that were killed, and runs that a later release wrote.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use rockrun_registry::{
    self as registry, Fetcher, Silent, Store,
    codec::{self, Value},
};
use tempfile::TempDir;

use super::{Script, header, plan, statuses};
use crate::{JOURNAL, Outcome, PLAN, Record, Status, Verdict, part, recover};

/// What a later release might add to the schemas.
mod later {
    use rockrun_registry::{fields, variants};

    pub enum Event {
        Note {
            text: String,
            colour: u32,
            expiry: u32,
        },
        Temperature(u32),
        Pardon,
    }
    variants!(Event {
        6: Note { 0: text, 100: colour, 101: expiry required "a note that expires" },
        100: Temperature(degrees),
        101: Pardon required "a pardon",
    });

    /// Only the new fields, which follow those of today's plan.
    pub struct PlanAdditions {
        pub remark: u32,
        pub quorum: u32,
    }
    fields!(PlanAdditions { 100: remark, 101: quorum required "a quorum" });

    /// Today's plan with those fields.
    pub struct Plan(pub crate::Plan, pub PlanAdditions);
}

impl Value for later::Plan {
    fn write(&self, out: &mut Vec<u8>) {
        self.0.write(out);
        self.1.write(out);
    }

    fn read(bytes: &[u8]) -> Result<Self, codec::ReadError> {
        Ok(Self(Value::read(bytes)?, Value::read(bytes)?))
    }
}

/// A store with the folder of a run whose process has died.
struct KilledRun {
    store: Store,
    folder: PathBuf,
    _root: TempDir,
}

impl KilledRun {
    fn new(plan: &impl Value, journal: &[u8]) -> Self {
        let root = tempfile::tempdir().unwrap();
        let store = Store::open(&root.path().join("store")).unwrap();
        let folder = store.private("active").unwrap().join("killed");
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("plan"), PLAN.seal(plan)).unwrap();
        fs::write(folder.join("journal"), journal).unwrap();
        fs::write(folder.join("log"), "").unwrap();
        Self {
            store,
            folder,
            _root: root,
        }
    }

    fn read(&self) -> registry::Result<part::ReadPart> {
        part::read("the run", &mut part::LastPlan::default(), |name| {
            Ok(File::open(self.folder.join(name)).unwrap())
        })
    }

    /// The run as it was stored, if it was.
    fn recover(&self) -> Option<Record> {
        let digest = recover(&self.store).unwrap().pop()?.unwrap();
        Some(Record::open(&Fetcher::local(&self.store, &Silent), digest).unwrap())
    }
}

fn empty_journal() -> Vec<u8> {
    let mut journal = JOURNAL.header();
    codec::append(&mut journal, &header());
    journal
}

/// A journal in which the case `a` passes after this event.
fn journal_with(event: &later::Event) -> Vec<u8> {
    let mut journal = empty_journal();
    codec::append(&mut journal, event);
    for event in Script::new(plan(&["a"])).run("a", Verdict::Passed).events {
        codec::append(&mut journal, &event);
    }
    journal
}

#[test]
fn a_journal_cut_at_any_byte_keeps_every_whole_result() {
    let names = ["a", "b", "c", "d"];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut script = Script::new(plan(&names));
    let mut journal = empty_journal();
    let header_end = journal.len();
    let mut result_ends = Vec::new();
    for name in names {
        script.milliseconds = rng.u64(..1 << 30);
        script = script.run(name, Verdict::Passed);
        for event in script.events.drain(..) {
            codec::append(&mut journal, &event);
        }
        result_ends.push(journal.len());
    }
    let whole_results = |cut| result_ends.iter().filter(|&&end| end <= cut).count() as u64;

    let run = KilledRun::new(&script.plan, &[]);
    for cut in 0..=journal.len() {
        fs::write(run.folder.join("journal"), &journal[..cut]).unwrap();
        if cut < header_end {
            assert!(
                matches!(run.read(), Err(registry::Error::Corrupt { .. })),
                "{cut}"
            );
        } else {
            let part = run.read().unwrap();
            assert_eq!(
                part.record.counts().of(Status::Passed),
                whole_results(cut),
                "{cut}"
            );
            assert!(journal[..cut].starts_with(&part.journal), "{cut}");
        }
    }

    // Storing a run syncs the disk, so only a sample of the cuts goes that far.
    for _ in 0..8 {
        let cut = rng.usize(header_end..=journal.len());
        let run = KilledRun::new(&script.plan, &journal[..cut]);
        let record = run.recover().unwrap();
        assert_eq!(
            record.counts().of(Status::Passed),
            whole_results(cut),
            "{cut}"
        );
        assert_eq!(record.outcome(), Outcome::CouldNotRun);
        assert!(!run.folder.exists());
    }
    assert!(
        KilledRun::new(&script.plan, &journal[..header_end - 1])
            .recover()
            .is_none()
    );
}

#[test]
fn optional_events_and_fields_of_a_later_release_are_skipped() {
    let plan = later::Plan(
        plan(&["a"]),
        later::PlanAdditions {
            remark: 1,
            quorum: 0,
        },
    );
    let note = later::Event::Note {
        text: "hello".into(),
        colour: 1,
        expiry: 0,
    };
    for (event, notes) in [(later::Event::Temperature(70), &[][..]), (note, &["hello"])] {
        let record = KilledRun::new(&plan, &journal_with(&event))
            .recover()
            .unwrap();
        assert_eq!(statuses(&record), [("a", Status::Passed)]);
        assert_eq!(record.notes, notes);
    }
}

#[test]
fn required_ones_are_refused_by_name_and_the_killed_run_is_left_alone() {
    let note = later::Event::Note {
        text: "hello".into(),
        colour: 0,
        expiry: 1,
    };
    for (quorum, journal, name) in [
        (0, journal_with(&later::Event::Pardon), "a pardon"),
        (0, journal_with(&note), "a note that expires"),
        (1, empty_journal(), "a quorum"),
    ] {
        let plan = later::Plan(plan(&["a"]), later::PlanAdditions { remark: 0, quorum });
        let run = KilledRun::new(&plan, &journal);
        assert!(
            matches!(run.read(), Err(registry::Error::TooNew { uses, .. }) if uses == name),
            "{name}"
        );
        assert!(run.recover().is_none());
        assert_eq!(fs::read(run.folder.join("journal")).unwrap(), journal);
    }
}
