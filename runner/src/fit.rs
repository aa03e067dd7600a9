//! What a suite's processes need of a host, and whether this one has it.

use std::collections::BTreeSet;

use rockrun_bundler::{Resource, Suite, SuiteId};
use rockrun_dispatch::{Needs, Sharing};
use rockrun_host::Host;
use rockrun_policy::sdk::arch_matches;
use rockrun_record::{Action, Decision, Plan};

use crate::{Error, Result, testbed::Testbed};

pub(crate) fn needs_of(testbed: &Testbed, id: SuiteId, decision: &Decision) -> Needs {
    let suite = testbed.suite(id);
    let schedule = &suite.schedule;
    let is_ruled = |wanted: Action| decision.actions().any(|action| *action == wanted);
    let requests = |group: &Vec<Resource>| {
        group
            .iter()
            .map(|resource| (resource.kind.clone(), resource.slots))
            .collect()
    };
    Needs {
        slots: schedule.extra_slots,
        gpus: if testbed.setup.no_gpu {
            0
        } else {
            gpus_wanted(suite, decision, testbed.host.devices.len())
        },
        serial: schedule.serial || is_ruled(Action::Serial),
        sharing: given_sharing(testbed, suite, decision).unwrap_or_default(),
        memory: 0,
        locks: schedule.locks.clone(),
        resources: schedule.resources.iter().map(requests).collect(),
    }
}

/// How a case shares GPUs, if a rule, the user or CTest says so.
pub(crate) fn given_sharing(
    testbed: &Testbed,
    suite: &Suite,
    decision: &Decision,
) -> Option<Sharing> {
    if decision
        .actions()
        .any(|action| *action == Action::ExclusiveGpu)
    {
        return Some(Sharing::Alone);
    }
    match testbed.setup.per_gpu {
        Some(1) => return Some(Sharing::Alone),
        Some(count) => return Some(Sharing::Among(count)),
        None => {}
    }
    let requests = suite
        .schedule
        .resources
        .iter()
        .flatten()
        .filter(|resource| resource.is_gpu());
    let largest = requests.max_by_key(|resource| resource.slots)?;
    Some(Sharing::Slots(largest.kind.clone(), largest.slots))
}

/// By the last ruling, or else by the suite. Otherwise one for each resource group of GPUs, as far
/// as the host has them.
fn gpus_wanted(suite: &Suite, decision: &Decision, available: usize) -> u32 {
    for action in decision.actions().rev() {
        if let Action::Gpus(count) = action {
            return *count;
        }
    }
    if let Some(count) = suite.gpus {
        return count;
    }
    let groups = suite
        .schedule
        .resources
        .iter()
        .filter(|group| group.iter().any(Resource::is_gpu))
        .count();
    available.min(groups.max(1)) as u32
}

/// Refuses a host that lacks the GPUs that the plan, or a suite that could not be listed, calls
/// for.
pub(crate) fn check_host(
    testbed: &Testbed,
    plan: &Plan,
    unlisted: &[SuiteId],
    arch: Option<&str>,
) -> Result<()> {
    let host = &testbed.host;
    if let (Some(arch), Some(device)) = (arch, host.devices.first())
        && !arch_matches(arch, &device.gpu.arch)
    {
        return Err(Error::cannot_run(format!(
            "--arch {arch} contradicts this host's GPU, which is {}",
            device.gpu.arch
        )));
    }
    let check = |suite, decision: &Decision| {
        check_gpus(
            host,
            testbed.suite(suite),
            needs_of(testbed, suite, decision).gpus,
        )
    };
    let planned: BTreeSet<_> = plan
        .cases
        .iter()
        .map(|case| (case.suite, case.decision))
        .collect();
    for (suite, decision) in planned {
        let decision = &plan.decisions[decision];
        // With no GPU at all, a policy that skips what needs one must not turn a dead host green.
        if !decision.excluded || host.devices.is_empty() {
            check(suite, decision)?;
        }
    }
    for &suite in unlisted {
        check(suite, &Decision::default())?;
    }
    Ok(())
}

pub(crate) fn check_gpus(host: &Host, suite: &Suite, wanted: u32) -> Result<()> {
    if wanted == 0 {
        return Ok(());
    }
    let name = &suite.name;
    let Some(device) = host.devices.first() else {
        let why = host
            .obstacles
            .first()
            .map(|obstacle| format!(" ({})", obstacle.problem))
            .unwrap_or_default();
        let message =
            format!("the suite `{name}` needs a GPU, and this host has none that can be used{why}");
        return Err(Error::cannot_run(message)
            .hint("`rockrun host` says what was found; --no-gpu runs the suite without one"));
    };
    if !device.can_run(suite) {
        let built_for = if suite.targets.is_empty() {
            &suite.backends
        } else {
            &suite.targets
        };
        let message = format!(
            "the suite `{name}` is built for {}, and this host's GPU is {}",
            built_for.join(", "),
            device.gpu.arch
        );
        return Err(Error::cannot_run(message));
    }
    if wanted as usize > host.devices.len() {
        let message = format!(
            "the suite `{name}` needs {wanted} GPUs, and this host has {}",
            host.devices.len()
        );
        let hint = format!(
            "leave it out with -k, or skip it by a rule with when = {{ gpus = \"<{wanted}\" }}"
        );
        return Err(Error::cannot_run(message).hint(hint));
    }
    Ok(())
}
