//! Pins what a process cannot be handed as a file or a variable, which is its randomness and its
//! clocks; and holds it when it crashes, so that its stacks can be read.
//!
//! The code in `preload/` is loaded into the process, and shares a [`PinFile`] with rockrun.
//! `docs/architecture.md` gives the reasons for this design.

mod file;
mod shared;

pub use file::{Escapes, Marker, PinFile, Pins};
pub use shared::{
    CRASHED, FILE_NAME, MarkerPlace, MarkerRole, OPEN_STREAM, derive, derive_from_text, fill,
};

pub const LIBRARY_NAME: &str = "librockrun-pins.so";

/// The library to preload. It is empty where rockrun has none for the processor.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
