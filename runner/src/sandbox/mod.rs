//! Confines test processes. `docs/sandbox.md` says what each level guarantees.

mod access;
mod child;
mod copied;
mod forker;
mod guard;
mod helper;
mod host_files;
mod landlock;
mod limits;
mod mounts;
mod namespaces;
mod protocol;
mod skeleton;
mod stored;
mod sys;

use std::{
    fmt, io,
    net::{Ipv4Addr, TcpListener},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
};

use rockrun_bundler::{Alias, ROOT};
use rockrun_registry::{IoResultExt, Tree};

pub use self::{
    access::{Access, Mount},
    forker::{HELPER_ARGUMENT, helper_main},
    stored::{Ending, Level, Limit},
};
pub(crate) use self::{
    child::{Child, signal_number},
    namespaces::TREE,
};
use self::{
    forker::Forker,
    namespaces::Namespaces,
    protocol::{Allowed, Confinement, Program, Request},
};
use crate::{Error, Result, host::Device};

const USER_ID: u32 = 1000;
pub(crate) const USER_NAME: &str = "rockrun";
const HOST_NAME: &str = "rockrun";

/// In a launch, these stand for what only the sandbox knows. [`ROOT`] is another.
pub(crate) const OUTPUT: &str = "${ROCKRUN_OUTPUT}";
pub(crate) const IO: &str = "${ROCKRUN_IO}";
pub(crate) const HOME: &str = "${ROCKRUN_TEST_HOME}";
pub(crate) const TMP: &str = "${ROCKRUN_TMP}";
pub(crate) const DRIVER: &str = "${ROCKRUN_DRIVER}";
pub(crate) const PORT: &str = "${ROCKRUN_PORT}";

/// Where a debugging session finds the host's own programs and libraries.
pub(crate) const HOST_ROOT: &str = "/rockrun/host";

pub const NAMESPACE_FIX: &str = "on Ubuntu, allow user namespaces with `sysctl kernel.apparmor_restrict_unprivileged_userns=0` or an \
    AppArmor profile; in Docker, pass `--security-opt` with `seccomp=unconfined`, `apparmor=unconfined` and `systempaths=unconfined`";

/// A verified tree on disk.
pub(crate) struct Checkout {
    pub tree: Arc<Tree>,
    pub path: PathBuf,
}

/// What one process sees.
pub(crate) struct View<'a> {
    pub tree: &'a Checkout,
    /// `None`: the host's userland.
    pub base: Option<&'a Checkout>,
    /// Processes with the same number share their changes to the tree, and `/tmp`.
    pub workspace: Option<u32>,
    pub devices: Vec<&'a Device>,
    /// A private folder on disk that holds `io`.
    pub folder: &'a Path,
    pub output: &'a Path,
    /// The host's userland is visible too, for a debugger's sake.
    pub debugging: bool,
}

/// A command line, with its placeholders.
pub(crate) struct Invocation<'a> {
    pub argv: &'a [String],
    pub env: Vec<(String, String)>,
    pub cwd: &'a str,
    /// It will connect to [`PORT`].
    pub connects: bool,
    /// Files without which it is not to start.
    pub required: &'a [String],
}

/// What the placeholders stand for.
pub(crate) struct Places(Vec<(String, String)>);

pub(crate) struct Sandbox {
    pub level: Level,
    /// Why there are no namespaces, if they were tried.
    pub refusal: Option<String>,
    pub limits: Vec<Limit>,
    pub aliases: Vec<Alias>,
    /// Files of the host that tests may load and run, by name.
    pub driver: Vec<(String, PathBuf)>,
    /// The folder that holds the `dev` and `sys` in which GPUs were found.
    pub device_root: PathBuf,
    /// The nodes that a GPU runtime insists on opening.
    pub probed_nodes: Vec<PathBuf>,
    access: Access,
    scratch: PathBuf,
    namespaces: Option<Namespaces>,
    copies: copied::Copies,
    forker: Arc<Forker>,
}

pub(crate) fn can_fix_addresses() -> bool {
    std::thread::spawn(sys::fix_addresses).join().is_ok_and(|result| result.is_ok())
}

impl Sandbox {
    /// Finds the level by trying all of it out: on some systems only a late step fails.
    pub fn new(access: Access, scratch: &Path, recorded_limits: &[Limit]) -> Result<Self> {
        let mut sandbox = Self {
            level: Level::None,
            refusal: None,
            limits: Limit::granted(recorded_limits),
            aliases: Vec::new(),
            driver: Vec::new(),
            device_root: "/".into(),
            probed_nodes: Vec::new(),
            access,
            scratch: scratch.to_owned(),
            namespaces: None,
            copies: Default::default(),
            forker: Arc::new(Forker::start().doing(|| "start the sandbox's helper")?),
        };
        let wanted = sandbox.access.level;
        if wanted.is_none_or(|level| level == Level::Namespaces) {
            match Namespaces::new(sandbox.forker.clone(), scratch) {
                Ok(namespaces) => {
                    return Ok(Self { level: Level::Namespaces, namespaces: Some(namespaces), ..sandbox });
                }
                Err(why) if wanted.is_some() => {
                    return Err(Error::cannot_run(format!("namespaces are refused: {why}")).hint(NAMESPACE_FIX));
                }
                Err(why) => sandbox.refusal = Some(why.to_string()),
            }
        }
        if wanted != Some(Level::None) {
            if sys::landlock_version() == 0 {
                let refusal =
                    sandbox.refusal.map(|why| format!(", and namespaces are refused ({why})")).unwrap_or_default();
                let message = format!("tests cannot be confined: this kernel has no Landlock{refusal}");
                return Err(Error::cannot_run(message).hint(format!("{NAMESPACE_FIX}; or pass --no-sandbox")));
            }
            sandbox.level = Level::Landlock;
        }
        match sandbox.access.mounts.iter().find(|mount| mount.source != mount.target) {
            Some(mount) => Err(sandbox.needs_namespaces(format!("showing {} at another path", mount.source.display()))),
            None => Ok(sandbox),
        }
    }

