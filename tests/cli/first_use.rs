//! A host fetches a file when a test first needs it, and no test can tell.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use crate::support::{
    Running, World,
    devices::denying,
    fixtures, script_suite,
    servers::{self, Proxy},
};

const LEVELS: [&str; 2] = ["namespaces", "landlock"];

/// Noise that compresses to no less than itself.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Publishes the tag `t`, and moves to an empty store behind a proxy.
fn publish(
    world: &mut World,
    meddle: impl FnMut(&str, Vec<u8>) -> Vec<u8> + Send + 'static,
) -> (Running, Proxy) {
    world.rockrun("push t --registry registry").expect(0);
    let (server, address) = servers::nginx(world, "registry", "");
    let proxy = Proxy::new(&address, true, meddle);
    world.set("ROCKRUN_REGISTRY", &proxy.address);
    world.switch_store("host");
    (server, proxy)
}

fn pack_requests(proxy: &Proxy) -> usize {
    let seen = std::mem::take(&mut *proxy.seen.lock().unwrap());
    seen.iter()
        .filter(|(head, _)| head.contains("/packs/"))
        .count()
}

fn check_each_way(level: &str, own_ways: &str) {
    let common = "openat openat2 in-root chdir symlink own-symlink proc-fd proc-cwd link rename exchange \
        truncate chmod chown utimes xattr undumpable exec fexecve interpreter";
    let older = if cfg!(target_arch = "x86_64") {
        "open"
    } else {
        ""
    };
    let ways: Vec<&str> = [common, older, own_ways]
        .into_iter()
        .flat_map(str::split_whitespace)
        .collect();
    let mut world = World::new();
    world.write("dist/deep/er/data", "content\n");
    world.write("dist/deep/er/program", "#!/bin/sh\necho content\n");
    world.shell("mkdir dist/links; ln -s ../deep/er dist/links/folder");
    // The program lies outside the bundle, so nothing is fetched along with it.
    world.install(
        &fixtures::compile("tests/fixtures/reach.c", ""),
        "shared/reach",
    );
    let suite = |way: &&str| {
        script_suite(
            way,
            &format!(r#"trap 'touch "$SHARED/went-on"' EXIT; "$SHARED/reach" {way}"#),
        )
    };
    world.pack(&format!(
        "base = 'host'\n{}",
        ways.iter().map(suite).collect::<String>()
    ));
    world.rockrun("push t --registry registry").expect(0);
    world.shell("cp -r registry broken; rm broken/packs/*");
    for way in ways {
        world.switch_store(&format!("store-{way}"));
        let line = format!("t --suite {way} --sandbox {level} {}", world.shared());
        world
            .rockrun(&format!("{line} --registry broken"))
            .expect(3)
            .says("packs/");
        assert!(!world.path("shared/went-on").exists(), "{way}");
        let results = world
            .results(&format!("{line} --registry registry"))
            .expect(0);
        assert_eq!(results.field("output")[way], "content\n", "{way}");
        world.shell("rm shared/went-on");
    }
}

#[test]
fn every_way_to_content_waits_for_it_in_namespaces() {
    let other_table = if cfg!(target_arch = "x86_64") {
        "32-bit"
    } else {
        ""
    };
    check_each_way(
        "namespaces",
        &format!("io_uring chroot mount {other_table}"),
    );
}

#[test]
fn every_way_to_content_waits_for_it_under_landlock() {
    check_each_way("landlock", "rename-folder");
}

#[test]
fn a_program_s_own_loader_is_fetched_before_it_starts() {
    let mut world = World::new();
    world.write("main.c", "int main(void) { return 0; }");
    // Padding gives the loader frames of its own.
    world.shell(
        "mkdir -p dist/own; cc main.c -o plain
         cp \"$(ldd plain | awk '/ld-linux/ { print $1 }')\" dist/own/loader; truncate -s 5M dist/own/loader
         cc main.c -o dist/program -Wl,--dynamic-linker=own/loader",
    );
    world.pack(&format!(
        "base = 'host'\n{}",
        script_suite("x", "./program")
    ));
    world.rockrun("push t --registry registry").expect(0);
    for level in LEVELS {
        world.switch_store(level);
        world
            .rockrun(&format!("t --registry registry --sandbox {level}"))
            .expect(0);
    }
}

#[test]
fn only_what_is_read_is_fetched_by_a_run_and_by_its_replay() {
    let mut world = World::new();
    for (name, seed) in ["read", "sub/unread", "sub/other"].into_iter().zip(0..) {
        world.write(&format!("dist/{name}"), noise(seed, 5_000_000));
    }
    let script = "stat -c '%n %s %a %Y' sub/*; ls -R >/dev/null; cksum read; head -c 6000000 /dev/urandom >\"$ROCKRUN_OUTPUT/dump\"; false";
    world.pack(&format!("base = 'host'\n{}", script_suite("x", script)));
    let (_server, proxy) = publish(&mut world, |_, response| response);
    let checksum = world.shell("cd dist; cksum read");
    for level in LEVELS {
        world.switch_store(level);
        let results = world.results(&format!("t --sandbox {level}")).expect(1);
        let listed = "sub/other 5000000 644 946684800\nsub/unread 5000000 644 946684800\n";
        assert_eq!(results.field("output")["x"], format!("{listed}{checksum}"));
        assert!((5_000_000..5_500_000).contains(&proxy.bytes()));
        world
            .rockrun(&format!("push {} --registry registry", results.run()))
            .expect(0);

        world.switch_store(&format!("desk-{level}"));
        world.rockrun(&format!("show {}", results.run())).expect(0);
        assert!(proxy.bytes() < 50_000);
        world
            .rockrun(&format!(
                "replay {} --sandbox {level} --expect identical",
                results.run()
            ))
            .expect(0);
        assert!((5_000_000..5_500_000).contains(&proxy.bytes()));
    }
    world.rockrun("pull t").expect(0);
    assert!((10_000_000..10_500_000).contains(&proxy.bytes()));
    world.rockrun("verify t --local").expect(0);
}

#[test]
fn an_earlier_run_s_footprint_is_fetched_at_the_first_miss() {
    let mut world = World::new();
    for (name, seed) in ["first", "second", "unread"].into_iter().zip(0..) {
        world.write(&format!("dist/{name}"), noise(seed, 5_000_000));
    }
    let script = "cksum first; test -e \"$SHARED/short\" || cksum second";
    let suite = format!("base = 'host'\n{}", script_suite("x", script));
    world.pack(&suite);
    world.rockrun("push t --registry registry").expect(0);
    world
        .rockrun(&format!(
            "t --registry registry --publish {}",
            world.shared()
        ))
        .expect(0);
    world.write("dist/new", "the next night");
    world.pack(&suite);
    let (_server, proxy) = publish(&mut world, |_, response| response);
    world.write("shared/short", "");
    world.rockrun(&format!("t {}", world.shared())).expect(0);
    assert!((10_000_000..10_500_000).contains(&proxy.bytes()));
}

#[test]
fn a_reader_of_everything_does_not_ask_for_each_file() {
    let mut world = World::new();
    for number in 0..3000 {
        world.write(
            &format!("dist/{}/{number}", number / 100),
            noise(number, 10_000),
        );
    }
    world.pack(&format!(
        "base = 'host'\n{}",
        script_suite("x", "cat */* | cksum")
    ));
    let (_server, proxy) = publish(&mut world, |_, response| response);
    let results = world.results("t").expect(0);
    assert_eq!(
        results.field("output")["x"],
        world.shell("cd dist; cat */* | cksum")
    );
    assert!(pack_requests(&proxy) < 20);
}

#[test]
fn a_changed_file_comes_as_a_delta_even_under_another_tag() {
    let mut world = World::new();
    let mut content = noise(1, 5_000_000);
    world.write("dist/library", &content);
    let suite = format!("base = 'host'\n{}", script_suite("x", "cksum library"));
    world.pack(&suite);
    let (_server, proxy) = publish(&mut world, |_, response| response);
    world.rockrun("t").expect(0);

    world.switch_store("store");
    content[1000] ^= 1;
    world.write("dist/library", &content);
    world.pack(&suite);
    world
        .rockrun("push t --registry registry --tag pull-7 --base absent")
        .expect(3)
        .says("the tag `absent`");
    world
        .rockrun("push t --registry registry --tag pull-7 --base t")
        .expect(0);
    world.switch_store("host");
    proxy.bytes();
    let results = world.results("pull-7").expect(0);
    assert_eq!(
        results.field("output")["x"],
        world.shell("cd dist; cksum library")
    );
    assert!(proxy.bytes() < 50_000);
}

#[test]
fn waiting_for_files_counts_against_no_limit() {
    let mut world = World::new();
    world.install(fixtures::gtest(), "dist/bin/standin");
    for (name, seed) in ["one", "two"].into_iter().zip(0..) {
        world.write(&format!("dist/{name}"), noise(seed, 4_200_000));
    }
    let suites = [
        crate::support::gtest_suite("g", "A.pass"),
        script_suite("patient", "cksum one"),
        script_suite("impatient", "timeout 1 cksum two"),
    ];
    world.pack(&format!("base = 'host'\n{}", suites.concat()));
    let (_server, _proxy) = publish(&mut world, |head, response| {
        if head.contains("/packs/") {
            std::thread::sleep(Duration::from_secs(4));
        }
        response
    });
    let results = world
        .results("t -j1 --timeout 3 --startup-timeout 3")
        .expect(0)
        .statuses("A.pass=passed patient=passed impatient=passed")
        .says("impatient ran again, since it failed after waiting for files");
    for timed in results.cases().iter().chain(results.processes()) {
        assert!(timed["duration"].as_f64().unwrap() < 3.0, "{timed}");
    }
}

#[test]
fn an_interruption_does_not_wait_for_a_download() {
    let mut world = World::new();
    world.write("dist/large", noise(1, 100_000_000));
    world.pack(&format!(
        "base = 'host'\n{}",
        script_suite("x", "cksum large")
    ));
    let is_asked = Arc::new(AtomicBool::new(false));
    let asked = is_asked.clone();
    let (_server, proxy) = publish(&mut world, move |head, response| {
        if head.contains("/packs/") && !asked.swap(true, Ordering::Relaxed) {
            std::thread::sleep(Duration::from_secs(2));
        }
        response
    });
    let mut run = Running(
        world
            .command("t --json results.json")
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap(),
    );
    crate::support::eventually("the download starts", || is_asked.load(Ordering::Relaxed));
    world.shell(&format!("kill -INT {}", run.0.id()));
    assert_eq!(run.0.wait().unwrap().code(), Some(3));
    assert!(world.read("results.json").contains("not-run"));
    assert!(proxy.bytes() < 90_000_000);
}

#[test]
fn hosts_that_share_a_store_fill_it_together() {
    let mut world = World::new();
    for number in 0..12 {
        world.write(
            &format!("dist/{}/{number}", number % 3),
            noise(number, 1_500_000 * (1 + number as usize % 4)),
        );
    }
    world.pack(&script_suite("x", "cat */* | cksum"));
    world.rockrun("push t --registry registry").expect(0);
    world.switch_store("host");
    world.shell(&format!(
        "for n in 1 2 3 4; do {0} t --registry registry --json $n.json >/dev/null & done
         {0} pull t --registry registry; for n in 1 2 3 4; do wait -n || test $? = 127; done",
        crate::support::ROCKRUN
    ));
    let checksum = world.shell("cd dist; cat */* | cksum");
    for number in 1..=4 {
        assert!(
            world
                .read(&format!("{number}.json"))
                .contains(checksum.trim())
        );
    }
}

#[test]
fn a_host_that_cannot_observe_fetches_everything_first() {
    let mut world = World::new();
    world.write("dist/read", "content\n");
    world.write("dist/sub/unread", noise(1, 5_000_000));
    let hash = world.pack(&script_suite("x", "cat read; ls sub"));
    world.rockrun("push t --registry registry").expect(0);
    for level in LEVELS {
        world.switch_store(level);
        let denied = |line: &str| {
            denying(
                world.command(&format!("{line} --sandbox {level}")),
                &[libc::SYS_openat2],
            )
        };
        crate::support::finish(&mut denied("host")).says("runs fetch every file first");
        let results = world.results_of(denied("t --registry registry")).expect(0);
        assert_eq!(results.field("output")["x"], "content\nunread\n");
        world.rockrun(&format!("verify {hash} --local")).expect(0);
        world
            .rockrun(&format!(
                "explain {hash} x --changed-since {}",
                results.run()
            ))
            .says("has no footprint");
    }
}

#[test]
fn signals_interrupt_only_the_calls_that_they_would_outside() {
    let world = World::new();
    world.install(
        &fixtures::compile("tests/fixtures/signalled.c", ""),
        "dist/signalled",
    );
    world.pack(&script_suite("x", "./signalled"));
    for level in LEVELS {
        world
            .rockrun(&format!("t --timeout 60 --sandbox {level}"))
            .expect(0);
    }
}
