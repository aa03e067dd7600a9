//! The supervisor's side of the namespace sandbox: what goes where.

use std::{
    collections::HashSet,
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use cap_std::fs::Dir;
use rockrun_bundler::ROOT;
use rockrun_registry::Tree;

use super::{
    Checkout, DRIVER, HOME, HOST_NAME, HOST_ROOT, IO, OUTPUT, Sandbox, TMP, USER_ID, USER_NAME, View, host_files,
    protocol::{Confinement, HostPath, Mounts, Overlay, Request, Step},
    skeleton,
};
use crate::{Stdio, forker::Forker, placeholders::Placeholders, under};

pub const TREE: &str = "/rockrun/tree";
const PLACES: [(&str, &str); 6] = [
    (ROOT, TREE),
    (OUTPUT, "/rockrun/output"),
    (IO, "/rockrun/io"),
    (DRIVER, "/rockrun/driver"),
    (HOME, "/home/rockrun"),
    (TMP, "/tmp"),
];

/// Above the range that the kernel hands out by itself.
pub(crate) const PORT: u16 = 61_717;

pub(crate) fn places() -> Placeholders {
    Placeholders(PLACES.map(|(from, to)| (from.to_owned(), to.to_owned())).into())
}

fn place(placeholder: &str) -> PathBuf {
    places().expand(placeholder).into()
}

/// The user and mount namespaces that a run's processes start from, kept alive by these handles.
pub(crate) struct Namespaces {
    handles: Vec<OwnedFd>,
    forker: Arc<Forker>,
    /// A tmpfs, which only the namespaces have at `memory_path`.
    memory: Dir,
    memory_path: PathBuf,
    /// Where changes to trees go if a tmpfs will not do: an overlay needs extended attributes,
    /// which tmpfs has had since Linux 6.6.
    disk: Option<PathBuf>,
    newest_first: bool,
    skeletons: Mutex<Vec<Arc<Tree>>>,
    workspaces: Mutex<HashSet<u32>>,
}

impl Namespaces {
    pub fn new(forker: Arc<Forker>, scratch: &Path) -> io::Result<Self> {
        let memory_path = scratch.join("memory");
        fs::create_dir(&memory_path)?;
        let (_, mut handles) = forker.ask(&Request::Prepare((&memory_path).into()), &[], None)?;

        let memory = Dir::from(handles.pop().ok_or_else(|| io::Error::other("the helper returned no namespaces"))?);
        ["staging", "empty"].iter().try_for_each(|name| memory.create_dir(name))?;
        let has_attributes =
            rustix::fs::fsetxattr(&memory, "user.rockrun", b"", rustix::fs::XattrFlags::empty()).is_ok();
        let namespaces = Self {
            handles,
            forker,
            newest_first: skeleton::lists_newest_first(&memory)?,
            memory,
            memory_path,
            disk: (!has_attributes).then(|| scratch.to_owned()),
            skeletons: Mutex::default(),
            workspaces: Mutex::default(),
        };
        let lower = [scratch.join("trial/lower"), namespaces.memory_path.join("empty")];
        fs::create_dir_all(&lower[0])?;
        let overlay = namespaces.overlay(&lower, &scratch.join("trial"), "root");
        let trial = Mounts {
            staging: (&namespaces.staging()).into(),
            root: (&overlay.changes.get().join("merged")).into(),
            overlays: vec![overlay],
            steps: vec![((&"/dev/pts").into(), Step::Terminals), bind("/sys", "/sys", false)],
            own_network: true,
            listen: None,
        };
        namespaces.forker.ask(&Request::Start(Confinement::Namespaces(trial), None), &namespaces.handles(), None)?;

        Ok(namespaces)
    }

    pub fn handles(&self) -> Vec<BorrowedFd<'_>> {
        self.handles.iter().map(AsFd::as_fd).collect()
    }

    fn staging(&self) -> PathBuf {
        self.memory_path.join("staging")
    }

    pub fn skeleton(&self, tree: &Arc<Tree>) -> io::Result<PathBuf> {
        let mut built = self.skeletons.lock().unwrap();
        let known = built.iter().position(|known| Arc::ptr_eq(known, tree));
        let name = format!("skeleton-{}", known.unwrap_or(built.len()));
        if known.is_none() {
            self.memory.create_dir(&name)?;
            built.push(tree.clone());
            skeleton::build(&self.memory.open_dir(&name)?, tree, self.newest_first)?;
        }
        Ok(self.memory_path.join(name))
    }

    fn layers(&self, checkout: &Checkout) -> io::Result<[PathBuf; 2]> {
        Ok([checkout.path.clone(), self.skeleton(&checkout.tree)?])
    }

    /// An overlay for one process, whose own folder on disk is `folder`.
    fn overlay(&self, lower: &[PathBuf], folder: &Path, name: &str) -> Overlay {
        let changes = if self.disk.is_some() { folder.to_owned() } else { self.staging() }.join(name);
        Overlay {
            lower: lower.iter().map(HostPath::from).collect(),
            changes: (&changes).into(),
            on_disk: self.disk.is_some(),
        }
    }

    /// The folder of a workspace, which holds the mounted tree as `merged`, and `tmp`.
    fn workspace(&self, number: u32, tree: &Checkout) -> io::Result<PathBuf> {
        let name = format!("shared-{number}");
        let changes = self.disk.as_ref().unwrap_or(&self.memory_path).join(&name);
        let mut mounted = self.workspaces.lock().unwrap();
        if !mounted.contains(&number) {
            let overlay = Overlay { changes: (&changes).into(), ..self.overlay(&self.layers(tree)?, &changes, "") };
            self.forker.ask(&Request::Share(overlay), &self.handles(), None)?;
            self.changes()?.create_dir(format!("{name}/tmp"))?;
            mounted.insert(number);
        }
        Ok(changes)
    }

    fn changes(&self) -> io::Result<Dir> {
        self.disk
            .as_ref()
            .map_or_else(|| self.memory.try_clone(), |path| Dir::open_ambient_dir(path, cap_std::ambient_authority()))
    }

    /// The files that a workspace's processes have written.
    pub fn shared_changes(&self, number: u32) -> io::Result<Dir> {
        self.changes()?.open_dir(format!("shared-{number}/upper"))
    }
}

