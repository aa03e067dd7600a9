//! Every system call that names a file, and what it does with each.

use std::{fs, io, os::unix::ffi::OsStringExt};

use libc::{AT_FDCWD, c_long};

use crate::{
    guard::{FCHMODAT2, REMOVEXATTRAT, SETXATTRAT},
    handover::When,
    memory,
};

/// Where a call may or may not follow a last symlink, it is taken to. That errs towards a larger
/// footprint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Look,
    ReadLink,
    /// It opens the file, or changes it in a way that makes an overlay copy it.
    Read,
    Execute,
    Remove,
    Move,
}

/// Which arguments name a file, by position.
#[derive(Clone, Copy)]
enum Names {
    Path(usize),
    /// A folder, which the path follows.
    At(usize),
    /// A socket's address, which its length follows.
    Socket(usize),
}

use self::{
    Action::{Execute, Look, Move, Read, ReadLink, Remove},
    Names::{At, Path, Socket},
};

/// These have one number on every architecture, and libc does not name them.
const GETXATTRAT: c_long = 464;
const LISTXATTRAT: c_long = 465;
const OPEN_TREE_ATTR: c_long = 467;
const FILE_GETATTR: c_long = 468;
const FILE_SETATTR: c_long = 469;

/// Calls from this number on are newer than this list, or belong to the x32 table.
pub(crate) const FIRST_UNKNOWN_CALL: u32 = 472;

/// The commonest come first. A call that names two files is listed twice.
const CALLS: &[(c_long, Names, Action)] = &[
    (libc::SYS_newfstatat, At(0), Look),
    (libc::SYS_openat, At(0), Read),
    (libc::SYS_statx, At(0), Look),
    (libc::SYS_readlinkat, At(0), ReadLink),
    (libc::SYS_faccessat, At(0), Look),
    (libc::SYS_faccessat2, At(0), Look),
    (libc::SYS_execve, Path(0), Execute),
    (libc::SYS_execveat, At(0), Execute),
    (libc::SYS_openat2, At(0), Read),
    (libc::SYS_name_to_handle_at, At(0), Read),
    (libc::SYS_chdir, Path(0), Look),
    (libc::SYS_statfs, Path(0), Look),
    (libc::SYS_mkdirat, At(0), Look),
    (libc::SYS_mknodat, At(0), Look),
    (libc::SYS_symlinkat, At(1), Look),
    (libc::SYS_linkat, At(0), Read),
    (libc::SYS_linkat, At(2), Look),
    (libc::SYS_unlinkat, At(0), Remove),
    (libc::SYS_renameat2, At(0), Move),
    (libc::SYS_renameat2, At(2), Move),
    (libc::SYS_truncate, Path(0), Read),
    (libc::SYS_fchmodat, At(0), Read),
    (FCHMODAT2, At(0), Read),
    (libc::SYS_fchownat, At(0), Read),
    (libc::SYS_utimensat, At(0), Read),
    (libc::SYS_getxattr, Path(0), Look),
    (libc::SYS_lgetxattr, Path(0), Look),
    (GETXATTRAT, At(0), Look),
    (libc::SYS_listxattr, Path(0), Look),
    (libc::SYS_llistxattr, Path(0), Look),
    (LISTXATTRAT, At(0), Look),
    (libc::SYS_setxattr, Path(0), Read),
    (libc::SYS_lsetxattr, Path(0), Read),
    (SETXATTRAT, At(0), Read),
    (libc::SYS_removexattr, Path(0), Read),
    (libc::SYS_lremovexattr, Path(0), Read),
    (REMOVEXATTRAT, At(0), Read),
    (FILE_GETATTR, At(0), Look),
    (FILE_SETATTR, At(0), Read),
    (libc::SYS_inotify_add_watch, Path(1), Look),
    (libc::SYS_fanotify_mark, At(3), Read),
    (libc::SYS_bind, Socket(1), Look),
    (libc::SYS_connect, Socket(1), Look),
    #[cfg(not(target_arch = "riscv64"))]
    (libc::SYS_renameat, At(0), Move),
    #[cfg(not(target_arch = "riscv64"))]
    (libc::SYS_renameat, At(2), Move),
];

#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: &[(c_long, Names, Action)] = &[
    (libc::SYS_access, Path(0), Look),
    (libc::SYS_readlink, Path(0), ReadLink),
    (libc::SYS_stat, Path(0), Look),
    (libc::SYS_lstat, Path(0), Look),
    (libc::SYS_open, Path(0), Read),
    (libc::SYS_creat, Path(0), Read),
    (libc::SYS_mkdir, Path(0), Look),
    (libc::SYS_mknod, Path(0), Look),
    (libc::SYS_symlink, Path(1), Look),
    (libc::SYS_link, Path(0), Read),
    (libc::SYS_link, Path(1), Look),
    (libc::SYS_unlink, Path(0), Remove),
    (libc::SYS_rmdir, Path(0), Remove),
    (libc::SYS_rename, Path(0), Move),
    (libc::SYS_rename, Path(1), Move),
    (libc::SYS_chmod, Path(0), Read),
    (libc::SYS_chown, Path(0), Read),
    (libc::SYS_lchown, Path(0), Read),
    (libc::SYS_utime, Path(0), Read),
    (libc::SYS_utimes, Path(0), Read),
    (libc::SYS_futimesat, At(0), Read),
    (libc::SYS_uselib, Path(0), Read),
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[(c_long, Names, Action)] = &[];

