//! Finding, sharing out and retiring GPUs, with stand-in devices.

use std::{collections::BTreeSet, thread, time::Duration};

use serde_json::Value;

use crate::support::{World, eventually, fixtures, gtest_suite, script_suite};

const GFX942: u32 = 90402;

const AMD_NODES: &str = "devices/sys/devices/virtual/kfd/kfd/topology/nodes";

/// Shows the stand-in `/dev` to tests as `$SHARED`, so that they can break a device.
const HOST_DEV: &str = "--mount 'devices/dev:/host-dev:rw' --env SHARED=/host-dev";

fn add_amd_properties(world: &World, node: usize, lines: &str) {
    let path = format!("{AMD_NODES}/{node}/properties");
    world.write(&path, world.read(&path) + lines);
}

/// The ids of the GPUs that a run chooses.
fn chosen(world: &World, options: &str) -> Vec<String> {
    let results = world.results(&format!("t {options}")).expect(0);
    let gpus = results.json["hosts"][0]["gpus"].as_array().unwrap();
    gpus.iter()
        .map(|gpu| gpu["id"].as_str().unwrap().to_owned())
        .collect()
}

fn ids(world: &World, options: &str) -> String {
    world
        .gpus(options)
        .iter()
        .map(|gpu| gpu["id"].as_str().unwrap().trim_start_matches("renderD"))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn an_inherited_allocation_is_kept_to() {
    let mut world = World::new();
    world.amd(&[GFX942; 4]);
    let table = [
        ("", "", "128 129 130 131"),
        ("3,1", "", "131 129"),
        ("3,1,0", "2", "128"),
        ("2,3", "2,3", "130 131"),
        ("GPU-000000000000AB02,0", "", "130 128"),
        ("1,junk,2", "", "129"),
        ("", "-1", ""),
    ];
    for (rocr, hip, expected) in table {
        world
            .env
            .retain(|name, _| !name.ends_with("VISIBLE_DEVICES"));
        [("ROCR_VISIBLE_DEVICES", rocr), ("HIP_VISIBLE_DEVICES", hip)]
            .iter()
            .filter(|(_, list)| !list.is_empty())
            .for_each(|(name, list)| world.set(name, list));
        assert_eq!(ids(&world, ""), expected, "{rocr} {hip}");
    }
    world.env.remove("HIP_VISIBLE_DEVICES");
    assert_eq!(ids(&world, "--exclude-gpu 0,renderD130"), "129 131");
    world.shell("rm devices/dev/dri/renderD128");
    world
        .rockrun("host")
        .says("cannot open /dev/dri/renderD128")
        .says("family gfx94X");

    world.write("isolation", "ROCR_VISIBLE_DEVICES=1");
    world.pack(&script_suite(
        "x",
        "ls /dev/dri || true; env | grep VISIBLE || true",
    ));
    assert_eq!(
        world
            .results("t --env-file isolation")
            .expect(0)
            .field("output")["x"],
        "renderD130\n"
    );
    assert!(
        world
            .results("t --env-file isolation --sandbox landlock")
            .expect(0)
            .field("output")["x"]
            .ends_with("ROCR_VISIBLE_DEVICES=1\n")
    );
}

#[test]
fn nvidia_gpus_are_found_through_nvml_and_retired_when_lost() {
    let mut world = World::new();
    world.nvidia();
    assert_eq!(
        (ids(&world, ""), &world.gpus("")[0]["arch"]),
        ("nvidia2 nvidia1 nvidia0".into(), &"sm_90".into())
    );
    world.set("CUDA_VISIBLE_DEVICES", "GPU-c1,0");
    assert_eq!(ids(&world, ""), "nvidia0 nvidia2");
    world.pack(&script_suite(
        "x",
        r#"if test -e /dev/nvidia0; then touch "$SHARED/2"; exit 1; fi; cd /dev; echo nvidia*"#,
    ));
    let results = world
        .results(&format!("t {}", world.shared()))
        .expect(0)
        .says("nvidia0 was retired");
    assert_eq!(
        results.field("output")["x"],
        "nvidia-uvm nvidia2 nvidiactl\n"
    );
    world.shell("rm devices/dev/nvidia-uvm");
    world.rockrun("host").says("nvidia-modprobe");
}

#[test]
fn intel_gpus_are_found_by_their_render_nodes() {
    let mut world = World::new();
    for (minor, slot) in [(128, "0000:29:00.0"), (129, "0000:3a:00.0")] {
        world.intel(minor, 0x0bd5, slot);
        for tile in ["tile0", "tile1"] {
            world.folder(&format!(
                "devices/sys/class/drm/renderD{minor}/device/{tile}"
            ));
        }
    }
    assert_eq!(
        (ids(&world, ""), &world.gpus("")[0]["arch"]),
        ("128 129".into(), &"pvc".into())
    );
    world.set("ZE_AFFINITY_MASK", "1,2,3");
    world.pack(&script_suite(
        "x",
        "ls -L /dev/dri/*; echo $ONEAPI_DEVICE_SELECTOR ${ZE_AFFINITY_MASK-unset}",
    ));
    let expected =
        "/dev/dri/renderD129\n\n/dev/dri/by-path:\npci-0000:3a:00.0-render\nlevel_zero:gpu unset\n";
    assert_eq!(world.results("t").expect(0).field("output")["x"], expected);
}

/// The most processes that were on one GPU at once, and the GPUs that were used.
fn sharing(processes: &[Value]) -> (usize, usize) {
    let span = |process: &Value| {
        (
            process["start"].as_f64().unwrap(),
            process["start"].as_f64().unwrap() + process["duration"].as_f64().unwrap(),
        )
    };
    let beside = |a: &Value| {
        processes
            .iter()
            .filter(|b| a["gpus"] == b["gpus"] && span(b).0 <= span(a).0 && span(a).0 < span(b).1)
            .count()
    };
    (
        processes.iter().map(beside).max().unwrap(),
        processes
            .iter()
            .map(|process| process["gpus"].to_string())
            .collect::<BTreeSet<_>>()
            .len(),
    )
}

#[test]
fn each_process_has_its_own_gpu_unless_told_otherwise() {
    let world = World::new();
    world.amd(&[GFX942; 3]);
    world.pack_gtest(
        "A.nap_shell*18",
        "gpus = 1\nenv.SCRIPT = 'test $(ls /dev/dri | wc -l) = 1 -a -e /dev/kfd'",
    );
    assert_eq!(
        sharing(world.results("t -j8").expect(0).processes()),
        (1, 3)
    );
    assert_eq!(
        sharing(
            world
                .results("t -j8 --per-gpu 2 --exclude-gpu 1")
                .expect(0)
                .processes()
        ),
        (2, 2)
    );

    let look = "ls /dev/dri /dev/kfd 2>/dev/null | grep -c -e render -e kfd || true";
    world.pack(
        &["2", "0"]
            .map(|gpus| script_suite(gpus, look) + &format!("gpus = {gpus}\n"))
            .concat(),
    );
    assert_eq!(
        world.results("t").expect(0).field("output"),
        [("0", "0\n"), ("2", "3\n")].into()
    );
    world
        .rockrun("t --exclude-gpu 0,1")
        .expect(3)
        .says("needs 2 GPUs, and this host has 1");
}

#[test]
fn a_serial_suite_runs_alone() {
    let world = World::new();
    let busy = r#"touch "$SHARED/$RANDOM$RANDOM$$.busy"; sleep 0.2; n=$(ls "$SHARED" | wc -l); rm "$(ls -d "$SHARED"/* | head -1)"; echo $n"#;
    world.pack(
        &(["a", "b", "c"]
            .map(|name| script_suite(name, busy))
            .concat()
            + &script_suite("alone", busy)
            + "serial = true"),
    );
    let results = world.results(&format!("t -j4 {}", world.shared()));
    let span =
        |at: usize| ["start", "duration"].map(|key| results.processes()[at][key].as_f64().unwrap());
    assert_eq!(
        (
            results.field("output")["alone"],
            &results.processes()[0]["suite"]
        ),
        ("1\n", &"alone".into())
    );
    assert!(span(1)[0] >= span(0)[0] + span(0)[1] && span(2)[0] < span(1)[0] + span(1)[1]);
}

#[test]
fn a_host_that_does_not_fit_is_refused_before_any_test_runs() {
    let world = World::new();
    world.write("dist/.kpack/blas_lib_gfx1100.kpack", "");
    world.shell("mkdir dist/lib; echo 'void hip(){}' | cc -shared -xc - -o dist/lib/libamdhip64.so; echo 'void hip(); int main(){hip();}' | cc -xc - -Ldist/lib -lamdhip64 -o dist/blas");
    world.pack(&format!(
        "[[suite]]\nname = 'blas'\nkind = 'command'\ncommand = ['./blas']\n{}",
        script_suite("cpu", "true")
    ));
    world
        .rockrun("t")
        .expect(3)
        .says("the suite `blas` needs a GPU");
    world.results("t -k cpu").expect(0);
    world.results("t --no-gpu").expect(0);
    world.amd(&[GFX942]);
    world
        .rockrun("t")
        .expect(3)
        .says("built for gfx1100, and this host's GPU is gfx942");
    world.amd(&[GFX942, 110000]);
    assert_eq!(
        world.results("t").expect(0).json["hosts"][0]["gpus"][0]["id"],
        "renderD129"
    );
    world
        .rockrun("t --arch gfx950")
        .expect(3)
        .says("contradicts");
}

#[test]
fn a_dead_gpu_is_retired_and_its_work_moves() {
    let world = World::new();
    let script = r#"env.SCRIPT = 'test -e /dev/dri/renderD128 || exit 0; rm "$SHARED/dri/renderD128"; echo "HW Exception by GPU node-1: GPU Hang"; kill -ABRT $PPID'"#;
    world.pack_gtest("A.nap_shell*6", &format!("gpus = 1\n{script}"));
    let options = format!("t {HOST_DEV}");
    world.amd(&[GFX942; 2]);
    let results = world
        .results(&options)
        .expect(0)
        .says("renderD128 was retired");
    assert_eq!(results.json["counts"], serde_json::json!({"passed": 6}));
    let lost = results
        .cases()
        .iter()
        .map(|case| &case["attempts"][0])
        .find(|attempt| attempt["gpu_lost"] == true)
        .unwrap();
    assert_eq!(lost["cause"], "GPU hang, SIGABRT");

    world.amd(&[GFX942; 2]);
    let results = world
        .results(&format!("{options} --exclude-gpu 1"))
        .expect(3)
        .says("no usable GPU is left");
    assert_eq!(results.json["counts"], serde_json::json!({"not-run": 6}));

    // An ordinary crash costs no GPU.
    world.amd(&[GFX942; 2]);
    world.pack_gtest("A.segv A.pass", "gpus = 1");
    assert_eq!(
        world
            .results("t")
            .expect(1)
            .statuses("A.segv=crashed A.pass=passed")
            .json["notes"],
        serde_json::json!([])
    );
}

#[test]
fn a_reset_holds_processes_back_and_retires_only_the_gpu_that_is_gone() {
    // The first process on each GPU fails as the reset begins, and the others need the driver.
    let script = "gpu=$(ls /dev/dri)
        if mkdir $SHARED/seen-$gpu; then
            until test -e $SHARED/seen-renderD128 -a -e $SHARED/seen-renderD129; do sleep 0.05; done
            if test $gpu = renderD128; then rm $SHARED/dri/$gpu; mv $SHARED/kfd $SHARED/away; exit 1; fi
            until test -e $SHARED/away; do sleep 0.05; done
            exit $BYSTANDER
        fi
        test -e /dev/kfd";
    let suites =
        ["a", "b", "c", "d", "e", "f"].map(|name| script_suite(name, script) + "gpus = 1\n");
    for bystander_fails in [false, true] {
        let world = World::new();
        world.amd(&[GFX942; 2]);
        // On a busy machine, unpacking a base is slow, and a failure after such a wait runs again.
        world.pack(&format!("base = 'host'\n{}", suites.concat()));
        let code = i32::from(bystander_fails);
        let results = thread::scope(|scope| {
            scope.spawn(|| {
                eventually("the reset begins", || {
                    world.path("devices/dev/away").exists()
                });
                thread::sleep(Duration::from_secs(1));
                world.write("devices/dev/kfd", "");
            });
            world.results(&format!("t {HOST_DEV} --env BYSTANDER={code}"))
        });
        let results = results.expect(code).says("renderD128 was retired");
        assert_eq!(results.json["counts"]["passed"], 6 - code);
        assert_eq!(results.json["notes"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn a_run_that_starts_during_a_reset_waits_for_it() {
    let mut world = World::new();
    world.amd(&[GFX942; 2]);
    let reset = fixtures::compile("tests/fixtures/standin_reset.c", "-shared -fPIC");
    world.set("LD_PRELOAD", reset.display());
    assert_eq!(ids(&world, ""), "128 129");
}

#[test]
fn a_gpu_that_goes_between_processes_costs_only_itself() {
    let world = World::new();
    world.amd(&[GFX942; 2]);
    let removes = script_suite("a", "rm -f $SHARED/dri/renderD128") + "gpus = 0\nserial = true\n";
    world.pack(&(removes + &script_suite("b", "ls /dev/dri/*") + "gpus = 1\n"));
    let results = world
        .results(&format!("t {HOST_DEV}"))
        .expect(0)
        .says("renderD128 was retired");
    assert_eq!(results.field("output")["b"], "/dev/dri/renderD129\n");
}

#[test]
fn gpus_move_up_in_the_runtimes_variable_when_an_earlier_one_goes() {
    let world = World::new();
    world.amd(&[GFX942; 3]);
    let dri = world.path("devices/dev/dri");
    let removes = script_suite("a", r#"rm "$DRI/renderD128""#) + "gpus = 0\nserial = true\n";
    world.pack(&(removes + &script_suite("b", "echo $ROCR_VISIBLE_DEVICES") + "gpus = 1\n"));
    let options = format!(
        "t --exclude-gpu 0,1 --sandbox landlock --mount '{0}:rw' --env 'DRI={0}'",
        dri.display()
    );
    assert_eq!(
        world.results(&options).expect(0).field("output")["b"],
        "1\n"
    );
}

#[test]
fn all_partitions_of_a_card_are_used_and_checked_through_it() {
    let world = World::new();
    world.amd(&[GFX942; 5]);
    for node in 1..=4 {
        let location = 0x0a00 + node - 1;
        add_amd_properties(
            &world,
            node,
            &format!("device_id 29857\nlocation_id {location}\n"),
        );
    }
    add_amd_properties(&world, 5, "device_id 29858\n");
    world.write(
        "devices/sys/class/drm/renderD128/device/product_name",
        "MI300X\n",
    );
    world.pack(&(script_suite("x", "exit ${CODE-0}") + "gpus = 1"));
    assert_eq!(
        chosen(&world, ""),
        ["renderD128", "renderD129", "renderD130", "renderD131"]
    );
    world
        .rockrun("host")
        .says("3 renderD131: MI300X")
        .says("4 renderD132: AMD device 74a2");

    // Reading a folder fails, as reading the load of a card that is gone does.
    world.folder("devices/sys/bus/pci/devices/0000:0a:00.0/gpu_busy_percent");
    world
        .results("t --exclude-gpu 0,1,2,4 --env CODE=1")
        .says("renderD131 was retired");
}

#[test]
fn a_discrete_amd_card_is_preferred_to_an_apu_with_more_memory() {
    let world = World::new();
    world.amd(&[110501, 110002]);
    world.write(
        &format!("{AMD_NODES}/1/mem_banks/0/properties"),
        format!("heap_type 1\nsize_in_bytes {}\n", 64u64 << 30),
    );
    world.pack(&(script_suite("x", "true") + "gpus = 1"));
    assert_eq!(chosen(&world, ""), ["renderD129"]);
    assert_eq!(chosen(&world, "--arch gfx1151"), ["renderD128"]);
}

#[test]
fn a_discrete_intel_card_is_preferred_and_counted_first() {
    let mut world = World::new();
    world.intel(128, 0xa780, "0000:00:02.0");
    world.intel(129, 0x56a0, "0000:07:00.0");
    world.intel(130, 0x56a0, "0000:03:00.0");
    world.pack(&(script_suite("x", "echo $ZE_AFFINITY_MASK") + "gpus = 1"));
    let results = world.results("t --sandbox landlock --exclude-gpu renderD130");
    assert_eq!(results.expect(0).field("output")["x"], "1\n");

    world.set("ZE_AFFINITY_MASK", "0");
    assert_eq!(ids(&world, ""), "130");
    world.set("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1");
    assert_eq!(ids(&world, ""), "128");
}

#[test]
fn a_run_records_which_cards_it_had() {
    let mut world = World::new();
    world.amd(&[GFX942]);
    add_amd_properties(&world, 1, "domain 2\nlocation_id 49432\n");
    world.intel(140, 0x56a0, "0000:03:00.0");
    world.write(
        "devices/sys/class/drm/renderD140/device/serial_number",
        "00-1b-21\n",
    );
    world.nvidia();
    world.pack(&script_suite("x", "true"));
    let table = [
        (
            "gfx942",
            "renderD128",
            "0002:c1:03.0",
            "GPU-000000000000ab00",
        ),
        ("sm_90", "nvidia2", "0000:a1:00.0", "GPU-a123"),
        ("dg2", "renderD140", "0000:03:00.0", "00-1b-21"),
    ];
    for (arch, id, address, unique_id) in table {
        let identity = format!("PCI {address}, unique id {unique_id}\n");
        world.rockrun("host").says(&identity);
        let results = world.results(&format!("t --arch {arch}")).expect(0);
        let gpu = &results.json["hosts"][0]["gpus"][0];
        assert_eq!(
            [&gpu["pci_address"], &gpu["unique_id"]],
            [address, unique_id]
        );
        world
            .rockrun(&format!("show {}", results.run()))
            .says(&format!("  {id}: {identity}"));
    }
}

#[test]
fn names_that_hold_a_device_id_agree_across_gpus() {
    let world = World::new();
    world.amd(&[GFX942; 2]);
    world.install(fixtures::gtest(), "dist/bin/standin");
    world.pack(&(gtest_suite("g", "--per-device") + "gpus = 1"));
    for options in ["--exclude-gpu 0", "--exclude-gpu 1", "--repeat 4"] {
        world
            .results(&format!("t {options}"))
            .expect(0)
            .statuses("Ur.pass/CUDA__GPU_IDxID__4=passed");
    }
}
