//! Sharing GPUs by measurement, with stand-in devices.

use serde_json::Value;

use crate::support::{World, script_suite};

const GFX942: u32 = 90402;
const CARD: &str = "devices/sys/class/drm/renderD128/device";

/// Tests play the driver's part too, by writing the card's files as `$CARD`.
fn options(world: &World) -> String {
    let card = world.path(CARD);
    format!(
        "t -j4 {} --mount '{}:/card:rw' --env CARD=/card",
        world.shared(),
        card.display()
    )
}

fn with_gpu(load: u32) -> World {
    let world = World::new();
    world.amd(&[GFX942]);
    world.write(&format!("{CARD}/mem_info_vram_used"), "0");
    world.write(&format!("{CARD}/gpu_busy_percent"), load.to_string());
    world
}

/// The most of these processes that were on one GPU at once.
fn most_at_once<'a>(processes: impl IntoIterator<Item = &'a Value> + Clone) -> usize {
    let start = |process: &Value| process["start"].as_f64().unwrap();
    let covers = |process: &Value, time| {
        (start(process)..start(process) + process["duration"].as_f64().unwrap()).contains(&time)
    };
    let beside = |one: &Value| {
        processes
            .clone()
            .into_iter()
            .filter(|other| other["gpus"] == one["gpus"] && covers(other, start(one)))
            .count()
    };
    processes.clone().into_iter().map(beside).max().unwrap()
}

/// Holds this many bytes of the GPU's 16 GiB for a moment.
fn holding(name: &str, bytes: u64) -> String {
    let file = "$CARD/mem_info_vram_used";
    script_suite(
        name,
        &format!("sleep 0.1; echo {bytes} > {file}; sleep 0.3; echo 0 > {file}"),
    ) + "gpus = 1\n"
}

#[test]
fn cases_share_once_they_are_known_to_fit() {
    let world = with_gpu(10);
    let small: String = ["a", "b", "c", "d"]
        .map(|name| holding(name, 1 << 29))
        .concat();
    world.pack(&(small.clone() + &holding("large", 6 << 30)));
    let first = world.results(&options(&world)).expect(0);
    assert_eq!(most_at_once(first.processes()), 1);
    let large = first
        .processes()
        .iter()
        .find(|process| process["suite"] == "large")
        .unwrap();
    assert_eq!(large["gpu_memory"], 6_u64 << 30);
    assert!(
        large["host_memory"].as_u64() > Some(100_000) && large["cpu_time"].as_f64() > Some(0.0)
    );
    world
        .rockrun(&format!("show {}", first.run()))
        .says("6.4 GB of GPU memory");

    world.pack(&(small + &holding("large", 6 << 30) + &holding("new", 1 << 29)));
    let second = world.results(&options(&world)).expect(0);
    assert_eq!(most_at_once(second.processes()), 4);
    for lone in ["large", "new"] {
        for other in ["a", "b", "c", "d"] {
            let pair = second
                .processes()
                .iter()
                .filter(|process| process["suite"] == lone || process["suite"] == other);
            assert_eq!(most_at_once(pair), 1, "{lone} and {other}");
        }
    }
    assert_eq!(
        most_at_once(
            world
                .results(&format!("{} --per-gpu 1", options(&world)))
                .processes()
        ),
        1
    );

    world.shell("rm -r store/timings");
    let told = world
        .results(&format!("{} --timings {}", options(&world), first.run()))
        .expect(0);
    assert_eq!(most_at_once(told.processes()), 4);
}

#[test]
fn cases_that_keep_the_gpu_at_work_do_not_share() {
    let world = with_gpu(95);
    world.pack(&["a", "b"].map(|name| holding(name, 1 << 29)).concat());
    for _ in 0..2 {
        assert_eq!(
            most_at_once(world.results(&options(&world)).expect(0).processes()),
            1
        );
    }
}

