//! The helper's work once its program runs: it outlives all that the program starts, and says how
//! it ended.

use std::{
    io,
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    process::{Pid, Signal, WaitOptions, getpid, kill_process, wait},
};

use crate::{
    Ending,
    calls::Calls,
    observe::Action,
    processes,
    program::Started,
    protocol::{Reply, Request, receive, send},
    stacks::Snapshot,
    sys,
};

pub(crate) struct Supervision<'a> {
    program: Pid,
    started: Started,
    socket: &'a UnixStream,
    /// The supervisor still wants the program to run.
    is_listening: bool,
    calls: Calls,
    /// The stacks at the time when the program was found to hang.
    hang: Option<Snapshot>,
}

impl<'a> Supervision<'a> {
    pub fn new(started: Started, socket: &'a UnixStream, calls: Calls) -> Self {
        Self {
            program: started.pid,
            started,
            socket,
            is_listening: true,
            calls,
            hang: None,
        }
    }

    /// `children` becomes readable when a child changes state.
    pub fn run(mut self, children: &OwnedFd) -> io::Result<()> {
        let ending = loop {
            if !self.serve(children)? {
                continue;
            }
            let _ = rustix::io::read(children, &mut [0; 1024]);
            if let Some(ending) = self.reap()? {
                break ending;
            }
        };
        if getpid() != Pid::INIT {
            kill_descendants();
        }
        let ending = match self.started.failure() {
            Some(failure) => failure.into_ending()?,
            None => ending,
        };
        let snapshot = self.snapshot_for(&ending);
        send(self.socket, &Reply::Ended(ending), &[])?;
        let (cpu_time, memory) = sys::usage_of_children();
        send(self.socket, &Reply::Consumed(cpu_time, memory), &[])?;
        if let Some(snapshot) = snapshot {
            let stacks = snapshot.with_names(&mut |path| match &mut self.calls.observer {
                Some(observer) => observer.reach(path, Action::Read).is_ok(),
                None => true,
            });
            send(self.socket, &Reply::Stacks(stacks), &[])?;
        }
        if let Some(observer) = self.calls.observer {
            send(self.socket, &Reply::Observed(observer.finish()), &[])?;
        }
        // Leaving closes the socket too, but only once the kernel has taken the namespaces down,
        // which takes milliseconds.
        if matches!(wait(WaitOptions::NOHANG), Err(Errno::CHILD)) {
            self.socket.shutdown(Shutdown::Both)?;
        }
        Ok(())
    }

    /// Waits for something to happen, and answers the program's calls and the supervisor. Returns
    /// whether a child may have changed its state.
    fn serve(&mut self, children: &OwnedFd) -> io::Result<bool> {
        let mut watched = vec![PollFd::new(children, PollFlags::IN)];
        if self.is_listening {
            watched.push(PollFd::new(self.socket, PollFlags::IN));
        }
        let first_of_calls = watched.len();
        watched.extend(self.calls.watched());
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let events: Vec<PollFlags> = watched.iter().map(PollFd::revents).collect();
        self.calls.serve(&events[first_of_calls..]);
        if self.is_listening && !events[1].is_empty() {
            self.take_request();
        }
        Ok(!events[0].is_empty())
    }

    fn take_request(&mut self) {
        match receive(self.socket) {
            Ok((Request::Supplied(supplied), _)) => self.calls.take_supply(supplied),
            Ok((Request::Interrupt(number), _)) => {
                let signal = Signal::from_named_raw(number).unwrap_or(Signal::KILL);
                self.hang = Some(Snapshot::take_and_signal(self.program, signal));
            }
            _ => {
                self.is_listening = false;
                let _ = kill_process(self.program, Signal::KILL);
            }
        }
    }

    /// Collects the children and orphans that have ended. Returns how the program did, if it has.
    fn reap(&self) -> io::Result<Option<Ending>> {
        while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
            if status.stopped() {
                sys::resume(pid);
            } else if pid == self.program {
                return Ok(Some(match status.exit_status() {
                    Some(code) => Ending::Exit(code),
                    None => Ending::Signal(status.terminating_signal().unwrap_or(0)),
                }));
            }
        }
        Ok(None)
    }

    /// The stacks that explain an ending. A child's crash does only if the program passed it on, as
    /// a shell does.
    fn snapshot_for(&mut self, ending: &Ending) -> Option<Snapshot> {
        if self.hang.is_some() {
            return self.hang.take();
        }
        let crash = self.calls.crash.take()?;
        let explains = crash.process == self.program || *ending == Ending::Exit(128 + crash.signal);
        explains.then_some(crash.snapshot)
    }
}

/// As a subreaper, this process inherits the children of each process that it kills.
fn kill_descendants() {
    while let Ok(reaped) = wait(WaitOptions::NOHANG) {
        if reaped.is_none() {
            for pid in processes::children() {
                let _ = kill_process(pid, Signal::KILL);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
