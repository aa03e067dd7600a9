//! Gathers the selected cases of each suite.

use super::whole;
use foldhash::HashSet;
use rockrun_framework::Listed;
use std::{borrow::Cow, time::Duration};

use foldhash::HashMap;
use indexmap::IndexSet;
use rockrun_bundler::{Bundle, Entry, Suite, SuiteId};
use rockrun_framework as framework;
use rockrun_framework::Listing;
use rockrun_record::{CaseFlags, DecisionId, Plan, Secrets, TagSetId};

use super::{
    PlanOptions,
    select::{Selector, entries_of},
};
use crate::{Error, Result, discover::Discovered};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// The most cases in a plan, rounds counted.
const MAX_CASES: u64 = 50_000_000;

/// A suite that could not be listed, or whose filters leave it nothing to run.
pub struct Unlisted {
    pub suite: SuiteId,
    pub message: String,
    pub printed: Vec<u8>,
    /// Its entries match no case, and its program takes that for a success. It fails the run only
    /// if no other case runs either.
    pub passes_under_ctest: bool,
}

/// Names suites that pass although their filters match no case.
pub(crate) fn note_on_empty_filters(bundle: &Bundle, empty: &[Unlisted]) -> Option<String> {
    if empty.is_empty() {
        return None;
    }
    let name_of = |unlisted: &Unlisted| bundle.suites[unlisted.suite].name.as_str();
    let names: Vec<&str> = empty.iter().map(name_of).collect();
    Some(format!(
        "the selected entries of these suites match no case: {}",
        names.join(", ")
    ))
}

/// What cases have in common before the policy has been asked.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Traits {
    pub suite: SuiteId,
    pub labels: Vec<String>,
    pub timeout: Duration,
    /// Why they are disabled, if they are.
    pub disabled: Option<&'static str>,
}

/// A plan that has no decisions yet.
#[derive(Default)]
pub(super) struct Undecided {
    pub plan: Plan,
    pub traits: IndexSet<Traits>,
    /// For each case, its position in `traits`.
    pub traits_of_cases: Vec<u32>,
}

pub(super) struct Gathered {
    pub cases: Undecided,
    pub unlisted: Vec<Unlisted>,
    pub notes: Vec<String>,
}

pub(super) struct Gatherer<'a> {
    pub options: &'a PlanOptions<'a>,
    pub unlisted: Vec<Unlisted>,
    pub notes: Vec<String>,
    bundle: &'a Bundle,
    selector: &'a Selector<'a>,
    secrets: &'a Secrets,
    cases: Undecided,
    with_cases: HashSet<SuiteId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Which {
    Selected,
    All,
}

/// Cases of a suite that agree in all of this are selected and treated alike, but for their names.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Class {
    /// The positions of the entries that cover them.
    entries: Vec<usize>,
    tags: u32,
    is_disabled: bool,
}

/// What holds for a class that has a selected entry.
struct Treatment {
    traits: u32,
    /// What `-k` searches besides a case's name: the suite's name, the labels and the entries'
    /// names, in lower case.
    keyword_text: String,
    /// No entry has a name, so `-R` and `-E` judge each case's own.
    is_unnamed: bool,
    has_own_process: bool,
}

impl Undecided {
    fn push(
        &mut self,
        name: &str,
        suite: SuiteId,
        traits: u32,
        tags: TagSetId,
        flags: CaseFlags,
    ) -> Result<()> {
        self.plan
            .push(name, suite, DecisionId::default(), tags, flags)?;
        self.traits_of_cases.push(traits);
        Ok(())
    }
}

impl<'a> Gatherer<'a> {
    pub fn new(
        bundle: &'a Bundle,
        options: &'a PlanOptions<'a>,
        selector: &'a Selector<'a>,
        secrets: &'a Secrets,
    ) -> Self {
        Self {
            options,
            unlisted: Vec::new(),
            notes: Vec::new(),
            bundle,
            selector,
            secrets,
            cases: Undecided::default(),
            with_cases: HashSet::default(),
        }
    }

