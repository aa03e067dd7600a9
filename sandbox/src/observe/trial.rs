//! Tries out what supplying files on first use relies on.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

use crate::{handover, sys};

/// Where the trial's root shows its own lower layer.
pub(crate) const LOWER: &str = "/lower";

const CONTENT: &[u8] = b"filled";

/// Runs in a helper that has nothing else to do, since its filter stays.
pub(crate) fn can_listen() -> io::Result<()> {
    // Linux got this call just after the flag that lets a watched call go on.
    rustix::fs::openat2(
        CWD,
        "/",
        OFlags::PATH,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?;
    rustix::thread::set_no_new_privs(true)?;
    sys::listen_to_calls(&handover::filter(&[], None)?).map(drop)
}

pub(crate) fn prepare_lower_layer(lower: &Path) -> io::Result<()> {
    fs::create_dir_all(lower.join("folder"))?;
    File::create(lower.join("placeholder"))?.set_len(CONTENT.len() as u64)
}

/// The kernel does not promise that an overlay shows changes to its lower layer.
pub(crate) fn overlay_shows_changes() -> io::Result<()> {
    let lower = Path::new(LOWER);
    fs::metadata("/placeholder")?;
    fs::metadata("/folder")?;
    File::options()
        .write(true)
        .open(lower.join("placeholder"))?
        .write_all_at(CONTENT, 0)?;
    fs::write(lower.join("folder/new"), "")?;
    if fs::read("/placeholder")? == CONTENT && fs::exists("/folder/new")? {
        Ok(())
    } else {
        Err(io::Error::other(
            "an overlay does not show files that arrive later",
        ))
    }
}
