//! Replay, and the tools that find a failure's cause.

use std::{io::Write, process::Stdio};

use crate::support::{REPOSITORY, ROCKRUN, World, fixtures, gtest_suite, script_suite};

fn faults() -> World {
    let world = World::new();
    world.install(
        &fixtures::compile(
            "examples/faults/faults_test.cc",
            "-g -lgtest_main -lgtest -pthread",
        ),
        "build/dist/bin/faults_test",
    );
    world.install(
        format!("{REPOSITORY}/examples/faults/rockrun.toml").as_ref(),
        "rockrun.toml",
    );
    world.rockrun("pack --tag t").expect(0);
    world
}

/// A store on another file system, with other settings of every kind.
fn elsewhere(from: &World) -> World {
    let mut world = World::under("/dev/shm".as_ref());
    for (name, value) in [
        ("TZ", "Asia/Tokyo"),
        ("LANG", "de_DE.UTF-8"),
        ("LC_ALL", "C"),
        ("PADDING", &"x".repeat(999)),
    ] {
        world.set(name, value);
    }
    world.set("ROCKRUN_REGISTRY", from.path("registry").display());
    world
}

#[test]
fn planted_faults_replay_identically_twenty_times_elsewhere() {
    let here = faults();
    let recorded = here
        .results("t -j2 --publish --registry registry")
        .expect(1);
    let there = elsewhere(&here);
    let line = format!(
        "umask 077; ulimit -Ss 262144; trap '' INT; cd /; {ROCKRUN} replay {} --repeat 20 -j5 --json - || true",
        recorded.run()
    );
    let json: serde_json::Value = serde_json::from_str(&there.shell(&line)).unwrap();
    let rounds: Vec<String> = json["cases"]
        .as_array()
        .unwrap()
        .iter()
        .map(|case| format!("{} {}", case["name"], case["replay_rounds"]))
        .collect();
    let expected = [
        r#""Seed.DrawsABadValue" {"identical":20}"#,
        r#""Address.ComparesPointers" {"identical":20}"#,
        r#""Crash.FollowsNull" {"identical":20}"#,
        r#""Clock.PrintsTheTime" {"identical":20}"#,
        r#""Host.PrintsItsState" {"same-failure":20}"#,
        r#""Late/Order.TrustsTheCache/0" {"identical":20}"#,
    ];
    assert_eq!(rounds, expected);
    there
        .rockrun(&format!(
            "replay {} -k 'not host and not many' --expect identical",
            recorded.run()
        ))
        .expect(0)
        .says("the hosts do not differ");
    there
        .rockrun(&format!(
            "replay {} -k host --expect identical",
            recorded.run()
        ))
        .expect(1)
        .says("- it is ")
        .says("+ it is ");
    let passed = there
        .results(&format!(
            "replay {} -k Many/Ordinary.Passes/61",
            recorded.run()
        ))
        .expect(0);
    assert_eq!(
        passed.field("replay"),
        [("Many/Ordinary.Passes/61", "passed")].into()
    );
}

#[test]
fn what_a_process_can_see_of_its_surroundings_is_pinned() {
    let here = World::new();
    here.shell(
        "mkdir -p dist/sub/deep; cd dist; for n in $(seq 40); do echo $n > f$n; touch sub/g$n; done; ln -s f1 link",
    );
    let script = "id; hostname; echo $$; pwd; env; ulimit -a | grep -v pending; umask; trap; touch new; ls -f . sub /usr/bin; stat -c '%n %Y %a %U' f1 link sub sub/g1 /bin/sh; ls /proc/self/fd; exit 1";
    here.pack(&script_suite("x", script));
    let recorded = here.results("t --publish --registry registry").expect(1);
    let line = format!(
        "umask 077; ulimit -Sn 256; trap '' HUP; exec 7</dev/null; {ROCKRUN} replay {} --expect identical",
        recorded.run()
    );
    elsewhere(&here).shell(&line);
}

