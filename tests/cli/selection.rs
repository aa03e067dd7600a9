//! `list`, `-k` and its relatives, references, and exit codes.

use crate::support::{World, finish, fixtures, gtest_suite, script_suite};

fn world() -> (World, String) {
    let world = World::new();
    let more = format!(
        "labels = ['smoke']\n{}{}",
        gtest_suite("rocprim", "Scan.pass Sort.skip"),
        script_suite("tool", "true")
    );
    let hash = world.pack_gtest("Scan.pass_small Scan.pass_large Old.DISABLED_pass", &more);
    (world, hash)
}

#[test]
fn list_prints_what_would_run() {
    let (world, _) = world();
    let list = |options: &str| {
        world
            .rockrun(&format!("list t {options}"))
            .expect(0)
            .out
            .replace('\t', ":")
            .replace('\n', " ")
    };
    assert_eq!(
        list(""),
        "g:Scan.pass_small g:Scan.pass_large rocprim:Scan.pass rocprim:Sort.skip tool:tool "
    );
    assert_eq!(
        list("-k 'SCAN and not (large or rocprim)'"),
        "g:Scan.pass_small "
    );
    assert_eq!(
        list("-k 'smoke and large or tool'"),
        "g:Scan.pass_large tool:tool "
    );
    assert_eq!(list("-L smo -E small"), "g:Scan.pass_large ");
    assert_eq!(
        list("--label-exclude smoke -R '^S.*p$'"),
        "rocprim:Sort.skip "
    );
    assert_eq!(list("--suite 't*'"), "tool:tool ");
    assert_eq!(list("-k old --run-excluded"), "g:Old.DISABLED_pass ");
}

#[test]
fn exit_codes() {
    let (world, hash) = world();
    for reference in [hash.as_str(), &hash[..8], "t", "run t"] {
        assert_eq!(world.results(reference).expect(0).json["bundle"], hash);
    }
    world
        .rockrun("t -k nothing_has_this")
        .expect(4)
        .says("NOTHING MATCHED");
    world.rockrun("list t -k nothing_has_this").expect(4);
    world.rockrun("t -k sort").expect(4).says("NOTHING RAN");
    world
        .rockrun("t -k old")
        .expect(0)
        .says("every selected case is excluded: its name says DISABLED_");
    world
        .results("t -k old --run-excluded")
        .expect(0)
        .statuses("Old.DISABLED_pass=passed");
    for usage in [
        "t -k 'a b'",
        "t --shard 0/2",
        "t --timeout soon",
        "t -L '('",
        "t --json /proc/none/x",
        "t --publish",
        "abc",
        "pack --tag list",
        "pack --tag beef",
    ] {
        world.rockrun(usage).expect(2);
    }
    world
        .rockrun(&"0".repeat(64))
        .expect(3)
        .says("is not in the local store");
    world
        .rockrun("pakc")
        .expect(3)
        .says("did you mean `rockrun pack`?");
}

#[test]
fn a_run_that_cannot_start_leaves_no_earlier_report() {
    let (world, _) = world();
    world.results("t").expect(0);
    assert!(world.results("no-such-tag").expect(3).json.is_null());
}

#[test]
fn a_registry_folder_that_does_not_exist_is_named() {
    let (world, _) = world();
    world
        .rockrun("other --registry typo")
        .expect(3)
        .says("folder typo does not exist");
    world
        .rockrun("list t --registry typo")
        .expect(0)
        .says("packed here; typo has none");
}

