//! Drives the dispatcher through simulated time.

use rockrun_bundler::SuiteId;
use rockrun_record::{CaseId, Verdict};

use super::*;

struct Simulation {
    dispatcher: Dispatcher,
    retries: u32,
    startup: f64,
    now: f64,
    starts: Vec<Batch>,
    ran: Vec<u32>,
}

fn queue(stage: u32, cases: std::ops::Range<u32>, needs: Needs) -> Queue {
    let work = cases
        .map(|case| Work {
            case: CaseId(case),
            ..Work::default()
        })
        .collect();
    Queue {
        stage: StageId(stage),
        suite: SuiteId(stage),
        needs,
        max_batch: usize::MAX,
        work,
        ..Queue::default()
    }
}

impl Simulation {
    fn new(
        queues: Vec<Queue>,
        stages: Vec<Stage>,
        startup: f64,
        capacity: Capacity,
        retries: u32,
    ) -> Self {
        let paces = queues
            .iter()
            .map(|queue| (queue.suite, Pace::new(startup)))
            .collect();
        let dispatcher = Dispatcher::new(queues, stages, paces, capacity);
        Self {
            dispatcher,
            retries,
            startup,
            now: 0.0,
            starts: Vec::new(),
            ran: Vec::new(),
        }
    }

    /// `behave` gives a case's time and verdict, and whether it kills its GPU. A crash ends its
    /// batch.
    fn run(
        &mut self,
        mut behave: impl FnMut(u32, &Batch) -> (f64, Verdict, bool),
        mut check: impl FnMut(&[&Batch]),
    ) -> Vec<Consequences> {
        let (mut running, mut all_consequences) = (Vec::<(f64, Batch, Results)>::new(), Vec::new());
        loop {
            while let Some(batch) = self.dispatcher.next(self.now) {
                let mut results = Results {
                    startup: self.startup,
                    duration: self.startup,
                    ..Results::default()
                };
                for &case in &batch.cases {
                    let (seconds, verdict, kills) = behave(case.0, &batch);
                    results.duration += seconds;
                    results.verdicts.push((case, verdict));
                    results
                        .lost
                        .extend(batch.allocation.devices.iter().filter(|_| kills));
                    self.ran.push(case.0);
                    if verdict == Verdict::Crashed {
                        break;
                    }
                }
                self.starts.push(batch.clone());
                running.push((self.now + results.duration, batch, results));
            }
            check(
                &running
                    .iter()
                    .map(|(_, batch, _)| batch)
                    .collect::<Vec<_>>(),
            );
            running.sort_by(|a, b| b.0.total_cmp(&a.0));
            let Some((end, batch, results)) = running.pop() else {
                return all_consequences;
            };
            self.now = end;
            all_consequences.push(self.dispatcher.finish(&batch, &results, &|_, verdict| {
                verdict.is_bad().then_some(self.retries)
            }));
        }
    }
}

fn simple(queue: Queue, startup: f64, jobs: u32, seconds: impl Fn(u32) -> f64) -> Simulation {
    let mut simulation = Simulation::new(
        vec![queue],
        vec![Stage::default()],
        startup,
        Capacity::new(jobs, 0, u64::MAX),
        0,
    );
    simulation.run(|case, _| (seconds(case), Verdict::Passed, false), |_| {});
    simulation
}

#[test]
fn lanes_end_together_however_the_slow_cases_lie() {
    let patterns: [fn(u32) -> bool; 4] = [
        |case| case % 16 == 0,
        |case| case < 25,
        |case| case % 4 == 1 && case > 300,
        |case| case % 13 == 5,
    ];
    for slow in patterns {
        let seconds = |case| if slow(case) { 0.2 } else { 0.005 };
        let ideal = 0.3 + (0..400).map(seconds).sum::<f64>() / 4.0;
        let took = simple(queue(0, 0..400, Needs::default()), 0.3, 4, seconds).now;
        assert!(took < ideal * 1.25, "{took} against {ideal}");
    }
}

#[test]
fn slow_cases_in_a_run_or_at_regular_steps_are_dealt_evenly() {
    for step in [1, 2, 4, 8, 16] {
        let is_slow = |case: u32| case.is_multiple_of(step) && case < 20 * step;
        let simulation = simple(queue(0, 0..400, Needs::default()), 0.3, 4, |_| 0.005);
        for batch in &simulation.starts {
            let slow = batch.cases.iter().filter(|case| is_slow(case.0)).count();
            assert!((4..=6).contains(&slow), "step {step}: {slow}");
        }
    }
}

