//! Answers, for a process under Landlock, the system calls that Landlock alone gets wrong.
//!
//! Landlock does not judge changes of mode, owner, time or attributes, so those are allowed here
//! only on files that the test may write. Nor can it open `/tmp` without opening all that is in it,
//! while gtest's death tests insist on that path; so files directly in `/tmp` are served from the
//! process's own folder. And NVIDIA's driver gives up if it cannot name its threads, while no rule
//! can open just that file of every process to come; so such names are written to nowhere.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::FileExt},
    },
    path::{Path, PathBuf},
};

use libc::{AT_FDCWD, c_long};
use rustix::fs::{AtFlags, Mode, OFlags};

use super::{
    protocol::Allowed,
    sys::{self, Answer},
};

/// Which arguments name a call's file, by position.
#[derive(Clone, Copy)]
enum Names {
    Descriptor,
    /// A path, and whether a last symlink is followed.
    Path(bool),
    /// A folder and a path, and any flags.
    At(Option<usize>),
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// With the position of the mode.
    Chmod(usize),
    OtherMetadata,
    /// With the position of the flags, which the mode follows.
    Open(usize),
    Unlink,
}

/// These have one number on every architecture, and libc does not name them on all.
const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const REMOVEXATTRAT: c_long = 466;

const CALLS: &[(c_long, Names, Effect)] = &[
    (libc::SYS_openat, Names::At(None), Effect::Open(2)),
    (libc::SYS_unlinkat, Names::At(None), Effect::Unlink),
    (libc::SYS_fchmod, Names::Descriptor, Effect::Chmod(1)),
    (libc::SYS_fchmodat, Names::At(None), Effect::Chmod(2)),
    (FCHMODAT2, Names::At(Some(3)), Effect::Chmod(2)),
    (libc::SYS_fchown, Names::Descriptor, Effect::OtherMetadata),
    (libc::SYS_fchownat, Names::At(Some(4)), Effect::OtherMetadata),
    (libc::SYS_utimensat, Names::At(Some(3)), Effect::OtherMetadata),
    (libc::SYS_setxattr, Names::Path(true), Effect::OtherMetadata),
    (libc::SYS_lsetxattr, Names::Path(false), Effect::OtherMetadata),
    (libc::SYS_fsetxattr, Names::Descriptor, Effect::OtherMetadata),
    (SETXATTRAT, Names::At(Some(2)), Effect::OtherMetadata),
    (libc::SYS_removexattr, Names::Path(true), Effect::OtherMetadata),
    (libc::SYS_lremovexattr, Names::Path(false), Effect::OtherMetadata),
    (libc::SYS_fremovexattr, Names::Descriptor, Effect::OtherMetadata),
    (REMOVEXATTRAT, Names::At(Some(2)), Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_unlink, Names::Path(false), Effect::Unlink),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, Names::Path(true), Effect::Chmod(1)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, Names::Path(true), Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, Names::Path(false), Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utime, Names::Path(true), Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_utimes, Names::Path(true), Effect::OtherMetadata),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_futimesat, Names::At(None), Effect::OtherMetadata),
];

pub(crate) fn guarded_calls() -> impl Iterator<Item = i64> {
    CALLS.iter().map(|(number, ..)| *number)
}

pub(crate) struct Guard {
    pub listener: OwnedFd,
    /// Folders, not devices.
    writable: Vec<PathBuf>,
    /// `None` if the user has granted the real `/tmp`.
    tmp: Option<File>,
}

/// A path in another process's memory. Null reads as empty.
fn read_path(process: u32, address: u64) -> io::Result<PathBuf> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    if address != 0 {
        File::open(format!("/proc/{process}/mem"))?.read_at(&mut bytes, address)?;
    }
    Ok(OsStr::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into())
}

fn names_a_thread(path: &Path) -> bool {
    path.starts_with("/proc") && path.ends_with("comm")
}

impl Guard {
    pub fn new(listener: OwnedFd, allowed: &Allowed) -> io::Result<Self> {
        let writable: Vec<PathBuf> = allowed
            .write
            .iter()
            .filter_map(|path| path.get().canonicalize().ok())
            .filter(|path| path.is_dir())
            .collect();
        let tmp = allowed.tmp.as_ref().filter(|_| !writable.iter().any(|folder| Path::new("/tmp").starts_with(folder)));
        Ok(Self { listener, writable, tmp: tmp.map(|folder| File::open(folder.get())).transpose()? })
    }

