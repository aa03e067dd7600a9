//! Lets rockrun read a crashing process's stacks before it dies.
//!
//! The handler stands in for the default action of the signals of a crash, and the program is told
//! that it is that. So a program's own handler replaces it, and brings it back by restoring the
//! default.

use core::{
    arch::naked_asm,
    ffi::c_int,
    sync::atomic::{AtomicI32, AtomicUsize, Ordering::Relaxed},
};

use crate::{
    shared::CRASHED,
    signals::{KernelAction, SIG_DFL, exchange_action},
    state::shared,
    sys,
};

const SIGSEGV: c_int = 11;
/// `SIGILL`, `SIGTRAP`, `SIGABRT`, `SIGBUS`, `SIGFPE`, `SIGSEGV` and `SIGSYS`.
pub const SIGNALS: [c_int; 7] = [4, 5, 6, 7, 8, SIGSEGV, 31];
/// `SA_SIGINFO`, `SA_RESTORER` and `SA_ONSTACK`.
const FLAGS: u64 = 0x4 | 0x0400_0000 | 0x0800_0000;

/// A thread whose stack has overflowed needs another for the handler.
const SPARE_STACK_LEN: usize = 128 << 10;
const SPARE_STACKS: usize = 128;
static SPARE_STACKS_START: AtomicUsize = AtomicUsize::new(0);
/// The thread that took each of them last.
static OWNERS: [AtomicI32; SPARE_STACKS] = [const { AtomicI32::new(0) }; SPARE_STACKS];

pub fn own_handler() -> usize {
    handle as *const () as usize
}

pub fn install(signal: c_int) {
    let action = KernelAction {
        handler: own_handler(),
        flags: FLAGS,
        restorer: return_from_handler as *const () as usize,
        mask: 0,
    };
    exchange_action(signal, Some(&action));
}

#[unsafe(naked)]
extern "C" fn return_from_handler() {
    naked_asm!("mov rax, {}", "syscall", const sys::RT_SIGRETURN);
}

extern "C" fn handle(signal: c_int, _details: usize, context: usize) {
    let report = [0, 0, CRASHED as usize, signal as usize, context, 0];
    let process = sys::ask(sys::GETPID) as usize;
    let thread = sys::ask(sys::GETTID) as usize;
    // SAFETY: the kernel refuses this flag, if rockrun does not answer first. The signal is blocked
    // until the handler returns, and then ends the process as it would have.
    unsafe {
        while sys::syscall(sys::GETRANDOM, report) == -sys::EINTR {}
        exchange_action(signal, Some(&KernelAction::default()));
        sys::syscall(sys::TGKILL, [process, thread, signal as usize, 0, 0, 0]);
    }
}

pub fn is_watched(signal: c_int) -> bool {
    SIGNALS.contains(&signal) && shared().is_some_and(|shared| shared.reports_crashes == 1)
}

pub fn watch() {
    const READ_AND_WRITE: usize = 3;
    /// `MAP_PRIVATE`, `MAP_ANONYMOUS` and `MAP_NORESERVE`.
    const UNBACKED: usize = 0x2 | 0x20 | 0x4000;
    if !is_watched(SIGSEGV) {
        return;
    }
    for signal in SIGNALS {
        if exchange_action(signal, None).handler == SIG_DFL {
            install(signal);
        }
    }
    // They are mapped at once, since a mapping made in each new thread would move later ones about.
    let len = SPARE_STACKS * SPARE_STACK_LEN;
    // SAFETY: the kernel chooses where the mapping goes.
    let start =
        unsafe { sys::syscall(sys::MMAP, [0, len, READ_AND_WRITE, UNBACKED, usize::MAX, 0]) };
    SPARE_STACKS_START.store(start.max(0) as usize, Relaxed);
    give_spare_stack();
}

/// A runtime that handles `SIGSEGV` itself brings its own stacks.
pub fn give_spare_stack() {
    let start = SPARE_STACKS_START.load(Relaxed);
    if start == 0 || exchange_action(SIGSEGV, None).handler != own_handler() {
        return;
    }
    let process = sys::ask(sys::GETPID) as usize;
    let thread = sys::ask(sys::GETTID);
    let at = thread as usize % SPARE_STACKS;
    let owner = OWNERS[at].load(Relaxed);
    let mut current = [0usize; 3];
    let spare = [start + at * SPARE_STACK_LEN, 0, SPARE_STACK_LEN];
    // SAFETY: signal 0 only asks whether a thread lives, and both arrays are the kernel's `stack_t`.
    unsafe {
        sys::syscall(sys::SIGALTSTACK, [0, &raw mut current as usize, 0, 0, 0, 0]);
        let is_free = sys::syscall(sys::TGKILL, [process, owner as usize, 0, 0, 0, 0]) < 0;
        if current[0] == 0
            && is_free
            && OWNERS[at]
                .compare_exchange(owner, thread, Relaxed, Relaxed)
                .is_ok()
        {
            sys::syscall(sys::SIGALTSTACK, [&raw const spare as usize, 0, 0, 0, 0, 0]);
        }
    }
}
