//! What differs between two runs.

use rockrun_registry::Digest;

use super::{Script, plan, with_rule};
use crate::{Action, Case, Plan, RunDiff, Verdict::*};

fn names<'a>(cases: &[Case<'a>]) -> Vec<&'a str> {
    cases.iter().map(|case| case.name).collect()
}

fn of_an_earlier_bundle(plan: Plan) -> Script {
    let mut script = Script::new(plan);
    script.header.bundle = Digest::of(b"earlier");
    script
}

#[test]
fn each_change_of_status_has_its_list() {
    let before = of_an_earlier_bundle(plan(&["broken", "fixed", "dropped", "bad", "old"]))
        .run("broken", Passed)
        .run("fixed", Failed)
        .run("dropped", Passed)
        .run("bad", Failed)
        .finish();
    let after = Script::new(plan(&["broken", "fixed", "dropped", "bad", "new"]))
        .run("broken", Failed)
        .run("fixed", Passed)
        .run("dropped", Skipped)
        .run("bad", Crashed)
        .run("new", Failed)
        .finish();
    let diff = RunDiff::new(&before, &after);
    assert_eq!(names(&diff.new_failures), ["broken", "new"]);
    assert_eq!(names(&diff.fixes), ["fixed"]);
    assert_eq!(names(&diff.dropped), ["dropped"]);
    assert_eq!((diff.added, diff.removed), (1, 1));
}

#[test]
fn an_unexpected_pass_is_a_fix_only_after_a_failure_that_no_rule_expected() {
    let known = with_rule(
        plan(&["a"]),
        Action::KnownFailure {
            crash: false,
            timeout: false,
            flaky: false,
        },
    );
    let after = Script::new(known.clone()).run("a", Passed).finish();
    let failed = of_an_earlier_bundle(plan(&["a"])).run("a", Failed).finish();
    assert_eq!(names(&RunDiff::new(&failed, &after).fixes), ["a"]);
    let expected = Script::new(known).run("a", Failed).finish();
    assert_eq!(names(&RunDiff::new(&expected, &after).new_failures), ["a"]);
}

#[test]
fn a_slowdown_is_large_in_ratio_and_in_time_and_not_due_to_coming_first() {
    let timed = |milliseconds, order| {
        Script {
            milliseconds,
            order,
            ..Script::new(plan(&["a"]))
        }
        .run("a", Passed)
        .finish()
    };
    let is_slower = |before, after| !RunDiff::new(&before, &after).slowdowns.is_empty();
    assert!(is_slower(timed(1000, 1), timed(1501, 1)));
    assert!(is_slower(timed(1000, 0), timed(1501, 0)));
    assert!(!is_slower(timed(1000, 1), timed(1500, 1)));
    assert!(!is_slower(timed(10, 1), timed(110, 1)));
    assert!(is_slower(timed(1000, 1), timed(9000, 0)));
    let after_a_slow_start = || {
        let start = Script {
            milliseconds: 8000,
            order: 0,
            ..Script::new(plan(&["first", "a"]))
        };
        Script {
            milliseconds: 1000,
            order: 1,
            ..start.run("first", Passed)
        }
        .run("a", Passed)
        .finish()
    };
    assert!(!is_slower(after_a_slow_start(), timed(9000, 0)));
    assert!(is_slower(after_a_slow_start(), timed(9600, 0)));

    let beside_15_others = |order| {
        Script {
            milliseconds: 3000,
            order,
            gpu_company: 15,
            ..Script::new(plan(&["a"]))
        }
        .run("a", Passed)
        .finish()
    };
    assert!(!is_slower(timed(100, 0), beside_15_others(0)));
    assert!(is_slower(timed(100, 0), beside_15_others(1)));
}

#[test]
fn cases_that_share_a_name_do_not_hide_a_removed_one() {
    let before = Script::new(plan(&["twin", "twin", "old"])).finish();
    let after = Script::new(plan(&["twin", "twin"])).finish();
    assert_eq!(RunDiff::new(&before, &after).removed, 1);
}
