//! Fuzzes all that rockrun reads from a registry, a policy or `-k`. Checksums are mended, so that
//! decoders are reached.

use std::{
    fs, io,
    path::Path,
    process::Command,
    sync::atomic::{AtomicU64, Ordering},
};

use rockrun_bundler::Bundle;
use rockrun_fuzz::fuzz;
use rockrun_policy::sdk::{Action, Ruling, wire};
use rockrun_record::{Expression, Record, Run};
use rockrun_registry::{Area, Digest, Fetcher, Object, Silent, Store, Tree, remote, verify_remote};
use rockrun_report::Subject;

/// A copy of the frozen registry, and an empty store.
struct Scene {
    folder: tempfile::TempDir,
    registry: Box<dyn remote::Remote>,
    store: Store,
}

impl Scene {
    fn new() -> Self {
        let (folder, frozen) = (
            tempfile::tempdir().unwrap(),
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1/registry"),
        );
        assert!(
            Command::new("cp")
                .arg("-r")
                .args([&frozen, folder.path()])
                .status()
                .unwrap()
                .success()
        );
        let registry = remote::open(
            folder.path().join("registry").to_str().unwrap(),
            &Default::default(),
        )
        .unwrap();
        Self {
            registry,
            store: Store::open(&folder.path().join("store")).unwrap(),
            folder,
        }
    }

    fn fetcher(&self) -> Fetcher<'_> {
        Fetcher {
            remote: Some(&*self.registry),
            ..Fetcher::local(&self.store, &Silent)
        }
    }

    fn nights(&self) -> Vec<Digest> {
        self.fetcher()
            .history(&"nightly".parse().unwrap())
            .unwrap()
            .iter()
            .map(|entry| entry.digest)
            .collect()
    }
}

/// Counts the bytes that are read.
#[derive(Default)]
struct Meter(AtomicU64);

impl rockrun_registry::Progress for Meter {
    fn expect(&self, _: u64) {}
    fn advance(&self, bytes: u64) {
        self.0.fetch_add(bytes, Ordering::Relaxed);
    }
}

fn unsealed(bytes: &[u8]) -> Vec<u8> {
    bytes[..bytes.len() - 32].to_vec()
}

fn sealed(bytes: &[u8]) -> Vec<u8> {
    [bytes, &Digest::of(bytes).0].concat()
}

#[test]
fn bundles_trees_and_runs() {
    let registry = Scene::new();
    let items = registry
        .registry
        .list(Area::Objects, "")
        .unwrap()
        .into_iter()
        .filter(|item| item.size < 10_000);
    let seeds: Vec<_> = items
        .map(|item| registry.registry.get(&item.key).unwrap().unwrap())
        .collect();
    fuzz(20_000, &seeds, |bytes| {
        Object::verify(Digest::of(bytes), bytes.to_vec().into()).is_ok_and(|object| {
            let tree = object.decode::<Tree>().map(|tree| tree.totals());
            let run = object
                .decode::<Run>()
                .map(|run| run.summary.counts().to_string());
            tree.is_ok() || run.is_ok() || object.decode::<Bundle>().is_ok()
        })
    });
}

#[test]
fn indexes_and_deltas() {
    for area in [Area::Indexes, Area::Deltas] {
        let scene = Scene::new();
        let (nights, home) = (scene.nights(), scene.folder.path().join("host"));
        let key = area.key(scene.fetcher().get::<Bundle>(nights[1]).unwrap().artifacts[0].tree);
        let mut usual_cost = None;
        fuzz(
            60,
            &[unsealed(&scene.registry.get(&key).unwrap().unwrap())],
            |bytes| {
                scene.registry.put(&key, sealed(bytes).into()).unwrap();
                let (store, meter) = (Store::open(&home).unwrap(), Meter::default());
                let host = Fetcher {
                    store: &store,
                    progress: &meter,
                    ..scene.fetcher()
                };
                let pulled = nights.iter().try_for_each(|&night| host.pull(night));
                assert!(
                    pulled.is_ok() || area == Area::Indexes,
                    "a bad delta must cost only bytes"
                );
                assert!(
                    pulled.is_err()
                        || rockrun_registry::verify_local(&store, nights[1], &Silent).is_ok()
                );
                fs::remove_dir_all(&home).unwrap();
                let cost = meter.0.into_inner();
                verify_remote(scene.fetcher().store, &*scene.registry, nights[1], &Silent).is_ok()
                    && cost == *usual_cost.get_or_insert(cost)
            },
        );
    }
}

