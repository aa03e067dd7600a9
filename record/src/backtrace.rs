//! Stores a crashed or hung process's stacks, and picks the frames that say where it went wrong.

use std::{fmt, io};

use rockrun_sandbox::{Frame, Stack};

use crate::{
    Attempt, BACKTRACE, Backtrace, Log, Problem, ProcessId, Record, Secrets, Span, Verdict,
};

/// How many frames of a stack a short report shows.
const TOP_FRAMES: usize = 8;

/// A fault is hardly ever in these, though many a stack ends in them. Names of modules start so.
const RUNTIME_MODULES: [&str; 15] = [
    "[vdso]",
    "_ctypes.",
    "ld-",
    "libc++",
    "libc-",
    "libc.",
    "libffi.",
    "libgcc_s.",
    "libpthread",
    "libpython",
    "librockrun-",
    "libstdc++.",
    "python",
    "bash",
    "dash",
];
const RUNTIME_FUNCTIONS: [&str; 4] = ["std::", "__gnu_cxx::", "__gthread", "__cxa_"];

fn is_runtime(frame: &Frame) -> bool {
    RUNTIME_MODULES
        .iter()
        .any(|start| frame.module.starts_with(start))
        || RUNTIME_FUNCTIONS
            .iter()
            .any(|start| frame.function.starts_with(start))
        || frame.file.contains("/include/c++/")
        || is_python_library(&frame.file)
        || (frame.module.is_empty() && frame.function.is_empty())
}

/// Python's own modules lie in `lib/python3.N`, and other packages in a folder under that.
fn is_python_library(file: &str) -> bool {
    file.contains("/lib/python3") && !file.contains("-packages/")
}

/// The frame that a failure is filed under.
#[derive(Clone, Copy)]
struct Culprit<'a> {
    stack: &'a Stack,
    position: usize,
}

impl<'a> Culprit<'a> {
    fn find(stack: &'a Stack, is_wanted: fn(&Frame) -> bool) -> Option<Self> {
        let position = stack
            .frames
            .iter()
            .position(|frame| !is_runtime(frame) && is_wanted(frame))?;
        Some(Self { stack, position })
    }
}

impl Backtrace {
    /// `None` if there are no stacks.
    pub fn store(mut self, log: &Log, secrets: &Secrets) -> io::Result<Option<Span>> {
        if self.stacks.is_empty() {
            return Ok(None);
        }
        if !log.has_room() {
            self.stacks.truncate(1);
            self.stacks[0].frames.truncate(2 * TOP_FRAMES);
        }
        let mask = |text: &mut String| *text = secrets.masked(std::mem::take(text));
        for stack in &mut self.stacks {
            mask(&mut stack.thread);
            for frame in &mut stack.frames {
                mask(&mut frame.function);
                mask(&mut frame.file);
                mask(&mut frame.module);
            }
        }
        log.append(&BACKTRACE.encode(&self)).map(Some)
    }

    fn has_crashed(&self) -> bool {
        self.stacks.iter().any(|stack| stack.has_crashed)
    }

    fn first_interpreted(&self) -> Option<&Stack> {
        self.stacks.iter().find(|stack| stack.is_interpreted)
    }

    /// The first frame that is not the runtime's. In a crash it is the crashed thread's. A hang is
    /// often in a driver that polls, so there a frame with a line, or else a name, goes first.
    fn culprit(&self) -> Option<Culprit<'_>> {
        let interpreted = self
            .first_interpreted()
            .and_then(|stack| Culprit::find(stack, |_| true));
        if self.has_crashed() {
            return Culprit::find(&self.stacks[0], |_| true).or(interpreted);
        }
        let first_with = |is_wanted| {
            self.stacks
                .iter()
                .find_map(|stack| Culprit::find(stack, is_wanted))
        };
        interpreted
            .or_else(|| first_with(|frame| !frame.file.is_empty()))
            .or_else(|| first_with(|frame| !frame.function.is_empty()))
            .or_else(|| first_with(|_| true))
    }

    /// Equal for crashes at one place, and for hangs in one function.
    pub fn place(&self) -> Option<String> {
        let Culprit { stack, position } = self.culprit()?;
        let frame = &stack.frames[position];
        Some(if self.has_crashed() {
            frame.to_string()
        } else if frame.function.is_empty() {
            frame.module.clone()
        } else if frame.file.is_empty() {
            frame.function.clone()
        } else {
            format!("{} in {}", frame.function, frame.file)
        })
    }

    /// The frames around the culprit, and the top of the interpreter's stack.
    pub fn top(&self) -> String {
        let culprit = self.culprit();
        let native = match culprit {
            Some(Culprit { stack, .. }) if !stack.is_interpreted => Some(stack),
            _ => self.stacks.iter().find(|stack| !stack.is_interpreted),
        };
        let mut text = String::new();
        for stack in [native, self.first_interpreted()].into_iter().flatten() {
            let position = match culprit {
                Some(culprit) if std::ptr::eq(culprit.stack, stack) => culprit.position,
                _ => 0,
            };
            text += &heading(stack);
            text += &lines(stack, position.saturating_sub(2), TOP_FRAMES);
        }
        text
    }
}

fn heading(stack: &Stack) -> String {
    let thread = &stack.thread;
    if stack.is_interpreted {
        format!("{thread} thread:\n")
    } else if stack.has_crashed {
        format!("thread {thread}, which crashed:\n")
    } else if stack.process > 0 {
        format!("thread {thread}, of child process {}:\n", stack.process)
    } else {
        format!("thread {thread}:\n")
    }
}

fn lines(stack: &Stack, first: usize, count: usize) -> String {
    let frames = stack.frames.iter().enumerate().skip(first).take(count);
    frames
        .map(|(number, frame)| format!("  #{number} {frame}\n"))
        .collect()
}

/// Every stack in full. Neighbouring threads that are at the same place share one.
impl fmt::Display for Backtrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for alike in self.stacks.chunk_by(|a, b| a == b) {
            if alike.len() > 1 {
                write!(f, "{} × ", alike.len())?;
            }
            write!(
                f,
                "{}{}",
                heading(&alike[0]),
                lines(&alike[0], 0, usize::MAX)
            )?;
        }
        Ok(())
    }
}

impl Record {
    fn backtrace_of_process(&self, process: ProcessId) -> Option<Backtrace> {
        let span = self.process(process).end.as_ref()?.stacks?;
        BACKTRACE
            .decode(&self.part_of(process).read(span), "a backtrace")
            .ok()
    }

    /// The stacks of the process that ended in this attempt.
    pub fn backtrace(&self, attempt: &Attempt) -> Option<Backtrace> {
        let is_alone = self.process(attempt.process).start.cases.len() == 1;
        match attempt.verdict {
            Verdict::Crashed | Verdict::TimedOut => self.backtrace_of_process(attempt.process),
            // A script that a crash has ended only exits with a code.
            Verdict::Failed if is_alone && attempt.site().is_empty() => {
                self.backtrace_of_process(attempt.process)
            }
            _ => None,
        }
    }

    pub fn problem_backtrace(&self, problem: &Problem) -> Option<Backtrace> {
        self.backtrace_of_process(problem.process?)
    }
}
