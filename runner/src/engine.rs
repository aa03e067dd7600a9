//! Carries the dispatcher's decisions out: a thread for each process, and one stream of events back.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, Scope},
    time::Instant,
};

use crossbeam_channel::{Receiver, Sender, unbounded};
use foldhash::HashMap;
use rockrun_bundler::Suite;
use rockrun_registry::IoResultExt;

use crate::{
    Result, Session, catch_panic,
    dispatch::{Aftermath, Batch, Dispatcher, Queue, Results},
    plan::Plan,
    record::{Event, Journal, Problem, Record, Start, Stop},
    resources::ResourceFile,
    worker::{Done, Recipe, Worker},
};

/// Watches a run. The library itself prints nothing.
pub trait Observer: Sync {
    /// This many suites are about to be listed.
    fn listing(&self, _suites: usize) {}

    /// The plan is fixed, and this many cases are to run.
    fn begin(&self, _record: &Record, _cases: u64) {}

    /// These are about to be added to the record.
    fn events(&self, _record: &Record, _events: &[Event]) {}

    fn end(&self) {}
}

/// Watches nothing.
pub struct Quiet;

impl Observer for Quiet {}

/// What differs between a run and a replay.
pub(crate) trait Workload {
    fn recipe(&self, plan: &Plan, batch: &Batch) -> Result<Recipe>;

    /// Is asked before each batch starts, and may find that the batch's suite has other cases than were planned.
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
    pub session: &'a Session<'a>,
    pub workload: &'a mut dyn Workload,
    pub dispatcher: Dispatcher,
    pub journal: &'a mut Journal,
    pub observer: &'a dyn Observer,
    pub fail_fast: bool,
    pub began: Instant,
}

enum Message {
    Events(u32, Vec<Event>),
    Done(u32, Result<Done>),
}

/// A batch whose worker has not finished, and what it has reported so far.
struct Running {
    batch: Batch,
    results: Results,
}

/// An engine at work.
struct Driver<'e, 'scope, 'env> {
    engine: Engine<'e>,
    session: &'env Session<'env>,
    scope: &'scope Scope<'scope, 'env>,
    sender: Sender<Message>,
    running: HashMap<u32, Running>,
    stop: Option<Stop>,
    /// Tells the workers that `stop` is set.
    stopping: &'env AtomicBool,
}

