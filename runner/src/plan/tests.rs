//! Selection, order and shards, on listings that are made up.

use std::time::Duration;

use rockrun_bundler::{Base, Bundle, Entry, Filter, Kind, PolicyRef, Schedule, Suite, SuiteId};
use rockrun_framework::Listing;
use rockrun_policy::sdk::{self, Action};
use rockrun_record::{CaseFlags, Decision, Plan, Secrets};

use super::{
    PlanOptions, Selection,
    decide::decision_of,
    gather::{Gatherer, Undecided},
    select::Selector,
    shard,
};
use crate::order::Order;

fn bundle(suites: Vec<Suite>) -> Bundle {
    Bundle {
        name: "b".into(),
        machine: String::new(),
        variables: Default::default(),
        artifacts: Vec::new(),
        base: Base::Host,
        environment: Default::default(),
        omissions: None,
        aliases: Vec::new(),
        suites,
        policy: PolicyRef {
            module: Default::default(),
            settings: Default::default(),
            built_in: true,
        },
    }
}

fn entry(name: &str, filter: Filter, label: &str) -> Entry {
    Entry {
        name: name.into(),
        filter,
        labels: vec![label.into()],
        ..Entry::default()
    }
}

/// A name that ends in `.` is hidden, and has the tags `.` and `slow`.
fn listing<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> Listing {
    let mut listing = Listing::default();
    for name in names {
        match name.as_ref().strip_suffix('.') {
            Some(hidden) => {
                listing.push(hidden, vec![".".into(), "slow".into()], CaseFlags::HIDDEN)
            }
            None => listing.push(name.as_ref(), Vec::new(), CaseFlags::empty()),
        }
    }
    listing
}

/// Every suite lists the same cases. Also returns the complaints and the notes.
fn gather(bundle: &Bundle, options: &PlanOptions, listing: &Listing) -> (Undecided, Vec<String>) {
    let secrets = Secrets::default();
    let selector = Selector::new(options.selection, bundle, options.arch).unwrap();
    let candidates = selector.candidates(bundle);
    let mut gatherer = Gatherer::new(bundle, options, &selector, &secrets);
    let mut messages = Vec::new();
    for suite in candidates {
        messages.extend(
            gatherer
                .add_selected(suite, listing)
                .unwrap()
                .map(|unlisted| unlisted.message),
        );
    }
    let mut gathered = gatherer.finish().unwrap();
    gathered.cases.plan.suites = super::build::planned_suites(bundle, options);
    messages.extend(gathered.notes);
    (gathered.cases, messages)
}

fn names(plan: &Plan) -> Vec<&str> {
    plan.ids().map(|id| plan.name(id)).collect()
}

#[test]
fn entries_select_by_their_frameworks_own_filters() {
    let gtest = |filter: &str| (Kind::Gtest, Filter::Gtest(filter.into()));
    let catch2 = |specification: &str| (Kind::Catch2, Filter::Catch2(specification.into()));
    let table = [
        (gtest("A.*"), &["A.a", "A.b"][..]),
        (gtest("-A.b"), &["A.a", "B.a", "B.h"]),
        (gtest("*.a:A.?-B.*"), &["A.a", "A.b"]),
        (catch2("a.A"), &["A.a"]),
        (catch2("~A*"), &["B.a"]),
        (catch2("[slow],*.b"), &["A.b", "B.h"]),
        ((Kind::Catch2, Filter::All), &["A.a", "A.b", "B.a"]),
    ];
    for ((kind, filter), expected) in table {
        let bundle = bundle(vec![Suite {
            kind,
            entries: vec![entry("e", filter.clone(), "l")],
            ..Suite::default()
        }]);
        let (cases, _) = gather(
            &bundle,
            &PlanOptions::new(&Selection::default()),
            &listing(["A.a", "A.b", "B.a", "B.h."]),
        );
        assert_eq!(names(&cases.plan), expected, "{filter:?}");
    }
}

