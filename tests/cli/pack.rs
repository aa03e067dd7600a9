//! What goes into a bundle, and what its hash depends on.

use crate::support::{ROCKRUN, World, script_suite};

const TREE: &str = r#"mkdir -p .kpack empty/nested lib .git sub/.git; echo gpu > .kpack/a.kpack; echo x > .git/config; echo x > sub/.git/HEAD
    echo one > lib/a.so.1; ln -s a.so.1 lib/a.so; ln lib/a.so.1 lib/hard; ln -s /nowhere lib/dangling; ln -s ../../.. up; : > zero
    printf '#!/bin/sh\n' > tool; chmod +x tool; echo odd > $'sp ace\nnew,line:\xff'; echo dash > ./-rf; seq 3000000 > large"#;

#[test]
fn odd_trees_survive_a_registry() {
    let mut world = World::new();
    world.shell(&format!("mkdir dist; cd dist; {TREE}"));
    let describe = "find . -mindepth 1 -name .git -prune -o -printf '%y %l %p\\n' | LC_ALL=C sort; find . -name .git -prune -o -type f -exec sha1sum {} + | LC_ALL=C sort; find . -type f -perm -100";
    let hash = world.pack(&script_suite(
        "look",
        &format!("{describe}; test ! -e .git -a ! -e sub/.git -a ! lib/hard -ef lib/a.so.1"),
    ));
    world.rockrun("push t --registry registry").expect(0);
    world.switch_store("other");
    assert_eq!(
        world
            .results(&format!("{hash} --registry registry"))
            .expect(0)
            .field("output")["look"],
        world.shell(&format!("cd dist; {describe}"))
    );
    let sum = blake3::hash(&std::fs::read(world.path("dist/large")).unwrap());
    world
        .rockrun(&format!("show {hash} --files"))
        .says(&format!("{sum}     22888896 large"));
}

#[test]
fn the_hash_depends_on_content_alone() {
    let (first, mut second) = (World::new(), World::under("/dev/shm".as_ref()));
    first.shell(&format!("mkdir dist; cd dist; {TREE}"));
    second.shell(&format!("umask 077; mkdir dist; cd dist; touch zero tool large; {TREE}; rm lib/hard; cp lib/a.so.1 lib/hard; find . -exec touch -hd 2001-02-03 {{}} +"));
    second.set("RAYON_NUM_THREADS", 7);
    let suite = script_suite("x", "true");
    let hash = first.pack(&suite);
    assert_eq!(
        (second.pack(&suite), first.pack(&suite)),
        (hash.clone(), hash.clone())
    );
    first.shell("chmod -x dist/tool");
    assert_ne!(first.pack(&suite), hash);
}

#[test]
fn a_change_that_keeps_size_and_time_is_still_seen() {
    let world = World::new();
    world.write("dist/data", "old");
    // Until a file is two seconds old, its stamp is not relied on.
    std::thread::sleep(std::time::Duration::from_millis(2100));
    let suite = script_suite("x", "cat data");
    world.pack(&suite);
    world.shell("cp -p dist/data was; printf new > dist/data; touch -r was dist/data");
    world.pack(&suite);
    assert_eq!(world.results("t").field("output")["x"], "new");
}

#[test]
fn a_file_over_4_gib_survives() {
    let world = World::new();
    world.shell("mkdir dist; truncate -s 4100M dist/huge; echo end >> dist/huge");
    world.pack(&script_suite("x", "stat -c %s huge; tail -c 4 huge"));
    assert_eq!(
        world.results("t").expect(0).field("output")["x"],
        "4299161604\nend\n"
    );
}

#[test]
fn artifacts_that_disagree_are_both_named() {
    let world = World::new();
    for (path, text) in [
        ("dist/lib/same", "1"),
        ("extra/lib/same", "1"),
        ("extra/lib/more", "2"),
    ] {
        world.write(path, text);
    }
    let suites = format!(
        "[[artifact]]\npath = 'extra'\n{}{}needs = ['dist']",
        script_suite("both", "ls lib"),
        script_suite("one", "ls lib")
    );
    world.pack(&suites);
    assert_eq!(
        world.results("t").field("output"),
        [("both", "more\nsame\n"), ("one", "same\n")].into()
    );
    world.write("extra/lib/same", "other");
    world
        .rockrun("pack")
        .expect(2)
        .says("the artifacts `dist` and `extra` disagree on \"lib/same\"");
}

