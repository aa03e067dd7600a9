//! Carries the dispatcher's decisions out: a thread for each process, and one stream of events
//! back.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, Scope},
    time::Instant,
};

use crossbeam_channel::{Receiver, Sender, unbounded};
use foldhash::HashMap;
use rockrun_bundler::SuiteId;
use rockrun_dispatch::{Batch, Blocked, Consequences, Dispatcher, Queue, Results, StageId};
use rockrun_record::{Event, Journal, Plan, Problem, ProcessId, Start, Stop};
use rockrun_registry::IoResultExt;
use rockrun_sandbox::Workspace;

use crate::{
    Observer, Result, catch_panic,
    resources::ResourceFile,
    testbed::Testbed,
    worker::{Done, Recipe, Worker},
};

/// What differs between a run and a replay.
pub(crate) trait Workload {
    fn recipe(&self, plan: &Plan, batch: &Batch) -> Result<Recipe>;

    /// Is asked before each batch starts, and may find that the batch's suite has other cases than
    /// were planned.
    fn revise(&mut self, _journal: &mut Journal, _batch: &Batch) -> Result<Option<Revision>> {
        Ok(None)
    }
}

/// What a suite runs in place of all that it was to.
pub(crate) struct Revision {
    pub queues: Vec<Queue>,
    pub events: Vec<Event>,
}

pub(crate) struct Engine<'a> {
    pub testbed: &'a Testbed<'a>,
    pub workload: &'a mut dyn Workload,
    pub dispatcher: Dispatcher,
    pub journal: &'a mut Journal,
    pub observer: &'a dyn Observer,
    pub fail_fast: bool,
    pub began: Instant,
}

enum Message {
    Events(ProcessId, Vec<Event>),
    Done(ProcessId, Box<Result<Done>>),
}

/// A batch whose worker has not finished, and what it has reported so far.
struct Running {
    batch: Batch,
    results: Results,
}

/// An engine at work.
struct Driver<'e, 'scope, 'env> {
    engine: Engine<'e>,
    testbed: &'env Testbed<'env>,
    scope: &'scope Scope<'scope, 'env>,
    sender: Sender<Message>,
    running: HashMap<ProcessId, Running>,
    stop: Option<Stop>,
    /// Tells the workers that `stop` is set.
    stopping: &'env AtomicBool,
}

impl Engine<'_> {
    /// Runs until nothing is left, or until it must stop; and ends the journal. Whatever goes wrong
    /// becomes the run's reason for stopping.
    pub fn drive(self) {
        let testbed = self.testbed;
        let stopping = AtomicBool::new(false);
        let (sender, receiver) = unbounded();
        thread::scope(|scope| {
            let mut driver = Driver {
                engine: self,
                testbed,
                scope,
                sender,
                running: HashMap::default(),
                stop: None,
                stopping: &stopping,
            };
            let driven = catch_panic(|| {
                driver.run_to_end(&receiver);
                Ok(())
            });
            if let Err(error) = driven {
                driver.stop_for(Stop::CannotRun(error.message));
            }
            driver.finish();
        });
    }
}