impl Engine<'_> {
    /// Runs until nothing is left, or until it must stop; and ends the journal. Whatever goes wrong becomes the run's reason for stopping.
    pub fn drive(self) {
        let session = self.session;
        let stopping = AtomicBool::new(false);
        let (sender, receiver) = unbounded();
        thread::scope(|scope| {
            let mut driver = Driver {
                engine: self,
                session,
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
            if self.session.interrupted() {
                self.stop_for(Stop::Interrupted);
            }
            self.start_batches();
            if self.engine.dispatcher.is_idle() {
                return;
            }
            match receiver.recv().expect("a sender is held here") {
                Message::Events(process, events) => self.take_events(process, events),
                Message::Done(process, done) => self.conclude(process, done),
            }
        }
    }

    fn finish(mut self) {
        if self.stop.is_none() {
            self.stop = self.shortage().map(Stop::CannotRun);
        }
        let finished = vec![Event::Finished { duration: self.engine.began.elapsed(), stop: self.stop }];
        // If this does not reach the disk, storing the run tries again and reports it.
        let _ = self.engine.journal.write(finished);
        self.engine.journal.record.settle();
        self.engine.observer.end();
    }

    /// The first reason stands, unless it is only `--fail-fast`.
    fn stop_for(&mut self, reason: Stop) {
        if self.stop.as_ref().is_none_or(|stop| *stop == Stop::FailFast) {
            self.stop = Some(reason);
        }
        self.stopping.store(true, Ordering::Relaxed);
    }

    fn write(&mut self, events: Vec<Event>) {
        self.engine.observer.events(&self.engine.journal.record, &events);
        if let Err(why) = self.engine.journal.write(events) {
            self.stop_for(Stop::CannotRun(why.to_string()));
        }
    }

    fn start_batches(&mut self) {
        while self.stop.is_none() {
            let Some(batch) = self.engine.dispatcher.next(self.engine.began.elapsed().as_secs_f64()) else { return };
            if let Err(error) = self.start(&batch) {
                self.abandon(&batch, error.message);
            }
        }
    }

    fn abandon(&mut self, batch: &Batch, why: String) {
        self.engine.dispatcher.finish(batch, &Results::default(), &|_, _| None);
        self.stop_for(Stop::CannotRun(self.session.secrets.masked(why)));
    }

    fn start(&mut self, batch: &Batch) -> Result<()> {
        if let Some(Revision { queues, mut events }) = self.engine.workload.revise(self.engine.journal, batch)? {
            let aftermath = self.engine.dispatcher.replace_stage(batch, queues);
            events.extend(self.notes_on_blocked(&aftermath));
            self.write(events);
            return Ok(());
        }
        let journal = &*self.engine.journal;
        let process = journal.record.processes.len() as u32;
        let worker = Worker {
            session: self.session,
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
            let done = catch_panic(|| worker.run(&|events| drop(sender.send(Message::Events(process, events)))));
            let _ = sender.send(Message::Done(process, done));
        };
        thread::Builder::new().spawn_scoped(self.scope, work).doing(|| "start a thread")?;
        let Batch { suite, round, cases, seat, origin, .. } = batch.clone();
        let devices = seat.devices.iter().map(|&at| self.session.host.devices[at].gpu.id.clone()).collect();
        self.write(vec![Event::Started(Start { suite, cases, round, slot: seat.slot, devices, at, origin })]);
        self.running.insert(process, Running { batch: batch.clone(), results: Results::default() });
        Ok(())
    }

    fn take_events(&mut self, process: u32, events: Vec<Event>) {
        let Running { batch, results } = self.running.get_mut(&process).expect("it is running");
        let Engine { dispatcher, journal, fail_fast, .. } = &self.engine;
        let retries = |case, verdict| journal.record.plan.decision(case).retries_after(verdict);
        let mut ends_the_run = false;
        for event in &events {
            match event {
                Event::Attempt(attempt) => {
                    results.verdicts.push((attempt.case, attempt.verdict));
                    ends_the_run |=
                        *fail_fast && dispatcher.is_final_failure(batch.round, attempt.case, attempt.verdict, &retries);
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

    fn conclude(&mut self, process: u32, done: Result<Done>) {
        let Running { batch, mut results } = self.running.remove(&process).expect("it is running");
        let done = match done {
            Ok(done) => done,
            Err(error) => return self.abandon(&batch, error.message),
        };
        let mut events = Vec::new();
        if let Err(message) = self.read_resource_file(batch.suite, done.workspace) {
            let message = self.session.secrets.masked(message);
            events.push(Event::Problem(Problem { suite: batch.suite, process: Some(process), message, output: None }));
        }
        results.startup = done.end.startup.as_secs_f64();
        results.duration = done.end.duration.as_secs_f64();
        results.lost = done.faults.iter().map(|(at, _)| *at).collect();
        let plan = &self.engine.journal.record.plan;
        let aftermath = self
            .engine
            .dispatcher
            .finish(&batch, &results, &|case, verdict| plan.decision(case).retries_after(verdict));
        events.push(Event::Ended { process, end: done.end });
        for (at, why) in done.faults {
            let device = self.session.host.devices[at].gpu.id.clone();
            events.push(Event::DeviceLost { process, device, why, voided: aftermath.voided.clone() });
        }
        events.extend(done.notes.into_iter().map(Event::Note));
        events.extend(self.notes_on_blocked(&aftermath));
        self.write(events);
    }

    /// Takes the resources that a suite's process has described, if it is one that does.
    fn read_resource_file(&mut self, suite: u32, workspace: Option<u32>) -> Result<(), String> {
        let path = &self.session.bundle.suites[suite as usize].schedule.resource_file;
        let (Some(path), Some(workspace)) = (path, workspace) else { return Ok(()) };
        let bytes = self.session.sandbox.read_shared(workspace, path);
        let file = bytes.and_then(|bytes| Ok(serde_json::from_slice::<ResourceFile>(&bytes)?));
        let file = file.map_err(|why| format!("cannot read the resource file {path}: {why}"))?;
        self.engine.dispatcher.places.pool = Some(file.pool());
        Ok(())
    }

    fn notes_on_blocked(&self, aftermath: &Aftermath) -> Vec<Event> {
        let name = |suite: u32| self.session.bundle.suites.get(suite as usize).map_or("", Suite::case_name);
        let note = |&(stage, set_up): &(u32, u32)| {
            format!("{} did not run, since its set-up {} failed", name(stage), name(set_up))
        };
        aftermath.blocked.iter().map(note).map(Event::Note).collect()
    }

    /// Why work is left with nothing running, or why the host is no longer to be trusted.
    fn shortage(&self) -> Option<String> {
        let usable = self.engine.dispatcher.places.usable_gpus();
        if usable == 0 && !self.session.host.devices.is_empty() {
            return Some("no usable GPU is left".into());
        }
        let needs = self.engine.dispatcher.stranded()?;
        Some(if needs.gpus > usable {
            format!("cases that need {} GPUs remain, and only {usable} can still be used", needs.gpus)
        } else {
            "cases remain that ask for more resources than the resource file has".into()
        })
    }
}
