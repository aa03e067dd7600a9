//! `tests/format-1/wide` holds every variant of format 1, as 0.2.0 stored it. It is never made
//! again.
//!
//! Nothing here depends on the hash of a tree, bundle or run that the current binary makes.

use rockrun_bundler::Suite;
use std::fs;

use rockrun_bundler::{Alias, Base, Bundle, Module};
use rockrun_registry::{Digest, Fetcher, Silent, Store, Stored, Tree, TreeEntry, remote};
use serde_json::Value;

use crate::support::{REPOSITORY, World, servers::Proxy};

const IMAGE: &str = "127.0.0.1:36537/sample@sha256:797faac8064a406c4f03610bae0337c886380dc29f2fa92b8234913256089b9e";

/// A copy of the sample, whose registry is in use.
fn sample() -> World {
    let mut world = World::plain();
    world.shell(&format!("cp -r '{REPOSITORY}'/tests/format-1/wide/* ."));
    world.set("ROCKRUN_REGISTRY", "registry");
    world
}

/// The tags of the stored runs, and those of the stored bundles.
fn tags(world: &World) -> (Vec<String>, Vec<String>) {
    world
        .shell("ls registry/tags")
        .lines()
        .map(String::from)
        .partition(|tag| tag.starts_with("run-"))
}

fn expected_report(world: &World, run: &str) -> Value {
    serde_json::from_str(&world.read(&format!("expected/{run}.json"))).unwrap()
}

/// Each case's suite, name and status.
fn statuses(report: &Value) -> Vec<[&str; 3]> {
    let cases = report["cases"].as_array().unwrap().iter();
    let mut statuses: Vec<_> = cases
        .map(|case| ["suite", "name", "status"].map(|key| case[key].as_str().unwrap()))
        .collect();
    statuses.sort();
    statuses
}

/// Decodes an object of the sample's registry, or of the world's store.
fn get<T: Stored>(world: &World, digest: Digest) -> T {
    let store = Store::open(&world.path("store")).unwrap();
    let registry = remote::open(
        world.path("registry").to_str().unwrap(),
        &Default::default(),
    )
    .unwrap();
    Fetcher {
        remote: Some(&*registry),
        ..Fetcher::local(&store, &Silent)
    }
    .get(digest)
    .unwrap()
}

fn entries(world: &World, tree: Digest) -> Vec<TreeEntry> {
    get::<Tree>(world, tree).entries().to_vec()
}

/// Returns the stored bundle of a tag, and the one that a folder of `sources` gives now. They must
/// agree, but for their aliases and bases.
#[track_caller]
fn stored_and_packed(world: &World, tag: &str, source: &str) -> (Bundle, Bundle) {
    let packed = world.rockrun(&format!("pack sources/{source}")).hash();
    let [old, new] = [&world.read(&format!("registry/tags/{tag}"))[..64], &packed]
        .map(|hash| get::<Bundle>(world, hash.parse().unwrap()));
    assert_eq!(
        (&old.name, &old.machine, &old.variables),
        (&new.name, &new.machine, &new.variables),
        "{tag}"
    );
    assert_eq!(in_format_1(&old.suites), in_format_1(&new.suites), "{tag}");
    assert_eq!(
        (&old.policy.settings, old.policy.built_in),
        (&new.policy.settings, new.policy.built_in),
        "{tag}"
    );
    let artifacts = |bundle: &Bundle| -> Vec<_> {
        bundle
            .artifacts
            .iter()
            .map(|artifact| (artifact.name.clone(), entries(world, artifact.tree)))
            .collect()
    };
    assert_eq!(artifacts(&old), artifacts(&new), "{tag}");
    (old, new)
}

/// Leaves out what format 1 did not say of discovered tests.
fn in_format_1(suites: &[Suite]) -> Vec<Suite> {
    let mut suites = suites.to_vec();
    for entry in suites.iter_mut().flat_map(|suite| &mut suite.entries) {
        entry.tags_as_labels = None;
        entry.is_per_case &= !entry.name.is_empty();
    }
    suites
}

