//! Typed positions in lists.

/// Declares the type of a position in one kind of list. It indexes a `Vec`, and is stored as its
/// number.
#[macro_export]
macro_rules! position {
    ($(#[$doc:meta])* $visibility:vis struct $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name(pub u32);

        impl $name {
            #[inline]
            pub fn at(index: usize) -> Self {
                Self(index as u32)
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }

            /// Every position in a list of this length.
            pub fn all(len: usize) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator + Clone {
                (0..len as u32).map(Self)
            }

            /// Each item of a list, with its position.
            pub fn enumerate<T>(list: &[T]) -> impl Iterator<Item = (Self, &T)> + Clone {
                Self::all(list.len()).zip(list)
            }
        }

        impl<T> std::ops::Index<$name> for Vec<T> {
            type Output = T;

            fn index(&self, position: $name) -> &T {
                &self[position.index()]
            }
        }

        impl<T> std::ops::IndexMut<$name> for Vec<T> {
            fn index_mut(&mut self, position: $name) -> &mut T {
                &mut self[position.index()]
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        impl $crate::codec::Value for $name {
            #[inline]
            fn write(&self, out: &mut Vec<u8>) {
                self.0.write(out);
            }

            #[inline]
            fn read(bytes: &[u8]) -> std::result::Result<Self, $crate::codec::ReadError> {
                u32::read(bytes).map(Self)
            }

            fn empty() -> Option<Self> {
                Some(Self(0))
            }

            fn is_empty_value(&self) -> bool {
                self.0 == 0
            }
        }
    };
}
