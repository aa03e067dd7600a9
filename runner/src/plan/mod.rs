//! Which cases run, and how. A plan is made before the first test starts, and stored with the run.

mod build;
mod check;
mod decide;
mod entries;
mod expression;
mod gather;
mod order;
mod select;
mod shard;

pub(crate) use self::{build::Decider, order::Order};
pub use self::{
    build::{PlanOptions, Planned, Unlisted},
    check::{Anywhere, Finding, check_policy},
    expression::Expression,
    select::Selection,
};
pub use crate::record::{Decision, Plan, PlannedCase, PlannedSuite};
use crate::{
    Error, Result,
    framework::Member,
    record::{Action, CaseFlags, Ruling, Status, Verdict},
};

/// Marks a case that is in a plan only to keep its batch whole.
pub(crate) const NO_SHARD: u32 = u32::MAX;

/// Which ways of going wrong, or right, a known failure allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Known {
    pub crash: bool,
    pub timeout: bool,
    pub flaky: bool,
}

impl Plan {
    pub fn name(&self, case: u32) -> &str {
        let case = &self.cases[case as usize];
        &self.names[case.name_start as usize..][..case.name_len as usize]
    }

    pub fn suite(&self, case: u32) -> &PlannedSuite {
        &self.suites[self.cases[case as usize].suite as usize]
    }

    pub fn decision(&self, case: u32) -> &Decision {
        &self.decisions[self.cases[case as usize].decision as usize]
    }

    pub fn tags(&self, case: u32) -> &[String] {
        &self.tag_sets[self.cases[case as usize].tags as usize]
    }

    pub fn ids(&self) -> std::ops::Range<u32> {
        0..self.cases.len() as u32
    }

    /// The cases that a shard runs.
    pub fn runnable(&self, shard: u32) -> impl Iterator<Item = u32> + '_ {
        self.ids().filter(move |&id| {
            let case = &self.cases[id as usize];
            case.shard == shard && !case.flags.contains(CaseFlags::GONE) && !self.decision(id).excluded
        })
    }

    pub(crate) fn member(&self, id: u32) -> Member<'_> {
        Member { id, name: self.name(id), flags: self.cases[id as usize].flags, timeout: self.decision(id).timeout }
    }

    /// Adds a case to the first shard, and returns its number.
    pub(crate) fn push(&mut self, name: &str, suite: u32, decision: u32, tags: u32, flags: CaseFlags) -> Result<u32> {
        if self.names.len() + name.len() >= 1 << 31 {
            return Err(Error::cannot_run("the cases' names take more than 2 GiB"));
        }
        let name_start = self.names.len() as u32;
        self.names.push_str(name);
        self.cases.push(PlannedCase {
            name_len: name.len() as u32,
            name_start,
            suite,
            decision,
            tags,
            shard: 0,
            flags,
        });
        Ok(self.cases.len() as u32 - 1)
    }

    /// Adds a case that another plan found after fixtures had run.
    pub(crate) fn adopt(&mut self, other: &Self, id: u32) -> Result<u32> {
        let case = other.cases[id as usize];
        let decision = position_or_push(&mut self.decisions, other.decision(id));
        let tags = position_or_push(&mut self.tag_sets, &other.tag_sets[case.tags as usize]);
        let own = self.push(other.name(id), case.suite, decision, tags, case.flags.with(CaseFlags::ADDED, true))?;
        self.cases[own as usize].shard = case.shard;
        Ok(own)
    }

    pub(crate) fn mark_gone(&mut self, id: u32) {
        let case = &mut self.cases[id as usize];
        case.flags = case.flags.with(CaseFlags::GONE, true);
    }

    /// Gives `suite` the cases that `fresh` has, which are all of that suite. No case changes its number.
    pub(crate) fn revised(&self, suite: u32, fresh: &Self) -> Result<Self> {
        let own = self.ids().filter(|&id| self.cases[id as usize].suite == suite);
        let mut unmatched: foldhash::HashMap<&str, u32> = own.map(|id| (self.name(id), id)).collect();
        let mut revised = self.clone();
        for id in fresh.ids() {
            if unmatched.remove(fresh.name(id)).is_none() {
                revised.adopt(fresh, id)?;
            }
        }
        for id in unmatched.into_values() {
            revised.mark_gone(id);
        }
        Ok(revised)
    }

    /// Checks a stored plan's references.
    pub(crate) fn validate(&self) -> Result<(), &'static str> {
        let sound = |case: &PlannedCase| {
            self.names.get(case.name_start as usize..).is_some_and(|rest| rest.is_char_boundary(case.name_len as usize))
                && (case.suite as usize) < self.suites.len()
                && (case.decision as usize) < self.decisions.len()
                && (case.tags as usize) < self.tag_sets.len()
        };
        let rounds = self.suites.iter().all(|suite| suite.rounds > 0);
        if rounds && self.cases.iter().all(sound) { Ok(()) } else { Err("its plan refers to what it does not hold") }
    }
}

fn position_or_push<T: PartialEq + Clone>(list: &mut Vec<T>, item: &T) -> u32 {
    // What was pushed last is the likeliest.
    let at = list.iter().rposition(|known| known == item).unwrap_or_else(|| {
        list.push(item.clone());
        list.len() - 1
    });
    at as u32
}

impl Decision {
    /// How many retries a case with this verdict deserves; `None` if the verdict is as expected.
    pub(crate) fn retries_after(&self, verdict: Verdict) -> Option<u32> {
        match verdict {
            _ if !Status::of_verdict(verdict, self).is_failure() => None,
            Verdict::Passed => Some(0),
            _ => Some(self.retries),
        }
    }
    pub fn actions(&self) -> impl DoubleEndedIterator<Item = &Action> {
        self.rulings.iter().map(|ruling| &ruling.action)
    }

    /// Several rules together allow what any of them does.
    pub fn known_failure(&self) -> Option<Known> {
        let known = self.actions().filter_map(|action| match *action {
            Action::KnownFailure { crash, timeout, flaky } => Some(Known { crash, timeout, flaky }),
            _ => None,
        });
        known.reduce(|a, b| Known {
            crash: a.crash || b.crash,
            timeout: a.timeout || b.timeout,
            flaky: a.flaky || b.flaky,
        })
    }

    pub fn allows_flaky(&self) -> bool {
        self.actions().any(|action| matches!(action, Action::AllowFlaky | Action::KnownFailure { flaky: true, .. }))
    }

    /// The ruling that excludes the case, or else the one that makes it a known failure.
    pub fn deciding(&self) -> Option<&Ruling> {
        self.rulings.iter().find(|ruling| match ruling.action {
            Action::Skip => self.excluded,
            Action::KnownFailure { .. } => !self.excluded,
            _ => false,
        })
    }

    /// That ruling's reason, with its link and source.
    pub fn reason(&self) -> String {
        let Some(Ruling { reason, source, link, .. }) = self.deciding() else { return String::new() };
        let details: Vec<&str> =
            [link, source].into_iter().filter(|text| !text.is_empty()).map(String::as_str).collect();
        if details.is_empty() { reason.clone() } else { format!("{reason} ({})", details.join(", ")) }
    }
}
