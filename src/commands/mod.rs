//! One module for each command, or for a few that belong together.

pub mod bisect;
pub mod diff;
pub mod gc;
pub mod host;
pub mod pack;
pub mod policy;
pub mod preview;
pub mod replay;
pub mod report;
pub mod run;
pub mod serve;
pub mod show;
pub mod slurm;
pub mod transfer;