impl Driver<'_, '_, '_> {
    fn run_to_end(&mut self, receiver: &Receiver<Message>) {
        loop {
            if self.testbed.setup.is_interrupted() {
                self.stop_for(Stop::Interrupted);
            }
            self.start_batches();
            if self.engine.dispatcher.is_idle() {
                return;
            }
            match receiver.recv().expect("a sender is held here") {
                Message::Events(process, events) => self.take_events(process, events),
                Message::Done(process, done) => self.conclude(process, *done),
            }
        }
    }

    fn finish(mut self) {
        if self.stop.is_none() {
            self.stop = self.shortage().map(Stop::CannotRun);
        }
        let finished = vec![Event::Finished {
            duration: self.engine.began.elapsed(),
            stop: self.stop,
        }];
        // If this does not reach the disk, storing the run tries again and reports it.
        let _ = self.engine.journal.write(finished);
        self.engine.journal.record.settle();
        self.engine.observer.end();
    }

    /// The first reason stands, unless it is only `--fail-fast`.
    fn stop_for(&mut self, reason: Stop) {
        if self
            .stop
            .as_ref()
            .is_none_or(|stop| *stop == Stop::FailFast)
        {
            self.stop = Some(reason);
        }
        self.stopping.store(true, Ordering::Relaxed);
    }

    fn write(&mut self, events: Vec<Event>) {
        self.engine
            .observer
            .events(&self.engine.journal.record, &events);
        if let Err(why) = self.engine.journal.write(events) {
            self.stop_for(Stop::CannotRun(why.to_string()));
        }
    }

    fn start_batches(&mut self) {
        while self.stop.is_none() {
            let Some(batch) = self
                .engine
                .dispatcher
                .next(self.engine.began.elapsed().as_secs_f64())
            else {
                return;
            };
            if let Err(error) = self.start(&batch) {
                self.abandon(&batch, error.message);
            }
        }
    }

    fn abandon(&mut self, batch: &Batch, why: String) {
        self.engine
            .dispatcher
            .finish(batch, &Results::default(), &|_, _| None);
        self.stop_for(Stop::CannotRun(self.testbed.secrets.masked(why)));
    }

    fn start(&mut self, batch: &Batch) -> Result<()> {
        if let Some(Revision { queues, mut events }) =
            self.engine.workload.revise(self.engine.journal, batch)?
        {
            let consequences = self.engine.dispatcher.replace_stage(batch, queues);
            events.extend(self.notes_on_blocked(&consequences));
            self.write(events);
            return Ok(());
        }
        let journal = &*self.engine.journal;
        let process = ProcessId::at(journal.record.processes.len());
        let worker = Worker {
            testbed: self.testbed,
            plan: journal.record.plan.clone(),
            log: journal.log.clone(),
            kept_files: journal.kept_files.clone(),
            stopping: self.stopping,
            process,
            batch: batch.clone(),
            recipe: self.engine.workload.recipe(&journal.record.plan, batch)?,
        };
        let at = self.engine.began.elapsed();
        let sender = self.sender.clone();
        let work = move || {
            // If nobody listens, the run has stopped already.
            let done = catch_panic(|| {
                worker.run(&|events| drop(sender.send(Message::Events(process, events))))
            });
            let _ = sender.send(Message::Done(process, Box::new(done)));
        };
        thread::Builder::new()
            .spawn_scoped(self.scope, work)
            .doing(|| "start a thread")?;
        let Batch {
            suite,
            round,
            cases,
            allocation,
            origin,
            ..
        } = batch.clone();
        let devices = allocation
            .devices
            .iter()
            .map(|&at| self.testbed.host.devices[at].gpu.id.clone())
            .collect();
        self.write(vec![Event::Started(Start {
            suite,
            cases,
            round,
            slot: allocation.slot,
            devices,
            at,
            origin,
        })]);
        self.running.insert(
            process,
            Running {
                batch: batch.clone(),
                results: Results::default(),
            },
        );
        Ok(())
    }

    fn take_events(&mut self, process: ProcessId, events: Vec<Event>) {
        let Running { batch, results } = self.running.get_mut(&process).expect("it is running");
        let Engine {
            dispatcher,
            journal,
            fail_fast,
            ..
        } = &self.engine;
        let retries = |case, verdict| journal.record.plan.decision(case).retries_after(verdict);
        let mut ends_the_run = false;
        for event in &events {
            match event {
                Event::Attempt(attempt) => {
                    results.verdicts.push((attempt.case, attempt.verdict));
                    ends_the_run |= *fail_fast
                        && dispatcher.is_final_failure(
                            batch.round,
                            attempt.case,
                            attempt.verdict,
                            &retries,
                        );
                }
                Event::Problem(_) => {
                    results.has_error = true;
                    ends_the_run |= *fail_fast;
                }
                _ => {}
            }
        }
        if ends_the_run {
            self.stop_for(Stop::FailFast);
        }
        self.write(events);
    }

    fn conclude(&mut self, process: ProcessId, done: Result<Done>) {
        let Running { batch, mut results } = self.running.remove(&process).expect("it is running");
        let done = match done {
            Ok(done) => done,
            Err(error) => return self.abandon(&batch, error.message),
        };
        let mut events = Vec::new();
        if let Err(message) = self.read_resource_file(batch.suite, done.workspace) {
            let message = self.testbed.secrets.masked(message);
            events.push(Event::Problem(Problem {
                suite: batch.suite,
                process: Some(process),
                message,
                output: None,
            }));
        }
        results.startup = done.end.startup.as_secs_f64();
        results.duration = done.end.duration.as_secs_f64();
        results.lost = done.faults.iter().map(|(at, _)| *at).collect();
        let plan = &self.engine.journal.record.plan;
        let consequences = self
            .engine
            .dispatcher
            .finish(&batch, &results, &|case, verdict| {
                plan.decision(case).retries_after(verdict)
            });
        events.push(Event::Ended {
            process,
            end: done.end,
        });
        for (at, why) in done.faults {
            let device = self.testbed.host.devices[at].gpu.id.clone();
            events.push(Event::DeviceLost {
                process,
                device,
                why,
                voided: consequences.voided.clone(),
            });
        }
        events.extend(done.notes.into_iter().map(Event::Note));
        events.extend(self.notes_on_blocked(&consequences));
        self.write(events);
    }

    /// Takes the resources that a suite's process has described, if it is one that does.
    fn read_resource_file(
        &mut self,
        suite: SuiteId,
        workspace: Option<Workspace>,
    ) -> Result<(), String> {
        let path = &self.testbed.suite(suite).schedule.resource_file;
        let (Some(path), Some(workspace)) = (path, workspace) else {
            return Ok(());
        };
        let bytes = self.testbed.sandbox.read_shared(workspace, path);
        let file = bytes.and_then(|bytes| Ok(serde_json::from_slice::<ResourceFile>(&bytes)?));
        let file = file.map_err(|why| format!("cannot read the resource file {path}: {why}"))?;
        self.engine.dispatcher.capacity.pool = Some(file.pool());
        Ok(())
    }

    fn notes_on_blocked(&self, consequences: &Consequences) -> Vec<Event> {
        // Only a run's stages have set-ups, and those stages are its suites.
        let name = |stage: StageId| self.testbed.suite(SuiteId(stage.0)).case_name();
        let note = |blocked: &Blocked| {
            format!(
                "{} did not run, since its set-up {} failed",
                name(blocked.stage),
                name(blocked.by)
            )
        };
        consequences
            .blocked
            .iter()
            .map(note)
            .map(Event::Note)
            .collect()
    }

    /// Why work is left with nothing running, or why the host is no longer to be trusted.
    fn shortage(&self) -> Option<String> {
        let usable = self.engine.dispatcher.capacity.usable_gpus();
        if usable == 0 && !self.testbed.host.devices.is_empty() {
            return Some("no usable GPU is left".into());
        }
        let needs = self.engine.dispatcher.stranded()?;
        Some(if needs.gpus > usable {
            format!(
                "cases that need {} GPUs remain, and only {usable} can still be used",
                needs.gpus
            )
        } else {
            "cases remain that ask for more resources than the resource file has".into()
        })
    }
}
