//! The supervisor's side of the namespace sandbox: what goes where.

use crate::copied::missing_from_host;
use std::collections::BTreeMap;
use std::{
    collections::{BTreeSet, HashSet},
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use cap_std::fs::Dir;
use rockrun_bundler::{Alias, ROOT};
use rockrun_registry::Tree;

use crate::{
    Checkout, DRIVER, Devices, HOME, HOST_NAME, HOST_ROOT, IO, OUTPUT, Permissions, Replacement,
    Settings, Stdio, TMP, USER_ID, USER_NAME, View, Workspace,
    forker::Forker,
    host_files,
    placeholders::Placeholders,
    protocol::{Confinement, HostPath, Mounts, Overlay, Request, Step},
    skeleton::{self, ListingOrder},
    under,
};

pub const TREE: &str = "/rockrun/tree";

/// The path that each placeholder stands for inside the namespaces.
const PATHS: [(&str, &str); 6] = [
    (ROOT, TREE),
    (OUTPUT, "/rockrun/output"),
    (IO, "/rockrun/io"),
    (DRIVER, "/rockrun/driver"),
    (HOME, "/home/rockrun"),
    (TMP, "/tmp"),
];

/// This port is above the range that the kernel hands out by itself.
pub(crate) const PORT: u16 = 61_717;

pub(crate) fn placeholders() -> Placeholders {
    Placeholders(
        PATHS
            .map(|(from, to)| (from.to_owned(), to.to_owned()))
            .into(),
    )
}

fn path_of(placeholder: &str) -> PathBuf {
    placeholders().expand(placeholder).into()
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
    listing_order: ListingOrder,
    skeletons: Mutex<Vec<Arc<Tree>>>,
    workspaces: Mutex<HashSet<Workspace>>,
}

impl Namespaces {
    pub fn new(forker: Arc<Forker>, scratch: &Path) -> io::Result<Self> {
        let memory_path = scratch.join("memory");
        fs::create_dir(&memory_path)?;
        let (_, mut handles) = forker.ask(&Request::Prepare((&memory_path).into()), &[], None)?;

        let memory = Dir::from(
            handles
                .pop()
                .ok_or_else(|| io::Error::other("the helper returned no namespaces"))?,
        );
        memory.create_dir("staging")?;
        memory.create_dir("empty")?;
        let has_attributes = rustix::fs::fsetxattr(
            &memory,
            "user.rockrun",
            b"",
            rustix::fs::XattrFlags::empty(),
        )
        .is_ok();
        let namespaces = Self {
            handles,
            forker,
            listing_order: skeleton::listing_order(&memory)?,
            memory,
            memory_path,
            disk: if has_attributes {
                None
            } else {
                Some(scratch.to_owned())
            },
            skeletons: Mutex::default(),
            workspaces: Mutex::default(),
        };
        namespaces.try_mounts(scratch)?;
        Ok(namespaces)
    }

    /// Tries each kind of mount, since some hosts grant namespaces and refuse only these.
    fn try_mounts(&self, scratch: &Path) -> io::Result<()> {
        let lower = [scratch.join("trial/lower"), self.memory_path.join("empty")];
        fs::create_dir_all(&lower[0])?;
        let overlay = self.overlay(&lower, &scratch.join("trial"), "root");
        let trial = Mounts {
            staging: (&self.staging()).into(),
            root: (&overlay.changes.get().join("merged")).into(),
            overlays: vec![overlay],
            steps: vec![
                ((&"/dev/pts").into(), Step::Terminals),
                bind_read_only("/sys", "/sys"),
            ],
            own_network: true,
            listen: None,
        };
        self.forker.ask(
            &Request::Start(Confinement::Namespaces(trial), None),
            &self.handles(),
            None,
        )?;
        Ok(())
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
            skeleton::build(&self.memory.open_dir(&name)?, tree, self.listing_order)?;
        }
        Ok(self.memory_path.join(name))
    }

    fn layers(&self, checkout: &Checkout) -> io::Result<[PathBuf; 2]> {
        Ok([checkout.path.clone(), self.skeleton(&checkout.tree)?])
    }

    /// An overlay for one process, whose own folder on disk is `folder`.
    fn overlay(&self, lower: &[PathBuf], folder: &Path, name: &str) -> Overlay {
        let changes = if self.disk.is_some() {
            folder.to_owned()
        } else {
            self.staging()
        }
        .join(name);
        Overlay {
            lower: lower.iter().map(HostPath::from).collect(),
            changes: (&changes).into(),
            on_disk: self.disk.is_some(),
        }
    }

    /// The folder of a workspace, which holds the mounted tree as `merged`, and `tmp`.
    fn workspace(&self, workspace: Workspace, tree: &Checkout) -> io::Result<PathBuf> {
        let name = workspace.folder_name();
        let changes = self.disk.as_ref().unwrap_or(&self.memory_path).join(&name);
        let mut mounted = self.workspaces.lock().unwrap();
        if !mounted.contains(&workspace) {
            let overlay = Overlay {
                changes: (&changes).into(),
                ..self.overlay(&self.layers(tree)?, &changes, "")
            };
            self.forker
                .ask(&Request::Share(overlay), &self.handles(), None)?;
            self.changes()?.create_dir(format!("{name}/tmp"))?;
            mounted.insert(workspace);
        }
        Ok(changes)
    }

    fn changes(&self) -> io::Result<Dir> {
        match &self.disk {
            Some(path) => Dir::open_ambient_dir(path, cap_std::ambient_authority()),
            None => self.memory.try_clone(),
        }
    }

    /// The files that a workspace's processes have written.
    pub fn shared_changes(&self, workspace: Workspace) -> io::Result<Dir> {
        self.changes()?
            .open_dir(format!("{}/upper", workspace.folder_name()))
    }

    /// Lays out the root file system of one process.
    pub fn mounts(&self, settings: &Settings, view: &View, stdio: &Stdio) -> io::Result<Mounts> {
        let mut overlays = Vec::new();
        let mut add_overlay = |checkout, name| -> io::Result<PathBuf> {
            let overlay = self.overlay(&self.layers(checkout)?, view.folder.path(), name);
            let merged = overlay.changes.get().join("merged");
            overlays.push(overlay);
            Ok(merged)
        };
        let (base, fallback) = if settings.host_userland {
            (None, view.files.base.as_ref())
        } else {
            (view.files.base.as_ref(), None)
        };
        let root = match base {
            Some(base) => add_overlay(base, "root")?,
            None => self.staging().join("root"),
        };
        let (tree, tmp) = match view.workspace {
            Some(workspace) => {
                let folder = self.workspace(workspace, &view.files.tree)?;
                (
                    folder.join("merged"),
                    bind_writable(folder.join("tmp"), "/tmp"),
                )
            }
            None => (
                add_overlay(&view.files.tree, "tree")?,
                at("/tmp", Step::Memory(0o1777)),
            ),
        };

        let mut steps = Vec::from(identity());
        steps.push(at(path_of(HOME), Step::Folder));
        steps.push(at("/var/tmp", Step::Folder));
        steps.push(at(path_of(DRIVER), Step::Folder));
        steps.push(tmp);
        if base.is_none() {
            steps.extend(host_userland(settings, "/".as_ref()));
        }
        if matches!(stdio, Stdio::Terminal) {
            steps.extend(host_userland(settings, HOST_ROOT.as_ref()));
        }
        steps.push(bind_writable(tree, TREE));
        steps.push(bind_writable(view.output, path_of(OUTPUT)));
        steps.push(bind_writable(view.folder.path().join("io"), path_of(IO)));
        let mut extras = BTreeMap::from_iter(
            fallback
                .into_iter()
                .flat_map(|base| missing_from_host(base)),
        );
        extras.retain(|_, path| path.exists());
        extras.extend(settings.host_files.iter().cloned());
        for (name, path) in &extras {
            steps.push(bind_read_only(path, path_of(DRIVER).join(name)));
        }
        steps.extend(dev(view));
        for alias in &settings.aliases {
            steps.push(at(
                &alias.outside,
                Step::Alias(format!("{TREE}/{}", alias.inside)),
            ));
        }
        steps.extend(sys(&view.devices));
        steps.extend(granted(&settings.permissions));
        Ok(Mounts {
            staging: (&self.staging()).into(),
            overlays,
            root: (&root).into(),
            steps,
            own_network: !settings.permissions.network,
            listen: None,
        })
    }
}

