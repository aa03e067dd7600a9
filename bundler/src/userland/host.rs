//! The shared libraries that this machine's loader would find.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

/// Libraries that must match the kernel driver, so come from the GPU host and are never packed.
pub fn is_driver_library(name: &str) -> bool {
    let stem = name.split_once(".so").map_or(name, |(stem, _)| stem);
    let tools = stem.starts_with("libnvidia-container");
    ["libcuda", "libcudadebugger", "libnvcuvid", "libnvoptix"].contains(&stem)
        || (stem.starts_with("libnvidia-") && !tools)
}

pub struct HostLibraries {
    /// `LD_LIBRARY_PATH`.
    first: Vec<PathBuf>,
    cached: Vec<(String, PathBuf)>,
}

impl HostLibraries {
    pub fn new(library_path: Vec<PathBuf>) -> Self {
        Self {
            first: library_path,
            cached: loader_cache(&fs::read("/etc/ld.so.cache").unwrap_or_default()).unwrap_or_default(),
        }
    }

    /// Where a library of this name might be, in the loader's order.
    pub fn candidates<'a>(&'a self, name: &'a str) -> impl Iterator<Item = PathBuf> + 'a {
        let cached = self.cached.iter().filter(move |(known, _)| known == name).map(|(_, path)| path.clone());
        let triple = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let usual = [triple, "/usr/lib64".into(), "/usr/lib".into()].map(|folder| Path::new(&folder).join(name));
        self.first.iter().map(move |folder| folder.join(name)).chain(cached).chain(usual)
    }
}

/// Reads glibc's `ld.so.cache`: a 48-byte header, then 24-byte entries that point at strings.
/// Builds for particular processors are left out, since the bundle may run on another.
fn loader_cache(bytes: &[u8]) -> Option<Vec<(String, PathBuf)>> {
    let cache = &bytes[bytes.find("glibc-ld.so.cache1.1")?..];
    let word = |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let text = |at: usize| cache.get(at..)?.split_str("\0").next();
    let entries = cache.get(48..)?.chunks_exact(24).take(word(cache, 20)?).filter(|entry| entry[16..] == [0; 8]);
    entries
        .map(|entry| {
            Some((text(word(entry, 4)?)?.to_str_lossy().into(), OsStr::from_bytes(text(word(entry, 8)?)?).into()))
        })
        .collect()
}
