//! The helper's side of the namespace sandbox.

use std::os::unix::ffi::OsStrExt;
use std::{
    ffi::CString,
    fmt::Display,
    fs::{self, File},
    io,
    net::{Ipv4Addr, TcpListener},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
};

use rockrun_registry::fixed_times;
use rustix::{
    fs::{AtFlags, CWD},
    mount::{MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space},
};

use crate::{
    HOST_NAME, USER_ID, network,
    observe::{Action, Observer, Shows},
    protocol::{Mounts, Overlay, Step},
    sys,
};

/// Parts of `/proc` that the machine's root could write to even with no capability.
const PROC_READ_ONLY: [&str; 7] = ["sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "driver"];

fn step<T>(action: impl Display, result: Result<T, impl Into<io::Error>>) -> io::Result<T> {
    result.map_err(|cause| io::Error::other(format!("cannot {action}: {}", cause.into())))
}

fn mount(kind: &str, target: &Path, flags: MountFlags, options: &str) -> io::Result<()> {
    let options = CString::new(options)?;
    step(
        format_args!("mount {kind}"),
        rustix::mount::mount(kind, target, kind, flags | MountFlags::NOSUID, &*options),
    )
}

fn mount_memory(target: &Path, mode: u32) -> io::Result<()> {
    mount(
        "tmpfs",
        target,
        MountFlags::NODEV,
        &format!("mode={mode:o},nr_inodes=0"),
    )
}

/// Makes the namespaces that every process of a run starts from. Returns them, and the tmpfs at
/// `path`.
pub(crate) fn prepare(path: &Path) -> io::Result<[File; 3]> {
    let user = rustix::process::geteuid().as_raw();
    let group = rustix::process::getegid().as_raw();
    step(
        "create a user namespace",
        sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS),
    )?;
    // The supplementary groups stay in force, and with them access to device nodes.
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("{USER_ID} {user} 1")),
        ("gid_map", format!("{USER_ID} {group} 1")),
    ];
    for (name, line) in maps {
        step(
            "map the user",
            fs::write(format!("/proc/self/{name}"), line),
        )?;
    }
    step(
        "change mounts",
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        ),
    )?;
    mount_memory(path, 0o700)?;
    Ok([
        File::open("/proc/self/ns/user")?,
        File::open("/proc/self/ns/mnt")?,
        File::open(path)?,
    ])
}

pub(crate) fn join(namespaces: &[OwnedFd]) -> io::Result<()> {
    for (handle, kind) in namespaces
        .iter()
        .zip([LinkNameSpaceType::User, LinkNameSpaceType::Mount])
    {
        step(
            "join the run's namespaces",
            move_into_link_name_space(handle.as_fd(), Some(kind)),
        )?;
    }
    Ok(())
}

/// Returns the network, if the process is to have its own.
pub(crate) fn separate(
    layout: &Mounts,
    spare_network: Option<OwnedFd>,
) -> io::Result<Option<OwnedFd>> {
    let flags =
        UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    step("create namespaces", sys::unshare(flags))?;
    if !layout.own_network {
        return Ok(None);
    }
    step("create a network", network::enter(spare_network)).map(Some)
}

pub(crate) fn mount_overlay(overlay: &Overlay) -> io::Result<()> {
    let [upper, work, merged] =
        ["upper", "work", "merged"].map(|name| overlay.changes.get().join(name));
    for folder in [&upper, &work, &merged] {
        fs::create_dir_all(folder)?;
    }
    rustix::fs::utimensat(CWD, &upper, &fixed_times(), AtFlags::empty())?;
    // Going by descriptor keeps commas and colons in paths out of the options.
    let paths = [upper, work]
        .into_iter()
        .chain(overlay.lower.iter().map(|path| path.get()));
    let folders = paths.map(File::open).collect::<io::Result<Vec<_>>>()?;
    let names: Vec<String> = folders
        .iter()
        .map(|folder| format!("/proc/self/fd/{}", folder.as_raw_fd()))
        .collect();
    let volatile = if overlay.on_disk { ",volatile" } else { "" };
    let options = format!(
        "userxattr,upperdir={},workdir={},lowerdir={}{volatile}",
        names[0],
        names[1],
        names[2..].join(":")
    );
    mount(
        "overlay",
        &merged,
        MountFlags::NODEV | MountFlags::NOATIME,
        &options,
    )
}

/// Clones the mounts at `source`, to be attached elsewhere.
fn detach(source: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    step(
        format_args!("bind {}", source.display()),
        rustix::mount::open_tree(CWD, source, flags),
    )
}

fn detach_read_only(source: &Path) -> io::Result<OwnedFd> {
    let mount = detach(source)?;
    step("make a mount read-only", sys::make_read_only(mount.as_fd()))?;
    Ok(mount)
}

/// A device that has gone is for the process to miss, as at the other levels. Failing here would end
/// the whole run.
fn detach_device(source: &Path) -> io::Result<Option<OwnedFd>> {
    match detach(source) {
        Ok(mount) => Ok(Some(mount)),
        Err(_) if !source.exists() => Ok(None),
        Err(error) => Err(error),
    }
}

fn attach(mount: &OwnedFd, target: &Path) -> io::Result<()> {
    if rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(mount)?.st_mode).is_dir() {
        fs::create_dir_all(target)?;
    } else if !target.exists() {
        File::create(target)?;
    }
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(rustix::mount::move_mount(mount, "", CWD, target, flags)?)
}

