//! How modules are compiled and run. The build script uses this file too.

use wasmtime::Config;

pub(crate) const MAX_MEMORY: usize = 256 << 20;

pub(crate) fn config() -> Config {
    let mut config = Config::new();
    // With copy-on-write memory, the fuel used would depend on the host.
    config
        .consume_fuel(true)
        .cranelift_nan_canonicalization(true)
        .wasm_relaxed_simd(false)
        .memory_init_cow(false);
    // The default reserves gigabytes, which fails under `ulimit -v`.
    config
        .memory_reservation(MAX_MEMORY as u64)
        .memory_reservation_for_growth(0)
        .memory_may_move(false);
    config.wasm_backtrace_max_frames(None);
    config
}
