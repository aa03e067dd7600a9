//! Archiving, on registries that fail, fill up, or change under their readers.

use std::{
    any::Any,
    fmt,
    ops::Range,
    sync::Mutex,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use foldhash::HashMap;

use super::{Freed, Retention, collect_registry, tests::Root};
use crate::{
    Area, Check, Digest, Error, Fetcher, Key, PushOptions, Result, Silent, Store, Tree,
    cache::Cache,
    holding::Holding,
    origin::{Neighbours, Origin},
    push,
    remote::{Item, Remote},
    slot::Slot,
    verify_remote,
};

/// What happens to a write or a deletion.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// The process dies, before this one or after it.
    KilledBefore,
    KilledAfter,
    /// No write succeeds from here on, though deletions do.
    FullDisk,
    /// The next pack is stored with a wrong byte.
    BadWrite,
}

#[derive(Default)]
struct Memory {
    items: Mutex<HashMap<Key, Bytes>>,
    /// How many changes have been made.
    changes: Mutex<usize>,
    /// A fault, and the change from which on it applies.
    fault: Mutex<Option<(usize, Fault)>>,
}

impl Memory {
    fn copy(&self) -> Self {
        Self {
            items: Mutex::new(self.items.lock().unwrap().clone()),
            ..Self::default()
        }
    }

    fn bytes(&self) -> usize {
        self.items.lock().unwrap().values().map(Bytes::len).sum()
    }

    fn change(&self, key: &Key, mut bytes: Option<Bytes>) -> Result<()> {
        let mut changes = self.changes.lock().unwrap();
        let mut fault = self.fault.lock().unwrap();
        let due = fault.filter(|(from, _)| *changes >= *from);
        *changes += 1;
        let mut result = Ok(());
        match (due, &mut bytes) {
            (Some((_, Fault::KilledBefore)), _) | (Some((_, Fault::FullDisk)), Some(_)) => {
                return Err(Error::Refused("a planted fault".into()));
            }
            (Some((from, Fault::KilledAfter)), _) => {
                *fault = Some((from, Fault::KilledBefore));
                result = Err(Error::Refused("a planted fault".into()));
            }
            (Some((_, Fault::BadWrite)), Some(bytes)) if key.area() == Area::Packs => {
                let mut wrong = bytes.to_vec();
                wrong[bytes.len() / 2] ^= 1;
                *bytes = wrong.into();
                *fault = None;
            }
            _ => {}
        }
        let mut items = self.items.lock().unwrap();
        match bytes {
            Some(bytes) => items.insert(key.clone(), bytes),
            None => items.remove(key),
        };
        result
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("memory")
    }
}

impl Remote for Memory {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        Ok(self.items.lock().unwrap().get(key).cloned())
    }

    fn get_range(&self, key: &Key, range: Range<u64>) -> Result<Bytes> {
        let bytes = self.get(key)?.ok_or_else(|| Error::missing(key, self))?;
        let within = |at: u64| bytes.len().min(at as usize);
        Ok(bytes.slice(within(range.start)..within(range.end)))
    }

    fn size(&self, key: &Key) -> Result<Option<u64>> {
        Ok(self.get(key)?.map(|bytes| bytes.len() as u64))
    }

    fn put(&self, key: &Key, bytes: Bytes) -> Result<()> {
        self.change(key, Some(bytes))
    }

    fn append(&self, key: &Key, line: &str) -> Result<()> {
        let log = self.get(key)?.unwrap_or_default();
        self.put(key, [&log, line.as_bytes(), b"\n"].concat().into())
    }

    fn list(&self, area: Area, _prefix: &str) -> Result<Vec<Item>> {
        let items = self.items.lock().unwrap();
        let listed = items.iter().filter(|(key, _)| key.area() == area);
        let item = |(key, bytes): (&Key, &Bytes)| Item {
            key: key.clone(),
            size: bytes.len() as u64,
            modified: SystemTime::now() - Duration::from_secs(24 * 3600),
        };
        Ok(listed.map(item).collect())
    }

    fn hold_alone(&self) -> Result<Box<dyn Any>> {
        Ok(Box::new(()))
    }

    fn delete(&self, key: &Key) -> Result<()> {
        self.change(key, None)
    }

    fn connections(&self) -> usize {
        1
    }
}

const FILE_SIZE: usize = 20_000;

/// A machine that publishes nights of a few files.
struct Builder {
    folder: tempfile::TempDir,
    store: Store,
    rng: fastrand::Rng,
    /// The files of each night so far.
    builds: Vec<Vec<Vec<u8>>>,
    /// Each night's bundle and tree, and a run of it.
    nights: Vec<[Digest; 3]>,
}

