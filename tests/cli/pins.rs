//! Failures that depend on randomness or on the time come back in a replay.

use std::{collections::BTreeMap, time::Duration};

use crate::support::{Results, World, fixtures::compile, gtest_suite, script_suite};

const LEVELS: [&str; 2] = ["--sandbox namespaces", "--sandbox landlock"];

fn world_that_draws(flags: &str, more: &str) -> World {
    let world = World::new();
    let program = compile(
        "tests/fixtures/draws_gtest.cc",
        &format!("-O1 -lgtest -pthread {flags}"),
    );
    world.install(&program, "dist/bin/standin");
    world.pack(&(gtest_suite("g", "") + more));
    world
}

/// What each case drew, by name.
fn draws(results: &Results) -> BTreeMap<&str, &str> {
    let mut draws = results.field("output");
    draws.retain(|_, output| output.starts_with("drew "));
    assert!(!draws.is_empty());
    draws
}

#[track_caller]
fn assert_all_differ(a: &Results, b: &Results) {
    let others = draws(b);
    for (name, drawn) in draws(a) {
        assert_ne!(drawn, others[name], "{name}");
    }
}

#[test]
fn a_hundred_failures_from_each_source_are_identical_from_an_empty_store() {
    for level in LEVELS {
        let mut world = world_that_draws("", "");
        let registry = format!("--registry '{}'", world.folder("registry").display());
        let run = world
            .results(&format!(
                "t -k 'not Timing.' --env DRAWS=100 --env ODDS=1 --publish {registry} {level}"
            ))
            .expect(1);
        let mut failures = BTreeMap::<&str, u32>::new();
        for (name, status) in run.field("status") {
            if status == "failed" {
                *failures.entry(name.split('.').next().unwrap()).or_default() += 1;
            }
        }
        assert!(
            failures.len() == 21 && failures.values().all(|&count| count >= 100),
            "{failures:?}"
        );
        // `time` must have moved on.
        std::thread::sleep(Duration::from_secs(1));
        world.switch_store("empty");
        world
            .rockrun(&format!(
                "replay {} --expect identical {registry} {level}",
                run.run()
            ))
            .expect(0);
    }
}

#[test]
fn draws_follow_the_seed_the_name_and_the_attempt_but_not_the_batch() {
    let world = world_that_draws("", "");
    let run = |options: &str| world.results(&format!("t -k random_ --env DRAWS=3 {options}"));
    let first = run("--seed 7 -j 1");
    assert_all_differ(&first, &run("--seed 8"));
    assert_all_differ(&run(""), &run(""));
    assert_eq!(
        draws(&first),
        draws(&run("--seed 7 -j 4 --sandbox landlock"))
    );
    world.write("dist/other", "another bundle");
    world.pack(&(gtest_suite("g", "") + "isolate = true\n"));
    assert_eq!(draws(&first), draws(&run("--seed 7")));
}

#[test]
fn rounds_and_retries_draw_anew_and_each_attempt_replays() {
    let world = world_that_draws("", "");
    for options in ["--repeat 3", "--retries 2"] {
        let run = world
            .results(&format!(
                "t -k random_device --env DRAWS=200 --seed 1 {options}"
            ))
            .expect(1);
        let mixed = run
            .cases()
            .iter()
            .filter_map(|case| case["attempts"].as_array())
            .filter(|attempts| {
                attempts
                    .iter()
                    .any(|attempt| attempt["verdict"] != attempts[0]["verdict"])
            });
        assert!(mixed.count() > 10, "{options}");
        world
            .rockrun(&format!("replay {} --expect identical", run.run()))
            .expect(0);
    }
}

#[test]
fn a_random_list_agrees_across_shards_and_a_random_failure_minimizes() {
    let world = world_that_draws("", "");
    for shard in ["1/2", "2/2"] {
        world
            .results(&format!(
                "t -k 'Sampled or random_fork' --env DRAWS=2 --group g --shard {shard}"
            ))
            .errors(&[]);
    }
    assert_eq!(world.results("merge --group g").cases().len(), 3);
    let run = world
        .results("t -k random_urandom --env DRAWS=100 --seed 3 -j 1")
        .expect(1);
    let statuses = run.field("status");
    let (name, _) = statuses
        .iter()
        .rfind(|(_, status)| **status == "failed")
        .unwrap();
    world
        .rockrun(&format!("replay {} -k {name} --minimize", run.run()))
        .says("fails alone");
}

#[test]
fn a_suite_can_have_real_randomness() {
    let world = world_that_draws("", "real_randomness = true\n");
    let run = || world.results("t -k random_ --env DRAWS=8 --seed 7");
    let first = run().expect(1);
    assert_all_differ(&first, &run());
    world
        .rockrun(&format!("replay {}", first.run()))
        .says("not pinned: some randomness");
}

