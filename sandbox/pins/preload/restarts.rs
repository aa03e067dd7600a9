//! Keeps signals from interrupting calls that they could not interrupt outside the sandbox.
//!
//! A call such as `stat` waits a moment for rockrun, and a signal that comes just then makes it fail
//! with `EINTR`, unless the handler has `SA_RESTART`. So every handler gets that flag, and a relay
//! in front of it interrupts the calls that really do block.

use core::{
    arch::naked_asm,
    ffi::c_int,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    signals::{KernelAction, SIG_IGN, exchange_action},
    sys,
};

pub const SA_RESTART: u64 = 0x1000_0000;

/// The program's own handler for each signal that goes through the relay.
static HANDLERS: [AtomicUsize; 65] = [const { AtomicUsize::new(0) }; 65];

/// Positions among the words of a `ucontext_t`.
const RDI: usize = 13;
const RSI: usize = 14;
const RAX: usize = 18;
const RCX: usize = 19;
const RIP: usize = 21;
type Context = [usize; RIP + 1];

const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];

const S_IFMT: usize = 0o170000;
const S_IFIFO: usize = 0o010000;
const S_IFREG: usize = 0o100000;

/// `read`, `write`, `ioctl`, `sendfile`, `splice`, `connect`, `accept`, `send` and `recv`, in all
/// their forms.
const CALLS_ON_DESCRIPTORS: [usize; 24] = [
    0, 1, 16, 17, 18, 19, 20, 40, 42, 43, 44, 45, 46, 47, 275, 276, 278, 288, 295, 296, 299, 307,
    327, 328,
];

/// `wait4`, `flock`, `mq_timedsend`, `mq_timedreceive`, `waitid`, `io_uring_enter`, `futex_waitv`
/// and `futex_wait`.
const WAITING_CALLS: [usize; 8] = [61, 73, 242, 243, 247, 426, 449, 455];

pub fn relay_address() -> usize {
    relay as *const () as usize
}

pub fn handler_of(signal: c_int) -> usize {
    HANDLERS
        .get(signal as usize)
        .map_or(0, |handler| handler.load(Relaxed))
}

/// Puts the relay in front of the handler that was just installed, if that needs it.
pub fn add_relay(signal: c_int) {
    let action = exchange_action(signal, None);
    let needs_relay = action.handler > SIG_IGN && action.flags & SA_RESTART == 0;
    if needs_relay && let Some(handler) = HANDLERS.get(signal as usize) {
        if action.handler != relay_address() {
            handler.store(action.handler, Relaxed);
        }
        let relayed = KernelAction {
            handler: relay_address(),
            flags: action.flags | SA_RESTART,
            ..action
        };
        exchange_action(signal, Some(&relayed));
    }
}

/// It jumps to the handler, and so leaves no frame for an unwinder to find.
#[unsafe(naked)]
extern "C" fn relay() {
    naked_asm!(
        "push rdi", "push rsi", "push rdx",
        "call {}",
        "pop rdx", "pop rsi", "pop rdi",
        "jmp rax",
        sym prepare,
    );
}

extern "C" fn prepare(signal: c_int, _details: usize, context: &mut Context) -> usize {
    if is_restarting(context) && would_be_interrupted(context) {
        context[RIP] += SYSCALL_INSTRUCTION.len();
        context[RAX] = -sys::EINTR as usize;
    }
    handler_of(signal)
}

/// To restart a call, the kernel steps back over its instruction, which left its own end in `rcx`.
fn is_restarting(context: &Context) -> bool {
    context[RCX] == context[RIP].wrapping_add(SYSCALL_INSTRUCTION.len())
        // SAFETY: the thread was about to execute these bytes.
        && unsafe { *(context[RIP] as *const [u8; 2]) } == SYSCALL_INSTRUCTION
}

fn would_be_interrupted(context: &Context) -> bool {
    const WAITS_FOR_LOCK: [usize; 2] = [7, 38];
    const FUTEX_OPERATION: usize = 0x7f;
    const FUTEX_WAITS: [usize; 2] = [0, 9];
    let first = context[RDI];
    let second = context[RSI];
    match context[RAX] {
        sys::OPEN => kind_of(sys::AT_FDCWD, first, 0) == S_IFIFO,
        sys::OPENAT => kind_of(first, second, 0) == S_IFIFO,
        sys::FCNTL => WAITS_FOR_LOCK.contains(&second),
        sys::FUTEX => FUTEX_WAITS.contains(&(second & FUTEX_OPERATION)),
        call if CALLS_ON_DESCRIPTORS.contains(&call) => can_block(first),
        call => WAITING_CALLS.contains(&call),
    }
}

fn can_block(descriptor: usize) -> bool {
    const F_GETFL: usize = 3;
    const O_NONBLOCK: isize = 0o4000;
    const AT_EMPTY_PATH: usize = 0x1000;
    // SAFETY: this request takes no pointer.
    let flags = unsafe { sys::syscall(sys::FCNTL, [descriptor, F_GETFL, 0, 0, 0, 0]) };
    flags & O_NONBLOCK == 0 && kind_of(descriptor, c"".as_ptr() as usize, AT_EMPTY_PATH) != S_IFREG
}

/// The type bits of a file's mode; zero if there is no such file.
fn kind_of(folder: usize, path: usize, flags: usize) -> usize {
    const MODE: usize = 3;
    let mut stat = [0usize; 18];
    let arguments = [folder, path, &raw mut stat as usize, flags, 0, 0];
    // SAFETY: the array has the size of the kernel's `struct stat`, and the kernel checks the path.
    while unsafe { sys::syscall(sys::NEWFSTATAT, arguments) } == -sys::EINTR {}
    stat[MODE] & S_IFMT
}
