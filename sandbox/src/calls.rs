//! The system calls that wait for the helper's answer. A process can have only one listener for
//! those, so all that answer calls share it.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use rockrun_pins::CRASHED;
use rustix::{
    event::{PollFd, PollFlags},
    process::Pid,
};
use seccompiler::BpfProgram;

use crate::{
    Touch,
    guard::{Guard, guarded_calls},
    handover::{self, When},
    loopback::{self, Loopback},
    observe::{self, FIRST_UNKNOWN_CALL, Observer},
    other_ids,
    randomness::{OPENING_CALLS, Randomness},
    stacks::Crash,
    sys::{self, Answer, Call},
};

#[derive(Default)]
pub(crate) struct Calls {
    pub listener: Option<OwnedFd>,
    pub observer: Option<Observer>,
    /// The calls that wait for files. They have been taken from the listener, so no signal
    /// interrupts them.
    pub parked: Vec<Call>,
    pub guard: Option<Guard>,
    pub loopback: Option<Loopback>,
    pub refuses_other_ids: bool,
    pub randomness: Option<Randomness>,
    pub reports_crashes: bool,
    /// The latest of any of the program's processes.
    pub crash: Option<Crash>,
}

impl Calls {
    /// `None` if no call needs an answer.
    pub fn filter(&self) -> io::Result<Option<BpfProgram>> {
        let mut calls = Vec::new();
        if self.observer.is_some() {
            calls.extend(observe::handed_over());
        }
        if self.guard.is_some() {
            calls.extend(guarded_calls().map(|call| (call, When::Always)));
        }
        if self.loopback.is_some() {
            calls.extend(loopback::HANDED_OVER);
        }
        if self.refuses_other_ids {
            calls.extend(other_ids::handed_over());
        }
        if self.randomness.is_some() || self.reports_crashes {
            calls.push((libc::SYS_getrandom, When::Always));
        }
        if self.randomness.is_some() {
            // A static program opens `/dev/urandom` unseen by the preloaded library.
            for &(call, _) in OPENING_CALLS {
                calls.push((call, When::FromLowAddress));
            }
        }
        if calls.is_empty() {
            return Ok(None);
        }
        let first_unknown = self.observer.as_ref().map(|_| FIRST_UNKNOWN_CALL);
        handover::filter(&calls, first_unknown).map(Some)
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
        // The last process is on its way out, which takes a while, and until then every poll of
        // the listener would return at once.
        if of_listener.contains(PollFlags::HUP) {
            self.listener = None;
            self.randomness = None;
            return;
        }
        if let Some(randomness) = &mut self.randomness {
            randomness.feed_streams(of_streams);
        }
        // If the call's process has died meanwhile, there is nothing to do.
        if of_listener.contains(PollFlags::IN)
            && let Some(listener) = &self.listener
            && let Ok(call) = sys::next_call(listener.as_fd())
        {
            self.answer_or_park(call);
        }
    }

    pub fn take_supply(&mut self, supplied: Touch) {
        if let Some(observer) = &mut self.observer {
            observer.take_supply(supplied);
        }
        for call in std::mem::take(&mut self.parked) {
            self.answer_or_park(call);
        }
    }

    fn answer_or_park(&mut self, call: Call) {
        let Some(listener) = self.listener.take() else {
            return;
        };
        let is_waiting = || sys::is_waiting(listener.as_fd(), &call);
        if self
            .observer
            .as_mut()
            .is_none_or(|observer| observer.admits(&call, is_waiting))
        {
            let answer = if call.is_native {
                self.answer(call.number, call.thread, call.arguments)
            } else {
                Answer::Proceed
            };
            let _ = sys::answer_call(listener.as_fd(), call.id, answer);
        } else {
            self.parked.push(call);
        }
        self.listener = Some(listener);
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
        if let Some(loopback) = &mut self.loopback
            && let Some(answer) = loopback.answer(call, thread, arguments)
        {
            return answer;
        }
        if self.refuses_other_ids
            && let Some(answer) = other_ids::answer(call, thread, arguments)
        {
            return answer;
        }
        match &self.guard {
            Some(guard) => guard.answer(call, thread, arguments),
            None => Answer::Proceed,
        }
    }
}
