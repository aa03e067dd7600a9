//! The name of everything: a BLAKE3 hash.

use std::{
    fmt,
    fs::File,
    hash::{Hash, Hasher},
    io,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

/// A BLAKE3 hash. A file's digest equals its `b3sum`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        blake3::hash(bytes).into()
    }

    pub fn of_file(file: &File) -> io::Result<Self> {
        Ok(blake3::Hasher::new().update_reader(file)?.finalize().into())
    }

    /// The first twelve hex digits, for display.
    pub fn short(&self) -> String {
        self.to_string()[..12].to_owned()
    }
}

/// A digest is hashed as two numbers, which is much faster than as bytes.
impl Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let (halves, _) = self.0.as_chunks();
        for half in halves {
            state.write_u128(u128::from_ne_bytes(*half));
        }
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.into())
    }
}

impl FromStr for Digest {
    type Err = blake3::HexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        blake3::Hash::from_hex(text).map(Self::from)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.short())
    }
}
