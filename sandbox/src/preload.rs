//! Puts the library that pins randomness and clocks where a process's loader finds it.

use std::{
    fs, io,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use rockrun_pins::{FILE_NAME, LIBRARY, LIBRARY_NAME, PinFile, Pins};
use tempfile::TempPath;

use crate::{
    IO, ProcessFolder, namespaces,
    placeholders::Placeholders,
    protocol::{HostPath, Program, Step},
};

/// Another name for the scratch folder, where its own has a space or a colon. `LD_PRELOAD` has no
/// way to quote those.
pub(crate) struct PlainName {
    scratch: PathBuf,
    link: TempPath,
}

impl PlainName {
    pub fn if_needed(scratch: &Path, parent: &Path) -> io::Result<Option<Self>> {
        if !scratch
            .as_os_str()
            .as_bytes()
            .iter()
            .any(|byte| b" :".contains(byte))
        {
            return Ok(None);
        }
        let link = tempfile::Builder::new()
            .prefix("rockrun-")
            .make_in(parent, |link| symlink(scratch, link))?;
        Ok(Some(Self {
            scratch: scratch.to_owned(),
            link: link.into_temp_path(),
        }))
    }
}

/// `None` on a processor for which there is no library.
pub(crate) fn preload(
    program: &mut Program,
    pins: &Pins,
    folder: &ProcessFolder,
    placeholders: &Placeholders,
    plain_name: Option<&PlainName>,
) -> io::Result<Option<PinFile>> {
    if LIBRARY.is_empty() {
        return Ok(None);
    }
    let on_host = folder.path().join("io");
    fs::write(on_host.join(LIBRARY_NAME), LIBRARY)?;
    let file = PinFile::create(&on_host.join(FILE_NAME), pins, &program.argv)?;

    let mut inside = PathBuf::from(placeholders.expand(IO));
    if let Some(PlainName { scratch, link }) = plain_name
        && let Ok(rest) = inside.strip_prefix(scratch)
    {
        inside = link.join(rest);
    }
    program.reports_crashes = pins.reports_crashes;
    if pins.pins_randomness {
        program.pin_file = Some((&inside.join(FILE_NAME)).into());
    }
    let library = inside.join(LIBRARY_NAME).display().to_string();
    match program
        .env
        .iter_mut()
        .find(|(name, _)| name == "LD_PRELOAD")
    {
        Some((_, others)) => *others = format!("{library}:{others}"),
        None => program.env.push(("LD_PRELOAD".into(), library)),
    }
    Ok(Some(file))
}

/// In namespaces, the loader's own list also reaches a program that has lost `LD_PRELOAD`.
pub(crate) fn preload_everywhere() -> Option<(HostPath, Step)> {
    if LIBRARY.is_empty() {
        return None;
    }
    let line = namespaces::placeholders().expand(&format!("\n{IO}/{LIBRARY_NAME}\n"));
    Some(((&"/etc/ld.so.preload").into(), Step::Append(line)))
}
