//! The server's pages and the HTML report, as a browser shows them.

use serde_json::json;

use crate::support::{Running, World, browser::Browser, finish, fixtures, gtest_suite};

const GFX1100: u32 = 110_000;
const GFX1101: u32 = 110_001;

/// A case whose name and output hold markup, and bytes that are no text.
const MARKUP: &[u8] = b"M.markup_fail_<img/src=x/onerror=document.title='owned'>\xff\n";

fn new_world() -> World {
    let mut world = World::plain();
    world.set("ROCKRUN_REGISTRY", world.path("registry").display());
    world.install(fixtures::gtest(), "dist/bin/standin");
    world.write("dist/cases", MARKUP);
    world
}

/// Pushes the bundle of a commit. Each of `scripts` is a suite of one case, and `rules` are pairs of
/// a case and an action.
fn push(
    world: &World,
    commit: &str,
    cases: &str,
    scripts: &[(&str, &str)],
    rules: &[(&str, &str)],
) {
    let mut suites = gtest_suite("g", &format!("A.pass*4 {cases}"));
    for (name, script) in scripts {
        world.write(&format!("dist/{name}"), format!("#!/bin/sh\n{script}\n"));
        suites +=
            &format!("\n[[suite]]\nname = '{name}'\nkind = 'command'\ncommand = ['./{name}']\n");
    }
    let rule = |(case, action): &(&str, &str)| {
        format!(
            "[[rule]]\ntests = ['{case}']\naction = '{action}'\nreason = 'needs <b>64 GiB</b>'\n\
             link = 'https://example.com/issues/7'\n"
        )
    };
    world.write("rules.toml", String::from_iter(rules.iter().map(rule)));
    world.pack(&format!("{suites}\n[policy]\nrules = 'rules.toml'"));
    let source = format!("--commit {commit} --repository https://example.com/fft");
    world.rockrun(&format!("pack --tag t {source}")).expect(0);
    world.rockrun("push t").expect(0);
}

fn publish(world: &World, options: &str) -> String {
    world
        .results(&format!("t --publish {options}"))
        .run()
        .into()
}

/// The server has a store of its own, so that it knows only what was published.
fn serve(world: &mut World) -> (Running, String, Browser) {
    world.switch_store("server");
    let (server, address) = world.serve("registry --listen 127.0.0.1:0");
    world.switch_store("store");
    (server, address, Browser::new(world))
}

