//! What a process sees of AMD's topology, and what the real libhsakmt makes of it.

use std::{collections::BTreeSet, fs, path::Path};

use crate::support::{REPOSITORY, Results, World, fixtures, script_suite};

const TOPOLOGY: &str = "sys/devices/virtual/kfd/kfd/topology";

/// A node of the host's topology.
struct Node {
    number: usize,
    /// Such as `renderD128`; `None` for a CPU.
    gpu: Option<String>,
}

fn property(properties: &str, key: &str) -> usize {
    let line = properties
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    line.map_or(0, |value| value.parse().unwrap())
}

/// Each link has a weight of its own, by which it is known after its ends have other numbers.
fn weight(from: &Node, to: &Node) -> usize {
    100 * from.number + to.number
}

fn gpu_id(node: &Node) -> usize {
    node.gpu.as_ref().map_or(0, |_| 1000 + node.number)
}

/// Adds what recordings and stand-ins leave out of a topology: render nodes, ids, and a link from
/// each node to every other.
fn complete(world: &World) -> Vec<Node> {
    let topology = format!("devices/{TOPOLOGY}");
    let count = world.path(&topology).join("nodes").read_dir().unwrap();
    let mut nodes = Vec::new();
    for number in 0..count.count() {
        let path = format!("{topology}/nodes/{number}/properties");
        let mut properties = world.read(&path);
        let mut gpu = None;
        if property(&properties, "simd_count") > 0 {
            let minor = format!("drm_render_minor {}\n", 200 + number);
            properties = properties.replace("drm_render_minor 0\n", &minor);
            let id = format!("renderD{}", property(&properties, "drm_render_minor"));
            world.write(&path, properties);
            world.write(&format!("devices/dev/dri/{id}"), "");
            gpu = Some(id);
        }
        nodes.push(Node { number, gpu });
    }
    for node in &nodes {
        complete_node(
            world,
            &format!("{topology}/nodes/{}", node.number),
            node,
            &nodes,
        );
    }
    world.write(&format!("{topology}/generation_id"), "1\n");
    world.write(&format!("{topology}/system_properties"), "platform_id 1\n");
    world.write("devices/dev/kfd", "");
    let class = world.folder("devices/sys/class/kfd");
    std::os::unix::fs::symlink("../../devices/virtual/kfd/kfd", class.join("kfd")).unwrap();
    nodes
}

fn complete_node(world: &World, folder: &str, node: &Node, nodes: &[Node]) {
    let mut properties = String::new();
    for line in world.read(&format!("{folder}/properties")).lines() {
        let counts = ["io_links", "p2p_links", "caches", "mem_banks"];
        if !counts.iter().any(|name| line.starts_with(name)) {
            properties += &format!("{line}\n");
        }
    }
    let (indirect, direct): (Vec<&Node>, Vec<&Node>) = nodes
        .iter()
        .filter(|other| other.number != node.number)
        .partition(|other| (node.number + other.number).is_multiple_of(2));
    for (kind, others) in [("io_links", direct), ("p2p_links", indirect)] {
        world.folder(&format!("{folder}/{kind}"));
        properties += &format!("{kind}_count {}\n", others.len());
        for (at, other) in others.iter().enumerate() {
            let link = format!(
                "type 2\nnode_from {}\nnode_to {}\nweight {}\n",
                node.number,
                other.number,
                weight(node, other)
            );
            world.write(&format!("{folder}/{kind}/{at}/properties"), link);
        }
    }
    let bank = format!("{folder}/mem_banks/0/properties");
    if !world.path(&bank).exists() {
        world.write(&bank, "heap_type 1\nsize_in_bytes 17179869184\n");
    }
    properties += "mem_banks_count 1\n";
    world.write(&format!("{folder}/properties"), properties);
    world.write(&format!("{folder}/gpu_id"), format!("{}\n", gpu_id(node)));
}

fn recorded(name: &str) -> (World, Vec<Node>) {
    let world = World::new();
    let recording = Path::new(REPOSITORY).join("../shared/data/kfd").join(name);
    world.shell(&format!(
        "cp -r --no-preserve=mode '{}/sys' devices",
        recording.display()
    ));
    let nodes = complete(&world);
    (world, nodes)
}

/// Each process's GPUs, with what it printed.
fn outputs(results: &Results) -> Vec<(Vec<&str>, &str)> {
    let printed = results.field("output");
    let mut outputs = Vec::new();
    for process in results.processes() {
        let gpus = process["gpus"].as_array().unwrap();
        outputs.push((
            gpus.iter().map(|id| id.as_str().unwrap()).collect(),
            printed[process["suite"].as_str().unwrap()],
        ));
    }
    outputs
}

