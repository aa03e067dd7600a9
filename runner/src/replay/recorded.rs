//! A recorded run on this host: how to start its processes again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use rockrun_bundler::SuiteId;
use rockrun_framework::Listing;
use rockrun_host::DeviceId;
use rockrun_record::{CaseFlags, Decision, Launch, ProcessId, Record};
use rockrun_sandbox::{Place, Usage};

use crate::footprints::states_of;
use crate::{
    Error, Result, discover::list_suite, launch::launch_of, supply::SuiteSupply, testbed::Testbed,
};

pub(super) struct Recorded<'a> {
    pub record: &'a Record,
    pub testbed: Testbed<'a>,
}

impl Recorded<'_> {
    pub fn suite_of(&self, process: ProcessId) -> SuiteId {
        self.record.process(process).start.suite
    }

    /// As many GPUs as the process had.
    pub fn gpus_for(&self, process: ProcessId) -> u32 {
        if self.testbed.setup.no_gpu {
            0
        } else {
            self.record.process(process).start.devices.len() as u32
        }
    }

    pub fn first_devices_for(&self, process: ProcessId) -> Vec<DeviceId> {
        DeviceId::all(self.gpus_for(process) as usize).collect()
    }

    /// Whether the process ran a command or a whole entry, and so chose its cases itself.
    pub fn runs_whole(&self, process: ProcessId) -> bool {
        let start = &self.record.process(process).start;
        let flags = self.record.plan.cases[start.cases[0]].flags;
        flags.contains(CaseFlags::WHOLE) || self.testbed.suite(start.suite).is_command()
    }

    /// Whether the recorded launch lacks the real names of some cases, which hold a secret.
    pub fn has_concealed_cases(&self, process: ProcessId) -> bool {
        let cases = &self.record.process(process).start.cases;
        cases.iter().any(|&id| {
            self.record.plan.cases[id]
                .flags
                .contains(CaseFlags::CONCEALED)
        })
    }

    /// The recorded launch, with any variables that the user gives now.
    pub fn launch(&self, process: ProcessId) -> Result<Launch> {
        let given = &self.testbed.setup.variables;
        let mut launch = self.record.launch(process)?;
        launch.env.extend(given.recorded.clone());
        launch
            .passed
            .retain(|name| !given.recorded.contains_key(name));
        for name in given.passed.keys() {
            if !launch.passed.contains(name) {
                launch.passed.push(name.clone());
            }
        }
        Ok(launch)
    }

    /// What the process would be started with before any cases are chosen, with its recorded
    /// variables.
    pub fn launch_without_cases(&self, process: ProcessId) -> Result<Launch> {
        let seed = self.record.part_of(process).header.seed;
        let fresh = launch_of(
            &self.testbed,
            self.suite_of(process),
            &Decision::default(),
            seed,
        );
        let Launch {
            env, passed, keys, ..
        } = self.launch(process)?;
        let mut launch = Launch {
            env,
            passed,
            keys,
            ..fresh
        };
        rockrun_framework::do_without_channel(&mut launch);
        Ok(launch)
    }

    /// Fetches the files that these processes read.
    ///
    /// Returns the files that they read of their host, and that this host does not have as they were.
    pub fn fetch_footprints(&self, processes: &BTreeSet<ProcessId>) -> Result<BTreeSet<String>> {
        let mut changed = BTreeSet::new();
        let footprints = self.record.footprints(&self.testbed.setup.fetcher)?;
        let mut by_suite = BTreeMap::<SuiteId, BTreeSet<_>>::new();
        for &process in processes {
            by_suite
                .entry(self.suite_of(process))
                .or_default()
                .extend(self.record.footprint_of(process));
        }
        for (suite, keys) in by_suite {
            let mut all_seen: Vec<_> = keys
                .into_iter()
                .flat_map(|key| footprints.seen_by(key))
                .collect();
            let touches: Vec<_> = all_seen.iter().map(|seen| &seen.touch).collect();
            SuiteSupply::new(&self.testbed, suite)?.fetch_ahead(&touches);

            all_seen.retain(|seen| {
                seen.touch.place == Place::Host && seen.touch.usage != Usage::Lookup
            });
            let touches: Vec<_> = all_seen.iter().map(|seen| &seen.touch).collect();
            for (seen, now) in all_seen
                .iter()
                .zip(states_of(&self.testbed, suite, &touches)?)
            {
                if seen.state != now {
                    changed.insert(seen.touch.path.to_string());
                }
            }
        }
        Ok(changed)
    }

    /// What the recorded processes had and would now lack, a line each.
    pub fn lacking(&self, processes: &BTreeSet<ProcessId>) -> Result<Vec<String>> {
        let setup = self.testbed.setup;
        let mut lacking = BTreeSet::new();
        for &process in processes {
            for name in self.record.launch(process)?.passed {
                if setup.variables.get(&name).is_none() {
                    lacking.insert(format!(
                        "the run was given {name}, whose value is not stored; pass --env {name}"
                    ));
                }
            }
            let header = &self.record.part_of(process).header;
            for target in &header.mounts {
                if setup
                    .permissions
                    .mounts
                    .iter()
                    .all(|mount| mount.target.as_os_str() != target.as_str())
                {
                    lacking.insert(format!(
                        "the run could see the host's files at {target}; pass --mount"
                    ));
                }
            }
            if header.network && !setup.permissions.network {
                lacking.insert("the run could reach the network; pass --network".into());
            }
        }
        Ok(Vec::from_iter(lacking))
    }

    /// Lists each process's suite with that process's variables, and checks that the cases that it
    /// ran exist here.
    pub fn list_cases(
        &self,
        processes: &BTreeSet<ProcessId>,
    ) -> Result<HashMap<ProcessId, Arc<Listing>>> {
        let mut listings = HashMap::default();
        let mut alike = BTreeMap::<_, (Launch, Vec<ProcessId>)>::new();
        for &process in processes {
            let suite = self.suite_of(process);
            let order = &self.testbed.open.order;
            if self.runs_whole(process)
                || order.may_change_cases(suite, &self.testbed.bundle().suites)
            {
                // Its cases are not asked for by name, or may exist only once its fixtures have run.
                listings.insert(process, Arc::default());
                continue;
            }
            let launch = self.launch_without_cases(process)?;
            alike
                .entry((suite, launch.env.clone()))
                .or_insert((launch, Vec::new()))
                .1
                .push(process);
        }
        for ((suite, _), (launch, processes)) in alike {
            let found = list_suite(
                &self.testbed,
                suite,
                launch,
                &self.first_devices_for(processes[0]),
                None,
            )?;
            let name = &self.record.plan.suites[suite].name;
            if let Some(failure) = &found.failure {
                let printed = String::from_utf8_lossy(&failure.printed);
                return Err(Error::cannot_run(format!(
                    "{name}: {}\n{}",
                    failure.message(),
                    printed.trim_end()
                )));
            }
            let missing = self.missing_cases(&processes, &found.listing);
            if let Some(first) = missing.first() {
                let message = format!(
                    "{} recorded cases of {name} do not exist on this host, such as {first}",
                    missing.len()
                );
                return Err(Error::cannot_run(message)
                    .hint("their names may depend on the GPU, or on a variable that is missing"));
            }
            listings.extend(
                processes
                    .into_iter()
                    .map(|process| (process, found.listing.clone())),
            );
        }
        Ok(listings)
    }

    fn missing_cases(&self, processes: &[ProcessId], listing: &Listing) -> Vec<&str> {
        let listed: HashSet<&str> = listing.iter().map(|case| case.name).collect();
        let plan = &self.record.plan;
        let mut missing = Vec::new();
        for attempt in processes
            .iter()
            .flat_map(|&process| self.record.attempts_of(process))
        {
            let name = plan.name(attempt.case);
            let exists = if plan.cases[attempt.case]
                .flags
                .contains(CaseFlags::CONCEALED)
            {
                listed.contains(self.testbed.secrets.reveal(name).as_str())
            } else {
                listed.contains(name)
            };
            if !exists {
                missing.push(name);
            }
        }
        missing
    }
}
