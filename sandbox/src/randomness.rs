//! Answers the calls for randomness that reach the kernel: those of static programs and inline
//! system calls, and the preloaded library's requests for a stream.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write},
    os::unix::{fs::FileExt, net::UnixStream},
};

use rockrun_pins::{OPEN_STREAM, PinFile, derive, fill};
use rustix::net::sockopt::set_socket_send_buffer_size;

use rustix::event::{PollFd, PollFlags};

use crate::{
    guard::read_path,
    sys::{self, Answer},
};

/// The calls that open a file, each with the position of its path, which the flags follow.
pub(crate) const OPENING_CALLS: &[(i64, usize)] = &[
    (libc::SYS_openat, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 0),
];

/// Randomness is made in blocks of this size, each with a key of its own.
const BLOCK: usize = 4096;

/// The most that the kernel gives for one call, and the flags that it knows.
const MAX_DRAW: u64 = (32 << 20) - 1;
const KNOWN_FLAGS: u64 = 7;

/// Most readers want a few bytes, so a stream gets a large buffer only after this many.
const EAGER_AFTER: usize = 8 * BLOCK;
const EAGER_BUFFER: usize = 256 << 10;

pub(crate) struct Randomness {
    pub file: PinFile,
    /// Calls are counted by their thread's key, length and flags, so that libc's own do not shift
    /// the program's.
    calls: HashMap<(u64, u64, u64), u64>,
    streams: Vec<Stream>,
}

/// Stands in for one descriptor of `/dev/urandom`.
struct Stream {
    socket: UnixStream,
    key: u64,
    sent: usize,
}

impl Randomness {
    pub fn new(file: PinFile) -> Self {
        Self {
            file,
            calls: HashMap::new(),
            streams: Vec::new(),
        }
    }

    pub fn watched(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.streams
            .iter()
            .map(|stream| PollFd::new(&stream.socket, PollFlags::OUT))
    }

    /// `events` has what happened to each of [`watched`](Self::watched).
    pub fn feed_streams(&mut self, events: &[PollFlags]) {
        let mut events = events.iter();
        self.streams
            .retain_mut(|stream| events.next().is_none_or(PollFlags::is_empty) || stream.feed());
    }

    /// `None` if the call does not ask for randomness. What cannot be answered here is left to the
    /// kernel, and noted.
    pub fn answer(&mut self, call: i64, thread: u32, arguments: [u64; 6]) -> Option<Answer> {
        let answer = if call == libc::SYS_getrandom {
            self.getrandom(thread, arguments)
        } else {
            let &(_, at) = OPENING_CALLS.iter().find(|(number, _)| *number == call)?;
            let path = read_path(thread, arguments[at]).ok()?;
            let flags = arguments[at + 1] as i32;
            let is_random = path == *"/dev/urandom" || path == *"/dev/random";
            if !is_random || flags & (libc::O_ACCMODE | libc::O_PATH) != libc::O_RDONLY {
                return None;
            }
            let key = self.next_key(thread, 0, OPEN_STREAM);
            self.open_stream(key, flags)
        };
        Some(answer.unwrap_or_else(|_| {
            self.file.note_real_randomness();
            Answer::Proceed
        }))
    }

    fn getrandom(&mut self, thread: u32, arguments: [u64; 6]) -> io::Result<Answer> {
        let [address, len, flags, key, open_flags, _] = arguments;
        let flags = u64::from(flags as u32);
        if flags == OPEN_STREAM {
            self.open_stream(key, open_flags as i32)
        } else if flags > KNOWN_FLAGS || len == 0 || address == 0 {
            Ok(Answer::Proceed)
        } else {
            self.draw(thread, address, len.min(MAX_DRAW), flags)
        }
    }

    fn next_key(&mut self, thread: u32, len: u64, flags: u64) -> u64 {
        let thread_key = self.file.key_of_thread(thread as i32);
        let count = self.calls.entry((thread_key, len, flags)).or_default();
        *count += 1;
        // The library numbers its own draws from zero, under the same key.
        derive(derive(thread_key, 1 << 63 | len << 32 | flags), *count)
    }

    fn draw(&mut self, thread: u32, address: u64, len: u64, flags: u64) -> io::Result<Answer> {
        let key = self.next_key(thread, len, flags);
        let memory = File::options()
            .write(true)
            .open(format!("/proc/{thread}/mem"))?;
        for offset in (0..len).step_by(BLOCK) {
            let block = &mut [0; BLOCK][..BLOCK.min((len - offset) as usize)];
            fill(derive(key, offset), block);
            memory.write_all_at(block, address.saturating_add(offset))?;
        }
        Ok(Answer::Return(len as i64))
    }

    /// A socket, and not a pipe, since only a socket can make every read wait until it is full.
    fn open_stream(&mut self, key: u64, flags: i32) -> io::Result<Answer> {
        let (socket, theirs) = UnixStream::pair()?;
        sys::fill_every_read(&theirs)?;
        socket.set_nonblocking(true)?;
        set_socket_send_buffer_size(&socket, BLOCK)?;
        let mut stream = Stream {
            socket,
            key,
            sent: 0,
        };
        stream.feed();
        self.streams.push(stream);
        Ok(Answer::Give {
            file: theirs.into(),
            close_on_exec: flags & libc::O_CLOEXEC != 0,
        })
    }
}

impl Stream {
    /// Writes until the socket is full, but not for ever. False if its reader has gone.
    fn feed(&mut self) -> bool {
        for _ in 0..EAGER_BUFFER / BLOCK {
            let mut block = [0; BLOCK];
            fill(derive(self.key, (self.sent / BLOCK) as u64), &mut block);
            match self.socket.write(&block[self.sent % BLOCK..]) {
                Ok(len) => self.sent += len,
                Err(why) => return why.kind() == io::ErrorKind::WouldBlock,
            }
            if self.sent == EAGER_AFTER {
                // A small buffer only costs speed.
                let _ = set_socket_send_buffer_size(&self.socket, EAGER_BUFFER);
            }
        }
        true
    }
}
