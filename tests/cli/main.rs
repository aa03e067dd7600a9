//! End-to-end tests of the `rockrun` binary, with real test programs, sandboxes and servers.
//!
//! Those marked `ignore` need `scripts/setup --all`; `.ci/run` runs them.

mod frameworks;
mod gpus;
mod gtest;
mod integrity;
mod lifecycle;
mod pack;
mod replay;
mod sandbox;
mod selection;
mod serve;
mod support;
