//! Puts the gathered cases to the policy.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashMap;
use indexmap::IndexSet;
use rockrun_bundler::Suite;
use rockrun_policy::{
    Policy,
    sdk::{Context, Group},
};

use super::{
    Decision, PlanOptions,
    gather::{Builder, Traits},
};
use crate::{
    Result, Session,
    host::Gpu,
    record::{Action, Ruling},
};

impl Builder<'_> {
    pub fn decide(&mut self, session: &Session, policy: &Policy, gpus: &[Gpu]) -> Result<()> {
        let bundle = &session.bundle;
        let group = |traits: &Traits| {
            let suite = &bundle.suites[traits.suite as usize];
            let backend = gpus.first().and_then(|gpu| gpu.backend(suite).or(gpu.backend(&Suite::default())));
            Group {
                suite: suite.name.clone(),
                backend: backend.unwrap_or_default().into(),
                labels: traits.labels.clone(),
            }
        };
        let groups: Vec<Group> = self.traits.iter().map(group).collect();
        // A suite that sets HSA_XNACK sees the same GPU with other features.
        let xnack: Vec<Option<String>> = bundle
            .suites
            .iter()
            .map(|suite| session.variables.get("HSA_XNACK").cloned().or_else(|| suite.variable("HSA_XNACK")))
            .collect();
        let mut by_xnack = BTreeMap::<Option<&str>, Vec<u32>>::new();
        for (cases, first) in self
            .plan
            .cases
            .chunk_by(|a, b| a.suite == b.suite)
            .scan(0, |next, cases| Some((cases, std::mem::replace(next, *next + cases.len() as u32))))
        {
            by_xnack
                .entry(xnack[cases[0].suite as usize].as_deref())
                .or_default()
                .extend(first..first + cases.len() as u32);
        }
        let mut known = IndexSet::new();
        for (xnack, ids) in by_xnack {
            let context = Context {
                gpu: Gpu::for_policy(gpus, xnack),
                tier: self.options.selection.tier.clone().unwrap_or_default(),
                variables: bundle.variables.clone().into_iter().collect(),
                settings: bundle.policy.settings.to_vec(),
            };
            let cases: Vec<_> =
                ids.iter().map(|&id| (self.plan.cases[id as usize].decision, self.plan.name(id))).collect();
            let answer = policy.decide(&context, &groups, &cases)?;
            let mut combined = HashMap::<(u32, u32), u32>::default();
            for (id, rulings) in ids.into_iter().zip(answer.cases) {
                let traits = self.plan.cases[id as usize].decision;
                self.plan.cases[id as usize].decision = *combined.entry((traits, rulings)).or_insert_with(|| {
                    let decision = decision(
                        &self.traits[traits as usize],
                        answer.decisions[rulings as usize].iter().cloned().map(Ruling::from).collect(),
                        self.options,
                    );
                    known.insert_full(decision).0 as u32
                });
            }
        }
        self.plan.decisions = Vec::from_iter(known);
        Ok(())
    }
}

/// Where rulings disagree on a number, the last wins.
fn decision(traits: &Traits, mut rulings: Vec<Ruling>, options: &PlanOptions) -> Decision {
    rulings.extend(traits.disabled.map(|reason| Ruling {
        action: Action::Skip,
        reason: reason.into(),
        source: String::new(),
        link: String::new(),
    }));
    let mut decision =
        Decision { excluded: false, timeout: traits.timeout, retries: options.retries, rulings: Vec::new() };
    for ruling in &rulings {
        match ruling.action {
            Action::Skip => decision.excluded = !options.selection.run_excluded,
            Action::Timeout { milliseconds } => decision.timeout = Duration::from_millis(milliseconds),
            Action::Retries(retries) => decision.retries = retries,
            _ => {}
        }
    }
    Decision { rulings, ..decision }
}
