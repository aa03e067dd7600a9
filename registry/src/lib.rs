//! Content by hash: digests, trees, packs, the local store, remotes and the server.
//!
//! This crate knows nothing of tests. Every [`Object`] lists the hashes that it refers to, so
//! transfer and clean-up walk them without knowing what a bundle or a run is.
//! `docs/format.md` specifies the stored forms.

mod cache;
mod checkout;
pub mod codec;
mod delta;
mod digest;
mod disk;
mod disk_file;
mod error;
mod fetch;
mod frames;
pub mod gc;
mod index;
mod key;
mod log;
mod mapped;
mod object;
mod pack;
mod parallel;
pub mod positional;
mod progress;
mod push;
pub mod remote;
mod scan;
pub mod server;
mod sign;
mod slot;
mod stamp;
mod stamp_table;
mod store;
mod stored;
mod tag;
mod text;
mod transfer;
mod tree;
mod verify;
mod writer;

pub use digest::Digest;
pub use disk::{FIXED_MTIME, fixed_times, reclaim, remove_folder};
pub use disk_file::DiskFile;
pub use error::{Error, IoResultExt, Result};
pub use fetch::{Fetched, Fetcher};
pub use key::{Area, Key};
pub use log::{TagEntry, now};
pub use object::{Object, Stored};
pub use parallel::in_parallel;
pub use progress::{Progress, Silent};
pub use push::{Check, PushOptions, Pushed, push};
pub use scan::{Scanned, scan};
pub use sign::{Signers, SigningKey};
pub use store::{Pin, Scratch, Store};
pub use stored::{Node, Tree, TreeEntry};
pub use tag::Tag;
pub use text::read_text;
pub use tree::{Change, Conflict, split_path};
pub use verify::{Verified, verify_local, verify_remote};
pub use writer::TreeWriter;
