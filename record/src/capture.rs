//! Collects output in bounded memory and disk, with secrets masked and the whole of it hashed.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering},
};

use rockrun_registry::Digest;

use crate::{Output, Span, Verdict, secrets::Secrets};

/// Of longer output, this much of the start and of the end is kept.
const HEAD: usize = 256 << 10;
const TAIL: usize = 768 << 10;

/// This much is kept of a case that went well.
const ROUTINE: usize = 16 << 10;
/// Once the log is this large, nothing is kept of a case that went well.
const ROUTINE_BUDGET: u64 = 256 << 20;

/// Once the log is this large, even a failure keeps only `LAST_RESORT` bytes.
const BUDGET: u64 = 1 << 30;
const LAST_RESORT: usize = 4 << 10;

/// More is kept of the output of what went wrong.
#[derive(Clone, Copy)]
pub enum Importance {
    Failure,
    Routine,
}

impl From<Verdict> for Importance {
    fn from(verdict: Verdict) -> Self {
        if verdict.is_bad() {
            Self::Failure
        } else {
            Self::Routine
        }
    }
}

/// The run's one file of output, which every process's thread appends to.
pub struct Log {
    file: File,
    end: AtomicU64,
}

impl Log {
    pub fn new(file: File) -> Self {
        Self {
            file,
            end: AtomicU64::new(0),
        }
    }

    pub fn append(&self, bytes: &[u8]) -> io::Result<Span> {
        let span = Span {
            offset: self.end.fetch_add(bytes.len() as u64, Ordering::Relaxed),
            len: bytes.len() as u64,
        };
        self.file.write_all_at(bytes, span.offset).map(|()| span)
    }

    /// Whether it can still take what a failure can do without.
    pub fn has_room(&self) -> bool {
        self.end.load(Ordering::Relaxed) < BUDGET
    }

    fn allowance(&self, importance: Importance) -> usize {
        match (importance, self.end.load(Ordering::Relaxed)) {
            (Importance::Failure, ..BUDGET) => HEAD + TAIL,
            (Importance::Failure, _) => LAST_RESORT,
            (Importance::Routine, ..ROUTINE_BUDGET) => ROUTINE,
            (Importance::Routine, _) => 0,
        }
    }
}

/// The output of one case, or of a process between its cases.
pub struct Capture<'a> {
    secrets: &'a Secrets,
    /// The start and the latest bytes, with a gap at `HEAD` once any have been dropped.
    bytes: Vec<u8>,
    total: u64,
    /// Exists once bytes have been dropped, and has seen those and the start.
    hasher: Option<Box<blake3::Hasher>>,
}

impl<'a> Capture<'a> {
    pub fn new(secrets: &'a Secrets) -> Self {
        Self {
            secrets,
            bytes: Vec::new(),
            total: 0,
            hasher: None,
        }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.total += bytes.len() as u64;
        if self.bytes.len() > HEAD + 4 * TAIL {
            // A secret that is cut off by the end lies within the tail, and is masked next time.
            self.mask();
            let end = self.bytes.len() - TAIL;
            let from = if self.hasher.is_some() { HEAD } else { 0 };
            self.hasher
                .get_or_insert_default()
                .update(&self.bytes[from..end]);
            self.bytes.drain(HEAD..end);
        }
    }

    fn mask(&mut self) {
        let from = if self.hasher.is_some() { HEAD } else { 0 };
        self.secrets.mask(&mut self.bytes[from..]);
    }

    pub fn mentions(&self, text: &str) -> bool {
        memchr::memmem::find(&self.bytes, text.as_bytes()).is_some()
    }

    /// `None` if nothing was written.
    pub fn store(mut self, log: &Log, importance: Importance) -> io::Result<Option<Output>> {
        if self.total == 0 {
            return Ok(None);
        }
        self.mask();
        let digest = match &mut self.hasher {
            Some(hasher) => hasher.update(&self.bytes[HEAD..]).finalize().into(),
            None => Digest::of(&self.bytes),
        };
        let allowance = log.allowance(importance);
        if self.total > allowance as u64 {
            let gap = if allowance == 0 {
                String::new()
            } else {
                format!(
                    "\n[rockrun left out {} bytes here]\n",
                    self.total - allowance as u64
                )
            };
            let head = allowance / 4;
            let tail = allowance - head;
            self.bytes
                .splice(head..self.bytes.len() - tail, gap.bytes());
        }
        Ok(Some(Output {
            span: log.append(&self.bytes)?,
            total: self.total,
            digest,
        }))
    }
}

#[cfg(test)]
mod tests {
    use bstr::ByteSlice;

    use super::*;

    #[test]
    fn the_hash_and_the_mask_do_not_depend_on_how_output_arrives() {
        let secret = "hunter2-hunter2".to_owned();
        let secrets = Secrets::new(&[("KEY".to_owned(), secret.clone())].into());
        let mut rng = fastrand::Rng::with_seed(3);
        for lines in [1, 3_000, 400_000] {
            let text: String = (0..lines)
                .map(|line| format!("{line} {secret}\n"))
                .collect();
            let log = Log::new(tempfile::tempfile().unwrap());
            let mut capture = Capture::new(&secrets);
            let mut rest = text.as_bytes();
            while !rest.is_empty() {
                capture.write(
                    rest.split_off(..rng.usize(1..70_000).min(rest.len()))
                        .unwrap(),
                );
            }
            let output = capture.store(&log, Importance::Failure).unwrap().unwrap();
            let masked = text.replace(&secret, &"*".repeat(secret.len()));
            assert_eq!(
                (output.digest, output.total),
                (Digest::of(masked.as_bytes()), text.len() as u64)
            );
            let mut stored = vec![0; output.span.len as usize];
            log.file.read_exact_at(&mut stored, 0).unwrap();
            assert!(stored.len() < HEAD + TAIL + 100 && !stored.contains_str("unter"));
            assert!(
                stored.starts_with(b"0 ***")
                    && stored.ends_with(format!("{} ***************\n", lines - 1).as_bytes())
            );
        }
    }
}
