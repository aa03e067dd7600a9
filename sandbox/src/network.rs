//! A process's own network namespace. Making one and taking it down costs more than a short test
//! does, so one that was left as it was found goes to the next process.
//!
//! A test has no capabilities, and so cannot change how its network is set up. All else that it can
//! leave behind is a socket, or comes of a packet.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex},
};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::sys;

/// The supervisor's handles on the networks in which no process is left.
pub(crate) type SpareNetworks = Arc<Mutex<Vec<OwnedFd>>>;

/// The network of a process that still runs.
pub(crate) struct Lent {
    pub network: OwnedFd,
    pub spares: SpareNetworks,
}

impl Lent {
    pub fn give_back(self) {
        self.spares.lock().unwrap().push(self.network);
    }
}

/// Moves the helper into `spare` if that is as good as new, or else into a new network. Returns the
/// one that it is in.
pub(crate) fn enter(spare: Option<OwnedFd>) -> io::Result<OwnedFd> {
    if let Some(spare) = spare
        && move_into_link_name_space(spare.as_fd(), Some(LinkNameSpaceType::Network)).is_ok()
        && is_unused().unwrap_or(false)
    {
        return Ok(spare);
    }
    sys::unshare(UnshareFlags::NEWNET)?;
    sys::raise_loopback()?;
    Ok(File::open("/proc/self/ns/net")?.into())
}

fn is_unused() -> io::Result<bool> {
    let has_no_socket = fs::read_to_string("/proc/self/net/sockstat")?
        .lines()
        .any(|line| line == "sockets: used 0");
    let devices = fs::read_to_string("/proc/self/net/dev")?;
    let had_no_packet = devices
        .lines()
        .find_map(|line| line.trim_start().strip_prefix("lo:"))
        .is_some_and(|counts| counts.split_whitespace().all(|count| count == "0"));
    Ok(has_no_socket && had_no_packet)
}
