//! Puts the gathered cases to the policy.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashMap;
use indexmap::IndexSet;
use rockrun_bundler::{Bundle, Module, SuiteId};
use rockrun_host as host;
use rockrun_policy::{Policy, sdk};
use rockrun_record::{Action, CaseId, Decision, DecisionId, Gpu, Plan, Ruling};
use rockrun_registry::Fetcher;

use super::{
    PlanOptions,
    gather::{Traits, Undecided},
};
use crate::{Result, Variables};

/// The policy, and the GPUs that it is told of. They are all of one kind.
pub(crate) struct Decider {
    policy: Policy,
    pub gpus: Vec<Gpu>,
}

impl Decider {
    pub(super) fn load(fetcher: &Fetcher, bundle: &Bundle, gpus: Vec<Gpu>) -> Result<Self> {
        let module: Module = fetcher.get(bundle.policy.module)?;
        Ok(Self {
            policy: Policy::load(&module.wasm, &fetcher.store.private("compiled")?)?,
            gpus,
        })
    }

    pub(super) fn decide(
        &self,
        bundle: &Bundle,
        variables: &Variables,
        options: &PlanOptions,
        cases: Undecided,
    ) -> Result<Plan> {
        let Undecided {
            mut plan,
            traits,
            traits_of_cases,
        } = cases;
        let groups: Vec<sdk::Group> = traits
            .iter()
            .map(|traits| self.group_of(bundle, traits))
            .collect();
        let mut decisions = IndexSet::new();
        for (arch, ids) in self.cases_by_arch(bundle, variables, &plan) {
            let context = sdk::Context {
                gpu: self.describe_gpus(arch),
                tier: options.selection.tier.clone().unwrap_or_default(),
                variables: bundle.variables.clone().into_iter().collect(),
                settings: bundle.policy.settings.to_vec(),
            };
            let asked: Vec<(u32, &str)> = ids
                .iter()
                .map(|&id| (traits_of_cases[id], plan.name(id)))
                .collect();
            let answer = self.policy.decide(&context, &groups, &asked)?;

            let mut known = HashMap::<(u32, u32), DecisionId>::default();
            for (id, rulings) in ids.into_iter().zip(answer.cases) {
                let own_traits = traits_of_cases[id];
                plan.cases[id].decision =
                    *known.entry((own_traits, rulings)).or_insert_with(|| {
                        let decision = decision_of(
                            &traits[own_traits as usize],
                            &answer.decisions[rulings as usize],
                            options,
                        );
                        DecisionId::at(decisions.insert_full(decision).0)
                    });
            }
        }
        plan.decisions = Vec::from_iter(decisions);
        Ok(plan)
    }

    fn group_of(&self, bundle: &Bundle, traits: &Traits) -> sdk::Group {
        let suite = &bundle.suites[traits.suite];
        let backend = self
            .gpus
            .first()
            .map_or("", |gpu| host::backend_for(gpu, suite));
        sdk::Group {
            suite: suite.name.clone(),
            backend: backend.into(),
            labels: traits.labels.clone(),
        }
    }

    /// A suite's variables can make it see the same GPU with other features, so the policy is asked
    /// once for each view.
    fn cases_by_arch(
        &self,
        bundle: &Bundle,
        variables: &Variables,
        plan: &Plan,
    ) -> BTreeMap<String, Vec<CaseId>> {
        let arch_of = |id: SuiteId| {
            let variable = |name: &str| {
                variables
                    .get(name)
                    .cloned()
                    .or_else(|| bundle.suites[id].variable(name))
            };
            self.gpus
                .first()
                .map(|gpu| host::arch_as_seen(gpu, &variable))
                .unwrap_or_default()
        };
        let mut by_arch = BTreeMap::<String, Vec<CaseId>>::new();
        let mut ids = plan.ids();
        for cases in plan.cases.chunk_by(|a, b| a.suite == b.suite) {
            by_arch
                .entry(arch_of(cases[0].suite))
                .or_default()
                .extend(ids.by_ref().take(cases.len()));
        }
        by_arch
    }

    fn describe_gpus(&self, arch: String) -> Option<sdk::Gpu> {
        let Gpu {
            vendor,
            name,
            driver,
            firmware,
            ..
        } = self.gpus.first()?.clone();
        let memory = self.gpus.iter().map(|gpu| gpu.memory).min()?;
        Some(sdk::Gpu {
            vendor,
            arch,
            name,
            count: self.gpus.len() as u32,
            memory,
            driver,
            firmware,
        })
    }
}

/// Where rulings disagree on a number, the last wins.
pub(super) fn decision_of(
    traits: &Traits,
    of_policy: &[sdk::Ruling],
    options: &PlanOptions,
) -> Decision {
    let mut rulings: Vec<Ruling> = of_policy.iter().cloned().map(Ruling::from).collect();
    if let Some(reason) = traits.disabled {
        rulings.push(Ruling {
            action: Action::Skip,
            reason: reason.into(),
            source: String::new(),
            link: String::new(),
        });
    }
    let mut decision = Decision {
        timeout: traits.timeout,
        retries: options.retries,
        ..Decision::default()
    };
    for ruling in &rulings {
        match ruling.action {
            Action::Skip => decision.excluded = !options.selection.run_excluded,
            Action::Timeout { milliseconds } => {
                decision.timeout = Duration::from_millis(milliseconds)
            }
            Action::Retries(retries) => decision.retries = retries,
            _ => {}
        }
    }
    Decision {
        rulings,
        ..decision
    }
}
