//! Structs and enums, stored by the numbers of their fields and variants.

use super::value::{ReadError, Value, take_frame, take_unsigned, write_frame, write_number};

/// Stores a struct. Each field gets a number that is never changed or used again.
///
/// ```
/// use rockrun_base::fields;
///
/// struct Limits {
///     seconds: u32,
///     remark: String,
///     megabytes: u64,
/// }
/// fields!(Limits { 0: seconds, 1: remark, 2: megabytes required "a memory limit" });
/// ```
///
/// A field that is zero, empty or `None` is left out, so adding one changes nothing that does not
/// use it. An earlier release skips a field that it does not know; but it refuses a `required` one,
/// by the name given here.
#[macro_export]
macro_rules! fields {
    ($type:ident { $($number:literal: $field:ident $(required $name:literal)?),* $(,)? }) => {
        impl $crate::codec::Value for $type {
            fn write(&self, out: &mut Vec<u8>) {
                let Self { $($field),* } = self;
                $($crate::codec::write_field(out, $number, None$(.or(Some($name)))?, $field);)*
            }

            fn read(bytes: &[u8]) -> std::result::Result<Self, $crate::codec::ReadError> {
                $crate::read_fields!(bytes, $($number: $field,)*);
                Ok(Self { $($field),* })
            }
        }
    };
}

/// Stores an enum. Variants are numbered, and may be `required`, as [`fields!`] are.
///
/// ```
/// use rockrun_base::variants;
///
/// enum Shape {
///     Dot,
///     Circle(u32),
///     Ring { inner: u32, outer: u32 },
/// }
/// variants!(Shape { 0: Dot, 1: Circle(radius), 2: Ring { 0: inner, 1: outer } required "a ring" });
/// ```
#[macro_export]
macro_rules! variants {
    ($type:ident { $(
        $tag:literal: $variant:ident
        $(($only:ident))?
        $({ $($number:literal: $field:ident $(required $field_name:literal)?),* $(,)? })?
        $(required $name:literal)?
    ),* $(,)? }) => {
        impl $crate::codec::Value for $type {
            fn write(&self, out: &mut Vec<u8>) {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),* })? => {
                        $crate::codec::write_variant(out, $tag, None$(.or(Some($name)))?);
                        $($crate::codec::write_field(out, 0, None, $only);)?
                        $($($crate::codec::write_field(out, $number, None$(.or(Some($field_name)))?, $field);)*)?
                    }
                )*}
            }

            #[deny(unreachable_patterns)]
            fn read(bytes: &[u8]) -> std::result::Result<Self, $crate::codec::ReadError> {
                let variant = $crate::codec::Field::variant(bytes)?;
                match variant.number {
                    $($tag => {
                        $crate::read_fields!(variant.bytes, $(0: $only,)? $($($number: $field,)*)?);
                        Ok(Self::$variant $(($only))? $({ $($field),* })?)
                    })*
                    _ => variant.skip().and(Err($crate::codec::ReadError::UnknownOptional)),
                }
            }
        }
    };
}

/// Declares a variable for each of the fields in `bytes`.
#[doc(hidden)]
#[macro_export]
macro_rules! read_fields {
    ($bytes:expr,) => {
        for field in $crate::codec::FieldReader($bytes) {
            field?.skip()?;
        }
    };
    ($bytes:expr, $($number:literal: $field:ident,)+) => {
        $(let mut $field = $crate::codec::FieldSlot::default();)+
        for field in $crate::codec::FieldReader($bytes) {
            let field = field?;
            #[deny(unreachable_patterns)]
            match field.number {
                $($number => $field.fill(field.bytes)?,)+
                _ => field.skip()?,
            }
        }
        $(let $field = $field.finish(concat!("the field `", stringify!($field), "` is missing"))?;)+
    };
}

/// A field of a struct, or an enum's variant, as it was read.
pub struct Field<'b> {
    pub number: u32,
    /// What to call it in a refusal, if it is required.
    name: Option<&'b [u8]>,
    pub bytes: &'b [u8],
}

impl<'b> Field<'b> {
    /// Reads a variant's number and name. Its fields are all that follows.
    #[inline]
    pub fn variant(mut bytes: &'b [u8]) -> Result<Self, ReadError> {
        let key: u32 = take_unsigned(&mut bytes)?;
        let name = if key & 1 == 1 {
            Some(take_frame(&mut bytes)?)
        } else {
            None
        };
        Ok(Self {
            number: key >> 1,
            name,
            bytes,
        })
    }

    /// Passes over it as unknown, unless it is required.
    pub fn skip(&self) -> Result<(), ReadError> {
        match self.name {
            Some(name) => Err(ReadError::UnknownRequired(
                name.escape_ascii().take(200).map(char::from).collect(),
            )),
            None => Ok(()),
        }
    }
}

/// The fields in some bytes.
pub struct FieldReader<'b>(pub &'b [u8]);

impl<'b> FieldReader<'b> {
    #[inline]
    fn take(&mut self) -> Result<Field<'b>, ReadError> {
        let mut field = Field::variant(std::mem::take(&mut self.0))?;
        let mut rest = field.bytes;
        field.bytes = take_frame(&mut rest)?;
        self.0 = rest;
        Ok(field)
    }
}

impl<'b> Iterator for FieldReader<'b> {
    type Item = Result<Field<'b>, ReadError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            None
        } else {
            Some(self.take())
        }
    }
}

/// Holds a field's value while its struct is being read.
pub struct FieldSlot<T>(Option<T>);

impl<T> Default for FieldSlot<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Value> FieldSlot<T> {
    #[inline]
    pub fn fill(&mut self, bytes: &[u8]) -> Result<(), ReadError> {
        if self.0.is_some() {
            return Err(ReadError::Malformed("a field occurs twice"));
        }
        match T::read(bytes) {
            Ok(value) => self.0 = Some(value),
            Err(ReadError::UnknownOptional) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    #[inline]
    pub fn finish(self, if_missing: &'static str) -> Result<T, ReadError> {
        self.0
            .or_else(T::empty)
            .ok_or(ReadError::Malformed(if_missing))
    }
}

#[inline]
pub fn write_variant(out: &mut Vec<u8>, number: u32, required_as: Option<&str>) {
    write_number(out, number << 1 | u32::from(required_as.is_some()));
    if let Some(name) = required_as {
        write_frame(out, |out| out.extend_from_slice(name.as_bytes()));
    }
}

#[inline]
pub fn write_field(out: &mut Vec<u8>, number: u32, required_as: Option<&str>, value: &impl Value) {
    if !value.is_empty_value() {
        write_variant(out, number, required_as);
        write_frame(out, |out| value.write(out));
    }
}

impl<A: Value, B: Value> Value for (A, B) {
    fn write(&self, out: &mut Vec<u8>) {
        write_field(out, 0, None, &self.0);
        write_field(out, 1, None, &self.1);
    }

    fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        read_fields!(bytes, 0: first, 1: second,);
        Ok((first, second))
    }
}
