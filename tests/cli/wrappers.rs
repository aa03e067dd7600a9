//! Commands with cases inside them.

use crate::support::{World, script_suite};

const CASES: &str = "CASES=A.pass A.fail A.skip B.draw";
const STATUSES: &str = "A.pass=passed A.fail=failed A.skip=skipped B.draw=failed";

fn driver(world: &World, variables: &str, script: &str) {
    world.write("dist/driver", format!("#!/bin/sh\n{script}"));
    world.pack_entries(variables, &[("entry", "./driver")]);
}

#[test]
fn a_script_gets_a_result_for_each_case_and_is_sharded() {
    for habits in ["", "quiet", "twice"] {
        let world = World::new();
        driver(&world, &format!("{CASES};HABITS={habits}"), "./test");
        let whole = world.results("t --seed 5").expect(1).statuses(STATUSES);
        assert!(whole.field("output")["A.fail"].contains("it is wrong"));
        assert!(!whole.field("output")["A.fail"].contains("drew"));
        world
            .rockrun(&format!("replay {} --expect identical", whole.run()))
            .expect(0);

        for shard in ["1/2", "2/2"] {
            assert_eq!(
                world
                    .results(&format!("t --seed 5 --shard {shard} --group g"))
                    .cases()
                    .len(),
                2
            );
        }
        let merged = world
            .results("merge --group g")
            .expect(1)
            .statuses(STATUSES);
        assert_eq!(
            merged.field("output")["B.draw"],
            whole.field("output")["B.draw"]
        );
    }
}

#[test]
fn a_script_s_own_verdict_stands() {
    let world = World::new();
    driver(&world, "CASES=A.pass A.fail", "! ./test");
    world
        .results("t")
        .expect(0)
        .statuses("entry=passed")
        .says("went wrong inside it: A.fail");
    driver(&world, "CASES=A.flaky", "./test || ./test");
    world
        .results(&format!("t {}", world.shared()))
        .expect(0)
        .statuses("entry=passed");
    world.shell("rm -r shared");
    driver(&world, "CASES=A.pass", "./test; echo no report; exit 1");
    world
        .results("t")
        .expect(1)
        .statuses("entry=failed A.pass=passed")
        .says("no report");
    driver(&world, "CASES=A.pass A.crash A.pass_2", "./test");
    world
        .results("t")
        .expect(1)
        .statuses("entry=failed A.pass=passed A.crash=crashed");
    driver(&world, "CASES=A.pass A.hang", "./test");
    world
        .results("t --timeout 1s")
        .expect(1)
        .statuses("entry=timed-out A.pass=passed A.hang=timed-out");
    driver(&world, "CASES=A.pass A.flaky", "./test");
    world
        .results(&format!("t --retries 1 {}", world.shared()))
        .expect(1)
        .statuses("A.pass=passed A.flaky=flaky");
}

#[test]
fn rules_apply_to_the_cases_inside_a_script() {
    let world = World::new();
    driver(&world, CASES, "./test");
    let suite = "[[suite]]\nkind = 'ctest'";
    world.pack_with_rules(suite, &[("A.fail", "known-failure"), ("B.*", "skip")]);
    world
        .results("t --fail-fast")
        .expect(0)
        .statuses("A.pass=passed A.fail=known-failure A.skip=skipped B.draw=excluded");
    world.pack_with_rules(suite, &[("entry", "known-failure")]);
    world.results("t").expect(0).statuses("entry=known-failure");
}

#[test]
fn a_case_fails_if_any_rank_fails_it() {
    let world = World::new();
    driver(
        &world,
        "CASES=A.meet A.rank A.skip",
        "PMI_RANK=0 ./test & PMI_RANK=1 ./test & wait",
    );
    let results = world
        .results(&format!("t {}", world.shared()))
        .expect(1)
        .statuses("A.meet=passed A.rank=failed A.skip=skipped");
    assert!(results.field("output")["A.rank"].contains("on the second rank"));
}

#[test]
#[ignore = "needs MPICH and valgrind"]
fn mpirun_and_valgrind_are_seen_through() {
    let world = World::new();
    world.pack_entries(
        "CASES=A.pass A.rank A.skip",
        &[("mpi", "mpirun -n 2 ./test")],
    );
    for level in ["namespaces", "landlock"] {
        world
            .results(&format!("t --sandbox {level}"))
            .expect(1)
            .statuses("A.pass=passed A.rank=failed A.skip=skipped");
    }
    world.pack_entries(
        "CASES=A.pass A.overrun",
        &[("checked", "valgrind --error-exitcode=1 ./test")],
    );
    world
        .results("t")
        .expect(1)
        .statuses("A.pass=passed A.overrun=failed")
        .says("Invalid write");
}

