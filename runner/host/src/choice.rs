//! Chooses one kind of GPU on a host that has several.

use rockrun_bundler::{Bundle, SuiteId};
use rockrun_policy::sdk::arch_matches;

use super::{Device, Host};

/// What decides among GPUs of several kinds.
pub struct GpuChoice<'a> {
    pub suites: &'a [SuiteId],
    /// A target or family.
    pub arch: Option<&'a str>,
}

impl GpuChoice<'_> {
    fn admits(&self, device: &Device) -> bool {
        self.arch
            .is_none_or(|arch| arch_matches(arch, &device.gpu.arch))
    }
}

impl Host {
    /// The host with GPUs of one kind, so that one policy decision holds for all of them: the kind
    /// that was asked for, then the one that most suites can use, then a discrete one, and then the
    /// one with the most memory. Memory alone would mislead, since an integrated GPU counts much of
    /// the host's as its own.
    pub fn narrowed(mut self, bundle: &Bundle, choice: &GpuChoice) -> Self {
        if self.devices.iter().any(|device| choice.admits(device)) {
            self.devices.retain(|device| choice.admits(device));
        }
        let rank = |device: &&Device| {
            let suites = choice
                .suites
                .iter()
                .filter(|&&suite| device.can_run(&bundle.suites[suite]))
                .count();
            (suites, !device.is_integrated, device.gpu.memory)
        };
        if let Some(best) = self.devices.iter().rev().max_by_key(rank).cloned() {
            self.devices
                .retain(|device| device.gpu.arch == best.gpu.arch && device.model == best.model);
        }
        self
    }

    /// The target of its GPUs, unless another was asked for.
    pub fn target_for(&self, choice: &GpuChoice) -> String {
        match self.devices.first() {
            Some(device) if choice.admits(device) => device.gpu.target().into(),
            _ => choice.arch.unwrap_or("none").into(),
        }
    }
}
