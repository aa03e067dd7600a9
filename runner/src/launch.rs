//! What a suite's processes are started with. Nothing is inherited: the environment is built from nothing.

use std::{collections::BTreeMap, io, os::fd::OwnedFd, path::Path};

use rockrun_bundler::{ARCH, Base, EnvChange, EnvOp, ROOT, Resource, Suite};
use rustix::fs::{CWD, FileType, Mode};

use crate::{
    Session,
    framework::{self, FIFO, Folder},
    host::{ALLOCATION_VARIABLES, Device},
    plan::Decision,
    record::{Action, Channel, Launch},
    resources::gpu_id_placeholder,
    sandbox::{Child, DRIVER, HOME, Invocation, Level, OUTPUT, PORT, TMP, USER_NAME, View},
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Where and with what one process runs.
pub(crate) struct Placement<'a> {
    pub suite: u32,
    pub workspace: Option<u32>,
    /// Positions among the host's devices.
    pub devices: &'a [usize],
    pub folder: &'a Folder,
    pub output: &'a Path,
}

/// How many GPUs a suite's processes want, unless a ruling says otherwise.
pub(crate) fn gpus_wanted(suite: &Suite, decision: &Decision, available: usize) -> u32 {
    let ruled =
        decision.actions().rev().find_map(|action| if let Action::Gpus(count) = action { Some(*count) } else { None });
    ruled.or(suite.gpus).unwrap_or(
        available.min(suite.schedule.resources.iter().filter(|group| group.iter().any(Resource::is_gpu)).count().max(1))
            as u32,
    )
}

