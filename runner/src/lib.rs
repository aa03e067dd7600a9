//! Plans, sandboxes, runs, records and replays the tests of a bundle.
//!
//! ```text
//! session → discover → plan → dispatch ⇄ process → events → record → reports
//!                               ↑                             │
//!                               └────────── replay ───────────┘
//! ```

mod capture;
pub mod diff;
mod discover;
mod dispatch;
mod engine;
mod error;
mod fit;
mod framework;
pub mod host;
mod launch;
pub mod plan;
mod process;
mod queues;
pub mod record;
pub mod replay;
pub mod report;
mod resources;
mod run;
pub mod sandbox;
mod secrets;
mod session;
mod setup;
mod timings;
#[cfg(test)]
mod verdict_tests;
mod worker;

pub use engine::{Observer, Quiet};
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use run::{RunOptions, run};
pub use secrets::is_maskable;
pub use session::Session;
pub use setup::{Setup, Variables, probe_sandbox};
