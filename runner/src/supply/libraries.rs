//! Fetches the libraries that a program links together, before the loader asks for each in turn.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use rockrun_bundler::userland::{Elf, libraries_by_name};
use rockrun_framework::prefix::common_prefix_len;
use rockrun_registry::{Checkout, Node, Supplier, split_path};
use rockrun_sandbox::Files;

type ByName = HashMap<BString, Vec<BString>>;

/// The shared libraries of each checkout that has lacked a program, by the checkout's path.
#[derive(Default)]
pub(crate) struct Libraries(Mutex<HashMap<PathBuf, Arc<ByName>>>);

impl Libraries {
    /// `path` has just been supplied. An error is left for the loader's own request.
    pub fn fetch_linked(
        &self,
        supplier: &Supplier,
        files: &Files,
        checkout: &Checkout,
        path: &[u8],
    ) {
        let is_program = matches!(
            checkout.tree.get(path),
            Some(Node::File {
                executable: true,
                ..
            })
        );
        if !is_program && !split_path(path).1.contains_str(".so") {
            return;
        }
        let mut arrived = vec![(checkout, BString::from(path))];
        while !arrived.is_empty() {
            let mut lacking = Vec::new();
            for (checkout, path) in &arrived {
                for name in Elf::read(&checkout.locate(path)).unwrap_or_default().needed {
                    lacking.extend(self.find(files, &name, path));
                }
            }
            lacking.retain(|(checkout, path)| supplier.lacks(checkout, path));
            for checkout in [&files.tree].into_iter().chain(&files.base) {
                let own = lacking
                    .iter()
                    .filter(|(owner, _)| owner.path == checkout.path);
                let _ = supplier.fetch_ahead(checkout, own.map(|(_, path)| &path[..]));
            }
            lacking.retain(|(checkout, path)| {
                !supplier.lacks(checkout, path) && supplier.lay_out(checkout, path).is_ok()
            });
            arrived = lacking;
        }
    }

    /// Guesses which file the loader will take: the tree's before the base's, and of several, the
    /// one that lies nearest to the file that links it.
    fn find<'f>(
        &self,
        files: &'f Files,
        name: &str,
        linker: &[u8],
    ) -> Option<(&'f Checkout, BString)> {
        for checkout in [&files.tree].into_iter().chain(&files.base) {
            if let Some(namesakes) = self.of(checkout).get(name.as_bytes()) {
                let nearest = namesakes
                    .iter()
                    .rev()
                    .max_by_key(|path| common_prefix_len(path, linker))?;
                return Some((checkout, checkout.tree.resolve(nearest)?));
            }
        }
        None
    }

    fn of(&self, checkout: &Checkout) -> Arc<ByName> {
        let mut known = self.0.lock().unwrap();
        let by_name = known
            .entry(checkout.path.clone())
            .or_insert_with(|| Arc::new(libraries_by_name(&checkout.tree)));
        by_name.clone()
    }
}
