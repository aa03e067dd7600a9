//! Finds rules and tiers that no longer do what they were written for.

use std::collections::BTreeSet;

use rockrun_bundler::{Bundle, SuiteId};
use rockrun_policy::sdk::{Case, Context, GlobSet, Group, Policy, wire};
use rockrun_policy_rules::{Condition, Rule, Rules};
use rockrun_record::{CaseId, Plan, Record, Ruling, TagSetId, rules_of};
use rockrun_registry::Digest;

use super::{PlanOptions, Selection, tier::Labels};
use crate::{
    Error, Result, Setup,
    plan::{Unlisted, plan, testbed_for},
};

#[derive(Debug, PartialEq, Eq)]
pub enum Finding {
    /// Whatever the host, no case fits the rule at `source`.
    MatchesNothing {
        source: String,
    },
    /// One of a rule's globs fits no case, though others do.
    StaleGlob {
        source: String,
        glob: String,
    },
    Expired {
        source: String,
        date: String,
    },
    /// Either may be empty, for none.
    SelectsNothing {
        tier: String,
        arch: String,
    },
}

/// Where a rule is written.
fn source(rule: &Rule) -> String {
    rule.rulings
        .first()
        .map(|ruling| ruling.source.clone())
        .unwrap_or_default()
}

/// `today` is written like 2027-06-30.
pub fn check_policy(
    setup: &Setup,
    bundle: Digest,
    cases_from: Option<&Record>,
    extra_arch: Option<&str>,
    today: &str,
) -> Result<Vec<Finding>> {
    let everything = Selection::default();
    let options = PlanOptions {
        cases_from,
        ..PlanOptions::new(&everything)
    };
    let (testbed, mut listings) = testbed_for(setup, bundle, &options)?;
    let bundle = testbed.bundle();
    let planned = plan(&testbed, &options, &mut listings)?;
    if let Some(Unlisted { suite, message, .. }) = planned.unlisted.first() {
        let error = Error::cannot_run(format!("{}: {message}", bundle.suites[*suite].name));
        return Err(error.hint("use --cases-from with a run from a host that can list it"));
    }

    let rules = rules_of(bundle);
    let mut findings = unused(&rules, bundle, &planned.plan)?;
    for rule in &rules {
        if !rule.expires.is_empty() && rule.expires.as_str() < today {
            findings.push(Finding::Expired {
                source: source(rule),
                date: rule.expires.clone(),
            });
        }
    }
    let mut archs = archs_named(bundle, &rules);
    archs.extend(extra_arch.map(Some));
    for tier in tiers_named(bundle, &rules) {
        for &arch in &archs {
            let selection = Selection {
                tier: tier.map(Into::into),
                ..Selection::default()
            };
            let options = PlanOptions {
                arch,
                cases_from,
                ..PlanOptions::new(&selection)
            };
            if plan(&testbed, &options, &mut listings)?
                .plan
                .runnable(0)
                .next()
                .is_none()
            {
                let [tier, arch] = [tier, arch].map(|name| name.unwrap_or_default().to_owned());
                findings.push(Finding::SelectsNothing { tier, arch });
            }
        }
    }
    Ok(findings)
}

fn conditions(rules: &[Rule]) -> impl Iterator<Item = &Condition> {
    rules
        .iter()
        .flat_map(|rule| rule.when.iter().chain(&rule.unless))
}

/// The tiers of the bundle's labels and rules; or only `None`, if there are none.
fn tiers_named<'a>(bundle: &Bundle, rules: &'a [Rule]) -> BTreeSet<Option<&'a str>> {
    let mut tiers: BTreeSet<Option<&str>> =
        Labels::of(bundle).tiers().into_iter().map(Some).collect();
    for condition in conditions(rules) {
        if let Condition::Tier(names) = condition {
            tiers.extend(names.iter().map(|name| Some(name.as_str())));
        }
    }
    if tiers.is_empty() {
        tiers.insert(None);
    }
    tiers
}

/// The GPUs of the bundle's labels, programs and rules, and `None` for this host's.
fn archs_named<'a>(bundle: &'a Bundle, rules: &'a [Rule]) -> BTreeSet<Option<&'a str>> {
    let mut archs = BTreeSet::from([None]);
    archs.extend(Labels::of(bundle).architectures().map(Some));
    for target in bundle.suites.iter().flat_map(|suite| &suite.targets) {
        // Code that is compiled when it runs names no one GPU.
        if !target.starts_with("compute_") {
            archs.insert(Some(target));
        }
    }
    for condition in conditions(rules) {
        if let Condition::Arch(names) = condition {
            archs.extend(names.iter().map(|name| Some(name.as_str())));
        }
    }
    archs
}

/// Tries rules with their conditions on the host taken away.
pub struct Anywhere<'a> {
    rules: Rules,
    bundle: &'a Bundle,
    plan: &'a Plan,
    /// By suite and tags.
    groups: foldhash::HashMap<(SuiteId, TagSetId), Group>,
}

impl<'a> Anywhere<'a> {
    pub fn new(bundle: &'a Bundle, plan: &'a Plan) -> Result<Self> {
        let unconditional = |rule| Rule {
            when: Vec::new(),
            unless: Vec::new(),
            ..rule
        };
        let settings = wire::encode(
            &rules_of(bundle)
                .into_iter()
                .map(unconditional)
                .collect::<Vec<_>>(),
        );
        let rules = Rules::new(&Context {
            settings,
            ..Context::default()
        })
        .map_err(Error::cannot_run)?;
        Ok(Self {
            rules,
            bundle,
            plan,
            groups: Default::default(),
        })
    }

    /// What the case would be given on a host where every condition held.
    pub fn rulings(&mut self, id: CaseId) -> Vec<Ruling> {
        let case = self.plan.cases[id];
        let group = self
            .groups
            .entry((case.suite, case.tags))
            .or_insert_with(|| {
                let suite = &self.bundle.suites[case.suite];
                let labels: BTreeSet<_> = suite.all_labels().chain(self.plan.tags(id)).collect();
                Group {
                    suite: suite.name.clone(),
                    backend: String::new(),
                    labels: labels.into_iter().cloned().collect(),
                }
            });
        self.rules
            .decide(&Case {
                name: self.plan.name(id),
                group,
            })
            .into_iter()
            .map(Ruling::from)
            .collect()
    }
}

fn unused(rules: &[Rule], bundle: &Bundle, plan: &Plan) -> Result<Vec<Finding>> {
    let globs: Vec<(&Rule, &String)> = rules
        .iter()
        .flat_map(|rule| rule.tests.iter().map(move |glob| (rule, glob)))
        .collect();
    let glob_set = GlobSet::new(globs.iter().map(|(_, glob)| *glob));
    let mut anywhere = Anywhere::new(bundle, plan)?;
    let mut is_matched = vec![false; globs.len()];
    let mut used_sources = BTreeSet::new();
    for id in plan.ids() {
        used_sources.extend(anywhere.rulings(id).into_iter().map(|ruling| ruling.source));
        for at in glob_set.matches(plan.name(id)) {
            is_matched[at] = true;
        }
    }
    let mut findings = Vec::new();
    for ((rule, glob), is_matched) in globs.into_iter().zip(is_matched) {
        let source = source(rule);
        if !used_sources.contains(&source) {
            findings.push(Finding::MatchesNothing { source });
        } else if !is_matched {
            findings.push(Finding::StaleGlob {
                source,
                glob: glob.clone(),
            });
        }
    }
    findings.dedup();
    Ok(findings)
}
