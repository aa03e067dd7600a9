//! What all stored content rests on: hashes, errors, the encoding of values and objects, and the
//! handling of files and threads. Other crates reach it through `rockrun-registry`.

pub mod codec;
mod digest;
pub mod disk;
mod error;
pub mod mapped;
pub mod object;
pub mod parallel;
pub mod positional;

pub use digest::Digest;
pub use error::{Error, IoResultExt, Result};
pub use object::{Object, Stored};