#[test]
fn a_suite_that_keeps_crashing_is_not_named_whole_to_each_process() {
    let queues = vec![queue(0, 0..50_000, Needs::default())];
    let mut simulation = Simulation::new(
        queues,
        vec![Stage::default()],
        0.05,
        Capacity::new(2, 0, u64::MAX),
        0,
    );
    let verdict = |case: u32| {
        if case % 100 == 50 {
            Verdict::Crashed
        } else {
            Verdict::Passed
        }
    };
    simulation.run(|case, _| (1e-5, verdict(case), false), |_| {});
    let named: usize = simulation
        .starts
        .iter()
        .map(|batch| batch.cases.len())
        .sum();
    assert!(
        named < 12 * 50_000 && simulation.starts.len() < 600,
        "{named} in {}",
        simulation.starts.len()
    );
}

#[test]
fn a_slow_start_is_paid_once_for_each_lane() {
    assert_eq!(
        simple(queue(0, 0..100_000, Needs::default()), 60.0, 8, |_| 0.01)
            .starts
            .len(),
        8
    );
    assert_eq!(
        simple(queue(0, 0..100, Needs::default()), 0.3, 1, |_| 0.005)
            .starts
            .len(),
        1
    );
}

#[test]
fn remembered_times_balance_giants_and_spare_needless_starts() {
    let seconds = |case: u32| {
        if case.is_multiple_of(10) {
            20.0 + f64::from(case)
        } else {
            0.5
        }
    };
    let mut known = queue(0, 0..120, Needs::default());
    known
        .work
        .iter_mut()
        .for_each(|work| work.estimate = Some(seconds(work.case.0) as f32));
    let ideal = 5.0 + (0..120).map(seconds).sum::<f64>() / 4.0;
    assert!(simple(known.clone(), 5.0, 4, seconds).now < ideal * 1.15);
    known
        .work
        .iter_mut()
        .for_each(|work| work.estimate = Some(0.001));
    assert_eq!(simple(known, 5.0, 4, |_| 0.001).starts.len(), 1);
}

#[test]
fn a_slow_start_is_paid_more_often_only_on_lanes_that_would_be_idle() {
    let known = |stage: u32, cases: u32| {
        let mut known = queue(stage, stage * 1000..stage * 1000 + cases, Needs::default());
        for work in &mut known.work {
            work.estimate = Some(0.25);
        }
        known
    };
    assert_eq!(simple(known(0, 128), 8.0, 16, |_| 0.25).now, 10.0);

    let queues = (0..16).map(|stage| known(stage, if stage == 0 { 32 } else { 1 }));
    let stages = vec![Stage::default(); 16];
    let capacity = Capacity::new(16, 0, u64::MAX);
    let mut crowded = Simulation::new(queues.collect(), stages, 8.0, capacity, 0);
    crowded.run(|_, _| (0.25, Verdict::Passed, false), |_| {});
    assert_eq!(crowded.starts.len(), 16);
}

#[test]
fn a_gpu_gets_only_as_many_processes_as_its_work_repays() {
    let shared = Needs {
        gpus: 1,
        sharing: Sharing::Among(16),
        ..Needs::default()
    };
    // Each case takes 0.1 s, and each context 0.2 s.
    for (cases, makes_contexts, processes) in [
        (2, true, 1),
        (32, true, 4),
        (288, true, 12),
        (3_200, true, 16),
        (16, false, 16),
    ] {
        let mut known = queue(0, 0..cases, shared.clone());
        known.makes_contexts = makes_contexts;
        for work in &mut known.work {
            work.estimate = Some(0.1);
        }
        let capacity = Capacity::new(16, 1, u64::MAX);
        let mut simulation =
            Simulation::new(vec![known], vec![Stage::default()], 0.005, capacity, 0);
        simulation.run(|_, _| (0.1, Verdict::Passed, false), |_| {});
        assert_eq!(simulation.starts.len(), processes, "{cases} cases");
    }
}

