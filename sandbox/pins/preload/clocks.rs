//! Records the clocks' readings, and gives them back in a replay.
//!
//! Readings are counted for each place in the code. So a driver that polls more often in a replay
//! does not shift the readings of the test's own code.

use core::{arch::naked_asm, ffi::c_int, sync::atomic::Ordering::Relaxed};

use crate::{
    cases,
    shared::{
        CASE_WAS_FULL, CLOCKS, MAX_READINGS, NOT_AS_RECORDED, PROCESS_IS_FULL, Shared, derive,
    },
    state::{SITES, Site, Thread, shared, thread},
    sys::Timespec,
};

pub const REALTIME: usize = 0;
pub const MONOTONIC: usize = 1;
const REALTIME_COARSE: usize = 5;

/// The most readings that are recorded in one case: from one place in one thread, and in all.
const PER_SITE: u32 = 1 << 10;
const PER_CASE: u32 = 1 << 14;

/// Places this close are taken to be in one library, for which time must not run backwards.
const NEARBY: usize = 1 << 20;

unsafe fn read_real(clock: c_int, time: *mut Timespec) -> c_int {
    // SAFETY: this is libc's function, with its own type.
    unsafe { next!(clock_gettime: extern "C" fn(c_int, *mut Timespec) -> c_int)(clock, time) }
}

/// The reading that the code at `caller` gets, in nanoseconds.
#[inline]
fn now(clock: usize, caller: usize) -> i64 {
    let mut real = Timespec::default();
    // SAFETY: there is room for the time.
    unsafe { read_real(clock as c_int, &mut real) };
    pinned(clock, caller, real.total().unwrap_or(0))
}

#[inline]
fn pinned(clock: usize, caller: usize, real: i64) -> i64 {
    let Some(shared) = shared() else { return real };
    let thread = thread();
    let site = thread.site(cases::current(shared), clock, caller);
    let key = match site {
        Some(site) if site.count.get() < PER_SITE => Some(site.next_key(thread.key(shared))),
        _ => None,
    };
    if shared.is_replay == 1 {
        return replay(shared, thread, clock, site, key, real);
    }
    match key {
        Some(key) => record(shared, key, real),
        None => shared.escaped(CASE_WAS_FULL),
    }
    real
}

impl Thread {
    /// `None` if the table is full.
    #[inline]
    fn site(&self, case: u64, clock: usize, address: usize) -> Option<&Site> {
        for step in 0..SITES {
            let site = &self.sites[(address / 4 + step) % SITES];
            if site.case.get() != case {
                site.case.set(case);
                site.address.set(address);
                site.clock.set(clock as u32);
                site.count.set(0);
                site.latest_missed.set(0);
                return Some(site);
            } else if site.address.get() == address && site.clock.get() == clock as u32 {
                return Some(site);
            }
        }
        None
    }

    /// In a replay, how far this thread's view of a clock is ahead of the real one.
    pub fn offset(&self, shared: &Shared, clock: usize) -> i64 {
        match self.offsets[clock].get() {
            0 => shared.offsets[clock].load(Relaxed),
            own => own,
        }
    }
}

impl Site {
    /// A place is known by its offset in its page and by the call before it, neither of which
    /// depends on where its library is loaded.
    fn next_key(&self, thread_key: u64) -> u64 {
        let in_page = self.address.get() % 4096;
        let mut call = 0;
        if in_page >= 4 {
            // SAFETY: these bytes lie in the page to which the caller returns.
            call = unsafe { ((self.address.get() - 4) as *const u32).read_unaligned() };
        }
        let place = u64::from(call) << 32 | (in_page as u64) << 8 | u64::from(self.clock.get());
        derive(
            derive(thread_key, place),
            self.count.replace(self.count.get() + 1).into(),
        )
    }
}

fn record(shared: &'static Shared, key: u64, nanoseconds: i64) {
    if shared.readings_in_case.fetch_add(1, Relaxed) >= PER_CASE {
        return shared.escaped(CASE_WAS_FULL);
    }
    let Some(reading) = shared
        .log()
        .get(shared.readings.fetch_add(1, Relaxed) as usize)
    else {
        return shared.escaped(PROCESS_IS_FULL);
    };
    reading.nanoseconds.store(nanoseconds, Relaxed);
    reading.key.store(key, Relaxed);
}

