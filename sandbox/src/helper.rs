//! The helper: it confines one program, and starts it.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Command, ExitCode, Stdio},
};

use rockrun_pins::PinFile;
use rustix::{
    net::SendFlags,
    process::{DumpableBehavior, Pid, Signal, WaitOptions, getpid},
};
use seccompiler::BpfProgram;

use crate::{
    Ending,
    calls::Calls,
    guard::Guard,
    landlock,
    loopback::{Loopback, UNJUDGED},
    mounts,
    protocol::{Confinement, Program, Reply, Request, receive, send, send_with_flags},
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
    let children = sys::watch_children()?;
    let (request, mut descriptors) = receive(socket)?;
    rustix::process::umask(0o022.into());
    let (confinement, program) = match request {
        Request::Prepare(path) => {
            let handles = mounts::prepare(&path.get())?;
            return send(socket, &Reply::Ready, &handles.each_ref().map(AsFd::as_fd));
        }
        Request::Share(overlay) => {
            mounts::join(&descriptors)?;
            mounts::mount_overlay(&overlay)?;
            return send(socket, &Reply::Ready, &[]);
        }
        Request::Start(confinement, program) => (confinement, program),
        Request::Interrupt(_) => return Ok(()),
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
    let mut listener = None;
    if let Confinement::Namespaces(layout) = &confinement {
        mounts::join(&descriptors)?;
        mounts::separate(layout)?;
        // The child is process 1, whose end takes every other process with it.
        if let Some(init) = sys::fork()? {
            rustix::process::waitpid(Some(init), WaitOptions::empty())?;
            return Ok(());
        }
        listener = mounts::enter(layout)?;
        if terminal.is_none() {
            rustix::process::setsid()?;
        }
    }
    drop(descriptors);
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
        &Reply::Ready,
        listener.take().as_ref().map(AsFd::as_fd).as_slice(),
    )?;
    let Some(program) = program else {
        return Ok(());
    };
    let calls = calls_to_answer(&program, &confinement)?;
    let (from_child, to_helper) = UnixStream::pair()?;
    let confining = Confining {
        restriction,
        filter: calls.filter()?,
        to_helper,
    };
    match start(&program, terminal, confining) {
        Ok(pid) => {
            let listener = receive::<()>(&from_child)?.1.pop();
            Supervision::new(pid, socket, calls.listening_on(listener)).run(&children)
        }
        Err(NotStarted::Program(why)) => send(socket, &Reply::Ended(Ending::NotStarted(why)), &[]),
        Err(NotStarted::Host(why)) => Err(io::Error::other(why)),
    }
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

/// Whose fault it is that a program did not start.
enum NotStarted {
    Program(String),
    Host(String),
}

impl NotStarted {
    fn new(action: String, cause: io::Error) -> Self {
        let message = format!("cannot {action}: {cause}");
        match cause.raw_os_error() {
            Some(
                libc::EAGAIN
                | libc::ENOMEM
                | libc::EMFILE
                | libc::ENFILE
                | libc::ENOSPC
                | libc::EIO,
            )
            | None => Self::Host(message),
            Some(_) => Self::Program(message),
        }
    }
}

/// What the child does to itself last of all.
struct Confining {
    restriction: Option<landlock::Restriction>,
    filter: Option<BpfProgram>,
    /// Takes the listener for the filter's calls, or a message without one.
    to_helper: UnixStream,
}

impl Confining {
    fn apply(&mut self) -> io::Result<()> {
        let is_guarded = self.restriction.is_some();
        let listener = match self.filter.as_deref().map(sys::listen_to_calls) {
            Some(Err(why)) if is_guarded => return Err(why),
            // A container's runtime may have taken the one listener. Only the guard needs it.
            Some(Err(_)) | None => None,
            Some(Ok(listener)) => Some(listener),
        };
        // Only a guarded process needs the flag, and gVisor refuses it.
        let flags = if is_guarded {
            UNJUDGED
        } else {
            SendFlags::empty()
        };
        send_with_flags(
            &self.to_helper,
            &(),
            listener.as_ref().map(AsFd::as_fd).as_slice(),
            flags,
        )?;
        match self.restriction.take() {
            Some(restriction) => restriction.apply(),
            None => Ok(()),
        }
    }
}

fn start(
    program: &Program,
    terminal: Option<OwnedFd>,
    mut confining: Confining,
) -> Result<Pid, NotStarted> {
    std::env::set_current_dir(&program.cwd)
        .map_err(|why| NotStarted::new(format!("enter {}", program.cwd), why))?;
    if let Some(path) = program
        .required
        .iter()
        .find(|path| !std::path::Path::new(path).exists())
    {
        return Err(NotStarted::Program(format!(
            "the required file {path} is missing"
        )));
    }
    let mut command = Command::new(&program.argv[0]);
    command
        .args(&program.argv[1..])
        .env_clear()
        .envs(program.env.iter().cloned());
    command.stdin(terminal.map_or_else(Stdio::null, Stdio::from));
    let limits = program.limits.clone();
    let interactive = program.interactive;
    sys::before_exec(&mut command, move || {
        sys::forget_inheritance();
        // Where this is refused, the run's record says so.
        let _ = sys::fix_addresses();
        if !interactive {
            rustix::process::setpgid(None, None)?;
        }
        for limit in &limits {
            limit.apply()?;
        }
        rustix::thread::set_no_new_privs(true)?;
        confining.apply()?;
        Ok(rustix::process::set_parent_process_death_signal(Some(
            Signal::KILL,
        ))?)
    });
    command
        .spawn()
        .map(|child| Pid::from_child(&child))
        .map_err(|why| NotStarted::new(format!("start {}", program.argv[0]), why))
}
