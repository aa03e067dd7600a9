//! Answers, for a process under Landlock, the system calls that Landlock alone gets wrong.
//!
//! Landlock does not judge changes of mode, owner, time or attributes, so those are allowed here
//! only on files that the process may write. Nor can it open `/tmp` without opening all that is in
//! it, while gtest's death tests insist on that path; so files directly in `/tmp` are served from
//! the process's own folder. And NVIDIA's driver gives up if it cannot name its threads, while no
//! rule can open just that file of every process to come; so such names are written to nowhere.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use libc::{AT_FDCWD, c_long};
use rustix::fs::{AtFlags, Mode, OFlags};

use crate::{memory, protocol::Allowed, sys::Answer};

/// Which arguments name a call's file, by position.
#[derive(Clone, Copy)]
enum Names {
    Descriptor,
    Path,
    /// A path whose last symlink is not followed.
    PathNoFollow,
    /// A folder and a path, and any flags.
    At(Option<usize>),
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// It holds the position of the mode.
    Chmod(usize),
    OtherMetadata,
    /// It holds the position of the flags, which the mode follows.
    Open(usize),
    Unlink,
}

/// These have one number on every architecture, and libc does not name them on all.
pub(crate) const FCHMODAT2: c_long = 452;
pub(crate) const SETXATTRAT: c_long = 463;
pub(crate) const REMOVEXATTRAT: c_long = 466;

const CALLS: &[(c_long, Names, Effect)] = &[
    (libc::SYS_openat, Names::At(None), Effect::Open(2)),
    (libc::SYS_unlinkat, Names::At(None), Effect::Unlink),
    (libc::SYS_fchmod, Names::Descriptor, Effect::Chmod(1)),
    (libc::SYS_fchmodat, Names::At(None), Effect::Chmod(2)),
    (FCHMODAT2, Names::At(Some(3)), Effect::Chmod(2)),
    (libc::SYS_fchown, Names::Descriptor, Effect::OtherMetadata),
    (
        libc::SYS_fchownat,
        Names::At(Some(4)),
        Effect::OtherMetadata,
    ),
    (
        libc::SYS_utimensat,
        Names::At(Some(3)),
        Effect::OtherMetadata,
    ),
    (libc::SYS_setxattr, Names::Path, Effect::OtherMetadata),
    (
        libc::SYS_lsetxattr,
        Names::PathNoFollow,
        Effect::OtherMetadata,
    ),
    (
        libc::SYS_fsetxattr,
        Names::Descriptor,
        Effect::OtherMetadata,
    ),
    (SETXATTRAT, Names::At(Some(2)), Effect::OtherMetadata),
    (libc::SYS_removexattr, Names::Path, Effect::OtherMetadata),
    (
        libc::SYS_lremovexattr,
        Names::PathNoFollow,
        Effect::OtherMetadata,
    ),
    (
        libc::SYS_fremovexattr,
        Names::Descriptor,
        Effect::OtherMetadata,
    ),
    (REMOVEXATTRAT, Names::At(Some(2)), Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_unlink, Names::PathNoFollow, Effect::Unlink),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, Names::Path, Effect::Chmod(1)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, Names::Path, Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, Names::PathNoFollow, Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utime, Names::Path, Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utimes, Names::Path, Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_futimesat, Names::At(None), Effect::OtherMetadata),
];

pub(crate) fn guarded_calls() -> impl Iterator<Item = i64> {
    CALLS.iter().map(|(number, ..)| *number)
}

/// Whether the call is about a file, and that file cannot be found.
pub(crate) fn names_missing_file(call: c_long, thread: u32, arguments: [u64; 6]) -> bool {
    match CALLS.iter().find(|(number, ..)| *number == call) {
        Some(&(_, names, _)) => NamedFile::new(names, arguments)
            .open(thread)
            .is_err_and(|why| why.kind() == io::ErrorKind::NotFound),
        None => false,
    }
}

pub(crate) struct Guard {
    /// The folders that the process may write in. Device nodes are left out.
    writable: Vec<PathBuf>,
    /// `None` if the user has granted the real `/tmp`.
    tmp: Option<File>,
}

/// A path in another process's memory. Null reads as empty.
pub(crate) fn read_path(process: u32, address: u64) -> io::Result<PathBuf> {
    Ok(OsStr::from_bytes(&memory::read_text(process, address)?).into())
}

fn names_a_thread(path: &Path) -> bool {
    path.starts_with("/proc") && path.ends_with("comm")
}

/// The file of one call, in the terms of `openat`.
struct NamedFile {
    folder: i32,
    /// This is null if the call takes only a descriptor.
    path_address: u64,
    follows_symlink: bool,
}

impl NamedFile {
    fn new(names: Names, arguments: [u64; 6]) -> Self {
        match names {
            Names::Descriptor => Self {
                folder: arguments[0] as i32,
                path_address: 0,
                follows_symlink: true,
            },
            Names::Path => Self {
                folder: AT_FDCWD,
                path_address: arguments[0],
                follows_symlink: true,
            },
            Names::PathNoFollow => Self {
                folder: AT_FDCWD,
                path_address: arguments[0],
                follows_symlink: false,
            },
            Names::At(flags) => Self {
                folder: arguments[0] as i32,
                path_address: arguments[1],
                follows_symlink: flags
                    .is_none_or(|at| arguments[at] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0),
            },
        }
    }

