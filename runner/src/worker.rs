//! What one process's thread does: build the launch, follow the process, keep its files, and check
//! its GPUs.

use crate::pins::{escapes_of, keep_readings};
use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use foldhash::HashSet;
use rockrun_dispatch::Batch;
use rockrun_framework as framework;
use rockrun_framework::{Disobedience, Inside, Listing, Member, Tracker};
use rockrun_host::DeviceId;
use rockrun_record::{
    Backtrace, CaseFlags, CaseId, Conditions, End, Escape, Event, FootprintTable, KeptFiles,
    LAUNCH, Launch, Log, Plan, ProcessId, Secrets, Verdict,
};
use rockrun_registry::IoResultExt;
use rockrun_sandbox::{Ending, Workspace};

use crate::{
    Result, footprints,
    launch::{Placement, invocation_of},
    plan::filter_of,
    process::{self, Executed, Gauges, Job},
    resources::describe_resources,
    testbed::Testbed,
};

/// What the dispatcher does not know about a batch.
#[derive(Default)]
pub(crate) struct Recipe {
    pub launch: Launch,
    /// The suite's cases, if the launch has yet to be made to select the batch's.
    pub select_from: Option<Arc<Listing>>,
    /// The names of the cases to leave out of an entry that runs whole.
    pub excluded: Vec<String>,
    /// Its framework cannot connect to rockrun.
    pub has_no_channel: bool,
    pub workspace: Option<Workspace>,
    /// The process is stopped once these cases have ended. If there are none, it runs to its end.
    pub stop_after: HashSet<CaseId>,
    /// In a replay, the clock readings that the process is to get.
    pub clocks: Option<Vec<u8>>,
    /// What its footprint is stored with.
    pub conditions: Conditions,
}

pub(crate) struct Worker<'a> {
    pub testbed: &'a Testbed<'a>,
    pub plan: Arc<Plan>,
    pub log: Arc<Log>,
    pub kept_files: Arc<KeptFiles>,
    pub footprints: Arc<FootprintTable>,
    pub stopping: Arc<AtomicBool>,
    pub process: ProcessId,
    pub batch: Batch,
    pub recipe: Recipe,
}

pub(crate) struct Done {
    pub end: End,
    pub workspace: Option<Workspace>,
    /// Devices that went bad, and how.
    pub faults: Vec<(DeviceId, String)>,
    pub notes: Vec<String>,
    pub has_bad_exit: bool,
    pub inside: Option<Inside>,
    pub disobeyed: Option<Disobeyed>,
}

pub(crate) struct Disobeyed {
    pub how: Disobedience,
    /// The size of a batch that can be asked for in a plainer way, if this one was not.
    pub plainer_batch: Option<usize>,
}

