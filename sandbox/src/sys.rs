//! The system calls that have no safe wrapper. All of this crate's `unsafe` is here.
#![expect(unsafe_code, reason = "raw system calls")]

use std::{
    fs::File,
    io, mem,
    net::IpAddr,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::{fs::OpenOptionsExt, process::CommandExt},
    },
    path::Path,
    process::Command,
    ptr,
    time::Duration,
};

use bytes::Bytes;
use rustix::{
    net::{AddressFamily, SocketType},
    process::Pid,
    thread::UnshareFlags,
};

const SECCOMP_IOCTL_NOTIF_SET_FLAGS: libc::Ioctl = libc::_IOW::<u64>(b'!' as u32, 4);
const SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP: u64 = 1;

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

/// The addresses of this host's network interfaces.
pub(crate) fn interface_addresses() -> io::Result<Vec<IpAddr>> {
    let mut addresses = Vec::new();
    let mut list = ptr::null_mut();
    // SAFETY: the list is freed only after it has been walked, and each address is read as the
    // structure that its family names.
    unsafe {
        checked(libc::getifaddrs(&mut list))?;
        let mut next = list;
        while let Some(interface) = next.as_ref() {
            let address = interface.ifa_addr;
            match address.as_ref().map(|address| address.sa_family.into()) {
                Some(libc::AF_INET) => {
                    let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                    addresses.push(address.sin_addr.s_addr.to_ne_bytes().into());
                }
                Some(libc::AF_INET6) => {
                    let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                    addresses.push(address.sin6_addr.s6_addr.into());
                }
                _ => {}
            }
            next = interface.ifa_next;
        }
        libc::freeifaddrs(list);
    }
    Ok(addresses)
}

/// Makes each read of a socket wait until it has all the bytes that it asked for.
pub(crate) fn fill_every_read(socket: &impl AsRawFd) -> io::Result<()> {
    let least = libc::c_int::MAX;
    let len = size_of_val(&least) as libc::socklen_t;
    // SAFETY: the kernel only reads the number.
    checked(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_RCVLOWAT,
            (&raw const least).cast(),
            len,
        )
    })?;
    Ok(())
}

/// The kernel's Landlock version; zero if it has none.
pub(crate) fn landlock_version() -> u32 {
    // SAFETY: with a null pointer and this flag, the call only reports the version.
    checked(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0, 1) })
        .unwrap_or(0) as u32
}

/// Returns what the kernel does, which is a descriptor if `flags` ask for one.
pub(crate) fn install_filter(
    filter: &[seccompiler::sock_filter],
    flags: libc::c_ulong,
) -> io::Result<i64> {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_ptr().cast_mut().cast(),
    };
    let install = |flags: libc::c_ulong| {
        // SAFETY: both crates' `sock_filter` is the kernel's, which only reads the program.
        checked(unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &program,
            )
        })
    };
    // Before Linux 5.16, a filter would also limit the processor's speculation, and so make a test
    // slower than it is outside. Some containers' kernels do not know the flag.
    install(flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW).or_else(|_| install(flags))
}

/// Installs a seccomp filter whose calls wait for an answer through the returned descriptor.
pub(crate) fn listen_to_calls(filter: &[seccompiler::sock_filter]) -> io::Result<OwnedFd> {
    let install = |flags| install_filter(filter, flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // From Linux 5.19, a signal need not interrupt a call that is being answered.
    let listener = install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| install(0))?;
    // SAFETY: the descriptor is new, and the request takes no pointer. From Linux 6.6 it makes the two
    // sides hand the processor straight to each other.
    unsafe {
        libc::ioctl(
            listener as i32,
            SECCOMP_IOCTL_NOTIF_SET_FLAGS,
            SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP,
        );
        Ok(OwnedFd::from_raw_fd(listener as i32))
    }
}

/// A system call that waits for its answer.
pub(crate) struct Call {
    pub id: u64,
    pub thread: u32,
    /// Its number is of this program's own table.
    pub is_native: bool,
    pub number: i64,
    pub arguments: [u64; 6],
}

