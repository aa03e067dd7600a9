//! Reads the memory of a thread that waits in a call.

use std::{fs::File, io, os::unix::fs::FileExt};

use crate::sys;

/// No processor has smaller pages.
const PAGE: u64 = 4096;

/// A bad address gives `EFAULT`.
pub(crate) fn read(thread: u32, address: u64, bytes: &mut [u8]) -> io::Result<()> {
    match sys::read_memory(thread, address, bytes) {
        // Some containers refuse that call, and allow the slower way.
        Err(why) if matches!(why.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) => {
            File::open(format!("/proc/{thread}/mem"))?
                .read_exact_at(bytes, address)
                .map_err(|_| io::Error::from_raw_os_error(libc::EFAULT))
        }
        other => other,
    }
}

/// A C string of up to a path's length. Null reads as empty.
pub(crate) fn read_text(thread: u32, mut address: u64) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    let mut buffer = [0; 256];
    while address != 0 && text.len() < libc::PATH_MAX as usize {
        // The page after the text may not be mapped.
        let len = buffer.len().min((PAGE - address % PAGE) as usize);
        read(thread, address, &mut buffer[..len])?;
        let end = buffer[..len].iter().position(|&byte| byte == 0);
        text.extend_from_slice(&buffer[..end.unwrap_or(len)]);
        if end.is_some() {
            break;
        }
        address = address.wrapping_add(len as u64);
    }
    Ok(text)
}
