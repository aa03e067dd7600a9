//! What programs need from outside the tree: the loader, libraries and tools.

mod capture;
mod elf;
mod gpu_code;
mod host;
mod link;
mod program;

pub(crate) use capture::Capture;
pub use elf::Elf;
pub use host::{HostLibraries, is_driver_library};
pub use link::{Closure, Linker, Place, TreeView, is_glibc};
pub(crate) use program::{Programs, is_uncapturable};
