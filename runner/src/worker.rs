//! What one process's thread does: build the launch, follow the process, keep its files, and check its GPUs.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use foldhash::HashSet;
use rockrun_registry::IoResultExt;

use crate::{
    Result, Session,
    capture::Log,
    dispatch::Batch,
    framework::{
        Listing, Member, {self},
    },
    launch::Placement,
    plan::Plan,
    process::{
        Job, {self},
    },
    record::{CaseFlags, End, Event, KeptFiles, Launch, Verdict},
    resources::describe_resources,
    sandbox::Ending,
};

/// What the dispatcher does not know about a batch.
pub(crate) struct Recipe {
    pub launch: Launch,
    /// The suite's cases, if the launch has yet to be made to select the batch's.
    pub select_from: Option<Arc<Listing>>,
    pub workspace: Option<u32>,
    /// The process is stopped once these cases have ended. If there are none, it runs to its end.
    pub stop_after: HashSet<u32>,
}

pub(crate) struct Worker<'a> {
    pub session: &'a Session<'a>,
    pub plan: Arc<Plan>,
    pub log: Arc<Log>,
    pub kept_files: Arc<KeptFiles>,
    pub stopping: &'a AtomicBool,
    pub process: u32,
    pub batch: Batch,
    pub recipe: Recipe,
}

pub(crate) struct Done {
    pub end: End,
    pub workspace: Option<u32>,
    /// Devices that went bad, and how.
    pub faults: Vec<(usize, String)>,
    pub notes: Vec<String>,
}

impl Worker<'_> {
    pub fn run(&self, send: &dyn Fn(Vec<Event>)) -> Result<Done> {
        let session = self.session;
        let planned: Vec<Member> = self.batch.cases.iter().map(|&id| self.plan.member(id)).collect();
        let concealed = planned.iter().enumerate().filter(|(_, case)| case.flags.contains(CaseFlags::CONCEALED));
        let revealed: Vec<(usize, String)> =
            concealed.map(|(at, case)| (at, session.secrets.reveal(case.name))).collect();
        // A filter made from the real names must not be stored.
        let has_secret = self.recipe.select_from.as_ref().is_some_and(|listed| listed.has_secret(&session.secrets));
        let stored_launch =
            (has_secret || !revealed.is_empty()).then(|| self.launch(&planned, Some(&Listing::default())));
        let mut members = planned;
        for (at, name) in &revealed {
            members[*at].name = name;
        }
        let launch = self.launch(&members, self.recipe.select_from.as_deref());

        let satisfied = AtomicBool::new(false);
        let mut awaited = self.recipe.stop_after.len();
        let mut all_passed = true;
        let mut emit = |events: Vec<Event>| {
            let mut wanted = Vec::with_capacity(events.len());
            for event in events {
                all_passed &= is_good_news(&event);
                // Whether anything happens after the last wanted case is a matter of timing.
                if satisfied.load(Ordering::Relaxed) {
                    continue;
                }
                if matches!(&event, Event::Attempt(attempt) if self.recipe.stop_after.contains(&attempt.case)) {
                    awaited -= 1;
                    satisfied.store(awaited == 0, Ordering::Relaxed);
                }
                wanted.push(event);
            }
            send(wanted);
        };
        let should_stop =
            || self.stopping.load(Ordering::Relaxed) || satisfied.load(Ordering::Relaxed) || session.interrupted();
        let folder = session.folder()?;
        let output = self.kept_files.written_by(self.process);
        let workspace = self.recipe.workspace;
        let job = Job {
            process: self.process,
            members: &members,
            launch: &launch,
            stored_launch: stored_launch.as_ref().unwrap_or(&launch),
            placement: Placement {
                suite: self.batch.suite,
                workspace,
                devices: &self.batch.seat.devices,
                folder: &folder,
                output: &output,
            },
            log: &self.log,
            should_stop: &should_stop,
            emit: &mut emit,
        };
        let (end, died) = process::execute(session, job).doing(|| "run a test process")?;
        let notes = self.kept_files.keep(self.process, &session.secrets);
        let mut faults = Vec::new();
        for &at in &self.batch.seat.devices {
            if !died {
                faults.push((at, "a process on it cannot be killed".to_owned()));
            } else if !all_passed && end.ending != Ending::Stopped {
                faults.extend(session.host.fault(&session.host.devices[at]).map(|why| (at, why)));
            }
        }
        Ok(Done { end, workspace, faults, notes })
    }

    fn launch(&self, members: &[Member], select_from: Option<&Listing>) -> Launch {
        let suite = &self.session.bundle.suites[self.batch.suite as usize];
        let mut launch = self.recipe.launch.clone();
        if let Some(listed) = select_from {
            let framework = framework::of(suite);
            if self.batch.is_whole {
                framework.select_all(&mut launch, members, listed);
            } else {
                framework.select(&mut launch, members, listed);
            }
            framework.ask_for_reports(&mut launch, members);
        }
        describe_resources(&mut launch, suite, &self.batch.seat);
        launch
    }
}

/// Tests that find no device often skip themselves, so a skip too calls for a check of the GPUs.
fn is_good_news(event: &Event) -> bool {
    match event {
        Event::Problem(_) => false,
        Event::Attempt(attempt) => attempt.verdict == Verdict::Passed,
        _ => true,
    }
}
