//! Evaluates policy modules in wasmtime: no imports, bounded fuel and memory, and the same answer
//! on every host.

mod compile;

use std::path::Path;

use indexmap::IndexSet;
use rayon::prelude::*;
pub use rockrun_policy_sdk as sdk;
use sdk::{
    Action, Context, Group, Ruling,
    wire::{self, Answer, Request},
};
use wasmtime::{Instance, Store, StoreLimits, StoreLimitsBuilder, Trap};

/// The built-in module, built from `policy/rules` by `policy/build-rules`.
pub const RULES_MODULE: &[u8] = include_bytes!("../rules.wasm");

/// Cases go to a module this many at a time, each lot to a fresh instance.
const LOT: usize = 32_768;
const MAX_MEMORY: usize = 256 << 20;
const FUEL: u64 = 1_000_000_000;
const FUEL_PER_BYTE: u64 = 2_000;

#[derive(Debug, thiserror::Error)]
#[error("the policy module {0}")]
pub struct Error(String);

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
        match ["memory", "rockrun_buffer_v1", "rockrun_decide_v1"]
            .into_iter()
            .find(|name| module.get_export(name).is_none())
        {
            Some(name) => Err(Error(format!("does not export `{name}`"))),
            None => Ok(Self { module }),
        }
    }

    /// One decision for each case, given as its position in `groups` and its name.
    pub fn decide(&self, context: &Context, groups: &[Group], cases: &[(u32, &str)]) -> Result<Answer, Error> {
        let lots: Vec<Answer> =
            cases.par_chunks(LOT).map(|lot| self.ask(context, groups, lot)).collect::<Result<_, _>>()?;
        let (mut decisions, mut cases) = (IndexSet::new(), Vec::new());
        for lot in lots {
            let numbers: Vec<u32> =
                lot.decisions.into_iter().map(|rulings| decisions.insert_full(rulings).0 as u32).collect();
            cases.extend(lot.cases.iter().map(|&at| numbers[at as usize]));
        }
        Ok(Answer { decisions: Vec::from_iter(decisions), cases })
    }

    fn ask(&self, context: &Context, groups: &[Group], cases: &[(u32, &str)]) -> Result<Answer, Error> {
        // Only the groups that this lot uses travel with it.
        let mut used: Vec<u32> = cases.iter().map(|case| case.0).collect();
        used.sort_unstable();
        used.dedup();
        let request = wire::encode(&Request {
            context,
            groups: used.iter().map(|&at| &groups[at as usize]).collect(),
            cases: cases.iter().map(|&(group, name)| (used.partition_point(|&at| at < group) as u32, name)).collect(),
        });
        let reply = self.call(&request).map_err(|error| match error.downcast_ref::<Trap>() {
            Some(Trap::OutOfFuel) => Error("ran out of fuel: it loops, or is far too slow".into()),
            Some(trap) => Error(format!("failed with a {trap}")),
            None => Error(format!("failed: {} (it may use {} MiB of memory)", error.root_cause(), MAX_MEMORY >> 20)),
        })?;
        let malformed = |why: &str| Error(format!("gave a malformed answer: {why}"));
        let reply = reply.ok_or_else(|| malformed("it lies outside the module's memory"))?;
        let answer: Result<Answer, String> = wire::decode(&reply).map_err(|why| malformed(&why))?;
        let answer = answer.map_err(|why| Error(format!("refused: {why}")))?;
        if answer.cases.len() != cases.len() {
            return Err(malformed(&format!("it decides {} cases of {}", answer.cases.len(), cases.len())));
        }
        if answer.cases.iter().any(|&at| at as usize >= answer.decisions.len()) {
            return Err(malformed("a case points at no decision"));
        }
        answer.decisions.iter().flatten().try_for_each(check).map_err(malformed)?;
        Ok(answer)
    }

    fn call(&self, request: &[u8]) -> wasmtime::Result<Option<Vec<u8>>> {
        let limits = StoreLimitsBuilder::new().memory_size(MAX_MEMORY).memories(1).tables(4).table_elements(100_000);
        let mut store = Store::new(self.module.engine(), limits.trap_on_grow_failure(true).build());
        store.limiter(|limits: &mut StoreLimits| limits);
        store.set_fuel(FUEL + FUEL_PER_BYTE * request.len() as u64)?;
        let instance = Instance::new(&mut store, &self.module, &[])?;
        let memory = instance
            .get_memory(&mut store, "memory")
            .ok_or_else(|| wasmtime::Error::msg("`memory` is not a memory"))?;
        let at = instance
            .get_typed_func::<u32, u32>(&mut store, "rockrun_buffer_v1")?
            .call(&mut store, request.len().try_into()?)?;
        memory.write(&mut store, at as usize, request)?;
        let reply = instance.get_typed_func::<(), u64>(&mut store, "rockrun_decide_v1")?.call(&mut store, ())?;
        let (at, len) = ((reply >> 32) as usize, reply as u32 as usize);
        Ok(memory.data(&store).get(at..at + len).map(<[u8]>::to_vec))
    }
}

fn check(ruling: &Ruling) -> Result<(), &'static str> {
    match &ruling.action {
        _ if ruling.reason.trim().is_empty() => Err("a ruling has no reason"),
        Action::Env { name, value } if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') => {
            Err("a ruling sets an impossible variable")
        }
        Action::Timeout { milliseconds: 0 } => Err("a ruling sets a timeout of zero"),
        Action::Retries(101..) => Err("a ruling asks for more than 100 retries"),
        _ => Ok(()),
    }
}
