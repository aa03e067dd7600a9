//! What the user says about a plan.

use std::time::Duration;

use rockrun_record::{Gpu, Record, Shard};

use super::Selection;
use crate::ChangedSince;

#[derive(Clone, Copy)]
pub struct PlanOptions<'a> {
    pub selection: &'a Selection,
    /// A target or family. It decides tiers and policy where the host has no such GPU.
    pub arch: Option<&'a str>,
    /// Another host's GPUs, to preview its plan.
    pub profile: Option<&'a [Gpu]>,
    /// An earlier run, whose cases stand in for discovery.
    pub cases_from: Option<&'a Record>,
    pub changed_since: Option<ChangedSince<'a>>,
    pub seed: u64,
    pub shard: Shard,
    pub timings: Option<&'a Record>,
    pub timeout: Option<Duration>,
    pub retries: u32,
    pub repeat: u32,
}

impl<'a> PlanOptions<'a> {
    pub fn new(selection: &'a Selection) -> Self {
        Self {
            selection,
            arch: None,
            profile: None,
            cases_from: None,
            changed_since: None,
            seed: 1,
            shard: Shard::WHOLE,
            timings: None,
            timeout: None,
            retries: 0,
            repeat: 1,
        }
    }
}
