//! The stored encoding: a header that names the kind of value, and then its numbered fields.
//!
//! `docs/format.md` specifies it, and `docs/development.md` says how to add a field.

mod fields;
mod format1;
mod position;
#[cfg(test)]
mod tests;
mod value;

use std::{borrow::Cow, fmt::Display};

use self::value::{take_frame, write_frame};
pub use self::{
    fields::{Field, FieldReader, FieldSlot, write_field, write_variant},
    value::{ReadError, Value},
};
use crate::{Digest, Error, Result};

/// The largest object or index that is read or written.
pub const MAX_BYTES: usize = 256 << 20;

pub const HEADER_LEN: usize = 10;

const MAGIC: &[u8; 4] = b"RKRN";

/// The revision of the encoding itself. Types grow by numbered fields, and never change it.
const VERSION: u16 = 2;

/// What a stored value is, such as a tree or a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format(pub [u8; 4]);

/// The start of every stored value.
pub struct Header {
    pub format: Format,
    pub version: u16,
}

impl Header {
    pub fn to_bytes(&self) -> Vec<u8> {
        [
            MAGIC.as_slice(),
            &self.format.0,
            &self.version.to_le_bytes(),
        ]
        .concat()
    }

    /// Splits stored bytes into their header and the rest.
    pub fn read(bytes: &[u8], what: impl Display) -> Result<(Self, &[u8])> {
        let Some(&[a, b, c, d, low, high, ref rest @ ..]) = bytes.strip_prefix(MAGIC) else {
            return Err(Error::corrupt(
                what,
                "it does not start with rockrun's magic number",
            ));
        };
        let header = Self {
            format: Format([a, b, c, d]),
            version: u16::from_le_bytes([low, high]),
        };
        Ok((header, rest))
    }

    /// The encoded value that follows this header, converted if an earlier release wrote it.
    pub fn current<'b>(
        &self,
        expected: Format,
        body: &'b [u8],
        what: impl Display,
    ) -> Result<Cow<'b, [u8]>> {
        if self.format != expected {
            return Err(Error::corrupt(
                what,
                format!("it holds `{}`, not `{expected}`", self.format),
            ));
        }
        match self.version {
            0 => Err(Error::corrupt(what, "there is no format 0")),
            1 => format1::convert(self.format, body)
                .map(Cow::Owned)
                .map_err(|why| why.about(what)),
            VERSION => Ok(Cow::Borrowed(body)),
            later => Err(Error::TooNew {
                what: what.to_string(),
                uses: format!("format {later}"),
            }),
        }
    }
}

impl Format {
    /// The format that stored bytes declare. Their first [`HEADER_LEN`] are enough.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        Header::read(bytes, "")
            .ok()
            .map(|(header, _)| header.format)
    }

    pub fn header(self) -> Vec<u8> {
        Header {
            format: self,
            version: VERSION,
        }
        .to_bytes()
    }

    /// What follows the header, in the current encoding.
    pub fn body(self, bytes: &[u8], what: impl Display) -> Result<Cow<'_, [u8]>> {
        let (header, body) = match format1::implied_header(self, bytes) {
            Some(header) => (header, bytes),
            None => Header::read(bytes, &what)?,
        };
        header.current(self, body, what)
    }

    pub fn encode(self, value: &impl Value) -> Vec<u8> {
        let mut bytes = self.header();
        value.write(&mut bytes);
        bytes
    }

    pub fn decode<T: Value>(self, bytes: &[u8], what: impl Display) -> Result<T> {
        T::read(&self.body(bytes, &what)?).map_err(|why| why.about(what))
    }

    /// Encodes a value that is not named by its hash, so carries a checksum of its own.
    pub fn seal(self, value: &impl Value) -> Vec<u8> {
        with_checksum(self.encode(value))
    }

    pub fn unseal<T: Value>(self, bytes: &[u8], what: impl Display) -> Result<T> {
        self.decode(without_checksum(bytes, &what)?, what)
    }
}

impl Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

pub fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(Digest::of(&bytes).0);
    bytes
}

pub fn without_checksum(bytes: &[u8], what: impl Display) -> Result<&[u8]> {
    match bytes.split_last_chunk() {
        Some((body, &checksum)) if Digest::of(body) == Digest(checksum) => Ok(body),
        _ => Err(Error::corrupt(what, "its checksum does not match")),
    }
}

/// Adds a value to a stream.
pub fn append(stream: &mut Vec<u8>, value: &impl Value) {
    write_frame(stream, |out| value.write(out));
}

/// Takes the next value from a stream, passing over optional ones that are not known.
///
/// A writer that was killed leaves a value unfinished. The stream ends before that, and stays
/// there.
pub fn take<T: Value>(stream: &mut &[u8], what: impl Display) -> Result<Option<T>> {
    loop {
        let mut rest = *stream;
        match take_frame(&mut rest).and_then(T::read) {
            Ok(value) => {
                *stream = rest;
                return Ok(Some(value));
            }
            Err(ReadError::UnknownOptional) => *stream = rest,
            Err(ReadError::Malformed(_)) => return Ok(None),
            Err(required @ ReadError::UnknownRequired(_)) => return Err(required.about(what)),
        }
    }
}
