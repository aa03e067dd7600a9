//! The supervisor's handle on one helper.

use std::{
    fmt, io,
    net::{Shutdown, TcpListener},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use signal_hook::low_level::signal_name;

use crate::Ending;
use crate::protocol::{Reply, Request, receive, send};

pub struct Child {
    socket: UnixStream,
    pub listener: Option<TcpListener>,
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

    pub fn signal(&self, number: i32) {
        // It may have ended already.
        let _ = send(&self.socket, &Request::Signal(number), &[]);
    }

    /// The helper leaves only once nothing of the program is left. The socket closes then.
    pub fn kill(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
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
