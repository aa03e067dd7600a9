//! What a suite's processes are started with. Nothing is inherited: the environment is built from
//! nothing.
//!
//! A [`Launch`] holds for any host, and is stored. An [`Invocation`] adds this host's GPUs, folders
//! and secrets.

use crate::pins::{keys_of_suite, pins_for};
use std::{collections::BTreeMap, path::Path};

use rockrun_bundler::{ARCH, Base, EnvChange, EnvOp, Environment, ROOT, Suite, SuiteId};
use rockrun_framework as framework;
use rockrun_host::{DeviceId, is_allocation_variable};
use rockrun_record::{Action, Channel, Decision, Launch};
use rockrun_sandbox::{
    DRIVER, HOME, Invocation, Level, OUTPUT, ProcessFolder, TMP, USER_NAME, View, Workspace,
};

use crate::{
    Result, Variables, resources::gpu_id_placeholder, supply::SuiteSupply, testbed::Testbed,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SEARCH_PATHS: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH"];

type Env = BTreeMap<String, String>;

/// Where and with what one process runs.
pub(crate) struct Placement<'a> {
    pub suite: SuiteId,
    pub workspace: Option<Workspace>,
    pub devices: &'a [DeviceId],
    pub folder: &'a ProcessFolder,
    pub output: &'a Path,
}

/// The launch for a suite, before any cases are chosen.
pub(crate) fn launch_of(testbed: &Testbed, id: SuiteId, decision: &Decision, seed: u64) -> Launch {
    let suite = testbed.suite(id);
    let mut env = fixed_variables(suite, seed);
    if let Base::Image { env: of_image, .. } = &testbed.bundle().base {
        env.extend(of_image.iter().cloned());
    }
    let packed = testbed.bundle().environment.clone().unwrap_or_default();
    env.extend(packed.variables);
    let folders = [&[format!("{ROOT}/bin")], &packed.search_path[..]].concat();
    change(
        &mut env,
        "PATH",
        EnvOp::Prepend {
            value: folders.join(":"),
            separator: ":".into(),
        },
    );
    for of_suite in &suite.env {
        of_suite.apply(&mut env);
    }
    for action in decision.actions() {
        if let Action::Env { name, value } = action {
            env.insert(name.clone(), value.clone());
        }
    }
    // What the user gives of an allocation has already chosen the GPUs, and would mean others in
    // the sandbox.
    let Variables { recorded, passed } = &testbed.setup.variables;
    env.extend(
        recorded
            .clone()
            .into_iter()
            .filter(|(name, _)| !is_allocation_variable(name)),
    );
    for folder in &suite.library_path {
        append_path(&mut env, "LD_LIBRARY_PATH", format!("{ROOT}/{folder}"));
    }
    for folder in &packed.library_path {
        append_path(&mut env, "LD_LIBRARY_PATH", folder.clone());
    }
    append_path(&mut env, "LD_LIBRARY_PATH", DRIVER.into());
    append_path(&mut env, "PATH", DRIVER.into());

    let mut launch = Launch {
        argv: suite
            .command
            .iter()
            .map(|word| word.replace(ARCH, &testbed.target))
            .collect(),
        env,
        passed: passed
            .keys()
            .filter(|name| !is_allocation_variable(name))
            .cloned()
            .collect(),
        cwd: suite.cwd.clone(),
        keys: Some(keys_of_suite(suite, seed)),
        ..Launch::default()
    };
    framework::of(suite).prepare(&mut launch, seed);
    launch
}

/// Keeps the processes that run at once from each starting a thread for every core. The others
/// follow `OMP_NUM_THREADS`, so if that is given they stay unset.
pub(crate) fn limit_threads(launch: &mut Launch, threads: u32) {
    const VARIABLES: [&str; 4] = [
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "NUMEXPR_NUM_THREADS",
    ];
    let is_given = |launch: &Launch, name: &str| {
        launch.env.contains_key(name) || launch.passed.iter().any(|passed| passed == name)
    };
    if is_given(launch, VARIABLES[0]) {
        return;
    }
    for name in VARIABLES {
        if !is_given(launch, name) {
            launch.env.insert(name.into(), threads.to_string());
        }
    }
}

