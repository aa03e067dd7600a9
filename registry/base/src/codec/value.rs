//! How numbers, texts and lists are stored. Numbers and frames are in bincode's standard encoding.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use bincode::{Decode, Encode, config::standard};
use bstr::BString;

use crate::{Digest, Error};

/// The most memory that the items of one list may take, since a few bytes can stand for a large
/// item.
const MAX_LIST_MEMORY: usize = 4 << 30;

/// bincode writes a smaller number as one byte.
const ONE_BYTE: usize = 251;

/// A type that can be stored. [`fields!`](crate::fields) and [`variants!`](crate::variants)
/// implement it.
pub trait Value: Sized {
    /// Its length is not written: whatever holds the value frames it.
    fn write(&self, out: &mut Vec<u8>);

    /// Reads a value that fills `bytes`.
    fn read(bytes: &[u8]) -> Result<Self, ReadError>;

    /// What a field of this type is when it is left out. `None` if it must be there.
    fn empty() -> Option<Self> {
        None
    }

    /// Whether a field with this value is left out.
    fn is_empty_value(&self) -> bool {
        false
    }
}

#[derive(Debug, PartialEq)]
pub enum ReadError {
    Malformed(&'static str),
    /// A field or variant from a later release, by name, without which the value would be misread.
    UnknownRequired(String),
    /// A variant from a later release. The list, field or stream that holds it goes on without it.
    UnknownOptional,
}

impl ReadError {
    pub fn about(self, what: impl Display) -> Error {
        match self {
            Self::Malformed(why) => Error::corrupt(what, why),
            Self::UnknownRequired(uses) => Error::TooNew {
                what: what.to_string(),
                uses,
            },
            Self::UnknownOptional => Error::TooNew {
                what: what.to_string(),
                uses: "an unknown variant".into(),
            },
        }
    }
}

#[inline]
pub(super) fn write_number(out: &mut Vec<u8>, number: impl Encode) {
    bincode::encode_into_std_write(number, out, standard()).expect("a vector takes any bytes");
}

pub(super) fn take_number<T: Decode<()>>(bytes: &mut &[u8]) -> Result<T, ReadError> {
    let (number, used) = bincode::decode_from_slice(bytes, standard())
        .map_err(|_| ReadError::Malformed("a number is not valid"))?;
    *bytes = &bytes[used..];
    Ok(number)
}

/// Writes what `content` does, behind its length.
pub(super) fn write_frame<T>(out: &mut Vec<u8>, content: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let start = out.len();
    out.push(0);
    let result = content(out);
    let len = out.len() - start - 1;
    if len < ONE_BYTE {
        out[start] = len as u8;
    } else {
        let mut prefix = Vec::new();
        write_number(&mut prefix, len as u64);
        out.splice(start..=start, prefix);
    }
    result
}

#[inline]
pub(super) fn take_bytes<'b>(bytes: &mut &'b [u8], len: usize) -> Result<&'b [u8], ReadError> {
    bytes
        .split_off(..len)
        .ok_or(ReadError::Malformed("it ends too soon"))
}

#[inline]
pub(super) fn take_frame<'b>(bytes: &mut &'b [u8]) -> Result<&'b [u8], ReadError> {
    let len = take_unsigned(bytes)?;
    take_bytes(bytes, len)
}

/// Takes a key or a length. Nearly all have one byte, and a record has tens of millions.
#[inline]
pub(super) fn take_unsigned<T: Decode<()> + From<u8>>(bytes: &mut &[u8]) -> Result<T, ReadError> {
    match bytes.split_first() {
        Some((&number, rest)) if usize::from(number) < ONE_BYTE => {
            *bytes = rest;
            Ok(number.into())
        }
        _ => take_number(bytes),
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Value for $number {
            #[inline]
            fn write(&self, out: &mut Vec<u8>) {
                write_number(out, self);
            }

            #[inline]
            fn read(mut bytes: &[u8]) -> Result<Self, ReadError> {
                let number = take_number(&mut bytes)?;
                if bytes.is_empty() { Ok(number) } else { Err(ReadError::Malformed("a number has trailing bytes")) }
            }

            fn empty() -> Option<Self> {
                Some(Self::default())
            }

            fn is_empty_value(&self) -> bool {
                *self == Self::default()
            }
        }
    )*};
}

