//! This crate's part of the stored format: what a run records of a sandbox. See [`fields!`] before
//! changing it.

use rockrun_registry::{fields, variants};
use serde::{Deserialize, Serialize};

/// Weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    None,
    Landlock,
    Namespaces,
}

variants!(Level {
    0: None,
    1: Landlock,
    2: Namespaces
});

/// How a test's process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exit(i32),
    Signal(i32),
    NotStarted(String),
    /// rockrun killed it, for the reason given.
    TimedOut(String),
    /// rockrun killed it because the run was over.
    Stopped,
}

variants!(Ending {
    0: Exit(code),
    1: Signal(number),
    2: NotStarted(why),
    3: TimedOut(why),
    4: Stopped
});

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub name: String,
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

fields!(Limit {
    0: name,
    1: soft,
    2: hard
});
