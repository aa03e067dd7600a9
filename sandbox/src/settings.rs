//! What a sandbox is told once, for all of its processes.

use std::path::PathBuf;

use rockrun_bundler::Alias;

use crate::{Limit, Permissions};

/// What holds for every process of a sandbox.
#[derive(Default)]
pub struct Settings {
    pub permissions: Permissions,
    /// The folder that holds the checkouts, and every process's own folders.
    pub store: PathBuf,
    /// Limits to come as near to as the host allows, in place of the defaults.
    pub limits: Vec<Limit>,
    pub aliases: Vec<Alias>,
    /// Even in namespaces, a base only adds to the host's userland what that lacks.
    pub host_userland: bool,
    /// Files of the host that processes may load and run, by name.
    pub host_files: Vec<(String, PathBuf)>,
    /// Files of the host that tell loaders of those. They are shown at their own paths.
    pub host_manifests: Vec<PathBuf>,
}