/// After one of these, a process can reach files in ways that cannot be followed.
const BLINDING_CALLS: [(c_long, &str); 10] = [
    (libc::SYS_io_uring_setup, "io_uring"),
    (libc::SYS_chroot, "chroot"),
    (libc::SYS_pivot_root, "pivot_root"),
    (libc::SYS_mount, "mount"),
    (libc::SYS_fsopen, "mount"),
    (libc::SYS_move_mount, "mount"),
    (libc::SYS_open_tree, "mount"),
    (OPEN_TREE_ATTR, "mount"),
    (libc::SYS_setns, "setns"),
    (libc::SYS_open_by_handle_at, "open_by_handle_at"),
];

/// One file that a call names.
pub(crate) struct Access {
    /// It is absolute, and may have symlinks, `.` and `..` in it.
    pub path: Vec<u8>,
    pub action: Action,
}

pub(crate) fn handed_over() -> impl Iterator<Item = (c_long, When)> {
    let naming = CALLS.iter().chain(OLDER_CALLS).map(|&(call, ..)| call);
    naming
        .chain(BLINDING_CALLS.map(|(call, _)| call))
        .map(|call| (call, When::Always))
}

/// An error says, after "it", why the call cannot be followed.
pub(crate) fn accesses_of(
    call: c_long,
    thread: u32,
    arguments: [u64; 6],
) -> Result<Vec<Access>, String> {
    if call as u32 >= FIRST_UNKNOWN_CALL {
        return Err(format!("made the unknown system call {call}"));
    }
    if let Some((_, name)) = BLINDING_CALLS.iter().find(|(number, _)| *number == call) {
        return Err(format!("used {name}"));
    }
    if call == libc::SYS_openat2 && has_own_root(thread, arguments[2]) {
        return Err("used RESOLVE_IN_ROOT".into());
    }
    let mut accesses = Vec::new();
    for &(number, names, action) in CALLS.iter().chain(OLDER_CALLS) {
        if number != call {
            continue;
        }
        match named_path(names, action, thread, arguments) {
            Ok(Some(path)) => accesses.push(Access { path, action }),
            Ok(None) => {}
            // The pointer or the descriptor is bad, so the call itself will fail.
            Err(why) if matches!(why.raw_os_error(), Some(libc::EFAULT | libc::ENOENT)) => {}
            Err(why) => return Err(format!("named a path that cannot be read: {why}")),
        }
    }
    Ok(accesses)
}

/// `how` is the address of an `open_how`, whose third word says how to resolve the path.
fn has_own_root(thread: u32, how: u64) -> bool {
    let mut resolve = [0; 8];
    memory::read(thread, how.wrapping_add(16), &mut resolve).is_ok()
        && u64::from_ne_bytes(resolve) & libc::RESOLVE_IN_ROOT != 0
}

/// `None` if the call is about a descriptor, whose file was seen when it was opened.
fn named_path(
    names: Names,
    action: Action,
    thread: u32,
    arguments: [u64; 6],
) -> io::Result<Option<Vec<u8>>> {
    let (folder, path) = match names {
        Path(at) => (AT_FDCWD, memory::read_text(thread, arguments[at])?),
        At(at) => (
            arguments[at] as i32,
            memory::read_text(thread, arguments[at + 1])?,
        ),
        Socket(at) => (
            AT_FDCWD,
            socket_path(thread, arguments[at], arguments[at + 1] as u32)?,
        ),
    };
    if path.is_empty() {
        return Ok((action == Execute).then(|| format!("/proc/{thread}/fd/{folder}").into_bytes()));
    }
    absolute(thread, folder, path).map(Some)
}

pub(crate) fn absolute(thread: u32, folder: i32, path: Vec<u8>) -> io::Result<Vec<u8>> {
    if path.starts_with(b"/") {
        return Ok(path);
    }
    let start = if folder == AT_FDCWD {
        fs::read_link(format!("/proc/{thread}/cwd"))?
    } else {
        fs::read_link(format!("/proc/{thread}/fd/{folder}"))?
    };
    Ok([start.into_os_string().into_vec(), path].join(&b'/'))
}

/// It is empty for an abstract socket, and for one of another family.
fn socket_path(thread: u32, address: u64, len: u32) -> io::Result<Vec<u8>> {
    let mut bytes = [0; size_of::<libc::sockaddr_un>()];
    let len = bytes.len().min(len as usize);
    memory::read(thread, address, &mut bytes[..len])?;
    let (family, path) = bytes.split_at(size_of::<libc::sa_family_t>());
    if family != (libc::AF_UNIX as libc::sa_family_t).to_ne_bytes() {
        return Ok(Vec::new());
    }
    Ok(path.iter().copied().take_while(|&byte| byte != 0).collect())
}