    pub fn finish(mut self) -> Result<Gathered> {
        let count = self.cases.plan.cases.len() as u64;
        if count * u64::from(self.options.repeat) > MAX_CASES {
            return Err(Error::input(format!(
                "a run can hold {MAX_CASES} cases, repeats counted"
            )));
        }
        if count == 0 && self.unlisted.is_empty() {
            self.notes.push(self.selector.advice(self.bundle));
        }
        Ok(Gathered {
            cases: self.cases,
            unlisted: self.unlisted,
            notes: self.notes,
        })
    }

    pub fn has_cases_of(&self, suite: SuiteId) -> bool {
        self.with_cases.contains(&suite)
    }

    /// The suites that run this one's selected entries whole, if each has one.
    pub fn standbys_of(&self, id: SuiteId) -> Option<Vec<SuiteId>> {
        let suite = &self.bundle.suites[id];
        let selected = suite
            .entries
            .iter()
            .filter(|entry| self.selector.admits_entry(suite, entry, &[]));
        let standbys: Vec<SuiteId> = selected.map(|entry| entry.standby).collect::<Option<_>>()?;
        if standbys.is_empty() {
            None
        } else {
            Some(standbys)
        }
    }

    /// Adds the suite's selected cases, or says what keeps it from running.
    pub fn add_discovered(
        &mut self,
        suite: SuiteId,
        found: &Discovered,
    ) -> Result<Option<Unlisted>> {
        match &found.failure {
            Some(failure) => Ok(Some(Unlisted {
                suite,
                message: failure.message(),
                printed: failure.printed.clone(),
                passes_under_ctest: false,
            })),
            None => self.add_selected(suite, &found.listing),
        }
    }

    pub fn add_selected(&mut self, suite: SuiteId, listing: &Listing) -> Result<Option<Unlisted>> {
        let is_used = self.add(suite, listing, Which::Selected)?;
        // An earlier run has only the cases that it selected, so says nothing of an entry that has
        // none.
        if self.options.cases_from.is_some() {
            return Ok(None);
        }
        let stored = &self.bundle.suites[suite];
        let complaint = self.check_entries(stored, &is_used);
        // A filter with no name is from a suite's own command, where matching nothing is a slip.
        let has_names = entries_of(stored)
            .iter()
            .all(|entry| !entry.name.is_empty());
        Ok(complaint.map(|message| Unlisted {
            suite,
            message,
            printed: Vec::new(),
            passes_under_ctest: has_names
                && framework::of(stored).passes_with_no_case(stored, listing),
        }))
    }

    pub fn add_all(&mut self, suite: SuiteId, listing: &Listing) -> Result<()> {
        self.add(suite, listing, Which::All)?;
        Ok(())
    }

    /// Adds one case that stands for those that the suite will have once the tests that it waits
    /// for have run. False if the selection rules that out.
    pub fn add_stand_in(&mut self, id: SuiteId) -> Result<bool> {
        let suite = &self.bundle.suites[id];
        if !self.selector.admits_keyword("", &suite.name) {
            return Ok(false);
        }
        let traits = Traits {
            suite: id,
            labels: suite.labels.clone(),
            timeout: DEFAULT_TIMEOUT,
            disabled: None,
        };
        let traits = self.cases.traits.insert_full(traits).0 as u32;
        let tags = TagSetId::at(self.cases.plan.tag_sets.len());
        self.cases.plan.tag_sets.push(Vec::new());
        self.cases
            .push(&suite.name, id, traits, tags, CaseFlags::default())?;
        self.with_cases.insert(id);
        self.notes.push(format!(
            "{} shows its cases only after the tests that it waits for",
            suite.name
        ));
        Ok(true)
    }