    pub fn needs_namespaces(&self, what: impl fmt::Display) -> Error {
        let refusal = self.refusal.as_ref().map(|why| format!(", which this host refuses ({why})")).unwrap_or_default();
        Error::cannot_run(format!("{what} needs the namespace sandbox{refusal}")).hint(NAMESPACE_FIX)
    }

    /// Whether a test can connect back to the supervisor.
    pub fn allows_connections(&self) -> bool {
        self.level != Level::Landlock || self.access.network || sys::landlock_version() >= landlock::PORTS
    }

    /// Does what can be done once for all processes that use `tree`, while it is still being verified.
    pub fn anticipate(&self, tree: &Arc<Tree>) -> io::Result<()> {
        self.namespaces.as_ref().map_or(Ok(()), |namespaces| namespaces.skeleton(tree).map(drop))
    }

    /// Reads a file that a process of this workspace wrote.
    pub fn read_shared(&self, workspace: u32, path: &str) -> io::Result<Vec<u8>> {
        let aliased = || Some(Alias::locate(&self.aliases, path.as_ref())?.1.to_string().into());
        let inside = Path::new(path).strip_prefix(ROOT).ok().map(Path::to_owned).or_else(aliased);
        let tree = match &self.namespaces {
            Some(namespaces) => namespaces.shared_changes(workspace)?,
            None => cap_std::fs::Dir::open_ambient_dir(
                self.shared_copy(workspace).join("tree"),
                cap_std::ambient_authority(),
            )?,
        };
        let mut bytes = Vec::new();
        let file = open_untrusted(&tree, &inside.ok_or_else(|| io::Error::other("it is not in the tree"))?)?;
        io::Read::read_to_end(&mut io::Read::take(file, 16 << 20), &mut bytes).map(|_| bytes)
    }

    /// With no `output`, the process takes over the terminal.
    pub fn start(&self, view: &View, invocation: Invocation, output: Option<OwnedFd>) -> io::Result<Child> {
        let own_network = self.namespaces.is_some() && !self.access.network;
        let listener =
            (invocation.connects && !own_network).then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).transpose()?;
        let port = listener.as_ref().map(TcpListener::local_addr).transpose()?.map(|address| address.port());
        let (confinement, mut places) = match &self.namespaces {
            Some(namespaces) => {
                let listen = (invocation.connects && own_network).then_some(namespaces::PORT);
                (Confinement::Namespaces(self.mounts(namespaces, view, listen)?), namespaces::places())
            }
            None => {
                let (allowed, places) = self.copy(view, &invocation)?;
                let allowed = Allowed { port, ..allowed };
                (if self.level == Level::Landlock { Confinement::Landlock(allowed) } else { Confinement::None }, places)
            }
        };
        places.0.push((PORT.into(), port.unwrap_or(namespaces::PORT).to_string()));
        let env: Vec<_> = invocation.env.into_iter().map(|(name, value)| (name, places.expand(&value))).collect();

        let argv = invocation.argv.iter().map(|word| places.expand(word)).collect();
        let program = Program {
            argv,
            env,
            cwd: places.expand(invocation.cwd),
            required: invocation.required.iter().map(|path| places.expand(path)).collect(),
            limits: self.limits.clone(),
            interactive: output.is_none(),
        };
        let terminal = io::stdin();
        let mut descriptors = self.namespaces.as_ref().map(Namespaces::handles).unwrap_or_default();
        descriptors.extend(output.is_none().then(|| terminal.as_fd()));
        let (mut child, mut returned) =
            self.forker.ask(&Request::Start(confinement, Some(program)), &descriptors, output)?;
        child.listener = listener.or(returned.pop().map(TcpListener::from));
        Ok(child)
    }
}

/// Opens a file in a folder that a test could write: no link leads out of it, and a FIFO does not block.
pub(crate) fn open_untrusted(folder: &cap_std::fs::Dir, path: &Path) -> io::Result<std::fs::File> {
    use cap_std::fs::OpenOptionsExt;
    Ok(folder.open_with(path, cap_std::fs::OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK))?.into_std())
}

impl Places {
    fn expand(&self, text: &str) -> String {
        let replace = |text: String, (from, to): &(String, String)| {
            if text.contains(from) { rockrun_bundler::replace_path(&text, from, to) } else { text }
        };
        self.0.iter().fold(text.to_owned(), replace)
    }
}
