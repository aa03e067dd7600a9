//! A bad result is never forgotten, and no case vanishes.

use std::path::Path;

use crate::support::{World, fixtures, script_suite};

#[test]
fn an_error_beside_a_lost_gpu_stands_unless_its_cases_run_again_without_it() {
    // The first process passes its cases, loses its GPU, and fails in its tear-down.
    let script = "rm -f /host-dev/dri/renderD128";
    let options = "t -j1 --mount devices/dev:/host-dev:rw";
    let world = World::new();
    world.amd(&[90402, 90402]);
    world.pack_gtest(
        "A.shell --global=exitcode",
        &format!("gpus = 1\nenv.SCRIPT = '{script}'"),
    );
    let results = world
        .results(options)
        .expect(1)
        .statuses("A.shell=passed")
        .errors(&["exit code 7"]);
    assert_eq!(results.says("all its cases ran again").processes().len(), 2);

    let world = World::new();
    world.amd(&[90402]);
    world.pack_gtest(
        "A.shell --global=exitcode",
        &format!("gpus = 1\nenv.SCRIPT = '{script}'"),
    );
    world
        .results(options)
        .expect(3)
        .statuses("A.shell=not-run")
        .errors(&["exit code 7"]);
}

#[test]
fn each_shard_of_a_merge_keeps_its_own_tolerance() {
    for (first, second, code) in [
        ("--allow-flaky", "", 1),
        ("", "--allow-flaky", 1),
        ("--allow-flaky", "--allow-flaky", 0),
    ] {
        let world = World::new();
        world.pack_gtest("A.flaky B.flaky", "");
        world.rockrun(&format!(
            "t --group g --retries 1 --shard 1/2 {first} {}",
            world.shared()
        ));
        world.rockrun(&format!(
            "t --group g --retries 1 --shard 2/2 {second} {}",
            world.shared()
        ));
        world
            .results("merge --group g")
            .expect(code)
            .statuses("A.flaky=flaky B.flaky=flaky");
    }
}

/// Packs a set-up that writes `cases`, and an entry that registers those and waits for the set-up
/// in this way.
fn pack_with_set_up(world: &World, cases: &str, arguments: &str, waits: &str) {
    world.install(fixtures::gtest(), "dist/standin");
    world.write("dist/cases", "Old.fail\n");
    world.write("dist/new", cases.replace(' ', "\n"));
    let tests = format!(
        "add_test(make cp new cases)\nadd_test(use ./standin @cases {arguments})\nadd_test(other true)\n\
         set_tests_properties(make PROPERTIES FIXTURES_SETUP F)\nset_tests_properties(use PROPERTIES {waits})"
    );
    world.write("dist/CTestTestfile.cmake", tests);
    world.write(
        "rules.toml",
        "[[rule]]\ntests = ['*.hang']\naction = 'skip'\nreason = 'r'",
    );
    world
        .rockrun("pack dist --rules rules.toml --tag t")
        .expect(0);
}

#[test]
fn cases_are_those_that_exist_once_earlier_tests_have_run() {
    let expected =
        "make=passed other=passed A.pass=passed New.fail=failed New.pass=passed New.hang=excluded";
    for waits in ["FIXTURES_REQUIRED F", "DEPENDS make"] {
        let world = World::new();
        pack_with_set_up(
            &world,
            "New.fail New.pass New.hang",
            "A.pass --gtest_filter=*",
            waits,
        );
        let run = world
            .results("t")
            .expect(1)
            .errors(&[])
            .statuses(expected)
            .run()
            .to_owned();
        world
            .rockrun(&format!("replay {run} --expect identical"))
            .expect(0);
        let shards = ["1/2", "2/2"].map(|shard| {
            world
                .results(&format!("t --shard {shard}"))
                .run()
                .to_owned()
        });
        world
            .results(&format!("merge {} {}", shards[0], shards[1]))
            .expect(1)
            .statuses(expected);
    }
    let world = World::new();
    pack_with_set_up(
        &world,
        "New.pass",
        "--gtest_filter=New.*",
        "FIXTURES_REQUIRED F",
    );
    world
        .results("t")
        .expect(0)
        .statuses("make=passed other=passed New.pass=passed");
    pack_with_set_up(
        &world,
        "Other.pass",
        "--gtest_filter=New.*",
        "FIXTURES_REQUIRED F",
    );
    world
        .results("t")
        .expect(0)
        .statuses("make=passed other=passed")
        .says("these suites match no case");
}

#[test]
fn a_list_that_exists_only_as_text_loses_no_name() {
    let world = World::new();
    world.write("dist/cases", "Data.fail-3x3\nTwo words.pass é\n");
    world.pack_gtest("--own-report --chatty A.pass @cases", "");
    world
        .results("t")
        .expect(1)
        .errors(&[])
        .statuses("A.pass=passed; Data.fail-3x3=failed; Two words.pass é=passed");
}

