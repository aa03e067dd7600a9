//! Movable names for hashes. A tag is a log: its last line is where it points now.

use std::{
    fmt,
    str::FromStr,
    time::{SystemTime, UNIX_EPOCH},
};

use crate::{
    Digest, Error, Key, Result,
    remote::{Remote, retrying},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag(String);

impl Tag {
    /// Any name that is safe in a path or URL. Groups use this, since their ids are often numbers.
    pub fn any(name: &str) -> Result<Self> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if name.len() <= 100 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.bytes().all(plain) {
            return Ok(Self(name.to_owned()));
        }
        Err(Error::Invalid(format!(
            "{name:?} is not a valid name: use up to 100 letters, digits, `.`, `_` and `-`, starting with a letter or digit"
        )))
    }
}

impl FromStr for Tag {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let tag = Self::any(name)?;
        if name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::Invalid(format!(
                "the tag `{name}` is all hex, so it would read as a hash; try `v{name}`"
            )));
        }
        Ok(tag)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// One line of a tag's or a group's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagEntry {
    pub digest: Digest,
    /// Seconds since 1970.
    pub time: u64,
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl TagEntry {
    pub(crate) fn parse(line: &str) -> Option<Self> {
        let (digest, time) = line.split_once(' ')?;
        Some(Self { digest: digest.parse().ok()?, time: time.parse().ok()? })
    }

    pub(crate) fn parse_log(key: &Key, bytes: &[u8]) -> Result<Vec<Self>> {
        let corrupt = || Error::corrupt(key, "a line is not `HASH TIME`");
        let text = str::from_utf8(bytes).ok().filter(|text| text.ends_with('\n')).ok_or_else(corrupt)?;
        text.lines().map(|line| Self::parse(line).ok_or_else(corrupt)).collect()
    }
}

impl dyn Remote + '_ {
    /// Every entry of a tag or group, oldest first; none if it does not exist.
    pub fn history(&self, key: &Key) -> Result<Vec<TagEntry>> {
        Ok(self.read(key, |bytes| TagEntry::parse_log(key, &bytes))?.unwrap_or_default())
    }

    /// Points a tag at `digest`, or adds it to a group. Racing writers all get their line.
    pub fn record(&self, key: &Key, digest: Digest) -> Result<()> {
        let entry = TagEntry { digest, time: now() };
        retrying(self, || {
            if self.history(key)?.last().is_some_and(|last| last.digest == digest) {
                return Ok(());
            }
            self.append(key, &format!("{digest} {}", entry.time))?;
            // Something between here and the registry may answer in its place.
            if self.as_folder().is_none() && !self.history(key)?.contains(&entry) {
                return Err(Error::Unavailable(format!("{self} accepted a line for {key}, and does not show it")));
            }
            Ok(())
        })
    }
}