#[test]
fn every_command_has_an_example_that_parses() {
    let world = World::new();
    let help = world.rockrun("--help").expect(0).out;
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let commands: Vec<&str> = listed
        .filter_map(|line| line[2..].split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect();
    assert!(commands.len() > 20, "{commands:?}");
    for command in commands {
        let help = world
            .rockrun(&format!("{command} --help"))
            .expect(0)
            .out
            .replace("\\\n", "");
        let examples = help
            .split_once("\nExample")
            .unwrap_or_else(|| panic!("{command} has no example"))
            .1;
        let lines: Vec<&str> = examples
            .lines()
            .filter_map(|line| Some(line.split_once(" rockrun ")?.1))
            .collect();
        assert!(!lines.is_empty(), "{examples}");
        for line in lines {
            // clap reports an unknown option before it comes to this one.
            let words = line
                .split("  ")
                .next()
                .unwrap()
                .split(" > ")
                .next()
                .unwrap()
                .split(" -- ")
                .next()
                .unwrap();
            world
                .rockrun(&format!("{} --help", words.replace('$', "")))
                .expect(0);
        }
    }
}

#[test]
fn a_slip_gets_the_advice_that_mends_it() {
    let (world, _) = world();
    world
        .rockrun("push t --tag nightly --registry registry")
        .expect(0);
    world.rockrun("t --group tonight").expect(0);
    for (line, code, advice) in [
        ("list t --suite prim", 4, "there are: g, rocprim, tool"),
        ("t -L smok3", 4, "there are: smoke"),
        ("t -k nothing_has_this", 4, "`rockrun list REF`"),
        ("nightyl --registry registry", 3, "did you mean `nightly`?"),
        ("merge tonight", 3, "--group tonight"),
        ("t list", 2, "`rockrun list REF`"),
        ("replay t Scan.pass", 2, "with -k"),
        ("t --gtest_filter=Scan.*", 2, "with -k"),
        ("push t registry", 2, "with --registry"),
        (
            "push t --registry 127.0.0.1:7625",
            2,
            "does not start with http://",
        ),
        ("serve registry --listen 7625", 2, "127.0.0.1:7625"),
    ] {
        world.rockrun(line).expect(code).says(advice);
    }
    assert!(!world.path("127.0.0.1:7625").exists());
}

/// Writes a test file with one entry, which has a label.
fn write_entry(world: &World, folder: &str, command: &str, label: &str) {
    world.write(
        &format!("dist/{folder}/CTestTestfile.cmake"),
        format!(
            "add_test({folder}_suite {command})
             set_tests_properties({folder}_suite PROPERTIES LABELS \"{label}\")"
        ),
    );
}

#[test]
fn components_that_a_tier_leaves_out_are_named() {
    let world = World::new();
    write_entry(&world, "both", "true", "quick;full");
    write_entry(&world, "slow", "true", "full");
    write_entry(&world, "unlabelled", "true", "");
    write_entry(&world, "excluded", "true", "quick;quick_exclude;full");
    world.rockrun("pack dist --tag t").expect(0);
    world
        .results("t --tier quick")
        .expect(0)
        .statuses("both_suite=passed")
        .says("--tier quick selects nothing from these components: excluded, slow, unlabelled\n");
    world
        .rockrun("list t --tier full")
        .expect(0)
        .says("components: unlabelled\n");

    // The tier is not blamed for what the user has left out in another way.
    for options in ["--suite both", "-R both", "-L quick -E excluded"] {
        let finished = world.rockrun(&format!("list t --tier quick {options}"));
        assert_eq!(finished.expect(0).err, "", "{options}");
    }
}

/// Runs a tier in which `command` matches no case and another entry may. Returns whether ctest and
/// rockrun, which must agree, pass it.
fn passes_beside_a_case(world: &World, command: &str) -> bool {
    world.install(fixtures::gtest(), "dist/standin");
    world.write("dist/CTestTestfile.cmake", "subdirs(some empty)");
    let matching = "../standin Smoke.pass --gtest_filter=Smoke.*";
    write_entry(world, "some", matching, "quick");
    write_entry(world, "empty", command, "quick");
    world.rockrun("pack dist --tag t").expect(0);
    let under_ctest = finish(&mut world.program("ctest", "--test-dir dist -L quick"));
    let results = world
        .results("t --tier quick")
        .statuses("Smoke.pass=passed");
    if under_ctest.out.contains("100% tests passed") {
        results.expect(0).says("these suites match no case: empty/");
        true
    } else {
        results.expect(1).errors(&["matches none of its cases"]);
        false
    }
}

#[test]
fn a_binary_that_a_tier_matches_nothing_of_passes_if_any_case_runs() {
    let world = World::new();
    let command = "../standin Long.pass --gtest_filter=Smoke.*";
    assert!(passes_beside_a_case(&world, command));
    for shard in ["1/2", "2/2"] {
        world.rockrun(&format!("t --shard {shard}")).expect(0);
    }
    world
        .results("t --tier quick --suite 'empty/*'")
        .expect(1)
        .errors(&["its filter matches none of its cases, in empty_suite"]);

    // Whether Catch2 passes depends on the system's version of it.
    world.install(&fixtures::system_catch2(), "dist/catch");
    passes_beside_a_case(&world, "../catch [absent]");
    let warning = world.shell(
        "dist/catch -w NoTests -h >/dev/null 2>&1 && echo NoTests || echo UnmatchedTestSpec",
    );
    let strict = format!("../catch [absent] -w {}", warning.trim());
    assert!(!passes_beside_a_case(&world, &strict));
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn catch2_version_3_fails_when_it_matches_nothing() {
    let world = World::new();
    world.install(&fixtures::catch2_version_3(), "dist/catch");
    assert!(!passes_beside_a_case(&world, "../catch [absent]"));
    let allowed = "../catch [absent] --allow-running-no-tests";
    assert!(passes_beside_a_case(&world, allowed));
}