fn at(target: impl AsRef<Path>, step: Step) -> (HostPath, Step) {
    ((&target).into(), step)
}

fn bind_read_only(source: impl AsRef<Path>, target: impl AsRef<Path>) -> (HostPath, Step) {
    at(
        target,
        Step::Bind {
            source: (&source).into(),
            writable: false,
        },
    )
}

fn bind_writable(source: impl AsRef<Path>, target: impl AsRef<Path>) -> (HostPath, Step) {
    at(
        target,
        Step::Bind {
            source: (&source).into(),
            writable: true,
        },
    )
}

fn symlink(path: impl AsRef<Path>, to: impl AsRef<Path>) -> (HostPath, Step) {
    at(path, Step::Symlink((&to).into()))
}

/// The files that name users and hosts. They are written afresh, since the host's would tell who
/// its users are.
fn identity() -> [(HostPath, Step); 5] {
    let home = path_of(HOME);
    let passwd = format!(
        "root:x:0:0::/root:/bin/sh\n{USER_NAME}:x:{USER_ID}:{USER_ID}::{}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
        home.display()
    );
    [
        ("/etc/passwd", passwd),
        (
            "/etc/group",
            format!("root:x:0:\n{USER_NAME}:x:{USER_ID}:\nnogroup:x:65534:\n"),
        ),
        (
            "/etc/hosts",
            format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n"),
        ),
        ("/etc/hostname", format!("{HOST_NAME}\n")),
        (
            "/etc/nsswitch.conf",
            "passwd: files\ngroup: files\nhosts: files dns\n".into(),
        ),
    ]
    .map(|(path, text)| at(path, Step::File(text)))
}

