//! Starts the helper's program. The helper does not wait for the `exec`, since that call waits for
//! the helper.

use std::{
    io::{self, PipeReader, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Command, Stdio},
};

use rustix::{
    net::SendFlags,
    process::{DumpableBehavior, Pid, Signal},
};
use seccompiler::BpfProgram;

use crate::{
    Ending, landlock,
    loopback::UNJUDGED,
    protocol::{Program, send_with_flags},
    sys,
};

/// Whose fault it is that a program did not start.
pub(crate) enum NotStarted {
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

    pub fn into_ending(self) -> io::Result<Ending> {
        match self {
            Self::Program(why) => Ok(Ending::NotStarted(why)),
            Self::Host(why) => Err(io::Error::other(why)),
        }
    }
}

/// What the child does to itself last of all.
pub(crate) struct Confining {
    pub restriction: Option<landlock::Restriction>,
    pub filter: Option<BpfProgram>,
    /// Without the filter's listener, the program must not run.
    pub needs_listener: bool,
    /// Takes the listener for the filter's calls, or a message without one.
    pub to_helper: UnixStream,
}

impl Confining {
    fn apply(&mut self) -> io::Result<()> {
        let listener = match self.filter.as_deref().map(sys::listen_to_calls) {
            Some(Err(why)) if self.needs_listener => return Err(why),
            // A container's runtime may have taken the one listener.
            Some(Err(_)) | None => None,
            Some(Ok(listener)) => Some(listener),
        };
        // Only a guarded process needs the flag, and gVisor refuses it.
        let flags = if self.restriction.is_some() {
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

/// A child that is on its way to `exec`.
pub(crate) struct Started {
    pub pid: Pid,
    name: String,
    /// Brings the number of the error, if it does not get there.
    errors: PipeReader,
}

impl Started {
    /// Is asked once the child has ended.
    pub fn failure(&mut self) -> Option<NotStarted> {
        let mut number = [0; size_of::<i32>()];
        self.errors.read_exact(&mut number).ok()?;
        let cause = io::Error::from_raw_os_error(i32::from_ne_bytes(number));
        Some(NotStarted::new(format!("start {}", self.name), cause))
    }
}

pub(crate) fn start(
    program: &Program,
    terminal: Option<OwnedFd>,
    confining: Confining,
) -> Result<Started, NotStarted> {
    std::env::set_current_dir(&program.cwd)
        .map_err(|why| NotStarted::new(format!("enter {}", program.cwd), why))?;
    if let Some(path) = program
        .required
        .iter()
        .find(|path| !Path::new(path).exists())
    {
        return Err(NotStarted::Program(format!(
            "the required file {path} is missing"
        )));
    }
    let name = program.argv[0].clone();
    let cannot_start = |why| NotStarted::new(format!("start {name}"), why);
    let (errors, mut error_writer) = io::pipe().map_err(cannot_start)?;
    let Some(pid) = sys::fork().map_err(cannot_start)? else {
        let why = command_for(program, terminal, confining).exec();
        let _ = error_writer.write_all(&why.raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes());
        std::process::exit(127);
    };
    Ok(Started { pid, name, errors })
}

fn command_for(program: &Program, terminal: Option<OwnedFd>, mut confining: Confining) -> Command {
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
        // The helper has to read the path that `exec` is given.
        rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        rustix::thread::set_no_new_privs(true)?;
        confining.apply()?;
        Ok(rustix::process::set_parent_process_death_signal(Some(
            Signal::KILL,
        ))?)
    });
    command
}
