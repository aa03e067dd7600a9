//! Finds the functions that this library stands in for, in the dynamic loader's own list.
//! `dlsym` will not do: it allocates, and before glibc 2.34 a program may not have it.

use core::{
    arch::{asm, global_asm},
    ffi::{CStr, c_char, c_int, c_void},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The function of this name that the program would have called. It is looked up once.
macro_rules! next {
    ($name:ident: $type:ty) => {{
        static ADDRESS: core::sync::atomic::AtomicUsize = core::sync::atomic::AtomicUsize::new(0);
        let name = concat!(stringify!($name), "\0").as_bytes();
        core::mem::transmute::<usize, $type>($crate::link::cached(&ADDRESS, name))
    }};
}

/// The start of glibc's `struct link_map`, which debuggers rely on too.
#[repr(C)]
struct Module {
    base: usize,
    path: *const c_char,
    dynamic: *const [usize; 2],
    next: *const Module,
}

#[repr(C)]
struct Symbol {
    name: u32,
    kind: u8,
    visibility: u8,
    section: u16,
    value: usize,
    size: usize,
}

const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const STT_GNU_IFUNC: u8 = 10;
const OLD_VERSION: u16 = 0x8000;

global_asm!(".hidden _DYNAMIC");

/// The address of a weak symbol, or zero.
macro_rules! weak {
    ($name:literal) => {{
        let address: usize;
        core::arch::asm!(
            concat!(".weak ", $name),
            concat!("mov {}, qword ptr [rip + ", $name, "@GOTPCREL]"),
            out(reg) address,
            options(nostack, pure, readonly),
        );
        address
    }};
}

fn own_module() -> Option<&'static Module> {
    // SAFETY: the second word of `_r_debug` starts the loader's list. This library comes before any
    // module that can be unloaded.
    unsafe {
        let own_dynamic: *const [usize; 2];
        asm!("lea {}, [rip + _DYNAMIC]", out(reg) own_dynamic, options(nostack, pure, nomem));
        let debug = (weak!("_r_debug") as *const [*const Module; 2]).as_ref()?;
        let mut module = debug[1].as_ref()?;
        while module.dynamic != own_dynamic {
            module = module.next.as_ref()?;
        }
        Some(module)
    }
}

/// The address of glibc's own `stdout`, or zero under another libc.
pub fn glibc_stdout() -> usize {
    // SAFETY: this only reads the global offset table.
    unsafe { weak!("_IO_2_1_stdout_") }
}

pub fn own_path() -> Option<&'static [u8]> {
    // SAFETY: the loader keeps each module's path as a C string.
    own_module().map(|module| unsafe { CStr::from_ptr(module.path) }.to_bytes())
}

impl Module {
    unsafe fn table<T>(&self, wanted: usize) -> Option<*const T> {
        let mut entry = self.dynamic;
        // SAFETY: the dynamic section ends with a zero tag.
        while let Some(&[tag, address]) = unsafe { entry.as_ref() }
            && tag != 0
        {
            if tag == wanted {
                // The loader has added the base, unless the section is read-only.
                return Some(if address < self.base {
                    address + self.base
                } else {
                    address
                } as _);
            }
            entry = entry.wrapping_add(1);
        }
        None
    }

    /// The default version of a function, through the GNU hash table.
    unsafe fn find(&self, name: &[u8]) -> Option<usize> {
        let hash = name.iter().fold(5381u32, |hash, &byte| {
            hash.wrapping_mul(33).wrapping_add(byte.into())
        });
        // SAFETY: the loader has mapped these tables, and looks symbols up in the same way.
        unsafe {
            let header = self.table::<u32>(DT_GNU_HASH)?;
            let [bucket_count, first_symbol, bloom_words] = *header.cast::<[u32; 3]>();
            let buckets = header.add(4 + 2 * bloom_words as usize);
            let chains = buckets.add(bucket_count as usize);
            let symbols = self.table::<Symbol>(DT_SYMTAB)?;
            let names = self.table::<c_char>(DT_STRTAB)?;
            let versions = self.table::<u16>(DT_VERSYM);

            let mut index = *buckets.add(hash.checked_rem(bucket_count)? as usize) as usize;
            loop {
                let link = *chains.add(index.checked_sub(first_symbol.max(1) as usize)?);
                let symbol = &*symbols.add(index);
                if link | 1 == hash | 1
                    && symbol.section != 0
                    && versions.is_none_or(|versions| *versions.add(index) & OLD_VERSION == 0)
                    && CStr::from_ptr(names.add(symbol.name as usize)).to_bytes() == name
                {
                    let address = self.base + symbol.value;
                    if symbol.kind & 15 == STT_GNU_IFUNC {
                        return Some(core::mem::transmute::<usize, extern "C" fn() -> usize>(
                            address,
                        )());
                    }
                    return Some(address);
                }
                if link & 1 == 1 {
                    return None;
                }
                index += 1;
            }
        }
    }
}

/// `name` ends with a NUL.
#[cold]
fn find_next(name: &[u8]) -> usize {
    const RTLD_NEXT: isize = -1;
    // SAFETY: a program calls only functions that it links, so the search ends among the modules
    // that were loaded with it. musl has no list, and always has `dlsym`.
    unsafe {
        let Some(mut module) = own_module() else {
            let dlsym: extern "C" fn(isize, *const u8) -> usize =
                core::mem::transmute(weak!("dlsym"));
            return dlsym(RTLD_NEXT, name.as_ptr());
        };
        while let Some(next) = module.next.as_ref() {
            if let Some(address) = next.find(&name[..name.len() - 1]) {
                return address;
            }
            module = next;
        }
    }
    not_implemented as *const () as usize
}

/// For a program that found a function here by its name, though its libc has none.
extern "C" fn not_implemented() -> isize {
    const ENOSYS: isize = 38;
    crate::sys::as_libc(-ENOSYS)
}

pub fn cached(address: &AtomicUsize, name: &[u8]) -> usize {
    if address.load(Relaxed) == 0 {
        address.store(find_next(name), Relaxed);
    }
    address.load(Relaxed)
}

/// `struct dl_phdr_info`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ModuleInfo {
    base: usize,
    path: *const c_char,
    rest: [usize; 6],
}

type Visit = unsafe extern "C" fn(*const ModuleInfo, usize, *mut c_void) -> c_int;

/// AddressSanitizer refuses to start if a library comes before it, unless that one's name starts
/// as the vDSO's does. So this library goes by such a name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dl_iterate_phdr(visit: Visit, data: *mut c_void) -> c_int {
    struct Visitor {
        visit: Visit,
        data: *mut c_void,
        own_base: Option<usize>,
    }

    unsafe extern "C" fn renaming(
        info: *const ModuleInfo,
        size: usize,
        visitor: *mut c_void,
    ) -> c_int {
        // SAFETY: `visitor` is the one below, and `info` has `size` bytes.
        unsafe {
            let Visitor {
                visit,
                data,
                own_base,
            } = *visitor.cast();
            if own_base != Some((*info).base) || size < size_of::<ModuleInfo>() {
                return visit(info, size, data);
            }
            let renamed = ModuleInfo {
                path: c"linux-rockrun-pins.so".as_ptr(),
                ..*info
            };
            visit(&renamed, size_of::<ModuleInfo>(), data)
        }
    }

    let mut visitor = Visitor {
        visit,
        data,
        own_base: own_module().map(|module| module.base),
    };
    // SAFETY: this is libc's function, with its own type.
    unsafe {
        next!(dl_iterate_phdr: extern "C" fn(Visit, *mut c_void) -> c_int)(
            renaming,
            (&raw mut visitor).cast(),
        )
    }
}
