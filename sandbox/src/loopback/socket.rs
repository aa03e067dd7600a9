//! Finds out what another process's descriptor is a socket of.

use std::io;

use rustix::{fs::FileType, io::Errno};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Tcp,
    Udp,
}

/// The number of a socket's inode.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SocketId(pub u64);

pub(super) struct Socket {
    pub id: SocketId,
    pub protocol: Protocol,
}

impl Socket {
    /// `None` if the descriptor is anything but a TCP or UDP socket.
    pub fn of(thread: u32, descriptor: i32) -> io::Result<Option<Self>> {
        let path = format!("/proc/{thread}/fd/{descriptor}");
        let stat = match rustix::fs::stat(&path) {
            Ok(stat) => stat,
            Err(Errno::NOENT) => return Err(Errno::BADF.into()),
            Err(why) => return Err(why.into()),
        };
        if FileType::from_raw_mode(stat.st_mode) != FileType::Socket {
            return Ok(None);
        }
        let mut name = [0; 64];
        let len = rustix::fs::getxattr(&path, "system.sockprotoname", &mut name)?;
        let protocol = match &name[..len] {
            b"TCP\0" | b"TCPv6\0" => Protocol::Tcp,
            b"UDP\0" | b"UDPv6\0" => Protocol::Udp,
            _ => return Ok(None),
        };
        Ok(Some(Self {
            id: SocketId(stat.st_ino),
            protocol,
        }))
    }
}
