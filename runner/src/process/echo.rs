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
        if let Some(newline) = self.pending.rfind_byte(b'\n')
            && !self.secrets.may_be_cut_off(&self.pending)
        {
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

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    struct Screen(Mutex<String>);

    impl Observer for Screen {
        fn wants_output(&self) -> bool {
            true
        }

        fn output(&self, _suite: &str, text: &str) {
            self.0.lock().unwrap().push_str(text);
        }
    }

    #[test]
    fn a_secret_of_several_lines_is_masked_wherever_a_read_ends() {
        let key = "-----BEGIN THE KEY-----\nshort\nlines";
        let secrets = Secrets::new(&[("KEY".into(), key.into())].into());
        let output = format!("before\n{key}\nafter\n");
        for cut in 0..output.len() {
            let screen = Screen(Mutex::default());
            let mut echo = Echo::new("suite", &secrets, &screen).unwrap();
            echo.write(&output.as_bytes()[..cut]);
            echo.write(&output.as_bytes()[cut..]);
            let expected = format!("before\n{}\nafter\n", "*".repeat(key.len()));
            assert_eq!(*screen.0.lock().unwrap(), expected, "cut at {cut}");
        }
    }
}
