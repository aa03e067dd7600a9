//! Kills, full disks, races and servers that misbehave; and clean-up.

use std::{os::unix::process::ExitStatusExt, thread, time::Duration};

use fastrand::Rng;

use crate::{
    remotes::night,
    support::{
        ROCKRUN, World, script_suite,
        servers::{self, Proxy},
    },
};

/// The system calls by which rockrun publishes a file, fills the cache, and removes things.
const RENAME: &str = "/rename";
const WRITE: &str = "pwrite64";
const UNLINK: &str = "/unlink";

/// Kills a command as one of its threads is about to make this call for the `nth` time, and checks
/// that it got that far.
#[track_caller]
fn kill_at(world: &World, line: &str, call: &str, nth: u32) {
    let strace = format!(
        "-f -o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={nth} {ROCKRUN} {line}"
    );
    let finished = world.program("strace", &strace).output().unwrap();
    assert_eq!(
        finished.status.signal(),
        Some(libc::SIGKILL),
        "`{line}` ended before {call} {nth}: {finished:?}"
    );
}

/// Whatever bundles the registry shows are whole.
fn all_published_are_whole(world: &World) {
    for object in world.files("registry").iter().filter(|path| {
        path.parent().unwrap().ends_with("objects")
            && std::fs::read(path).unwrap().starts_with(b"RKRNbndl")
    }) {
        let mut verify = world.command(&format!(
            "verify {} --registry registry",
            object.file_name().unwrap().display()
        ));
        crate::support::finish(verify.env("ROCKRUN_HOME", "empty")).expect(0);
    }
}

#[test]
fn a_kill_at_any_moment_loses_nothing_and_the_next_command_works() {
    let mut world = World::new();
    world.folder("registry");
    for round in 1..=4 {
        world.switch_store("builder");
        night(&world, round);
        world.write("dist/more", round.to_string());
        world.shell("rm builder/sources/*");
        for nth in 1..=5 {
            kill_at(&world, "pack --tag t", RENAME, nth);
        }
        let hash = world.rockrun("pack --tag t").hash();
        // Each push gets one file further than the one before.
        for nth in [1, 2, 2] {
            kill_at(&world, "push t --registry registry", RENAME, nth);
            all_published_are_whole(&world);
        }
        world.rockrun("push t --registry registry").expect(0);
        if round > 1 {
            kill_at(&world, "gc --keep 1 --registry registry", UNLINK, round);
            kill_at(&world, "gc --max-size 0 --registry registry", UNLINK, round);
            all_published_are_whole(&world);
        }
        world.switch_store("host");
        kill_at(&world, "pull t --registry registry", WRITE, 1);
        kill_at(&world, "t -k x --registry registry", WRITE, 2);
        kill_at(&world, "t -k x --registry registry", RENAME, round + 1);
        assert_eq!(
            world.results("t -k x --registry registry").expect(0).json["bundle"],
            hash
        );
    }
    assert_eq!(
        world.shell("find host/tmp host/active -mindepth 1 -maxdepth 1 -type d"),
        ""
    );
}

#[test]
fn a_server_that_is_killed_keeps_what_it_acknowledged() {
    let (mut world, mut rng) = (World::new(), Rng::with_seed(3));
    world.set("ROCKRUN_TOKEN", "secret");
    let line = format!("registry --listen 127.0.0.1:{}", servers::free_port());
    for round in 1..=4 {
        let (hash, (server, address)) = (night(&world, round), world.serve(&line));
        thread::scope(|scope| {
            let pushing = scope.spawn(|| world.rockrun(&format!("push t --registry {address}")));
            thread::sleep(Duration::from_millis(rng.u64(..300)));
            drop(server);
            world.folder("registry");
            all_published_are_whole(&world);
            let _restarted = world.serve(&line);
            pushing.join().unwrap().expect(0);
        });
        world.rockrun("verify t --registry registry").expect(0);
        assert!(world.read("registry/tags/t").contains(&hash));
    }
}

