use std::{
    any::Any,
    collections::BTreeSet,
    fmt,
    fs::{self, File},
    ops::Range,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{Freed, Retention, collect_registry, collect_store};
use crate::{
    Area, Check, Digest, Error, Fetcher, Key, PushOptions, Result, Scanned, Silent, Store, Stored,
    Tag,
    codec::Format,
    push,
    remote::{FolderRegistry, Item, Remote},
    scan,
    slot::Slot,
    verify_local, verify_remote,
};

const DAY: Duration = Duration::from_secs(24 * 3600);
const ONLY_TAGS: Retention = Retention {
    count: None,
    age: None,
};

/// Stands for a bundle if it links to trees, and for a run if it links to a bundle.
pub(super) struct Root {
    pub name: String,
    pub links: Vec<Digest>,
}

crate::fields!(Root { 0: name, 1: links });

impl Stored for Root {
    const FORMAT: Format = Format(*b"root");

    fn links(&self) -> Vec<Digest> {
        self.links.clone()
    }

    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}

/// A local store and a published registry.
struct World {
    folder: tempfile::TempDir,
    store: Store,
    registry: FolderRegistry,
}

impl World {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("store")).unwrap();
        let registry = FolderRegistry::shared(folder.path().join("registry"));
        Self {
            folder,
            store,
            registry,
        }
    }

    fn offline(&self) -> Fetcher<'_> {
        Fetcher::local(&self.store, &Silent)
    }

    fn online(&self) -> Fetcher<'_> {
        Fetcher {
            remote: Some(&self.registry),
            ..self.offline()
        }
    }

    /// Stores a tree of files that each hold their own name.
    fn tree(&self, names: &[&str]) -> Digest {
        let written = self
            .store
            .write_tree(None, &Silent, |writer| -> Result<()> {
                for &name in names {
                    writer.stream(name.into(), false, name.len() as u64, &mut name.as_bytes())?;
                }
                Ok(())
            });
        written.unwrap().0
    }

    fn root(&self, name: &str, links: &[Digest]) -> Digest {
        self.store
            .put(&Root {
                name: name.into(),
                links: links.to_vec(),
            })
            .unwrap()
    }

    fn bundle(&self, name: &str) -> Digest {
        self.root(name, &[self.tree(&[name])])
    }

    fn publish(&self, root: Digest, tag: Option<&str>) -> Digest {
        let tag: Option<Tag> = tag.map(|tag| tag.parse().unwrap());
        let options = PushOptions {
            tag: tag.as_ref(),
            deltas: true,
            base: None,
            check: Check::NewTrees,
        };
        push(&self.offline(), &self.registry, root, options).unwrap();
        root
    }

    fn tag_locally(&self, root: Digest, tag: &str) {
        self.store.tag_packed(&tag.parse().unwrap(), root).unwrap();
    }

    fn check_out(&self, tree: Digest) -> PathBuf {
        let fetcher = self.online();
        fetcher
            .checkout(&fetcher.get(tree).unwrap(), &[tree])
            .unwrap()
    }

    /// Shrinks the store as far as it goes, only copies included.
    fn empty_store(&self) -> Freed {
        collect_store(&self.offline(), 0, true, false).unwrap()
    }

    fn is_whole_locally(&self, root: Digest) -> bool {
        verify_local(&self.store, root, &Silent).unwrap().absent == 0
    }

    /// Every file of the store and the registry, except for locks.
    fn files(&self) -> BTreeSet<String> {
        let found = scan(self.folder.path(), &|path| !path.ends_with(b"/locks")).unwrap();
        let files = found
            .into_iter()
            .filter(|(_, item)| matches!(item, Scanned::File(_)));
        files.map(|(path, _)| path.to_string()).collect()
    }
}

fn items(registry: &dyn Remote) -> Vec<Key> {
    let listed = Area::ALL
        .into_iter()
        .flat_map(|area| registry.list(area, "").unwrap());
    listed.map(|item| item.key).collect()
}

fn has_object(registry: &dyn Remote, digest: Digest) -> bool {
    registry.has(&Area::Objects.key(digest)).unwrap()
}

fn is_whole(registry: &dyn Remote, root: Digest) -> bool {
    let folder = tempfile::tempdir().unwrap();
    verify_remote(
        &Store::open(folder.path()).unwrap(),
        registry,
        root,
        &Silent,
    )
    .is_ok()
}

fn set_age(path: &Path, age: Duration) {
    File::open(path)
        .unwrap()
        .set_modified(SystemTime::now() - age)
        .unwrap();
}