fn fixed_variables(suite: &Suite, seed: u64) -> Env {
    let fixed = [
        ("HOME", HOME),
        ("LANG", "C.UTF-8"),
        (
            "LLVM_PROFILE_FILE",
            &format!("{OUTPUT}/coverage/%p-%m.profraw"),
        ),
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
    fixed
        .map(|(name, value)| (name.into(), value.into()))
        .into()
}

fn change(env: &mut Env, name: &str, op: EnvOp) {
    EnvChange {
        name: name.into(),
        op,
    }
    .apply(env);
}

fn append_path(env: &mut Env, name: &str, folder: String) {
    change(
        env,
        name,
        EnvOp::Append {
            value: folder,
            separator: ":".into(),
        },
    );
}

pub(crate) fn invocation_of<'a>(
    testbed: &'a Testbed,
    launch: &'a Launch,
    placement: Placement<'a>,
) -> Result<Invocation<'a>> {
    let is_interrupted = || testbed.setup.is_interrupted();
    testbed
        .host
        .wait_for_driver(placement.devices, &is_interrupted);

    let mut env = launch.env.clone();
    add_passed_variables(&mut env, &launch.passed, &testbed.setup.variables);
    assign_gpus(&mut env, testbed, placement.devices);
    if testbed.sandbox.prefers_host_userland()
        && let Some(packed) = &testbed.bundle().environment
    {
        name_packed_folders(&mut env, packed);
    }

    let supply = SuiteSupply::new(testbed, placement.suite)?;
    Ok(Invocation {
        argv: launch.argv.clone(),
        env,
        cwd: &launch.cwd,
        files: &launch.files,
        required: &testbed.suite(placement.suite).judge.required_files,
        connects: launch.channel == Channel::Socket,
        pins: launch
            .keys
            .map(|keys| pins_for(testbed.suite(placement.suite), keys)),
        view: View {
            files: supply.files.clone(),
            workspace: placement.workspace,
            caches: &testbed.suite(placement.suite).caches,
            devices: testbed.host.nodes_of(placement.devices),
            folder: placement.folder,
            output: placement.output,
        },
        supply: Box::new(supply),
    })
}

/// The host's loader and its Python do not know the folders that those of the packing machine did.
fn name_packed_folders(env: &mut Env, packed: &Environment) {
    for folder in &packed.linked_folders {
        append_path(env, "LD_LIBRARY_PATH", folder.clone());
    }
    for folder in &packed.module_folders {
        append_path(env, "PYTHONPATH", folder.clone());
    }
}

fn add_passed_variables(env: &mut Env, names: &[String], variables: &Variables) {
    for name in names {
        let Some(given) = variables.get(name) else {
            continue;
        };
        let value = match env.get(name) {
            // The user's folders come first in a search path, and rockrun's own are still needed.
            Some(own) if SEARCH_PATHS.contains(&name.as_str()) => format!("{given}:{own}"),
            _ => given.clone(),
        };
        env.insert(name.clone(), value);
    }
}

/// Tells a process which GPUs are its own, in the terms of its sandbox.
fn assign_gpus(env: &mut Env, testbed: &Testbed, devices: &[DeviceId]) {
    for &device in devices {
        for &(name, value) in testbed.host.devices[device].defaults() {
            env.entry(name.into()).or_insert_with(|| value.into());
        }
    }
    let gets_ids = env
        .values()
        .any(|value| value.contains(&gpu_id_placeholder(0)));
    let ids = if testbed.sandbox.level() == Level::Namespaces {
        (0..devices.len())
            .map(|number| number.to_string())
            .collect()
    } else {
        // Every GPU is in sight, so the runtimes' own variables must do the choosing.
        let limit = testbed.host.limit_to(devices, gets_ids);
        env.retain(|name, _| !is_allocation_variable(name));
        env.extend(
            limit
                .variables
                .into_iter()
                .map(|(name, value)| (name.to_owned(), value)),
        );
        limit.ids
    };
    if gets_ids {
        for value in env.values_mut() {
            for (position, id) in ids.iter().enumerate() {
                *value = value.replace(&gpu_id_placeholder(position), id);
            }
        }
    }
}
