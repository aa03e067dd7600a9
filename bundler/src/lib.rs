//! The bundle format, `rockrun.toml`, and `pack`. Packing runs no test binary.

mod archive;
mod arguments;
mod artifact;
mod bundle;
mod categories;
mod cmake_regex;
mod config;
mod ctest;
mod error;
mod image;
mod infer;
mod pack;
mod rules;
mod suite;
mod toml_file;
pub mod userland;

pub use bundle::{Alias, Artifact, Base, Bundle, Module, PolicyRef};
pub use cmake_regex::cmake_regex;
pub use config::Project;
pub use error::{Error, Result};
pub use pack::{Packed, Packer};
pub use rules::PolicySource;
pub use suite::{
    ARCH, Entry, EnvChange, EnvOp, Filter, INTEL_PLATFORMS, Judge, Kind, ROOT, Resource, Schedule, Suite, TIERS,
    replace_path,
};
