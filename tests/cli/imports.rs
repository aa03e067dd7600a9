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
add_test(wraps_cmake cmake -E env A=1 ../bin/long_test A.pass)
add_test(wraps_settings python3 -B ../bin/rtest.py)
add_test(wraps_filter env ./test A.pass --gtest_filter=A.*)

add_test(shell_builtin sh -c "test -f direct.txt")
add_test(shell_builtin_in_script ./checks.sh)
add_test(system_program env /usr/bin/test -f direct.txt)
add_test(inspection cmp ./test ./test)
add_test(data_file sort direct.txt)
add_test(settings_file sort ../bin/rtest.xml)
add_test(one_case env ./test A.pass --gtest_filter=A.pass)
add_test(itself ./test A.pass --gtest_repeat=2)
add_test(set_up ./direct.sh)
set_tests_properties(set_up PROPERTIES FIXTURES_SETUP F)
add_test(own_shards ./direct.sh)
set_tests_properties(own_shards PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=0")
add_test(own_shards_in_command env GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=0 ./direct.sh)
add_test(judged ./direct.sh)
set_tests_properties(judged PROPERTIES PASS_REGULAR_EXPRESSION A.pass)
"#;

/// As in rocBLAS, only the driver's settings name the binary.
const DRIVER_WITH_SETTINGS: &str = r#"
import os, sys, xml.etree.ElementTree as xml
here = os.path.dirname(sys.argv[0])
command = xml.parse(os.path.join(here, 'rtest.xml')).getroot().text
sys.exit(os.system(command.format(folder=here + '/')) != 0)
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
    world.write("tree/bin/rtest.py", DRIVER_WITH_SETTINGS);
    world.write("tree/bin/rtest.xml", "<run>{folder}long_test A.pass</run>");
    let bundle = stored_bundle(&world, &world.rockrun("pack tree").hash());
    let expected = BTreeSet::from([
        "wraps_argument",
        "wraps_cmake",
        "wraps_filter",
        "wraps_settings",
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
#[ignore = "needs scripts/setup --all"]
fn launchers_and_checkers_are_wrappers_on_the_hosts_userland() {
    let world = World::plain();
    world.install(fixtures::gtest(), "dist/unit_test");
    world.write(
        "dist/ranks.sh",
        "#!/bin/sh\nLAUNCH=${LAUNCH:-mpirun}\n$LAUNCH -n 2 ./unit_test A.pass\n",
    );
    world.write(
        "dist/CTestTestfile.cmake",
        "add_test(ranks mpirun -n 2 ./unit_test A.pass)
         add_test(nested env A=1 mpirun.mpich -n 2 ./unit_test A.pass)
         add_test(script ./ranks.sh)
         add_test(checked valgrind -q ./unit_test A.pass)",
    );
    let bundle = stored_bundle(&world, &world.rockrun("pack dist").hash());
    assert_eq!(wrappers(&bundle).len(), 4);
    assert!(bundle.suites.iter().all(|suite| suite.host_userland));

    // Each of the seven processes obeys GoogleTest's variables for shards.
    let mut ctest = world.program("ctest", "--test-dir dist -V");
    ctest.env("GTEST_TOTAL_SHARDS", "3");
    ctest.env("GTEST_SHARD_INDEX", "1");
    let printed = finish(&mut ctest).expect(0).out;
    assert_eq!(printed.matches("test shard 2 of 3").count(), 7);
}

#[test]
fn a_driver_on_the_hosts_userland_keeps_its_binarys_libraries() {
    let world = World::plain();
    world.write("answer.c", "int answer(void) { return 0; }");
    world.write(
        "main.c",
        "#include <stdio.h>\nint answer(void);\n\
         int main(void) { fputs(\"--gtest_list_tests\", stderr); return answer(); }",
    );
    world.shell(
        "mkdir dist outside
         cc -shared -fPIC answer.c -o outside/libanswer.so
         cc main.c -o dist/unit_test -Loutside -Wl,-rpath,$PWD/outside,--no-as-needed -lanswer -lstdc++",
    );
    world.write(
        "dist/driver.py",
        "import subprocess\nsubprocess.check_call('./unit_test')\n",
    );
    world.write(
        "dist/CTestTestfile.cmake",
        "add_test(driver python3 driver.py)",
    );
    world
        .rockrun("pack dist --tag t")
        .expect(0)
        .says("for those suites, packed libanswer.so\n")
        .says("the GPU host must have libgcc_s.so.1, libstdc++.so.6\n");
    world.shell("rm -r outside dist");
    for level in ["namespaces", "landlock"] {
        world
            .results(&format!("t --sandbox {level}"))
            .expect(0)
            .statuses("driver=passed");
    }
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

/// The names of the cases that rockrun would run with these options.
fn rockrun_selects(world: &World, options: &str) -> BTreeSet<String> {
    let printed = world.rockrun(&format!("list t {options}")).out;
    let name_of = |line: &str| line.split_once('\t').unwrap().1.to_owned();
    printed.lines().map(name_of).collect()
}

#[test]
fn a_relative_include_counts_from_the_folder_of_the_test_file() {
    let world = World::new();
    // Each file is there wherever a wrong rule would look, and declares a test that says which it is.
    for folder in ["top", "top/sub"] {
        let first =
            format!("add_test({folder}/${{CMAKE_CURRENT_LIST_FILE}} true)\ninclude(second.cmake)");
        world.write(&format!("dist/{folder}/script/first.cmake"), first);
        for file in ["second", "script/second"] {
            let second = format!("add_test({folder}/{file} true)");
            world.write(&format!("dist/{folder}/{file}.cmake"), second);
        }
    }
    world.write(
        "dist/top/CTestTestfile.cmake",
        "subdirs(sub)\ninclude(script/first.cmake)\ninclude(absent.cmake OPTIONAL)",
    );
    world.write(
        "dist/top/sub/CTestTestfile.cmake",
        "include(script/first.cmake)\ninclude(../script/second.cmake)",
    );
    world.rockrun("pack dist --tag t").expect(0);
    let expected = names(
        "top/script/first.cmake top/second top/sub/script/first.cmake top/sub/second \
         top/script/second",
    );
    assert_eq!(rockrun_selects(&world, ""), expected);
    assert_eq!(ctest_selects(&world, "--test-dir dist/top"), expected);
}

const TAGGED_PROJECT: &str = r#"
cmake_minimum_required(VERSION 3.22)
project(p CXX)
enable_testing()
find_package(Catch2 3 REQUIRED)
include(Catch)
add_library(cases OBJECT cases.cc)
target_link_libraries(cases Catch2::Catch2WithMain)
add_executable(unit)
target_link_libraries(unit cases)
catch_discover_tests(unit DISCOVERY_MODE ${MODE} ${TAGS} TEST_PREFIX "p: " PROPERTIES LABELS all)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_BINARY_DIR}/later.cmake)
file(WRITE ${CMAKE_BINARY_DIR}/later.cmake [[set_tests_properties("p: both" PROPERTIES LABELS later)]])
"#;

const TAGGED_CASES: &str = r#"
#include <catch2/catch_test_macros.hpp>
#include <cstdio>
TEST_CASE("small", "[quick]") {}
TEST_CASE("both", "[quick][gpu]") {}
TEST_CASE("large", "[full][gpu]") { std::puts("SKIP_THIS_TEST"); }
TEST_CASE("untagged") {}
TEST_CASE("hidden", "[.][quick]") {}
"#;

/// Builds the project in `build`, against Catch2 3.
fn build_tagged_project(world: &World, options: &str) {
    let prefix = fixtures::tools().join("catch2").canonicalize().unwrap();
    let prefix = prefix.display();
    // That Catch2 needs the libstdc++ that lies beside it.
    world.shell(&format!(
        "export LDFLAGS='-L{prefix}/lib -Wl,-rpath,{prefix}/lib'
         cmake -S src -B build -DCMAKE_PREFIX_PATH={prefix} {options}
         rm -f build/unit; cmake --build build"
    ));
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn catch2_tags_are_labels_where_they_are_for_ctest() {
    let world = World::plain();
    world.write("src/CMakeLists.txt", TAGGED_PROJECT);
    world.write("src/cases.cc", TAGGED_CASES);
    let selections = [
        ("", ""),
        ("-L quick", "-L quick"),
        ("-L gpu -L all", "-L gpu -L all"),
        ("-L later -L gpu", "-L later -L gpu"),
        ("-L later", "-L later"),
        ("-LE gpu", "--label-exclude gpu"),
    ];
    for mode in ["POST_BUILD", "PRE_TEST"] {
        for tags in ["ADD_TAGS_AS_LABELS", ""] {
            build_tagged_project(&world, &format!("-DMODE={mode} -DTAGS={tags}"));
            world.rockrun("pack build --tag t").expect(0);
            let under_ctest = |options: &str| -> BTreeSet<String> {
                let tests = ctest_selects(&world, &format!("--test-dir build {options}"));
                tests.iter().map(|name| name.replace("p: ", "")).collect()
            };
            for (of_ctest, of_rockrun) in selections {
                let selected = rockrun_selects(&world, of_rockrun);
                assert_eq!(selected, under_ctest(of_ctest), "{mode} {tags} {of_ctest}");
            }
            // With no tier among the labels, the tier only informs the policy.
            let tier = if tags.is_empty() { "" } else { "-L ^quick$" };
            assert_eq!(rockrun_selects(&world, "--tier quick"), under_ctest(tier));
        }
    }
}

/// Installs the project's stub as hip-tests does: in `script/`, where it works out its own paths.
const INSTALL_STUB: &str = r#"
mkdir -p dist/tests/script dist/lib; cp build/unit dist/tests
stub=$(basename build/unit-*_include.cmake)
echo "include(script/$stub)" >dist/tests/CTestTestfile.cmake
cat >dist/tests/script/$stub <<'END'
get_filename_component(THIS_FILE ${CMAKE_CURRENT_LIST_FILE} REALPATH)
get_filename_component(HERE ${THIS_FILE} DIRECTORY)
get_filename_component(EXE_PATH ${HERE}/.. REALPATH)
set(LIB_PATH ${EXE_PATH}/../lib ${EXE_PATH}/../lib/more)
END
sed -E "s|$PWD/build/||g"'
  s|(TEST_EXECUTABLE) .*|\1 ${EXE_PATH}/unit|
  s|(CTEST_FILE) .*|\1 ${HERE}/tests.cmake|
  s|include\("unit.*|include(${HERE}/tests.cmake)|
  s|(TEST_WORKING_DIR) .*|\1 ${EXE_PATH}|
  s|(TEST_DL_PATHS) .*|\1 ${LIB_PATH}|
  s|LABELS;all|SKIP_REGULAR_EXPRESSION;SKIP_THIS_TEST|' build/$stub >>dist/tests/script/$stub
rm -r build
"#;

#[test]
#[ignore = "needs scripts/setup --all"]
fn an_installed_pre_test_stub_is_read_through_a_relative_include() {
    let world = World::plain();
    world.write("src/CMakeLists.txt", TAGGED_PROJECT);
    world.write("src/cases.cc", TAGGED_CASES);
    build_tagged_project(&world, "-DMODE=PRE_TEST -DTAGS=ADD_TAGS_AS_LABELS");
    world.shell(INSTALL_STUB);
    world.write("dist/other/CTestTestfile.cmake", "add_test(other true)");
    let hash = world.rockrun("pack dist --tag t").hash();
    let bundle = stored_bundle(&world, &hash);
    let suite = bundle.suites.iter().find(|suite| !suite.is_command());
    assert_eq!(
        suite.unwrap().variable("LD_LIBRARY_PATH").unwrap(),
        "${ROCKRUN_ROOT}/tests/../lib:${ROCKRUN_ROOT}/tests/../lib/more"
    );

    let printed = world.shell("ctest --test-dir dist/tests -L gpu");
    assert!(printed.contains("out of 2") && printed.contains("p: large (Skipped)"));
    world.shell("rm -r dist");
    world
        .results("t -L gpu")
        .expect(0)
        .statuses("both=passed large=skipped");
    world
        .results("t --tier quick")
        .expect(0)
        .statuses("small=passed both=passed")
        .says("selects nothing from these components: other\n");
}
