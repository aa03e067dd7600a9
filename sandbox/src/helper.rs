//! The helper: it confines one program, outlives all that the program starts, and says how it
//! ended.

use std::{
    fs, io,
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Command, ExitCode, Stdio},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    process::{DumpableBehavior, Pid, Signal, WaitOptions, getpid, kill_process, wait},
};

use crate::{
    Ending,
    guard::Guard,
    landlock, mounts,
    protocol::{Confinement, Program, Reply, Request, receive, send},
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
        Request::Signal(_) => return Ok(()),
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
    let (from_child, to_helper) = UnixStream::pair()?;
    let ending = match start(
        &program,
        terminal,
        restriction.map(|restriction| (restriction, to_helper)),
    ) {
        Ok(pid) => {
            let mut guard = None;
            if let Some(allowed) = allowed {
                let ((), mut listeners) = receive(&from_child)?;
                guard = Some(Guard::new(listeners.remove(0), allowed)?);
            }
            supervise(pid, socket, &children, guard)?
        }
        Err(NotStarted::Program(why)) => Ending::NotStarted(why),
        Err(NotStarted::Host(why)) => return Err(io::Error::other(why)),
    };
    report_ending(socket, ending)
}

/// Kills what the program has left behind, and tells the supervisor how it ended.
fn report_ending(socket: &UnixStream, ending: Ending) -> io::Result<()> {
    if getpid() != Pid::INIT {
        kill_descendants();
    }
    send(socket, &Reply::Ended(ending), &[])?;
    // Leaving closes the socket too, but only once the kernel has taken the namespaces down, which
    // takes milliseconds.
    let is_alone = matches!(wait(WaitOptions::NOHANG), Err(Errno::CHILD));
    if is_alone {
        socket.shutdown(Shutdown::Both)
    } else {
        Ok(())
    }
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

fn start(
    program: &Program,
    terminal: Option<OwnedFd>,
    mut restriction: Option<(landlock::Restriction, UnixStream)>,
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
        if let Some((restriction, helper)) = restriction.take() {
            send(&helper, &(), &[restriction.apply()?.as_fd()])?;
        }
        Ok(rustix::process::set_parent_process_death_signal(Some(
            Signal::KILL,
        ))?)
    });
    command
        .spawn()
        .map(|child| Pid::from_child(&child))
        .map_err(|why| NotStarted::new(format!("start {}", program.argv[0]), why))
}

/// Reaps orphans and passes signals on, until the program's first process ends.
fn supervise(
    program: Pid,
    socket: &UnixStream,
    children: &OwnedFd,
    guard: Option<Guard>,
) -> io::Result<Ending> {
    let mut is_listening = true;
    loop {
        // `children` fills the slot of a source that is absent, and that slot's events are ignored.
        let requests = if is_listening {
            socket.as_fd()
        } else {
            children.as_fd()
        };
        let calls = guard
            .as_ref()
            .map_or(children.as_fd(), |guard| guard.listener.as_fd());
        let mut watched = [children.as_fd(), requests, calls]
            .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let [_, requests, calls] = &watched;
        if let Some(guard) = &guard
            && calls.revents().contains(PollFlags::IN)
        {
            guard.serve();
        }
        if is_listening && !requests.revents().is_empty() {
            let signal = match receive(socket) {
                Ok((Request::Signal(number), _)) => Signal::from_named_raw(number),
                _ => None,
            };
            is_listening = signal.is_some();
            let _ = kill_process(program, signal.unwrap_or(Signal::KILL));
        }
        let _ = rustix::io::read(children, &mut [0; 1024]);
        while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
            if pid == program {
                return Ok(match status.exit_status() {
                    Some(code) => Ending::Exit(code),
                    None => Ending::Signal(status.terminating_signal().unwrap_or(0)),
                });
            }
        }
    }
}

/// This process's children, zombies included.
pub(crate) fn children() -> Vec<Pid> {
    let own = getpid().as_raw_nonzero().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let parent = String::from_utf8_lossy(&stat)
            .rsplit_once(") ")?
            .1
            .split(' ')
            .nth(1)?
            .to_owned();
        if parent == own { Some(pid) } else { None }
    };
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(child)
        .collect()
}

/// As a subreaper, this process inherits the children of each process that it kills.
fn kill_descendants() {
    while let Ok(reaped) = wait(WaitOptions::NOHANG) {
        if reaped.is_none() {
            for pid in children() {
                let _ = kill_process(pid, Signal::KILL);
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}
