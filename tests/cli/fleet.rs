//! Shards, merging, and the engines that run them.

use std::{collections::BTreeSet, process::Stdio};

use crate::support::{
    REPOSITORY, Running, World, eventually, finish, fixtures, script_suite, servers,
};

#[test]
fn shards_on_separate_hosts_merge_into_a_run_that_replays() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    world.pack_gtest("A.pass*40 B.seed_fail C.DISABLED_off", "");
    world.rockrun("push t").expect(0);
    let (mut seeds, mut names) = (BTreeSet::new(), Vec::new());
    for shard in 1..=3 {
        if shard == 3 {
            world
                .rockrun("merge --group 17")
                .expect(3)
                .says("missing shard 3/3")
                .says("g A.pass_");
        }
        world.switch_store(&format!("host-{shard}"));
        let results = world.results(&format!(
            "t --shard {shard}/3 --group 17 --publish -j{shard}"
        ));
        seeds.insert(results.json["seed"].to_string());
        names.extend(results.field("status").into_keys().map(str::to_owned));
    }
    assert_eq!(
        (seeds.len(), names.len(), BTreeSet::from_iter(&names).len()),
        (1, 42, 42)
    );
    world.switch_store("reader");
    let merged = world
        .results("merge --group 17 --publish --tag results")
        .expect(1)
        .says("1 failed, 40 passed, 1 excluded");
    world.switch_store("developer");
    world
        .rockrun(&format!("replay {} --expect identical", merged.run()))
        .expect(0);
}

#[test]
fn shards_that_do_not_belong_together_are_named() {
    let world = World::new();
    world.pack_gtest("A.pass*9 --if=B.extra", "");
    let first = world.results("t --shard 1/2").expect(0);
    let refused = |options: &str, why: &str| {
        let second = world.results(&format!("t {options}")).expect(0);
        world
            .rockrun(&format!("merge {} {}", first.run(), second.run()))
            .expect(3)
            .says(why);
    };
    refused("--shard 2/3", "differ in total");
    refused("--shard 2/2 -k pass", "differ in selection");
    refused("--shard 2/2 --env EXTRA=1", "only one has g B.extra");
    world.pack_gtest("A.pass*9", "");
    refused("--shard 2/2", "differ in bundle");
}

#[test]
fn a_shard_that_ran_twice_counts_once_and_hides_no_failure() {
    let world = World::new();
    world.pack_gtest("A.flaky A.pass*5", "");
    for shard in [1, 2, 1, 2] {
        world.rockrun(&format!("t --shard {shard}/2 --group g {}", world.shared()));
    }
    world
        .results("merge --group g")
        .expect(1)
        .says("1 failed, 5 passed");
}

#[test]
fn known_durations_balance_sixteen_shards() {
    let world = World::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let suites = (0..160).map(|number| {
        script_suite(
            &format!("s{number}"),
            &format!("sleep {}", rng.f64().powi(4) / 2.0),
        )
    });
    world.pack(&format!("base = 'host'\n{}", suites.collect::<String>()));
    let earlier = world.results("t -j8").expect(0);
    let took = |name: &str| {
        earlier
            .cases()
            .iter()
            .find(|case| case["name"] == name)
            .unwrap()["duration"]
            .as_f64()
            .unwrap()
    };
    let load = |shard| {
        let listed = world
            .rockrun(&format!(
                "list t --shard {shard}/16 --timings {}",
                earlier.run()
            ))
            .expect(0)
            .out;
        listed
            .lines()
            .map(|line| took(line.split_once('\t').unwrap().1))
            .sum::<f64>()
    };
    let loads: Vec<f64> = (1..=16).map(load).collect();
    // One stalled case can outweigh a whole shard, and then no split does better.
    let longest = earlier
        .field("name")
        .into_keys()
        .map(took)
        .fold(0.0, f64::max);
    let bound = (loads.iter().sum::<f64>() / 16.0).max(longest) * 1.05;
    assert!(loads.iter().all(|&load| load <= bound), "{loads:?}");
}

