//! What a process's cases took of a GPU, and what sharing it cost them.

use std::time::Duration;

use bstr::ByteSlice;
use rockrun_sandbox::Ending;

use crate::{Attempt, Consumption, MemorySample, Process, ProcessId, Record, Verdict};

/// A driver sets up one process's context on a GPU at a time, and takes about this long for each.
/// Runtimes ask for theirs in the first case, so it is not measured as start-up.
pub const CONTEXT_TIME: Duration = Duration::from_millis(200);

/// With this the kernel ends a process when the host has no memory left.
const SIGKILL: i32 = 9;

/// What CUDA, HIP, OpenCL, Vulkan, Level Zero, their libraries and the host say then, in lower case.
const SIGNS_OF_EXHAUSTION: [&str; 12] = [
    "out of memory",
    "outofmemory",
    "out_of_memory",
    "out_of_device_memory",
    "out_of_host_memory",
    "out_of_resources",
    "errormemoryallocation",
    "alloc_failed",
    "allocation_failure",
    "status_memory_error",
    "bad_alloc",
    "cannot allocate memory",
];

impl Record {
    /// How much of an attempt's time may have gone to setting up other processes' contexts.
    pub fn wait_for_company(&self, attempt: &Attempt) -> Duration {
        if attempt.order > 0 {
            return Duration::ZERO;
        }
        CONTEXT_TIME * self.process(attempt.process).start.gpu_company
    }
}

impl Consumption {
    pub fn add_sample(&mut self, sample: MemorySample) {
        match &mut self.gpu_memory[..] {
            [.., last] if last.order == sample.order => last.bytes = last.bytes.max(sample.bytes),
            // Of a stretch of equal samples, the first and the last say all.
            [.., earlier, last] if earlier.bytes == sample.bytes && last.bytes == sample.bytes => {
                *last = sample
            }
            _ => self.gpu_memory.push(sample),
        }
    }

    pub fn peak_gpu_memory(&self) -> Option<u64> {
        self.gpu_memory.iter().map(|sample| sample.bytes).max()
    }

    /// A case that fell between two samples is taken to have held the larger.
    pub fn gpu_memory_of(&self, order: u32) -> Option<u64> {
        let after = self
            .gpu_memory
            .partition_point(|sample| sample.order < order);
        let next = self.gpu_memory.get(after);
        if let Some(own) = next.filter(|sample| sample.order == order) {
            return Some(own.bytes);
        }
        let previous = self.gpu_memory[..after].last();
        previous
            .into_iter()
            .chain(next)
            .map(|sample| sample.bytes)
            .max()
    }
}

impl Process {
    fn had_full_gpu(&self) -> bool {
        self.consumption().is_some_and(|taken| taken.gpu_was_full)
    }
    /// `None` if it did not end, or was not measured.
    pub fn consumption(&self) -> Option<&Consumption> {
        self.end.as_ref()?.consumption.as_ref()
    }
}

fn speaks_of_exhaustion(text: &[u8]) -> bool {
    let text = text.to_ascii_lowercase();
    SIGNS_OF_EXHAUSTION
        .iter()
        .any(|sign| text.contains_str(sign))
}

impl Record {
    /// Whether a failed attempt came with a sign that memory ran out. Its process has ended.
    pub fn lacked_memory(&self, attempt: &Attempt) -> bool {
        let Some(end) = &self.process(attempt.process).end else {
            return false;
        };
        let was_killed =
            attempt.verdict == Verdict::Crashed && end.ending == Ending::Signal(SIGKILL);
        was_killed
            || self.process(attempt.process).had_full_gpu()
            || speaks_of_exhaustion(self.output(attempt).as_bytes())
    }

    /// The same, for what went wrong in a process outside its cases.
    pub fn process_lacked_memory(&self, process: ProcessId) -> bool {
        let mut problems = self
            .problems
            .iter()
            .filter(|problem| problem.process == Some(process));
        self.process(process).had_full_gpu()
            || problems.any(|problem| speaks_of_exhaustion(self.problem_output(problem).as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_case_is_taken_to_hold_less_than_it_was_seen_to() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut consumption = Consumption::default();
            let mut samples = Vec::new();
            let mut order = 0;
            for _ in 0..40 {
                order += rng.u32(0..3);
                samples.push(MemorySample {
                    order,
                    bytes: rng.u64(0..3),
                });
                consumption.add_sample(samples[samples.len() - 1]);
            }
            for sample in samples {
                assert!(
                    consumption.gpu_memory_of(sample.order) >= Some(sample.bytes),
                    "seed {seed}"
                );
            }
        }
    }
}