fn set_object_age(registry: &FolderRegistry, digest: Digest, age: Duration) {
    set_age(&registry.locate(&Area::Objects.key(digest)), age);
}

/// A registry that records deletions, and fails once it has made `limit` of them.
struct Watched<'a> {
    inner: &'a FolderRegistry,
    limit: usize,
    deleted: Mutex<Vec<Key>>,
}

impl fmt::Display for Watched<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl Remote for Watched<'_> {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        self.inner.get(key)
    }

    fn get_range(&self, key: &Key, range: Range<u64>) -> Result<Bytes> {
        self.inner.get_range(key, range)
    }

    fn size(&self, key: &Key) -> Result<Option<u64>> {
        self.inner.size(key)
    }

    fn put(&self, key: &Key, bytes: Bytes) -> Result<()> {
        self.inner.put(key, bytes)
    }

    fn append(&self, key: &Key, _: &str) -> Result<()> {
        panic!("a clean-up wrote {key}")
    }

    fn list(&self, area: Area, prefix: &str) -> Result<Vec<Item>> {
        self.inner.list(area, prefix)
    }

    fn hold_alone(&self) -> Result<Box<dyn Any>> {
        self.inner.hold_alone()
    }

    fn delete(&self, key: &Key) -> Result<()> {
        let mut deleted = self.deleted.lock().unwrap();
        if deleted.len() == self.limit {
            return Err(Error::Refused("the clean-up is cut short".into()));
        }
        deleted.push(key.clone());
        self.inner.delete(key)
    }
}

#[test]
fn a_store_keeps_what_is_tagged_or_pinned() {
    let world = World::new();
    let [tagged, pinned, untagged] =
        ["tagged", "pinned", "untagged"].map(|name| world.bundle(name));
    world.tag_locally(untagged, "t");
    world.tag_locally(tagged, "t");
    let pin = world.store.pin([pinned]).unwrap();
    assert_eq!(world.empty_store().roots, [untagged]);
    assert!(is_whole(world.store.registry(), pinned));
    drop(pin);
    assert_eq!(world.empty_store().roots, [pinned]);
    assert!(is_whole(world.store.registry(), tagged));
}

#[test]
fn a_store_keeps_only_copies_unless_told_otherwise() {
    let world = World::new();
    let published = world.publish(world.bundle("published"), None);
    let only_copy = world.bundle("only copy");
    let own_registry = Fetcher {
        remote: Some(world.store.registry()),
        ..world.offline()
    };
    assert_eq!(
        collect_store(&own_registry, 0, false, false)
            .unwrap()
            .only_copies,
        2
    );

    let freed = collect_store(&world.online(), 0, false, false).unwrap();
    assert_eq!(freed.roots, [published]);
    assert_eq!(freed.only_copies, 1);
    assert!(is_whole(world.store.registry(), only_copy));
    assert_eq!(world.empty_store().left, 0);
    assert_eq!(items(world.store.registry()), []);
}

#[test]
fn a_store_drops_cached_files_first_and_then_the_least_recently_used() {
    let world = World::new();
    let old_tree = world.tree(&["old"]);
    let old = world.root("old", &[old_tree]);
    let new = world.bundle("new");
    set_object_age(world.store.registry(), old, DAY);
    let checkout = world.check_out(old_tree);
    let shrink_to = |size| collect_store(&world.offline(), size, true, false).unwrap();

    let untouched = shrink_to(u64::MAX);
    assert_eq!(untouched.bytes, 0);
    assert!(checkout.exists());
    let without_files = shrink_to(untouched.left - 1);
    assert_eq!(without_files.bytes, "old".len() as u64);
    assert!(!checkout.exists());
    assert_eq!(shrink_to(without_files.left - 1).roots, [old]);
    assert!(is_whole(world.store.registry(), new));
}

#[test]
fn a_pulled_and_tagged_bundle_keeps_its_cached_files() {
    let world = World::new();
    let bundle = world.publish(world.bundle("pulled"), None);
    world.empty_store();
    world.online().pull(bundle).unwrap();
    world.tag_locally(bundle, "t");
    assert_eq!(world.empty_store().bytes, 0);
    assert!(world.is_whole_locally(bundle));
}

#[test]
fn a_placeholder_is_removed_and_counts_for_nothing() {
    let world = World::new();
    let slot = Slot::plain((Digest::of(b"large"), 5 << 20));
    let placeholder = world.store.path().join("files").join(slot.name());
    File::create(&placeholder)
        .unwrap()
        .set_len(slot.size)
        .unwrap();
    assert_eq!(world.empty_store().bytes, 0);
    assert!(!placeholder.exists());
}