#[test]
fn hidden_gpus_are_hidden_from_the_topology() {
    let world = World::new();
    world.amd(&[90402; 4]);
    complete(&world);
    let look = r#"cd /sys/class/kfd/kfd/topology; cat generation_id; cd nodes
        for node in *; do
            echo $node $(cat $node/gpu_id 2>&1) $(grep -e minor -e links $node/properties)
            for link in $node/*_links/*; do
                test ! -e $link || echo " $link" $(tail -n 3 $link/properties)
            done
        done
        cat [1-9]/mem_banks/0/properties 2>/dev/null | grep -c heap_type || true"#;
    world.pack(&format!(
        "{}gpus = 2\n{}gpus = 0\n",
        script_suite("two", look),
        script_suite("none", look)
    ));
    let results = world.results("t --exclude-gpu 0,2").expect(0);
    let two = "1
0 0 io_links_count 0 p2p_links_count 2
 0/p2p_links/0 node_from 0 node_to 1 weight 2
 0/p2p_links/1 node_from 0 node_to 2 weight 4
1 1002 drm_render_minor 129 io_links_count 0 p2p_links_count 2
 1/p2p_links/0 node_from 1 node_to 0 weight 200
 1/p2p_links/1 node_from 1 node_to 2 weight 204
2 1004 drm_render_minor 131 io_links_count 0 p2p_links_count 2
 2/p2p_links/0 node_from 2 node_to 0 weight 400
 2/p2p_links/1 node_from 2 node_to 1 weight 402
3 cat: 3/gpu_id: Operation not permitted
4 cat: 4/gpu_id: Operation not permitted
2
";
    let none = "1
0 0 io_links_count 0 p2p_links_count 0
1 cat: 1/gpu_id: Operation not permitted
2 cat: 2/gpu_id: Operation not permitted
3 cat: 3/gpu_id: Operation not permitted
4 cat: 4/gpu_id: Operation not permitted
0
";
    assert_eq!(
        results.field("output"),
        [("two", two), ("none", none)].into()
    );
    let results = world.results("t -k none --no-gpu").expect(0);
    assert_eq!(results.field("output")["none"], none);
}

#[test]
#[ignore = "reads recordings from ../shared"]
fn recorded_hosts_are_described() {
    let mixed = "gfx1032 gfx1102 gfx1201 gfx906:sramecc+:xnack- gfx942:sramecc+:xnack- gfx950:sramecc+:xnack-";
    let table = [
        ("gfx90a-mi210-x8", 8, 8, "gfx90a:sramecc+:xnack-"),
        ("gfx942-mi300x-cpx", 63, 8, "gfx942:sramecc+:xnack-"),
        ("gfx942-mi308-partitioned", 32, 8, "gfx942:sramecc+:xnack-"),
        // Its second GPU is a copy of the first, and two of the next host's share an address.
        ("vega10-old-kernel", 2, 1, "gfx900:xnack-"),
        ("mixed-six-generations", 6, 5, mixed),
    ];
    for (name, count, addresses, archs) in table {
        let (world, _) = recorded(name);
        let found = world.gpus("");
        let distinct = |key: &str| {
            let values = found.iter().map(|gpu| gpu[key].as_str().unwrap());
            Vec::from_iter(values.collect::<BTreeSet<_>>())
        };
        assert_eq!(found.len(), count, "{name}");
        assert_eq!(distinct("arch").join(" "), archs, "{name}");
        assert_eq!(distinct("pci_address").len(), addresses, "{name}");
    }
}

#[test]
#[ignore = "reads recordings from ../shared"]
fn all_partitions_of_a_recorded_mi308_are_used() {
    let (world, nodes) = recorded("gfx942-mi308-partitioned");
    let ids: Vec<&String> = nodes.iter().flat_map(|node| &node.gpu).collect();
    for first_partition in ids.iter().step_by(4) {
        let path = format!("devices/sys/class/drm/{first_partition}/device/product_name");
        world.write(&path, "AMD Instinct MI308X\n");
    }
    world.pack(&(script_suite("x", "ls /dev/dri | wc -l") + "gpus = 32"));
    let results = world.results("t").expect(0);
    assert_eq!(results.field("output")["x"], "32\n");
    let second = &results.json["hosts"][0]["gpus"][1];
    assert_eq!(second["name"], "AMD Instinct MI308X");
    assert_eq!(second["memory"], 48u64 << 30);
    assert_eq!(second["pci_address"], "0000:0a:00.0");
    assert_eq!(second["unique_id"], "GPU-084cafeae17e7696");
}

/// What the probe prints if libhsakmt finds these nodes and no others.
fn expected_probe(shown: &[&Node]) -> Vec<BTreeSet<String>> {
    let mut lines = Vec::new();
    for (number, node) in shown.iter().enumerate() {
        let name = node.gpu.as_deref().unwrap_or("cpu");
        let mut words = BTreeSet::from(["node".into(), number.to_string(), name.into()]);
        for (to, other) in shown.iter().enumerate() {
            if to != number {
                words.insert(format!("{to}:{}", weight(node, other)));
            }
        }
        lines.push(words);
    }
    lines
}

fn parse_probe(printed: &str) -> Vec<BTreeSet<String>> {
    printed
        .lines()
        .filter(|line| line.starts_with("node "))
        .map(|line| line.split(' ').map(String::from).collect())
        .collect()
}

#[test]
#[ignore = "needs libhsakmt from `scripts/setup --all`, and reads recordings from ../shared"]
fn libhsakmt_finds_just_the_assigned_gpus_on_recorded_hosts() {
    let rocm = fixtures::tools().join("rocm");
    let flags = format!(
        "-I{0}/include {0}/lib/libhsakmt.a -Wl,--wrap=ioctl,--wrap=open,--wrap=fopen,--wrap=opendir",
        rocm.display()
    );
    let probe = fixtures::compile("tests/fixtures/hsakmt_probe.c", &flags);
    let recordings = Path::new(REPOSITORY).join("../shared/data/kfd");
    let mut checked = 0;
    for entry in fs::read_dir(recordings).unwrap().flatten() {
        if entry.path().is_dir() {
            check_libhsakmt_on(entry.file_name().to_str().unwrap(), &probe);
            checked += 1;
        }
    }
    assert!(checked >= 5);
}

fn check_libhsakmt_on(name: &str, probe: &Path) {
    let (world, nodes) = recorded(name);
    let gpus: Vec<&Node> = nodes.iter().filter(|node| node.gpu.is_some()).collect();
    let gpu_ids: Vec<String> = gpus.iter().map(|node| gpu_id(node).to_string()).collect();
    world.install(probe, "dist/probe");
    let script = r#"set -o pipefail; echo ${ROCR_VISIBLE_DEVICES-unset}; ./probe | cut -d" " -f"${WORDS-1-}""#;
    let mut suites = script_suite("one", script) + "gpus = 1\n";
    if name != "mixed-six-generations" {
        suites += &(script_suite("two", script) + "gpus = 2\n");
    }
    world.pack(&suites);

    // The last GPU is the one that is hardest to reach for a runtime that counts few nodes.
    let options = format!(
        "t --env 'HOST_GPU_IDS={}' --env ROCR_VISIBLE_DEVICES={},{}",
        gpu_ids.join(" "),
        gpus.len() - 1,
        gpus.len() / 3
    );
    let results = world.results(&options).expect(0);
    for (own, printed) in outputs(&results) {
        let shown: Vec<&Node> = nodes
            .iter()
            .filter(|node| node.gpu.as_deref().is_none_or(|id| own.contains(&id)))
            .collect();
        assert!(printed.starts_with("unset\n"), "{name}: {printed}");
        assert_eq!(parse_probe(printed), expected_probe(&shown), "{name}");
    }

    // Under Landlock libhsakmt finds every GPU, and the runtime above it picks by position. Only
    // the nodes' names are printed, since all their links would be more output than is kept.
    let root = world.path("devices");
    let results = world
        .results(&format!(
            "{options} --sandbox landlock --env WORDS=3 --mount '{0}/sys' --env 'DEVICE_ROOT={0}'",
            root.display()
        ))
        .expect(0);
    for (own, printed) in outputs(&results) {
        let (positions, found) = printed.split_once('\n').unwrap();
        let found: Vec<&str> = found
            .lines()
            .filter(|word| word.starts_with("renderD"))
            .collect();
        assert_eq!(found.len(), gpus.len(), "{name}: {printed}");
        let picked: Vec<&str> = positions
            .split(',')
            .map(|at| found[at.parse::<usize>().unwrap()])
            .collect();
        assert_eq!(picked, own, "{name}");
    }
}
