//! Follows a program's libraries as the loader would, without running anything.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use rockrun_registry::Tree;

use super::{Elf, HostLibraries, is_driver_library};
use crate::{
    Alias, ROOT,
    tree_path::{file_name, join, parent},
};

/// glibc's libraries belong with its loader, so a copy that merely lies in an artifact is not used.
pub(super) const GLIBC: [&str; 14] = [
    "libc.so.6",
    "libm.so.6",
    "libmvec.so.1",
    "libdl.so.2",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
    "libresolv.so.2",
    "libanl.so.1",
    "libnsl.so.1",
    "libnss_files.so.2",
    "libnss_dns.so.2",
    "libthread_db.so.1",
    "libc_malloc_debug.so.0",
];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Tree(BString),
    Host(PathBuf),
}

type Locate<'a> = Box<dyn Fn(&[u8]) -> Option<PathBuf> + Sync + 'a>;

/// A tree whose files can be read.
pub struct TreeView<'a> {
    pub tree: &'a Tree,
    pub on_disk: Locate<'a>,
    /// Absolute paths that may stand for folders of the tree.
    pub aliases: Vec<Alias>,
}

/// All that one program or library loads.
#[derive(Debug, Default)]
pub struct Closure {
    /// By the name that they are asked for.
    pub host: BTreeMap<String, PathBuf>,
    pub tree: BTreeSet<BString>,
    /// Every name asked for, found or not.
    pub names: BTreeSet<String>,
    pub missing: Vec<String>,
    /// Folders of the tree that the loader must be told of.
    pub library_path: Vec<String>,
    pub aliases: BTreeSet<Alias>,
}

pub struct Linker<'a> {
    pub view: TreeView<'a>,
    pub host: &'a HostLibraries,
    /// Shared libraries of the tree by file name, the likeliest first.
    by_name: HashMap<&'a [u8], Vec<&'a [u8]>>,
    parsed: Mutex<HashMap<Place, Option<Arc<Elf>>>>,
}

impl<'a> Linker<'a> {
    pub fn new(view: TreeView<'a>, host: &'a HostLibraries) -> Self {
        let mut by_name = HashMap::<_, Vec<&[u8]>>::default();
        for path in view.tree.entries().iter().map(|entry| entry.path.as_bytes()) {
            let is_decoy = || path.split_str("/").any(|name| name == b"stubs" || name == b"sysroot");
            if file_name(path).contains_str(".so") && !is_decoy() {
                by_name.entry(file_name(path)).or_default().push(path);
            }
        }
        by_name.values_mut().for_each(|paths| paths.sort_by_key(|path| (parent(path) != b"lib", path.len())));
        Self { view, host, by_name, parsed: Mutex::default() }
    }

    /// Where the file that `place` leads to can be read.
    pub fn on_disk(&self, place: &Place) -> Option<PathBuf> {
        match place {
            Place::Tree(path) => (self.view.on_disk)(&self.view.tree.resolve(path)?),
            Place::Host(path) => Some(path.clone()),
        }
    }

    pub fn elf(&self, place: &Place) -> Option<Arc<Elf>> {
        if let Some(known) = self.parsed.lock().unwrap().get(place) {
            return known.clone();
        }
        let elf = self.on_disk(place).and_then(|path| Elf::read(&path)).map(Arc::new);
        self.parsed.lock().unwrap().insert(place.clone(), elf.clone());
        elf
    }

    /// Reads a path as a test would use it. The alias is the one that it relies on.
    pub fn place(&self, path: &[u8]) -> (Place, Option<&Alias>) {
        if let Some(inside) = path.strip_prefix(ROOT.as_bytes()) {
            return (Place::Tree(inside.trim_start_with(|c| c == '/').into()), None);
        }
        let path = Path::new(OsStr::from_bytes(path));
        match Alias::locate(&self.view.aliases, path) {
            Some((alias, inside)) => (Place::Tree(inside), Some(alias)),
            None => (Place::Host(path.to_owned()), None),
        }
    }