/// Fails as `how` says while another process has the GPU, and prints a random draw.
fn in_company(how: &str) -> String {
    format!(
        "cd \"$SHARED\"; mark=$(cat /proc/sys/kernel/random/uuid); touch $mark; sleep 0.3; others=$(ls | wc -l); sleep 0.3; rm $mark; \
         od -An -N8 -tx8 /dev/urandom; if [ $others -gt 1 ]; then {how}; fi"
    )
}

#[test]
fn what_fails_in_company_is_forgiven_only_if_memory_ran_out() {
    let world = with_gpu(10);
    let suite = |name, how| script_suite(name, &in_company(how)) + "gpus = 1\n";
    let always = script_suite("always", "sleep 0.5; echo out of memory; false") + "gpus = 1\n";
    world.pack(
        &(suite("hungry", "echo hipErrorOutOfMemory; false") + &suite("racy", "false") + &always),
    );
    let results = world
        .results(&format!("{} --per-gpu 3", options(&world)))
        .expect(1)
        .statuses("always=failed hungry=passed racy=flaky")
        .says("hungry hungry ran again alone");
    let racy = results
        .cases()
        .iter()
        .find(|case| case["name"] == "racy")
        .unwrap();
    assert_eq!(
        racy["output"].as_str().unwrap(),
        racy["attempts"][1]["output"]
    );
}

#[test]
fn a_case_that_skips_itself_in_company_runs_alone() {
    let world = with_gpu(10);
    let mut entries = String::new();
    for name in ["a", "b"] {
        entries += &format!(
            "add_test({name} sh test.sh)\nset_tests_properties({name} PROPERTIES SKIP_RETURN_CODE 77)\n"
        );
    }
    world.write("dist/test.sh", in_company("exit 77"));
    world.write("dist/CTestTestfile.cmake", entries);
    world.rockrun("pack dist --tag t").expect(0);
    world
        .results(&format!("{} --per-gpu 2", options(&world)))
        .expect(0)
        .statuses("a=passed b=passed");
}

#[test]
fn batches_that_run_out_of_memory_in_company_lose_no_case() {
    let world = with_gpu(10);
    let script = in_company("echo CUDA error: out of memory; exit 1");
    world.pack_gtest(
        "A.shell_a B.shell_b C.shell_c D.pass E.fail",
        &format!("gpus = 1\nenv.SCRIPT = '{script}'\n"),
    );
    world
        .results(&format!("{} --per-gpu 4", options(&world)))
        .expect(1)
        .statuses("A.shell_a=passed B.shell_b=passed C.shell_c=passed D.pass=passed E.fail=failed");
}

#[test]
fn ctest_s_slots_say_how_many_fit() {
    let world = World::new();
    world.amd(&[GFX942; 2]);
    let mut entries = String::new();
    for number in 0..8 {
        entries += &format!(
            "add_test(t{number} sleep 0.5)\nset_tests_properties(t{number} PROPERTIES RESOURCE_GROUPS gpus:25)\n"
        );
    }
    world.write("dist/CTestTestfile.cmake", &entries);
    world.rockrun("pack dist --tag t").expect(0);
    assert_eq!(
        most_at_once(world.results("t -j8").expect(0).processes()),
        4
    );

    let gpus = r#"[{"id": "0", "slots": 50}, {"id": "1", "slots": 50}]"#;
    world.write(
        "dist/given.json",
        format!(r#"{{"version": {{"major": 1, "minor": 0}}, "local": [{{"gpus": {gpus}}}]}}"#),
    );
    entries += &format!(
        "add_test(spec cp given.json spec.json)\nset_tests_properties(spec PROPERTIES GENERATED_RESOURCE_SPEC_FILE \"{}\")\n",
        world.path("dist/spec.json").display()
    );
    world.write("dist/CTestTestfile.cmake", &entries);
    world.rockrun("pack dist --tag t").expect(0);
    assert_eq!(
        most_at_once(world.results("t -j8").expect(0).processes()),
        2
    );
}
