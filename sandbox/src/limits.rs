//! Resource limits, set outright so that they do not depend on who started rockrun.

use std::{fmt, io};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Limit;

/// Soft and hard limits to ask for; `None` is no limit. A stack of 256 MB or more would move libraries.
const WANTED: [(&str, Resource, Option<u64>, Option<u64>); 9] = [
    ("stack", Resource::Stack, Some(8 << 20), None),
    ("core files", Resource::Core, Some(0), Some(0)),
    ("open files", Resource::Nofile, Some(1 << 16), Some(1 << 16)),
    ("locked memory", Resource::Memlock, None, None),
    ("address space", Resource::As, None, None),
    ("data", Resource::Data, None, None),
    ("file size", Resource::Fsize, None, None),
    ("CPU time", Resource::Cpu, None, None),
    ("processes", Resource::Nproc, None, None),
];

fn lower(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}

impl Limit {
    /// As near to `recorded`, or else to the defaults, as this process is allowed.
    pub fn granted(recorded: &[Self]) -> Vec<Self> {
        // GPU runtimes pin much memory. Only root can lift the limit.
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
        let grant = |(name, resource, soft, hard): (&str, _, _, _)| {
            let (soft, hard) =
                recorded.iter().find(|limit| limit.name == name).map_or((soft, hard), |limit| (limit.soft, limit.hard));
            let hard = lower(hard, getrlimit(resource).maximum);
            Self { name: name.into(), soft: lower(soft, hard), hard }
        };
        WANTED.map(grant).into()
    }

    pub(crate) fn apply(&self) -> io::Result<()> {
        let Some((_, resource, ..)) = WANTED.iter().find(|(name, ..)| *name == self.name) else { return Ok(()) };
        Ok(setrlimit(*resource, Rlimit { current: self.soft, maximum: self.hard })?)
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