#[test]
fn a_full_disk_is_named_and_costs_nothing() {
    let world = World::new();
    night(&world, 1);
    world.rockrun("push t --registry registry").expect(0);
    // A small tmpfs, in a namespace of the test's own, fills up and is then made larger.
    let script = format!(
        r#"mkdir small; for step in "ROCKRUN_HOME=small {ROCKRUN} pack" "{ROCKRUN} push t --registry small" "ROCKRUN_HOME=small {ROCKRUN} pull t --registry registry"; do
               mount -t tmpfs -o size=9m none small
               env $step 2>&1 | grep -c 'No space left'; echo ${{PIPESTATUS[0]}}
               mount --options-mode ignore -o remount,size=99m small
               hash=$(env $step 2>/dev/null)
               ROCKRUN_HOME=small {ROCKRUN} verify $hash | grep -c sound; umount small
           done"#
    );
    world.write("script", script);
    assert_eq!(
        world.shell("unshare -Urm bash script"),
        "1\n3\n1\n".repeat(3)
    );
}

#[test]
fn sixteen_processes_share_a_store_while_it_is_cleaned() {
    let mut world = World::new();
    let nights = [1, 2].map(|number| {
        (
            night(&world, number),
            world.rockrun("push t --registry registry").expect(0),
        )
            .0
    });
    world.switch_store("host");
    world.set("ROCKRUN_REGISTRY", "registry");
    let lines = [
        format!("{} -k x", nights[0]),
        format!("{} -k x --publish", nights[1]),
        "pull t".into(),
        "gc --max-size 0".into(),
        "pack".into(),
        "gc --keep 2".into(),
    ];
    thread::scope(|scope| {
        for (line, world) in lines.iter().cycle().take(16).zip(std::iter::repeat(&world)) {
            scope.spawn(move || (0..3).for_each(|_| drop(world.rockrun(line).expect(0))));
        }
    });
    world.rockrun("verify t").expect(0);
    all_published_are_whole(&world);
}

#[test]
fn a_registry_is_cleaned_during_pushes_through_a_server() {
    let mut world = World::new();
    world.set("ROCKRUN_TOKEN", "secret");
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    let done = std::sync::atomic::AtomicBool::new(false);
    thread::scope(|scope| {
        let pushing = scope.spawn(|| {
            (1..=4).for_each(|number| {
                drop((
                    night(&world, number),
                    world
                        .rockrun(&format!("push t --registry {address}"))
                        .expect(0),
                ))
            })
        });
        while !done.swap(pushing.is_finished(), std::sync::atomic::Ordering::Relaxed) {
            world.rockrun("gc --keep 1 --registry registry").expect(0);
        }
    });
    world.rockrun("verify t --registry registry").expect(0);
    all_published_are_whole(&world);
}

#[test]
fn a_server_that_misbehaves_now_and_then_is_outlasted_and_one_that_always_does_is_named() {
    let mut world = World::new();
    let hash = night(&world, 1);
    world.rockrun("push t --registry registry").expect(0);
    let (_nginx, address) = servers::nginx(&world, "registry", "");
    type Fault = fn(Vec<u8>) -> Vec<u8>;
    let faults: [(Fault, &str); 3] = [
        (
            |mut response| (response.truncate(response.len() - 9), response).1,
            "broke off",
        ),
        (
            |mut response| (*response.iter_mut().nth_back(20).unwrap() ^= 4, response).1,
            "is corrupt",
        ),
        (
            |_| b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".to_vec(),
            "503",
        ),
    ];
    for (fault, message) in faults {
        let mut asked = std::collections::HashSet::new();
        let sometimes = Proxy::new(&address, true, move |head, response| {
            if asked.insert(head.to_owned()) {
                fault(response)
            } else {
                response
            }
        });
        world.switch_store(message);
        world
            .results(&format!("{hash} -k x --registry {}", sometimes.address))
            .expect(0);
        let always = Proxy::new(&address, true, move |head, response| {
            if head.contains("/packs/") {
                fault(response)
            } else {
                response
            }
        });
        world.switch_store(&format!("never {message}"));
        world
            .rockrun(&format!("{hash} -k x --registry {}", always.address))
            .expect(3)
            .says(message);
    }
    world.switch_store("no ranges");
    world
        .results(&format!(
            "{hash} -k x --registry {}",
            Proxy::new(&address, false, |_, response| response).address
        ))
        .expect(0);
}

