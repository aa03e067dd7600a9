//! Runs recorded processes again, and measures how like the record they came out.

mod bisect;
mod execute;
mod interact;
mod minimize;
mod patch;
mod recorded;
mod targets;

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use rockrun_bundler::SuiteId;
use rockrun_framework::Listing;
use rockrun_host::GpuChoice;
use rockrun_record::{
    Aspect, Comparison, Concluded, Difference, Expression, Header, HostFacts, ProcessId, Record,
    Target, compare, some_of,
};
use rockrun_registry::{Digest, Fetcher};

pub use self::{
    bisect::{Bisection, Probe, bisect},
    minimize::Minimized,
    patch::Swap,
};
use self::{
    execute::Trial,
    recorded::Recorded,
    targets::{targets, with_fixtures},
};
use crate::{Error, Result, Setup, fit::check_gpus, open::OpenBundle, testbed::Testbed};

pub struct Replay<'a> {
    pub targets: Vec<Target>,
    /// What the recorded run had and this one lacks, a line each.
    pub lacking: Vec<String>,
    /// How this host differs from the recorded one.
    pub differences: Vec<Difference>,
    recorded: Recorded<'a>,
    /// Of every run that the replay makes.
    header: Header,
    listings: HashMap<ProcessId, Arc<Listing>>,
    /// How many rounds have run, each of which has used up a set of workspaces.
    rounds_done: u32,
}

pub struct Replayed {
    pub digest: Digest,
    pub record: Record,
    /// One for each target.
    pub comparisons: Vec<Comparison>,
}

impl<'a> Replay<'a> {
    /// Gets ready to replay the run `digest`. `None` if nothing in it is to be replayed.
    pub fn prepare(
        setup: &'a Setup<'a>,
        digest: Digest,
        record: &'a Record,
        keyword: Option<&Expression>,
        swaps: &[Swap],
    ) -> Result<Option<Self>> {
        let targets = targets(record, keyword);
        let Some(first) = targets.first() else {
            return Ok(None);
        };
        require_trust(&setup.fetcher, digest, record)?;
        let then = &record.part_of(first.process).header;
        let open = OpenBundle::open(&setup.fetcher, then.bundle, then.patch)?;
        let patch = patch::with_swaps(&setup.fetcher, &open, swaps)?;
        let recorded = Recorded {
            record,
            testbed: testbed_like(setup, record, then, &targets, open.with_patch(patch.tree))?,
        };
        let testbed = &recorded.testbed;

        let processes = with_fixtures(record, &testbed.open.order, &targets);
        for &process in &processes {
            check_gpus(
                &testbed.host,
                testbed.suite(recorded.suite_of(process)),
                recorded.gpus_for(process),
            )?;
        }
        let suites: BTreeSet<SuiteId> = processes
            .iter()
            .map(|&process| recorded.suite_of(process))
            .collect();
        let suites = Vec::from_iter(suites);
        testbed.checkouts.fetch(&suites)?;
        let changed_files = recorded.fetch_footprints(&processes)?;
        let header = Header {
            seed: then.seed,
            replay_of: Some(digest),
            source: then.source.clone(),
            altered: alterations(setup, then, patch.alterations),
            ..testbed.header(&suites)?
        };
        Ok(Some(Self {
            targets,
            lacking: recorded.lacking(&processes)?,
            differences: differences(&then.host, &header.host, changed_files),
            listings: recorded.list_cases(&processes)?,
            recorded,
            header,
            rounds_done: 0,
        }))
    }

    /// Replays every target `rounds` times, and stores that as a run of its own.
    pub fn run(&mut self, rounds: u32) -> Result<Replayed> {
        let setup = self.recorded.testbed.setup;
        let targets = self.targets.clone();
        let journal = self.execute(
            &Trial {
                targets: &targets,
                only: None,
                rounds,
            },
            setup.observer,
        )?;
        let Concluded { digest, record } = journal.finish(setup.fetcher.store);
        let comparisons = targets
            .iter()
            .map(|&target| compare(self.recorded.record, &record, target))
            .collect();
        Ok(Replayed {
            digest: digest?,
            record,
            comparisons,
        })
    }

    /// How it has been made to differ from the recorded run.
    pub fn alterations(&self) -> &[String] {
        &self.header.altered
    }

    /// The one target that `what` can work on.
    fn single(&self, what: &str) -> Result<Target> {
        if let [only] = self.targets[..] {
            return Ok(only);
        }
        let plan = &self.recorded.record.plan;
        let names: Vec<&str> = self
            .targets
            .iter()
            .filter_map(|target| Some(plan.name(target.case?)))
            .collect();
        let error = Error::input(format!(
            "{what} takes one failure, and there are {}",
            self.targets.len()
        ));
        Err(error.hint(format!("pick one with -k: {}", some_of(&names))))
    }
}

/// A run says what to execute just as a bundle does, so one from elsewhere needs a signature too.
fn require_trust(fetcher: &Fetcher, digest: Digest, record: &Record) -> Result<()> {
    for part in &record.parts {
        if !part
            .files
            .as_ref()
            .is_some_and(|(tree, _)| fetcher.store.was_made_here(*tree))
        {
            return Ok(fetcher.require_signature(digest)?);
        }
    }
    Ok(())
}

/// With the recorded limits and kind of GPU, as far as this host has those.
fn testbed_like<'a>(
    setup: &'a Setup<'a>,
    record: &Record,
    then: &Header,
    targets: &[Target],
    open: OpenBundle,
) -> Result<Testbed<'a>> {
    if record.plan.suites.len() != open.bundle.suites.len() {
        return Err(Error::cannot_run("the run's plan does not fit its bundle"));
    }
    let suites: Vec<SuiteId> = targets
        .iter()
        .map(|target| record.process(target.process).start.suite)
        .collect();
    let gpus = GpuChoice {
        suites: &suites,
        arch: then.host.gpus.first().map(|gpu| gpu.target()),
    };
    Testbed::new(setup, open, gpus, Some(then))
}

fn alterations(setup: &Setup, then: &Header, of_swaps: Vec<String>) -> Vec<String> {
    let mut altered = then.altered.clone();
    altered.extend(of_swaps);
    altered.extend(
        setup
            .variables
            .recorded
            .keys()
            .map(|name| format!("{name} was set")),
    );
    altered
}

fn differences(
    then: &HostFacts,
    now: &HostFacts,
    changed_files: BTreeSet<String>,
) -> Vec<Difference> {
    /// The most host files that are named.
    const MAX_FILES: usize = 10;
    let mut differences = then.differences(now);
    if then.level == now.level {
        // The recorded run may have had more suites, and so more libraries.
        differences.retain(|difference| {
            !matches!(
                difference,
                Difference {
                    what: Aspect::Library(_),
                    after: None,
                    ..
                }
            )
        });
    }
    for path in changed_files.into_iter().take(MAX_FILES) {
        let is_there = std::path::Path::new(&path).exists();
        differences.push(Difference {
            what: Aspect::File(path),
            before: Some("as it was read".into()),
            after: is_there.then(|| "changed".into()),
        });
    }
    differences
}
