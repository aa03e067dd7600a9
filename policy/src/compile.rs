//! Compiles modules, and keeps the native code in the local store.
#![expect(unsafe_code, reason = "loading cached native code")]

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    path::Path,
};

use wasmtime::{Config, Engine, Module};

use crate::{Error, MAX_MEMORY};

const MAX_MODULE: usize = 16 << 20;

fn engine() -> wasmtime::Result<Engine> {
    let mut config = Config::new();
    // With copy-on-write memory, the fuel used would depend on the host.
    config.consume_fuel(true).cranelift_nan_canonicalization(true).wasm_relaxed_simd(false).memory_init_cow(false);
    // The default reserves gigabytes, which fails under `ulimit -v`.
    config.memory_reservation(MAX_MEMORY as u64).memory_reservation_for_growth(0).memory_may_move(false);
    config.wasm_backtrace_max_frames(None);
    Engine::new(&config)
}

pub(crate) fn cached(wasm: &[u8], cache: &Path) -> Result<Module, Error> {
    if wasm.len() > MAX_MODULE {
        return Err(Error(format!("is larger than {} MiB", MAX_MODULE >> 20)));
    }
    let engine = engine().map_err(|why| Error(format!("cannot run on this host: {why}")))?;
    let mut compiler = DefaultHasher::new();
    engine.precompile_compatibility_hash().hash(&mut compiler);
    let source = blake3::hash(wasm);
    let path = cache.join(format!("{source}-{:016x}", compiler.finish()));
    let checksum = |code: &[u8]| *blake3::keyed_hash(source.as_bytes(), code).as_bytes();

    let stored = fs::read(&path).unwrap_or_default();
    if let Some((code, _)) = stored.split_last_chunk().filter(|(code, sum)| checksum(code) == **sum) {
        // SAFETY: only `Module::serialize` below writes this folder, no bundle or test can reach
        // it, and the checksum shows that the bytes are as they were written for this module.
        if let Ok(module) = unsafe { Module::deserialize(&engine, code) } {
            return Ok(module);
        }
    }
    let module = Module::from_binary(&engine, wasm)
        .map_err(|why| Error(format!("is not valid WebAssembly: {}", why.root_cause())))?;
    let save = || -> wasmtime::Result<()> {
        let code = module.serialize()?;
        let mut file = tempfile::NamedTempFile::new_in(cache)?;
        file.write_all(&[code.as_slice(), &checksum(&code)].concat())?;
        Ok(file.persist(&path).map(drop)?)
    };
    // Without the cache the next run only compiles again.
    let _ = save();
    Ok(module)
}