fn recorded(shared: &'static Shared, key: u64) -> Option<i64> {
    let readings = &shared.log()[..MAX_READINGS.min(shared.readings.load(Relaxed) as usize)];
    let at = readings
        .binary_search_by_key(&key, |reading| reading.key.load(Relaxed))
        .ok()?;
    Some(readings[at].nanoseconds.load(Relaxed))
}

/// A reading that is not in the record goes on from the latest that was, at the real clock's pace.
#[cold]
fn replay(
    shared: &'static Shared,
    thread: &Thread,
    clock: usize,
    site: Option<&Site>,
    key: Option<u64>,
    real: i64,
) -> i64 {
    let (Some(site), Some(mut reading)) = (site, key.and_then(|key| recorded(shared, key))) else {
        let mut reading = real.saturating_add(thread.offset(shared, clock));
        if let Some(site) = site {
            reading = reading.max(site.latest_missed.get());
            site.latest_missed.set(reading);
            thread.has_missed.set(true);
        }
        if key.is_some() {
            shared.escaped(NOT_AS_RECORDED);
        }
        return reading;
    };
    if thread.has_missed.get() {
        for other in &thread.sites {
            let is_near = other.address.get().abs_diff(site.address.get()) < NEARBY;
            if is_near && other.clock == site.clock && other.case == site.case {
                reading = reading.max(other.latest_missed.get());
            }
        }
    }
    thread.offsets[clock].set(reading - real);
    shared.offsets[clock].store(reading - real, Relaxed);
    reading
}

/// Exports `$name` as a call of `$target` with one more argument: the address that it returns to.
macro_rules! with_caller {
    ($name:literal, $register:literal, $target:ident) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            #[unsafe(naked)]
            pub extern "C" fn entry() {
                naked_asm!(
                    ".cfi_startproc",
                    concat!("mov ", $register, ", qword ptr [rsp]"),
                    "jmp {}",
                    ".cfi_endproc",
                    sym $target,
                );
            }
        };
    };
}

with_caller!("clock_gettime", "rdx", clock_gettime);
with_caller!("gettimeofday", "rdx", gettimeofday);
with_caller!("timespec_get", "rdx", timespec_get);
with_caller!("time", "rsi", time);
with_caller!(
    "_ZNSt6chrono3_V212system_clock3nowEv",
    "rdi",
    system_clock_now
);
with_caller!(
    "_ZNSt6chrono3_V212steady_clock3nowEv",
    "rdi",
    steady_clock_now
);

unsafe extern "C" fn clock_gettime(clock: c_int, time: *mut Timespec, caller: usize) -> c_int {
    // SAFETY: if libc's function succeeds, there is room for the time.
    unsafe {
        let result = read_real(clock, time);
        if result == 0
            && (clock as usize) < CLOCKS
            && let Some(real) = (*time).total()
        {
            let reading = pinned(clock as usize, caller, real);
            if reading != real {
                *time = Timespec::from_nanoseconds(reading);
            }
        }
        result
    }
}

unsafe extern "C" fn gettimeofday(time: *mut [i64; 2], zone: usize, caller: usize) -> c_int {
    // SAFETY: this is libc's function, and the caller gives room for the time, or null.
    unsafe {
        if zone != 0 {
            next!(gettimeofday: extern "C" fn(*mut [i64; 2], usize) -> c_int)(time, zone);
        }
        if let Some(time) = time.as_mut() {
            let reading = Timespec::from_nanoseconds(now(REALTIME, caller));
            *time = [reading.seconds, reading.nanoseconds / 1000];
        }
    }
    0
}

unsafe extern "C" fn timespec_get(time: *mut Timespec, base: c_int, caller: usize) -> c_int {
    const TIME_UTC: c_int = 1;
    // SAFETY: this is libc's function, and the caller gives room for the time.
    unsafe {
        if base != TIME_UTC {
            return next!(timespec_get: extern "C" fn(*mut Timespec, c_int) -> c_int)(time, base);
        }
        *time = Timespec::from_nanoseconds(now(REALTIME, caller));
    }
    base
}

unsafe extern "C" fn time(copy: *mut i64, caller: usize) -> i64 {
    let seconds = Timespec::from_nanoseconds(now(REALTIME_COARSE, caller)).seconds;
    // SAFETY: the caller gives room for the time, or null.
    if let Some(copy) = unsafe { copy.as_mut() } {
        *copy = seconds;
    }
    seconds
}

extern "C" fn system_clock_now(caller: usize) -> i64 {
    now(REALTIME, caller)
}

extern "C" fn steady_clock_now(caller: usize) -> i64 {
    now(MONOTONIC, caller)
}
