//! The helper: it confines one program, and starts it.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    process::ExitCode,
};

use rockrun_pins::PinFile;
use rustix::process::{DumpableBehavior, WaitOptions, getpid};

use crate::{
    calls::Calls,
    guard::Guard,
    landlock,
    loopback::Loopback,
    mounts,
    observe::{Action, Observer, trial},
    program::{self, Confining},
    protocol::{Confinement, Observation, Program, Reply, Request, receive, send},
    randomness::Randomness,
    supervision::Supervision,
    sys,
};

/// Answers the one request that comes on `socket`.
pub(crate) fn help(socket: &UnixStream) -> ExitCode {
    let Err(why) = serve(socket) else {
        return ExitCode::SUCCESS;
    };
    // If nobody is listening, nobody needs to know.
    let _ = send(socket, &Reply::Failed(why.to_string()), &[]);
    ExitCode::FAILURE
}

fn serve(socket: &UnixStream) -> io::Result<()> {
    let own_id = std::process::id();
    let children = sys::watch_children()?;
    let (request, mut descriptors) = receive(socket)?;
    rustix::process::umask(0o022.into());
    let (confinement, mut program) = match request {
        Request::Prepare(path) => {
            let handles = mounts::prepare(&path.get())?;
            return send(
                socket,
                &Reply::Ready(own_id),
                &handles.each_ref().map(AsFd::as_fd),
            );
        }
        Request::Share(overlay) => {
            mounts::join(&descriptors)?;
            mounts::mount_overlay(&overlay)?;
            return send(socket, &Reply::Ready(own_id), &[]);
        }
        Request::Start(confinement, program) => (confinement, program),
        Request::Interrupt(_) | Request::Stop | Request::Supplied(_) => return Ok(()),
    };
    let mut observer = match program
        .as_mut()
        .and_then(|program| program.observation.take())
    {
        Some(Observation { roots, supplied }) => Some(Observer::new(socket, roots, supplied)?),
        None => None,
    };
    let is_interactive = program.as_ref().is_some_and(|program| program.interactive);
    let terminal = if is_interactive {
        descriptors.pop()
    } else {
        None
    };
    if terminal.is_none() {
        rustix::process::setsid()?;
    }
    let mut for_supervisor = Vec::new();
    if let Confinement::Namespaces(layout) = &confinement {
        mounts::join(&descriptors)?;
        // It follows the two namespaces, which are closed here so that the program never has them.
        let spare_network = descriptors.drain(..).nth(2);
        for_supervisor.extend(mounts::separate(layout, spare_network)?);
        // The child is process 1, whose end takes every other process with it.
        if let Some(init) = sys::fork()? {
            rustix::process::waitpid(Some(init), WaitOptions::empty())?;
            return Ok(());
        }
        for_supervisor.extend(mounts::enter(layout, observer.as_mut())?.map(OwnedFd::from));
        if terminal.is_none() {
            rustix::process::setsid()?;
        }
    }
    rustix::process::set_child_subreaper(Some(getpid()))?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let allowed = if let Confinement::Landlock(allowed) = &confinement {
        Some(allowed)
    } else {
        None
    };
    let restriction = allowed.map(landlock::Restriction::new).transpose()?;
    send(
        socket,
        &Reply::Ready(own_id),
        &Vec::from_iter(for_supervisor.iter().map(AsFd::as_fd)),
    )?;
    drop(for_supervisor);
    let Some(program) = program else {
        return send(
            socket,
            &Reply::Tried(obstacle_to_observing(&confinement)),
            &[],
        );
    };
    if let Some(observer) = &mut observer {
        if !program.shares_tree {
            observer.start_remembering_folders();
        }
        for path in [&program.cwd].into_iter().chain(&program.required) {
            observer.reach(&Path::new(&program.cwd).join(path), Action::Look)?;
        }
    }
    let calls = Calls {
        observer,
        ..calls_to_answer(&program, &confinement)?
    };
    let (from_child, to_helper) = UnixStream::pair()?;
    let confining = Confining {
        needs_listener: restriction.is_some() || calls.observer.is_some(),
        restriction,
        filter: calls.filter()?,
        to_helper,
    };
    match program::start(&program, terminal, confining) {
        Ok(started) => {
            // A child that fails sooner sends nothing.
            let listener = receive::<()>(&from_child)
                .ok()
                .and_then(|(_, mut sent)| sent.pop());
            Supervision::new(started, socket, calls.listening_on(listener)).run(&children)
        }
        Err(failure) => send(socket, &Reply::Ended(failure.into_ending()?), &[]),
    }
}

fn obstacle_to_observing(confinement: &Confinement) -> Option<String> {
    if let Confinement::Namespaces(_) = confinement
        && let Err(why) = trial::overlay_shows_changes()
    {
        return Some(why.to_string());
    }
    let why = trial::can_listen().err()?;
    Some(format!("system calls cannot be watched: {why}"))
}

fn calls_to_answer(program: &Program, confinement: &Confinement) -> io::Result<Calls> {
    let mut calls = Calls {
        reports_crashes: program.reports_crashes,
        ..Calls::default()
    };
    if let Some(path) = &program.pin_file {
        calls.randomness = Some(Randomness::new(PinFile::open(&path.get())?));
    }
    match confinement {
        Confinement::Namespaces(_) => calls.refuses_other_ids = true,
        Confinement::Landlock(allowed) => {
            calls.guard = Some(Guard::new(allowed)?);
            if !allowed.network {
                calls.loopback = Some(Loopback::new(allowed.port));
            }
        }
        Confinement::None => {}
    }
    Ok(calls)
}
