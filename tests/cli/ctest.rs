//! Importing CTest's files, with real ctest as the oracle.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::support::{REPOSITORY, World, finish, fixtures};

/// What ctest makes of each test, in rockrun's words. A failure of any kind is `failed`.
fn ctest_verdicts(world: &World, folder: &str, options: &str) -> BTreeMap<String, &'static str> {
    let printed =
        finish(&mut world.program("ctest", &format!("--test-dir {folder} {options}"))).out;
    let verdict = |line: &str| {
        let (name, result) = line
            .split_once(" Test ")?
            .1
            .split_once(": ")?
            .1
            .split_once(" .")?;
        let words = [
            ("Passed", "passed"),
            ("Skipped", "skipped"),
            ("Disabled", "excluded"),
            ("Timeout", "timed-out"),
        ];
        Some((
            name.to_owned(),
            words
                .into_iter()
                .find(|(word, _)| result.contains(word))
                .map_or("failed", |(_, status)| status),
        ))
    };
    printed.lines().filter_map(verdict).collect()
}

fn random_tests(rng: &mut Rng, folder: &str) -> String {
    let mut text = String::new();
    for number in 0..10 {
        let name = format!("[=[{folder} t{number}]=]");
        let words = rng
            .choice([
                "alpha 12",
                "beta d",
                "a.b{2}",
                "two\\nlines",
                "$V",
                "$(basename \"$PWD\")",
            ])
            .unwrap();
        let ending = rng
            .choice([
                "exit 0",
                "exit 0",
                "exit 0",
                "exit 1",
                "exit 77",
                "kill -SEGV $$",
                "test \"$V\" = 'x;y:z'",
            ])
            .unwrap();
        text += &format!("add_test({name} sh -c [=[printf \"{words}\\n\"; {ending}]=])\n");
        let expression = |rng: &mut Rng| {
            rng.choice([
                "alpha",
                "^beta",
                "\\\\d",
                "a[.]b{2}",
                "two.lines",
                "lines.$",
                "[0-9]+",
                "zzz;sub",
                "(x|y):",
            ])
            .unwrap()
        };
        for _ in 0..rng.usize(..4) {
            let property = match rng.u8(..14) {
                0 => format!("WILL_FAIL {}", rng.choice(["TRUE", "off", "1"]).unwrap()),
                1 => format!("PASS_REGULAR_EXPRESSION \"{}\"", expression(rng)),
                2 => format!("FAIL_REGULAR_EXPRESSION \"{}\"", expression(rng)),
                3 => format!("SKIP_REGULAR_EXPRESSION \"{}\"", expression(rng)),
                4 => format!("SKIP_RETURN_CODE {}", rng.choice([77, 1]).unwrap()),
                5 => format!("DISABLED {}", rng.bool()),
                6 => "ENVIRONMENT \"W=1;V=x\"".into(),
                7 => format!(
                    "ENVIRONMENT_MODIFICATION \"V={}\"",
                    rng.choice([
                        "cmake_list_append:y;V=path_list_append:z",
                        "set:alpha",
                        "unset:",
                        "string_prepend:beta;V=reset:"
                    ])
                    .unwrap()
                ),
                8 => format!(
                    "REQUIRED_FILES {}",
                    rng.choice(["CTestTestfile.cmake", "absent"]).unwrap()
                ),
                9 => "WORKING_DIRECTORY sub".into(),
                10 => {
                    format!(
                        "FIXTURES_{} {folder}",
                        ["SETUP", "SETUP", "REQUIRED", "REQUIRED", "CLEANUP"][number / 2]
                    )
                }
                11 if number > 0 => format!(
                    "DEPENDS [=[{folder} t{}]=] RUN_SERIAL ON",
                    rng.usize(..number)
                ),
                _ => format!(
                    "LABELS \"{}\"",
                    rng.choice(["fast", "slow;gpu", "gfx1100"]).unwrap()
                ),
            };
            text += &format!("set_tests_properties({name} PROPERTIES {property})\n");
        }
    }
    text
}

