//! Learns that a case starts from what its framework writes just before.

use core::{
    ffi::c_int,
    slice,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    link,
    shared::{Marker, MarkerPlace, MarkerRole, Shared, derive_from_text},
    state::shared,
};

/// A marker at the end of some bytes is looked for in this many of them.
const SEARCHED: usize = 2048;

/// The key of the case that this process began last, or zero if it has begun none. Several ranks
/// can be in different cases at once.
static OWN_CASE: AtomicU64 = AtomicU64::new(0);
static OWN_GROUP: AtomicU64 = AtomicU64::new(0);

/// The key of all that happens now. A program that runs no cases follows the one that started it.
#[inline]
pub fn current(shared: &Shared) -> u64 {
    match OWN_CASE.load(Relaxed) {
        0 => shared.case.load(Relaxed),
        own => own,
    }
}

impl Marker {
    fn name_at_start<'b>(&self, bytes: &'b [u8]) -> Option<&'b [u8]> {
        let rest = bytes.strip_prefix(self.text.get(..self.len.into())?)?;
        rest.split(|&byte| byte == self.end).next()
    }

    /// The name that follows the last occurrence of the marker.
    fn name_near_end<'b>(&self, bytes: &'b [u8]) -> Option<&'b [u8]> {
        (bytes.len().saturating_sub(SEARCHED)..bytes.len())
            .rev()
            .filter(|&at| bytes[at] == self.text[0])
            .find_map(|at| self.name_at_start(&bytes[at..]))
    }
}

fn look_for_markers(shared: &Shared, place: MarkerPlace, bytes: &[u8]) {
    for marker in &shared.markers {
        if marker.len == 0 || marker.place != place as u8 {
            continue;
        }
        let name = match place {
            MarkerPlace::StartOfWrite => marker.name_at_start(bytes),
            MarkerPlace::EndOfWrite | MarkerPlace::EndOfFlush => marker.name_near_end(bytes),
        };
        if let Some(name) = name {
            return begin(shared, marker.role, name);
        }
    }
}

fn begin(shared: &Shared, role: u8, name: &[u8]) {
    const CASE: u8 = MarkerRole::Case as u8;
    const GROUP: u8 = MarkerRole::Group as u8;
    const CASE_IN_GROUP: u8 = MarkerRole::CaseInGroup as u8;
    let key = match role {
        CASE | GROUP => derive_from_text(shared.attempt, name),
        CASE_IN_GROUP => derive_from_text(derive_from_text(OWN_GROUP.load(Relaxed), b"."), name),
        _ => return,
    };
    if role == GROUP {
        OWN_GROUP.store(key, Relaxed);
    }
    OWN_CASE.store(key, Relaxed);
    shared.readings_in_case.store(0, Relaxed);
    shared.case.store(key, Relaxed);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn write(file: c_int, bytes: *const u8, len: usize) -> isize {
    // SAFETY: this is libc's function. It has shown that as many bytes as it wrote can be read.
    unsafe {
        let written =
            next!(write: extern "C" fn(c_int, *const u8, usize) -> isize)(file, bytes, len);
        if let (1.., Some(shared)) = (written, shared())
            && !bytes.is_null()
        {
            let bytes = slice::from_raw_parts(bytes, written as usize);
            look_for_markers(shared, MarkerPlace::StartOfWrite, bytes);
            look_for_markers(shared, MarkerPlace::EndOfWrite, bytes);
        }
        written
    }
}

/// The start of glibc's `FILE`, which its `putc` macro has fixed for good.
#[repr(C)]
pub struct File {
    flags_and_read_buffer: [usize; 4],
    write_base: *const u8,
    write_end: *const u8,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fflush(file: *const File) -> c_int {
    // SAFETY: the file is glibc's `stdout`, whose two pointers bound what it has yet to write.
    unsafe {
        if let Some(shared) = shared()
            && !file.is_null()
            && file.addr() == link::glibc_stdout()
        {
            let File {
                write_base,
                write_end,
                ..
            } = *file;
            if !write_base.is_null() && write_base < write_end {
                let waiting =
                    slice::from_raw_parts(write_base, write_end.addr() - write_base.addr());
                look_for_markers(shared, MarkerPlace::EndOfFlush, waiting);
            }
        }
        next!(fflush: extern "C" fn(*const File) -> c_int)(file)
    }
}
