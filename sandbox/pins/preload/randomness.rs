//! Randomness that follows the case and the thread. What goes around these functions, straight to
//! the kernel, rockrun answers itself.

use core::{
    ffi::{CStr, c_char, c_int, c_uint},
    slice,
};

use crate::{
    shared::{OPEN_STREAM, REAL_RANDOMNESS, derive, fill},
    state::{shared, thread},
    sys,
};

/// The flags that `getrandom` knows.
const KNOWN_FLAGS: c_uint = 7;

/// The key of this thread's next draw, unless randomness is left alone.
fn next_key() -> Option<u64> {
    let shared = shared().filter(|shared| shared.pins_randomness == 1)?;
    let thread = thread();
    Some(derive(
        thread.key(shared),
        thread.draws.replace(thread.draws.get() + 1),
    ))
}

/// False if the kernel is to answer.
pub unsafe fn draw(bytes: *mut u8, len: usize, flags: c_uint) -> bool {
    if bytes.is_null() || flags > KNOWN_FLAGS {
        return false;
    }
    let Some(key) = next_key() else { return false };
    // SAFETY: the caller gives room for `len` bytes.
    fill(key, unsafe { slice::from_raw_parts_mut(bytes, len) });
    true
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn getrandom(bytes: *mut u8, len: usize, flags: c_uint) -> isize {
    // SAFETY: the arguments are the system call's.
    unsafe {
        if draw(bytes, len, flags) {
            return len as isize;
        }
        sys::as_libc(sys::syscall(
            sys::GETRANDOM,
            [bytes as usize, len, flags as usize, 0, 0, 0],
        ))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn getentropy(bytes: *mut u8, len: usize) -> c_int {
    const MAX_LEN: usize = 256;
    const EIO: isize = 5;
    let result = if len > MAX_LEN {
        sys::as_libc(-EIO)
    } else {
        // SAFETY: the caller gives room for `len` bytes.
        unsafe { getrandom(bytes, len, 0) }
    };
    result.min(0) as c_int
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn arc4random_buf(mut bytes: *mut u8, mut len: usize) {
    // SAFETY: the caller gives room for `len` bytes.
    unsafe {
        while len > 0 {
            let got = getrandom(bytes, len, 0).max(0) as usize;
            bytes = bytes.add(got);
            len -= got;
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn arc4random() -> u32 {
    let mut bytes = [0; 4];
    // SAFETY: the length is the array's.
    unsafe { arc4random_buf(bytes.as_mut_ptr(), bytes.len()) };
    u32::from_le_bytes(bytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn arc4random_uniform(bound: u32) -> u32 {
    // With 64 bits for a bound of 32, the bias is too small to measure.
    let word = u64::from(arc4random()) << 32 | u64::from(arc4random());
    word.checked_rem(bound.into()).unwrap_or(0) as u32
}

/// libstdc++'s `std::random_device`, which would ask the processor.
#[unsafe(export_name = "_ZNSt13random_device9_M_getvalEv")]
pub unsafe extern "C" fn random_device(device: usize) -> u32 {
    match next_key() {
        Some(key) => key as u32,
        // SAFETY: this is libstdc++'s function, with its own type.
        None => unsafe {
            next!(_ZNSt13random_device9_M_getvalEv: extern "C" fn(usize) -> u32)(device)
        },
    }
}

/// A descriptor to use in place of the file, if that is a source of randomness opened for reading.
unsafe fn open_stream(path: *const c_char, flags: usize) -> Option<c_int> {
    // SAFETY: a path is a C string.
    let path = unsafe { CStr::from_ptr(path.as_ref()?) };
    if flags & sys::O_ACCMODE != 0 || (path != c"/dev/urandom" && path != c"/dev/random") {
        return None;
    }
    let key = next_key()?;
    loop {
        // SAFETY: the kernel refuses this flag, if rockrun does not answer first.
        let file = unsafe {
            sys::syscall(
                sys::GETRANDOM,
                [0, 0, OPEN_STREAM as usize, key as usize, flags, 0],
            )
        };
        if file >= 0 {
            return Some(file as c_int);
        } else if file != -sys::EINTR {
            shared()?.escaped(REAL_RANDOMNESS);
            return None;
        }
    }
}

macro_rules! open_random_files {
    ($($name:ident($($folder:ident)?)),*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($folder: c_int,)? path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
            // SAFETY: this is libc's function. The mode is in its register, whether or not it is used.
            unsafe {
                let open = next!($name: extern "C" fn($($folder: c_int,)? *const c_char, c_int, c_uint) -> c_int);
                open_stream(path, flags as usize).unwrap_or_else(|| open($($folder,)? path, flags, mode))
            }
        }
    )*};
}

open_random_files!(
    open(),
    open64(),
    __open_2(),
    __open64_2(),
    openat(folder),
    openat64(folder)
);

macro_rules! open_random_streams {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(path: *const c_char, mode: *const c_char) -> usize {
            type Open<T> = extern "C" fn(T, *const c_char) -> usize;
            // SAFETY: these are libc's functions, and a mode is a C string.
            unsafe {
                let letters = CStr::from_ptr(mode).to_bytes();
                let flags = if letters.contains(&b'e') { sys::O_CLOEXEC } else { 0 };
                if letters.starts_with(b"r")
                    && !letters.contains(&b'+')
                    && let Some(file) = open_stream(path, flags)
                {
                    return next!(fdopen: Open<c_int>)(file, mode);
                }
                next!($name: Open<*const c_char>)(path, mode)
            }
        }
    )*};
}

open_random_streams!(fopen, fopen64);