impl Session<'_> {
    /// The launch for a suite, before any cases are chosen.
    pub(crate) fn launch(&self, suite: &Suite, decision: &Decision, seed: u64) -> Launch {
        let fixed = [
            ("HOME", HOME),
            ("LANG", "C.UTF-8"),
            ("LLVM_PROFILE_FILE", &format!("{OUTPUT}/coverage/%p-%m.profraw")),
            ("LOGNAME", USER_NAME),
            ("PATH", PATH),
            ("PWD", &suite.cwd),
            ("ROCKRUN_OUTPUT", OUTPUT),
            ("ROCKRUN_ROOT", ROOT),
            ("ROCKRUN_SEED", &seed.to_string()),
            ("SHELL", "/bin/sh"),
            ("TEST_TMPDIR", &format!("{TMP}/")),
            ("TMPDIR", TMP),
            ("TZ", "UTC"),
            ("USER", USER_NAME),
        ];
        let mut env: BTreeMap<String, String> = fixed.map(|(name, value)| (name.into(), value.into())).into();
        if let Base::Image { env: own, .. } = &self.bundle.base {
            env.extend(own.iter().cloned());
        }
        let list = |name: &str, value: String, first: bool| {
            let separator = ":".into();
            EnvChange {
                name: name.into(),
                op: if first { EnvOp::Prepend { value, separator } } else { EnvOp::Append { value, separator } },
            }
        };
        list("PATH", format!("{ROOT}/bin"), true).apply(&mut env);
        suite.env.iter().for_each(|change| change.apply(&mut env));
        for action in decision.actions() {
            if let Action::Env { name, value } = action {
                env.insert(name.clone(), value.clone());
            }
        }
        // What the user gives of an allocation has already chosen the GPUs, and would mean others in here.
        let is_given = |name: &&String| !ALLOCATION_VARIABLES.contains(&name.as_str());
        env.extend(
            self.variables
                .recorded
                .iter()
                .filter(|(name, _)| is_given(name))
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        let libraries = suite.library_path.iter().map(|folder| format!("{ROOT}/{folder}")).chain([DRIVER.into()]);
        libraries.for_each(|folder| list("LD_LIBRARY_PATH", folder, false).apply(&mut env));
        list("PATH", DRIVER.into(), false).apply(&mut env);

        let passed = self.variables.passed.keys().filter(is_given).cloned().collect();
        let mut launch = Launch {
            argv: suite.command.iter().map(|word| word.replace(ARCH, &self.arch)).collect(),
            env,
            passed,
            cwd: suite.cwd.clone(),
            files: Vec::new(),
            channel: Channel::None,
        };
        framework::of(suite).prepare(&mut launch, seed);
        launch
    }

    /// Tells a process which GPUs are its own, in the terms of its sandbox.
    fn assign_gpus(&self, env: &mut BTreeMap<String, String>, devices: &[usize]) {
        let gets_ids = env.values().any(|value| value.contains(&gpu_id_placeholder(0)));
        let ids = if self.sandbox.level == Level::Namespaces {
            (0..devices.len()).map(|at| at.to_string()).collect()
        } else {
            // Every GPU is in sight, so the runtimes' own variables must do the choosing.
            let limit = self.host.limit_to(devices, gets_ids);
            env.retain(|name, _| !ALLOCATION_VARIABLES.contains(&name.as_str()));
            env.extend(limit.variables.into_iter().map(|(name, value)| (name.to_owned(), value)));
            limit.ids
        };
        if gets_ids {
            for value in env.values_mut() {
                for (at, id) in ids.iter().enumerate() {
                    *value = value.replace(&gpu_id_placeholder(at), id);
                }
            }
        }
    }

    /// Starts a process in its sandbox. With no `output`, it takes over the terminal.
    pub(crate) fn start(&self, launch: &Launch, placement: &Placement, output: Option<OwnedFd>) -> io::Result<Child> {
        let io = cap_std::fs::Dir::open_ambient_dir(placement.folder.0.join("io"), cap_std::ambient_authority())?;
        for (name, content) in &launch.files {
            io.write(name, content)?;
            rustix::fs::futimens(io.open(name)?, &rockrun_registry::fixed_times())?;
            if content.starts_with(b"#!") {
                io.set_permissions(name, cap_std::fs::PermissionsExt::from_mode(0o755))?;
            }
        }
        std::fs::create_dir_all(placement.output)?;
        let devices: Vec<&Device> = placement.devices.iter().map(|&at| &self.host.devices[at]).collect();
        let mut env = launch.env.clone();
        for (name, value) in launch.passed.iter().filter_map(|name| Some((name, self.variables.get(name)?))) {
            // The user's folders come first in a search path, and rockrun's own are still needed.
            let own = env.get(name).filter(|_| ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH"].contains(&name.as_str()));
            env.insert(name.clone(), own.map_or_else(|| value.clone(), |own| format!("{value}:{own}")));
        }
        for (name, value) in devices.iter().flat_map(|device| device.defaults()) {
            env.entry((*name).into()).or_insert_with(|| (*value).into());
        }
        self.assign_gpus(&mut env, placement.devices);
        let connects = launch.channel == Channel::Socket && self.sandbox.allows_connections();
        let argv: Vec<String> = launch.argv.iter().filter(|word| connects || !word.contains(PORT)).cloned().collect();
        let (tree, base) = self.files_of(placement.suite);
        let Placement { workspace, folder, output: kept, .. } = *placement;
        let view =
            View { tree, base, workspace, devices, folder: &folder.0, output: kept, debugging: output.is_none() };
        self.sandbox.start(
            &view,
            Invocation {
                argv: &argv,
                env: env.into_iter().collect(),
                cwd: &launch.cwd,
                connects,
                required: &self.bundle.suites[placement.suite as usize].judge.required_files,
            },
            output,
        )
    }
}

impl Folder {
    /// Makes the FIFO that a framework reports through. Being open for writing too, it never reads as closed.
    pub(crate) fn fifo(&self) -> io::Result<std::fs::File> {
        let path = self.0.join("io").join(FIFO);
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        let flags = rustix::fs::OFlags::RDWR | rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::CLOEXEC;
        Ok(rustix::fs::open(&path, flags, Mode::empty())?.into())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // What this fails to remove goes with the session.
        let _ = rockrun_registry::remove_folder(&self.0);
    }
}
