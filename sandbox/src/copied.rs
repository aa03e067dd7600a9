//! The supervisor's side of running without namespaces.
//!
//! With no overlay, a process gets a folder that mirrors the tree. What lies nearest its working
//! folder is copied, up to a budget; the rest are symlinks into the cache, which Landlock keeps read-only.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Mutex,
};

use rockrun_bundler::{
    ROOT,
    userland::{HostLibraries, is_glibc},
};

use super::{
    Checkout, DRIVER, HOME, IO, Invocation, OUTPUT, Sandbox, TMP, View, host_files,
    protocol::{Allowed, HostPath},
};
use crate::{placeholders::Placeholders, under};

const COPY_BYTES: u64 = 64 << 20;
const COPY_ENTRIES: usize = 2_000;

/// What any process may read of the host besides its userland.
const SYSTEM: [&str; 7] =
    ["/proc", "/sys", "/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/hosts", "/etc/localtime"];

#[derive(Default)]
pub(crate) struct Copies {
    workspaces: Mutex<HashSet<u32>>,
    /// The folder of extra programs and libraries for each base.
    extras: Mutex<HashMap<Option<PathBuf>, PathBuf>>,
}

/// Mirrors `source` at `target`, starting with the folders that lead to `near`.
fn mirror(source: &Path, target: &Path, near: &Path) -> io::Result<()> {
    let (mut bytes, mut entries) = (0, 0);
    let (mut folders, mut files) = (VecDeque::from([PathBuf::new()]), Vec::new());
    while let Some(folder) = folders.pop_front() {
        if entries > COPY_ENTRIES && !near.starts_with(&folder) {
            symlink(source.join(&folder), target.join(&folder))?;
            continue;
        }
        fs::create_dir_all(target.join(&folder))?;
        for path in host_files::children(source.join(&folder)) {
            let (inside, metadata) = (folder.join(path.file_name().unwrap_or_default()), path.symlink_metadata()?);
            entries += 1;
            match metadata.file_type() {
                kind if kind.is_symlink() => symlink(path.read_link()?, target.join(inside))?,
                kind if kind.is_dir() && near.starts_with(&inside) => folders.push_front(inside),
                kind if kind.is_dir() => folders.push_back(inside),
                _ => files.push((metadata.len(), inside)),
            }
        }
    }
    files.sort();
    for (size, inside) in files {
        bytes += size;
        if bytes > COPY_BYTES {
            symlink(source.join(&inside), target.join(&inside))?;
        } else {
            fs::copy(source.join(&inside), target.join(&inside))?;
            rustix::fs::utimensat(
                rustix::fs::CWD,
                target.join(&inside),
                &rockrun_registry::fixed_times(),
                rustix::fs::AtFlags::empty(),
            )?;
        }
    }
    Ok(())
}

impl Sandbox {
    pub(crate) fn shared_copy(&self, workspace: u32) -> PathBuf {
        self.scratch.path().join(format!("shared-{workspace}"))
    }

    /// A folder of links to the driver's files, and to what the base has that this host lacks.
    fn extras(&self, base: Option<&Checkout>) -> io::Result<PathBuf> {
        let mut known = self.copies.extras.lock().unwrap();
        let key = base.map(|base| base.path.clone());
        if let Some(folder) = known.get(&key) {
            return Ok(folder.clone());
        }
        let (folder, host) =
            (self.scratch.path().join(format!("extras-{}", known.len())), HostLibraries::new(Vec::new()));
        let mut links: HashMap<String, PathBuf> = self.driver.iter().cloned().collect();
        for (base, entry) in base.iter().flat_map(|base| base.tree.entries().iter().map(move |entry| (base, entry))) {
            let path = entry.path.to_string();
            let (parent, name) = path.rsplit_once('/').unwrap_or_default();
            let library =
                name.starts_with("lib") && name.contains(".so") && !parent.ends_with("gconv") && !is_glibc(name);
            let lacking = (library && !host.candidates(name).any(|path| path.exists()))
                || (parent == "usr/bin" && !Path::new("/").join(&path).exists());
            if lacking {
                links.insert(name.to_owned(), base.path.join(&path));
            }
        }
        fs::create_dir(&folder)?;
        links.iter().try_for_each(|(name, path)| symlink(path, folder.join(name)))?;
        Ok(known.entry(key).or_insert(folder).clone())
    }

