//! Plans what comes to light while a run is under way.

use foldhash::HashSet;
use rockrun_bundler::SuiteId;
use rockrun_framework as framework;
use rockrun_framework::Listing;
use rockrun_record::{Action, CaseFlags, CaseId, DecisionId, Plan, TagSetId};

use super::{
    Decider, PlanOptions, Unlisted,
    build::selector_for,
    gather::Gatherer,
    select::{Selector, entries_of},
    whole,
};
use crate::{
    Result,
    discover::{Discovered, Listings},
    testbed::Testbed,
};

/// The entries that run in place of a suite's cases.
pub(crate) struct WholeEntries {
    /// It has a case for each.
    pub plan: Plan,
    /// The cases that they would run, and that are not this shard's to run.
    pub unwanted: Vec<String>,
}

/// Its plans hold cases of one suite, for this shard.
pub(crate) struct Reviser<'a> {
    testbed: &'a Testbed<'a>,
    options: &'a PlanOptions<'a>,
    decider: Decider,
    selector: Selector<'a>,
}

impl<'a> Reviser<'a> {
    pub fn new(
        testbed: &'a Testbed<'a>,
        options: &'a PlanOptions<'a>,
        decider: Decider,
        listings: &Listings,
    ) -> Result<Self> {
        let mut selector = selector_for(testbed.bundle(), options, &decider.gpus)?;
        selector.learn_tags(testbed.bundle(), listings.iter());
        Ok(Self {
            testbed,
            options,
            decider,
            selector,
        })
    }

    fn gatherer(&self) -> Gatherer<'_> {
        Gatherer::new(
            self.testbed.bundle(),
            self.options,
            &self.selector,
            &self.testbed.secrets,
        )
    }

    fn decide(&self, gatherer: Gatherer) -> Result<Plan> {
        let variables = &self.testbed.setup.variables;
        let cases = gatherer.finish()?.cases;
        let mut plan =
            self.decider
                .decide(self.testbed.bundle(), variables, self.options, cases)?;
        for case in &mut plan.cases {
            case.shard = self.options.shard.index;
        }
        Ok(plan)
    }

    /// A suite's cases by a new listing.
    pub fn plan_suite(&self, suite: SuiteId, found: &Discovered) -> Result<Result<Plan, Unlisted>> {
        let bundle = self.testbed.bundle();
        let mut selector = selector_for(bundle, self.options, &self.decider.gpus)?;
        selector.learn_tags(bundle, [(suite, &*found.listing)]);
        let mut gatherer = Gatherer::new(bundle, self.options, &selector, &self.testbed.secrets);
        match gatherer.add_discovered(suite, found)? {
            Some(unlisted) => Ok(Err(unlisted)),
            None => self.decide(gatherer).map(Ok),
        }
    }

    /// The cases that ran inside a planned one.
    pub fn plan_found(&self, plan: &Plan, whole: CaseId, found: &Listing) -> Result<Plan> {
        let suite = plan.cases[whole].suite;
        let entry = whole::entry_of(self.testbed.suite(suite), plan.name(whole));
        let mut gatherer = self.gatherer();
        gatherer.add_found(suite, entry, found)?;
        self.decide(gatherer)
    }

    /// Plans the selected entries that cover any of `cases`, which are all of one suite.
    pub fn plan_entries(
        &self,
        plan: &Plan,
        cases: &[CaseId],
        listing: &Listing,
    ) -> Result<WholeEntries> {
        let id = plan.cases[cases[0]].suite;
        let suite = self.testbed.suite(id);
        let entries = entries_of(suite);
        let coverage = framework::of(suite).coverage(entries);
        let mut planned = Plan::default();
        planned.tag_sets.push(Vec::new());
        let mut taken = HashSet::default();
        let mut covering = Vec::new();
        for &case in cases {
            let flags = plan.cases[case].flags;
            let name = self.testbed.secrets.reveal(plan.name(case));
            covering.clear();
            coverage.find(flags.own_name(&name), plan.tags(case), flags, &mut covering);
            // A fixture runs although none of its entries is selected.
            let is_selected = |&at: &usize| {
                self.selector
                    .admits_entry(suite, &entries[at], plan.tags(case))
            };
            if covering.iter().any(is_selected) {
                covering.retain(is_selected);
            }
            if covering.iter().any(|&at| !entries[at].disabled) {
                covering.retain(|&at| !entries[at].disabled);
            }
            for &at in &covering {
                if !taken.insert(at) {
                    continue;
                }
                let mut decision = plan.decision(case).clone();
                decision
                    .rulings
                    .retain(|ruling| !matches!(ruling.action, Action::KnownFailure { .. }));
                let decision_id = DecisionId::at(planned.decisions.len());
                planned.decisions.push(decision);
                let name = whole::name_of(suite, &entries[at]);
                let entry = planned.push(&name, id, decision_id, TagSetId(0), CaseFlags::WHOLE)?;
                planned.cases[entry].shard = self.options.shard.index;
            }
        }
        let wanted: HashSet<&str> = cases.iter().map(|&case| plan.name(case)).collect();
        let mut unwanted = Vec::new();
        for case in listing.iter() {
            covering.clear();
            coverage.find(
                case.name,
                &listing.tag_sets[case.tags as usize],
                case.flags,
                &mut covering,
            );
            let would_run = covering.iter().any(|at| taken.contains(at))
                && !case.flags.contains(CaseFlags::DISABLED);
            let has_own_name = !case.flags.contains(CaseFlags::SHARES_NAME)
                && !self.testbed.secrets.occur_in(case.name);
            if would_run && has_own_name && !wanted.contains(case.name) {
                unwanted.push(case.name.to_owned());
            }
        }
        // Where a filter cannot hold them all, what the policy skips matters most.
        let is_skipped = |id: &CaseId| {
            plan.cases[*id].suite == plan.cases[cases[0]].suite && plan.decision(*id).excluded
        };
        let skipped: HashSet<&str> = plan
            .ids()
            .filter(is_skipped)
            .map(|id| plan.name(id))
            .collect();
        unwanted.sort_by_key(|name| !skipped.contains(name.as_str()));
        Ok(WholeEntries {
            plan: planned,
            unwanted,
        })
    }
}
