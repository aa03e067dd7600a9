//! The captured base, the prefixes that pack takes, and what a failure says of the rest.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use crate::support::{World, script_suite};

const LEVELS: [&str; 2] = ["namespaces", "landlock"];

/// These tests share a store, so that this machine's userland is packed once.
static STORE: LazyLock<PathBuf> = LazyLock::new(|| {
    let store = Path::new(env!("CARGO_TARGET_TMPDIR")).join("userland-store");
    rockrun_registry::remove_folder(&store).unwrap();
    world_with(&store).pack(&script_suite("s", "true"));
    store
});

fn world_with(store: &Path) -> World {
    let mut world = World::plain();
    world.set("ROCKRUN_HOME", store.display());
    world.set("ROCKRUN_BASE", "");
    world
}

fn captured() -> World {
    world_with(&STORE)
}

fn put_first_on_path(world: &mut World, folder: &str) {
    world.set(
        "PATH",
        format!("{}:/usr/bin:/bin", world.path(folder).display()),
    );
}

fn passes_at_both_levels(world: &World, bundle: &str) {
    for level in LEVELS {
        world
            .rockrun(&format!("{bundle} --sandbox {level}"))
            .expect(0);
    }
}

/// An environment that has `only_here`, a script `tool` that imports it, and the system's pytest.
fn make_venv(world: &World, folder: &str) {
    world.shell(&format!(
        r#"/usr/bin/python3 -m venv --without-pip --system-site-packages {folder}
           cd {folder}
           echo 'ANSWER = 42' > "$(echo lib/python3*/site-packages)/only_here.py"
           printf '#!%s/bin/python3\nimport only_here\n' "$PWD" > bin/tool; chmod +x bin/tool"#
    ));
}

#[test]
fn tests_see_what_the_distribution_installed_and_nothing_private() {
    let world = captured();
    let script = "test $(TZ=Asia/Tokyo date -d @0 +%H) = 09 && perl -Mstrict -e 1 && awk 'BEGIN {}' \
        && echo 'int main() {}' | cc -x c - && ./a.out \
        && test ! -e /etc/shadow && test ! -e /usr/src && test ! -e /usr/share/man && test ! -e /usr/share/doc";
    let bundle = world.pack(&script_suite("s", script));
    assert_eq!(world.pack(&script_suite("s", script)), bundle);
    world
        .rockrun(&format!("{bundle} --sandbox namespaces"))
        .expect(0);
}

#[test]
fn a_folder_of_tests_runs_in_the_active_environment() {
    let mut world = captured();
    make_venv(&world, "venv");
    world.write("venv/pip.conf", "index-url = secret");
    world.write("venv/lib/.netrc", "secret");
    world.write("tests/__init__.py", "");
    world.write("tests/helper.py", "EXPECTED = 42");
    world.write(
        "tests/test_it.py",
        "import subprocess, only_here, tests.helper\n\
         def test_module(): assert only_here.ANSWER == tests.helper.EXPECTED\n\
         def test_script(): subprocess.run(['tool'], check=True)\n",
    );
    put_first_on_path(&mut world, "venv/bin");
    let bundle = world
        .rockrun("pack tests")
        .says(&format!("took {}: ", world.path("venv").display()))
        .hash();
    world.shell("rm -r venv tests");
    for level in LEVELS {
        assert_eq!(
            world
                .results(&format!("{bundle} --sandbox {level}"))
                .expect(0)
                .cases()
                .len(),
            2
        );
    }
    let files = world
        .rockrun(&format!("show {bundle} --files"))
        .says("only_here.py")
        .out;
    assert!(!files.contains("venv/pip.conf") && !files.contains(".netrc"));
}

