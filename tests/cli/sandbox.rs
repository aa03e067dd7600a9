//! What a test can and cannot reach, at each level.

use std::{
    net::{TcpListener, UdpSocket},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    ROCKRUN, Running, World,
    devices::{DOCKER, denying},
    eventually, finish, script_suite,
};

/// The command as it is; where namespaces cannot be made; and where they can but are useless, as on
/// Ubuntu 24.04.
fn on_each_host(world: &World, line: &str) -> [(Command, &'static str); 3] {
    [
        (world.command(line), "namespaces"),
        (denying(world.command(line), &DOCKER), "landlock"),
        (denying(world.command(line), &[libc::SYS_mount]), "landlock"),
    ]
}

#[test]
fn writes_reach_neither_the_cache_nor_another_test() {
    let world = World::new();
    world.shell("mkdir -p dist/sub; echo original > dist/data; echo x > dist/sub/file; truncate -s 70M dist/large");
    let script = r#"test "$(cat data)" = original -a -e sub/file -a ! -e new -a ! -e "$TMPDIR/new" -a ! -e "$HOME/new"
        echo changed >> data; rm -r sub; mkdir sub; touch new "$TMPDIR/new" "$HOME/new"; chmod +x new; echo more >> large || true"#;
    world.pack(
        &[
            script_suite("first", script),
            script_suite("second", script),
        ]
        .concat(),
    );
    for (command, level) in on_each_host(&world, "t -j1") {
        assert_eq!(
            world.results_of(command).expect(0).json["hosts"][0]["sandbox"],
            level
        );
        world.rockrun("verify t").expect(0);
    }
}

#[test]
fn a_child_can_name_its_threads_as_the_cuda_driver_does() {
    let world = World::new();
    world.pack(&script_suite(
        "s",
        "sh -c 'echo cuda-EvtHandlr > /proc/self/task/$$/comm'; true",
    ));
    for (command, _) in on_each_host(&world, "t") {
        world.results_of(command).expect(0);
    }
}

#[test]
fn the_home_the_store_and_the_environment_are_out_of_reach() {
    let mut world = World::new();
    world.set("ROCKRUN_TOKEN", "token-value");
    world.set("AWS_SECRET_ACCESS_KEY", "cloud-value");
    let secret = world.write("home/.ssh/key", "private-value");
    let (secret, store) = (secret.display(), world.path("store").display().to_string());
    let script = format!(
        r#"env; cat /proc/*/environ '{secret}' 2>/dev/null || true
        for attempt in "echo x >> '{secret}'" "rm '{secret}'" "ls '{store}/packs'" "touch '{store}/files/x'" "ln '{secret}' stolen" "cat /etc/shadow" \
                "chmod 777 '{secret}'" "touch -c -d 2001-01-01 '{secret}' && test -e '{secret}'" ": >> /proc/sys/kernel/hostname"; do
            if sh -c "$attempt" 2>/dev/null; then echo "allowed: $attempt"; fi
        done"#
    );
    for base in ["minimal", "host"] {
        world.pack(&format!("base = '{base}'\n{}", script_suite("x", &script)));
        for (command, level) in on_each_host(&world, "t --env ROCKRUN_TOKEN") {
            let results = world.results_of(command).expect(0);
            let output = results.field("output")["x"];
            assert!(
                !output.contains("-value")
                    && !output.contains("allowed")
                    && output.contains("ROCKRUN_SEED="),
                "{base}, {level}: {output}"
            );
        }
    }
    assert_eq!(world.read("home/.ssh/key"), "private-value");
}

#[test]
fn the_network_is_closed_unless_the_user_opens_it() {
    let world = World::new();
    let (tcp, udp) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        UdpSocket::bind("127.0.0.1:0").unwrap(),
    );
    udp.set_nonblocking(true).unwrap();
    let (tcp_port, udp_port) = (
        tcp.local_addr().unwrap().port(),
        udp.local_addr().unwrap().port(),
    );
    world.pack(&script_suite(
        "x",
        &format!("(echo hi > /dev/udp/127.0.0.1/{udp_port}) || true; echo hi > /dev/tcp/127.0.0.1/{tcp_port}"),
    ));
    for (options, code) in [("", 1), ("--network", 0)] {
        for (command, _) in on_each_host(&world, &format!("t {options}")) {
            world.results_of(command).expect(code);
            assert_eq!(udp.recv(&mut [0; 8]).is_ok(), code == 0);
        }
    }
}

