//! The supervisor's side of running without namespaces.

use std::{
    collections::HashMap,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use cap_std::{ambient_authority, fs::Dir};
use rockrun_bundler::ROOT;
use rockrun_registry::Checkout;

use crate::{
    DRIVER, HOME, IO, Mount, OUTPUT, Place, Settings, TMP, View, Workspace,
    extras::missing_from_host,
    host_files,
    mirror::Mirror,
    observe::{Roots, Shows},
    placeholders::Placeholders,
    protocol::{Allowed, HostPath},
    short_paths::PrivateFolders,
    under,
};

/// What any process may read of the host besides its userland.
const SYSTEM: [&str; 7] = [
    "/proc",
    "/sys",
    "/etc/passwd",
    "/etc/group",
    "/etc/nsswitch.conf",
    "/etc/hosts",
    "/etc/localtime",
];

pub(crate) struct Copies {
    scratch: PathBuf,
    /// Where temporary and home folders go.
    private_root: PathBuf,
    workspaces: Mutex<HashMap<Workspace, (PrivateFolders, Arc<Mirror>)>>,
    /// The folder of extra programs and libraries for each base.
    extras: Mutex<HashMap<Option<PathBuf>, PathBuf>>,
}

/// The folders of the host that one process works in.
pub(crate) struct ProcessPaths {
    tree: PathBuf,
    tmp: PathBuf,
    home: PathBuf,
    io: PathBuf,
    extras: PathBuf,
    caches: Vec<PathBuf>,
}

impl Copies {
    pub fn new(scratch: &Path, private_root: &Path) -> Self {
        Self {
            scratch: scratch.to_owned(),
            private_root: private_root.to_owned(),
            workspaces: Mutex::default(),
            extras: Mutex::default(),
        }
    }

    pub fn workspace_folder(&self, workspace: Workspace) -> PathBuf {
        self.scratch.join(workspace.folder_name())
    }

    /// Makes the folders of a process that starts in `cwd`, unless its workspace has them already.
    pub fn prepare(
        &self,
        settings: &Settings,
        view: &View,
        cwd: &str,
    ) -> io::Result<(ProcessPaths, Arc<Mirror>)> {
        let folder = match view.workspace {
            Some(workspace) => self.workspace_folder(workspace),
            None => view.folder.path().to_owned(),
        };
        let extras = self.extras(settings, view.files.base.as_deref())?;
        let caches = view.cache_folders(&self.scratch)?;
        let paths_with = |private: &PrivateFolders| ProcessPaths {
            tree: folder.join("tree"),
            tmp: private.tmp.clone(),
            home: private.home.clone(),
            io: view.folder.path().join("io"),
            extras: extras.clone(),
            caches: caches.iter().map(|(_, folder)| folder.clone()).collect(),
        };
        let Some(workspace) = view.workspace else {
            let private = PrivateFolders::create_in(&self.private_root)?;
            let paths = paths_with(&private);
            view.folder.adopt(private);
            paths.link_caches(&caches)?;
            let mirror = paths.mirror_tree(settings, view, cwd)?;
            return Ok((paths, mirror));
        };
        // The lock is held throughout, so that no other process starts in half a copy.
        let mut workspaces = self.workspaces.lock().unwrap();
        if let Some((private, mirror)) = workspaces.get(&workspace) {
            let paths = paths_with(private);
            paths.link_caches(&caches)?;
            return Ok((paths, mirror.clone()));
        }
        let private = PrivateFolders::create_in(&self.private_root)?;
        let paths = paths_with(&private);
        paths.link_caches(&caches)?;
        let mirror = paths.mirror_tree(settings, view, cwd)?;
        workspaces.insert(workspace, (private, mirror.clone()));
        Ok((paths, mirror))
    }

    /// Whose files a process finds where. With no `allowed`, it can read all of the host's.
    pub fn roots(
        &self,
        settings: &Settings,
        view: &View,
        paths: &ProcessPaths,
        allowed: Option<&Allowed>,
    ) -> Roots {
        let mut roots = Roots::default();
        let mut add = |folder: &Path, shows| roots.add(folder.as_os_str().as_bytes(), shows);
        match allowed {
            Some(allowed) => {
                add("/".as_ref(), Shows::HostNames);
                for path in allowed.read.iter().map(HostPath::get) {
                    add(&path, Shows::host_files(&path));
                }
            }
            None => add("/".as_ref(), Shows::all_of(Place::Host)),
        }
        for folder in ["/proc", "/sys", "/dev"] {
            add(folder.as_ref(), Shows::Private);
        }
        for Mount { source, .. } in &settings.permissions.mounts {
            add(source, Shows::host_files(source));
        }
        add(&settings.store, Shows::Private);
        add(&self.private_root, Shows::Private);
        if let Some(base) = &view.files.base {
            add(&base.path, Shows::all_of(Place::Base));
        }
        add(&view.files.tree.path, Shows::all_of(Place::Tree));
        add(&paths.tree, Shows::all_of(Place::Tree));
        roots
    }

    /// A folder of links to the host's files, and to what the base has that this host lacks.
    fn extras(&self, settings: &Settings, base: Option<&Checkout>) -> io::Result<PathBuf> {
        let mut known = self.extras.lock().unwrap();
        let key = base.map(|base| base.path.clone());
        if let Some(folder) = known.get(&key) {
            return Ok(folder.clone());
        }
        let folder = self.scratch.join(format!("extras-{}", known.len()));
        let mut links: HashMap<String, PathBuf> = settings.host_files.iter().cloned().collect();
        if let Some(base) = base {
            for (name, path) in missing_from_host(base) {
                links.insert(name, base.locate(&path));
            }
        }
        fs::create_dir(&folder)?;
        for (name, path) in &links {
            symlink(path, folder.join(name))?;
        }
        known.insert(key, folder.clone());
        Ok(folder)
    }
}

impl ProcessPaths {
    fn link_caches(&self, caches: &[(&str, PathBuf)]) -> io::Result<()> {
        if caches.is_empty() {
            return Ok(());
        }
        // The processes of a workspace share this folder, and may have left links in it.
        let home = Dir::open_ambient_dir(&self.home, ambient_authority())?;
        for (name, folder) in caches {
            let is_provided = |path: &Path| {
                home.symlink_metadata(path)
                    .is_ok_and(|found| found.is_symlink())
            };
            if !Path::new(name).ancestors().any(is_provided) {
                home.create_dir_all(Path::new(".").join(name).parent().unwrap_or(".".as_ref()))?;
                home.symlink_contents(folder, name)?;
            }
        }
        Ok(())
    }

    fn mirror_tree(&self, settings: &Settings, view: &View, cwd: &str) -> io::Result<Arc<Mirror>> {
        let placeholders = self.placeholders(settings, view);
        let cwd = PathBuf::from(placeholders.expand(cwd));
        let near = cwd.strip_prefix(&self.tree).unwrap_or("".as_ref());
        Mirror::create(
            view.files.tree.clone(),
            &self.tree,
            near,
            &settings.aliases,
            placeholders,
        )
        .map(Arc::new)
    }

    pub fn placeholders(&self, settings: &Settings, view: &View) -> Placeholders {
        let mut replacements = Vec::new();
        // Aliases go first, and by way of a placeholder, since the store may itself lie under one.
        for alias in settings.aliases.iter().rev() {
            let inside = format!("{ROOT}/{}", alias.inside);
            replacements.push((
                alias.outside.clone(),
                inside.trim_end_matches('/').to_owned(),
            ));
        }
        let paths = [
            (ROOT, &*self.tree),
            (OUTPUT, view.output),
            (IO, &self.io),
            (DRIVER, &self.extras),
            (HOME, &self.home),
            (TMP, &self.tmp),
        ];
        for (placeholder, path) in paths {
            replacements.push((placeholder.to_owned(), path.to_string_lossy().into_owned()));
        }
        Placeholders(replacements)
    }

    /// What Landlock is to let the process touch. `port` is the supervisor's.
    pub fn allowed(&self, settings: &Settings, view: &View, port: Option<u16>) -> Allowed {
        let mut read = self.readable(settings, view);
        let mut write = self.writable(settings, view);
        for mount in &settings.permissions.mounts {
            if mount.writable {
                write.push((&mount.source).into());
            } else {
                read.push((&mount.source).into());
            }
        }
        Allowed {
            read,
            write,
            list: vec![(&"/dev").into()],
            tmp: Some((&self.tmp).into()),
            network: settings.permissions.network,
            port,
        }
    }

    fn readable(&self, settings: &Settings, view: &View) -> Vec<HostPath> {
        let mut system = host_files::userland();
        system.extend(SYSTEM.map(PathBuf::from));
        if settings.permissions.network {
            system.extend(host_files::NETWORK.map(PathBuf::from));
        }
        let mut list = Vec::new();
        for path in &system {
            allow(&mut list, path, &settings.permissions.private);
        }
        list.push((&view.files.tree.path).into());
        list.push((&self.extras).into());
        if let Some(base) = &view.files.base {
            list.push((&base.path).into());
        }
        for (_, path) in &settings.host_files {
            list.push(path.into());
        }
        list
    }

    fn writable(&self, settings: &Settings, view: &View) -> Vec<HostPath> {
        let own = [&*self.tree, &self.tmp, &self.home, &self.io, view.output];
        let mut list: Vec<HostPath> = own.iter().map(HostPath::from).collect();
        list.extend(self.caches.iter().map(HostPath::from));
        for path in host_files::DEVICES
            .into_iter()
            .chain(["/dev/ptmx", "/dev/shm"])
        {
            allow(&mut list, path.as_ref(), &settings.permissions.private);
        }
        // Landlock cannot hide a node, and a runtime that is refused one gives up on all.
        for node in view.devices.nodes.iter().chain(&view.devices.probed_nodes) {
            list.push((&under(&view.devices.root, node)).into());
        }
        list
    }
}

/// Adds `path` to `list`. If something private lies in it, adds the rest of its content instead.
fn allow(list: &mut Vec<HostPath>, path: &Path, private: &[PathBuf]) {
    let Ok(real) = path.canonicalize() else {
        return;
    };
    if !private.iter().any(|hidden| hidden.starts_with(&real)) {
        list.push((&real).into());
    } else if !private.contains(&real) {
        for child in host_files::children(real) {
            if !child.is_symlink() {
                allow(list, &child, private);
            }
        }
    }
}
