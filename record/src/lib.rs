//! What a run stores, and what follows from it.
//!
//! A [`Journal`] takes a run's events as they happen. A [`Record`] is a plan with its events folded
//! together, and gives each case its [`Status`]. Merges, comparisons and every report are made from
//! records.

mod backtrace;
mod bundle_diff;
mod capture;
mod case;
mod compare;
mod consumption;
mod error;
mod event;
mod expression;
mod footprints;
mod host;
mod join;
mod journal;
mod kept;
mod merge;
mod output;
mod part;
mod plan;
mod record;
mod ruling;
mod run;
mod run_diff;
mod secrets;
mod source;
mod status;
mod stored;
#[cfg(test)]
mod tests;
mod text;
mod variable_diff;

pub use bundle_diff::{BundleDiff, Sign, rules_of, whole_tree};
pub use capture::{Capture, Importance, Log};
pub use case::Case;
pub use compare::{Comparison, Likeness, Target, compare, failure_of};
pub use consumption::CONTEXT_TIME;
pub use error::{Error, Result};
pub use event::WHERE;
pub use expression::Expression;
pub use footprints::{FootprintKey, FootprintTable, RunFootprints};
pub use host::{Aspect, Difference};
pub use journal::{Concluded, Journal, recover};
pub use kept::KeptFiles;
pub use merge::{group_members, merge};
pub use output::KeptFile;
pub use plan::{KnownFailure, NO_SHARD};
pub use record::{Part, PartId, Process, Record};
pub use run::{publish, runs_of};
pub use run_diff::{RunDiff, is_much_slower};
pub use secrets::{Secrets, is_maskable};
pub use source::CommitRange;
pub use stored::*;
pub use text::{shell_word, some_of};
