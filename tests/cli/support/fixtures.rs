//! Programs that the tests compile once, and keep between runs.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use super::{REPOSITORY, finish};

/// What `scripts/setup --all` installs from conda-forge.
pub fn tools() -> PathBuf {
    std::env::var_os("ROCKRUN_TOOLS")
        .map_or_else(|| Path::new(REPOSITORY).join("target/tools"), Into::into)
}

/// Runs `make` to create a path, unless that was done before for the same `recipe`.
pub fn cached(name: &str, recipe: &[u8], make: impl FnOnce(&Path)) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(format!("{name}-{}", &blake3::hash(recipe).to_hex()[..12]));
    let (lock, done) = (
        File::create(path.with_extension("lock")).unwrap(),
        path.with_extension("done"),
    );
    lock.lock().unwrap();
    if !done.exists() {
        let _ = fs::remove_dir_all(&path);
        make(&path);
        fs::write(done, "").unwrap();
    }
    path
}

pub fn compile(source: &str, flags: &str) -> PathBuf {
    let source = Path::new(REPOSITORY).join(source);
    let compiler = if source.extension().unwrap() == "c" {
        "cc"
    } else {
        "c++"
    };
    cached(
        source.file_stem().unwrap().to_str().unwrap(),
        &[&fs::read(&source).unwrap(), flags.as_bytes()].concat(),
        |path| {
            finish(
                Command::new(compiler)
                    .arg(&source)
                    .args(flags.split_whitespace())
                    .arg("-o")
                    .arg(path),
            )
            .expect(0);
        },
    )
}

pub fn gtest() -> &'static Path {
    static BUILT: LazyLock<PathBuf> =
        LazyLock::new(|| compile("tests/fixtures/standin_gtest.cc", "-s -lgtest -pthread"));
    &BUILT
}

pub fn wayward_gtest() -> PathBuf {
    compile("tests/fixtures/wayward_gtest.cc", "-g -lgtest -pthread")
}

/// Built against the system's Catch2, which is version 2 on Debian 12.
pub fn system_catch2() -> PathBuf {
    let has_library = finish(Command::new("c++").arg("-print-file-name=libCatch2.a"))
        .out
        .starts_with('/');
    compile(
        "tests/fixtures/standin_catch2.cc",
        if has_library { "-s -lCatch2" } else { "-s" },
    )
}

/// Built against the Catch2 of `scripts/setup --all`.
pub fn catch2_version_3() -> PathBuf {
    let prefix = tools().join("catch2").canonicalize().unwrap();
    let prefix = prefix.display();
    compile(
        "tests/fixtures/standin_catch2.cc",
        &format!("-s -I{prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib -lCatch2"),
    )
}