/// Builds the root and moves into it. The host's folders are picked up first and put down only once
/// the host is out of reach, so no symlink in a bundle can steer a step outside.
pub(crate) fn enter(
    layout: &Mounts,
    mut observer: Option<&mut Observer>,
) -> io::Result<Option<TcpListener>> {
    let staging = layout.staging.get();
    let root = layout.root.get();
    mount_memory(&staging, 0o755)?;
    for overlay in &layout.overlays {
        mount_overlay(overlay)?;
    }
    if !root.exists() {
        fs::create_dir(&root)?;
        mount_memory(&root, 0o755)?;
    }
    let proc = detached_proc(&staging)?;
    let mut sources = Vec::new();
    for (_, action) in &layout.steps {
        sources.push(match action {
            Step::Bind {
                source,
                writable: true,
                ..
            } => Some(detach(&source.get())?),
            Step::Bind {
                source,
                writable: false,
                ..
            } => Some(detach_read_only(&source.get())?),
            Step::Device(source) => detach_device(&source.get())?,
            _ => None,
        });
    }

    let shown: Vec<Option<Shows>> = layout
        .steps
        .iter()
        .map(|(_, action)| shown_by(action))
        .collect();
    std::env::set_current_dir(&root)?;
    step("change the root", rustix::process::pivot_root(".", "."))?;
    step(
        "drop the old root",
        rustix::mount::unmount(".", UnmountFlags::DETACH),
    )?;
    std::env::set_current_dir("/")?;
    for (((target, action), source), shows) in layout.steps.iter().zip(sources).zip(shown) {
        let target = target.get();
        let performed = match &mut observer {
            Some(observer) => perform_observed(observer, &target, action, source, shows),
            None => perform(&target, action, source),
        };
        step(format_args!("set up {}", target.display()), performed)?;
    }
    // `/proc` comes last, since its magic links lead wherever this process has a descriptor.
    attach(&proc, "/proc".as_ref())?;
    if let Some(observer) = observer {
        observer.cover("/proc".as_ref(), Shows::Private)?;
    }

    rustix::system::sethostname(HOST_NAME.as_bytes())?;
    layout
        .listen
        .map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)))
        .transpose()
}

/// A fresh `/proc`, with its dangerous parts read-only.
fn detached_proc(staging: &Path) -> io::Result<OwnedFd> {
    let proc = staging.join("proc");
    fs::create_dir(&proc)?;
    mount("proc", &proc, MountFlags::NODEV | MountFlags::NOEXEC, "")?;
    for name in PROC_READ_ONLY {
        let path = proc.join(name);
        if path.exists() {
            attach(&detach_read_only(&path)?, &path)?;
        }
    }
    detach(&proc)
}

/// What a step's mount shows, as far as that can be known while the host is in reach.
fn shown_by(action: &Step) -> Option<Shows> {
    match action {
        Step::Bind {
            shows: Some(shows), ..
        } => Some(shows.clone()),
        Step::Bind { source, .. } => Some(Shows::host_files(&source.get())),
        Step::Memory(_) => Some(Shows::Private),
        _ => None,
    }
}

/// Has the paths of a step supplied first, and tells the observer what it mounts.
fn perform_observed(
    observer: &mut Observer,
    target: &Path,
    action: &Step,
    source: Option<OwnedFd>,
    mut shows: Option<Shows>,
) -> io::Result<()> {
    let brings_files = matches!(action, Step::Alias(_)) || matches!(shows, Some(Shows::Files(..)));
    if !brings_files && observer.shows(target.as_os_str().as_bytes()) == Shows::Private {
        return perform(target, action, source);
    }
    let reads_target = matches!(action, Step::Append(_));
    observer.reach(
        target,
        if reads_target {
            Action::Read
        } else {
            Action::Look
        },
    )?;
    if let Step::Alias(folder) = action {
        let reached = observer.reach(folder.as_ref(), Action::ReadLink)?;
        if !Path::new(folder).is_symlink() {
            shows = Some(observer.shows(&reached));
        }
    }
    perform(target, action, source)?;
    match shows {
        Some(shows) => observer.cover(target, shows),
        None => Ok(()),
    }
}

fn perform(target: &Path, action: &Step, source: Option<OwnedFd>) -> io::Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    match action {
        Step::Bind { .. } => attach(&source.expect("every bind has its source"), target),
        Step::Device(_) => source.map_or(Ok(()), |node| attach(&node, target)),
        Step::Alias(path) => match fs::read_link(path) {
            // The host's userland may have the link already.
            Ok(_) if target.symlink_metadata().is_ok() => Ok(()),
            Ok(to) => std::os::unix::fs::symlink(to, target),
            Err(_) => attach(&detach(path.as_ref())?, target),
        },
        Step::Memory(mode) => {
            fs::create_dir_all(target)?;
            mount_memory(target, *mode)
        }
        Step::Terminals => {
            fs::create_dir_all(target)?;
            mount(
                "devpts",
                target,
                MountFlags::NOEXEC,
                "ptmxmode=0666,mode=620",
            )
        }
        Step::Folder => fs::create_dir_all(target),
        Step::Symlink(to) => std::os::unix::fs::symlink(to.get(), target),
        Step::Append(more) => {
            let text = fs::read_to_string(target).unwrap_or_default() + more;
            perform(target, &Step::File(text), None)
        }
        Step::File(text) => {
            // An image may have a dangling link there.
            let _ = fs::remove_file(target);
            fs::write(target, text)?;
            Ok(rustix::fs::utimensat(
                CWD,
                target,
                &fixed_times(),
                AtFlags::empty(),
            )?)
        }
    }
}