#[test]
fn junit_xml_gives_a_case_for_each_result() {
    let world = World::new();
    let report = r#"<?xml version="1.0"?><testsuites><testsuite>
        <testcase classname="a" name="é &amp; b" time="1.5"/>
        <testcase classname="a" name="wrong"><failure message="1 &lt; 0&#10;more">at <![CDATA[<here>]]> &amp; now</failure></testcase>
        <testcase classname="a" name="wrong"/>
        <testcase name="later"><skipped message="no GPU"/></testcase>
        </testsuite></testsuites>"#;
    world.write(
        "dist/report.xml",
        [
            format!("\u{feff}{}", report.replace('\n', "\r\n")).as_bytes(),
            b"<!-- \xff is no UTF-8 -->",
        ]
        .concat(),
    );
    for code in [0, 1] {
        world.pack(&script_suite(
            "x",
            &format!("cp report.xml \"$XML_OUTPUT_FILE\"; exit {code}"),
        ));
        let results = world
            .results("t")
            .expect(1)
            .statuses("a.é & b=passed; a.wrong=failed; later=skipped");
        assert_eq!(results.field("output")["a.wrong"], "at <here> & now");
        assert_eq!(results.cases()[0]["duration"], 1.5);
    }
    world.pack(&script_suite(
        "x",
        "head -c 150 report.xml >\"$XML_OUTPUT_FILE\"",
    ));
    world
        .results("t")
        .expect(0)
        .statuses("x=passed")
        .says("the JUnit XML of x cannot be read");
}

#[test]
#[ignore = "needs lit and Boost.Test"]
fn lit_and_boost_test_report_through_junit() {
    let world = World::new();
    world.write("dist/lit/lit.cfg", "import lit.formats\nconfig.name = 'lit'\nconfig.suffixes = ['.test']\nconfig.test_format = lit.formats.ShTest()");
    for (name, text) in [
        ("good", "RUN: true"),
        ("bad", "RUN: false"),
        ("other", "REQUIRES: gpu\nRUN: true"),
    ] {
        world.write(&format!("dist/lit/{name}.test"), format!("{text}\n"));
    }
    world.write("boost.cc", "#define BOOST_TEST_MODULE m\n#include <boost/test/unit_test.hpp>\nBOOST_AUTO_TEST_SUITE(sums)\n\
        BOOST_AUTO_TEST_CASE(right) { BOOST_TEST(1 + 1 == 2); }\nBOOST_AUTO_TEST_CASE(wrong) { BOOST_TEST(1 + 1 == 3); }\nBOOST_AUTO_TEST_SUITE_END()");
    world.shell("c++ boost.cc -o dist/boost -l:libboost_unit_test_framework.a");
    world.pack(&format!(
        "base = 'host'\n{}{}",
        script_suite("lit", "python3 /usr/lib/llvm-*/build/utils/lit/lit.py lit --xunit-xml-output \"$XML_OUTPUT_FILE\""),
        script_suite("boost", "./boost --logger=JUNIT,all,\"$XML_OUTPUT_FILE\"")
    ));
    let results = world.results("t").expect(1).statuses(
        "lit.lit.good.test=passed lit.lit.bad.test=failed lit.lit.other.test=skipped sums.right=passed sums.wrong=failed",
    );
    assert!(results.field("output")["sums.wrong"].contains("1 + 1 == 3"));
}

#[test]
fn thread_counts_default_to_a_process_s_share_of_the_cores() {
    let world = World::new();
    let cores = std::thread::available_parallelism().unwrap().get();
    let script = "echo $OMP_NUM_THREADS ${OPENBLAS_NUM_THREADS-unset}; exit 1";
    world.pack(&(script_suite("a", script) + &script_suite("b", script)));
    let shared = world.results("t -j2");
    let share = (cores / 2).max(1);
    assert_eq!(shared.field("output")["a"], format!("{share} {share}\n"));
    world
        .rockrun(&format!(
            "replay {} -k a -j1 --expect identical",
            shared.run()
        ))
        .expect(0);
    assert_eq!(
        world.results("t -j2 --suite a").field("output")["a"],
        format!("{cores} {cores}\n")
    );
    assert_eq!(
        world.results("t --env OMP_NUM_THREADS=7").field("output")["a"],
        "7 unset\n"
    );
}
