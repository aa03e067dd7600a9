//! Compiles the built-in policy to native code, so that no host has to.

#[path = "src/config.rs"]
mod config;

use std::{env, fs, path::Path};

fn main() -> wasmtime::Result<()> {
    println!("cargo::rerun-if-changed=rules.wasm");
    let mut code = Vec::new();
    let target = env::var("TARGET")?;
    // This compiler knows only the processor that it runs on.
    if env::var("CARGO_CFG_TARGET_ARCH")? == env::consts::ARCH {
        // With a target named, the code uses no feature that only this machine has.
        let engine = wasmtime::Engine::new(config::config().target(&target)?)?;
        code = engine.precompile_module(&fs::read("rules.wasm")?)?;
    }
    Ok(fs::write(
        Path::new(&env::var("OUT_DIR")?).join("rules.cwasm"),
        code,
    )?)
}
