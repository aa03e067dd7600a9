//! Joining the records of shards.

use rockrun_registry::Digest;

use super::{Script, plan, statuses, with_rule};
use crate::{
    Action, CaseFlags, Error, Gpu, Header, Outcome, Record, Result, Shard, Status, Verdict::*,
};

/// One of two shards. The case `a` belongs to the first, and all others to the second.
fn shard(index: u32, names: &[&str]) -> Script {
    let mut script = Script::new(plan(names));
    script.header.shard = Shard { index, total: 2 };
    for (case, name) in script.plan.cases.iter_mut().zip(names) {
        case.shard = if *name == "a" { 0 } else { 1 };
    }
    script
}

fn first() -> Record {
    shard(0, &["a", "b"]).run("a", Passed).finish()
}

fn join(mut record: Record, other: Record) -> Result<Record> {
    record.join(other)?;
    record.settle();
    Ok(record)
}

#[test]
fn shards_join_in_whatever_order_they_list_their_cases() {
    assert_eq!(statuses(&first()), [("a", Status::Passed)]);
    assert!(!first().is_whole());
    for names in [["a", "b"], ["b", "a"]] {
        let whole = join(first(), shard(1, &names).run("b", Failed).finish()).unwrap();
        assert!(whole.is_whole());
        assert_eq!(
            statuses(&whole),
            [("a", Status::Passed), ("b", Status::Failed)]
        );
        assert_eq!(whole.plan.name(whole.processes[1].start.cases[0]), "b");
    }
}

#[test]
fn a_case_that_one_shard_added_is_adopted() {
    let mut second = shard(1, &["a", "b", "c"]).run("c", Crashed);
    second.plan.cases[1].flags = CaseFlags::GONE;
    second.plan.cases[2].flags = CaseFlags::ADDED;
    let whole = join(first(), second.finish()).unwrap();
    assert_eq!(
        statuses(&whole),
        [("a", Status::Passed), ("c", Status::Crashed)]
    );
}

#[test]
fn running_a_shard_again_makes_up_for_a_kill_but_not_for_a_failure() {
    let failed = shard(0, &["a", "b"]).run("a", Failed).finish();
    assert_eq!(
        statuses(&join(failed, first()).unwrap()),
        [("a", Status::Failed)]
    );
    let killed = shard(0, &["a", "b"])
        .run("a", Crashed)
        .lose_gpu("a")
        .killed();
    assert_eq!(join(killed, first()).unwrap().outcome(), Outcome::Passed);
}

#[test]
fn an_error_from_listing_is_reported_once() {
    let broken = |index| shard(index, &[]).problem().finish();
    assert_eq!(join(broken(0), broken(1)).unwrap().problems.len(), 1);
}

#[test]
fn shards_of_different_work_are_refused() {
    let refusal = |change: fn(&mut Header)| {
        let mut second = shard(1, &["a", "b"]);
        change(&mut second.header);
        match join(first(), second.finish()).err() {
            Some(Error::ShardsDiffer { what, .. }) => what,
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(
        refusal(|header| header.bundle = Digest::of(b"other")),
        "bundle"
    );
    assert_eq!(
        refusal(|header| header.selection = "-k a".into()),
        "selection"
    );
    assert_eq!(refusal(|header| header.shard.total = 3), "total");
    assert_eq!(
        refusal(|header| header.patch = Some(Digest::of(b"patch"))),
        "altered files"
    );
    let add_gpu = |header: &mut Header| {
        header.host.gpus.push(Gpu {
            arch: "gfx942".into(),
            ..Gpu::default()
        })
    };
    assert_eq!(refusal(add_gpu), "GPU family");
}

#[test]
fn shards_with_different_cases_are_refused() {
    let error = join(first(), shard(1, &["a", "c"]).finish()).err();
    assert!(
        matches!(error, Some(Error::CasesDiffer { cases, .. }) if cases == ["suite c", "suite b"])
    );
}

#[test]
fn shards_with_different_plans_are_refused() {
    let refusal = |change: fn(&mut Script)| {
        let mut second = shard(1, &["a", "b"]);
        change(&mut second);
        match join(first(), second.finish()).err() {
            Some(Error::PlansDiffer { cases, .. }) => cases,
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(
        refusal(|script| script.plan.cases[0].shard = 1),
        ["suite a"]
    );
    assert!(refusal(|script| script.plan.suites[0].rounds = 2).is_empty());
    let exclude = |script: &mut Script| script.plan = with_rule(script.plan.clone(), Action::Skip);
    assert_eq!(refusal(exclude), ["suite a", "suite b"]);
}
