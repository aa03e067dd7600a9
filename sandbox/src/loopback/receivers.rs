//! Finds the host's sockets that could receive what is sent to an address, in `/proc/net`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use super::socket::{Protocol, SocketId};

/// The state of a TCP socket that listens.
const LISTENING: &str = "0A";

/// The kernel searches its whole table of connections to fill a large buffer.
const SMALL_BUFFER: usize = 256;

/// One line of a table.
struct Entry {
    id: SocketId,
    bound_to: SocketAddr,
    is_listening: bool,
}

impl Entry {
    fn parse(line: &str) -> Option<Self> {
        let columns: Vec<&str> = line.split_whitespace().collect();
        let [_, local, _, state, _, _, _, _, _, inode, ..] = columns[..] else {
            return None;
        };
        let (address, port) = local.split_once(':')?;
        Some(Self {
            id: SocketId(inode.parse().ok()?),
            bound_to: SocketAddr::new(parse_address(address)?, u16::from_str_radix(port, 16).ok()?),
            is_listening: state == LISTENING,
        })
    }

    fn receives(&self, destination: SocketAddr) -> bool {
        let has_address = match self.bound_to.ip().to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => destination.is_ipv4(),
            // The table does not say whether such a socket is kept to IPv6.
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => true,
            address => address == destination.ip(),
        };
        has_address && self.bound_to.port() == destination.port()
    }
}

/// An address is printed as 32-bit words, each in the processor's byte order.
fn parse_address(digits: &str) -> Option<IpAddr> {
    let mut bytes = Vec::new();
    for word in digits.as_bytes().chunks(8) {
        let word = u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    match <[u8; 4]>::try_from(bytes) {
        Ok(bytes) => Some(bytes.into()),
        Err(bytes) => Some(<[u8; 16]>::try_from(bytes).ok()?.into()),
    }
}

pub(super) fn at(protocol: Protocol, destination: SocketAddr) -> io::Result<Vec<SocketId>> {
    let (ipv4_table, ipv6_table) = match protocol {
        Protocol::Tcp => ("/proc/net/tcp", "/proc/net/tcp6"),
        Protocol::Udp => ("/proc/net/udp", "/proc/net/udp6"),
    };
    let mut receivers = Vec::new();
    if destination.is_ipv4() {
        receivers = in_table(ipv4_table, protocol, destination)?;
    }
    // An IPv6 socket can take IPv4 too, but the kernel prefers an IPv4 listener. A TCP table takes
    // milliseconds to read even when it is empty.
    if receivers.is_empty() || protocol == Protocol::Udp {
        receivers.extend(in_table(ipv6_table, protocol, destination)?);
    }
    Ok(receivers)
}

fn in_table(table: &str, protocol: Protocol, destination: SocketAddr) -> io::Result<Vec<SocketId>> {
    let file = match File::open(table) {
        Ok(file) => file,
        // A kernel may have no IPv6.
        Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Err(why) => return Err(why),
    };
    let mut receivers = Vec::new();
    for line in BufReader::with_capacity(SMALL_BUFFER, file).lines().skip(1) {
        let entry = Entry::parse(&line?).ok_or(io::ErrorKind::InvalidData)?;
        // Listeners come before all connections.
        if protocol == Protocol::Tcp && !entry.is_listening {
            break;
        }
        if entry.receives(destination) {
            receivers.push(entry.id);
        }
    }
    Ok(receivers)
}