    /// Answers one call. If its process has died meanwhile, there is nothing to do.
    pub fn serve(&self) {
        let Ok(call) = sys::next_call(self.listener.as_fd()) else { return };
        let known = CALLS.iter().find(|(number, ..)| *number == c_long::from(call.data.nr));
        let answer = known
            .map_or(Ok(Answer::Proceed), |&(_, names, effect)| self.judge(call.pid, call.data.args, names, effect));
        let _ = sys::answer_call(
            self.listener.as_fd(),
            call.id,
            answer.unwrap_or_else(|why| Answer::Fail(why.raw_os_error().unwrap_or(libc::EACCES))),
        );
    }

    fn judge(&self, process: u32, arguments: [u64; 6], names: Names, effect: Effect) -> io::Result<Answer> {
        let (folder, address, follows) = match names {
            Names::Descriptor => (arguments[0] as i32, 0, true),
            Names::Path(follows) => (AT_FDCWD, arguments[0], follows),
            Names::At(flags) => (
                arguments[0] as i32,
                arguments[1],
                flags.is_none_or(|at| arguments[at] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0),
            ),
        };
        let path = read_path(process, address);
        if matches!(effect, Effect::Open(_) | Effect::Unlink) {
            // Whatever is let through here, Landlock still judges.
            return match (path, effect) {
                (Ok(path), Effect::Open(at))
                    if names_a_thread(&path) && arguments[at] as i32 & libc::O_ACCMODE != libc::O_RDONLY =>
                {
                    let nowhere = File::options().read(true).write(true).open("/dev/null")?;
                    Ok(Answer::Give(nowhere.into(), arguments[at] as i32 & libc::O_CLOEXEC != 0))
                }
                (Ok(path), _) => self.in_tmp(&path, arguments, effect),
                (Err(_), _) => Ok(Answer::Proceed),
            };
        }
        let (path, own) = (path?, PathBuf::from(format!("/proc/{process}")));
        let start = if folder == AT_FDCWD { own.join("cwd") } else { own.join(format!("fd/{folder}")) };
        let (path, follows) = match path.strip_prefix("/proc/self") {
            _ if path.as_os_str().is_empty() => (start, true),
            Ok(rest) => (own.join(rest), follows),
            Err(_) => (start.join(path), follows),
        };
        let file = rustix::fs::open(
            path,
            OFlags::PATH | OFlags::CLOEXEC | if follows { OFlags::empty() } else { OFlags::NOFOLLOW },
            Mode::empty(),
        )?;
        let handle = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let real = handle.read_link()?;
        let is_nameless = !real.is_absolute() || real.as_os_str().as_bytes().starts_with(b"/memfd:");
        match effect {
            _ if !is_nameless && !self.writable.iter().any(|folder| real.starts_with(folder)) => {
                Ok(Answer::Fail(libc::EPERM))
            }
            // Done here, on the file that was checked, so that no race can make a private file readable.
            Effect::Chmod(at) => {
                Ok(rustix::fs::chmod(&handle, Mode::from(arguments[at] as u32 & 0o1777)).map(|()| Answer::Done)?)
            }
            _ => Ok(Answer::Proceed),
        }
    }

    fn in_tmp(&self, path: &Path, arguments: [u64; 6], effect: Effect) -> io::Result<Answer> {
        let Some((tmp, name)) =
            self.tmp.as_ref().zip(path.file_name().filter(|_| path.parent() == Some("/tmp".as_ref())))
        else {
            return Ok(Answer::Proceed);
        };
        let exists = rustix::fs::statat(tmp, name, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file());
        match effect {
            Effect::Open(at)
                if exists || (arguments[at] as i32 & libc::O_CREAT != 0 && path.symlink_metadata().is_err()) =>
            {
                let flags = OFlags::from_bits_retain(arguments[at] as u32);
                let file = rustix::fs::openat(
                    tmp,
                    name,
                    flags | OFlags::NOFOLLOW | OFlags::NONBLOCK,
                    Mode::from(arguments[at + 1] as u32 & 0o755),
                )?;
                Ok(Answer::Give(file, flags.contains(OFlags::CLOEXEC)))
            }
            Effect::Unlink if exists => Ok(rustix::fs::unlinkat(tmp, name, AtFlags::empty()).map(|()| Answer::Done)?),
            _ => Ok(Answer::Proceed),
        }
    }
}
