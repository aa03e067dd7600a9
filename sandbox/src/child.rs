//! The supervisor's handle on one helper.

use rockrun_pins::PinFile;
use std::{
    fmt, io,
    net::TcpListener,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::{Duration, Instant},
};

use signal_hook::low_level::signal_name;

use crate::{
    Ending, Observed, Stack, Touch,
    network::Lent,
    protocol::{Reply, Request, receive, send},
    provider::Provider,
};

/// A process that outlasts SIGKILL this long is stuck in a driver.
const UNKILLABLE: Duration = Duration::from_secs(30);

pub struct Child<'a> {
    socket: UnixStream,
    /// The id of the process from which all of the program's descend.
    pub ancestor: u32,
    pub listener: Option<TcpListener>,
    pub(crate) pin_file: Option<PinFile>,
    pub(crate) network: Option<Lent>,
    provider: Option<Provider<'a>>,
    waited: Duration,
    has_ended: bool,
}

/// What a program leaves.
pub struct Remains {
    /// Where its threads were, if it crashed or hung.
    pub stacks: Vec<Stack>,
    pub pin_file: Option<PinFile>,
    /// `None` if it was not observed.
    pub observed: Option<Observed>,
    pub cpu_time: Duration,
    /// The peak resident bytes of its largest process.
    pub memory: u64,
    /// Some of it outlasted SIGKILL.
    pub is_stuck: bool,
}

impl<'a> Child<'a> {
    /// Waits until a new helper has done what `request` asks, short of running a program.
    pub(crate) fn ask(
        socket: UnixStream,
        request: &Request,
        descriptors: &[BorrowedFd],
        provider: Option<Provider<'a>>,
    ) -> io::Result<(Self, Vec<OwnedFd>)> {
        send(&socket, request, descriptors)?;
        let mut child = Self {
            socket,
            ancestor: 0,
            listener: None,
            pin_file: None,
            network: None,
            provider,
            waited: Duration::ZERO,
            has_ended: false,
        };
        loop {
            match receive(&child.socket)? {
                (Reply::Ready(ancestor), descriptors) => {
                    return Ok((Self { ancestor, ..child }, descriptors));
                }
                (Reply::Needs(need), _) => child.provide(need)?,
                (other, _) => return Err(other.into()),
            }
        }
    }

    /// Why programs cannot be observed, if a trial has found that.
    pub(crate) fn obstacle_to_observing(self) -> io::Result<Option<String>> {
        match receive(&self.socket)?.0 {
            Reply::Tried(obstacle) => Ok(obstacle),
            other => Err(other.into()),
        }
    }

    /// Attends to the helper once the socket is readable, which may take a download. Returns how the
    /// program's first process ended, if it has. After an error, the call that needed the download
    /// is never answered.
    pub fn attend(&mut self) -> io::Result<Option<Ending>> {
        match receive(&self.socket)?.0 {
            Reply::Needs(need) => self.provide(need).map(|()| None),
            Reply::Ended(ending) => {
                self.has_ended = true;
                Ok(Some(ending))
            }
            other => Err(other.into()),
        }
    }

    fn provide(&mut self, need: Touch) -> io::Result<()> {
        let began = Instant::now();
        if let Some(provider) = &self.provider {
            provider.provide(&need)?;
        }
        self.waited += began.elapsed();
        // The program may have ended meanwhile.
        let _ = send(&self.socket, &Request::Supplied(need), &[]);
        Ok(())
    }

    /// How long it has been kept waiting for files.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Takes the stacks of a program that has hung, and then sends it a signal.
    pub fn interrupt(&self, signal: i32) {
        // It may have ended already.
        let _ = send(&self.socket, &Request::Interrupt(signal), &[]);
    }

    /// Kills what is left of the program, and waits for all of it to be gone. The helper leaves only
    /// then, which closes the socket.
    pub fn finish(mut self) -> Remains {
        if !self.has_ended {
            let _ = send(&self.socket, &Request::Stop, &[]);
        }
        let _ = self.socket.set_read_timeout(Some(UNKILLABLE));
        let mut stacks = Vec::new();
        let mut observed = None;
        let (mut cpu_time, mut memory) = (Duration::ZERO, 0);
        let mut is_gone = false;
        let is_stuck = loop {
            match receive(&self.socket) {
                Ok((Reply::Ended(_), _)) => self.has_ended = true,
                Ok((Reply::Needs(need), _)) if self.has_ended => {
                    // It is only for the names of frames, which a failure can do without.
                    if self.provide(need).is_err() {
                        break false;
                    }
                }
                Ok((Reply::Consumed(time, bytes), _)) => (cpu_time, memory) = (time, bytes),
                Ok((Reply::Stacks(taken), _)) => stacks = taken,
                Ok((Reply::Observed(all), _)) => observed = Some(all),
                Ok(_) => {}
                Err(why) if why.kind() == io::ErrorKind::WouldBlock => break true,
                Err(_) => {
                    is_gone = true;
                    break false;
                }
            }
        };
        if is_gone && let Some(network) = self.network {
            network.give_back();
        }
        Remains {
            stacks,
            pin_file: self.pin_file,
            observed,
            cpu_time,
            memory,
            is_stuck,
        }
    }
}

impl AsFd for Child<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl From<Reply> for io::Error {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Failed(why) => Self::other(why),
            other => Self::other(format!("the sandbox's helper said {other:?} out of turn")),
        }
    }
}

pub fn signal_number(name: &str) -> Option<i32> {
    (1..libc::SIGRTMIN()).find(|&number| signal_name(number) == Some(name))
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exit(code) => write!(f, "exit code {code}"),
            Self::Signal(number) => match signal_name(*number) {
                Some(name) => f.write_str(name),
                None => write!(f, "signal {number}"),
            },
            Self::NotStarted(why) | Self::TimedOut(why) => f.write_str(why),
            Self::Stopped => f.write_str("stopped"),
        }
    }
}