fn at(target: impl AsRef<Path>, step: Step) -> (HostPath, Step) {
    ((&target).into(), step)
}

fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>, writable: bool) -> (HostPath, Step) {
    at(target, Step::Bind { source: (&source).into(), writable })
}

fn symlink(path: impl AsRef<Path>, to: impl AsRef<Path>) -> (HostPath, Step) {
    at(path, Step::Symlink((&to).into()))
}

/// Written afresh, since the host's would tell who its users are.
fn identity() -> [(HostPath, Step); 5] {
    let home = place(HOME);
    let passwd = format!(
        "root:x:0:0::/root:/bin/sh\n{USER_NAME}:x:{USER_ID}:{USER_ID}::{}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
        home.display()
    );
    [
        ("/etc/passwd", passwd),
        ("/etc/group", format!("root:x:0:\n{USER_NAME}:x:{USER_ID}:\nnogroup:x:65534:\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n")),
        ("/etc/hostname", format!("{HOST_NAME}\n")),
        ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
    ]
    .map(|(path, text)| at(path, Step::File(text)))
}

impl Sandbox {
    /// Shows the host's userland under `root`, with the private folders in it covered.
    fn host_userland(&self, root: &Path) -> Vec<(HostPath, Step)> {
        let mut steps = Vec::new();
        let mut paths = host_files::userland();
        while let Some(path) = paths.pop() {
            // A read-only folder cannot be given a place for an alias, so is shown by its parts.
            let blocks = |alias: &rockrun_bundler::Alias| {
                Path::new(&alias.outside).starts_with(&path) && !Path::new(&alias.outside).exists()
            };
            match path.read_link() {
                Err(_)
                    if path.is_dir()
                        && self.aliases.iter().any(blocks)
                        && !self.permissions.private.contains(&path) =>
                {
                    paths.extend(host_files::children(&path))
                }
                Ok(_) if !path.exists() => {}
                Ok(to) if path.parent() == Some("/".as_ref()) => steps.push(symlink(under(root, &path), to)),
                _ => {
                    steps.push(bind(&path, under(root, &path), false));
                    let real = path.canonicalize().unwrap_or_default();
                    let inside = self.permissions.private.iter().filter_map(|private| private.strip_prefix(&real).ok());
                    steps.extend(inside.map(|rest| at(under(root, path.join(rest)), Step::Memory(0o755))));
                }
            }
        }
        steps
    }

