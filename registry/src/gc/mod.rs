//! Clean-up: mark what is needed, sweep the rest, and keep old nights in less room.

#[cfg(test)]
mod archive_tests;
mod compact;
mod inventory;
mod lineage;
mod local;
mod nights;
mod patches;
mod published;
mod repack;
mod room;
#[cfg(test)]
mod tests;

pub use self::{
    inventory::Freed,
    local::collect_store,
    published::{Retention, collect_registry},
};
