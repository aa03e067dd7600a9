//! Runs recorded processes again, and measures how like the record they came out.

mod bisect;
mod compare;
mod execute;
mod interact;
mod minimize;
mod patch;
mod targets;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use rockrun_registry::Digest;

use self::targets::{targets, with_fixtures};
pub use self::{
    bisect::{Bisection, Probe, bisect},
    compare::{Comparison, Likeness},
    minimize::Minimized,
    targets::Target,
};
use crate::{
    Error, Result, Session, Setup,
    framework::Listing,
    host::{Difference, HostFacts},
    plan::{Expression, Order},
    record::{CaseFlags, Concluded, Launch, Record},
};

pub struct Replay<'a> {
    pub targets: Vec<Target>,
    /// What the recorded run had and this one lacks, a line each.
    pub lacking: Vec<String>,
    /// How this host differs from the recorded one.
    pub differences: Vec<Difference>,
    session: Session<'a>,
    digest: Digest,
    original: &'a Record,
    host: HostFacts,
    altered: Vec<String>,
    workspaces: Vec<Option<u32>>,
    /// By process.
    listings: HashMap<u32, Arc<Listing>>,
    /// How many workspaces have been used up.
    generation: u32,
}

pub struct Replayed {
    pub digest: Digest,
    pub record: Record,
    /// One for each target.
    pub comparisons: Vec<Comparison>,
}

