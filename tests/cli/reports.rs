//! Reports and pages, with names and output that hold markup and bytes that are no text.

use crate::support::{World, finish, fixtures};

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

/// The page as it stands once its script has run. Chromium can resolve no name.
fn rendered(world: &World, address: &str) -> String {
    let options = "--headless --no-sandbox --disable-gpu --disable-background-networking --virtual-time-budget=20000";
    let line = format!(
        "{options} '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' --dump-dom '{address}'"
    );
    let page = finish(&mut world.program("chromium", &line)).expect(0).out;
    assert!(
        page.contains("<main>")
            && !["<img", "<title>owned", "<script>alert", "<b>64"]
                .iter()
                .any(|bad| page.contains(bad)),
        "{page}"
    );
    page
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
fn the_report_groups_failures_and_searches_in_chromium() {
    let world = World::plain();
    let (first, second) = (
        night(&world, "F.fail_1"),
        night(&world, "F.fail_1 F.fail_2 N.segv"),
    );
    world
        .rockrun(&format!(
            "report {second} --baseline {first} --html report.html"
        ))
        .expect(0);
    let page = rendered(
        &world,
        &format!(
            "file://{}#FAILED%20img",
            world.path("report.html").display()
        ),
    );
    let replay = format!("rockrun replay {second} -k F.fail_2");
    for text in [
        "<b>Failed</b>",
        "2 newly failing",
        "3 failed</span> /",
        &replay,
        ">1 found<",
        "needs &lt;b&gt;64",
        "<rect",
    ] {
        assert!(page.contains(text), "no {text} in {page}");
    }
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn the_server_shows_since_when_a_case_fails_to_those_who_may_read() {
    let mut world = World::plain();
    let runs = [
        "F.fail_old F.fail_odd",
        "",
        "F.fail_odd F.fail_new",
        "F.fail_new",
    ]
    .map(|cases| night(&world, cases));
    let (_open, address) = world.serve("registry --listen 127.0.0.1:0");
    assert!(rendered(&world, &address).contains(r#"href="tag/t""#));
    let grid = rendered(&world, &format!("{address}/tag/t"));
    let row = |case: &str| grid.split("<tr").find(|row| row.contains(case)).unwrap();
    assert!(row("fail_new").contains("failing since") && row("fail_new").matches('✕').count() == 2);
    assert!(row("fail_odd").contains(">flaky<") && row("fail_old").contains("no longer failing"));
    assert!(rendered(&world, &format!("{address}/run/{}", runs[3])).contains("&lt;img"));
    let bundle = world.rockrun("pull t --registry registry").hash();
    assert!(rendered(&world, &format!("{address}/bundle/{bundle}")).contains("bin/standin"));

    world.set("ROCKRUN_READ_TOKEN", "read-secret");
    let (_closed, address) = world.serve("registry --listen 127.0.0.1:0");
    let status = |options: &str, path: &str| {
        world.shell(&format!(
            "curl -s -o /dev/null -w '%{{http_code}}' {options} {address}/{path}"
        ))
    };
    let signed_in = "-u anyone:read-secret";
    assert_eq!(
        [
            status("", "tag/t"),
            status(signed_in, "tag/t"),
            status(signed_in, "tag/absent")
        ],
        ["401", "200", "404"]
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
