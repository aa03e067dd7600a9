//! Catch2, pytest and plain commands.

use std::path::Path;

use crate::support::{World, fixtures, script_suite};

fn catch2(binary: &Path) -> World {
    let world = World::new();
    world.install(binary, "dist/bin/catch");
    world.pack("[[suite]]\nname = 'c'\nkind = 'catch2'\ncommand = ['bin/catch']");
    let long = "a very long name that the first version wraps when it lists its cases, since it is over eighty columns";
    for options in ["-j1", "-j4"] {
        let results = world.results(&format!("t {options} --timeout 1s -k 'not skips'")).expect(1).errors(&[]).statuses(&format!(
            "plain=passed; a, b [c] \\ \"d\" ~e <f> & é=passed; #1 starts with a hash=passed; ~tilde first=passed; ends in a star*=passed;
             ends in a star and fails=failed; {long}=passed; fails=failed; may fail=passed; should fail=failed; segv=crashed; exit0=crashed;
             hang=timed-out; last=passed"
        ));
        let output = results.field("output")["fails"];
        assert!(
            output.contains("section: inner\n")
                && output.contains("1 + 1 == 3\n  with expansion: 2 == 3")
                && output.contains("said </TestCase>"),
            "{output}"
        );
        let replayed = world
            .results(&format!(
                "replay {} -k 'segv or slow' --expect identical",
                results.run()
            ))
            .expect(0);
        assert_eq!(replayed.cases().len(), 2);
    }
    assert_eq!(
        world.rockrun("list t -L fast -k 'not odd'").out,
        "c\tplain\nc\tlast\n"
    );
    assert_eq!(world.rockrun("list t -L long").out, format!("c\t{long}\n"));
    world
        .results("t -k '\"star*\"'")
        .expect(0)
        .statuses("ends in a star*=passed;");

    // The specification in a suite's command selects as Catch2 itself does.
    for spec in [
        "[secret],plain",
        "'~[fast]' '[odd]'",
        "'*star*' '~*fails'",
        "'[.]'",
        "'exclude:[odd]'",
        "'\"may fail\",LAST'",
    ] {
        let words = [vec!["bin/catch".to_owned()], shlex::split(spec).unwrap()].concat();
        world.pack(&format!(
            "[[suite]]\nname = 'c'\nkind = 'catch2'\ncommand = {}",
            serde_json::json!(words)
        ));
        let own = world.shell(&format!(
            "dist/bin/catch --list-tests {spec} | grep -oE '^[0-9]+ matching' || true"
        ));
        assert_eq!(
            format!(
                "{} matching\n",
                world.rockrun("list t").expect(0).out.lines().count()
            ),
            own,
            "{spec}"
        );
    }
    world
}

#[test]
fn catch2_of_the_system() {
    catch2(&fixtures::system_catch2());
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn catch2_version_3() {
    let world = catch2(&fixtures::catch2_version_3());
    world.pack("[[suite]]\nname = 'c'\nkind = 'catch2'\ncommand = ['bin/catch']");
    world
        .results("t -k skips")
        .expect(4)
        .statuses("skips=skipped")
        .errors(&[]);
}

const PYTEST: &str = r#"
import os, pytest, signal, time

@pytest.fixture
def broken():
    yield
    raise RuntimeError("in tear-down")

def test_pass(capsys):
    print("captured")
    assert capsys.readouterr().out == "captured\n"
def test_says(): print("hello"); os.system("echo child")
@pytest.mark.slow
def test_fail(): assert {"a", "b", "c"} == {object()}
def test_teardown(broken): pass
def test_skip(): pytest.skip("not today")
@pytest.mark.xfail(reason="known")
def test_xfail(): assert False
@pytest.mark.xfail(strict=True)
def test_xpass(): pass
def test_segv(): os.kill(os.getpid(), signal.SIGSEGV)
def test_exit0(): os._exit(0)
def test_hang(): time.sleep(100)
class TestGroup:
    @pytest.mark.parametrize("word", {"a b", "c,d"})
    def test_ids(self, word): pass
"#;

#[test]
fn pytest_cases_are_reported_one_by_one() {
    let mut world = World::new();
    world.set("PYTEST_ADDOPTS", "-k nothing");
    world.write("dist/test_a.py", PYTEST);
    world.write("dist/sub/test_b.py", "def test_other(): pass");
    world.write(
        "dist/pytest.ini",
        "[pytest]\naddopts = -x -v\nmarkers = slow",
    );
    world.pack("[[suite]]\nname = 'p'\nkind = 'pytest'\ncommand = ['python3', '-m', 'pytest']");
    let results = world.results("t --timeout 3s --env PYTEST_ADDOPTS").expect(1).errors(&[]).statuses(
        "test_a.py::test_pass=passed; test_a.py::test_says=passed; test_a.py::test_fail=failed; test_a.py::test_teardown=failed;
         test_a.py::test_skip=skipped; test_a.py::test_xfail=skipped; test_a.py::test_xpass=failed; test_a.py::test_segv=crashed;
         test_a.py::test_exit0=crashed; test_a.py::test_hang=timed-out; test_a.py::TestGroup::test_ids[a b]=passed;
         test_a.py::TestGroup::test_ids[c,d]=passed; sub/test_b.py::test_other=passed",
    );
    assert_eq!(
        results.field("output")["test_a.py::test_says"],
        "hello\nchild\n"
    );
    assert_eq!(
        results.field("reason")["test_a.py::test_fail"],
        "test_a.py:14"
    );
    assert!(results.json["hosts"][0]["libraries"]["python3"].is_string());
    world
        .rockrun(&format!(
            "replay {} -k test_fail --expect identical",
            results.run()
        ))
        .expect(0);
    assert_eq!(
        world.rockrun("list t -L slow").out,
        "p\ttest_a.py::test_fail\n"
    );

    world.write("dist/test_c.py", "import no_such_module");
    world.pack("[[suite]]\nname = 'p'\nkind = 'pytest'\ncommand = ['python3', '-m', 'pytest']");
    world
        .results("t")
        .expect(1)
        .errors(&["cannot list its cases"])
        .says("no_such_module");
}

#[test]
fn a_command_is_one_case() {
    let world = World::new();
    let suites = [
        ("good", "echo fine"),
        ("bad", "exit 3"),
        ("killed", "kill -ABRT $$"),
        ("slow", "sleep 100"),
        ("daemon", "sleep 100 &"),
    ];
    world.pack(
        &suites
            .map(|(name, script)| script_suite(name, script))
            .concat(),
    );
    let results = world
        .results("t --timeout 1s")
        .expect(1)
        .statuses("good=passed bad=failed killed=crashed slow=timed-out daemon=passed");
    assert_eq!(
        (
            results.field("reason")["bad"],
            results.field("output")["good"]
        ),
        ("exit code 3", "fine\n")
    );
}
