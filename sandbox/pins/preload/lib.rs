//! The library that is preloaded into tests. `docs/replay.md` says what it pins.
//!
//! It can be entered from a signal handler, from a sanitizer's runtime and before its own
//! constructor, so it takes no lock and allocates nothing. If it cannot find its shared file, every
//! function does what the one that it stands in for does.

#![no_std]
#![allow(
    clippy::missing_safety_doc,
    reason = "each export has the contract of libc's function"
)]

#[macro_use]
mod link;

mod cases;
mod clocks;
mod crashes;
mod deadlines;
mod lineage;
mod randomness;
mod restarts;
#[path = "../src/shared.rs"]
mod shared;
mod signals;
mod state;
mod sys;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = constructor;

extern "C" fn constructor() {
    if state::shared().is_some() {
        lineage::follow_forks();
        crashes::watch();
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: the instruction only raises SIGILL.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
