//! Lists each suite's cases here, in the sandbox, since their names can depend on the GPU.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use bstr::ByteSlice;
use foldhash::HashMap;
use rockrun_bundler::Kind;
use rockrun_registry::IoResultExt;

use crate::{
    Error, Result, Session,
    framework::{
        Folder, ListError, Lister, Listing, {self},
    },
    launch::{Placement, gpus_wanted},
    plan::Decision,
    process,
    record::{CaseFlags, Launch, Record},
    sandbox::{Ending, Level},
    secrets::Secrets,
};

/// A process that prints more than this while listing is stopped.
const MAX_PRINTED: u64 = 4 << 30;

/// How much of a failed listing's output is shown.
const SHOWN: u64 = 16 << 10;

#[derive(Clone, Default)]
pub(crate) struct Discovered {
    pub listing: Arc<Listing>,
    /// How many of its cases are not disabled.
    pub enabled: usize,
    /// How long the listing took, which is the best first guess at a process's start-up.
    pub startup: Duration,
    /// A message, and what the process printed.
    pub failure: Option<(String, Vec<u8>)>,
}

impl Discovered {
    /// Once a plan has its own copy, the names matter only where a filter has wildcards, or may hold a secret.
    pub fn forget_unless_needed(&mut self, secrets: &Secrets) {
        if !framework::needs_listing(&self.listing) && !self.listing.has_secret(secrets) {
            self.listing = Arc::default();
        }
    }
}

struct Processes<'a> {
    session: &'a Session<'a>,
    suite: u32,
    workspace: Option<u32>,
    devices: Vec<usize>,
    last: Option<(Folder, Duration)>,
}

impl Lister for Processes<'_> {
    fn run(
        &mut self,
        launch: &Launch,
        enough: &mut dyn FnMut(&Folder) -> bool,
    ) -> Result<(Ending, &Folder), ListError> {
        let (session, began) = (self.session, Instant::now());
        let mut run = || -> Result<_> {
            let folder = session.folder()?;
            let placement = Placement {
                suite: self.suite,
                workspace: self.workspace,
                devices: &self.devices,
                folder: &folder,
                output: &folder.0.join("output"),
            };
            let started = File::create(folder.printed_path())
                .and_then(|printed| session.start(launch, &placement, Some(printed.into())));
            let limit = session.setup.startup_timeout;
            let ending = process::wait(started.doing(|| "start a sandbox")?, &mut || {
                let printed = folder.printed_path().metadata().map_or(0, |printed| printed.len());
                let late = (began.elapsed() > limit)
                    .then(|| format!("it took more than {}", humantime::format_duration(limit)));
                let overdue = late.or((printed > MAX_PRINTED).then(|| "it printed more than 4 GiB".into()));
                overdue.map(Ending::TimedOut).or((session.interrupted() || enough(&folder)).then_some(Ending::Stopped))
            });
            Ok((ending.doing(|| "follow a sandbox")?, folder))
        };
        let (ending, folder) = run().map_err(ListError::Other)?;
        Ok((ending, &self.last.insert((folder, began.elapsed())).0))
    }
}

impl Processes<'_> {
    fn printed(&self) -> Option<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(self.last.as_ref()?.0.printed_path()).ok()?, Vec::new());
        // A secret that the cut would halve is masked with the part before it.
        file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(16 * SHOWN))).ok()?;
        file.read_to_end(&mut bytes).ok()?;
        self.session.secrets.mask(&mut bytes);
        Some(bytes.split_off(bytes.len().saturating_sub(SHOWN as usize)))
    }
}