/// The heading of the grid's first row with this name, and its cells, newest first.
#[track_caller]
fn row(browser: &mut Browser, selector: &str, name: &str) -> (String, String) {
    let rows = browser.texts(&format!("{selector} > th"));
    let at = rows.iter().position(|row| row.starts_with(name));
    let at = at.unwrap_or_else(|| panic!("no {name} in {rows:?}"));
    let cells = browser.texts(selector)[at][rows[at].len()..].to_owned();
    (rows[at][name.len()..].into(), cells)
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn a_red_night_leads_to_its_cause_and_to_a_replay() {
    let mut world = new_world();
    let rules = [("A.big", "skip")];
    push(
        &world,
        "aaaa",
        "A.big A.say_skip @cases",
        &[("fft", "true")],
        &rules,
    );
    publish(&world, "");
    let broken = [("fft", "echo twiddle table is stale; false")];
    push(
        &world,
        "bbbb",
        "A.big A.say_skip @cases N.segv",
        &broken,
        &rules,
    );
    let run = publish(&world, "");
    let (_server, address, mut browser) = serve(&mut world);

    browser.open(&address);
    browser.shows(&[
        "Failed",
        "No GPU",
        "aaaa..bbbb",
        "new g N.segv",
        "new fft fft",
    ]);
    assert!(!browser.text().contains("markup"));
    browser.follow("N.segv");
    browser.shows(&[
        "SIGSEGV",
        "Backtrace",
        "raise in libc",
        "History",
        "new failing since",
    ]);
    browser.follow("All tags");
    browser.follow("fft fft");
    browser.shows(&["twiddle table is stale", "within the commits aaaa..bbbb"]);
    let compare =
        "!!document.querySelector('a[href=\"https://example.com/fft/compare/aaaa...bbbb\"]')";
    assert_eq!(browser.evaluate(compare), true);

    let command = browser.texts(".command code").remove(0);
    let mut elsewhere = World::new();
    elsewhere.set("ROCKRUN_REGISTRY", "");
    elsewhere
        .rockrun(command.trim_prefix("rockrun "))
        .expect(1)
        .says("identical");

    browser.follow("Compare its last pass");
    browser.shows(&[
        "2 newly failing",
        "the failures read: 1changed fft",
        "1 crashed",
    ]);
    browser.shows(&[
        "1 skipped not today",
        "<b>64 GiB</b>",
        "links to https://example.com/issues/7",
    ]);
    browser.shows(&["Each bar is a process", "0.00 s", "<img/src"]);
    browser.follow("A.big");
    browser.shows(&["excluded A.big", "https://example.com/issues/7"]);

    browser.open(&format!("{address}/tag/t"));
    browser.follow("Compare");
    browser.shows(&["2 newly failing", "aaaa..bbbb"]);

    // The server and the file search alike.
    world
        .rockrun(&format!("report {run} --html report.html"))
        .expect(0);
    let file = format!("file://{}", world.path("report.html").display());
    for page in [file, format!("{address}/run/{}", &run[..8])] {
        browser.open(&format!("{page}#twiddle%20FAILED"));
        browser.wait_until("tally.textContent == '1 found'");
        assert!(browser.texts("#found").concat().contains("table is stale"));
        browser.evaluate("query.select()");
        browser.call("Input.insertText", json!({"text": run[..12]}));
        browser.wait_until("tally.textContent == '0 found'");
        assert_eq!(
            browser.evaluate("location.hash"),
            format!("#{}", &run[..12])
        );
    }
    browser.evaluate("location.hash = 'markup'");
    browser.wait_until("tally.textContent == '1 found'");
    browser.navigate(|browser| {
        browser.evaluate("document.querySelector('#found a').click()");
    });
    browser.shows(&["failed M.markup", "<script>alert(1)</script>"]);
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn the_grid_never_looks_better_than_the_truth() {
    let mut world = new_world();
    let failing = "F.fail_excluded F.fail_known";
    let night = |commit, cases: &str, [old, new]: [&str; 2], rules: &[(&str, &str)]| {
        push(
            &world,
            commit,
            cases,
            &[("mended", old), ("relapsed", new)],
            rules,
        );
    };
    night(
        "a",
        &format!("{failing} F.fail_gone"),
        ["false", "false"],
        &[],
    );
    publish(&world, "");
    night(
        "b",
        &format!("{failing} F.fail_gone"),
        ["true", "true"],
        &[],
    );
    publish(&world, "");
    let rules = [
        ("F.fail_excluded", "skip"),
        ("F.fail_known", "known-failure"),
    ];
    night("c", failing, ["true", "test \"$LUCKY\""], &rules);
    publish(&world, "");
    publish(&world, "-k relapsed --env LUCKY=1");
    let (_server, address, mut browser) = serve(&mut world);
    let grid = format!("{address}/tag/t");

    browser.open(&grid);
    let mut case = |name| row(&mut browser, "tr.case", name);
    assert_eq!(
        case("F.fail_excluded"),
        ("now excluded".into(), "–✕✕".into())
    );
    assert_eq!(
        case("F.fail_known"),
        ("now known-failure".into(), "k✕✕".into())
    );
    assert_eq!(
        case("F.fail_gone"),
        ("not in the newest run".into(), "∅✕✕".into())
    );
    assert_eq!(case("mended"), ("no longer failing".into(), "✓✓✕".into()));
    let (trend, cells) = case("relapsed");
    assert!(
        trend.starts_with("new failing since") && cells == "✕✓✕",
        "{trend} {cells}"
    );

    // The same bundle passes on another night.
    publish(&world, "--env LUCKY=1");
    browser.open(&grid);
    assert_eq!(
        row(&mut browser, "tr.case", "relapsed"),
        ("flaky".into(), "✓✕✓✕".into())
    );
    browser.shows(&["flakes: 2 in 4 nights", "cost most time"]);
    browser.open(&address);
    browser.shows(&["Passed", "the same bundle failed earlier"]);
    browser.follow("Passed");
    browser.shows(&["neither newly broken nor fixed:relapsed"]);

    // One shard of two comes, and then the other.
    push(&world, "d", "", &[], &[]);
    browser.open(&address);
    browser.shows(&["the newest bundle has not run here"]);
    publish(&world, "--group d --shard 1/2");
    browser.open(&grid);
    browser.shows(&["missing shard 2/2"]);
    assert_eq!(row(&mut browser, "tr.suite", "All suites").1, "!✓✕✕✕");
    assert!(row(&mut browser, "tr.suite", "g").1.starts_with('!'));
    browser.follow("!");
    browser.shows(&["That night is incomplete", "shard 1/2 only"]);
    publish(&world, "--group d --shard 2/2");
    world.rockrun("merge --group d --publish").expect(0);
    browser.open(&grid);
    assert_eq!(row(&mut browser, "tr.suite", "All suites").1, "✓✓✕✕✕");
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn each_target_has_its_own_verdict_and_a_bad_card_stands_out() {
    let mut world = new_world();
    let on_first_card = "test ! -e /dev/dri/renderD128 -o -n \"$MENDED\"";
    let script = format!(
        "[[suite]]\nname = 'fft'\nkind = 'command'\ngpus = 1\ncommand = ['sh', '-c', '{on_first_card}']"
    );
    world.pack(&script);
    world.rockrun("push t").expect(0);
    world.amd(&[GFX1100; 4]);
    let run = publish(&world, "--repeat 60 --per-gpu 1 -j4");
    world.amd(&[GFX1101; 4]);
    publish(&world, "--env MENDED=1");
    world.rockrun(&format!("push {run} --tag runs")).expect(0);
    let (_server, address, mut browser) = serve(&mut world);

    browser.open(&address);
    browser.shows(&["Failedgfx1100", "Passedgfx1101"]);
    for tag in ["t", "runs"] {
        browser.open(&format!("{address}/tag/{tag}"));
        let rows = browser.texts("tr");
        let suspects = Vec::from_iter(
            rows.iter()
                .filter(|row| row.contains("more than its peers")),
        );
        assert!(
            suspects.len() == 1 && suspects[0].contains("renderD128"),
            "{rows:?}"
        );
        browser.shows(&["cost most GPU time"]);
    }
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn long_histories_and_lists_keep_their_ends_and_fit_a_phone() {
    let mut world = new_world();
    push(&world, "a", "Old.fail*30", &[], &[]);
    let first = publish(&world, "");
    // Its night is told from the others by its date.
    let started = world.results(&format!("report {first}")).json["started"]
        .as_u64()
        .unwrap();
    for _ in 0..15 {
        publish(&world, "");
    }
    push(&world, "b", "Old.fail*30 Young.fail", &[], &[]);
    let run = publish(&world, "");
    let (_server, address, mut browser) = serve(&mut world);
    let phone = json!({"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": true});
    browser.call("Emulation.setDeviceMetricsOverride", phone);

    browser.open(&format!("{address}/tag/t"));
    assert!(browser.texts("tr.case")[0].starts_with("Young.failnew"));
    let minute = rockrun_report::date(started)[..16].replace('T', " ");
    assert_eq!(
        row(&mut browser, "tr.case", "Old.fail_0").0,
        format!("failing since {minute}")
    );
    browser.shows(&["… and 6 more"]);
    let both_in_view = "[...document.querySelector('tr.case').children].slice(0, 2)\
        .map(cell => cell.getBoundingClientRect()).every(box => box.left >= 0 && box.right <= 360)";
    assert_eq!(browser.evaluate(both_in_view), true);

    // The keyboard alone reaches the newest failure.
    let is_focused = "document.activeElement.textContent == 'Young.fail'";
    for _ in 0..50 {
        if browser.evaluate(is_focused) == false {
            browser.press("Tab", 9);
        }
    }
    browser.navigate(|browser| browser.press("Enter", 13));
    browser.shows(&["failed Young.fail", "planted"]);
    let case = browser.evaluate("location.href");

    browser.open(&format!("{address}/tag/t"));
    browser.follow("Older nights");
    assert_eq!(row(&mut browser, "tr.suite", "All suites").1, "✕✕✕");

    let pages = ["", "tag/t", &format!("run/{run}")].map(|path| format!("{address}/{path}"));
    for scheme in ["light", "dark"] {
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        browser.call("Emulation.setEmulatedMedia", media);
        for page in pages.iter().map(String::as_str).chain(case.as_str()) {
            browser.open(page);
            assert_eq!(
                browser.evaluate(include_str!("../fixtures/contrast.js")),
                json!([]),
                "{page}"
            );
            assert_eq!(
                browser.evaluate("document.documentElement.scrollWidth"),
                360,
                "{page}"
            );
        }
    }
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn errors_are_pages_and_a_damaged_run_spoils_no_other() {
    let world = new_world();
    push(&world, "a", "F.fail", &[], &[]);
    let [lost, _, sound] = [(); 3].map(|()| {
        world.shell("ls registry/packs > before");
        let run = publish(&world, "");
        (run, world.shell("ls registry/packs | grep -vxFf before"))
    });
    world.shell(&format!(
        "chmod -R u+w registry; echo x > registry/objects/{}",
        lost.0
    ));
    let (unreadable, packs) = sound;
    for pack in packs.lines() {
        world.write(&format!("registry/packs/{pack}"), "x");
    }
    let newest = publish(&world, "");
    let unpublished = world.results("t").run().to_owned();
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    let mut browser = Browser::new(&world);

    browser.open(&format!("{address}/tag/t"));
    browser.shows(&["1 cannot be read", "a run cannot be read"]);
    assert_eq!(row(&mut browser, "tr.case", "F.fail").1, "✕✕✕");
    browser.open(&format!("{address}/run/{newest}"));
    browser.shows(&["cannot be compared with the night before", "planted"]);
    let bundle = world.rockrun("pull t").hash();
    browser.open(&format!("{address}/bundle/{}", &bundle[..6]));
    browser.shows(&["bin/standin", "https://example.com/fft"]);

    let failures = [
        (format!("run/{unreadable}"), "500"),
        // The server's own store has this one.
        (format!("run/{unpublished}"), "404"),
        (format!("run/{bundle}"), "404"),
        (format!("case/{newest}?suite=g&name=absent"), "404"),
        ("compare/".into(), "404"),
        ("tag/absent".into(), "404"),
        ("no/such/page".into(), "404"),
    ];
    for (path, status) in failures {
        let url = format!("{address}/{path}");
        let answer = finish(
            world
                .program("curl", "-s -o /dev/null -w %{http_code}")
                .arg(&url),
        );
        assert_eq!(answer.out, status, "{path}");
        browser.open(&url);
        browser.follow("All tags");
        browser.shows(&["Tags"]);
    }
}

#[test]
fn a_lasting_slowdown_stands_out_on_the_grid() {
    let world = new_world();
    for (commit, script) in [("a", "true"), ("b", "sleep 2"), ("c", "sleep 2")] {
        push(&world, commit, "", &[("fft", script)], &[]);
        publish(&world, "");
    }
    let (_server, address) = world.serve("registry --listen 127.0.0.1:0");
    let grid = world.shell(&format!("curl -s {address}/tag/t"));
    assert!(
        grid.contains("fft</code></a> <span class=\"chip warn\">slower"),
        "{grid}"
    );
}
