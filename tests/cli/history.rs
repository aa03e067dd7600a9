//! Old nights take little room, in a registry and in the local store, and new ones little upload.

use std::{thread, time::Duration};

use crate::{
    remotes::night,
    support::{ROCKRUN, Running, World, servers},
};

const NIGHT: u64 = 18 << 20;

fn size(world: &World, path: &str) -> u64 {
    let said = world.shell(&format!("du -sb {path} | cut -f1"));
    said.trim().parse().unwrap()
}

fn publish(world: &World, numbers: std::ops::RangeInclusive<u32>) -> Vec<String> {
    let mut nights = Vec::new();
    for number in numbers {
        nights.push(night(world, number));
        world.rockrun("push t").expect(0);
    }
    nights
}

#[test]
fn archived_nights_run_and_replay_from_a_static_server() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    let mut nights = publish(&world, 1..=1);
    let run = world.results("t --publish").expect(1).run().to_owned();
    nights.extend(publish(&world, 2..=6));
    world
        .rockrun("gc --keep 10")
        .expect(0)
        .says("archived 5 trees");
    assert!(size(&world, "registry") < NIGHT * 11 / 10);

    let (_nginx, address) = servers::nginx(&world, "registry", "");
    world.set("ROCKRUN_REGISTRY", &address);
    for (number, night) in nights.iter().enumerate().step_by(2) {
        world.switch_store(&format!("host-{number}"));
        world.results(&format!("{night} -k x")).expect(0);
        world.rockrun(&format!("verify {night}")).expect(0);
    }
    world
        .rockrun(&format!("replay {run} --expect identical"))
        .expect(0);

    // Publishing a run leaves its night archived, and moving the tag back makes that whole.
    world.set("ROCKRUN_REGISTRY", "registry");
    world
        .results(&format!("{} -k x --publish", nights[1]))
        .expect(0);
    assert!(size(&world, "registry") < NIGHT * 11 / 10);
    world
        .rockrun(&format!("push {} --tag t", nights[1]))
        .expect(0);
    world
        .rockrun("gc --keep 10")
        .expect(0)
        .says("archived 1 tree");
    assert!(size(&world, "registry") < NIGHT * 11 / 10);
    world.rockrun(&format!("verify {run}")).expect(0);

    world.shell("for pack in $(find registry/packs -type f -size -20k); do printf XXXXXXXX | dd of=$pack bs=1 seek=9 conv=notrunc status=none; done");
    for reference in ["t", &nights[0]] {
        world
            .rockrun(&format!("verify {reference}"))
            .expect(3)
            .says("has changed");
    }
}

#[test]
fn a_clean_up_that_is_killed_or_out_of_room_or_raced_loses_nothing() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    let mut nights = publish(&world, 1..=3);
    let all_verify = |nights: &[String]| {
        for night in nights {
            world.rockrun(&format!("verify {night}")).expect(0);
        }
    };
    world.shell(&format!(
        "trap '' XFSZ; ulimit -f 1000; {ROCKRUN} gc --keep 10 || test $? = 3"
    ));
    all_verify(&nights);
    for milliseconds in [60, 150, 400] {
        let killed = Running(world.command("gc --keep 10").spawn().unwrap());
        thread::sleep(Duration::from_millis(milliseconds));
        drop(killed);
        all_verify(&nights);
    }
    let oldest = nights[0].clone();
    thread::scope(|scope| {
        let pushing = scope.spawn(|| publish(&world, 4..=5));
        let pulling = scope.spawn(|| {
            for host in 0..4 {
                world.shell(&format!("ROCKRUN_HOME=host-{host} {ROCKRUN} pull {oldest}"));
            }
        });
        while !pushing.is_finished() || !pulling.is_finished() {
            world.shell(&format!("ROCKRUN_HOME=cleaner {ROCKRUN} gc --keep 10"));
        }
        nights.extend(pushing.join().unwrap());
    });
    all_verify(&nights);
}

#[test]
fn a_server_makes_a_night_from_its_deltas_or_is_sent_all_of_it() {
    let mut world = World::new();
    world.set("ROCKRUN_TOKEN", "secret");
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    let (_nginx, without_drafts) = servers::nginx(
        &world,
        "none",
        &format!(
            "client_max_body_size 0; location / {{ proxy_pass {address}; }} \
             location /indexes/ {{ limit_except GET PUT {{ deny all; }} proxy_pass {address}; }}"
        ),
    );
    for (number, address, sent) in [
        (1, &address, "MB sent"),
        (2, &address, "kB sent"),
        (3, &without_drafts, "MB sent"),
    ] {
        let bundle = night(&world, number);
        world
            .rockrun(&format!("push t --registry {address}"))
            .expect(0)
            .says(sent);
        world.shell(&format!(
            "ROCKRUN_HOME=host-{number} {ROCKRUN} {bundle} -k x --registry registry"
        ));
    }
}

#[test]
fn a_store_stays_within_its_size_and_keeps_its_only_copies() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    world.set("ROCKRUN_STORE_SIZE", "50MB");
    let only_copy = night(&world, 9);
    let nights = publish(&world, 1..=5);
    assert!(size(&world, "store") < 4 * NIGHT);
    world
        .rockrun(&format!("verify {only_copy} --local"))
        .expect(0);

    world.switch_store("host");
    let mut runs = Vec::new();
    for night in &nights {
        runs.push(
            world
                .results(&format!("{night} -k x"))
                .expect(0)
                .run()
                .to_owned(),
        );
        assert!(size(&world, "host") < 50_000_000 + NIGHT);
    }
    for night in &nights {
        world.rockrun(&format!("pull {night}")).expect(0);
        assert!(size(&world, "host") < 50_000_000);
    }
    for run in runs {
        world.rockrun(&format!("replay {run} -k x")).expect(0);
    }
    world.set("ROCKRUN_STORE_SIZE", "lots");
    world.rockrun("show").expect(2).says("ROCKRUN_STORE_SIZE");
}