#[test]
fn minimize_finds_one_poisoner_among_a_thousand() {
    let world = faults();
    let recorded = world.results("t").expect(1);
    let found = world
        .rockrun(&format!(
            "replay {} -k TrustsTheCache --minimize",
            recorded.run()
        ))
        .expect(1)
        .says(" (13 processes):\n  Many/Ordinary.Passes/613\nrun ");
    let shrunk = world
        .results(&format!(
            "replay {}",
            found.out.trim().rsplit(' ').next().unwrap()
        ))
        .expect(1);
    assert_eq!(shrunk.processes()[0]["cases"], 2);
    world
        .rockrun(&format!("replay {} -k Seed --minimize", recorded.run()))
        .expect(1)
        .says("fails alone");
    world
        .rockrun(&format!("replay {} --minimize", recorded.run()))
        .expect(2)
        .says("pick one with -k");
}

#[test]
fn a_debugger_and_a_shell_see_the_same_addresses() {
    let world = faults();
    let recorded = world.results("t").expect(1);
    let addresses: Vec<&str> = recorded.field("output")["Address.ComparesPointers"]
        .lines()
        .filter(|line| line.contains("0x"))
        .collect();
    let debugged = world.rockrun(&format!(
        "replay {} -k Crash --exec 'gdb -batch -ex run -ex bt --args'",
        recorded.run()
    ));
    debugged
        .says("in Crash_FollowsNull_Test::TestBody")
        .says(addresses[0])
        .says(addresses[1]);

    let mut shell = world
        .command(&format!("replay {} -k Address --shell", recorded.run()))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    shell
        .stdin
        .take()
        .unwrap()
        .write_all(b"pwd; rerun; gdb --version")
        .unwrap();
    let printed = String::from_utf8(shell.wait_with_output().unwrap().stdout).unwrap();
    assert!(
        printed.starts_with("/rockrun/tree\n")
            && printed.contains(addresses[0])
            && printed.contains("GNU gdb"),
        "{printed}"
    );
}

#[test]
fn each_run_draws_a_seed_and_hands_it_on() {
    let world = World::new();
    world.pack_gtest("--gtest_shuffle A.seed", "");
    assert_eq!(
        world.results("t --seed 42").field("output")["A.seed"],
        "42 42\n"
    );
    assert_ne!(
        world.results("t").json["seed"],
        world.results("t").json["seed"]
    );
}

#[test]
fn passed_values_are_never_stored() {
    let mut world = World::new();
    world.set("SECRET", "hunter2-very-secret");
    world.pack_gtest(
        "A.secret_fail",
        &script_suite(
            "file",
            r#"echo "a $SECRET b" > "$ROCKRUN_OUTPUT/log"; echo $PLAIN; exit 1"#,
        ),
    );
    for option in ["--env SECRET", "--env SECRET=hunter2-very-secret"] {
        let recorded = world
            .results(&format!(
                "t {option} --env PLAIN=visible --publish --registry registry --junit junit.xml"
            ))
            .expect(1);
        assert!(recorded.field("output")["A.secret_fail"].starts_with("*******************\n"));
        let there = elsewhere(&world);
        there
            .rockrun(&format!("replay {}", recorded.run()))
            .says("the run was given SECRET");
        there
            .rockrun(&format!(
                "replay {} --expect identical --env SECRET=hunter2-very-secret --env OTHER",
                recorded.run()
            ))
            .says("altered: SECRET was set");
        let clean = elsewhere(&world);
        clean
            .rockrun(&format!("export {} out", recorded.run()))
            .expect(0);
        assert_eq!(
            clean.shell("cat out/*/*/log; grep -rl hunter2 . || true"),
            "a ******************* b\n"
        );
        world
            .rockrun(&format!(
                "replay {} --env SECRET --expect identical",
                recorded.run()
            ))
            .expect(0);
    }
    assert_eq!(world.shell("grep -rl hunter2 . || true"), "");
    let recorded = world
        .results("t --env SECRET --env PLAIN=1 --record-env")
        .expect(1);
    world
        .rockrun(&format!("replay {} --expect identical", recorded.run()))
        .expect(0)
        .says("hunter2");
}

