//! Rules, custom modules, and the commands that explain them.

use std::{process::Command, time::Instant};

use crate::support::{REPOSITORY, World, finish, fixtures, gtest_suite, script_suite};

fn with_rules(world: &World, cases: &str, rules: &str) {
    world.write("rules.toml", rules);
    world.pack_gtest(cases, "[policy]\nrules = 'rules.toml'");
}

fn rule(tests: &str, rest: &str) -> String {
    format!("[[rule]]\ntests = '{tests}'\nreason = 'why'\n{rest}\n")
}

#[test]
fn known_failures_cover_only_what_they_say() {
    let world = World::new();
    let rules = rule("Plain.*", "action = 'known-failure'")
        + &rule(
            "Wide.*",
            "action = 'known-failure'\ncovers = ['crash', 'timeout']\nflaky = true\ntimeout = '1s'\nlink = 'https://tracker.example/1'",
        );
    with_rules(
        &world,
        "Plain.fail Plain.pass Plain.segv Plain.skip Wide.pass Wide.segv Wide.hang BadTearDown.pass",
        &rules,
    );
    world.results("t -k 'not tear' --retries 1").expect(1).statuses(
        "Plain.fail=known-failure Plain.pass=unexpected-pass Plain.segv=crashed Plain.skip=skipped Wide.pass=passed Wide.segv=known-failure Wide.hang=known-failure",
    );
    let results = world.results("t -k 'wide.segv or plain.fail'").expect(0);
    assert_eq!(
        results.field("reason")["Wide.segv"],
        "SIGSEGV; why (https://tracker.example/1, rules.toml:5)"
    );
    world.results("t -k 'plain.pass'").expect(1);
    world.results("t -k 'plain.fail or tear'").expect(1);
}

#[test]
fn each_action_takes_effect() {
    let world = World::new();
    world.amd(&[90402; 2]);
    let rules = [
        rule("A.poison", "action = 'isolate'"),
        rule("A.flaky", "action = 'flaky'"),
        rule("A.visit_fail", "action = 'retries'\nretries = 3"),
        rule("A.hang", "action = 'timeout'\ntimeout = '300ms'"),
        rule(
            "A.shell",
            "action = 'gpus'\ngpus = 2\nenv = { SCRIPT = 'test $(ls /dev/dri | wc -l) = 2' }",
        ),
        rule("A.segv", "action = 'skip'"),
        rule("A.nap", "action = 'serial'"),
    ];
    with_rules(
        &world,
        "A.poison A.victim A.flaky A.visit_fail A.hang A.shell A.segv A.nap",
        &rules.concat(),
    );
    let results = world
        .results(&format!("t {} -j2", world.shared()))
        .expect(1);
    let results = results.statuses("A.poison=passed A.victim=passed A.flaky=flaky A.visit_fail=failed A.hang=timed-out A.shell=passed A.segv=excluded A.nap=passed");
    assert!(
        world.read("shared/A.visit_fail") == "...."
            && results.processes()[1]["start"].as_f64() > Some(0.15)
    );
    world.shell("rm shared/*");
    world
        .results(&format!("t -k flaky {}", world.shared()))
        .expect(0)
        .statuses("A.flaky=flaky");
    world
        .results("t -k segv --run-excluded")
        .expect(1)
        .statuses("A.segv=crashed");
}

#[test]
fn conditions_on_the_host_and_the_bundle() {
    let mut world = World::new();
    let conditions = [
        ("gpu = false", "none"),
        ("vendor = 'AMD'", "amd"),
        ("backend = ['cuda', 'LevelZero']", "nvidia"),
        ("arch = ['gfx90X', 'sm_90']", "amd nvidia"),
        ("arch = 'gfx90a:xnack-'", "amd"),
        ("arch = 'gfx90a:xnack+'", ""),
        ("device = 'H100'", "nvidia"),
        ("gpus = '<2'", "none amd"),
        ("gpus = 3", "nvidia"),
        ("memory = '<=16GiB'", "amd"),
        ("driver = '>=580, <580.200', vendor = 'nvidia'", "nvidia"),
        ("firmware = '<31'", "amd"),
        ("variables.sanitizer = ['asan', 'tsan']", "none amd nvidia"),
        ("variables.other = 'x'", ""),
        ("tier = 'quick'", ""),
    ];
    let rules: String = conditions
        .iter()
        .zip(0..)
        .map(|((condition, _), at)| {
            rule(
                &format!("A.pass_{at}"),
                &format!("action = 'skip'\nwhen = {{ {condition} }}"),
            )
        })
        .collect();
    world.write("rules.toml", rules);
    world.pack_gtest(
        "A.pass*15",
        "[policy]\nrules = 'rules.toml'\n[variables]\nsanitizer = 'asan'",
    );
    world.shell("find store/packs -type f > bundle-packs");
    let run = world.results("t").expect(0).run().to_owned();
    let check = |world: &World, host: &str, options: &str| {
        let kept = conditions
            .iter()
            .zip(0..)
            .filter(|((_, hosts), _)| !hosts.contains(host))
            .map(|(_, at)| format!("g\tA.pass_{at}\n"));
        assert_eq!(
            world.rockrun(&format!("list t {options}")).expect(0).out,
            kept.collect::<String>(),
            "{host}"
        );
    };
    check(&world, "none", "");
    world.amd(&[90010]);
    check(&world, "amd", "");
    assert!(
        !world
            .rockrun("list t --env HSA_XNACK=1")
            .out
            .contains("A.pass_5\n")
    );
    world.write("amd.json", world.rockrun("host --json").out);
    world.shell("rm -r devices/*");
    world.nvidia();
    check(&world, "nvidia", "");
    // A preview starts no test binary, and needs none of the bundle's files.
    world.shell(
        "rm -r $(cat bundle-packs) store/trees/*; find store/files -type f -size +100k -delete",
    );
    check(
        &world,
        "amd",
        &format!("--profile amd.json --cases-from {run}"),
    );
}