#[test]
fn a_test_reaches_its_own_sockets_and_no_others() {
    let world = World::new();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    tcp.set_nonblocking(true).unwrap();
    udp.set_nonblocking(true).unwrap();
    world.write("dist/loopback.py", include_str!("../fixtures/loopback.py"));
    let script = format!(
        "python3 loopback.py {} {}",
        tcp.local_addr().unwrap().port(),
        udp.local_addr().unwrap().port()
    );
    world.pack(&format!("base = 'host'\n{}", script_suite("x", &script)));
    let expected = "IPv4 ok\nno address ok\nIPv6 ok\nboth ok\nmapped ok\ninterfaces ok\nchild ok\n\
        datagrams ok\nearly ECONNREFUSED\nanother's ECONNREFUSED\nanother's, mapped ECONNREFUSED\n\
        own address on its port ok\nanother's address on its port ECONNREFUSED\n";
    for (command, level) in on_each_host(&world, "t") {
        let results = world.results_of(command).expect(0);
        assert_eq!(results.field("output")["x"], expected, "{level}");
        assert!(tcp.accept().is_err(), "{level}");
        assert!(udp.recv(&mut [0; 8]).is_err(), "{level}");
    }
}

#[test]
fn temporary_and_home_folders_leave_room_for_a_unix_socket() {
    let mut world = World::new();
    world.switch_store(&"long".repeat(30));
    world.write(
        "dist/bind.py",
        "import os, socket
for name in ['TMPDIR', 'HOME']:
    path = os.path.realpath(os.environ[name])
    socket.socket(socket.AF_UNIX).bind(path + '/' + 'x' * 80)
    print(len(path))
exit(1)",
    );
    world.pack(&format!(
        "base = 'host'\n{}",
        script_suite("x", "python3 bind.py")
    ));
    for level in ["--sandbox landlock", "--no-sandbox"] {
        let results = world.results(&format!("t {level}")).expect(1);
        assert_eq!(results.field("output")["x"], "18\n18\n", "{level}");
        let replay = format!("replay {} {level} --expect identical", results.run());
        world.rockrun(&replay).expect(0);
    }
}

#[test]
fn programs_run_from_the_temporary_folder_where_tmp_forbids_them() {
    let world = World::under("/var/tmp".as_ref());
    let script = r#"cp "$SHELL" "$TMPDIR/sh"; "$TMPDIR/sh" -c 'echo $TMPDIR'"#;
    world.pack(&script_suite("x", script));
    // The binary may itself lie under `/tmp`.
    world.install(ROCKRUN.as_ref(), "rockrun");
    let host = r#"mount -t tmpfs -o noexec tmpfs /tmp; exec ./rockrun "$@""#;
    let mut command = world.program("unshare", "--map-root-user --mount sh -ec");
    command.args([host, "sh", "t", "--sandbox", "landlock"]);
    let results = world.results_of(command).expect(0);
    assert!(results.field("output")["x"].starts_with("/var/tmp/rr-"));
}

/// Starts a run under Landlock whose test waits, and returns it with the folder that holds the
/// test's `TMPDIR`.
fn start_waiting(world: &World) -> (Running, PathBuf) {
    world.write("shared/tmpdir", "");
    let line = format!("t --sandbox landlock --env WAIT=99 {}", world.shared());
    let run = Running(world.command(&line).stderr(Stdio::null()).spawn().unwrap());
    eventually("the test has begun", || {
        world.read("shared/tmpdir").ends_with('\n')
    });
    let tmpdir = world.read("shared/tmpdir");
    (run, Path::new(&tmpdir).parent().unwrap().to_owned())
}

