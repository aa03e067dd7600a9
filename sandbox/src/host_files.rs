//! The parts of the host that make up its userland.

use std::path::{Path, PathBuf};

use rockrun_bundler::userland::system::is_shown_of_etc;

const PROGRAMS: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];

/// What reaching the network takes.
pub(crate) const NETWORK: [&str; 5] = [
    "/etc/resolv.conf",
    "/etc/hosts",
    "/etc/ssl/certs",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust",
];

pub(crate) const DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
];

pub(crate) fn children(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = folder
        .as_ref()
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

/// Every path here exists.
pub(crate) fn userland() -> Vec<PathBuf> {
    let listed =
        |path: &PathBuf| is_shown_of_etc(path.file_name().unwrap_or_default().as_encoded_bytes());
    let etc = children("/etc").into_iter().filter(listed);
    PROGRAMS
        .into_iter()
        .map(PathBuf::from)
        .chain(children("/opt"))
        .chain(etc)
        .filter(|path| path.exists())
        .collect()
}
