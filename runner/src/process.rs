//! Runs one process and follows it to its end. It shares no state with the dispatcher.

use std::{
    fs::File,
    io::{self, Read},
    net::TcpStream,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use rockrun_bundler::Suite;
use rockrun_registry::codec;
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    pipe::PipeFlags,
};

use crate::{
    Session,
    capture::Log,
    framework::{self, Follower, Member, Tracker},
    launch::Placement,
    record::{Channel, End, Event, Launch},
    sandbox::{Child, Ending, signal_number},
};

/// How often limits and the stop flag are looked at.
const TICK: Duration = Duration::from_millis(20);

/// A process that outlasts SIGKILL this long is stuck in a driver.
const UNKILLABLE: Duration = Duration::from_secs(30);

/// A channel that closes this long before its process does was closed by a test.
const CHANNEL_GRACE: Duration = Duration::from_secs(1);

/// How long after a test dies of SIGTERM rockrun's own may come.
const CANCEL_GRACE: Duration = Duration::from_secs(3);

const PIPE_SIZE: usize = 1 << 20;

pub(crate) struct Job<'a> {
    pub process: u32,
    pub members: &'a [Member<'a>],
    pub launch: &'a Launch,
    pub placement: Placement<'a>,
    pub log: &'a Log,
    /// Asked every tick.
    pub should_stop: &'a dyn Fn() -> bool,
    /// Takes events as they happen.
    pub emit: &'a mut dyn FnMut(Vec<Event>),
}

/// Waits for any of `sources` to have input, and says whether the first does.
fn ready(sources: &[BorrowedFd], patience: Duration) -> bool {
    let mut watched: Vec<PollFd> = sources.iter().map(|source| PollFd::new(source, PollFlags::IN)).collect();
    let polled = rustix::event::poll(&mut watched, Timespec::try_from(patience).ok().as_ref());
    polled.is_ok() && !watched[0].revents().is_empty()
}

/// Kills a child if need be, and waits for all of it to be gone. False if some of it will not die.
fn bury(mut child: Child) -> bool {
    child.kill();
    let deadline = Instant::now() + UNKILLABLE;
    while Instant::now() < deadline {
        if ready(&[child.as_fd()], TICK) && child.ending().is_err() {
            child.reap();
            return true;
        }
    }
    false
}

/// Waits for a process whose output needs no following. `overdue` can end it.
pub(crate) fn wait(mut child: Child, overdue: &mut dyn FnMut() -> Option<Ending>) -> io::Result<Ending> {
    let mut sources =
        Sources { pipe: None, fifo: None, listener: child.listener.take(), streams: Vec::new(), closed: None };
    let ending = loop {
        if ready(&sources.descriptors(&child), TICK / 4) {
            break child.ending()?;
        }
        sources.read_channel(&mut [0; 4096], &mut |_| {})?;
        if let Some(ending) = overdue() {
            break ending;
        }
    };
    bury(child);
    Ok(ending)
}

/// Where a process's output and progress come from.
struct Sources {
    pipe: Option<File>,
    fifo: Option<File>,
    listener: Option<std::net::TcpListener>,
    /// The first is the test's own. Others are from children that it started with the same flags.
    streams: Vec<Option<TcpStream>>,
    /// When the first stream closed.
    closed: Option<Instant>,
}

/// Reads what is there now, but not for ever. False at the end of the input.
fn drain(mut source: impl Read, buffer: &mut [u8], each: &mut dyn FnMut(&[u8])) -> io::Result<bool> {
    let mut total = 0;
    while total < 8 * PIPE_SIZE {
        match source.read(buffer) {
            Ok(0) => return Ok(false),
            Ok(len) => {
                each(&buffer[..len]);
                total += len;
            }
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => break,
            Err(why) if why.kind() == io::ErrorKind::ConnectionReset => return Ok(false),
            Err(why) if why.kind() == io::ErrorKind::Interrupted => {}
            Err(why) => return Err(why),
        }
    }
    Ok(true)
}

impl Sources {
    fn descriptors<'a>(&'a self, child: &'a Child) -> Vec<BorrowedFd<'a>> {
        let files = [&self.pipe, &self.fifo].into_iter().flatten().map(AsFd::as_fd);
        let sockets = self.listener.iter().map(AsFd::as_fd).chain(self.streams.iter().flatten().map(AsFd::as_fd));
        [child.as_fd()].into_iter().chain(files).chain(sockets).collect()
    }

    fn accept(&mut self) -> io::Result<()> {
        while let Some(listener) = self.listener.as_ref().filter(|listener| ready(&[listener.as_fd()], Duration::ZERO))
        {
            let (stream, _) = listener.accept()?;
            stream.set_nonblocking(true)?;
            self.streams.push(Some(stream));
        }
        Ok(())
    }

    fn read_channel(&mut self, buffer: &mut [u8], each: &mut dyn FnMut(&[u8])) -> io::Result<()> {
        self.accept()?;
        if let Some(fifo) = &self.fifo {
            drain(fifo, buffer, each)?;
        }
        for (at, slot) in self.streams.iter_mut().enumerate() {
            let Some(stream) = slot else { continue };
            // The sender holds small writes back until the last is acknowledged.
            let _ = rustix::net::sockopt::set_tcp_quickack(&*stream, true);
            let is_open = if at == 0 { drain(&*stream, buffer, each) } else { drain(&*stream, buffer, &mut |_| {}) };
            if !is_open? {
                *slot = None;
                self.closed = self.closed.or((at == 0).then(Instant::now));
            }
        }
        Ok(())
    }