#[test]
fn a_broken_transfer_resumes_within_a_file() {
    let mut world = World::new();
    let hash = night(&world, 1);
    world.rockrun("push t --registry registry").expect(0);
    let (_nginx, address) = servers::nginx(&world, "registry", "");
    let mut large = 0;
    let dying = Proxy::new(&address, true, move |_, response| {
        large += usize::from(response.len() > 4 << 20);
        if large > 3 && response.len() > 4 << 20 {
            b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n".to_vec()
        } else {
            response
        }
    });
    world.switch_store("host");
    world
        .rockrun(&format!("pull {hash} --registry {}", dying.address))
        .expect(3);
    let sound = Proxy::new(&address, true, |_, response| response);
    world
        .results(&format!("{hash} -k x --registry {}", sound.address))
        .expect(0);
    assert!(sound.bytes() < 7 << 20);
}

#[test]
fn a_stalled_transfer_is_tried_again() {
    let mut world = World::new();
    let hash = world.pack(&format!("base = 'host'\n{}", script_suite("x", "true")));
    world.rockrun("push t --registry registry").expect(0);
    let (_nginx, address) = servers::nginx(&world, "registry", "");
    let mut first = true;
    let stalling = Proxy::new(&address, true, move |_, response| {
        (
            thread::sleep(Duration::from_secs(if std::mem::take(&mut first) {
                21
            } else {
                0
            })),
            response,
        )
            .1
    });
    world.switch_store("host");
    world
        .rockrun(&format!("pull {hash} --registry {}", stalling.address))
        .expect(0);
    assert_eq!(
        stalling
            .seen
            .lock()
            .unwrap()
            .iter()
            .filter(|(head, _)| head.contains(&format!("objects/{hash}")))
            .count(),
        2
    );
}

#[test]
fn an_oversized_index_is_refused_unread() {
    let mut world = World::new();
    night(&world, 1);
    world.rockrun("push t --registry registry").expect(0);
    world.shell("truncate -s 20G registry/indexes/*");
    let (_nginx, address) = servers::nginx(&world, "registry", "");
    world.switch_store("host");
    ["registry", &address].iter().for_each(|registry| {
        drop(
            world
                .rockrun(&format!("pull t --registry {registry}"))
                .expect(3)
                .says("larger than the limit"),
        )
    });
}

#[test]
fn cleaning_a_store_keeps_tags_and_only_copies() {
    let world = World::new();
    let [pushed, unpushed, tagged] =
        [1, 2, 3].map(|number| (night(&world, number), world.results("t")).0);
    world
        .rockrun(&format!("push {pushed} --registry registry"))
        .expect(0);
    let size = || {
        world
            .shell("du -sm store | cut -f1")
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    let before = size();
    world
        .rockrun("gc --max-size 0 --dry-run")
        .expect(0)
        .says("would free 56.")
        .says("stay because no other copy is known");
    assert_eq!(size(), before);
    world
        .rockrun("gc --max-size 80MB")
        .expect(0)
        .says("freed 37.");
    world
        .rockrun("gc --max-size 0 --registry registry")
        .expect(0);
    world.rockrun("show").says("3 bundles").says("3 runs");
    world.results(&format!("{unpushed} -k x")).expect(0);
    world
        .rockrun("gc --max-size 0 --only-copies")
        .expect(0)
        .says(&format!("removed {unpushed}"))
        .says(&format!("removed {pushed}"));
    assert!(size() < 22);
    world.results(&format!("{tagged} -k x")).expect(0);
}

#[test]
fn cleaning_a_registry_keeps_what_tags_and_kept_runs_need() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    let nights = [1, 2, 3, 4].map(|number| {
        (
            night(&world, number),
            world.rockrun("push t").expect(0),
            world.results("t --publish").run().to_owned(),
        )
    });
    world
        .rockrun(&format!("push {} --tag famous-failure", nights[0].2))
        .expect(0);
    world.switch_store("host");
    let archived = world
        .rockrun("gc --older-than 1d")
        .expect(0)
        .says("archived 3 trees");
    assert!(!archived.out.contains("removed"));
    world
        .rockrun("gc --keep 2 --dry-run")
        .expect(0)
        .says(&format!("would remove {}", nights[1].0));
    let removed = world
        .rockrun("gc --keep 2")
        .expect(0)
        .says(&nights[1].0)
        .says(&nights[1].2)
        .out;
    assert_eq!(removed.lines().count(), 3);
    [0, 2, 3]
        .iter()
        .for_each(|&at| drop(world.rockrun(&format!("verify {}", nights[at].2)).expect(0)));
    world
        .rockrun("gc --older-than 1ms")
        .expect(0)
        .says(&nights[2].0);
    world
        .rockrun("replay famous-failure --expect identical")
        .expect(0);
    world.results("t -k x").expect(0);
}
