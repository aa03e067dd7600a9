//! Content by hash: digests, trees, packs, the local store, remotes and the server.
//!
//! This crate knows nothing of tests. Every [`Object`] lists the hashes that it refers to, so
//! transfer and clean-up walk them without knowing what a bundle or a run is.
//! `docs/format.md` specifies the stored forms.

pub mod attachment;
mod bytecode;
mod cache;
mod checkout;
mod delta;
mod disk_file;
mod fetch;
mod frames;
pub mod gc;
mod holding;
mod index;
mod origin;
mod pack;
mod prefix;
mod progress;
mod push;
mod scan;
pub mod server;
mod sign;
mod slot;
mod stamp;
mod stamp_table;
mod store;
mod stored;
mod supplier;
mod sweep;
mod text;
mod transfer;
mod tree;
mod verify;
mod workshop;
mod writer;

pub use bytecode::redate_bytecode;
pub use checkout::Checkout;
pub use disk_file::DiskFile;
pub use fetch::{Fetched, Fetcher};
pub use prefix::HashPrefix;
pub use progress::{Progress, Silent};
pub use push::{Check, PushOptions, Pushed, push};
pub use rockrun_base::{
    Digest, Error, IoResultExt, Result, codec,
    disk::{FIXED_MTIME, fixed_times, reclaim, remove_folder},
    fields, mapped,
    object::{Object, Stored},
    parallel::in_parallel,
    position, positional, variants,
};
pub use rockrun_remote as remote;
pub use rockrun_remote::{Area, Key, Tag, TagEntry, now};
pub use scan::{Reader, Scanned, scan, scan_readable};
pub use sign::{Signers, SigningKey};
pub use store::{Pin, Scratch, Store};
pub use stored::{Node, Tree, TreeEntry};
pub use supplier::Supplier;
pub use text::read_text;
pub use tree::{Change, Conflict, split_path};
pub use verify::{Verified, verify_local, verify_remote};
pub use workshop::Workshop;
pub use writer::{TreeWriter, Written};