#[test]
fn the_example_says_what_miopen_and_unified_runtime_say() {
    let world = World::new();
    let cases = "Smoke/GPU_Conv.pass Smoke/CPU_Conv.pass Full/GPU_Bn.SerialRun3D Full/GPU_Reduce_FP64.Sum Full/GPU_HipGraphExist.pass Full/CPU_DeepBench.pass urEnqueueUSMAdviseTest.fail";
    let plain = world.pack_gtest(cases, "[variables]\nsanitizer = 'asan'");
    world.shell("rm -r dist");
    world
        .rockrun(&format!(
            "pack --from {plain} --rules {REPOSITORY}/examples/policy-rules/rules.toml --tag t"
        ))
        .expect(0);
    assert_eq!(
        world.rockrun("list t --tier quick").out,
        "g\tSmoke/CPU_Conv.pass\n"
    );
    world.amd(&[110501]);
    let explain = |arguments: &str| {
        world
            .rockrun(&format!("explain t {arguments}"))
            .expect(0)
            .out
    };
    assert_eq!(
        explain("'*3D'"),
        "g Full/GPU_Bn.SerialRun3D is excluded
  skip (rules.toml:22): hangs the GPU before firmware 31
  not here, since its conditions do not hold: skip (rules.toml:4)
  not here, since its conditions do not hold: skip (rules.toml:10)
"
    );
    assert!(
        explain("'*Sum' --arch gfx942").contains("flaky (rules.toml:28)")
            && explain("'*Sum'").contains("no rule applies")
    );
    assert!(
        explain("'*Graph*'").contains("exclusive-gpu")
            && explain("'*Deep*'").contains("AddressSanitizer")
    );
    assert_eq!(
        world.results("t").expect(0).json["counts"],
        serde_json::json!({"passed": 4, "excluded": 2, "known-failure": 1})
    );
    world
        .rockrun("explain t Reduce")
        .expect(4)
        .says("did you mean Full/GPU_Reduce_FP64.Sum?");
}

#[test]
fn check_finds_stale_rules_and_empty_tiers() {
    let world = World::new();
    with_rules(
        &world,
        "A.pass B.pass",
        &rule(
            "A.*",
            "action = 'skip'\nwhen.arch = 'gfx942'\nexpires = 2999-01-01",
        ),
    );
    world.rockrun("policy check t").expect(0);
    let rules = rule("Gone.*", "action = 'skip'")
        + &rule("A.*", "action = 'known-failure'\nexpires = 2020-02-29")
            .replace("'A.*'", "['A.*', 'Old.*']")
        + &rule(
            "*",
            "action = 'skip'\nwhen = { tier = 'quick', arch = 'gfx115X' }",
        );
    with_rules(&world, "A.pass B.pass", &rules);
    let expected = "rules.toml:1: the rule matches no case\nrules.toml:5: \"Old.*\" matches no case\nrules.toml:5: the rule expired on 2020-02-29\nthe tier quick selects nothing on gfx115X\n";
    assert_eq!(world.rockrun("policy check t").expect(1).out, expected);
}

