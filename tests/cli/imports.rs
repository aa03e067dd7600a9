//! What pack makes of CTest trees as projects really write them, with real ctest as the oracle.

use std::collections::BTreeSet;

use rockrun_bundler::Bundle;
use rockrun_registry::{Fetcher, Silent, Store};

use crate::support::{World, finish, fixtures};

fn stored_bundle(world: &World, hash: &str) -> Bundle {
    let store = Store::open(&world.path("store")).unwrap();
    let fetcher = Fetcher::local(&store, &Silent);
    fetcher.get(hash.parse().unwrap()).unwrap()
}

fn wrappers(bundle: &Bundle) -> BTreeSet<&str> {
    let suites = bundle.suites.iter().filter(|suite| suite.wraps_cases);
    suites.map(|suite| suite.case_name()).collect()
}

/// The entries whose names start with `wraps` are those that shards can divide.
const WRAPPERS: &str = r#"
add_test(wraps_argument env A=1 ./test A.pass)
add_test(wraps_shell_line sh -c "cd ../bin && ./long_test A.pass")
add_test(wraps_variable sh -c [[$PROGRAM A.pass]])
set_tests_properties(wraps_variable PROPERTIES ENVIRONMENT PROGRAM=../bin/long_test)
add_test(wraps_script ./direct.sh)
add_test(wraps_script_of_script sh outer.sh)
add_test(wraps_module python3 -B driver.py)
add_test(wraps_link env ./linked A.pass)

