//! A crash or a hang says where it was.

use crate::support::{World, fixtures::compile, gtest_suite, script_suite};

const SOURCE: &str = "tests/fixtures/crashes_gtest.cc";

fn world_that_crashes() -> World {
    let world = World::new();
    world.install(
        &compile(SOURCE, "-g -O1 -lgtest -pthread"),
        "dist/bin/standin",
    );
    world.pack(&gtest_suite("g", ""));
    world
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        rest = rest
            .split_once(part)
            .unwrap_or_else(|| panic!("no {part:?} in its place in\n{text}"))
            .1;
    }
}

#[test]
fn every_threads_stack_is_recorded_and_own_handlers_keep_working() {
    let world = world_that_crashes();
    for level in ["namespaces", "landlock"] {
        let run = world
            .results(&format!("t --timeout 2s -j 4 --sandbox {level}"))
            .expect(1)
            .errors(&[]);
        let statuses = run.field("status");
        for (name, status) in &statuses {
            let expected = match name.split_once('.').unwrap().0 {
                "Crash" => "crashed",
                "Hang" => "timed-out",
                _ => "passed",
            };
            assert_eq!(*status, expected, "{name}");
        }
        let backtraces = run.field("backtrace");
        for (name, parts) in [
            (
                "Crash.First",
                &[
                    "#0 write_nowhere() at ",
                    "crashes_gtest.cc:18",
                    "Crash_First_Test::TestBody()",
                    "main",
                ][..],
            ),
            ("Crash.Aborts", &["abort", "give_up()"]),
            ("Crash.CallsNothing", &["#0 0x0", "#1 call_nothing()"]),
            ("Crash.Overflows", &["#0 recurse()", "#1 recurse()"]),
            (
                "Crash.OverflowsInThread",
                &["#0 recurse()", "Crash_OverflowsInThread_Test"],
            ),
            (
                "Crash.BesideThread",
                &[
                    "write_nowhere()",
                    "Crash_BesideThread_Test",
                    "wait_for_ever()",
                ],
            ),
            ("Crash.ThroughOwnHandler", &["#0 write_nowhere()"]),
            ("Hang.Joins", &["Hang_Joins_Test", "wait_for_ever()"]),
            ("Hang.Spins", &["spin_for_ever()", "Hang_Spins_Test"]),
            (
                "Hang.WouldEndIfInterrupted",
                &["epoll_wait", "wait_for_event()"],
            ),
            (
                "Hang.InChild",
                &["Hang_InChild_Test", "child process 1", "wait_for_ever()"],
            ),
        ] {
            assert_in_order(backtraces[name], parts);
        }
        assert_eq!(backtraces["Sound.Dies"], "");
        assert!(
            run.field("output")
                .values()
                .all(|output| !output.contains("#0"))
        );
        world
            .rockrun(&format!(
                "replay {} --expect identical -j 4 --sandbox {level}",
                run.run()
            ))
            .expect(0);
    }
}

#[test]
fn every_report_shows_the_top_frames_and_groups_by_them() {
    let world = world_that_crashes();
    let run = world
        .results("t -k 'First or Second or Aborts or CallsNothing' --html page --junit junit --step-summary summary")
        .says("#0 write_nowhere() at ");
    for file in ["page", "junit", "summary"] {
        assert!(
            world.read(file).contains("#0 write_nowhere() at "),
            "{file}"
        );
    }
    let summary = world.read("summary");
    assert_eq!(summary.matches("<details>").count(), 3);
    assert_in_order(
        &summary,
        &[
            "2 crashed <code>write_nowhere() at ",
            "1 crashed <code>call_nothing() at ",
            "1 crashed <code>give_up() at ",
        ],
    );
    world
        .rockrun(&format!("show {} -k First", run.run()))
        .says(" main at ");
}

#[test]
fn names_come_from_a_debug_file_or_symbols_and_a_script_passes_a_crash_on() {
    let world = world_that_crashes();
    world.shell(
        "cd dist/bin; objcopy --only-keep-debug standin split.debug
         objcopy --strip-debug --add-gnu-debuglink split.debug standin split
         objcopy --strip-debug standin symbols; objcopy --strip-all standin stripped",
    );
    let names = ["split", "symbols", "stripped"];
    world.pack(
        &names
            .map(|name| script_suite(name, &format!("{name} --gtest_filter=Crash.First; true")))
            .concat(),
    );
    let run = world.results("t").expect(1);
    let backtraces = run.field("backtrace");
    assert_in_order(
        backtraces["split"],
        &["#0 write_nowhere() at ", "crashes_gtest.cc:18"],
    );
    assert_in_order(backtraces["symbols"], &["#0 write_nowhere() in symbols"]);
    assert_in_order(
        backtraces["stripped"],
        &["#0 stripped+0x", "#1 stripped+0x"],
    );
}

#[test]
fn pytest_cases_get_pythons_stacks_too() {
    let world = World::new();
    world.write(
        "dist/test_p.py",
        "import ctypes, threading, time\n\
         def read_nothing():\n    ctypes.string_at(0)\n\
         def sleep_long():\n    time.sleep(1000)\n\
         def test_crashes():\n    read_nothing()\n\
         def test_hangs():\n    thread = threading.Thread(target=sleep_long)\n    thread.start()\n    thread.join()\n\
         def test_passes():\n    pass\n",
    );
    world.pack("base = 'host'\n[[suite]]\nname = 'p'\nkind = 'pytest'\ncommand = ['python3', '-m', 'pytest', 'test_p.py']\n");
    let run = world
        .results("t --timeout 2s")
        .statuses("test_p.py::test_crashes=crashed test_p.py::test_hangs=timed-out test_p.py::test_passes=passed")
        .says("read_nothing at ");
    let backtraces = run.field("backtrace");
    assert_in_order(
        backtraces["test_p.py::test_crashes"],
        &[
            "which crashed",
            "Python thread",
            "read_nothing at ",
            "test_p.py:3",
        ],
    );
    assert_in_order(
        backtraces["test_p.py::test_hangs"],
        &["test_hangs at ", "sleep_long at "],
    );
    assert!(
        run.field("output")
            .values()
            .all(|output| !output.contains("test_p.py"))
    );
    world
        .rockrun(&format!("replay {} --expect identical", run.run()))
        .expect(0);
}