#[test]
fn mistakes_in_rules_have_a_line_and_a_hint() {
    let world = World::new();
    world.pack(&script_suite("x", "true"));
    let table = [
        ("action = 'ignore'", ":4: unknown action `ignore`"),
        ("action = 'timeout'", ":4: this action needs `timeout`"),
        (
            "action = 'skip'\nwhen = { ach = 'gfx942' }",
            ":5: unknown condition `ach`",
        ),
        (
            "action = 'skip'\nwhen.memory = '<16'",
            ":5: `memory` cannot be",
        ),
        (
            "action = 'skip'\nwhen.vendor = 'ati'",
            ":5: `vendor` cannot be",
        ),
        (
            "action = 'skip'\nflaky = true",
            ":5: this key belongs to known failures",
        ),
        (
            "action = 'skip'\nexpires = 'soon'",
            ":5: this is not a date",
        ),
        (
            "action = 'skip'\nexcept = 'A.*:B.*'",
            ":5: \"A.*:B.*\" looks like a whole gtest filter",
        ),
        ("action = 'skip'\ntest = 'x'", ":5: unknown field `test`"),
        ("", ":1: missing field `action`"),
    ];
    for (rest, message) in table {
        world.write("rules.toml", rule("x", rest));
        world
            .rockrun("pack --from t --rules rules.toml")
            .expect(2)
            .says(&format!("rules.toml{message}"))
            .says("hint:");
    }
}

#[test]
fn globs_match_as_they_do_in_real_gtest() {
    let (world, mut rng) = (World::new(), fastrand::Rng::with_seed(9));
    let mut text = |alphabet: &str, len| {
        (0..rng.usize(1..len))
            .map(|_| rng.choice(alphabet.chars().collect::<Vec<_>>()).unwrap())
            .collect::<String>()
    };
    let names: std::collections::BTreeSet<String> = (0..400)
        .map(|_| format!("{}.{}", text("xy", 4), text("xy/_", 6)))
        .collect();
    world.write(
        "dist/cases",
        names
            .iter()
            .map(|name| format!("{name}\n"))
            .collect::<String>(),
    );
    world.pack_gtest("@cases", "");
    for _ in 0..12 {
        let globs: Vec<String> = (0..12)
            .map(|_| text("xxyy./_**?", 8))
            .filter(|glob| glob.len() > 3)
            .collect();
        let theirs = world.shell(&format!("cd dist; bin/standin @cases --gtest_list_tests '--gtest_filter=-{}' | awk '/^ /{{print \"g\\t\" suite $1; next}} {{suite = $1}}'", globs.join(":")));
        world.write(
            "rules.toml",
            format!(
                "[[rule]]\ntests = {}\naction = 'skip'\nreason = 'r'",
                serde_json::json!(globs)
            ),
        );
        assert_eq!(
            world
                .rockrun(&format!(
                    "list {}",
                    world.rockrun("pack --from t --rules rules.toml").hash()
                ))
                .out,
            theirs,
            "{globs:?}"
        );
    }
}

