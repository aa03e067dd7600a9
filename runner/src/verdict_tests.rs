//! Seeded runs with retries, lost GPUs, kills and merges, through the real dispatcher and record.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use rockrun_bundler::SuiteId;
use rockrun_dispatch::{Batch, Capacity, Dispatcher, Needs, Queue, Results, Stage, Work};
use rockrun_policy::sdk::{self, Action};
use rockrun_record::{
    Attempt, CaseFlags, CaseId, Decision, DecisionId, Event, Header, Outcome, Plan, PlannedSuite,
    Problem, ProcessId, Record, Ruling, Shard, Start, Stop, TagSetId, Verdict,
};
use rockrun_sandbox::Level;

const SHARDS: u32 = 2;
const BAD: [Verdict; 5] = [
    Verdict::Failed,
    Verdict::Crashed,
    Verdict::TimedOut,
    Verdict::Unclear,
    Verdict::Skipped,
];

/// What one process did, as the simulation knows it.
struct Truth {
    batch: Batch,
    results: Results,
}

struct ShardRun {
    header: Header,
    events: Vec<Event>,
    processes: Vec<Truth>,
}

fn random_plan(rng: &mut Rng) -> Plan {
    let mut plan = Plan::default();
    plan.suites.push(PlannedSuite {
        name: "s".into(),
        rounds: rng.u32(1..3),
    });
    plan.tag_sets.push(Vec::new());
    for id in 0..rng.u32(2..6) {
        let action = match rng.u8(..8) {
            0 => Some(Action::AllowFlaky),
            1 => Some(Action::KnownFailure {
                crash: rng.bool(),
                timeout: rng.bool(),
                flaky: rng.bool(),
            }),
            _ => None,
        };
        let rulings = action
            .into_iter()
            .map(|action| Ruling::from(sdk::Ruling::new(action, "why")))
            .collect();
        plan.decisions.push(Decision {
            retries: rng.u32(..3),
            rulings,
            ..Decision::default()
        });
        plan.push(
            &format!("c{id}"),
            SuiteId(0),
            DecisionId(id),
            TagSetId(0),
            CaseFlags::default(),
        )
        .unwrap();
        plan.cases[id as usize].shard = id % SHARDS;
    }
    plan
}

fn random_results(rng: &mut Rng, batch: &Batch) -> Results {
    let mut results = Results {
        has_error: rng.u8(..12) == 0,
        ..Results::default()
    };
    for &case in &batch.cases {
        if results.has_error && rng.u8(..4) == 0 {
            break;
        }
        let verdict = if rng.u8(..4) == 0 {
            rng.choice(BAD).unwrap()
        } else {
            Verdict::Passed
        };
        results.verdicts.push((case, verdict));
        if matches!(verdict, Verdict::Crashed | Verdict::TimedOut) {
            break;
        }
    }
    let is_suspect = results.has_error
        || results
            .verdicts
            .iter()
            .any(|(_, verdict)| *verdict != Verdict::Passed);
    if is_suspect && rng.u8(..3) == 0 {
        results.lost = batch.allocation.devices.clone();
    }
    results
}

fn run_shard(rng: &mut Rng, plan: &Plan, header: Header) -> ShardRun {
    let work: Vec<Work> = plan
        .runnable(header.shard.index)
        .map(|case| Work {
            case,
            ..Work::default()
        })
        .collect();
    let needs = Needs {
        gpus: 1,
        ..Needs::default()
    };
    let queue = |round| Queue {
        round,
        needs: needs.clone(),
        max_batch: 3,
        work: work.clone(),
        ..Queue::default()
    };
    let queues = (0..plan.suites[0].rounds).map(queue).collect();
    let mut dispatcher = Dispatcher::new(
        queues,
        vec![Stage::default()],
        Default::default(),
        Capacity::new(1, 3, u64::MAX),
    );
    let mut run = ShardRun {
        header,
        events: Vec::new(),
        processes: Vec::new(),
    };
    while let Some(batch) = dispatcher.next(0.0) {
        if rng.u8(..40) == 0 {
            // rockrun is killed.
            return run;
        }
        let process = ProcessId::at(run.processes.len());
        let start = Start {
            suite: SuiteId(0),
            cases: batch.cases.clone(),
            round: batch.round,
            slot: 0,
            devices: Vec::new(),
            at: Duration::ZERO,
            origin: None,
            gpu_company: 0,
        };
        run.events.push(Event::Started(start));
        let results = random_results(rng, &batch);
        for (&(case, verdict), order) in results.verdicts.iter().zip(0..) {
            run.events.push(Event::Attempt(Attempt {
                case,
                process,
                order,
                verdict,
                microseconds: 1,
                detail: None,
                void: false,
            }));
        }
        if results.has_error {
            run.events.push(Event::Problem(Problem {
                suite: SuiteId(0),
                process: Some(process),
                message: "error".into(),
                output: None,
            }));
        }
        let consequences = dispatcher.finish(&batch, &results, &|case, verdict| {
            plan.decision(case).retries_after(verdict)
        });
        if !results.lost.is_empty() {
            run.events.push(Event::DeviceLost {
                process,
                device: "gpu".into(),
                why: "gone".into(),
                voided: consequences.voided,
            });
        }
        run.processes.push(Truth { batch, results });
    }
    let stop = (dispatcher.capacity.usable_gpus() == 0).then(|| Stop::CannotRun("no GPU".into()));
    run.events.push(Event::Finished {
        duration: Duration::ZERO,
        stop,
    });
    run
}

