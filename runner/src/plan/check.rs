//! Finds rules and tiers that no longer do what they were written for.

use std::collections::BTreeSet;

use rockrun_bundler::Bundle;
use rockrun_policy::sdk::{Case, Context, GlobSet, Group, Policy, wire};
use rockrun_policy_rules::{Condition, Rule, Rules};

use super::{Plan, PlanOptions, Planned, Selection, select};
use crate::{
    Error, Result, Session,
    diff::rules_of,
    record::{Record, Ruling},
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
    rule.rulings.first().map(|ruling| ruling.source.clone()).unwrap_or_default()
}

/// `today` is written like 2027-06-30.
pub fn check_policy(
    session: &mut Session,
    cases_from: Option<&Record>,
    extra_arch: Option<&str>,
    today: &str,
) -> Result<Vec<Finding>> {
    let bundle = session.bundle.clone();
    let rules = rules_of(&bundle);
    let everything = Selection::default();
    session.remember_listings();
    let planned = session.plan(&PlanOptions { cases_from, ..PlanOptions::new(&everything) })?;
    if let Some(super::Unlisted { suite, message, .. }) = planned.problems.first() {
        let error = Error::cannot_run(format!("{}: {message}", bundle.suites[*suite as usize].name));
        return Err(error.hint("use --cases-from with a run from a host that can list it"));
    }
    let mut findings = unused(&rules, &planned, session)?;

    let expired = rules.iter().filter(|rule| !rule.expires.is_empty() && rule.expires.as_str() < today);
    findings.extend(expired.map(|rule| Finding::Expired { source: source(rule), date: rule.expires.clone() }));

    let mut tiers: BTreeSet<&str> = select::tiers(&bundle).into_iter().collect();
    let mut archs: BTreeSet<&str> = select::labelled_architectures(&bundle).chain(extra_arch).chain([""]).collect();
    archs.extend(
        bundle
            .suites
            .iter()
            .flat_map(|suite| &suite.targets)
            .filter(|target| !target.starts_with("compute_"))
            .map(String::as_str),
    );
    for condition in rules.iter().flat_map(|rule| rule.when.iter().chain(&rule.unless)) {
        match condition {
            Condition::Tier(names) => tiers.extend(names.iter().map(String::as_str)),
            Condition::Arch(names) => archs.extend(names.iter().map(String::as_str)),
            _ => {}
        }
    }
    if tiers.is_empty() {
        tiers.insert("");
    }
    for (tier, arch) in tiers.iter().flat_map(|&tier| archs.iter().map(move |&arch| (tier, arch))) {
        let selection =
            Selection { tier: Some(tier.to_owned()).filter(|tier| !tier.is_empty()), ..Selection::default() };
        let options = PlanOptions {
            arch: Some(arch).filter(|arch| !arch.is_empty()),
            cases_from,
            ..PlanOptions::new(&selection)
        };
        if session.plan(&options)?.plan.runnable(0).next().is_none() {
            findings.push(Finding::SelectsNothing { tier: tier.into(), arch: arch.into() });
        }
    }
    Ok(findings)
}

/// Tries rules with their conditions on the host taken away.
pub struct Anywhere<'a> {
    rules: Rules,
    bundle: &'a Bundle,
    plan: &'a Plan,
    /// By suite and tags.
    groups: foldhash::HashMap<(u32, u32), Group>,
}

impl<'a> Anywhere<'a> {
    pub fn new(bundle: &'a Bundle, plan: &'a Plan) -> Result<Self> {
        let unconditional = |rule| Rule { when: Vec::new(), unless: Vec::new(), ..rule };
        let settings = wire::encode(&rules_of(bundle).into_iter().map(unconditional).collect::<Vec<_>>());
        let rules = Rules::new(&Context { settings, ..Context::default() }).map_err(Error::cannot_run)?;
        Ok(Self { rules, bundle, plan, groups: Default::default() })
    }

    /// What the case would be given on a host where every condition held.
    pub fn rulings(&mut self, id: u32) -> Vec<Ruling> {
        let case = self.plan.cases[id as usize];
        let group = self.groups.entry((case.suite, case.tags)).or_insert_with(|| {
            let suite = &self.bundle.suites[case.suite as usize];
            let labels: BTreeSet<_> = select::labels_of(suite).chain(self.plan.tags(id)).collect();
            Group { suite: suite.name.clone(), backend: String::new(), labels: labels.into_iter().cloned().collect() }
        });
        self.rules.decide(&Case { name: self.plan.name(id), group }).into_iter().map(Ruling::from).collect()
    }
}

fn unused(rules: &[Rule], Planned { plan, .. }: &Planned, session: &Session) -> Result<Vec<Finding>> {
    let mut anywhere = Anywhere::new(&session.bundle, plan)?;
    let globs: Vec<(&Rule, &String)> =
        rules.iter().flat_map(|rule| rule.tests.iter().map(move |glob| (rule, glob))).collect();
    let (set, mut hit, mut sources) =
        (GlobSet::new(globs.iter().map(|(_, glob)| *glob)), vec![false; globs.len()], BTreeSet::new());
    for id in plan.ids() {
        sources.extend(anywhere.rulings(id).into_iter().map(|ruling| ruling.source));
        set.matches(plan.name(id)).into_iter().for_each(|at| hit[at] = true);
    }
    let mut findings = Vec::new();
    for ((rule, glob), hit) in globs.into_iter().zip(hit) {
        let source = source(rule);
        if !sources.contains(&source) {
            findings.push(Finding::MatchesNothing { source });
        } else if !hit {
            findings.push(Finding::StaleGlob { source, glob: glob.clone() });
        }
    }
    findings.dedup();
    Ok(findings)
}
