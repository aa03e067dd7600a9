//! What programs need from outside the tree: the loader, libraries and tools.

mod capture;
mod elf;
mod gpu_code;
mod host;
mod interpreter;
mod link;
mod loose_libraries;
mod program;
mod requirements;

pub(crate) use capture::CapturedBase;
pub use elf::Elf;
pub use host::{HostLibraries, is_driver_library};
pub(crate) use interpreter::{interpreter, is_uncapturable};
pub use link::{Closure, Linker, Place, TreeView, is_glibc, libraries_by_name};
pub(crate) use program::Programs;
