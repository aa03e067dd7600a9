//! Gives addresses their functions, files and lines.

use std::{
    collections::HashMap,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, Instant},
};

use addr2line::{Loader, demangle_auto};
use bytes::Bytes;
use object::{Object, ObjectSymbol, SymbolKind};

use super::unwind::Call;
use crate::{Frame, sys};

/// After this long, frames get no more than the names in symbol tables.
const DEBUG_INFO_TIME: Duration = Duration::from_secs(10);
/// A template's name can be endless.
const MAX_NAME: usize = 1000;

/// Makes a file that no process has read fit to be read, and says whether it could.
pub(crate) type Supply<'a> = &'a mut dyn FnMut(&Path) -> bool;

pub(super) struct Symbols<'a> {
    supply: Supply<'a>,
    began: Instant,
    modules: HashMap<Rc<Path>, Module>,
    known: HashMap<Call, Vec<Frame>>,
}

struct Module {
    bytes: Bytes,
    debug_info: Option<Loader>,
}

impl Module {
    fn open(path: &Path, supply: Supply) -> Self {
        let bytes = sys::map_program(path).unwrap_or_default();
        let debug_info = debug_file(path, &bytes, supply).and_then(|file| Loader::new(file).ok());
        Self { bytes, debug_info }
    }

    /// The function that holds an address. Of its aliases, the shortest is the public one.
    fn symbol(&self, address: u64) -> Option<String> {
        let elf = object::File::parse(&*self.bytes).ok()?;
        let holding = elf.symbols().chain(elf.dynamic_symbols()).filter(|symbol| {
            address.wrapping_sub(symbol.address()) < symbol.size()
                && symbol.kind() == SymbolKind::Text
        });
        let name = holding
            .filter_map(|symbol| symbol.name().ok())
            .min_by_key(|name| name.len())?;
        Some(demangle_auto(name.into(), None).into_owned())
    }

    /// One frame for each function that is inlined at an address, and one for the function itself.
    fn source_frames(&self, address: u64) -> Option<Vec<Frame>> {
        let mut found = self.debug_info.as_ref()?.find_frames(address).ok()?;
        let mut frames = Vec::new();
        while let Ok(Some(source)) = found.next() {
            let mut frame = Frame::default();
            if let Some(Ok(name)) = source.function.as_ref().map(|function| function.demangle()) {
                frame.function = name.into_owned();
            }
            if let Some(location) = source.location {
                frame.file = location.file.unwrap_or_default().into();
                frame.line = location.line.unwrap_or(0);
            }
            frames.push(frame);
        }
        Some(frames)
    }
}

/// The file with a module's DWARF: itself, or the one beside it that it names.
fn debug_file(path: &Path, bytes: &[u8], supply: Supply) -> Option<PathBuf> {
    let elf = object::File::parse(bytes).ok()?;
    if elf.has_debug_symbols() {
        return Some(path.to_owned());
    }
    let (name, _checksum) = elf.gnu_debuglink().ok()??;
    let name = Path::new(OsStr::from_bytes(name)).file_name()?;
    let folder = path.parent()?;
    let is_of_this_build = |candidate: &PathBuf| {
        let bytes = sys::map_program(candidate).unwrap_or_default();
        object::File::parse(&*bytes).is_ok_and(|other| other.build_id() == elf.build_id())
    };
    [folder.join(name), folder.join(".debug").join(name)]
        .into_iter()
        .find(|candidate| supply(candidate) && is_of_this_build(candidate))
}

impl<'a> Symbols<'a> {
    pub fn new(supply: Supply<'a>) -> Self {
        Self {
            supply,
            began: Instant::now(),
            modules: HashMap::new(),
            known: HashMap::new(),
        }
    }

    /// At least one, the innermost first.
    pub fn frames_at(&mut self, call: &Call) -> Vec<Frame> {
        if !self.known.contains_key(call) {
            let frames = self.look_up(call);
            self.known.insert(call.clone(), frames);
        }
        self.known[call].clone()
    }

    fn look_up(&mut self, call: &Call) -> Vec<Frame> {
        let Some(path) = &call.module else {
            return vec![Frame {
                address: call.address,
                ..Frame::default()
            }];
        };
        let module = self
            .modules
            .entry(path.clone())
            .or_insert_with(|| Module::open(path, self.supply));
        let mut frames = Vec::new();
        if self.began.elapsed() < DEBUG_INFO_TIME {
            frames = module.source_frames(call.address).unwrap_or_default();
        }
        if frames.is_empty() {
            frames.push(Frame::default());
        }
        // DWARF gives some functions no qualified name, which the symbol table always has.
        if let (Some(outermost), Some(name)) = (frames.last_mut(), module.symbol(call.address)) {
            outermost.function = name;
        }
        for frame in &mut frames {
            frame
                .function
                .truncate(frame.function.floor_char_boundary(MAX_NAME));
            frame.module = path.file_name().unwrap_or_default().display().to_string();
            frame.address = call.address;
        }
        frames
    }
}
