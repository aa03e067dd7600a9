//! The system calls that wait for the helper's answer. A process can have only one listener for
//! those, so the Landlock guard, pinned randomness and reports of crashes share it.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use rockrun_pins::CRASHED;
use rustix::{
    event::{PollFd, PollFlags},
    process::Pid,
};
use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompFilter, sock_filter};

use crate::{
    guard::{Guard, guarded_calls},
    randomness::{OPENING_CALLS, Randomness},
    stacks::Crash,
    sys::{self, Answer},
};

#[derive(Default)]
pub(crate) struct Calls {
    pub listener: Option<OwnedFd>,
    pub guard: Option<Guard>,
    pub randomness: Option<Randomness>,
    pub reports_crashes: bool,
    /// The latest of any of the program's processes.
    pub crash: Option<Crash>,
}

/// A filter that hands these calls to a listener.
fn handing_over(calls: &[i64]) -> Result<BpfProgram, BackendError> {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let arch = std::env::consts::ARCH.try_into()?;
    let mut program: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Trace(0), arch)?
            .try_into()?;
    for instruction in &mut program {
        if u32::from(instruction.code) != libc::BPF_RET {
            continue;
        }
        match instruction.k {
            // seccompiler has no name for this action.
            libc::SECCOMP_RET_TRACE => instruction.k = libc::SECCOMP_RET_USER_NOTIF,
            // It would kill a 32-bit program. Under Landlock, the other filter still does.
            libc::SECCOMP_RET_KILL_PROCESS => instruction.k = libc::SECCOMP_RET_ALLOW,
            _ => {}
        }
    }
    Ok(program)
}

/// Puts calls that are made from the lowest 4 GiB of memory to the first filter, and all others to
/// the second. Only a program that is linked at a fixed address has code there.
fn by_address_of_caller(low: BpfProgram, high: BpfProgram) -> BpfProgram {
    let instruction = |code: u32, jt, k| sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let upper_half_of_address = std::mem::offset_of!(libc::seccomp_data, instruction_pointer) + 4;
    let choice = vec![
        instruction(
            libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
            0,
            upper_half_of_address as u32,
        ),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, 0),
        instruction(libc::BPF_JMP | libc::BPF_JA, 0, low.len() as u32),
    ];
    [choice, low, high].concat()
}

impl Calls {
    /// `None` if no call needs an answer.
    pub fn filter(&self) -> io::Result<Option<BpfProgram>> {
        let mut calls = Vec::new();
        if self.guard.is_some() {
            calls.extend(guarded_calls());
        }
        if self.randomness.is_some() || self.reports_crashes {
            calls.push(libc::SYS_getrandom);
        }
        if calls.is_empty() {
            return Ok(None);
        }
        let usual = handing_over(&calls).map_err(io::Error::other)?;
        if self.randomness.is_none() {
            return Ok(Some(usual));
        }
        // A static program opens `/dev/urandom` unseen by the preloaded library.
        calls.extend(OPENING_CALLS.iter().map(|(number, _)| *number));
        let of_static = handing_over(&calls).map_err(io::Error::other)?;
        Ok(Some(by_address_of_caller(of_static, usual)))
    }

    pub fn listening_on(mut self, listener: Option<OwnedFd>) -> Self {
        if listener.is_none()
            && let Some(randomness) = &self.randomness
        {
            randomness.file.note_real_randomness();
        }
        self.listener = listener;
        self
    }

    /// The listener, and then each stream.
    pub fn watched(&self) -> Vec<PollFd<'_>> {
        let mut watched = Vec::new();
        if let Some(listener) = &self.listener {
            watched.push(PollFd::new(listener, PollFlags::IN));
        }
        if let Some(randomness) = &self.randomness {
            watched.extend(randomness.watched());
        }
        watched
    }

    /// `events` has what happened to each of [`watched`](Self::watched).
    pub fn serve(&mut self, events: &[PollFlags]) {
        let Some((of_listener, of_streams)) = events.split_first() else {
            return;
        };
        if let Some(randomness) = &mut self.randomness {
            randomness.feed_streams(of_streams);
        }
        // If the call's process has died meanwhile, there is nothing to do.
        if of_listener.contains(PollFlags::IN)
            && let Some(listener) = self.listener.take()
        {
            if let Ok(call) = sys::next_call(listener.as_fd()) {
                let answer = self.answer(call.data.nr.into(), call.pid, call.data.args);
                let _ = sys::answer_call(listener.as_fd(), call.id, answer);
            }
            self.listener = Some(listener);
        }
    }

    fn answer(&mut self, call: i64, thread: u32, arguments: [u64; 6]) -> Answer {
        if call == libc::SYS_getrandom
            && let [_, _, CRASHED, signal, context, _] = arguments
        {
            self.crash = Pid::from_raw(thread as i32)
                .and_then(|thread| Crash::observe(thread, signal as i32, context));
            return Answer::Return(0);
        }
        if let Some(randomness) = &mut self.randomness
            && let Some(answer) = randomness.answer(call, thread, arguments)
        {
            return answer;
        }
        match &self.guard {
            Some(guard) => guard.answer(call, thread, arguments),
            None => Answer::Proceed,
        }
    }
}
