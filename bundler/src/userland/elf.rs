//! The few facts about an ELF file that packing needs, read without loading it whole.

use std::{fs::File, path::Path};

use bstr::{BString, ByteSlice};
use object::{
    Endianness, ReadCache, ReadRef, elf,
    read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader},
};

#[derive(Clone, Debug, Default)]
pub struct Elf {
    /// As `uname -m` names it.
    pub machine: &'static str,
    pub interpreter: Option<String>,
    pub needed: Vec<String>,
    /// Searched before `LD_LIBRARY_PATH`, and inherited by what it loads.
    pub rpath: Vec<BString>,
    pub runpath: Vec<BString>,
    /// Name, offset and size.
    sections: Vec<(BString, u64, u64)>,
}

impl Elf {
    /// `None` for anything but a 64-bit program or shared library for a processor; GPU code objects are ELF too.
    pub fn read(path: &Path) -> Option<Self> {
        let data = &ReadCache::new(File::open(path).ok()?);
        let header = elf::FileHeader64::<Endianness>::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let machine = match header.e_machine(endian) {
            _ if !matches!(header.e_type(endian), elf::ET_EXEC | elf::ET_DYN) => return None,
            elf::EM_X86_64 => "x86_64",
            elf::EM_AARCH64 => "aarch64",
            elf::EM_PPC64 => "ppc64le",
            elf::EM_RISCV => "riscv64",
            _ => return None,
        };
        let mut found = Self { machine, ..Self::default() };
        let segments = header.program_headers(endian, data).ok()?;
        let interpreter = segments.iter().find_map(|segment| segment.interpreter(endian, data).ok()?);
        found.interpreter = interpreter.map(|path| path.to_str_lossy().into_owned());

        let dynamic = segments.iter().find_map(|segment| segment.dynamic(endian, data).ok()?).unwrap_or_default();
        let tagged =
            |tag| dynamic.iter().filter(move |entry| entry.d_tag(endian) == tag).map(|entry| entry.d_val(endian));
        let strings = tagged(elf::DT_STRTAB).next().and_then(|address| {
            let offset = |segment: &elf::ProgramHeader64<_>| {
                let within =
                    address.checked_sub(segment.p_vaddr(endian)).filter(|&at| at < segment.p_filesz(endian))?;
                within.checked_add(segment.p_offset(endian)).filter(|_| segment.p_type(endian) == elf::PT_LOAD)
            };
            segments.iter().find_map(offset)
        });
        let texts = |tag| {
            tagged(tag)
                .filter_map(move |at| data.read_bytes_at_until(strings?.checked_add(at)?..data.len().ok()?, 0).ok())
        };
        let folders = |tag| {
            texts(tag)
                .flat_map(|list| list.split_str(":"))
                .filter(|folder| !folder.is_empty())
                .map(BString::from)
                .collect()
        };
        found.needed = texts(elf::DT_NEEDED).map(|name| name.to_str_lossy().into_owned()).collect();
        found.runpath = folders(elf::DT_RUNPATH);
        if found.runpath.is_empty() {
            found.rpath = folders(elf::DT_RPATH);
        }
        if let Ok(table) = header.sections(endian, data) {
            let section = |section: &elf::SectionHeader64<_>| {
                let (offset, size) = section.file_range(endian)?;
                Some((table.section_name(endian, section).ok()?.into(), offset, size))
            };
            found.sections = table.iter().filter_map(section).collect();
        }
        Some(found)
    }

    /// A section's offset and size.
    pub(crate) fn section(&self, name: &str) -> Option<(u64, u64)> {
        self.sections.iter().find(|section| section.0 == name).map(|section| (section.1, section.2))
    }

    /// Which of `needles` occur in its constant data or its dynamic symbols' names.
    pub(crate) fn mentions<const N: usize>(&self, path: &Path, needles: [&str; N]) -> [bool; N] {
        use std::os::unix::fs::FileExt;
        const STEP: u64 = 1 << 20;
        let mut found = [false; N];
        let Ok(file) = File::open(path) else { return found };
        let mut buffer = Vec::new();
        for (offset, size) in [".dynstr", ".rodata"].into_iter().filter_map(|name| self.section(name)) {
            for at in (0..size).step_by(STEP as usize) {
                // The overlap catches a needle that straddles two reads.
                buffer.resize((size - at).min(STEP + 256) as usize, 0);
                if file.read_exact_at(&mut buffer, offset.saturating_add(at)).is_err() {
                    break;
                }
                for (found, needle) in found.iter_mut().zip(needles) {
                    *found = *found || memchr::memmem::find(&buffer, needle.as_bytes()).is_some();
                }
            }
        }
        found
    }
}
