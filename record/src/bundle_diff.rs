//! What differs between two bundles.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use rockrun_bundler::{Bundle, Suite};
use rockrun_policy_rules::Rule;
use rockrun_policy_sdk::wire;
use rockrun_registry::{Digest, Fetcher, Tree};
use rockrun_sandbox::{Place, Usage};

use crate::{Case, ProcessId, Record, Result, Seen};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Added,
    Removed,
    Changed,
}

#[derive(Debug, Default)]
pub struct BundleDiff {
    /// Paths in the tree, and absolute paths in the base.
    pub files: Vec<(Sign, String)>,
    /// The files that [`for_failures`](Self::for_failures) has taken from those.
    pub seen_files: Vec<(Sign, String)>,
    pub suites: Vec<(Sign, String)>,
    pub policy: Vec<(Sign, String)>,
}

/// All of a bundle's artifacts, laid over one another.
pub fn whole_tree(fetcher: &Fetcher, bundle: &Bundle) -> Result<Tree> {
    let trees = bundle
        .artifacts
        .iter()
        .map(|artifact| fetcher.get(artifact.tree))
        .collect::<Result<Vec<Tree>, _>>()?;
    Ok(Tree::merge(&trees)?)
}

/// A built-in policy's rules; none for another module.
pub fn rules_of(bundle: &Bundle) -> Vec<Rule> {
    if !bundle.policy.built_in {
        return Vec::new();
    }
    wire::decode(&bundle.policy.settings).unwrap_or_default()
}

fn sign<T: PartialEq>(before: Option<T>, after: Option<T>) -> Option<Sign> {
    match (before, after) {
        (before, after) if before == after => None,
        (None, _) => Some(Sign::Added),
        (_, None) => Some(Sign::Removed),
        _ => Some(Sign::Changed),
    }
}

fn changes<T: PartialEq>(
    before: &BTreeMap<String, T>,
    after: &BTreeMap<String, T>,
) -> Vec<(Sign, String)> {
    let names: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    let mut changes = Vec::new();
    for name in names {
        if let Some(sign) = sign(before.get(name), after.get(name)) {
            changes.push((sign, name.clone()));
        }
    }
    changes
}

fn changed_files(before: &Tree, after: &Tree, prefix: &str) -> Vec<(Sign, String)> {
    let mut files = Vec::new();
    for change in before.diff(after) {
        if let Some(sign) = sign(change.before, change.after) {
            files.push((sign, format!("{prefix}{}", change.path)));
        }
    }
    files
}

fn base_tree(fetcher: &Fetcher, bundle: &Bundle) -> Result<Tree> {
    match bundle.base.tree() {
        Some(tree) => Ok(fetcher.get(tree)?),
        None => Ok(Tree::default()),
    }
}

fn suites_by_name(bundle: &Bundle) -> BTreeMap<String, Vec<&Suite>> {
    let mut by_name = BTreeMap::<String, Vec<&Suite>>::new();
    for suite in &bundle.suites {
        by_name.entry(suite.name.clone()).or_default().push(suite);
    }
    by_name
}

/// The encoding of each part of a bundle's policy, under the name that a diff shows for it.
fn policy_parts(bundle: &Bundle) -> BTreeMap<String, Vec<u8>> {
    let mut parts = BTreeMap::<String, Vec<u8>>::new();
    for (name, value) in &bundle.variables {
        parts.insert(format!("variable {name}"), value.clone().into_bytes());
    }
    parts.insert("module".into(), bundle.policy.module.0.into());
    if !bundle.policy.built_in {
        parts.insert("settings".into(), bundle.policy.settings.to_vec());
    }
    for mut rule in rules_of(bundle) {
        // A rule that only moved to another line is the same rule.
        for ruling in &mut rule.rulings {
            ruling.source.clear();
        }
        let reason = rule.rulings.first().map_or("", |ruling| &ruling.reason);
        parts
            .entry(format!("rule \"{reason}\""))
            .or_default()
            .extend(wire::encode(&rule));
    }
    parts
}

impl BundleDiff {
    /// What differs between an earlier bundle and that of `record`, with what `failures` read set
    /// apart.
    pub fn for_failures<'a>(
        fetcher: &Fetcher,
        earlier: Digest,
        record: &Record,
        failures: impl Iterator<Item = Case<'a>>,
    ) -> Result<Self> {
        let later = record.header().bundle;
        let mut diff = Self::new(fetcher, &fetcher.get(earlier)?, &fetcher.get(later)?)?;
        let of_cases = failures.filter_map(|case| Some(case.deciding_attempt()?.process));
        let of_errors = record.problems.iter().filter_map(|problem| problem.process);
        diff.set_apart_seen(fetcher, record, of_cases.chain(of_errors))?;
        Ok(diff)
    }

    /// Each list of changes, under its title. The first is of the files that failures read.
    pub fn sections(&self) -> [(&'static str, &[(Sign, String)]); 4] {
        let files = if self.seen_files.is_empty() {
            "files"
        } else {
            "other files"
        };
        [
            ("changed files that the failures read", &self.seen_files),
            (files, &self.files),
            ("suites", &self.suites),
            ("policy", &self.policy),
        ]
    }
    pub fn new(fetcher: &Fetcher, before: &Bundle, after: &Bundle) -> Result<Self> {
        let mut files = changed_files(
            &whole_tree(fetcher, before)?,
            &whole_tree(fetcher, after)?,
            "",
        );
        files.extend(changed_files(
            &base_tree(fetcher, before)?,
            &base_tree(fetcher, after)?,
            "/",
        ));
        // CMake's own bookkeeping goes last, since it changes with everything else.
        files.sort_by_key(|(_, path)| path.contains("CMakeFiles/"));
        Ok(Self {
            files,
            seen_files: Vec::new(),
            suites: changes(&suites_by_name(before), &suites_by_name(after)),
            policy: changes(&policy_parts(before), &policy_parts(after)),
        })
    }

    /// Sets apart the changes that these processes of `record` can have noticed.
    fn set_apart_seen(
        &mut self,
        fetcher: &Fetcher,
        record: &Record,
        processes: impl Iterator<Item = ProcessId>,
    ) -> Result<()> {
        let footprints = record.footprints(fetcher)?;
        let keys: BTreeSet<_> = processes
            .filter_map(|process| record.footprint_of(process))
            .collect();
        let mut usages = HashMap::<String, Usage>::default();
        for Seen { touch, .. } in keys.into_iter().flat_map(|key| footprints.seen_by(key)) {
            let path = match touch.place {
                Place::Tree => touch.path.to_string(),
                Place::Base => format!("/{}", touch.path),
                Place::Host => continue,
            };
            let usage = usages.entry(path).or_insert(touch.usage);
            *usage = touch.usage.max(*usage);
        }
        // What was opened goes before what was only looked up.
        self.seen_files = Vec::from_iter(
            self.files
                .extract_if(.., |(_, path)| usages.contains_key(path)),
        );
        self.seen_files
            .sort_by_key(|(_, path)| usages[path] == Usage::Lookup);
        Ok(())
    }
}

impl std::fmt::Display for Sign {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Added => "added",
            Self::Removed => "removed",
            Self::Changed => "changed",
        })
    }
}
