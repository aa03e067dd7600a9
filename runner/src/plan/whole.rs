//! Planned cases that stand for more than one: entries that run whole, and commands that shards split.

use rockrun_bundler::{Entry, Filter, Suite};
use rockrun_record::{CaseFlags, CaseId, Plan};

use crate::{Result, testbed::Testbed};

/// Keeps an entry's name apart from that of the case that it may be named after.
const SUFFIX: &str = " (whole)";

/// The name of the case that stands for an entry of a framework's suite.
pub(super) fn name_of(suite: &Suite, entry: &Entry) -> String {
    let name = if entry.name.is_empty() {
        &suite.name
    } else {
        &entry.name
    };
    format!("{name}{SUFFIX}")
}

/// The entry that a case stands for. A command's one case stands for its one entry.
pub(super) fn entry_of<'a>(suite: &'a Suite, case: &str) -> Option<&'a Entry> {
    let name = case.strip_suffix(SUFFIX).unwrap_or(case);
    let named = suite.entries.iter().find(|entry| entry.name == name);
    named.or_else(|| {
        suite
            .entries
            .iter()
            .find(|entry| entry.name.is_empty() || suite.is_command())
    })
}

pub(crate) fn filter_of(suite: &Suite, case: &str) -> Filter {
    entry_of(suite, case)
        .map(|entry| entry.filter.clone())
        .unwrap_or_default()
}

/// Whether GoogleTest's own sharding can divide a command's work, and leave its verdict as it is.
fn can_split(testbed: &Testbed, plan: &Plan, id: CaseId) -> bool {
    let suite = testbed.suite(plan.cases[id].suite);
    let decision = plan.decision(id);
    suite.wraps_cases
        && testbed.open.order.workspace[plan.cases[id].suite].is_none()
        && !decision.excluded
        && decision.known_failure().is_none()
}

/// Gives each shard a part of every command that wraps a GoogleTest program.
pub(super) fn split_wrappers(testbed: &Testbed, plan: &mut Plan, total: u32) -> Result<()> {
    for id in plan.ids() {
        if !can_split(testbed, plan, id) {
            continue;
        }
        for shard in 0..total {
            let name = format!("{} (shard {}/{total})", plan.name(id), shard + 1);
            let part = plan.push_like(&name, id)?;
            plan.cases[part].shard = shard;
            plan.cases[part].flags |= CaseFlags::SPLIT;
        }
        plan.cases[id].flags |= CaseFlags::GONE;
    }
    Ok(())
}