numbers!(bool, u32, u64, i32);

impl Value for Digest {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0);
    }

    fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        bytes
            .try_into()
            .map(Self)
            .map_err(|_| ReadError::Malformed("a hash has the wrong length"))
    }
}

impl Value for String {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.as_bytes());
    }

    fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        str::from_utf8(bytes)
            .map(Into::into)
            .map_err(|_| ReadError::Malformed("a text is not UTF-8"))
    }

    fn empty() -> Option<Self> {
        Some(Self::new())
    }

    fn is_empty_value(&self) -> bool {
        self.is_empty()
    }
}

impl Value for BString {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        Ok(bytes.into())
    }

    fn empty() -> Option<Self> {
        Some(Self::default())
    }

    fn is_empty_value(&self) -> bool {
        self.is_empty()
    }
}

impl<T: Value> Value for Vec<T> {
    fn write(&self, out: &mut Vec<u8>) {
        for item in self {
            write_frame(out, |out| item.write(out));
        }
    }

    fn read(mut bytes: &[u8]) -> Result<Self, ReadError> {
        let mut items = Self::new();
        while !bytes.is_empty() {
            if items.len() * size_of::<T>() > MAX_LIST_MEMORY {
                return Err(ReadError::Malformed("a list would take more than 4 GiB"));
            }
            match T::read(take_frame(&mut bytes)?) {
                Ok(item) => items.push(item),
                Err(ReadError::UnknownOptional) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(items)
    }

    fn empty() -> Option<Self> {
        Some(Self::new())
    }

    fn is_empty_value(&self) -> bool {
        self.is_empty()
    }
}

/// As a list of at most one.
impl<T: Value> Value for Option<T> {
    fn write(&self, out: &mut Vec<u8>) {
        if let Some(value) = self {
            write_frame(out, |out| value.write(out));
        }
    }

    fn read(mut bytes: &[u8]) -> Result<Self, ReadError> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let value = T::read(take_frame(&mut bytes)?)?;
        if bytes.is_empty() {
            Ok(Some(value))
        } else {
            Err(ReadError::Malformed("an option has two values"))
        }
    }

    fn empty() -> Option<Self> {
        Some(None)
    }

    fn is_empty_value(&self) -> bool {
        self.is_none()
    }
}

impl<T: Value> Value for Box<T> {
    fn write(&self, out: &mut Vec<u8>) {
        T::write(self, out);
    }

    fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        T::read(bytes).map(Self::new)
    }
}

/// As a list of pairs.
impl<K: Value + Ord + Clone, V: Value + Clone> Value for BTreeMap<K, V> {
    fn write(&self, out: &mut Vec<u8>) {
        Vec::from_iter(self.clone()).write(out);
    }

    fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        Vec::read(bytes).map(Self::from_iter)
    }

    fn empty() -> Option<Self> {
        Some(Self::new())
    }

    fn is_empty_value(&self) -> bool {
        self.is_empty()
    }
}

/// As seconds and nanoseconds.
impl Value for Duration {
    fn write(&self, out: &mut Vec<u8>) {
        (self.as_secs(), self.subsec_nanos()).write(out);
    }

    fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        let (seconds, nanoseconds) = <(u64, u32)>::read(bytes)?;
        let duration = Self::from_secs(seconds).checked_add(Self::from_nanos(nanoseconds.into()));
        duration.ok_or(ReadError::Malformed("a duration is too long"))
    }

    fn empty() -> Option<Self> {
        Some(Self::ZERO)
    }

    fn is_empty_value(&self) -> bool {
        self.is_zero()
    }
}