    /// Adds `path` to `list`; or, if something private lies in it, all else that does.
    fn allow(&self, list: &mut Vec<HostPath>, path: &Path) {
        let Ok(real) = path.canonicalize() else { return };
        if self.permissions.private.iter().all(|private| !private.starts_with(&real)) {
            list.push((&real).into());
        } else if !self.permissions.private.contains(&real) {
            host_files::children(real)
                .iter()
                .filter(|child| !child.is_symlink())
                .for_each(|child| self.allow(list, child));
        }
    }

    pub(crate) fn copy(&self, view: &View, invocation: &Invocation) -> io::Result<(Allowed, Placeholders)> {
        let folder =
            view.workspace.map_or_else(|| view.folder.path().to_owned(), |workspace| self.shared_copy(workspace.0));
        let [tree, tmp, home] = ["tree", "tmp", "home"].map(|name| folder.join(name));
        let (io, extras) = (view.folder.path().join("io"), self.extras(view.files.base.as_deref())?);
        let paths = [(ROOT, &*tree), (OUTPUT, view.output), (IO, &io), (DRIVER, &extras), (HOME, &home), (TMP, &tmp)];
        // Aliases go first, and by way of a placeholder, since the store may itself lie under one.
        let aliases =
            self.aliases.iter().rev().map(|alias| {
                (alias.outside.clone(), format!("{ROOT}/{}", alias.inside).trim_end_matches('/').to_owned())
            });
        let places = Placeholders(
            aliases.chain(paths.map(|(from, to)| (from.to_owned(), to.to_string_lossy().into_owned()))).collect(),
        );

        let mut shared = view.workspace.map(|workspace| (workspace.0, self.copies.workspaces.lock().unwrap()));
        if shared.as_mut().is_none_or(|(number, made)| made.insert(*number)) {
            let cwd = PathBuf::from(places.expand(invocation.cwd));
            mirror(&view.files.tree.path, &tree, cwd.strip_prefix(&tree).unwrap_or("".as_ref()))?;
            [&tmp, &home].into_iter().try_for_each(fs::create_dir)?;
        }
        drop(shared);

        let mut allowed = Allowed {
            network: self.permissions.network,
            list: vec![(&"/dev").into()],
            tmp: Some((&tmp).into()),
            ..Allowed::default()
        };
        let network = host_files::NETWORK.into_iter().filter(|_| self.permissions.network);
        for path in host_files::userland().into_iter().chain(SYSTEM.into_iter().chain(network).map(PathBuf::from)) {
            self.allow(&mut allowed.read, &path);
        }
        allowed.read.extend(
            [&view.files.tree.path, &extras]
                .into_iter()
                .chain(view.files.base.as_ref().map(|base| &base.path))
                .map(HostPath::from),
        );
        allowed.read.extend(self.driver.iter().map(|(_, path)| HostPath::from(path)));
        allowed.write.extend([&*tree, &tmp, &home, &io, view.output].map(|path| HostPath::from(&path)));
        for path in host_files::DEVICES.into_iter().chain(["/dev/ptmx", "/dev/shm"]) {
            self.allow(&mut allowed.write, path.as_ref());
        }
        // Landlock cannot hide a node, and a runtime that is refused one gives up on all.
        let nodes = view.devices.nodes.iter().chain(&view.devices.probed_nodes);
        allowed.write.extend(nodes.map(|node| HostPath::from(&under(&view.devices.root, node))));
        for mount in &self.permissions.mounts {
            if mount.writable { &mut allowed.write } else { &mut allowed.read }.push((&mount.source).into());
        }
        Ok((allowed, places))
    }
}
