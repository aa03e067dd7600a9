//! Files that people edit.

use std::{fmt::Display, fs, path::Path};

use crate::{Error, Result};

const MAX_BYTES: u64 = 64 << 20;

/// The file's text, without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let unreadable = |why: &dyn Display| Error::Invalid(format!("cannot read {}: {why}", path.display()));
    if fs::metadata(path).map_err(|why| unreadable(&why))?.len() > MAX_BYTES {
        return Err(unreadable(&format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    let text = fs::read_to_string(path).map_err(|why| unreadable(&why))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
