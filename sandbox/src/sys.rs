//! The system calls that have no safe wrapper. All of this crate's `unsafe` is here.
#![expect(unsafe_code, reason = "raw system calls")]

use std::{
    io, mem,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
    ptr,
};

use rustix::{
    net::{AddressFamily, SocketType},
    process::Pid,
    thread::UnshareFlags,
};

fn checked(result: impl Into<i64>) -> io::Result<i64> {
    let result = result.into();
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

pub(crate) fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: the danger is in unsharing the descriptor table, which is masked out.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags - UnshareFlags::FILES) }?)
}

/// `None` in the child. Only the forker and its helpers call this.
pub(crate) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: neither ever starts a thread, so the child finds no lock held.
    checked(unsafe { libc::fork() }).map(|pid| Pid::from_raw(pid as i32))
}

/// Runs `prepare` in the child, just before it executes. Only the helper calls this.
pub(crate) fn before_exec(
    command: &mut Command,
    prepare: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: the helper never starts a thread, so the child may do anything that its parent could.
    unsafe { command.pre_exec(prepare) };
}

/// Blocks every signal, and makes sure that children can be waited for.
pub(crate) fn block_signals() {
    // SAFETY: the set is initialised before it is used, and no handler is installed.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigfillset(&mut set);
        libc::sigprocmask(libc::SIG_SETMASK, &set, ptr::null_mut());
    }
}

/// A descriptor that becomes readable when a child changes state. Signals must be blocked.
pub(crate) fn watch_children() -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before it is used, and `signalfd` returns a new descriptor.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        Ok(OwnedFd::from_raw_fd(checked(libc::signalfd(
            -1,
            &set,
            libc::SFD_CLOEXEC | libc::SFD_NONBLOCK,
        ))? as i32))
    }
}

/// Undoes what a process inherits without being told: ignored and blocked signals, and open
/// descriptors.
pub(crate) fn forget_inheritance() {
    // SAFETY: restoring default dispositions installs no handler, and the descriptors are only
    // marked, to be closed by `exec`.
    unsafe {
        for signal in 1..=libc::SIGRTMAX() {
            libc::signal(signal, libc::SIG_DFL);
        }
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigprocmask(libc::SIG_SETMASK, &set, ptr::null_mut());
        libc::syscall(
            libc::SYS_close_range,
            3,
            u32::MAX,
            libc::CLOSE_RANGE_CLOEXEC,
        );
    }
}

/// Turns address randomisation off for this thread and what it executes, and clears any other
/// personality.
pub(crate) fn fix_addresses() -> io::Result<()> {
    // SAFETY: takes no pointer, and changes only later calls of `exec`.
    checked(unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as libc::c_ulong) }).map(drop)
}

/// Makes a detached mount, and all under it, read-only.
pub(crate) fn make_read_only(mount: BorrowedFd) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: both pointers outlive the call, and the size is the structure's own.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &attributes,
            size_of_val(&attributes),
        )
    };
    checked(result).map(drop)
}

pub(crate) fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeroes is a valid `ifreq`, and the request only reads it.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as _;
        checked(libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCSIFFLAGS,
            &request,
        ))
        .map(drop)
    }
}

/// The kernel's Landlock version; zero if it has none.
pub(crate) fn landlock_version() -> u32 {
    // SAFETY: with a null pointer and this flag, the call only reports the version.
    checked(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0, 1) })
        .unwrap_or(0) as u32
}

/// Installs a seccomp filter whose calls wait for an answer through the returned descriptor.
pub(crate) fn listen_to_calls(filter: &[seccompiler::sock_filter]) -> io::Result<OwnedFd> {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_ptr().cast_mut().cast(),
    };
    // SAFETY: both crates' `sock_filter` is the kernel's, which only reads the program; and the
    // call returns a new descriptor.
    unsafe {
        let result = libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            &program,
        );
        Ok(OwnedFd::from_raw_fd(checked(result)? as i32))
    }
}

pub(crate) fn next_call(listener: BorrowedFd) -> io::Result<libc::seccomp_notif> {
    // SAFETY: the kernel wants the structure zeroed, and fills it in.
    unsafe {
        let mut call = mem::zeroed();
        checked(libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_RECV,
            &mut call,
        ))
        .map(|_| call)
    }
}

/// What becomes of a call that waits.
pub(crate) enum Answer {
    Proceed,
    /// It returns zero.
    Done,
    Fail(i32),
    /// It returns this file, as a new descriptor.
    Give {
        file: OwnedFd,
        close_on_exec: bool,
    },
}

pub(crate) fn answer_call(listener: BorrowedFd, id: u64, answer: Answer) -> io::Result<()> {
    let mut response = libc::seccomp_notif_resp {
        id,
        val: 0,
        error: 0,
        flags: 0,
    };
    match answer {
        Answer::Proceed => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
        Answer::Done => {}
        Answer::Fail(number) => response.error = -number,
        Answer::Give {
            file,
            close_on_exec,
        } => {
            let newfd_flags = if close_on_exec {
                libc::O_CLOEXEC as u32
            } else {
                0
            };
            let request = libc::seccomp_notif_addfd {
                id,
                flags: 0,
                srcfd: file.as_raw_fd() as u32,
                newfd: 0,
                newfd_flags,
            };
            // SAFETY: the kernel only reads the request.
            match checked(unsafe {
                libc::ioctl(
                    listener.as_raw_fd(),
                    libc::SECCOMP_IOCTL_NOTIF_ADDFD,
                    &request,
                )
            }) {
                Ok(number) => response.val = number,
                Err(why) => response.error = -why.raw_os_error().unwrap_or(libc::EMFILE),
            }
        }
    }
    // SAFETY: the kernel only reads the response.
    checked(unsafe {
        libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_SEND,
            &response,
        )
    })
    .map(drop)
}
