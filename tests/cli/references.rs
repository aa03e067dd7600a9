//! What runs is what was asked for.

use crate::support::{World, script_suite, servers};

fn pack(world: &World, script: &str) -> String {
    world.pack(&format!("base = 'host'\n{}", script_suite("x", script)))
}

fn resolved(world: &World) -> String {
    world.results("t").json["bundle"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn of_a_tag_packed_here_and_the_registrys_the_later_wins() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    pack(&world, "false");
    world.rockrun("push t").expect(0);
    let fix = pack(&world, "true");
    world
        .rockrun("t")
        .expect(0)
        .says("newer than the registry's");

    world.switch_store("builder");
    let next_night = pack(&world, "echo next");
    world.rockrun("push t").expect(0);
    world.switch_store("store");
    assert_eq!(resolved(&world), next_night);
    // Packing the same files again counts as packing them now.
    assert_eq!(pack(&world, "true"), fix);
    assert_eq!(resolved(&world), fix);
    let other = world.rockrun("pack --from t --rules /dev/null").hash();
    world
        .rockrun(&format!("push {next_night} --tag t"))
        .expect(0);
    assert_eq!((resolved(&world), other), (next_night, fix));
}

#[test]
fn a_pulled_tag_never_stands_in_for_a_registrys() {
    let mut world = World::new();
    let hash = pack(&world, "true");
    world.rockrun("push t --registry registry").expect(0);
    world
        .rockrun("t --registry elsewhere")
        .expect(0)
        .says("packed here");
    world.switch_store("host");
    world.rockrun("pull t --registry registry").expect(0);
    world.folder("unmounted");
    for registry in ["unmounted", "mistyped"] {
        world
            .rockrun(&format!("t --registry {registry}"))
            .expect(3)
            .says(&hash[..12]);
    }
    world.rockrun("t").expect(0);
}

#[test]
fn a_push_through_a_proxy_moves_the_tag_or_fails() {
    let mut world = World::new();
    world.set("ROCKRUN_TOKEN", "secret");
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    let locations = format!(
        "absolute_redirect off; client_max_body_size 0;
         location /new/ {{ proxy_pass {address}/; }}
         location ~ ^/moved/(.*) {{ return 301 /new/$1; }}
         location /deaf/ {{ if ($request_method = POST) {{ return 200; }} proxy_pass {address}/; }}"
    );
    let (_nginx, proxy) = servers::nginx(&world, "registry", &locations);
    let hash = pack(&world, "true");
    world
        .rockrun(&format!("push t --registry {proxy}/moved"))
        .expect(0);
    assert!(world.read("registry/tags/t").starts_with(&hash));
    pack(&world, "false");
    world
        .rockrun(&format!("push t --registry {proxy}/deaf"))
        .expect(3)
        .says("does not show it");
}

#[test]
fn repacking_ignores_no_input_and_drops_no_rule() {
    let world = World::new();
    world.write(
        "skips.toml",
        "[[rule]]\ntests = ['x']\naction = 'skip'\nreason = 'r'",
    );
    pack(&world, "false");
    world
        .rockrun("pack --from t --rules skips.toml --tag t")
        .expect(0);
    world
        .rockrun("pack --from t dist")
        .expect(2)
        .says("cannot pack dist");
    world
        .rockrun("pack --from t --rules skips.toml dist")
        .expect(2)
        .says("cannot pack dist");
    world
        .rockrun("pack --from t")
        .expect(2)
        .says("needs a policy");
    world
        .rockrun("pack --from t --rules skips.toml -C Release")
        .expect(2);
    world.results("t").expect(0).statuses("x=excluded");
}

#[test]
fn slurm_takes_no_shard_of_other_work_for_its_own() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    let passing = pack(&world, "true");
    world.rockrun("t --group g --publish").expect(0);
    world
        .rockrun(&format!("slurm {passing} --group g"))
        .expect(0);
    world
        .rockrun(&format!("slurm {passing} --group g --shards 2"))
        .expect(2)
        .says("from a split into 1");
    world
        .rockrun(&format!("slurm {passing} --group g -- -k y"))
        .expect(2)
        .says("with the selection");
    pack(&world, "false");
    world.rockrun("push t").expect(0);
    world
        .rockrun("slurm t --group g")
        .expect(2)
        .says(&passing[..12]);
}
