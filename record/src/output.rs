//! Reads a record's output, launches and kept files.

use std::os::unix::fs::FileExt;

use bstr::ByteSlice;
use rockrun_registry::Digest;

use crate::{
    Attempt, Backtrace, Case, LAUNCH, Launch, Output, Part, Problem, ProcessId, Record, Result,
    Span,
};

/// How much of a process's shared output is shown with each of its failures.
const SHARED_TAIL: usize = 16 << 10;

/// A file that a process left in `ROCKRUN_OUTPUT`.
pub struct KeptFile<'a> {
    pub name: &'a [u8],
    pub digest: Digest,
    pub size: u64,
}

impl Record {
    /// What was kept of some output of `process`, or of the run itself.
    pub fn text(&self, process: Option<ProcessId>, output: Option<&Output>) -> Vec<u8> {
        let part = process.map_or(&self.parts[0], |process| self.part_of(process));
        output
            .map(|output| part.read(output.span))
            .unwrap_or_default()
    }

    /// What an attempt printed. If it failed and its framework mixes the output of cases, the end
    /// of that shared output follows.
    pub fn output(&self, attempt: &Attempt) -> String {
        let mut text = self.text(Some(attempt.process), attempt.output());
        if attempt.verdict.is_bad()
            && let Some(end) = &self.process(attempt.process).end
            && end.shared
        {
            let shared = self.text(Some(attempt.process), end.output.as_ref());
            if !shared.trim_ascii().is_empty() {
                text.extend(b"\n[printed by its process, whichever case was running]\n");
                text.extend(&shared[shared.len().saturating_sub(SHARED_TAIL)..]);
            }
        }
        text.to_str_lossy().into_owned()
    }

    /// What the attempt that explains a case's status printed.
    pub fn output_of(&self, case: &Case) -> String {
        case.deciding_attempt()
            .map(|attempt| self.output(attempt))
            .unwrap_or_default()
    }

    /// What an attempt printed, and then its top frames if it crashed or hung.
    pub fn account(&self, attempt: &Attempt) -> String {
        with_top_frames(self.output(attempt), self.backtrace(attempt))
    }

    /// The [`account`](Self::account) of the attempt that explains a case's status.
    pub fn account_of(&self, case: &Case) -> String {
        case.deciding_attempt()
            .map(|attempt| self.account(attempt))
            .unwrap_or_default()
    }

    pub fn problem_account(&self, problem: &Problem) -> String {
        with_top_frames(
            self.problem_output(problem),
            self.problem_backtrace(problem),
        )
    }

    pub fn problem_title(&self, problem: &Problem) -> String {
        format!(
            "{}: {}",
            self.plan.suites[problem.suite].name, problem.message
        )
    }

    pub fn problem_output(&self, problem: &Problem) -> String {
        let of_process = problem
            .process
            .and_then(|process| self.process(process).end.as_ref()?.output.as_ref());
        let mut text = self.text(problem.process, of_process);
        text.extend(self.text(problem.process, problem.output.as_ref()));
        text.to_str_lossy().into_owned()
    }

    pub fn launch(&self, process: ProcessId) -> Result<Launch> {
        let span = self.process(process).launch.unwrap_or_default();
        let bytes = self.part_of(process).read(span);
        Ok(LAUNCH.decode(&bytes, "a recorded launch")?)
    }

    /// The clock readings of a process, if they were kept.
    pub fn clocks(&self, process: ProcessId) -> Option<Vec<u8>> {
        Some(
            self.part_of(process)
                .read(self.process(process).end.as_ref()?.clocks?),
        )
    }

    pub fn kept_files(&self, process: ProcessId) -> Vec<KeptFile<'_>> {
        let part = self.part_of(process);
        let Some((_, tree)) = &part.files else {
            return Vec::new();
        };
        let folder = format!("output/{}", process.0 - part.first_process.0);
        let mut files = Vec::new();
        for entry in tree.under(folder.as_bytes()) {
            if let Some((digest, size)) = entry.file() {
                files.push(KeptFile {
                    name: &entry.path[folder.len() + 1..],
                    digest,
                    size,
                });
            }
        }
        files
    }
}

impl Part {
    /// A span that lies outside the log reads as nothing.
    pub(crate) fn read(&self, span: Span) -> Vec<u8> {
        let size = self.log.metadata().map_or(0, |metadata| metadata.len());
        let mut bytes = vec![0; span.len.min(size.saturating_sub(span.offset)) as usize];
        match self.log.read_exact_at(&mut bytes, span.offset) {
            Ok(()) => bytes,
            Err(_) => Vec::new(),
        }
    }
}

fn with_top_frames(mut text: String, backtrace: Option<Backtrace>) -> String {
    if let Some(backtrace) = backtrace {
        if !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        text += &backtrace.top();
    }
    text
}
