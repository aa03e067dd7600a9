//! What a run does with the files that its processes looked at.

mod conditions;
mod lacking;
mod state;
mod unchanged;

use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use rockrun_bundler::SuiteId;
use rockrun_record::{Conditions, FootprintId, FootprintTable, Seen};
use rockrun_sandbox::{Observed, Place, Touch};

pub use self::unchanged::{ChangedSince, Reason};
pub(crate) use self::{
    conditions::RunConditions,
    lacking::lacking_paths,
    state::{KnownStates, states_of},
    unchanged::Judge,
};
use crate::{Result, testbed::Testbed};

/// Adds what a process of `suite` was seen to look at to the run's footprints.
pub(crate) fn record(
    testbed: &Testbed,
    suite: SuiteId,
    observed: Observed,
    mut conditions: Conditions,
    table: &FootprintTable,
) -> Result<FootprintId> {
    let states = states_of(testbed, suite, &Vec::from_iter(&observed.touches))?;
    let gap = observed
        .gap
        .or_else(|| written_mount(testbed, &observed.touches));
    conditions.gap = conditions.gap.or(gap);
    let mut all_seen = Vec::new();
    for (mut touch, state) in observed.touches.into_iter().zip(states) {
        testbed.secrets.mask(&mut touch.path);
        all_seen.push(Seen { touch, state });
    }
    Ok(table.add(all_seen, conditions))
}

/// What a process found in a writable mount is no longer there to be seen once it has ended.
fn written_mount(testbed: &Testbed, touches: &[Touch]) -> Option<String> {
    for mount in testbed
        .setup
        .permissions
        .mounts
        .iter()
        .filter(|mount| mount.writable)
    {
        let source = mount.source.canonicalize().unwrap_or_default();
        let is_inside = |touch: &Touch| {
            touch.place == Place::Host && touch.path.starts_with_str(source.as_os_str().as_bytes())
        };
        if touches.iter().any(is_inside) {
            return Some(format!("had the writable mount {}", mount.target.display()));
        }
    }
    None
}
