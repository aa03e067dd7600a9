//! Evaluates policy modules in wasmtime: no imports, bounded fuel and memory, and the same answer
//! on every host.

mod compile;
mod config;
mod error;
mod instance;

use std::path::Path;

use indexmap::IndexSet;
use rayon::prelude::*;
pub use rockrun_policy_sdk as sdk;
use sdk::{
    Action, Context, Group, Ruling,
    wire::{self, Answer, Request},
};

pub use self::error::Error;

/// The built-in module, built from `policy/rules` by `policy/build-rules`.
pub const RULES_MODULE: &[u8] = include_bytes!("../rules.wasm");

/// Cases go to a module this many at a time, each chunk to a fresh instance.
const CASES_PER_REQUEST: usize = 32_768;

/// A compiled module.
pub struct Policy {
    module: wasmtime::Module,
}

impl Policy {
    /// Compiles `wasm`, or finds it compiled in `cache`, a folder that only this user can write.
    pub fn load(wasm: &[u8], cache: &Path) -> Result<Self, Error> {
        let module = compile::cached(wasm, cache)?;
        if let Some(import) = module.imports().next() {
            return Err(Error(format!(
                "imports `{}.{}`, and a policy may import nothing",
                import.module(),
                import.name()
            )));
        }
        for name in instance::EXPORTS {
            if module.get_export(name).is_none() {
                return Err(Error(format!("does not export `{name}`")));
            }
        }
        Ok(Self { module })
    }

    /// One decision for each case, given as its position in `groups` and its name.
    pub fn decide(
        &self,
        context: &Context,
        groups: &[Group],
        cases: &[(u32, &str)],
    ) -> Result<Answer, Error> {
        let chunks = cases.par_chunks(CASES_PER_REQUEST);
        let answers = chunks
            .map(|chunk| self.ask(context, groups, chunk))
            .collect::<Result<_, _>>()?;
        Ok(merge(answers))
    }

    fn ask(
        &self,
        context: &Context,
        groups: &[Group],
        cases: &[(u32, &str)],
    ) -> Result<Answer, Error> {
        let reply = instance::call(&self.module, &encode_request(context, groups, cases))?;
        let answer: Result<Answer, String> =
            wire::decode(&reply).map_err(|why| Error::malformed(&why))?;
        let answer = answer.map_err(|why| Error(format!("refused: {why}")))?;
        check_answer(&answer, cases.len())?;
        Ok(answer)
    }
}

/// Only the groups that these cases use travel with them, so the groups are numbered afresh.
fn encode_request(context: &Context, groups: &[Group], cases: &[(u32, &str)]) -> Vec<u8> {
    let mut used: Vec<u32> = cases.iter().map(|&(group, _)| group).collect();
    used.sort_unstable();
    used.dedup();
    let renumbered = |group: u32| used.partition_point(|&other| other < group) as u32;
    wire::encode(&Request {
        context,
        groups: used.iter().map(|&group| &groups[group as usize]).collect(),
        cases: cases
            .iter()
            .map(|&(group, name)| (renumbered(group), name))
            .collect(),
    })
}

/// Joins the answers for successive chunks of cases, and keeps each distinct decision once.
fn merge(answers: Vec<Answer>) -> Answer {
    let mut decisions = IndexSet::new();
    let mut cases = Vec::new();
    for answer in answers {
        let mut renumbered = Vec::with_capacity(answer.decisions.len());
        for rulings in answer.decisions {
            let (position, _) = decisions.insert_full(rulings);
            renumbered.push(position as u32);
        }
        cases.extend(
            answer
                .cases
                .iter()
                .map(|&decision| renumbered[decision as usize]),
        );
    }
    Answer {
        decisions: Vec::from_iter(decisions),
        cases,
    }
}

fn check_answer(answer: &Answer, case_count: usize) -> Result<(), Error> {
    if answer.cases.len() != case_count {
        return Err(Error::malformed(&format!(
            "it decides {} cases of {case_count}",
            answer.cases.len()
        )));
    }
    if answer
        .cases
        .iter()
        .any(|&decision| decision as usize >= answer.decisions.len())
    {
        return Err(Error::malformed("a case points at no decision"));
    }
    for ruling in answer.decisions.iter().flatten() {
        check_ruling(ruling).map_err(Error::malformed)?;
    }
    Ok(())
}

fn check_ruling(ruling: &Ruling) -> Result<(), &'static str> {
    if ruling.reason.trim().is_empty() {
        return Err("a ruling has no reason");
    }
    match &ruling.action {
        Action::Env { name, value }
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') =>
        {
            Err("a ruling sets an impossible variable")
        }
        Action::Timeout { milliseconds: 0 } => Err("a ruling sets a timeout of zero"),
        Action::Retries(101..) => Err("a ruling asks for more than 100 retries"),
        _ => Ok(()),
    }
}
