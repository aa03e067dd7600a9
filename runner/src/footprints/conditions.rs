//! Sums up all that a suite's results depend on, besides files, the GPU and each case's decision.

use std::collections::BTreeSet;

use foldhash::HashMap;
use rockrun_bundler::{Suite, SuiteId};
use rockrun_record::{Conditions, Decision, Plan};
use rockrun_registry::{Digest, codec};
use rockrun_sandbox::{Workspace, missing_from_host};

use crate::{
    Result, fit::needs_of, launch::launch_of, plan::PlanOptions, testbed::Testbed,
    timings::suite_key,
};

/// The conditions of each suite that has something to run in one shard.
pub(crate) struct RunConditions(HashMap<SuiteId, Conditions>);

impl RunConditions {
    /// No case of `plan` has been marked as unchanged yet.
    pub fn new(testbed: &Testbed, options: &PlanOptions, plan: &Plan) -> Result<Self> {
        let mut suites = BTreeSet::new();
        // Suites that share files depend on which of them run.
        let mut members = HashMap::<Workspace, blake3::Hasher>::default();
        for id in plan.runnable(options.shard.index) {
            let suite = plan.cases[id].suite;
            suites.insert(suite);
            if let Some(workspace) = testbed.open.order.workspace[suite] {
                members
                    .entry(workspace)
                    .or_default()
                    .update(plan.label(id).as_bytes())
                    .update(b"\0");
            }
        }
        let of_run = settings_of_run(testbed, &suites)?;
        let policy = policy_of(testbed, options);
        let mut all = HashMap::default();
        for suite in suites {
            let mut settings = of_run.0.to_vec();
            add_settings_of_suite(testbed, suite, &mut settings);
            codec::append(&mut settings, &plan.suites[suite].rounds);
            if let Some(workspace) = testbed.open.order.workspace[suite] {
                settings.extend(members[&workspace].finalize().as_bytes());
            }
            let conditions = Conditions {
                suite: suite_key(testbed.suite(suite)),
                settings: Digest::of(&settings),
                seed: options.seed,
                policy: Some(policy),
                gap: gap_of(testbed, testbed.suite(suite)),
            };
            all.insert(suite, conditions);
        }
        Ok(Self(all))
    }

    /// They have the policy, whether or not a process turns out to depend on that.
    pub fn of(&self, suite: SuiteId) -> Conditions {
        self.0.get(&suite).cloned().unwrap_or_default()
    }
}

fn settings_of_run(testbed: &Testbed, suites: &BTreeSet<SuiteId>) -> Result<Digest> {
    let permissions = &testbed.setup.permissions;
    let mut bytes = env!("CARGO_PKG_VERSION").as_bytes().to_vec();
    codec::append(&mut bytes, &testbed.sandbox.level());
    codec::append(&mut bytes, &permissions.network);
    codec::append(&mut bytes, &testbed.under);
    codec::append(&mut bytes, &testbed.bundle().aliases);
    codec::append(&mut bytes, &testbed.bundle().environment);
    codec::append(&mut bytes, &testbed.bundle().base.tree().is_some());
    for mount in &permissions.mounts {
        let source = mount.source.canonicalize().unwrap_or_default();
        codec::append(
            &mut bytes,
            &format!("{source:?} {:?} {}", mount.target, mount.writable),
        );
    }
    // These names appear in a folder of the sandbox's own, which no footprint has.
    let mut extras: Vec<String> = testbed
        .sandbox
        .host_files()
        .iter()
        .map(|(name, _)| name.clone())
        .collect();
    if testbed.sandbox.prefers_host_userland()
        && let Some(&suite) = suites
            .iter()
            .find(|&&suite| !testbed.suite(suite).host_userland)
        && let Some(base) = testbed.checkouts.files_of(suite)?.base
    {
        extras.extend(missing_from_host(&base).into_keys());
    }
    codec::append(&mut bytes, &extras);
    Ok(Digest::of(&bytes))
}

fn add_settings_of_suite(testbed: &Testbed, id: SuiteId, bytes: &mut Vec<u8>) {
    let suite = testbed.suite(id);
    // Entries and labels only choose cases, and a footprint has what matters of the artifacts.
    let essentials = Suite {
        entries: Vec::new(),
        labels: Vec::new(),
        needs: Vec::new(),
        ..suite.clone()
    };
    codec::append(bytes, &essentials);
    codec::append(bytes, &launch_of(testbed, id, &Decision::default(), 0));
    codec::append(bytes, &needs_of(testbed, id, &Decision::default()).gpus);
}

fn policy_of(testbed: &Testbed, options: &PlanOptions) -> Digest {
    let mut bytes = Vec::new();
    codec::append(&mut bytes, &testbed.bundle().policy);
    codec::append(&mut bytes, &testbed.bundle().variables);
    codec::append(&mut bytes, &options.selection.tier);
    Digest::of(&bytes)
}

fn gap_of(testbed: &Testbed, suite: &Suite) -> Option<String> {
    if !suite.caches.is_empty() {
        return Some("shared cache folders with other processes".into());
    }
    if testbed.setup.permissions.network {
        return Some("could reach the network".into());
    }
    let mut names = testbed.setup.variables.passed.keys();
    let name = names.find(|name| !rockrun_host::is_allocation_variable(name))?;
    Some(format!("was given {name}, whose value is not stored"))
}
