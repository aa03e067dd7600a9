//! Resource limits, set outright so that they do not depend on who started rockrun.

use std::{fmt, io};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Limit;

/// A limit to ask for. `None` is no limit.
struct Wanted {
    /// Runs record the limit under this name, so it cannot change.
    name: &'static str,
    resource: Resource,
    soft: Option<u64>,
    hard: Option<u64>,
}

/// The defaults. The stack is kept small, since one of 256 MB or more would move libraries.
const WANTED: [Wanted; 9] = [
    Wanted {
        name: "stack",
        resource: Resource::Stack,
        soft: Some(8 << 20),
        hard: None,
    },
    Wanted {
        name: "core files",
        resource: Resource::Core,
        soft: Some(0),
        hard: None,
    },
    Wanted {
        name: "open files",
        resource: Resource::Nofile,
        soft: Some(1 << 16),
        hard: Some(1 << 16),
    },
    Wanted {
        name: "locked memory",
        resource: Resource::Memlock,
        soft: None,
        hard: None,
    },
    Wanted {
        name: "address space",
        resource: Resource::As,
        soft: None,
        hard: None,
    },
    Wanted {
        name: "data",
        resource: Resource::Data,
        soft: None,
        hard: None,
    },
    Wanted {
        name: "file size",
        resource: Resource::Fsize,
        soft: None,
        hard: None,
    },
    Wanted {
        name: "CPU time",
        resource: Resource::Cpu,
        soft: None,
        hard: None,
    },
    Wanted {
        name: "processes",
        resource: Resource::Nproc,
        soft: None,
        hard: None,
    },
];

fn lower(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}

impl Limit {
    /// As near to `recorded`, or else to the defaults, as this process is allowed.
    pub fn granted(recorded: &[Self]) -> Vec<Self> {
        // Device runtimes pin much memory. Only root can lift the limit.
        let _ = setrlimit(
            Resource::Memlock,
            Rlimit {
                current: None,
                maximum: None,
            },
        );
        let grant = |Wanted {
                         name,
                         resource,
                         soft,
                         hard,
                     }| {
            let (soft, hard) = match recorded.iter().find(|limit| limit.name == name) {
                Some(limit) => (limit.soft, limit.hard),
                None => (soft, hard),
            };
            let hard = lower(hard, getrlimit(resource).maximum);
            Self {
                name: name.into(),
                soft: lower(soft, hard),
                hard,
            }
        };
        WANTED.map(grant).into()
    }

    pub(crate) fn apply(&self) -> io::Result<()> {
        let Some(wanted) = WANTED.iter().find(|wanted| wanted.name == self.name) else {
            return Ok(());
        };
        Ok(setrlimit(
            wanted.resource,
            Rlimit {
                current: self.soft,
                maximum: self.hard,
            },
        )?)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.soft {
            Some(value) => value.fmt(f),
            None => f.write_str("unlimited"),
        }
    }
}
