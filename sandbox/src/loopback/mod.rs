//! Lets a process under Landlock reach its own sockets, and nobody else's.
//!
//! Landlock can allow only ports that are known beforehand, on every address at once, and knows
//! nothing of datagrams. So the helper judges each destination by who is listening there.
//!
//! The kernel reads the destination again after the helper has, so a program that changes it from
//! another thread gets past. Making the call on the program's behalf would take `pidfd_getfd`,
//! which Docker refuses.

mod destination;
mod receivers;
mod socket;

use std::{
    collections::HashSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use libc::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, SOCK_DGRAM, SOCK_STREAM};
use rustix::net::SendFlags;

use self::{
    destination::Memory,
    socket::{Protocol, Socket, SocketId},
};
use crate::{
    handover::When,
    sys::{self, Answer},
};

/// A `sendmsg` with this flag is not handed over, so the child can use it to send the helper the
/// listener itself. Unix sockets ignore the flag, and the filter that comes next refuses it.
pub(crate) const UNJUDGED: SendFlags = SendFlags::from_bits_retain(libc::MSG_FASTOPEN as u32);

pub(crate) const HANDED_OVER: [(i64, When); 7] = [
    (libc::SYS_socket, When::Always),
    (libc::SYS_bind, When::Always),
    (libc::SYS_listen, When::Always),
    (libc::SYS_connect, When::Always),
    (libc::SYS_sendto, When::PointerIsSet { argument: 4 }),
    (
        libc::SYS_sendmsg,
        When::FlagIsClear {
            argument: 2,
            flag: UNJUDGED.bits(),
        },
    ),
    (libc::SYS_sendmmsg, When::Always),
];

pub(crate) struct Loopback {
    supervisor: Option<SocketAddr>,
    /// Until the program has one, none of its calls can reach the network.
    has_ip_socket: bool,
    /// The sockets on which any of the program's processes may be receiving.
    own: HashSet<SocketId>,
}

impl Loopback {
    pub fn new(supervisor_port: Option<u16>) -> Self {
        Self {
            supervisor: supervisor_port.map(|port| (Ipv4Addr::LOCALHOST, port).into()),
            has_ip_socket: false,
            own: HashSet::new(),
        }
    }

    /// `None` if the call is not about sockets.
    pub fn answer(&mut self, call: i64, thread: u32, arguments: [u64; 6]) -> Option<Answer> {
        if !HANDED_OVER.iter().any(|(number, _)| *number == call) {
            return None;
        }
        let judged = match call {
            libc::SYS_socket => self.judge_new_socket(arguments),
            _ if !self.has_ip_socket => Ok(()),
            libc::SYS_bind | libc::SYS_listen => {
                if let Ok(Some(socket)) = Socket::of(thread, arguments[0] as i32) {
                    self.own.insert(socket.id);
                }
                Ok(())
            }
            _ => self.judge_sending(call, thread, arguments),
        };
        Some(match judged {
            Ok(()) => Answer::Proceed,
            Err(why) => Answer::Fail(why.raw_os_error().unwrap_or(libc::EACCES)),
        })
    }

    /// Of the kinds of socket that can leave the host, only plain TCP and UDP are allowed.
    fn judge_new_socket(&mut self, arguments: [u64; 6]) -> io::Result<()> {
        let [family, kind, protocol, ..] = arguments.map(|argument| argument as i32);
        let kind = kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        match (family, kind, protocol) {
            (AF_UNIX | AF_NETLINK, ..) => Ok(()),
            (AF_INET | AF_INET6, SOCK_STREAM, 0 | libc::IPPROTO_TCP)
            | (AF_INET | AF_INET6, SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => {
                self.has_ip_socket = true;
                Ok(())
            }
            _ => Err(io::Error::from_raw_os_error(libc::EACCES)),
        }
    }

    fn judge_sending(&mut self, call: i64, thread: u32, arguments: [u64; 6]) -> io::Result<()> {
        let Some(socket) = Socket::of(thread, arguments[0] as i32)? else {
            return Ok(());
        };
        match socket.protocol {
            // A stream goes where it was connected, whatever address a later call names.
            Protocol::Tcp if call != libc::SYS_connect => return Ok(()),
            Protocol::Tcp => {}
            // Sending gives the socket a port, at which replies arrive.
            Protocol::Udp => {
                self.own.insert(socket.id);
            }
        }
        for destination in Memory::of(thread)?.destinations(call, arguments)? {
            self.judge_destination(socket.protocol, as_routed(destination))?;
        }
        Ok(())
    }

    fn judge_destination(&self, protocol: Protocol, destination: SocketAddr) -> io::Result<()> {
        if protocol == Protocol::Tcp && Some(destination) == self.supervisor {
            return Ok(());
        }
        let address = destination.ip();
        if !address.is_loopback() && !sys::interface_addresses()?.contains(&address) {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        // Another's port looks closed, as it does in namespaces. So does one with no receiver,
        // which a firewall's rule may forward elsewhere.
        let mut receivers = receivers::at(protocol, destination)?;
        if receivers.is_empty() {
            // The kernel can skip a line if another socket closes while the table is read.
            receivers = receivers::at(protocol, destination)?;
        }
        if receivers.is_empty() || !receivers.iter().all(|id| self.own.contains(id)) {
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        Ok(())
    }
}

/// The kernel takes an IPv4 address in IPv6's form as IPv4, and no address as loopback.
fn as_routed(destination: SocketAddr) -> SocketAddr {
    let address = match destination.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    };
    SocketAddr::new(address, destination.port())
}