#[test]
fn generated_test_files_give_the_verdicts_that_ctest_gives() {
    let world = World::new();
    let selections = [
        ("", ""),
        ("-L fast", "-L fast"),
        ("-L 'gfx110|slo' -L g", "-L 'gfx110|slo' -L g"),
        ("-R 't[4-7]' -E sub", "-R 't[4-7]' -E sub"),
        ("-LE gpu", "--label-exclude gpu"),
    ];
    for seed in 0..25 {
        let mut rng = Rng::with_seed(seed);
        world.write(
            "dist/top/CTestTestfile.cmake",
            random_tests(&mut rng, "top")
                + "subdirs(../sub)\nset_directory_properties(PROPERTIES LABELS fast)",
        );
        world.write(
            "dist/sub/CTestTestfile.cmake",
            random_tests(&mut rng, "sub"),
        );
        world.write("dist/CTestTestfile.cmake", "subdirs(top)");
        world.shell("rm -rf oracle; cp -r dist oracle");
        world.rockrun("pack dist --tag t").expect(0);
        let (theirs, ours) = selections[seed as usize % selections.len()];
        let results = world.results(&format!("t {ours}"));
        let simplified = |status| {
            if ["crashed", "not-run"].contains(&status) {
                "failed"
            } else {
                status
            }
        };
        let found: BTreeMap<String, &str> = results
            .field("status")
            .into_iter()
            .map(|(name, status)| (name.to_owned(), simplified(status)))
            .collect();
        assert_eq!(
            found,
            ctest_verdicts(&world, "oracle", theirs),
            "seed {seed}\n{}{}",
            world.read("dist/top/CTestTestfile.cmake"),
            world.read("dist/sub/CTestTestfile.cmake")
        );
    }
    assert!(!world.path("dist/Testing").exists());
}

/// Entries over a program with random habits: their variables, and each one's name and command.
fn random_wayward_entries(rng: &mut Rng) -> (String, Vec<(String, String)>) {
    let habit = rng
        .choice([
            "", "argv", "strict", "deaf", "twice", "unlisted", "sampled", "quiet",
        ])
        .unwrap();
    let style = rng.choice(["each case", "each suite", "script"]).unwrap();
    let mut kinds = vec!["pass", "pass", "pass", "pass", "pass", "skip", "fail"];
    if style == "each case" {
        kinds.extend(["poison", "victim", "fragile", "leak", "clash", "crash"]);
    }
    if habit != "quiet" {
        kinds.push("parent");
    }
    let cases: Vec<String> = (0..rng.usize(2..9))
        .map(|number| {
            format!(
                "{}.{}_{number}",
                ["A", "B"][number % 2],
                rng.choice(&kinds).unwrap()
            )
        })
        .collect();
    let filters = if style == "each case" {
        cases.clone()
    } else {
        vec!["A.*".into(), "B.*".into()]
    };
    let program = if style == "script" {
        "sh driver"
    } else {
        "./test"
    };
    let entries = filters.into_iter().map(|filter| {
        (
            filter.replace('*', ""),
            format!("{program} --gtest_filter={filter}"),
        )
    });
    (
        format!("CASES={};HABITS={habit}", cases.join(" ")),
        entries.collect(),
    )
}

#[test]
fn generated_misbehaviours_give_the_verdicts_that_ctest_gives() {
    let world = World::new();
    world.write("dist/driver", "./test \"$@\"");
    for seed in 0..30 {
        let mut rng = Rng::with_seed(seed);
        let (variables, entries) = random_wayward_entries(&mut rng);
        let entries: Vec<(&str, &str)> = entries
            .iter()
            .map(|(name, command)| (&**name, &**command))
            .collect();
        world.pack_entries(&variables, &entries);
        world.shell("rm -rf oracle; cp -r dist oracle");
        let theirs = ctest_verdicts(&world, "oracle", "");
        let results = world.results(&format!("t -j{}", rng.u8(1..3)));
        let statuses = results.field("status");
        let context = format!(
            "seed {seed}: {variables}\n{theirs:?}\n{statuses:?}\n{}",
            results.finished.out
        );
        let ctest_fails = theirs.values().any(|verdict| *verdict == "failed");
        assert_eq!(results.finished.code == 1, ctest_fails, "{context}");
        assert!([0, 1, 4].contains(&results.finished.code), "{context}");
        if variables.contains("deaf") {
            // Every entry runs every case, so only the whole run can be compared.
            continue;
        }
        for (entry, verdict) in &theirs {
            let is_own = |name: &str| name.starts_with(entry.as_str());
            let own: Vec<&str> = statuses
                .iter()
                .filter(|(name, _)| is_own(name))
                .map(|(_, status)| *status)
                .collect();
            let fails = own
                .iter()
                .any(|status| !["passed", "skipped"].contains(status));
            assert!(
                !own.is_empty() && fails == (*verdict == "failed"),
                "{entry} at {context}"
            );
        }
    }
}

