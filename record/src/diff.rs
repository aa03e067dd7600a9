//! What differs between two bundles, or between two runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use foldhash::HashMap;
use rockrun_bundler::{Bundle, Suite};
use rockrun_policy_rules::Rule;
use rockrun_policy_sdk::wire;
use rockrun_registry::{Fetcher, Tree};

use crate::{Case, Result, Status, host::Difference, record::Record};

/// A case has slowed down if it takes this many times as long, and this much longer.
const SLOWER: (f64, Duration) = (1.5, Duration::from_millis(100));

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
    pub suites: Vec<(Sign, String)>,
    pub policy: Vec<(Sign, String)>,
}

pub struct RunDiff<'a> {
    pub new_failures: Vec<Case<'a>>,
    pub fixes: Vec<Case<'a>>,
    /// Each with the time that it took before, the largest loss first.
    pub slowdowns: Vec<(Case<'a>, Duration)>,
    /// Cases that ran before, and are now skipped, excluded or not run.
    pub dropped: Vec<Case<'a>>,
    pub added: usize,
    pub removed: usize,
    pub host: Vec<Difference>,
}

/// All of a bundle's artifacts, laid over one another.
pub fn whole_tree(fetcher: &Fetcher, bundle: &Bundle) -> Result<Tree> {
    let trees = bundle.artifacts.iter().map(|artifact| fetcher.get(artifact.tree)).collect::<Result<Vec<Tree>, _>>()?;
    Ok(Tree::merge(&trees)?)
}

/// A built-in policy's rules; none for another module.
pub fn rules_of(bundle: &Bundle) -> Vec<Rule> {
    wire::decode(&bundle.policy.settings).ok().filter(|_| bundle.policy.built_in).unwrap_or_default()
}

fn sign<T: PartialEq>(before: Option<T>, after: Option<T>) -> Option<Sign> {
    match (before, after) {
        (before, after) if before == after => None,
        (None, _) => Some(Sign::Added),
        (_, None) => Some(Sign::Removed),
        _ => Some(Sign::Changed),
    }
}

fn changes<T: PartialEq>([before, after]: [BTreeMap<String, T>; 2]) -> Vec<(Sign, String)> {
    let names: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    names.into_iter().filter_map(|name| Some((sign(before.get(name), after.get(name))?, name.clone()))).collect()
}

impl BundleDiff {
    pub fn new(fetcher: &Fetcher, before: &Bundle, after: &Bundle) -> Result<Self> {
        let base = |bundle: &Bundle| {
            Result::<Tree>::Ok(bundle.base.tree().map(|tree| fetcher.get(tree)).transpose()?.unwrap_or_default())
        };
        let mut diff = Self::default();
        for (lead, old, new) in
            [("", whole_tree(fetcher, before)?, whole_tree(fetcher, after)?), ("/", base(before)?, base(after)?)]
        {
            diff.files.extend(
                old.diff(&new)
                    .into_iter()
                    .filter_map(|change| Some((sign(change.before, change.after)?, format!("{lead}{}", change.path)))),
            );
        }
        // CMake's own bookkeeping changes with everything else, and says least.
        diff.files.sort_by_key(|(_, path)| path.contains("CMakeFiles/"));
        diff.suites = changes([before, after].map(|bundle| {
            let mut by_name = BTreeMap::<String, Vec<&Suite>>::new();
            bundle.suites.iter().for_each(|suite| by_name.entry(suite.name.clone()).or_default().push(suite));
            by_name
        }));
        diff.policy = changes([before, after].map(|bundle| {
            let variables =
                bundle.variables.iter().map(|(name, value)| (format!("variable {name}"), value.clone().into_bytes()));
            let mut parts: BTreeMap<String, Vec<u8>> =
                variables.chain([("module".into(), bundle.policy.module.0.into())]).collect();
            parts.extend((!bundle.policy.built_in).then(|| ("settings".into(), bundle.policy.settings.to_vec())));
            for mut rule in rules_of(bundle) {
                // A rule that only moved to another line is the same rule.
                rule.rulings.iter_mut().for_each(|ruling| ruling.source.clear());
                let reason = rule.rulings.first().map_or("", |ruling| &ruling.reason);
                parts.entry(format!("rule \"{reason}\"")).or_default().extend(wire::encode(&rule));
            }
            parts
        }));
        Ok(diff)
    }
}

impl<'a> RunDiff<'a> {
    pub fn new(before: &Record, after: &'a Record) -> Self {
        let mut earlier: HashMap<(&str, &str), (Status, Duration, bool)> =
            HashMap::with_capacity_and_hasher(before.plan.cases.len(), Default::default());
        let time = Case::deciding_time;
        // The first case of a process pays for starting the GPU runtime.
        let came_first = |case: &Case| case.deciding_attempt().is_some_and(|attempt| attempt.order == 0);
        for case in before.cases() {
            // Imported suites may share a name, and their cases too; the worst stands for all.
            let known = earlier.entry((case.suite, case.name)).or_insert((case.status, time(&case), came_first(&case)));
            known.0 = known.0.min(case.status);
        }
        let host = before.header().host.differences(&after.header().host);
        let mut diff = Self {
            new_failures: vec![],
            fixes: vec![],
            slowdowns: vec![],
            dropped: vec![],
            added: 0,
            removed: 0,
            host,
        };
        let (idle, mut matched) = (|status| matches!(status, Status::Skipped | Status::Excluded | Status::NotRun), 0);
        for case in after.cases() {
            let was = earlier.get(&(case.suite, case.name)).copied();
            *if was.is_some() { &mut matched } else { &mut diff.added } += 1;
            match (was, case.status) {
                (Some((status, ..)), Status::UnexpectedPass) if status < Status::UnexpectedPass => {
                    diff.fixes.push(case)
                }
                (was, now) if now.is_failure() && was.is_none_or(|(status, ..)| !status.is_failure()) => {
                    diff.new_failures.push(case)
                }
                (Some((status, ..)), Status::Passed) if status.is_failure() || status == Status::KnownFailure => {
                    diff.fixes.push(case)
                }
                (Some((Status::Passed, took, is_first)), Status::Passed)
                    if time(&case) > took.mul_f64(SLOWER.0).max(took + SLOWER.1)
                        && (is_first || !came_first(&case)) =>
                {
                    diff.slowdowns.push((case, took))
                }
                (Some((status, ..)), now) if idle(now) && !idle(status) => diff.dropped.push(case),
                _ => {}
            }
        }
        diff.removed = earlier.len().saturating_sub(matched);
        diff.slowdowns.sort_by_key(|(case, took)| std::cmp::Reverse(time(case) - *took));
        diff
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
