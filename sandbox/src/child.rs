//! The supervisor's handle on one helper.

use rockrun_pins::PinFile;
use std::{
    fmt, io,
    net::{Shutdown, TcpListener},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use signal_hook::low_level::signal_name;

use crate::protocol::{Reply, Request, receive, send};
use crate::{Ending, Stack};

/// A process that outlasts SIGKILL this long is stuck in a driver.
const UNKILLABLE: Duration = Duration::from_secs(30);

pub struct Child {
    socket: UnixStream,
    pub listener: Option<TcpListener>,
    pub(crate) pin_file: Option<PinFile>,
}

/// What a program leaves.
pub struct Remains {
    /// Where its threads were, if it crashed or hung.
    pub stacks: Vec<Stack>,
    pub pin_file: Option<PinFile>,
    /// Some of it outlasted SIGKILL.
    pub is_stuck: bool,
}

impl Child {
    /// Waits until a new helper has done what `request` asks, short of running a program.
    pub(crate) fn ask(
        socket: UnixStream,
        request: &Request,
        descriptors: &[BorrowedFd],
    ) -> io::Result<(Self, Vec<OwnedFd>)> {
        send(&socket, request, descriptors)?;
        match receive(&socket)? {
            (Reply::Ready, descriptors) => Ok((
                Self {
                    socket,
                    listener: None,
                    pin_file: None,
                },
                descriptors,
            )),
            (other, _) => Err(other.into()),
        }
    }

    /// Blocks until the program's first process has ended. The socket becomes readable then.
    pub fn ending(&self) -> io::Result<Ending> {
        match receive(&self.socket)?.0 {
            Reply::Ended(ending) => Ok(ending),
            other => Err(other.into()),
        }
    }

    /// Takes the stacks of a program that has hung, and then sends it a signal.
    pub fn interrupt(&self, signal: i32) {
        // It may have ended already.
        let _ = send(&self.socket, &Request::Interrupt(signal), &[]);
    }

    /// Kills what is left of the program, and waits for all of it to be gone. The helper leaves only
    /// then, which closes the socket.
    pub fn finish(self) -> Remains {
        let _ = self.socket.shutdown(Shutdown::Write);
        let _ = self.socket.set_read_timeout(Some(UNKILLABLE));
        let mut stacks = Vec::new();
        let is_stuck = loop {
            match receive(&self.socket) {
                Ok((Reply::Stacks(taken), _)) => stacks = taken,
                Ok(_) => {}
                Err(why) => break why.kind() == io::ErrorKind::WouldBlock,
            }
        };
        Remains {
            stacks,
            pin_file: self.pin_file,
            is_stuck,
        }
    }
}

impl AsFd for Child {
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
