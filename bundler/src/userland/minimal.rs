//! The `minimal` base: a shell, the core utilities, and the libraries that the tests link.

use std::{
    collections::BTreeMap,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::{BString, ByteSlice};
use rockrun_registry::{Digest, DiskFile, Progress, Scanned, Store, scan};

use super::link::{Closure, GLIBC, Linker, Place};
use crate::{
    Error, Result,
    tree_path::{file_name, join},
};

/// What shell scripts expect to find. Any that this machine lacks are left out.
const TOOLS: &str = "[ awk base64 basename bash cat chmod cksum cmp comm cp cut date dd df diff \
    dirname du echo egrep env expr false fgrep find fold getconf grep gzip head hostname id \
    install join kill ln ls md5sum mkdir mkfifo mktemp mv nice nl nohup nproc od paste printenv \
    printf pwd readlink realpath rm rmdir sed seq setsid sh sha1sum sha256sum shuf sleep sort \
    split stat sync tac tail tar tee test timeout touch tr true truncate tty uname uniq unlink wc \
    which whoami xargs yes";

/// Data that the C library reads at run time.
const DATA: [&str; 2] = ["/etc/protocols", "/etc/services"];
const LOCALES: [&str; 2] = ["/usr/lib/locale/C.utf8", "/usr/lib/locale/C.UTF-8"];

/// In a base, these are links into `/usr`, whatever this machine does.
const MERGED: [&str; 4] = ["bin", "lib", "lib64", "sbin"];

pub(crate) struct MinimalBase<'a> {
    linker: &'a Linker<'a>,
    /// A folder that the captured loader searches unasked.
    library_folder: PathBuf,
    /// From the path in the base to the path here.
    files: BTreeMap<BString, PathBuf>,
}

/// Where a path of this machine goes in the base.
fn in_base(path: &Path) -> BString {
    let path = path.as_os_str().as_bytes().trim_start_with(|c| c == '/');
    let is_merged = path
        .split_once_str("/")
        .is_some_and(|(top, _)| MERGED.iter().any(|name| name.as_bytes() == top));
    if is_merged {
        join(b"usr", path)
    } else {
        path.into()
    }
}

impl<'a> MinimalBase<'a> {
    /// Starts with the shell, the core utilities, and all of glibc's runtime, which a GPU driver
    /// may need.
    pub fn new(linker: &'a Linker<'a>) -> Result<Self> {
        let shell = linker.closure(&Place::Host("/bin/sh".into()), &[]);
        let Some(library_folder) = shell.host.get("libc.so.6").and_then(|libc| libc.parent())
        else {
            let error = Error::input("cannot capture a userland from a machine without glibc");
            return Err(error.hint("set `base` to an image, or to \"host\""));
        };
        let mut base = Self {
            linker,
            library_folder: library_folder.to_owned(),
            files: BTreeMap::new(),
        };
        for name in TOOLS.split(' ') {
            let candidates = ["/usr/bin", "/bin"].map(|folder| Path::new(folder).join(name));
            if let Some(path) = candidates.iter().find(|path| path.is_file()) {
                base.add_program(path, path);
            }
        }
        for name in GLIBC {
            base.add_library(name);
        }
        // `pthread_cancel` loads this library by name, so no program need link it.
        base.add_library("libgcc_s.so.1");
        for path in DATA.map(Path::new) {
            if path.is_file() {
                base.files.insert(in_base(path), path.to_owned());
            }
        }
        Ok(base)
    }

    /// Adds a program of this machine, to be found at `path`.
    pub fn add_program(&mut self, source: &Path, path: &Path) {
        self.files.insert(in_base(path), source.to_owned());
        let place = Place::Host(source.to_owned());
        self.add_dependencies(&place, &self.linker.closure(&place, &[]));
    }

    pub fn add_library(&mut self, name: &str) {
        if let Some(path) = self.linker.host_library(name) {
            self.add_program(&path, &self.library_folder.join(name));
        }
    }

    /// Adds a program's loader, and the libraries that it takes from this machine.
    pub fn add_dependencies(&mut self, program: &Place, closure: &Closure) {
        if let Some(elf) = self.linker.elf(program)
            && let Some(loader) = elf.interpreter.as_deref().map(Path::new)
            && loader.is_file()
        {
            self.files
                .entry(in_base(loader))
                .or_insert_with(|| loader.to_owned());
        }
        for (name, source) in &closure.host {
            self.files
                .entry(in_base(&self.library_folder.join(name)))
                .or_insert_with(|| source.clone());
        }
    }

    /// The names of the captured libraries, glibc's own aside.
    pub fn libraries(&self) -> Vec<String> {
        let names = self
            .files
            .keys()
            .map(|path| file_name(path).to_str_lossy().into_owned());
        names
            .filter(|name| {
                name.starts_with("lib") && name.contains(".so") && !GLIBC.contains(&name.as_str())
            })
            .collect()
    }

    pub fn store(&self, store: &Store, progress: &dyn Progress) -> Result<Digest> {
        let mut items = self.scan_files()?;
        let data_folders = LOCALES
            .map(PathBuf::from)
            .into_iter()
            .chain([self.library_folder.join("gconv")]);
        for folder in data_folders.filter(|folder| folder.is_dir()) {
            for (path, item) in scan(&folder, &|_| true)? {
                items.insert(join(&in_base(&folder), &path), item);
            }
        }
        for name in MERGED {
            items.insert(name.into(), Scanned::Symlink(format!("usr/{name}").into()));
            items.insert(format!("usr/{name}").into(), Scanned::Folder);
        }
        let (digest, _) = store.write_tree(Some(b"minimal"), progress, |writer| -> Result<()> {
            for (path, item) in items {
                writer.scanned(path, item)?;
            }
            Ok(())
        })?;
        Ok(digest)
    }

    /// Some systems have one program that goes by a hundred names, so a tool's later names become
    /// links to its first.
    fn scan_files(&self) -> Result<BTreeMap<BString, Scanned>> {
        let files = DiskFile::all_at(self.files.values().map(PathBuf::as_path))?;
        let mut first_names = BTreeMap::new();
        let mut items = BTreeMap::new();
        for (path, file) in self.files.keys().zip(files) {
            if let Some(name) = path.strip_prefix(b"usr/bin/") {
                let first_name = *first_names.entry(file.location()).or_insert(name);
                if first_name != name {
                    items.insert(path.clone(), Scanned::Symlink(first_name.into()));
                    continue;
                }
            }
            items.insert(path.clone(), Scanned::File(file));
        }
        Ok(items)
    }
}
