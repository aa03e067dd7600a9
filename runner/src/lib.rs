//! Plans, runs and replays the tests of a bundle. Each step is a value that the next one takes:
//!
//! ```text
//! OpenBundle → Testbed → Listings → Planned → Queue → Batch → Event → Record
//!                                               ↑                       │
//!                                               └─────── Replay ────────┘
//! ```

mod checker;
mod checkouts;
mod discover;
mod engine;
mod error;
mod findings;
mod fit;
mod footprints;
mod found;
mod launch;
mod open;
mod order;
mod pins;
pub mod plan;
mod planning;
mod process;
mod queues;
pub mod replay;
mod resources;
mod run;
mod setup;
mod sharing;
pub mod slurm;
mod supply;
mod testbed;
mod timings;
#[cfg(test)]
mod verdict_tests;
mod worker;

pub use checker::Checker;
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use footprints::{ChangedSince, Reason};
pub use rockrun_host as host;
pub use run::{RunOptions, run};
pub use setup::{Observer, Quiet, Setup, Variables};
