//! Reads what the kernel publishes.

use std::path::{Path, PathBuf};

/// A one-line file of sysfs; empty if there is none.
pub(super) fn attribute(path: PathBuf) -> String {
    std::fs::read_to_string(path)
        .unwrap_or_default()
        .trim()
        .to_owned()
}

/// A field of a device's `uevent`, such as `DRIVER`; empty if there is none.
pub(super) fn uevent_field(device: &Path, key: &str) -> String {
    for line in attribute(device.join("uevent")).lines() {
        if let Some((name, value)) = line.split_once('=')
            && name == key
        {
            return value.to_owned();
        }
    }
    String::new()
}

/// The numbers that follow `prefix` in a folder's names, in order.
pub(super) fn numbered(folder: &Path, prefix: &str) -> Vec<u32> {
    let number = |entry: std::fs::DirEntry| {
        entry
            .file_name()
            .to_str()?
            .strip_prefix(prefix)?
            .parse()
            .ok()
    };
    let mut numbers: Vec<u32> = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(number)
        .collect();
    numbers.sort_unstable();
    numbers
}

/// A kernel module's own version, or else the kernel's.
pub(super) fn driver_version(root: &Path, module: &str) -> String {
    let version = attribute(root.join("sys/module").join(module).join("version"));
    if version.is_empty() {
        rustix::system::uname()
            .release()
            .to_string_lossy()
            .into_owned()
    } else {
        version
    }
}