#[test]
fn waits_last_in_a_replay_and_what_escapes_is_said() {
    let world = world_that_draws("", "isolate = true\n");
    let run = world.results("t -k Timing.").expect(1);
    assert_eq!(
        run.field("output")["Timing.Waits"]
            .matches("waited")
            .count(),
        4
    );
    let replay = |options: &str| world.results(&format!("replay {} {options}", run.run()));
    let waits = replay("-k Timing.Waits --expect identical").expect(0);
    assert_eq!(waits.cases()[0]["replay_not_pinned"], serde_json::json!([]));
    replay("-k ReadsTooOften --expect same-failure")
        .expect(0)
        .says("a case made more than are recorded");
    replay("-k TakesAnotherPath --env DETOUR=1").says("took another path");
}

#[test]
fn static_programs_and_cleared_environments_are_pinned_or_named() {
    let world = World::new();
    world.install(
        &compile("tests/fixtures/draws.c", "-static"),
        "dist/bin/fixed",
    );
    world.install(&compile("tests/fixtures/draws.c", ""), "dist/bin/linked");
    world.pack(
        &[
            script_suite("static-draws", "fixed; true"),
            script_suite("static-time", "fixed time; true"),
            script_suite("cleared-draws", "env -i \"$(command -v linked)\"; true"),
            script_suite("cleared-time", "env -i \"$(command -v linked)\" time; true"),
        ]
        .concat(),
    );
    for (level, cleared_time) in LEVELS.into_iter().zip(["identical", "same-failure"]) {
        let run = world.results(&format!("t {level}")).expect(1);
        let replay = world
            .results(&format!("replay {} {level}", run.run()))
            .says("of fixed, which is static");
        let expected = [
            ("static-draws", "identical"),
            ("static-time", "same-failure"),
            ("cleared-draws", "identical"),
            ("cleared-time", cleared_time),
        ];
        assert_eq!(replay.field("replay"), expected.into(), "{level}");
    }
}

#[test]
fn python_and_numpy_draw_by_the_case_unless_a_test_seeds_them() {
    let world = World::new();
    world.write(
        "dist/test_draws.py",
        r#"
import os, random, time, uuid
import numpy, pytest

@pytest.mark.parametrize("number", range(3))
def test_draws(number):
    print("drew", random.random(), numpy.random.rand(), numpy.random.default_rng().random(), uuid.uuid4(), os.urandom(4))
    assert False

def test_time():
    assert time.time() == time.perf_counter()

def test_seeds():
    random.seed(1)
    numpy.random.seed(1)

def test_uses_the_seeds():
    assert random.random() == random.Random(1).random()
    assert numpy.random.rand() == numpy.random.RandomState(1).rand()
"#,
    );
    world.pack("base = 'host'\n[[suite]]\nname = 'p'\nkind = 'pytest'\ncommand = ['python3', '-m', 'pytest', 'test_draws.py']\n");
    let run = world.results("t --seed 5 -j 1").expect(1);
    assert_eq!(
        run.field("status")["test_draws.py::test_uses_the_seeds"],
        "passed"
    );
    world
        .rockrun(&format!("replay {} --expect identical", run.run()))
        .expect(0);
    let alone = world.results("t --seed 5 -k 'test_draws[2]'");
    let name = "test_draws.py::test_draws[2]";
    assert_eq!(draws(&run)[name], draws(&alone)[name]);
    assert_all_differ(&alone, &world.results("t --seed 6"));
}

#[test]
fn processes_that_run_at_once_make_different_random_names() {
    let world = World::new();
    world.pack(&script_suite(
        "names",
        "cd \"$SHARED\"; mkdir $(od -An -N8 -tx8 /dev/urandom | tr -d ' '); mktemp -p .",
    ));
    world
        .rockrun(&format!("t --repeat 20 -j 4 {}", world.shared()))
        .expect(0);
    assert_eq!(world.path("shared").read_dir().unwrap().count(), 40);
}

#[test]
fn sanitized_builds_draw_and_replay_as_others_do() {
    for sanitizer in ["address", "thread"] {
        let world = world_that_draws(&format!("-fsanitize={sanitizer}"), "");
        for level in LEVELS {
            let run = world
                .results(&format!(
                    "t -k 'not Timing.' --env DRAWS=4 --seed 2 {level}"
                ))
                .expect(1)
                .errors(&[]);
            assert!(
                run.field("status")
                    .values()
                    .all(|status| ["passed", "failed"].contains(status))
            );
            world
                .rockrun(&format!("replay {} --expect identical {level}", run.run()))
                .expect(0);
        }
    }
}

#[test]
fn a_debugger_sees_the_recorded_draws_and_time() {
    let world = World::new();
    world.install(&compile("tests/fixtures/draws.c", ""), "dist/bin/linked");
    world.pack("[[suite]]\nname = 'draws'\nkind = 'command'\ncommand = ['bin/linked']\n[[suite]]\nname = 'time'\nkind = 'command'\ncommand = ['bin/linked', 'time']\n");
    let run = world.results("t").expect(1);
    for (name, output) in run.field("output") {
        world
            .rockrun(&format!(
                "replay {} -k {name} --exec 'gdb -batch -ex run --args'",
                run.run()
            ))
            .says(output);
    }
}
