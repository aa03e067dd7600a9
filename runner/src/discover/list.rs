//! Runs the processes that list one suite's cases.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    sync::Arc,
    time::{Duration, Instant},
};

use bstr::ByteSlice;
use rockrun_bundler::SuiteId;
use rockrun_framework as framework;
use rockrun_framework::{ListError, Lister, Listing};
use rockrun_host::DeviceId;
use rockrun_record::{CaseFlags, Launch, Secrets};
use rockrun_registry::IoResultExt;
use rockrun_sandbox::{Ending, Level, ProcessFolder, Stdio, Workspace};

use crate::{
    Error, Result,
    launch::{Placement, invocation_of},
    process,
    testbed::Testbed,
};

/// A process that prints more than this while listing is stopped.
const MAX_PRINTED: u64 = 4 << 30;

/// How much of a failed listing's output is shown.
const SHOWN: u64 = 16 << 10;

/// What the dynamic loader says when a library is older than the program needs.
const OLD_LIBRARY: &str = "not found (required by";

/// The dynamic loader's exit code.
const NOT_LOADED: i32 = 127;

#[derive(Default)]
pub(crate) struct Discovered {
    pub listing: Arc<Listing>,
    /// How many of its cases are not disabled.
    pub enabled: usize,
    /// How long the listing took, which is the best first guess at a process's start-up.
    pub startup: Duration,
    pub failure: Option<ListFailure>,
}

pub(crate) struct ListFailure {
    /// `None` if the program ended well, and listed nothing.
    cause: Option<String>,
    /// The end of the process's output.
    pub printed: Vec<u8>,
    /// The program started and chose to exit, so it may well run when it is not asked to list.
    pub is_refusal: bool,
}

impl ListFailure {
    /// What follows the suite's name and a colon.
    pub fn message(&self) -> String {
        match &self.cause {
            Some(why) => format!("cannot list its cases: {why}"),
            None => "it lists no cases".into(),
        }
    }

    /// What follows "since".
    pub fn clause(&self) -> String {
        if self.cause.is_some() {
            format!("it {}", self.message())
        } else {
            self.message()
        }
    }
}

pub(crate) fn list_suite(
    testbed: &Testbed,
    id: SuiteId,
    launch: Launch,
    devices: &[DeviceId],
    workspace: Option<Workspace>,
) -> Result<Discovered> {
    let suite = testbed.suite(id);
    let mut lister = SandboxedLister {
        testbed,
        suite: id,
        workspace,
        devices,
        last: None,
        ending: None,
        error: None,
        took: Duration::ZERO,
    };
    let listed = framework::of(suite).list(suite, launch, &mut lister);
    if let Some(error) = lister.error {
        return Err(error);
    }
    let cause = match listed {
        Ok(listing) if listing.is_empty() => None,
        Ok(listing) => {
            let enabled = listing
                .iter()
                .filter(|case| !case.flags.contains(CaseFlags::DISABLED))
                .count();
            let listing = Arc::new(listing.number_twins());
            return Ok(Discovered {
                listing,
                enabled,
                startup: lister.took,
                failure: None,
            });
        }
        Err(ListError::Suite(why)) => Some(testbed.secrets.masked(why)),
        Err(ListError::CannotRun) => unreachable!("the lister keeps the cause"),
    };
    let is_refusal = matches!(lister.ending, Some(Ending::Exit(code)) if code != NOT_LOADED);
    let printed = lister
        .last
        .and_then(|folder| end_of_output(&folder, &testbed.secrets).ok())
        .unwrap_or_default();
    let is_without_its_base = testbed.sandbox.level() != Level::Namespaces
        && testbed.checkouts.files_of(id)?.base.is_some();
    if is_without_its_base && printed.contains_str(OLD_LIBRARY) {
        let what = format!(
            "the suite `{}` is built for newer libraries than this host's, so it",
            suite.name
        );
        return Err(testbed.sandbox.needs_namespaces(what).into());
    }
    Ok(Discovered {
        failure: Some(ListFailure {
            cause,
            printed,
            is_refusal,
        }),
        ..Discovered::default()
    })
}

fn end_of_output(folder: &ProcessFolder, secrets: &Secrets) -> io::Result<Vec<u8>> {
    let mut file = File::open(folder.printed_path())?;
    // A secret that the cut would halve is masked with the part before it.
    file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(16 * SHOWN),
    ))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    secrets.mask(&mut bytes);
    Ok(bytes.split_off(bytes.len().saturating_sub(SHOWN as usize)))
}

struct SandboxedLister<'a> {
    testbed: &'a Testbed<'a>,
    suite: SuiteId,
    workspace: Option<Workspace>,
    devices: &'a [DeviceId],
    /// The folder of the latest process, its ending and its time.
    last: Option<ProcessFolder>,
    ending: Option<Ending>,
    took: Duration,
    /// Why a process could not be run.
    error: Option<Error>,
}

impl SandboxedLister<'_> {
    fn cannot_run(&mut self, error: Error) -> ListError {
        self.error = Some(error);
        ListError::CannotRun
    }

    fn run_in(
        &self,
        folder: &ProcessFolder,
        launch: &Launch,
        enough: &mut dyn FnMut(&ProcessFolder) -> bool,
    ) -> Result<(Ending, Duration)> {
        let began = Instant::now();
        let output = &folder.path().join("output");
        let placement = Placement {
            suite: self.suite,
            workspace: self.workspace,
            devices: self.devices,
            folder,
            output,
        };
        let invocation = invocation_of(self.testbed, launch, placement)?;
        let printed = File::create(folder.printed_path()).doing(|| "start a sandbox")?;
        let child = self
            .testbed
            .sandbox
            .start(invocation, Stdio::Captured(printed.into()))
            .doing(|| "start a sandbox")?;

        let limit = self.testbed.setup.startup_timeout;
        let mut reason_to_end = |elapsed| {
            if elapsed > limit {
                Some(Ending::TimedOut(format!(
                    "it took more than {}",
                    humantime::format_duration(limit)
                )))
            } else if folder
                .printed_path()
                .metadata()
                .is_ok_and(|printed| printed.len() > MAX_PRINTED)
            {
                Some(Ending::TimedOut("it printed more than 4 GiB".into()))
            } else if self.testbed.setup.is_interrupted() || enough(folder) {
                Some(Ending::Stopped)
            } else {
                None
            }
        };
        Ok(process::wait(child, began, &mut reason_to_end).doing(|| "follow a sandbox")?)
    }
}

impl Lister for SandboxedLister<'_> {
    fn run(
        &mut self,
        launch: &Launch,
        enough: &mut dyn FnMut(&ProcessFolder) -> bool,
    ) -> Result<(Ending, &ProcessFolder), ListError> {
        let folder = self
            .testbed
            .sandbox
            .new_folder()
            .doing(|| "start a sandbox");
        let folder = folder.map_err(|why| self.cannot_run(why.into()))?;
        let (ending, took) = self
            .run_in(&folder, launch, enough)
            .map_err(|why| self.cannot_run(why))?;
        self.took = took;
        self.ending = Some(ending.clone());
        Ok((ending, self.last.insert(folder)))
    }
}