#[test]
fn fixtures_share_files_and_are_replayed() {
    let world = World::new();
    world.write(
        "dist/CTestTestfile.cmake",
        r#"add_test(use sh -c "cat made /tmp/made; exit 1")
           add_test(make sh -c "echo one > made; echo two > /tmp/made")
           add_test(clean rm made)
           add_test(unrelated test ! -e made)
           set_tests_properties(make PROPERTIES FIXTURES_SETUP f)
           set_tests_properties(use PROPERTIES FIXTURES_REQUIRED f)
           set_tests_properties(clean PROPERTIES FIXTURES_CLEANUP f)"#,
    );
    world.rockrun("pack dist --tag t").expect(0);
    for level in ["landlock", "namespaces"] {
        world
            .results(&format!("t --sandbox {level}"))
            .expect(1)
            .statuses("use=failed make=passed clean=passed unrelated=passed");
    }
    let results = world
        .results("t -k use")
        .expect(1)
        .statuses("use=failed make=passed clean=passed");
    assert_eq!(results.field("output")["use"], "one\ntwo\n");
    world
        .rockrun(&format!(
            "replay {} --repeat 3 --expect identical",
            results.run()
        ))
        .expect(0);
    assert_eq!(world.rockrun("list t --shard 1/2").out.lines().count(), 3);
}

#[test]
fn time_limits_locks_and_resources() {
    let world = World::new();
    let exclusive = r#"[=[mkdir "$SHARED/$0" && sleep 0.2 && rmdir "$SHARED/$0"]=]"#;
    world.write(
        "dist/CTestTestfile.cmake",
        format!(
            r#"add_test(slow sleep 100)
               add_test(restarted sh -c "echo ready; sleep 100")
               add_test(warned sh -c "trap 'echo bye; exit 0' USR1; sleep 100 & wait")
               set_tests_properties(slow PROPERTIES TIMEOUT 0.3 WILL_FAIL ON)
               set_tests_properties(restarted PROPERTIES TIMEOUT 90 TIMEOUT_AFTER_MATCH "0.3;read.")
               set_tests_properties(warned PROPERTIES TIMEOUT 0.3 TIMEOUT_SIGNAL_NAME SIGUSR1)
               add_test(describe sh -c [=[echo '{{"local": [{{"widgets": [{{"id": "a", "slots": 2}}]}}]}}' > resources.json]=])
               set_tests_properties(describe PROPERTIES GENERATED_RESOURCE_SPEC_FILE ${{CMAKE_CURRENT_LIST_DIR}}/resources.json)
               foreach(n 1 2 3)
                 add_test(locked${{n}} sh -c {exclusive} lock)
                 add_test(wide${{n}} sh -c {exclusive} wide)
                 add_test(widget${{n}} sh -c [=[mkdir "$SHARED/w" && sleep 0.2 && rmdir "$SHARED/w" && env | grep ^CTEST_RES | sort]=])
                 set_tests_properties(locked${{n}} PROPERTIES RESOURCE_LOCK l)
                 set_tests_properties(wide${{n}} PROPERTIES PROCESSORS 5)
                 set_tests_properties(widget${{n}} PROPERTIES RESOURCE_GROUPS "2,widgets:1")
               endforeach()
               add_test(gpu sh -c "ls /dev/dri; echo $CTEST_RESOURCE_GROUP_1_GPUS")
               set_tests_properties(gpu PROPERTIES LABELS gpu)"#
        ),
    );
    world.rockrun("pack dist --tag t").expect(0);
    let results = world
        .results(&format!("t -j8 -E gpu {}", world.shared()))
        .expect(1);
    assert_eq!(
        (&results.json["counts"], results.field("output")["warned"]),
        (&serde_json::json!({"timed-out": 3, "passed": 10}), "bye\n")
    );
    assert!(results.field("output")["widget2"].ends_with(
        "_1=widgets\nCTEST_RESOURCE_GROUP_1_WIDGETS=id:a,slots:1\nCTEST_RESOURCE_GROUP_COUNT=2\n"
    ));

    world.amd(&[90402; 3]);
    world.write("dist/CTestTestfile.cmake", "add_test(gpu sh -c [=[ls /dev/dri; echo $CTEST_RESOURCE_GROUP_1_GPUS]=])\nset_tests_properties(gpu PROPERTIES RESOURCE_GROUPS 2,gpus:1)");
    world.rockrun("pack dist --tag t").expect(0);
    assert_eq!(
        world.results("t --exclude-gpu 0").expect(0).field("output")["gpu"],
        "renderD129\nrenderD130\nid:1,slots:1\n"
    );
}

