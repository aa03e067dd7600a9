//! `--changed-since` runs what a change can have reached, and nothing else.

use std::collections::BTreeMap;

use crate::support::{Results, World, gtest_suite, script_suite};

fn since(world: &World, earlier: &Results, options: &str) -> Results {
    world.results(&format!("t --changed-since {} {options}", earlier.run()))
}

#[track_caller]
fn explains(world: &World, earlier: &Results, words: &str, reason: &str) {
    world
        .rockrun(&format!(
            "explain t {words} --changed-since {}",
            earlier.run()
        ))
        .expect(0)
        .says(reason);
}

#[test]
fn each_kind_of_change_reaches_only_the_cases_that_saw_it() {
    let scripts = [
        ("reads", "cat data/read"),
        ("stats", "test -s data/sized"),
        ("lists", "ls listed"),
        ("follows", "cat link"),
        ("misses", "test ! -e data/new/file"),
    ];
    let suites: String = scripts
        .iter()
        .map(|(name, script)| script_suite(name, script))
        .collect();
    let changes = [
        (
            "echo b > data/sized; echo b > listed/one; echo new > data/other",
            "",
            "",
        ),
        (
            "echo b > data/read",
            "reads",
            "it read data/read, which has changed",
        ),
        (
            "echo longer > data/sized",
            "stats",
            "it looked up data/sized",
        ),
        ("touch listed/two", "lists", "it read listed"),
        ("ln -sfn data/twin link", "follows", "it looked up link"),
        (
            "mkdir data/new; touch data/new/other",
            "misses",
            "it looked up data/new",
        ),
    ];
    for level in ["--sandbox namespaces", "--sandbox landlock"] {
        let world = World::new();
        world.shell(
            "mkdir -p dist/data dist/listed; cd dist; ln -s data/target link
             for file in data/{read,sized,target,twin} listed/one; do echo a > $file; done",
        );
        world.pack(&suites);
        let mut earlier = world.results(&format!("t {level}")).expect(0);
        for (change, reached, reason) in changes {
            world.shell(&format!("cd dist; {change}"));
            world.pack(&suites);
            let later = since(&world, &earlier, level).expect(0);
            for (name, status) in later.field("status") {
                assert_eq!(
                    status,
                    if name == reached {
                        "passed"
                    } else {
                        "unchanged"
                    },
                    "{name} after {change}"
                );
            }
            if !reached.is_empty() {
                explains(&world, &earlier, &format!("{reached} {level}"), reason);
            }
            earlier = later;
        }
        earlier.says("4 unchanged, 1 to run");
    }
}

#[test]
fn anything_in_doubt_runs() {
    let world = World::new();
    let arguments = "A.pass A.fail A.skip B.pass";
    world.pack_gtest(arguments, "");
    let first = world.results("t -k 'not B.pass'").expect(1);
    since(&world, &first, "")
        .statuses("A.pass=unchanged A.fail=failed A.skip=skipped B.pass=passed");
    explains(&world, &first, "A.fail", "its status in that run is failed");
    explains(&world, &first, "B.pass", "that run does not have it");
    let listed = world
        .rockrun(&format!("list t --changed-since {}", first.run()))
        .expect(0);
    assert_eq!(listed.out, "g\tA.fail\ng\tA.skip\ng\tB.pass\n");
    for options in [
        "--env A=1",
        "--sandbox landlock",
        "--timeout 77",
        "--seed 5",
        "--repeat 2",
        "--network",
    ] {
        since(&world, &first, &format!("-k A.pass {options}")).statuses("A.pass=passed");
    }
    world.write("secrets", "TOKEN=a-long-secret-value");
    for options in ["--env-file secrets", "--network"] {
        let earlier = world.results(&format!("t -k A.pass {options}"));
        since(&world, &earlier, &format!("-k A.pass {options}")).statuses("A.pass=passed");
    }
    world.pack_with_rules(&gtest_suite("g", arguments), &[("A.pass", "known-failure")]);
    since(&world, &first, "-k A.pass")
        .expect(1)
        .statuses("A.pass=unexpected-pass");
    // On the first night, the tag of runs does not exist yet.
    world
        .results("t -k B.pass --changed-since results")
        .expect(0)
        .statuses("B.pass=passed");
}

