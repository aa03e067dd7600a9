//! The developer's loop, and what the terminal says of a red run.

use crate::support::{World, fixtures, script_suite};

#[test]
fn a_folder_is_packed_and_only_what_failed_last_runs_again() {
    let world = World::new();
    world.install(fixtures::gtest(), "build/standin");
    world.write("build/check", "echo checking $TOKEN; grep -q mended state");
    world.write("build/state", "broken");
    world.write(
        "build/CTestTestfile.cmake",
        "add_test(check sh check)\nadd_test(fine true)\nadd_test(cases standin A.pass A.fail)",
    );
    world.rockrun("show last").expect(3).says("has none");
    let names = |line: &str, code| {
        let results = world.results(line).expect(code);
        Vec::from_iter(results.field("status").into_keys().map(String::from))
    };
    assert_eq!(names("./build", 1).len(), 4);
    world.write("build/state", "mended");
    assert_eq!(names("./build --failed last", 1), ["A.fail", "check"]);
    assert_eq!(names("./build --failed last", 1), ["A.fail"]);

    world.write("secrets", "TOKEN=hunter2hunter2");
    let verbose = world
        .rockrun("./build -k check -v --env-file secrets")
        .expect(0);
    assert!(
        verbose.err.contains("checking ***") && !verbose.err.contains("hunter2"),
        "{}",
        verbose.err
    );
    world
        .rockrun("./build --failed last")
        .expect(4)
        .says("nothing failed");
}

#[test]
fn earlier_targets_and_the_latest_run_have_names() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    let bundles = ["true", "false"].map(|script| world.pack(&script_suite("x", script)));
    let run = world.results("t~1").expect(0).run().to_owned();
    world.rockrun("show t~1").expect(0).says(&bundles[0]);
    world.rockrun("show t~2").expect(3).says("t~1");
    world.rockrun("push last").expect(0).says(&run);
    assert!(!world.path("registry/tags/last").exists());
    world.rockrun("pack --tag last").expect(0);
    world.rockrun("show last").expect(0).says(&bundles[1]);
}

#[test]
fn failures_with_one_cause_are_one_entry_without_colour_codes() {
    let world = World::new();
    let cases: Vec<String> = (0..40).map(|number| format!("A.fail_{number}")).collect();
    world.pack_gtest(
        &cases.join(" "),
        &script_suite("red", r"printf '\033[31mbad\033[0m news'; false"),
    );
    let printed = world
        .rockrun("t")
        .expect(1)
        .says("39 more with this cause")
        .says("| bad news")
        .out;
    assert_eq!(printed.matches("rockrun replay").count(), 2, "{printed}");
}

#[test]
fn diff_names_variables_and_calls_no_lucky_case_fixed() {
    let world = World::new();
    world.pack(&script_suite(
        "x",
        "test $MODE = plain -a $ROCKRUN_SEED != 1",
    ));
    let [unlucky, lucky, fused] = [(1, "plain"), (2, "plain"), (2, "fused")].map(|(seed, mode)| {
        world
            .results(&format!("t --seed {seed} --env MODE={mode}"))
            .run()
            .to_owned()
    });
    world
        .rockrun(&format!("diff {unlucky} {lucky}"))
        .says("flaky, and passed this time (1)")
        .says("0 fixed");
    world
        .rockrun(&format!("diff {fused} {lucky}"))
        .says("variables (1):\n  MODE: fused -> plain")
        .says("1 fixed");
}

#[test]
fn bisect_blames_no_bundle_for_a_flaky_case() {
    let world = World::new();
    for night in 0..3 {
        world.write("dist/version", night.to_string());
        world.pack(&script_suite(
            "x",
            "echo >> /tally/runs; test $(wc -l < /tally/runs) != 1",
        ));
    }
    world.folder("tally");
    world
        .rockrun("bisect t --mount tally:/tally:rw")
        .expect(1)
        .says("flaky: ");
}

#[test]
fn bisect_passes_over_known_failures_unless_nothing_else_fails() {
    let world = World::new();
    let night = |[old, new]: [&str; 2], rules: &[(&str, &str)]| {
        world.pack_with_rules(
            &(script_suite("old", old) + &script_suite("new", new)),
            rules,
        );
        world.rockrun("pull t").hash()
    };
    let known = [("old", "known-failure")];
    night(["true", "true"], &[]);
    let old_broke = night(["false", "true"], &known);
    let new_broke = night(["false", "false"], &known);
    world
        .rockrun("bisect t")
        .expect(0)
        .says(&format!("first bad bundle: {new_broke}"));
    world
        .rockrun("bisect t -k old")
        .expect(0)
        .says(&format!("first bad bundle: {old_broke}"));
}

#[test]
fn a_shard_has_removed_no_case_and_a_bundle_names_its_runs() {
    let world = World::new();
    world.pack_gtest("A.pass*20 A.fail", "");
    let whole = world.results("t").expect(1);
    let shard = world.results("t --shard 1/2");
    for [a, b] in [[&whole, &shard], [&shard, &whole]] {
        world
            .rockrun(&format!("diff {} {}", a.run(), b.run()))
            .says("run is only shard 1/2")
            .says("0 cases added, 0 removed");
    }
    world
        .rockrun("replay t")
        .expect(2)
        .says(&format!("\n  {}", &whole.run()[..12]));
    world.pack(&script_suite("renamed", "true"));
    world
        .rockrun(&format!("t --failed {}", whole.run()))
        .expect(4)
        .says("none of the suites that failed (g), but renamed");
}
