//! Which cases run, and how: suites are listed, cases selected and put to the policy, and then
//! split into shards.

mod build;
mod check;
mod decide;
mod gather;
mod options;
mod select;
mod shard;
#[cfg(test)]
mod tests;
mod tier;

pub(crate) use self::{
    build::{Planned, plan, plan_suite, testbed_for},
    decide::Decider,
    gather::note_on_empty_filters,
};
pub use self::{
    build::{Preview, preview},
    check::{Anywhere, Finding, check_policy},
    gather::Unlisted,
    options::PlanOptions,
    select::Selection,
};
