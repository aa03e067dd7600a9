//! What a run's processes looked at. It is a file of its own, which few readers of a run need.

use rockrun_registry::{Digest, fields, position};
use rockrun_sandbox::Touch;

position! {
    /// A position among the footprints of one part of a run.
    pub struct FootprintId
}
position! {
    /// A position in [`Footprints::sets`].
    pub struct SetId
}
position! {
    /// A position in [`Footprints::seen`].
    pub struct SeenId
}

/// Processes mostly look at the same things, so each path and each set of them is stored once.
#[derive(Debug, Default)]
pub struct Footprints {
    pub seen: Vec<Seen>,
    pub sets: Vec<Vec<SeenId>>,
    pub list: Vec<Footprint>,
}
fields!(Footprints {
    0: seen,
    1: sets,
    2: list
});

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Seen {
    pub touch: Touch,
    /// A hash of what was there, as far as that use depends on it.
    pub state: u64,
}
fields!(Seen { 0: touch, 1: state });

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Footprint {
    pub set: SetId,
    pub conditions: Conditions,
}
fields!(Footprint {
    0: set,
    1: conditions
});

/// What a process's results depend on besides files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Conditions {
    /// A hash of its suite's name and command.
    pub suite: u64,
    /// A hash of all that the suite's processes are started with. It is zero in a replay.
    pub settings: Digest,
    pub seed: u64,
    /// A hash of the policy, if that judged cases inside the process.
    pub policy: Option<Digest>,
    /// Why they may depend on more still, as the end of a sentence that starts with "it".
    pub gap: Option<String>,
}
fields!(Conditions {
    0: suite,
    1: settings,
    2: seed,
    3: policy,
    4: gap
});