/// The sample's stand-in for GoogleTest reads only arguments. With these options, it also reads the
/// variables that the real one does.
fn reading_variables(world: &World) -> String {
    world.write(
        "site/sitecustomize.py",
        "import os, sys\n\
         if sys.argv[0].endswith('/gtest'):\n    \
             sys.argv += [f'--{name.lower()}={value}' for name, value in os.environ.items() if name.startswith('GTEST_')]",
    );
    format!(
        "--mount '{}:/site' --env PYTHONPATH=/site",
        world.path("site").display()
    )
}

#[test]
fn every_bundle_is_shown_as_it_was() {
    let world = sample();
    let (_, bundles) = tags(&world);
    assert_eq!(bundles.len(), 9);
    for tag in bundles {
        for (options, ending) in [("", "show"), ("--files", "files")] {
            let shown = world
                .rockrun(&format!("show {tag} {options}"))
                .expect(0)
                .out;
            assert_eq!(
                shown,
                world.read(&format!("expected/{tag}.{ending}")),
                "{tag}"
            );
        }
    }
}

#[test]
fn every_run_is_shown_and_reported_as_it_was() {
    let world = sample();
    let (runs, _) = tags(&world);
    assert_eq!(runs.len(), 21);
    for run in runs {
        let shown = world.rockrun(&format!("show {run}")).expect(0).out;
        assert_eq!(shown, world.read(&format!("expected/{run}.show")), "{run}");
        assert_eq!(
            world.results(&format!("report {run}")).expect(0).json,
            expected_report(&world, &run),
            "{run}"
        );
    }
    world.rockrun("export run-frameworks kept").expect(0);
    assert_eq!(
        world.shell("find kept -name kept.txt -exec cat {} +"),
        "seed 7\n"
    );
}

#[test]
fn suites_rules_and_trees_are_what_their_sources_give() {
    let world = sample();
    let (old, new) = stored_and_packed(&world, "frameworks", "frameworks");
    assert_eq!((old.base, old.aliases), (new.base, new.aliases));
    for night in 1..=3 {
        world.shell(&format!("sources/nights/make {night}"));
        let (old, new) = stored_and_packed(&world, &format!("night-{night}"), "nights");
        assert_eq!((old.base, old.aliases), (new.base, new.aliases));
    }

    // A build tree also appears where it was packed.
    let (old, new) = stored_and_packed(&world, "ctest", "ctest");
    let aliases = |packed_in: &str| {
        ["/sample/build", packed_in].map(|at| Alias {
            outside: at.into(),
            inside: "build".into(),
        })
    };
    assert_eq!(old.aliases, aliases("/tmp/sample/w/ctest/build"));
    let here = aliases(
        world
            .path("sources/ctest/build")
            .canonicalize()
            .unwrap()
            .to_str()
            .unwrap(),
    );
    assert!(
        new.aliases.len() == 2 && here.iter().all(|alias| new.aliases.contains(alias)),
        "{:?}",
        new.aliases
    );
    assert_eq!(old.base, new.base);
}

#[test]
fn bases_and_modules_are_what_their_sources_give() {
    let world = sample();
    let (old, new) = stored_and_packed(&world, "captured", "captured");
    let (Base::Captured(tree), Base::Captured(_)) = (old.base, new.base) else {
        panic!("a base is not captured")
    };
    let paths: Vec<String> = entries(&world, tree)
        .iter()
        .map(|entry| entry.path.to_string())
        .collect();
    assert_eq!(
        paths.join(" "),
        "bin lib lib64 sbin usr/bin/sh usr/lib/x86_64-linux-gnu/libc.so.6 usr/lib64 usr/sbin"
    );

    // The one layer of the image was the folder `root`.
    let image_env = [("FROM_IMAGE", "yes"), ("PATH", "/usr/bin")]
        .map(|(name, value)| (name.into(), value.into()));
    let table = [
        ("rootfs", "a root file system", &[][..]),
        ("image", IMAGE, &image_env),
    ];
    for (tag, origin, env) in table {
        let (old, new) = stored_and_packed(&world, tag, "image");
        let tree = old.base.tree().unwrap();
        assert_eq!(
            old.base,
            Base::Image {
                tree,
                origin: origin.into(),
                env: env.to_vec()
            }
        );
        assert_eq!(
            entries(&world, tree),
            entries(&world, new.base.tree().unwrap())
        );
        let module = fs::read(world.path("sources/image/policy.wasm")).unwrap();
        assert_eq!(get::<Module>(&world, old.policy.module).wasm, module);
    }
}

