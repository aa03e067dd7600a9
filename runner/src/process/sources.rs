//! Reads a process's output, and its framework's channel.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    net::{TcpListener, TcpStream},
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use rockrun_framework::{Follower, Tracker};
use rockrun_sandbox::Child;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::Echo;

pub(super) const PIPE_SIZE: usize = 1 << 20;

/// Waits for any of `sources` to have input, and says whether the first does.
pub(super) fn ready(sources: &[BorrowedFd], timeout: Duration) -> bool {
    let mut watched: Vec<PollFd> = sources
        .iter()
        .map(|source| PollFd::new(source, PollFlags::IN))
        .collect();
    let polled = rustix::event::poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
    polled.is_ok() && !watched[0].revents().is_empty()
}

/// Where a process's output and progress come from.
pub(super) struct Sources {
    pipe: Option<File>,
    fifo: Option<File>,
    listener: Option<TcpListener>,
    /// The open connections, by the order in which they came.
    streams: BTreeMap<usize, TcpStream>,
    accepted: usize,
    /// When the first stream closed.
    pub closed: Option<Instant>,
}

/// What comes from one connection to the channel.
pub(super) enum Heard<'b> {
    Bytes(&'b [u8]),
    End,
}

/// Whether more may come from a source.
#[derive(PartialEq)]
enum SourceState {
    Open,
    Closed,
}

/// Reads what is there now, up to a limit, so that an endless writer cannot hold the reader.
fn drain(
    mut source: impl Read,
    buffer: &mut [u8],
    each: &mut dyn FnMut(&[u8]),
) -> io::Result<SourceState> {
    let mut total = 0;
    while total < 8 * PIPE_SIZE {
        match source.read(buffer) {
            Ok(0) => return Ok(SourceState::Closed),
            Ok(len) => {
                each(&buffer[..len]);
                total += len;
            }
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => break,
            Err(why) if why.kind() == io::ErrorKind::ConnectionReset => {
                return Ok(SourceState::Closed);
            }
            Err(why) if why.kind() == io::ErrorKind::Interrupted => {}
            Err(why) => return Err(why),
        }
    }
    Ok(SourceState::Open)
}

impl Sources {
    pub fn new(child: &mut Child, pipe: Option<File>, fifo: Option<File>) -> Self {
        Self {
            pipe,
            fifo,
            listener: child.listener.take(),
            streams: BTreeMap::new(),
            accepted: 0,
            closed: None,
        }
    }

    pub fn descriptors<'a>(&'a self, child: &'a Child) -> Vec<BorrowedFd<'a>> {
        let files = [&self.pipe, &self.fifo]
            .into_iter()
            .flatten()
            .map(AsFd::as_fd);
        let sockets = self
            .listener
            .iter()
            .map(AsFd::as_fd)
            .chain(self.streams.values().map(AsFd::as_fd));
        [child.as_fd()]
            .into_iter()
            .chain(files)
            .chain(sockets)
            .collect()
    }

    fn accept(&mut self) -> io::Result<()> {
        let Some(listener) = &self.listener else {
            return Ok(());
        };
        while ready(&[listener.as_fd()], Duration::ZERO) {
            let (stream, _) = listener.accept()?;
            stream.set_nonblocking(true)?;
            self.streams.insert(self.accepted, stream);
            self.accepted += 1;
        }
        Ok(())
    }

    pub fn read_channel(
        &mut self,
        buffer: &mut [u8],
        each: &mut dyn FnMut(usize, Heard),
    ) -> io::Result<()> {
        self.accept()?;
        if let Some(fifo) = &self.fifo {
            drain(fifo, buffer, &mut |bytes| each(0, Heard::Bytes(bytes)))?;
        }
        let mut closed = Vec::new();
        for (&number, stream) in &self.streams {
            // The sender holds small writes back until the last is acknowledged.
            let _ = rustix::net::sockopt::set_tcp_quickack(stream, true);
            let state = drain(stream, buffer, &mut |bytes| {
                each(number, Heard::Bytes(bytes))
            })?;
            if state == SourceState::Closed {
                each(number, Heard::End);
                closed.push(number);
            }
        }
        for number in closed {
            self.streams.remove(&number);
            if number == 0 {
                self.closed = Some(Instant::now());
            }
        }
        Ok(())
    }

    /// Whether the first connection has bytes that have not been read.
    fn has_unread_events(&self) -> bool {
        let Some(stream) = self.streams.get(&0) else {
            return false;
        };
        stream.peek(&mut [0]).is_ok_and(|len| len > 0)
    }

    /// Delivers all that has been written, the channel first. Returns how many bytes that was.
    pub fn deliver<'a>(
        &mut self,
        buffer: &mut [u8],
        follower: &mut dyn Follower<'a>,
        tracker: &mut Tracker<'a>,
        echo: &mut Option<Echo>,
    ) -> io::Result<usize> {
        let mut total = 0;
        loop {
            self.read_channel(buffer, &mut |number, heard| match heard {
                Heard::Bytes(bytes) => {
                    total += bytes.len();
                    follower.connection(number, bytes, tracker);
                }
                Heard::End => follower.connection_closed(number),
            })?;
            let mut print = |bytes: &[u8]| {
                total += bytes.len();
                follower.output(bytes, tracker);
                if let Some(echo) = echo {
                    echo.write(bytes);
                }
            };
            if let Some(pipe) = &self.pipe
                && drain(pipe, buffer, &mut print)? == SourceState::Closed
            {
                self.pipe = None;
            }
            // A process connects, and greets, before it prints its first marker. If it did both
            // just now, the greeting must be delivered before that marker is judged.
            self.accept()?;
            let has_unread_greeting = tracker.first_start.is_none() && self.has_unread_events();
            if !has_unread_greeting {
                follower.caught_up(tracker);
                return Ok(total);
            }
        }
    }
}
