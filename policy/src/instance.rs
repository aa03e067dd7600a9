//! Puts one request to a fresh instance of a module, within limits of fuel and memory.

use wasmtime::{Instance, Module, Store, StoreLimits, StoreLimitsBuilder, Trap};

use crate::{Error, config::MAX_MEMORY};

const FUEL: u64 = 1_000_000_000;
const FUEL_PER_BYTE: u64 = 2_000;

const MEMORY: &str = "memory";
const BUFFER: &str = "rockrun_buffer_v1";
const DECIDE: &str = "rockrun_decide_v1";

/// What every module must export.
pub(crate) const EXPORTS: [&str; 3] = [MEMORY, BUFFER, DECIDE];

/// Returns the module's reply, still encoded.
pub(crate) fn call(module: &Module, request: &[u8]) -> Result<Vec<u8>, Error> {
    match run(module, request) {
        Ok(Some(reply)) => Ok(reply),
        Ok(None) => Err(Error::malformed("it lies outside the module's memory")),
        Err(error) => Err(match error.downcast_ref::<Trap>() {
            Some(Trap::OutOfFuel) => Error("ran out of fuel: it loops, or is far too slow".into()),
            Some(trap) => Error(format!("failed with a {trap}")),
            None => Error(format!(
                "failed: {} (it may use {} MiB of memory)",
                error.root_cause(),
                MAX_MEMORY >> 20
            )),
        }),
    }
}

/// Returns `None` if the reply lies outside the module's memory.
fn run(module: &Module, request: &[u8]) -> wasmtime::Result<Option<Vec<u8>>> {
    let limits = StoreLimitsBuilder::new()
        .memory_size(MAX_MEMORY)
        .memories(1)
        .tables(4)
        .table_elements(100_000);
    let mut store = Store::new(module.engine(), limits.trap_on_grow_failure(true).build());
    store.limiter(|limits: &mut StoreLimits| limits);
    store.set_fuel(FUEL + FUEL_PER_BYTE * request.len() as u64)?;
    let instance = Instance::new(&mut store, module, &[])?;
    let memory = instance
        .get_memory(&mut store, MEMORY)
        .ok_or_else(|| wasmtime::Error::msg("`memory` is not a memory"))?;

    let buffer = instance.get_typed_func::<u32, u32>(&mut store, BUFFER)?;
    let request_start = buffer.call(&mut store, request.len().try_into()?)?;
    memory.write(&mut store, request_start as usize, request)?;

    // The result has the reply's address in its high half, and its length in the low half.
    let decide = instance.get_typed_func::<(), u64>(&mut store, DECIDE)?;
    let reply = decide.call(&mut store, ())?;
    let start = (reply >> 32) as usize;
    let len = reply as u32 as usize;
    Ok(memory
        .data(&store)
        .get(start..start + len)
        .map(<[u8]>::to_vec))
}
