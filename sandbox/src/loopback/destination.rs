//! Reads where a call is to send, from the memory of the process that made it.

use std::{
    fs::File,
    io,
    mem::offset_of,
    net::{IpAddr, SocketAddr},
    os::unix::fs::FileExt,
};

use libc::{mmsghdr, msghdr, sockaddr, sockaddr_in, sockaddr_in6};
use rustix::io::Errno;

pub(super) struct Memory(File);

impl Memory {
    pub fn of(thread: u32) -> io::Result<Self> {
        File::open(format!("/proc/{thread}/mem")).map(Self)
    }

    /// A call that sends on a connected socket, or disconnects one, has none.
    pub fn destinations(&self, call: i64, arguments: [u64; 6]) -> io::Result<Vec<SocketAddr>> {
        match call {
            libc::SYS_connect if self.family(arguments[1])? == libc::AF_UNSPEC => Ok(Vec::new()),
            libc::SYS_connect => Ok(vec![self.address(arguments[1])?]),
            libc::SYS_sendto => Ok(vec![self.address(arguments[4])?]),
            libc::SYS_sendmsg => self.destinations_of_messages(arguments[1], 1),
            _ => self.destinations_of_messages(arguments[1], arguments[2] as u32),
        }
    }

    fn destinations_of_messages(&self, first: u64, count: u32) -> io::Result<Vec<SocketAddr>> {
        let mut destinations = Vec::new();
        // The kernel sends no more than this many in one call.
        for at in 0..count.min(libc::UIO_MAXIOV as u32) as usize {
            let start = at * size_of::<mmsghdr>();
            let name = u64::from_ne_bytes(self.read(first, start + offset_of!(msghdr, msg_name))?);
            let len =
                u32::from_ne_bytes(self.read(first, start + offset_of!(msghdr, msg_namelen))?);
            if name != 0 && len != 0 {
                destinations.push(self.address(name)?);
            }
        }
        Ok(destinations)
    }

    fn family(&self, pointer: u64) -> io::Result<i32> {
        let bytes = self.read(pointer, offset_of!(sockaddr, sa_family))?;
        Ok(u16::from_ne_bytes(bytes).into())
    }

    fn address(&self, pointer: u64) -> io::Result<SocketAddr> {
        let address = match self.family(pointer)? {
            libc::AF_INET => {
                IpAddr::from(self.read::<4>(pointer, offset_of!(sockaddr_in, sin_addr))?)
            }
            libc::AF_INET6 => {
                IpAddr::from(self.read::<16>(pointer, offset_of!(sockaddr_in6, sin6_addr))?)
            }
            _ => return Err(Errno::AFNOSUPPORT.into()),
        };
        // Both families have the port in the same place.
        let port = u16::from_be_bytes(self.read(pointer, offset_of!(sockaddr_in, sin_port))?);
        Ok(SocketAddr::new(address, port))
    }

    fn read<const LEN: usize>(&self, pointer: u64, offset: usize) -> io::Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        self.0
            .read_exact_at(&mut bytes, pointer.saturating_add(offset as u64))
            .map_err(|_| Errno::FAULT)?;
        Ok(bytes)
    }
}