impl Builder {
    fn new(seed: u64) -> Self {
        // Nothing here needs to outlast a power cut, and there are thousands of small writes.
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        Self {
            store: Store::open(&folder.path().join("builder")).unwrap(),
            folder,
            rng: fastrand::Rng::with_seed(seed),
            builds: Vec::new(),
            nights: Vec::new(),
        }
    }

    fn noise(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; FILE_SIZE];
        self.rng.fill(&mut bytes);
        bytes
    }

    /// The last night's files, of which the first has a few more bytes.
    fn edited(&mut self) -> Vec<Vec<u8>> {
        let Some(mut files) = self.builds.last().cloned() else {
            return (0..3).map(|_| self.noise()).collect();
        };
        files[0].insert(self.rng.usize(..FILE_SIZE), self.rng.u8(..));
        files
    }

    /// Files also come, go, are replaced, and return to what they were.
    fn reworked(&mut self) -> Vec<Vec<u8>> {
        let mut files = self.edited();
        let earlier = self.rng.choice(&self.builds).cloned();
        match (self.rng.u8(..8), earlier) {
            (0, _) => files.push(self.noise()),
            (1, _) if files.len() > 2 => drop(files.pop()),
            (2, _) => files[1] = self.noise(),
            (3, Some(earlier)) => files = earlier,
            (4, Some(earlier)) => files[0].clone_from(&earlier[0]),
            _ => {}
        }
        files
    }

    fn publish(&mut self, registry: &Memory, tag: &str, files: Vec<Vec<u8>>) {
        let written = self
            .store
            .write_tree(None, &Silent, |writer| -> Result<()> {
                for (file, name) in files.iter().zip('a'..) {
                    writer.stream(
                        name.to_string().into(),
                        name == 'b',
                        file.len() as u64,
                        &mut &file[..],
                    )?;
                }
                Ok(())
            });
        let (tree, _) = written.unwrap();
        let root = |link| {
            let name = self.nights.len().to_string();
            self.store
                .put(&Root {
                    name,
                    links: vec![link],
                })
                .unwrap()
        };
        let bundle = root(tree);
        let run = root(bundle);
        let tag = tag.parse().unwrap();
        let options = PushOptions {
            tag: Some(&tag),
            deltas: true,
            base: None,
            check: Check::WithoutDownload,
        };
        push(&self.local(), registry, bundle, options).unwrap();
        push(
            &self.local(),
            registry,
            run,
            PushOptions {
                tag: None,
                ..options
            },
        )
        .unwrap();
        self.builds.push(files);
        self.nights.push([bundle, tree, run]);
    }

    fn publish_edits(&mut self, registry: &Memory, nights: usize) {
        for _ in 0..nights {
            let files = self.edited();
            self.publish(registry, "t", files);
        }
    }

    fn local(&self) -> Fetcher<'_> {
        Fetcher::local(&self.store, &Silent)
    }

    fn collect(&self, registry: &Memory, keep: usize) -> Result<Freed> {
        let retention = Retention {
            count: Some(keep),
            age: None,
        };
        collect_registry(&self.local(), registry, retention, false)
    }

    /// The nights that the registry has, all of which verify, as do their runs.
    fn verified(&self, registry: &dyn Remote, context: &str) -> Vec<usize> {
        let mut present = Vec::new();
        for (number, &[bundle, _, run]) in self.nights.iter().enumerate() {
            let has = |root: &Digest| registry.has(&Area::Objects.key(*root)).unwrap();
            if let Some(root) = [run, bundle].into_iter().find(has) {
                let verified = verify_remote(&self.store, registry, root, &Silent);
                assert!(verified.is_ok(), "{context}, night {number}: {verified:?}");
                if root == run {
                    present.push(number);
                }
            }
        }
        present
    }

    fn whole_nights(&self, registry: &Memory) -> Vec<usize> {
        let is_whole = |number: &usize| {
            let [_, tree, _] = self.nights[*number];
            let bytes = registry.get(&Area::Indexes.key(tree)).unwrap();
            bytes
                .is_some_and(|bytes| matches!(Holding::decode(&bytes, tree), Ok(Holding::Whole(_))))
        };
        (0..self.nights.len()).filter(is_whole).collect()
    }
}

