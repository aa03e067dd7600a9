//! Runs one process and follows it to its end. It shares no state with the dispatcher.

mod sources;

use std::{
    io::{self},
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

use rockrun_bundler::Suite;
use rustix::pipe::PipeFlags;

use self::sources::{PIPE_SIZE, Sources, ready};
use crate::{
    Session,
    capture::Log,
    framework::{self, Member, Tracker},
    launch::Placement,
    record::{Channel, End, Event, LAUNCH, Launch},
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

pub(crate) struct Job<'a> {
    pub process: u32,
    pub members: &'a [Member<'a>],
    pub launch: &'a Launch,
    /// The launch as the run stores it.
    pub stored_launch: &'a Launch,
    pub placement: Placement<'a>,
    pub log: &'a Log,
    /// Asked every tick.
    pub should_stop: &'a dyn Fn() -> bool,
    /// Takes events as they happen.
    pub emit: &'a mut dyn FnMut(Vec<Event>),
}

/// Kills a child if need be, and waits for all of it to be gone. False if some of it will not die.
fn bury(child: Child) -> bool {
    child.kill();
    let deadline = Instant::now() + UNKILLABLE;
    while Instant::now() < deadline {
        if ready(&[child.as_fd()], TICK) && child.ending().is_err() {
            return true;
        }
    }
    false
}

/// Waits for a process whose output needs no following. `overdue` can end it.
pub(crate) fn wait(mut child: Child, overdue: &mut dyn FnMut() -> Option<Ending>) -> io::Result<Ending> {
    let mut sources = Sources::new(&mut child, None, None);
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
    let launch = LAUNCH.encode(job.stored_launch);
    (job.emit)(vec![Event::Launched { process: job.process, launch: job.log.append(&launch)? }]);
    drop(launch);
    let began = Instant::now();
    let mut child = session.start(job.launch, &job.placement, Some(writer))?;
    let mut sources = Sources::new(&mut child, Some(reader.into()), fifo);

    let mut tracker = Tracker::new(job.members, (job.placement.suite, job.process), job.log, &session.secrets);
    let mut follower = framework::of(suite).follower(suite);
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
