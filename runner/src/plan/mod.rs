//! Which cases run, and how: suites are listed, cases selected and put to the policy, and then
//! split into shards.

mod build;
mod check;
mod decide;
mod failed;
mod gather;
mod options;
mod revise;
mod select;
mod shard;
#[cfg(test)]
mod tests;
mod tier;
mod whole;

pub(crate) use self::{
    build::{Planned, plan, testbed_for},
    decide::Decider,
    gather::note_on_empty_filters,
    revise::Reviser,
    whole::filter_of,
};
pub use self::{
    build::{Preview, preview},
    check::{Anywhere, Finding, check_policy},
    failed::Failures,
    gather::Unlisted,
    options::PlanOptions,
    select::Selection,
};

/// The note on a suite that is not batched.
pub(crate) fn runs_whole(suite: &str, reason: &str) -> String {
    format!("{suite} runs whole, as under ctest, since {reason}")
}
