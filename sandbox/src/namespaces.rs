//! The supervisor's side of the namespace sandbox: what goes where.

use std::{
    collections::{BTreeSet, HashSet},
    ffi::OsStr,
    fs, io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use cap_std::fs::Dir;
use rockrun_bundler::{Alias, ROOT, userland::system::DRIVER_FOLDER};
use rockrun_registry::Checkout;

use crate::{
    DRIVER, Devices, HOME, HOST_NAME, HOST_ROOT, IO, OUTPUT, Permissions, Place, Replacement,
    Settings, Stdio, Supply, TMP, USER_ID, USER_NAME, Usage, View, Workspace,
    extras::missing_from_host,
    forker::Forker,
    host_files,
    observe::{Shows, trial},
    placeholders::Placeholders,
    protocol::{Confinement, HostPath, Mounts, Overlay, Request, Step},
    skeleton::{self, ListingOrder, Skeleton},
    under,
};

pub const TREE: &str = "/rockrun/tree";

/// Where a base lies that only adds to the host's userland.
const BASE: &str = "/rockrun/base";

/// The path that each placeholder stands for inside the namespaces.
const PATHS: [(&str, &str); 6] = [
    (ROOT, TREE),
    (OUTPUT, "/rockrun/output"),
    (IO, "/rockrun/io"),
    (DRIVER, DRIVER_FOLDER),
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
    scratch: PathBuf,
    /// Where changes to trees go if a tmpfs will not do: an overlay needs extended attributes,
    /// which tmpfs has had since Linux 6.6.
    disk: Option<PathBuf>,
    listing_order: ListingOrder,
    skeletons: Mutex<Vec<Arc<Skeleton>>>,
    workspaces: Mutex<HashSet<Workspace>>,
    pub obstacle_to_observing: Option<String>,
}

impl Namespaces {
    pub fn new(forker: Arc<Forker>, scratch: &Path) -> io::Result<Self> {
        let memory_path = scratch.join("memory");
        fs::create_dir(&memory_path)?;
        let (_, mut handles) = forker.ask(&Request::Prepare((&memory_path).into()), &[])?;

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
        let mut namespaces = Self {
            handles,
            forker,
            listing_order: skeleton::listing_order(&memory)?,
            memory,
            memory_path,
            scratch: scratch.to_owned(),
            disk: if has_attributes {
                None
            } else {
                Some(scratch.to_owned())
            },
            skeletons: Mutex::default(),
            workspaces: Mutex::default(),
            obstacle_to_observing: None,
        };
        namespaces.obstacle_to_observing = namespaces.try_mounts(scratch)?;
        Ok(namespaces)
    }

    /// Tries each kind of mount, since some hosts grant namespaces and refuse only these.
    /// Returns why programs cannot be observed, if that is so.
    fn try_mounts(&self, scratch: &Path) -> io::Result<Option<String>> {
        let lower = [scratch.join("trial/lower"), self.memory_path.join("empty")];
        trial::prepare_lower_layer(&lower[0])?;
        let overlay = self.overlay(&lower, &scratch.join("trial"), "root");
        let trial = Mounts {
            staging: (&self.staging()).into(),
            root: (&overlay.changes.get().join("merged")).into(),
            overlays: vec![overlay],
            steps: vec![
                ((&"/dev/pts").into(), Step::Terminals),
                bind_kernels("/sys", "/sys"),
                bind_own(&lower[0], trial::LOWER),
            ],
            own_network: true,
            listen: None,
        };
        let request = Request::Start(Confinement::Namespaces(trial), None);
        self.forker
            .ask(&request, &self.handles())?
            .0
            .obstacle_to_observing()
    }

    pub fn handles(&self) -> Vec<BorrowedFd<'_>> {
        self.handles.iter().map(AsFd::as_fd).collect()
    }

    fn staging(&self) -> PathBuf {
        self.memory_path.join("staging")
    }

    pub fn skeleton(&self, checkout: &Arc<Checkout>) -> io::Result<Arc<Skeleton>> {
        let mut built = self.skeletons.lock().unwrap();
        if let Some(known) = built
            .iter()
            .find(|known| Arc::ptr_eq(&known.checkout, checkout))
        {
            return Ok(known.clone());
        }
        let name = format!("skeleton-{}", built.len());
        self.memory.create_dir(&name)?;
        let root = self.memory.open_dir(&name)?;
        let skeleton = Skeleton::new(
            checkout.clone(),
            self.memory_path.join(name),
            root,
            self.listing_order,
        );
        if self.obstacle_to_observing.is_some() {
            skeleton.lay_out_under(b"")?;
        } else {
            skeleton.lay_out(b"")?;
        }
        let skeleton = Arc::new(skeleton);
        built.push(skeleton.clone());
        Ok(skeleton)
    }

    fn layers(&self, checkout: &Arc<Checkout>) -> io::Result<[PathBuf; 2]> {
        Ok([checkout.path.clone(), self.skeleton(checkout)?.path.clone()])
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
    fn workspace(&self, workspace: Workspace, tree: &Arc<Checkout>) -> io::Result<PathBuf> {
        let name = workspace.folder_name();
        let changes = self.disk.as_ref().unwrap_or(&self.memory_path).join(&name);
        let mut mounted = self.workspaces.lock().unwrap();
        if !mounted.contains(&workspace) {
            let overlay = Overlay {
                changes: (&changes).into(),
                ..self.overlay(&self.layers(tree)?, &changes, "")
            };
            self.forker.ask(&Request::Share(overlay), &self.handles())?;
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
    pub fn mounts(
        &self,
        settings: &Settings,
        view: &View,
        supply: &dyn Supply,
        stdio: &Stdio,
    ) -> io::Result<Mounts> {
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
                (folder.join("merged"), bind_own(folder.join("tmp"), "/tmp"))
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
        } else if !view.devices.nodes.is_empty() {
            steps.extend(
                settings
                    .host_manifests
                    .iter()
                    .map(|path| bind_read_only(path, path)),
            );
        }
        for (name, folder) in view.cache_folders(&self.scratch)? {
            steps.push(bind_own(folder, path_of(HOME).join(name)));
        }
        if matches!(stdio, Stdio::Terminal) {
            steps.extend(host_userland(settings, HOST_ROOT.as_ref()));
        }
        steps.push(bind(tree, TREE, true, Some(Shows::all_of(Place::Tree))));
        steps.push(bind_own(view.output, path_of(OUTPUT)));
        steps.push(bind_own(view.folder.path().join("io"), path_of(IO)));
        if let Some(base) = fallback {
            supply
                .supply(base, b"", Usage::Lookup)
                .map_err(io::Error::other)?;
            steps.extend(extras_from(base));
        }
        for (name, path) in &settings.host_files {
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

fn bind(
    source: impl AsRef<Path>,
    target: impl AsRef<Path>,
    writable: bool,
    shows: Option<Shows>,
) -> (HostPath, Step) {
    at(
        target,
        Step::Bind {
            source: (&source).into(),
            writable,
            shows,
        },
    )
}

/// Shows files of the host.
fn bind_read_only(source: impl AsRef<Path>, target: impl AsRef<Path>) -> (HostPath, Step) {
    bind(source, target, false, None)
}

/// Shows a device, or a part of `/sys`.
fn bind_kernels(source: impl AsRef<Path>, target: impl AsRef<Path>) -> (HostPath, Step) {
    bind(source, target, false, Some(Shows::Private))
}

/// Shows a folder that is the process's own to write in.
fn bind_own(source: impl AsRef<Path>, target: impl AsRef<Path>) -> (HostPath, Step) {
    bind(source, target, true, Some(Shows::Private))
}

fn extras_from(base: &Checkout) -> Vec<(HostPath, Step)> {
    let mut steps = vec![bind(
        &base.path,
        BASE,
        false,
        Some(Shows::all_of(Place::Base)),
    )];
    for (name, path) in missing_from_host(base) {
        steps.push(symlink(
            path_of(DRIVER).join(name),
            Path::new(BASE).join(OsStr::from_bytes(&path)),
        ));
    }
    steps
}

fn symlink(path: impl AsRef<Path>, to: impl AsRef<Path>) -> (HostPath, Step) {
    at(path, Step::Symlink((&to).into()))
}

/// The files that name users and hosts.
pub const IDENTITY_FILES: [&str; 5] = [
    "/etc/passwd",
    "/etc/group",
    "/etc/hosts",
    "/etc/hostname",
    "/etc/nsswitch.conf",
];

/// Writes those afresh, since the host's would tell who its users are.
fn identity() -> [(HostPath, Step); 5] {
    let home = path_of(HOME);
    let passwd = format!(
        "root:x:0:0::/root:/bin/sh\n{USER_NAME}:x:{USER_ID}:{USER_ID}::{}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
        home.display()
    );
    let [passwd_path, group, hosts, hostname, nsswitch] = IDENTITY_FILES;
    [
        (passwd_path, passwd),
        (
            group,
            format!("root:x:0:\n{USER_NAME}:x:{USER_ID}:\nnogroup:x:65534:\n"),
        ),
        (
            hosts,
            format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n"),
        ),
        (hostname, format!("{HOST_NAME}\n")),
        (
            nsswitch,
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
            steps.push(bind_kernels(node, node));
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
    let mut steps = vec![bind_kernels(source, "/sys")];
    for folder in &devices.sysfs {
        steps.push(at(&folder.path, Step::Memory(0o755)));
        for (path, replacement) in &folder.entries {
            let path = folder.path.join(path);
            steps.push(match replacement {
                Replacement::Folder => at(path, Step::Folder),
                Replacement::File(text) => at(path, Step::File(text.clone())),
                Replacement::ForbiddenFile => symlink(path, FORBIDDEN_FILE),
                Replacement::Host(source) => bind_kernels(source, path),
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
        steps.push(bind(&mount.source, &mount.target, mount.writable, None));
    }
    steps
}
