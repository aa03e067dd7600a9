//! Short hashes.

use crate::{Area, Digest, Result, remote::Remote};

/// The fewest and the most hex digits that name an object.
pub(crate) const DIGITS: std::ops::RangeInclusive<usize> = 4..=64;

/// The start of a hash, or all of it.
pub struct HashPrefix(String);

impl HashPrefix {
    pub fn new(text: &str) -> Option<Self> {
        let is_hex = text.bytes().all(|byte| byte.is_ascii_hexdigit());
        (is_hex && DIGITS.contains(&text.len())).then(|| Self(text.to_ascii_lowercase()))
    }

    pub fn objects_in(&self, registry: &dyn Remote) -> Result<Vec<Digest>> {
        if let Ok(whole) = self.0.parse() {
            let is_there = registry.has(&Area::Objects.key(whole))?;
            return Ok(Vec::from_iter(is_there.then_some(whole)));
        }
        let items = registry.list(Area::Objects, &self.0)?;
        Ok(items.iter().filter_map(|item| item.key.digest()).collect())
    }
}