    /// `library_path` is the suite's own `LD_LIBRARY_PATH`.
    pub fn closure(&self, root: &Place, library_path: &[BString]) -> Closure {
        let mut closure = Closure::default();
        // A program's $ORIGIN is where its file really is.
        let root = match root {
            Place::Tree(path) => Place::Tree(self.view.tree.resolve(path).unwrap_or_default()),
            Place::Host(path) => Place::Host(path.canonicalize().unwrap_or_default()),
        };
        let mut queue = VecDeque::from([(root, Vec::new())]);
        while let Some((place, inherited)) = queue.pop_front() {
            let Some(elf) = self.elf(&place) else { continue };
            let origin = match &place {
                Place::Tree(path) => join(ROOT.as_bytes(), parent(path)),
                Place::Host(path) => parent(path.as_os_str().as_bytes()).into(),
            };
            let expand =
                |folder: &BString| BString::from(folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin));
            let rpath: Vec<BString> = elf.rpath.iter().map(expand).chain(inherited).collect();
            let before = rpath.iter().filter(|_| elf.runpath.is_empty()).chain(library_path).cloned();
            let folders: Vec<BString> = before.chain(elf.runpath.iter().map(expand)).collect();
            for name in &elf.needed {
                if !closure.names.insert(name.clone()) || is_driver_library(name) {
                    continue;
                }
                match self.find(name, elf.machine, &folders, &mut closure) {
                    Some(found) => {
                        match &found {
                            Place::Tree(path) => closure.tree.extend(self.view.tree.resolve(path)),
                            Place::Host(path) => drop(closure.host.insert(name.clone(), path.clone())),
                        }
                        queue.push_back((found, rpath.clone()));
                    }
                    None => closure.missing.push(name.clone()),
                }
            }
        }
        closure
    }

    /// The tree comes before the host, even where the loader would need telling.
    fn find(&self, name: &str, machine: &str, folders: &[BString], closure: &mut Closure) -> Option<Place> {
        let fits = |place: &Place| self.elf(place).is_some_and(|elf| elf.machine == machine);
        let paths = match name.starts_with('/') {
            true => vec![name.into()],
            false => folders.iter().map(|folder| join(folder, name.as_bytes())).collect(),
        };
        let places: Vec<_> = paths.iter().map(|path| self.place(path)).collect();
        let mut tell_loader = |path: &[u8]| {
            let folder = self.view.tree.resolve(parent(path)).unwrap_or_default().to_string();
            if !closure.library_path.contains(&folder) {
                closure.library_path.push(folder);
            }
        };
        if let Some((found @ Place::Tree(path), alias)) =
            places.iter().find(|(place, _)| matches!(place, Place::Tree(_)) && fits(place))
        {
            if let Some(alias) = alias {
                // Aliases need namespaces; this works without.
                tell_loader(path);
                closure.aliases.insert(Alias::clone(alias));
            }
            return Some(found.clone());
        }
        let loose = self.by_name.get(name.as_bytes()).filter(|_| !is_glibc(name));
        if let Some(path) = loose.into_iter().flatten().find(|path| fits(&Place::Tree((**path).into()))) {
            tell_loader(path);
            return Some(Place::Tree((*path).into()));
        }
        let named = places
            .into_iter()
            .map(|(place, _)| place)
            .filter(|place| matches!(place, Place::Host(path) if path.is_absolute()));
        named.chain(self.host.candidates(name).map(Place::Host)).find(fits)
    }
}

/// Whether a library belongs to glibc, and so must come from the same place as the loader.
pub fn is_glibc(name: &str) -> bool {
    GLIBC.contains(&name) || name.starts_with("ld-")
}

impl Linker<'_> {
    /// What running `program` takes from the host, by name: interpreters and libraries.
    pub fn host_files(&self, program: &str) -> BTreeMap<String, PathBuf> {
        let (mut files, mut word) = (BTreeMap::new(), program.to_owned());
        for _ in 0..4 {
            let mut place = self.place(word.as_bytes()).0;
            if let Place::Host(path) = &mut place {
                let Some(found) = ["/usr/local/bin", "/usr/bin", "/bin"]
                    .iter()
                    .map(|folder| Path::new(folder).join(&path))
                    .find(|path| path.is_file())
                else {
                    break;
                };
                *path = found;
                files.insert(file_name(word.as_bytes()).to_str_lossy().into_owned(), path.clone());
            }
            files.extend(self.closure(&place, &[]).host);
            let Some(next) = self.on_disk(&place).and_then(|path| super::interpreter::interpreter(&path)) else {
                break;
            };
            word = next;
        }
        files
    }
}