#[test]
fn every_kept_night_and_run_verifies_after_each_of_a_thousand_faults() {
    let faults = [
        Fault::KilledBefore,
        Fault::KilledAfter,
        Fault::FullDisk,
        Fault::BadWrite,
    ];
    let mut planted = 0;
    for seed in 0.. {
        let mut builder = Builder::new(seed);
        let mut registry = Memory::default();
        for _ in 0..3 {
            for _ in 0..builder.rng.usize(2..5) {
                let files = builder.reworked();
                let tag = if builder.rng.u8(..5) == 0 {
                    "other"
                } else {
                    "t"
                };
                builder.publish(&registry, tag, files);
            }
            let keep = builder.rng.usize(2..9);
            let undisturbed = registry.copy();
            builder.collect(&undisturbed, keep).unwrap();
            let kept = builder.verified(&undisturbed, &format!("seed {seed}"));
            let changes = *undisturbed.changes.lock().unwrap();
            let mut last = registry.copy();
            for change in 0..changes {
                let fault = builder.rng.choice(faults).unwrap();
                last = registry.copy();
                *last.fault.lock().unwrap() = Some((change, fault));
                if builder.collect(&last, keep).is_err() {
                    planted += 1;
                }
                *last.fault.lock().unwrap() = None;
                let context = format!("seed {seed}, {fault:?} at {change}");
                let present = builder.verified(&last, &context);
                assert!(
                    kept.iter().all(|night| present.contains(night)),
                    "{context}"
                );
                // Later nights build on what some of the faults leave behind.
                if builder.rng.usize(..changes) == 0 {
                    break;
                }
            }
            registry = last;
        }
        if planted >= 1_000 {
            return;
        }
    }
}

#[test]
fn nights_take_little_room_and_a_long_history_has_a_whole_form_now_and_then() {
    let mut builder = Builder::new(1);
    let registry = Memory::default();
    builder.publish_edits(&registry, 1);
    let one_night = registry.bytes();
    builder.publish_edits(&registry, 9);
    assert_eq!(builder.collect(&registry, 100).unwrap().archived, 9);
    assert!(
        registry.bytes() < one_night * 5 / 4,
        "{} of {one_night}",
        registry.bytes()
    );
    let changes = *registry.changes.lock().unwrap();
    builder.collect(&registry, 100).unwrap();
    assert_eq!(*registry.changes.lock().unwrap(), changes);

    for _ in 10..40 {
        builder.publish_edits(&registry, 1);
        builder.collect(&registry, 100).unwrap();
    }
    assert_eq!(builder.whole_nights(&registry), [31, 39]);
    assert_eq!(builder.verified(&registry, "all").len(), 40);
    builder.collect(&registry, 12).unwrap();
    assert_eq!(builder.whole_nights(&registry), [39]);
    assert_eq!(
        builder.verified(&registry, "twelve"),
        Vec::from_iter(28..40)
    );
}

#[test]
fn a_reader_follows_content_that_a_clean_up_moves() {
    for night_to_read in 0..3 {
        let mut builder = Builder::new(2);
        let registry = Memory::default();
        for _ in 0..3 {
            let mut files = builder.edited();
            files[2].push(0);
            builder.publish(&registry, "t", files);
        }
        builder.collect(&registry, 10).unwrap();
        let host = Store::open(&builder.folder.path().join("host")).unwrap();
        let fetcher = Fetcher {
            remote: Some(&registry),
            ..Fetcher::local(&host, &Silent)
        };
        let [_, digest, _] = builder.nights[night_to_read];
        let tree: Tree = fetcher.get(digest).unwrap();
        let mut origin = Origin::new(&[digest]);
        let cache = Cache::open(&host).unwrap();
        let slots: Vec<_> = Slot::of(&tree).into_iter().flatten().collect();
        for slot in slots {
            origin
                .fill(&fetcher, &cache, vec![slot], Neighbours::Discard)
                .unwrap();
            assert!(cache.is_sound(&slot));
            builder.publish_edits(&registry, 3);
            builder.collect(&registry, 100).unwrap();
        }
    }
}

#[test]
fn no_whole_form_goes_while_the_one_that_would_remain_is_damaged() {
    let mut builder = Builder::new(3);
    let registry = Memory::default();
    builder.publish_edits(&registry, 2);
    let [_, newest, _] = builder.nights[1];
    let index = registry.get(&Area::Indexes.key(newest)).unwrap().unwrap();
    let pack = Area::Packs.key(Holding::decode(&index, newest).unwrap().packs()[0]);
    let len = registry.size(&pack).unwrap().unwrap();
    registry.put(&pack, vec![0; len as usize].into()).unwrap();
    assert!(matches!(
        builder.collect(&registry, 10),
        Err(Error::Corrupt { .. })
    ));
    assert_eq!(builder.whole_nights(&registry), [0, 1]);
}
