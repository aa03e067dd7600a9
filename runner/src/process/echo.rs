//! Hands a process's output on as it comes, in whole lines and with secrets masked.

use bstr::ByteSlice;
use rockrun_framework::MARK;
use rockrun_record::Secrets;

use crate::Observer;

/// Of a line that grows past twice this, all but this much is handed on. A secret that is cut off
/// by the end lies within the rest.
const HELD_BACK: usize = 256 << 10;

pub(crate) struct Echo<'a> {
    suite: &'a str,
    secrets: &'a Secrets,
    observer: &'a dyn Observer,
    pending: Vec<u8>,
}

impl<'a> Echo<'a> {
    /// `None` if the observer does not want output.
    pub fn new(suite: &'a str, secrets: &'a Secrets, observer: &'a dyn Observer) -> Option<Self> {
        observer.wants_output().then(|| Self {
            suite,
            secrets,
            observer,
            pending: Vec::new(),
        })
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
        if let Some(newline) = self.pending.rfind_byte(b'\n') {
            self.hand_on(newline + 1);
        }
        if self.pending.len() > 2 * HELD_BACK {
            self.hand_on(self.pending.len() - HELD_BACK);
        }
    }

    fn hand_on(&mut self, len: usize) {
        self.secrets.mask(&mut self.pending);
        let mut printed = Vec::with_capacity(len);
        for line in self.pending[..len].lines_with_terminator() {
            printed.extend_from_slice(&line[..line.find(MARK).unwrap_or(line.len())]);
        }
        self.observer.output(self.suite, &printed.to_str_lossy());
        self.pending.drain(..len);
    }
}

impl Drop for Echo<'_> {
    fn drop(&mut self) {
        self.hand_on(self.pending.len());
    }
}
