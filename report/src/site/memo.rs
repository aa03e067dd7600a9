//! What requests remember for later ones.

use std::{hash::Hash, sync::Mutex};

use foldhash::HashMap;

/// A table that starts afresh once it has `MAX` values.
pub(super) struct Memo<K, V, const MAX: usize>(Mutex<HashMap<K, V>>);

impl<K, V, const MAX: usize> Default for Memo<K, V, MAX> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone, const MAX: usize> Memo<K, V, MAX> {
    pub fn get(&self, key: &K) -> Option<V> {
        self.0.lock().unwrap().get(key).cloned()
    }

    pub fn insert(&self, key: K, value: V) {
        let mut table = self.0.lock().unwrap();
        if table.len() >= MAX {
            table.clear();
        }
        table.insert(key, value);
    }
}
