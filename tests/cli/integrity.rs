//! Nothing unverified runs.

use std::fs;

use crate::support::{World, script_suite, servers};

fn published() -> (World, String) {
    let world = World::new();
    world.shell("mkdir -p dist/sub; seq 1000000 > dist/large; echo small > dist/sub/small; ln -s large dist/link");
    let script = r#"trap 'touch "$SHARED/ran"' EXIT; cat sub/small; tail -n1 link; ls . sub"#;
    let hash = world.pack(&script_suite("x", script));
    world.rockrun("push t --registry registry").expect(0);
    (world, hash)
}

fn damage_packs(world: &World, folder: &str) {
    world.shell(&format!(
        "for pack in {folder}/packs/*; do printf XXXX | dd of=$pack bs=1 seek=40 conv=notrunc status=none; done"
    ));
}

#[test]
fn damage_survives_no_push_and_spreads_to_no_later_night() {
    for through_server in [false, true] {
        let (mut world, _) = published();
        world.set("ROCKRUN_TOKEN", "secret");
        let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
        world.set(
            "ROCKRUN_REGISTRY",
            if through_server { &address } else { "registry" },
        );
        damage_packs(&world, "registry");
        world.rockrun("push t").expect(0).says("damaged content");
        world.rockrun("verify t").expect(0);
        damage_packs(&world, "registry");
        world.write("dist/more", "the next night");
        world.rockrun("pack --tag t").expect(0);
        world.rockrun("push t").expect(0).says("damaged content");
        world.rockrun("verify t").expect(0);
    }
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn repair_mends_a_bucket() {
    let (mut world, _) = published();
    let _bucket = servers::s3(&mut world);
    world
        .env
        .insert("ROCKRUN_REGISTRY".into(), "s3://bucket/nightly".into());
    world.rockrun("push t").expect(0);
    damage_packs(&world, "registry");
    let endpoint = &world.env["AWS_ENDPOINT_URL"];
    world.shell(&format!(
        r#"cd registry; for pack in packs/*; do curl -fsS --aws-sigv4 aws:amz:us-east-1:s3 -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" \
           -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -T $pack {endpoint}/bucket/nightly/$pack; done"#
    ));
    world.rockrun("verify t").expect(3).says("push --repair");
    world
        .rockrun("push t --repair")
        .expect(0)
        .says("damaged content");
    world.rockrun("verify t").expect(0);
}

const SOUND: &str = "small\n1000000\n.:\nlarge\nlink\nsub\n\nsub:\nsmall\n";

#[test]
fn any_damage_in_a_registry_stops_the_run_is_named_and_is_mended_by_a_push() {
    let (mut world, hash) = published();
    let mut rng = fastrand::Rng::with_seed(11);
    let files: Vec<_> = ["objects", "indexes", "packs"]
        .iter()
        .flat_map(|area| world.files(&format!("registry/{area}")))
        .collect();
    assert_eq!(files.len(), 9);
    for (path, number) in files.iter().flat_map(|path| [path; 3]).zip(0..) {
        let sound = fs::read(path).unwrap();
        let (mut damaged, at) = (sound.clone(), rng.usize(..sound.len()));
        match number % 3 {
            0 => fs::write(path, (damaged[at] ^= 1 << rng.u8(..8), damaged).1).unwrap(),
            1 => fs::write(path, &sound[..at]).unwrap(),
            _ => fs::remove_file(path).unwrap(),
        }
        world.switch_store(&format!("store-{number}"));
        let name = path.file_name().unwrap().to_str().unwrap();
        world
            .rockrun(&format!("{hash} --registry registry {}", world.shared()))
            .expect(3)
            .says(name);
        world
            .rockrun(&format!("verify {hash} --registry registry"))
            .expect(3)
            .says(name);
        assert!(!world.path("shared/ran").exists());
        world.switch_store("store");
        world.rockrun("push t --registry registry").expect(0);
        world.rockrun("verify t --registry registry").expect(0);
    }
    world.switch_store("host");
    assert_eq!(
        world
            .results(&format!("t --registry registry {}", world.shared()))
            .expect(0)
            .field("output")["x"],
        SOUND
    );
}

#[test]
fn whatever_is_done_to_the_cache_is_mended_before_use() {
    let (mut world, _) = published();
    world.switch_store("host");
    world.set("ROCKRUN_REGISTRY", "registry");
    let run = || {
        assert_eq!(
            world
                .results(&format!("t {}", world.shared()))
                .expect(0)
                .field("output")["x"],
            SOUND
        )
    };
    let damages = [
        "cp -p sub/small /dev/shm/$$; echo SMALL > sub/small; touch -r /dev/shm/$$ sub/small; rm /dev/shm/$$",
        "printf X | dd of=large bs=1 seek=6888890 conv=notrunc status=none",
        "truncate -s 10 large",
        "rm sub/small; echo other > sub/small",
        "echo extra > sub/extra; touch -d 2000-01-01T00:00:00Z sub",
        "ln -sfn sub/small link",
        "rm -r sub; ln -s /etc sub",
        "chmod 0 large",
        "rm -r ../../files/*",
        "for object in ../../objects/*; do echo >> $object; done; echo > ../../files/stamps",
    ];
    run();
    for damage in damages {
        println!("{damage}");
        world.shell(&format!("cd $(dirname host/trees/*/large); {damage}"));
        run();
    }
    world.shell("echo SMALL > \"$(ls host/trees/*/sub/small)\"");
    world.rockrun("verify t").expect(3).says("sub/small");
    run();
    world.rockrun("verify t").expect(0).says("are sound");
}

#[test]
fn a_damaged_local_pack_is_mended_by_packing_again_or_from_the_registry() {
    let (world, hash) = published();
    let damage = || damage_packs(&world, "store");
    damage();
    world
        .rockrun(&format!("t {}", world.shared()))
        .expect(3)
        .says("is corrupt");
    world
        .rockrun("push t --registry second")
        .expect(3)
        .says("is corrupt");
    assert_eq!(world.rockrun("pack").hash(), hash);
    world.rockrun("verify t").expect(0);
    damage();
    world
        .rockrun(&format!("t --registry registry {}", world.shared()))
        .expect(0);
}

#[test]
fn a_file_that_was_packed_once_and_removed_is_never_published() {
    let world = World::new();
    let mut secret = [0; 64];
    fastrand::Rng::with_seed(1).fill(&mut secret);
    world.write("dist/key", secret);
    world.shell("seq 1000000 > dist/large; echo a > dist/a; sleep 2.1");
    world.pack(&script_suite("x", "true"));
    world.shell("rm dist/key");
    world.pack(&script_suite("x", "true"));
    world.rockrun("push t --registry registry").expect(0);
    let holds = |folder| {
        world.files(folder).iter().any(|path| {
            fs::read(path)
                .unwrap()
                .windows(64)
                .any(|bytes| bytes == secret)
        })
    };
    assert_eq!((holds("store/packs"), holds("registry")), (true, false));
}

#[test]
fn only_the_artifacts_that_selected_suites_need_are_fetched() {
    let mut world = World::new();
    world.write("dist/near", "near");
    world.write("extra/far", "far");
    world.pack(&format!(
        "[[artifact]]\npath = 'extra'\n{}needs = ['dist']\n{}",
        script_suite("one", "cat near"),
        script_suite("both", "cat far")
    ));
    world.rockrun("push t --registry registry").expect(0);
    world.switch_store("host");
    world.results("t --registry registry -k one").expect(0);
    assert_eq!(
        world.shell(&format!(
            "ls host/files | grep -c {} || true",
            blake3::hash(b"far")
        )),
        "0\n"
    );
    world.rockrun("pull t --registry registry").expect(0);
    world.results("t").expect(0);
    // A host that has only the files can still publish them.
    world.rockrun("push t --registry mirror").expect(0);
    world.rockrun("verify t --registry mirror").expect(0);
}
