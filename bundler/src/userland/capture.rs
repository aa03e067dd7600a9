//! The `captured` base: just enough of this machine for the tests to run on any other.

use std::{
    collections::BTreeMap,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::{BString, ByteSlice};
use rockrun_registry::{Digest, DiskFile, Progress, Scanned, Store, scan};

use super::{Closure, Linker, Place, link::GLIBC};
use crate::{Error, Result, tree_path::join};

/// What shell scripts expect to find. Any that this machine lacks are left out.
const TOOLS: &str = "[ awk base64 basename bash cat chmod cksum cmp comm cp cut date dd df diff dirname du echo egrep env expr \
    false fgrep find fold getconf grep gzip head hostname id install join kill ln ls md5sum mkdir mkfifo mktemp mv nice nl \
    nohup nproc od paste printenv printf pwd readlink realpath rm rmdir sed seq setsid sh sha1sum sha256sum shuf sleep sort \
    split stat sync tac tail tar tee test timeout touch tr true truncate tty uname uniq unlink wc which whoami xargs yes";

/// Data that the C library reads at run time.
const DATA: [&str; 2] = ["/etc/protocols", "/etc/services"];
const LOCALES: [&str; 2] = ["/usr/lib/locale/C.utf8", "/usr/lib/locale/C.UTF-8"];

/// In a base, these are links into `/usr`, whatever this machine does.
const MERGED: [&str; 4] = ["bin", "lib", "lib64", "sbin"];

pub(crate) struct Capture<'a> {
    linker: &'a Linker<'a>,
    /// A folder that the captured loader searches unasked.
    library_folder: PathBuf,
    /// From the path in the base to the path here.
    files: BTreeMap<BString, PathBuf>,
}

fn in_base(path: &Path) -> BString {
    let path = path.as_os_str().as_bytes().trim_start_with(|c| c == '/');
    let merged = path.split_once_str("/").is_some_and(|(top, _)| MERGED.iter().any(|name| name.as_bytes() == top));
    join(if merged { b"usr" } else { b"" }, path)
}

impl<'a> Capture<'a> {
    /// Starts with the shell, the core utilities and all of glibc's runtime, which a GPU driver may need.
    pub fn new(linker: &'a Linker<'a>) -> Result<Self> {
        let libc = linker.closure(&Place::Host("/bin/sh".into()), &[]).host.remove("libc.so.6");
        let no_glibc = || {
            Error::input("cannot capture a userland from a machine without glibc")
                .hint("set `base` to an image, or to \"host\"")
        };
        let library_folder = libc.as_deref().and_then(Path::parent).ok_or_else(no_glibc)?.to_owned();
        let mut capture = Self { linker, library_folder, files: BTreeMap::new() };
        for name in TOOLS.split(' ') {
            if let Some(path) =
                ["/usr/bin", "/bin"].iter().map(|folder| Path::new(folder).join(name)).find(|path| path.is_file())
            {
                capture.program(&path, &path);
            }
        }
        // `pthread_cancel` loads the second by name.
        for name in GLIBC.into_iter().chain(["libgcc_s.so.1"]) {
            capture.library(name);
        }
        capture.files.extend(
            DATA.iter().map(Path::new).filter(|path| path.is_file()).map(|path| (in_base(path), path.to_owned())),
        );
        Ok(capture)
    }

    /// Adds a program of this machine, to be found at `path`.
    pub fn program(&mut self, source: &Path, path: &Path) {
        self.files.insert(in_base(path), source.to_owned());
        let place = Place::Host(source.to_owned());
        self.needs(&place, &self.linker.closure(&place, &[]));
    }

    /// Adds a library by name; false if this machine does not have it.
    pub fn library(&mut self, name: &str) -> bool {
        let native = |path: &PathBuf| self.linker.elf(&Place::Host(path.clone())).is_some();
        let found = self.linker.host.candidates(name).find(native);
        found.inspect(|path| self.program(path, &self.library_folder.join(name))).is_some()
    }

    /// Adds a program's loader, and the libraries that it takes from this machine.
    pub fn needs(&mut self, program: &Place, closure: &Closure) {
        let loader = self.linker.elf(program).and_then(|elf| elf.interpreter.clone()).map(PathBuf::from);
        let loader = loader.filter(|path| path.is_file()).map(|path| (in_base(&path), path));
        let libraries =
            closure.host.iter().map(|(name, path)| (in_base(&self.library_folder.join(name)), path.clone()));
        for (path, source) in loader.into_iter().chain(libraries) {
            self.files.entry(path).or_insert(source);
        }
    }

    /// The names of the captured libraries, glibc's own aside.
    pub fn libraries(&self) -> Vec<String> {
        let names = self.files.keys().map(|path| crate::tree_path::file_name(path).to_str_lossy().into_owned());
        names
            .filter(|name| name.starts_with("lib") && name.contains(".so") && !GLIBC.contains(&name.as_str()))
            .collect()
    }

    pub fn store(&self, store: &Store, progress: &dyn Progress) -> Result<Digest> {
        let mut items: BTreeMap<BString, Scanned> = BTreeMap::new();
        let mut tools = BTreeMap::new();
        for (path, file) in self.files.keys().zip(DiskFile::all_at(self.files.values().map(PathBuf::as_path))?) {
            // Some systems have one program that goes by a hundred names.
            let same = path.strip_prefix(b"usr/bin/").map(|name| (name, *tools.entry(file.location()).or_insert(name)));
            let item = same
                .filter(|(name, first)| name != first)
                .map_or(Scanned::File(file), |(_, first)| Scanned::Symlink(first.into()));
            items.insert(path.clone(), item);
        }
        let data = LOCALES.map(PathBuf::from).into_iter().chain([self.library_folder.join("gconv")]);
        for folder in data.filter(|folder| folder.is_dir()) {
            items.extend(
                scan(&folder, &|_| true)?.into_iter().map(|(path, item)| (join(&in_base(&folder), &path), item)),
            );
        }
        for name in MERGED {
            items.insert(name.into(), Scanned::Symlink(format!("usr/{name}").into()));
            items.insert(format!("usr/{name}").into(), Scanned::Folder);
        }
        let written = store.write_tree(Some(b"captured"), progress, |writer| {
            items.into_iter().try_for_each(|(path, item)| writer.scanned(path, item))
        });
        Ok(written?.0)
    }
}
