//! Reads the stacks of processes that crash or hang.
//!
//! The helper does this, since it sees the files as they do. It takes only addresses while they
//! live. Names cost more, and are looked up only for stacks that are reported, which those of a
//! death test are not.

mod symbols;
mod threads;
mod unwind;

use std::{fmt, fs};

use rustix::process::{Pid, Signal, kill_process};

use self::{
    symbols::{Supply, Symbols},
    threads::Paused,
    unwind::{AddressSpace, Call},
};
use crate::{Frame, Stack, processes};

const MAX_THREADS: usize = 1024;

/// Stacks that have no names yet.
#[derive(Default)]
pub(crate) struct Snapshot(Vec<Thread>);

struct Thread {
    name: String,
    process: u32,
    has_crashed: bool,
    calls: Vec<Call>,
}

pub(crate) struct Crash {
    pub process: Pid,
    pub signal: i32,
    pub snapshot: Snapshot,
}

impl Crash {
    /// `thread` waits in a signal handler, which was given the `ucontext_t` at `context`.
    pub fn observe(thread: Pid, signal: i32, context: u64) -> Option<Self> {
        let process = processes::process_of(thread)?;
        let mut others = processes::threads_of(process);
        others.retain(|other| *other != thread);
        others.truncate(MAX_THREADS - 1);
        let paused = Paused::all(&others);
        let mut space = AddressSpace::of(thread).ok()?;
        let calls = space.unwind(threads::interrupted_registers(&space, context)?);
        let mut snapshot = Snapshot(vec![Thread {
            name: name_of(thread),
            process: 0,
            has_crashed: true,
            calls,
        }]);
        snapshot.add(&others, 0, &paused, &mut space);
        Some(Self {
            process,
            signal,
            snapshot,
        })
    }
}

fn name_of(thread: Pid) -> String {
    let name = fs::read(format!("/proc/{thread}/comm")).unwrap_or_default();
    String::from_utf8_lossy(name.trim_ascii_end()).into_owned()
}

impl Snapshot {
    /// Takes the stacks of all that the helper has started, and signals `program` before any of
    /// them goes on. Pausing ends some waits early, which could otherwise end a hang.
    pub fn take_and_signal(program: Pid, signal: Signal) -> Self {
        let mut room = MAX_THREADS;
        let mut threads_by_process = Vec::new();
        let processes = processes::descendants();
        for &process in &processes {
            let mut threads = processes::threads_of(process);
            threads.truncate(room);
            room -= threads.len();
            threads_by_process.push(threads);
        }
        let paused = Paused::all(&threads_by_process.concat());
        let mut snapshot = Self::default();
        for (threads, number) in threads_by_process.iter().zip(0..) {
            // A first thread that has ended has no memory to read.
            if let Some(mut space) = threads
                .iter()
                .find_map(|&thread| AddressSpace::of(thread).ok())
            {
                snapshot.add(threads, number, &paused, &mut space);
            }
        }
        let _ = kill_process(program, signal);
        if signal == Signal::KILL {
            for process in processes.into_iter().filter(|&process| paused.has(process)) {
                let _ = kill_process(process, signal);
            }
        }
        snapshot
    }

    fn add(&mut self, threads: &[Pid], process: u32, paused: &Paused, space: &mut AddressSpace) {
        for &thread in threads {
            if let Some(registers) = paused.registers(thread) {
                self.0.push(Thread {
                    name: name_of(thread),
                    process,
                    has_crashed: false,
                    calls: space.unwind(registers),
                });
            }
        }
    }

    pub fn with_names(self, supply: Supply) -> Vec<Stack> {
        let mut symbols = Symbols::new(supply);
        let mut stacks = Vec::new();
        for Thread {
            name,
            process,
            has_crashed,
            calls,
        } in self.0
        {
            let mut frames = Vec::new();
            for call in &calls {
                if call.was_interrupted && has_crashed && !has_aborted(&frames) {
                    // The frames so far are of a handler that only passed the signal on.
                    frames.clear();
                }
                frames.extend(symbols.frames_at(call));
            }
            stacks.push(Stack {
                thread: name,
                process,
                has_crashed,
                is_interpreted: false,
                frames,
            });
        }
        stacks
    }
}

fn has_aborted(frames: &[Frame]) -> bool {
    frames.iter().any(|frame| frame.function == "abort")
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            function,
            file,
            line,
            module,
            address,
        } = self;
        match (function.is_empty(), file.is_empty()) {
            (false, false) => write!(f, "{function} at {file}:{line}"),
            (false, true) => write!(f, "{function} in {module}"),
            (true, _) if module.is_empty() => write!(f, "{address:#x}"),
            (true, _) => write!(f, "{module}+{address:#x}"),
        }
    }
}
