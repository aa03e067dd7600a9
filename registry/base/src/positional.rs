//! Plain bincode, whose fields have no numbers. It is for what cannot outlive a release: notes that
//! only save time, and messages between rockrun's own processes. It also holds an object's links
//! and a delta's streams, which are fixed.

use std::fmt::Display;

use bincode::{config::standard, serde::decode_from_slice};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Error, Result,
    codec::{Format, Header, with_checksum, without_checksum},
};

/// What a note in the local store is. Any change to its type takes a new version, and notes of
/// other versions are ignored.
#[derive(Clone, Copy)]
pub struct NoteFormat {
    pub kind: [u8; 4],
    pub version: u16,
}

impl NoteFormat {
    fn header(self) -> Vec<u8> {
        Header {
            format: Format(self.kind),
            version: self.version,
        }
        .to_bytes()
    }

    pub fn seal(self, value: &impl Serialize) -> Vec<u8> {
        let mut bytes = self.header();
        append(&mut bytes, value);
        with_checksum(bytes)
    }

    pub fn unseal<T: DeserializeOwned>(self, bytes: &[u8]) -> Option<T> {
        let body = without_checksum(bytes, "a note")
            .ok()?
            .strip_prefix(self.header().as_slice())?;
        decode(body, "a note").ok()
    }
}

pub fn append(bytes: &mut Vec<u8>, value: &impl Serialize) {
    bincode::serde::encode_into_std_write(value, bytes, standard())
        .expect("a vector takes any bytes");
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
    if bytes.is_empty() {
        Ok(value)
    } else {
        Err(Error::corrupt(what, "it has trailing bytes"))
    }
}