#[test]
fn libraries_come_from_artifacts_first_and_the_rest_are_captured() {
    let mut world = World::new();
    world.shell(
        "mkdir -p dist/bin dist/lib elsewhere
         echo 'int near(){return 1;}' | cc -shared -xc - -o dist/lib/libnear.so
         echo 'int near(){return 100;}' | cc -shared -xc - -o elsewhere/libnear.so
         echo 'int far(){return 2;}' | cc -shared -xc - -o elsewhere/libfar.so
         echo 'int near(), far(); int main(){return near() + far() != 3;}' | cc -xc - -Lelsewhere -lnear -lfar -o dist/bin/sum",
    );
    let suite = "[[suite]]\nname = 'sum'\nkind = 'command'\ncommand = ['bin/sum']";
    world.write(
        "rockrun.toml",
        format!("[[artifact]]\npath = 'dist'\n{suite}"),
    );
    world
        .rockrun("pack")
        .expect(2)
        .says("rockrun.toml:3: the suite `sum`: its program needs libfar.so");
    world.set("LD_LIBRARY_PATH", world.path("elsewhere").display());
    world.rockrun("pack --tag t").expect(0).says("libfar.so");
    world.shell("rm -r dist elsewhere");
    world.results("t").expect(0);
    world.results("t --sandbox landlock").expect(0);
}

#[test]
fn a_captured_base_has_what_ordinary_tests_need_and_nothing_else() {
    let world = World::new();
    let script = "whoami; hostname; echo é | wc -m; echo a | awk '{print $1}' | sed s/a/b/ | grep b; xmllint --noout <(echo '<a/>'); ! command -v python3";
    world.pack(&format!(
        "tools = ['xmllint']\n{}",
        script_suite("x", script)
    ));
    assert_eq!(
        world.results("t").expect(0).field("output")["x"],
        "rockrun\nrockrun\n2\nb\n"
    );
    world.pack(&format!(
        "base = 'host'\n{}",
        script_suite("x", "command -v python3")
    ));
    assert!(world.results("t").expect(0).json["hosts"][0]["libraries"]["libc.so.6"].is_string());
}

#[test]
fn mistakes_are_named_with_their_line() {
    let world = World::new();
    world.write("dist/bin/data", "");
    let suite = "[[artifact]]\npath = 'dist'\n[[suite]]\nname = 'a'\nkind = 'gtest'\n";
    let table = [
        ("comand = ['x']", "rockrun.toml:6: unknown field `comand`"),
        ("command = []", "rockrun.toml:6: this is not a command"),
        (
            "command = ['data/x']",
            "no artifact has the program \"data/x\"",
        ),
        ("command = ['dist/bin/data']", "did you mean \"bin/data\"?"),
        ("command = ['bin/data']", "is not executable"),
        (
            "command = ['no-such-tool']",
            "is in no artifact, and not on this machine",
        ),
        (
            "command = ['true']\nneeds = ['lib']",
            "rockrun.toml:7: no artifact is named `lib`",
        ),
        (
            "command = ['true']\ntimeout = 'soon'",
            "rockrun.toml:7: this is not a length of time",
        ),
        (
            "command = ['true']\ncwd = '../x'",
            "rockrun.toml:7: this must be a relative path",
        ),
    ];
    for (rest, message) in table {
        world.write("rockrun.toml", format!("{suite}{rest}"));
        world.rockrun("pack").expect(2).says(message);
    }
    world.write("rockrun.toml", format!("{suite}command = ['true']\n"));
    let clean = world.rockrun("pack").hash();
    world.write(
        "rockrun.toml",
        format!("\u{feff}{suite}command = ['true']\n").replace('\n', "\r\n"),
    );
    assert_eq!(world.rockrun("pack").hash(), clean);
}

#[test]
fn the_store_is_not_packed_into_itself() {
    let mut world = World::new();
    world.switch_store("dist/.store");
    let hash = world.pack(&script_suite("x", "test ! -e .store"));
    assert_eq!(
        world
            .shell(&format!("{ROCKRUN} t >/dev/null; {ROCKRUN} pack"))
            .trim(),
        hash
    );
}
