//! Movable names for hashes.

use std::{fmt, str::FromStr};

use rockrun_base::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag(String);

impl Tag {
    /// Any name that is safe in a path or URL. Groups use this, since their ids are often numbers.
    pub fn any(name: &str) -> Result<Self> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if name.len() <= 100
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.bytes().all(plain)
        {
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
