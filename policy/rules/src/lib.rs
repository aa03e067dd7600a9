//! The built-in policy module. Its settings are a `rules.toml`, parsed when the bundle is packed.

mod condition;

use rockrun_policy_sdk::{Case, Context, GlobSet, Policy, Ruling, glob_matches, wire};
use serde::{Deserialize, Serialize};

pub use condition::{Bound, Condition};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// Globs on case names, of which one must match and none of `except`.
    pub tests: Vec<String>,
    pub except: Vec<String>,
    /// Globs on the suite's name, and on any label. An empty list allows all.
    pub suites: Vec<String>,
    pub labels: Vec<String>,
    /// All must hold.
    pub when: Vec<Condition>,
    /// The rule is off if all hold.
    pub unless: Vec<Condition>,
    pub rulings: Vec<Ruling>,
    /// A date that only `rockrun policy check` looks at; a run has no clock.
    pub expires: String,
}

pub struct Rules {
    /// Each rule that can apply on this host, with the backends that it applies to.
    rules: Vec<(Rule, Vec<&'static str>)>,
    globs: GlobSet,
    /// For each glob: its rule, and whether it is an exception.
    owners: Vec<(usize, bool)>,
}

/// `""` stands for no GPU.
pub const BACKENDS: [&str; 5] = ["hip", "cuda", "level-zero", "opencl", ""];

impl Policy for Rules {
    fn new(context: &Context) -> Result<Self, String> {
        let all: Vec<Rule> = wire::decode(&context.settings)?;
        let (mut rules, mut globs, mut owners) = (Vec::new(), Vec::new(), Vec::new());
        for mut rule in all {
            let holds = |conditions: &[Condition], backend: &str| {
                conditions
                    .iter()
                    .all(|condition| condition.holds(context, backend))
            };
            let applies = |backend: &&str| {
                holds(&rule.when, backend)
                    && (rule.unless.is_empty() || !holds(&rule.unless, backend))
            };
            let backends: Vec<_> = BACKENDS.into_iter().filter(applies).collect();
            if backends.is_empty() {
                continue;
            }
            for (list, exception) in [(&mut rule.tests, false), (&mut rule.except, true)] {
                owners.extend(list.iter().map(|_| (rules.len(), exception)));
                globs.append(list);
            }
            rules.push((rule, backends));
        }
        Ok(Self {
            rules,
            globs: GlobSet::new(globs),
            owners,
        })
    }

    fn decide(&self, case: &Case) -> Vec<Ruling> {
        let hits = self.globs.matches(case.name);
        let mut rulings = Vec::new();
        for hits in hits.chunk_by(|&a, &b| self.owners[a].0 == self.owners[b].0) {
            // A rule's exceptions come after its other globs.
            let (at, excepted) = self.owners[hits[hits.len() - 1]];
            let (rule, backends) = &self.rules[at];
            let allows = |globs: &[String], names: &[String]| {
                globs.is_empty()
                    || globs
                        .iter()
                        .any(|glob| names.iter().any(|name| glob_matches(glob, name)))
            };
            if !excepted
                && backends.contains(&case.group.backend.as_str())
                && allows(&rule.suites, std::slice::from_ref(&case.group.suite))
                && allows(&rule.labels, &case.group.labels)
            {
                rulings.extend_from_slice(&rule.rulings);
            }
        }
        rulings
    }
}

rockrun_policy_sdk::export!(Rules);
