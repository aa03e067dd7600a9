//! Retries, repeats, signals, floods and reports.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    ROCKRUN, Running, World, devices, eventually, finish, gtest_suite, script_suite,
};

#[test]
fn a_pass_on_a_retry_is_flaky_and_keeps_every_attempt() {
    for (options, code) in [("", 1), ("--allow-flaky", 0)] {
        let world = World::new();
        world.pack_gtest("A.flaky A.pass", "");
        let results = world
            .results(&format!("t --retries 3 {options} {}", world.shared()))
            .expect(code)
            .statuses("A.flaky=flaky A.pass=passed");
        let verdicts: Vec<_> = results.cases()[0]["attempts"]
            .as_array()
            .unwrap()
            .iter()
            .map(|attempt| &attempt["verdict"])
            .collect();
        assert_eq!(verdicts, ["failed", "passed"]);
    }
    let world = World::new();
    world.pack_gtest("A.visit_fail", "");
    world
        .results(&format!("t --retries 2 --allow-flaky {}", world.shared()))
        .expect(1)
        .statuses("A.visit_fail=failed");
    assert_eq!(world.read("shared/A.visit_fail"), "...");
}

#[test]
fn one_bad_round_fails_a_repeat() {
    let world = World::new();
    world.pack_gtest("A.flaky A.visit", "");
    world
        .results(&format!("t --repeat 5 -j1 {}", world.shared()))
        .expect(1)
        .statuses("A.flaky=failed A.visit=passed")
        .says("1 of 5 attempts failed");
    assert_eq!(world.read("shared/A.visit"), ".....");
}

#[test]
fn fail_fast_leaves_the_rest_not_run() {
    let world = World::new();
    world.pack_gtest("A.pass A.fail A.hang A.say", "");
    world
        .results("t -j1 --fail-fast")
        .expect(1)
        .statuses("A.pass=passed A.fail=failed A.hang=not-run A.say=not-run");
}

#[test]
fn isolate_gives_each_case_a_process() {
    let world = World::new();
    world.pack_gtest("A.poison A.victim", "");
    world.results("t -j1").expect(1);
    world.pack_gtest("A.poison A.victim", "isolate = true");
    assert_eq!(world.results("t -j1").expect(0).processes().len(), 2);
}

/// Whether a process has this word on its command line.
fn is_alive(word: &str) -> bool {
    let lines = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| std::fs::read(entry.path().join("cmdline")).ok());
    lines.into_iter().any(|line| {
        line.split(|&byte| byte == 0)
            .any(|part| part == word.as_bytes())
    })
}

