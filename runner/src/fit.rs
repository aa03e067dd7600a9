//! Whether this host has the GPUs that a plan calls for.

use std::collections::BTreeSet;

use rockrun_bundler::Suite;
use rockrun_policy::sdk::arch_matches;

use crate::{
    Error, Result, Session,
    plan::{Decision, Plan},
};

impl Session<'_> {
    /// Refuses a host that lacks the GPUs that the plan, or a suite that could not be listed, calls for.
    pub(crate) fn check_host(&self, plan: &Plan, unlisted: &[u32], arch: Option<&str>) -> Result<()> {
        if let Some((arch, device)) =
            arch.zip(self.host.devices.first()).filter(|(arch, device)| !arch_matches(arch, &device.gpu.arch))
        {
            return Err(Error::cannot_run(format!(
                "--arch {arch} contradicts this host's GPU, which is {}",
                device.gpu.arch
            )));
        }
        let pairs: BTreeSet<(u32, u32)> = plan.cases.iter().map(|case| (case.suite, case.decision)).collect();
        let whole = Decision::default();
        let planned = pairs.into_iter().map(|(suite, decision)| (suite, &plan.decisions[decision as usize]));
        for (suite, decision) in planned.chain(unlisted.iter().map(|&suite| (suite, &whole))) {
            let suite = &self.bundle.suites[suite as usize];
            // With no GPU at all, a policy that skips what needs one must not turn a dead host green.
            if !decision.excluded || self.host.devices.is_empty() {
                self.check_gpus(suite, self.needs(suite, decision).gpus)?;
            }
        }
        Ok(())
    }

    pub(crate) fn check_gpus(&self, suite: &Suite, wanted: u32) -> Result<()> {
        let name = &suite.name;
        match self.host.devices.first().map(|device| &device.gpu) {
            _ if wanted == 0 => Ok(()),
            None => {
                let why =
                    self.host.obstacles.first().map(|obstacle| format!(" ({})", obstacle.problem)).unwrap_or_default();
                let error = Error::cannot_run(format!(
                    "the suite `{name}` needs a GPU, and this host has none that can be used{why}"
                ));
                Err(error.hint("`rockrun host` says what was found; --no-gpu runs the suite without one"))
            }
            Some(gpu) if !gpu.suits(suite) => {
                let built = if suite.targets.is_empty() { &suite.backends } else { &suite.targets }.join(", ");
                Err(Error::cannot_run(format!(
                    "the suite `{name}` is built for {built}, and this host's GPU is {}",
                    gpu.arch
                )))
            }
            Some(_) if wanted as usize > self.host.devices.len() => {
                let error = Error::cannot_run(format!(
                    "the suite `{name}` needs {wanted} GPUs, and this host has {}",
                    self.host.devices.len()
                ));
                Err(error
                    .hint(format!("leave it out with -k, or skip it by a rule with when = {{ gpus = \"<{wanted}\" }}")))
            }
            Some(_) => Ok(()),
        }
    }
}
