//! Evidence that a file has not changed since it was hashed.

use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

/// Any write, `chmod` or replacement changes one of these. User space cannot set `ctime`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub mode: u32,
    /// In nanoseconds since 1970.
    pub mtime: i64,
    pub ctime: i64,
}

impl From<Stat> for Stamp {
    fn from(stat: Stat) -> Self {
        let nanos = |seconds: i64, nanos| {
            seconds
                .wrapping_mul(1_000_000_000)
                .wrapping_add(nanos as i64)
        };
        Self {
            inode: stat.st_ino,
            size: stat.st_size as u64,
            mode: stat.st_mode,
            mtime: nanos(stat.st_mtime, stat.st_mtime_nsec),
            ctime: nanos(stat.st_ctime, stat.st_ctime_nsec),
        }
    }
}

impl Stamp {
    /// Linking or unlinking a file changes its ctime and nothing else.
    pub fn equals_except_for_ctime(&self, other: &Self) -> bool {
        Self {
            ctime: other.ctime,
            ..*self
        } == *other
    }

    pub fn permissions(&self) -> u32 {
        self.mode & 0o7777
    }

    pub fn has_fixed_time(&self) -> bool {
        self.mtime == crate::FIXED_MTIME * 1_000_000_000
    }

    pub fn kind(&self) -> rustix::fs::FileType {
        rustix::fs::FileType::from_raw_mode(self.mode)
    }
}
