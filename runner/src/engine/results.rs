//! Takes in what workers report: into the journal, and to the dispatcher.

use std::sync::atomic::Ordering;

use rockrun_bundler::SuiteId;
use rockrun_dispatch::{Batch, Results};
use rockrun_record::{Attempt, Event, Problem, ProcessId, Stop};
use rockrun_sandbox::{Ending, Workspace};

use super::{Driver, Running};
use crate::{Result, findings::event_of, resources::ResourceFile, worker::Done};

fn failures_among(events: &[Event]) -> impl Iterator<Item = Attempt> {
    events.iter().filter_map(|event| match event {
        Event::Attempt(attempt) if attempt.verdict.is_bad() => Some(attempt.clone()),
        _ => None,
    })
}

impl Driver<'_, '_, '_> {
    pub(super) fn take_events(&mut self, process: ProcessId, mut events: Vec<Event>) {
        let running = self.running.get_mut(&process).expect("it is running");
        if running.is_superseded {
            events.retain(|event| matches!(event, Event::Launched { .. }));
        }
        let plan = &self.engine.journal.record.plan;
        let retries = |case, verdict| plan.decision(case).retries_after(verdict);
        let mut has_failed = false;
        for event in &events {
            match event {
                Event::Attempt(attempt) if attempt.void => running.was_held_up = true,
                Event::Attempt(attempt) => {
                    running
                        .verdicts
                        .push((attempt.order, attempt.case, attempt.verdict));
                    let may_share_gpu = running.batch.needs.may_share_gpu();
                    if may_share_gpu && attempt.verdict.is_bad() {
                        running.failures.push(attempt.clone());
                    }
                    if !self.engine.fail_fast
                        || running.batch.is_trial
                        || may_share_gpu
                        || !self.engine.dispatcher.is_final_failure(
                            running.batch.round,
                            attempt.case,
                            attempt.verdict,
                            &retries,
                        )
                    {
                        continue;
                    }
                    if attempt.may_be_tried_alone(plan) {
                        // The trial that decides need not wait for the rest of the batch.
                        running.stopping.store(true, Ordering::Relaxed);
                    } else {
                        has_failed = true;
                    }
                }
                Event::Problem(_) => running.has_error = true,
                _ => {}
            }
        }
        if has_failed {
            self.stop_for(Stop::FailFast);
        }
        self.write(events);
    }

    pub(super) fn conclude(&mut self, process: ProcessId, done: Result<Done>) {
        let running = self.running.remove(&process).expect("it is running");
        let batch = running.batch.clone();
        if let Err(error) = done.and_then(|done| self.take_results(process, running, done)) {
            self.abandon(&batch, error.message);
        }
    }

    /// If this fails, the dispatcher still has the batch.
    fn take_results(&mut self, process: ProcessId, mut running: Running, done: Done) -> Result<()> {
        running.verdicts.sort_by_key(|&(order, ..)| order);
        let batch = &running.batch;
        let mut results = Results {
            process,
            verdicts: running
                .verdicts
                .iter()
                .map(|&(_, case, verdict)| (case, verdict))
                .collect(),
            startup: done.end.startup.as_secs_f64(),
            duration: done.end.duration.as_secs_f64(),
            lost: done.faults.iter().map(|(at, _)| *at).collect(),
            has_error: running.has_error,
            was_held_up: running.was_held_up,
            has_bad_exit: done.has_bad_exit,
            was_stopped: done.end.ending == Ending::Stopped,
            ..Results::default()
        };
        let mut events = vec![Event::Ended {
            process,
            end: done.end,
        }];
        events.extend(done.notes.into_iter().map(Event::Note));
        self.write(events);
        let mut is_opened = false;
        if !running.is_superseded {
            // A program that has lost its GPU is excused.
            if let Some(disobeyed) = done.disobeyed
                && results.lost.is_empty()
            {
                return self.start_over(batch, disobeyed);
            }
            if let Some(inside) = done.inside {
                let opened =
                    self.engine
                        .workload
                        .open(&self.engine.journal.record.plan, batch, inside)?;
                results.verdicts.push((batch.cases[0], opened.verdict));
                is_opened = true;
                // The observer is to know a case before it hears of an attempt at it.
                self.write(opened.revision);
                running.failures.extend(failures_among(&opened.attempts));
                self.write(opened.attempts);
            }
            if batch.needs.may_share_gpu() {
                self.look_for_lack_of_memory(batch, &running.failures, &mut results);
            }
            if let Err(message) = self.read_resource_file(batch.suite, done.workspace) {
                let message = self.testbed.secrets.masked(message);
                results.has_error = true;
                self.write(vec![Event::Problem(Problem {
                    suite: batch.suite,
                    process: Some(process),
                    message,
                    output: None,
                })]);
            }
        }

        let plan = &self.engine.journal.record.plan;
        let retries = |case, verdict| plan.decision(case).retries_after(verdict);
        let consequences = self.engine.dispatcher.finish(batch, &results, &retries);
        let mut events = self.notes_on_blocked(&consequences);
        if is_opened && !consequences.voided.is_empty() {
            events.push(Event::Superseded(process));
        }
        for (at, why) in done.faults {
            let device = self.testbed.host.devices[at].gpu.id.clone();
            events.push(Event::DeviceLost {
                process,
                device,
                why,
                voided: consequences.voided.clone(),
            });
        }
        for finding in consequences.findings {
            events.push(event_of(finding, plan, batch.suite));
        }
        self.write(events);
        if consequences.fails && self.engine.fail_fast {
            self.stop_for(Stop::FailFast);
        }
        Ok(())
    }

    fn look_for_lack_of_memory(&self, batch: &Batch, failures: &[Attempt], results: &mut Results) {
        let record = &self.engine.journal.record;
        if let [only] = batch.cases[..] {
            // Its failures may be those of the cases inside it.
            if !failures.is_empty() && failures.iter().all(|attempt| record.lacked_memory(attempt))
            {
                results.lacked_memory.insert(only);
            }
        } else {
            let lacking = failures
                .iter()
                .filter(|attempt| record.lacked_memory(attempt));
            results
                .lacked_memory
                .extend(lacking.map(|attempt| attempt.case));
        }
        let has_other_failure = failures
            .iter()
            .any(|attempt| !record.lacked_memory(attempt));
        results.error_is_lack_of_memory = results.has_error
            && !has_other_failure
            && record.process_lacked_memory(results.process);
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
        self.engine.dispatcher.capacity.set_pool(file.pool());
        Ok(())
    }
}
