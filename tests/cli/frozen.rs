//! `tests/format-1` holds what the first release stored. It is never made again: every release must
//! open it.

use crate::support::{REPOSITORY, World};

const NIGHTS: [&str; 2] = [
    "8e32d9fb707499072ead69a0be228b83ab6006b5899e2cf3b7022e455df069c9",
    "faaa9796fbe4ee74569c392cc9dfc3dccc4474d324736d2ddef4093ee1bc533a",
];
const RUN: &str = "170d4e8dc37be2861ba90cfb2e5d9e72ad566cc9d5c25a0e0b9c6fd83f565a86";
const TREE: &str = "08c957ef964a98d314c4127f8dea5d33f5bc762e68e7396900fa1f94190c9abd";

const TREE_IN_FORMAT_2: &str = "46ed3b40125171b67ee1c3468f98d92549aaa8e73e08fba653912a0995bba7f0";

#[test]
fn a_registry_of_format_1_opens_runs_and_replays() {
    let mut world = World::new();
    world.shell(&format!("cp -r '{REPOSITORY}'/tests/format-1/* ."));
    world.set("ROCKRUN_REGISTRY", "registry");
    world.set("ROCKRUN_ALLOWED_SIGNERS", "allowed_signers");
    world
        .results(NIGHTS[0])
        .expect(0)
        .statuses("sum=passed constant=passed huge=excluded");
    assert_eq!(world.rockrun("pull nightly").hash(), NIGHTS[1]);
    world
        .results("nightly")
        .expect(1)
        .statuses("sum=failed constant=passed huge=excluded");
    let stored = world
        .results("report results")
        .expect(0)
        .statuses("sum=failed constant=passed huge=excluded");
    assert_eq!(
        (stored.run(), stored.field("output")["sum"]),
        (RUN, "seed 7: the sum is 4501501\n")
    );
    world.rockrun("replay results --expect identical").expect(0);
    world.rockrun("verify results").expect(0);
    let merged = world.results("merge --group night-2").expect(1);
    assert_eq!(
        merged.json.to_string().replace(merged.run(), RUN),
        stored.json.to_string()
    );
}

#[test]
fn a_registry_of_format_1_is_archived_in_place() {
    let mut world = World::new();
    world.shell(&format!("cp -r '{REPOSITORY}'/tests/format-1/* ."));
    world.set("ROCKRUN_REGISTRY", "registry");
    world
        .rockrun("gc --keep 2")
        .expect(0)
        .says("archived 1 tree");
    world.results(NIGHTS[0]).expect(0);
    world.rockrun("replay results --expect identical").expect(0);
}

#[test]
fn the_same_files_still_give_the_same_tree() {
    let world = World::new();
    world.shell(&format!("cp -r '{REPOSITORY}/tests/format-1/registry' ."));
    world.shell(
        "mkdir dist; seq 3000 > dist/numbers; echo 1 >> dist/numbers; ln -s numbers dist/link",
    );
    world.pack("base = 'host'\n[[suite]]\nname = 's'\nkind = 'command'\ncommand = ['true']");
    world.rockrun("show t").expect(0).says(TREE_IN_FORMAT_2);

    let old = format!("{} --registry registry", NIGHTS[1]);
    world.rockrun(&format!("show {old}")).expect(0).says(TREE);
    let files = |bundle: &str| {
        world
            .rockrun(&format!("show --files {bundle}"))
            .expect(0)
            .out
    };
    assert_eq!(files("t"), files(&old));
}
