//! Pauses other processes' threads, and reads their registers.
//!
//! Nothing is traced before it crashes or hangs, since that would shut out LeakSanitizer and
//! debuggers.

use std::{
    collections::HashMap,
    env::consts::ARCH,
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use framehop::x86_64::{Reg, UnwindRegsX86_64 as Registers};
use rustix::process::Pid;

use super::unwind::AddressSpace;
use crate::sys;

/// A thread that has not paused by then is waiting in a driver.
const PATIENCE: Duration = Duration::from_millis(200);

/// Where the kernel stores the registers that unwinding needs, in words.
struct Layout {
    ip: usize,
    sp: usize,
    bp: usize,
    bx: usize,
}

const USER_REGS_STRUCT: Layout = Layout {
    ip: 16,
    sp: 19,
    bp: 4,
    bx: 5,
};
const UCONTEXT: Layout = Layout {
    ip: 21,
    sp: 20,
    bp: 15,
    bx: 16,
};

impl Layout {
    fn read(&self, word: impl Fn(usize) -> Option<u64>) -> Option<Registers> {
        let mut registers = Registers::new(word(self.ip)?, word(self.sp)?, word(self.bp)?);
        registers.set(Reg::RBX, word(self.bx)?);
        Some(registers)
    }
}

/// The registers that a signal handler's `ucontext_t` holds.
pub(super) fn interrupted_registers(space: &AddressSpace, context: u64) -> Option<Registers> {
    UCONTEXT.read(|at| space.word(context.checked_add(8 * at as u64)?))
}

/// Threads that go on when this is dropped.
pub(super) struct Paused(HashMap<Pid, Option<Registers>>);

impl Paused {
    pub fn all(threads: &[Pid]) -> Self {
        let mut traced = HashMap::new();
        for &thread in threads {
            if ARCH == "x86_64" && sys::pause(thread).is_ok() {
                traced.insert(thread, None);
            }
        }
        let deadline = Instant::now() + PATIENCE;
        loop {
            for (&thread, registers) in &mut traced {
                if registers.is_none()
                    && let Ok(words) = sys::registers_of_paused(thread)
                {
                    *registers = USER_REGS_STRUCT.read(|at| words.get(at).copied());
                }
            }
            if traced.values().all(Option::is_some) || Instant::now() > deadline {
                return Self(traced);
            }
            sleep(Duration::from_micros(100));
        }
    }

    pub fn has(&self, thread: Pid) -> bool {
        self.0.contains_key(&thread)
    }

    pub fn registers(&self, thread: Pid) -> Option<Registers> {
        self.0
            .get(&thread)
            .copied()
            .flatten()
            .or_else(|| registers_in_call(thread))
    }
}

/// For a thread that cannot be paused: while it waits, the kernel shows its two main registers.
fn registers_in_call(thread: Pid) -> Option<Registers> {
    if ARCH != "x86_64" {
        return None;
    }
    let line = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    let mut words = line.split_whitespace().rev();
    let mut next = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let ip = next()?;
    let sp = next()?;
    Some(Registers::new(ip, sp, 0))
}

impl Drop for Paused {
    fn drop(&mut self) {
        for &thread in self.0.keys() {
            // One that pauses only later is let go when the helper next waits for its children.
            sys::resume(thread);
        }
    }
}
