//! System calls, and the few things that come from libc.

use core::{arch::asm, ffi::c_int};

pub const OPEN: usize = 2;
pub const CLOSE: usize = 3;
pub const MMAP: usize = 9;
pub const RT_SIGACTION: usize = 13;
pub const RT_SIGRETURN: usize = 15;
pub const SCHED_YIELD: usize = 24;
pub const GETPID: usize = 39;
pub const FCNTL: usize = 72;
pub const GETPPID: usize = 110;
pub const SIGALTSTACK: usize = 131;
pub const GETTID: usize = 186;
pub const FUTEX: usize = 202;
pub const TGKILL: usize = 234;
pub const OPENAT: usize = 257;
pub const NEWFSTATAT: usize = 262;
pub const GETRANDOM: usize = 318;

pub const AT_FDCWD: usize = -100isize as usize;
pub const O_RDWR: usize = 2;
pub const O_ACCMODE: usize = 3;
pub const O_CLOEXEC: usize = 0o2000000;

pub const EINTR: isize = 4;

const NANOSECONDS: i64 = 1_000_000_000;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Timespec {
    pub seconds: i64,
    pub nanoseconds: i64,
}

impl Timespec {
    pub fn from_nanoseconds(total: i64) -> Self {
        Self {
            seconds: total.div_euclid(NANOSECONDS),
            nanoseconds: total.rem_euclid(NANOSECONDS),
        }
    }

    /// `None` if it is not valid, or is centuries away.
    pub fn total(self) -> Option<i64> {
        if self.seconds < 0 || !(0..NANOSECONDS).contains(&self.nanoseconds) {
            return None;
        }
        self.seconds
            .checked_mul(NANOSECONDS)?
            .checked_add(self.nanoseconds)
    }
}

unsafe extern "C" {
    pub safe fn __errno_location() -> *mut c_int;
}

/// Returns a negated error number on failure, and leaves `errno` alone.
pub unsafe fn syscall(number: usize, arguments: [usize; 6]) -> isize {
    let result;
    // SAFETY: the caller answers for what the call does.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            in("r10") arguments[3],
            in("r8") arguments[4],
            in("r9") arguments[5],
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    result
}

/// For the calls that take no argument and touch no memory.
pub fn ask(number: usize) -> i32 {
    // SAFETY: such a call has no requirement.
    unsafe { syscall(number, [0; 6]) as i32 }
}

/// Whether a thread or a process has this id.
pub fn is_alive(id: i32) -> bool {
    const TKILL: usize = 200;
    // SAFETY: signal 0 is never sent.
    unsafe { syscall(TKILL, [id as usize, 0, 0, 0, 0, 0]) == 0 }
}

/// Turns the result of a system call into that of a function of libc.
pub fn as_libc(result: isize) -> isize {
    if !(-4095..0).contains(&result) {
        return result;
    }
    // SAFETY: libc gives each thread a valid place for `errno`.
    unsafe { *__errno_location() = -result as c_int };
    -1
}
