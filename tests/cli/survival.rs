//! No test, full disk or power cut wedges a store, or costs a run its reports.

use std::process::Stdio;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};

use crate::support::{ROCKRUN, Running, World, eventually, script_suite};

fn pack(world: &World, script: &str) {
    world.pack(&format!("base = 'host'\n{}", script_suite("x", script)));
}

/// Runs a script with a fresh tmpfs as the store.
fn with_store_on_tmpfs(world: &World, options: &str, script: &str) -> String {
    let set_up = format!(
        "mkdir -p small; mount -t tmpfs -o {options} none small; cp -r store/* small; export ROCKRUN_HOME=small"
    );
    world.write(
        "script",
        format!("{set_up}\nrockrun() {{ {ROCKRUN} \"$@\" >>said 2>&1; echo $?; }}\n{script}"),
    );
    world
        .shell("unshare -Urm bash script")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn results_outlast_kept_files_that_do_not_fit() {
    let world = World::new();
    pack(
        &world,
        r#"head -c "$SIZE" /dev/urandom > "$ROCKRUN_OUTPUT/dump" || true"#,
    );
    let script = "rockrun t --env SIZE=25M --json first; rockrun t --env SIZE=99M --json second; rockrun t --env SIZE=1";
    let codes = with_store_on_tmpfs(&world, "size=40m", script);
    // The second fills the disk while it runs, which may keep its output from the log.
    assert!(
        codes == "0 0 0" || codes == "0 3 0",
        "{codes}\n{}",
        world.read("said")
    );
    assert!(
        world.read("first").contains("the kept files are lost")
            && world.read("first").contains(r#""passed":1"#)
    );
    assert!(world.read("second").contains(r#""outcome":"#));
}

#[test]
fn a_run_that_cannot_be_stored_is_reported_and_stored_later() {
    let world = World::new();
    pack(
        &world,
        r#"mv "$SHARED/store/indexes" "$SHARED/indexes"; touch "$SHARED/store/indexes"; false"#,
    );
    let mut world = world;
    world.shell("mkdir shared; mv store shared/");
    world.set("ROCKRUN_HOME", world.path("shared/store").display());
    let results = world
        .results(&format!("t {}", world.shared()))
        .expect(3)
        .statuses("x=failed")
        .says("not stored yet");
    assert!(results.json["run"].is_null());
    world.shell("rm shared/store/indexes; mv shared/indexes shared/store");
    world
        .rockrun("show")
        .expect(0)
        .says("stored the run")
        .says("1 failed");
}

#[test]
fn timings_that_cannot_be_stored_cost_only_a_note() {
    let world = World::new();
    pack(&world, "true");
    world.write("store/timings", "");
    world
        .results("t")
        .expect(0)
        .statuses("x=passed")
        .says("timings are not remembered");
}

#[test]
fn huge_and_deep_files_are_left_out_by_name() {
    let world = World::new();
    let script = r#"cd "$ROCKRUN_OUTPUT"; truncate -s 1T sparse; echo kept > small
        python3 -c "import os; [(os.mkdir('d'), os.chdir('d')) for _ in range(3000)]""#;
    pack(&world, script);
    let results = world
        .results("t")
        .expect(0)
        .says("not kept: d/d/d")
        .says("sparse");
    world
        .rockrun(&format!("export {} out", results.run()))
        .expect(0)
        .says("wrote 1 file");
    assert_eq!(world.shell("find store/active store/tmp -mindepth 1"), "");
}

#[test]
fn content_is_synced_before_anything_vouches_for_it() {
    let mut world = World::new();
    world.write("dist/file", "content");
    pack(&world, "cat file");
    world.rockrun("push t --registry registry").expect(0);
    world.switch_store("host");
    world.shell(&format!(
        "strace -f -y -o calls -e trace=fsync,/rename,/unlink {ROCKRUN} t --registry registry"
    ));
    let calls = world.read("calls");
    let first = |call: &str, path: &str| {
        calls
            .lines()
            .position(|line| line.contains(call) && line.contains(path))
            .unwrap_or_else(|| panic!("no {call} of {path}"))
    };
    assert!(
        first("fsync(", &format!("files/{}", blake3::hash(b"content")))
            < first("rename", "files/stamps")
    );
    for area in ["host/packs/", "host/indexes>", "host/runs>"] {
        assert!(
            first("fsync(", area) < first("unlink", "/journal"),
            "{area}"
        );
    }
}

#[test]
fn a_store_that_cannot_run_programs_is_the_hosts_fault() {
    let world = World::new();
    world.write("dist/run", "#!/bin/sh");
    pack(&world, "./run");
    assert_eq!(
        with_store_on_tmpfs(&world, "noexec", "rockrun t --sandbox landlock"),
        "3"
    );
    assert!(world.read("said").contains("`noexec`"));
}

#[test]
fn a_failed_write_to_stdout_is_an_error() {
    let world = World::new();
    pack(&world, "true");
    for line in [
        "pack",
        "list t",
        "show",
        "t --junit junit.xml",
        "t --json -",
        "--help",
        "completions bash",
    ] {
        assert_eq!(
            world.shell(&format!("{ROCKRUN} {line} >/dev/full 2>said || echo $?")),
            "3\n",
            "{line}"
        );
        assert!(
            world.read("said").contains("cannot write to stdout"),
            "{line}"
        );
    }
    assert!(world.read("junit.xml").contains(r#"tests="1""#));
}

/// Signals that it has begun, and ends once it is told to.
const WAITS: &str = r#"touch "$SHARED/begun"; until test -e "$SHARED/go"; do sleep 0.05; done"#;

#[test]
fn a_run_under_nohup_outlives_its_terminal() {
    let world = World::new();
    pack(&world, WAITS);
    let mut run = Running(
        world
            .program("nohup", &format!("{ROCKRUN} t {}", world.shared()))
            .stdout(Stdio::null())
            .spawn()
            .unwrap(),
    );
    eventually("the test has begun", || world.path("shared/begun").exists());
    kill_process(Pid::from_child(&run.0), Signal::HUP).unwrap();
    world.write("shared/go", "");
    assert_eq!(run.0.wait().unwrap().code(), Some(0));
}

#[test]
fn a_thread_that_cannot_start_ends_the_run_with_its_reports() {
    let mut world = World::new();
    let first = script_suite("a", WAITS) + "serial = true\n";
    world.pack(&format!(
        "base = 'host'\n{first}{}{}",
        script_suite("b", "sleep 5"),
        script_suite("c", "sleep 5")
    ));
    // With stacks this large, the limit below leaves room for one process's thread and not for two.
    world.set("RUST_MIN_STACK", 1 << 30);
    let mut run = Running(
        world
            .command(&format!("t -j2 --json out {}", world.shared()))
            .stdout(Stdio::null())
            .spawn()
            .unwrap(),
    );
    eventually("a test has begun", || world.path("shared/begun").exists());
    let pages: u64 = world
        .shell(&format!("cut -d' ' -f1 /proc/{}/statm", run.0.id()))
        .trim()
        .parse()
        .unwrap();
    let limit = Some(pages * rustix::param::page_size() as u64 + (1 << 29));
    prlimit(
        Some(Pid::from_child(&run.0)),
        Resource::As,
        Rlimit {
            current: limit,
            maximum: limit,
        },
    )
    .unwrap();
    world.write("shared/go", "");
    assert_eq!(run.0.wait().unwrap().code(), Some(3));
    let report = world.read("out");
    assert!(
        report.contains("cannot start a thread") && report.contains(r#"{"not-run":2,"passed":1}"#),
        "{report}"
    );
}

#[test]
fn no_test_process_outlives_a_killed_helper() {
    for level in ["--sandbox namespaces", "--sandbox landlock", "--no-sandbox"] {
        let world = World::new();
        pack(
            &world,
            r#"(setsid sh -c 'exec 9>"$SHARED/lock"; flock 9; touch "$SHARED/begun"; sleep 99' &); sleep 99"#,
        );
        let mut run = Running(
            world
                .command(&format!("t {level} --json out {}", world.shared()))
                .stdout(Stdio::null())
                .spawn()
                .unwrap(),
        );
        eventually("the test has begun", || world.path("shared/begun").exists());
        // rockrun's one child is the forker, and that one's is the helper.
        let children = |pid: &str| {
            world
                .shell(&format!("cat /proc/{pid}/task/*/children"))
                .trim()
                .to_owned()
        };
        let helper = children(&children(&run.0.id().to_string()));
        kill_process(
            Pid::from_raw(helper.parse().unwrap()).unwrap(),
            Signal::KILL,
        )
        .unwrap();
        assert_ne!(run.0.wait().unwrap().code(), Some(0), "{level}");
        assert!(
            world.read("out").contains(r#""outcome":"could-not-run""#),
            "{level}"
        );
        world.shell("flock -w 5 shared/lock true");
    }
}