#[test]
fn packages_of_the_user_and_of_pth_files_are_taken_and_can_hold_the_tests() {
    let world = captured();
    world.shell(
        r#"site=$(python3 -m site --user-site || true); mkdir -p "$site" project/shipped
           echo "$PWD/project" > "$site/project.pth"; echo 'ANSWER = 42' > "$site/of_user.py"
           touch project/shipped/__init__.py
           echo -e 'import of_user\ndef test_it(): assert of_user.ANSWER == 42' > project/shipped/test_it.py"#,
    );
    let bundle = world.pack(
        "[[suite]]\nname = 's'\nkind = 'pytest'\ncommand = ['pytest-3', '--pyargs', 'shipped']\n",
    );
    world.shell("rm -r project home/.local");
    for level in LEVELS {
        let finished = world
            .rockrun(&format!("{bundle} --sandbox {level}"))
            .expect(0)
            .says("1 passed");
        assert!(!finished.out.contains("runs whole"), "{finished:?}");
    }
}

#[test]
fn a_script_gets_the_program_that_path_gave_it() {
    let mut world = captured();
    make_venv(&world, "dist/.venv");
    make_venv(&world, "outside");
    world.write("dist/run.sh", "cd /; exec python3 -c 'import only_here'");
    let suite = "[[suite]]\nname = 's'\nkind = 'command'\ncommand = ['sh', 'run.sh']\n";
    let mut bundles = Vec::new();
    for folder in ["dist/.venv/bin", "outside/bin"] {
        put_first_on_path(&mut world, folder);
        bundles.push(world.pack(suite));
    }
    world.shell("rm -r dist outside");
    for bundle in bundles {
        passes_at_both_levels(&world, &bundle);
    }
}

#[test]
fn a_program_in_a_home_folder_comes_alone() {
    let mut world = captured();
    world.shell(
        "mkdir -p home/.tool/{bin,lib}; echo secret > home/.tool/token; echo secret > home/key
         printf '#!/bin/sh\necho mine' > home/.tool/bin/real; chmod +x home/.tool/bin/real
         ln -s real home/.tool/bin/date; mkdir dist; ln -s $PWD/home/key dist/key",
    );
    put_first_on_path(&mut world, "home/.tool/bin");
    let bundle = world.pack(&script_suite("s", "test $(date) = mine && test ! -r key"));
    let files = world
        .rockrun(&format!("show {bundle} --files"))
        .says(".tool/bin/real")
        .out;
    assert!(!files.contains(".tool/token"));
    world.shell("rm -r home/.tool home/key");
    passes_at_both_levels(&world, &bundle);

    world.write(
        "rockrun.toml",
        format!(
            "paths = '{}'\n{}",
            world.path("home").display(),
            script_suite("s", "true")
        ),
    );
    world.rockrun("pack").expect(2).says("cannot take all of");
}

#[test]
fn an_sdk_comes_whole_with_the_links_and_the_other_sdks_that_it_needs() {
    let world = captured();
    world.shell(
        r#"mkdir -p dist sdk-1.0/{lib,share} other/lib; ln -s sdk-1.0 sdk; echo 7 > sdk/share/table
           echo 'int other(void) { return 7; }' | cc -shared -fPIC -x c - -o other/lib/libother.so
           echo 'int other(void); int plugin(void) { return other(); }' |
             cc -shared -fPIC -x c - -o sdk/lib/libplugin.so -Lother/lib -lother -Wl,-rpath,$PWD/other/lib
           cc -shared -fPIC -x c - -o sdk/lib/libsdk.so -Wl,-rpath,'$ORIGIN' <<'END'
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
int works(void) {
  Dl_info self; char path[4096]; int expected = 0;
  dladdr(works, &self);
  sprintf(path, "%s/../share/table", dirname(strdup(self.dli_fname)));
  fscanf(fopen(path, "r"), "%d", &expected);
  int (*plugin)(void) = dlsym(dlopen("libplugin.so", RTLD_NOW), "plugin");
  return plugin() == expected;
}
END
           echo 'int works(void); int main() { return !works(); }' |
             cc -x c - -o dist/test -Lsdk/lib -lsdk -Wl,-rpath,$PWD/sdk/lib
           dist/test"#,
    );
    let bundle = world.pack("[[suite]]\nname = 's'\nkind = 'command'\ncommand = ['./test']\n");
    world.shell("rm -r dist sdk sdk-1.0 other");
    passes_at_both_levels(&world, &bundle);
}