impl Worker<'_> {
    pub fn run(&self, send: &dyn Fn(Vec<Event>)) -> Result<Done> {
        let secrets = &self.testbed.secrets;
        let planned: Vec<Member> = self
            .batch
            .cases
            .iter()
            .map(|&id| Member::of(&self.plan, id))
            .collect();
        let real_names = real_names(&planned, secrets);
        let listed = self.recipe.select_from.as_deref();

        // A filter made from names that hold a secret must not be stored.
        let has_secret =
            !real_names.is_empty() || listed.is_some_and(|listed| listed.has_secret(secrets));
        let concealed_launch = has_secret.then(|| self.launch(&planned, Some(&Listing::default())));
        let members = with_real_names(planned, &real_names);
        let launch = self.launch(&members, listed);
        let stored = self
            .log
            .append(&LAUNCH.encode(concealed_launch.as_ref().unwrap_or(&launch)));
        send(vec![Event::Launched {
            process: self.process,
            launch: stored.doing(|| "write the log")?,
        }]);

        let news = News::new(&self.recipe.stop_after);
        let mut executed = self.execute(&launch, &members, &news, send)?;
        self.keep_pins(&mut executed).doing(|| "write the log")?;
        if executed.went_wrong {
            let backtrace = Backtrace {
                stacks: std::mem::take(&mut executed.stacks),
            };
            executed.end.stacks = backtrace
                .store(&self.log, secrets)
                .doing(|| "write the log")?;
        }
        let mut notes = self.kept_files.keep(self.process, secrets);
        if executed.went_wrong
            && let Some(observed) = &executed.observed
        {
            // These only add to a failure's report, so the run goes on without them.
            let lacking =
                footprints::lacking_paths(self.testbed, self.batch.suite, &observed.touches);
            notes.extend(
                lacking
                    .into_iter()
                    .flatten()
                    .map(|note| secrets.masked(note)),
            );
        }
        if let Err(why) = self.keep_footprint(&mut executed) {
            notes.push(secrets.masked(format!(
                "process {} has no footprint: {}",
                self.process, why.message
            )));
        }
        let faults = self.faults(&executed, &news);
        let disobeyed = self.disobeyed(
            executed.disobedience,
            &executed.end,
            &launch,
            &members,
            &news,
        );
        Ok(Done {
            end: executed.end,
            workspace: self.recipe.workspace,
            faults,
            notes,
            has_bad_exit: executed.has_bad_exit,
            inside: executed.inside,
            disobeyed,
        })
    }

    fn execute(
        &self,
        launch: &Launch,
        members: &[Member],
        news: &News,
        send: &dyn Fn(Vec<Event>),
    ) -> Result<Executed> {
        let testbed = self.testbed;
        let suite = testbed.suite(self.batch.suite);
        let placement = Placement {
            suite: self.batch.suite,
            workspace: self.recipe.workspace,
            devices: &self.batch.allocation.devices,
            folder: &testbed
                .sandbox
                .new_folder()
                .doing(|| "run a test process")?,
            output: &self.kept_files.written_by(self.process),
        };
        let mut invocation = invocation_of(testbed, launch, placement)?;
        if let Some(pins) = &mut invocation.pins {
            pins.recorded = self.recipe.clocks.clone();
            pins.reports_crashes = true;
        }
        let mut tracker = Tracker::new(
            members,
            framework::of(suite),
            self.batch.suite,
            self.process,
            &self.log,
            &testbed.secrets,
        );
        tracker.can_start_over = self.batch.origin.is_none();
        tracker.can_repeat_cases =
            tracker.can_start_over && !self.batch.is_trial && self.recipe.workspace.is_none();
        let job = Job {
            invocation,
            gauges: Gauges {
                root: testbed.host.root.clone(),
                devices: self
                    .batch
                    .allocation
                    .devices
                    .iter()
                    .map(|&id| testbed.host.devices[id].clone())
                    .collect(),
                is_alone: !self.batch.needs.may_share_gpu(),
            },
            channel: launch.channel,
            suite,
            tracker,
            echo: process::Echo::new(&suite.name, &testbed.secrets, testbed.setup.observer),
            startup_timeout: testbed.setup.startup_timeout,
            interrupt: testbed.setup.interrupt,
            should_stop: &|| {
                self.stopping.load(Ordering::Relaxed)
                    || news.has_enough()
                    || testbed.setup.is_interrupted()
            },
            emit: &mut |events| send(news.take_in(events)),
        };
        Ok(process::execute(&testbed.sandbox, job).doing(|| "run a test process")?)
    }

    fn disobeyed(
        &self,
        how: Option<Disobedience>,
        end: &End,
        launch: &Launch,
        members: &[Member],
        news: &News,
    ) -> Option<Disobeyed> {
        let framework = framework::of(self.testbed.suite(self.batch.suite));
        let plainer_batch = framework.plainer_batch(launch, members);
        // A program may also refuse an argument that it does not know.
        let may_have_refused = plainer_batch.is_some()
            && self.batch.origin.is_none()
            && !news.has_attempt.get()
            && matches!(end.ending, Ending::Exit(_));
        let how = match how {
            Some(how) => how,
            None if may_have_refused => Disobedience::Missing(members[0].name.into()),
            None => return None,
        };
        Some(Disobeyed { how, plainer_batch })
    }

    fn keep_footprint(&self, executed: &mut Executed) -> Result<()> {
        let Some(observed) = executed.observed.take() else {
            return Ok(());
        };
        let mut conditions = self.recipe.conditions.clone();
        if executed.inside.is_none() {
            conditions.policy = None;
        }
        let id = footprints::record(
            self.testbed,
            self.batch.suite,
            observed,
            conditions,
            &self.footprints,
        )?;
        executed.end.footprint = Some(id);
        Ok(())
    }

    /// Keeps the clock readings of a process that went wrong, and what was not pinned.
    fn keep_pins(&self, executed: &mut Executed) -> std::io::Result<()> {
        let is_replay = self.batch.origin.is_some();
        if !executed.went_wrong && !is_replay {
            return Ok(());
        }
        let end = &mut executed.end;
        end.escapes = escapes_of(
            executed.pin_file.as_ref(),
            self.testbed.suite(self.batch.suite),
            &self.testbed.secrets,
        );
        let Some(file) = &executed.pin_file else {
            return Ok(());
        };
        if is_replay && self.recipe.clocks.is_none() {
            end.escapes.push(Escape::NoReadings);
        }
        if executed.went_wrong {
            end.clocks = keep_readings(file, &self.log)?;
            if end.clocks.is_none() {
                end.escapes.push(Escape::ProcessFull);
            }
        }
        Ok(())
    }

    /// The process's GPUs that can no longer be trusted, each with why.
    fn faults(&self, executed: &Executed, news: &News) -> Vec<(DeviceId, String)> {
        let host = &self.testbed.host;
        let is_interrupted = || self.testbed.setup.is_interrupted();
        let mut faults = Vec::new();
        for &device in &self.batch.allocation.devices {
            if executed.is_stuck {
                faults.push((device, "a process on it cannot be killed".to_owned()));
            } else if !(news.all_passed.get()
                && executed.inside.as_ref().is_none_or(has_only_passes))
                && executed.end.ending != Ending::Stopped
                && let Some(why) = host.fault(&host.devices[device], &is_interrupted)
            {
                faults.push((device, why));
            }
        }
        faults
    }

    fn launch(&self, members: &[Member], select_from: Option<&Listing>) -> Launch {
        let suite = self.testbed.suite(self.batch.suite);
        let mut launch = self.recipe.launch.clone();
        if let Some(listed) = select_from {
            let framework = framework::of(suite);
            if members[0].flags.contains(CaseFlags::WHOLE) {
                let excluded: Vec<&str> = self.recipe.excluded.iter().map(String::as_str).collect();
                framework.select_entry(&mut launch, &filter_of(suite, members[0].name), &excluded);
            } else if self.batch.is_whole {
                framework.select_all(&mut launch, members, listed);
            } else {
                framework.select(&mut launch, members, listed);
            }
            framework.ask_for_reports(suite, &mut launch, members);
            if self.recipe.has_no_channel {
                framework::do_without_channel(&mut launch);
            }
            launch.argv.splice(..0, self.testbed.under.iter().cloned());
        }
        describe_resources(&mut launch, suite, &self.batch.allocation);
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

fn has_only_passes(inside: &Inside) -> bool {
    inside.whole.verdict == Verdict::Passed
        && inside
            .cases
            .iter()
            .all(|case| case.report.verdict == Verdict::Passed)
}

/// What a process has reported so far.
struct News<'a> {
    stop_after: &'a HashSet<CaseId>,
    /// How many of those cases have ended.
    ended: Cell<usize>,
    all_passed: Cell<bool>,
    has_attempt: Cell<bool>,
}