#[test]
fn a_bad_module_ends_the_run_and_never_reads_as_skip() {
    let world = World::new();
    world.pack(&script_suite("x", r#"touch "$SHARED/ran""#));
    let module = |prelude: &str, body: &str| {
        format!(
            r#"(module {prelude} (memory (export "memory") 2) (func (export "rockrun_buffer_v1") (param i32) (result i32) i32.const 4096) (func $f (export "rockrun_decide_v1") (result i64) {body}))"#
        )
    };
    let answering = |bytes: &[u8]| {
        module(
            &format!(
                "(data (i32.const 0) \"{}\")",
                bytes
                    .iter()
                    .map(|byte| format!("\\{byte:02x}"))
                    .collect::<String>()
            ),
            &format!("i64.const {}", bytes.len()),
        )
    };
    let long = |number: u64| number.to_le_bytes();
    let table = [
        (module("", "(loop br 0) unreachable"), "ran out of fuel"),
        (
            module(
                "",
                "(loop (drop (memory.grow (i32.const 100))) br 0) unreachable",
            ),
            "256 MiB",
        ),
        (
            module(
                "",
                "(loop (memory.fill (i32.const 0) (i32.const 0) (i32.const 131072)) br 0) unreachable",
            ),
            "ran out of fuel",
        ),
        (module("", "unreachable"), "unreachable"),
        (module("", "call $f"), "call stack exhausted"),
        (
            module(
                r#"(import "wasi_snapshot_preview1" "fd_write" (func))"#,
                "i64.const 0",
            ),
            "may import nothing",
        ),
        (module("", "i64.const -1"), "outside the module's memory"),
        ("(module)".into(), "does not export"),
        (answering(b"junk"), "malformed"),
        (
            answering(&[&[0; 4][..], &long(0), &long(0)].concat()),
            "it decides 0 cases of 1",
        ),
        (
            answering(&[&[0; 4][..], &long(0), &long(1), &[0; 4]].concat()),
            "points at no decision",
        ),
        (
            answering(&[&[0; 4][..], &long(1), &long(1), &[0; 28], &long(1), &[0; 4]].concat()),
            "has no reason",
        ),
        (
            answering(&[&[0; 4][..], &long(u64::MAX)].concat()),
            "malformed",
        ),
    ];
    for (text, message) in table {
        world.write("policy.wasm", wat::parse_str(&text).unwrap());
        let (bundle, began) = (
            world.rockrun("pack --from t --module policy.wasm").hash(),
            Instant::now(),
        );
        world
            .rockrun(&format!("{bundle} {}", world.shared()))
            .expect(3)
            .says(message);
        println!("{message}: {:?}", began.elapsed());
    }
    world.write("policy.wasm", "not wasm");
    world
        .rockrun("pack --from t --module policy.wasm")
        .expect(2)
        .says("not a WebAssembly module");
    world.write("policy.wasm", "\0asm, but no more");
    world
        .rockrun(&world.rockrun("pack --from t --module policy.wasm").hash())
        .expect(3)
        .says("is not valid WebAssembly");
    assert!(!world.path("shared/ran").exists());
}

#[test]
fn a_policy_cannot_widen_the_gpus_that_a_test_sees() {
    let world = World::new();
    world.amd(&[90402; 2]);
    world.write(
        "rules.toml",
        rule("x", "action = 'env'\nenv.ROCR_VISIBLE_DEVICES = '0,1'"),
    );
    world.pack(
        &(script_suite("x", "echo $ROCR_VISIBLE_DEVICES") + "[policy]\nrules = 'rules.toml'"),
    );
    assert_eq!(
        world
            .results("t --sandbox landlock --exclude-gpu 0")
            .expect(0)
            .field("output")["x"],
        "1\n"
    );
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn the_rust_and_c_modules_build_and_decide() {
    let world = World::new();
    world.amd(&[90402]);
    world.install(fixtures::gtest(), "dist/bin/standin");
    let (target, tools) = (
        format!("{REPOSITORY}/target/wasm-build"),
        fixtures::tools().join("wasm/bin"),
    );
    let mut cargo = Command::new(tools.join("cargo"));
    cargo
        .env("RUSTC", tools.join("rustc"))
        .current_dir(REPOSITORY)
        .args([
            "build",
            "--locked",
            "-p",
            "example-policy",
            "--profile",
            "wasm",
            "--target",
            "wasm32-unknown-unknown",
            "--target-dir",
            &target,
        ]);
    finish(&mut cargo).expect(0);
    let suite = gtest_suite("g", "Gemm.Needs8GiB Gemm.Needs64GiB Slow.segv");
    world.pack(&format!(
        "{suite}[policy]\nmodule = '{target}/wasm32-unknown-unknown/wasm/example_policy.wasm'"
    ));
    world
        .results("t -k gemm")
        .expect(0)
        .statuses("Gemm.Needs8GiB=passed Gemm.Needs64GiB=excluded");
    world
        .rockrun("explain t Gemm.Needs64GiB")
        .says("src/lib.rs:")
        .says("needs 64 GiB, and the GPU has 16");

    world.shell(&format!("printf Slow. > settings; $(sed -n 's|^//  *clang|clang|p' {REPOSITORY}/examples/policy-c/policy.c | sed 's|policy.c|{REPOSITORY}/examples/policy-c/&|')"));
    world.pack(&format!(
        "{suite}[policy]\nmodule = 'policy.wasm'\nsettings = 'settings'"
    ));
    world
        .results("t")
        .expect(0)
        .statuses("Gemm.Needs8GiB=passed Gemm.Needs64GiB=passed Slow.segv=excluded");
}

#[test]
fn a_rule_for_another_gpu_is_explained_and_one_for_no_gpu_is_refused() {
    let world = World::new();
    let rule = |arch| {
        format!(
            "[[rule]]\ntests = ['A.*']\nwhen = {{ arch = {arch} }}\naction = 'skip'\nreason = 'r'"
        )
    };
    world.write("rules.toml", rule("['sm_90', 'pvc', 'gfx110X-dgpu']"));
    world.pack_gtest("A.pass B.pass", "[policy]\nrules = 'rules.toml'");
    world
        .rockrun("explain t A.pass")
        .expect(0)
        .says("its conditions do not hold: skip (rules.toml:1)");
    for line in ["explain t A.pass --arch pvc", "explain t B.pass"] {
        assert!(!world.rockrun(line).expect(0).out.contains("do not hold"));
    }
    for typo in ["'sm90'", "'H200'", "'MI300'"] {
        world.write("rules.toml", rule(typo));
        world
            .rockrun("pack")
            .expect(2)
            .says("rules.toml:3: `arch` cannot be");
    }
}
