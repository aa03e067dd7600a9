//! Finds the strongest level that the host allows, and starts processes at it.

use crate::preload::{PlainName, preload, preload_everywhere};
use std::{collections::HashMap, sync::Mutex};
use std::{
    fmt, fs,
    io::{self, Read},
    net::{Ipv4Addr, TcpListener},
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use cap_std::{ambient_authority, fs::Dir};
use rockrun_bundler::{Alias, ROOT};
use rockrun_registry::Scratch;

use crate::{
    Child, Error, Files, Invocation, Level, Limit, PORT, Permissions, Place, ProcessFolder,
    Settings, Stdio, Workspace,
    copied::Copies,
    folder::open_untrusted,
    forker::Forker,
    namespaces::{self, Namespaces},
    network::{Lent, SpareNetworks},
    observe::{Roots, Shows},
    placeholders::Placeholders,
    protocol::{Confinement, Observation, Program, Request},
    provider::{Common, Provider, StandIns},
    short_paths::ShortRoot,
    sys,
};

/// The most that [`Sandbox::read_shared`] reads.
const MAX_SHARED_FILE: u64 = 16 << 20;

pub struct Sandbox {
    scratch: RemovedOnDrop,
    level: Level,
    refusal: Option<String>,
    obstacle_to_observing: Option<String>,
    /// By the paths of the tree and the base.
    common: Mutex<HashMap<(PathBuf, Option<PathBuf>), Common>>,
    limits: Vec<Limit>,
    settings: Settings,
    namespaces: Option<Namespaces>,
    spare_networks: SpareNetworks,
    copies: Copies,
    plain_name: Option<PlainName>,
    forker: Arc<Forker>,
    folders: AtomicU32,
}

/// What one process finds around it.
struct Surroundings {
    confinement: Confinement,
    placeholders: Placeholders,
    roots: Roots,
    stand_ins: StandIns,
}

struct RemovedOnDrop(Scratch);

impl RemovedOnDrop {
    fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for RemovedOnDrop {
    fn drop(&mut self) {
        // What this fails to remove, a later command will.
        let _ = rockrun_registry::remove_folder(self.path());
    }
}

/// Whether address randomisation can be turned off.
pub fn can_fix_addresses() -> bool {
    std::thread::spawn(sys::fix_addresses)
        .join()
        .is_ok_and(|result| result.is_ok())
}

impl Sandbox {
    /// Finds the level by trying all of it out: on some systems only a late step fails.
    pub fn new(scratch: Scratch, settings: Settings) -> Result<Self, Error> {
        let scratch = RemovedOnDrop(scratch);
        let limits = Limit::granted(&settings.limits);
        let forker = Arc::new(Forker::start().map_err(Error::NoHelper)?);

        let wanted = settings.permissions.level;
        let mut namespaces = None;
        let mut refusal = None;
        if matches!(wanted, None | Some(Level::Namespaces)) {
            match Namespaces::new(forker.clone(), scratch.path()) {
                Ok(made) => namespaces = Some(made),
                Err(why) if wanted.is_some() => return Err(Error::NamespacesRefused(why)),
                Err(why) => refusal = Some(why.to_string()),
            }
        }
        let level = if namespaces.is_some() {
            Level::Namespaces
        } else {
            wanted.unwrap_or(Level::Landlock)
        };
        if level == Level::Landlock && sys::landlock_version() == 0 {
            return Err(Error::NoLandlock { refusal });
        }
        let moved = settings
            .permissions
            .mounts
            .iter()
            .find(|mount| mount.source != mount.target);
        if let Some(mount) = moved
            && namespaces.is_none()
        {
            let what = format!("showing {} at another path", mount.source.display());
            return Err(Error::NeedsNamespaces { what, refusal });
        }
        let mut private_root = scratch.path().to_owned();
        let mut plain_name = None;
        if namespaces.is_none() {
            let mut link_parent = PathBuf::from("/tmp");
            if let Some(root) = ShortRoot::create() {
                private_root = root.path().to_owned();
                link_parent = root.path().to_owned();
                forker.remove_at_end(root).map_err(Error::NoHelper)?;
            }
            plain_name =
                PlainName::if_needed(scratch.path(), &link_parent).map_err(Error::NoHelper)?;
        }
        let copies = Copies::new(scratch.path(), &private_root);
        let obstacle_to_observing = match &namespaces {
            Some(namespaces) => namespaces.obstacle_to_observing.clone(),
            None => forker
                .ask(&Request::Start(Confinement::None, None), &[])
                .and_then(|(helper, _)| helper.obstacle_to_observing())
                .map_err(Error::NoHelper)?,
        };
        Ok(Self {
            obstacle_to_observing,
            common: Mutex::default(),
            scratch,
            level,
            refusal,
            limits,
            settings,
            namespaces,
            spare_networks: SpareNetworks::default(),
            copies,
            plain_name,
            forker,
            folders: AtomicU32::new(0),
        })
    }

    pub fn level(&self) -> Level {
        self.level
    }

    /// Whether a base only adds to the host's userland what that lacks.
    pub fn prefers_host_userland(&self) -> bool {
        self.level != Level::Namespaces || self.settings.host_userland
    }

    /// Why there are no namespaces, if they were tried.
    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    pub fn limits(&self) -> &[Limit] {
        &self.limits
    }

    pub fn host_files(&self) -> &[(String, PathBuf)] {
        &self.settings.host_files
    }

    /// The error for something that this level cannot give.
    pub fn needs_namespaces(&self, what: impl fmt::Display) -> Error {
        Error::NeedsNamespaces {
            what: what.to_string(),
            refusal: self.refusal.clone(),
        }
    }

    /// Whether processes that run at once can write in the same place, such as `/dev/shm`.
    pub fn has_shared_places(&self) -> bool {
        let Permissions {
            mounts, network, ..
        } = &self.settings.permissions;
        self.level != Level::Namespaces || *network || mounts.iter().any(|mount| mount.writable)
    }

    /// Why this host cannot see which files a process uses, if it cannot. A process must then be
    /// given checkouts that are supplied in full.
    pub fn obstacle_to_observing(&self) -> Option<&str> {
        self.obstacle_to_observing.as_deref()
    }

    pub fn new_folder(&self) -> io::Result<ProcessFolder> {
        let number = self.folders.fetch_add(1, Ordering::Relaxed);
        ProcessFolder::create(self.scratch.path().join(format!("{number:08}")))
    }

    /// Reads a file that a process of this workspace wrote.
    pub fn read_shared(&self, workspace: Workspace, path: &str) -> io::Result<Vec<u8>> {
        let inside = if let Ok(inside) = Path::new(path).strip_prefix(ROOT) {
            inside.to_owned()
        } else if let Some((_, inside)) = Alias::locate(&self.settings.aliases, path.as_ref()) {
            inside.to_string().into()
        } else {
            return Err(io::Error::other("it is not in the tree"));
        };
        let tree = match &self.namespaces {
            Some(namespaces) => namespaces.shared_changes(workspace)?,
            None => Dir::open_ambient_dir(
                self.copies.workspace_folder(workspace).join("tree"),
                ambient_authority(),
            )?,
        };
        let mut bytes = Vec::new();
        open_untrusted(&tree, &inside)?
            .take(MAX_SHARED_FILE)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn start<'a>(&self, invocation: Invocation<'a>, stdio: Stdio) -> io::Result<Child<'a>> {
        let view = &invocation.view;
        view.folder.write(invocation.files)?;
        fs::create_dir_all(view.output)?;
        let mut listener = None;
        let mut port = None;
        if invocation.connects && !self.has_own_network() {
            let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            port = Some(bound.local_addr()?.port());
            listener = Some(bound);
        }
        let Surroundings {
            confinement,
            mut placeholders,
            roots,
            stand_ins,
        } = match &self.namespaces {
            Some(namespaces) => self.in_namespaces(namespaces, &invocation, &stdio)?,
            None => self.on_the_host(&invocation, port)?,
        };
        let common = self.common_to(&view.files);
        placeholders
            .0
            .push((PORT.into(), port.unwrap_or(namespaces::PORT).to_string()));
        let mut program = self.program_of(&invocation, &placeholders, &stdio);
        if self.obstacle_to_observing.is_none() {
            let supplied = common.lock().unwrap().clone();
            program.observation = Some(Observation { roots, supplied });
        }
        let mut pin_file = None;
        if let Some(pins) = &invocation.pins {
            pin_file = preload(
                &mut program,
                pins,
                view.folder,
                &placeholders,
                self.plain_name.as_ref(),
            )?;
        }
        let terminal = io::stdin();
        let spare_network = self.spare_networks.lock().unwrap().pop();
        let mut descriptors = self
            .namespaces
            .as_ref()
            .map(Namespaces::handles)
            .unwrap_or_default();
        descriptors.extend(spare_network.as_ref().map(AsFd::as_fd));
        let output = match stdio {
            Stdio::Captured(output) => Some(output),
            Stdio::Terminal => {
                descriptors.push(terminal.as_fd());
                None
            }
        };
        let request = Request::Start(confinement, Some(Box::new(program)));
        let provider = Provider {
            supply: invocation.supply,
            files: invocation.view.files,
            stand_ins,
            common,
        };
        let (mut child, returned) = Child::ask(
            self.forker.fork(output)?,
            &request,
            &descriptors,
            Some(provider),
        )?;
        let mut returned = returned.into_iter();
        child.network = returned.next().map(|network| Lent {
            network,
            spares: self.spare_networks.clone(),
        });
        child.listener = listener.or(returned.next().map(TcpListener::from));
        child.pin_file = pin_file;
        Ok(child)
    }

    fn has_own_network(&self) -> bool {
        self.namespaces.is_some() && !self.settings.permissions.network
    }

    fn common_to(&self, files: &Files) -> Common {
        let key = (
            files.tree.path.clone(),
            files.base.as_ref().map(|base| base.path.clone()),
        );
        self.common.lock().unwrap().entry(key).or_default().clone()
    }

    fn in_namespaces(
        &self,
        namespaces: &Namespaces,
        invocation: &Invocation,
        stdio: &Stdio,
    ) -> io::Result<Surroundings> {
        let files = &invocation.view.files;
        let mut mounts =
            namespaces.mounts(&self.settings, &invocation.view, &*invocation.supply, stdio)?;
        if invocation.pins.is_some() {
            mounts.steps.extend(preload_everywhere());
        }
        if invocation.connects && self.has_own_network() {
            mounts.listen = Some(namespaces::PORT);
        }
        let mut roots = Roots::default();
        let mut skeletons = vec![namespaces.skeleton(&files.tree)?];
        if let Some(base) = &files.base
            && !self.settings.host_userland
        {
            skeletons.push(namespaces.skeleton(base)?);
            roots.add(b"/", Shows::all_of(Place::Base));
        }
        Ok(Surroundings {
            confinement: Confinement::Namespaces(mounts),
            placeholders: namespaces::placeholders(),
            stand_ins: StandIns::Skeletons(skeletons),
            roots,
        })
    }

    fn on_the_host(&self, invocation: &Invocation, port: Option<u16>) -> io::Result<Surroundings> {
        let view = &invocation.view;
        let (paths, mirror) = self.copies.prepare(&self.settings, view, invocation.cwd)?;
        if self.obstacle_to_observing.is_some() {
            mirror.fill(b"")?;
        }
        let allowed =
            (self.level == Level::Landlock).then(|| paths.allowed(&self.settings, view, port));
        Ok(Surroundings {
            roots: self
                .copies
                .roots(&self.settings, view, &paths, allowed.as_ref()),
            confinement: allowed.map_or(Confinement::None, Confinement::Landlock),
            placeholders: paths.placeholders(&self.settings, view),
            stand_ins: StandIns::Mirror(mirror),
        })
    }

    fn program_of(
        &self,
        invocation: &Invocation,
        placeholders: &Placeholders,
        stdio: &Stdio,
    ) -> Program {
        let expand_all =
            |texts: &[String]| texts.iter().map(|text| placeholders.expand(text)).collect();
        let variables = invocation.env.iter();
        Program {
            argv: expand_all(&invocation.argv),
            env: variables
                .map(|(name, value)| (name.clone(), placeholders.expand(value)))
                .collect(),
            cwd: placeholders.expand(invocation.cwd),
            required: expand_all(invocation.required),
            limits: self.limits.clone(),
            interactive: matches!(stdio, Stdio::Terminal),
            shares_tree: invocation.view.workspace.is_some(),
            pin_file: None,
            reports_crashes: false,
            observation: None,
        }
    }
}
