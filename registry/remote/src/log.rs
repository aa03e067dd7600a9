//! The lines of a log. A tag is a log, and its last line is where it points now.

use std::time::{SystemTime, UNIX_EPOCH};

use rockrun_base::{Digest, Error, Result};

use crate::Key;

/// One line of a tag's or a group's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagEntry {
    pub digest: Digest,
    /// Seconds since 1970.
    pub time: u64,
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
}

impl TagEntry {
    pub fn parse(line: &str) -> Option<Self> {
        let (digest, time) = line.split_once(' ')?;
        Some(Self {
            digest: digest.parse().ok()?,
            time: time.parse().ok()?,
        })
    }

    pub fn parse_log(key: &Key, bytes: &[u8]) -> Result<Vec<Self>> {
        let corrupt = || Error::corrupt(key, "a line is not `HASH TIME`");
        let text = str::from_utf8(bytes).map_err(|_| corrupt())?;
        if !text.ends_with('\n') {
            return Err(corrupt());
        }
        text.lines()
            .map(|line| Self::parse(line).ok_or_else(corrupt))
            .collect()
    }
}
