//! Compiles modules, and keeps the native code in the local store.
#![expect(unsafe_code, reason = "loading cached native code")]

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    path::{Path, PathBuf},
};

use wasmtime::{Engine, Module};

use crate::{Error, RULES_MODULE, config::config};

const MAX_MODULE: usize = 16 << 20;

/// The built-in module's native code. It is empty in a build for another processor.
const RULES_CODE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rules.cwasm"));

pub(crate) fn cached(wasm: &[u8], cache: &Path) -> Result<Module, Error> {
    if wasm.len() > MAX_MODULE {
        return Err(Error(format!("is larger than {} MiB", MAX_MODULE >> 20)));
    }
    let cannot_run = |why| Error(format!("cannot run on this host: {why}"));
    let engine = Engine::new(&config()).map_err(cannot_run)?;
    if wasm == RULES_MODULE && !RULES_CODE.is_empty() {
        // SAFETY: the build script made these bytes from that very module, and they are part of
        // this program.
        return unsafe { Module::deserialize(&engine, RULES_CODE) }.map_err(cannot_run);
    }
    let file = CacheFile::new(cache, &engine, wasm);
    if let Some(module) = file.load(&engine) {
        return Ok(module);
    }
    let module = Module::from_binary(&engine, wasm)
        .map_err(|why| Error(format!("is not valid WebAssembly: {}", why.root_cause())))?;
    // A failure to save is ignored, because the next run then only compiles again.
    let _ = file.save(&module);
    Ok(module)
}

/// One module's native code from one compiler, followed by a checksum.
struct CacheFile<'a> {
    folder: &'a Path,
    path: PathBuf,
    wasm_hash: blake3::Hash,
}

impl<'a> CacheFile<'a> {
    fn new(folder: &'a Path, engine: &Engine, wasm: &[u8]) -> Self {
        let mut compiler = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut compiler);
        let wasm_hash = blake3::hash(wasm);
        let path = folder.join(format!("{wasm_hash}-{:016x}", compiler.finish()));
        Self {
            folder,
            path,
            wasm_hash,
        }
    }

    fn checksum(&self, code: &[u8]) -> [u8; 32] {
        *blake3::keyed_hash(self.wasm_hash.as_bytes(), code).as_bytes()
    }

    fn load(&self, engine: &Engine) -> Option<Module> {
        let stored = fs::read(&self.path).ok()?;
        let (code, checksum) = stored.split_last_chunk()?;
        if self.checksum(code) != *checksum {
            return None;
        }
        // SAFETY: only `save` writes this folder, no bundle or test can reach it, and the checksum
        // shows that the bytes are as `Module::serialize` gave them for this module.
        unsafe { Module::deserialize(engine, code) }.ok()
    }

    fn save(&self, module: &Module) -> wasmtime::Result<()> {
        let code = module.serialize()?;
        let mut file = tempfile::NamedTempFile::new_in(self.folder)?;
        file.write_all(&code)?;
        file.write_all(&self.checksum(&code))?;
        file.persist(&self.path)?;
        Ok(())
    }
}