#[test]
fn no_signal_leaves_a_process_behind_or_loses_a_result() {
    let levels: [&[i64]; 2] = [&[], &devices::DOCKER];
    for ((signal, denied), number) in [Signal::INT, Signal::TERM, Signal::KILL]
        .into_iter()
        .flat_map(|signal| levels.map(|denied| (signal, denied)))
        .zip(0..)
    {
        let (world, mark) = (World::new(), format!("9{}.{number}", std::process::id()));
        world.pack_gtest(
            "A.pass A.fail A.shell A.say",
            &format!("env.SCRIPT = 'setsid sleep {mark} & sleep 0.3; touch \"$SHARED/ready\"; sleep {mark}'"),
        );
        let mut command = devices::denying(
            world.command(&format!("t -j1 --json results.json {}", world.shared())),
            denied,
        );
        let mut rockrun = Running(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        eventually("the test is running", || {
            world.path("shared/ready").exists() && is_alive(&mark)
        });
        kill_process(Pid::from_child(&rockrun.0), signal).unwrap();
        assert_eq!(
            rockrun.0.wait().unwrap().code(),
            (signal != Signal::KILL).then_some(3)
        );
        eventually("its processes are gone", || !is_alive(&mark));

        let listed = world
            .rockrun("show")
            .expect(0)
            .says("1 run in the local store")
            .out;
        let run = listed
            .lines()
            .last()
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap();
        let results = world
            .results(&format!("report {run}"))
            .statuses("A.pass=passed A.fail=failed A.shell=not-run A.say=not-run");
        assert_eq!(results.json["outcome"], "could-not-run");
        world
            .results_of(devices::denying(
                world.command(&format!("replay {run}")),
                denied,
            ))
            .expect(1)
            .says("identical");
    }
}

#[test]
fn a_flood_of_output_costs_bounded_memory_and_disk() {
    let world = World::new();
    world.pack_gtest(
        "A.flood_fail A.say",
        &script_suite("one-line", "head -c 300000000 /dev/zero; exit 1"),
    );
    let timed = finish(world.program("/usr/bin/time", "-f peak=%M").args([
        ROCKRUN,
        "t",
        "--json",
        "results.json",
    ]))
    .expect(1);
    let peak: u64 = timed
        .err
        .rsplit_once("peak=")
        .unwrap()
        .1
        .trim()
        .parse()
        .unwrap();
    assert!(peak < 150_000, "{peak} kB");
    let json = world.read("results.json");
    assert!(
        json.len() < 8 << 20
            && json.contains("planted")
            && json.contains("rockrun left out")
            && json.contains("said by A.say")
    );
}

#[test]
fn files_in_the_output_folder_are_kept_and_exported() {
    let world = World::new();
    let script = r#"mkdir -p "$ROCKRUN_OUTPUT/deep" "$(dirname "$LLVM_PROFILE_FILE")"; cd "$ROCKRUN_OUTPUT"; echo data > deep/é.txt; echo p > coverage/1.profraw
                    ln -s /etc/passwd link; mkfifo fifo; chmod 0 deep/é.txt deep"#;
    world.pack(&script_suite("keeps/it", script));
    let results = world.results("t").expect(0);
    world
        .rockrun(&format!("export {} out", results.run()))
        .expect(0);
    assert_eq!(
        world.shell("cd out; find . ! -type d | sort"),
        "./keeps_it/0/coverage/1.profraw\n./keeps_it/0/deep/é.txt\n"
    );
    assert_eq!(world.read("out/keeps_it/0/deep/é.txt"), "data\n");
}

#[test]
fn names_and_output_stay_text() {
    let world = World::new();
    world.install(crate::support::fixtures::gtest(), "dist/bin/standin");
    world.write(
        "dist/cases",
        "A.markup_fail <b>&\"'$(touch pwned)\nA.skip\nA.segv\nBadTearDown.pass\n",
    );
    world.pack(&gtest_suite("<s>&", "@cases"));
    let results = world.results("t --junit out/junit.xml").expect(1);
    let printed = &results.finished.out;
    assert!(
        !printed.contains(['\x1b', '\x01']) && printed.contains("  | ::error::x"),
        "{printed}"
    );
    let query = |path: &str| {
        world
            .shell(&format!("xmllint --xpath '{path}' out/junit.xml"))
            .trim()
            .to_owned()
    };
    assert_eq!(
        query("string(//testcase[failure]/@name)"),
        "A.markup_fail <b>&\"'$(touch pwned)"
    );
    assert!(query("string(//failure)").contains("<script>alert(1)</script> ]]> &"));
    assert_eq!(
        query(
            "concat(/testsuites/@tests, /testsuites/@failures, /testsuites/@errors, count(//error), count(//skipped))"
        ),
        "51221"
    );

    let command = results.cases()[0]["replay_command"]
        .as_str()
        .unwrap()
        .replacen("rockrun", ROCKRUN, 1);
    assert!(
        world
            .shell(&format!("{command} --expect identical"))
            .contains("identical <s>& A.markup_fail")
    );
    assert!(!world.path("pwned").exists());
}

#[test]
fn a_closed_pipe_changes_no_exit_code() {
    let world = World::new();
    world.pack_gtest("A.pass*20000 A.fail", "");
    let codes = world.shell(&format!(
        "set +e; {ROCKRUN} list t | true; a=$PIPESTATUS; {ROCKRUN} t -k fail 2>&1 | true; echo $a $PIPESTATUS"
    ));
    assert_eq!(codes, "0 1\n");
}

#[test]
fn a_terminal_gets_a_bar_and_a_log_gets_none() {
    let mut world = World::new();
    world.set("TERM", "xterm");
    world.pack_gtest("A.nap*4", "");
    assert!(
        world
            .shell(&format!("script -qec '{ROCKRUN} t -j1' /dev/null"))
            .contains("/4 cases")
    );
    assert!(!world.rockrun("t").expect(0).err.contains(['\r', '\x1b']));
}

#[test]
fn a_case_that_a_scheduler_kills_just_before_rockrun_has_not_failed() {
    let world = World::new();
    world.pack(&script_suite("s", r#"touch "$SHARED/dying"; exit 143"#));
    let mut run = Running(
        world
            .command(&format!("t --json out {}", world.shared()))
            .spawn()
            .unwrap(),
    );
    eventually("the case dies", || world.path("shared/dying").exists());
    world.shell(&format!("sleep 0.2; kill -TERM {}", run.0.id()));
    assert_eq!(run.0.wait().unwrap().code(), Some(3));
    assert!(
        world.read("out").contains(r#""counts":{"not-run":1}"#),
        "{}",
        world.read("out")
    );
}