pub(crate) fn next_call(listener: BorrowedFd) -> io::Result<Call> {
    // SAFETY: the kernel wants the structure zeroed, and fills it in.
    let call = unsafe {
        let mut call: libc::seccomp_notif = mem::zeroed();
        checked(libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_RECV,
            &mut call,
        ))?;
        call
    };
    Ok(Call {
        id: call.id,
        thread: call.pid,
        is_native: call.data.arch == crate::handover::own_architecture()?,
        number: call.data.nr.into(),
        arguments: call.data.args,
    })
}

pub(crate) fn is_waiting(listener: BorrowedFd, call: &Call) -> bool {
    // SAFETY: the kernel only reads the number.
    unsafe {
        libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_ID_VALID,
            &call.id,
        ) == 0
    }
}

/// Fills `bytes` from another process's memory.
pub(crate) fn read_memory(thread: u32, address: u64, bytes: &mut [u8]) -> io::Result<()> {
    let own = libc::iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: bytes.len(),
    };
    let theirs = libc::iovec {
        iov_base: address as *mut _,
        iov_len: bytes.len(),
    };
    // SAFETY: the kernel writes only within `bytes`, and checks the other address.
    let len =
        checked(unsafe { libc::process_vm_readv(thread as i32, &own, 1, &theirs, 1, 0) } as i64)?;
    if len as usize == bytes.len() {
        Ok(())
    } else {
        Err(io::Error::from_raw_os_error(libc::EFAULT))
    }
}

/// What becomes of a call that waits.
pub(crate) enum Answer {
    Proceed,
    Return(i64),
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
        Answer::Return(value) => response.val = value,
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

fn trace(request: libc::c_uint, thread: Pid, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: each caller passes memory of the size that its request writes, or none.
    checked(unsafe {
        libc::syscall(
            libc::SYS_ptrace,
            request,
            thread.as_raw_pid(),
            address,
            data,
        )
    })
    .map(drop)
}

/// Starts tracing a thread, and asks it to pause.
pub(crate) fn pause(thread: Pid) -> io::Result<()> {
    trace(libc::PTRACE_SEIZE, thread, 0, 0)?;
    trace(libc::PTRACE_INTERRUPT, thread, 0, 0)
}

/// Fails until the thread has paused.
pub(crate) fn registers_of_paused(thread: Pid) -> io::Result<[u64; 27]> {
    let mut words = [0; 27];
    let mut room = libc::iovec {
        iov_base: words.as_mut_ptr().cast(),
        iov_len: size_of_val(&words),
    };
    trace(
        libc::PTRACE_GETREGSET,
        thread,
        libc::NT_PRSTATUS as usize,
        &raw mut room as usize,
    )?;
    Ok(words)
}

/// Stops tracing a paused thread. If a signal is what paused it, it still gets that.
pub(crate) fn resume(thread: Pid) {
    // SAFETY: all zeroes is a valid `siginfo_t`.
    let mut cause: libc::siginfo_t = unsafe { mem::zeroed() };
    if trace(libc::PTRACE_GETSIGINFO, thread, 0, &raw mut cause as usize).is_ok() {
        let was_asked = cause.si_code >> 8 == libc::PTRACE_EVENT_STOP;
        let signal = if was_asked { 0 } else { cause.si_signo };
        // It may have been killed meanwhile.
        let _ = trace(libc::PTRACE_DETACH, thread, 0, signal as usize);
    }
}

/// Maps a program or a library that a test has loaded.
pub(crate) fn map_program(path: &Path) -> io::Result<Bytes> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    // SAFETY: the bytes are only parsed, with every bound checked. A test that cuts its own code
    // short meanwhile ends no more than its helper.
    unsafe { memmap2::Mmap::map(&file) }.map(Bytes::from_owner)
}

/// The CPU time of this process's reaped descendants, and the peak bytes of the largest.
pub(crate) fn usage_of_children() -> (Duration, u64) {
    // SAFETY: all zeros are a valid `rusage`, and the call writes only to it.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    (
        duration(usage.ru_utime) + duration(usage.ru_stime),
        usage.ru_maxrss as u64 * 1024,
    )
}
