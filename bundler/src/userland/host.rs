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
    let is_container_tool = stem.starts_with("libnvidia-container");
    ["libcuda", "libcudadebugger", "libnvcuvid", "libnvoptix"].contains(&stem)
        || (stem.starts_with("libnvidia-") && !is_container_tool)
        || (stem.starts_with("lib") && stem.ends_with("_nvidia"))
}

pub struct HostLibraries {
    /// The folders of `LD_LIBRARY_PATH`.
    library_path: Vec<PathBuf>,
    cached: Vec<CachedLibrary>,
}

struct CachedLibrary {
    name: String,
    path: PathBuf,
}

impl HostLibraries {
    pub fn new(library_path: Vec<PathBuf>) -> Self {
        let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
        Self {
            library_path,
            cached: parse_loader_cache(&cache).unwrap_or_default(),
        }
    }

    /// The paths at which the loader's cache has the GPU driver's libraries.
    pub(super) fn driver_paths(&self) -> impl Iterator<Item = &Path> {
        self.cached
            .iter()
            .filter(|library| is_driver_library(&library.name))
            .map(|library| library.path.as_path())
    }

    /// Where a library of this name might be, in the loader's order.
    pub fn candidates<'a>(&'a self, name: &'a str) -> impl Iterator<Item = PathBuf> + 'a {
        let cached = self
            .cached
            .iter()
            .filter(move |library| library.name == name)
            .map(|library| library.path.clone());
        let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let usual = [multiarch.as_str(), "/usr/lib64", "/usr/lib"]
            .map(|folder| Path::new(folder).join(name));
        self.library_path
            .iter()
            .map(move |folder| folder.join(name))
            .chain(cached)
            .chain(usual)
    }
}

/// Reads glibc's `ld.so.cache`, which is a header and then records that point at strings.
fn parse_loader_cache(bytes: &[u8]) -> Option<Vec<CachedLibrary>> {
    const HEADER_SIZE: usize = 48;
    const RECORD_SIZE: usize = 24;
    let cache = &bytes[bytes.find("glibc-ld.so.cache1.1")?..];
    let word = |bytes: &[u8], at: usize| {
        Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
    };
    let text = |at: usize| cache.get(at..)?.split_str("\0").next();
    let count = word(cache, 20)?;
    let mut libraries = Vec::new();
    for record in cache
        .get(HEADER_SIZE..)?
        .as_chunks::<RECORD_SIZE>()
        .0
        .iter()
        .take(count)
    {
        // Builds for particular processors are left out, since the bundle may run on another.
        let hardware_capabilities = &record[16..];
        if hardware_capabilities != [0; 8] {
            continue;
        }
        let name = text(word(record, 4)?)?;
        let path = text(word(record, 8)?)?;
        libraries.push(CachedLibrary {
            name: name.to_str_lossy().into(),
            path: OsStr::from_bytes(path).into(),
        });
    }
    Some(libraries)
}