    /// Returns, for each of the suite's entries, whether it covers any case.
    fn add(&mut self, id: SuiteId, listing: &Listing, which: Which) -> Result<Vec<bool>> {
        let suite = &self.bundle.suites[id];
        let entries = entries_of(suite);
        let coverage = framework::of(suite).coverage(entries);
        let first_tags = self.push_tag_sets(listing);
        let cases_before = self.cases.plan.cases.len();

        let mut is_used = vec![false; entries.len()];
        let mut treatments = HashMap::<Class, Option<Treatment>>::default();
        let mut class = Class::default();
        for case in listing.iter() {
            let tags = &listing.tag_sets[case.tags as usize];
            class.entries.clear();
            coverage.find(
                case.flags.own_name(case.name),
                tags,
                case.flags,
                &mut class.entries,
            );
            class.tags = case.tags;
            class.is_disabled = case.flags.contains(CaseFlags::DISABLED);
            if !treatments.contains_key(&class) {
                for &entry in &class.entries {
                    is_used[entry] = true;
                }
                treatments.insert(class.clone(), self.treatment_of(id, &class, tags, which));
            }
            let Some(treatment) = &treatments[&class] else {
                continue;
            };
            self.push_if_admitted(id, treatment, case, first_tags, which)?;
        }
        if self.cases.plan.cases.len() > cases_before {
            self.with_cases.insert(id);
        }
        Ok(is_used)
    }

    /// Returns the position of the first.
    fn push_tag_sets(&mut self, listing: &Listing) -> u32 {
        let first = self.cases.plan.tag_sets.len() as u32;
        for tags in &listing.tag_sets {
            let concealed = tags
                .iter()
                .map(|tag| self.secrets.conceal(tag).into_owned());
            self.cases.plan.tag_sets.push(concealed.collect());
        }
        first
    }

    fn push_if_admitted(
        &mut self,
        suite: SuiteId,
        treatment: &Treatment,
        case: Listed,
        first_tags: u32,
        which: Which,
    ) -> Result<()> {
        let name = self.secrets.conceal(case.name);
        if which == Which::Selected && !self.admits(suite, treatment, &name) {
            return Ok(());
        }
        let flags = case
            .flags
            .with(CaseFlags::CONCEALED, matches!(name, Cow::Owned(_)))
            .with(CaseFlags::OWN_PROCESS, treatment.has_own_process);
        self.cases.push(
            &name,
            suite,
            treatment.traits,
            TagSetId(first_tags + case.tags),
            flags,
        )
    }

    /// Adds cases that `entry` covers, whatever its filter says.
    fn add_under(
        &mut self,
        id: SuiteId,
        entry: usize,
        listing: &Listing,
        which: Which,
    ) -> Result<()> {
        let class = Class {
            entries: vec![entry],
            ..Class::default()
        };
        let Some(mut treatment) = self.treatment_of(id, &class, &[], Which::All) else {
            return Ok(());
        };
        treatment.has_own_process = false;
        let first_tags = self.push_tag_sets(listing);
        for case in listing.iter() {
            self.push_if_admitted(id, &treatment, case, first_tags, which)?;
        }
        Ok(())
    }

    /// Adds the cases that ran inside an entry. A command is selected as a whole.
    pub fn add_found(&mut self, id: SuiteId, entry: Option<&Entry>, found: &Listing) -> Result<()> {
        let suite = &self.bundle.suites[id];
        let at = entry.and_then(|entry| suite.entries.element_offset(entry));
        let which = if suite.is_command() {
            Which::All
        } else {
            Which::Selected
        };
        self.add_under(id, at.unwrap_or(0), found, which)
    }

    /// Adds a case for each selected entry of a suite that cannot be listed. False if CTest would
    /// have had to list it too.
    pub fn add_entries_whole(&mut self, id: SuiteId) -> Result<bool> {
        let suite = &self.bundle.suites[id];
        if entries_of(suite)
            .iter()
            .any(|entry| entry.name.is_empty() || entry.is_per_case)
        {
            return Ok(false);
        }
        let cases_before = self.cases.plan.cases.len();
        for (at, entry) in suite.entries.iter().enumerate() {
            if self.selector.admits_entry(suite, entry, &[]) {
                let mut listing = Listing::default();
                listing.push(&whole::name_of(suite, entry), Vec::new(), CaseFlags::WHOLE);
                self.add_under(id, at, &listing, Which::Selected)?;
            }
        }
        if self.cases.plan.cases.len() > cases_before {
            self.with_cases.insert(id);
        }
        Ok(true)
    }

