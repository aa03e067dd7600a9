//! Reads and extends a plan.

use foldhash::HashMap;
use rockrun_bundler::SuiteId;

use crate::{
    Action, CaseFlags, CaseId, Decision, DecisionId, Error, Plan, PlannedCase, PlannedSuite,
    Result, Revision, Ruling, Status, TagSetId, Verdict,
};

/// The most that all names of a plan take, so that a position among them fits 32 bits.
const MAX_NAMES: usize = 1 << 31;

/// Marks a case that is in a plan only to keep its batch whole.
pub const NO_SHARD: u32 = u32::MAX;

/// Which ways of going wrong, or right, a known failure allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KnownFailure {
    pub crash: bool,
    pub timeout: bool,
    pub flaky: bool,
}

impl Plan {
    pub fn name(&self, case: CaseId) -> &str {
        let case = &self.cases[case];
        &self.names[case.name_start as usize..][..case.name_len as usize]
    }

    /// The suite's name and the case's, for a message.
    pub fn label(&self, case: CaseId) -> String {
        format!("{} {}", self.suite(case).name, self.name(case))
    }

    pub fn suite(&self, case: CaseId) -> &PlannedSuite {
        &self.suites[self.cases[case].suite]
    }

    pub fn decision(&self, case: CaseId) -> &Decision {
        &self.decisions[self.cases[case].decision]
    }

    pub fn tags(&self, case: CaseId) -> &[String] {
        &self.tag_sets[self.cases[case].tags]
    }

    pub fn ids(
        &self,
    ) -> impl DoubleEndedIterator<Item = CaseId> + ExactSizeIterator + Clone + use<> {
        CaseId::all(self.cases.len())
    }

    /// The cases that a shard runs.
    pub fn runnable(&self, shard: u32) -> impl Iterator<Item = CaseId> + '_ {
        self.ids().filter(move |&id| {
            let case = &self.cases[id];
            case.shard == shard
                && !case.flags.may_not_exist()
                && !case.flags.contains(CaseFlags::UNCHANGED)
                && !self.decision(id).excluded
        })
    }

    /// Adds a case to the first shard.
    pub fn push(
        &mut self,
        name: &str,
        suite: SuiteId,
        decision: DecisionId,
        tags: TagSetId,
        flags: CaseFlags,
    ) -> Result<CaseId> {
        if self.names.len() + name.len() >= MAX_NAMES {
            return Err(Error::NamesTooLong);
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
        Ok(CaseId::at(self.cases.len() - 1))
    }

    /// Adds a case to the first shard that is like another but for its name.
    pub fn push_like(&mut self, name: &str, like: CaseId) -> Result<CaseId> {
        let case = self.cases[like];
        self.push(name, case.suite, case.decision, case.tags, case.flags)
    }

    /// Adds a case that another plan has.
    pub fn adopt(&mut self, other: &Self, id: CaseId) -> Result<CaseId> {
        let case = other.cases[id];
        let decision = DecisionId::at(position_or_push(&mut self.decisions, other.decision(id)));
        let tags = TagSetId::at(position_or_push(
            &mut self.tag_sets,
            &other.tag_sets[case.tags],
        ));
        let flags = case.flags | CaseFlags::ADDED;
        let own = self.push(other.name(id), case.suite, decision, tags, flags)?;
        self.cases[own].shard = case.shard;
        Ok(own)
    }

    /// What gives `suite` the cases that `fresh` has, which are all of that suite.
    pub fn revision_to(&self, suite: SuiteId, fresh: &Self) -> Result<Revision> {
        let own = self.ids().filter(|&id| self.cases[id].suite == suite);
        let mut unmatched: HashMap<&str, CaseId> = own.map(|id| (self.name(id), id)).collect();
        let mut revision = Revision::default();
        for id in fresh.ids() {
            if unmatched.remove(fresh.name(id)).is_none() {
                revision.added.adopt(fresh, id)?;
            }
        }
        revision.gone = unmatched.into_values().collect();
        revision.gone.sort_unstable();
        Ok(revision)
    }

    /// No case changes its id. `None` if the revision refers to what does not exist.
    pub(crate) fn revise(&mut self, revision: &Revision) -> Option<()> {
        let added = &revision.added;
        if !added.has_sound_cases(self.suites.len()) {
            return None;
        }
        for id in added.ids() {
            self.adopt(added, id).ok()?;
        }
        for id in &revision.gone {
            self.cases.get_mut(id.index())?.flags |= CaseFlags::GONE;
        }
        for id in &revision.opened {
            self.cases.get_mut(id.index())?.flags |= CaseFlags::OPENED;
        }
        Some(())
    }

    /// Checks a stored plan's references.
    pub(crate) fn validate(&self) -> Result<(), &'static str> {
        let has_rounds = self.suites.iter().all(|suite| suite.rounds > 0);
        if has_rounds && self.has_sound_cases(self.suites.len()) {
            Ok(())
        } else {
            Err("its plan refers to what it does not hold")
        }
    }

    fn has_sound_cases(&self, suites: usize) -> bool {
        self.cases.iter().all(|case| {
            self.names
                .get(case.name_start as usize..)
                .is_some_and(|rest| rest.is_char_boundary(case.name_len as usize))
                && case.suite.index() < suites
                && case.decision.index() < self.decisions.len()
                && case.tags.index() < self.tag_sets.len()
        })
    }
}

