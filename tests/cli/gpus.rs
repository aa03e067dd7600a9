//! Finding, sharing out and retiring GPUs, with stand-in devices.

use std::{collections::BTreeSet, path::Path};

use serde_json::Value;

use crate::support::{REPOSITORY, World, gtest_suite, script_suite};

const GFX942: u32 = 90402;

fn gpus(world: &World, options: &str) -> Vec<Value> {
    let profile: Value = serde_json::from_str(
        &world
            .rockrun(&format!("host --json {options}"))
            .expect(0)
            .out,
    )
    .unwrap();
    profile["gpus"].as_array().unwrap().clone()
}

fn ids(world: &World, options: &str) -> String {
    gpus(world, options)
        .iter()
        .map(|gpu| gpu["id"].as_str().unwrap().trim_start_matches("renderD"))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
#[ignore = "reads recordings from ../shared"]
fn recorded_amd_hosts() {
    let table = [
        ("gfx90a-mi210-x8", 8, "gfx90a:sramecc+:xnack-"),
        ("gfx942-mi300x-cpx", 63, "gfx942:sramecc+:xnack-"),
        ("gfx942-mi308-partitioned", 32, "gfx942:sramecc+:xnack-"),
        ("vega10-old-kernel", 2, "gfx900:xnack-"),
        (
            "mixed-six-generations",
            6,
            "gfx1032 gfx1102 gfx1201 gfx906 gfx942 gfx950",
        ),
    ];
    for (name, count, archs) in table {
        let (world, recording) = (
            World::new(),
            Path::new(REPOSITORY).join("../shared/data/kfd").join(name),
        );
        world.shell(&format!(
            "cp -r --no-preserve=mode '{}/sys' devices; mkdir -p devices/dev/dri; cd devices; touch dev/kfd
             for node in sys/devices/virtual/kfd/kfd/topology/nodes/*; do
                 sed -i \"s/^drm_render_minor 0$/drm_render_minor $((200 + ${{node##*/}}))/\" $node/properties
                 touch dev/dri/renderD$(sed -n 's/^drm_render_minor //p' $node/properties)
             done",
            recording.display()
        ));
        let found = gpus(&world, "");
        let arch = |gpu: &Value| {
            gpu["arch"]
                .as_str()
                .unwrap()
                .split(|c| c == ':' && count == 6)
                .next()
                .unwrap()
                .to_owned()
        };
        assert_eq!(
            (
                found.len(),
                Vec::from_iter(found.iter().map(arch).collect::<BTreeSet<_>>()).join(" ")
            ),
            (count, archs.into()),
            "{name}"
        );
        assert!(
            !name.contains("mi308")
                || found
                    .iter()
                    .all(|gpu| gpu["memory"].as_u64() > Some(40 << 30)),
            "{found:?}"
        );
    }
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
        (ids(&world, ""), &gpus(&world, "")[0]["arch"]),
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
        let pci = format!("devices/sys/class/drm/renderD{minor}/device");
        for (name, text) in [
            ("vendor", "0x8086\n"),
            ("device", "0x0bd5\n"),
            ("uevent", &format!("DRIVER=xe\nPCI_SLOT_NAME={slot}\n")),
            ("tile0/x", ""),
            ("tile1/x", ""),
        ] {
            world.write(&format!("{pci}/{name}"), text);
        }
        world.write(&format!("devices/dev/dri/renderD{minor}"), "");
    }
    assert_eq!(
        (ids(&world, ""), &gpus(&world, "")[0]["arch"]),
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
    let options = "t --mount 'devices/dev:/host-dev:rw' --env SHARED=/host-dev".to_owned();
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
fn names_that_hold_a_device_id_agree_across_gpus() {
    let world = World::new();
    world.amd(&[GFX942; 2]);
    world.install(crate::support::fixtures::gtest(), "dist/bin/standin");
    world.pack(&(gtest_suite("g", "--per-device") + "gpus = 1"));
    for options in ["--exclude-gpu 0", "--exclude-gpu 1", "--repeat 4"] {
        world
            .results(&format!("t {options}"))
            .expect(0)
            .statuses("Ur.pass/CUDA__GPU_IDxID__4=passed");
    }
}
