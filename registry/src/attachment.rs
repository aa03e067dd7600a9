//! Logs that lie beside an object and change no hash: its signatures, and the commits it came from.

use crate::{Area, Digest, Key, Result, remote::Remote};

pub fn lines(registry: &dyn Remote, key: &Key) -> Result<Vec<String>> {
    let lines = registry.read(key, |bytes| Ok(split(&bytes)))?;
    Ok(lines.unwrap_or_default())
}

pub fn split(log: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(log);
    text.lines().map(str::to_owned).collect()
}

/// Adds those of `new` that the registry lacks.
pub fn add(registry: &dyn Remote, key: &Key, new: &[String]) -> Result<()> {
    if new.is_empty() {
        return Ok(());
    }
    let known = lines(registry, key)?;
    for line in new {
        if !known.contains(line) {
            registry.append(key, line)?;
        }
    }
    Ok(())
}

pub(crate) fn copy_all(from: &dyn Remote, to: &dyn Remote, digest: Digest) -> Result<()> {
    for area in Area::ATTACHMENTS {
        let key = area.key(digest);
        add(to, &key, &lines(from, &key)?)?;
    }
    Ok(())
}
