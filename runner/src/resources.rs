//! CTest's resource files, and the variables that tell a test what it was given.

use std::collections::BTreeMap;

use rockrun_bundler::Suite;
use rockrun_dispatch::Allocation;
use rockrun_record::Launch;
use serde::Deserialize;

/// CTest's description of a machine's resources.
#[derive(Deserialize)]
pub(crate) struct ResourceFile {
    local: Vec<BTreeMap<String, Vec<ResourceEntry>>>,
}

#[derive(Deserialize)]
struct ResourceEntry {
    id: String,
    slots: Option<u32>,
}

impl ResourceFile {
    pub fn pool(self) -> BTreeMap<String, BTreeMap<String, u32>> {
        let slots = |entries: Vec<ResourceEntry>| {
            entries
                .into_iter()
                .map(|entry| (entry.id, entry.slots.unwrap_or(1)))
                .collect()
        };
        self.local
            .into_iter()
            .flatten()
            .map(|(kind, entries)| (kind, slots(entries)))
            .collect()
    }
}

/// In a launch, stands for the id of one of the process's GPUs, which depends on the host.
pub(crate) fn gpu_id_placeholder(position: usize) -> String {
    format!("${{ROCKRUN_GPU_{position}}}")
}

/// Tells a test its resource groups, as CTest does. Without a resource file, the groups are the
/// process's GPUs; with neither, CTest says nothing.
pub(crate) fn describe_resources(launch: &mut Launch, suite: &Suite, allocation: &Allocation) {
    let groups = &suite.schedule.resources;
    let only_gpus =
        !allocation.devices.is_empty() && groups.iter().flatten().all(|resource| resource.is_gpu());
    if groups.is_empty()
        || (allocation.resources.is_empty() && !only_gpus)
        || launch.env.contains_key("CTEST_RESOURCE_GROUP_COUNT")
    {
        return;
    }
    launch.env.insert(
        "CTEST_RESOURCE_GROUP_COUNT".into(),
        groups.len().to_string(),
    );
    let mut ids = allocation.resources.iter();
    for (number, group) in groups.iter().enumerate() {
        let mut kinds = BTreeMap::<&str, Vec<String>>::new();
        for resource in group {
            // A GPU also uses up its id from the resource file, so that later ids stay in step.
            let from_file = ids.next();
            let id = if resource.is_gpu() && !allocation.devices.is_empty() {
                gpu_id_placeholder(number % allocation.devices.len())
            } else {
                from_file.cloned().unwrap_or_default()
            };
            kinds
                .entry(&resource.kind)
                .or_default()
                .push(format!("id:{id},slots:{}", resource.slots));
        }
        let variable = format!("CTEST_RESOURCE_GROUP_{number}");
        for (kind, given) in &kinds {
            launch.env.insert(
                format!("{variable}_{}", kind.to_uppercase()),
                given.join(";"),
            );
        }
        launch
            .env
            .insert(variable, kinds.into_keys().collect::<Vec<_>>().join(","));
    }
}