    /// A fresh `/dev`. A GPU is hidden by leaving its node out: ROCm gives up on all GPUs if one is merely forbidden.
    fn dev(&self, view: &View) -> Vec<(HostPath, Step)> {
        let mut steps = vec![
            at("/dev", Step::Memory(0o755)),
            at("/dev/shm", Step::Memory(0o1777)),
            at("/dev/pts", Step::Terminals),
        ];
        steps.extend(
            host_files::DEVICES.iter().filter(|node| Path::new(node).exists()).map(|node| bind(node, node, false)),
        );
        let links =
            [("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")];
        steps.extend(links.map(|(name, to)| symlink(Path::new("/dev").join(name), to)));
        let nodes: std::collections::BTreeSet<_> = view.devices.nodes.iter().collect();
        steps.extend(nodes.into_iter().map(|node| bind(under(&view.devices.root, node), node, true)));
        steps.extend(view.devices.links.iter().map(|(path, to)| symlink(path, to)));
        steps
    }

    pub(crate) fn mounts(
        &self,
        namespaces: &Namespaces,
        view: &View,
        stdio: &Stdio,
        listen: Option<u16>,
    ) -> io::Result<Mounts> {
        let (mut overlays, mut steps) = (Vec::new(), Vec::new());
        let mut overlay = |checkout, name| {
            overlays.push(namespaces.overlay(&namespaces.layers(checkout)?, view.folder.path(), name));
            io::Result::Ok(overlays[overlays.len() - 1].changes.get().join("merged"))
        };
        let root =
            view.files.base.as_deref().map_or(Ok(namespaces.staging().join("root")), |base| overlay(base, "root"))?;
        let (tree, tmp) = match view.workspace {
            Some(number) => namespaces
                .workspace(number.0, &view.files.tree)
                .map(|folder| (folder.join("merged"), bind(folder.join("tmp"), "/tmp", true)))?,
            None => (overlay(&view.files.tree, "tree")?, at("/tmp", Step::Memory(0o1777))),
        };
        steps.extend(identity());
        steps.extend([
            at(place(HOME), Step::Folder),
            at("/var/tmp", Step::Folder),
            at(place(DRIVER), Step::Folder),
            tmp,
        ]);
        if view.files.base.is_none() {
            steps.extend(self.host_userland("/".as_ref()));
        }
        if matches!(stdio, Stdio::Terminal) {
            steps.extend(self.host_userland(HOST_ROOT.as_ref()));
        }
        steps.extend([
            bind(tree, TREE, true),
            bind(view.output, place(OUTPUT), true),
            bind(view.folder.path().join("io"), place(IO), true),
        ]);
        steps.extend(self.driver.iter().map(|(name, path)| bind(path, place(DRIVER).join(name), false)));
        steps.extend(self.dev(view));
        steps.extend(
            self.aliases.iter().map(|alias| at(&alias.outside, Step::Alias(format!("{TREE}/{}", alias.inside)))),
        );
        steps.push(bind("/sys", "/sys", false));
        let network = host_files::NETWORK.iter().filter(|path| self.permissions.network && Path::new(path).exists());
        steps.extend(network.map(|path| bind(path, path, false)));
        steps.extend(self.permissions.mounts.iter().map(|mount| bind(&mount.source, &mount.target, mount.writable)));
        Ok(Mounts {
            staging: (&namespaces.staging()).into(),
            overlays,
            root: (&root).into(),
            steps,
            own_network: !self.permissions.network,
            listen,
        })
    }
}