impl Session<'_> {
    pub(crate) fn discover(
        &mut self,
        suites: &[u32],
        seed: u64,
        earlier: Option<&Record>,
    ) -> Result<HashMap<u32, Discovered>> {
        let (mut found, mut to_list) = (HashMap::default(), Vec::new());
        let mut earlier = earlier.map(|record| self.listings_of(record));
        for &at in suites {
            let known = if self.bundle.suites[at as usize].kind == Kind::Command {
                Some(self.list(at, Vec::new(), seed)?)
            } else if let Some(earlier) = &mut earlier {
                Some(Discovered { listing: Arc::new(earlier.remove(&at).unwrap_or_default()), ..Discovered::default() })
            } else {
                self.listings.as_ref().and_then(|known| known.get(&at)).cloned()
            };
            match known {
                Some(known) => {
                    found.insert(at, known);
                }
                None => to_list.push(at),
            }
        }
        self.load(to_list.iter().copied())?;
        self.setup.observer.listing(to_list.len());
        let listed = self.list_all(to_list, seed)?;
        if self.interrupted() {
            return Err(Error::cannot_run("interrupted before any test ran"));
        }
        if let Some(known) = &mut self.listings {
            known.extend(listed.iter().cloned());
        }
        found.extend(listed);
        Ok(found)
    }

    /// An earlier run's cases, for the suites that have the same place and name here.
    fn listings_of(&self, Record { plan, .. }: &Record) -> HashMap<u32, Listing> {
        let mut listings = HashMap::<u32, Listing>::default();
        let mut places = HashMap::default();
        for id in plan.ids() {
            let (case, name) = (plan.cases[id as usize], &plan.suite(id).name);
            let place = *places.entry(case.suite).or_insert_with(|| {
                let same_place = self.bundle.suites.get(case.suite as usize).is_some_and(|suite| suite.name == *name);
                same_place
                    .then_some(case.suite)
                    .or_else(|| self.bundle.suites.iter().position(|suite| suite.name == *name).map(|at| at as u32))
            });
            if let Some(place) = place {
                listings.entry(place).or_default().push(plan.name(id), plan.tags(id).to_vec(), case.flags);
            }
        }
        listings
    }

    /// Suites that use GPUs take turns on them, as their tests will.
    fn list_all(&self, suites: Vec<u32>, seed: u64) -> Result<Vec<(u32, Discovered)>> {
        let count = self.host.devices.len();
        let wanted = |at: &u32| {
            (gpus_wanted(&self.bundle.suites[*at as usize], &Decision::default(), count) as usize).min(count)
        };
        let (several, suites): (Vec<u32>, Vec<u32>) = suites.into_iter().partition(|at| wanted(at) > 1);
        let mut listed = several
            .iter()
            .map(|at| Ok((*at, self.list(*at, (0..wanted(at)).collect(), seed)?)))
            .collect::<Result<Vec<_>>>()?;
        let threads = suites.len().min(self.jobs() as usize);
        let (on_gpu, on_cpu): (Vec<u32>, Vec<u32>) = suites.into_iter().rev().partition(|at| wanted(at) == 1);
        let queues = Mutex::new((on_gpu, on_cpu));
        let work = |lane: usize| {
            let next = || {
                let (on_gpu, on_cpu) = &mut *queues.lock().unwrap();
                let with_gpu =
                    on_gpu.pop_if(|_| lane < count * self.setup.per_gpu as usize).map(|at| (at, vec![lane % count]));
                with_gpu.or_else(|| Some((on_cpu.pop()?, Vec::new()))).filter(|_| !self.interrupted())
            };
            std::iter::from_fn(next)
                .map(|(at, devices)| Ok((at, self.list(at, devices, seed)?)))
                .collect::<Result<Vec<_>>>()
        };
        for lane in thread::scope(|scope| {
            (0..threads)
                .map(|lane| scope.spawn(move || work(lane)))
                .collect::<Vec<_>>()
                .into_iter()
                .map(|lane| lane.join().unwrap())
                .collect::<Vec<_>>()
        }) {
            listed.extend(lane?);
        }
        Ok(listed)
    }

    fn list(&self, at: u32, devices: Vec<usize>, seed: u64) -> Result<Discovered> {
        let suite = &self.bundle.suites[at as usize];
        let launch = if suite.kind == Kind::Command {
            Launch::default()
        } else {
            self.launch(suite, &Decision::default(), seed)
        };
        self.list_with(at, launch, devices, None)
    }

    pub(crate) fn list_with(
        &self,
        at: u32,
        launch: Launch,
        devices: Vec<usize>,
        workspace: Option<u32>,
    ) -> Result<Discovered> {
        let suite = &self.bundle.suites[at as usize];
        let mut processes = Processes { session: self, suite: at, workspace, devices, last: None };
        let message = match framework::of(suite).list(suite, launch, &mut processes) {
            Ok(listing) if !listing.is_empty() => {
                let startup = processes.last.as_ref().map(|(_, took)| *took).unwrap_or_default();
                let enabled = listing.iter().filter(|case| !case.flags.contains(CaseFlags::DISABLED)).count();
                return Ok(Discovered { listing: Arc::new(listing.number_twins()), enabled, startup, failure: None });
            }
            Ok(_) => "it lists no cases".into(),
            Err(ListError::Suite(why)) => format!("cannot list its cases: {why}"),
            Err(ListError::Other(error)) => return Err(error),
        };
        let printed = processes.printed().unwrap_or_default();
        if self.sandbox.level != Level::Namespaces
            && self.files_of(at).1.is_some()
            && printed.contains_str("not found (required by")
        {
            return Err(self.sandbox.needs_namespaces(format!(
                "the suite `{}` is built for newer libraries than this host's, so it",
                suite.name
            )));
        }
        Ok(Discovered { failure: Some((self.secrets.masked(message), printed)), ..Discovered::default() })
    }
}