#[test]
fn a_dry_run_removes_nothing_and_reports_the_same() {
    let world = World::new();
    let tree = world.tree(&["file"]);
    world.publish(world.root("bundle", &[tree]), None);
    world.check_out(tree);
    let before = world.files();
    let local = collect_store(&world.offline(), 0, true, true).unwrap();
    let published = collect_registry(&world.offline(), &world.registry, ONLY_TAGS, true).unwrap();
    assert_eq!(world.files(), before);
    assert_eq!(world.empty_store().bytes, local.bytes);
    assert_eq!(
        collect_registry(&world.offline(), &world.registry, ONLY_TAGS, false)
            .unwrap()
            .bytes,
        published.bytes
    );
    assert_eq!(items(&world.registry), []);
}

#[test]
fn foreign_files_stay() {
    let world = World::new();
    world.publish(world.bundle("bundle"), None);
    let hash = Digest::of(b"foreign");
    let mut planted = vec![
        format!("store/objects/{hash}"),
        format!("store/files/{hash}-r0.bak"),
        format!("store/files/{hash}.partial"),
        format!("store/trees/{hash}/file"),
    ];
    for top in ["store", "registry"] {
        planted.push(format!("{top}/groups/admins"));
        for area in ["packs", "indexes", "deltas", "runs", "signatures", "tmp"] {
            planted.push(format!("{top}/{area}/{hash}"));
            planted.push(format!("{top}/{area}/notes.txt"));
        }
    }
    for name in &planted {
        let path = world.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "mine\n").unwrap();
        set_age(&path, DAY);
    }
    assert_eq!(world.empty_store().roots.len(), 1);
    assert_eq!(
        collect_registry(&world.offline(), &world.registry, ONLY_TAGS, false)
            .unwrap()
            .roots
            .len(),
        1
    );
    let files = world.files();
    for name in &planted {
        assert!(files.contains(name), "{name}");
    }
}

#[test]
fn a_damaged_object_stops_the_clean_up_of_a_registry() {
    let world = World::new();
    let bundle = world.publish(world.bundle("bundle"), Some("t"));
    fs::write(world.registry.locate(&Area::Objects.key(bundle)), "damaged").unwrap();
    let before = world.files();
    assert!(matches!(
        collect_registry(&world.offline(), &world.registry, ONLY_TAGS, false),
        Err(Error::Corrupt { .. })
    ));
    assert_eq!(world.files(), before);
}

#[test]
fn a_registry_keeps_the_newest_of_each_tag_with_their_runs() {
    let world = World::new();
    let bundles =
        ["first", "second", "third"].map(|name| world.publish(world.bundle(name), Some("t")));
    let runs = bundles.map(|bundle| world.publish(world.root("run", &[bundle]), None));
    for (count, expected) in [(Some(2), [false, true, true]), (None, [false, false, true])] {
        collect_registry(
            &world.offline(),
            &world.registry,
            Retention { count, age: None },
            false,
        )
        .unwrap();
        assert_eq!(
            bundles.map(|bundle| has_object(&world.registry, bundle)),
            expected
        );
        assert_eq!(runs.map(|run| is_whole(&world.registry, run)), expected);
    }
}

#[test]
fn a_recent_run_keeps_its_old_bundle() {
    let world = World::new();
    let [used, unused] = ["used", "unused"].map(|name| world.publish(world.bundle(name), None));
    let run = world.publish(world.root("run", &[used]), None);
    set_object_age(&world.registry, used, 2 * DAY);
    set_object_age(&world.registry, unused, 2 * DAY);
    let freed = collect_registry(
        &world.offline(),
        &world.registry,
        Retention {
            count: None,
            age: Some(DAY),
        },
        false,
    )
    .unwrap();
    assert_eq!(freed.roots, [unused]);
    assert!(is_whole(&world.registry, run));
}

#[test]
fn content_that_nothing_refers_to_stays_while_its_push_may_be_under_way() {
    let world = World::new();
    world.publish(world.tree(&["file"]), None);
    assert_eq!(
        collect_registry(&world.offline(), &world.registry, ONLY_TAGS, false)
            .unwrap()
            .bytes,
        0
    );
    for key in items(&world.registry) {
        set_age(&world.registry.locate(&key), DAY);
    }
    collect_registry(&world.offline(), &world.registry, ONLY_TAGS, false).unwrap();
    assert_eq!(items(&world.registry), []);
}

