//! Cases that ctest would give a process each, and `--under`.

use crate::support::World;

/// Packs an entry for each case, as `gtest_discover_tests` writes them.
fn world_with(cases: &str) -> World {
    let world = World::new();
    let commands: Vec<(&str, String)> = cases
        .split(' ')
        .map(|case| (case, format!("./test --gtest_filter={case}")))
        .collect();
    let entries: Vec<(&str, &str)> = commands
        .iter()
        .map(|(name, command)| (*name, command.as_str()))
        .collect();
    world.pack_entries(&format!("CASES={cases}"), &entries);
    world
}

#[test]
fn a_case_that_fails_only_after_others_has_passed() {
    let world = world_with("A.poison A.victim A.fragile A.pass");
    for options in ["", "--fail-fast"] {
        let results = world
            .results(&format!("t -j1 {options}"))
            .expect(0)
            .statuses("A.poison=passed A.victim=passed A.fragile=passed A.pass=passed")
            .says("failed twice in one process after A.poison");
        assert!(
            !results.finished.err.contains("failed"),
            "{}",
            results.finished.err
        );
    }
}

#[test]
fn a_failure_that_does_not_come_back_is_flaky() {
    let world = world_with("A.pass A.flaky");
    world
        .results(&format!("t -j1 {}", world.shared()))
        .expect(1)
        .statuses("A.pass=passed A.flaky=flaky");
}

#[test]
fn a_real_failure_is_confirmed_with_the_same_draws_and_replays_alone() {
    let world = world_with("A.pass A.draw A.pass_2");
    let results = world
        .results("t -j1")
        .expect(1)
        .statuses("A.pass=passed A.draw=failed A.pass_2=passed");
    let case = &results.cases()[1];
    assert_eq!(case["attempts"][0]["superseded"], true);
    assert_eq!(case["attempts"][0]["output"], case["output"]);
    assert_eq!(results.processes()[1]["cases"], 1);
    world
        .rockrun(&format!("replay {} --expect identical", results.run()))
        .expect(0);
    world
        .results("t -j1 --retries 2")
        .expect(1)
        .statuses("A.pass=passed A.draw=failed A.pass_2=passed");
}

#[test]
fn a_bad_exit_is_narrowed_to_its_cases() {
    let world = world_with("A.pass A.leak A.fail A.pass_2 A.leak_2 A.skip");
    let results = world.results("t -j1").expect(1).errors(&[]).statuses(
        "A.pass=passed A.leak=failed A.fail=failed A.pass_2=passed A.leak_2=failed A.skip=skipped",
    );
    assert!(results.field("output")["A.leak"].contains("something was left behind"));
    world
        .rockrun(&format!("replay {} --expect identical", results.run()))
        .expect(0);

    let world = world_with("A.clash A.pass A.clash_2");
    world
        .results("t -j1")
        .expect(0)
        .says("ends badly only when these share a process");
}

#[test]
fn a_forgiven_crash_does_not_hide_a_leak_before_it() {
    let world = world_with("A.leak A.poison A.fragile");
    world
        .results("t -j1")
        .expect(1)
        .statuses("A.leak=failed A.poison=passed A.fragile=passed");
}

#[test]
fn thousands_of_failures_take_few_processes() {
    let names =
        |kind: &str| Vec::from_iter((0..1500).map(|number| format!("A.{kind}_{number}"))).join(" ");
    let pack = |cases: String| {
        let world = World::new();
        let script = format!(
            "set(cases \"{}\")\nforeach(case ${{cases}})\nadd_test(${{case}} ./test --gtest_filter=${{case}})\nendforeach()",
            cases.replace(' ', ";")
        );
        world.pack_entries("", &[("x", "true")]);
        world.write("dist/CTestTestfile.cmake", script);
        world.rockrun("pack dist --tag t").expect(0);
        world
            .results(&format!("t -j1 --env 'CASES={cases}'"))
            .expect(1)
    };
    let wrecked = pack(format!("A.wreck {}", names("victim")));
    assert_eq!(
        wrecked.json["counts"],
        serde_json::json!({"failed": 1, "passed": 1500})
    );
    assert!(wrecked.processes().len() < 20);

    let broken = pack(names("fail")).says("were not tried alone");
    assert_eq!(broken.json["counts"], serde_json::json!({"failed": 1500}));
    assert!(broken.processes().len() < 40);
}

#[test]
fn cases_that_ctest_runs_together_are_judged_together() {
    let world = World::new();
    world.pack_entries(
        "CASES=A.poison A.victim",
        &[("all", "./test --gtest_filter=A.*")],
    );
    world
        .results("t -j1")
        .expect(1)
        .statuses("A.poison=passed A.victim=failed");
}

#[test]
#[ignore = "needs valgrind"]
fn a_checker_s_finding_is_tied_to_its_case() {
    let world = World::new();
    world.pack_entries("CASES=A.pass A.overrun B.pass", &[("all", "./test")]);
    world.rockrun("t").expect(0);
    for level in ["namespaces", "landlock"] {
        let results = world
            .results(&format!("t --under 'valgrind -q' --sandbox {level}"))
            .expect(1)
            .errors(&[])
            .statuses("A.pass=passed A.overrun=failed B.pass=passed")
            .says("Invalid write of size 1");
        world
            .rockrun(&format!(
                "replay {} --sandbox {level} --expect same-failure",
                results.run()
            ))
            .expect(0);
    }
}

#[test]
fn a_finding_that_wrecks_its_process_fails_only_its_own_case() {
    let world = World::new();
    world.pack_entries(
        "CASES=A.pass A.wreck A.victim A.victim_too",
        &[("all", "./test")],
    );
    world.write("checker", "#!/bin/sh\n\"$@\" || exit 99");
    world
        .results("t -j1 --under ./checker")
        .expect(1)
        .errors(&[])
        .statuses("A.pass=passed A.wreck=failed A.victim=passed A.victim_too=passed");
}

#[test]
fn any_program_of_the_host_can_be_a_checker() {
    let world = World::new();
    world.pack_entries(
        "CASES=A.pass A.pass_odd",
        &[("all", "./test"), ("script", "true")],
    );
    world.write(
        "checker",
        "#!/bin/sh\n\"$@\" >/tmp/log; cat /tmp/log; ! grep -q odd.ran /tmp/log || exit 9",
    );
    world
        .results("t --under ./checker")
        .expect(1)
        .errors(&[])
        .statuses("A.pass=passed A.pass_odd=failed script=passed");
    world
        .rockrun("t --under \"'open\"")
        .expect(2)
        .says("its quotes do not match");
}
