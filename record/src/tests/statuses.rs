//! The status of a case, and the outcome of a run.

use super::{Script, plan, statuses, with_rule};
use crate::{
    Action, Outcome, Plan, Record, Status, Stop,
    Verdict::{self, *},
};

fn retried(plan: Plan, verdicts: &[Verdict]) -> Script {
    let mut script = Script::new(plan);
    for &verdict in verdicts {
        script = script.run("a", verdict);
    }
    script
}

fn one_case(verdicts: &[Verdict]) -> Script {
    retried(plan(&["a"]), verdicts)
}

fn status(record: &Record) -> Status {
    statuses(record)[0].1
}

#[test]
fn no_retry_wipes_out_a_failure() {
    for (verdicts, expected) in [
        (&[][..], Status::NotRun),
        (&[Passed], Status::Passed),
        (&[Failed, Passed], Status::Flaky),
        (&[Failed, Crashed], Status::Crashed),
        (&[TimedOut, Skipped], Status::TimedOut),
        (&[Unclear], Status::Failed),
        (&[Unclear, Skipped], Status::Skipped),
        (&[Unclear, Passed], Status::Flaky),
    ] {
        assert_eq!(
            status(&one_case(verdicts).finish()),
            expected,
            "{verdicts:?}"
        );
    }
}

#[test]
fn the_worst_round_stands_and_a_missing_round_is_no_pass() {
    let mut plan = plan(&["a"]);
    plan.suites[0].rounds = 2;
    let first = |verdict| retried(plan.clone(), &[verdict]).next_round();
    assert_eq!(
        status(&first(Passed).run("a", Passed).finish()),
        Status::Passed
    );
    assert_eq!(
        status(&first(Failed).run("a", Passed).finish()),
        Status::Failed
    );
    assert_eq!(status(&first(Passed).finish()), Status::NotRun);
    assert_eq!(status(&first(Failed).finish()), Status::Failed);
}

#[test]
fn a_known_failure_allows_only_what_its_rule_names() {
    let strict = Action::KnownFailure {
        crash: false,
        timeout: false,
        flaky: false,
    };
    let lenient = Action::KnownFailure {
        crash: true,
        timeout: true,
        flaky: true,
    };
    for (verdict, if_strict, if_lenient) in [
        (Failed, Status::KnownFailure, Status::KnownFailure),
        (Crashed, Status::Crashed, Status::KnownFailure),
        (TimedOut, Status::TimedOut, Status::KnownFailure),
        (Passed, Status::UnexpectedPass, Status::Passed),
    ] {
        let under = |action: &Action| {
            status(&retried(with_rule(plan(&["a"]), action.clone()), &[verdict]).finish())
        };
        assert_eq!(under(&strict), if_strict);
        assert_eq!(under(&lenient), if_lenient);
    }
}

#[test]
fn a_flaky_case_fails_the_run_unless_an_option_or_a_rule_allows_it() {
    assert_eq!(
        one_case(&[Failed, Passed]).finish().outcome(),
        Outcome::Failed
    );
    let mut by_option = one_case(&[Failed, Passed]);
    by_option.header.allow_flaky = true;
    assert_eq!(by_option.finish().outcome(), Outcome::Passed);
    let by_rule = retried(
        with_rule(plan(&["a"]), Action::AllowFlaky),
        &[Failed, Passed],
    );
    assert_eq!(by_rule.finish().outcome(), Outcome::Passed);
}

#[test]
fn what_came_with_a_lost_gpu_is_excused_once_it_has_run_again() {
    let lost = || one_case(&[Crashed]).problem().lose_gpu("a");
    let left = lost().finish();
    assert_eq!(status(&left), Status::NotRun);
    assert_eq!(left.problems.len(), 1);
    let repeated = lost().run("a", Passed).finish();
    assert_eq!(status(&repeated), Status::Passed);
    assert_eq!(repeated.outcome(), Outcome::Passed);
    assert!(repeated.notes[1].ends_with("suite: it broke"));
}

#[test]
fn outcomes() {
    let excluded = with_rule(plan(&["a"]), Action::Skip);
    let failed_early = Script::new(plan(&["a", "b"])).run("a", Failed);
    assert_eq!(one_case(&[Passed]).finish().outcome(), Outcome::Passed);
    assert_eq!(Script::new(excluded).finish().outcome(), Outcome::Passed);
    assert_eq!(
        one_case(&[Passed]).problem().finish().outcome(),
        Outcome::Failed
    );
    assert_eq!(
        failed_early.end(Some(Stop::FailFast)).outcome(),
        Outcome::Failed
    );
    assert_eq!(one_case(&[Failed]).killed().outcome(), Outcome::CouldNotRun);
    assert_eq!(one_case(&[]).finish().outcome(), Outcome::CouldNotRun);
    assert_eq!(one_case(&[Skipped]).finish().outcome(), Outcome::NothingRan);
    assert_eq!(
        Script::new(plan(&[])).finish().outcome(),
        Outcome::NothingRan
    );
}