add_test(shell_builtin sh -c "test -f direct.txt")
add_test(shell_builtin_in_script ./checks.sh)
add_test(system_program env /usr/bin/test -f direct.txt)
add_test(inspection cmp ./test ./test)
add_test(data_file sort direct.txt)
add_test(itself ./test A.pass --gtest_repeat=2)
add_test(set_up ./direct.sh)
set_tests_properties(set_up PROPERTIES FIXTURES_SETUP F)
add_test(own_shards ./direct.sh)
set_tests_properties(own_shards PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=0")
add_test(own_shards_in_command env GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=0 ./direct.sh)
add_test(judged ./direct.sh)
set_tests_properties(judged PROPERTIES PASS_REGULAR_EXPRESSION A.pass)
"#;

#[test]
fn commands_that_start_a_gtest_binary_are_marked() {
    let world = World::new();
    world.install(fixtures::gtest(), "tree/t/test");
    world.install(fixtures::gtest(), "tree/bin/long_test");
    world.shell("ln -s test tree/t/linked");
    world.write("tree/t/CTestTestfile.cmake", WRAPPERS);
    world.write(
        "tree/t/direct.sh",
        "#!/bin/sh\nexec \"$(dirname \"$0\")\"/test A.pass\n",
    );
    world.write("tree/t/direct.txt", "./test\n");
    world.write("tree/t/outer.sh", "sh ./direct.sh\n");
    world.write(
        "tree/t/checks.sh",
        "#!/bin/sh\n# This is not ./test.\ntest -f direct.txt && echo the test passed\n",
    );
    world.write("tree/t/driver.py", "import launch\n");
    world.write(
        "tree/t/launch.py",
        "import os\nos.execv(os.path.join('.', 'test'), ['x', 'A.pass'])\n",
    );
    let bundle = stored_bundle(&world, &world.rockrun("pack tree").hash());
    let expected = BTreeSet::from([
        "wraps_argument",
        "wraps_link",
        "wraps_module",
        "wraps_script",
        "wraps_script_of_script",
        "wraps_shell_line",
        "wraps_variable",
    ]);
    assert_eq!(wrappers(&bundle), expected);

    // The marked entries do start the binary, and obey GoogleTest's variables for shards.
    let mut ctest = world.program("ctest", "--test-dir tree/t -V -R ^wraps");
    ctest.env("GTEST_TOTAL_SHARDS", "3");
    ctest.env("GTEST_SHARD_INDEX", "1");
    let printed = finish(&mut ctest).expect(0).out;
    assert_eq!(printed.matches("test shard 2 of 3").count(), expected.len());
}

#[test]
fn a_wrapper_gets_what_its_binary_needs() {
    let world = World::plain();
    world.write("gpu.c", "int devices(void) { return 0; }");
    world.write(
        "main.c",
        "#include <stdio.h>\nint devices(void);\n\
         int main(void) { fputs(\"--gtest_list_tests\", stderr); return devices(); }",
    );
    world.shell(
        "mkdir -p dist/bin dist/private
         cc -shared -fPIC gpu.c -o dist/private/libamdhip64.so.6
         cc main.c -o dist/bin/gpu_test -Ldist/private -l:libamdhip64.so.6",
    );
    world.write("dist/run.sh", "#!/bin/sh\npython3 driver.py\n");
    world.write(
        "dist/driver.py",
        "import subprocess\nsubprocess.check_call('bin/gpu_test')\n",
    );
    let hash = world.pack("[[suite]]\nname = 'w'\nkind = 'command'\ncommand = ['./run.sh']");
    let suite = &stored_bundle(&world, &hash).suites[0];
    assert!(suite.wraps_cases && suite.host_userland);
    assert_eq!(suite.backends, ["hip"]);
    assert_eq!(suite.gpus, Some(1));
    world.amd(&[90402]);
    world.results("t").expect(0).statuses("w=passed");

    world.shell("rm -r dist/private");
    world
        .rockrun("pack")
        .expect(0)
        .says("w may be unable to start bin/gpu_test: its program needs libamdhip64.so.6");
}

/// The names of the tests that ctest would run with these options.
fn ctest_selects(world: &World, options: &str) -> BTreeSet<String> {
    let line = format!("--show-only=json-v1 {options}");
    let printed = finish(&mut world.program("ctest", &line)).expect(0).out;
    let json: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let tests = json["tests"].as_array().unwrap().iter();
    tests
        .map(|test| test["name"].as_str().unwrap().to_owned())
        .collect()
}

fn names(text: &str) -> BTreeSet<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

/// Installs the stand-in gtest binary, with content that no other copy has.
fn install_distinct_gtest(world: &World, path: &str) {
    world.install(fixtures::gtest(), path);
    world.shell(&format!("echo {path} >>{path}"));
}

#[test]
fn test_binaries_that_no_entry_runs_are_named() {
    let world = World::new();
    for name in ["direct", "wrapped", "forgotten", "CMakeFiles/trial"] {
        install_distinct_gtest(&world, &format!("dist/bin/{name}"));
    }
    world.install(&fixtures::system_catch2(), "dist/other/catch");
    world.shell("cp dist/bin/direct dist/bin/copy; cp /usr/bin/true dist/bin/tool");
    world.write(
        "dist/bin/CTestTestfile.cmake",
        "add_test(one ./direct A.pass)\nadd_test(two env ./wrapped B.pass)",
    );
    assert_eq!(
        ctest_selects(&world, "--test-dir dist/bin"),
        names("one two")
    );
    // The second pack takes each binary's framework from the first.
    for _ in 0..2 {
        world.rockrun("pack dist").expect(0).says(
            "no CTest entry runs these test binaries: bin/forgotten (gtest), other/catch (catch2); \
             to run one, give it a [[suite]]",
        );
    }
    world.shell("cp /usr/bin/true dist/bin/forgotten");
    world
        .rockrun("pack dist")
        .expect(0)
        .says("test binaries: other/catch (catch2);");

    world.rockrun("init dist").expect(0);
    let added = "[[suite]]\nname = 'c'\nkind = 'catch2'\ncommand = ['other/catch']";
    world.write("rockrun.toml", world.read("rockrun.toml") + added);
    let said = world.rockrun("pack").expect(0).err;
    assert!(!said.contains("no CTest entry"), "{said}");
}
