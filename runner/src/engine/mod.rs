//! Carries the dispatcher's decisions out: a thread for each process, and one stream of events
//! back.

mod results;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, Scope},
    time::Instant,
};

use crossbeam_channel::{Receiver, Sender, unbounded};
use foldhash::HashMap;
use rockrun_bundler::SuiteId;
use rockrun_dispatch::{Batch, Blocked, Consequences, Dispatcher, Queue, Results, StageId};
use rockrun_framework::Inside;
use rockrun_record::{Attempt, CaseId, Event, Journal, Log, Plan, ProcessId, Start, Stop, Verdict};
use rockrun_registry::IoResultExt;

use crate::{
    Observer, Result, catch_panic,
    found::Opened,
    testbed::Testbed,
    worker::{Disobeyed, Done, Recipe, Worker},
};

/// What differs between a run and a replay.
pub(crate) trait Workload {
    fn recipe(&self, plan: &Plan, batch: &Batch) -> Result<Recipe>;

    /// Takes the cases that ran inside a batch's one case.
    fn open(&mut self, plan: &Plan, batch: &Batch, inside: Inside) -> Result<Opened>;

    /// Is asked before each batch starts, and may find that the batch's suite has other cases than
    /// were planned.
    fn list_again(&mut self, _plan: &Plan, _log: &Log, _batch: &Batch) -> Result<Option<Change>> {
        Ok(None)
    }

    /// Chooses a plainer way to run the suite of a batch whose program disobeyed.
    fn start_over(
        &mut self,
        _plan: &Plan,
        _batch: &Batch,
        _disobeyed: Disobeyed,
    ) -> Result<Change> {
        Ok(Change::GiveUp(Vec::new()))
    }

    /// All that a suite is to run, after a [`Change::Requeue`].
    fn queues(&self, _plan: &Plan, _suite: SuiteId) -> Vec<Queue> {
        Vec::new()
    }
}

/// What becomes of a suite, in place of all that it was to run. The events are recorded first.
pub(crate) enum Change {
    Requeue(Vec<Event>),
    GiveUp(Vec<Event>),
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
    /// Each with how many cases began before it.
    verdicts: Vec<(u32, CaseId, Verdict)>,
    /// Its attempts that went wrong, if it may share a GPU.
    failures: Vec<Attempt>,
    has_error: bool,
    was_held_up: bool,
    /// Tells its worker to stop it.
    stopping: Arc<AtomicBool>,
    /// Its suite has started over.
    is_superseded: bool,
}

/// An engine at work.
struct Driver<'e, 'scope, 'env> {
    engine: Engine<'e>,
    testbed: &'env Testbed<'env>,
    scope: &'scope Scope<'scope, 'env>,
    sender: Sender<Message>,
    running: HashMap<ProcessId, Running>,
    stop: Option<Stop>,
    /// The plan as of the last change to what is queued. Workers hold this one, so that the
    /// record's can grow without being copied.
    plan: Arc<Plan>,
}

impl Engine<'_> {
    /// Runs until nothing is left, or until it must stop; and ends the journal. Whatever goes wrong
    /// becomes the run's reason for stopping.
    pub fn drive(self) {
        let testbed = self.testbed;
        let plan = self.journal.record.plan.clone();
        let (sender, receiver) = unbounded();
        thread::scope(|scope| {
            let mut driver = Driver {
                engine: self,
                testbed,
                scope,
                sender,
                running: HashMap::default(),
                stop: None,
                plan,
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
        for running in self.running.values() {
            running.stopping.store(true, Ordering::Relaxed);
        }
    }

    fn write(&mut self, events: Vec<Event>) {
        if events.is_empty() {
            return;
        }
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

    /// Takes back `batch`, and all else that its suite has queued.
    fn change_suite(&mut self, batch: &Batch, change: Change) {
        let queues = match change {
            Change::Requeue(events) => {
                self.write(events);
                self.plan = self.engine.journal.record.plan.clone();
                self.engine.workload.queues(&self.plan, batch.suite)
            }
            Change::GiveUp(events) => {
                self.write(events);
                Vec::new()
            }
        };
        let consequences = self.engine.dispatcher.replace_stage(batch, queues);
        self.write(self.notes_on_blocked(&consequences));
    }

    /// Sets aside all that a suite has done, since its program does not do as it is asked.
    fn start_over(&mut self, batch: &Batch, disobeyed: Disobeyed) -> Result<()> {
        let record = &self.engine.journal.record;
        let change = self
            .engine
            .workload
            .start_over(&record.plan, batch, disobeyed)?;
        let own = record
            .process_ids()
            .filter(|&id| record.process(id).start.suite == batch.suite);
        self.write(own.map(Event::Superseded).collect());
        for running in self.running.values_mut() {
            if running.batch.suite == batch.suite {
                running.is_superseded = true;
                running.stopping.store(true, Ordering::Relaxed);
            }
        }
        self.change_suite(batch, change);
        Ok(())
    }

    fn start(&mut self, batch: &Batch) -> Result<()> {
        let journal = &*self.engine.journal;
        if let Some(change) =
            self.engine
                .workload
                .list_again(&journal.record.plan, &journal.log, batch)?
        {
            self.change_suite(batch, change);
            return Ok(());
        }
        let stopping = Arc::new(AtomicBool::new(false));
        let process = ProcessId::at(journal.record.processes.len());
        let worker = Worker {
            testbed: self.testbed,
            plan: self.plan.clone(),
            log: journal.log.clone(),
            kept_files: journal.kept_files.clone(),
            footprints: journal.footprints.clone(),
            stopping: stopping.clone(),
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
        self.running.insert(
            process,
            Running {
                batch: batch.clone(),
                verdicts: Vec::new(),
                failures: Vec::new(),
                has_error: false,
                was_held_up: false,
                stopping,
                is_superseded: false,
            },
        );
        self.write(vec![Event::Started(Start {
            suite,
            cases,
            round,
            slot: allocation.slot,
            devices,
            at,
            origin,
            gpu_company: allocation.company,
        })]);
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
