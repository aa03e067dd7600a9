//! The options that choose cases.

use std::{collections::BTreeSet, fmt, sync::LazyLock};

use foldhash::HashMap;
use regex::bytes::Regex;
use rockrun_bundler::{Bundle, Entry, Suite, SuiteId, cmake_regex};
use rockrun_framework as framework;
use rockrun_framework::Listing;
use rockrun_policy::sdk::glob_matches;
use rockrun_record::{Expression, shell_word, some_of};

use super::{
    Failures,
    tier::{Labels, Tier},
};
use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub keyword: Option<Expression>,
    /// Globs on suites' names.
    pub suites: Vec<String>,
    /// As in CTest, an entry is selected only if each of these expressions matches a label.
    pub labels: Vec<String>,
    /// As in CTest, an entry is left out only if each of these expressions matches a label.
    pub exclude_labels: Vec<String>,
    /// Expressions on an entry's name, or on the case's where there is no entry.
    pub names: Option<String>,
    pub exclude_names: Option<String>,
    pub tier: Option<String>,
    /// Run what the policy skips, and disabled cases.
    pub run_excluded: bool,
    pub failed: Option<Failures>,
}

/// A selection, applied to one bundle on one architecture.
pub(crate) struct Selector<'a> {
    selection: &'a Selection,
    labels: Vec<Regex>,
    exclude_labels: Vec<Regex>,
    names: Option<Regex>,
    exclude_names: Option<Regex>,
    arch: Option<String>,
    tier: Option<Tier<'a>>,
    /// The sets of tags that the cases of each listed suite have.
    tag_sets: HashMap<SuiteId, Vec<Vec<String>>>,
}

/// A suite with no entries is treated as having one that covers it all.
pub(super) fn entries_of(suite: &Suite) -> &[Entry] {
    static WHOLE: LazyLock<[Entry; 1]> = LazyLock::new(Default::default);
    if suite.entries.is_empty() {
        &*WHOLE
    } else {
        &suite.entries
    }
}

/// The labels by which an entry is selected, for a case that has these tags.
fn entry_labels<'l>(
    suite: &'l Suite,
    entry: &'l Entry,
    tags: &'l [String],
) -> impl Iterator<Item = &'l String> + Clone {
    let tags = if entry.has_tags_as_labels() {
        tags
    } else {
        &[]
    };
    suite.labels.iter().chain(&entry.labels).chain(tags)
}

impl<'a> Selector<'a> {
    pub fn new(selection: &'a Selection, bundle: &'a Bundle, arch: Option<&str>) -> Result<Self> {
        let compile = |expression: &String| cmake_regex(expression).map_err(Error::input);
        let tier = match &selection.tier {
            Some(name) => Tier::find(name, arch, &Labels::of(bundle)),
            None => None,
        };
        Ok(Self {
            selection,
            labels: selection
                .labels
                .iter()
                .map(compile)
                .collect::<Result<_>>()?,
            exclude_labels: selection
                .exclude_labels
                .iter()
                .map(compile)
                .collect::<Result<_>>()?,
            names: selection.names.as_ref().map(compile).transpose()?,
            exclude_names: selection.exclude_names.as_ref().map(compile).transpose()?,
            arch: arch.map(str::to_owned),
            tier,
            tag_sets: HashMap::default(),
        })
    }

    /// Takes in the tags that listing has found. Those that ctest would make labels of may be the
    /// only ones that name a tier.
    pub fn learn_tags<'l>(
        &mut self,
        bundle: &'a Bundle,
        listed: impl IntoIterator<Item = (SuiteId, &'l Listing)>,
    ) {
        let Some(name) = &self.selection.tier else {
            return;
        };
        let mut labels = Labels::of(bundle);
        for (id, listing) in listed {
            let suite = &bundle.suites[id];
            let asks_for_labels = |entry: &Entry| entry.tags_as_labels == Some(true);
            if suite.entries.iter().any(asks_for_labels) {
                labels.add(suite, listing.tag_sets.iter().flatten());
            }
            self.tag_sets
                .insert(id, listing.tag_sets.iter().cloned().collect());
        }
        self.tier = Tier::find(name, self.arch.as_deref(), &labels);
    }

    /// The suites of which a case may be selected, as far as can be told without listing them.
    pub fn candidates(&self, bundle: &Bundle) -> Vec<SuiteId> {
        SuiteId::all(bundle.suites.len())
            .filter(|&id| self.may_select(&bundle.suites[id]))
            .collect()
    }

    pub fn may_select(&self, suite: &Suite) -> bool {
        // Tags are not known until the suite has been listed.
        let has_tags = framework::of(suite).has_tags();
        self.admits_suite(suite)
            && entries_of(suite).iter().any(|entry| {
                (has_tags && entry.has_tags_as_labels()) || self.admits_entry(suite, entry, &[])
            })
    }

    fn admits_suite(&self, suite: &Suite) -> bool {
        let globs = &self.selection.suites;
        let failed = self.selection.failed.as_ref();
        if suite.is_standby
            || failed.is_some_and(|failed| !failed.has_suite(&suite.name))
            || !(globs.is_empty() || globs.iter().any(|glob| glob_matches(glob, &suite.name)))
        {
            return false;
        }
        if let Some(keyword) = &self.selection.keyword {
            let known: Vec<String> = [&suite.name]
                .into_iter()
                .chain(&suite.labels)
                .map(|text| text.to_lowercase())
                .collect();
            if !keyword.may_match(&known.iter().map(String::as_str).collect::<Vec<_>>()) {
                return false;
            }
        }
        true
    }