#[test]
fn bytecode_stays_valid_only_while_it_matches_its_source() {
    let world = World::new();
    world.write("dist/m.py", "x = 1");
    // A file's hash is remembered only once the file has settled.
    world.shell("touch -d @1000000000 dist/m.py; python3 -m compileall -q dist; sleep 2.1");
    let suite = |script| script_suite("s", script) + "\n";
    world.pack(
        &("base = 'host'\n".to_owned()
            + &suite("python3 -v -c 'import m' 2>&1 | grep 'm.cpython.*pyc matches'")),
    );
    passes_at_both_levels(&world, "t");

    fs::write(world.path("dist/m.py"), "x = 2").unwrap();
    world.pack(&("base = 'host'\n".to_owned() + &suite("python3 -c 'import m; assert m.x == 2'")));
    passes_at_both_levels(&world, "t");
}

#[test]
fn a_failure_names_what_the_bundle_lacks_and_the_lines_that_add_it() {
    let world = World::new();
    let suite = script_suite(
        "s",
        "zone=$(TZ=Asia/Tokyo date -d @0 +%H); xz --version && test $zone = 09",
    );
    world.pack(&suite);
    let lines = r#"tools = ["xz"] and paths = ["/usr/share/zoneinfo/Asia"]"#;
    world
        .rockrun("t --sandbox namespaces")
        .expect(1)
        .says(lines);
    world.pack(&format!("{}\n{suite}", lines.replace(" and ", "\n")));
    world.rockrun("t --sandbox namespaces").expect(0);
}

#[test]
fn an_interpreter_that_is_not_packed_is_not_swapped_for_another() {
    let world = World::plain();
    make_venv(&world, "venv");
    let python = world.path("venv/bin/python3");
    world.write(
        "dist/CTestTestfile.cmake",
        format!("add_test(t {} -c pass)", python.display()),
    );
    world
        .rockrun("pack dist --base minimal")
        .expect(2)
        .says("venv/bin/python3");
}

#[test]
fn caches_are_shared_within_one_run_and_replay_says_so() {
    let world = World::new();
    let script = "echo >> ~/.cache/k/uses; test $(wc -l < ~/.cache/k/uses) -lt 3";
    world.pack(&(script_suite("s", script) + "caches = ['~/.cache/k']\n"));
    for level in LEVELS {
        world
            .rockrun(&format!("t --sandbox {level} -j1 --repeat 2"))
            .expect(0);
        let failed = world
            .results(&format!("t --sandbox {level} -j1 --repeat 3"))
            .expect(1);
        world
            .rockrun(&format!("replay {} --sandbox {level}", failed.run()))
            .says("cache folders");
    }
    world.write(
        "rockrun.toml",
        script_suite("s", "true") + "caches = ['../up']\n",
    );
    world
        .rockrun("pack")
        .expect(2)
        .says("not a folder within HOME");
}

#[test]
fn replay_names_a_host_file_that_has_changed() {
    let world = World::plain();
    let file = world.write("data/table", "one");
    world.pack(&script_suite(
        "s",
        &format!("cat {} > /dev/null; false", file.display()),
    ));
    let mount = format!("--mount {}", world.path("data").display());
    let failed = world.results(&format!("t {mount}")).expect(1);
    let replay = || world.rockrun(&format!("replay {} {mount}", failed.run()));
    let same = replay();
    assert!(!(same.out + &same.err).contains("host file"));
    world.write("data/table", "two");
    replay().says(&format!("host file {}", file.display()));
}
