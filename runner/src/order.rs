//! What fixtures and dependencies mean for the order of suites.

use foldhash::HashMap;
use rockrun_bundler::{Suite, SuiteId};
use rockrun_record::some_of;
use rockrun_sandbox::Workspace;

use crate::{Error, Result};

/// Each list has an item for each suite of a bundle.
#[derive(Clone, Debug, Default)]
pub(crate) struct Order {
    /// The suites that must finish first.
    pub after: Vec<Vec<SuiteId>>,
    /// Those of them that must also succeed.
    pub set_up_by: Vec<Vec<SuiteId>>,
    /// The suites that run whenever it does, whatever the selection.
    pub brings: Vec<Vec<SuiteId>>,
    /// Suites that are joined in any of these ways share their files and their shard.
    pub workspace: Vec<Option<Workspace>>,
}

/// Suites by the name of a fixture or of an entry.
#[derive(Default)]
struct ByName<'a>(HashMap<&'a str, Vec<SuiteId>>);

impl<'a> ByName<'a> {
    fn add(&mut self, suite: SuiteId, names: impl IntoIterator<Item = &'a String>) {
        for name in names {
            self.0.entry(name).or_default().push(suite);
        }
    }

    fn find(&self, names: &[String]) -> Vec<SuiteId> {
        names
            .iter()
            .filter_map(|name| self.0.get(name.as_str()))
            .flatten()
            .copied()
            .collect()
    }
}

impl Order {
    pub fn new(suites: &[Suite]) -> Self {
        let has_dependencies = suites.iter().any(|suite| !suite.schedule.after.is_empty());
        let mut setting_up = ByName::default();
        let mut requiring = ByName::default();
        let mut cleaning_up = ByName::default();
        let mut with_entry = ByName::default();
        for (id, suite) in SuiteId::enumerate(suites) {
            setting_up.add(id, &suite.schedule.sets_up);
            requiring.add(id, &suite.schedule.requires);
            cleaning_up.add(id, &suite.schedule.cleans_up);
            if has_dependencies {
                with_entry.add(id, suite.entries.iter().map(|entry| &entry.name));
            }
        }

        let mut order = Self::default();
        for (id, Suite { schedule, .. }) in SuiteId::enumerate(suites) {
            let set_up_by = setting_up.find(&schedule.requires);
            let mut after = with_entry.find(&schedule.after);
            after.extend(requiring.find(&schedule.cleans_up));
            after.extend(setting_up.find(&schedule.cleans_up));
            after.extend(&set_up_by);
            after.retain(|&other| other != id);
            after.sort_unstable();
            after.dedup();
            order.after.push(after);
            order
                .brings
                .push([set_up_by.clone(), cleaning_up.find(&schedule.requires)].concat());
            order.set_up_by.push(set_up_by);
        }
        order.workspace = workspaces(&order.after);
        order
    }

    /// Whether tests that run before this suite may change which cases it has.
    pub fn may_change_cases(&self, id: SuiteId, suites: &[Suite]) -> bool {
        // The test that describes resources comes before all others, and makes nothing else.
        let makes_files = |other: &SuiteId| suites[other.index()].schedule.resource_file.is_none();
        !suites[id.index()].is_command() && self.after[id].iter().any(makes_files)
    }

    /// The order among the suites that have something to run. A cycle among those is refused.
    pub fn among(&self, runs: &[bool], suites: &[Suite]) -> Result<Self> {
        let mut order = self.clone();
        for (after, &own_runs) in order.after.iter_mut().zip(runs) {
            after.retain(|other| own_runs && runs[other.index()]);
        }
        let stuck: Vec<&str> = never_ready(&order.after)
            .map(|id| suites[id.index()].case_name())
            .collect();
        if stuck.is_empty() {
            Ok(order)
        } else {
            Err(Error::input(format!(
                "tests depend on one another in a cycle: {}",
                some_of(&stuck)
            )))
        }
    }
}

/// The suites that are in a cycle, or wait for one.
fn never_ready(after: &[Vec<SuiteId>]) -> impl Iterator<Item = SuiteId> {
    let mut waiting_for: Vec<usize> = after.iter().map(Vec::len).collect();
    let mut followers = vec![Vec::new(); after.len()];
    for (id, earlier) in SuiteId::enumerate(after) {
        for &other in earlier {
            followers[other].push(id);
        }
    }
    let mut ready: Vec<SuiteId> = SuiteId::all(after.len())
        .filter(|&id| waiting_for[id] == 0)
        .collect();
    while let Some(done) = ready.pop() {
        for &id in &followers[done] {
            waiting_for[id] -= 1;
            if waiting_for[id] == 0 {
                ready.push(id);
            }
        }
    }
    SuiteId::all(after.len()).filter(move |&id| waiting_for[id] > 0)
}

/// Finds the connected suites by union-find. A workspace has the number of its first suite.
fn workspaces(after: &[Vec<SuiteId>]) -> Vec<Option<Workspace>> {
    fn root(parents: &mut [SuiteId], mut id: SuiteId) -> SuiteId {
        while parents[id.index()] != id {
            parents[id.index()] = parents[parents[id.index()].index()];
            id = parents[id.index()];
        }
        id
    }

    let mut parents: Vec<SuiteId> = SuiteId::all(after.len()).collect();
    let mut is_joined = vec![false; after.len()];
    for (id, earlier) in SuiteId::enumerate(after) {
        for &other in earlier {
            is_joined[id] = true;
            is_joined[other] = true;
            let own_root = root(&mut parents, id);
            let other_root = root(&mut parents, other);
            parents[own_root.max(other_root)] = own_root.min(other_root);
        }
    }
    SuiteId::all(after.len())
        .map(|id| is_joined[id].then(|| Workspace(root(&mut parents, id).0)))
        .collect()
}
