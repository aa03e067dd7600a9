//! Builds the library that is preloaded into tests. It has no dependencies, so rustc alone can.

use std::{env, fs, path::PathBuf, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=preload");
    println!("cargo::rerun-if-changed=src/shared.rs");
    let variable = |name| env::var(name).expect("cargo sets it");
    let library = PathBuf::from(variable("OUT_DIR")).join("preload.so");
    if variable("CARGO_CFG_TARGET_ARCH") != "x86_64" {
        fs::write(library, "").expect("OUT_DIR can be written");
        return;
    }

    // Under `cargo clippy`, the wrapper lints the library too.
    let wrapper = env::var("RUSTC_WORKSPACE_WRAPPER").ok();
    let mut words = wrapper.into_iter().filter(|wrapper| !wrapper.is_empty());
    let mut rustc = match words.next() {
        Some(wrapper) => {
            let mut command = Command::new(wrapper);
            command.arg(variable("RUSTC"));
            command
        }
        None => Command::new(variable("RUSTC")),
    };
    rustc.args([
        "preload/lib.rs",
        "--crate-name=rockrun_pins",
        "--crate-type=cdylib",
    ]);
    rustc.args(["--edition=2024", "--target", &variable("TARGET")]);
    rustc.args([
        "-Wclippy::undocumented_unsafe_blocks",
        "-Copt-level=3",
        "-Clto",
    ]);
    // A thread that is cancelled or exits unwinds through the library's frames.
    rustc.args([
        "-Cpanic=abort",
        "-Cforce-unwind-tables",
        "-Cstrip=debuginfo",
    ]);
    // It names no libc, so it needs no symbol version, and loads with any.
    rustc.args(["-Ctarget-feature=-crt-static", "-Clink-arg=-nostdlib"]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    let status = rustc
        .arg("-o")
        .arg(library)
        .status()
        .expect("rustc can be started");
    assert!(status.success(), "the preloaded library does not build");
}
