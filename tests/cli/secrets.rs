//! What is passed and not stored stays out of all that a run stores or prints.

use crate::support::{World, script_suite};

const SECRET: &str = "swordfish-0123";

/// Checks what was printed, and every file of the stored run.
fn assert_hidden(world: &World, run: &str, printed: &str) {
    world.rockrun(&format!("export {run} exported")).expect(0);
    world
        .rockrun(&format!("report {run} --junit junit.xml --html page.html"))
        .expect(0);
    let found = world.shell(
        "find store exported -name '*swordfish*'; grep -rl swordfish store exported *.json *.xml *.html || true",
    );
    assert!(
        found.is_empty() && !printed.contains("swordfish"),
        "{found}\n{printed}"
    );
}

#[test]
fn a_secret_in_a_cases_name_is_concealed_and_the_case_replays() {
    let mut world = World::new();
    world.set("SECRET", SECRET);
    world.pack_gtest("A.pass --with-secret=A.say_fail_", "");
    let results = world
        .results("t --env SECRET -j1")
        .expect(1)
        .statuses("A.pass=passed A.say_fail_${SECRET}=failed");
    let replay = world
        .results(&format!(
            "replay {} --env SECRET --expect identical",
            results.run()
        ))
        .expect(0);
    assert_hidden(&world, replay.run(), &replay.finished.out);
    assert_hidden(&world, results.run(), &format!("{:?}", results.finished));
    assert_eq!(
        world.rockrun("list t --env SECRET -k fail").out,
        "g\tA.say_fail_${SECRET}\n"
    );
    world
        .rockrun(&format!("replay {}", results.run()))
        .expect(3)
        .says("a variable that is missing");
}

#[test]
fn a_kept_file_is_masked_with_a_note_and_settings_are_left_alone() {
    let mut world = World::new();
    world.set("SECRET", SECRET);
    world.write("vars", "CI=true\nBLOCK=1024\n");
    let script = r#"cd "$ROCKRUN_OUTPUT"; mkdir "in-$SECRET"; echo "$URL" > "in-$SECRET/log"; echo "$CI $BLOCK" > plain"#;
    world.pack(&script_suite("x", script));
    let results = world
        .results(&format!(
            "t --env SECRET --env-file vars --env URL=s3://{SECRET}@host"
        ))
        .expect(0);
    let results =
        results.says("a secret was masked in kept files of process 0: in-**************/log\n");
    assert_hidden(&world, results.run(), &results.finished.out);
    assert_eq!(world.read("exported/x/0/plain"), "true 1024\n");
    assert_eq!(
        world.read("exported/x/0/in-**************/log"),
        "*".repeat(24) + "\n"
    );
}

#[test]
fn an_env_file_is_read_as_dotenv_and_never_printed() {
    let mut world = World::new();
    world.set("OTHER", "expanded");
    let key = "-----BEGIN-----\nswordfishMIIEvQIBADANBgkq\n-----END-----";
    let lines =
        "A=abcd # note\nexport B=\"two words\" # note\nC=$OTHER${OTHER}\nD=-O2 -g\nE=pass#word";
    world.write(
        "vars",
        format!("{lines}\nKEY=\"{key}\"\n").replace('\n', "\r\n"),
    );
    let script = r#"test "$A|$B|$C|$D|$E" = 'abcd|two words|$OTHER${OTHER}|-O2 -g|pass#word'; echo "$KEY" | sed -n 2p"#;
    world.pack(&script_suite("x", script));
    let results = world.results("t --env-file vars").expect(0);
    assert_eq!(results.field("output")["x"].trim(), "*".repeat(25));
    for unreadable in [format!("KEY={key}"), format!("A=1\nKEY=\"{key}")] {
        world.write("vars", unreadable);
        let refused = world.rockrun("t --env-file vars").expect(2).says("vars:");
        assert!(!refused.err.contains("swordfish"), "{}", refused.err);
    }
}
