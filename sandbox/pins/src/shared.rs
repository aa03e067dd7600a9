//! The file that rockrun and all processes of a test share, and the generator that both sides use.
//! The preloaded library includes this module too, so it uses only `core`.

use core::sync::atomic::{AtomicI32, AtomicI64, AtomicU32, AtomicU64};

/// The file's name. It lies beside the library.
pub const FILE_NAME: &str = "rockrun-pins";

/// The most clock readings that are recorded for a process, with all that it starts.
pub const MAX_READINGS: usize = 1 << 20;

const TASKS: usize = 512;

/// The positions at which the [`Task`] of a thread or a program can be.
pub fn places_of_task(id: i32) -> impl Iterator<Item = usize> {
    (0..16).map(move |step| (id as u32 as usize + step) % TASKS)
}

/// With this flag, `getrandom` asks rockrun for a descriptor that reads as `/dev/urandom` does.
/// A fourth argument is then the stream's key, and a fifth has the flags of `open`.
pub const OPEN_STREAM: u64 = 0x524b_0000;

/// With this flag, `getrandom` says that the thread is about to die, and waits while rockrun reads
/// the process's stacks. A fourth argument is then the signal, and a fifth is its `ucontext_t`.
pub const CRASHED: u64 = 0x524b_0001;

/// The bits of [`Shared::escapes`].
pub const PROCESS_IS_FULL: u32 = 1;
pub const CASE_WAS_FULL: u32 = 2;
pub const NOT_AS_RECORDED: u32 = 4;
pub const REAL_RANDOMNESS: u32 = 8;

/// The file starts with this, and goes on with [`Reading`]s.
#[repr(C)]
pub struct Shared {
    /// The key of all that happens now. It changes when a case or a group of cases starts.
    pub case: AtomicU64,
    /// What a case's key is made from, besides its name and its group's.
    pub attempt: u64,

    /// The key before the first case.
    pub start: u64,
    /// Under a debugger or a shell, the [`command_key`] of the test itself. Otherwise zero.
    pub own_command: u64,
    pub markers: [Marker; MARKERS],
    /// Each is 0 or 1.
    pub pins_randomness: u32,
    pub is_replay: u32,
    pub reports_crashes: u32,
    pub was_loaded: AtomicU32,
    pub escapes: AtomicU32,
    /// How many readings follow. In a replay they are sorted by key.
    pub readings: AtomicU64,
    pub readings_in_case: AtomicU32,
    /// In a replay, by how much the latest recorded reading of each clock was ahead of the real one.
    pub offsets: [AtomicI64; CLOCKS],
    pub tasks: [Task; TASKS],
}

/// One more than the highest id of a clock that is pinned.
pub const CLOCKS: usize = 12;

pub const MARKERS: usize = 3;

/// A text that a framework writes, followed by a name, just before that case or group starts.
#[repr(C)]
pub struct Marker {
    /// Zero if there is no such text.
    pub len: u8,
    /// The byte that ends the name.
    pub end: u8,
    /// A [`MarkerPlace`].
    pub place: u8,
    /// A [`MarkerRole`].
    pub role: u8,
    pub text: [u8; 28],
}

#[derive(Clone, Copy)]
pub enum MarkerPlace {
    StartOfWrite,
    EndOfWrite,
    /// In what `stdout` holds when it is flushed.
    EndOfFlush,
}

/// What the name after a marker is.
#[derive(Clone, Copy)]
pub enum MarkerRole {
    Case,
    Group,
    /// The case's whole name is its group's, a dot, and this.
    CaseInGroup,
}

/// A thread, or a program that is about to start.
#[repr(C)]
pub struct Task {
    pub id: AtomicI32,
    /// It is 1 from `exec` until the new program has loaded the library, which a static one never does.
    pub is_starting: AtomicU32,
    /// Says how it descends from the first process, which does not depend on timing as ids do.
    pub lineage: AtomicU64,
    /// How many of its threads are in `posix_spawn`, and have yet to register their child.
    pub spawning: AtomicU32,
    /// How many programs libc has started for it in the case `spawns_case`, as `system` does.
    pub spawns: AtomicU64,
    pub spawns_case: AtomicU64,
    /// The end of the name of the program that is starting.
    pub name: [AtomicU64; 4],
}

#[repr(C)]
pub struct Reading {
    /// Stands for the case, the thread, the place in the code, and how many came before it there.
    pub key: AtomicU64,
    pub nanoseconds: AtomicI64,
}

pub const FILE_LEN: usize = size_of::<Shared>() + MAX_READINGS * size_of::<Reading>();

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// The finaliser of SplitMix64. Recorded runs depend on these functions, so they never change.
fn scramble(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// The key for one of the things under `key`. For 0, 1, 2 and so on, these are its random words.
pub fn derive(key: u64, number: u64) -> u64 {
    scramble(key ^ scramble(number.wrapping_add(1).wrapping_mul(GOLDEN_RATIO)))
}

/// A text gives the same key whether it comes whole or in parts.
pub fn derive_from_text(key: u64, text: &[u8]) -> u64 {
    text.iter().fold(key, |key, &byte| {
        scramble((key ^ u64::from(byte)).wrapping_add(GOLDEN_RATIO))
    })
}

/// Stands for a command line, wherever its program was found.
pub fn command_key<'a>(mut words: impl Iterator<Item = &'a [u8]>) -> u64 {
    let program = words.next().unwrap_or_default();
    let name = program
        .rsplit(|&byte| byte == b'/')
        .next()
        .unwrap_or_default();
    words.fold(derive_from_text(0, name), |key, word| {
        derive_from_text(!key, word)
    })
}

/// Fills `bytes` with the random words of `key`.
pub fn fill(key: u64, bytes: &mut [u8]) {
    for (chunk, number) in bytes.chunks_mut(8).zip(0..) {
        for (byte, random) in chunk.iter_mut().zip(derive(key, number).to_le_bytes()) {
            *byte = random;
        }
    }
}