#[test]
fn gtest_and_catch2_entries_are_opened_into_cases() {
    let world = World::new();
    world.install(fixtures::gtest(), "dist/bin/standin");
    world.install(&fixtures::system_catch2(), "dist/bin/catch");
    world.write(
        "dist/bin/hipcub/CTestTestfile.cmake",
        r#"set(cases A.visit_1 A.visit_2 B.visit_3 B.hang BadSetUp.pass)
           foreach(n 0 1 2)
             add_test(shard${n} ../standin ${cases} --gtest_filter=A.*:B.*-*hang)
             set_tests_properties(shard${n} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=3;GTEST_SHARD_INDEX=${n}")
           endforeach()
           foreach(case B.hang BadSetUp.pass)
             add_test(${case} ../standin ${cases} --gtest_filter=${case})
             set_tests_properties(${case} PROPERTIES TIMEOUT 0.5 SKIP_REGULAR_EXPRESSION [=[\[  SKIPPED \]]=] LABELS single)
           endforeach()
           add_test(judged ../standin C.fail)
           set_tests_properties(judged PROPERTIES WILL_FAIL ON)
           add_test(empty ../standin)
           add_test(tags ../catch "[fast]~[odd]")
           add_test(one ../catch "ends in a star and fails")"#,
    );
    world.rockrun("pack dist --tag t").expect(0);
    let results = world.results(&format!("t -j1 -k hipcub {}", world.shared())).expect(1).says("runs whole, as under ctest").statuses(
        "A.visit_1=passed; A.visit_2=passed; B.visit_3=passed; B.hang=timed-out; BadSetUp.pass=failed; judged=passed; empty=passed; plain=passed; last=passed;
         ends in a star and fails=failed",
    );
    assert_eq!(
        (
            world.read("shared/A.visit_2").as_str(),
            results.field("suite")["A.visit_1"]
        ),
        (".", "bin/hipcub/standin")
    );
    assert_eq!(
        world.rockrun("list t -L single -E hang").out,
        "bin/hipcub/standin\tBadSetUp.pass\n"
    );
    assert_eq!(world.rockrun("list t -R shard1").out.lines().count(), 3);
}

const PROJECT: &str = r#"
cmake_minimum_required(VERSION 3.20)
project(p CXX)
enable_testing()
find_package(GTest REQUIRED)
include(GoogleTest)
add_library(value SHARED value.cc)
foreach(mode POST_BUILD PRE_TEST)
  add_executable(t${mode} test.cc)
  target_compile_definitions(t${mode} PRIVATE MODE=${mode} DATA="${CMAKE_SOURCE_DIR}/data")
  target_link_libraries(t${mode} value GTest::gtest_main)
  gtest_discover_tests(t${mode} DISCOVERY_MODE ${mode} PROPERTIES LABELS ${mode})
endforeach()
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_SOURCE_DIR}/later.cmake)
add_test(NAME script COMMAND sh ${CMAKE_SOURCE_DIR}/check.sh $<TARGET_FILE:value>)
"#;