#[test]
fn temporary_folders_are_removed_however_a_run_ends() {
    let world = World::new();
    let script = r#"mkdir -m 0 "$TMPDIR/closed"; echo "$TMPDIR" > "$SHARED/tmpdir"; sleep $WAIT"#;
    world.pack(&script_suite("x", script));
    let whole_run = format!("t --sandbox landlock --env WAIT=0 {}", world.shared());

    let (mut run, root) = start_waiting(&world);
    world.rockrun(&whole_run).expect(0);
    let of_whole_run = PathBuf::from(world.read("shared/tmpdir"));
    eventually("a run that ends has cleaned up", || {
        !of_whole_run.parent().unwrap().exists()
    });
    assert!(root.exists(), "a live run's folder was removed");
    run.0.kill().unwrap();
    eventually("a killed run has cleaned up", || !root.exists());

    // With the forker killed as well, that is left to a later run.
    let (mut run, root) = start_waiting(&world);
    let forker = world.shell(&format!("cat /proc/{}/task/*/children", run.0.id()));
    let forker = Pid::from_raw(forker.trim().parse().unwrap()).unwrap();
    kill_process(forker, Signal::KILL).unwrap();
    run.0.kill().unwrap();
    eventually("a later run has cleaned up", || {
        world.rockrun(&whole_run).expect(0);
        !root.exists()
    });
}

#[test]
fn the_helper_sleeps_while_a_program_exits() {
    let world = World::new();
    // The kernel takes a while to free this much memory.
    let script = "import os; held = b'x' * (256 << 20); os._exit(0)";
    world.pack(&format!(
        "base = 'host'\n[[suite]]\nname = 'x'\nkind = 'command'\ncommand = {}",
        serde_json::json!(["python3", "-c", script])
    ));
    let mut traced = world.program("strace", "-f --trace=poll,ppoll -o polls");
    finish(traced.args([ROCKRUN, "t"])).expect(0);
    let polls = world.read("polls");
    assert!(polls.contains("POLLIN"), "{polls}");
    assert!(polls.matches("POLLHUP").count() < 30, "{polls}");
}

#[test]
fn a_test_may_turn_core_files_on() {
    let world = World::new();
    world.pack(&script_suite("x", "ulimit -Sc; ulimit -Hc"));
    let expected = format!("0\n{}", world.shell("ulimit -Hc"));
    for (command, level) in on_each_host(&world, "t") {
        let results = world.results_of(command).expect(0);
        assert_eq!(results.field("output")["x"], expected, "{level}");
    }
}

#[test]
fn other_ids_are_not_permitted_as_for_a_plain_user() {
    let world = World::new();
    world.write(
        "dist/ids.py",
        "import errno, os
file = os.open('file', os.O_CREAT)
def outcomes(user, group):
    found = set()
    for call, *arguments in [
        (os.setuid, user), (os.setreuid, -1, user), (os.setresuid, -1, -1, user),
        (os.setgid, group), (os.setregid, group, -1), (os.setresgid, -1, group, -1),
        (os.chown, 'file', user, -1), (os.lchown, 'file', -1, group), (os.fchown, file, user, group),
        (lambda: os.chown('file', -1, group, dir_fd=os.open('.', 0)),),
    ]:
        try:
            call(*arguments)
            found.add('ok')
        except OSError as error:
            found.add(errno.errorcode[error.errno])
    return found
print(*outcomes(os.getuid(), os.getgid()), *outcomes(4321, 4321))
try:
    os.chown('missing', 4321, 4321)
except OSError as error:
    print(errno.errorcode[error.errno])",
    );
    world.pack(&format!(
        "base = 'host'\n{}",
        script_suite("x", "python3 ids.py")
    ));
    for (command, level) in on_each_host(&world, "t") {
        let results = world.results_of(command).expect(0);
        assert_eq!(
            results.field("output")["x"],
            "ok EPERM\nENOENT\n",
            "{level}"
        );
    }

    // In a user namespace of the test's own, the ids that it maps are valid.
    let nested = "touch file; unshare --map-user 7 --map-group 7 chown 7:7 file";
    world.pack(&format!("base = 'host'\n{}", script_suite("x", nested)));
    world.results("t").expect(0);
}

#[test]
fn a_test_has_its_own_loopback_shared_memory_and_terminals() {
    let world = World::new();
    let script = "import socket, pty, os, multiprocessing\ns = socket.create_server(('localhost', 8080)); socket.create_connection((socket.gethostname(), 8080))\n\
        pty.openpty(); multiprocessing.Lock(); m = os.statvfs('/dev/shm'); assert m.f_blocks * m.f_bsize > 1 << 30; open('/dev/stdout', 'w').write('ok')";
    world.pack(&format!(
        "[[suite]]\nname = 'x'\nkind = 'command'\ncommand = {}",
        serde_json::json!(["python3", "-c", script])
    ));
    assert_eq!(
        world.results("t --repeat 4").expect(0).field("output")["x"],
        "ok"
    );
}

