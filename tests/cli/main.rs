//! End-to-end tests of the `rockrun` binary, with real test programs, sandboxes and servers.
//!
//! Those marked `ignore` need `scripts/setup --all`; `.ci/run` runs them.

mod archives;
mod backtraces;
mod blame;
mod categories;
mod changed;
mod ctest;
mod disobedience;
mod faults;
mod first_use;
mod fleet;
mod frameworks;
mod frozen;
mod frozen_2;
mod frozen_wide;
mod gpus;
mod gtest;
mod history;
mod housekeeping;
mod imports;
mod integrity;
mod lifecycle;
mod pack;
mod pages;
mod pins;
mod policy;
mod providers;
mod references;
mod remotes;
mod replay;
mod reports;
mod sandbox;
mod secrets;
mod selection;
mod serve;
mod sharing;
mod source;
mod support;
mod survival;
mod topology;
mod triage;
mod tutorial;
mod userland;
mod verdicts;
mod wrappers;