#[test]
fn a_case_runs_once_and_an_entry_that_matches_nothing_is_named() {
    let entries = [
        ("all", "A.*", "full"),
        ("one", "A.a", "quick"),
        ("stale", "Gone.*", "old"),
    ]
    .map(|(name, filter, label)| entry(name, Filter::Gtest(filter.into()), label));
    let bundle = bundle(vec![Suite {
        name: "s".into(),
        kind: Kind::Gtest,
        entries: entries.into(),
        ..Suite::default()
    }]);
    let with_label = |label: &str| {
        let selection = Selection {
            labels: vec![label.into()],
            ..Selection::default()
        };
        let (cases, messages) = gather(
            &bundle,
            &PlanOptions::new(&selection),
            &listing(["A.a", "A.b"]),
        );
        (names(&cases.plan).join(" "), messages)
    };
    assert_eq!(with_label("quick"), ("A.a".into(), vec![]));
    assert_eq!(
        with_label("."),
        (
            "A.a A.b".into(),
            vec!["1 entries of s match no case, such as stale".into()]
        )
    );
    assert_eq!(
        with_label("old").1[0],
        "its filter matches none of its cases, in stale"
    );
}

#[test]
fn a_rule_outranks_an_entry_and_the_option_only_tightens_that() {
    let seconds = |count| Some(Duration::from_secs(count));
    let limited = Entry {
        timeout: seconds(50),
        ..Entry::default()
    };
    let bundle = bundle(vec![Suite {
        kind: Kind::Gtest,
        timeout: seconds(70),
        entries: vec![limited],
        ..Suite::default()
    }]);
    let rule = [sdk::Ruling::new(
        Action::Timeout {
            milliseconds: 90_000,
        },
        "slow",
    )];
    for (option, rulings, expected) in [
        (None, &[][..], 50),
        (seconds(60), &[], 50),
        (seconds(5), &[], 5),
        (seconds(5), &rule, 90),
    ] {
        let everything = Selection::default();
        let options = PlanOptions {
            timeout: option,
            ..PlanOptions::new(&everything)
        };
        let (cases, _) = gather(&bundle, &options, &listing(["A.a"]));
        assert_eq!(
            decision_of(&cases.traits[0], rulings, &options)
                .timeout
                .as_secs(),
            expected
        );
    }
}

fn command(name: &str, schedule: Schedule) -> Suite {
    Suite {
        name: name.into(),
        entries: vec![entry(name, Filter::All, "")],
        schedule,
        ..Suite::default()
    }
}

#[test]
fn a_cycle_counts_only_among_suites_that_run() {
    let after = |name: &str| Schedule {
        after: vec![name.into()],
        ..Schedule::default()
    };
    let suites = [
        command("a", after("b")),
        command("b", after("a")),
        command("c", Schedule::default()),
    ];
    let order = Order::new(&suites);
    assert_eq!(
        order
            .workspace
            .iter()
            .map(Option::is_some)
            .collect::<Vec<_>>(),
        [true, true, false]
    );
    assert!(
        order
            .among(&[true, false, true], &suites)
            .unwrap()
            .after
            .iter()
            .all(Vec::is_empty)
    );
    assert!(
        order
            .among(&[true; 3], &suites)
            .unwrap_err()
            .message
            .ends_with("cycle: a, b")
    );
}

#[test]
fn shards_are_even_keep_a_fixture_together_and_ignore_the_order_of_a_listing() {
    let fixture = vec!["f".to_owned()];
    let bundle = bundle(vec![
        command(
            "set-up",
            Schedule {
                sets_up: fixture.clone(),
                ..Schedule::default()
            },
        ),
        command(
            "user",
            Schedule {
                requires: fixture,
                ..Schedule::default()
            },
        ),
        command("x", Schedule::default()),
        command("y", Schedule::default()),
    ]);
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let total = rng.u32(2..4);
        let mut listed: Vec<String> = (0..rng.usize(1..60))
            .map(|number| format!("case {number}"))
            .collect();
        let split = |listed: &[String]| {
            let mut plan = gather(
                &bundle,
                &PlanOptions::new(&Selection::default()),
                &listing(listed),
            )
            .0
            .plan;
            plan.decisions.push(Decision::default());
            shard::assign(&mut plan, &Order::new(&bundle.suites), total, None);
            let mut cases: Vec<_> = plan
                .ids()
                .map(|id| (plan.cases[id].shard, plan.cases[id].suite, plan.label(id)))
                .collect();
            cases.sort();
            cases
        };
        let cases = split(&listed);
        rng.shuffle(&mut listed);
        assert_eq!(split(&listed), cases, "seed {seed}");

        // The fixture has half of all cases, so fills the first shard.
        let size = |shard| cases.iter().filter(|case| case.0 == shard).count();
        assert!(
            cases
                .iter()
                .all(|(shard, suite, _)| (*shard == 0) == (*suite < SuiteId(2))),
            "seed {seed}"
        );
        assert!(size(1).abs_diff(size(total - 1)) <= 1, "seed {seed}");
    }
}
