//! The filter that runs some cases and no others.
//!
//! gtest copies its filter twice for every case that it runs, and tries each wildcard pattern on
//! every case that it has. So a long list of names takes quadratic time, and is cut down to the
//! prefixes that cover it where that is cheaper.

use std::borrow::Cow;

use foldhash::HashSet;
use rayon::prelude::*;
use rockrun_policy::sdk::{GlobSet, glob_matches};

use super::names;
use crate::{
    Listing, Member,
    prefix::{branches, common_prefix_len},
};

/// The seconds that gtest spends on a byte of the filter, for each case that runs.
const COPY: f64 = 2e-10;

/// The seconds that gtest spends on a wildcard pattern, for each case that exists.
const MATCH: f64 = 1e-8;

/// Cases are simply named while copying their names takes fewer seconds than this.
const NEGLIGIBLE: f64 = 0.05;

/// A prefix that is longer than this is cut to what sets its cases apart from all others.
const LONG_PREFIX: usize = 256;

/// Prefixes are no longer than this, which bounds the recursion.
const DEPTH: usize = 200;

/// A listed case, and whether it is to run.
struct Choice<'a> {
    name: &'a str,
    is_wanted: bool,
}

#[derive(Default)]
struct Cover<'a> {
    prefixes: Vec<&'a str>,
    named: Vec<&'a str>,
    /// These lie under a prefix, but are not to run.
    holes: Vec<&'a str>,
}

struct Costs {
    byte: f64,
    prefix: f64,
}

impl Costs {
    fn of_names<'a>(&self, names: impl Iterator<Item = &'a str>) -> f64 {
        names.map(|name| name.len() + 1).sum::<usize>() as f64 * self.byte
    }
}

impl<'a> Cover<'a> {
    /// Covers sorted names that agree in their first `depth` bytes, and returns the cost.
    fn add(&mut self, cases: &[Choice<'a>], depth: usize, costs: &Costs) -> f64 {
        let wanted = || {
            cases
                .iter()
                .filter(|case| case.is_wanted)
                .map(|case| case.name)
        };
        let unwanted = || {
            cases
                .iter()
                .filter(|case| !case.is_wanted)
                .map(|case| case.name)
        };
        let cost_by_name = costs.of_names(wanted());
        let cost_of_holes = costs.of_names(unwanted());
        // A name that ends before its branch does is itself a prefix of the other branches.
        let is_prefix_of_others = cases[0].name.len() < depth;
        if cost_by_name <= costs.prefix || depth > DEPTH || is_prefix_of_others {
            self.named.extend(wanted());
            return cost_by_name;
        }
        let first = cases[0].name;
        let last = cases[cases.len() - 1].name;
        let distinct = first.ceil_char_boundary(depth);
        let depth = common_prefix_len(first.as_bytes(), last.as_bytes());
        let prefixes_before = self.prefixes.len();
        let named_before = self.named.len();
        let holes_before = self.holes.len();
        // Where every case is wanted, no split can beat one prefix.
        let cost_by_branch = if cost_of_holes > 0.0 {
            Some(self.add_branches(cases, depth, costs))
        } else {
            None
        };
        let cost_by_prefix = costs.prefix + cost_of_holes;
        let is_plain = |case: &Choice| matches!(names::pattern(case.name), Cow::Borrowed(_));
        if cost_by_branch.is_none_or(|cost| cost_by_prefix < cost) && cases.iter().all(is_plain) {
            self.prefixes.truncate(prefixes_before);
            self.named.truncate(named_before);
            self.holes.truncate(holes_before);
            let len = if depth > LONG_PREFIX { distinct } else { depth };
            self.prefixes.push(&first[..len]);
            self.holes.extend(unwanted());
            cost_by_prefix
        } else if let Some(cost) = cost_by_branch {
            cost
        } else {
            self.named.extend(wanted());
            cost_by_name
        }
    }

    /// Covers each branch after the first `depth` bytes by itself, and returns the cost.
    fn add_branches(&mut self, cases: &[Choice<'a>], depth: usize, costs: &Costs) -> f64 {
        let mut cost = 0.0;
        for branch in branches(cases, depth, |case| case.name.as_bytes()) {
            if branch.len() == cases.len() {
                // These names cannot be split any further.
                let wanted = || {
                    branch
                        .iter()
                        .filter(|case| case.is_wanted)
                        .map(|case| case.name)
                };
                self.named.extend(wanted());
                cost += costs.of_names(wanted());
            } else {
                cost += self.add(branch, depth + 1, costs);
            }
        }
        cost
    }

    fn of(own: &[&'a str], listed: &'a Listing) -> Self {
        // A prefix is safe only if all that lies under it is known.
        if is_cheap_to_name(own.iter().copied()) || listed.is_empty() {
            return Self {
                named: own.to_vec(),
                ..Self::default()
            };
        }
        let others = listed.iter().map(|case| Choice {
            name: case.flags.own_name(case.name),
            is_wanted: false,
        });
        let mut cases: Vec<Choice> = others
            .chain(own.iter().map(|&name| Choice {
                name,
                is_wanted: true,
            }))
            .collect();
        // Of two with the same name, the wanted one sorts first and so stays.
        cases.par_sort_by_key(|case| (case.name, !case.is_wanted));
        cases.dedup_by_key(|case| case.name);
        let mut cover = Self::default();
        cover.add(
            &cases,
            0,
            &Costs {
                byte: COPY * own.len() as f64,
                prefix: MATCH * cases.len() as f64,
            },
        );
        cover
    }
}

fn is_cheap_to_name<'a>(names: impl Iterator<Item = &'a str>) -> bool {
    let mut bytes = 0;
    names.zip(1..).all(|(name, count)| {
        bytes += name.len() + 1;
        bytes as f64 * f64::from(count) * COPY < NEGLIGIBLE
    })
}

/// Whether selecting some of these cases can take knowledge of the others.
pub(super) fn needs_listing(listed: &Listing) -> bool {
    let is_loose =
        |name| matches!(names::pattern(name), Cow::Owned(pattern) if pattern.contains(['*', '?']));
    !is_cheap_to_name(listed.iter().map(|case| case.name))
        || listed.iter().any(|case| is_loose(case.name))
}

pub(super) fn selecting<'a>(cases: &[Member<'a>], listed: &'a Listing) -> String {
    let own: Vec<&str> = cases
        .iter()
        .map(|case| case.flags.own_name(case.name))
        .collect();
    let Cover {
        prefixes,
        named,
        holes,
    } = Cover::of(&own, listed);
    let mut wanted: Vec<Cow<str>> = named.into_iter().map(names::pattern).collect();
    let mut unwanted: Vec<Cow<str>> = holes.into_iter().map(Cow::from).collect();
    // A name that needs wildcards may match others, which are then ruled out by name.
    let loose: Vec<_> = wanted
        .iter()
        .filter(|pattern| pattern.contains(['*', '?']))
        .cloned()
        .collect();
    if !loose.is_empty() {
        let own: HashSet<&str> = own.into_iter().collect();
        let loose = GlobSet::new(loose);
        let others = listed.iter().map(|case| case.flags.own_name(case.name));
        let also_matched = others
            .filter(|name| !own.contains(name) && !loose.matches(&names::example(name)).is_empty());
        let is_harmless = |pattern: &Cow<str>| {
            !own.iter()
                .any(|name| glob_matches(pattern, &names::example(name)))
        };
        unwanted.extend(also_matched.map(names::pattern).filter(is_harmless));
    }
    wanted.extend(
        prefixes
            .into_iter()
            .map(|prefix| format!("{prefix}*").into()),
    );
    if unwanted.is_empty() {
        wanted.join(":")
    } else {
        format!("{}-{}", wanted.join(":"), unwanted.join(":"))
    }
}

