//! Reports and pages, with names and output that hold markup and bytes that are no text.

use crate::support::{World, browser::Browser, fixtures};

const NAME: &str = "<img/src=x/onerror=document.title='owned'>";

/// Publishes a night in which these cases run, beside some that always do, and returns its run.
fn night(world: &World, cases: &str) -> String {
    world.write(
        "rules.toml",
        "[[rule]]\ntests = ['*big*']\naction = 'skip'\nreason = 'needs <b>64 GiB</b>'",
    );
    world.write(
        "dist/cases",
        [
            format!("A.pass*30\nA.big\nM.markup_fail_{NAME}").as_bytes(),
            b"\xff\n",
        ]
        .concat(),
    );
    world.pack_gtest(&format!("@cases {cases}"), "[policy]\nrules = 'rules.toml'");
    world.rockrun("push t --registry registry").expect(0);
    world
        .results("t --publish --registry registry")
        .expect(1)
        .run()
        .to_owned()
}

#[test]
fn a_step_summary_is_added_to_and_is_one_block_of_html() {
    let mut world = World::new();
    let (first, second) = (night(&world, ""), night(&world, "N.segv"));
    world.write("summary.md", "earlier step");
    world.set("GITHUB_STEP_SUMMARY", "summary.md");
    world
        .rockrun(&format!("report {second} --baseline {first}"))
        .expect(0);
    let summary = world.read("summary.md");
    let ["earlier step", block, ""] = summary.lines().collect::<Vec<_>>()[..] else {
        panic!("{summary}")
    };
    assert!(
        block.starts_with("<h2>Failed")
            && block.contains("<b>New: </b>1 crashed")
            && block.contains("&lt;script&gt;"),
        "{block}"
    );
    assert!(!block.contains("<img") && !block.contains('\x1b'));
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn junit_fits_the_schema() {
    let world = World::new();
    world.pack_gtest(
        "A.pass A.markup_fail A.skip A.segv A.flaky A.DISABLED_off --global=teardown",
        "",
    );
    world
        .rockrun(&format!(
            "t --allow-flaky --retries 1 --junit out.xml {}",
            world.shared()
        ))
        .expect(1);
    world.shell(&format!(
        "xmllint --noout --schema '{}/junit-10.xsd' out.xml",
        fixtures::tools().display()
    ));
    assert!(
        ["<failure", "<error", "<skipped", "<flakyFailure"]
            .iter()
            .all(|element| world.read("out.xml").contains(element))
    );
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn the_report_groups_failures_and_draws_failed_retries() {
    let world = World::plain();
    let first = night(&world, "F.fail_1");
    let second = night(&world, "F.fail_1 F.fail_2 N.segv");
    let line = format!("report {second} --baseline {first} --html report.html");
    world.rockrun(&line).expect(0);
    let mut browser = Browser::new(&world);
    let page = format!("file://{}", world.path("report.html").display());
    browser.open(&page);
    let replay = format!("rockrun replay {second} -k F.fail_2Copy");
    browser.shows(&[
        "Failed test",
        "2 newly failing",
        "3 failed /",
        &replay,
        "needs <b>64",
    ]);

    assert_eq!(browser.texts("summary .chip")[0], "2 newly failing");

    world.pack_gtest("F.nap_fail", "");
    world.rockrun("t --retries 2 --html report.html").expect(1);
    browser.open(&page);
    assert_eq!(
        [
            browser.texts("rect.bad").len(),
            browser.texts("rect.good").len()
        ],
        [3, 0]
    );
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn pages_are_only_for_those_who_may_read() {
    let mut world = World::plain();
    night(&world, "");
    world.set("ROCKRUN_READ_TOKEN", "read-secret");
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    let status = |options: &str| {
        world.shell(&format!(
            "curl -s -o /dev/null -w '%{{http_code}}' {options} {address}/tag/t"
        ))
    };
    assert_eq!(
        [status(""), status("-u anyone:read-secret")],
        ["401", "200"]
    );
}

#[test]
fn reports_say_why_a_case_skipped_itself() {
    let world = World::new();
    world.pack_gtest("A.say_skip B.pass", "");
    assert_eq!(
        world.results("t --junit out.xml").expect(0).field("reason")["A.say_skip"],
        "not today"
    );
    assert!(
        world
            .read("out.xml")
            .contains(r#"<skipped type="skipped" message="not today">"#),
        "{}",
        world.read("out.xml")
    );
}

#[test]
fn a_case_is_not_slower_for_having_come_first() {
    let world = World::new();
    world.pack_gtest("A.warms_1 A.warms_2", "");
    let [together, alone] =
        ["", "-k _2"].map(|only| world.results(&format!("t -j1 {only}")).expect(0));
    assert!(alone.cases()[0]["duration"].as_f64().unwrap() >= 0.15);
    world
        .rockrun(&format!("diff {} {}", together.run(), alone.run()))
        .expect(0)
        .says("0 slower");
}

#[test]
fn a_failure_that_now_passes_against_its_rule_counts_as_fixed() {
    let world = World::new();
    world.pack_gtest("A.poison A.victim", "");
    let before = world.results("t -j1").expect(1);
    world.write(
        "rules.toml",
        "[[rule]]\ntests = ['A.victim']\naction = 'known-failure'\nreason = 'r'",
    );
    world
        .rockrun("pack --from t --rules rules.toml --tag t")
        .expect(0);
    world
        .rockrun(&format!("t --baseline {}", before.run()))
        .expect(1)
        .says("1 fixed")
        .says("remove the rule");
}

#[test]
fn a_failure_names_its_parameter_and_still_replays() {
    let world = World::new();
    world.pack_gtest("A.fail_sized", "");
    let results = world.results("t").expect(1);
    assert!(results.field("reason")["A.fail_sized"].starts_with("where GetParam() = 4096; "));
    let replay = |expected| world.rockrun(&format!("replay {} --expect {expected}", results.run()));
    replay("identical").expect(0).says("as expected: 1 of 1");
    replay("passed").expect(1).says("NOT as expected: 0 of 1");
}
