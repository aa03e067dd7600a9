//! `tests/format-2` holds what 0.3.0 stored. It is never made again: every release must open it.

use serde_json::Value;

use crate::support::{REPOSITORY, World};

fn sample() -> World {
    let mut world = World::new();
    world.shell(&format!("cp -r '{REPOSITORY}'/tests/format-2/* ."));
    world.set("ROCKRUN_REGISTRY", "registry");
    world.set("ROCKRUN_ALLOWED_SIGNERS", "allowed_signers");
    world
}

#[test]
fn every_run_is_whole_and_is_reported_as_it_was() {
    let world = sample();
    let tags = world.shell("ls registry/tags | grep ^run-");
    assert_eq!(tags.lines().count(), 8);
    for tag in tags.lines() {
        world.rockrun(&format!("verify {tag}")).expect(0);
        let expected: Value =
            serde_json::from_str(&world.read(&format!("expected/{tag}.json"))).unwrap();
        assert_eq!(
            world.results(&format!("report {tag}")).expect(0).json,
            expected,
            "{tag}"
        );
    }
    world.rockrun("export run-red kept").expect(0);
    assert_eq!(
        world.shell("find kept -name sum.txt -exec cat {} + | uniq"),
        world.shell("cksum < sources/dist/numbers")
    );
    world
        .rockrun("merge --group night")
        .expect(1)
        .says("1 crashed, 3 failed");
}

#[test]
fn every_night_runs_and_names_its_commit() {
    let world = sample();
    for (age, code) in [(0, 1), (1, 0), (2, 0)] {
        let files = world
            .rockrun(&format!("show --files nightly~{age}"))
            .expect(0)
            .out;
        assert_eq!(files, world.read(&format!("expected/nightly-{age}.files")));
        let results = world.results(&format!("nightly~{age} -k sum")).expect(code);
        assert_eq!(
            results.json["source"]["commit"],
            (3 - age).to_string().repeat(40)
        );
    }
    world
        .rockrun("diff run-good run-red")
        .expect(0)
        .says("the failures read (1):\n  changed numbers");
}

#[test]
fn failures_replay_with_their_draws_and_patches() {
    let world = sample();
    world
        .rockrun("replay run-red -k 'sum or draws or crash' --expect identical")
        .expect(0);
    world
        .rockrun("replay run-patched -k sum --expect passed")
        .expect(0);
}