#[test]
fn every_case_runs_once_and_no_limit_is_ever_exceeded() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (jobs, gpus, per_gpu) = (rng.u32(1..7), rng.usize(2..5), rng.u32(1..3));
        let needs = |_| Needs {
            slots: rng.u32(0..2),
            gpus: rng.u32(0..3),
            serial: rng.u8(..6) == 0,
            sharing: if rng.bool() {
                Sharing::Alone
            } else {
                Sharing::Among(per_gpu)
            },
            memory: 0,
            locks: ["a", "b"]
                .into_iter()
                .filter(|_| rng.u8(..4) == 0)
                .map(Into::into)
                .collect(),
            resources: Vec::new(),
        };
        let needs: Vec<Needs> = (0..6).map(needs).collect();
        let queues = (0..6)
            .map(|at| queue(at, at * 30..at * 30 + 30, needs[at as usize].clone()))
            .collect();
        let stages: Vec<Stage> = (0..6)
            .map(|at| Stage {
                after: StageId::all(at).filter(|_| rng.u8(..5) == 0).collect(),
                set_up_by: Vec::new(),
            })
            .collect();
        let mut simulation = Simulation::new(
            queues,
            stages.clone(),
            0.01,
            Capacity::new(jobs, gpus, u64::MAX),
            0,
        );
        let check = |running: &[&Batch]| {
            assert!(running.len() <= jobs as usize);
            for (a, b) in running
                .iter()
                .flat_map(|a| running.iter().map(move |b| (a, b)))
                .filter(|(a, b)| a.allocation.slot != b.allocation.slot)
            {
                let (own, other) = (&needs[a.suite], &needs[b.suite]);
                let shares_gpu = a
                    .allocation
                    .devices
                    .iter()
                    .any(|device| b.allocation.devices.contains(device));
                assert!(
                    !own.serial && !own.locks.iter().any(|lock| other.locks.contains(lock)),
                    "seed {seed}"
                );
                assert!(
                    !shares_gpu || (per_gpu > 1 && own.may_share_gpu()),
                    "seed {seed}"
                );
                assert!(
                    !stages[a.suite].after.contains(&StageId(b.suite.0)),
                    "seed {seed}"
                );
                assert_eq!(a.allocation.devices.len(), own.gpus as usize);
            }
        };
        let crashes: Vec<bool> = (0..180).map(|_| rng.u8(..10) == 0).collect();
        simulation.run(
            |case, _| {
                (
                    rng.f64(),
                    if crashes[case as usize] {
                        Verdict::Crashed
                    } else {
                        Verdict::Passed
                    },
                    false,
                )
            },
            check,
        );
        for case in 0..180 {
            let runs = simulation.ran.iter().filter(|&&ran| ran == case).count();
            // A crash on a shared GPU is tried once more, alone.
            let may_run_again = crashes[case as usize] && per_gpu > 1;
            assert!(
                runs == 1 || (runs == 2 && may_run_again),
                "seed {seed}: case {case} ran {runs} times"
            );
        }
    }
}

#[test]
fn a_case_that_kills_gpus_moves_once_and_the_rest_go_on() {
    let on_gpu = || {
        vec![queue(
            0,
            0..40,
            Needs {
                gpus: 1,
                ..Needs::default()
            },
        )]
    };
    let behave = |case, _: &Batch| {
        (
            0.1,
            if case == 7 {
                Verdict::Crashed
            } else {
                Verdict::Passed
            },
            case == 7,
        )
    };
    let mut simulation = Simulation::new(
        on_gpu(),
        vec![Stage::default()],
        0.1,
        Capacity::new(8, 3, u64::MAX),
        0,
    );
    let voided: Vec<CaseId> = simulation
        .run(behave, |_| {})
        .into_iter()
        .flat_map(|consequences| consequences.voided)
        .collect();
    assert_eq!(
        (
            voided,
            simulation.ran.len(),
            simulation.dispatcher.capacity.usable_gpus()
        ),
        (vec![CaseId(7)], 41, 1)
    );
    assert!(simulation.dispatcher.stranded().is_none());

    let mut simulation = Simulation::new(
        on_gpu(),
        vec![Stage::default()],
        0.1,
        Capacity::new(8, 1, u64::MAX),
        0,
    );
    simulation.run(behave, |_| {});
    assert!(simulation.dispatcher.stranded().is_some());
}

#[test]
fn a_set_up_that_fails_all_its_retries_blocks_its_users_but_not_its_clean_up() {
    let queues = (0..3)
        .map(|at| queue(at, at..at + 1, Needs::default()))
        .collect();
    let stages = vec![
        Stage::default(),
        Stage {
            after: vec![StageId(0)],
            set_up_by: vec![StageId(0)],
        },
        Stage {
            after: vec![StageId(0), StageId(1)],
            set_up_by: vec![],
        },
    ];
    let mut simulation = Simulation::new(queues, stages, 0.0, Capacity::new(4, 0, u64::MAX), 2);
    let all_consequences = simulation.run(
        |case, _| {
            (
                1.0,
                if case == 0 {
                    Verdict::Failed
                } else {
                    Verdict::Passed
                },
                false,
            )
        },
        |_| {},
    );
    assert_eq!(simulation.ran, [0, 0, 0, 2]);
    assert_eq!(
        all_consequences[2].blocked,
        [Blocked {
            stage: StageId(1),
            by: StageId(0)
        }]
    );
}
