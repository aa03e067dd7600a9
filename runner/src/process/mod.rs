//! Runs one process and follows it to its end. It shares no state with the dispatcher.

pub(crate) use self::echo::Echo;
use rockrun_pins::PinFile;
use std::sync::atomic::{AtomicBool, Ordering};

use rockrun_framework::{Disobedience, FIFO, Follower, Inside};
use rockrun_record::{Channel, End, Event};
use rockrun_sandbox::{
    Child, Ending, Invocation, Observed, Remains, Sandbox, Stack, Stdio, signal_number,
};
mod echo;
mod meter;
mod sources;

use std::{
    io::{self},
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

use rockrun_bundler::Suite;
use rockrun_framework as framework;
use rockrun_framework::Tracker;
use rustix::pipe::PipeFlags;

pub(crate) use self::meter::Gauges;
use self::{
    meter::Meter,
    sources::{PIPE_SIZE, Sources, ready},
};

/// How often limits and the stop flag are looked at.
const TICK: Duration = Duration::from_millis(20);

/// How long an interpreter gets to write its stacks.
const STACKS_GRACE: Duration = Duration::from_secs(2);

/// A channel that closes this long before its process does was closed by a test.
const CHANNEL_GRACE: Duration = Duration::from_secs(1);

/// How long after a test dies of SIGTERM rockrun's own may come.
const CANCEL_GRACE: Duration = Duration::from_secs(3);

pub(crate) struct Job<'a> {
    pub invocation: Invocation<'a>,
    pub gauges: Gauges,
    pub channel: Channel,
    pub suite: &'a Suite,
    pub tracker: Tracker<'a>,
    pub echo: Option<Echo<'a>>,
    pub startup_timeout: Duration,
    /// Set when rockrun itself is told to end.
    pub interrupt: &'a AtomicBool,
    /// Asked every tick.
    pub should_stop: &'a dyn Fn() -> bool,
    /// Takes events as they happen.
    pub emit: &'a mut dyn FnMut(Vec<Event>),
}

pub(crate) struct Executed {
    pub end: End,
    /// Some of it outlasted SIGKILL.
    pub is_stuck: bool,
    /// A case or the process itself failed.
    pub went_wrong: bool,
    pub has_bad_exit: bool,
    pub inside: Option<Inside>,
    pub disobedience: Option<Disobedience>,
    pub pin_file: Option<PinFile>,
    pub stacks: Vec<Stack>,
    pub observed: Option<Observed>,
}

/// A process that has had the signal that its suite wants at a timeout, and is killed at
/// `deadline`.
struct Warned {
    deadline: Instant,
    why: String,
}

/// Waits for a process whose output needs no following. `overdue` can end it, and is told how long
/// it has run. Returns that time too, in which waiting for files has no part.
pub(crate) fn wait(
    mut child: Child,
    began: Instant,
    overdue: &mut dyn FnMut(Duration) -> Option<Ending>,
) -> io::Result<(Ending, Duration)> {
    let mut sources = Sources::new(&mut child, None, None);
    let elapsed = |child: &Child| began.elapsed().saturating_sub(child.waited());
    let ending = loop {
        if ready(&sources.descriptors(&child), TICK / 4)
            && let Some(ending) = child.attend()?
        {
            break ending;
        }
        sources.read_channel(&mut [0; 4096], &mut |_, _| {})?;
        if let Some(ending) = overdue(elapsed(&child)) {
            break ending;
        }
    };
    let took = elapsed(&child);
    child.finish();
    Ok((ending, took))
}

/// A scheduler that ends a job signals every process in it, and a test may die before rockrun hears
/// of it.
fn was_cancelled(interrupt: &AtomicBool, ending: &Ending) -> bool {
    if ![
        Ending::Signal(libc::SIGTERM),
        Ending::Exit(128 + libc::SIGTERM),
    ]
    .contains(ending)
    {
        return false;
    }
    let deadline = Instant::now() + CANCEL_GRACE;
    while !interrupt.load(Ordering::Relaxed) && Instant::now() < deadline {
        std::thread::sleep(TICK);
    }
    interrupt.load(Ordering::Relaxed)
}