#[test]
fn what_pytest_skips_while_it_collects_is_counted() {
    let world = World::new();
    world.write("dist/test_cpu.py", "def test_cpu(): pass");
    world.write(
        "dist/test_gpu.py",
        "import pytest\npytest.importorskip('no_gpu_library')\ndef test_gpu(): assert False",
    );
    let later = "import pytest, sys\nif '--collect-only' not in sys.argv: pytest.skip('gone', allow_module_level=True)\ndef test_a(): pass";
    world.write("dist/test_later.py", later);
    world.pack("[[suite]]\nname = 'p'\nkind = 'pytest'\ncommand = ['python3', '-m', 'pytest']");
    for options in ["-j1", "-j4"] {
        let results = world.results(&format!("t {options}")).expect(0).errors(&[]);
        let results = results.statuses(
            "test_cpu.py::test_cpu=passed test_gpu.py=skipped test_later.py::test_a=skipped",
        );
        assert!(results.field("reason")["test_gpu.py"].contains("no_gpu_library"));
    }
    world
        .results("t -k gpu")
        .expect(4)
        .errors(&[])
        .statuses("test_gpu.py=skipped");
}

/// Packs a build tree whose one `PRE_TEST` binary has these properties.
fn pack_discovered(world: &World, binary: &Path, discovery: &str, properties: &str) {
    world.install(binary, "src/program");
    let project = format!(
        "cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\nenable_testing()\ninclude(GoogleTest)\n\
         add_executable(t IMPORTED)\nset_target_properties(t PROPERTIES IMPORTED_LOCATION ${{CMAKE_SOURCE_DIR}}/program)\n\
         gtest_discover_tests(t DISCOVERY_MODE PRE_TEST {discovery} PROPERTIES {properties})"
    );
    world.write("src/CMakeLists.txt", project);
    world.shell("cmake -S src -B build");
    world.rockrun("pack build src --tag t").expect(0);
}

#[test]
fn the_conditions_of_a_pre_test_binary_apply_to_each_case() {
    let world = World::plain();
    for (properties, expected) in [
        (
            "SKIP_REGULAR_EXPRESSION said",
            "A.say=skipped A.fail=failed A.skip=skipped A.pass=passed",
        ),
        (
            "PASS_REGULAR_EXPRESSION said",
            "A.say=passed A.fail=failed A.skip=skipped A.pass=failed",
        ),
        (
            "FAIL_REGULAR_EXPRESSION said",
            "A.say=failed A.fail=failed A.skip=skipped A.pass=passed",
        ),
        (
            "WILL_FAIL ON",
            "A.say=failed A.fail=passed A.skip=skipped A.pass=failed",
        ),
    ] {
        pack_discovered(
            &world,
            fixtures::gtest(),
            "EXTRA_ARGS A.say A.fail A.skip A.pass",
            properties,
        );
        let results = world.results("t").expect(1).errors(&[]).statuses(expected);
        assert_eq!(results.processes().len(), 4);
    }
}

#[test]
fn a_resource_id_names_the_assigned_gpu_at_every_level() {
    let mut world = World::new();
    world.amd(&[90402, 90402, 90402]);
    world.write(
        "dist/say",
        "#!/bin/sh\necho \"${ROCR_VISIBLE_DEVICES-} $CTEST_RESOURCE_GROUP_0_GPUS\"; sleep 0.5; exit 1",
    );
    let tests = "add_test(a ./say)\nadd_test(b ./say)\nset_tests_properties(a b PROPERTIES RESOURCE_GROUPS gpus:1)";
    world.write("dist/CTestTestfile.cmake", tests);
    world.rockrun("pack dist --tag t").expect(0);
    let told = |world: &World, line: &str| {
        let results = world.results(line).expect(1);
        let mut outputs: Vec<&str> = results
            .field("output")
            .into_values()
            .map(str::trim)
            .collect();
        outputs.sort_unstable();
        (outputs.join(" | "), results.run().to_owned())
    };
    let (in_namespaces, run) = told(&world, "t -j2");
    assert_eq!(in_namespaces, "id:0,slots:1 | id:0,slots:1");
    assert_eq!(
        told(&world, "t -j2 --sandbox landlock").0,
        "0 id:0,slots:1 | 0,1,2 id:1,slots:1"
    );
    // GPU 0 is another job's.
    world.set("ROCR_VISIBLE_DEVICES", "1,2");
    let by_uuid = "1 id:GPU-000000000000ab01,slots:1 | 2 id:GPU-000000000000ab02,slots:1";
    assert_eq!(told(&world, "t -j2 --sandbox landlock").0, by_uuid);
    assert_eq!(
        told(&world, &format!("replay {run} -j2 --sandbox landlock")).0,
        by_uuid
    );
}

#[test]
fn a_replay_lists_cases_with_the_variables_of_its_run() {
    let world = World::new();
    world.pack_gtest("A.pass --if=A.fail", &script_suite("other", "true"));
    let run = world.results("t --env EXTRA=1").expect(1).run().to_owned();
    world
        .rockrun(&format!("replay {run} --expect identical"))
        .expect(0);
    world
        .rockrun(&format!("replay {run} --minimize"))
        .expect(1)
        .says("fails alone");
}