/// Shows the host's userland under `root`, with the private folders in it covered.
fn host_userland(settings: &Settings, root: &Path) -> Vec<(HostPath, Step)> {
    let private = &settings.permissions.private;
    let mut steps = Vec::new();
    let mut paths = host_files::userland();
    while let Some(path) = paths.pop() {
        match path.read_link() {
            // A mount point cannot be made in a read-only folder, so its children are shown one by
            // one.
            Err(_)
                if path.is_dir()
                    && lacks_mount_point(&path, &settings.aliases)
                    && !private.contains(&path) =>
            {
                paths.extend(host_files::children(&path));
            }
            Ok(_) if !path.exists() => {}
            Ok(to) if path.parent() == Some("/".as_ref()) => {
                steps.push(symlink(under(root, &path), to))
            }
            _ => {
                steps.push(bind_read_only(&path, under(root, &path)));
                let real = path.canonicalize().unwrap_or_default();
                for hidden in private {
                    if let Ok(rest) = hidden.strip_prefix(&real) {
                        steps.push(at(under(root, path.join(rest)), Step::Memory(0o755)));
                    }
                }
            }
        }
    }
    steps
}

/// Whether an alias belongs in `folder`, at a path that the host does not have.
fn lacks_mount_point(folder: &Path, aliases: &[Alias]) -> bool {
    aliases.iter().any(|alias| {
        let mount_point = Path::new(&alias.outside);
        mount_point.starts_with(folder) && !mount_point.exists()
    })
}

/// A fresh `/dev`. A device is hidden by leaving its node out, since some runtimes, such as ROCm,
/// give up on all devices if one is merely forbidden.
fn dev(view: &View) -> Vec<(HostPath, Step)> {
    let mut steps = vec![
        at("/dev", Step::Memory(0o755)),
        at("/dev/shm", Step::Memory(0o1777)),
        at("/dev/pts", Step::Terminals),
    ];
    for node in host_files::DEVICES {
        if Path::new(node).exists() {
            steps.push(bind_read_only(node, node));
        }
    }
    let links = [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ];
    for (name, to) in links {
        steps.push(symlink(Path::new("/dev").join(name), to));
    }
    for node in BTreeSet::from_iter(&view.devices.nodes) {
        let source = under(&view.devices.root, node);
        steps.push(at(node, Step::Device((&source).into())));
    }
    for (path, to) in &view.devices.links {
        steps.push(symlink(path, to));
    }
    steps
}

/// The `/sys` that describes the devices, with some of its folders replaced.
fn sys(devices: &Devices) -> Vec<(HostPath, Step)> {
    // No mode makes a read fail with `EPERM`, but reading another process's timer slack does.
    const FORBIDDEN_FILE: &str = "/proc/1/timerslack_ns";

    let mut source = under(&devices.root, "/sys");
    if !source.is_dir() {
        source = "/sys".into();
    }
    let mut steps = vec![bind_read_only(source, "/sys")];
    for folder in &devices.sysfs {
        steps.push(at(&folder.path, Step::Memory(0o755)));
        for (path, replacement) in &folder.entries {
            let path = folder.path.join(path);
            steps.push(match replacement {
                Replacement::Folder => at(path, Step::Folder),
                Replacement::File(text) => at(path, Step::File(text.clone())),
                Replacement::ForbiddenFile => symlink(path, FORBIDDEN_FILE),
                Replacement::Host(source) => bind_read_only(source, path),
            });
        }
    }
    steps
}

/// Shows what the user has granted: the files that the network takes, and their own mounts.
fn granted(permissions: &Permissions) -> Vec<(HostPath, Step)> {
    let mut steps = Vec::new();
    if permissions.network {
        for path in host_files::NETWORK {
            if Path::new(path).exists() {
                steps.push(bind_read_only(path, path));
            }
        }
    }
    for mount in &permissions.mounts {
        steps.push(at(
            &mount.target,
            Step::Bind {
                source: (&mount.source).into(),
                writable: mount.writable,
            },
        ));
    }
    steps
}
