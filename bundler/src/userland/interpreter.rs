//! The programs that run scripts.

use std::{fs::File, io::Read, path::Path};

use bstr::ByteSlice;

use crate::tree_path::file_name;

/// A script's interpreter may itself be a script. Such a chain is followed only this far.
pub(super) const MAX_SCRIPT_DEPTH: usize = 4;

/// Programs that need far more of their installation than their libraries.
const UNCAPTURABLE: [&str; 27] = [
    "python",
    "pytest",
    "perl",
    "ruby",
    "node",
    "java",
    "lua",
    "tclsh",
    "expect",
    "lit",
    "cmake",
    "ctest",
    "make",
    "gmake",
    "ninja",
    "cc",
    "c++",
    "gcc",
    "g++",
    "clang",
    "gdb",
    "valgrind",
    "mpirun",
    "mpiexec",
    "orterun",
    "srun",
    "compute-sanitizer",
];

pub(crate) fn is_uncapturable(name: &[u8]) -> bool {
    // Debian installs each MPI's launcher under a name of its own too, such as `mpirun.mpich`.
    if name.starts_with(b"mpirun.") || name.starts_with(b"mpiexec.") {
        return true;
    }
    let stem = name.trim_end_with(|c| c.is_ascii_digit() || c == '.' || c == '-');
    UNCAPTURABLE.iter().any(|known| known.as_bytes() == stem)
}

/// The program that a script names on its first line.
pub(crate) fn interpreter(path: &Path) -> Option<String> {
    let mut head = Vec::new();
    File::open(path)
        .ok()?
        .take(256)
        .read_to_end(&mut head)
        .ok()?;
    let mut words = head
        .strip_prefix(b"#!")?
        .lines()
        .next()?
        .fields_with(char::is_whitespace);
    let first = words.next()?;
    let program = if file_name(first) == b"env" {
        words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))?
    } else {
        first
    };
    Some(program.to_str_lossy().into_owned())
}
