//! The topology that AMD's compute driver publishes, and the part of it that one process is shown.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use rockrun_sandbox::{ReplacedFolder, Replacement, under};

use super::sysfs::{attribute, numbered};

/// `/sys/class/kfd/kfd` is a link to the folder above this one.
const TOPOLOGY: &str = "/sys/devices/virtual/kfd/kfd/topology";

/// The folders of a node's links to other nodes. Its property `NAME_count` counts each.
const LINK_FOLDERS: [&str; 2] = ["io_links", "p2p_links"];

/// A file of lines such as `simd_count 416`.
pub(super) struct Properties(Vec<(String, u64)>);

/// A NUMA node, a GPU, or one partition of a GPU.
pub(super) struct Node {
    number: u64,
    pub folder: PathBuf,
    /// A device cgroup makes another job's properties unreadable, so they come out empty.
    pub properties: Properties,
}

/// The most bytes that a process holds on any one GPU, if it uses one.
pub(super) fn memory_of(root: &Path, process: u32) -> Option<u64> {
    let folder = under(root, TOPOLOGY)
        .with_file_name("proc")
        .join(process.to_string());
    let bytes_on = |gpu: u32| attribute(folder.join(format!("vram_{gpu}"))).parse().ok();
    numbered(&folder, "vram_")
        .into_iter()
        .filter_map(bytes_on)
        .max()
}

impl Properties {
    pub fn read(folder: &Path) -> Self {
        let mut properties = Vec::new();
        for line in attribute(folder.join("properties")).lines() {
            if let Some((key, value)) = line.split_once(' ')
                && let Ok(value) = value.trim().parse()
            {
                properties.push((key.to_owned(), value));
            }
        }
        Self(properties)
    }

    pub fn get(&self, key: &str) -> Option<u64> {
        let (_, value) = self.0.iter().find(|(name, _)| name == key)?;
        Some(*value)
    }

    /// Zero if it is absent, as many keys are on old kernels.
    pub fn value(&self, key: &str) -> u64 {
        self.get(key).unwrap_or(0)
    }

    /// The file's text, with other values for those of these keys that it has.
    fn text_with(&self, changes: &HashMap<String, u64>) -> String {
        let mut text = String::new();
        for (key, value) in &self.0 {
            let value = changes.get(key).unwrap_or(value);
            text += &format!("{key} {value}\n");
        }
        text
    }
}

impl Node {
    pub fn has_gpu(&self) -> bool {
        self.properties.value("simd_count") > 0
    }

    pub fn has_cpu(&self) -> bool {
        self.properties.value("cpu_cores_count") > 0
    }

    /// The name of its render node, such as `renderD128`.
    pub fn gpu_id(&self) -> String {
        format!("renderD{}", self.properties.value("drm_render_minor"))
    }

    /// The runtime takes the number of a node of CPUs or of memory for that of a NUMA node, so all
    /// of those must stay.
    fn is_shown_with(&self, gpu_ids: &[&str]) -> bool {
        if self.properties.0.is_empty() {
            return false;
        }
        self.has_cpu() || !self.has_gpu() || gpu_ids.contains(&self.gpu_id().as_str())
    }
}

/// Every node, in order.
pub(super) fn nodes(root: &Path) -> Vec<Node> {
    let parent = under(root, TOPOLOGY).join("nodes");
    let mut nodes = Vec::new();
    for number in numbered(&parent, "") {
        let folder = parent.join(number.to_string());
        nodes.push(Node {
            number: number.into(),
            properties: Properties::read(&folder),
            folder,
        });
    }
    nodes
}

/// The topology for a process that has only these GPUs, unless the host's own will do.
///
/// Its nodes are numbered without gaps, as libhsakmt numbers those that it can open, so that a tool
/// which reads sysfs by itself agrees with the runtime.
pub(super) fn topology_with(root: &Path, gpu_ids: &[&str]) -> Option<ReplacedFolder> {
    let (shown, hidden): (Vec<Node>, Vec<Node>) = nodes(root)
        .into_iter()
        .partition(|node| node.is_shown_with(gpu_ids));
    if hidden.is_empty() {
        return None;
    }
    let mut topology = Topology {
        new_numbers: shown.iter().map(|node| node.number).zip(0..).collect(),
        entries: Vec::new(),
    };
    for (name, path) in children(&under(root, TOPOLOGY)) {
        if name != "nodes" {
            topology.add(name, Replacement::Host(path));
        }
    }
    for node in &shown {
        topology.add_node(node);
    }
    for number in shown.len()..shown.len() + hidden.len() {
        topology.add_blank_node(number);
    }
    Some(ReplacedFolder {
        path: TOPOLOGY.into(),
        entries: topology.entries,
    })
}

fn children(folder: &Path) -> Vec<(String, PathBuf)> {
    let mut children = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        children.push((name, entry.path()));
    }
    children.sort();
    children
}

/// A process's topology, while it is put together.
struct Topology {
    /// The number that each shown node gets, by its number on the host.
    new_numbers: HashMap<u64, u64>,
    entries: Vec<(PathBuf, Replacement)>,
}

impl Topology {
    fn add(&mut self, path: String, entry: Replacement) {
        self.entries.push((path.into(), entry));
    }

    fn add_node(&mut self, node: &Node) {
        let folder = format!("nodes/{}", self.new_numbers[&node.number]);
        let mut counts = HashMap::new();
        for (name, path) in children(&node.folder) {
            let new_path = format!("{folder}/{name}");
            if LINK_FOLDERS.contains(&name.as_str()) {
                let count = self.add_links(node, &path, new_path);
                counts.insert(format!("{name}_count"), count);
            } else if name != "properties" {
                // These name no other node, and some of them, such as the memory in use, change.
                self.add(new_path, Replacement::Host(path));
            }
        }
        let properties = node.properties.text_with(&counts);
        self.add(
            format!("{folder}/properties"),
            Replacement::File(properties),
        );
    }

    /// Adds the links in `source` that lead to shown nodes, and returns how many those are.
    fn add_links(&mut self, node: &Node, source: &Path, folder: String) -> u64 {
        self.add(folder.clone(), Replacement::Folder);
        let mut count = 0;
        for number in numbered(source, "") {
            let link = Properties::read(&source.join(number.to_string()));
            let Some(&to) = link.get("node_to").and_then(|to| self.new_numbers.get(&to)) else {
                continue;
            };
            let ends = HashMap::from([
                ("node_from".to_owned(), self.new_numbers[&node.number]),
                ("node_to".to_owned(), to),
            ]);
            self.add(
                format!("{folder}/{count}/properties"),
                Replacement::File(link.text_with(&ends)),
            );
            count += 1;
        }
        count
    }

    /// Adds a node that says nothing, like one that a device cgroup forbids.
    ///
    /// The number of nodes must not shrink. libhsakmt asks the driver for the address ranges of as
    /// many GPUs as it counts nodes, and the driver answers with the host's first ones, so a later
    /// GPU would get none. libhsakmt skips a node whose `gpu_id` is forbidden, and other tools skip
    /// one with no properties.
    fn add_blank_node(&mut self, number: usize) {
        let folder = format!("nodes/{number}");
        self.add(format!("{folder}/gpu_id"), Replacement::ForbiddenFile);
        for name in ["name", "properties"] {
            self.add(format!("{folder}/{name}"), Replacement::File(String::new()));
        }
        for name in LINK_FOLDERS {
            self.add(format!("{folder}/{name}"), Replacement::Folder);
        }
    }
}