#[test]
fn differences_are_found_in_cut_output_kept_files_and_the_way_of_failing() {
    let world = World::new();
    let suites = [
        script_suite(
            "cut",
            r#"seq 300000; cat /proc/sys/kernel/random/uuid; seq 300000; exit 1"#,
        ),
        script_suite(
            "file",
            r#"cat /proc/sys/kernel/random/uuid > "$ROCKRUN_OUTPUT/time"; exit 1"#,
        ),
        script_suite("other", r#"mkdir "$SHARED/other" && exit 1; kill -SEGV $$"#),
        script_suite("fixed", r#"! mkdir "$SHARED/fixed""#),
    ];
    world.pack(&suites.concat());
    let recorded = world.results(&format!("t {}", world.shared())).expect(1);
    let replayed = world
        .results(&format!("replay {} {}", recorded.run(), world.shared()))
        .expect(1);
    let expected = [
        ("cut", "same-failure"),
        ("file", "same-failure"),
        ("other", "different-failure"),
        ("fixed", "passed"),
    ];
    assert_eq!(replayed.field("replay"), expected.into());
    replayed
        .says("left out of the log")
        .says("the kept file time differs")
        .says("recorded: failed, exit code 1; now: crashed, SIGSEGV");
    world
        .rockrun(&format!("replay {} -k cut", recorded.run()))
        .says("pass --mount");
}

#[test]
fn the_recorded_plan_runs_whatever_this_host_is() {
    let mut world = World::new();
    world.amd(&[90402]);
    world.set("EXTRA", "1");
    world.write(
        "rules.toml",
        "[[rule]]\nwhen = { arch = 'gfx90a' }\naction = 'skip'\nreason = 'no'",
    );
    world.pack_gtest(
        "A.fail --if=B.fail",
        "gpus = 1\n[policy]\nrules = 'rules.toml'",
    );
    let recorded = world.results("t --env EXTRA -j1").expect(1);
    world.amd(&[90010]);
    let line = format!("replay {} --env EXTRA", recorded.run());
    world
        .results(&line)
        .expect(1)
        .says("identical g B.fail")
        .says("(gfx942:xnack-) -> AMD device 0000 (gfx90a:xnack-)");
    world
        .results(&format!("{line} --sandbox landlock"))
        .expect(1)
        .says("sandbox level: namespaces -> landlock");
    world
        .rockrun(&format!("replay {}", recorded.run()))
        .expect(3)
        .says("do not exist on this host, such as B.fail");
}

fn build_library(world: &World, value: u32, path: &str) {
    world.shell(&format!(
        "mkdir -p dist/lib; echo 'int value(){{return {value};}}' | cc -shared -xc - -o {path}"
    ));
}

fn library_project() -> World {
    let world = World::new();
    build_library(&world, 1, "dist/lib/libvalue.so.1");
    world.shell("ln -s libvalue.so.1 dist/lib/libvalue.so; echo 'int value(); int main(){return value();}' | cc -xc - -Ldist/lib -lvalue -o dist/check");
    world
}

const CHECK: &str = "[[suite]]\nname = 'check'\nkind = 'command'\ncommand = ['./check']\n";

#[test]
fn a_rebuilt_library_can_be_swapped_in() {
    let world = library_project();
    world.pack(CHECK);
    let recorded = world.results("t").expect(1);
    build_library(&world, 0, "fixed.so");
    let tried = world
        .results(&format!(
            "replay {} --with lib/libvalue.so=fixed.so --publish --registry registry",
            recorded.run()
        ))
        .expect(0)
        .says("altered: lib/libvalue.so was replaced");
    assert_eq!(tried.field("replay")["check"], "passed");
    elsewhere(&world)
        .rockrun(&format!("replay {} -k check", tried.run()))
        .expect(0)
        .says("altered");
    world
        .rockrun(&format!("replay {} --expect identical", recorded.run()))
        .expect(0);
    world
        .rockrun(&format!(
            "replay {} --with libvalue.so=fixed.so",
            recorded.run()
        ))
        .expect(2)
        .says("did you mean lib/libvalue.so?");
}

#[test]
fn a_rebuilt_folder_can_be_swapped_in() {
    let world = library_project();
    world.pack(CHECK);
    let recorded = world.results("t").expect(1);
    let replay = |with: &str| world.rockrun(&format!("replay {} --with {with}", recorded.run()));
    replay("dist").expect(2).says("no file in dist differs");
    build_library(&world, 0, "dist/lib/libvalue.so.1");
    world.shell("cp -a dist 'a=b'; mkdir build; cp -a dist build/; echo other > build/check");
    for with in [
        "dist",
        "dist/",
        "dist/lib",
        ".=dist",
        "lib=dist/lib",
        "/rockrun=dist",
        "a=b",
        "build",
    ] {
        let with = with.replace("/rockrun", rockrun_sandbox::TREE);
        replay(&with)
            .expect(0)
            .says("altered: lib/libvalue.so.1 was replaced\n");
    }
    replay("home")
        .expect(2)
        .says("has none of the bundle's files");
    replay("bin=dist").expect(2).says("has no folder bin");
    replay("dist/check").expect(2).says("is not a folder");
}

#[test]
fn bisect_steps_over_bundles_that_cannot_run_and_names_the_files() {
    let mut world = library_project();
    let mut nights = Vec::new();
    for (night, value) in [0, 0, 0, 0, 1, 1, 1, 1, 1].into_iter().enumerate() {
        build_library(&world, value, "dist/lib/libvalue.so.1");
        world.write("dist/version", night.to_string());
        nights.push(world.pack(&format!(
            "{CHECK}{}",
            if night == 5 { "gpus = 1" } else { "" }
        )));
        world.rockrun("push t --registry registry").expect(0);
    }
    world.switch_store("laptop");
    let found = world
        .rockrun("bisect t -k check --registry registry")
        .expect(0);
    let found = found
        .says(&format!("first bad bundle: {}", nights[4]))
        .says(&format!("last good bundle: {}", nights[3]));
    found
        .says("stepped over: the suite `check` needs a GPU")
        .says("that the failures read (1):\n  changed lib/libvalue.so.1\nother files (1):\n  changed version\n");
}

#[test]
fn diff_compares_bundles_and_runs() {
    let world = World::new();
    world.write("dist/gone", "");
    let timed = |seconds| script_suite("timed", &format!("sleep {seconds}"));
    let before = world.pack_gtest(
        "A.shell A.flaky A.pass_old",
        &format!("env.SCRIPT = 'true'\n{}", timed(0)),
    );
    let first = world.results(&format!("t {}", world.shared()));
    world.shell("mv dist/gone dist/new");
    world.write(
        "rules.toml",
        "[[rule]]\ntests = ['Z*']\naction = 'skip'\nreason = 'asleep'",
    );
    let after = world.pack(&format!(
        "{}env.SCRIPT = 'false'\n{}[policy]\nrules = 'rules.toml'",
        gtest_suite("g", "A.shell A.flaky"),
        timed(1)
    ));
    let second = world.results(&format!("t {} --sandbox landlock", world.shared()));
    let expected = "files (2):\n  removed gone\n  added   new\nsuites (2):\n  changed g\n  changed timed\npolicy (1):\n  added   rule \"asleep\"\n";
    assert_eq!(
        world
            .rockrun(&format!("diff {before} {after}"))
            .expect(0)
            .out,
        expected
    );
    let runs = world
        .rockrun(&format!("diff {} {}", first.run(), second.run()))
        .expect(0);
    runs.says("new failures (1):\n  failed g A.shell\nfixes (1):\n  passed g A.flaky\nslowdowns (1):\n  timed timed")
        .says("namespaces -> landlock")
        .says("1 removed");
    world
        .rockrun(&format!("diff {before} {}", first.run()))
        .expect(2);
}