impl<'a> News<'a> {
    fn new(stop_after: &'a HashSet<CaseId>) -> Self {
        Self {
            stop_after,
            ended: Cell::new(0),
            all_passed: Cell::new(true),
            has_attempt: Cell::new(false),
        }
    }

    fn has_enough(&self) -> bool {
        !self.stop_after.is_empty() && self.ended.get() == self.stop_after.len()
    }

    /// Returns the events that are to be recorded. What comes after the last wanted case is a
    /// matter of timing.
    fn take_in(&self, mut events: Vec<Event>) -> Vec<Event> {
        events.retain(|event| {
            if !is_good_news(event) {
                self.all_passed.set(false);
            }
            if matches!(event, Event::Attempt(_)) {
                self.has_attempt.set(true);
            }
            let is_wanted = !self.has_enough();
            if matches!(event, Event::Attempt(attempt) if is_wanted && self.stop_after.contains(&attempt.case)) {
                self.ended.set(self.ended.get() + 1);
            }
            is_wanted
        });
        events
    }
}

/// The real name of each case whose name in the plan has placeholders for secrets, with its
/// position.
pub(crate) fn real_names(members: &[Member], secrets: &Secrets) -> Vec<(usize, String)> {
    let concealed = members
        .iter()
        .enumerate()
        .filter(|(_, case)| case.flags.contains(CaseFlags::CONCEALED));
    concealed
        .map(|(at, case)| (at, secrets.reveal(case.name)))
        .collect()
}

pub(crate) fn with_real_names<'a>(
    mut members: Vec<Member<'a>>,
    names: &'a [(usize, String)],
) -> Vec<Member<'a>> {
    for (at, name) in names {
        members[*at].name = name;
    }
    members
}
