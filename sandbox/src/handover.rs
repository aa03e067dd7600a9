//! Builds the seccomp filter that hands system calls to the helper.
//!
//! The kernel compiles a filter anew for each process, so it is kept to a few instructions a call.
//! It looks at the call's number first, which lets the kernel skip it for all other calls.

use std::{collections::BTreeMap, io, mem::offset_of};

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W,
    seccomp_data,
};
use seccompiler::{BpfProgram, sock_filter};

/// When a call is handed over. Arguments are named by position.
#[derive(Clone, Copy)]
pub(crate) enum When {
    Always,
    /// It is made from the lowest 4 GiB of memory, where only a program that is linked at a fixed
    /// address has code.
    FromLowAddress,
    PointerIsSet {
        argument: usize,
    },
    FlagIsClear {
        argument: usize,
        flag: u32,
    },
}

/// The filter reads 32 bits at a time, and every processor that it is built for is little-endian.
const UPPER_HALF: usize = 4;

/// Calls are tested in sorted groups of this size, and one comparison skips a whole group. That keeps
/// a filter quick to install, since the kernel then runs it once for every call's number.
const GROUP: usize = 10;

const HAND_OVER: sock_filter = instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF);
const ALLOW: sock_filter = instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW);

const fn instruction(code: u32, operand: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k: operand,
    }
}

fn load(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

fn skip_if(test: u32, operand: u32, instructions: usize) -> sock_filter {
    sock_filter {
        jt: instructions as u8,
        ..instruction(BPF_JMP | test | BPF_K, operand)
    }
}

fn skip_unless(test: u32, operand: u32, instructions: usize) -> sock_filter {
    sock_filter {
        jf: instructions as u8,
        ..instruction(BPF_JMP | test | BPF_K, operand)
    }
}

fn offset_of_argument(position: usize) -> usize {
    offset_of!(seccomp_data, args) + position * size_of::<u64>()
}

/// The kernel's `AUDIT_ARCH` number for this program's system calls.
pub(crate) fn own_architecture() -> io::Result<u32> {
    match std::env::consts::ARCH {
        "x86_64" => Ok(0xc000_003e),
        "aarch64" => Ok(0xc000_00b7),
        "riscv64" => Ok(0xc000_00f3),
        other => Err(io::Error::other(format!(
            "there is no seccomp filter for {other}"
        ))),
    }
}

impl When {
    /// Every path through these instructions returns.
    fn instructions(self) -> Vec<sock_filter> {
        match self {
            Self::Always => vec![HAND_OVER],
            Self::FromLowAddress => vec![
                load(offset_of!(seccomp_data, instruction_pointer) + UPPER_HALF),
                skip_unless(BPF_JEQ, 0, 1),
                HAND_OVER,
                ALLOW,
            ],
            Self::PointerIsSet { argument } => vec![
                load(offset_of_argument(argument)),
                skip_unless(BPF_JEQ, 0, 2),
                load(offset_of_argument(argument) + UPPER_HALF),
                skip_if(BPF_JEQ, 0, 1),
                HAND_OVER,
                ALLOW,
            ],
            Self::FlagIsClear { argument, flag } => vec![
                load(offset_of_argument(argument)),
                skip_if(BPF_JSET, flag, 1),
                HAND_OVER,
                ALLOW,
            ],
        }
    }
}

/// If a call is listed twice, its first entry holds. With `first_unknown`, the calls from that
/// number on are handed over too, and so are all those of other architectures.
pub(crate) fn filter(calls: &[(i64, When)], first_unknown: Option<u32>) -> io::Result<BpfProgram> {
    // A 32-bit program numbers its calls differently. Under Landlock, the other filter kills it.
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        skip_if(BPF_JEQ, own_architecture()?, 1),
        if first_unknown.is_some() {
            HAND_OVER
        } else {
            ALLOW
        },
        load(offset_of!(seccomp_data, nr)),
    ];
    if let Some(first) = first_unknown {
        program.extend([skip_unless(BPF_JGE, first, 1), HAND_OVER]);
    }
    let mut decisions = BTreeMap::new();
    for &(call, when) in calls {
        decisions.entry(call as u32).or_insert(when);
    }
    for group in Vec::from_iter(decisions).chunks(GROUP) {
        let mut tests = Vec::new();
        for &(call, when) in group {
            let decision = when.instructions();
            tests.push(skip_unless(BPF_JEQ, call, decision.len()));
            tests.extend(decision);
        }
        tests.push(ALLOW);
        let (highest, _) = group[group.len() - 1];
        program.push(skip_if(BPF_JGT, highest, tests.len()));
        program.extend(tests);
    }
    program.push(ALLOW);
    Ok(program)
}
