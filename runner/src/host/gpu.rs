//! What a GPU is, and which suites it can run.

use rockrun_bundler::Suite;
use rockrun_policy::sdk::{
    arch_matches, {self},
};

use crate::record::Gpu;

impl Gpu {
    /// A stand-in for previews, of which only the target is known.
    pub fn assumed(arch: &str) -> Self {
        let vendor = match arch.get(..3) {
            Some("gfx") => "amd",
            Some("sm_") => "nvidia",
            _ => "intel",
        };
        Self { vendor: vendor.into(), arch: arch.into(), ..Self::default() }
    }

    pub fn target(&self) -> &str {
        self.arch.split(':').next().unwrap_or_default()
    }

    /// `gfx94X` for `gfx942`. Other vendors' targets stand for themselves.
    pub fn family(&self) -> String {
        match self.target() {
            target if target.starts_with("gfx") && !target.contains('X') => format!("{}X", &target[..target.len() - 1]),
            target => target.split('-').next().unwrap_or_default().into(),
        }
    }

    /// The runtime through which a suite would use it.
    pub(crate) fn backend(&self, suite: &Suite) -> Option<&'static str> {
        let native = match self.vendor.as_str() {
            "amd" => "hip",
            "nvidia" => "cuda",
            _ => "level-zero",
        };
        [native, "opencl"]
            .into_iter()
            .find(|name| suite.backends.is_empty() || suite.backends.iter().any(|used| used == name))
    }

    /// Whether the suite has a runtime and code for it.
    pub(crate) fn suits(&self, suite: &Suite) -> bool {
        let level = |name: &str, prefix| name.strip_prefix(prefix)?.trim_end_matches(['a', 'f']).parse::<u32>().ok();
        let runs = |target: &String| match (level(&self.arch, "sm_"), level(target, "sm_"), level(target, "compute_")) {
            (Some(have), Some(built), _) => have / 10 == built / 10 && have >= built,
            (Some(have), _, Some(built)) => have >= built,
            // A process chooses its own features, through HSA_XNACK.
            _ => arch_matches(target.split(':').next().unwrap_or_default(), &self.arch),
        };
        self.backend(suite).is_some() && (suite.targets.is_empty() || suite.targets.iter().any(runs))
    }

    /// GPUs of one kind, as a policy sees them from a process whose `HSA_XNACK` is `xnack`.
    pub(crate) fn for_policy(gpus: &[Self], xnack: Option<&str>) -> Option<sdk::Gpu> {
        let Self { vendor, arch, name, driver, firmware, .. } = gpus.first()?.clone();
        let arch = match xnack {
            Some("1") => arch.replace("xnack-", "xnack+"),
            Some("0") => arch.replace("xnack+", "xnack-"),
            _ => arch,
        };
        let memory = gpus.iter().map(|gpu| gpu.memory).min()?;
        Some(sdk::Gpu { vendor, arch, name, count: gpus.len() as u32, memory, driver, firmware })
    }
}
