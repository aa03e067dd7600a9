//! Refuses a process in namespaces any user or group but its own, as a plain user is refused.
//!
//! Only one id of each kind is mapped there. The kernel calls every other one invalid, while a test
//! that tries to become root, or to give a file away, expects to be told that it is not permitted.

use std::fs;

use crate::{USER_ID, guard::names_missing_file, handover::When, sys::Answer};

/// The id that asks for no change.
const UNCHANGED: u32 = u32::MAX;

/// Each call that takes ids, with their positions.
const CALLS: &[(i64, &[usize])] = &[
    (libc::SYS_setuid, &[0]),
    (libc::SYS_setgid, &[0]),
    (libc::SYS_setreuid, &[0, 1]),
    (libc::SYS_setregid, &[0, 1]),
    (libc::SYS_setresuid, &[0, 1, 2]),
    (libc::SYS_setresgid, &[0, 1, 2]),
    (libc::SYS_fchown, &[1, 2]),
    (libc::SYS_fchownat, &[2, 3]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, &[1, 2]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, &[1, 2]),
];

pub(crate) fn handed_over() -> impl Iterator<Item = (i64, When)> {
    CALLS.iter().map(|&(call, _)| (call, When::Always))
}

/// `None` if the call takes no ids.
pub(crate) fn answer(call: i64, thread: u32, arguments: [u64; 6]) -> Option<Answer> {
    let (_, positions) = CALLS.iter().find(|(number, _)| *number == call)?;
    let names_another = positions
        .iter()
        .any(|&at| ![USER_ID, UNCHANGED].contains(&(arguments[at] as u32)));
    // The kernel looks for a file before it looks at the ids.
    if names_another
        && !has_own_user_namespace(thread)
        && !names_missing_file(call, thread, arguments)
    {
        Some(Answer::Fail(libc::EPERM))
    } else {
        Some(Answer::Proceed)
    }
}

/// A test that makes a user namespace of its own chooses which ids are valid in it.
fn has_own_user_namespace(thread: u32) -> bool {
    let of_thread = fs::read_link(format!("/proc/{thread}/ns/user"));
    let of_helper = fs::read_link("/proc/self/ns/user");
    match (of_thread, of_helper) {
        (Ok(of_thread), Ok(of_helper)) => of_thread != of_helper,
        _ => false,
    }
}
