//! Makes helpers. Only a process with one thread can enter namespaces, so this program is run
//! again, once, and that copy forks each helper: a fork costs a tenth of what loading the program
//! does.

use std::{
    collections::HashSet,
    io,
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Command, ExitCode, Stdio},
    sync::Mutex,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait},
    stdio::{dup2_stderr, dup2_stdin, dup2_stdout},
};

use crate::{
    Child, helper, processes,
    protocol::{ForkerRequest, Reply, Request, receive, send},
    short_paths::ShortRoot,
    sys,
};

/// The first argument that makes the `rockrun` binary call [`helper_main`].
pub const HELPER_ARGUMENT: &str = "--sandbox-helper";

/// Helpers that take longer than this to leave are waiting for a process that is stuck in a driver.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Forker {
    process: std::process::Child,
    socket: Mutex<UnixStream>,
}

impl Forker {
    pub fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("rockrun").arg(HELPER_ARGUMENT).env_clear();
        let process = command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self {
            process,
            socket: Mutex::new(socket),
        })
    }

    /// Puts `request` to a new helper.
    pub fn ask(
        &self,
        request: &Request,
        descriptors: &[BorrowedFd],
    ) -> io::Result<(Child<'static>, Vec<OwnedFd>)> {
        Child::ask(self.fork(None)?, request, descriptors, None)
    }

    /// Makes a helper, and returns the socket to it. With no `output`, it shares this process's.
    pub fn fork(&self, output: Option<OwnedFd>) -> io::Result<UnixStream> {
        let (socket, theirs) = UnixStream::pair()?;
        let stdout = io::stdout();
        let stderr = io::stderr();
        let [out, err] = match &output {
            Some(output) => [output.as_fd(); 2],
            None => [stdout.as_fd(), stderr.as_fd()],
        };
        send(
            &self.socket.lock().unwrap(),
            &ForkerRequest::Fork,
            &[theirs.as_fd(), out, err],
        )?;
        Ok(socket)
    }

    /// The forker outlives rockrun even when that is killed, so it is the one to clean up.
    pub fn remove_at_end(&self, root: ShortRoot) -> io::Result<()> {
        send(
            &self.socket.lock().unwrap(),
            &ForkerRequest::RemoveAtEnd((&root.path()).into()),
            &[root.lock()],
        )
    }
}

impl Drop for Forker {
    fn drop(&mut self) {
        let mut socket = &*self
            .socket
            .get_mut()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        let closed = socket
            .shutdown(Shutdown::Write)
            .and_then(|()| socket.set_read_timeout(Some(LINGER)));
        if closed
            .and_then(|()| io::copy(&mut socket, &mut io::sink()))
            .is_ok()
        {
            let _ = self.process.wait();
        }
    }
}

/// Call this before any thread is started.
pub fn helper_main() -> ExitCode {
    match fork_on_request() {
        Ok(Some(socket)) => helper::help(&socket),
        Ok(None) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

/// Returns in each helper, with its own socket; and in the forker with none, once the supervisor
/// and all helpers have gone.
fn fork_on_request() -> io::Result<Option<UnixStream>> {
    // A signal for rockrun's whole group is for rockrun to act on.
    sys::block_signals();
    // If a helper is killed, the processes that it started become children of this one.
    set_child_subreaper(Some(getpid()))?;
    let children = sys::watch_children()?;
    let requests = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut helpers = HashSet::new();
    let mut to_remove = Vec::new();
    loop {
        let mut watched = [
            PollFd::new(&requests, PollFlags::IN),
            PollFd::new(&children, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let _ = rustix::io::read(&children, &mut [0; 1024]);
        reap(&mut helpers, WaitOptions::NOHANG);
        if watched[0].revents().is_empty() {
            continue;
        }
        let Ok((request, descriptors)) = receive(&requests) else {
            break;
        };
        if let ForkerRequest::RemoveAtEnd(folder) = request {
            to_remove.push((folder.get(), descriptors));
            continue;
        }
        let Ok([socket, out, err]) = <[OwnedFd; 3]>::try_from(descriptors) else {
            continue;
        };
        match sys::fork() {
            Ok(Some(helper)) => {
                helpers.insert(helper);
            }
            Ok(None) => {
                dup2_stdin(&socket)?;
                dup2_stdout(out)?;
                dup2_stderr(err)?;
                return Ok(Some(socket.into()));
            }
            Err(why) => {
                let _ = send(
                    &socket.into(),
                    &Reply::Failed(format!("cannot start a process: {why}")),
                    &[],
                );
            }
        }
    }
    while reap(&mut helpers, WaitOptions::empty()) {}
    for (folder, _lock) in to_remove {
        // What this fails to remove, a later run will.
        let _ = rockrun_registry::remove_folder(&folder);
    }
    Ok(None)
}

/// Collects the children that have ended, and kills any process that has lost its helper. Returns
/// false if none had ended.
fn reap(helpers: &mut HashSet<Pid>, mut options: WaitOptions) -> bool {
    let mut reaped_any = false;
    let mut may_have_orphans = false;
    while let Ok(Some((pid, status))) = wait(options) {
        options = WaitOptions::NOHANG;
        reaped_any = true;
        let was_helper = helpers.remove(&pid);
        may_have_orphans |= !was_helper || status.exit_status() != Some(0);
    }
    if may_have_orphans {
        // An orphan that dies leaves its children to this process, so the next call kills those.
        for orphan in processes::children()
            .into_iter()
            .filter(|pid| !helpers.contains(pid))
        {
            let _ = kill_process(orphan, Signal::KILL);
        }
    }
    reaped_any
}
