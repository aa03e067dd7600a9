//! No false green, and no false red, whatever a gtest binary does.

use crate::support::{World, devices::denying, fixtures, gtest_suite};

/// With gtest's default printer, and with a listener that prints no markers.
const PRINTERS: [&str; 2] = ["", "--quiet"];

#[test]
fn each_way_of_dying_is_charged_to_its_case_and_the_rest_resume_once() {
    for printer in PRINTERS {
        let world = World::new();
        world.pack_gtest(
            &format!(
                "{printer} A.visit_1 A.segv A.visit_2 A.fail A.abort A.skip A.exit0 A.hang A.visit_3 A.DISABLED_fail"
            ),
            "",
        );
        let results = world.results(&format!("t -j1 --timeout 1s {}", world.shared())).expect(1).errors(&[]).statuses(
            "A.visit_1=passed A.segv=crashed A.visit_2=passed A.fail=failed A.abort=crashed A.skip=skipped A.exit0=crashed
             A.hang=timed-out A.visit_3=passed A.DISABLED_fail=excluded",
        );
        assert_eq!(
            ["1", "2", "3"].map(|number| world.read(&format!("shared/A.visit_{number}"))),
            [".", ".", "."]
        );
        assert_eq!(results.field("reason")["A.segv"], "SIGSEGV");
        assert_eq!(
            results.field("reason")["A.exit0"],
            "exit code 0 in the middle of the case"
        );
        assert!(
            results.field("output")["A.fail"].contains("planted"),
            "{printer}"
        );
    }
}

#[test]
fn each_case_gets_its_own_output_and_no_more() {
    let world = World::new();
    world.pack_gtest("--chatty A.say_1 A.unended A.pass B.say_2", "");
    let results = world.results("t -j1").expect(0);
    let expected = [
        ("A.pass", ""),
        ("A.say_1", "said by A.say_1\n"),
        ("A.unended", "no newline"),
        ("B.say_2", "said by B.say_2\n"),
    ];
    assert_eq!(
        (results.field("output"), results.processes().len()),
        (expected.into(), 1)
    );
}

#[test]
fn imitated_markers_change_no_verdict() {
    let cases = "A.fakeok_fail A.fakebad A.fakeaway_fail A.fakebad_skip A.fakeok_fakenext_fail A.fakeaway A.fakeok_fakenext_exit0 A.fakeok_segv A.pass_last";
    let world = World::new();
    world.pack_gtest(cases, "");
    let results = world.results("t -j1").expect(1).statuses(
        "A.fakeok_fail=failed A.fakebad=passed A.fakeaway_fail=failed A.fakebad_skip=skipped A.fakeok_fakenext_fail=failed A.fakeaway=passed
         A.fakeok_fakenext_exit0=crashed A.fakeok_segv=crashed A.pass_last=passed",
    );
    assert!(results.field("output")["A.fakeaway_fail"].contains("planted"));
    assert_eq!(results.field("output")["A.pass_last"], "");
}

#[test]
fn without_the_event_stream_markers_and_the_report_still_agree() {
    let world = World::new();
    world.install(fixtures::gtest(), "dist/bin/standin");
    // The wrapper drops the flag that tells the binary where to connect.
    world.write("dist/bin/wrapper", "#!/bin/bash\nfor word; do shift; [[ $word = --gtest_stream* ]] || set -- \"$@\" \"$word\"; done\nexec bin/standin \"$@\"");
    world.pack(
        &gtest_suite(
            "g",
            "A.say A.fakeok_fail A.skip A.fakeok_exit0 A.fakebad A.segv A.pass BadSetUp.pass",
        )
        .replace("bin/standin", "bin/wrapper"),
    );
    let results = world.results("t -j1").expect(1).statuses(
        "A.say=passed A.fakeok_fail=failed A.skip=skipped A.fakeok_exit0=crashed A.fakebad=passed A.segv=crashed A.pass=passed BadSetUp.pass=failed",
    );
    assert_eq!(results.field("output")["A.say"], "said by A.say\n");
}

