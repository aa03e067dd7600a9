//! Carries the dispatcher's decisions out: a thread for each process, and one stream of events back.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use crossbeam_channel::{Sender, unbounded};
use foldhash::{HashMap, HashSet};
use rockrun_bundler::Suite;
use rockrun_registry::Context;

use crate::{
    Result, Session,
    capture::Log,
    dispatch::{Batch, Dispatcher, Results},
    framework::Member,
    launch::Placement,
    plan::Plan,
    process::{self, Job},
    record::{End, Event, Journal, Launch, Problem, Record, Start, Stop, Verdict},
    resources::{ResourceFile, describe_resources},
    sandbox::Ending,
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

/// What the dispatcher does not know about a batch.
pub(crate) struct Recipe {
    pub launch: Launch,
    pub workspace: Option<u32>,
    /// The process is stopped once these cases have ended. If there are none, it runs to its end.
    pub stop_after: HashSet<u32>,
}

pub(crate) struct Engine<'a> {
    pub session: &'a Session<'a>,
    pub recipe: &'a (dyn Fn(&Batch, &[Member]) -> Result<Recipe> + Sync),
    pub observer: &'a dyn Observer,
    pub fail_fast: bool,
}

enum Message {
    Events(u32, Vec<Event>),
    Done(u32, Result<Done>),
}

struct Done {
    end: End,
    workspace: Option<u32>,
    /// Devices that went bad, and how.
    faults: Vec<(usize, String)>,
}