#[test]
fn a_build_tree_runs_after_it_is_deleted() {
    let world = World::new();
    let source = r#"#include <gtest/gtest.h>
        #include <fstream>
        int value();
        TEST(MODE, Links) { EXPECT_EQ(value(), 7); }
        TEST(MODE, ReadsData) { EXPECT_TRUE(std::ifstream(DATA).good()); }
        TEST(MODE, Env) { EXPECT_TRUE(getenv("LATER")); }
        TEST(MODE, DISABLED_Off) { FAIL(); }"#;
    let later = "set_tests_properties(PRE_TEST.Env POST_BUILD.Env PROPERTIES ENVIRONMENT LATER=1)";
    for (name, text) in [
        ("CMakeLists.txt", PROJECT),
        ("value.cc", "int value() { return 7; }"),
        ("test.cc", source),
        ("later.cmake", later),
        ("check.sh", "test -s \"$1\""),
        ("data", ""),
    ] {
        world.write(&format!("src/{name}"), text);
    }
    // A comma cannot be passed to the linker in a search path, so this project lives apart.
    let apart = tempfile::tempdir().unwrap();
    let (src, build) = (
        apart.path().join("src").display().to_string(),
        apart.path().join("build").display().to_string(),
    );
    world.shell(&format!("mv src {src}; cmake -S {src} -B {build}; cmake --build {build} -j2; find {build} -type f | sort | xargs -d'\\n' b2sum > before"));
    world
        .rockrun(&format!("pack {build}"))
        .expect(2)
        .says(&format!("needs {src}/check.sh"))
        .says(&format!("rockrun pack {build} {src}"));
    world
        .rockrun(&format!("pack {build} {src} --tag t"))
        .expect(0);
    world.shell(&format!(
        "find {build} -type f | sort | xargs -d'\\n' b2sum | cmp - before; rm -r {build} {src}"
    ));
    let results = world.results("t -j1").expect(0);
    assert_eq!(
        results.json["counts"],
        serde_json::json!({"passed": 7, "excluded": 2})
    );
    assert_eq!(
        (results.processes().len(), results.json["name"].as_str()),
        (5, Some("p"))
    );
    assert_eq!(
        world.rockrun("list t -L PRE_TEST -R Links").out,
        "build/tPRE_TEST\tPRE_TEST.Links\n"
    );
    world
        .results("t -k 'not data' --sandbox landlock")
        .expect(0);
}

#[test]
fn nothing_is_silently_empty_and_nothing_runs_unasked() {
    let world = World::new();
    let pack = |text: &str, options: &str| {
        (
            world.write("dist/CTestTestfile.cmake", text),
            world.rockrun(&format!("pack dist --tag t {options}")),
        )
            .1
    };
    let discovers = "execute_process(COMMAND echo found OUTPUT_VARIABLE name OUTPUT_STRIP_TRAILING_WHITESPACE)\nadd_test(${name} true)";
    pack(discovers, "").expect(2).says("--run-discovery");
    pack(discovers, "--run-discovery").expect(0);
    world.results("t").statuses("found=passed");
    pack("# nothing", "").expect(2).says("declares a test");
    pack("add_test(x_NOT_BUILT x_NOT_BUILT)", "")
        .expect(2)
        .says("x has not been built");
    pack("add_test(x true", "")
        .expect(2)
        .says("ctest cannot read");
    pack("add_test(x true)\nsubdirs(gone)", "")
        .expect(0)
        .says("gone has no CTestTestfile.cmake");
    let configured = "if(CTEST_CONFIGURATION_TYPE MATCHES Release)\nadd_test(x true)\nelse()\nadd_test(x NOT_AVAILABLE)\nendif()";
    pack(configured, "").expect(2).says("--config");
    pack(configured, "--config Release").expect(0);
    pack("add_test(x ./absent)\nadd_test(y python3 -c pass)", "")
        .expect(0)
        .says("x will fail")
        .says("python3 cannot be captured");
    world.results("t").expect(1).statuses("x=failed y=passed");
    pack("add_test(a true)\nadd_test(b true)\nset_tests_properties(a PROPERTIES DEPENDS b)\nset_tests_properties(b PROPERTIES DEPENDS a)", "").expect(0);
    world.rockrun("t").expect(2).says("in a cycle: a, b");
}

#[test]
fn binaries_are_found_and_init_writes_the_same_bundle() {
    let world = World::new();
    world.install(
        &fixtures::compile(
            "examples/rocm/rocscan_test.cc",
            "-s -std=c++17 -lgtest_main -lgtest -pthread",
        ),
        "dist/bin/a_test",
    );
    world.install(&fixtures::system_catch2(), "dist/libexec/b test");
    world.install("/bin/true".as_ref(), "dist/bin/tool");
    for _ in 0..2 {
        let inferred = world.rockrun("pack dist --tag t").hash();
        world.rockrun("init dist").expect(0);
        assert_eq!(
            world.rockrun("pack").hash(),
            inferred,
            "{}",
            world.read("rockrun.toml")
        );
        world.rockrun("init dist").expect(2).says("already");
        assert_eq!(
            world
                .rockrun("list t -k 'large or plain'")
                .out
                .lines()
                .count(),
            2
        );
        world.shell("rm rockrun.toml; printf 'add_test(a bin/a_test)\\nadd_test(b \"libexec/b test\")' > dist/CTestTestfile.cmake");
    }
}

