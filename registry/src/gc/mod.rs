//! Clean-up: mark what is needed, and sweep the rest.

mod inventory;
mod local;
mod published;
#[cfg(test)]
mod tests;

pub use self::{
    inventory::Freed,
    local::collect_store,
    published::{Retention, collect_registry},
};