#[test]
fn what_refers_to_something_is_removed_before_it() {
    let world = World::new();
    let tree = world.tree(&["file"]);
    let bundle = world.root("bundle", &[tree]);
    let run = world.publish(world.root("run", &[bundle]), None);
    (&world.registry as &dyn Remote)
        .record(&Area::Runs.key(bundle), run)
        .unwrap();
    let pack = world.registry.list(Area::Packs, "").unwrap().remove(0).key;

    let watched = Watched {
        inner: &world.registry,
        limit: usize::MAX,
        deleted: Mutex::default(),
    };
    collect_registry(&world.offline(), &watched, ONLY_TAGS, false).unwrap();
    let expected = [
        Area::Runs.key(bundle),
        Area::Objects.key(run),
        Area::Objects.key(bundle),
        Area::Indexes.key(tree),
        Area::Objects.key(tree),
        pack,
    ];
    assert_eq!(watched.deleted.into_inner().unwrap(), expected);
}

/// Stores bundles and runs that share trees and files, and publishes, tags and checks out some.
fn random_history(world: &World, rng: &mut fastrand::Rng) -> Vec<Digest> {
    let mut roots = Vec::new();
    for number in 0..rng.usize(2..6) {
        let mut links = Vec::new();
        for _ in 0..rng.usize(1..3) {
            let count = rng.usize(1..4);
            let tree = world.tree(&rng.choose_multiple(["a", "b", "c", "d"], count));
            if rng.bool() {
                world.check_out(tree);
            }
            links.push(tree);
        }
        if rng.bool() {
            links.extend(rng.choice(&roots));
        }
        let root = world.root(&number.to_string(), &links);
        if rng.u8(..4) > 0 {
            world.publish(root, rng.choice([None, Some("x"), Some("y")]).unwrap());
        }
        if rng.u8(..4) == 0 {
            world.tag_locally(root, "t");
        }
        roots.push(root);
    }
    roots
}

fn tag_targets(registry: &dyn Remote) -> Vec<Digest> {
    let tags = registry.list(Area::Tags, "").unwrap();
    tags.iter()
        .map(|tag| registry.history(&tag.key).unwrap().last().unwrap().digest)
        .collect()
}

#[test]
fn a_root_that_stays_is_always_whole() {
    for seed in 0..25 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let world = World::new();
        let roots = random_history(&world, &mut rng);
        let local = world.store.registry();

        let even_only_copies = rng.bool();
        let freed =
            collect_store(&world.online(), rng.u64(..2_000), even_only_copies, false).unwrap();
        for &root in &roots {
            let stays = !freed.roots.contains(&root);
            assert_eq!(has_object(local, root), stays, "seed {seed}");
            assert_eq!(is_whole(local, root), stays, "seed {seed}");
            assert!(
                stays || even_only_copies || is_whole(&world.registry, root),
                "seed {seed}"
            );
        }

        // What stays in a registry is whole even if the clean-up is cut short.
        let retention = Retention {
            count: Some(rng.usize(..3)),
            age: None,
        };
        for limit in [rng.usize(..8), usize::MAX] {
            let watched = Watched {
                inner: &world.registry,
                limit,
                deleted: Mutex::default(),
            };
            let result = collect_registry(&world.offline(), &watched, retention, false);
            assert!(
                result.is_ok() || watched.deleted.into_inner().unwrap().len() == limit,
                "seed {seed}"
            );
            for &root in &roots {
                assert_eq!(
                    is_whole(&world.registry, root),
                    has_object(&world.registry, root),
                    "seed {seed}"
                );
            }
        }
        for registry in [local, &world.registry] {
            for root in tag_targets(registry) {
                assert!(is_whole(registry, root), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_tree_of_a_later_release_stops_the_clean_up() {
    let world = World::new();
    let mut bytes = crate::Object::encode(&crate::Tree::default())
        .unwrap()
        .bytes()
        .to_vec();
    crate::codec::write_field(&mut bytes, 99, Some("owners"), &true);
    let tree = Digest::of(&bytes);
    world
        .store
        .registry()
        .put(&Area::Objects.key(tree), bytes.into())
        .unwrap();
    world.root("bundle", &[tree]);
    let error = collect_store(&world.online(), 0, false, false).unwrap_err();
    assert!(matches!(error, Error::TooNew { uses, .. } if uses == "owners"));
}
