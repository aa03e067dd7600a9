//! Which GPU runtimes a program uses, and which targets it has code for.

use std::{collections::BTreeSet, fs::File, os::unix::fs::FileExt, path::Path};

use bstr::ByteSlice;

use super::Elf;

/// The runtime that linking this library implies.
pub(super) fn backend_of(library: &str) -> Option<&'static str> {
    match library.split_once(".so")?.0 {
        "libamdhip64" | "libhsa-runtime64" => Some("hip"),
        "libcuda" | "libcudart" | "libcublas" | "libcurand" | "libcufft" | "libcusparse" | "libcudnn" | "libnccl" => {
            Some("cuda")
        }
        "libze_loader" => Some("level-zero"),
        "libOpenCL" => Some("opencl"),
        _ => None,
    }
}

/// The runtime that a file's embedded GPU code implies, with that code's targets.
pub(super) fn embedded(elf: &Elf, path: &Path) -> Option<(&'static str, BTreeSet<String>)> {
    let file = File::open(path).ok()?;
    if let Some((offset, size)) = elf.section(".nv_fatbin") {
        return Some(("cuda", cuda_targets(&file, offset, size).unwrap_or_default()));
    }
    elf.section(".hip_fatbin").map(|(offset, _)| ("hip", hip_targets(&file, offset).unwrap_or_default()))
}

fn integer<const N: usize>(file: &File, offset: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes[..N], offset).ok().map(|()| u64::from_le_bytes(bytes))
}

/// Fat binaries lie end to end, each a header and entries. Machine code is `sm_N`; PTX, which any
/// later GPU can compile, is `compute_N`. `None` if the layout is not the known one.
fn cuda_targets(file: &File, start: u64, size: u64) -> Option<BTreeSet<String>> {
    let (mut targets, mut at) = (BTreeSet::new(), start);
    while at < start.checked_add(size)? {
        if integer::<4>(file, at)? != 0xBA55_ED50 {
            return None;
        }
        let mut entry = at + integer::<2>(file, at + 6)?.max(16);
        let end = entry.checked_add(integer::<8>(file, at + 8)?)?;
        while entry < end {
            let kind = if integer::<2>(file, entry)? == 2 { "sm" } else { "compute" };
            targets.insert(format!("{kind}_{}", integer::<4>(file, entry + 28)?));
            entry = (entry + integer::<4>(file, entry + 4)?.max(32)).checked_add(integer::<8>(file, entry + 8)?)?;
        }
        at = end.checked_next_multiple_of(8)?;
    }
    Some(targets)
}

/// Reads the first offload bundle, whose entries have ids such as `hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-`.
/// `None` if it is compressed, or holds code that is not tied to one target.
fn hip_targets(file: &File, start: u64) -> Option<BTreeSet<String>> {
    let mut magic = [0; 24];
    file.read_exact_at(&mut magic, start).ok().filter(|()| magic == *b"__CLANG_OFFLOAD_BUNDLE__")?;
    let (mut targets, mut at) = (BTreeSet::new(), start + 32);
    for _ in 0..integer::<8>(file, start + 24)?.min(1024) {
        let mut id = vec![0; integer::<8>(file, at + 16).filter(|&len| len < 256)? as usize];
        file.read_exact_at(&mut id, at + 24).ok()?;
        at += 24 + id.len() as u64;
        if !id.starts_with(b"host") {
            let target = id.split_once_str("--")?.1.to_str().ok()?;
            targets.insert(
                Some(target).filter(|target| target.starts_with("gfx") && !target.contains("generic"))?.to_owned(),
            );
        }
    }
    Some(targets)
}

/// The target in a name such as `.kpack/blas_lib_gfx1100.kpack`.
pub(super) fn kpack_target(path: &[u8]) -> Option<String> {
    let stem = path.strip_suffix(b".kpack")?.to_str().ok()?;
    let target = &stem[stem.rfind("_gfx")? + 1..];
    Some(target.split(|c: char| !c.is_ascii_alphanumeric()).next()?.to_owned())
}
