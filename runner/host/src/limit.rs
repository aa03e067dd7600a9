//! Keeps a process to the GPUs that it was given.

use std::path::Path;

use rockrun_sandbox::{Devices, under};

use super::{Device, DeviceId, Host, VENDORS};

/// See [`Host::limit_to`].
pub struct GpuLimit {
    pub variables: Vec<(&'static str, String)>,
    /// CTest's resource id for each of the GPUs.
    pub ids: Vec<String>,
}

fn is_numbered_in_order(devices: &[Device]) -> bool {
    devices
        .iter()
        .enumerate()
        .all(|(at, device)| device.number == at)
}

impl Host {
    /// What a sandbox must show for a process to use these devices.
    pub fn nodes_of(&self, ids: &[DeviceId]) -> Devices {
        let mut shown = Devices {
            root: self.root.clone(),
            ..Devices::default()
        };
        let own: Vec<&Device> = ids.iter().map(|&id| &self.devices[id]).collect();
        for device in &own {
            shown.nodes.extend_from_slice(&device.nodes);
            shown.links.extend_from_slice(&device.links);
        }
        for vendor in VENDORS {
            shown.sysfs.extend(vendor.sysfs_with(&self.root, &own));
        }
        if !ids.is_empty() {
            shown.probed_nodes = self.probed_nodes.clone();
        }
        shown
    }

    fn is_gone(&self, node: &Path) -> bool {
        !under(&self.root, node).exists()
    }

    /// The device with the number that it has now. A runtime does not count a GPU that has dropped
    /// off the bus, so those after it move up.
    fn renumbered(&self, device: &Device) -> Device {
        let mut device = device.clone();
        let gone = device
            .earlier_nodes
            .iter()
            .filter(|node| self.is_gone(node))
            .count();
        if gone > 0 {
            device.number -= gone;
            device.selector = device.number.to_string();
        }
        device
    }

    /// How a process that can see every GPU is kept to these.
    pub fn limit_to(&self, ids: &[DeviceId], gets_ids: bool) -> GpuLimit {
        let own: Vec<Device> = ids
            .iter()
            .map(|&id| self.renumbered(&self.devices[id]))
            .collect();
        let Some(first) = own.first() else {
            let hiding = VENDORS.iter().filter(|vendor| vendor.can_hide_all());
            let variables = hiding
                .map(|vendor| (vendor.allocation_variables()[0], String::new()))
                .collect();
            return GpuLimit {
                variables,
                ids: Vec::new(),
            };
        };
        // A test may use its id as a position in the runtime's variable, or put it in that
        // variable. A number serves both ways only if each listed GPU is at the position of its own
        // number.
        let mut listed = own.clone();
        if gets_ids && !is_numbered_in_order(&own) && self.devices.len() == first.runtime_count {
            listed.clear();
            for device in &self.devices {
                if !device.nodes.iter().any(|node| self.is_gone(node)) {
                    listed.push(self.renumbered(device));
                }
            }
            listed.sort_by_key(|device| device.number);
        }
        let id = |device: &Device| match &device.uuid {
            Some(uuid) if !is_numbered_in_order(&listed) => uuid.clone(),
            _ => device.number.to_string(),
        };
        let selectors: Vec<&str> = listed
            .iter()
            .map(|device| device.selector.as_str())
            .collect();
        GpuLimit {
            variables: vec![(first.vendor.allocation_variables()[0], selectors.join(","))],
            ids: own.iter().map(id).collect(),
        }
    }
}