#[test]
fn plans_and_journals_through_every_report() {
    let scene = Scene::new();
    let (fetcher, merged) = (scene.fetcher(), scene.fetcher().resolve("results").unwrap());
    let (run, baseline): (Run, _) = (
        fetcher.get(merged).unwrap(),
        Record::open(&fetcher, merged).unwrap(),
    );
    let folder = fetcher
        .checkout(&fetcher.get(run.parts[0]).unwrap(), &run.parts[..1])
        .unwrap();
    let file = |name: &str| fs::read(folder.join(name)).unwrap();
    for (damaged, seed) in [
        ("plan", unsealed(&file("plan"))),
        ("journal", file("journal")),
    ] {
        let (mut scene, mut inputs) = (Scene::new(), 0);
        fuzz(600, &[seed], |bytes| {
            // Each checkout reads the stamps of all cached files, so a long search must not keep
            // one store.
            inputs += 1;
            if inputs % 100 == 0 {
                scene = Scene::new();
            }
            let fetcher = scene.fetcher();
            let (part, _) = scene
                .store
                .write_tree(None, &Silent, |tree| {
                    ["journal", "log", "plan"].into_iter().try_for_each(|name| {
                        let content = match name {
                            _ if name != damaged => file(name),
                            "plan" => sealed(bytes),
                            _ => bytes.to_vec(),
                        };
                        tree.stream(
                            name.into(),
                            false,
                            content.len() as u64,
                            &mut content.as_slice(),
                        )
                    })
                })
                .unwrap();
            let open = |parts: Vec<Digest>| {
                let digest = scene
                    .store
                    .put(&Run {
                        parts,
                        ..run.clone()
                    })
                    .unwrap();
                let Ok(record) = Record::open(&fetcher, digest) else {
                    return false;
                };
                let subject = Subject {
                    since: Some(rockrun_report::Since::new(merged, &baseline, &record)),
                    ..Subject::new(Some(digest), &record)
                };
                let writers = [
                    rockrun_report::write_json,
                    rockrun_report::write_junit,
                    rockrun_report::write_html,
                    rockrun_report::write_step_summary,
                ];
                writers
                    .iter()
                    .all(|write| write(&subject, &mut io::sink()).is_ok())
            };
            open(vec![part]) & open(vec![run.parts[1], part])
        });
    }
}

#[test]
fn policy_answers() {
    let actions = [
        Action::Skip,
        Action::Retries(2),
        Action::Env {
            name: "A".into(),
            value: "b".into(),
        },
    ];
    let answer = wire::Answer {
        decisions: vec![
            Vec::new(),
            actions.map(|action| Ruling::new(action, "why")).into(),
        ],
        cases: vec![0, 1, 1],
    };
    let seeds = [Ok(answer), Err("refused".to_owned())].map(|answer| wire::encode(&answer));
    fuzz(20_000, &seeds, |bytes| {
        wire::decode::<Result<wire::Answer, String>>(bytes).is_ok()
    });
}

#[test]
fn keyword_expressions_mean_the_same_when_printed() {
    fuzz(
        20_000,
        &[
            "hipcub or rocprim",
            "not (a and \"b c\") or not not é/1",
            "((a))",
        ],
        |bytes| {
            let Ok(parsed) = String::from_utf8_lossy(bytes).parse::<Expression>() else {
                return false;
            };
            let again: Expression = parsed.to_string().parse().unwrap();
            assert!(
                ["a", "b c", "hipcub", ""]
                    .iter()
                    .all(|text| parsed.matches(&[text]) == again.matches(&[text]))
            );
            true
        },
    );
}