impl ShardRun {
    fn record(&self, plan: &Arc<Plan>) -> Record {
        let mut record = Record::new(
            plan.clone(),
            self.header.clone(),
            std::fs::File::open("/dev/null").unwrap(),
        );
        for event in &self.events {
            record.apply(event.clone()).unwrap();
        }
        record.settle();
        record
    }

    /// What a case came to after process `at`, in the same round.
    fn reruns(&self, at: usize, case: CaseId) -> Vec<Verdict> {
        let later = self.processes[at + 1..]
            .iter()
            .filter(|later| later.batch.round == self.processes[at].batch.round);
        later
            .flat_map(|later| &later.results.verdicts)
            .filter(|(own, _)| *own == case)
            .map(|(_, verdict)| *verdict)
            .collect()
    }

    /// Something bad that neither a rerun nor a rule excuses. This is the rule itself, written
    /// without the record. With `is_finished` false, a case that was still to run again is left for
    /// a later run of the shard to settle.
    fn unexcused(&self, plan: &Plan) -> Option<String> {
        let is_finished = matches!(self.events.last(), Some(Event::Finished { stop: None, .. }));
        for (at, Truth { batch, results }) in self.processes.iter().enumerate() {
            let lost_gpu = !results.lost.is_empty();
            if results.has_error
                && !(lost_gpu
                    && batch
                        .cases
                        .iter()
                        .all(|&case| !self.reruns(at, case).is_empty()))
            {
                return Some(format!("the error of process {at}"));
            }
            for &(case, verdict) in results
                .verdicts
                .iter()
                .filter(|(_, verdict)| verdict.is_bad())
            {
                let decision = plan.decision(case);
                let reruns = self.reruns(at, case);
                let by_rule = decision.known_failure().is_some_and(|known| match verdict {
                    Verdict::Crashed => known.crash,
                    Verdict::TimedOut => known.timeout,
                    _ => true,
                });
                let on_another_gpu = lost_gpu && (!reruns.is_empty() || !is_finished);
                let was_a_skip = verdict == Verdict::Unclear && reruns.contains(&Verdict::Skipped);
                let ended_well = reruns
                    .iter()
                    .any(|&rerun| rerun == Verdict::Passed || decision.known_failure().is_some());
                let as_flaky = (self.header.allow_flaky || decision.allows_flaky()) && ended_well;
                if !(by_rule || on_another_gpu || was_a_skip || as_flaky) {
                    return Some(format!("{verdict:?} of case {case} in process {at}"));
                }
            }
        }
        None
    }
}

#[test]
fn a_run_or_a_merge_passes_only_if_a_rerun_or_a_rule_excuses_all_that_went_wrong() {
    let host = rockrun_host::facts(Vec::new(), Level::None, Vec::new(), Default::default());
    let mut passes_despite_trouble = 0;
    for seed in 0..20_000 {
        let mut rng = Rng::with_seed(seed);
        let plan = Arc::new(random_plan(&mut rng));
        let mut shards = Vec::new();
        // A shard may run twice.
        for index in (0..SHARDS + rng.u32(..2)).map(|number| number % SHARDS) {
            let header = Header {
                shard: Shard {
                    index,
                    total: SHARDS,
                },
                allow_flaky: rng.bool(),
                ..Header::new(Default::default(), "b".into(), host.clone())
            };
            shards.push(run_shard(&mut rng, &plan, header));
        }
        rng.shuffle(&mut shards);
        let mut merged = shards[0].record(&plan);
        for shard in &shards[1..] {
            merged.join(shard.record(&plan)).unwrap();
        }
        merged.settle();

        for shard in &shards {
            let outcome = shard.record(&plan).outcome();
            if outcome == Outcome::Passed || merged.outcome() == Outcome::Passed {
                assert_eq!(shard.unexcused(&plan), None, "seed {seed}");
                assert_ne!(
                    outcome,
                    Outcome::Failed,
                    "seed {seed}: the merge is greener than a shard"
                );
                passes_despite_trouble += usize::from(
                    shard
                        .processes
                        .iter()
                        .any(|process| process.results.has_error),
                );
            }
        }
        if merged.outcome() == Outcome::Passed {
            for (case, round) in plan
                .ids()
                .flat_map(|case| (0..plan.suites[0].rounds).map(move |round| (case, round)))
            {
                let mut processes = shards
                    .iter()
                    .flat_map(|shard| &shard.processes)
                    .filter(|process| process.batch.round == round);
                assert!(
                    processes.any(|process| process
                        .results
                        .verdicts
                        .iter()
                        .any(|(own, _)| *own == case)),
                    "seed {seed}"
                );
            }
        }
    }
    assert!(
        passes_despite_trouble > 100,
        "only {passes_despite_trouble} errors were excused"
    );
}
