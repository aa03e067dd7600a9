//! Walks a paused thread's stack, by the unwinding tables of the files that its process maps.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::Path,
    rc::Rc,
};

use bstr::ByteSlice;
use bytes::Bytes;
use framehop::{
    ExplicitModuleSectionInfo, FrameAddress, Module,
    x86_64::{CacheX86_64, UnwindRegsX86_64 as Registers, UnwinderX86_64},
};
use object::{Object, ObjectSection, ObjectSegment};
use rustix::process::Pid;

use crate::sys;

const MAX_CALLS: usize = 128;
const PAGE: u64 = 4096;

/// A place in the code that a thread is at, or will return to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Call {
    /// `None` for code that no file holds.
    pub module: Option<Rc<Path>>,
    /// In the module's own terms. It lies within the calling instruction.
    pub address: u64,
    /// A signal came here, and the calls before this one are its handler's.
    pub was_interrupted: bool,
}

/// A range of memory that holds code.
struct Mapping {
    range: Range<u64>,
    file_offset: u64,
    path: Rc<Path>,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Unread,
    Unreadable,
    /// It holds what was added to the file's addresses when it was loaded.
    Loaded(u64),
}

pub(super) struct AddressSpace {
    memory: File,
    mappings: Vec<Mapping>,
    unwinder: UnwinderX86_64<Bytes>,
    cache: CacheX86_64,
}

impl Mapping {
    /// Reads a line of `/proc/PID/maps`.
    fn parse(line: &[u8]) -> Option<Self> {
        let number = |digits: &[u8]| u64::from_str_radix(digits.to_str().ok()?, 16).ok();
        let fields: Vec<&[u8]> = line.splitn_str(6, " ").collect();
        let [range, permissions, offset, _device, _inode, path] = fields[..] else {
            return None;
        };
        if !permissions.contains(&b'x') {
            return None;
        }
        let (start, end) = range.split_once_str("-")?;
        Some(Self {
            range: number(start)?..number(end)?,
            file_offset: number(offset)?,
            path: Path::new(OsStr::from_bytes(path.trim_ascii_start())).into(),
            state: State::Unread,
        })
    }

    fn content(&self, memory: &File) -> io::Result<Bytes> {
        if *self.path != *Path::new("[vdso]") {
            return sys::map_program(&self.path);
        }
        let mut bytes = vec![0; (self.range.end - self.range.start) as usize];
        memory.read_exact_at(&mut bytes, self.range.start)?;
        Ok(bytes.into())
    }

    fn load(&self, memory: &File) -> Option<Module<Bytes>> {
        let bytes = self.content(memory).ok()?;
        let elf = object::File::parse(&*bytes).ok()?;
        let segment = elf
            .segments()
            .filter(|segment| segment.file_range().0 / PAGE * PAGE <= self.file_offset)
            .last()?;
        let start_in_file =
            (segment.address().wrapping_add(self.file_offset)).wrapping_sub(segment.file_range().0);
        let range = |name| {
            let section = elf.section_by_name(name)?;
            Some(section.address()..section.address().checked_add(section.size())?)
        };
        let data = |name| Some(bytes.slice_ref(elf.section_by_name(name)?.data().ok()?));
        let sections = ExplicitModuleSectionInfo {
            text_svma: range(".text"),
            got_svma: range(".got"),
            eh_frame_svma: range(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: range(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            ..ExplicitModuleSectionInfo::default()
        };
        let bias = self.range.start.wrapping_sub(start_in_file);
        Some(Module::new(
            String::new(),
            self.range.clone(),
            bias,
            sections,
        ))
    }
}

fn read_word(memory: &File, address: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    memory.read_exact_at(&mut bytes, address).ok()?;
    Some(u64::from_ne_bytes(bytes))
}

impl AddressSpace {
    pub fn of(thread: Pid) -> io::Result<Self> {
        let maps = fs::read(format!("/proc/{thread}/maps"))?;
        if maps.is_empty() {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Self {
            memory: File::open(format!("/proc/{thread}/mem"))?,
            mappings: maps.lines().filter_map(Mapping::parse).collect(),
            unwinder: UnwinderX86_64::new(),
            cache: CacheX86_64::new(),
        })
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        read_word(&self.memory, address)
    }

    /// Finds the file that holds an address, and gives its tables to the unwinder. `None` if there
    /// is no code at the address.
    fn locate(&mut self, address: u64) -> Option<Call> {
        let mapping = self
            .mappings
            .iter_mut()
            .find(|mapping| mapping.range.contains(&address))?;
        if let State::Unread = mapping.state {
            mapping.state = State::Unreadable;
            if let Some(module) = mapping.load(&self.memory) {
                mapping.state = State::Loaded(module.base_avma());
                self.unwinder.add_module(module);
            }
        }
        let (module, address) = match mapping.state {
            State::Loaded(bias) => (Some(mapping.path.clone()), address.wrapping_sub(bias)),
            _ => (None, address),
        };
        Some(Call {
            module,
            address,
            was_interrupted: false,
        })
    }

    pub fn unwind(&mut self, mut registers: Registers) -> Vec<Call> {
        let mut calls = Vec::new();
        let mut at = FrameAddress::from_instruction_pointer(registers.ip());
        while calls.len() < MAX_CALLS {
            let was_interrupted = !calls.is_empty() && !at.is_return_address();
            let next = if let Some(call) = self.locate(at.address_for_lookup()) {
                calls.push(Call {
                    was_interrupted,
                    ..call
                });
                let mut read = |address| read_word(&self.memory, address).ok_or(());
                self.unwinder
                    .unwind_frame(at, &mut registers, &mut self.cache, &mut read)
                    .unwrap_or(None)
            } else if at.is_return_address() {
                None
            } else {
                // A call through a bad pointer has pushed nothing but its return address.
                calls.push(Call {
                    module: None,
                    address: at.address(),
                    was_interrupted,
                });
                let caller = self.word(registers.sp()).unwrap_or(0);
                registers = Registers::new(caller, registers.sp().wrapping_add(8), registers.bp());
                FrameAddress::from_return_address(caller)
            };
            let Some(next) = next else { break };
            at = next;
        }
        calls
    }
}