    /// Judges an entry by its name and labels, for a case that has these tags.
    pub fn admits_entry(&self, suite: &Suite, entry: &Entry, tags: &[String]) -> bool {
        let labels = entry_labels(suite, entry, tags);
        let is_in_tier = |tier: &Tier| tier.admits(suite, labels.clone());
        self.admits_apart_from_tier(entry, labels.clone())
            && self.tier.as_ref().is_none_or(is_in_tier)
    }

    fn admits_apart_from_tier<'l>(
        &self,
        entry: &Entry,
        labels: impl Iterator<Item = &'l String> + Clone,
    ) -> bool {
        let found = |regex: &Regex| labels.clone().any(|label| regex.is_match(label.as_bytes()));
        self.labels.iter().all(found)
            && (self.exclude_labels.is_empty() || !self.exclude_labels.iter().all(found))
            && (entry.name.is_empty() || self.admits_name(&entry.name))
    }

    /// Names the components that the other options select from, and the tier leaves out wholly.
    pub fn note_on_tier(&self, bundle: &Bundle) -> Option<String> {
        let tier = self.tier.as_ref()?;
        let no_tags = [Vec::new()];
        let mut wanted = BTreeSet::new();
        let mut in_tier = BTreeSet::new();
        for (id, suite) in SuiteId::enumerate(&bundle.suites) {
            if !self.admits_suite(suite) {
                continue;
            }
            for entry in entries_of(suite) {
                let tag_sets = match self.tag_sets.get(&id) {
                    Some(sets) if entry.has_tags_as_labels() && !sets.is_empty() => &sets[..],
                    _ => &no_tags,
                };
                for tags in tag_sets {
                    let labels = entry_labels(suite, entry, tags);
                    if !self.admits_apart_from_tier(entry, labels.clone()) {
                        continue;
                    }
                    wanted.insert(suite.component_name());
                    if tier.admits(suite, labels) {
                        in_tier.insert(suite.component_name());
                    }
                }
            }
        }
        let left_out = Vec::from_iter(wanted.difference(&in_tier).copied());
        if left_out.is_empty() {
            return None;
        }
        Some(format!(
            "--tier {} selects nothing from these components: {}",
            tier.name,
            left_out.join(", ")
        ))
    }

    /// Which option is most likely to blame for an empty plan, and what it could have been.
    pub fn advice(&self, bundle: &Bundle) -> String {
        let suites = || bundle.suites.iter().filter(|suite| !suite.is_standby);
        let names: BTreeSet<&String> = suites().map(|suite| &suite.name).collect();
        let labels: BTreeSet<&String> = suites().flat_map(Suite::all_labels).collect();
        let is_unmet = |regex: &Regex| labels.iter().all(|label| !regex.is_match(label.as_bytes()));
        let globs = &self.selection.suites;
        if let Some(failed) = &self.selection.failed
            && failed.is_empty()
        {
            format!("nothing failed in the run {}", failed.run.short())
        } else if let Some(failed) = &self.selection.failed
            && !names.iter().any(|name| failed.has_suite(name))
        {
            format!(
                "this bundle has none of the suites that failed ({}), but {}; \
                 if a rockrun.toml names them, run its folder",
                some_of(&failed.suites()),
                some_of(&Vec::from_iter(names))
            )
        } else if !globs.is_empty()
            && names
                .iter()
                .all(|name| globs.iter().all(|glob| !glob_matches(glob, name)))
        {
            format!(
                "no suite matches --suite; there are: {}",
                some_of(&Vec::from_iter(names))
            )
        } else if let Some(tier) = &self.tier
            && !tier.is_label
        {
            format!(
                "there is no tier `{}`; there are: {}",
                tier.name,
                some_of(&tier.standard_tiers)
            )
        } else if !labels.is_empty() && self.labels.iter().any(is_unmet) {
            format!(
                "no label matches -L; there are: {}",
                some_of(&Vec::from_iter(labels))
            )
        } else {
            "no case is selected; `rockrun list REF` shows them all".into()
        }
    }

    pub fn admits_case_of(&self, suite: &Suite, name: &str) -> bool {
        let failed = self.selection.failed.as_ref();
        failed.is_none_or(|failed| failed.has_case(&suite.name, name))
    }

    pub fn admits_name(&self, name: &str) -> bool {
        self.names
            .as_ref()
            .is_none_or(|regex| regex.is_match(name.as_bytes()))
            && !self
                .exclude_names
                .as_ref()
                .is_some_and(|regex| regex.is_match(name.as_bytes()))
    }

    /// `suite_text` is the suite's name and the labels, in lower case, a line each.
    pub fn admits_keyword(&self, suite_text: &str, name: &str) -> bool {
        self.selection
            .keyword
            .as_ref()
            .is_none_or(|keyword| keyword.matches(&[suite_text, &name.to_lowercase()]))
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keyword = self
            .keyword
            .as_ref()
            .map(ToString::to_string)
            .filter(|text| !text.is_empty());
        let options: [(&str, &[String]); 7] = [
            ("-k", keyword.as_slice()),
            ("--suite", &self.suites),
            ("-L", &self.labels),
            ("--label-exclude", &self.exclude_labels),
            ("-R", self.names.as_slice()),
            ("-E", self.exclude_names.as_slice()),
            ("--tier", self.tier.as_slice()),
        ];
        let mut words = Vec::new();
        for (flag, values) in options {
            for value in values {
                words.push(format!("{flag} {}", shell_word(value)));
            }
        }
        if let Some(failed) = &self.failed {
            words.push(format!("--failed {}", failed.run));
        }
        if self.run_excluded {
            words.push("--run-excluded".into());
        }
        f.write_str(&words.join(" "))
    }
}
