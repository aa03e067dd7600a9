//! Which GPU runtimes a program uses, and which targets it has code for.

use std::{collections::BTreeSet, fs::File, os::unix::fs::FileExt, path::Path};

use bstr::ByteSlice;

use super::elf::{Elf, Section};

/// The runtime that linking this library implies.
pub(super) fn backend_of(library: &str) -> Option<&'static str> {
    match library.split_once(".so")?.0 {
        "libamdhip64" | "libhsa-runtime64" => Some("hip"),
        "libcuda" | "libcudart" | "libcublas" | "libcurand" | "libcufft" | "libcusparse"
        | "libcudnn" | "libnccl" => Some("cuda"),
        "libze_loader" => Some("level-zero"),
        "libOpenCL" => Some("opencl"),
        _ => None,
    }
}

/// The GPU code within a program or a library.
pub(super) struct EmbeddedCode {
    pub backend: &'static str,
    /// This is empty if the targets cannot be told.
    pub targets: BTreeSet<String>,
}

pub(super) fn embedded(elf: &Elf, path: &Path) -> Option<EmbeddedCode> {
    let file = File::open(path).ok()?;
    if let Some(section) = elf.section(".nv_fatbin") {
        return Some(EmbeddedCode {
            backend: "cuda",
            targets: cuda_targets(&file, section).unwrap_or_default(),
        });
    }
    let section = elf.section(".hip_fatbin")?;
    Some(EmbeddedCode {
        backend: "hip",
        targets: hip_targets(&file, section).unwrap_or_default(),
    })
}

/// Reads a little-endian integer of `N` bytes.
fn integer<const N: usize>(file: &File, offset: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes[..N], offset).ok()?;
    Some(u64::from_le_bytes(bytes))
}

/// Fat binaries lie end to end, each a header and images. Machine code is `sm_N`; PTX, which any
/// later GPU can compile, is `compute_N`. Returns `None` if the layout is not the known one.
fn cuda_targets(file: &File, section: &Section) -> Option<BTreeSet<String>> {
    const MAGIC: u64 = 0xBA55_ED50;
    const MACHINE_CODE: u64 = 2;
    let section_end = section.offset.checked_add(section.size)?;
    let mut targets = BTreeSet::new();
    let mut fat_binary = section.offset;
    while fat_binary < section_end {
        if integer::<4>(file, fat_binary)? != MAGIC {
            return None;
        }
        let header_size = integer::<2>(file, fat_binary + 6)?.max(16);
        let images_size = integer::<8>(file, fat_binary + 8)?;
        let mut image = fat_binary + header_size;
        let images_end = image.checked_add(images_size)?;
        while image < images_end {
            let kind = integer::<2>(file, image)?;
            let header_size = integer::<4>(file, image + 4)?.max(32);
            let code_size = integer::<8>(file, image + 8)?;
            let capability = integer::<4>(file, image + 28)?;
            let prefix = if kind == MACHINE_CODE {
                "sm"
            } else {
                "compute"
            };
            targets.insert(format!("{prefix}_{capability}"));
            image = (image + header_size).checked_add(code_size)?;
        }
        fat_binary = images_end.checked_next_multiple_of(8)?;
    }
    Some(targets)
}

/// Reads the first offload bundle, whose images have ids such as
/// `hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-`. Returns `None` if it is compressed, or holds code that
/// is not tied to one target.
fn hip_targets(file: &File, section: &Section) -> Option<BTreeSet<String>> {
    const MAX_IMAGES: u64 = 1024;
    const MAX_ID_LEN: u64 = 255;
    let mut magic = [0; 24];
    file.read_exact_at(&mut magic, section.offset).ok()?;
    if magic != *b"__CLANG_OFFLOAD_BUNDLE__" {
        return None;
    }
    let image_count = integer::<8>(file, section.offset + 24)?.min(MAX_IMAGES);
    let mut targets = BTreeSet::new();
    let mut header = section.offset + 32;
    for _ in 0..image_count {
        let id_len = integer::<8>(file, header + 16)?;
        if id_len > MAX_ID_LEN {
            return None;
        }
        let mut id = vec![0; id_len as usize];
        file.read_exact_at(&mut id, header + 24).ok()?;
        header += 24 + id_len;
        if id.starts_with(b"host") {
            continue;
        }
        let (_, target) = id.split_once_str("--")?;
        let target = target.to_str().ok()?;
        if !target.starts_with("gfx") || target.contains("generic") {
            return None;
        }
        targets.insert(target.to_owned());
    }
    Some(targets)
}

/// The target in a name such as `.kpack/blas_lib_gfx1100.kpack`.
pub(super) fn kpack_target(path: &[u8]) -> Option<String> {
    let stem = path.strip_suffix(b".kpack")?.to_str().ok()?;
    let target = &stem[stem.rfind("_gfx")? + 1..];
    Some(
        target
            .split(|c: char| !c.is_ascii_alphanumeric())
            .next()?
            .to_owned(),
    )
}
