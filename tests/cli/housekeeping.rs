//! rockrun deletes only what it made, and never an only copy.

use crate::support::{ROCKRUN, World, script_suite};

fn pack(world: &World) -> String {
    world.shell("mkdir -p dist; seq 100000 > dist/data");
    world.pack(&format!(
        "base = 'host'\n{}",
        script_suite("x", "wc -l data")
    ))
}

#[test]
fn files_that_rockrun_did_not_make_stay_in_a_store_and_in_a_registry() {
    let world = World::new();
    let hash = "5e".repeat(32);
    let mut planted = String::from(
        "tmp/notes.txt tmp/.tmpAb12Cd tmp/work-thesis/a active/work-abcdef/a pins/work-abcdef/a trees/oak/a",
    );
    for path in [
        "trees/H/a",
        "files/H.bak",
        "packs/H",
        "indexes/H",
        "deltas/H",
        "runs/H",
        "signatures/H",
        "groups/admins",
    ] {
        planted += &format!(" {}", path.replace('H', &hash));
    }
    let in_store = format!("objects/{hash} tags/v1");
    world.shell(&format!(
        "for path in $(printf 'store/%s ' {planted} {in_store}) $(printf 'registry/%s ' {planted}); do
             mkdir -p $(dirname $path); echo mine > $path; done
         find store registry -exec touch -d '2 days ago' {{}} +"
    ));
    let mine = || world.shell("grep -rlx mine store registry | sort");
    let before = mine();
    pack(&world);
    for line in [
        "t --publish",
        "show",
        "gc --max-size 0 --only-copies",
        "gc --older-than 1ms",
    ] {
        world
            .rockrun(&format!("{line} --registry registry"))
            .expect(0);
        assert_eq!(mine(), before, "{line}");
    }
    assert_eq!(world.files("registry/packs").len(), 1);
}

#[test]
fn a_bundle_keeps_its_content_unless_the_registry_has_all_of_it() {
    let mut world = World::new();
    let hash = pack(&world);
    world
        .rockrun(&format!("push {hash} --registry registry"))
        .expect(0);
    world.shell("cp -r registry partial; rm partial/packs/*");
    world.switch_store("host");
    world
        .rockrun(&format!("pull {hash} --registry registry"))
        .expect(0);
    for registry in ["", "--registry partial", "--registry host"] {
        world
            .rockrun(&format!("gc --max-size 0 {registry}"))
            .expect(0)
            .says("no other copy is known");
        world
            .rockrun(&format!("verify {hash} --local"))
            .expect(0)
            .says("1 file (");
    }
    world
        .rockrun("gc --max-size 0 --registry registry")
        .expect(0)
        .says(&format!("removed {hash}"));
}

#[test]
fn a_push_keeps_the_registrys_access_whatever_the_umask() {
    let world = World::new();
    pack(&world);
    let modes = |folder_mode: &str, umask: &str| {
        world.shell(&format!(
            "rm -rf registry; mkdir -m {folder_mode} registry; umask {umask}
             {ROCKRUN} push t --registry registry >/dev/null; {ROCKRUN} t --publish --registry registry >/dev/null
             find registry -printf '%y%m\\n' | sort -u | xargs"
        ))
    };
    assert_eq!(modes("2775", "077"), "d2775 f664\n");
    assert_eq!(modes("750", "000"), "d750 f640\n");
}

#[test]
fn a_damaged_file_in_the_store_is_set_aside_and_stops_nothing_else() {
    let world = World::new();
    for area in [
        "objects", "indexes", "tags", "runs", "groups", "timings", "sources", "made",
    ] {
        for damage in ["truncate -s 0", "truncate -s -1"] {
            world.shell("rm -rf store/[!c]*");
            pack(&world);
            world.rockrun("t --group g").expect(0);
            world.shell(&format!("{damage} store/{area}/*"));
            world.rockrun("show").expect(0);
            world.rockrun("gc").expect(0);
            pack(&world);
            world.rockrun("t --group g").expect(0);
            let is_only_a_note = ["timings", "sources", "made"].contains(&area);
            assert_eq!(
                world.path("store/damaged").exists(),
                !is_only_a_note,
                "{damage} {area}"
            );
        }
    }
}
