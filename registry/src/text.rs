//! Files that people edit.

use std::{fmt::Display, fs::File, io::Read, path::Path};

use crate::{Error, Result};

const MAX_BYTES: u64 = 64 << 20;

/// The file's text, without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let unreadable =
        |why: &dyn Display| Error::Invalid(format!("cannot read {}: {why}", path.display()));
    let mut text = String::new();
    let file = File::open(path).map_err(|why| unreadable(&why))?;
    let len = file
        .take(MAX_BYTES + 1)
        .read_to_string(&mut text)
        .map_err(|why| unreadable(&why))?;
    if len as u64 > MAX_BYTES {
        return Err(unreadable(&format!(
            "it is larger than {} MiB",
            MAX_BYTES >> 20
        )));
    }

    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