#[test]
fn huge_shards_get_timed_cases_by_prefix_and_stay_even() {
    let world = World::new();
    world.pack_gtest("A.pass*45000", "");
    let earlier = world.results("t").expect(0);
    world.pack_gtest("A.pass*45000 B.pass*100", "");
    let list = |shard| {
        world
            .rockrun(&format!(
                "list t --shard {shard}/2 --timings {}",
                earlier.run()
            ))
            .expect(0)
            .out
    };
    let shards = [1, 2].map(list);
    let names = shards
        .each_ref()
        .map(|listed| listed.lines().collect::<std::collections::BTreeSet<_>>());
    assert!(names[0].is_disjoint(&names[1]) && names[0].len() + names[1].len() == 45_100);
    for own in &names {
        let tens: std::collections::BTreeSet<_> =
            own.iter().map(|name| &name[..name.len() - 1]).collect();
        assert!(
            tens.len() < own.len() / 7,
            "{} cases lie in {} tens",
            own.len(),
            tens.len()
        );
        assert!(
            own.iter().any(|name| name.contains("B.pass")),
            "cases with no timing are not scattered"
        );
    }
    let took: std::collections::BTreeMap<String, f64> = (earlier.cases().iter())
        .map(|case| {
            (
                format!("g\t{}", case["name"].as_str().unwrap()),
                case["duration"].as_f64().unwrap(),
            )
        })
        .collect();
    let loads = names.map(|own| {
        own.iter()
            .map(|name| took.get(*name).unwrap_or(&0.0) + 1e-4)
            .sum::<f64>()
    });
    assert!(
        loads[0].max(loads[1]) < loads[0].min(loads[1]) * 1.1,
        "{loads:?}"
    );
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn slurm_runs_two_families_and_a_killed_task_runs_again() {
    // Slurm's configuration cannot hold every path.
    let mut world = World::plain();
    let _cluster = servers::slurm(&mut world);
    world.set("ROCKRUN_REGISTRY", "registry");
    world.set("GITHUB_STEP_SUMMARY", "summary.md");
    let once = script_suite("once", "if mkdir $SHARED/first; then sleep 600; fi");
    world.pack_gtest("A.pass*20 B.fail", &once);
    world.rockrun("slurm t").expect(3).says("push it first");
    world.rockrun("push t").expect(0);
    world
        .rockrun("slurm t -- --no-such-option")
        .expect(2)
        .says("--no-such-option");
    world
        .rockrun("slurm t --family absent")
        .expect(3)
        .says("sbatch refused");

    let families = "--family 'red=-C red' --family 'blue=-C blue'";
    let line = format!(
        "slurm t --shards 2 {families} --tag results --junit out.xml -- {}",
        world.shared()
    );
    let mut fan_out = Running(world.command(&line).stdout(Stdio::null()).spawn().unwrap());
    eventually("the slow case has begun", || {
        world.path("shared/first").exists()
    });
    let running = || world.shell("squeue -h -r -o '%i %t'");
    eventually("the other tasks have ended", || {
        running().lines().count() == 1
    });
    world.shell(&format!(
        "scancel --full --signal=KILL {}",
        running().split(' ').next().unwrap()
    ));
    assert_eq!(fan_out.0.wait().unwrap().code(), Some(1));
    assert_eq!(world.files("rockrun-logs").len(), 5);
    for family in ["red", "blue"] {
        world
            .results(&format!("report results-{family} --step-summary ''"))
            .says("1 failed, 21 passed");
        assert!(
            world
                .read(&format!("out-{family}.xml"))
                .contains(r#"tests="22" failures="1""#)
        );
    }
    assert_eq!(world.read("summary.md").matches("<h2>").count(), 2);
}

#[test]
#[ignore = "needs scripts/setup --all"]
fn the_examples_for_kubernetes_and_github_pass_their_validators() {
    let (world, tools) = (World::new(), fixtures::tools());
    let workflow = format!("'{REPOSITORY}/examples/github-actions/test.yml'");
    finish(&mut world.program(tools.join("services/bin/actionlint"), &workflow)).expect(0);
    let job = format!("--strict '{REPOSITORY}/examples/kubernetes/job.yaml'");
    finish(&mut world.program(tools.join("python/bin/kubernetes-validate"), &job))
        .expect(0)
        .says("passed for resource job");
}

#[test]
fn the_first_night_needs_no_earlier_run_and_slips_are_named() {
    let mut world = World::new();
    world.set("ROCKRUN_REGISTRY", "registry");
    world.pack_gtest("A.pass", "");
    world.rockrun("push t").expect(0);
    world
        .rockrun("t --timings results --baseline results")
        .expect(0)
        .says("going on with no earlier run");
    let unpushed = world.pack_gtest("A.fail", "");
    world
        .rockrun("t")
        .expect(1)
        .says(&unpushed[..12])
        .says("newer than the registry's");
    world
        .rockrun("t --json same --html same")
        .expect(2)
        .says("cannot both go to same");
    world
        .rockrun("reprot t")
        .expect(2)
        .says("did you mean `rockrun report`?");
    world
        .rockrun("t --gtest_filter=A.*")
        .expect(2)
        .says("select cases with -k");
}
