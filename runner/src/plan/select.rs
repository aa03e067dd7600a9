//! The options that choose cases.

use std::{collections::BTreeSet, fmt, sync::LazyLock};

use foldhash::{HashMap, HashSet};
use regex::bytes::Regex;
use rockrun_bundler::{
    Bundle, Entry, Suite, SuiteId, TIERS, arch::ever_wider_families, cmake_regex,
};
use rockrun_framework as framework;
use rockrun_policy::sdk::glob_matches;
use rockrun_record::{Expression, shell_word, some_of};

use crate::{Error, Result};

/// Labels of this form mark the entry that stands in for another on some GPUs.
const GPU_LABEL: &str = "ex_gpu_";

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
}

/// A selection, applied to one bundle on one architecture.
pub(crate) struct Selector<'a> {
    selection: &'a Selection,
    labels: Vec<Regex>,
    exclude_labels: Vec<Regex>,
    names: Option<Regex>,
    exclude_names: Option<Regex>,
    /// The tier, if the bundle's labels have tiers at all. Otherwise it only informs the policy.
    tier: Option<&'a str>,
    /// For each component, the GPU label that fits best.
    gpu_labels: HashMap<&'a str, String>,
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

pub(super) fn labels_of(suite: &Suite) -> impl Iterator<Item = &String> {
    suite
        .labels
        .iter()
        .chain(suite.entries.iter().flat_map(|entry| &entry.labels))
}

/// The tiers that a bundle's labels name.
pub(super) fn tiers(bundle: &Bundle) -> Vec<&'static str> {
    let labels: HashSet<&str> = bundle
        .suites
        .iter()
        .flat_map(labels_of)
        .map(String::as_str)
        .collect();
    TIERS
        .into_iter()
        .filter(|tier| labels.contains(tier))
        .collect()
}

/// The architectures for which a bundle has entries of their own.
pub(super) fn labelled_architectures(bundle: &Bundle) -> impl Iterator<Item = &str> {
    bundle
        .suites
        .iter()
        .flat_map(labels_of)
        .filter_map(|label| label.strip_prefix(GPU_LABEL))
}

/// For each component, the narrowest of its GPU labels that covers `arch`.
fn best_gpu_labels<'a>(bundle: &'a Bundle, arch: &str) -> HashMap<&'a str, String> {
    let mut best = HashMap::default();
    for family in ever_wider_families(arch) {
        let label = format!("{GPU_LABEL}{family}");
        for suite in &bundle.suites {
            if labels_of(suite).any(|own| *own == label) {
                best.entry(suite.component.as_str())
                    .or_insert_with(|| label.clone());
            }
        }
    }
    best
}

impl<'a> Selector<'a> {
    pub fn new(selection: &'a Selection, bundle: &'a Bundle, arch: Option<&str>) -> Result<Self> {
        let compile = |expression: &String| cmake_regex(expression).map_err(Error::input);
        let is_label = |tier: &str| {
            bundle
                .suites
                .iter()
                .flat_map(labels_of)
                .any(|label| label == tier)
        };
        let tier = selection
            .tier
            .as_deref()
            .filter(|tier| is_label(tier) || !tiers(bundle).is_empty());
        let gpu_labels = match arch {
            Some(arch) if tier.is_some() => best_gpu_labels(bundle, arch),
            _ => HashMap::default(),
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
            tier,
            gpu_labels,
        })
    }

    /// The suites of which a case may be selected, as far as can be told without listing them.
    pub fn candidates(&self, bundle: &Bundle) -> Vec<SuiteId> {
        SuiteId::all(bundle.suites.len())
            .filter(|&id| self.may_select(&bundle.suites[id]))
            .collect()
    }

    fn may_select(&self, suite: &Suite) -> bool {
        let globs = &self.selection.suites;
        if suite.is_standby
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
        // An entry of CTest's is judged by its own labels alone, and any other also by tags that
        // are not known yet.
        let has_tags = framework::of(suite).has_tags();
        entries_of(suite).iter().any(|entry| {
            (has_tags && entry.name.is_empty()) || self.admits_entry(suite, entry, &[])
        })
    }

    /// Judges an entry by its name and labels. Where it has no name, the case's tags count as
    /// labels.
    pub fn admits_entry(&self, suite: &Suite, entry: &Entry, tags: &[String]) -> bool {
        let tags = if entry.name.is_empty() { tags } else { &[] };
        let labels = || suite.labels.iter().chain(&entry.labels).chain(tags);
        let found = |regex: &Regex| labels().any(|label| regex.is_match(label.as_bytes()));
        let in_tier = |tier: &str| {
            let excludes = |label: &String| {
                ["_exclude", "_therock_ci_exclude"]
                    .iter()
                    .any(|suffix| label.contains(&format!("{tier}{suffix}")))
            };
            let fits_gpu = match self.gpu_labels.get(suite.component.as_str()) {
                Some(wanted) => labels().any(|label| label == wanted),
                None => !labels().any(|label| label.contains("ex_gpu")),
            };
            labels().any(|label| label == tier) && !labels().any(excludes) && fits_gpu
        };
        self.labels.iter().all(found)
            && (self.exclude_labels.is_empty() || !self.exclude_labels.iter().all(found))
            && self.tier.is_none_or(in_tier)
            && (entry.name.is_empty() || self.admits_name(&entry.name))
    }

    /// Which option is most likely to blame for an empty plan, and what it could have been.
    pub fn advice(&self, bundle: &Bundle) -> String {
        let suites = || bundle.suites.iter().filter(|suite| !suite.is_standby);
        let names: BTreeSet<&String> = suites().map(|suite| &suite.name).collect();
        let labels: BTreeSet<&String> = suites().flat_map(labels_of).collect();
        let is_unmet = |regex: &Regex| labels.iter().all(|label| !regex.is_match(label.as_bytes()));
        let globs = &self.selection.suites;
        if !globs.is_empty()
            && names
                .iter()
                .all(|name| globs.iter().all(|glob| !glob_matches(glob, name)))
        {
            format!(
                "no suite matches --suite; there are: {}",
                some_of(&Vec::from_iter(names))
            )
        } else if let Some(tier) = self.tier
            && labels.iter().all(|label| *label != tier)
        {
            format!(
                "there is no tier `{tier}`; there are: {}",
                some_of(&tiers(bundle))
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
        if self.run_excluded {
            words.push("--run-excluded".into());
        }
        f.write_str(&words.join(" "))
    }
}
