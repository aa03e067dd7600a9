//! The helper's side of the Landlock sandbox, with a seccomp filter for what Landlock leaves open.

use std::{collections::BTreeMap, io};

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetError,
    RulesetStatus, Scope, path_beneath_rules,
};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen::Dword, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use crate::{
    protocol::{Allowed, HostPath},
    sys,
};

/// The newest version whose rights have been thought through here. Older kernels enforce what they
/// can.
const KNOWN: ABI = ABI::V9;

/// From this version Landlock covers truncation.
const TRUNCATE: u32 = 3;

pub(crate) struct Restriction {
    rules: RulesetCreated,
    filter: BpfProgram,
}

fn rules(allowed: &Allowed) -> Result<RulesetCreated, RulesetError> {
    let paths = |list: &[HostPath]| list.iter().map(HostPath::get).collect::<Vec<_>>();
    Ruleset::default()
        .handle_access(AccessFs::from_all(KNOWN))?
        .scope(Scope::from_all(KNOWN))?
        .create()?
        .add_rules(path_beneath_rules(
            paths(&allowed.read),
            AccessFs::from_read(KNOWN),
        ))?
        .add_rules(path_beneath_rules(paths(&allowed.list), AccessFs::ReadDir))?
        .add_rules(path_beneath_rules(
            paths(&allowed.write),
            AccessFs::from_all(KNOWN),
        ))
}

fn filter(allowed: &Allowed) -> Result<BpfProgram, seccompiler::BackendError> {
    let version = sys::landlock_version();
    let argument = |at, op, value: i32| SeccompCondition::new(at, Dword, op, value as u64);
    // io_uring would go around this filter, and key rings are shared with the user's other
    // processes.
    let mut denied: BTreeMap<i64, Vec<SeccompRule>> = [
        libc::SYS_io_uring_setup,
        libc::SYS_keyctl,
        libc::SYS_add_key,
        libc::SYS_request_key,
    ]
    .map(|call| (call, Vec::new()))
    .into();
    if !allowed.network {
        // Fast Open connects with no call of `connect` for the helper to judge.
        for (call, flags) in [
            (libc::SYS_sendto, 3),
            (libc::SYS_sendmsg, 2),
            (libc::SYS_sendmmsg, 3),
        ] {
            let fast_open = argument(
                flags,
                SeccompCmpOp::MaskedEq(libc::MSG_FASTOPEN as u64),
                libc::MSG_FASTOPEN,
            )?;
            denied.insert(call, vec![SeccompRule::new(vec![fast_open])?]);
        }
    }
    if version < TRUNCATE {
        let reads_and_truncates = argument(
            2,
            SeccompCmpOp::MaskedEq((libc::O_ACCMODE | libc::O_TRUNC) as u64),
            libc::O_TRUNC,
        )?;
        denied.insert(libc::SYS_truncate, Vec::new());
        denied.insert(
            libc::SYS_openat,
            vec![SeccompRule::new(vec![reads_and_truncates])?],
        );
    }
    let refuse = SeccompAction::Errno(libc::EACCES as u32);
    SeccompFilter::new(
        denied,
        SeccompAction::Allow,
        refuse,
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()
}

impl Restriction {
    pub fn new(allowed: &Allowed) -> io::Result<Self> {
        let filter = filter(allowed).map_err(io::Error::other)?;

        Ok(Self {
            rules: rules(allowed).map_err(io::Error::other)?,
            filter,
        })
    }

    /// Confines this process for good. Root keeps its user
    /// id, and loses every capability.
    pub fn apply(self) -> io::Result<()> {
        if self
            .rules
            .restrict_self()
            .map_err(io::Error::other)?
            .ruleset
            == RulesetStatus::NotEnforced
        {
            return Err(io::Error::other("this kernel does not enforce Landlock"));
        }
        let none = CapabilitySet::empty();
        rustix::thread::set_capabilities(
            None,
            CapabilitySets {
                effective: none,
                permitted: none,
                inheritable: none,
            },
        )?;
        sys::install_filter(&self.filter, 0).map(drop)
    }
}