#[test]
fn a_network_goes_to_the_next_process_only_as_it_was_found() {
    let world = World::new();
    let looks =
        "readlink /proc/self/ns/net >> \"$SHARED/seen\"; grep -Eq '^ *lo:( +0){16}$' /proc/net/dev";
    let sends = format!("{looks}; echo > /dev/udp/127.0.0.1/9");
    world.pack(&(script_suite("looks", looks) + &script_suite("sends", &sends)));
    let options = format!("-j1 --repeat 4 --sandbox namespaces {}", world.shared());
    world.rockrun(&format!("t -k looks {options}")).expect(0);
    assert_eq!(world.shell("sort -u shared/seen | wc -l"), "1\n");
    world.rockrun(&format!("t -k sends {options}")).expect(0);
}

#[test]
fn only_the_user_grants_variables_and_folders() {
    let mut world = World::new();
    world.set("PASSED", "from-the-shell");
    world.write("vars", "\u{feff}# comment\r\nFILED=\"from a file\"\r\n");
    let data = world.write("data/file", "mounted");
    let script = format!(
        r#"test "$PASSED|$FILED|$SET" = "from-the-shell|from a file|a=b"; cat '{0}'; ! echo x 2>/dev/null >> '{0}'"#,
        data.display()
    );
    world.pack(&script_suite("x", &script));
    world.results("t").expect(1);
    for (command, _) in on_each_host(
        &world,
        "t --env PASSED --env-file vars --env SET=a=b --mount data",
    ) {
        assert_eq!(
            world.results_of(command).expect(0).field("output")["x"],
            "mounted"
        );
    }
    for key in ["network = true", "mount = ['/']"] {
        world.write("rockrun.toml", script_suite("x", "true") + key);
        world.rockrun("pack").expect(2).says("unknown field");
    }
}

#[test]
fn gtest_passes_under_landlock_with_death_tests_and_all() {
    for parent in ["/tmp", "/dev/shm"] {
        let world = World::under(parent.as_ref());
        world.pack_gtest("A.pass A.death A.segv A.fakeok_fail A.skip", "");
        let results = world.results_of(denying(world.command("t"), &DOCKER));
        results.expect(1).statuses(
            "A.pass=passed A.death=passed A.segv=crashed A.fakeok_fail=failed A.skip=skipped",
        );
    }
}

#[test]
fn no_confinement_must_be_asked_for() {
    let world = World::new();
    world.pack(&script_suite("x", "true"));
    let bare = |line| {
        denying(
            world.command(line),
            &[libc::SYS_unshare, libc::SYS_landlock_create_ruleset],
        )
    };
    finish(&mut bare("t")).expect(3).says("--no-sandbox");
    finish(&mut bare("host")).expect(3).says("sandbox: none");
    assert_eq!(
        world.results_of(bare("t --no-sandbox")).expect(0).json["hosts"][0]["sandbox"],
        "none"
    );
    finish(&mut denying(
        world.command("t --sandbox namespaces"),
        &DOCKER,
    ))
    .expect(3)
    .says("apparmor_restrict_unprivileged_userns");
    finish(&mut denying(world.command("host"), &DOCKER))
        .expect(0)
        .says("sandbox: landlock")
        .says("fix:");
}

#[test]
fn thread_sanitizer_works() {
    let world = World::new();
    // The sanitizer can miss two writes that come at the very same time.
    world.write("race.c", "#include <pthread.h>\n#include <unistd.h>\nint x; void* f(void* p){x++; return 0;}\nint main(){pthread_t t; pthread_create(&t,0,f,0); usleep(50000); x++; pthread_join(t,0);}");
    world.shell("mkdir dist; cc -fsanitize=thread race.c -o dist/race");
    world.pack("[[suite]]\nname = 'race'\nkind = 'command'\ncommand = ['./race']");
    world
        .results("t")
        .expect(1)
        .says("ThreadSanitizer: data race");
}
