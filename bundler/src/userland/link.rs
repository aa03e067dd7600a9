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

use super::{
    elf::Elf,
    host::{HostLibraries, is_driver_library},
    interpreter::{MAX_SCRIPT_DEPTH, interpreter},
};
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
    /// The host's libraries, by the names that they are asked for.
    pub host: BTreeMap<String, PathBuf>,
    pub tree: BTreeSet<BString>,
    /// Every name asked for, found or not.
    pub names: BTreeSet<String>,
    pub missing: Vec<String>,
    /// Folders of the tree that the loader must be told of.
    pub library_path: Vec<String>,
    pub aliases: BTreeSet<Alias>,
}

impl Closure {
    fn add_library_folder(&mut self, folder: String) {
        if !self.library_path.contains(&folder) {
            self.library_path.push(folder);
        }
    }
}

/// A file whose libraries are still to be found.
struct Pending {
    place: Place,
    /// The rpaths of the files that led to it.
    inherited_rpath: Vec<BString>,
}

pub struct Linker<'a> {
    pub view: TreeView<'a>,
    pub host: &'a HostLibraries,
    by_name: HashMap<BString, Vec<BString>>,
    parsed: Mutex<HashMap<Place, Option<Arc<Elf>>>>,
}

impl<'a> Linker<'a> {
    pub fn new(view: TreeView<'a>, host: &'a HostLibraries) -> Self {
        Self {
            by_name: libraries_by_name(view.tree),
            view,
            host,
            parsed: Mutex::default(),
        }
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
        let elf = self
            .on_disk(place)
            .and_then(|path| Elf::read(&path))
            .map(Arc::new);
        self.parsed
            .lock()
            .unwrap()
            .insert(place.clone(), elf.clone());
        elf
    }

    /// Where this machine's loader would find a library.
    pub fn host_library(&self, name: &str) -> Option<PathBuf> {
        self.host
            .candidates(name)
            .find(|path| self.elf(&Place::Host(path.clone())).is_some())
    }

