//! Gathers the selected cases of each suite.

use std::{borrow::Cow, time::Duration};

use foldhash::HashMap;
use indexmap::IndexSet;
use rockrun_bundler::{Entry, Kind, Suite};

use super::{Plan, PlanOptions, entries::Coverage, select::Selector};
use crate::{Result, framework::Listing, record::CaseFlags, secrets::Secrets};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// What cases have in common before the policy has spoken.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Traits {
    pub suite: u32,
    pub labels: Vec<String>,
    pub timeout: Duration,
    pub disabled: Option<&'static str>,
}

/// Gathers the selected cases. Until the policy has been asked, a case's `decision` is its position in `traits`.
pub(super) struct Builder<'a> {
    pub options: &'a PlanOptions<'a>,
    pub selector: Selector<'a>,
    pub plan: Plan,
    pub traits: IndexSet<Traits>,
    pub notes: Vec<String>,
    pub secrets: &'a Secrets,
}

impl Builder<'_> {
    /// The suites that run this one's selected entries whole, if each has one.
    pub fn standbys(&self, suite: &Suite) -> Option<Vec<u32>> {
        let selected = suite.entries.iter().filter(|entry| self.selector.admits_entry(suite, entry, &[]));
        selected
            .map(|entry| Some(entry.standby?.0))
            .collect::<Option<Vec<u32>>>()
            .filter(|standbys| !standbys.is_empty())
    }

    /// Adds the suite's selected cases, or all of them if it is `brought` in as a fixture.
    /// Returns a complaint if its filters leave it nothing to run.
    pub fn add(&mut self, at: u32, suite: &Suite, listing: &Listing, brought: bool) -> Result<Option<String>> {
        let whole = [Entry::default()];
        let entries = if suite.entries.is_empty() { &whole[..] } else { &suite.entries };
        let coverage = Coverage::new(entries);
        let first_tags = self.plan.tag_sets.len() as u32;
        for tags in &listing.tag_sets {
            self.plan.tag_sets.push(tags.iter().map(|tag| self.secrets.conceal(tag).into_owned()).collect());
        }
        let (mut used, mut covering) = (vec![false; entries.len()], Vec::new());
        // Cases with the same entries, tags and flags fare alike: their traits, the text for `-k`, and whether `-R` is theirs to pass.
        let mut alike = HashMap::<Vec<usize>, Option<(u32, String, bool)>>::default();

        for case in listing.iter() {
            let tags = &listing.tag_sets[case.tags as usize];
            coverage.find(case.name, tags, case.flags, &mut covering);
            covering.iter().for_each(|&entry| used[entry] = true);
            covering.extend([case.tags as usize, case.flags.contains(CaseFlags::DISABLED).into()]);
            if !alike.contains_key(&covering) {
                let all = covering[..covering.len() - 2].iter().map(|&entry| &entries[entry]);
                let selected: Vec<&Entry> =
                    all.filter(|entry| brought || self.selector.admits_entry(suite, entry, tags)).collect();
                let fate = (!selected.is_empty()).then(|| {
                    let traits = self.traits_of(at, suite, &selected, tags, case.flags);
                    let names = selected.iter().map(|entry| &entry.name);
                    let around = [&suite.name]
                        .into_iter()
                        .chain(&traits.labels)
                        .chain(names)
                        .map(|text| text.to_lowercase() + "\n")
                        .collect();
                    let number = self.traits.insert_full(traits).0 as u32;
                    (number, around, selected.iter().all(|entry| entry.name.is_empty()))
                });
                alike.insert(covering.clone(), fate);
            }
            let Some((traits, around, unnamed)) = &alike[&covering] else { continue };
            let name = self.secrets.conceal(case.name);
            if brought
                || ((!unnamed || self.selector.admits_name(&name)) && self.selector.admits_keyword(around, &name))
            {
                let flags = case.flags.with(CaseFlags::CONCEALED, matches!(name, Cow::Owned(_)));
                self.plan.push(&name, at, *traits, first_tags + case.tags, flags)?;
            }
        }
        if self.options.cases_from.is_some() {
            return Ok(None);
        }
        let selected = || {
            entries.iter().zip(&used).filter(|(entry, _)| {
                !entry.disabled && !entry.optional && self.selector.admits_entry(suite, entry, &[])
            })
        };
        let empty: Vec<&str> = selected().filter(|(_, used)| !**used).map(|(entry, _)| entry.name.as_str()).collect();
        if !empty.is_empty() && empty.len() == selected().count() {
            return Ok(Some(format!(
                "its filter matches none of its cases{}{}",
                if empty[0].is_empty() { "" } else { ", in " },
                empty[0]
            )));
        }
        self.notes.extend(
            empty
                .first()
                .map(|name| format!("{} entries of {} match no case, such as {name}", empty.len(), suite.name)),
        );
        Ok(None)
    }

    /// Adds one case that stands for those that the suite will have once the tests that it waits for have run.
    /// False if the selection rules that out.
    pub fn add_stand_in(&mut self, at: u32, suite: &Suite) -> Result<bool> {
        if !self.selector.admits_keyword("", &suite.name) {
            return Ok(false);
        }
        let traits = Traits { suite: at, labels: suite.labels.clone(), timeout: DEFAULT_TIMEOUT, disabled: None };
        let traits = self.traits.insert_full(traits).0 as u32;
        self.plan.tag_sets.push(Vec::new());
        self.plan.push(&suite.name, at, traits, self.plan.tag_sets.len() as u32 - 1, CaseFlags::default())?;
        self.notes.push(format!("{} shows its cases only after the tests that it waits for", suite.name));
        Ok(true)
    }

    fn traits_of(&self, at: u32, suite: &Suite, entries: &[&Entry], tags: &[String], flags: CaseFlags) -> Traits {
        let mut labels: Vec<String> =
            suite.labels.iter().chain(entries.iter().flat_map(|entry| &entry.labels)).chain(tags).cloned().collect();
        labels.sort();
        labels.dedup();
        let own = entries.iter().filter_map(|entry| entry.timeout).max();
        // An entry's limit is for a whole binary, so the user's limit on one case may be tighter.
        let tighter =
            own.filter(|_| suite.kind != Kind::Command).zip(self.options.timeout).map(|(own, given)| own.min(given));
        let also_disabled = suite.command.iter().any(|word| word.starts_with("--gtest_also_run_disabled_tests"))
            || suite.variable("GTEST_ALSO_RUN_DISABLED_TESTS").is_some_and(|value| value != "0");
        let disabled = match entries.iter().all(|entry| entry.disabled) {
            true => Some("its entry is DISABLED"),
            false => (flags.contains(CaseFlags::DISABLED) && !also_disabled).then_some("its name says DISABLED_"),
        };
        Traits {
            suite: at,
            labels,
            timeout: tighter.or(own).or(suite.timeout).or(self.options.timeout).unwrap_or(DEFAULT_TIMEOUT),
            disabled,
        }
    }
}