pub(crate) fn execute(sandbox: &Sandbox, job: Job) -> io::Result<Executed> {
    let Job {
        invocation,
        gauges,
        channel,
        suite,
        tracker,
        echo,
        startup_timeout,
        interrupt,
        should_stop,
        emit,
    } = job;
    let folder = invocation.view.folder;
    let (reader, writer) = output_pipe()?;
    let fifo = if channel == Channel::Fifo {
        Some(folder.make_fifo(FIFO)?)
    } else {
        None
    };

    let began = Instant::now();
    let mut child = sandbox.start(invocation, Stdio::Captured(writer))?;
    let meter = Meter::start(gauges, child.ancestor)?;
    let emit = &mut |events: Vec<Event>| {
        meter.note_ended_cases(
            events
                .iter()
                .filter(|event| matches!(event, Event::Attempt(_)))
                .count(),
        );
        emit(events);
    };
    let mut watched = Watched {
        sources: Sources::new(&mut child, Some(reader.into()), fifo),
        buffer: vec![0; 256 << 10],
        follower: framework::of(suite).follower(suite, tracker.members),
        tracker,
        echo,
        suite,
        began: began + child.waited(),
        startup_timeout,
        warned: None,
    };
    let mut ending = match watched.until_it_ends(&mut child, should_stop, emit) {
        Ok(ending) => ending,
        // An interruption cancels the download that the process waits for.
        Err(_) if interrupt.load(Ordering::Relaxed) => Ending::Stopped,
        Err(why) => {
            emit(std::mem::take(&mut watched.tracker.events));
            child.finish();
            return Err(why);
        }
    };
    let began = watched.began;
    if was_cancelled(interrupt, &ending) {
        ending = Ending::Stopped;
    }
    let duration = began.elapsed();
    let Remains {
        mut stacks,
        pin_file,
        observed,
        cpu_time,
        memory,
        is_stuck,
    } = child.finish();
    if matches!(ending, Ending::Signal(_) | Ending::TimedOut(_)) {
        stacks.extend(framework::of(suite).interpreter_stacks(folder));
    }
    // What is stuck may go on writing for ever, so it is read only once more.
    while watched.deliver()? > 0 && !is_stuck {}

    let Watched {
        mut follower,
        mut tracker,
        ..
    } = watched;
    let finish = follower.finish(&ending, folder, &mut tracker);
    let closed = tracker.close(&ending, &finish);
    emit(std::mem::take(&mut tracker.events));
    if let Some(why) = tracker.broken {
        return Err(why);
    }
    let startup = tracker
        .first_start
        .map_or(duration, |first| (first - began).min(duration));
    let end = End {
        ending,
        duration,
        startup,
        output: closed.output,
        shared: closed.is_shared,
        clocks: None,
        escapes: Vec::new(),
        stacks: None,
        footprint: None,
        consumption: Some(meter.finish(cpu_time, memory)),
    };
    Ok(Executed {
        end,
        is_stuck,
        went_wrong: tracker.failures > 0 || tracker.has_problem,
        has_bad_exit: closed.has_bad_exit,
        inside: closed.inside,
        disobedience: tracker.disobedience,
        pin_file,
        stacks,
        observed,
    })
}

fn output_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fcntl_setfl(&reader, rustix::fs::OFlags::NONBLOCK)?;
    // A smaller pipe only costs speed.
    let _ = rustix::pipe::fcntl_setpipe_size(&reader, PIPE_SIZE);
    Ok((reader, writer))
}

/// A process that is being followed.
struct Watched<'a> {
    sources: Sources,
    buffer: Vec<u8>,
    follower: Box<dyn Follower<'a> + 'a>,
    tracker: Tracker<'a>,
    echo: Option<Echo<'a>>,
    suite: &'a Suite,
    /// It moves on by the time that the process waits for files.
    began: Instant,
    startup_timeout: Duration,
    warned: Option<Warned>,
}

impl Watched<'_> {
    fn deliver(&mut self) -> io::Result<usize> {
        self.sources.deliver(
            &mut self.buffer,
            &mut *self.follower,
            &mut self.tracker,
            &mut self.echo,
        )
    }

    /// Returns when the process has ended, or is to be killed.
    fn until_it_ends(
        &mut self,
        child: &mut Child,
        should_stop: &dyn Fn() -> bool,
        emit: &mut dyn FnMut(Vec<Event>),
    ) -> io::Result<Ending> {
        let mut rounds = 0u32;
        loop {
            let has_news = ready(&self.sources.descriptors(child), TICK);
            let delivered = self.deliver()?;
            if has_news && let Some(ending) = self.attend(child)? {
                return Ok(self
                    .warned
                    .take()
                    .map_or(ending, |warned| Ending::TimedOut(warned.why)));
            }
            if self
                .sources
                .closed
                .take_if(|closed| closed.elapsed() > CHANNEL_GRACE)
                .is_some()
            {
                self.follower.channel_lost(&mut self.tracker);
            }
            if !self.tracker.events.is_empty() {
                emit(std::mem::take(&mut self.tracker.events));
            }
            if should_stop() || self.tracker.broken.is_some() || self.tracker.disobedience.is_some()
            {
                return Ok(Ending::Stopped);
            }
            if let Some(why) = self.check_time(child) {
                return Ok(Ending::TimedOut(why));
            }
            // Waking for every line would slow a fast test down more than the lines themselves do.
            rounds += 1;
            if rounds > 4 && delivered < PIPE_SIZE / 16 {
                ready(&[child.as_fd()], Duration::from_millis(1));
            }
        }
    }

    /// Hears the helper out, and stops every clock while it is supplied with files.
    fn attend(&mut self, child: &mut Child) -> io::Result<Option<Ending>> {
        let before = child.waited();
        let ending = child.attend()?;
        let waited = child.waited() - before;
        self.began += waited;
        self.tracker.pause(waited);
        self.follower.pause(waited);
        if let Some(warned) = &mut self.warned {
            warned.deadline += waited;
        }
        Ok(ending)
    }

    /// Why the process is to be killed now, if its time is up.
    fn check_time(&mut self, child: &Child) -> Option<String> {
        if let Some(warned) = &self.warned {
            return (Instant::now() > warned.deadline).then(|| warned.why.clone());
        }
        let why = self.tracker.overdue(self.began, self.startup_timeout)?;
        let (signal, grace) = if let Some((name, grace)) = &self.suite.judge.timeout_signal {
            (signal_number(name).unwrap_or(libc::SIGTERM), *grace)
        } else if let Some(signal) = framework::of(self.suite).stack_signal() {
            (signal, STACKS_GRACE)
        } else {
            child.interrupt(libc::SIGKILL);
            return Some(why);
        };
        child.interrupt(signal);
        self.warned = Some(Warned {
            deadline: Instant::now() + grace,
            why,
        });
        None
    }
}