    /// Reads a path as a test would use it. The alias is the one that it relies on.
    pub fn place(&self, path: &[u8]) -> (Place, Option<&Alias>) {
        if let Some(inside) = path.strip_prefix(ROOT.as_bytes()) {
            return (
                Place::Tree(inside.trim_start_with(|c| c == '/').into()),
                None,
            );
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
        let mut queue = VecDeque::from([Pending {
            place: root,
            inherited_rpath: Vec::new(),
        }]);
        while let Some(Pending {
            place,
            inherited_rpath,
        }) = queue.pop_front()
        {
            let Some(elf) = self.elf(&place) else {
                continue;
            };
            let mut rpath = expand_origin(&elf.rpath, &place);
            rpath.extend(inherited_rpath);
            // A file with a runpath uses no rpath itself, but still passes on what it inherited.
            let folders = if elf.runpath.is_empty() {
                [&rpath, library_path].concat()
            } else {
                [library_path, &expand_origin(&elf.runpath, &place)].concat()
            };
            for name in &elf.needed {
                let is_new = closure.names.insert(name.clone());
                if !is_new || is_driver_library(name) {
                    continue;
                }
                let Some(found) = self.find(name, elf.machine, &folders, &mut closure) else {
                    closure.missing.push(name.clone());
                    continue;
                };
                match &found {
                    Place::Tree(path) => closure.tree.extend(self.view.tree.resolve(path)),
                    Place::Host(path) => {
                        closure.host.insert(name.clone(), path.clone());
                    }
                }
                queue.push_back(Pending {
                    place: found,
                    inherited_rpath: rpath.clone(),
                });
            }
        }
        closure
    }

    /// The tree comes before the host, even where the loader would have to be told of the folder.
    fn find(
        &self,
        name: &str,
        machine: &str,
        folders: &[BString],
        closure: &mut Closure,
    ) -> Option<Place> {
        let fits = |place: &Place| self.elf(place).is_some_and(|elf| elf.machine == machine);
        let searched: Vec<BString> = if name.starts_with('/') {
            vec![name.into()]
        } else {
            folders
                .iter()
                .map(|folder| join(folder, name.as_bytes()))
                .collect()
        };

        let mut on_host = Vec::new();
        for path in &searched {
            let (place, alias) = self.place(path);
            match &place {
                Place::Tree(path) if fits(&place) => {
                    if let Some(alias) = alias {
                        // An alias needs namespaces, and the library path works without them.
                        closure.add_library_folder(self.real_folder(path));
                        closure.aliases.insert(alias.clone());
                    }
                    return Some(place);
                }
                Place::Host(path) if path.is_absolute() => on_host.push(place),
                _ => {}
            }
        }
        if !is_glibc(name)
            && let Some(namesakes) = self.by_name.get(name.as_bytes())
        {
            for path in namesakes {
                let place = Place::Tree(path.clone());
                if fits(&place) {
                    closure.add_library_folder(self.real_folder(path));
                    return Some(place);
                }
            }
        }
        on_host
            .into_iter()
            .chain(self.host.candidates(name).map(Place::Host))
            .find(fits)
    }

    /// The folder that holds a path of the tree, with its links resolved.
    fn real_folder(&self, path: &[u8]) -> String {
        self.view
            .tree
            .resolve(parent(path))
            .unwrap_or_default()
            .to_string()
    }

    /// What running `program` takes from the host, by name: interpreters and libraries.
    pub fn host_files(&self, program: &str) -> BTreeMap<String, PathBuf> {
        let mut files = BTreeMap::new();
        let mut word = program.to_owned();
        for _ in 0..MAX_SCRIPT_DEPTH {
            let (mut place, _) = self.place(word.as_bytes());
            if let Place::Host(path) = &place {
                let candidates = ["/usr/local/bin", "/usr/bin", "/bin"]
                    .map(|folder| Path::new(folder).join(path));
                let Some(found) = candidates.into_iter().find(|path| path.is_file()) else {
                    break;
                };
                files.insert(
                    file_name(word.as_bytes()).to_str_lossy().into_owned(),
                    found.clone(),
                );
                place = Place::Host(found);
            }
            files.extend(self.closure(&place, &[]).host);
            let Some(next) = self.on_disk(&place).and_then(|path| interpreter(&path)) else {
                break;
            };
            word = next;
        }
        files
    }
}

/// The paths of a tree's shared libraries by file name, the likeliest first.
pub fn libraries_by_name(tree: &Tree) -> HashMap<BString, Vec<BString>> {
    let mut by_name = HashMap::<BString, Vec<BString>>::default();
    for path in tree.entries().iter().map(|file| &file.path) {
        if file_name(path).contains_str(".so") && !is_only_for_linking(path) {
            by_name
                .entry(file_name(path).into())
                .or_default()
                .push(path.clone());
        }
    }
    for paths in by_name.values_mut() {
        paths.sort_by_key(|path| (parent(path) != b"lib", path.len()));
    }
    by_name
}

/// Whether a library belongs to glibc, and so must come from the same place as the loader.
pub fn is_glibc(name: &str) -> bool {
    GLIBC.contains(&name) || name.starts_with("ld-")
}

/// Toolkits keep libraries in these folders to be linked against, and never to be loaded.
fn is_only_for_linking(path: &[u8]) -> bool {
    path.split_str("/")
        .any(|name| name == b"stubs" || name == b"sysroot")
}

/// Replaces `$ORIGIN` in a file's rpath or runpath with the file's own folder.
fn expand_origin(folders: &[BString], file: &Place) -> Vec<BString> {
    let origin = match file {
        Place::Tree(path) => join(ROOT.as_bytes(), parent(path)),
        Place::Host(path) => parent(path.as_os_str().as_bytes()).into(),
    };
    folders
        .iter()
        .map(|folder| {
            folder
                .replace("${ORIGIN}", &origin)
                .replace("$ORIGIN", &origin)
                .into()
        })
        .collect()
}