impl<'a> Replay<'a> {
    /// Gets ready to replay. `None` if there is nothing to. `swaps` are files to use in place of the bundle's.
    pub fn prepare(
        setup: &'a Setup<'a>,
        (digest, original): (Digest, &'a Record),
        keyword: Option<&Expression>,
        swaps: &[(String, PathBuf)],
    ) -> Result<Option<Self>> {
        let targets = targets(original, keyword);
        let Some(first) = targets.first() else { return Ok(None) };
        // A run says what to execute just as a bundle does, so one from elsewhere needs a signature too.
        if !original
            .parts
            .iter()
            .all(|part| part.files.as_ref().is_some_and(|(tree, _)| setup.fetcher.store.was_made_here(*tree)))
        {
            setup.fetcher.require_signature(digest)?;
        }
        let recorded = &original.part_of(first.process).header;
        let mut session = Session::reopen(setup, recorded.bundle, &recorded.host.limits, recorded.patch)?;
        if original.plan.suites.len() != session.bundle.suites.len() {
            return Err(Error::cannot_run("the run's plan does not fit its bundle"));
        }
        let mut altered = recorded.altered.clone();
        session.patch = patch::apply(&session, swaps, &mut altered)?;
        altered.extend(setup.variables.recorded.keys().map(|name| format!("{name} was set")));
        let bundle = session.bundle.clone();
        let suite_of = |process: u32| original.process(process).start.suite;
        let arch = recorded.host.gpus.first().map(|gpu| gpu.target());
        session.choose_gpus(
            &targets.iter().map(|target| &bundle.suites[suite_of(target.process) as usize]).collect::<Vec<_>>(),
            arch,
        );

        let order = Order::new(&bundle.suites);
        let workspaces = order.workspace.clone();
        let processes = with_fixtures(original, &workspaces, &targets);
        let suites: Vec<u32> =
            processes.iter().map(|&process| suite_of(process)).collect::<BTreeSet<_>>().into_iter().collect();
        let mut lacking = BTreeSet::new();
        for &process in &processes {
            session
                .check_gpus(&bundle.suites[suite_of(process) as usize], session.gpus_as_recorded(original, process))?;
            let absent =
                original.launch(process)?.passed.into_iter().filter(|name| setup.variables.get(name).is_none());
            lacking.extend(
                absent.map(|name| format!("the run was given {name}, whose value is not stored; pass --env {name}")),
            );
        }
        let unmounted = recorded
            .mounts
            .iter()
            .filter(|target| !setup.access.mounts.iter().any(|mount| mount.target.as_os_str() == target.as_str()));
        lacking.extend(unmounted.map(|target| format!("the run could see the host's files at {target}; pass --mount")));
        lacking.extend(
            (recorded.network && !setup.access.network)
                .then(|| "the run could reach the network; pass --network".to_owned()),
        );

        session.load(suites.iter().copied())?;

        let host = session.facts(&suites)?;
        let mut differences = recorded.host.differences(&host);
        // The recorded run may have had more suites, and so more libraries.
        differences.retain(|difference| {
            !(difference.what.starts_with("host library")
                && difference.after == "none"
                && host.level == recorded.host.level)
        });
        let lacking = lacking.into_iter().collect();
        let mut replay = Self {
            targets,
            lacking,
            differences,
            session,
            digest,
            original,
            host,
            altered,
            workspaces,
            listings: HashMap::default(),
            generation: 0,
        };
        replay.list_cases(&processes, &order)?;
        Ok(Some(replay))
    }

    /// Lists each process's suite with that process's variables, and checks that the cases that it ran exist here.
    fn list_cases(&mut self, processes: &BTreeSet<u32>, order: &Order) -> Result<()> {
        let mut alike = BTreeMap::<_, (Launch, Vec<u32>)>::new();
        for &process in processes {
            let suite = self.original.process(process).start.suite;
            if order.may_change_cases(suite, &self.session.bundle.suites) {
                // Its cases may exist only once its fixtures have run.
                self.listings.insert(process, Arc::default());
                continue;
            }
            let launch = self.launch_without_cases(process)?;
            alike.entry((suite, launch.env.clone())).or_insert((launch, Vec::new())).1.push(process);
        }
        for ((suite, _), (launch, processes)) in alike {
            let devices = (0..self.session.gpus_as_recorded(self.original, processes[0]) as usize).collect();
            let found = self.session.list_with(suite, launch, devices, None)?;
            let name = &self.original.plan.suites[suite as usize].name;
            if let Some((why, printed)) = &found.failure {
                return Err(Error::cannot_run(format!(
                    "{name}: {why}\n{}",
                    String::from_utf8_lossy(printed).trim_end()
                )));
            }
            let missing = self.missing_cases(&processes, &found.listing);
            if let Some(first) = missing.first() {
                let message =
                    format!("{} recorded cases of {name} do not exist on this host, such as {first}", missing.len());
                return Err(Error::cannot_run(message)
                    .hint("their names may depend on the GPU, or on a variable that is missing"));
            }
            self.listings.extend(processes.into_iter().map(|process| (process, found.listing.clone())));
        }
        Ok(())
    }

    fn missing_cases(&self, processes: &[u32], listing: &Listing) -> Vec<&str> {
        let listed: HashSet<&str> = listing.iter().map(|case| case.name).collect();
        let mut missing = Vec::new();
        for attempt in processes.iter().flat_map(|&process| self.original.attempts_of(process)) {
            let case = self.original.plan.member(attempt.case);
            let exists = if case.flags.contains(CaseFlags::CONCEALED) {
                listed.contains(self.session.secrets.reveal(case.name).as_str())
            } else {
                listed.contains(case.name)
            };
            if !exists {
                missing.push(case.name);
            }
        }
        missing
    }

    /// Replays every target `rounds` times, and stores that as a run of its own.
    pub fn run(&mut self, rounds: u32) -> Result<Replayed> {
        let journal = self.execute(&self.targets.clone(), None, rounds, self.session.setup.observer)?;
        let Concluded { digest, record } = journal.finish(self.session.fetcher.store);
        let comparisons = self.targets.iter().map(|&target| compare::compare(self.original, &record, target)).collect();
        Ok(Replayed { digest: digest?, record, comparisons })
    }

    /// The one target that `what` can work on.
    fn single(&self, what: &str) -> Result<Target> {
        match self.targets[..] {
            [only] => Ok(only),
            _ => {
                let names: Vec<&str> =
                    self.targets.iter().filter_map(|target| Some(self.original.plan.name(target.case?))).collect();
                Err(Error::input(format!("{what} takes one failure, and there are {}", self.targets.len()))
                    .hint(format!("pick one with -k: {}", crate::error::some_of(&names))))
            }
        }
    }
}

impl Session<'_> {
    fn gpus_as_recorded(&self, record: &Record, process: u32) -> u32 {
        if self.setup.no_gpu { 0 } else { record.process(process).start.devices.len() as u32 }
    }
}