/// An entry's filter, with as many of these cases ruled out as fit in `max_len` bytes.
pub(super) fn without(filter: &str, cases: &[&str], max_len: usize) -> String {
    let mut narrowed = filter.to_owned();
    // Every pattern after a filter's first dash is negative.
    let mut separator = if filter.contains('-') { ':' } else { '-' };
    for name in cases {
        let pattern = names::pattern(name);
        if narrowed.len() + pattern.len() >= max_len {
            break;
        }
        narrowed.push(separator);
        narrowed += &pattern;
        separator = ':';
    }
    narrowed
}

/// The seconds that each of these cases adds to every other in its process.
pub(super) fn cost_per_pair(cases: &[Member], listed: &Listing) -> f64 {
    if is_cheap_to_name(cases.iter().map(|case| case.name)) {
        0.0
    } else {
        selecting(cases, listed).len() as f64 / cases.len() as f64 * COPY
    }
}

#[test]
fn a_filter_keeps_exactly_its_cases_and_is_short_where_they_lie_together() {
    use rockrun_record::CaseFlags;

    let mut listed = Listing::default();
    let name = |at: usize| {
        format!(
            "S{}.case{}{at}",
            at / 500,
            if at == 11_999 { "-" } else { "/" }
        )
    };
    for at in 0..12_000 {
        listed.push(&name(at), Vec::new(), CaseFlags::default());
    }
    for seed in 0..6 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let range = rng.usize(..2_000)..rng.usize(9_000..15_000);
        let holes = [0.0, 0.002, 0.5][seed as usize % 3];
        let chosen = listed
            .iter()
            .enumerate()
            .filter(|(at, _)| range.contains(at) && rng.f64() >= holes);
        let member = |name| Member {
            id: Default::default(),
            name,
            flags: CaseFlags::default(),
            timeout: Default::default(),
        };
        let cases: Vec<Member> = chosen.map(|(_, case)| member(case.name)).collect();
        let filter = selecting(&cases, &listed);
        let (wanted, unwanted) = filter.split_once('-').unwrap_or((&filter, ""));
        let [wanted, unwanted] =
            [wanted, unwanted].map(|patterns| GlobSet::new(patterns.split(':')));
        let kept = listed
            .iter()
            .map(|case| case.name)
            .filter(|name| !wanted.matches(name).is_empty() && unwanted.matches(name).is_empty());
        assert!(kept.eq(cases.iter().map(|case| case.name)), "seed {seed}");
        assert!(
            holes > 0.1 || filter.len() < 12_000,
            "seed {seed}: {} bytes",
            filter.len()
        );
    }
}

#[test]
fn long_names_are_selected_by_short_prefixes() {
    let mut listed = Listing::default();
    for at in 0..1_000 {
        listed.push(
            &format!("S.case{at}_{}", "x".repeat(10_000)),
            Vec::new(),
            Default::default(),
        );
    }
    listed.push(
        &format!("S.case1_{}", "x".repeat(9_000)),
        Vec::new(),
        Default::default(),
    );
    let member = |name| Member {
        id: Default::default(),
        name,
        flags: Default::default(),
        timeout: Default::default(),
    };
    let cases: Vec<Member> = listed
        .iter()
        .step_by(2)
        .map(|case| member(case.name))
        .collect();
    let filter = selecting(&cases, &listed);
    assert!(filter.len() < 30_000, "{} bytes", filter.len());
    let patterns = GlobSet::new(filter.split(':'));
    let kept = listed
        .iter()
        .map(|case| case.name)
        .filter(|name| !patterns.matches(name).is_empty());
    assert!(kept.eq(cases.iter().map(|case| case.name)));
}
