//! Programs that do not do as they are asked.

use crate::support::{World, fixtures};

const CASES: &str = "CASES=A.pass A.fail A.skip B.pass B.pass_stress";
const OF_A: &str = "A.pass=passed A.fail=failed A.skip=skipped";

#[test]
fn a_main_that_reads_its_arguments_is_still_batched() {
    let world = World::new();
    let entries = [
        ("default", "./test"),
        ("stress", "./test --gtest_filter=*stress*"),
    ];
    world.pack_entries(&format!("{CASES};HABITS=argv strict"), &entries);
    let results = world
        .results("t -R default")
        .expect(1)
        .statuses(&format!("{OF_A} B.pass=passed"));
    assert_eq!(results.json["notes"], serde_json::json!([]));
    world
        .results("t -R stress")
        .expect(0)
        .statuses("B.pass_stress=passed");
}

#[test]
fn a_filter_too_long_for_an_argument_is_cut_up_where_a_file_will_not_do() {
    for (habit, note) in [("", 0), ("argv", 1), ("strict", 1)] {
        let world = World::new();
        let variables = format!("CASES=B.fail;MANY=300;PADDING=1000;HABITS={habit}");
        world.pack_entries(&variables, &[("many", "./test --gtest_filter=Many.*")]);
        let results = world.results("t -j1").expect(0);
        assert_eq!(
            results.json["counts"],
            serde_json::json!({"passed": 300}),
            "{habit}"
        );
        assert_eq!(
            results
                .finished
                .out
                .matches("runs in smaller batches")
                .count(),
            note,
            "{habit}"
        );
    }
}

#[test]
fn what_cannot_be_batched_runs_whole_and_still_reports_each_case() {
    for (habits, reason) in [
        ("twice", "it cannot stream its results"),
        ("twice quiet", "it cannot stream its results"),
        ("unlisted", "it cannot list its cases"),
        ("unlisted quiet", "it cannot list its cases"),
        ("deaf", "it ran B.pass unasked"),
    ] {
        let world = World::new();
        world.pack_entries(
            &format!("{CASES};HABITS={habits}"),
            &[("a", "./test --gtest_filter=A.*")],
        );
        let results = world
            .results("t -j1")
            .expect(1)
            .errors(&[])
            .says(&format!("runs whole, as under ctest, since {reason}"));
        let others = if habits == "deaf" {
            "B.pass=passed B.pass_stress=passed"
        } else {
            ""
        };
        let results = results.statuses(&format!("{OF_A} {others}"));
        assert!(
            results.field("output")["A.fail"].contains("it is wrong"),
            "{habits}"
        );
        world
            .rockrun(&format!("replay {} --expect identical", results.run()))
            .expect(0);
    }
}

#[test]
fn a_list_that_differs_between_processes_is_not_relied_on() {
    let world = World::new();
    world.pack_entries(
        "CASES=A.pass;HABITS=sampled",
        &[("a", "./test --gtest_filter=A.*")],
    );
    let results = world
        .results("t -j2")
        .expect(0)
        .says("listed these, and does not run them");
    assert_eq!(results.json["counts"], serde_json::json!({"passed": 2}));

    world.write(
        "dist/test_ids.py",
        "import time, pytest
@pytest.mark.parametrize('now', [time.time_ns()])
def test_now(now): pass
def test_wrong(): assert False
def test_ruled_out(): assert False",
    );
    world.pack_with_rules("[[suite]]\nname = 'py'\nkind = 'pytest'\ncommand = ['/usr/bin/python3', '-m', 'pytest', 'test_ids.py']", &[("*ruled_out", "skip")]);
    let results = world
        .results("t -j1")
        .expect(1)
        .errors(&[])
        .says("runs whole");
    assert_eq!(
        results.json["counts"],
        serde_json::json!({"passed": 1, "failed": 1, "excluded": 1})
    );
}

#[test]
fn a_case_fails_if_a_forked_child_or_its_parent_fails_it() {
    for case in ["A.parent", "A.child"] {
        let world = World::new();
        world.pack_entries(
            &format!("CASES=A.pass {case} A.pass_2"),
            &[("all", "./test")],
        );
        let results = world
            .results("t")
            .expect(1)
            .errors(&[])
            .statuses(&format!("A.pass=passed {case}=failed A.pass_2=passed"));
        assert!(results.field("output")[case].contains("in the "));
    }
}

#[test]
fn rules_and_shards_hold_for_a_suite_that_runs_whole() {
    let world = World::new();
    world.install(&fixtures::wayward_gtest(), "dist/test");
    world.pack_with_rules(
        "[[suite]]\nname = 's'\nkind = 'gtest'\ncommand = ['./test']\n\
        env = { CASES = 'A.pass A.crash A.fail A.pass_2 A.pass_3', HABITS = 'twice' }",
        &[("A.crash", "skip"), ("A.fail", "known-failure")],
    );
    let expected =
        "A.pass=passed A.crash=excluded A.fail=known-failure A.pass_2=passed A.pass_3=passed";
    world.results("t --repeat 2").expect(0).statuses(expected);
    world
        .results("t -k pass_2")
        .expect(0)
        .statuses("A.pass_2=passed");
    for shard in ["1/2", "2/2"] {
        world
            .rockrun(&format!("t --shard {shard} --group g"))
            .expect(0);
    }
    world
        .results("merge --group g")
        .expect(0)
        .statuses(expected);
}
