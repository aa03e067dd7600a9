//! In a replay the program works out deadlines from recorded time, and the kernel waits in real
//! time. So each absolute deadline is moved back by the difference.

use crate::{
    clocks::{MONOTONIC, REALTIME},
    randomness,
    state::{shared, thread},
    sys::{self, Timespec},
};

/// A condition variable or a timer does not show its clock. No machine has been up for this many
/// seconds, and the date has been past it since 2001.
const IS_A_DATE: i64 = 1_000_000_000;

/// `TIMER_ABSTIME`, which is also `TFD_TIMER_ABSTIME`.
const ABSOLUTE: usize = 1;

type Arguments = [usize; 6];
type Function = extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

/// The deadline in real time, if it needs moving.
fn moved(deadline: Timespec) -> Option<Timespec> {
    let shared = shared()?;
    let clock = if deadline.seconds > IS_A_DATE {
        REALTIME
    } else {
        MONOTONIC
    };
    // Zero disarms a timer, so it is neither moved nor made.
    let total = deadline.total().filter(|total| *total > 0)?;
    Some(Timespec::from_nanoseconds(
        total.checked_sub(thread().offset(shared, clock))?.max(1),
    ))
}

fn is_replay() -> bool {
    shared().is_some_and(|shared| shared.is_replay == 1)
}

/// Makes a call whose argument `at` points to `N` times, of which the last is a deadline.
unsafe fn with_deadline<const N: usize>(
    mut arguments: Arguments,
    at: usize,
    call: impl FnOnce(Arguments) -> usize,
) -> usize {
    let mut times;
    if is_replay()
        // SAFETY: the argument is null or points to the times.
        && let Some(given) = unsafe { (arguments[at] as *const [Timespec; N]).as_ref() }
    {
        times = *given;
        times[N - 1] = moved(times[N - 1]).unwrap_or(times[N - 1]);
        arguments[at] = times.as_ptr() as usize;
    }
    call(arguments)
}

/// Each row has the position of the times, how many there are, and the position of the flags that
/// make them absolute, if they are not always.
macro_rules! move_deadlines {
    ($($name:ident: $at:literal, $times:literal $(, if $flags:literal)?;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
            let arguments = [a, b, c, d, e, f];
            // SAFETY: this is libc's function. It ignores the registers that it has no argument in.
            unsafe {
                let real = next!($name: Function);
                let call = |[a, b, c, d, e, f]: Arguments| real(a, b, c, d, e, f);
                $(if arguments[$flags] & ABSOLUTE == 0 {
                    return call(arguments);
                })?
                with_deadline::<$times>(arguments, $at, call)
            }
        }
    )*};
}

move_deadlines! {
    clock_nanosleep: 2, 1, if 1;
    cnd_timedwait: 2, 1;
    mq_timedreceive: 4, 1;
    mq_timedsend: 4, 1;
    mtx_timedlock: 1, 1;
    pthread_clockjoin_np: 3, 1;
    pthread_cond_clockwait: 3, 1;
    pthread_cond_timedwait: 2, 1;
    pthread_mutex_clocklock: 2, 1;
    pthread_mutex_timedlock: 1, 1;
    pthread_rwlock_clockrdlock: 2, 1;
    pthread_rwlock_clockwrlock: 2, 1;
    pthread_rwlock_timedrdlock: 1, 1;
    pthread_rwlock_timedwrlock: 1, 1;
    pthread_timedjoin_np: 2, 1;
    sem_clockwait: 2, 1;
    sem_timedwait: 1, 1;
    timer_settime: 2, 2, if 1;
    timerfd_settime: 2, 2, if 1;
}

/// libstdc++'s futures and Rust's std wait on futexes through this, and some programs draw through it.
unsafe extern "C" fn futex_or_getrandom(
    number: usize,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    const FUTEX_OPERATION: usize = 0x7f;
    const FUTEX_WAIT_BITSET: usize = 9;
    // SAFETY: the arguments are the system call's.
    unsafe {
        let call = |arguments| sys::as_libc(sys::syscall(number, arguments)) as usize;
        if number == sys::FUTEX && b & FUTEX_OPERATION == FUTEX_WAIT_BITSET {
            with_deadline::<1>([a, b, c, d, e, f], 3, call) as isize
        } else if number == sys::GETRANDOM && randomness::draw(a as *mut u8, b, c as u32) {
            b as isize
        } else {
            call([a, b, c, d, e, f]) as isize
        }
    }
}

extern "C" fn set_errno(result: isize) -> isize {
    sys::as_libc(result)
}

/// Any other call is made with no frame of its own, since `clone` and `vfork` return twice.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub extern "C" fn syscall() {
    core::arch::naked_asm!(
        ".cfi_startproc",
        "cmp edi, {futex}",
        "je {special}",
        "cmp edi, {getrandom}",
        "je {special}",
        "mov rax, rdi",
        "mov rdi, rsi",
        "mov rsi, rdx",
        "mov rdx, rcx",
        "mov r10, r8",
        "mov r8, r9",
        "mov r9, qword ptr [rsp + 8]",
        "syscall",
        "mov rdi, rax",
        "cmp rax, -4095",
        "jae {failed}",
        "ret",
        ".cfi_endproc",
        futex = const sys::FUTEX,
        getrandom = const sys::GETRANDOM,
        special = sym futex_or_getrandom,
        failed = sym set_errno,
    );
}