    fn admits(&self, suite: SuiteId, treatment: &Treatment, name: &str) -> bool {
        (!treatment.is_unnamed || self.selector.admits_name(name))
            && self
                .selector
                .admits_case_of(&self.bundle.suites[suite], name)
            && self.selector.admits_keyword(&treatment.keyword_text, name)
    }

    fn treatment_of(
        &mut self,
        id: SuiteId,
        class: &Class,
        tags: &[String],
        which: Which,
    ) -> Option<Treatment> {
        let suite = &self.bundle.suites[id];
        let entries = entries_of(suite);
        let mut selected: Vec<&Entry> = class.entries.iter().map(|&at| &entries[at]).collect();
        if which == Which::Selected {
            selected.retain(|entry| self.selector.admits_entry(suite, entry, tags));
        }
        if selected.is_empty() {
            return None;
        }

        let of_entries = selected.iter().flat_map(|entry| &entry.labels);
        let mut labels: Vec<String> = suite
            .labels
            .iter()
            .chain(of_entries)
            .chain(tags)
            .cloned()
            .collect();
        labels.sort();
        labels.dedup();
        let mut keyword_text = String::new();
        for text in [&suite.name]
            .into_iter()
            .chain(&labels)
            .chain(selected.iter().map(|entry| &entry.name))
        {
            keyword_text += &text.to_lowercase();
            keyword_text.push('\n');
        }
        let disabled = if selected.iter().all(|entry| entry.disabled) {
            Some("its entry is DISABLED")
        } else if class.is_disabled {
            framework::of(suite).why_disabled(suite)
        } else {
            None
        };
        let traits = Traits {
            suite: id,
            labels,
            timeout: self.timeout_of(suite, &selected),
            disabled,
        };
        Some(Treatment {
            traits: self.cases.traits.insert_full(traits).0 as u32,
            keyword_text,
            is_unnamed: selected.iter().all(|entry| entry.name.is_empty()),
            has_own_process: selected.iter().all(|entry| {
                entry.is_per_case || framework::of(suite).names_one_case(&entry.filter)
            }),
        })
    }

    fn timeout_of(&self, suite: &Suite, entries: &[&Entry]) -> Duration {
        match (
            entries.iter().filter_map(|entry| entry.timeout).max(),
            self.options.timeout,
        ) {
            // An entry's limit is for a whole binary, so the user's limit on one case may be
            // tighter.
            (Some(of_entry), Some(given)) if !suite.is_command() => of_entry.min(given),
            (Some(of_entry), _) => of_entry,
            (None, given) => suite.timeout.or(given).unwrap_or(DEFAULT_TIMEOUT),
        }
    }

    /// Notes the selected entries that cover no case. If that is all of them, it returns a
    /// complaint instead.
    fn check_entries(&mut self, suite: &Suite, is_used: &[bool]) -> Option<String> {
        let mut empty = Vec::new();
        let mut any_used = false;
        for (entry, &is_used) in entries_of(suite).iter().zip(is_used) {
            if entry.disabled || entry.is_per_case || !self.selector.admits_entry(suite, entry, &[])
            {
                continue;
            }
            if is_used {
                any_used = true;
            } else {
                empty.push(&entry.name);
            }
        }
        let first = empty.first()?;
        if any_used {
            self.notes.push(format!(
                "{} entries of {} match no case, such as {first}",
                empty.len(),
                suite.name
            ));
            None
        } else if first.is_empty() {
            Some("its filter matches none of its cases".into())
        } else {
            Some(format!("its filter matches none of its cases, in {first}"))
        }
    }
}
