//! What the supervisor and its helper say to each other, over a socket that is the helper's stdin.
//!
//! When the socket closes, for whatever reason, the helper kills all that it started.

use std::{
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::PathBuf,
};

use bstr::BString;
use rockrun_registry::positional;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Limit, Observed, Touch,
    observe::{Roots, Shows},
};

/// The most that one message carries.
const MAX_DESCRIPTORS: usize = 4;

/// What the forker is asked.
#[derive(Serialize, Deserialize)]
pub(crate) enum ForkerRequest {
    /// Carries the new helper's socket, stdout and stderr.
    Fork,
    /// Remove this folder once the supervisor and all helpers have gone. Carries its lock.
    RemoveAtEnd(HostPath),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Make the run's user and mount namespaces, with a tmpfs here. The reply carries all three.
    Prepare(HostPath),
    /// Mount a tree at `merged` in the run's namespaces, for several processes to share.
    Share(Overlay),
    /// `None` only tries the confinement out. Carries those that there are of the run's two
    /// namespaces, a spare network, and the terminal.
    Start(Confinement, Option<Box<Program>>),
    /// The program has hung. Take its stacks, and then send it this signal.
    Interrupt(i32),
    /// Kill what is left of the program.
    Stop,
    /// Answers [`Reply::Needs`].
    Supplied(Touch),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Has the helper's process id. Carries the sandbox's own network, if it has one, and then the
    /// listener on its loopback, if one was asked for.
    Ready(u32),
    /// The sandbox could not be made.
    Failed(String),
    /// Follows `Ready` in a trial, with the reason if programs cannot be observed.
    Tried(Option<String>),
    /// A part of the bundle is about to be used. This can come at any time.
    Needs(Touch),
    Ended(crate::Ending),
    /// Follows `Ended`, with the program's CPU time and its peak bytes of memory.
    Consumed(std::time::Duration, u64),
    /// Follows `Ended`, if the program crashed or hung.
    Stacks(Vec<crate::Stack>),
    /// Comes last.
    Observed(Observed),
}

/// A path that need not be UTF-8.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HostPath(BString);

impl<P: AsRef<std::path::Path>> From<&P> for HostPath {
    fn from(path: &P) -> Self {
        Self(path.as_ref().as_os_str().as_encoded_bytes().into())
    }
}

impl HostPath {
    pub fn get(&self) -> PathBuf {
        <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&self.0).into()
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Program {
    pub argv: Vec<String>,
    pub env: Vec<(String, String)>,
    pub cwd: String,
    pub required: Vec<String>,
    pub limits: Vec<Limit>,
    /// It talks to the user's terminal.
    pub interactive: bool,
    /// Other programs may change its tree while it runs.
    pub shares_tree: bool,
    /// The file that it shares with the preloaded library, if its randomness is pinned.
    pub pin_file: Option<HostPath>,
    pub reports_crashes: bool,
    pub observation: Option<Observation>,
}

/// What the watch on a program's files starts from.
#[derive(Serialize, Deserialize)]
pub(crate) struct Observation {
    /// In namespaces, each mount adds to these.
    pub roots: Roots,
    /// What need not be asked for.
    pub supplied: Vec<Touch>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Confinement {
    Namespaces(Mounts),
    Landlock(Allowed),
    None,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Overlay {
    /// Topmost first.
    pub lower: Vec<HostPath>,
    /// Holds `upper`, `work` and `merged`.
    pub changes: HostPath,
    pub on_disk: bool,
}

/// A root file system, as steps in order.
#[derive(Serialize, Deserialize)]
pub(crate) struct Mounts {
    /// Where this process's private tmpfs goes.
    pub staging: HostPath,
    pub overlays: Vec<Overlay>,
    /// A folder that becomes `/`.
    pub root: HostPath,
    pub steps: Vec<(HostPath, Step)>,
    pub own_network: bool,
    pub listen: Option<u16>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    Bind {
        source: HostPath,
        writable: bool,
        /// `None` stands for the host's files at `source`.
        shows: Option<Shows>,
    },
    /// Binds a device node of the host, unless it has gone.
    Device(HostPath),
    /// Binds a folder of the new root.
    Alias(String),
    /// A tmpfs with this mode.
    Memory(u32),
    Terminals,
    Folder,
    Symlink(HostPath),
    File(String),
    /// Adds to a file, which need not exist.
    Append(String),
}

/// All that a process under Landlock may touch.
#[derive(Serialize, Deserialize)]
pub(crate) struct Allowed {
    pub read: Vec<HostPath>,
    pub write: Vec<HostPath>,
    /// Folders whose names may be listed.
    pub list: Vec<HostPath>,
    /// The folder that stands in for `/tmp`.
    pub tmp: Option<HostPath>,
    pub network: bool,
    /// The supervisor's port.
    pub port: Option<u16>,
}

pub(crate) fn send(
    socket: &UnixStream,
    message: &impl Serialize,
    descriptors: &[BorrowedFd],
) -> io::Result<()> {
    send_with_flags(socket, message, descriptors, SendFlags::empty())
}

pub(crate) fn send_with_flags(
    mut socket: &UnixStream,
    message: &impl Serialize,
    descriptors: &[BorrowedFd],
    flags: SendFlags,
) -> io::Result<()> {
    let mut body = Vec::new();
    positional::append(&mut body, message);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let bytes = [&(body.len() as u32).to_le_bytes(), &body[..]].concat();
    let sent = rustix::io::retry_on_intr(|| {
        sendmsg(
            socket,
            &[IoSlice::new(&bytes)],
            &mut ancillary,
            flags | SendFlags::NOSIGNAL,
        )
    })?;
    socket.write_all(&bytes[sent..])
}

pub(crate) fn receive<T: DeserializeOwned>(
    mut socket: &UnixStream,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut len = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
    let received = rustix::io::retry_on_intr(|| {
        recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut len)],
            &mut ancillary,
            flags,
        )
    })?;
    if received.bytes < len.len() {
        return Err(io::Error::other("the sandbox's helper went away"));
    }
    let mut descriptors = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    let mut body = vec![0; u32::from_le_bytes(len) as usize];
    socket.read_exact(&mut body)?;
    Ok((
        positional::decode(&body, "a message").map_err(io::Error::other)?,
        descriptors,
    ))
}