#[test]
fn a_rocm_install_tree_runs_by_tier_and_architecture() {
    let world = World::new();
    world.shell(&format!("cp -r {REPOSITORY}/examples/rocm .; rm -rf rocm/build; {REPOSITORY}/examples/build \"$PWD/rocm\"; tar -C rocm/build/dist -czf therock-dist.tar.gz ."));
    world.rockrun("pack therock-dist.tar.gz --tag t").expect(0);
    let list = |options: &str| {
        world
            .rockrun(&format!("list t {options}"))
            .out
            .lines()
            .map(|line| line.rsplit(['.', '_']).next().unwrap().to_owned())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        list("--tier quick --arch gfx94X-dcgpu"),
        "FindsItsCode Scans"
    );
    assert_eq!(
        list("--tier standard --arch gfx942"),
        "FindsItsCode Scans Batched SerialRun3D objects"
    );
    assert_eq!(
        list("--tier standard --arch gfx1151"),
        "FindsItsCode Scans Batched"
    );
    assert_eq!(
        list("--tier full"),
        "FindsItsCode Scans Batched SerialRun3D Large objects"
    );
    world.results("t --tier full").expect(0);
    world.amd(&[110501]);
    assert_eq!(
        world
            .results("t --tier comprehensive")
            .expect(0)
            .cases()
            .len(),
        3
    );
    world
        .rockrun("t --tier standard --arch gfx94X")
        .expect(3)
        .says("contradicts");
}

#[test]
fn a_small_binary_that_ctest_runs_whole_is_split_only_once_it_proves_slow() {
    let world = World::new();
    world.install(fixtures::gtest(), "dist/standin");
    world.write(
        "dist/CTestTestfile.cmake",
        "add_test(quick standin A.pass*40 B.DISABLED_fail)\nadd_test(slow standin C.nap*16)\nadd_test(many standin D.pass*300)",
    );
    world.rockrun("pack dist --tag t").expect(0);
    let processes = |entry: &str| {
        world
            .results(&format!("t -j8 -R {entry}"))
            .expect(0)
            .processes()
            .len()
    };
    assert_eq!(
        [processes("quick"), processes("quick"), processes("slow")],
        [1, 1, 1]
    );
    assert!(processes("slow") > 1);
    world.shell("rm -r store/timings");
    assert!(processes("many") > 1);
}

#[test]
#[ignore = "builds GoogleTest's own tests with clang, which takes a minute"]
fn the_build_tree_of_googletest_gives_the_verdicts_that_ctest_gives() {
    let world = World::plain();
    // The targets that are cut out compile the same tests again, with other flags.
    world.shell(
        "cp -r /usr/src/googletest src
         sed -i '/cxx_library(gtest_main_no_rtti/,/GTEST_LINKED_AS_SHARED/d' src/googletest/CMakeLists.txt
         CXX=clang++ cmake -S src -B build -Dgtest_build_tests=ON -DBUILD_GMOCK=OFF
         cmake --build build -j$(nproc)",
    );
    let theirs = ctest_verdicts(&world, "build", "-j2");
    assert!(theirs.len() >= 40, "{theirs:?}");
    world.rockrun("pack build src --tag t").expect(0);
    world.shell("rm -r build src");
    // This case lets a thread go and then counts it. The thread ends while the file with the count
    // is being opened, since that call waits to be observed.
    let without_race = "-k 'not GetThreadCountTest'";
    for (entry, verdict) in theirs {
        let ours = world.rockrun(&format!("t -j8 -R '^{entry}$' {without_race}"));
        // Where every case skips itself, ctest sees only an exit code of 0.
        let passed = ours.code == 0 || (ours.code == 4 && ours.out.contains("NOTHING RAN"));
        assert_eq!(
            if passed { "passed" } else { "failed" },
            verdict,
            "{entry}: {ours:?}"
        );
    }
    assert!(
        world
            .results(&format!("t {without_race}"))
            .expect(0)
            .cases()
            .len()
            > 700
    );
}
