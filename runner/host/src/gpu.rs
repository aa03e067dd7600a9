//! What holds for a GPU that is known only by its description, as in a preview of another host.

use rockrun_bundler::{Suite, arch};
use rockrun_record::Gpu;

use super::{VENDORS, Vendor};

/// The runtime that every vendor has besides its own.
const OPENCL: &str = "opencl";

/// A stand-in of which only the target is known.
pub fn assumed_gpu(arch: &str) -> Gpu {
    Gpu {
        vendor: arch::vendor(arch).into(),
        arch: arch.into(),
        ..Gpu::default()
    }
}

fn vendor_of(gpu: &Gpu) -> Option<&'static dyn Vendor> {
    VENDORS
        .into_iter()
        .find(|vendor| vendor.name() == gpu.vendor)
}

/// The runtime through which a suite would use the GPU: its vendor's own, unless the suite has only
/// OpenCL.
pub fn backend_for(gpu: &Gpu, suite: &Suite) -> &'static str {
    let native = vendor_of(gpu).map_or("", Vendor::backend);
    let uses = |backend: &str| suite.backends.iter().any(|used| used == backend);
    if uses(OPENCL) && !uses(native) {
        OPENCL
    } else {
        native
    }
}

/// Whether the suite has a runtime and code for the GPU.
pub(super) fn can_run(gpu: &Gpu, suite: &Suite) -> bool {
    let has_runtime = suite.backends.is_empty()
        || suite
            .backends
            .iter()
            .any(|used| used == backend_for(gpu, suite));
    let has_code = suite.targets.is_empty()
        || suite
            .targets
            .iter()
            .any(|target| arch::runs_code_for(&gpu.arch, target));
    has_runtime && has_code
}

/// The GPU's target and features, in a process that has these variables.
pub fn arch_as_seen(gpu: &Gpu, variable: &dyn Fn(&str) -> Option<String>) -> String {
    vendor_of(gpu).map_or_else(
        || gpu.arch.clone(),
        |vendor| vendor.arch_as_seen(&gpu.arch, variable),
    )
}
