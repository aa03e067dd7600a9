//! Stand-in GPUs, as files under the world's `ROCKRUN_DEVICE_ROOT`; and a host that refuses
//! namespaces.

use std::{collections::BTreeMap, os::unix::process::CommandExt, process::Command};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::Value;

use super::{World, fixtures};

impl World {
    /// AMD GPUs with these `gfx_target_version`s, as `renderD128` and up.
    pub fn amd(&self, versions: &[u32]) {
        let nodes = "devices/sys/devices/virtual/kfd/kfd/topology/nodes";
        self.write(
            &format!("{nodes}/0/properties"),
            "cpu_cores_count 8\nsimd_count 0\n",
        );
        self.write("devices/dev/kfd", "");
        for (at, version) in versions.iter().enumerate() {
            let (node, minor, id) = (at + 1, 128 + at, 0xab00 + at);
            let properties = format!(
                "simd_count 416\ngfx_target_version {version}\ndrm_render_minor {minor}\nunique_id {id}\nfw_version 30\n"
            );
            self.write(&format!("{nodes}/{node}/properties"), properties);
            self.write(
                &format!("{nodes}/{node}/mem_banks/0/properties"),
                format!("heap_type 1\nsize_in_bytes {}\n", 1u64 << 34),
            );
            self.write(&format!("devices/dev/dri/renderD{minor}"), "");
        }
    }

    /// An Intel GPU with this PCI device id.
    pub fn intel(&self, minor: u32, device_id: u32, address: &str) {
        let pci = format!("devices/sys/class/drm/renderD{minor}/device");
        self.write(&format!("{pci}/vendor"), "0x8086\n");
        self.write(&format!("{pci}/device"), format!("{device_id:#06x}\n"));
        self.write(
            &format!("{pci}/uevent"),
            format!("DRIVER=xe\nPCI_SLOT_NAME={address}\n"),
        );
        self.write(&format!("devices/dev/dri/renderD{minor}"), "");
    }

    /// The GPUs that `rockrun host` finds with these options.
    pub fn gpus(&self, options: &str) -> Vec<Value> {
        let printed = self.rockrun(&format!("host --json {options}")).expect(0);
        let profile: Value = serde_json::from_str(&printed.out).unwrap();
        profile["gpus"].as_array().unwrap().clone()
    }

    /// Three H100s behind a stand-in NVML.
    pub fn nvidia(&mut self) {
        self.install(
            &fixtures::compile("tests/fixtures/standin_nvml.c", "-shared -fPIC"),
            "nvml/libnvidia-ml.so.1",
        );
        self.set("LD_LIBRARY_PATH", self.path("nvml").display());
        self.set("NVML_LOST", self.folder("shared").display());
        for node in ["nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1", "nvidia2"] {
            self.write(&format!("devices/dev/{node}"), "");
        }
    }
}

/// Makes these system calls fail for the command, as a container's seccomp profile does.
#[expect(
    unsafe_code,
    reason = "the filter must be installed between fork and exec"
)]
pub fn denying(mut command: Command, calls: &[i64]) -> Command {
    let rules: BTreeMap<i64, _> = calls.iter().map(|&call| (call, Vec::new())).collect();
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    // SAFETY: installing a ready filter makes two system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            seccompiler::apply_filter(&program).map_err(|_| std::io::ErrorKind::Other.into())
        })
    };
    command
}

/// What Docker's default profile refuses, of what rockrun would use.
pub const DOCKER: [i64; 6] = [
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_mount,
    libc::SYS_pivot_root,
    libc::SYS_personality,
    libc::SYS_pidfd_getfd,
];