    /// Delivers all that has been written, the channel first. Returns how many bytes that was.
    fn deliver<'a>(
        &mut self,
        buffer: &mut [u8],
        follower: &mut dyn Follower<'a>,
        tracker: &mut Tracker<'a>,
    ) -> io::Result<usize> {
        let mut total = 0;
        loop {
            self.read_channel(buffer, &mut |bytes| {
                total += bytes.len();
                follower.channel(bytes, tracker);
            })?;
            let mut print = |bytes: &[u8]| {
                total += bytes.len();
                follower.output(bytes, tracker);
            };
            if let Some(pipe) = &self.pipe
                && !drain(pipe, buffer, &mut print)?
            {
                self.pipe = None;
            }
            // A process connects, and greets, before it prints its first marker. If it did both
            // just now, the greeting must be delivered before that marker is judged.
            self.accept()?;
            let greeting = self.streams.first().and_then(Option::as_ref).filter(|_| tracker.first_start.is_none());
            if !greeting.is_some_and(|stream| stream.peek(&mut [0]).is_ok_and(|len| len > 0)) {
                follower.caught_up(tracker);
                return Ok(total);
            }
        }
    }
}

/// A scheduler that ends a job signals every process in it, and a test may die before rockrun hears of it.
fn was_cancelled(session: &Session, ending: &Ending) -> bool {
    if ![Ending::Signal(libc::SIGTERM), Ending::Exit(128 + libc::SIGTERM)].contains(ending) {
        return false;
    }
    let deadline = Instant::now() + CANCEL_GRACE;
    while !session.interrupted() && Instant::now() < deadline {
        std::thread::sleep(TICK);
    }
    session.interrupted()
}

/// Runs the job. The flag is false if the process could not be killed.
pub(crate) fn execute(session: &Session, job: Job) -> io::Result<(End, bool)> {
    let suite: &Suite = &session.bundle.suites[job.placement.suite as usize];
    let (reader, writer): (OwnedFd, OwnedFd) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fcntl_setfl(&reader, rustix::fs::OFlags::NONBLOCK)?;
    // A smaller pipe only costs speed.
    let _ = rustix::pipe::fcntl_setpipe_size(&reader, PIPE_SIZE);
    let fifo = (job.launch.channel == Channel::Fifo).then(|| job.placement.folder.fifo()).transpose()?;
    let mut launch = Vec::new();
    codec::append(&mut launch, job.launch);
    (job.emit)(vec![Event::Launched { process: job.process, launch: job.log.append(&launch)? }]);
    drop(launch);
    let began = Instant::now();
    let mut child = session.start(job.launch, &job.placement, Some(writer))?;
    let mut sources =
        Sources { pipe: Some(reader.into()), fifo, listener: child.listener.take(), streams: Vec::new(), closed: None };

    let mut tracker = Tracker::new(job.members, (job.placement.suite, job.process), job.log, &session.secrets);
    let mut follower = framework::of(suite.kind).follower(suite);
    let (mut buffer, mut rounds, mut signalled) = (vec![0; 256 << 10], 0u32, None);
    let ending = loop {
        let ended = ready(&sources.descriptors(&child), TICK);
        let delivered = sources.deliver(&mut buffer, &mut *follower, &mut tracker)?;
        if ended {
            let ending = child.ending()?;
            break match signalled {
                Some((_, why)) => Ending::TimedOut(why),
                None if was_cancelled(session, &ending) => Ending::Stopped,
                None => ending,
            };
        }
        if sources.closed.take_if(|closed| closed.elapsed() > CHANNEL_GRACE).is_some() {
            follower.channel_lost(&mut tracker);
        }
        if !tracker.events.is_empty() {
            (job.emit)(std::mem::take(&mut tracker.events));
        }
        if (job.should_stop)() || tracker.broken.is_some() {
            break Ending::Stopped;
        }
        match (tracker.overdue(began, session.setup.startup_timeout), &signalled, &suite.judge.timeout_signal) {
            (_, Some((deadline, why)), _) if Instant::now() > *deadline => break Ending::TimedOut(why.clone()),
            (Some(why), None, Some((name, grace))) => {
                child.signal(signal_number(name).unwrap_or(libc::SIGTERM));
                signalled = Some((Instant::now() + *grace, why));
            }
            (Some(why), None, None) => break Ending::TimedOut(why),
            _ => {}
        }
        // Waking for every line would slow a fast test down more than the lines themselves do.
        rounds += 1;
        if rounds > 4 && delivered < PIPE_SIZE / 16 {
            ready(&[child.as_fd()], Duration::from_millis(1));
        }
    };
    let duration = began.elapsed();
    let died = bury(child);
    while sources.deliver(&mut buffer, &mut *follower, &mut tracker)? > 0 && died {}

    let finish = follower.finish(&ending, job.placement.folder, &mut tracker);
    let output = tracker.close(&ending, &finish);
    (job.emit)(std::mem::take(&mut tracker.events));
    if let Some(why) = tracker.broken {
        return Err(why);
    }
    let startup = tracker.first_start.map_or(duration, |first| (first - began).min(duration));
    Ok((End { ending, duration, startup, output, shared: finish.shared }, died))
}