#[test]
fn the_host_s_files_count_too() {
    for level in ["namespaces", "landlock"] {
        let world = World::new();
        let setting = world.write("data/setting", "a");
        world.pack(&(script_suite("reads", "cat \"$SETTING\"") + &script_suite("other", "true")));
        let options = format!(
            "--sandbox {level} --mount '{}' --env 'SETTING={}'",
            world.path("data").display(),
            setting.display()
        );
        let first = world.results(&format!("t {options}")).expect(0);
        since(&world, &first, &options)
            .expect(0)
            .statuses("reads=unchanged other=unchanged");
        world.shell("cp -p data/setting old; printf b > data/setting; touch -r old data/setting");
        since(&world, &first, &options).statuses("reads=passed other=unchanged");
    }
}

#[test]
fn a_change_that_reaches_a_fixture_reaches_its_tests() {
    let world = World::new();
    world.write(
        "dist/CTestTestfile.cmake",
        "add_test(prepare cp input made)\nadd_test(check grep good made)\nadd_test(apart true)
         set_tests_properties(prepare PROPERTIES FIXTURES_SETUP f)
         set_tests_properties(check PROPERTIES FIXTURES_REQUIRED f)",
    );
    world.write("dist/input", "good");
    world.rockrun("pack dist --tag t").expect(0);
    let first = world.results("t").expect(0);
    since(&world, &first, "")
        .expect(0)
        .statuses("prepare=unchanged check=unchanged apart=unchanged");
    world.write("dist/input", "evil");
    world.rockrun("pack dist --tag t").expect(0);
    explains(&world, &first, "check", "it shares files with");
    let second = since(&world, &first, "")
        .expect(1)
        .statuses("prepare=passed check=failed apart=unchanged");
    world
        .rockrun(&format!("diff {} {}", first.run(), second.run()))
        .expect(0)
        .says("new failures (1)");
}

#[test]
fn a_rule_on_a_case_inside_a_command_reaches_the_command() {
    let world = World::new();
    let suite = script_suite(
        "x",
        r#"echo '<testsuite><testcase classname="A" name="b"/></testsuite>' > $XML_OUTPUT_FILE"#,
    );
    world.pack(&suite);
    let first = world.results("t").expect(0).statuses("A.b=passed");
    let second = since(&world, &first, "").expect(0).statuses("x=unchanged");
    world.pack_with_rules(&suite, &[("A.b", "known-failure")]);
    since(&world, &second, "")
        .expect(1)
        .statuses("A.b=unexpected-pass");
}

#[test]
fn shards_merge_and_the_merged_run_vouches_for_the_next() {
    let mut world = World::new();
    let suites: String = (0..6)
        .map(|n| script_suite(&format!("s{n}"), &format!("grep good {n}")))
        .collect();
    world.shell("mkdir dist; for n in 0 1 2 3 4 5; do echo good > dist/$n; done");
    world.pack(&suites);
    world.set("ROCKRUN_REGISTRY", "registry");
    world.rockrun("push t").expect(0);
    let first = world.results("t --publish").expect(0);
    world.write("dist/2", "still good");
    world.write("dist/3", "evil");
    world.pack(&suites);
    world.rockrun("push t").expect(0);
    for shard in 1..=3 {
        world.switch_store(&format!("host-{shard}"));
        since(
            &world,
            &first,
            &format!("--shard {shard}/3 --group g --publish"),
        );
    }
    world.switch_store("desk");
    let merged = world
        .results("merge --group g --junit results.xml")
        .expect(1)
        .statuses("s0=unchanged s1=unchanged s2=passed s3=failed s4=unchanged s5=unchanged");
    assert_eq!(world.read("results.xml").matches("<skipped").count(), 4);
    world
        .rockrun(&format!("diff {} {}", first.run(), merged.run()))
        .says("changed files that the failures read (1):\n  changed 3\n");
    since(&world, &merged, "")
        .statuses("s0=unchanged s1=unchanged s2=unchanged s3=failed s4=unchanged s5=unchanged");
}

