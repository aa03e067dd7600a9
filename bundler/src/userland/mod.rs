//! What programs need from outside the tree: the loader, libraries, tools and environments.

mod elf;
mod gpu_code;
mod host;
mod interpreter;
mod link;
mod loose_libraries;
mod machine;
mod minimal;
mod prefixes;
mod program;
mod python;
mod requirements;
pub mod system;
mod taken;

pub use elf::Elf;
pub use host::{HostLibraries, is_driver_library};
pub(crate) use interpreter::{interpreter, is_uncapturable};
pub use link::{Closure, Linker, Place, TreeView, is_glibc, libraries_by_name};
pub(crate) use machine::Machine;

pub(crate) use program::Programs;
pub use taken::PREFIXES;
