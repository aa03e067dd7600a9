//! The one stored encoding: a magic number, a kind and a version, then bincode.

use std::fmt::Display;

use bincode::{config::standard, serde::decode_from_slice};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Digest, Error, Result};

/// The largest object or index that is read or written.
pub const MAX_BYTES: usize = 256 << 20;

const MAGIC: &[u8; 4] = b"RKRN";

/// What a stored value is, and which revision of its layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub kind: [u8; 4],
    pub version: u16,
}

impl Format {
    pub fn header(self) -> Vec<u8> {
        [MAGIC.as_slice(), &self.kind, &self.version.to_le_bytes()].concat()
    }

    /// Splits stored bytes into their format and what follows the header.
    pub fn read(bytes: &[u8], what: impl Display) -> Result<(Self, &[u8])> {
        match bytes.strip_prefix(MAGIC) {
            Some(&[a, b, c, d, low, high, ref rest @ ..]) => {
                Ok((Self { kind: [a, b, c, d], version: u16::from_le_bytes([low, high]) }, rest))
            }
            _ => Err(Error::corrupt(what, "it does not start with rockrun's magic number")),
        }
    }

    /// What follows the header, if the bytes have this format.
    pub fn expect(self, bytes: &[u8], what: impl Display) -> Result<&[u8]> {
        let (found, rest) = Self::read(bytes, &what)?;
        if found.kind != self.kind {
            let why = format!("it holds `{}`, not `{}`", found.kind.escape_ascii(), self.kind.escape_ascii());
            return Err(Error::corrupt(what, why));
        }
        if found.version != self.version {
            return Err(Error::TooNew { what: what.to_string(), found: found.version, supported: self.version });
        }
        Ok(rest)
    }

    /// Encodes a value that is not named by its hash, so carries a checksum of its own.
    pub fn seal(self, value: &impl Serialize) -> Vec<u8> {
        let mut bytes = self.header();
        append(&mut bytes, value);
        bytes.extend(Digest::of(&bytes).0);
        bytes
    }

    pub fn unseal<T: DeserializeOwned>(self, bytes: &[u8], what: impl Display) -> Result<T> {
        match bytes.split_last_chunk() {
            Some((body, &checksum)) if Digest::of(body) == Digest(checksum) => decode(self.expect(body, &what)?, what),
            _ => Err(Error::corrupt(what, "its checksum does not match")),
        }
    }
}

pub fn append(bytes: &mut Vec<u8>, value: &impl Serialize) {
    bincode::serde::encode_into_std_write(value, bytes, standard()).expect("stored types always encode");
}

/// Decodes one value from the front of `bytes`, and advances past it.
pub fn take<T: DeserializeOwned>(bytes: &mut &[u8], what: impl Display) -> Result<T> {
    // The limit stops a false length from reserving memory. It counts decoded sizes, and a
    // one-byte integer decodes to as many as eight.
    let decoded = match bytes.len() {
        ..0x10_0000 => decode_from_slice(bytes, standard().with_limit::<{ 16 << 20 }>()),
        0x10_0000..0x200_0000 => decode_from_slice(bytes, standard().with_limit::<{ 512 << 20 }>()),
        _ => decode_from_slice(bytes, standard().with_limit::<{ 4 << 30 }>()),
    };
    let (value, used) = decoded.map_err(|why| Error::corrupt(what, why))?;
    *bytes = &bytes[used..];
    Ok(value)
}

/// Decodes a value that fills `bytes` exactly.
pub fn decode<T: DeserializeOwned>(mut bytes: &[u8], what: impl Display) -> Result<T> {
    let value = take(&mut bytes, &what)?;
    if bytes.is_empty() { Ok(value) } else { Err(Error::corrupt(what, "it has trailing bytes")) }
}