impl Engine<'_> {
    /// Runs until nothing is left, or until it must stop; and ends the journal.
    pub fn drive(&self, mut dispatcher: Dispatcher, journal: &mut Journal, began: Instant) -> Result<()> {
        let (plan, log, stopping) = (journal.record.plan.clone(), journal.log.clone(), AtomicBool::new(false));
        let (sender, receiver) = unbounded();
        let (mut stop, mut running) = (None, HashMap::<u32, (Batch, Vec<(u32, Verdict)>)>::default());
        thread::scope(|scope| {
            let mut step = || -> Result<bool> {
                stop = stop.take().or(self.session.interrupted().then_some(Stop::Interrupted));
                stopping.store(stop.is_some(), Ordering::Relaxed);
                while let Some(batch) = stop.is_none().then(|| dispatcher.next(began.elapsed().as_secs_f64())).flatten()
                {
                    let (process, Batch { suite, round, cases, seat, origin, .. }) =
                        (journal.record.processes.len() as u32, batch.clone());
                    let devices = seat.devices.iter().map(|&at| self.session.host.devices[at].gpu.id.clone()).collect();
                    self.write(
                        journal,
                        vec![Event::Started(Start {
                            suite,
                            cases,
                            round,
                            slot: seat.slot,
                            devices,
                            at: began.elapsed(),
                            origin,
                        })],
                    )?;
                    running.insert(process, (batch.clone(), Vec::new()));
                    let (sender, output, shared) =
                        (sender.clone(), journal.output_folder(process), (&*plan, &*log, &stopping));
                    scope.spawn(move || {
                        let done = self.work(process, &batch, &output, shared, &sender);
                        // If nobody listens, the run has failed already.
                        let _ = sender.send(Message::Done(process, done));
                    });
                }
                if dispatcher.is_idle() {
                    return Ok(false);
                }
                match receiver.recv().expect("a sender is held here") {
                    Message::Events(process, events) => {
                        let (batch, verdicts) = running.get_mut(&process).expect("it is running");
                        let mut failed = false;
                        for event in &events {
                            if let Event::Attempt(attempt) = event {
                                verdicts.push((attempt.case, attempt.verdict));
                                failed |= self.fail_fast
                                    && dispatcher.is_final_failure(batch.round, attempt.case, attempt.verdict);
                            }
                            failed |= self.fail_fast && matches!(event, Event::Problem(_));
                        }
                        stop = stop.take().or(failed.then_some(Stop::FailFast));
                        self.write(journal, events)?;
                    }
                    Message::Done(process, done) => {
                        let (batch, verdicts) = running.remove(&process).expect("it is running");
                        match done {
                            Ok(done) => {
                                self.write(journal, self.conclude(&mut dispatcher, process, &batch, verdicts, done))?
                            }
                            Err(error) => {
                                dispatcher.finish(&batch, &Results { verdicts, ..Results::default() });
                                stop = Some(Stop::CannotRun(error.message));
                            }
                        }
                    }
                }
                Ok(true)
            };
            let ended = std::iter::repeat_with(&mut step).find(|going| !matches!(going, Ok(true)));
            stopping.store(true, Ordering::Relaxed);
            ended.expect("the loop ends only by finding")
        })?;
        let stop = stop.or_else(|| self.shortage(&dispatcher).map(Stop::CannotRun));
        self.write(journal, vec![Event::Finished { duration: began.elapsed(), stop }])?;
        journal.record.settle();
        self.observer.end();
        Ok(())
    }

    fn write(&self, journal: &mut Journal, events: Vec<Event>) -> Result<()> {
        self.observer.events(&journal.record, &events);
        journal.write(events)
    }

    /// Why work is left with nothing running, or why the host is no longer to be trusted.
    fn shortage(&self, dispatcher: &Dispatcher) -> Option<String> {
        let usable = dispatcher.places.usable_gpus();
        match dispatcher.stranded() {
            _ if usable == 0 && !self.session.host.devices.is_empty() => Some("no usable GPU is left".into()),
            Some(needs) if needs.gpus > usable => {
                Some(format!("cases that need {} GPUs remain, and only {usable} can still be used", needs.gpus))
            }
            Some(_) => Some("cases remain that ask for more resources than the resource file has".into()),
            None => None,
        }
    }

    fn work(
        &self,
        process: u32,
        batch: &Batch,
        output: &std::path::Path,
        (plan, log, stopping): (&Plan, &Log, &AtomicBool),
        sender: &Sender<Message>,
    ) -> Result<Done> {
        let session = self.session;
        let members: Vec<Member> = batch.cases.iter().map(|&id| plan.member(id)).collect();
        let Recipe { mut launch, workspace, stop_after } = (self.recipe)(batch, &members)?;
        describe_resources(&mut launch, &session.bundle.suites[batch.suite as usize], &batch.seat);
        let (folder, satisfied) = (session.folder()?, AtomicBool::new(false));
        let (mut awaited, mut suspect) = (stop_after.len(), false);
        let mut emit = |mut events: Vec<Event>| {
            // Whether anything happens after the last wanted case is a matter of timing.
            events.retain(|event| {
                let wanted = !satisfied.load(Ordering::Relaxed);
                if matches!(event, Event::Attempt(attempt) if stop_after.contains(&attempt.case)) {
                    awaited -= 1;
                    satisfied.store(awaited == 0, Ordering::Relaxed);
                }
                suspect |= matches!(event, Event::Problem(_))
                    || matches!(event, Event::Attempt(attempt) if attempt.verdict != Verdict::Passed);
                wanted
            });
            let _ = sender.send(Message::Events(process, events));
        };
        let should_stop =
            || stopping.load(Ordering::Relaxed) || satisfied.load(Ordering::Relaxed) || session.interrupted();
        let placement =
            Placement { suite: batch.suite, workspace, devices: &batch.seat.devices, folder: &folder, output };
        let job = Job {
            process,
            members: &members,
            launch: &launch,
            placement,
            log,
            should_stop: &should_stop,
            emit: &mut emit,
        };
        let (end, died) = process::execute(session, job).doing(|| "run a test process")?;
        Journal::keep_files(output, &session.secrets)?;
        // Tests that find no device often skip themselves, so skips call for a check too.
        let check = |&at: &usize| {
            let stuck = (!died).then(|| "a process on it cannot be killed".to_owned());
            Some((
                at,
                stuck.or_else(|| {
                    (suspect && end.ending != Ending::Stopped).then(|| session.host.fault(&session.host.devices[at]))?
                })?,
            ))
        };
        let faults = batch.seat.devices.iter().filter_map(check).collect();
        Ok(Done { end, workspace, faults })
    }

    fn conclude(
        &self,
        dispatcher: &mut Dispatcher,
        process: u32,
        batch: &Batch,
        verdicts: Vec<(u32, Verdict)>,
        done: Done,
    ) -> Vec<Event> {
        let (suites, mut events) = (&self.session.bundle.suites, Vec::new());
        if let Some((path, workspace)) =
            suites[batch.suite as usize].schedule.resource_file.as_ref().zip(done.workspace)
        {
            match self
                .session
                .sandbox
                .read_shared(workspace, path)
                .and_then(|bytes| Ok(serde_json::from_slice::<ResourceFile>(&bytes)?))
            {
                Ok(file) => dispatcher.places.pool = Some(file.pool()),
                Err(why) => {
                    let message = format!("cannot read the resource file {path}: {why}");
                    events.push(Event::Problem(Problem {
                        suite: batch.suite,
                        process: Some(process),
                        message,
                        output: None,
                    }));
                }
            }
        }
        let lost = done.faults.iter().map(|(at, _)| *at).collect();
        let results = Results {
            verdicts,
            startup: done.end.startup.as_secs_f64(),
            duration: done.end.duration.as_secs_f64(),
            lost,
        };
        let aftermath = dispatcher.finish(batch, &results);
        events.push(Event::Ended { process, end: done.end });
        for (at, why) in done.faults {
            let device = self.session.host.devices[at].gpu.id.clone();
            events.push(Event::DeviceLost { process, device, why, voided: aftermath.voided.clone() });
        }
        let name = |suite: u32| suites.get(suite as usize).map_or("", Suite::case_name);
        events.extend(aftermath.blocked.iter().map(|&(stage, set_up)| {
            Event::Note(format!("{} did not run, since its set-up {} failed", name(stage), name(set_up)))
        }));
        events
    }
}