#[test]
fn old_bundles_run_as_they_did() {
    let world = sample();
    let table = [
        ("frameworks", "--no-gpu -j1 -k 'not device'", 1),
        ("ctest", "", 1),
        ("captured", "", 0),
        ("image", "", 0),
        ("nightly", "", 0),
    ];
    for (tag, options, code) in table {
        let now = world
            .results(&format!(
                "{tag} --seed 7 {options} {}",
                reading_variables(&world)
            ))
            .expect(code);
        let then = expected_report(&world, &format!("run-{tag}"));
        assert_eq!(statuses(&now.json), statuses(&then), "{tag}");
        for case in then["cases"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|_| tag != "frameworks")
        {
            let name = case["name"].as_str().unwrap();
            assert_eq!(
                now.field("output")[name],
                case["output"].as_str().unwrap_or_default(),
                "{tag} {name}"
            );
        }
    }
}

#[test]
fn old_runs_replay() {
    let world = sample();
    for line in [
        // Not `B.silent`: it prints no markers, so the output that it is given depends on timing.
        "run-frameworks -k '(fail or crash or hang or second or check) and not pytest'",
        "run-ctest",
        "run-merged",
        "run-replay",
    ] {
        world
            .rockrun(&format!("replay {line} --expect identical"))
            .expect(0);
    }
    // This one runs on the host's pytest, and newer releases of that also give a failure's line.
    let pytest = world
        .results("replay run-frameworks -k test_fails")
        .expect(1);
    assert_eq!(
        pytest.field("output")["test_sample.py::test_fails"].trim(),
        "wrong"
    );
    for line in [
        "run-captured -k 'native or python'",
        "run-patched-base -k tool",
    ] {
        world
            .rockrun(&format!("replay {line} --expect passed"))
            .expect(0);
    }
    // The bundle's own answer is 41.
    assert_eq!(
        world
            .results("replay run-patched -k check")
            .expect(0)
            .field("output")["check"],
        "the answer is 42\n"
    );
}

#[test]
fn old_shards_merge_with_each_other_and_with_a_new_one() {
    let world = sample();
    let then = expected_report(&world, "run-merged");
    // A new merge is a new object, of the old shards.
    let again = world.results("merge --group night").expect(1);
    assert_eq!(
        again
            .json
            .to_string()
            .replace(again.run(), then["run"].as_str().unwrap()),
        then.to_string()
    );

    let shard = world
        .results(&format!(
            "frameworks --suite gtest --shard 2/2 --group night -j1 {}",
            reading_variables(&world)
        ))
        .expect(0);
    let mixed = world
        .results(&format!("merge run-shard-1 {}", shard.run()))
        .expect(1);
    assert_eq!(statuses(&mixed.json), statuses(&then));
}

#[test]
fn old_deltas_apply_and_an_old_night_is_the_base_of_a_new_one() {
    let mut world = sample();
    world.shell("sources/nights/make 4");
    let night_4 = world.rockrun("pack sources/nights").hash();
    world
        .rockrun(&format!("push {night_4} --tag nightly"))
        .expect(0);

    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    let proxy = Proxy::new(&address, true, |_, response| response);
    world.switch_store("host");
    world.rockrun("pull night-1").expect(0);
    // This gives the host the built-in policy module as it is stored now, so that only files are
    // counted.
    world.rockrun("pack sources/captured").expect(0);
    // Two old deltas in a chain, and then a new one. Without them, each pull takes 16 kB of noise.
    for tag in ["night-3", "nightly"] {
        world
            .rockrun(&format!("pull {tag} --registry {}", proxy.address))
            .expect(0);
        let bytes = proxy.bytes();
        assert!(bytes < 10_000, "{tag} took {bytes} bytes");
    }
    let sums = world.shell("cd sources/nights/dist; ./sums");
    world.env.remove("ROCKRUN_REGISTRY");
    assert_eq!(
        world.results(&night_4).expect(0).field("output")["sums"],
        sums
    );
}