    /// Finds the file as `process` would, and opens it with `O_PATH`.
    fn open(&self, process: u32) -> io::Result<OwnedFd> {
        let path = read_path(process, self.path_address)?;
        let own = PathBuf::from(format!("/proc/{process}"));
        let start = if self.folder == AT_FDCWD {
            own.join("cwd")
        } else {
            own.join(format!("fd/{}", self.folder))
        };
        let mut flags = OFlags::PATH | OFlags::CLOEXEC;
        if path.as_os_str().is_empty() {
            return Ok(rustix::fs::open(start, flags, Mode::empty())?);
        }
        flags.set(OFlags::NOFOLLOW, !self.follows_symlink);
        let path = match path.strip_prefix("/proc/self") {
            Ok(rest) => own.join(rest),
            Err(_) => start.join(path),
        };
        Ok(rustix::fs::open(path, flags, Mode::empty())?)
    }
}

impl Guard {
    pub fn new(allowed: &Allowed) -> io::Result<Self> {
        let writable: Vec<PathBuf> = allowed
            .write
            .iter()
            .filter_map(|path| path.get().canonicalize().ok())
            .filter(|path| path.is_dir())
            .collect();
        let has_real_tmp = writable
            .iter()
            .any(|folder| Path::new("/tmp").starts_with(folder));
        let tmp = match &allowed.tmp {
            Some(folder) if !has_real_tmp => Some(File::open(folder.get())?),
            _ => None,
        };
        Ok(Self { writable, tmp })
    }

    pub fn answer(&self, call: c_long, thread: u32, arguments: [u64; 6]) -> Answer {
        let Some(&(_, names, effect)) = CALLS.iter().find(|(number, ..)| *number == call) else {
            return Answer::Proceed;
        };
        let judged = self.judge(thread, arguments, names, effect);
        judged.unwrap_or_else(|why| Answer::Fail(why.raw_os_error().unwrap_or(libc::EACCES)))
    }

    fn judge(
        &self,
        process: u32,
        arguments: [u64; 6],
        names: Names,
        effect: Effect,
    ) -> io::Result<Answer> {
        let named = NamedFile::new(names, arguments);
        if !matches!(effect, Effect::Open(_) | Effect::Unlink) {
            return self.judge_metadata_change(&named.open(process)?, arguments, effect);
        }
        // Whatever is let through here, Landlock still judges.
        let Ok(path) = read_path(process, named.path_address) else {
            return Ok(Answer::Proceed);
        };
        if let Effect::Open(at) = effect {
            let flags = arguments[at] as i32;
            if names_a_thread(&path) && flags & libc::O_ACCMODE != libc::O_RDONLY {
                let nowhere = File::options().read(true).write(true).open("/dev/null")?;
                return Ok(Answer::Give {
                    file: nowhere.into(),
                    close_on_exec: flags & libc::O_CLOEXEC != 0,
                });
            }
        }
        self.in_tmp(&path, arguments, effect)
    }

    fn judge_metadata_change(
        &self,
        file: &OwnedFd,
        arguments: [u64; 6],
        effect: Effect,
    ) -> io::Result<Answer> {
        let handle = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let real = handle.read_link()?;
        let is_nameless =
            !real.is_absolute() || real.as_os_str().as_bytes().starts_with(b"/memfd:");
        if !is_nameless && !self.writable.iter().any(|folder| real.starts_with(folder)) {
            return Ok(Answer::Fail(libc::EPERM));
        }
        if let Effect::Chmod(at) = effect {
            // The guard changes the very file that it checked, so that no race can make a private
            // file readable.
            rustix::fs::chmod(&handle, Mode::from(arguments[at] as u32 & 0o1777))?;
            return Ok(Answer::Return(0));
        }
        Ok(Answer::Proceed)
    }

    fn in_tmp(&self, path: &Path, arguments: [u64; 6], effect: Effect) -> io::Result<Answer> {
        if path.parent() != Some("/tmp".as_ref()) {
            return Ok(Answer::Proceed);
        }
        let (Some(tmp), Some(name)) = (&self.tmp, path.file_name()) else {
            return Ok(Answer::Proceed);
        };
        let exists = rustix::fs::statat(tmp, name, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file());
        match effect {
            Effect::Open(at)
                if exists
                    || (arguments[at] as i32 & libc::O_CREAT != 0
                        && path.symlink_metadata().is_err()) =>
            {
                let flags = OFlags::from_bits_retain(arguments[at] as u32);
                let file = rustix::fs::openat(
                    tmp,
                    name,
                    flags | OFlags::NOFOLLOW | OFlags::NONBLOCK,
                    Mode::from(arguments[at + 1] as u32 & 0o755),
                )?;
                Ok(Answer::Give {
                    file,
                    close_on_exec: flags.contains(OFlags::CLOEXEC),
                })
            }
            Effect::Unlink if exists => {
                rustix::fs::unlinkat(tmp, name, AtFlags::empty())?;
                Ok(Answer::Return(0))
            }
            _ => Ok(Answer::Proceed),
        }
    }
}
