//! The bundle format, `rockrun.toml`, and `pack`. Packing runs no test binary.

pub mod arch;
mod archive;
mod artifact;
mod bundle;
mod categories;
mod cmake_regex;
mod config;
mod ctest;
mod duration;
mod error;
mod fold;
mod framework;
mod image;
mod infer;
mod layers;
mod omissions;
mod pack;
mod project;
mod rules;
mod source;
mod stored;
mod suite;
mod suite_list;
mod test;
mod test_binaries;
mod toml_file;
mod tree_path;
pub mod userland;
mod wrapper;

pub use cmake_regex::cmake_regex;
pub use duration::parse_duration;
pub use error::{Error, Result};
pub use framework::catch2_quote;
pub use pack::{Packed, Packer};
pub use project::{BaseSource, Project};
pub use rules::PolicySource;
pub use stored::{
    Alias, Artifact, ArtifactId, Base, Bundle, Entry, EnvChange, EnvOp, Environment, Filter, Judge,
    Kind, Module, Omissions, PolicyRef, Resource, Schedule, Suite, SuiteId,
};
pub use suite::{ARCH, ROOT, TIERS, replace_path};