#[test]
fn a_case_that_closes_the_stream_does_not_fail() {
    let world = World::new();
    world.pack_gtest("A.pass A.closefds A.fail A.say", "");
    world
        .results("t -j1")
        .expect(1)
        .errors(&[])
        .statuses("A.pass=passed A.closefds=passed A.fail=failed A.say=passed");
}

#[test]
fn set_up_and_tear_down_failures_fail_the_run() {
    let table: [(&str, i32, &str, &[&str]); 9] = [
        (
            "BadSetUp.pass A.pass",
            1,
            "BadSetUp.pass=failed A.pass=passed",
            &["BadSetUp: SetUpTestSuite failed"],
        ),
        (
            "SkipSetUp.skip A.pass",
            0,
            "SkipSetUp.skip=skipped A.pass=passed",
            &[],
        ),
        (
            "CrashSetUp.pass_1 CrashSetUp.pass_2 A.pass",
            1,
            "CrashSetUp.pass_1=crashed CrashSetUp.pass_2=crashed A.pass=passed",
            &[],
        ),
        (
            "BadTearDown.pass A.pass",
            1,
            "BadTearDown.pass=passed A.pass=passed",
            &["BadTearDown: TearDownTestSuite failed"],
        ),
        (
            "CrashTearDown.pass A.pass",
            1,
            "CrashTearDown.pass=passed A.pass=passed",
            &["SIGABRT"],
        ),
        (
            "--global=fail A.pass",
            1,
            "A.pass=failed",
            &["global set-up"],
        ),
        ("--global=skip A.pass", 4, "A.pass=skipped", &[]),
        (
            "--global=teardown A.pass A.skip",
            1,
            "A.pass=passed A.skip=skipped",
            &["global set-up or tear-down"],
        ),
        (
            "--global=exitcode A.pass",
            1,
            "A.pass=passed",
            &["exit code 7"],
        ),
    ];
    let world = World::new();
    for (printer, (arguments, code, statuses, errors)) in PRINTERS
        .into_iter()
        .flat_map(|printer| table.map(|row| (printer, row)))
    {
        println!("{printer} {arguments}");
        world.pack_gtest(&format!("{printer} {arguments}"), "");
        world
            .results("t -j1")
            .expect(code)
            .statuses(statuses)
            .errors(errors);
    }
}

#[test]
fn a_binary_that_runs_or_lists_nothing_fails_the_run() {
    let world = World::new();
    world.pack_gtest("--leave A.pass", "");
    world
        .results("t")
        .expect(1)
        .statuses("A.pass=not-run; g (whole)=passed")
        .errors(&["reported none of its cases"]);
    world.pack_gtest("A.pass --only-listed=A.ghost", "");
    world
        .results("t -j1")
        .expect(0)
        .statuses("A.pass=passed")
        .says("listed these, and does not run them: A.ghost");
    world.rockrun("t -k ghost").expect(4);
    world.pack_gtest("", "");
    world.results("t").expect(1).errors(&["lists no cases"]);
    world.pack_gtest("A.pass --gtest_filter=B.*", "");
    world
        .results("t")
        .expect(1)
        .errors(&["matches none of its cases"]);
    world.pack_gtest("A.pass --gtest_no_such_flag", "");
    world.results("t").expect(1).errors(&["lists no cases"]);

    world.shell("echo 'void f(){}' | cc -shared -xc - -o libgone.so; echo 'void f(); int main(){f();}' | cc -xc - -L. -lgone -o dist/bin/standin; rm libgone.so");
    world.pack(&format!("base = 'host'\n{}", gtest_suite("g", "")));
    world
        .results("t")
        .expect(1)
        .errors(&["exit code 127"])
        .says("libgone.so");
}

#[test]
fn inherited_and_granted_variables_drop_nothing() {
    let mut world = World::new();
    for (name, value) in [
        ("GTEST_TOTAL_SHARDS", "4"),
        ("GTEST_SHARD_INDEX", "1"),
        ("GTEST_FILTER", "none"),
        ("GTEST_FAIL_FAST", "1"),
        ("TESTBRIDGE_TEST_ONLY", "none"),
    ] {
        world.set(name, value);
    }
    world.pack_gtest("A.fail A.pass*2", "");
    for options in [
        "",
        "--env GTEST_TOTAL_SHARDS --env GTEST_SHARD_INDEX --env GTEST_FILTER --env GTEST_FAIL_FAST",
    ] {
        world
            .results(&format!("t -j1 {options}"))
            .expect(1)
            .statuses("A.fail=failed A.pass_0=passed A.pass_1=passed");
    }
}