fn position_or_push<T: PartialEq + Clone>(list: &mut Vec<T>, item: &T) -> usize {
    // The search starts at the end, since neighbouring cases tend to share an item.
    if let Some(at) = list.iter().rposition(|known| known == item) {
        return at;
    }
    list.push(item.clone());
    list.len() - 1
}

impl Decision {
    /// How many retries a case with this verdict deserves; `None` if the verdict is as expected.
    pub fn retries_after(&self, verdict: Verdict) -> Option<u32> {
        if !Status::of_verdict(verdict, self).is_failure() {
            return None;
        }
        match verdict {
            Verdict::Passed => Some(0),
            _ => Some(self.retries),
        }
    }

    pub fn actions(&self) -> impl DoubleEndedIterator<Item = &Action> {
        self.rulings.iter().map(|ruling| &ruling.action)
    }

    /// Several rules together allow what any of them does.
    pub fn known_failure(&self) -> Option<KnownFailure> {
        let known = self.actions().filter_map(|action| match *action {
            Action::KnownFailure {
                crash,
                timeout,
                flaky,
            } => Some(KnownFailure {
                crash,
                timeout,
                flaky,
            }),
            _ => None,
        });
        known.reduce(|a, b| KnownFailure {
            crash: a.crash || b.crash,
            timeout: a.timeout || b.timeout,
            flaky: a.flaky || b.flaky,
        })
    }

    pub fn allows_flaky(&self) -> bool {
        self.actions().any(|action| {
            matches!(
                action,
                Action::AllowFlaky | Action::KnownFailure { flaky: true, .. }
            )
        })
    }

    /// The ruling that excludes the case, or else the one that makes it a known failure.
    pub fn deciding_ruling(&self) -> Option<&Ruling> {
        self.rulings.iter().find(|ruling| match ruling.action {
            Action::Skip => self.excluded,
            Action::KnownFailure { .. } => !self.excluded,
            _ => false,
        })
    }

    /// The deciding ruling's reason, with its link and source.
    pub fn reason(&self) -> String {
        let Some(Ruling {
            reason,
            source,
            link,
            ..
        }) = self.deciding_ruling()
        else {
            return String::new();
        };
        let details: Vec<&str> = [link, source]
            .into_iter()
            .filter(|text| !text.is_empty())
            .map(String::as_str)
            .collect();
        if details.is_empty() {
            reason.clone()
        } else {
            format!("{reason} ({})", details.join(", "))
        }
    }
}

impl CaseFlags {
    pub fn with(mut self, flag: Self, is_set: bool) -> Self {
        self.set(flag, is_set);
        self
    }

    /// Whether nothing is missing if the case has no attempt.
    pub fn may_not_exist(self) -> bool {
        self.intersects(Self::GONE | Self::FOUND)
    }

    /// Whether what the case does in a process of its own decides its status.
    pub fn is_judged_alone(self) -> bool {
        self.intersects(Self::OWN_PROCESS | Self::CHECKED)
    }

    /// The name by which the framework knows a case.
    pub fn own_name(self, name: &str) -> &str {
        if self.contains(Self::NUMBERED) {
            name.rsplit_once(" #").map_or(name, |(own, _)| own)
        } else {
            name
        }
    }
}
