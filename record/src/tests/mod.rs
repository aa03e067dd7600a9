//! Records built from events, with no process ever started.

mod diffs;
mod joins;
mod journals;
mod statuses;

use std::{sync::Arc, time::Duration};

use rockrun_bundler::SuiteId;
use rockrun_registry::Digest;
use rockrun_sandbox::Level;

use crate::{
    Action, Attempt, CaseFlags, CaseId, Decision, DecisionId, Event, Header, HostFacts, Plan,
    PlannedSuite, Problem, ProcessId, Record, Ruling, Start, Status, Stop, TagSetId, Verdict,
};

/// A plan of one suite, with one round and no rules.
fn plan(names: &[&str]) -> Plan {
    let mut plan = Plan {
        suites: vec![PlannedSuite {
            name: "suite".into(),
            rounds: 1,
        }],
        decisions: vec![Decision::default()],
        tag_sets: vec![Vec::new()],
        ..Plan::default()
    };
    for name in names {
        plan.push(
            name,
            SuiteId(0),
            DecisionId(0),
            TagSetId(0),
            CaseFlags::empty(),
        )
        .unwrap();
    }
    plan
}

/// Applies a rule to every case of a plan.
fn with_rule(mut plan: Plan, action: Action) -> Plan {
    plan.decisions[0].excluded = action == Action::Skip;
    plan.decisions[0].rulings.push(Ruling {
        action,
        reason: "a rule".into(),
        source: String::new(),
        link: String::new(),
    });
    plan
}

fn header() -> Header {
    let host = HostFacts {
        name: "host".into(),
        kernel: String::new(),
        cpu: String::new(),
        cores: 1,
        gpus: Vec::new(),
        level: Level::None,
        fixed_addresses: true,
        vdso: 0,
        auxiliary_vector: 0,
        limits: Vec::new(),
        libraries: Default::default(),
    };
    Header::new(Digest::of(b"bundle"), "bundle".into(), host)
}

/// The events of one host's run, in which each process runs one case.
struct Script {
    plan: Plan,
    header: Header,
    events: Vec<Event>,
    processes: u32,
    /// The round, duration and place in its process of each further attempt.
    round: u32,
    milliseconds: u64,
    order: u32,
    gpu_company: u32,
}

impl Script {
    fn new(plan: Plan) -> Self {
        Self {
            plan,
            header: header(),
            events: Vec::new(),
            processes: 0,
            round: 0,
            milliseconds: 1,
            order: 0,
            gpu_company: 0,
        }
    }

    fn case(&self, name: &str) -> CaseId {
        self.plan
            .ids()
            .find(|&id| self.plan.name(id) == name)
            .unwrap()
    }

    fn run(mut self, name: &str, verdict: Verdict) -> Self {
        let case = self.case(name);
        self.events.push(Event::Started(Start {
            suite: SuiteId(0),
            cases: vec![case],
            round: self.round,
            slot: 0,
            devices: Vec::new(),
            at: Duration::ZERO,
            origin: None,
            gpu_company: self.gpu_company,
        }));
        self.events.push(Event::Attempt(Attempt {
            case,
            process: ProcessId(self.processes),
            order: self.order,
            verdict,
            microseconds: self.milliseconds * 1000,
            detail: None,
            void: false,
        }));
        self.processes += 1;
        self
    }

    fn next_round(mut self) -> Self {
        self.round += 1;
        self
    }

    /// The latest process, which ran this case, loses its GPU.
    fn lose_gpu(mut self, name: &str) -> Self {
        self.events.push(Event::DeviceLost {
            process: ProcessId(self.processes - 1),
            device: "gpu0".into(),
            why: "it hung".into(),
            voided: vec![self.case(name)],
        });
        self
    }

    /// An error outside any case, in the latest process if there is one.
    fn problem(mut self) -> Self {
        self.events.push(Event::Problem(Problem {
            suite: SuiteId(0),
            process: self.processes.checked_sub(1).map(ProcessId),
            message: "it broke".into(),
            output: None,
        }));
        self
    }

    fn killed(self) -> Record {
        let mut record = Record::new(
            Arc::new(self.plan),
            self.header,
            tempfile::tempfile().unwrap(),
        );
        for event in self.events {
            record.apply(event).unwrap();
        }
        record.settle();
        record
    }

    fn end(mut self, stop: Option<Stop>) -> Record {
        self.events.push(Event::Finished {
            duration: Duration::from_secs(1),
            stop,
        });
        self.killed()
    }

    fn finish(self) -> Record {
        self.end(None)
    }
}

fn statuses(record: &Record) -> Vec<(&str, Status)> {
    record
        .cases()
        .map(|case| (case.name, case.status))
        .collect()
}