#[test]
fn names_that_a_filter_cannot_spell_run_exactly_once() {
    let world = World::new();
    let names = [
        "A.visit-1",
        "A.visit_1",
        "A.visit:2",
        "A.visit*x",
        "A.visitYx",
        "A.visit?",
        "A.visité",
        "T<int>.visit",
    ];
    world.pack_gtest(
        &format!("{} A.twin_say A.twin_say", names.join(" ")),
        "isolate = true",
    );
    let results = world.results(&format!("t {}", world.shared())).expect(0);
    assert_eq!(results.cases().len(), names.len() + 2);
    assert_eq!(
        results.field("output")["A.twin_say #2"],
        "said by A.twin_say\n"
    );
    assert_eq!(
        names.map(|name| world.read(&format!("shared/{name}"))),
        names.map(|_| ".")
    );
}

#[test]
fn a_filter_longer_than_an_argument_and_a_long_list_work() {
    let world = World::new();
    world.pack_gtest(
        "--quiet SuiteWithAVeryLongNameIndeed.pass*30000 Z.skip Z.fail",
        "",
    );
    let results = world.results("t -j1").expect(1).errors(&[]);
    assert_eq!(
        results.json["counts"],
        serde_json::json!({"passed": 30000, "skipped": 1, "failed": 1})
    );
}

#[test]
fn death_tests_work_in_both_styles() {
    let world = World::new();
    for style in ["fast", "threadsafe"] {
        world.pack_gtest(
            &format!("--gtest_death_test_style={style} A.death_1 A.death_2 A.pass"),
            "",
        );
        world
            .results("t -j1")
            .expect(0)
            .statuses("A.death_1=passed A.death_2=passed A.pass=passed");
    }
}

#[test]
fn a_leak_at_exit_fails_the_run_even_behind_a_failure_and_is_found_by_minimize() {
    let world = World::new();
    world.install(
        &fixtures::compile(
            "tests/fixtures/standin_gtest.cc",
            "-fsanitize=address -lgtest -pthread",
        ),
        "dist/bin/standin",
    );
    world.pack(&gtest_suite("g", "A.pass*5 A.leak A.pass A.fail"));
    world
        .results("t -j1")
        .expect(1)
        .errors(&["a leak was reported at exit"]);
    let results = world
        .results("t -j1 -k 'not fail'")
        .expect(1)
        .errors(&["a leak was reported at exit"])
        .says("LeakSanitizer");
    world
        .rockrun(&format!("replay {} --minimize", results.run()))
        .expect(1)
        .says("needs 1 of the 7 cases before it")
        .says("  A.leak\n");
    world.results("t -k pass").expect(0);
    world
        .results_of(denying(world.command("t -k pass"), &[libc::SYS_unshare]))
        .expect(0)
        .says("sandbox landlock");
}

#[test]
fn a_slow_start_is_paid_once_for_each_lane_and_once_in_all_when_cases_are_known_to_be_quick() {
    let world = World::new();
    world.pack_gtest("--count-starts A.pass*200", "");
    let run = || {
        world
            .results(&format!("t -j3 {}", world.shared()))
            .expect(0)
            .processes()
            .len()
    };
    assert_eq!((run(), run()), (3, 1));
}

#[test]
fn a_huge_suite_is_selected_by_prefixes_and_its_holes_stay_out() {
    let world = World::new();
    world.pack_gtest(
        "A.pass*15000 B.pass*15000 A.pass_77_fail B.DISABLED_fail C.fail --gtest_filter=-C.*",
        "",
    );
    world
        .results("t -j2 -k 'not 77_fail'")
        .expect(0)
        .says("30000 passed, 1 excluded")
        .errors(&[]);
}
