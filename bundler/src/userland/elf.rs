//! The few facts about an ELF file that packing needs, read without loading it whole.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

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
    sections: Vec<Section>,
}

#[derive(Clone, Debug)]
pub(super) struct Section {
    name: BString,
    pub offset: u64,
    pub size: u64,
}

type Header = elf::FileHeader64<Endianness>;
type Segment = elf::ProgramHeader64<Endianness>;

impl Elf {
    /// Returns `None` for anything but a 64-bit program or shared library for a processor. That
    /// leaves out GPU code objects, which are ELF too.
    pub fn read(path: &Path) -> Option<Self> {
        let data = &ReadCache::new(File::open(path).ok()?);
        let mut found = Self::from_headers(data)?;
        let header = Header::parse(data).ok()?;
        let endian = header.endian().ok()?;
        found.sections = read_sections(header, endian, data);
        found.read_dynamic(header.program_headers(endian, data).ok()?, endian, data);
        Some(found)
    }

    /// Reads only the machine and the interpreter, which is all that the kernel does.
    pub fn read_headers(file: File) -> Option<Self> {
        Self::from_headers(&ReadCache::new(file))
    }

    fn from_headers(data: &ReadCache<File>) -> Option<Self> {
        let header = Header::parse(data).ok()?;
        let endian = header.endian().ok()?;
        if !matches!(header.e_type(endian), elf::ET_EXEC | elf::ET_DYN) {
            return None;
        }
        let machine = match header.e_machine(endian) {
            elf::EM_X86_64 => "x86_64",
            elf::EM_AARCH64 => "aarch64",
            elf::EM_PPC64 => "ppc64le",
            elf::EM_RISCV => "riscv64",
            _ => return None,
        };
        let segments = header.program_headers(endian, data).ok()?;
        let interpreter = segments
            .iter()
            .find_map(|segment| segment.interpreter(endian, data).ok()?);
        Some(Self {
            machine,
            interpreter: interpreter.map(|path| path.to_str_lossy().into_owned()),
            ..Self::default()
        })
    }

    /// Fills in the libraries that it needs, and the folders in which it looks for them.
    fn read_dynamic(&mut self, segments: &[Segment], endian: Endianness, data: &ReadCache<File>) {
        let dynamic = segments
            .iter()
            .find_map(|segment| segment.dynamic(endian, data).ok()?)
            .unwrap_or_default();
        let values = |tag| {
            dynamic
                .iter()
                .filter(move |item| item.d_tag(endian) == tag)
                .map(|item| item.d_val(endian))
        };
        let Some(address) = values(elf::DT_STRTAB).next() else {
            return;
        };
        let Some(strings) = file_offset(segments, endian, address) else {
            return;
        };
        let text_at = |at: u64| {
            data.read_bytes_at_until(strings.checked_add(at)?..data.len().ok()?, 0)
                .ok()
        };
        let folders = |tag| {
            let all = values(tag)
                .filter_map(text_at)
                .flat_map(|list| list.split_str(":"));
            all.filter(|folder| !folder.is_empty())
                .map(BString::from)
                .collect()
        };
        self.needed = values(elf::DT_NEEDED)
            .filter_map(text_at)
            .map(|name| name.to_str_lossy().into_owned())
            .collect();
        self.runpath = folders(elf::DT_RUNPATH);
        // The loader ignores the rpath of a file that has a runpath.
        if self.runpath.is_empty() {
            self.rpath = folders(elf::DT_RPATH);
        }
    }

    pub(super) fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name == name)
    }

    /// For each of `needles`, whether it occurs in the constant data or a dynamic symbol's name.
    pub(crate) fn mentions(&self, path: &Path, needles: &[&str]) -> Vec<bool> {
        const STEP: u64 = 1 << 20;
        // Successive reads overlap, to catch a needle that straddles two of them.
        const OVERLAP: u64 = 256;
        if needles.is_empty() {
            return Vec::new();
        }
        let mut found = vec![false; needles.len()];
        let Ok(file) = File::open(path) else {
            return found;
        };
        let mut buffer = Vec::new();
        for section in [".dynstr", ".rodata"]
            .into_iter()
            .filter_map(|name| self.section(name))
        {
            for at in (0..section.size).step_by(STEP as usize) {
                buffer.resize((section.size - at).min(STEP + OVERLAP) as usize, 0);
                if file
                    .read_exact_at(&mut buffer, section.offset.saturating_add(at))
                    .is_err()
                {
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

/// Where in the file the byte lies that is loaded at `address`.
fn file_offset(segments: &[Segment], endian: Endianness, address: u64) -> Option<u64> {
    for segment in segments {
        if segment.p_type(endian) == elf::PT_LOAD
            && let Some(within) = address.checked_sub(segment.p_vaddr(endian))
            && within < segment.p_filesz(endian)
            && let Some(offset) = within.checked_add(segment.p_offset(endian))
        {
            return Some(offset);
        }
    }
    None
}

/// The sections that have content in the file. A program can run without a table of them.
fn read_sections(header: &Header, endian: Endianness, data: &ReadCache<File>) -> Vec<Section> {
    let Ok(table) = header.sections(endian, data) else {
        return Vec::new();
    };
    let mut sections = Vec::new();
    for section in table.iter() {
        if let Some((offset, size)) = section.file_range(endian)
            && let Ok(name) = table.section_name(endian, section)
        {
            sections.push(Section {
                name: name.into(),
                offset,
                size,
            });
        }
    }
    sections
}
