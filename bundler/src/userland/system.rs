//! The `captured` base: what this machine's distribution has installed.
//!
//! Paths here have no slash before them, as in a tree.

use std::{
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::{BString, ByteSlice};
use rockrun_registry::{Progress, Reader, Scanned, Store, Written, redate_bytecode, scan_readable};

use super::host::{HostLibraries, is_driver_library};
use crate::{
    Result,
    tree_path::{file_name, parent},
};

/// Where a sandbox shows the GPU host's driver.
pub const DRIVER_FOLDER: &str = "/rockrun/driver";

/// These stand at the root and in `/usr`.
const PROGRAM_FOLDERS: [&str; 6] = ["bin", "sbin", "lib", "lib32", "lib64", "libx32"];

/// The rest of `/usr`, such as `local` and `src`, is not the distribution's alone.
const MORE_OF_USR: [&str; 3] = ["include", "libexec", "share"];

/// These are the kernel's. Debug symbols stay, since valgrind does not start without the loader's.
const NOT_OF_LIB: [&str; 2] = ["firmware", "modules"];

/// Manuals, and the folder in which some container runtimes put their host's credentials.
const NOT_OF_SHARE: [&str; 8] = [
    "bug", "doc", "gtk-doc", "help", "info", "lintian", "man", "secrets",
];

/// `/etc` also holds secrets, so only these are shown: names, or prefixes that end in `*`.
const OF_ETC: [&str; 19] = [
    "ld.so.cache",
    "ld.so.conf*",
    "alternatives",
    "python*",
    "perl",
    "java*",
    "gdb",
    "services",
    "protocols",
    "os-release",
    "mime.types",
    "terminfo",
    "fonts",
    "OpenCL",
    "vulkan",
    "glvnd",
    "openmpi",
    "pmix",
    "libibverbs.d",
];

/// Files in these folders tell OpenCL's, Vulkan's and EGL's loaders which drivers there are.
const MANIFEST_FOLDERS: [&str; 8] = [
    "etc/OpenCL/vendors",
    "etc/glvnd/egl_vendor.d",
    "etc/vulkan/icd.d",
    "etc/vulkan/implicit_layer.d",
    "usr/share/egl/egl_external_platform.d",
    "usr/share/glvnd/egl_vendor.d",
    "usr/share/vulkan/icd.d",
    "usr/share/vulkan/implicit_layer.d",
];

/// OpenCL drivers whose device is the processor.
const CPU_OPENCL_DRIVERS: [&str; 3] = ["libpocl", "libintelocl", "liboclgrind"];

fn is_one_of(name: &[u8], names: &[&str]) -> bool {
    names.iter().any(|known| known.as_bytes() == name)
}

pub fn is_shown_of_etc(name: &[u8]) -> bool {
    OF_ETC.iter().any(|shown| match shown.strip_suffix('*') {
        Some(start) => name.starts_with_str(start),
        None => name == shown.as_bytes(),
    })
}

/// Whether a path belongs to the base, if it exists.
pub(crate) fn has(path: &[u8]) -> bool {
    let mut names = path.split(|&byte| byte == b'/');
    let top = names.next().unwrap_or_default();
    match (top, names.next(), names.next()) {
        (b"usr" | b"etc", None, _) => true,
        (b"etc", Some(name), _) => is_shown_of_etc(name),
        (b"lib", Some(name), _) | (b"usr", Some(b"lib"), Some(name)) => {
            !is_one_of(name, &NOT_OF_LIB)
        }
        (b"usr", Some(b"share"), Some(name)) => !is_one_of(name, &NOT_OF_SHARE),
        (b"usr", Some(name), _) => {
            let is_for_a_target = name.contains_str("-linux");
            is_one_of(name, &PROGRAM_FOLDERS) || is_one_of(name, &MORE_OF_USR) || is_for_a_target
        }
        _ => is_one_of(top, &PROGRAM_FOLDERS),
    }
}

/// As [`has`], for an absolute path.
pub(crate) fn has_absolute(path: &Path) -> bool {
    path.as_os_str()
        .as_bytes()
        .strip_prefix(b"/")
        .is_some_and(has)
}

fn is_driver_manifest(path: &[u8]) -> bool {
    is_one_of(parent(path), &MANIFEST_FOLDERS) && file_name(path).contains_str("nvidia")
}

fn manifests_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(Path::new("/").join(folder))
        .into_iter()
        .flatten();
    entries.flatten().map(|entry| entry.path())
}

/// This host's manifests of the drivers that are tied to its kernel.
pub fn driver_manifests() -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = MANIFEST_FOLDERS
        .into_iter()
        .flat_map(manifests_in)
        .collect();
    paths.retain(|path| is_driver_manifest(&path.as_os_str().as_bytes()[1..]) && path.is_file());
    paths.sort();
    paths
}

pub(super) fn has_cpu_opencl() -> bool {
    manifests_in("etc/OpenCL/vendors").any(|path| {
        let library = fs::read(path).unwrap_or_default();
        CPU_OPENCL_DRIVERS
            .iter()
            .any(|name| library.contains_str(name))
    })
}

/// Makes each file of the GPU driver a link to the GPU host's.
pub(super) fn leave_driver_to_host(found: &mut [(BString, Scanned)]) {
    for (path, item) in found {
        let Ok(name) = file_name(path).to_str() else {
            continue;
        };
        let is_of_driver =
            (name.starts_with("lib") && is_driver_library(name)) || name == "nvidia-smi";
        if is_of_driver && file_name(parent(path)) != b"stubs" && !matches!(item, Scanned::Folder) {
            *item = Scanned::Symlink(format!("{DRIVER_FOLDER}/{name}").into());
        }
    }
}

/// `private` has folders that are left out wherever they lie.
pub(crate) fn store(
    store: &Store,
    progress: &dyn Progress,
    libraries: &HostLibraries,
    private: &[PathBuf],
) -> Result<Written> {
    let is_private = |path: &[u8]| {
        private
            .iter()
            .any(|folder| folder.as_os_str().as_bytes()[1..] == *path)
    };
    let is_wanted = |path: &[u8]| has(path) && !is_private(path) && !is_driver_manifest(path);
    let mut found = scan_readable(Path::new("/"), Reader::Anyone, &is_wanted)?;
    redate_bytecode(&mut found);
    // Some programs read the loader's cache themselves, and expect the driver where that says.
    for path in libraries.driver_paths() {
        let is_real_folder = |folder: &Path| folder.canonicalize().is_ok_and(|real| real == folder);
        if !has_absolute(path) && path.parent().is_some_and(is_real_folder) {
            found.push((
                BString::from(&path.as_os_str().as_bytes()[1..]),
                Scanned::Special,
            ));
        }
    }
    leave_driver_to_host(&mut found);
    Ok(store.write_scanned(b"captured", progress, b"", found)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_distribution_installs_belongs_to_it() {
        let own = "bin/sh lib64/ld.so usr/share/zoneinfo/UTC usr/include/stdio.h etc/alternatives/awk \
            etc/OpenCL/vendors/pocl.icd usr/x86_64-linux-gnu/lib etc/ld.so.cache";
        for path in own.split(' ') {
            assert!(has(path.as_bytes()), "{path}");
        }
        let other = "usr/local/bin usr/src/app/.env usr/share/doc/x usr/share/secrets etc/shadow etc/ssh \
            etc/ld.so.preload opt/rocm root home/a lib/modules usr/lib/firmware/x var";
        for path in other.split(' ') {
            assert!(!has(path.as_bytes()), "{path}");
        }
    }
}
