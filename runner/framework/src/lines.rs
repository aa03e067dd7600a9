//! Cuts a stream into lines, in bounded memory.

/// Of a longer line, only this much of the end is sure to come in one piece.
const KEPT: usize = 128 << 10;

/// Whether more bytes may follow those that have been pushed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Input {
    Open,
    Ended,
}

#[derive(Default)]
pub(super) struct Lines {
    bytes: Vec<u8>,
    start: usize,
    /// No newline lies between `start` and this.
    searched: usize,
}

impl Lines {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.drain(..self.start);
        self.searched -= self.start;
        self.start = 0;
        self.bytes.extend_from_slice(bytes);
    }

    /// The next line with its newline, or the front of a very long one. Once the input has ended,
    /// what is left counts as a line.
    pub fn peek(&mut self, input: Input) -> Option<&[u8]> {
        let newline =
            memchr::memchr(b'\n', &self.bytes[self.searched..]).map(|at| self.searched + at);
        self.searched = newline.unwrap_or(self.bytes.len());
        let end = match newline {
            Some(at) => at + 1,
            None if input == Input::Ended => self.bytes.len(),
            None if self.len() > 2 * KEPT => self.bytes.len() - KEPT,
            None => return None,
        };
        let line = &self.bytes[self.start..end];
        if line.is_empty() { None } else { Some(line) }
    }

    /// All the whole lines that come before the first occurrence of `byte`.
    pub fn before(&self, byte: u8) -> &[u8] {
        let rest = &self.bytes[self.start..];
        let clear = &rest[..memchr::memchr(byte, rest).unwrap_or(rest.len())];
        &clear[..memchr::memrchr(b'\n', clear).map_or(0, |at| at + 1)]
    }

    pub fn advance(&mut self, len: usize) {
        self.start += len;
        self.searched = self.searched.max(self.start);
    }

    /// How many bytes are waiting.
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }
}