const NAMES: [&str; 3] = ["a", "b", "c"];

fn random_path(rng: &mut fastrand::Rng) -> String {
    let names: Vec<&str> = (0..rng.usize(1..=3))
        .map(|_| NAMES[rng.usize(..3)])
        .collect();
    names.join("/")
}

/// A command that prints something of the tree, in one of the ways that tests do.
fn random_probe(rng: &mut fastrand::Rng) -> String {
    let path = random_path(rng);
    match rng.u8(..10) {
        0 | 1 => format!("cat {path}"),
        2 => format!("test -f {path} && stat -L -c '%s %a' {path}"),
        3 => format!("ls -A {path}"),
        4 => format!("readlink {path}"),
        5 => format!("cd -P {path}/.. && cat a"),
        6 => format!("echo x > {path}/made && echo made"),
        7 => format!("find {path} -type f | sort"),
        8 => format!("mv {path} moved && grep -rh . moved | sort"),
        _ => format!("rmdir {path} && echo removed"),
    }
}

fn random_change(rng: &mut fastrand::Rng) -> String {
    let path = random_path(rng);
    let make_room = format!("rm -rf {path}; mkdir -p $(dirname {path})");
    match rng.u8(..8) {
        0..=2 => format!("{make_room}; echo {} > {path}", rng.u8(..20)),
        3 => format!("{make_room}; mkdir {path}"),
        4 => format!("{make_room}; ln -s {} {path}", random_path(rng)),
        5 => format!("{make_room}; ln -s ../{} {path}", NAMES[rng.usize(..3)]),
        6 => format!("test -f {path} && chmod +x {path}"),
        _ => format!("rm -rf {path}"),
    }
}

/// A case that would now print something else could just as well fail.
#[test]
fn no_case_is_unchanged_that_would_now_see_something_else() {
    let mut unchanged = 0;
    let mut noticed = 0;
    for (seed, level) in [
        (1, "namespaces"),
        (2, "landlock"),
        (3, "namespaces"),
        (4, "landlock"),
    ] {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let world = World::new();
        let probe = |number| {
            let script = format!("cd top/in; ({}) 2>/dev/null || echo no", random_probe(rng));
            script_suite(&format!("p{number}"), &script)
        };
        let suites = format!("base = 'host'\n{}", (0..24).map(probe).collect::<String>());
        let mut change = |count| {
            let changes: Vec<String> = (0..count).map(|_| random_change(rng)).collect();
            // A change that cannot be made is as good as any.
            world.shell(&format!(
                "mkdir -p dist/top/in; cd dist/top/in; set +e; {}; true",
                changes.join("; ")
            ));
            world.pack(&suites);
        };
        change(20);
        let options = format!("--sandbox {level}");
        let mut earlier = world.results(&format!("t {options}")).expect(0);
        let outputs = |results: &Results| -> BTreeMap<String, String> {
            results
                .field("output")
                .into_iter()
                .map(|(name, text)| (name.into(), text.into()))
                .collect()
        };
        let mut before = outputs(&earlier);
        for round in 0..6 {
            change(2);
            let now = outputs(&world.results(&format!("t {options}")).expect(0));
            earlier = since(&world, &earlier, &options).expect(0);
            for (name, status) in earlier.field("status") {
                if status == "unchanged" {
                    assert_eq!(
                        now[name], before[name],
                        "seed {seed}, round {round}, {name} of\n{suites}"
                    );
                    unchanged += 1;
                } else if now[name] != before[name] {
                    noticed += 1;
                }
            }
            before = now;
        }
    }
    assert!(unchanged > 200 && noticed > 20, "{unchanged} {noticed}");
}
