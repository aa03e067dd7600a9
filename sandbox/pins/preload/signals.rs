//! Stands in for the functions that install handlers, and hides this library's own from the program.

use core::ffi::c_int;

use crate::{crashes, restarts, state::shared, sys};

pub const SIG_DFL: usize = 0;
pub const SIG_IGN: usize = 1;

/// The kernel's `struct sigaction`.
#[repr(C)]
#[derive(Default)]
pub struct KernelAction {
    pub handler: usize,
    pub flags: u64,
    pub restorer: usize,
    pub mask: u64,
}

/// libc's `struct sigaction`.
#[repr(C)]
#[derive(Default)]
pub struct Action {
    handler: usize,
    mask: [u64; 16],
    flags: u32,
    restorer: usize,
}

/// Goes straight to the kernel, so that a sanitizer does not take the handler for the program's.
pub fn exchange_action(signal: c_int, new: Option<&KernelAction>) -> KernelAction {
    let mut old = KernelAction::default();
    let new = new.map_or(0, |new| &raw const *new as usize);
    // SAFETY: both structures are the kernel's, and the mask has 8 bytes.
    unsafe {
        sys::syscall(
            sys::RT_SIGACTION,
            [signal as usize, new, &raw mut old as usize, 8, 0, 0],
        )
    };
    old
}

/// Follows the program's installing of `handler`.
fn adjust(signal: c_int, handler: usize) {
    if handler == SIG_DFL && crashes::is_watched(signal) {
        crashes::install(signal);
    } else if handler > SIG_IGN && !crashes::SIGNALS.contains(&signal) && shared().is_some() {
        restarts::add_relay(signal);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int {
    let relayed = restarts::handler_of(signal);
    // SAFETY: this is libc's function, and each pointer is null or to its structure.
    unsafe {
        let handler = new.as_ref().map(|new| new.handler);
        let result = next!(sigaction: extern "C" fn(c_int, *const Action, *mut Action) -> c_int)(
            signal, new, old,
        );
        if result != 0 {
            return result;
        }
        if let Some(old) = old.as_mut() {
            if old.handler == crashes::own_handler() {
                *old = Action::default();
            } else if old.handler == restarts::relay_address() {
                old.handler = relayed;
                old.flags &= !(restarts::SA_RESTART as u32);
            }
        }
        if let Some(handler) = handler {
            adjust(signal, handler);
        }
    }
    0
}

macro_rules! hide_handler {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(signal: c_int, handler: usize) -> usize {
            let relayed = restarts::handler_of(signal);
            // SAFETY: this is libc's function, with its own type.
            let old = unsafe { next!($name: extern "C" fn(c_int, usize) -> usize)(signal, handler) };
            adjust(signal, handler);
            if old == crashes::own_handler() {
                SIG_DFL
            } else if old == restarts::relay_address() {
                relayed
            } else {
                old
            }
        }
    )*};
}

hide_handler!(signal, __sysv_signal);
